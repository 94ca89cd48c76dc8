//! Follows the connections that the kernel routes without us: those that kube-proxy translates, and those that other
//! nodes make to this node's pods.

use std::io;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::bypass::BypassCommand;
use super::clients::{self, Client, Routes, outsider_address};
use super::connections::{own_user, receive, send};
use super::packet::{End, Interface, Packet};
use super::stop::{Effect, Stop};
use super::trace::{Goal, Trace};
use crate::intercept::kube_proxy::{self, ServiceMaps, endpoint_of_chain, find_ipvs_interface};
use crate::intercept::ruleset::{ChainPath, Field, Ruleset, Scope};
use crate::intercept::tables;
use crate::model::{Family, Host, PortKey, Protocol};
use crate::sys::netlink::Netlink;
use crate::sys::netlink::nftables::Hook;
use crate::sys::netlink::route::{self, LOOPBACK_INDEX};

/// How the names of Docker's and libvirt's bridges begin, whose guests are no pods.
const OTHER_BRIDGES: [&str; 3] = ["docker", "br-", "virbr"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sender {
    Node,
    Pod(IpAddr),
    /// Anyone outside the cluster. A firewall that admits some of them is doing its job.
    Outsider,
}

/// Where on a connection's path a chain is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// It sees the Service's address, ahead of any proxy.
    BeforeNat,
    Forward,
    /// It guards the node itself, or comes after routing.
    Host,
}

/// A chain that stops a routed connection, or may.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    pub chain: ChainPath,
    pub stage: Stage,
    pub effect: Effect,
    pub is_certain: bool,
    pub hits_replies: bool,
    /// The commands that get the connection past it. There is none if a name in them could not safely be typed.
    pub commands: Vec<BypassCommand>,
}

impl Block {
    fn new(stop: &Stop, stage: Stage, commands: Vec<BypassCommand>) -> Self {
        let Stop { effect, is_certain, is_reply: hits_replies, .. } = *stop;
        Self { chain: stop.table.path(&stop.path), stage, effect, is_certain, hits_replies, commands }
    }

    fn of_translated(stop: &Stop, protocol: Protocol, dialled: SocketAddr, endpoint: SocketAddr) -> Self {
        let (stage, to) = match stop.hook {
            Hook::Forward => (Stage::Forward, endpoint),
            _ if stop.is_redirected => (Stage::Host, endpoint),
            _ => (Stage::BeforeNat, dialled),
        };
        Self::new(stop, stage, Vec::from_iter(BypassCommand::for_translated(stop, protocol, to)))
    }
}

/// What kube-proxy's rules do with a Service's address.
#[derive(Debug, Default)]
pub struct Translation {
    /// Some rule gives the address's connections another destination, or may.
    pub exists: bool,
    /// The endpoints that the rules name, as far as those can be read.
    pub endpoints: Vec<SocketAddr>,
}

/// One end of a routed connection, with the interface that leads to it.
struct Party {
    end: End,
    interface: Option<Interface>,
}

/// One reading of the node's rules.
pub struct RoutedPaths<'a> {
    host: &'a Host,
    ruleset: Ruleset,
    maps: ServiceMaps,
    has_ipvs: bool,
    routes: Routes,
}

impl<'a> RoutedPaths<'a> {
    pub fn read(host: &'a Host) -> io::Result<Self> {
        let mut netfilter = Netlink::netfilter().ok();
        let chains = tables::read_chains(netfilter.as_mut())?;
        Ok(Self {
            host,
            ruleset: Ruleset::read(netfilter.as_mut(), &chains, Scope::Everything)?,
            maps: ServiceMaps::read(netfilter.as_mut()),
            has_ipvs: find_ipvs_interface().is_some(),
            routes: Routes::new(Netlink::route()?),
        })
    }

