//! One UDP flow, and its move to another endpoint when its own refuses.

use std::io;
use std::mem::take;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use socket2::Socket;

use super::{FlowKey, SourcePort};
use crate::balance::{Lease, Millis};
use crate::dataplane::dialer::Caller;
use crate::dataplane::listener::Listener;
use crate::dataplane::poll::{Kind, Slot, Token};
use crate::dataplane::port::Ticket;
use crate::dataplane::worker::{Context, Shared};
use crate::model::{EndpointScope, TrafficPolicy};
use crate::stats::Counter;
use crate::sys;

/// The least time that an answer is waited for. Resolvers wait as long.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const ANSWER_WAIT: Millis = ANSWER_TIMEOUT.as_millis() as Millis;
/// Datagrams this close together are one request, such as the A and AAAA queries of one lookup.
const BURST: Millis = 10;
const MAX_KEPT: usize = 4 << 10;
/// Tries to get a source port that is not resting.
const MAX_DIALS: usize = 16;
/// More than a socket's error queue holds by default.
const MAX_ERRORS: usize = 1024;

#[derive(PartialEq, Eq)]
pub enum Fate {
    Open,
    Over,
}

pub struct Flow {
    pub slot: Slot,
    pub key: FlowKey,
    pub listener: Arc<Listener>,
    pub socket: Socket,
    pub lease: Lease,
    pub last_active: Millis,
    /// The client spoke last.
    pub unanswered: bool,
    /// Datagrams of the present exchange that have had no answer. The first answer to a lookup leaves the second due.
    pub answers_due: u8,
    /// It may not use its endpoint any more and another flow has taken its place; answers under way are still passed on.
    pub retired: bool,
    /// The latest unanswered burst, each datagram behind its length, to send again if the endpoint refuses it.
    kept: Vec<u8>,
    kept_at: Millis,
    /// Datagrams sent less those received. A flow of the previous process starts far from 0, as it is not known.
    pub balance: i32,
    /// The endpoints that have refused that burst.
    refused_by: Vec<SocketAddr>,
    _ticket: Ticket,
}

fn token(slot: Slot) -> Token {
    Token { kind: Kind::Flow, slot, leg: 0 }
}

fn source_port(socket: &Socket, endpoint: SocketAddr) -> Option<SourcePort> {
    Some(SourcePort { port: sys::local_address(socket)?.port(), endpoint })
}

/// Keeps other clients off the source port of a flow that is about to be closed. Its endpoint may count on the session
/// for as long as the flow would have lasted, and send to it unasked.
pub fn rest_session(socket: &Socket, endpoint: SocketAddr, last_active: Millis, shared: &Shared) {
    let idle_timeout = shared.options.udp_idle_timeout.as_millis() as Millis;
    let end = last_active.saturating_add(idle_timeout).max(sys::now_millis());
    if let Some(source) = source_port(socket, endpoint) {
        shared.resting.add(source, end.saturating_add(ANSWER_WAIT));
    }
}

/// A socket to an endpoint that is not in `tried`, to which those that fail here are added.
fn attach(
    slot: Slot,
    listener: &Listener,
    client: SocketAddr,
    mut first: Option<Lease>,
    tried: &mut Vec<SocketAddr>,
    context: &mut Context,
) -> Option<(Socket, Lease)> {
    let (port, admission) = (&listener.port, listener.admission.load());
    let caller = Caller { ip: client.ip(), outside: admission.scope == EndpointScope::Outside };
    loop {
        let lease =
            first.take().or_else(|| port.pick(admission.scope.policy(caller.ip), caller.ip, tried, context.now))?;
        if !tried.is_empty() {
            port.stats.count(Counter::DialRetries);
        }
        let terrain = context.shared.terrain();
        let dials = std::iter::repeat_with(|| context.dialer.dial(&terrain, port, caller, &lease)).take(MAX_DIALS);
        let resting = &context.shared.resting;
        // Asking for the port takes a system call.
        let is_resting = |socket: &Socket| {
            !resting.is_empty()
                && source_port(socket, lease.address).is_some_and(|source| resting.holds(source, context.now))
        };
        let socket = dials.into_iter().find(|socket| !socket.as_ref().is_ok_and(is_resting));
        let socket = socket.unwrap_or_else(|| Err(Errno::ADDRINUSE.into()));
        match socket.and_then(|socket| context.poll.watch_input(&socket, token(slot)).map(|()| socket)) {
            Ok(socket) => {
                lease.connections.fetch_add(1, Relaxed);
                return Some((socket, lease));
            }
            Err(error) => terrain.failed(port, caller.ip, &lease, &error, context.now),
        }
        tried.push(lease.address);
    }
}

