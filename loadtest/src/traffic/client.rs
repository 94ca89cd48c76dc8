//! Drives a `Load` against one address and compares every reply with its request.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::socket::{MsgFlags, recv};
use socket2::{Domain, SockAddr, Socket, Type};

use super::tally::Failure;
use super::{Load, STREAM_REQUEST, Shape, Tally, batch, pattern};

/// How often timeouts are looked for, and the rest after a failure.
const TICK: Duration = Duration::from_millis(10);
/// Requests in flight during a sweep. With all at once, a proxy's memory would show the burst, not idle connections.
const SWEEP_WIDTH: usize = 16;
const SPOT_CHECK: usize = 64;

pub struct Client {
    load: Load,
    target: SockAddr,
    epoll: Epoll,
    slots: Vec<Slot>,
    due: BinaryHeap<Reverse<(Instant, usize)>>,
    repeating: bool,
    in_flight: usize,
    requests: u64,
    spot_checking: bool,
    next_tick: Instant,
    events: Vec<EpollEvent>,
    buffer: Vec<u8>,
    tally: Tally,
}

/// One of the load's connections.
#[derive(Default)]
struct Slot {
    socket: Option<Socket>,
    awaits_room: bool,
    /// When the request began, or the stream last moved. `None` between requests.
    since: Option<Instant>,
    /// Where in the pattern the reply starts. It differs for each request, so another's reply does not pass.
    start: u64,
    sent: usize,
    received: u64,
}

impl Client {
    pub fn new(target: SocketAddr, load: Load) -> Result<Self> {
        let largest = load.shape.largest_message();
        ensure!((1..=largest).contains(&load.size), "the size must be from 1 to {largest} bytes, not {}", load.size);
        Ok(Self {
            load,
            target: target.into(),
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            slots: std::iter::repeat_with(Slot::default).take(load.connections).collect(),
            due: BinaryHeap::new(),
            repeating: false,
            in_flight: 0,
            requests: 0,
            spot_checking: false,
            next_tick: Instant::now(),
            events: vec![EpollEvent::empty(); 256],
            // Larger than any reply, so that surplus bytes show.
            buffer: vec![0; 4 * pattern::MAX_SLICE],
            tally: Tally::default(),
        })
    }

    /// From now on, compares only the first bytes of each read of a stream and lets the kernel drop the others
    /// uncopied. Copying them costs more than a splicing proxy's whole work. Lost or repeated bytes still show.
    pub fn spot_check_streams(&mut self) {
        self.spot_checking = true;
    }

    /// Makes later requests smaller. None may be in flight.
    pub fn shrink_requests(&mut self, size: usize) {
        self.load.size = size.clamp(1, self.load.size);
    }

    pub fn run_for(&mut self, duration: Duration) -> Result<Tally> {
        let end = Instant::now() + duration;
        self.run_until(|| Instant::now() >= end)
    }

    /// Requests still in flight at the end count towards the next call.
    pub fn run_until(&mut self, done: impl Fn() -> bool) -> Result<Tally> {
        let began = Instant::now();
        if !std::mem::replace(&mut self.repeating, true) {
            let step = self.load.pause.div_f64(self.slots.len().max(1) as f64);
            self.due.extend((0..self.slots.len()).map(|index| Reverse((began + step * index as u32, index))));
        }
        while !done() {
            let now = Instant::now();
            while let Some(&Reverse((_, index))) = self.due.peek().filter(|next| next.0.0 <= now) {
                self.due.pop();
                self.begin(index);
            }
            self.poll()?;
        }
        Ok(self.take_tally(began))
    }

    /// Waits for the requests in flight, so that a reply lost at the very end is noticed too.
    pub fn finish(&mut self) -> Result<Tally> {
        self.drain(self.slots.len())
    }

    /// One request on each connection, a few at a time. The connections stay open.
    pub fn sweep(&mut self) -> Result<Tally> {
        self.drain(0)
    }

    fn drain(&mut self, mut next: usize) -> Result<Tally> {
        let began = Instant::now();
        self.repeating = false;
        self.due.clear();
        loop {
            while next < self.slots.len() && self.in_flight < SWEEP_WIDTH {
                self.begin(next);
                next += 1;
            }
            if self.in_flight == 0 {
                return Ok(self.take_tally(began));
            }
            self.poll()?;
        }
    }

    fn take_tally(&mut self, began: Instant) -> Tally {
        self.tally.elapsed = began.elapsed();
        std::mem::take(&mut self.tally)
    }

    fn poll(&mut self) -> Result<()> {
        let wait = self.due.peek().map_or(TICK, |next| next.0.0.saturating_duration_since(Instant::now()).min(TICK));
        let ready = match self.epoll.wait(&mut self.events, wait.as_micros().div_ceil(1000) as u8) {
            Err(Errno::EINTR) => 0,
            other => other?,
        };
        for at in 0..ready {
            let (index, flags) = (self.events[at].data() as usize, self.events[at].events());
            if let Err(failure) = self.advance(index, flags) {
                self.fail(index, failure);
            }
        }
        let now = Instant::now();
        if now >= self.next_tick {
            self.next_tick = now + TICK;
            for index in 0..self.slots.len() {
                if self.slots[index].since.is_some_and(|since| now - since > self.load.timeout) {
                    self.fail(index, Failure::Timeout);
                }
            }
        }
        Ok(())
    }

    fn begin(&mut self, index: usize) {
        let slot = &mut self.slots[index];
        if slot.since.is_some() {
            return;
        }
        self.requests += 1;
        self.in_flight += 1;
        slot.start = if self.load.shape == Shape::Bulk { 0 } else { self.requests };
        (slot.since, slot.sent, slot.received) = (Some(Instant::now()), 0, 0);
        if let Err(failure) = self.connect(index).and_then(|()| self.send(index)) {
            self.fail(index, failure);
        }
    }