    pub fn translation(&mut self, sender: Sender, port: &PortKey, dialled: SocketAddr) -> Translation {
        if self.maps.has(port.protocol, dialled) {
            let tables = self
                .ruleset
                .tables
                .iter()
                .filter(|table| table.id.name == kube_proxy::TABLE && table.serves(port.family));
            let chains = tables.flat_map(|table| table.chains.keys());
            return Translation {
                exists: true,
                endpoints: chains.filter_map(|chain| endpoint_of_chain(chain, port)).collect(),
            };
        }
        // IPVS takes only the addresses that the node has, so kube-proxy adds every Service's to an interface.
        if self.has_ipvs && self.host.owns(dialled.ip()) {
            return Translation { exists: true, endpoints: Vec::new() };
        }
        let from = self.party_of(sender, dialled);
        let goal = Goal::Translate { endpoint: dialled, is_local: false };
        let mut trace = Trace::new(&self.ruleset, port.family, self.packet(&from, port.protocol, dialled), goal);
        trace.packet.arrives_on(from.interface.as_ref());
        trace.cross(if sender == Sender::Node { Hook::Output } else { Hook::Prerouting });
        let endpoints = trace.steered_to.iter().filter_map(|text| text.parse().ok()).collect();
        // A packet that is stopped earlier never meets the rule.
        let exists = !trace.steered_to.is_empty()
            || trace.into_stops().iter().any(|stop| stop.is_certain && !stop.is_redirected);
        Translation { exists, endpoints }
    }

    /// What stops a connection to `dialled` that kube-proxy sends to `endpoint`: the chain that is certain to, or else
    /// the last that may.
    pub fn through_service(
        &mut self,
        sender: Sender,
        protocol: Protocol,
        dialled: SocketAddr,
        endpoint: SocketAddr,
    ) -> Option<Block> {
        let mut from = self.party_of(sender, dialled);
        let goal = Goal::Translate { endpoint, is_local: self.host.owns(endpoint.ip()) };
        let mut block =
            Block::of_translated(&self.follow(&from, goal, protocol, dialled, endpoint)?, protocol, dialled, endpoint);
        if sender == Sender::Outsider {
            from.end.ip = None;
            block.is_certain &= self.follow(&from, goal, protocol, dialled, endpoint).is_some_and(|any| any.is_certain);
        }
        Some(block)
    }

    /// What stops a connection that another node makes to a pod of this one, with the address that it would come from.
    /// Returns `None` also if no route leads to another node.
    pub fn blocks_other_nodes(&mut self, protocol: Protocol, pod: SocketAddr) -> Option<(IpAddr, Block)> {
        let family = Family::of(pod.ip());
        let routes = self.routes.main_table(family).iter().filter(|route| route.gateway.is_some());
        // A route to other pods is best. Where the network routes them, the router's address stands for a node's.
        let route = *routes.max_by_key(|route| (self.host.is_pod(route.to.addr()), route.to.prefix_len() > 0))?;
        let has_tunnel_address = self.host.addresses.iter().any(|own| {
            own.interface == route.interface
                && Family::of(own.ip) == family
                && own.subnet.prefix_len() == own.subnet.max_prefix_len()
        });
        // Over a tunnel, a node sends from the tunnel's address, which is in its own pods' range.
        let is_tunnelled = has_tunnel_address && route.to.prefix_len() > 0 && !route.to.contains(&route.gateway?);
        let source = if is_tunnelled { route.to.addr() } else { route.gateway? };
        let from =
            Party { end: End { ip: Some(source), is_local: false }, interface: self.routes.interface(route.interface) };
        let on_its_link = self.host.addresses.iter().map(|own| &own.subnet);
        let ranges = self.host.node_pod_cidrs.iter().chain(on_its_link).chain(self.host.pod_ranges());
        let pods = ranges.copied().find(|net| net.contains(&pod.ip())).unwrap_or(pod.ip().into());
        let stop = self.follow(&from, Goal::Pass, protocol, pod, pod)?;
        let commands = BypassCommand::for_pods(&stop, pods).map(Vec::from).unwrap_or_default();
        Some((source, Block::new(&stop, Stage::Forward, commands)))
    }

