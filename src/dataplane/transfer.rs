//! Paused workers, whose connections can be read out for a successor or filled in from a predecessor.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use socket2::Socket;

use super::Dataplane;
use super::dialer::Caller;
use super::port::{Port, Ticket};
use super::tcp::{Arrival, Break, Connection, Held, Link, Pipe, Side, Upstream};
use super::udp::{Flow, FlowKey, SourcePort, rest_session};
use super::worker::{Command, Shared, Worker};
use crate::balance::Millis;
use crate::model::{ListenerId, PortKey, TrafficPolicy};

/// One socket of a connection and the stream that is read from it. Borrowed on the way out, owned on the way in.
pub struct SideState<S, H> {
    pub socket: S,
    pub held: Option<H>,
    pub ended: bool,
    pub done: bool,
    pub broken: Option<Break>,
}

pub enum ConnectionState<S, H> {
    /// Nothing has been read from the client, so the dial simply starts again.
    Dialling {
        client: SideState<S, H>,
        ip: IpAddr,
        outside: bool,
        policy: TrafficPolicy,
    },
    Up {
        sides: [SideState<S, H>; 2],
        endpoint: SocketAddr,
        left_at: Option<Millis>,
        armed: bool,
    },
}

pub struct FlowState<S> {
    pub socket: S,
    pub client: SocketAddr,
    pub local: Option<IpAddr>,
    pub endpoint: SocketAddr,
    pub last_active: Millis,
    pub unanswered: bool,
    pub retired: bool,
}

/// The workers go on when this is dropped.
pub struct Paused(Vec<(Box<Worker>, Sender<Box<Worker>>)>);

impl Paused {
    pub(super) fn new(shared: &Shared) -> Self {
        let ask = |worker: &super::worker::Handle| {
            let ((lend, lent), (give_back, back)) = (mpsc::channel(), mpsc::channel());
            worker.send(Command::Pause(lend, back));
            (lent, give_back)
        };
        let asked: Vec<_> = shared.workers.iter().map(ask).collect();
        let mut paused = Self(asked.into_iter().filter_map(|(lent, back)| Some((lent.recv().ok()?, back))).collect());
        // A worker may have passed a client to one that had stopped already.
        paused.catch_up();
        paused
    }

    /// Carries out the commands sent since the pause.
    pub fn catch_up(&mut self) {
        self.0.iter_mut().for_each(|(worker, _)| drop(worker.obey()));
    }

    /// Says that the sockets are about to be shared with a process that may never take them over.
    pub fn note_copies(&mut self) {
        self.0.iter_mut().for_each(|(worker, _)| worker.context.others_have_copies = true);
    }

    /// Ends the workers without letting them run again.
    pub fn abandon(mut self) {
        self.0.clear();
    }

    /// The same, with a reset for each connection.
    pub fn reset_all(mut self) {
        self.0.iter_mut().for_each(|(worker, _)| worker.connections.reset_all(&worker.context));
        self.abandon();
    }

    pub fn connections(&self) -> impl Iterator<Item = (&Port, ConnectionState<&Socket, &Held>)> {
        self.0.iter().flat_map(|(worker, _)| worker.connections.iter()).map(|connection| {
            let client = lend(&connection.client);
            let state = match &connection.link {
                Link::Dialling(dial) => ConnectionState::Dialling {
                    client,
                    ip: dial.caller.ip,
                    outside: dial.caller.outside,
                    policy: dial.policy,
                },
                Link::Up(Upstream { side, lease, .. }) => ConnectionState::Up {
                    sides: [client, lend(side)],
                    endpoint: lease.address,
                    left_at: lease.left_at(),
                    armed: connection.armed,
                },
            };
            (&*connection.ticket, state)
        })
    }

    /// The marks that the sockets to endpoints bear.
    pub fn dial_marks(&self) -> impl Iterator<Item = u32> {
        let connections = self.0.iter().flat_map(|(worker, _)| worker.connections.iter());
        let dialled = connections.filter_map(|connection| match &connection.link {
            Link::Up(upstream) => Some(&upstream.side.socket),
            Link::Dialling(_) => None,
        });
        let flows = self.0.iter().flat_map(|(worker, _)| worker.flows.iter()).map(|flow| &flow.socket);
        dialled.chain(flows).filter_map(|socket| socket.mark().ok())
    }

    /// Whether any UDP client may still be waiting for an answer.
    pub fn awaits_udp_answers(&self) -> bool {
        let now = crate::sys::now_millis();
        self.0.iter().flat_map(|(worker, _)| worker.flows.iter()).any(|flow| flow.has_answers_due(now))
    }

