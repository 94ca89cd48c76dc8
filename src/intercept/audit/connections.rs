//! Takes the first packet of each kind of connection, and its reply, through the netfilter hooks that they cross.

use std::net::{IpAddr, SocketAddr};

use super::clients::{Client, Routes, outsider_address};
use super::kept_address::KeptBy;
use super::landing::FoundLanding;
use super::packet::{End, Interface, Packet};
use super::stop::Stop;
use super::subject::{AuditedEndpoint, AuditedFrontend, Subject};
use super::trace::{Goal, Trace};
use crate::intercept::ruleset::{Field, Ruleset};
use crate::model::{Family, Protocol};
use crate::sys::netlink::nftables::Hook;
use crate::sys::netlink::route::LOOPBACK_INDEX;

/// One connection that an audit follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connection {
    pub leg: Leg,
    pub protocol: Protocol,
    pub to: SocketAddr,
    /// The connection is made only for a client that has failed through kube-proxy.
    pub is_on_failure: bool,
}

/// Which of the two halves of a proxied connection is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Leg {
    /// A client connects to a Service.
    First(Client),
    /// The proxy connects to an endpoint.
    Dial,
    /// The proxy connects to an endpoint with the client's address as its source.
    DialAsClient,
}

/// Follows connections through one reading of the node's rules.
pub struct Follower<'a> {
    pub ruleset: &'a Ruleset,
    pub subject: &'a Subject,
    pub routes: Routes,
    /// The landing address of the family that is being followed.
    pub landing: Option<FoundLanding>,
    /// This many more rules may be looked at. No further connection is followed after that.
    pub steps_left: usize,
}

impl<'a> Follower<'a> {
    fn finish(&mut self, trace: Trace<'a>) -> Vec<Stop<'a>> {
        self.steps_left = self.steps_left.saturating_sub(trace.steps());
        trace.into_stops()
    }

    /// Follows a client's connection to a frontend. Returns `None` if this client has no reason to dial this frontend,
    /// or no steps are left.
    pub fn first_leg(&mut self, client: Client, frontend: &AuditedFrontend) -> Option<(Connection, Vec<Stop<'a>>)> {
        let is_outside = matches!(client, Client::Neighbour(_) | Client::Outsider);
        let is_for_this_client = if is_outside { !frontend.is_cluster_ip } else { !frontend.redirect.outside };
        if self.steps_left == 0 || !is_for_this_client {
            return None;
        }
        let to = self.dialled_address(frontend)?;
        let connection = Connection {
            leg: Leg::First(client),
            protocol: frontend.redirect.protocol,
            to,
            is_on_failure: frontend.is_on_failure,
        };
        let family = frontend.redirect.family();
        let stops = match client {
            Client::Node => self.follow_node(frontend, to),
            Client::Pod(ip) | Client::Neighbour(ip) => {
                let interface = self.routes.interface_to(ip);
                self.follow_incoming(frontend, to, Some(ip), interface)
            }
            Client::Outsider => {
                let uplink = self.subject.host.stable_address(family)?.interface;
                let interface = self.routes.interface(uplink);
                let mut stops = self.follow_incoming(frontend, to, Some(outsider_address(family)), interface.clone());
                // A firewall that admits some addresses is doing its job. It is a fault only if it admits none.
                if let Some(last) = stops.last_mut().filter(|stop| stop.is_certain) {
                    let anyone = self.follow_incoming(frontend, to, None, interface);
                    last.is_certain = anyone.last().is_some_and(|stop| stop.is_certain);
                }
                stops
            }
        };
        Some((connection, stops))
    }

    /// A node port is dialled on the node's main address, if that serves node ports.
    fn dialled_address(&self, frontend: &AuditedFrontend) -> Option<SocketAddr> {
        let host = &self.subject.host;
        let redirect = frontend.redirect;
        if !redirect.is_node_port() {
            return Some(redirect.address).filter(|address| !address.ip().is_loopback());
        }
        let ips = || host.node_port_ips().filter(|ip| Family::of(*ip) == redirect.family() && !ip.is_loopback());
        let ip = ips().find(|ip| Some(*ip) == host.stable_ip(redirect.family())).or_else(|| ips().next())?;
        Some(SocketAddr::new(ip, redirect.address.port()))
    }

    /// `redirected_to` is the local address that our rule would choose.
    fn start(&self, frontend: &AuditedFrontend, from: End, to: SocketAddr, redirected_to: Option<IpAddr>) -> Trace<'a> {
        let family = frontend.redirect.family();
        let is_landing_address = self.landing.is_some_and(|landing| landing.address == to.ip());
        let destination = End { ip: Some(to.ip()), is_local: is_landing_address || self.subject.host.owns(to.ip()) };
        let packet = Packet::first(family, frontend.redirect.protocol, from, destination, to.port());
        let is_for_own_address = destination.is_local && !frontend.redirect.is_node_port();
        let redirect = Goal::Redirect { ip: redirected_to, port: frontend.listener_port, is_for_own_address };
        let goal = if self.subject.modes.uses_nat(family) { redirect } else { Goal::Arrive };
        Trace::new(self.ruleset, family, packet, goal)
    }

