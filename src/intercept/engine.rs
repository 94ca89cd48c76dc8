//! The thread that writes the rules, notices when they are gone, and puts them back.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::firewall::Firewall;
use super::policy_routing::{Keeper, Routing};
use super::stale_flows::{self, Debts};
use super::xtables::Outline;
use super::{Batch, Capabilities, Delta, Error, Interceptor, ProxyPort, Wanted, keep_source, leftovers};
use crate::model::{Capture, Family, Host, Protocol, Way};
use crate::stats;
use crate::sys::netlink::{Netlink, nftables};

/// How often the kernel is asked whether anything has changed, and a failed update is tried again.
const TICK: Duration = Duration::from_millis(500);
/// How often to look again at entries that pin a port and can't be deleted.
const PINNED_SWEEP: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub enum Report {
    /// Every batch up to this one is in force.
    Applied(u64),
    Failed(String),
    /// Comes once: the first rules are in force, and those of other proxies are gone.
    TookOver,
    /// No conntrack entry leads to a port that was given up by this batch, other than to these.
    Swept(u64, BTreeSet<ProxyPort>),
}

enum Command {
    Apply(Batch),
    ReadBack(Box<dyn FnOnce(BTreeMap<Capture, u16>) + Send>),
}

/// Changes whenever someone changes netfilter rules, and costs a few system calls to take.
#[derive(Default, PartialEq)]
struct Fingerprint {
    generation: Option<u32>,
    legacy: Vec<Outline>,
}

impl Fingerprint {
    fn take(netlink: &mut Option<Netlink>) -> Self {
        let generation = netlink.as_mut().and_then(|netlink| nftables::generation(netlink).ok());
        Self { generation, legacy: Family::ALL.into_iter().flat_map(Outline::all).collect() }
    }
}

pub struct Engine {
    interceptor: Box<dyn Interceptor>,
    /// The better ways, and why they did not work.
    pub passed_over: Vec<(Way, String)>,
    /// False for the demo, which must leave the machine alone.
    touches_kernel: bool,
    wanted: Wanted,
    sequence: u64,
    routing: Keeper,
    firewall: Firewall,
    netlink: Option<Netlink>,
    /// As of the last time that the rules were known to be right.
    fingerprint: Fingerprint,
    /// Whether the kernel is known to hold what was last written.
    in_step: bool,
    has_taken_over: bool,
    last_error: Option<String>,
    debts: Debts,
    sweep_at: Option<Instant>,
    no_sweep_before: Instant,
}

impl Engine {
    pub(super) fn new(interceptor: Box<dyn Interceptor>, touches_kernel: bool) -> Self {
        Self {
            interceptor,
            passed_over: Vec::new(),
            touches_kernel,
            wanted: Wanted::default(),
            sequence: 0,
            routing: Keeper::default(),
            firewall: Firewall::default(),
            // Open for good: closing such a socket waits for the kernel to finish with every deleted rule.
            netlink: touches_kernel.then(|| Netlink::netfilter().ok()).flatten(),
            fingerprint: Fingerprint::default(),
            in_step: false,
            has_taken_over: false,
            last_error: None,
            debts: Debts::default(),
            sweep_at: None,
            no_sweep_before: Instant::now(),
        }
    }

    pub fn capabilities(&self) -> &Capabilities {
        self.interceptor.capabilities()
    }

    fn redirects(&self) -> bool {
        self.capabilities().way != Way::Direct
    }

    /// Reads what an earlier process has left, and returns its captures with their proxy ports.
    pub fn inherit(&mut self) -> BTreeMap<Capture, u16> {
        if !self.redirects() {
            return BTreeMap::new();
        }
        let captures = self.interceptor.read_back();
        self.debts.retired_ports.extend(captures.iter().map(|(capture, port)| ProxyPort::of(capture, *port)));
        // Connections that we are handed may depend on these.
        self.wanted.keep_source =
            Routing::read().is_ok_and(|found| found.routes.keys().any(|key| key.table == keep_source::TABLE));
        captures
    }