    fn connect(&mut self, index: usize) -> Result<(), Failure> {
        if self.slots[index].socket.is_some() {
            return Ok(());
        }
        let kind = if self.load.shape.is_udp() { Type::DGRAM } else { Type::STREAM };
        let socket = Socket::new(Domain::from(i32::from(self.target.family())), kind.nonblocking(), None)?;
        if self.load.shape == Shape::Requests {
            socket.set_tcp_nodelay(true)?;
        }
        if let Some(network) = self.load.sources {
            static USED: AtomicU64 = AtomicU64::new(0);
            socket.bind(&nth_source(network, USED.fetch_add(1, Ordering::Relaxed)).into())?;
        }
        match socket.connect(&self.target) {
            Err(error) if error.raw_os_error() == Some(Errno::EINPROGRESS as i32) => {}
            other => other?,
        }
        self.epoll.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, index as u64))?;
        (self.slots[index].socket, self.slots[index].awaits_room) = (Some(socket), false);
        Ok(())
    }

    fn advance(&mut self, index: usize, flags: EpollFlags) -> Result<(), Failure> {
        if flags.contains(EpollFlags::EPOLLOUT) {
            self.send(index)?;
        }
        if flags == EpollFlags::EPOLLOUT {
            return Ok(());
        }
        match self.receive(index) {
            Err(Failure::Socket(error)) if error.kind() == ErrorKind::WouldBlock => Ok(()),
            other => other,
        }
    }

    fn send(&mut self, index: usize) -> Result<(), Failure> {
        let slot = &mut self.slots[index];
        let Some(socket) = &slot.socket else { return Ok(()) };
        let request: &[u8] = match self.load.shape {
            Shape::Bulk => &[STREAM_REQUEST],
            Shape::UdpBulk => &batch::request(slot.start),
            _ => pattern::slice(slot.start, self.load.size),
        };
        match socket.send(&request[slot.sent..]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            other => slot.sent += other?,
        }
        let unsent = slot.sent < request.len();
        if std::mem::replace(&mut slot.awaits_room, unsent) != unsent {
            let interest = if unsent { EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT } else { EpollFlags::EPOLLIN };
            self.epoll.modify(socket, &mut EpollEvent::new(interest, index as u64))?;
        }
        Ok(())
    }

    fn receive(&mut self, index: usize) -> Result<(), Failure> {
        let slot = &mut self.slots[index];
        let Some(socket) = &slot.socket else { return Ok(()) };
        let shape = self.load.shape;
        let size = if shape == Shape::UdpBulk { batch::SIZE } else { self.load.size } as u64;
        let room = match shape {
            Shape::Bulk if self.spot_checking => SPOT_CHECK,
            Shape::Bulk => pattern::MAX_SLICE,
            _ => self.buffer.len(),
        };
        let mut len = recv(socket.as_raw_fd(), &mut self.buffer[..room], MsgFlags::empty())?;
        if len == 0 && !shape.is_udp() {
            return Err(Failure::Closed);
        }
        let fits = match shape {
            Shape::Bulk => true,
            Shape::Udp | Shape::Dns => len as u64 == size,
            Shape::UdpBulk => len == usize::from(batch::DATAGRAM_SIZE),
            Shape::Requests | Shape::Connections => slot.received + len as u64 <= slot.sent as u64,
        };
        let Some(since) = slot.since else { return Err(Failure::Corrupt) };
        if !fits || self.buffer[..len] != *pattern::slice(slot.start + slot.received, len) {
            return Err(Failure::Corrupt);
        }
        if shape == Shape::Bulk && self.spot_checking {
            len += match recv(socket.as_raw_fd(), &mut self.buffer, MsgFlags::MSG_TRUNC) {
                Err(Errno::EAGAIN) => 0,
                other => other?,
            };
        }
        slot.received += len as u64;
        if shape == Shape::Bulk {
            slot.since = Some(Instant::now());
            self.tally.streamed += len as u64;
            if !self.repeating {
                self.end(index, false, Duration::ZERO);
            }
        } else if slot.received == size {
            self.tally.record_reply(since.elapsed());
            self.end(index, shape.reuses_sockets(), self.load.pause);
        }
        Ok(())
    }

    fn fail(&mut self, index: usize, failure: Failure) {
        self.tally.failures.record(failure);
        self.end(index, false, self.load.pause.max(TICK));
    }

    fn end(&mut self, index: usize, keep_socket: bool, rest: Duration) {
        let slot = &mut self.slots[index];
        if !keep_socket {
            slot.socket = None;
        }
        // A connection that broke between two requests is already due.
        if slot.since.take().is_none() {
            return;
        }
        self.in_flight -= 1;
        match (self.repeating, rest.is_zero()) {
            (true, true) => self.begin(index),
            (true, false) => self.due.push(Reverse((Instant::now() + rest, index))),
            (false, _) => {}
        }
    }
}

/// Walks through every unprivileged port of each address of a /16.
fn nth_source(network: Ipv4Addr, n: u64) -> SocketAddr {
    const PORTS: u64 = 65_536 - 1024;
    let host = 1 + (n / PORTS % 65_534) as u32;
    (Ipv4Addr::from_bits(network.to_bits() | host), (1024 + n % PORTS) as u16).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sources_move_to_the_next_address_when_the_ports_run_out() {
        let source = |n| nth_source(Ipv4Addr::new(10, 3, 0, 0), n).to_string();
        assert_eq!([0, 64_511, 64_512].map(source), ["10.3.0.1:1024", "10.3.0.1:65535", "10.3.0.2:1024"]);
    }
}
