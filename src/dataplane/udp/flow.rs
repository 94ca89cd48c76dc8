//! One UDP flow: its identity, its socket, and what may become of those.

mod record;
mod relay;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use socket2::Socket;

use super::burst::Burst;
use super::queries::Queries;
use super::socket::{Connected, connect_to_any, quarantine, quarantine_flow};
use super::state::{AnswerCounts, FlowState, Stage};
use crate::balance::{EndpointGuard, Millis};
use crate::connections::PendingSource;
use crate::dataplane::client::Client;
use crate::dataplane::context::Context;
use crate::dataplane::dial_error::Blame;
use crate::dataplane::dialer::Dialer;
use crate::dataplane::drops::Drops;
use crate::dataplane::gro::Gro;
use crate::dataplane::listener::Listener;
use crate::dataplane::poll::{Slot, Token, TokenKind};
use crate::dataplane::port::QuotaPermit;
use crate::dataplane::quarantine::Term;
use crate::dataplane::record::{CloseReason, Delivery};
use crate::dataplane::socket_memory::SocketMemory;
use crate::dataplane::socket_options::UDP_BUFFER;
use crate::dataplane::source_nat::tuple_of;
use crate::dataplane::source_ports::FIRST_UNPRIVILEGED;
use crate::model::{EndpointScope, Protocol, TrafficPolicy};
use crate::stats::Counter;
use crate::sys::{self, udp};

/// How often a flow that sends makes sure of its source NAT. An entry expires in silence, and anyone may delete it.
const NAT_CHECK_INTERVAL: Millis = 1_000;
/// This is about the kernel's default.
const SMALL_BUFFER: usize = 256 << 10;

/// Tells which flow a client's datagram belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FlowKey {
    /// The listener's address in memory. It is unique, as each flow keeps its listener alive.
    pub listener: usize,
    pub client: SocketAddr,
    pub local: Option<IpAddr>,
}

impl FlowKey {
    pub fn new(listener: &Arc<Listener>, client: SocketAddr, local: Option<IpAddr>) -> Self {
        Self { listener: Arc::as_ptr(listener).addr(), client, local }
    }
}

pub struct UdpFlow {
    pub(super) slot: Slot,
    pub listener: Arc<Listener>,
    /// The socket that is connected to the endpoint.
    pub socket: Socket,
    pub endpoint: EndpointGuard,
    pub state: FlowState,
    /// The Service port is 53, and the flow has not proved to be something else, such as a tunnel.
    pub(super) is_dns: bool,
    /// When it chose its endpoint, or last found no better one.
    pub(super) connected_at: Millis,
    pub(super) queries: Queries,
    /// The flow that repeats this one's overdue queries, or the one whose queries this one repeats.
    pub(super) second_leg: Option<Slot>,
    pub(super) first_leg: Option<Slot>,
    /// An inherited socket gets its options with its next datagram, which keeps that work out of the pause.
    has_options: bool,
    gro: Gro,
    drops: Drops,
    /// Its receive buffer has been cut while socket memory is short.
    has_small_buffer: bool,
    /// Several packets were queued at once since the drops were last counted.
    may_have_drops: bool,
    blame: Blame,
    nat_checked: Millis,
    answers: AnswerCounts,
    burst: Burst,
    burst_started: Millis,
    /// The endpoints that have refused the burst.
    refused_by: Vec<SocketAddr>,
    /// Only the connection log asks for this.
    source_on_the_wire: Option<PendingSource>,
    _permit: QuotaPermit,
}

fn token(slot: Slot) -> Token {
    Token { kind: TokenKind::Flow, slot, leg: 0 }
}

pub fn dialled_address(listener: &Listener) -> Option<SocketAddr> {
    match listener.delivery() {
        Delivery::Direct => Some(listener.binding.address),
        Delivery::Redirected => listener.port.only_frontend(),
    }
}

fn new_state(listener: &Listener, key: FlowKey, now: Millis) -> FlowState {
    FlowState::new(key.client, key.local, dialled_address(listener), now)
}

