//! Chooses the address that an endpoint sees.

use std::io;
use std::net::IpAddr;

use super::client::Client;
use super::judge::Judge;
use super::network::NodeNetwork;
use super::routes::Routes;
use super::shared::Options;
use crate::balance::Backend;
use crate::model::{Family, Host, PolicyMode, Protocol, any_contains};
use crate::policy::{Direction, Identity, Snapshot, Verdict};

/// The address that a dial's socket is bound to.
#[derive(Clone, Copy)]
pub enum SourceAddress {
    /// The kernel chooses one of the node's addresses.
    Any,
    Node(IpAddr),
    Client(IpAddr),
}

/// Why a dial can't have its client's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressLoss {
    /// The client is not a pod of this node, shares a link with the endpoint, or has routes of its own, so that the
    /// dial and its replies would not take the same path as the client's own packets.
    ReplyPath,
    /// The intercept mode is `direct`, which has no NAT.
    NoNat,
    /// The kernel lacks ctnetlink, or for TCP the client side of Fast Open (`net.ipv4.tcp_fastopen`, Linux 4.15).
    Kernel,
}

/// How a dial is to get its client's address. With neither way, it has the node's.
#[derive(Clone, Copy, Debug, Default)]
pub struct SourcePlan {
    pub by_source_nat: bool,
    /// A transparent socket is bound to the client's address, if there is no source NAT or that fails.
    pub by_binding: bool,
    /// A plugin on the endpoint's node judges the source, and this is the cause if it gets to see the node's address.
    pub loss_for_policy: Option<AddressLoss>,
}

impl SourcePlan {
    pub fn wants_client_address(self) -> bool {
        self.by_source_nat || self.by_binding || self.loss_for_policy.is_some()
    }
}

pub struct SourceSelector<'a> {
    pub options: &'a Options,
    pub network: &'a NodeNetwork,
    pub policies: &'a Snapshot,
    pub routes: &'a mut Routes,
}

