//! Who is connected: the list of `connections`, and the sums by client of `top`. Both wait for the workers.

use crate::admin::control::report::{
    ClientFilter, ClientTraffic, ConnectionList, ConnectionsQuery, Counted, Counts, MAX_LISTED, TrafficByClient,
};
use crate::connections::{Describer, Record, Selection, Tally};
use crate::dataplane::{Detail, NoAnswer, Surveyor};
use crate::diagnose::snapshot::ProxyView;

pub struct ConnectionsInput {
    node: String,
    is_beside_kube_proxy: bool,
    surveyor: Surveyor,
}

impl ProxyView<'_> {
    pub fn for_connections(&self) -> ConnectionsInput {
        ConnectionsInput {
            node: self.settings.node_name.clone(),
            is_beside_kube_proxy: self.modes.is_beside(),
            surveyor: self.dataplane.surveyor(),
        }
    }
}

pub fn list(input: ConnectionsInput, query: ConnectionsQuery) -> Result<ConnectionList, NoAnswer> {
    let ConnectionsInput { node, is_beside_kube_proxy, surveyor } = input;
    let pods = &surveyor.pods;
    let mut selection = Selection { namespace: query.namespace, service: query.service, ..Selection::default() };
    selection.client_nets = query.client.as_ref().map(|client| match client {
        ClientFilter::Net(net) => vec![*net],
        ClientFilter::Socket(address) => vec![address.ip().into()],
        ClientFilter::Pod(name) => pods.addresses_of(&|pod| name.matches(pod)).into_iter().map(Into::into).collect(),
    });
    if let Some(ClientFilter::Socket(address)) = query.client {
        selection.client_port = Some(address.port());
    }
    let unknown_pod = selection.client_nets.as_ref().is_some_and(Vec::is_empty);
    // Another Pod may have had the same address.
    let is_meant = |record: &Record| match &query.client {
        Some(ClientFilter::Pod(name)) => {
            pods.pod_at(record.client.ip(), record.started).is_some_and(|pod| name.matches(&pod))
        }
        _ => true,
    };

    let limit = query.limit.min(MAX_LISTED) as usize;
    let mut describer = Describer::default();
    let mut connections = Vec::new();
    let mut total = 0;
    surveyor.visit_open(selection, Detail::Full, &mut |mut records| {
        records.retain(is_meant);
        total += records.len() as u64;
        records.truncate(limit - connections.len());
        connections.extend(describer.describe(records, pods));
        if connections.len() < limit { Detail::Full } else { Detail::Brief }
    })?;
    let truncated = total > connections.len() as u64;
    Ok(ConnectionList { node, beside_kube_proxy: is_beside_kube_proxy, unknown_pod, total, truncated, connections })
}

pub fn clients(
    ConnectionsInput { surveyor, .. }: ConnectionsInput,
    counted: Counted,
) -> Result<TrafficByClient, NoAnswer> {
    let mut tally = Tally::default();
    // The ended ones come first, so that one which ends meanwhile is missed this once, and never counted twice.
    if counted == Counted::OpenAndEnded {
        tally.merge(surveyor.tally_ended()?);
    }
    surveyor.visit_open(Selection::default(), Detail::Brief, &mut |records| {
        for record in &records {
            tally.add(record, None);
        }
        Detail::Brief
    })?;
    let mut clients = Vec::new();
    for ((address, service), sums) in tally.pairs {
        let [first, last] = [sums.first_start, sums.last_start].map(|started| surveyor.pods.pod_at(address, started));
        let counts =
            Counts { active: sums.open, connections: sums.connections, bytes: sums.bytes, errors: sums.errors };
        clients.push(ClientTraffic { address, pod: first.filter(|pod| Some(pod) == last.as_ref()), service, counts });
    }
    Ok(TrafficByClient { clients, left_out: tally.left_out })
}
