//! Chooses the address that a dial comes from.

use std::io;
use std::net::IpAddr;

use super::client::Client;
use super::network::NodeNetwork;
use crate::balance::Backend;
use crate::model::{Family, Host, any_contains};
use crate::sys::netlink::Netlink;
use crate::sys::netlink::route::{self, NextHop};

#[derive(Clone, Copy)]
pub enum SourceAddress {
    /// The kernel chooses one of the node's addresses.
    Any,
    Node(IpAddr),
    Client(IpAddr),
}

pub struct SourceSelector {
    preserve_client_ip: bool,
    /// The socket for route lookups is opened by the first dial that needs one.
    routes: Option<Netlink>,
}

impl SourceSelector {
    pub fn new(preserve_client_ip: bool) -> Self {
        Self { preserve_client_ip, routes: None }
    }

    /// Whether to dial from the client's address. That works only where the reply is sure to pass this node's routing:
    /// elsewhere it would go straight to the client.
    pub fn keeps_client_address(
        &mut self,
        network: &NodeNetwork,
        client: Client,
        backend: &Backend,
    ) -> io::Result<bool> {
        let NodeNetwork { host, capabilities } = network;
        let endpoint = backend.address.ip();
        // `--preserve-client-ip` is for the clients that `detectLocalMode` calls local, and not for all pods.
        let is_wanted = client.outside || (self.preserve_client_ip && any_contains(&host.pod_cidrs, client.ip));
        if !is_wanted || !capabilities.keep_source.contains(&Family::of(client.ip)) || host.owns(client.ip) {
            return Ok(false);
        }
        if host.owns(endpoint) {
            return Ok(!endpoint.is_loopback());
        }
        let to_client = self.next_hop(client.ip)?;
        let to_endpoint = self.next_hop(endpoint)?;
        if to_client.interface == to_endpoint.interface {
            // The two are on one bridge, or the endpoint is the client itself.
            Ok(false)
        } else if backend.is_local() {
            // Some plugins put a router of their own before the node's pods.
            Ok(to_endpoint.on_link || (client.outside && host.is_pod(endpoint)))
        } else {
            // Other nodes route our pods' addresses to us. Hosts outside the pod network may not.
            Ok(to_client.on_link && any_contains(&host.cluster_cidrs, endpoint))
        }
    }

    /// Of several addresses in one subnet the kernel takes the first or the newest, which may be a floating one that
    /// would take the connection with it. The Node's IP does as well, and stays.
    pub fn node_address(&mut self, host: &Host, endpoint: IpAddr) -> SourceAddress {
        let Some(stable) = host.stable_address(Family::of(endpoint)).filter(|a| host.node_ips.contains(&a.ip)) else {
            return SourceAddress::Any;
        };
        let is_sibling = |ip: IpAddr| ip != stable.ip && stable.subnet.contains(&ip);
        let has_sibling =
            host.addresses.iter().any(|other| other.interface == stable.interface && is_sibling(other.ip));
        if !has_sibling {
            return SourceAddress::Any;
        }
        match self.next_hop(endpoint) {
            Ok(hop) if !hop.is_local() && hop.source.is_some_and(is_sibling) => SourceAddress::Node(stable.ip),
            _ => SourceAddress::Any,
        }
    }

    fn next_hop(&mut self, to: IpAddr) -> io::Result<NextHop> {
        let routes = match &mut self.routes {
            Some(routes) => routes,
            none => none.insert(Netlink::route()?),
        };
        route::next_hop(routes, to)
    }
}