impl SourceSelector<'_> {
    /// The client's address works only where the reply is sure to pass this node's routing: elsewhere it would go
    /// straight to the client. A route that can't be looked up promises nothing.
    pub fn plan(&mut self, client: Client, backend: &Backend, protocol: Protocol) -> SourcePlan {
        let is_protected = self.is_judged_elsewhere(client, backend, protocol);
        let is_asked_for = self.is_asked_for(client);
        if !(is_protected || is_asked_for) || self.network.host.owns(client.ip) {
            return SourcePlan::default();
        }
        let has_nat = self.network.capabilities.redirects.contains(&Family::of(client.ip));
        let has_reply_path = has_nat && self.has_reply_path(client, backend, is_protected).unwrap_or(false);
        let by_source_nat = has_reply_path && !self.routes_by_source(client.ip, backend.address.ip());
        let loss = if by_source_nat {
            AddressLoss::Kernel
        } else if has_nat {
            AddressLoss::ReplyPath
        } else {
            AddressLoss::NoNat
        };
        SourcePlan {
            by_source_nat,
            by_binding: has_reply_path && is_asked_for,
            loss_for_policy: is_protected.then_some(loss),
        }
    }

    /// Whether `externalTrafficPolicy: Local` or `--preserve-client-ip` wants the client's address kept.
    fn is_asked_for(&self, client: Client) -> bool {
        let NodeNetwork { host, capabilities } = self.network;
        // `--preserve-client-ip` is for the clients that `detectLocalMode` or the Node calls local, not for all pods.
        let is_local_pod = || any_contains(&host.pod_cidrs, client.ip) || any_contains(&host.node_pod_cidrs, client.ip);
        let is_wanted = client.outside || (self.options.preserve_client_ip && is_local_pod());
        is_wanted && capabilities.keep_source.contains(&Family::of(client.ip))
    }

    /// Whether the endpoint is a pod of another node that is isolated for ingress, and lets this client in.
    fn is_judged_elsewhere(&mut self, client: Client, backend: &Backend, protocol: Protocol) -> bool {
        if !self.policies.has_policies_for(Direction::Ingress) {
            return false;
        }
        let host = &self.network.host;
        let Identity::Pod(pod) = self.policies.party(backend.address.ip(), host).identity else { return false };
        if pod.is_local || !self.policies.isolates(pod, Direction::Ingress) {
            return false;
        }
        // Only `audit` dials for a client that is denied. With the node's address it fares as it does under `off`.
        if self.options.network_policy == PolicyMode::Enforce {
            return true;
        }
        let mut judge = Judge { policies: self.policies, host, routes: self.routes };
        let party = judge.party(client.ip);
        !matches!(judge.verdict(party, backend.address, protocol), Verdict::Denied(_))
    }

    fn has_reply_path(&mut self, client: Client, backend: &Backend, is_remote_pod: bool) -> io::Result<bool> {
        let host = &self.network.host;
        let endpoint = backend.address.ip();
        if host.owns(endpoint) {
            return Ok(!endpoint.is_loopback());
        }
        let to_client = self.routes.next_hop(client.ip)?;
        let to_endpoint = self.routes.next_hop(endpoint)?;
        if to_client.interface == to_endpoint.interface {
            // The two are on one bridge, or the endpoint is the client itself.
            return Ok(false);
        }
        if backend.is_local() && !is_remote_pod {
            // Some plugins put a router of their own before the node's pods.
            return Ok(to_endpoint.on_link || (client.outside && host.is_pod(endpoint)));
        }
        // Other nodes route our pods' addresses to us. Hosts outside the pod network may not.
        let is_our_pod = match self.policies.party(client.ip, host).identity {
            Identity::Pod(pod) => pod.is_local,
            _ => to_client.on_link && host.is_pod(client.ip),
        };
        Ok(is_our_pod && (is_remote_pod || is_in_pod_network(host, client.ip, backend)))
    }

    /// Source NAT comes after routing, so it won't do where the client's packets leave by another interface than the
    /// node's, as those of a pod on a cloud's second network card do.
    fn routes_by_source(&mut self, client: IpAddr, endpoint: IpAddr) -> bool {
        let (Ok(to_client), Ok(own)) = (self.routes.next_hop(client), self.routes.next_hop(endpoint)) else {
            return false;
        };
        let forwarded = self.routes.next_hop_from(client, to_client.interface, endpoint);
        !own.is_local() && forwarded.is_ok_and(|forwarded| forwarded.interface != own.interface)
    }

    /// Of several addresses in one subnet the kernel takes the first or the newest, which may be a floating one that
    /// would take the connection with it. The Node's IP does as well, and stays.
    pub fn node_address(&mut self, endpoint: IpAddr) -> SourceAddress {
        let host = &self.network.host;
        let Some(stable) = host.stable_address(Family::of(endpoint)).filter(|a| host.node_ips.contains(&a.ip)) else {
            return SourceAddress::Any;
        };
        let is_sibling = |ip: IpAddr| ip != stable.ip && stable.subnet.contains(&ip);
        let has_sibling =
            host.addresses.iter().any(|other| other.interface == stable.interface && is_sibling(other.ip));
        if !has_sibling {
            return SourceAddress::Any;
        }
        match self.routes.next_hop(endpoint) {
            Ok(hop) if !hop.is_local() && hop.source.is_some_and(is_sibling) => SourceAddress::Node(stable.ip),
            _ => SourceAddress::Any,
        }
    }
}

/// Without `clusterCIDR`, an endpoint on a node counts as a pod if its address is nearer to our pod's than to the
/// Node's. A cloud may drop what has a pod's address and goes to another node's own.
fn is_in_pod_network(host: &Host, our_pod: IpAddr, backend: &Backend) -> bool {
    let ip = backend.address.ip();
    let family = Family::of(ip);
    if host.cluster_cidrs.iter().any(|net| family.holds(net)) {
        return any_contains(&host.cluster_cidrs, ip);
    }
    backend.has_node() && host.stable_ip(family).is_none_or(|node| shared_bits(ip, our_pod) > shared_bits(ip, node))
}

/// It grows with the length of the prefix that two addresses of one family have in common.
fn shared_bits(one: IpAddr, other: IpAddr) -> u32 {
    let bits = |ip| match ip {
        IpAddr::V4(ip) => ip.to_bits().into(),
        IpAddr::V6(ip) => ip.to_bits(),
    };
    u128::leading_zeros(bits(one) ^ bits(other))
}
