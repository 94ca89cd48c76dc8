//! A thread with an event loop of its own. A connection stays on its worker, so relaying takes no lock.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::mem::take;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use foldhash::HashMap;
use rustix::event::epoll::Event;
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::net::SocketFlags;
use socket2::Socket;

use super::Options;
use super::budget::Budget;
use super::dialer::{Caller, Dialer, Terrain};
use super::listener::Listener;
use super::poll::{Kind, Poll, Slot, Token};
use super::port::Ticket;
use super::tcp::{Arrival, Connections, PipeQuota, Pipes};
use super::udp::{Flows, Outbox, Resting};
use crate::balance::Millis;
use crate::model::{EndpointScope, Protocol};
use crate::stats::Counter;
use crate::sys;

/// For dials and resets under way.
const TICK: Millis = 20;
/// For everything that can wait: keepalive, idle flows, drain timeouts.
const SWEEP: Millis = 500;
const ACCEPTS_PER_TURN: usize = 32;

pub enum Command {
    Listen(Arc<Listener>),
    Unlisten(Arc<Listener>),
    /// The same, but its flows still pass on the answers that are under way.
    Retire(Arc<Listener>),
    Adopt(Arrival),
    /// The node has lost these addresses.
    Abandon(Arc<[IpAddr]>),
    /// Lend yourself out, and go on when you are given back.
    Pause(Sender<Box<Worker>>, Receiver<Box<Worker>>),
    Stop,
}

pub struct Handle {
    commands: Sender<Command>,
    waker: OwnedFd,
    pub connections: AtomicUsize,
}

impl Handle {
    pub fn send(&self, command: Command) {
        if self.commands.send(command).is_ok() {
            let _ = rustix::io::write(&self.waker, &1u64.to_ne_bytes());
        }
    }
}

pub struct Shared {
    pub options: Options,
    pub files: Arc<Budget>,
    pub pipe_quota: Arc<PipeQuota>,
    pub resting: Resting,
    pub workers: Vec<Handle>,
    terrain: RwLock<Terrain>,
}

impl Shared {
    pub fn terrain(&self) -> RwLockReadGuard<'_, Terrain> {
        self.terrain.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn terrain_mut(&self) -> RwLockWriteGuard<'_, Terrain> {
        self.terrain.write().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn least_busy(&self) -> usize {
        (0..self.workers.len()).min_by_key(|index| self.workers[*index].connections.load(Relaxed)).unwrap_or(0)
    }
}

/// What a worker lends to the connection or flow that it is serving.
pub struct Context {
    pub shared: Arc<Shared>,
    pub poll: Poll,
    pub dialer: Dialer,
    pub pipes: Pipes,
    /// For streams, and for a batch of datagrams. Only what is touched is resident.
    pub buffer: Box<[u8]>,
    pub inbox: Box<[u8]>,
    pub outbox: Outbox,
    pub now: Millis,
    /// A successor that failed may hang on with copies of our sockets, and then closing one has no effect.
    pub others_have_copies: bool,
}

pub struct Worker {
    pub index: usize,
    pub context: Context,
    pub connections: Connections,
    pub flows: Flows,
    commands: Receiver<Command>,
    /// By the number of the socket's file.
    listeners: HashMap<u32, Arc<Listener>>,
    /// TCP listeners with clients left over from their last turn, and those that must wait for a tick.
    accepting: VecDeque<u32>,
    stalled: Vec<u32>,
    /// Given up to take a client off the queue when there is no other file.
    spare: Option<File>,
    next_tick: Millis,
    next_sweep: Millis,
}

pub fn start(options: Options, terrain: Terrain) -> io::Result<Arc<Shared>> {
    let (mut workers, mut inboxes) = (Vec::new(), Vec::new());
    for _ in 0..options.workers.max(1) {
        let (commands, inbox) = mpsc::channel();
        let waker = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        workers.push(Handle { commands, waker, connections: 0.into() });
        inboxes.push(inbox);
    }
    let shared = Arc::new(Shared {
        options,
        files: Arc::default(),
        pipe_quota: Arc::default(),
        resting: Resting::default(),
        workers,
        terrain: terrain.into(),
    });
    for (index, commands) in inboxes.into_iter().enumerate() {
        let worker = Box::new(Worker::new(index, commands, &shared)?);
        std::thread::Builder::new().name(format!("worker-{index}")).spawn(|| worker.run())?;
    }
    Ok(shared)
}

