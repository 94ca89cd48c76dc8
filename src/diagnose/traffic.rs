//! The counters that `top` shows, summed by Service.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::snapshot::TrafficInput;
use crate::admin::control::report::{Counts, Detail, EndpointState, EndpointTraffic, ServiceTraffic, Traffic};
use crate::dataplane::ServedPort;
use crate::model::{PolicyMode, ServicePort};
use crate::services::endpoints::count_ready_pods;
use crate::stats::Counter;
use crate::sys;

pub fn report(node: String, policy_mode: PolicyMode, mut ports: TrafficInput, detail: &Detail) -> Traffic {
    ports.sort_by(|(a, _), (b, _)| a.key.cmp(&b.key));
    let by_service = ports.chunk_by(|(a, _), (b, _)| a.key.service == b.key.service);
    Traffic { node, policy_mode, services: by_service.map(|ports| of_service(ports, policy_mode, detail)).collect() }
}

/// `ports` are all those of one Service, which has at least one.
fn of_service(
    ports: &[(Arc<ServicePort>, Arc<ServedPort>)],
    policy_mode: PolicyMode,
    detail: &Detail,
) -> ServiceTraffic {
    let service = ports[0].0.key.service.clone();
    let lists_endpoints = match detail {
        Detail::All => true,
        Detail::Only(names) => names.contains(&service),
    };
    let mut counts = Counts::default();
    let mut policy_denied = 0;
    let mut endpoints = Vec::new();
    for (service_port, port) in ports {
        counts += counts_of(port);
        policy_denied += port.stats.get(Counter::DeniedEgress) + port.stats.get(Counter::DeniedIngress);
        if lists_endpoints {
            endpoints.extend(endpoints_of(service_port, port));
        }
    }
    if policy_mode == PolicyMode::Enforce {
        counts.errors += policy_denied;
    }
    let ready_endpoints = count_ready_pods(ports.iter().map(|(service_port, _)| &**service_port), |_| true);
    ServiceTraffic { service, ready_endpoints, policy_denied, counts, endpoints }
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
        let state = match index.map(|index| service_port.endpoints[index]) {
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
        endpoints.push(EndpointTraffic { address: backend.address, protocol, state, counts });
    }
    endpoints
}
