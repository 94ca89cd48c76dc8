//! A flow's socket to its endpoint: how it is opened on a safe source port, and how that port is given up.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use rustix::net::SendFlags;
use socket2::Socket;

use super::state::{ANSWER_TIMEOUT_MILLIS, FlowState, Stage};
use crate::balance::{Backend, EndpointGuard, Millis};
use crate::dataplane::client::Client;
use crate::dataplane::context::Context;
use crate::dataplane::dial_error::{Blame, DialError};
use crate::dataplane::dialer::Dialled;
use crate::dataplane::poll::Token;
use crate::dataplane::port::ServedPort;
use crate::dataplane::quarantine::{SourcePort, Term};
use crate::dataplane::shared::Shared;
use crate::dataplane::socket_options::UDP_BUFFER;
use crate::model::Family;
use crate::stats::Counter;
use crate::sys::udp::{self, Outgoing};
use crate::sys::{self, Datagrams};

/// How many sockets are opened to get one whose source port is not in quarantine.
const MAX_DIALS: usize = 48;
/// After this many, a port will do whose quarantine may end early.
const MAX_PICKY_DIALS: usize = 16;
/// This is more than a socket's error queue holds by default.
const MAX_QUEUED_ERRORS: usize = 1024;

/// A socket that is connected to an endpoint.
pub struct Connected {
    pub socket: Socket,
    pub endpoint: EndpointGuard,
    /// The flow must look after the conntrack entry that gives the socket the client's address.
    pub has_source_nat: bool,
    pub blame: Blame,
}

/// Connects to `first`, or else to the next endpoint that works and is not in `tried`. Those that fail are added to it.
pub fn connect_to_any(
    port: &ServedPort,
    client: Client,
    first: EndpointGuard,
    tried: &mut Vec<SocketAddr>,
    token: Token,
    context: &mut Context,
) -> Option<Connected> {
    let mut endpoint = first;
    loop {
        if !tried.is_empty() {
            port.stats.count(Counter::DialRetries);
        }
        match connect(port, client, &endpoint, token, context) {
            Ok(Dialled { socket, nat, blame, .. }) => {
                endpoint.connections.fetch_add(1, Relaxed);
                let has_source_nat = nat.is_some();
                if let Some(nat) = nat {
                    nat.keep();
                }
                return Some(Connected { socket, endpoint, has_source_nat, blame });
            }
            Err(error) => error.report(port, &endpoint, Blame::Endpoint, context.now),
        }
        tried.push(endpoint.address);
        endpoint = context.pick(port, client, tried, context.now).ok()?;
    }
}

fn connect(
    port: &ServedPort,
    client: Client,
    backend: &Backend,
    token: Token,
    context: &mut Context,
) -> Result<Dialled, DialError> {
    for dials in 0..MAX_DIALS {
        let dialled = context.dialer.dial(port, client, backend, 0, context.now)?;
        // The quarantine is of the node's ports, and the endpoint of a dial with source NAT sees none of those.
        let term = if dialled.nat.is_some() { None } else { term_of(&dialled.socket, backend.address, context) };
        if term.is_none() || (term == Some(Term::WhileSpare) && dials >= MAX_PICKY_DIALS) {
            set_options(&dialled.socket, port.key.family, port.is_dns());
            context
                .poll
                .watch_input(&dialled.socket, token)
                .map_err(|error| context.dialer.classify(port, client, backend, error))?;
            return Ok(dialled);
        }
    }
    Err(context.dialer.classify(port, client, backend, Errno::ADDRINUSE.into()))
}

/// The default buffer holds any answers to queries, but not a frame of video.
pub fn set_options(socket: &Socket, family: Family, is_dns: bool) {
    let _ = udp::report_classes(socket.as_fd(), family, true);
    if !is_dns {
        sys::set_receive_buffer(socket, UDP_BUFFER);
    }
}

/// Sends one packet to the endpoint. Few flows ever fill the default send buffer, so it grows only then.
pub fn send_packet(socket: &Socket, family: Family, datagrams: Datagrams<'_>) -> Result<(), Errno> {
    let send = || {
        if datagrams.is_single() && datagrams.class == 0 {
            return rustix::net::send(socket, datagrams.data, SendFlags::empty());
        }
        udp::send(socket.as_fd(), family, [Outgoing { datagrams, source: None, destination: None }].into_iter())
    };
    match send() {
        Err(Errno::AGAIN) => {
            sys::set_send_buffer(socket, UDP_BUFFER);
            send().map(drop)
        }
        result => result.map(drop),
    }
}

fn term_of(socket: &Socket, endpoint: SocketAddr, context: &Context) -> Option<Term> {
    let quarantine = &context.shared.quarantine;
    // Asking for the port takes a system call, which an empty quarantine saves.
    if quarantine.is_empty() { None } else { quarantine.term_of(source_port(socket, endpoint)?, context.now) }
}

/// The number of ephemeral ports that no flow has, among which the kernel picks.
pub fn spare_ports(shared: &Shared) -> usize {
    shared.udp_ports.load(Relaxed).saturating_sub(shared.fds.flows())
}

fn source_port(socket: &Socket, endpoint: SocketAddr) -> Option<SourcePort> {
    Some(SourcePort { port: sys::local_address(socket)?.port(), endpoint })
}

/// Keeps other clients off the source port of a socket that is about to be closed.
pub fn quarantine(socket: &Socket, endpoint: SocketAddr, until: Millis, term: Term, shared: &Shared) {
    if let Some(source) = source_port(socket, endpoint) {
        shared.quarantine.add(source, until, term, spare_ports(shared));
    }
}

/// Quarantines a port whose endpoint may count on the session for as long as the flow would have lasted, and send to it
/// unasked.
pub fn quarantine_flow(socket: &Socket, endpoint: SocketAddr, state: &FlowState, shared: &Shared) {
    let idle_timeout = state.idle_timeout(**shared.udp_timeouts.load());
    let end = state.last_active.saturating_add(idle_timeout).max(sys::now_millis());
    let term = if state.stage == Stage::Unanswered { Term::WhileSpare } else { Term::Full(Some(state.client.ip())) };
    quarantine(socket, endpoint, end.saturating_add(ANSWER_TIMEOUT_MILLIS), term, shared);
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum QueuedErrors {
    None,
    /// There were errors, such as "fragmentation needed", but none says that the endpoint can't be reached.
    Harmless,
    EndpointUnreachable,
}

/// Empties the socket's error queue. Queued errors keep the socket ready, and each would fail one more call.
pub fn take_queued_errors(socket: &Socket) -> QueuedErrors {
    let mut found = QueuedErrors::None;
    for _ in 0..MAX_QUEUED_ERRORS {
        let Ok(is_unreachable) = udp::take_queued_error(socket.as_fd()) else { break };
        if is_unreachable {
            found = QueuedErrors::EndpointUnreachable;
        } else if found == QueuedErrors::None {
            found = QueuedErrors::Harmless;
        }
    }
    found
}