impl Flow {
    pub fn new(slot: Slot, listener: &Arc<Listener>, key: FlowKey, socket: Socket, lease: Lease, now: Millis) -> Self {
        Self {
            slot,
            key,
            listener: listener.clone(),
            socket,
            lease,
            last_active: now,
            unanswered: false,
            answers_due: 0,
            retired: false,
            kept: Vec::new(),
            kept_at: 0,
            balance: 0,
            refused_by: Vec::new(),
            _ticket: Ticket::new(&listener.port),
        }
    }

    pub(super) fn open(
        slot: Slot,
        listener: &Arc<Listener>,
        key: FlowKey,
        first: Lease,
        context: &mut Context,
    ) -> Option<Self> {
        let (socket, lease) = attach(slot, listener, key.client, Some(first), &mut Vec::new(), context)?;
        Some(Self::new(slot, listener, key, socket, lease, context.now))
    }

    /// An answer soon after the query is part of the same use.
    pub(super) fn was_used_after(&self, time: Millis) -> bool {
        self.last_active > time + 100
    }

    /// Whether each datagram has had exactly one answer, and nothing more has come.
    pub(super) fn is_settled(&self) -> bool {
        !self.retired && self.balance == 0 && recv(&self.socket, &mut [0], RecvFlags::PEEK).err() == Some(Errno::AGAIN)
    }

    pub(super) fn reassign(&mut self, key: FlowKey, lease: Lease) {
        lease.connections.fetch_add(1, Relaxed);
        (self.key, self.lease) = (key, lease);
    }

    pub(super) fn watch(&self, context: &Context) -> io::Result<()> {
        context.poll.watch_input(&self.socket, token(self.slot))
    }

    /// Comes before its socket is closed.
    pub(super) fn let_go(&self, context: &mut Context) {
        if self.listener.port.is_dns() {
            self.rest_query(context);
        } else {
            rest_session(&self.socket, self.lease.address, self.last_active, &context.shared);
        }
        if context.others_have_copies {
            context.poll.forget(&self.socket);
        }
    }

    /// DNS makes a flow for each query, and would run out of ports if each rested as long as a session's.
    fn rest_query(&self, context: &Context) {
        let resting = &context.shared.resting;
        let until = self.last_active + ANSWER_WAIT;
        let is_answered = !self.unanswered && self.balance <= 0;
        if context.now >= until || (is_answered && !resting.admits_answered_query()) {
            return;
        }
        if let Some(source) = source_port(&self.socket, self.lease.address) {
            resting.add(source, until);
        }
    }

    /// Whether its endpoint still serves, and the traffic policy still lets this client use it.
    pub(super) fn may_keep_endpoint(&self, scope: &EndpointScope) -> bool {
        self.lease.left_at().is_none()
            && (self.lease.is_local() || scope.policy(self.key.client.ip()) == TrafficPolicy::Cluster)
    }

    pub(super) fn retire(&mut self, now: Millis) {
        (self.retired, self.last_active) = (true, now);
    }

    pub(super) fn awaits_answer(&self, now: Millis) -> bool {
        self.unanswered && now < self.last_active + ANSWER_WAIT
    }

    /// Whether a client may still be waiting for an answer to any of its latest datagrams.
    pub fn has_answers_due(&self, now: Millis) -> bool {
        self.answers_due > 0 && now < self.last_active + ANSWER_WAIT
    }

    pub(super) fn has_expired(&self, timeout: Millis, now: Millis) -> bool {
        let life = if self.retired { ANSWER_WAIT } else { timeout };
        now.saturating_sub(self.last_active) >= life && !self.awaits_answer(now)
    }

