//! Finds out whether a dial to an endpoint would lead back to this proxy.

use std::net::{IpAddr, SocketAddr};

use super::network::NodeNetwork;
use super::port::ServedPort;
use super::snapshot_map::SnapshotMap;
use crate::model::{FrontendKind, Host, Protocol, ServicePort, any_contains};

/// Where a dial to an endpoint leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DialPath {
    Clear,
    /// The address is one of our frontends, but a host-network pod or another machine may have it too, and a marked
    /// dial gets there.
    Shadowed,
    Loop,
    /// The address is another node's node port, and the client is such a node too. The two would pass the connection
    /// back and forth for ever.
    RoundTrip,
}

/// How often we use one address. A count is 2 while the address moves from one Service to another.
#[derive(Clone, Copy, Default, PartialEq)]
struct AddressUses {
    cluster_ips: u16,
    other_frontends: u16,
    listeners: u16,
}

/// The addresses that lead to this proxy. Node ports and proxy ports have their family's unspecified IP.
#[derive(Default)]
pub struct LoopDetector(SnapshotMap<(Protocol, SocketAddr), AddressUses>);

impl LoopDetector {
    pub fn add_frontends(&self, port: &ServicePort) {
        self.count_frontends(port, 1);
    }

    pub fn remove_frontends(&self, port: &ServicePort) {
        self.count_frontends(port, -1);
    }

    fn count_frontends(&self, port: &ServicePort, change: i16) {
        for frontend in &port.frontends {
            self.0.update((port.key.protocol, frontend.address), |uses| {
                let is_cluster_ip = frontend.kind == FrontendKind::ClusterIp;
                let count = if is_cluster_ip { &mut uses.cluster_ips } else { &mut uses.other_frontends };
                *count = count.saturating_add_signed(change);
            });
        }
    }

    pub fn add_listener(&self, protocol: Protocol, address: SocketAddr) {
        self.0.update((protocol, address), |uses| uses.listeners = uses.listeners.saturating_add(1));
    }

    pub fn remove_listener(&self, protocol: Protocol, address: SocketAddr) {
        self.0.update((protocol, address), |uses| uses.listeners = uses.listeners.saturating_sub(1));
    }

    /// Whether a Service has exactly this address and port, which a node port has not.
    pub fn has_frontend(&self, protocol: Protocol, address: SocketAddr) -> bool {
        let uses = self.0.get((protocol, address));
        uses.cluster_ips > 0 || uses.other_frontends > 0
    }

    pub fn path(&self, network: &NodeNetwork, port: &ServedPort, client: IpAddr, endpoint: SocketAddr) -> DialPath {
        let NodeNetwork { host, capabilities } = network;
        let family = port.key.family;
        let exact = self.0.get((port.key.protocol, endpoint));
        let wildcard = self.0.get((port.key.protocol, SocketAddr::new(family.unspecified(), endpoint.port())));
        let has_redirects = capabilities.redirects.contains(&family);

        let reaches_listener = exact.listeners > 0 || (wildcard.listeners > 0 && host.owns(endpoint.ip()));
        if reaches_listener || (has_redirects && exact.cluster_ips > 0) {
            return DialPath::Loop;
        }
        let is_node_port = wildcard.other_frontends > 0;
        if is_node_port
            && !host.owns(endpoint.ip())
            && is_node_among_endpoints(host, port, SocketAddr::new(client, endpoint.port()))
        {
            return DialPath::RoundTrip;
        }
        let is_frontend =
            exact.other_frontends > 0 || (is_node_port && any_contains(&host.node_port_nets, endpoint.ip()));
        if !(is_frontend && has_redirects) {
            DialPath::Clear
        } else if capabilities.bypass.contains(&family) {
            DialPath::Shadowed
        } else {
            DialPath::Loop
        }
    }
}

