//! The watch thread of one family, which runs beside kube-proxy. It finds the connections that get no answer through
//! the kernel, and writes the main loop's decisions about them into our sets.
//!
//! It is not part of the rules thread, because that one may spend seconds on reading kube-proxy's rules, and a client
//! sends its SYN again after one. `sets` reads and writes the sets, `suspects` follows each unanswered connection, and
//! `flood` keeps one frontend from crowding out the others.

mod flood;
mod pace;
mod sets;
mod suspects;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use sets::Sets;
use suspects::Suspects;

use super::tuning;
use crate::model::{FallbackChanges, Family, FrontendKey, Hold, KernelPath, Protocol, Traffic};
use crate::stats;
use crate::sys::netlink::Netlink;
use crate::sys::netlink::conntrack::{self, Flow};

const LOOK_PERIOD: Duration = Duration::from_millis(200);
/// After a look the next waits at least so many times as long as that took, so that a flood costs a fifth of a core.
const BACKOFF_FACTOR: u32 = 4;
/// A sweep reads the whole conntrack table, and the next waits so many times as long as that took, or a second.
const SWEEP_BACKOFF_FACTOR: u32 = 100;
const MIN_SWEEP_BACKOFF: Duration = Duration::from_secs(1);
const ANSWERS_PERIOD: Duration = Duration::from_secs(1);
/// A write fails while somebody has flushed our table, which the rules thread mends well within this time.
const FAILURE_GRACE: Duration = Duration::from_secs(3);
/// The health checks allow the main loop this long between two turns.
const FIRST_SYNC_TIMEOUT: Duration = Duration::from_secs(3);

/// What the thread tells the main loop.
#[derive(Debug)]
pub enum Sighting {
    /// Each connection is told of once.
    Unanswered(Vec<(Flow, KernelPath)>),
    /// A UDP flow that was told of has had its answer through the kernel after all.
    AnsweredLate(Flow),
    /// UDP answers have lately come from these addresses.
    Answering(Vec<FrontendKey>),
    /// Whether the sets can be read and written. It comes when that changes.
    Works(Family, bool),
}

/// What an earlier process has left in the sets. The first sync removes whatever the changes before it don't have.
#[derive(Default)]
pub struct Inherited {
    pub watched: BTreeSet<FrontendKey>,
    pub taken: BTreeMap<Traffic, Hold>,
}

enum Request {
    Change(Arc<FallbackChanges>),
    /// Compare the sets with the wanted ones, and then say so. Nothing is written before the first of these.
    Sync(Sender<()>),
}

/// The main loop's handle to the thread, which ends when this is dropped.
pub struct Watch {
    requests: Sender<Request>,
    has_synced: bool,
}

impl Watch {
    /// Adds what an earlier process has left to `inherited`. A table without our sets has nothing.
    pub fn start(
        family: Family,
        sync_period: Duration,
        inherited: &mut Inherited,
        report: impl Fn(Sighting) + Send + 'static,
    ) -> io::Result<Self> {
        let mut sets = Sets::open(family)?;
        inherited.watched.extend(sets.read_watched().unwrap_or_default());
        inherited.taken.extend(sets.read_taken(Instant::now()).unwrap_or_default());
        let watcher = Watcher {
            family,
            sets,
            conntrack: Netlink::netfilter()?,
            suspects: Suspects::default(),
            sync_period,
            next_sync: None,
            needs_sweep: true,
            sweep_not_before: Instant::now(),
            state: State::Working,
            report,
        };
        let (requests, inbox) = mpsc::channel();
        std::thread::Builder::new().name("watch".into()).spawn(move || watcher.run(&inbox))?;
        Ok(Self { requests, has_synced: false })
    }

    pub fn apply(&self, changes: Arc<FallbackChanges>) {
        let _ = self.requests.send(Request::Change(changes));
    }

