//! A worker's epoll, and the tokens that lead from an event to its owner.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};

use crate::balance::Millis;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    Waker = 0,
    Listener = 1,
    Connection = 2,
    Flow = 3,
}

/// A place in a slab. The generation tells a late event for a closed socket from one for the place's next owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot {
    pub index: u32,
    pub generation: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token {
    pub kind: TokenKind,
    pub slot: Slot,
    /// Tells the sockets of one connection apart. Other owners have only one socket, and leave it at 0.
    pub leg: u8,
}

impl Token {
    /// A token for an owner that is not in a slab, and is known by `index` alone.
    pub fn fixed(kind: TokenKind, index: u32) -> Self {
        Self { kind, slot: Slot { index, generation: 0 }, leg: 0 }
    }

    pub fn of(event: &Event) -> Self {
        let bits = { event.data }.u64();
        let kind = match bits >> 56 {
            0 => TokenKind::Waker,
            1 => TokenKind::Listener,
            2 => TokenKind::Connection,
            _ => TokenKind::Flow,
        };
        Self { kind, slot: Slot { index: bits as u32, generation: (bits >> 32) as u16 }, leg: (bits >> 48) as u8 }
    }

    /// From the top, the kind and the leg take 8 bits each, the generation 16 and the index 32.
    fn data(self) -> EventData {
        let Self { kind, slot, leg } = self;
        let high = (kind as u64) << 24 | u64::from(leg) << 16 | u64::from(slot.generation);
        EventData::new_u64(high << 32 | u64::from(slot.index))
    }
}

pub struct Poll {
    epoll: OwnedFd,
    generation: u16,
}

impl Poll {
    pub fn new() -> io::Result<Self> {
        Ok(Self { epoll: epoll::create(CreateFlags::CLOEXEC)?, generation: 0 })
    }

    /// Starts a new generation for the slab's place at `index`.
    pub fn slot(&mut self, index: usize) -> Slot {
        self.generation = self.generation.wrapping_add(1);
        Slot { index: index as u32, generation: self.generation }
    }

    /// Reports every change once. Closing the socket ends that, unless another process has a copy.
    pub fn watch_edges(&self, socket: impl AsFd, token: Token) -> io::Result<()> {
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::PRI | EventFlags::ET;
        Ok(epoll::add(&self.epoll, socket, token.data(), flags)?)
    }

    /// Reports input for as long as there is some, which saves the read that would find none.
    pub fn watch_input(&self, socket: impl AsFd, token: Token) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, socket, token.data(), EventFlags::IN)?)
    }

    pub fn forget(&self, socket: impl AsFd) {
        let _ = epoll::delete(&self.epoll, socket);
    }

    pub fn wait(&self, events: &mut Vec<Event>, timeout: Option<Millis>) {
        let timeout = timeout.map(|ms| Timespec { tv_sec: (ms / 1000) as _, tv_nsec: (ms % 1000 * 1_000_000) as _ });
        events.clear();
        // A signal is the only thing that can go wrong, and the caller comes back.
        let _ = epoll::wait(&self.epoll, rustix::buffer::spare_capacity(events), timeout.as_ref());
    }
}
