//! Lists the frontends and endpoints that an audit is to follow.

use super::services::Services;
use crate::config::Settings;
use crate::intercept::audit::{Endpoint, Frontend, MAX_AUDITED, Subject};
use crate::model::{Capture, ServicePort, TrafficPolicy};

/// `is_asked` picks among the ports' captures.
pub fn of<'a>(
    settings: &Settings,
    services: &Services,
    rows: impl Iterator<Item = &'a ServicePort>,
    is_asked: impl Fn(&Capture) -> bool,
) -> Subject {
    let (mut frontends, mut endpoints) = (Vec::new(), Vec::new());
    for row in rows.take(MAX_AUDITED) {
        let captures = services.captures_of(&row.key).iter().filter(|(capture, _)| is_asked(capture));
        frontends.extend(captures.take(MAX_AUDITED - frontends.len()).map(|(capture, target)| Frontend {
            capture: *capture,
            is_cluster_ip: target.is_cluster_ip,
            listener_port: target.port,
        }));
        let shows_outsiders = row.shows_outsiders();
        let in_use =
            row.endpoints.iter().filter(|e| e.in_set(TrafficPolicy::Cluster) || e.in_set(TrafficPolicy::Local));
        endpoints.extend(in_use.take(MAX_AUDITED - endpoints.len()).map(|endpoint| Endpoint {
            protocol: row.key.protocol,
            address: endpoint.address,
            is_on_this_node: endpoint.local,
            sees_clients: settings.preserve_client_ip || (shows_outsiders && endpoint.local),
        }));
    }
    Subject { ways: services.ways.clone(), marks: settings.marks, host: services.host().clone(), frontends, endpoints }
}
