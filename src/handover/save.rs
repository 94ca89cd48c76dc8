//! Turns the paused workers' state into a message and its file descriptors.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};

use base64::prelude::{BASE64_STANDARD, Engine};

use super::wire::{SavedConnection, SavedFlow, SavedPending, SavedPort, SavedSide, SavedTraffic};
use crate::balance::Millis;
use crate::dataplane::{Client, Connection, Dataplane, Paused, Pending, ServedPort, Side, SourcePort};
use crate::stats::CloseReason;
use crate::sys;

pub fn traffic<'a>(dataplane: &'a Dataplane, paused: &'a Paused) -> (SavedTraffic, Vec<BorrowedFd<'a>>) {
    save(dataplane, paused, paused.connections())
}

/// The file descriptors are those of the flows.
pub fn all_but_connections<'a>(dataplane: &'a Dataplane, paused: &'a Paused) -> (SavedTraffic, Vec<BorrowedFd<'a>>) {
    save(dataplane, paused, std::iter::empty())
}

fn save<'a>(
    dataplane: &'a Dataplane,
    paused: &'a Paused,
    connections: impl Iterator<Item = &'a Connection>,
) -> (SavedTraffic, Vec<BorrowedFd<'a>>) {
    let mut saver = Saver { now: sys::now_millis(), fds: Vec::new() };
    let mut traffic = SavedTraffic::default();
    for group in group_by_port(dataplane, connections) {
        traffic.ports.push(saver.port(group));
    }
    for (listener, flows) in paused.flows_by_listener() {
        let mut saved = Vec::new();
        for flow in flows {
            saver.fds.push(flow.socket.as_fd());
            let idle = saver.age(flow.state.last_active);
            saved.push(SavedFlow { endpoint: flow.endpoint.address, idle, state: flow.state });
        }
        traffic.flows.push((listener, saved));
    }
    for (SourcePort { port, endpoint }, until) in dataplane.quarantine().entries() {
        if until > saver.now {
            traffic.quarantined.push((port, endpoint, until - saver.now));
        }
    }
    (traffic, saver.fds)
}

struct PortGroup<'a> {
    port: &'a ServedPort,
    /// The port's Service is gone, and only connections keep it alive.
    is_orphan: bool,
    connections: Vec<&'a Connection>,
}

/// Ports that have never had a client are left out, which keeps the pause short among thousands of idle Services.
fn group_by_port<'a>(
    dataplane: &'a Dataplane,
    connections: impl Iterator<Item = &'a Connection>,
) -> impl Iterator<Item = PortGroup<'a>> {
    // The key is the address in memory, because a Service that was deleted and made again has two ports of one name.
    let mut groups = BTreeMap::new();
    for port in dataplane.ports() {
        if port.stats.nonzero_counters().next().is_some() {
            groups.insert(std::ptr::from_ref(&**port), PortGroup { port, is_orphan: false, connections: Vec::new() });
        }
    }
    for connection in connections {
        let port = connection.port();
        let orphan = PortGroup { port, is_orphan: true, connections: Vec::new() };
        groups.entry(std::ptr::from_ref(port)).or_insert(orphan).connections.push(connection);
    }
    groups.into_values()
}

/// Collects the file descriptors in the order in which the message names them.
struct Saver<'a> {
    now: Millis,
    fds: Vec<BorrowedFd<'a>>,
}

impl<'a> Saver<'a> {
    fn age(&self, time: Millis) -> Millis {
        self.now.saturating_sub(time)
    }

    fn port(&mut self, PortGroup { port, is_orphan, connections }: PortGroup<'a>) -> SavedPort {
        let drain_timeout = port.balancer.policies().drain_timeout.map(|timeout| timeout.as_millis() as u64);
        let mut saved = SavedPort {
            turns: port.balancer.cursors().map(|turn| turn as u64),
            connections: connections.into_iter().map(|connection| self.connection(connection)).collect(),
            ..SavedPort::without_state(port.key.clone(), drain_timeout)
        };
        if !is_orphan {
            for (counter, value) in port.stats.nonzero_counters() {
                saved.counters.insert(counter.name().into(), value);
            }
            for reason in CloseReason::ALL.into_iter().filter(|reason| port.stats.closes(*reason) > 0) {
                saved.closes.insert(reason.name().into(), port.stats.closes(reason));
            }
            saved.connects = port.stats.connects().into();
            for (client, endpoint, since) in port.balancer.sticky_clients() {
                saved.affinity.push((client, endpoint, self.age(since)));
            }
        }
        saved
    }

    fn connection(&mut self, connection: &'a Connection) -> SavedConnection {
        let state = connection.state();
        let client = self.side(connection.client());
        match connection.upstream() {
            None => {
                let Client { ip, outside, policy, .. } = state.client;
                SavedConnection::Dialling { client, state: Some(state), ip, outside, policy }
            }
            Some(upstream) => SavedConnection::Up {
                sides: [client, self.side(&upstream.side)],
                endpoint: upstream.endpoint.address,
                left: upstream.endpoint.left_at().map(|time| self.age(time)),
                state: Some(state),
                has_keepalive: state.has_keepalive,
            },
        }
    }

    fn side(&mut self, side: &'a Side) -> SavedSide {
        self.fds.push(side.socket.as_fd());
        let pending = match side.pending.as_deref() {
            None => None,
            Some(Pending::Bytes { data, urgent }) => {
                Some(SavedPending::Bytes { base64: BASE64_STANDARD.encode(data), urgent: *urgent })
            }
            Some(Pending::Piped { pipe, length }) => {
                self.fds.extend([pipe.read.as_fd(), pipe.write.as_fd()]);
                Some(SavedPending::Piped { length: *length })
            }
        };
        SavedSide { pending, has_source_nat: side.has_source_nat, state: side.stream.state() }
    }
}
