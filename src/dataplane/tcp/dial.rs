//! Finds an endpoint that accepts: the next at once after a refusal, and a race when one is silent.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;

use super::side::Side;
use super::stream::StreamState;
use crate::balance::{Backend, EndpointGuard, Millis};
use crate::dataplane::budget::ExtraFd;
use crate::dataplane::client::Client;
use crate::dataplane::context::Context;
use crate::dataplane::dial_error::{Blame, DialError};
use crate::dataplane::dialer::Dialled;
use crate::dataplane::eviction::Resource;
use crate::dataplane::gate::NoPick;
use crate::dataplane::poll::{Slot, Token, TokenKind};
use crate::dataplane::port::ServedPort;
use crate::dataplane::record::CloseReason;
use crate::dataplane::review::Review;
use crate::dataplane::source_ports::SourcePortPermit;
use crate::stats::Counter;
use crate::sys;

/// After this much silence, another endpoint is dialled beside those under way.
const RACE_AFTER: Millis = 250;
/// This is long enough for a backend with a full queue to take the third or fourth SYN.
const DIAL_TIMEOUT: Millis = 12_000;
const MAX_RACING: usize = 3;

/// A connect to one endpoint that is under way.
struct Attempt {
    dialled: Dialled,
    endpoint: EndpointGuard,
    leg: u8,
    started: Millis,
    _fd: Option<ExtraFd>,
}

/// The socket to the endpoint that has accepted a connection.
pub struct Upstream {
    pub side: Side,
    pub endpoint: EndpointGuard,
}

/// The search for an endpoint that accepts one client.
pub struct Dial {
    attempts: Vec<Attempt>,
    tried: Vec<SocketAddr>,
    started_micros: u64,
    next_attempt_at: Millis,
    /// The client's DSCP.
    pub class: u8,
}

impl Dial {
    pub fn new(now: Millis, class: u8) -> Self {
        Self { attempts: Vec::new(), tried: Vec::new(), started_micros: sys::now_micros(), next_attempt_at: now, class }
    }

    /// Starts the next attempt if it is due. An error is the reason to give the client up.
    pub fn advance(
        &mut self,
        port: &ServedPort,
        client: Client,
        slot: Slot,
        context: &mut Context,
    ) -> Result<(), CloseReason> {
        if context.now >= self.started_micros / 1000 + DIAL_TIMEOUT {
            for silent in &self.attempts {
                report_failure(port, client, &silent.endpoint, silent.dialled.blame, Errno::TIMEDOUT, context);
            }
            return Err(CloseReason::DialFailed);
        }
        if context.now >= self.next_attempt_at && (self.attempts.is_empty() || port.has_room()) {
            self.next_attempt_at = context.now + RACE_AFTER;
            match self.start_attempt(port, client, slot, context) {
                Err(NoPick::Denied(direction)) if self.attempts.is_empty() => {
                    return Err(CloseReason::Denied(direction));
                }
                Err(NoPick::Undecided(_)) if self.attempts.is_empty() => {
                    self.next_attempt_at = context.now;
                    return Ok(());
                }
                _ => {}
            }
        }
        if self.tried.is_empty() {
            Err(CloseReason::NoEndpoints)
        } else if self.attempts.is_empty() {
            Err(CloseReason::DialFailed)
        } else {
            Ok(())
        }
    }

    /// Goes through the endpoints until a connect is under way to one more, or none is left.
    fn start_attempt(
        &mut self,
        port: &ServedPort,
        client: Client,
        slot: Slot,
        context: &mut Context,
    ) -> Result<(), NoPick> {
        loop {
            let endpoint = context.pick(port, client, &self.tried, self.started_micros / 1000)?;
            if !self.tried.is_empty() {
                port.stats.count(Counter::DialRetries);
            }
            self.tried.push(endpoint.address);
            // The first attempt always runs on: its backend may be merely slow.
            if self.attempts.len() >= MAX_RACING {
                let silent = self.attempts.remove(1);
                report_failure(port, client, &silent.endpoint, silent.dialled.blame, Errno::TIMEDOUT, context);
            }
            let leg = self.tried.len() as u8;
            let token = Token { kind: TokenKind::Connection, slot, leg };
            match connect(port, client, &endpoint, self.class, token, context) {
                Ok(dialled) => {
                    let _fd = if self.attempts.is_empty() { None } else { Some(ExtraFd::new(&port.quota)) };
                    self.attempts.push(Attempt { dialled, endpoint, leg, started: context.now, _fd });
                    return Ok(());
                }
                Err(error) => error.report(port, &endpoint, Blame::Endpoint, context.now),
            }
        }
    }

    /// Gives up the attempts on endpoints that the client may no longer reach.
    pub fn review(&mut self, port: &ServedPort, client: Client, review: &mut Review<'_>) {
        self.attempts.retain(|attempt| review.denial(client.ip, attempt.endpoint.address, port.key.protocol).is_none());
        if self.attempts.is_empty() {
            self.next_attempt_at = 0;
        }
    }

    /// Returns the attempt's socket if this event makes it the winner. If the attempt has failed, the next is due now.
    pub fn on_event(
        &mut self,
        port: &ServedPort,
        client: Client,
        leg: u8,
        flags: EventFlags,
        context: &Context,
    ) -> Option<(Upstream, Option<SourcePortPermit>)> {
        let index = self.attempts.iter().position(|attempt| attempt.leg == leg)?;
        let Attempt { dialled: Dialled { socket, nat, blame, source_port }, endpoint, started, .. } =
            self.attempts.remove(index);
        let mut side = Side { leg, ..Side::new(socket, StreamState::default(), None) };
        side.stream.on_event(flags);
        if flags.contains(EventFlags::ERR)
            && let Ok(Err(error)) = rustix::net::sockopt::socket_error(&side.socket)
        {
            // These two come only after a handshake, and the backend may have answered before it hung up.
            if !matches!(error, Errno::CONNRESET | Errno::PIPE) {
                report_failure(port, client, &endpoint, blame, error, context);
                self.next_attempt_at = context.now;
                return None;
            }
            side.stream.on_error(error);
        }
        for silent in self.attempts.iter().filter(|other| other.started < started) {
            report_failure(port, client, &silent.endpoint, silent.dialled.blame, Errno::TIMEDOUT, context);
        }
        if let Some(nat) = nat {
            nat.keep();
            side.has_source_nat = true;
        }
        endpoint.mark_healthy();
        port.trials.note_served(client.ip);
        endpoint.connections.fetch_add(1, Relaxed);
        if self.tried.len() > 1 {
            port.balancer.set_affinity(client.ip, endpoint.address, context.now);
        }
        port.stats.connected_after(sys::now_micros() - self.started_micros);
        Some((Upstream { side, endpoint }, source_port))
    }
}

fn connect(
    port: &ServedPort,
    client: Client,
    backend: &Backend,
    class: u8,
    token: Token,
    context: &mut Context,
) -> Result<Dialled, DialError> {
    let dialled = context.dialer.dial(port, client, backend, class, context.now)?;
    if let Some(permit) = &dialled.source_port {
        context.evictions.follow(permit.ruling, Resource::SourcePorts(backend.address), 1);
    }
    context
        .poll
        .watch_edges(&dialled.socket, token)
        .map_err(|error| context.dialer.classify(port, client, backend, error))?;
    Ok(dialled)
}

fn report_failure(port: &ServedPort, client: Client, backend: &Backend, blame: Blame, error: Errno, context: &Context) {
    context.dialer.classify(port, client, backend, error.into()).report(port, backend, blame, context.now);
}