    /// Follows a connection from another host. With `client` as `None`, the source address is unknown.
    fn follow_incoming(
        &mut self,
        frontend: &AuditedFrontend,
        to: SocketAddr,
        client: Option<IpAddr>,
        interface: Option<Interface>,
    ) -> Vec<Stop<'a>> {
        let index = interface.as_ref().map(|interface| interface.index);
        let host = &self.subject.host;
        let source = client.unwrap_or(outsider_address(frontend.redirect.family()));
        let redirected_to = match self.landing {
            Some(landing) if landing.takes(host, source) => Some(landing.address),
            _ => self.subject.modes.redirect_address(host, frontend.redirect, to.ip(), index),
        };
        let mut trace = self.start(frontend, End { ip: client, is_local: false }, to, redirected_to);
        receive(&mut trace, interface.as_ref());
        trace.turn_around();
        trace.packet.set(Field::User, own_user());
        send(&mut trace, interface.as_ref());
        self.finish(trace)
    }

    /// Follows a connection from a program on the node itself, which comes back in through loopback.
    fn follow_node(&mut self, frontend: &AuditedFrontend, to: SocketAddr) -> Vec<Stop<'a>> {
        let loopback = self.routes.interface(LOOPBACK_INDEX);
        let uses_nat = self.subject.modes.uses_nat(frontend.redirect.family());
        let hop = if uses_nat { self.routes.next_hop(to.ip()) } else { None };
        let source = End { ip: hop.and_then(|hop| hop.source), is_local: true };
        let redirected_to =
            self.subject.modes.redirect_address(&self.subject.host, frontend.redirect, to.ip(), Some(LOOPBACK_INDEX));
        let mut trace = self.start(frontend, source, to, redirected_to);
        // All of OUTPUT sees the interface of the route before NAT.
        let before_nat = hop.map_or(loopback.clone(), |hop| self.routes.interface(hop.interface));
        trace.packet.leaves_by(before_nat.as_ref());
        trace.cross(Hook::Output);
        trace.packet.leaves_by(loopback.as_ref());
        trace.cross(Hook::Postrouting);
        receive(&mut trace, loopback.as_ref());
        trace.turn_around();
        trace.packet.set(Field::User, own_user());
        send(&mut trace, loopback.as_ref());
        self.finish(trace)
    }

    /// Follows the proxy's connection to an endpoint. `kept_by` is given if that has a client's address. Returns `None`
    /// if it has no route or can't be followed, or no steps are left.
    pub fn dial(&mut self, endpoint: &AuditedEndpoint, kept_by: Option<KeptBy>) -> Option<(Connection, Vec<Stop<'a>>)> {
        let AuditedEndpoint { protocol, address: to, is_on_failure, .. } = *endpoint;
        if self.steps_left == 0 {
            return None;
        }
        let family = Family::of(to.ip());
        let marks = self.subject.marks;
        let hop = self.routes.next_hop(to.ip())?;
        let interface = self.routes.interface(hop.interface);
        let node = End { ip: hop.source, is_local: true };
        let client = End { ip: Some(outsider_address(family)), is_local: false };
        let (leg, source, goal) = match kept_by {
            None => (Leg::Dial, node, Goal::Pass),
            Some(_) if hop.is_local() => return None,
            Some(KeptBy::SourceNat) => (Leg::DialAsClient, node, Goal::SourceNat { node, client }),
            Some(KeptBy::Binding) => (Leg::DialAsClient, client, Goal::MarkReply(marks.reply())),
        };
        let destination = End { ip: Some(to.ip()), is_local: hop.is_local() };
        let mut packet = Packet::first(family, protocol, source, destination, to.port());
        packet.set(Field::User, own_user());
        if kept_by == Some(KeptBy::Binding) {
            packet.set(Field::Mark, marks.dial().into());
        }
        let mut trace = Trace::new(self.ruleset, family, packet, goal);
        send(&mut trace, interface.as_ref());
        // A dial to the node itself comes back in through loopback. For any other, what comes in is the reply.
        if !hop.is_local() {
            trace.turn_around();
        }
        receive(&mut trace, interface.as_ref());
        Some((Connection { leg, protocol, to, is_on_failure }, self.finish(trace)))
    }
}

pub(super) fn own_user() -> u128 {
    rustix::process::geteuid().as_raw().into()
}

pub(super) fn receive(trace: &mut Trace, interface: Option<&Interface>) {
    trace.packet.arrives_on(interface);
    trace.cross(Hook::Prerouting);
    trace.cross(Hook::Input);
}

pub(super) fn send(trace: &mut Trace, interface: Option<&Interface>) {
    trace.packet.leaves_by(interface);
    trace.cross(Hook::Output);
    trace.cross(Hook::Postrouting);
}