fn number_of(listener: &Listener) -> u32 {
    std::os::fd::AsRawFd::as_raw_fd(&listener.socket).cast_unsigned()
}

impl Worker {
    fn new(index: usize, commands: Receiver<Command>, shared: &Arc<Shared>) -> io::Result<Self> {
        let poll = Poll::new()?;
        let token = Token { kind: Kind::Waker, slot: Slot { index: 0, generation: 0 }, leg: 0 };
        poll.watch_input(&shared.workers[index].waker, token)?;
        let context = Context {
            shared: shared.clone(),
            poll,
            dialer: Dialer::new(shared.options.preserve_client_ip),
            pipes: Pipes::new(shared.options.splice, shared.files.clone(), shared.pipe_quota.clone()),
            buffer: vec![0; 1 << 16].into(),
            inbox: vec![0; sys::BATCH * sys::LARGEST_DATAGRAM].into(),
            outbox: Outbox::default(),
            now: sys::now_millis(),
            others_have_copies: false,
        };
        Ok(Self {
            index,
            context,
            connections: Connections::default(),
            flows: Flows::default(),
            commands,
            listeners: HashMap::default(),
            accepting: VecDeque::new(),
            stalled: Vec::new(),
            spare: File::open("/").ok(),
            next_tick: 0,
            next_sweep: 0,
        })
    }

    fn run(mut self: Box<Self>) {
        let mut events = Vec::with_capacity(256);
        loop {
            if !self.turn(&mut events) {
                continue;
            }
            match self.obey() {
                None => {}
                Some(Command::Pause(lend, back)) => match lend.send(self).ok().and_then(|()| back.recv().ok()) {
                    Some(worker) => self = worker,
                    None => return,
                },
                Some(_) => return,
            }
        }
    }

    /// Carries out commands up to the first that stops the loop, and returns that.
    pub fn obey(&mut self) -> Option<Command> {
        while let Ok(command) = self.commands.try_recv() {
            match command {
                Command::Listen(listener) => self.listen(listener),
                Command::Unlisten(listener) => {
                    self.unlisten(&listener);
                    self.flows.close_listener(&listener, &mut self.context);
                }
                Command::Retire(listener) => {
                    self.unlisten(&listener);
                    self.flows.retire_listener(&listener, self.context.now);
                }
                Command::Adopt(arrival) => self.connections.start(arrival, &mut self.context),
                Command::Abandon(lost) => {
                    self.connections.reset_bound_to(&lost, &self.context);
                    self.flows.close_bound_to(&lost, &mut self.context);
                }
                Command::Pause(..) | Command::Stop => return Some(command),
            }
        }
        None
    }

    fn listen(&mut self, listener: Arc<Listener>) {
        let index = number_of(&listener);
        let token = Token { kind: Kind::Listener, slot: Slot { index, generation: 0 }, leg: 0 };
        let watched = match listener.port.key.protocol {
            // A refusing socket reports a hang-up for as long as it refuses.
            Protocol::Tcp => self.context.poll.watch_edges(&listener.socket, token),
            Protocol::Udp => self.context.poll.watch_input(&listener.socket, token),
        };
        if let Err(error) = watched {
            tracing::error!("{} is not served: {error}; raise fs.epoll.max_user_watches", listener.port.key);
        }
        self.listeners.insert(index, listener);
    }

    fn unlisten(&mut self, listener: &Listener) {
        self.context.poll.forget(&listener.socket);
        self.listeners.remove(&number_of(listener));
    }

    fn timeout(&self) -> Option<Millis> {
        let due = if self.connections.has_backlog() || !self.accepting.is_empty() {
            0
        } else if self.connections.needs_ticks() || !self.stalled.is_empty() {
            self.next_tick.min(self.next_sweep)
        } else if self.connections.count() + self.flows.count() + self.context.pipes.idle() > 0 {
            self.next_sweep
        } else {
            return None;
        };
        Some(due.saturating_sub(self.context.now))
    }