impl UdpFlow {
    fn new(slot: Slot, listener: &Arc<Listener>, socket: Socket, endpoint: EndpointGuard, state: FlowState) -> Self {
        Self {
            slot,
            listener: listener.clone(),
            socket,
            endpoint,
            state,
            is_dns: listener.port.is_dns(),
            connected_at: state.last_active,
            queries: Queries::default(),
            second_leg: None,
            first_leg: None,
            has_options: true,
            gro: Gro::default(),
            drops: Drops::of_new_socket(),
            has_small_buffer: false,
            may_have_drops: false,
            blame: Blame::Endpoint,
            nat_checked: state.usage.started,
            answers: AnswerCounts::NEW,
            burst: Burst::default(),
            burst_started: state.last_active,
            refused_by: Vec::new(),
            source_on_the_wire: None,
            _permit: QuotaPermit::new(&listener.port),
        }
    }

    /// Returns `None` if neither `first` nor any other endpoint can be dialled.
    pub(super) fn open(
        slot: Slot,
        listener: &Arc<Listener>,
        key: FlowKey,
        client: Client,
        first: EndpointGuard,
        context: &mut Context,
    ) -> Option<Self> {
        let Connected { socket, endpoint, has_source_nat, blame } =
            connect_to_any(&listener.port, client, first, &mut Vec::new(), token(slot), context)?;
        let state = FlowState { has_source_nat, ..new_state(listener, key, context.now) };
        Some(Self { blame, ..Self::new(slot, listener, socket, endpoint, state) })
    }

    /// Takes on a flow of the previous process.
    pub(super) fn restore(
        slot: Slot,
        listener: &Arc<Listener>,
        socket: Socket,
        endpoint: SocketAddr,
        state: FlowState,
        context: &Context,
    ) -> io::Result<Self> {
        context.poll.watch_input(&socket, token(slot))?;
        let endpoint = listener.port.balancer.resume(endpoint, state.last_active);
        Ok(Self {
            answers: AnswerCounts::inherited(&state),
            has_options: false,
            ..Self::new(slot, listener, socket, endpoint, state)
        })
    }

    pub(super) fn key(&self) -> FlowKey {
        FlowKey::new(&self.listener, self.state.client, self.state.local)
    }

    pub(super) fn client(&self) -> Client {
        Client::new(self.state.client, &self.listener.admission.load().scope)
    }

    /// The stage by which it competes for room. A name server does not count on a source port.
    pub(super) fn rank(&self) -> Stage {
        if self.is_dns { self.state.stage.min(Stage::Answered) } else { self.state.stage }
    }

    /// Whether nobody expects anything more of it. It has not been used since `seen`, either.
    pub(super) fn is_spent(&self, seen: Millis, now: Millis) -> bool {
        (self.is_dns || self.state.stage == Stage::Unanswered)
            && !self.has_answers_due(now)
            && !self.state.was_used_after(seen)
    }

    /// Whether its source port would have to stay in quarantine however short ports are.
    pub(super) fn serves_full_quarantine(&self) -> bool {
        !self.is_dns && !self.state.has_source_nat && self.state.stage != Stage::Unanswered
    }

    /// Whether it is kept only in case its client sends another query from the same port.
    pub(super) fn is_finished_lookup(&self, now: Millis) -> bool {
        self.is_dns && self.state.stage == Stage::Answered && !self.has_answers_due(now) && self.second_leg.is_none()
    }

    /// Returns the memory that its queue takes, if that has been long, and sizes its buffer to what is left for all.
    pub(super) fn fit_buffer(&mut self, memory: &SocketMemory) -> usize {
        let queued = if self.may_have_drops { sys::queued_memory(self.socket.as_fd()).unwrap_or(0) } else { 0 };
        let is_small = memory.is_short() && (self.has_small_buffer || queued > SMALL_BUFFER);
        if std::mem::replace(&mut self.has_small_buffer, is_small) != is_small {
            sys::set_receive_buffer(&self.socket, if is_small { SMALL_BUFFER } else { UDP_BUFFER });
        }
        queued
    }

    pub(super) fn count_drops(&mut self) {
        if std::mem::take(&mut self.may_have_drops) {
            self.listener.port.stats.add(Counter::QueueFull, self.drops.take(&self.socket));
        }
    }

    /// Takes GRO and the reports of classes off the socket. Returns false if it must be read first.
    pub(super) fn simplify_socket(&mut self, round: usize) -> bool {
        if !self.gro.turn_off(&self.socket, round) {
            return false;
        }
        self.has_options = false;
        let _ = udp::report_classes(self.socket.as_fd(), self.listener.port.key.family, false);
        true
    }