    /// `sync_period` is how often the rules are read back even if nothing seems to have changed.
    pub fn start(mut self, sync_period: Duration, report: impl Fn(Report) + Send + 'static) -> io::Result<Running> {
        let (commands, inbox) = mpsc::channel();
        let passed_over = self.passed_over.clone();
        let thread = std::thread::Builder::new().name("rules".into()).spawn(move || {
            self.run(&inbox, sync_period, &report);
            self
        })?;
        Ok(Running { passed_over, commands, thread })
    }

    fn run(&mut self, inbox: &Receiver<Command>, sync_period: Duration, report: &dyn Fn(Report)) {
        let (mut next_tick, mut last_full_check) = (Instant::now() + TICK, Instant::now());
        loop {
            let due = self.sweep_at.filter(|_| self.in_step).map_or(next_tick, |sweep| sweep.min(next_tick));
            let first = match inbox.recv_timeout(due.saturating_duration_since(Instant::now())) {
                Err(RecvTimeoutError::Disconnected) => return,
                received => received.ok(),
            };
            let (mut delta, before, host) = (Delta::default(), self.sequence, self.wanted.host.clone());
            let mut readers = Vec::new();
            for command in first.into_iter().chain(inbox.try_iter()) {
                match command {
                    Command::Apply(batch) => {
                        self.sequence = batch.sequence;
                        self.wanted.apply(batch, &mut delta);
                    }
                    Command::ReadBack(answer) => readers.push(answer),
                }
            }
            if self.sequence != before {
                self.note_debts(&delta, &host);
                if self.last_error.is_none() {
                    self.write(&delta, report);
                }
            }
            readers.into_iter().for_each(|answer| answer(self.interceptor.in_force(&self.wanted)));
            if Instant::now() >= next_tick {
                let thorough = last_full_check.elapsed() >= sync_period;
                if thorough {
                    last_full_check = Instant::now();
                }
                let started = Instant::now();
                self.check(thorough, report);
                // However large the rules and however busy their other writers, checking takes a tenth of a core.
                next_tick = Instant::now() + (started.elapsed() * 10).clamp(TICK, 4 * TICK);
            }
            if self.in_step && self.sweep_at.is_some_and(|due| Instant::now() >= due) {
                self.sweep(report);
            }
        }
    }

    fn note_debts(&mut self, delta: &Delta, old_host: &Host) {
        let (wanted, host) = (&self.wanted, &self.wanted.host);
        let moved = delta.captures.iter().filter(|(c, old)| c.protocol == Protocol::Udp && wanted.port_of(c) != **old);
        let retired = delta.proxy_ports.keys().filter(|port| !wanted.proxy_ports.contains_key(port));
        let lost_address = old_host.addresses.iter().any(|old| old.routable && !host.owns(old.ip));
        let owes = moved.clone().next().is_some()
            || retired.clone().next().is_some()
            || lost_address
            || old_host.node_port_nets != host.node_port_nets;
        if self.has_taken_over && self.redirects() && owes {
            self.debts.captures.extend(moved.map(|(capture, _)| (capture.protocol, capture.address)));
            self.debts.retired_ports.extend(retired);
            self.sweep_at = Some(self.no_sweep_before);
        }
    }

    fn write(&mut self, delta: &Delta, report: &dyn Fn(Report)) {
        let afresh = !self.in_step;
        let result = if !self.touches_kernel {
            Ok(())
        } else if afresh {
            self.install()
        } else {
            self.update(delta).or_else(|_| self.install())
        };
        self.in_step = result.is_ok();
        if let Err(error) = result.map_err(|error| error.to_string()) {
            stats::node::rules_failed();
            if self.last_error.as_ref() != Some(&error) {
                tracing::error!("cannot update the rules, so changes of Services' addresses wait: {error}; retrying");
            }
            self.last_error = Some(error.clone());
            return report(Report::Failed(error));
        }
        if self.last_error.take().is_some() {
            tracing::info!("the rules are up to date again");
        }
        if !self.has_taken_over && self.touches_kernel {
            // First of all, so that no old flow finds a listener open that it should not reach.
            self.sweep(report);
        }
        report(Report::Applied(self.sequence));
        if !std::mem::replace(&mut self.has_taken_over, true) {
            if self.touches_kernel {
                leftovers::take_over(self.interceptor.capabilities());
                self.sweep_at = Some(self.no_sweep_before);
            }
            report(Report::TookOver);
        }
    }