    /// The pods of this node that its rules, routes and neighbour table tell of, and the first that each bridge would have.
    pub fn local_pods(&mut self, family: Family) -> Vec<IpAddr> {
        let links = Netlink::route().and_then(|mut netlink| route::links(&mut netlink)).unwrap_or_default();
        let uplink = self.host.stable_address(family).map(|address| address.interface);
        let may_lead_to_pods = |index: u32| {
            let link = links.iter().find(|link| link.index == index && Some(index) != uplink);
            link.is_some_and(|link| {
                ["bridge", "veth"].contains(&link.kind.as_str())
                    && !OTHER_BRIDGES.iter().any(|name| link.name.starts_with(name))
            })
        };
        let on_bridges = self.host.addresses.iter().filter(|own| own.routable && may_lead_to_pods(own.interface));
        let mut candidates: Vec<_> = on_bridges.filter_map(|own| clients::address_after(own.ip)).collect();
        for route in self.routes.main_table(family) {
            if route.gateway.is_none() && route.to == IpNet::from(route.to.addr()) && may_lead_to_pods(route.interface)
            {
                candidates.push(route.to.addr());
            }
        }
        let mut pods = Vec::new();
        for client in clients::find(&self.ruleset, family, self.host, &candidates, &mut self.routes) {
            if let Client::Pod(ip) = client
                && (self.host.is_pod(ip) || self.routes.next_hop(ip).is_some_and(|hop| may_lead_to_pods(hop.interface)))
            {
                pods.push(ip);
            }
        }
        pods
    }

    fn party_of(&mut self, sender: Sender, dialled: SocketAddr) -> Party {
        let family = Family::of(dialled.ip());
        match sender {
            Sender::Node => {
                let hop = self.routes.next_hop(dialled.ip());
                let interface = hop.and_then(|hop| self.routes.interface(hop.interface));
                Party { end: End { ip: hop.and_then(|hop| hop.source), is_local: true }, interface }
            }
            Sender::Pod(ip) => {
                Party { end: End { ip: Some(ip), is_local: false }, interface: self.routes.interface_to(ip) }
            }
            Sender::Outsider => {
                let uplink = self.host.stable_address(family).and_then(|own| self.routes.interface(own.interface));
                Party { end: End { ip: Some(outsider_address(family)), is_local: false }, interface: uplink }
            }
        }
    }

    fn packet(&self, from: &Party, protocol: Protocol, dialled: SocketAddr) -> Packet {
        let to = End { ip: Some(dialled.ip()), is_local: self.host.owns(dialled.ip()) };
        let mut packet = Packet::first(Family::of(dialled.ip()), protocol, from.end, to, dialled.port());
        if from.end.is_local {
            packet.set(Field::User, own_user());
        }
        packet
    }

    fn follow(
        &mut self,
        from: &Party,
        goal: Goal,
        protocol: Protocol,
        dialled: SocketAddr,
        endpoint: SocketAddr,
    ) -> Option<Stop<'_>> {
        let is_on_the_node = self.host.owns(endpoint.ip());
        let onward = if is_on_the_node {
            self.routes.interface(LOOPBACK_INDEX)
        } else {
            self.routes.interface_to(endpoint.ip())
        };
        let (back, onward) = (from.interface.as_ref(), onward.as_ref());
        let mut trace = Trace::new(&self.ruleset, Family::of(dialled.ip()), self.packet(from, protocol, dialled), goal);
        if from.end.is_local {
            // All of OUTPUT sees the interface of the route before NAT.
            trace.packet.leaves_by(back);
            trace.cross(Hook::Output);
            trace.packet.leaves_by(onward);
            trace.cross(Hook::Postrouting);
            if !is_on_the_node {
                trace.turn_around();
            }
            receive(&mut trace, onward);
        } else if is_on_the_node {
            receive(&mut trace, back);
            trace.turn_around();
            send(&mut trace, back);
        } else {
            forward(&mut trace, back, onward);
            trace.turn_around();
            forward(&mut trace, onward, back);
        }
        trace.into_stops().pop()
    }
}

fn forward(trace: &mut Trace, from: Option<&Interface>, to: Option<&Interface>) {
    trace.packet.arrives_on(from);
    trace.cross(Hook::Prerouting);
    trace.packet.leaves_by(to);
    trace.cross(Hook::Forward);
    trace.cross(Hook::Postrouting);
}
