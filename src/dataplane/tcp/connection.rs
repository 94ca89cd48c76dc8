//! One client's connection, from its dial to its end.

use std::io;
use std::net::{IpAddr, Shutdown};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use socket2::TcpKeepalive;

use super::Arrival;
use super::dial::Dial;
use super::relay::{Break, Side, pump};
use crate::balance::{Lease, Millis};
use crate::dataplane::dialer::Terrain;
use crate::dataplane::poll::{Kind, Slot, Token};
use crate::dataplane::port::Ticket;
use crate::dataplane::worker::Context;
use crate::stats::Counter;
use crate::sys;

/// Most connections end sooner, and never pay for the system calls of `arm`.
const ARM_AFTER: Millis = 2_000;
/// Together a minute, which also outruns conntrack's timeout for half-closed connections.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10)).with_retries(3);
const DEAD_AFTER: Duration = Duration::from_secs(60);
const CHECK_EVERY: Millis = 5_000;
/// How long a peer that reads nothing is given to take the data that came before a reset.
const PATIENCE: Millis = 60_000;
/// The same for a peer that is stuck writing to us, and so can't get round to reading.
const PATIENCE_WITH_A_WRITER: Millis = 5_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    Wait,
    /// Go on in the next turn.
    Again,
    Tick,
    Close,
    Reset,
}

pub enum Link {
    Dialling(Box<Dial>),
    Up(Upstream),
}

pub struct Upstream {
    pub side: Side,
    pub lease: Lease,
    pub leg: u8,
}

pub struct Connection {
    pub slot: Slot,
    pub ticket: Ticket,
    pub client: Side,
    pub link: Link,
    /// Keepalive is on.
    pub armed: bool,
    pub(super) queued: bool,
    pub(super) ticking: bool,
    /// Something was written that the peer may not have acknowledged.
    wrote: bool,
    next_check: Millis,
    /// Once a side is broken: what the other had yet to acknowledge when that last changed, and the time.
    progress: Option<(u32, Millis)>,
}

impl Connection {
    pub fn new(slot: Slot, ticket: Ticket, client: Side, link: Link, now: Millis) -> Self {
        let next_check = now + ARM_AFTER;
        Self {
            slot,
            ticket,
            client,
            link,
            armed: false,
            queued: false,
            ticking: false,
            wrote: true,
            next_check,
            progress: None,
        }
    }

    pub fn dialling(slot: Slot, Arrival { socket, caller, policy, ticket }: Arrival, now: Millis) -> Self {
        Self::new(slot, ticket, Side::new(socket), Link::Dialling(Box::new(Dial::new(caller, policy))), now)
    }

    fn sides(&self) -> impl Iterator<Item = &Side> {
        let backend = if let Link::Up(upstream) = &self.link { Some(&upstream.side) } else { None };
        [&self.client].into_iter().chain(backend)
    }

    pub(super) fn watch(&self, context: &Context) -> io::Result<()> {
        let token = |leg| Token { kind: Kind::Connection, slot: self.slot, leg };
        if let Link::Up(upstream) = &self.link {
            context.poll.watch_edges(&upstream.side.socket, token(upstream.leg))?;
        }
        context.poll.watch_edges(&self.client.socket, token(0))
    }

    pub(super) fn on_event(&mut self, leg: u8, flags: EventFlags, context: &mut Context) -> Next {
        match &mut self.link {
            _ if leg == 0 => self.client.note(flags),
            Link::Up(upstream) if leg == upstream.leg => upstream.side.note(flags),
            Link::Up(_) => return Next::Wait,
            Link::Dialling(dial) => {
                let Some((won, error)) = dial.on_event(&self.ticket, leg, flags, context) else {
                    return self.tick(context);
                };
                // With nothing to send yet, the handshake must be finished now: the backend may speak first.
                if !self.client.readable {
                    let _ = won.socket.set_tcp_quickack(true);
                }
                let mut side = Side::new(won.socket);
                side.note(flags);
                error.into_iter().for_each(|error| side.fail(error));
                self.link = Link::Up(Upstream { side, lease: won.lease, leg });
            }
        }
        if self.queued { Next::Again } else { self.relay(context) }
    }