    pub(super) fn send(&mut self, data: &[u8], context: &mut Context) -> Fate {
        if !self.has_answers_due(context.now) {
            self.answers_due = 0;
        }
        (self.last_active, self.unanswered) = (context.now, true);
        if context.now > self.kept_at + BURST {
            self.kept_at = context.now;
            self.forget_burst();
        }
        // A send can fail with the ICMP error of an earlier datagram, and then this one has not been sent.
        let mut sent = send(&self.socket, data, SendFlags::empty());
        while let Some(error) = sent.err().filter(|error| *error != Errno::AGAIN) {
            let endpoint = self.lease.address;
            self.on_error(error, context);
            sent = send(&self.socket, data, SendFlags::empty());
            if self.lease.address == endpoint {
                break;
            }
        }
        if sent.is_err() {
            self.listener.port.stats.count(Counter::Undeliverable);
            return if self.refused_by.contains(&self.lease.address) { Fate::Over } else { Fate::Open };
        }
        self.listener.port.stats.add(Counter::BytesToBackend, data.len() as u64);
        self.lease.bytes.fetch_add(data.len() as u64, Relaxed);
        self.balance = self.balance.wrapping_add(1);
        self.answers_due = self.answers_due.saturating_add(1);
        self.keep(data);
        Fate::Open
    }

    fn keep(&mut self, data: &[u8]) {
        if self.kept.len() + data.len() > MAX_KEPT {
            self.kept.clear();
        }
        if data.len() <= MAX_KEPT {
            self.kept.extend((data.len() as u16).to_ne_bytes());
            self.kept.extend_from_slice(data);
        }
    }

    fn forget_burst(&mut self) {
        self.kept.clear();
        self.refused_by.clear();
    }

    pub(super) fn receive(&mut self, context: &mut Context) -> Fate {
        match recv(&self.socket, context.outbox.room(&self.listener), RecvFlags::empty()) {
            Ok((length, _)) => {
                if !self.retired {
                    self.last_active = context.now;
                }
                (self.unanswered, self.balance) = (false, self.balance.wrapping_sub(1));
                self.answers_due = self.answers_due.saturating_sub(1);
                self.forget_burst();
                self.lease.answered();
                self.lease.bytes.fetch_add(length as u64, Relaxed);
                context.outbox.push(length, self.key.local, self.key.client);
            }
            Err(Errno::AGAIN | Errno::INTR) => _ = self.clear_errors(),
            Err(_) if self.retired => return Fate::Over,
            Err(error) => self.on_error(error, context),
        }
        Fate::Open
    }

    /// Queued errors keep the socket ready, and each would fail one more call. Says whether any is against the endpoint,
    /// if there were some.
    fn clear_errors(&self) -> Option<bool> {
        (0..MAX_ERRORS).map_while(|_| sys::take_queued_error(self.socket.as_fd()).ok()).max()
    }

    /// Moves to another endpoint, if there is one, and gives it the burst that this one refused.
    fn on_error(&mut self, error: Errno, context: &mut Context) {
        // Path MTU discovery and a full queue say nothing about the endpoint.
        if !self.clear_errors().unwrap_or(!matches!(error, Errno::MSGSIZE | Errno::NOBUFS)) {
            return;
        }
        let port = &self.listener.port;
        context.shared.terrain().failed(port, self.key.client.ip(), &self.lease, &error.into(), context.now);
        if !self.refused_by.contains(&self.lease.address) {
            self.refused_by.push(self.lease.address);
        }
        let Some((socket, lease)) =
            attach(self.slot, &self.listener, self.key.client, None, &mut self.refused_by, context)
        else {
            self.kept.clear();
            self.answers_due = 0;
            return port.stats.count(Counter::Undeliverable);
        };
        port.balancer.settle(self.key.client.ip(), lease.address, context.now);
        self.let_go(context);
        (self.socket, self.lease) = (socket, lease);
        let kept = take(&mut self.kept);
        let mut rest = kept.as_slice();
        while let Some((length, tail)) = rest.split_first_chunk() {
            let (data, tail) = tail.split_at(u16::from_ne_bytes(*length).into());
            if let Err(error) = send(&self.socket, data, SendFlags::empty()) {
                self.kept = kept;
                return self.on_error(error, context);
            }
            rest = tail;
        }
        self.kept = kept;
    }
}