    /// Logs and counts the end of the flow. Its socket must then be released or reassigned.
    pub(super) fn finish(&self, reason: CloseReason, context: &Context) {
        // A flow that every endpoint has refused waits for the idle timeout like any other.
        let is_refused = self.refused_by.contains(&self.endpoint.address) && self.state.usage.bytes_to_client == 0;
        let end = if is_refused && reason == CloseReason::Idle { CloseReason::DialFailed } else { reason };
        context.reporter.report_end(end, &|detail| self.record(detail, context));
        self.listener.port.count_close(reason);
        if reason == CloseReason::Evicted {
            self.listener.port.stats.count(Counter::EvictedFlows);
        }
    }

    /// Prepares the socket to be closed.
    pub(super) fn release_socket(&mut self, context: &Context) {
        self.count_drops();
        if self.state.has_source_nat {
            self.remove_source_nat(context);
        } else if self.is_dns {
            self.quarantine_query(context);
        } else {
            quarantine_flow(&self.socket, self.endpoint.address, &self.state, &context.shared);
        }
        if context.others_have_copies {
            context.poll.forget(&self.socket);
        }
    }

    /// The entry would outlive the socket, and the next one on its port would pass for this client.
    pub(super) fn remove_source_nat(&self, context: &Context) {
        if self.state.has_source_nat {
            context.dialer.source_nat.remove_of(&self.socket, Protocol::Udp, self.endpoint.address);
        }
    }

    fn renew_source_nat(&mut self, context: &Context) {
        if self.state.has_source_nat && context.now >= self.nat_checked + NAT_CHECK_INTERVAL {
            self.nat_checked = context.now;
            let tuple = tuple_of(&self.socket, Protocol::Udp, self.endpoint.address);
            if tuple.and_then(|tuple| context.dialer.source_nat.renew(tuple, self.state.client)).is_err() {
                self.listener.port.stats.count(Counter::AddressLost);
            }
        }
    }

    /// Whether the flow has the node's address, and a plugin has since begun to expect the client's. One that has had
    /// an answer is established there and goes on, but each datagram of a one-way flow is judged anew.
    pub(super) fn lacks_client_address(&self, dialer: &mut Dialer) -> bool {
        if self.state.has_source_nat || self.blame == Blame::Unclear || self.state.usage.bytes_to_client > 0 {
            return false;
        }
        let plan = dialer.source_plan(&self.listener.port, self.client(), &self.endpoint);
        plan.by_source_nat && plan.loss_for_policy.is_some()
    }

    /// DNS makes a flow for each query, and would run out of ports if each were quarantined as long as a session's.
    fn quarantine_query(&self, context: &Context) {
        let until = self.state.answer_deadline();
        let is_answered = !self.state.client_spoke_last && !self.answers.are_missing();
        if context.now < until && (!is_answered || context.shared.quarantine.admits_answered_query()) {
            quarantine(&self.socket, self.endpoint.address, until, Term::WhileSpare, &context.shared);
        }
    }

    /// Whether each datagram has had exactly one answer, and nothing more has come.
    pub(super) fn is_reusable(&self) -> bool {
        self.is_dns
            && !self.state.retired
            && !self.state.has_source_nat
            && self.blame == Blame::Endpoint
            && self.state.client.port() >= FIRST_UNPRIVILEGED
            && self.second_leg.is_none()
            && self.answers.are_even()
            && recv(&self.socket, &mut [0], RecvFlags::PEEK).err() == Some(Errno::AGAIN)
    }

    /// Starts another client's flow on this socket. `endpoint` must be the one that it is connected to.
    pub(super) fn reassign(&mut self, key: FlowKey, endpoint: EndpointGuard, now: Millis) {
        endpoint.connections.fetch_add(1, Relaxed);
        self.endpoint = endpoint;
        self.source_on_the_wire = None;
        self.state = new_state(&self.listener, key, now);
        self.answers = AnswerCounts::NEW;
        self.queries = Queries::default();
        self.connected_at = now;
    }

    /// Whether its endpoint still serves, and the traffic policy still lets this client use it.
    pub(super) fn may_keep_endpoint(&self, scope: &EndpointScope) -> bool {
        self.endpoint.left_at().is_none()
            && (self.endpoint.is_local() || scope.policy(self.state.client.ip()) == TrafficPolicy::Cluster)
    }

    /// Whether the client may still be waiting for an answer to any of its latest datagrams.
    pub fn has_answers_due(&self, now: Millis) -> bool {
        self.answers.are_due() && now < self.state.answer_deadline()
    }
}
