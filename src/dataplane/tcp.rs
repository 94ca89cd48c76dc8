//! A worker's TCP connections: each is dialled, then relayed, then ended as a direct one would end.

mod connection;
mod dial;
mod pipe_quota;
mod pipes;
mod relay;

use std::collections::VecDeque;
use std::io;
use std::mem::take;
use std::net::IpAddr;
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use slab::Slab;
use socket2::Socket;

use connection::Next;
pub use connection::{Connection, Link, Upstream};
pub use pipe_quota::PipeQuota;
pub use pipes::{Pipe, Pipes};
pub use relay::{Break, Held, Side};

use super::dialer::Caller;
use super::poll::{Slot, Token};
use super::port::Ticket;
use super::worker::Context;
use crate::model::TrafficPolicy;

/// What both legs need from their first byte on.
pub fn configure(socket: &Socket) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    // Every close is a reset, our own death included, until both streams have ended cleanly. A FIN would make a stream
    // that was cut off look whole.
    socket.set_linger(Some(Duration::ZERO))?;
    // Otherwise a read that passes an urgent byte loses it. Some sandboxes have no urgent data at all.
    let _ = socket.set_out_of_band_inline(true);
    Ok(())
}

/// A client that has been let in.
pub struct Arrival {
    pub socket: Socket,
    pub caller: Caller,
    pub policy: TrafficPolicy,
    pub ticket: Ticket,
}

#[derive(Default)]
pub struct Connections {
    slab: Slab<Connection>,
    /// Those that used up their turn with bytes left to move. Epoll won't mention them again.
    backlog: VecDeque<Slot>,
    /// Those that are dialling, or waiting to pass on a reset.
    ticking: Vec<Slot>,
}

impl Connections {
    pub fn count(&self) -> usize {
        self.slab.len()
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub fn needs_ticks(&self) -> bool {
        !self.ticking.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Connection> {
        self.slab.iter().map(|(_, connection)| connection)
    }

    pub fn start(&mut self, arrival: Arrival, context: &mut Context) {
        let slot = context.poll.slot(self.slab.vacant_key());
        self.slab.insert(Connection::dialling(slot, arrival, context.now));
        self.drive(slot, context, |connection, context| match connection.watch(context) {
            Ok(()) => connection.tick(context),
            Err(_) => connection.shed(),
        });
    }

    /// Takes on a connection of the previous process, without touching its sockets.
    pub fn restore(&mut self, context: &mut Context, make: impl FnOnce(Slot) -> Connection) -> io::Result<()> {
        let slot = context.poll.slot(self.slab.vacant_key());
        let mut connection = make(slot);
        connection.watch(context)?;
        connection.ticking = matches!(connection.link, Link::Dialling(_));
        self.ticking.extend(connection.ticking.then_some(slot));
        self.slab.insert(connection);
        Ok(())
    }

    pub fn on_event(&mut self, token: Token, flags: EventFlags, context: &mut Context) {
        self.drive(token.slot, context, |connection, context| connection.on_event(token.leg, flags, context));
    }

    pub fn work_off_backlog(&mut self, context: &mut Context) {
        for _ in 0..self.backlog.len() {
            let Some(slot) = self.backlog.pop_front() else { break };
            self.drive(slot, context, |connection, context| {
                connection.queued = false;
                connection.relay(context)
            });
        }
    }

    pub fn tick(&mut self, context: &mut Context) {
        for slot in take(&mut self.ticking) {
            self.drive(slot, context, |connection, context| {
                connection.ticking = false;
                connection.tick(context)
            });
        }
    }

    pub fn sweep(&mut self, context: &mut Context) {
        self.slab.retain(|_, connection| {
            let mut next = connection.sweep(context);
            // A stalled reader would keep its pipe for ever.
            if context.shared.pipe_quota.is_exceeded() && connection.give_up_pipes().is_err() {
                next = Next::Reset;
            }
            !connection.end(next, context)
        });
        if self.slab.is_empty() {
            self.slab.shrink_to_fit();
        }
    }

    pub fn reset_bound_to(&mut self, lost: &[IpAddr], context: &Context) {
        self.slab.retain(|_, connection| {
            let is_doomed = connection.depends_on(lost, &context.shared.terrain());
            !(is_doomed && connection.end(Next::Reset, context))
        });
    }

    pub fn reset_all(&mut self, context: &Context) {
        for connection in self.slab.drain() {
            connection.end(Next::Reset, context);
        }
    }

    fn drive(&mut self, slot: Slot, context: &mut Context, step: impl FnOnce(&mut Connection, &mut Context) -> Next) {
        let index = slot.index as usize;
        let Some(connection) = self.slab.get_mut(index).filter(|connection| connection.slot == slot) else { return };
        match step(connection, context) {
            Next::Again if !connection.queued => {
                connection.queued = true;
                self.backlog.push_back(slot);
            }
            Next::Tick if !connection.ticking => {
                connection.ticking = true;
                self.ticking.push(slot);
            }
            next if connection.end(next, context) => drop(self.slab.remove(index)),
            _ => {}
        }
    }
}