    /// By listener.
    pub fn flows(&self) -> Vec<(ListenerId, Vec<FlowState<&Socket>>)> {
        let mut groups = BTreeMap::new();
        for flow in self.0.iter().flat_map(|(worker, _)| worker.flows.iter()) {
            let (_, group) =
                groups.entry(Arc::as_ptr(&flow.listener)).or_insert_with(|| (flow.listener.id(), Vec::new()));
            group.push(FlowState {
                socket: &flow.socket,
                client: flow.key.client,
                local: flow.key.local,
                endpoint: flow.lease.address,
                last_active: flow.last_active,
                unanswered: flow.unanswered,
                retired: flow.retired,
            });
        }
        groups.into_values().collect()
    }

    pub fn restore_connection(&mut self, port: &Arc<Port>, state: ConnectionState<Socket, Held>) -> io::Result<()> {
        let least_busy = self.0.iter_mut().map(|(worker, _)| worker).min_by_key(|worker| worker.connections.count());
        let worker = least_busy.ok_or(io::ErrorKind::NotFound)?;
        let (ticket, now) = (Ticket::new(port), crate::sys::now_millis());
        worker.connections.restore(&mut worker.context, |slot| match state {
            ConnectionState::Dialling { client, ip, outside, policy } => {
                let arrival = Arrival { socket: client.socket, caller: Caller { ip, outside }, policy, ticket };
                let mut connection = Connection::dialling(slot, arrival, now);
                connection.client.broken = client.broken;
                connection
            }
            ConnectionState::Up { sides: [client, backend], endpoint, left_at, armed } => {
                let upstream = Upstream {
                    side: own(backend),
                    lease: port.balancer.resume(endpoint, left_at.unwrap_or(now)),
                    leg: 1,
                };
                let mut connection = Connection::new(slot, ticket, own(client), Link::Up(upstream), now);
                connection.armed = armed;
                connection
            }
        })?;
        worker.publish_load();
        Ok(())
    }

    /// A flow whose listener is no longer wanted ends here.
    pub fn restore_flow(&mut self, dataplane: &Dataplane, id: &ListenerId, state: FlowState<Socket>) -> io::Result<()> {
        let Some(listener) = dataplane.listener(id) else {
            rest_session(&state.socket, state.endpoint, state.last_active, &dataplane.shared);
            return Ok(());
        };
        let (worker, _) = self.0.get_mut(listener.port.worker).ok_or(io::ErrorKind::NotFound)?;
        worker.flows.restore(&mut worker.context, |slot| {
            let key = FlowKey::new(listener, state.client, state.local);
            let lease = listener.port.balancer.resume(state.endpoint, state.last_active);
            let mut flow = Flow::new(slot, listener, key, state.socket, lease, state.last_active);
            (flow.unanswered, flow.retired, flow.balance) = (state.unanswered, state.retired, i32::MIN / 2);
            flow.answers_due = state.unanswered.into();
            flow
        })
    }
}

impl Drop for Paused {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|(worker, give_back)| drop(give_back.send(worker)));
    }
}

impl Dataplane {
    /// The UDP source ports that no new flow may have, each with the end of its rest.
    pub fn resting_ports(&self) -> Vec<(SourcePort, Millis)> {
        self.shared.resting.entries()
    }

    pub fn restore_resting_port(&self, source: SourcePort, until: Millis) {
        self.shared.resting.add(source, until);
    }

    pub fn restore_pipe(&self, read: OwnedFd, write: OwnedFd) -> Pipe {
        Pipe::inherited(read, write, &self.shared.pipe_quota)
    }

    /// The port of this name; if its Service is gone, one that only carries the connections that outlive it.
    pub fn port_or_orphan(&mut self, key: &PortKey, drain_timeout: Option<std::time::Duration>) -> Arc<Port> {
        self.port(key).cloned().unwrap_or_else(|| {
            let port = self.new_port(key);
            port.balancer.update(&[], crate::model::Policies { drain_timeout, ..Default::default() }, 1);
            port
        })
    }
}

fn lend(side: &Side) -> SideState<&Socket, &Held> {
    SideState {
        socket: &side.socket,
        held: side.held.as_deref(),
        ended: side.ended,
        done: side.done,
        broken: side.broken,
    }
}

fn own(state: SideState<Socket, Held>) -> Side {
    let mut side = Side::new(state.socket);
    (side.held, side.ended, side.done, side.broken) = (state.held.map(Box::new), state.ended, state.done, state.broken);
    side
}