    pub(super) fn relay(&mut self, context: &mut Context) -> Next {
        let Link::Up(Upstream { side: backend, lease, .. }) = &mut self.link else { return Next::Wait };
        let client = &mut self.client;
        let was_whole = backend.broken.is_none() && client.broken.is_none();
        let up = pump(client, backend, &mut context.buffer, &mut context.pipes);
        let down = pump(backend, client, &mut context.buffer, &mut context.pipes);
        let stats = &self.ticket.stats;
        let counts = [
            (Counter::BytesToBackend, up.bytes),
            (Counter::BytesToClient, down.bytes),
            (Counter::SplicedBytes, up.spliced + down.spliced),
        ];
        counts
            .into_iter()
            .filter(|(_, count)| *count > 0)
            .for_each(|(counter, count)| stats.add(counter, count as u64));
        if up.bytes + down.bytes > 0 {
            lease.bytes.fetch_add((up.bytes + down.bytes) as u64, Relaxed);
            (self.wrote, self.progress) = (true, None);
        }
        self.wrote |= pass_on_end(client, backend) | pass_on_end(backend, client);
        let is_whole = backend.broken.is_none() && client.broken.is_none();
        // A write that has just failed leaves that side's last bytes to be read.
        if up.more || down.more || (was_whole && !is_whole) {
            Next::Again
        } else if !is_whole {
            self.wind_down(context.now)
        } else if client.done && backend.done {
            Next::Close
        } else {
            Next::Wait
        }
    }

    pub(super) fn tick(&mut self, context: &mut Context) -> Next {
        let Link::Dialling(dial) = &mut self.link else { return self.wind_down(context.now) };
        if self.client.broken.is_some() && rustix::io::ioctl_fionread(&self.client.socket).unwrap_or(0) == 0 {
            return Next::Reset;
        }
        match dial.advance(&self.ticket, self.slot, context) {
            Ok(()) => Next::Tick,
            Err(reason) => {
                self.ticket.stats.count(reason);
                Next::Reset
            }
        }
    }

    /// When one side is broken, ends the other the same way, but only once it has all that came before: a reset
    /// throws away whatever is still unsent.
    fn wind_down(&mut self, now: Millis) -> Next {
        let Link::Up(Upstream { side: backend, .. }) = &self.link else { return Next::Wait };
        let (cause, dead, alive) = match (self.client.broken, backend.broken) {
            (None, None) => return Next::Wait,
            (Some(_), Some(_)) => return Next::Reset,
            (Some(cause), None) => (cause, &self.client, backend),
            (None, Some(cause)) => (cause, backend, &self.client),
        };
        let unacknowledged = sys::unacknowledged_bytes(alive.socket.as_fd()).unwrap_or(0);
        let since = self.progress.filter(|(before, _)| *before == unacknowledged).map_or(now, |(_, since)| since);
        let is_writing = || rustix::io::ioctl_fionread(&alive.socket).is_ok_and(|unread| unread > 0);
        let stalled = now - since;
        if (dead.done && unacknowledged == 0)
            || (stalled >= PATIENCE && cause == Break::Reset)
            || (stalled >= PATIENCE_WITH_A_WRITER && is_writing())
        {
            return Next::Reset;
        }
        self.progress = Some((unacknowledged, since));
        if stalled < 1_000 { Next::Tick } else { Next::Wait }
    }

