//! UDP replies that leave through one listener, gathered for one system call.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use super::listener::Listener;
use crate::stats::Counter;
use crate::sys::{self, BATCH, LARGEST_DATAGRAM};

struct Reply {
    /// Where its payload is in `Outbox::bytes`.
    range: Range<usize>,
    from: Option<IpAddr>,
    to: SocketAddr,
}

pub struct Outbox {
    listener: Option<Arc<Listener>>,
    bytes: Box<[u8]>,
    replies: Vec<Reply>,
}

impl Default for Outbox {
    fn default() -> Self {
        Self { listener: None, bytes: vec![0; 2 * LARGEST_DATAGRAM].into(), replies: Vec::new() }
    }
}

impl Outbox {
    fn used(&self) -> usize {
        self.replies.last().map_or(0, |reply| reply.range.end)
    }

    /// Returns the buffer for the next reply, which `push` then confirms.
    pub fn room(&mut self, listener: &Arc<Listener>) -> &mut [u8] {
        let is_same = self.listener.as_ref().is_some_and(|current| Arc::ptr_eq(current, listener));
        if !is_same || self.replies.len() == BATCH || self.used() > LARGEST_DATAGRAM {
            self.flush();
            self.listener = Some(listener.clone());
        }
        let start = self.used();
        &mut self.bytes[start..]
    }

    pub fn push(&mut self, length: usize, from: Option<IpAddr>, to: SocketAddr) {
        self.replies.push(Reply { range: self.used()..self.used() + length, from, to });
    }

    pub fn flush(&mut self) {
        let Some(listener) = self.listener.take() else { return };
        let stats = &listener.port.stats;
        let mut rest = self.replies.as_slice();
        while !rest.is_empty() {
            let datagrams = rest.iter().map(|reply| (&self.bytes[reply.range.clone()], reply.from, reply.to));
            match sys::send_datagrams(listener.socket.as_fd(), datagrams) {
                Ok(count @ 1..) => {
                    stats.add(Counter::BytesToClient, rest[..count].iter().map(|reply| reply.range.len() as u64).sum());
                    rest = &rest[count..];
                }
                // The error belongs to the first reply. The others may be for clients that can be reached.
                _ => {
                    stats.count(Counter::Undeliverable);
                    rest = &rest[1..];
                }
            }
        }
        self.replies.clear();
    }
}
