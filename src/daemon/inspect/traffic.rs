//! The counters that `top` shows, summed by Service.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::admin::control::report::{Counts, Detail, EndpointTraffic, ServiceTraffic, Traffic};
use crate::dataplane::Port;
use crate::model::{Family, ServicePort};
use crate::stats::Counter;
use crate::sys;

type Served = (Arc<ServicePort>, Arc<Port>);

pub fn report(node: String, mut ports: Vec<Served>, detail: &Detail) -> Traffic {
    ports.sort_by(|(a, _), (b, _)| a.key.cmp(&b.key));
    let services = ports.chunk_by(|(a, _), (b, _)| a.key.service == b.key.service).map(|ports| {
        let service = ports[0].0.key.service.clone();
        let mut counts = Counts::default();
        ports.iter().for_each(|(_, port)| counts += counts_of(port));
        let endpoints = match detail {
            Detail::Only(names) if !names.contains(&service) => Vec::new(),
            _ => ports.iter().flat_map(endpoints_of).collect(),
        };
        ServiceTraffic { service, ready_endpoints: ready_pods(ports), counts, endpoints }
    });
    Traffic { node, services: services.collect() }
}

/// A pod counts once, however many ports and families it has.
fn ready_pods(ports: &[Served]) -> usize {
    let in_family = |family| {
        let endpoints = ports
            .iter()
            .filter(|(service_port, _)| service_port.key.family == family)
            .flat_map(|(service_port, _)| &service_port.endpoints);
        endpoints.filter(|endpoint| endpoint.ready).map(|endpoint| endpoint.address.ip()).collect::<BTreeSet<_>>().len()
    };
    in_family(Family::V4).max(in_family(Family::V6))
}

fn counts_of(Port { stats, .. }: &Port) -> Counts {
    Counts {
        active: stats.active.load(Relaxed),
        connections: stats.get(Counter::Connections),
        bytes: stats.get(Counter::BytesToBackend) + stats.get(Counter::BytesToClient),
        errors: Counter::DIAL_ERRORS.into_iter().chain(Counter::TURNED_AWAY).map(|counter| stats.get(counter)).sum(),
    }
}

fn endpoints_of((service_port, port): &Served) -> impl Iterator<Item = EndpointTraffic> {
    let now = sys::now_millis();
    port.balancer.backends().into_iter().map(move |backend| {
        let index = service_port.endpoints.binary_search_by_key(&backend.address, |endpoint| endpoint.address);
        let state = match index.map(|index| service_port.endpoints[index]) {
            Err(_) => "removed",
            Ok(endpoint) if endpoint.terminating => "terminating",
            Ok(endpoint) if !endpoint.ready => "not ready",
            Ok(_) if backend.is_ejected(now) => "set aside",
            Ok(_) => "ready",
        };
        let [connections, bytes, errors] =
            [&backend.connections, &backend.bytes, &backend.errors].map(|n| n.load(Relaxed));
        let counts = Counts { active: backend.active().into(), connections, bytes, errors };
        EndpointTraffic { address: backend.address, protocol: service_port.key.protocol, state: state.into(), counts }
    })
}
