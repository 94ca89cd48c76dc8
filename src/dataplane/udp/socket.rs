//! A flow's socket to its endpoint: how it is opened on a safe source port, and how that port is given up.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use socket2::Socket;

use super::state::ANSWER_TIMEOUT_MILLIS;
use crate::balance::{Backend, EndpointGuard, Millis};
use crate::dataplane::client::Client;
use crate::dataplane::context::Context;
use crate::dataplane::dial_error::{Blame, DialError};
use crate::dataplane::dialer::Dialled;
use crate::dataplane::poll::Token;
use crate::dataplane::port::ServedPort;
use crate::dataplane::quarantine::SourcePort;
use crate::dataplane::shared::Shared;
use crate::stats::Counter;
use crate::sys;

/// How many sockets are opened to get one whose source port is not in quarantine.
const MAX_DIALS: usize = 16;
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
            Ok(Dialled { socket, nat, blame }) => {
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
    for _ in 0..MAX_DIALS {
        let dialled = context.dialer.dial(port, client, backend)?;
        // The quarantine is of the node's ports, and the endpoint of a dial with source NAT sees none of those.
        if dialled.nat.is_some() || !is_quarantined(&dialled.socket, backend.address, context) {
            context
                .poll
                .watch_input(&dialled.socket, token)
                .map_err(|error| context.dialer.classify(port, client, backend, error))?;
            return Ok(dialled);
        }
    }
    Err(context.dialer.classify(port, client, backend, Errno::ADDRINUSE.into()))
}

fn is_quarantined(socket: &Socket, endpoint: SocketAddr, context: &Context) -> bool {
    let quarantine = &context.shared.quarantine;
    // Asking for the port takes a system call, which an empty quarantine saves.
    !quarantine.is_empty() && source_port(socket, endpoint).is_some_and(|source| quarantine.holds(source, context.now))
}

fn source_port(socket: &Socket, endpoint: SocketAddr) -> Option<SourcePort> {
    Some(SourcePort { port: sys::local_address(socket)?.port(), endpoint })
}

/// Keeps other clients off the source port of a socket that is about to be closed.
pub fn quarantine(socket: &Socket, endpoint: SocketAddr, until: Millis, shared: &Shared) {
    if let Some(source) = source_port(socket, endpoint) {
        shared.quarantine.add(source, until);
    }
}

/// Quarantines a port whose endpoint may count on the session for as long as the flow would have lasted, and send to it
/// unasked.
pub fn quarantine_session(socket: &Socket, endpoint: SocketAddr, last_active: Millis, shared: &Shared) {
    let end = last_active.saturating_add(shared.udp_idle_timeout()).max(sys::now_millis());
    quarantine(socket, endpoint, end.saturating_add(ANSWER_TIMEOUT_MILLIS), shared);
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
        let Ok(is_unreachable) = sys::take_queued_error(socket.as_fd()) else { break };
        if is_unreachable {
            found = QueuedErrors::EndpointUnreachable;
        } else if found == QueuedErrors::None {
            found = QueuedErrors::Harmless;
        }
    }
    found
}
