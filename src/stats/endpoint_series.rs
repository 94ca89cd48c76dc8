//! The series of single endpoints, for `--endpoint-metrics`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::exposition::{LabelledPort, Metric};
use crate::balance::{Backend, Millis};
use crate::model::label_value;

/// Each has five series. An endpoint counts once for each Service port that it serves.
pub const MAX_ENDPOINTS: usize = 2_000;

/// Who gets series first when there are too many endpoints. Idle ones get them too, so that they start at 0.
#[derive(Clone, Copy)]
enum Priority {
    Failing,
    HasFailed,
    Used,
    Idle,
}

impl Priority {
    fn of(backend: &Backend) -> Self {
        if backend.is_failing() {
            Self::Failing
        } else if backend.errors.load(Relaxed) > 0 {
            Self::HasFailed
        } else if backend.connections.load(Relaxed) > 0 || backend.active() > 0 {
            Self::Used
        } else {
            Self::Idle
        }
    }
}

/// Returns the endpoints that get series, with their labels, and the number of those that don't.
fn choose(ports: &[LabelledPort<'_>]) -> (Vec<(String, Arc<Backend>)>, usize) {
    let mut by_priority = [const { Vec::new() }; Priority::Idle as usize + 1];
    let mut count = 0;
    for port in ports {
        for family in &port.families {
            // The balancer also has endpoints that were removed, for as long as they have connections.
            let listed = family.service_port.endpoints.iter();
            for backend in listed.filter_map(|endpoint| family.stats.balancer.backend(endpoint.address)) {
                count += 1;
                let peers = &mut by_priority[Priority::of(&backend) as usize];
                if peers.len() < MAX_ENDPOINTS {
                    peers.push((port, backend));
                }
            }
        }
    }
    let mut chosen = Vec::new();
    for (port, backend) in by_priority.into_iter().flatten().take(MAX_ENDPOINTS) {
        // Prometheus commonly gives the label `pod` to the pod that it scrapes.
        let pod = label_value(backend.pod().as_deref().unwrap_or_default());
        chosen.push((format!(r#"{},endpoint="{}",endpoint_pod="{pod}""#, port.labels, backend.address), backend));
    }
    let omitted = count - chosen.len();
    (chosen, omitted)
}

pub fn render(ports: &[LabelledPort<'_>], now: Millis, text: &mut String) {
    let (endpoints, omitted) = choose(ports);
    let mut each = |name, kind, help, value: &dyn Fn(&Backend) -> u64| {
        let mut metric = Metric::begin(text, name, kind, help);
        for (labels, backend) in &endpoints {
            metric.sample("", labels, "", value(backend));
        }
    };
    let help = "TCP connections that the endpoint accepted, and UDP flows that were led to it.";
    each("endpoint_connections_total", "counter", help, &|backend| backend.connections.load(Relaxed));
    let help = "Connections, flows and dials that use the endpoint.";
    each("endpoint_active_connections", "gauge", help, &|backend| backend.active().into());
    let help = "Payload bytes relayed to and from the endpoint.";
    each("endpoint_bytes_total", "counter", help, &|backend| backend.bytes.load(Relaxed));
    let help = "Dials to the endpoint that failed.";
    each("endpoint_dial_errors_total", "counter", help, &|backend| backend.errors.load(Relaxed));
    let help = "1 while new clients avoid the endpoint because it has failed.";
    each("endpoint_ejected", "gauge", help, &|backend| backend.is_ejected(now).into());
    let help = "Endpoints that have no series of their own, because there are too many.";
    Metric::begin(text, "omitted_endpoints", "gauge", help).only_sample(omitted);
}