fn is_node_among_endpoints(host: &Host, port: &ServedPort, address: SocketAddr) -> bool {
    let is_other_node = !host.is_pod(address.ip()) && !host.owns(address.ip());
    is_other_node && port.balancer.backend(address).is_some_and(|backend| !backend.is_local())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::dataplane::budget::ServiceQuota;
    use crate::model::{Endpoint, Family, Frontend, ObjectName, PortKey};

    const CLUSTER_IP: &str = "10.96.0.1:80";
    const EXTERNAL_IP: &str = "192.0.2.1:80";
    const POD: &str = "10.244.0.9";

    /// Its one endpoint is another node's node port.
    fn service_port() -> Arc<ServicePort> {
        let frontends = [
            (FrontendKind::ClusterIp, CLUSTER_IP),
            (FrontendKind::ExternalIp, EXTERNAL_IP),
            (FrontendKind::NodePort, "0.0.0.0:30080"),
        ];
        let endpoint = Endpoint::ready_at("172.16.0.2:30080".parse().unwrap(), false);
        let service = ObjectName::new("shop", "web");
        Arc::new(ServicePort {
            frontends: frontends.map(|(kind, address)| Frontend { kind, address: address.parse().unwrap() }).into(),
            endpoints: vec![endpoint],
            ..ServicePort::bare(PortKey { service, name: "".into(), protocol: Protocol::Tcp, family: Family::V4 })
        })
    }

    fn path(loops: &LoopDetector, network: &NodeNetwork, client: &str, endpoint: &str) -> DialPath {
        let service_port = service_port();
        let port = ServedPort::new(service_port.key.clone(), ServiceQuota::new(&Arc::default()), 0);
        port.update(&service_port, 0);
        loops.path(network, &port, client.parse().unwrap(), endpoint.parse().unwrap())
    }

    #[test]
    fn a_frontend_is_a_loop_only_where_rules_redirect_it() {
        let loops = LoopDetector::default();
        loops.add_frontends(&service_port());
        let paths = |network: &NodeNetwork| [CLUSTER_IP, EXTERNAL_IP].map(|to| path(&loops, network, POD, to));
        let mut network = NodeNetwork::default();
        assert_eq!(paths(&network), [DialPath::Clear, DialPath::Clear]);
        network.capabilities.redirects.push(Family::V4);
        assert_eq!(paths(&network), [DialPath::Loop, DialPath::Loop]);
        network.capabilities.bypass.push(Family::V4);
        assert_eq!(paths(&network), [DialPath::Loop, DialPath::Shadowed]);
    }

    #[test]
    fn a_proxy_port_is_a_loop_only_on_this_node() {
        let loops = LoopDetector::default();
        let network = NodeNetwork::default();
        let proxy_port = "0.0.0.0:61000".parse().unwrap();
        loops.add_listener(Protocol::Tcp, proxy_port);
        assert_eq!(path(&loops, &network, POD, "127.0.0.1:61000"), DialPath::Loop);
        assert_eq!(path(&loops, &network, POD, "172.16.0.2:61000"), DialPath::Clear);
        loops.remove_listener(Protocol::Tcp, proxy_port);
        assert_eq!(path(&loops, &network, POD, "127.0.0.1:61000"), DialPath::Clear);
    }

    #[test]
    fn a_node_among_the_endpoints_is_not_sent_to_a_node_port() {
        let loops = LoopDetector::default();
        let network = NodeNetwork::default();
        loops.add_frontends(&service_port());
        assert_eq!(path(&loops, &network, "172.16.0.2", "172.16.0.2:30080"), DialPath::RoundTrip);
        assert_eq!(path(&loops, &network, POD, "172.16.0.2:30080"), DialPath::Clear);
    }

    #[test]
    fn an_address_stays_a_frontend_while_it_moves_between_services() {
        let loops = LoopDetector::default();
        let address = EXTERNAL_IP.parse().unwrap();
        loops.add_frontends(&service_port());
        loops.add_frontends(&service_port());
        loops.remove_frontends(&service_port());
        assert!(loops.has_frontend(Protocol::Tcp, address) && !loops.has_frontend(Protocol::Udp, address));
        loops.remove_frontends(&service_port());
        assert!(!loops.has_frontend(Protocol::Tcp, address));
    }
}
