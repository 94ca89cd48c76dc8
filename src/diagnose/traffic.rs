//! The counters that `top` shows, summed by Service.

pub mod connections;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::path::PathSnapshot;
use super::snapshot::ProxyView;
use crate::admin::control::report::{
    Counts, Detail, EndpointState, EndpointTraffic, PortTraffic, ServiceTraffic, Traffic,
};
use crate::dataplane::ServedPort;
use crate::model::{PolicyMode, ServicePort};
use crate::services::endpoints::count_ready_pods;
use crate::stats::Counter;
use crate::sys;

pub struct TrafficInput {
    pub node: String,
    pub policy_mode: PolicyMode,
    pub is_beside_kube_proxy: bool,
    pub ports: Vec<CountedPort>,
}

/// A Service port with its live counters.
pub struct CountedPort {
    pub service_port: Arc<ServicePort>,
    pub served: Arc<ServedPort>,
    pub path: Option<PathSnapshot>,
}

impl ProxyView<'_> {
    pub fn for_traffic(&self) -> TrafficInput {
        let with_counters = |service_port: &Arc<ServicePort>| {
            let served = self.dataplane.port(&service_port.key)?.clone();
            Some(CountedPort { service_port: service_port.clone(), served, path: self.path(service_port) })
        };
        TrafficInput {
            node: self.settings.node_name.clone(),
            policy_mode: self.settings.network_policy,
            is_beside_kube_proxy: self.modes.is_beside(),
            ports: self.table.ports().filter_map(with_counters).collect(),
        }
    }
}

pub fn report(input: TrafficInput, detail: &Detail) -> Traffic {
    let TrafficInput { node, policy_mode, is_beside_kube_proxy, mut ports } = input;
    ports.sort_by(|a, b| a.service_port.key.cmp(&b.service_port.key));
    let by_service = ports.chunk_by(|a, b| a.service_port.key.service == b.service_port.key.service);
    let services = by_service.map(|ports| of_service(ports, policy_mode, detail)).collect();
    Traffic { node, policy_mode, is_beside_kube_proxy, services }
}

/// `ports` are all those of one Service, which has at least one.
fn of_service(ports: &[CountedPort], policy_mode: PolicyMode, detail: &Detail) -> ServiceTraffic {
    let service = ports[0].service_port.key.service.clone();
    let (lists_endpoints, filter) = match detail {
        Detail::All => (true, None),
        Detail::Only(names) => (names.contains(&service), None),
        Detail::Matching(names, filter) => (true, Some(filter).filter(|_| !names.contains(&service))),
    };
    let mut counts = Counts::default();
    let mut policy_denied = 0;
    let mut endpoints = Vec::new();
    for CountedPort { service_port, served: port, .. } in ports {
        counts += counts_of(port);
        policy_denied += port.stats.get(Counter::DeniedEgress) + port.stats.get(Counter::DeniedIngress);
        if lists_endpoints {
            endpoints.extend(endpoints_of(service_port, port));
        }
    }
    if filter.is_some_and(|filter| !endpoints.iter().any(|endpoint| filter.matches_endpoint(endpoint))) {
        endpoints = Vec::new();
    }
    if policy_mode == PolicyMode::Enforce {
        counts.errors += policy_denied;
    }
    let ready_endpoints = count_ready_pods(ports.iter().map(|port| &*port.service_port), |_| true);
    let ports = ports.iter().filter_map(of_port).collect();
    ServiceTraffic { service, ready_endpoints, policy_denied, counts, endpoints, ports }
}

fn of_port(CountedPort { service_port, served, path }: &CountedPort) -> Option<PortTraffic> {
    Some(PortTraffic {
        path: path.as_ref()?.report(),
        name: service_port.key.name.to_string(),
        port: service_port.port,
        protocol: service_port.key.protocol,
        family: service_port.key.family,
        fallbacks_total: served.stats.get(Counter::Fallbacks),
        counts: counts_of(served),
    })
}

fn counts_of(ServedPort { stats, .. }: &ServedPort) -> Counts {
    Counts {
        active: stats.active.load(Relaxed),
        connections: stats.get(Counter::Connections),
        bytes: stats.get(Counter::BytesToBackend) + stats.get(Counter::BytesToClient),
        errors: Counter::DIAL_ERRORS.into_iter().chain(Counter::TURNED_AWAY).map(|counter| stats.get(counter)).sum(),
    }
}

fn endpoints_of(service_port: &ServicePort, port: &ServedPort) -> Vec<EndpointTraffic> {
    let now = sys::now_millis();
    let mut endpoints = Vec::new();
    for backend in port.balancer.backends() {
        let index = service_port.endpoints.binary_search_by_key(&backend.address, |endpoint| endpoint.address);
        let state = match index.map(|index| &service_port.endpoints[index]) {
            Err(_) => EndpointState::Removed,
            Ok(endpoint) if endpoint.terminating => EndpointState::Terminating,
            Ok(endpoint) if !endpoint.ready => EndpointState::NotReady,
            Ok(_) if backend.is_ejected(now) => EndpointState::Ejected,
            Ok(_) => EndpointState::Ready,
        };
        let counts = Counts {
            active: backend.active().into(),
            connections: backend.connections.load(Relaxed),
            bytes: backend.bytes.load(Relaxed),
            errors: backend.errors.load(Relaxed),
        };
        let protocol = service_port.key.protocol;
        endpoints.push(EndpointTraffic { address: backend.address, pod: backend.pod(), protocol, state, counts });
    }
    endpoints
}
