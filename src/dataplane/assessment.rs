//! What NetworkPolicy and the dialer would do with one client and one endpoint, for `explain` and fallbacks.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use super::client::Client;
use super::judge::Judge;
use super::port::ServedPort;
use super::routes::Routes;
use super::shared::Shared;
use super::source_address::{AddressLoss, SourceSelector};
use crate::model::{ObjectName, Protocol};
use crate::policy::{Connection, Direction, Identity, Ruling, Snapshot, Verdict};
use crate::sys::netlink::conntrack;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assessment {
    /// This is what `enforce` acts on, whatever the mode is.
    pub verdict: Verdict,
    pub egress: Grounds,
    pub ingress: Grounds,
    pub endpoint_pod: Option<ObjectName>,
    /// Why the endpoint would see this node's address, although it is on another node whose plugin judges it.
    pub address_lost: Option<AddressLoss>,
}

impl Assessment {
    /// What the policies alone say.
    pub fn of(policies: &Snapshot, connection: &Connection<'_>) -> Self {
        Self {
            verdict: policies.verdict(connection),
            egress: Grounds::of(policies, connection, Direction::Egress),
            ingress: Grounds::of(policies, connection, Direction::Ingress),
            endpoint_pod: match connection.endpoint.identity {
                Identity::Pod(pod) => Some(pod.name.clone()),
                _ => None,
            },
            address_lost: None,
        }
    }
}

/// What the policies of one direction say, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Grounds {
    /// No policy selects the pod at this end, or that end is no pod.
    NotIsolated,
    SamePod,
    OwnNode,
    AllowedBy(ObjectName),
    /// The ruling depends on a Pod or a Namespace that the watch has not shown. These policies isolate the pod at this
    /// end; there are none if that is the one which is unknown.
    Undecided(Vec<ObjectName>),
    /// These policies isolate the pod, and none of them has a rule for the connection.
    Denied(Vec<ObjectName>),
}

impl Grounds {
    fn of(policies: &Snapshot, connection: &Connection<'_>, direction: Direction) -> Self {
        match policies.ruling(connection, direction) {
            Ruling::NotIsolated => Self::NotIsolated,
            Ruling::SamePod => Self::SamePod,
            Ruling::OwnNode => Self::OwnNode,
            Ruling::AllowedBy(name) => Self::AllowedBy(name.clone()),
            Ruling::Undecided => Self::Undecided(policies.policies_at(connection, direction)),
            Ruling::Denied => Self::Denied(policies.policies_at(connection, direction)),
        }
    }
}

pub fn allows(shared: &Shared, client: IpAddr, endpoints: &[SocketAddr], protocol: Protocol) -> bool {
    let (policies, network) = (shared.policies.load(), shared.network.load());
    if !policies.has_policies() {
        return true;
    }
    let mut judge = Judge { policies: &policies, host: &network.host, routes: &mut Routes::default() };
    let party = judge.party(client);
    endpoints.iter().all(|endpoint| judge.verdict(party, *endpoint, protocol) == Verdict::Allowed)
}

pub fn assess(shared: &Shared, port: &ServedPort, client: Client) -> BTreeMap<SocketAddr, Assessment> {
    let network = shared.network.load();
    let policies = shared.policies.load();
    let protocol = port.key.protocol;
    let source_nat_works = LazyCell::new(|| conntrack::can_translate_source(port.key.family, protocol));
    let mut routes = Routes::default();
    let mut assessments = BTreeMap::new();
    for backend in port.balancer.backends() {
        let mut selector =
            SourceSelector { options: &shared.options, network: &network, policies: &policies, routes: &mut routes };
        let plan = selector.plan(client, &backend, protocol);
        let is_kept = plan.by_binding || (plan.by_source_nat && *source_nat_works);

        let mut judge = Judge { policies: &policies, host: &network.host, routes: &mut routes };
        let party = judge.party(client.ip);
        let connection = judge.connection(party, backend.address, protocol);
        let (connection, verdict) = judge.rule_on(connection);
        let address_lost = plan.loss_for_policy.filter(|_| !is_kept);
        assessments
            .insert(backend.address, Assessment { verdict, address_lost, ..Assessment::of(&policies, &connection) });
    }
    assessments
}
