//! UDP replies that leave through one listener, gathered for one system call.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use super::listener::Listener;
use crate::stats::Counter;
use crate::sys::Datagrams;
use crate::sys::udp::{self, BATCH, LARGEST_PACKET, Outgoing};

struct Reply {
    /// Where its payload is in `Outbox::bytes`.
    range: Range<usize>,
    segment: usize,
    class: u8,
    from: Option<IpAddr>,
    to: SocketAddr,
}

#[derive(Default)]
pub struct Outbox {
    listener: Option<Arc<Listener>>,
    bytes: Vec<u8>,
    replies: Vec<Reply>,
}

impl Outbox {
    pub fn push(&mut self, listener: &Arc<Listener>, datagrams: Datagrams<'_>, from: Option<IpAddr>, to: SocketAddr) {
        for Datagrams { data, segment, class } in datagrams.parts() {
            let is_same = self.listener.as_ref().is_some_and(|current| Arc::ptr_eq(current, listener));
            if !is_same || self.replies.len() == BATCH || self.bytes.len() > LARGEST_PACKET {
                self.flush();
                self.listener = Some(listener.clone());
            }
            let start = self.bytes.len();
            self.bytes.extend_from_slice(data);
            self.replies.push(Reply { range: start..self.bytes.len(), segment, class, from, to });
        }
    }

    pub fn flush(&mut self) {
        let Some(listener) = self.listener.take() else { return };
        let packets = self.replies.iter().map(|reply| Outgoing {
            datagrams: Datagrams { data: &self.bytes[reply.range.clone()], segment: reply.segment, class: reply.class },
            source: reply.from,
            destination: Some(reply.to),
        });
        send_all(&listener, packets);
        self.replies.clear();
        self.bytes.clear();
    }
}

fn send_all<'a>(listener: &Listener, mut packets: impl Iterator<Item = Outgoing<'a>> + Clone) {
    let stats = &listener.port.stats;
    while let Some(first) = packets.clone().next() {
        match udp::send(listener.socket.as_fd(), listener.port.key.family, packets.clone()) {
            Ok(count @ 1..) => {
                let bytes = packets.by_ref().take(count).map(|packet| packet.datagrams.data.len() as u64).sum();
                stats.add(Counter::BytesToClient, bytes);
                continue;
            }
            Err(error) if !first.datagrams.is_single() && udp::refuses_gso(error) => {
                let singles: Vec<_> = first.datagrams.each().map(|datagrams| Outgoing { datagrams, ..first }).collect();
                send_all(listener, singles.into_iter());
            }
            _ => stats.add(Counter::Undeliverable, first.datagrams.count() as u64),
        }
        // The error belongs to the first packet. The others may be for clients that can be reached.
        packets.next();
    }
}
