//! Finds an endpoint that accepts: the next at once after a refusal, and a race when one is silent.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use socket2::Socket;

use crate::balance::{Lease, Millis};
use crate::dataplane::budget::ExtraFile;
use crate::dataplane::dialer::Caller;
use crate::dataplane::poll::{Kind, Slot, Token};
use crate::dataplane::port::Port;
use crate::dataplane::worker::Context;
use crate::model::TrafficPolicy;
use crate::stats::Counter;
use crate::sys;

const RACE_AFTER: Millis = 250;
/// Long enough for a backend with a full queue to take the third or fourth SYN.
const GIVE_UP_AFTER: Millis = 12_000;
const MAX_RACING: usize = 3;

pub struct Attempt {
    pub socket: Socket,
    pub lease: Lease,
    pub leg: u8,
    started: Millis,
    _file: Option<ExtraFile>,
}

pub struct Dial {
    pub caller: Caller,
    pub policy: TrafficPolicy,
    attempts: Vec<Attempt>,
    tried: Vec<SocketAddr>,
    started_micros: u64,
    next_at: Millis,
}

impl Dial {
    pub fn new(caller: Caller, policy: TrafficPolicy) -> Self {
        Self { caller, policy, attempts: Vec::new(), tried: Vec::new(), started_micros: sys::now_micros(), next_at: 0 }
    }

    /// Starts the next attempt if it is due. An error is the reason to give the client up.
    pub fn advance(&mut self, port: &Port, slot: Slot, context: &mut Context) -> Result<(), Counter> {
        if context.now >= self.started_micros / 1000 + GIVE_UP_AFTER {
            self.attempts.iter().for_each(|silent| self.failed(port, &silent.lease, &Errno::TIMEDOUT.into(), context));
            return Err(Counter::Undeliverable);
        }
        if context.now >= self.next_at && (self.attempts.is_empty() || port.has_room()) {
            self.next_at = context.now + RACE_AFTER;
            self.start_next(port, slot, context);
        }
        match (self.attempts.is_empty(), self.tried.is_empty()) {
            (false, _) => Ok(()),
            (true, true) => Err(Counter::NoEndpoints),
            (true, false) => Err(Counter::Undeliverable),
        }
    }

    fn start_next(&mut self, port: &Port, slot: Slot, context: &mut Context) {
        while let Some(lease) = port.pick(self.policy, self.caller.ip, &self.tried, context.now) {
            if !self.tried.is_empty() {
                port.stats.count(Counter::DialRetries);
            }
            self.tried.push(lease.address);
            // The first attempt always runs on: its backend may be merely slow.
            if self.attempts.len() >= MAX_RACING {
                let silent = self.attempts.remove(1);
                self.failed(port, &silent.lease, &Errno::TIMEDOUT.into(), context);
            }
            let leg = self.tried.len() as u8;
            let socket = context.dialer.dial(&context.shared.terrain(), port, self.caller, &lease);
            let token = Token { kind: Kind::Connection, slot, leg };
            match socket.and_then(|socket| context.poll.watch_edges(&socket, token).map(|()| socket)) {
                Ok(socket) => {
                    let _file = (!self.attempts.is_empty()).then(|| ExtraFile::new(&port.share));
                    return self.attempts.push(Attempt { socket, lease, leg, started: context.now, _file });
                }
                Err(error) => self.failed(port, &lease, &error, context),
            }
        }
    }

    /// The attempt, if this event makes it the winner, and the error that its socket has met since it connected.
    pub fn on_event(
        &mut self,
        port: &Port,
        leg: u8,
        flags: EventFlags,
        context: &Context,
    ) -> Option<(Attempt, Option<Errno>)> {
        let attempt = self.attempts.remove(self.attempts.iter().position(|attempt| attempt.leg == leg)?);
        let error =
            flags.contains(EventFlags::ERR).then(|| rustix::net::sockopt::socket_error(&attempt.socket).ok()?.err());
        // These two come only after a handshake, and the backend may have answered before it hung up.
        if let Some(error) = error.flatten().filter(|error| ![Errno::CONNRESET, Errno::PIPE].contains(error)) {
            self.failed(port, &attempt.lease, &error.into(), context);
            self.next_at = 0;
            return None;
        }
        for silent in self.attempts.iter().filter(|other| other.started < attempt.started) {
            self.failed(port, &silent.lease, &Errno::TIMEDOUT.into(), context);
        }
        attempt.lease.answered();
        attempt.lease.connections.fetch_add(1, Relaxed);
        if self.tried.len() > 1 {
            port.balancer.settle(self.caller.ip, attempt.lease.address, context.now);
        }
        port.stats.connected_after(sys::now_micros() - self.started_micros);
        Some((attempt, error.flatten()))
    }

    fn failed(&self, port: &Port, lease: &Lease, error: &io::Error, context: &Context) {
        context.shared.terrain().failed(port, self.caller.ip, lease, error, context.now);
    }
}