    /// Returns whether there may be commands.
    fn turn(&mut self, events: &mut Vec<Event>) -> bool {
        self.context.poll.wait(events, self.timeout());
        self.context.now = sys::now_millis();
        let mut woken = false;
        for event in events.iter() {
            let token = Token::of(event);
            if token.kind != Kind::Flow {
                self.context.outbox.flush();
            }
            match token.kind {
                Kind::Connection => self.connections.on_event(token, event.flags, &mut self.context),
                Kind::Flow => self.flows.on_reply(token.slot, &mut self.context),
                Kind::Listener => self.on_listener(token.slot.index),
                Kind::Waker => {
                    woken = rustix::io::read(&self.context.shared.workers[self.index].waker, &mut [0; 8]).is_ok()
                }
            }
        }
        self.context.outbox.flush();
        for _ in 0..self.accepting.len() {
            if let Some(number) = self.accepting.pop_front() {
                self.accept(number);
            }
        }
        self.connections.work_off_backlog(&mut self.context);
        self.keep_time();
        self.publish_load();
        woken
    }

    pub fn publish_load(&self) {
        self.context.shared.workers[self.index].connections.store(self.connections.count(), Relaxed);
    }

    fn keep_time(&mut self) {
        let now = self.context.now;
        if now >= self.next_tick {
            self.next_tick = now + TICK;
            self.connections.tick(&mut self.context);
            self.accepting.extend(take(&mut self.stalled));
        }
        if now >= self.next_sweep {
            self.next_sweep = now + SWEEP;
            self.connections.sweep(&mut self.context);
            self.flows.sweep(&mut self.context);
            self.context.pipes.sweep();
        }
    }

    fn on_listener(&mut self, number: u32) {
        match self.listeners.get(&number) {
            Some(listener) if listener.port.key.protocol == Protocol::Udp => {
                self.flows.on_datagrams(listener, &mut self.context);
            }
            Some(_) if !self.accepting.contains(&number) => self.accepting.push_back(number),
            _ => {}
        }
    }

    fn accept(&mut self, number: u32) {
        let Some(listener) = self.listeners.get(&number).cloned() else { return };
        let next = || rustix::net::acceptfrom_with(&listener.socket, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC);
        for _ in 0..ACCEPTS_PER_TURN {
            match next() {
                Ok((socket, peer)) => {
                    if let Some(peer) = peer.and_then(|peer| SocketAddr::try_from(peer).ok()) {
                        self.admit(&listener, socket.into(), peer);
                    }
                }
                Err(Errno::AGAIN | Errno::INVAL) => return,
                Err(Errno::CONNABORTED | Errno::INTR) => {}
                Err(_) => {
                    self.spare = None;
                    let shed = next().map(drop);
                    self.spare = File::open("/").ok();
                    match shed {
                        Ok(()) => listener.port.stats.count(Counter::Overload),
                        Err(Errno::AGAIN) => return,
                        Err(_) if self.stalled.contains(&number) => return,
                        Err(_) => return self.stalled.push(number),
                    }
                }
            }
        }
        self.accepting.push_back(number);
    }

    fn admit(&mut self, listener: &Listener, socket: Socket, peer: SocketAddr) {
        let (port, admission) = (&listener.port, listener.admission.load());
        let allowed = admission.accept_policy.admits(peer.ip());
        if !allowed || !port.has_room() {
            // Dropping the socket resets it.
            return port.stats.count(if allowed { Counter::Overload } else { Counter::NotAllowed });
        }
        port.stats.count(Counter::Connections);
        let caller = Caller { ip: peer.ip(), outside: admission.scope == EndpointScope::Outside };
        let arrival = Arrival { socket, caller, policy: admission.scope.policy(peer.ip()), ticket: Ticket::new(port) };
        // Waking another thread costs more than the accept, so it is done only to even out a real difference.
        let shared = &self.context.shared;
        let other = &shared.workers[shared.least_busy()];
        let theirs = other.connections.load(Relaxed);
        if !std::ptr::eq(other, &shared.workers[self.index]) && self.connections.count() > theirs + theirs / 4 + 1 {
            other.connections.fetch_add(1, Relaxed);
            other.send(Command::Adopt(arrival));
        } else {
            self.connections.start(arrival, &mut self.context);
        }
    }
}