    /// Call it when our table has been written anew. The first call waits, so that we watch by the time that we are
    /// ready.
    pub fn sync(&mut self) {
        let (sender, done) = mpsc::channel();
        let _ = self.requests.send(Request::Sync(sender));
        if !self.has_synced {
            self.has_synced = true;
            let _ = done.recv_timeout(FIRST_SYNC_TIMEOUT);
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Working,
    Faltering { since: Instant },
    Failing,
}

struct Watcher<R> {
    family: Family,
    sets: Sets,
    conntrack: Netlink,
    suspects: Suspects,
    sync_period: Duration,
    /// When the sets are next read back. There is none until our table is there.
    next_sync: Option<Instant>,
    needs_sweep: bool,
    sweep_not_before: Instant,
    state: State,
    report: R,
}

impl<R: Fn(Sighting)> Watcher<R> {
    fn run(mut self, inbox: &Receiver<Request>) {
        let mut next_look = Instant::now();
        let mut next_answers = next_look;
        loop {
            let first = match inbox.recv_timeout(next_look.saturating_duration_since(Instant::now())) {
                Ok(request) => Some(request),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => return,
            };
            // Whoever waits for a sync goes on when its sender is dropped.
            let waiters = self.take_requests(first.into_iter().chain(inbox.try_iter()));
            let started = Instant::now();
            if self.next_sync.is_none() {
                next_look = started + LOOK_PERIOD;
                continue;
            }
            let mut result = self.write();
            drop(waiters);
            if self.needs_sweep && started >= self.sweep_not_before && self.sets.is_in_force() {
                result = result.and(self.sweep());
            }
            if started >= next_answers {
                next_answers = started + ANSWERS_PERIOD;
                result = result.and(self.report_answering());
            }
            if started >= next_look {
                let started = Instant::now();
                result = result.and(self.look());
                next_look = started + LOOK_PERIOD.max(started.elapsed() * (1 + BACKOFF_FACTOR));
            }
            self.note_result(result);
        }
    }

    fn take_requests(&mut self, requests: impl Iterator<Item = Request>) -> Vec<Sender<()>> {
        let mut waiters = Vec::new();
        for request in requests {
            match request {
                Request::Change(changes) => self.sets.apply(&changes),
                Request::Sync(waiter) => {
                    self.next_sync = Some(Instant::now());
                    waiters.push(waiter);
                }
            }
        }
        waiters
    }

    fn write(&mut self) -> io::Result<()> {
        let now = Instant::now();
        if self.next_sync.is_some_and(|due| now >= due) {
            self.sets.compare(now)?;
            self.next_sync = Some(now + self.sync_period);
        }
        let written = self.sets.write(now)?;
        self.needs_sweep |= written.watches_more_udp || written.gives_udp_back;
        if written.changes_taken {
            self.follow_suspects()?;
        }
        Ok(())
    }

    /// The rules see only a flow's first packet, and a UDP flow may go on for ever. So this goes through the unanswered
    /// ones in conntrack: it examines those that began unwatched, and gives back those that still lead to us.
    fn sweep(&mut self) -> io::Result<()> {
        let started = Instant::now();
        self.needs_sweep = false;
        let proxy_ports = self.sets.read_udp_proxy_ports()?;
        let result = conntrack::delete_where(|entry| {
            let flow = Flow { protocol: entry.protocol, client: entry.client, dialled: entry.dialled };
            if entry.protocol != Protocol::Udp || entry.has_seen_reply || self.sets.watched_frontend(flow).is_none() {
                return false;
            }
            if entry.is_translated() && proxy_ports.contains(&entry.reached.port()) {
                return !self.sets.takes(flow);
            }
            self.suspects.adopt(flow, Duration::ZERO, started);
            false
        });
        self.sweep_not_before = Instant::now() + (started.elapsed() * SWEEP_BACKOFF_FACTOR).max(MIN_SWEEP_BACKOFF);
        result.map(|_| ())
    }

    fn report_answering(&mut self) -> io::Result<()> {
        let answering = self.sets.read_answering()?;
        if !answering.is_empty() {
            (self.report)(Sighting::Answering(answering));
        }
        Ok(())
    }

    fn look(&mut self) -> io::Result<()> {
        if !self.sets.watches_any() {
            return Ok(());
        }
        let now = Instant::now();
        let waiting = self.sets.read_waiting()?.into_iter();
        let (overdue, young): (Vec<_>, Vec<_>) =
            waiting.partition(|(flow, age)| *age >= suspects::patience(flow.protocol));
        let by_frontend = flood::group(&overdue, |flow| self.sets.watched_frontend(flow));
        self.suspects.keep_track_of(&overdue, now);
        for (flow, age) in flood::sample(&by_frontend, |flow| !self.suspects.knows(flow)) {
            self.suspects.add(flow, age, now);
        }
        let flooded = flood::heaviest(&by_frontend);
        if !flooded.is_empty() {
            // Muting empties `waiting`, so the other frontends' connections are followed through conntrack.
            let spared = |flow| self.sets.watched_frontend(flow).filter(|frontend| !flooded.contains(frontend));
            for (flow, age) in flood::sample(&flood::group(&young, spared), |_| true) {
                self.suspects.adopt(flow, age, now);
            }
        }
        for frontend in flooded {
            self.sets.mute(frontend, now);
        }
        self.follow_suspects()
    }

    fn follow_suspects(&mut self) -> io::Result<()> {
        if !self.suspects.has_open_cases() {
            return Ok(());
        }
        let now = Instant::now();
        let is_taken = |flow| self.sets.takes(flow);
        let found = self.suspects.follow(&mut self.conntrack, is_taken, tuning::unanswered_udp_timeout(), now)?;
        if !found.unanswered.is_empty() {
            (self.report)(Sighting::Unanswered(found.unanswered));
        }
        for flow in found.answered_late {
            (self.report)(Sighting::AnsweredLate(flow));
        }
        Ok(())
    }

    fn note_result(&mut self, result: io::Result<()>) {
        let now = Instant::now();
        match (result, self.state) {
            (Ok(()), State::Failing) => {
                tracing::info!("we watch for unanswered {} connections again", self.family);
                (self.report)(Sighting::Works(self.family, true));
                self.state = State::Working;
            }
            (Ok(()), _) => self.state = State::Working,
            (Err(_), State::Working) => self.state = State::Faltering { since: now },
            (Err(error), State::Faltering { since }) if now >= since + FAILURE_GRACE => {
                tracing::error!(
                    "cannot watch for unanswered {} connections, so what fails under kube-proxy stays broken: {error}; \
                     retrying",
                    self.family
                );
                stats::node::rules_failed();
                (self.report)(Sighting::Works(self.family, false));
                self.state = State::Failing;
            }
            (Err(_), State::Faltering { .. } | State::Failing) => {}
        }
    }
}
