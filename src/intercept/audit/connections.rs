//! The hooks that each kind of connection crosses, there and back.

use std::net::{IpAddr, SocketAddr};

use super::clients::{Client, Routes, somebody_outside};
use super::packet::{End, Interface, Packet};
use super::subject::{Endpoint, Frontend, Subject};
use super::trace::{Goal, Stop, Trace};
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Leg {
    /// From a client to a Service.
    First(Client),
    /// From the proxy to an endpoint.
    Dial,
    /// The same with the client's address as its source.
    DialAsClient,
}

pub struct Follower<'a> {
    pub ruleset: &'a Ruleset,
    pub subject: &'a Subject,
    pub routes: Routes,
    /// So many more rules may be looked at. No further connection is followed after that.
    pub steps_left: usize,
}

impl<'a> Follower<'a> {
    fn finish(&mut self, trace: Trace<'a>) -> Vec<Stop<'a>> {
        self.steps_left = self.steps_left.saturating_sub(trace.steps());
        trace.into_stops()
    }

    /// `None` if this client has no reason to dial this frontend, or no steps are left.
    pub fn first_leg(&mut self, client: Client, frontend: &Frontend) -> Option<(Connection, Vec<Stop<'a>>)> {
        let is_outside = matches!(client, Client::Neighbour(_) | Client::Outsider);
        if self.steps_left == 0 || (is_outside && frontend.is_cluster_ip) || (!is_outside && frontend.redirect.outside)
        {
            return None;
        }
        let to = self.dialled_address(frontend)?;
        let connection = Connection { leg: Leg::First(client), protocol: frontend.redirect.protocol, to };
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
                let mut stops = self.follow_incoming(frontend, to, Some(somebody_outside(family)), interface.clone());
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
    fn dialled_address(&self, frontend: &Frontend) -> Option<SocketAddr> {
        let (host, redirect) = (&self.subject.host, frontend.redirect);
        if !redirect.is_node_port() {
            return Some(redirect.address).filter(|address| !address.ip().is_loopback());
        }
        let ips = || host.node_port_ips().filter(|ip| Family::of(*ip) == redirect.family() && !ip.is_loopback());
        let ip = ips().find(|ip| Some(*ip) == host.stable_ip(redirect.family())).or_else(|| ips().next())?;
        Some(SocketAddr::new(ip, redirect.address.port()))
    }

    /// `redirected_to` is the node's address that our rule would choose.
    fn start(&self, frontend: &Frontend, from: End, to: SocketAddr, redirected_to: Option<IpAddr>) -> Trace<'a> {
        let family = frontend.redirect.family();
        let redirects = self.subject.modes.uses_nat(family);
        let destination = End { ip: Some(to.ip()), is_local: self.subject.host.owns(to.ip()) };
        let packet = Packet::first(family, frontend.redirect.protocol, from, destination, to.port());
        let is_for_own_address = destination.is_local && !frontend.redirect.is_node_port();
        let redirect = Goal::Redirect { ip: redirected_to, port: frontend.listener_port, is_for_own_address };
        let goal = if redirects { redirect } else { Goal::Arrive };
        Trace::new(self.ruleset, family, packet, goal)
    }

    fn follow_incoming(
        &mut self,
        frontend: &Frontend,
        to: SocketAddr,
        client: Option<IpAddr>,
        interface: Option<Interface>,
    ) -> Vec<Stop<'a>> {
        let index = interface.as_ref().map(|interface| interface.index);
        let redirected_to = self.subject.modes.redirect_address(&self.subject.host, frontend.redirect, to.ip(), index);
        let mut trace = self.start(frontend, End { ip: client, is_local: false }, to, redirected_to);
        receive(&mut trace, interface.as_ref());
        trace.turn_around();
        trace.packet.set(Field::User, own_user());
        send(&mut trace, interface.as_ref());
        self.finish(trace)
    }

    fn follow_node(&mut self, frontend: &Frontend, to: SocketAddr) -> Vec<Stop<'a>> {
        let loopback = self.routes.interface(LOOPBACK_INDEX);
        let hop = self.routes.to(to.ip()).filter(|_| self.subject.modes.uses_nat(frontend.redirect.family()));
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

    pub fn dial(&mut self, leg: Leg, endpoint: &Endpoint) -> Option<(Connection, Vec<Stop<'a>>)> {
        let Endpoint { protocol, address: to, .. } = *endpoint;
        let (family, marks) = (Family::of(to.ip()), self.subject.marks);
        let hop = self.routes.to(to.ip()).filter(|_| self.steps_left > 0)?;
        let interface = self.routes.interface(hop.interface);
        let (source, goal) = match leg {
            Leg::DialAsClient if hop.is_local() => return None,
            Leg::DialAsClient => {
                (End { ip: Some(somebody_outside(family)), is_local: false }, Goal::MarkReply(marks.reply()))
            }
            _ => (End { ip: hop.source, is_local: true }, Goal::Pass),
        };
        let destination = End { ip: Some(to.ip()), is_local: hop.is_local() };
        let mut packet = Packet::first(family, protocol, source, destination, to.port());
        packet.set(Field::User, own_user());
        if leg == Leg::DialAsClient {
            packet.set(Field::Mark, marks.dial().into());
        }
        let mut trace = Trace::new(self.ruleset, family, packet, goal);
        send(&mut trace, interface.as_ref());
        if !hop.is_local() {
            trace.turn_around();
        }
        receive(&mut trace, interface.as_ref());
        Some((Connection { leg, protocol, to }, self.finish(trace)))
    }
}

fn own_user() -> u128 {
    rustix::process::geteuid().as_raw().into()
}

fn receive(trace: &mut Trace, interface: Option<&Interface>) {
    trace.packet.arrives_on(interface);
    trace.cross(Hook::Prerouting);
    trace.cross(Hook::Input);
}

fn send(trace: &mut Trace, interface: Option<&Interface>) {
    trace.packet.leaves_by(interface);
    trace.cross(Hook::Output);
    trace.cross(Hook::Postrouting);
}
