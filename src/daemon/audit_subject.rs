//! Lists the frontends and endpoints that an audit is to follow.

use super::listeners::Listeners;
use crate::config::Settings;
use crate::intercept::audit::{Endpoint, Frontend, MAX_AUDITED, Subject};
use crate::model::{RedirectMatch, ServicePort, TrafficPolicy};

/// `is_asked` picks among the ports' captures.
pub fn of<'a>(
    settings: &Settings,
    listeners: &Listeners,
    service_ports: impl Iterator<Item = &'a ServicePort>,
    is_asked: impl Fn(&RedirectMatch) -> bool,
) -> Subject {
    let (mut frontends, mut endpoints) = (Vec::new(), Vec::new());
    for service_port in service_ports.take(MAX_AUDITED) {
        let redirects = listeners.redirects_of(&service_port.key).iter().filter(|(redirect, _)| is_asked(redirect));
        frontends.extend(redirects.take(MAX_AUDITED - frontends.len()).map(|(redirect, target)| Frontend {
            redirect: *redirect,
            is_cluster_ip: target.is_cluster_ip,
            listener_port: target.port,
        }));
        let shows_outsiders = service_port.shows_outsiders();
        let in_use = service_port
            .endpoints
            .iter()
            .filter(|e| e.in_set(TrafficPolicy::Cluster) || e.in_set(TrafficPolicy::Local));
        endpoints.extend(in_use.take(MAX_AUDITED - endpoints.len()).map(|endpoint| Endpoint {
            protocol: service_port.key.protocol,
            address: endpoint.address,
            is_on_this_node: endpoint.local,
            sees_clients: settings.preserve_client_ip || (shows_outsiders && endpoint.local),
        }));
    }
    Subject {
        modes: listeners.modes.clone(),
        marks: settings.marks,
        host: listeners.host().clone(),
        frontends,
        endpoints,
    }
}