    pub(super) fn sweep(&mut self, context: &Context) -> Next {
        let Link::Up(upstream) = &self.link else { return Next::Wait };
        if let Some(left) = upstream.lease.left_at()
            && let Some(timeout) = self.ticket.balancer.policies().drain_timeout
            && u128::from(context.now.saturating_sub(left)) >= timeout.as_millis()
        {
            return Next::Reset;
        }
        if context.now >= self.next_check {
            self.next_check = context.now + CHECK_EVERY;
            self.arm();
            if self.wrote && self.has_lost_a_peer() {
                return Next::Reset;
            }
        }
        self.wind_down(context.now)
    }

    /// Whether one of its sockets is bound to an address that the node has lost. Such a socket is made transparent, as
    /// the kernel would otherwise not even send its reset.
    pub(super) fn depends_on(&self, lost: &[IpAddr], terrain: &Terrain) -> bool {
        let family = self.ticket.key.family;
        let mut depends = false;
        for Side { socket, .. } in self.sides() {
            let Some(local) = sys::local_address(socket).filter(|address| lost.contains(&address.ip())) else {
                continue;
            };
            // In the `direct` way, a route now brings us the packets for a Service's own address.
            if !(sys::is_transparent(socket, family) && terrain.has_frontend(self.ticket.key.protocol, local)) {
                let _ = sys::set_transparent(socket, family);
                depends = true;
            }
        }
        depends
    }

    /// Closes its pipes, and holds their bytes in memory instead.
    pub(super) fn give_up_pipes(&mut self) -> std::io::Result<()> {
        let Link::Up(upstream) = &mut self.link else { return Ok(()) };
        for held in [&mut self.client.held, &mut upstream.side.held].into_iter().flatten() {
            held.move_to_memory()?;
        }
        Ok(())
    }

    fn arm(&mut self) {
        if !std::mem::replace(&mut self.armed, true) {
            for side in self.sides() {
                let _ = side.socket.set_tcp_keepalive(&KEEPALIVE);
            }
        }
    }

    /// Keepalive rests while data is outstanding, and retransmission takes a quarter of an hour to give up.
    /// `TCP_USER_TIMEOUT` is no cure: it also ends a live peer that has merely stopped reading.
    fn has_lost_a_peer(&mut self) -> bool {
        let (mut outstanding, mut lost) = (false, false);
        for socket in self.sides().map(|side| side.socket.as_fd()) {
            if sys::unacknowledged_bytes(socket).is_ok_and(|bytes| bytes > 0) {
                outstanding = true;
                lost |=
                    sys::tcp_progress(socket).is_ok_and(|peer| peer.unanswered >= 3 && peer.silent_for >= DEAD_AFTER);
            }
        }
        self.wrote = outstanding;
        lost
    }

    /// Prepares the sockets to be dropped if `next` says so, and returns whether it does.
    pub(super) fn end(&self, next: Next, context: &Context) -> bool {
        for Side { socket, .. } in self.sides() {
            let _ = match (next, context.others_have_copies) {
                (Next::Close, false) => socket.set_linger(None),
                // Only the last close of a socket does anything on the wire.
                (Next::Close, true) => socket.set_linger(None).and_then(|()| socket.shutdown(Shutdown::Write)),
                (Next::Reset, true) => rustix::net::connect_unspec(socket).map_err(Into::into),
                _ => break,
            };
        }
        matches!(next, Next::Close | Next::Reset)
    }

    pub(super) fn shed(&self) -> Next {
        self.ticket.stats.count(Counter::Overload);
        Next::Reset
    }
}

/// Forwards the FIN only once nothing is held. Any sooner, the rest could never be sent, and the peer would take a
/// cut-off stream for a whole one. Returns whether the stream has just ended.
fn pass_on_end(from: &mut Side, to: &mut Side) -> bool {
    if !from.ended || from.held.is_some() || from.done {
        return false;
    }
    from.done = true;
    // With the other direction over too, the close that follows sends the FIN.
    let closes_now = to.done && from.broken.is_none();
    if from.broken != Some(Break::Reset) && !closes_now && to.socket.shutdown(Shutdown::Write).is_err() {
        to.check_error();
    }
    true
}