    fn route(&mut self, afresh: bool) -> Result<(), Error> {
        self.routing.set(|present| self.interceptor.routing(&self.wanted, present), afresh)
    }

    fn install(&mut self) -> Result<(), Error> {
        let routed = self.route(true);
        self.interceptor.install(&self.wanted).and(routed)?;
        self.firewall.open(self.interceptor.capabilities());
        // The same damage again would otherwise look like no change.
        self.fingerprint = Fingerprint::default();
        // Flows that began while the rules were away were not translated.
        self.sweep_at = Some(self.no_sweep_before);
        Ok(())
    }

    fn update(&mut self, delta: &Delta) -> Result<(), Error> {
        self.route(false)?;
        let generation = |netlink: &mut Option<Netlink>| nftables::generation(netlink.as_mut()?).ok();
        let before = generation(&mut self.netlink);
        self.interceptor.update(&self.wanted, delta)?;
        // If the one transaction since the last check is our own, there is nothing to read back.
        let after = generation(&mut self.netlink);
        if before == self.fingerprint.generation
            && after == before.map(|before| before.wrapping_add(1))
            && !delta.captures.is_empty()
            && self.redirects()
        {
            self.fingerprint.generation = after;
        }
        Ok(())
    }

    fn check(&mut self, thorough: bool, report: &dyn Fn(Report)) {
        if self.sequence == 0 || !self.touches_kernel {
            return;
        }
        if self.in_step {
            let fingerprint = Fingerprint::take(&mut self.netlink);
            let suspect = thorough || fingerprint != self.fingerprint;
            self.fingerprint = fingerprint;
            if self.interceptor.is_intact(&self.wanted, suspect) && self.routing.is_intact(thorough) {
                if suspect {
                    self.firewall.open(self.interceptor.capabilities());
                }
                self.in_step = !self.interceptor.routing_is_provisional() || self.route(false).is_ok();
                return;
            }
            tracing::warn!("something has changed or flushed our rules; putting them back");
            stats::node::rules_repaired();
            self.in_step = false;
        }
        self.write(&Delta::default(), report);
    }

    fn sweep(&mut self, report: &dyn Fn(Report)) {
        let started = Instant::now();
        let pinned = stale_flows::sweep(&self.wanted, &self.debts, self.redirects());
        self.debts.captures.clear();
        self.debts.retired_ports.retain(|port| pinned.contains(port) && !self.wanted.proxy_ports.contains_key(port));
        self.sweep_at = (!self.debts.retired_ports.is_empty()).then(|| started + PINNED_SWEEP);
        // A sweep walks the whole table, so under a storm of changes it gets a tenth of the time.
        self.no_sweep_before = Instant::now() + (started.elapsed() * 10).min(Duration::from_secs(2));
        report(Report::Swept(self.sequence, pinned));
    }
}

pub struct Running {
    pub passed_over: Vec<(Way, String)>,
    commands: Sender<Command>,
    thread: JoinHandle<Engine>,
}

impl Running {
    pub fn apply(&self, batch: Batch) {
        let _ = self.commands.send(Command::Apply(batch));
    }

    /// Calls `answer`, on the engine's thread, with the captures that are really in force.
    pub fn read_back(&self, answer: impl FnOnce(BTreeMap<Capture, u16>) + Send + 'static) {
        let _ = self.commands.send(Command::ReadBack(Box::new(answer)));
    }

    /// Returns once every batch has been tried and nothing more will be written.
    pub fn stop(self) -> Option<Engine> {
        drop(self.commands);
        self.thread.join().ok()
    }
}
