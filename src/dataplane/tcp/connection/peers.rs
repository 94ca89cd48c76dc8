//! Notices a peer that has vanished.

use std::os::fd::AsFd;
use std::time::Duration;

use super::{Connection, Next, Peer};
use crate::balance::Millis;
use crate::dataplane::context::Context;
use crate::dataplane::tcp::patience::{Patience, keepalive};
use crate::dataplane::tcp::stream::{Phase, SocketFailure};
use crate::sys;

const CHECK_INTERVAL: Millis = 5_000;
/// A silent peer is lost only if it has also ignored this many retransmissions.
const MAX_RETRANSMISSIONS: u8 = 3;

impl Connection {
    pub(in crate::dataplane::tcp) fn needs_peer_check(&self, now: Millis) -> bool {
        now >= self.next_peer_check
            && self.upstream().is_some()
            && (self.may_have_unacknowledged || self.patience != Some(self.due_patience()))
    }

    pub(in crate::dataplane::tcp) fn check_peers(&mut self, context: &Context) -> Next {
        self.next_peer_check = context.now + CHECK_INTERVAL;
        let patience = self.due_patience();
        let timeout = patience.timeout(context.shared.options.peer_timeout);
        if self.patience.replace(patience) != Some(patience) {
            self.state.has_keepalive = true;
            for side in self.sides() {
                let _ = side.socket.set_tcp_keepalive(&keepalive(timeout));
            }
        }
        match self.find_lost_peer(timeout) {
            Some(peer) => Next::Finish(peer.close_reason(SocketFailure::TimedOut)),
            None => Next::OnEvent,
        }
    }

    fn due_patience(&self) -> Patience {
        let has_left = self.upstream().is_some_and(|upstream| upstream.endpoint.left_at().is_some());
        let is_half_closed =
            self.sides().any(|side| side.stream.read_phase() != Phase::Open || side.stream.end_is_queued());
        if has_left || is_half_closed { Patience::Short } else { Patience::Long }
    }

    /// Keepalive sends no probe while data is outstanding, and retransmission takes a quarter of an hour to give up.
    /// `TCP_USER_TIMEOUT` is no cure: it also ends a live peer that has merely stopped reading.
    fn find_lost_peer(&mut self, timeout: Duration) -> Option<Peer> {
        let mut has_unacknowledged = false;
        for (peer, side) in [Peer::Client, Peer::Backend].into_iter().zip(self.sides()) {
            let socket = side.socket.as_fd();
            if sys::unacknowledged_bytes(socket).is_ok_and(|bytes| bytes > 0) {
                has_unacknowledged = true;
                if let Ok(progress) = sys::tcp_progress(socket)
                    && progress.unanswered >= MAX_RETRANSMISSIONS
                    && progress.silent_for >= timeout
                {
                    return Some(peer);
                }
            }
        }
        self.may_have_unacknowledged = has_unacknowledged;
        None
    }
}
