//! Keeps the kernel in line with the wanted rules: writes them, notices when they are gone, and puts them back.

mod report;
mod stack;
mod sweeper;
pub mod thread;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::{Duration, Instant};

pub use report::Report;
use stack::{Stack, State};
use sweeper::Sweeper;

use super::choice::{self, Choice};
use super::error::Error;
use super::fingerprint::Fingerprint;
use super::firewall::Firewall;
use super::kube_proxy::{self, Detector, Traces};
use super::modes::{AddressSupport, Capabilities, InterceptModes, RejectedMode};
use super::nat_rules::Condition;
use super::policy_routing::Routing;
use super::ruleset::{Ruleset, Scope};
use super::wanted::{Batch, Delta, ProxyPort, Rank, Wanted};
use super::{cleanup, host_ports, keep_source, mesh, stacks, tables};
use crate::config::{Intercept, Settings};
use crate::model::{Family, InterceptMode, Marks, RedirectMatch};
use crate::stats;
use crate::sys::netlink::{Netlink, nftables};

/// How often the `direct` way looks whether a connection still needs a route. That reads every socket of the node.
const HELD_ROUTES_PERIOD: Duration = Duration::from_secs(5);

pub struct Engine {
    intercept: Intercept,
    modes: InterceptModes,
    stacks: Vec<Stack>,
    wanted: Wanted,
    /// That of the last batch, or 0 before the first.
    sequence: u64,
    /// The ways have changed, and the captures are still those of the old ones.
    awaits_new_redirects: bool,
    has_predecessor: bool,
    has_taken_over: bool,
    firewall: Firewall,
    kube_proxy: kube_proxy::Watch,
    sweeper: Sweeper,
    /// Open for good: closing such a socket waits for the kernel to finish with every deleted rule.
    netfilter: Option<Netlink>,
    /// As of the last look at the node. `None` makes the next tick look again.
    fingerprint: Option<Fingerprint>,
    held_routes_checked: Instant,
}

impl Engine {
    /// Tries the ways with real rules, and leaves none of them behind.
    pub fn choose(settings: &Settings) -> Result<Self, Error> {
        let Choice { interceptors, rejected } = Choice::make(settings.intercept)?;
        let modes =
            InterceptModes { chosen: interceptors.iter().map(|one| one.capabilities().clone()).collect(), rejected };
        let touches_kernel = settings.intercept != Intercept::LocalAddresses;
        if touches_kernel {
            choice::announce(&modes);
        }
        Ok(Self {
            intercept: settings.intercept,
            modes,
            stacks: interceptors.into_iter().map(Stack::new).collect(),
            wanted: Wanted { marks: settings.marks, ..Wanted::default() },
            sequence: 0,
            awaits_new_redirects: false,
            has_predecessor: false,
            has_taken_over: false,
            firewall: Firewall::default(),
            kube_proxy: kube_proxy::Watch::new(Detector::new(settings.healthz_address, settings.metrics_address)),
            sweeper: Sweeper::new(),
            netfilter: if touches_kernel { Netlink::netfilter().ok() } else { None },
            fingerprint: None,
            held_routes_checked: Instant::now(),
        })
    }

    pub fn modes(&self) -> &InterceptModes {
        &self.modes
    }

    /// False for the demo, which must leave the machine alone.
    fn touches_kernel(&self) -> bool {
        self.intercept != Intercept::LocalAddresses
    }

    /// Reads what an earlier process has left, and returns its captures with their proxy ports.
    pub fn inherit(&mut self) -> BTreeMap<RedirectMatch, u16> {
        let mut redirects = BTreeMap::new();
        for stack in self.stacks.iter_mut().filter(|stack| stack.interceptor.capabilities().uses_nat()) {
            redirects.append(&mut stack.interceptor.read_back());
            // Connections that we are handed may depend on these.
            self.wanted.keep_source |= Routing::read(stack.family()).is_ok_and(|found| keep_source::is_in(&found));
        }
        self.sweeper.retire(redirects.iter().map(|(redirect, port)| ProxyPort::of(redirect, *port)));
        redirects
    }

    /// Whether dials must be marked from the first on. Later changes come as [`Report::Mesh`].
    pub fn finds_mesh(&mut self) -> bool {
        self.touches_kernel()
            && tables::read_chains(self.netfilter.as_mut()).and_then(|chains| self.look_for_meshes(&chains)).is_ok()
            && !self.wanted.meshes.is_empty()
    }

    /// Takes note that a running proxy has handed over. `socket_marks` finds the marks of the sockets that it gave us.
    /// Returns the marks other than our own that the rules will honour, until a batch says otherwise.
    pub fn succeeds(&mut self, socket_marks: impl FnOnce() -> BTreeSet<u32>) -> BTreeSet<u32> {
        if self.wanted.keep_source {
            let mut marks = socket_marks();
            // Until ours are written, its rules put its mark on the conntrack entries of our dials too.
            let routings = self.stacks.iter().filter_map(|stack| Routing::read(stack.family()).ok());
            marks.extend(routings.filter_map(|routing| keep_source::marks_in(&routing)).map(Marks::dial));
            self.wanted.earlier_dial_marks = &marks - &[0, self.wanted.marks.dial()].into();
        }
        self.has_predecessor = true;
        self.kube_proxy.follows_predecessor();
        self.wanted.earlier_dial_marks.clone()
    }

    /// Changes the rules, for a proxy that stops with no successor, so that any kube-proxy can take its place.
    pub fn stand_down(mut self) {
        if !self.touches_kernel() {
            return;
        }
        self.wanted.has_stopped = true;
        self.wanted.rank = Rank::Usual;
        for stack in &mut self.stacks {
            if stack.state == State::InStep && stack.interceptor.capabilities().uses_nat() {
                stack.write(&self.wanted, &Delta::default());
            }
        }
        if self
            .modes
            .all()
            .any(|mode| mode.mode == InterceptMode::Direct && mode.address_support != AddressSupport::None)
        {
            tracing::info!("the routes of the direct way stay; if kube-proxy is to serve, run `kube-splice --cleanup`");
        }
    }

    fn redirects_in_force(&mut self) -> BTreeMap<RedirectMatch, u16> {
        self.stacks.iter_mut().flat_map(|stack| stack.interceptor.in_force(&self.wanted)).collect()
    }

    fn apply(&mut self, batches: Vec<Batch>, report: &dyn Fn(Report)) {
        let is_first = self.sequence == 0;
        let old_host = self.wanted.host.clone();
        let mut delta = Delta::default();
        for batch in batches {
            self.sequence = batch.sequence;
            self.awaits_new_redirects &= !batch.follows_new_modes;
            self.wanted.apply(batch, &mut delta);
        }
        if !self.touches_kernel() {
            report(Report::Written(self.sequence, BTreeMap::new()));
            if is_first {
                report(Report::TookOver);
            }
            return;
        }
        if is_first {
            self.look_around(true, report);
        } else {
            self.sweeper.note(&self.wanted, &self.modes, &delta, &old_host);
        }
        self.write(&delta, |state| !matches!(state, State::Failing(_)), report);
    }

    fn repair(&mut self, report: &dyn Fn(Report)) {
        self.write(&Delta::default(), |_| true, report);
    }

    /// Writes the families whose state `is_due` picks. The firewall opens first, so that no new client meets it shut.
    fn write(&mut self, delta: &Delta, is_due: fn(&State) -> bool, report: &dyn Fn(Report)) {
        if self.awaits_new_redirects {
            return;
        }
        let mut transactions = Some(self.firewall.update(&self.wanted, &self.modes, self.netfilter.as_mut()));
        for stack in self.stacks.iter_mut().filter(|stack| is_due(&stack.state)) {
            let made = stack.write(&self.wanted, delta);
            if made.is_none() && stack.state == State::InStep {
                // Flows that began while the rules were away were not translated.
                self.sweeper.schedule();
            }
            transactions = transactions.zip(made).map(|(earlier, made)| earlier + made);
        }
        match (&mut self.fingerprint, transactions) {
            (Some(fingerprint), Some(count)) => fingerprint.expect(count),
            // The same damage again would otherwise look like no change.
            _ => self.fingerprint = None,
        }
        if self.fall_back(report) {
            return;
        }
        let serves = self.serves();
        if serves && !self.has_taken_over {
            // First of all, so that no old flow finds a listener open that it should not reach.
            self.sweep(report);
        }
        report(Report::Written(self.sequence, self.failures()));
        if serves {
            self.take_over(report);
        }
    }

    fn failures(&self) -> BTreeMap<Family, String> {
        let cause = |stack: &Stack| match &stack.state {
            State::Failing(cause) => Some((stack.family(), cause.clone())),
            State::Unknown | State::InStep => None,
        };
        self.stacks.iter().filter_map(cause).collect()
    }

    /// Whether the rules are as far in force as they will get: all of them, or those of a family that has Services.
    fn serves(&self) -> bool {
        let is_in_step = |stack: &Stack| stack.state == State::InStep;
        let has_services = |stack: &Stack| is_in_step(stack) && self.wanted.has_redirects(stack.family());
        !self.stacks.iter().any(Stack::is_on_trial)
            && (self.stacks.iter().all(is_in_step) || self.stacks.iter().any(has_services))
    }

    /// Under `auto`, replaces each way whose first install has failed for good. Returns whether there was one.
    fn fall_back(&mut self, report: &dyn Fn(Report)) -> bool {
        for (stack, chosen) in self.stacks.iter_mut().zip(&mut self.modes.chosen) {
            let Some(cause) = stack.failed_trial().filter(|_| self.intercept == Intercept::Auto) else { continue };
            let mut later: Vec<_> =
                InterceptMode::ALL.into_iter().skip_while(|mode| *mode != chosen.mode).skip(1).collect();
            // The connections that we were handed need NAT, and the predecessor's rules still serve them.
            later.retain(|mode| *mode != InterceptMode::Direct || !self.has_predecessor);
            let mut rejected = vec![RejectedMode { family: chosen.family, mode: chosen.mode, cause: cause.into() }];
            if let Some(next) = choice::best_of(&later, chosen.family, &mut rejected) {
                *chosen = next.capabilities().clone();
                *stack = Stack::new(next);
                self.modes.rejected.append(&mut rejected);
                self.awaits_new_redirects = true;
            }
        }
        if self.awaits_new_redirects {
            choice::announce(&self.modes);
            report(Report::NewModes(self.modes.clone()));
            self.look_around(true, report);
        }
        self.awaits_new_redirects
    }

    /// Removes the rules of those who served before us. Without the right to add a route, we serve too little for that.
    fn take_over(&mut self, report: &dyn Fn(Report)) {
        let replaces_others = self.modes.first().address_support != AddressSupport::None;
        let is_complete = self.failures().keys().all(|family| !self.wanted.has_redirects(*family));
        if replaces_others && is_complete && self.kube_proxy.remove_stale_rules() {
            report(Report::KubeProxy(self.kube_proxy.presence()));
            self.wanted.rank = self.kube_proxy.presence().rank();
            for stack in self.stacks.iter_mut().filter(|stack| stack.state == State::InStep) {
                stack.write(&self.wanted, &Delta::default());
            }
            self.sweeper.schedule();
        }
        if !std::mem::replace(&mut self.has_taken_over, true) {
            if replaces_others {
                cleanup::remove_other_modes(&self.modes);
            }
            if let Some(warning) = kube_proxy::ipvs_warning() {
                tracing::warn!("{warning}");
            }
            self.sweeper.schedule();
            report(Report::TookOver);
        }
    }

    /// Returns whether anything has to be written.
    fn check(&mut self, thorough: bool, report: &dyn Fn(Report)) -> bool {
        if self.sequence == 0 || !self.touches_kernel() {
            return false;
        }
        let fingerprint = Some(Fingerprint::take(self.netfilter.as_mut()));
        let suspect = thorough || fingerprint != self.fingerprint;
        self.fingerprint = fingerprint;
        let has_news = self.look_around(suspect, report);

        let mut is_damaged = false;
        for stack in self.stacks.iter_mut().filter(|stack| stack.state == State::InStep) {
            match stack.check(&self.wanted, suspect, thorough) {
                Condition::Intact => {}
                Condition::Damaged => is_damaged = true,
                Condition::Displaced(chain) => report(Report::Displaced(chain)),
                Condition::Unknown => self.fingerprint = None,
            }
        }
        if is_damaged {
            tracing::warn!("something has changed or flushed our rules; putting them back");
            stats::node::rules_repaired();
        }
        if self.held_routes_checked.elapsed() >= HELD_ROUTES_PERIOD {
            self.held_routes_checked = Instant::now();
            for stack in &mut self.stacks {
                stack.release_held_routes(&self.wanted);
            }
        }
        if suspect {
            self.firewall.update(&self.wanted, &self.modes, self.netfilter.as_mut());
        }
        has_news || self.stacks.iter().any(|stack| stack.state != State::InStep)
    }

    /// Looks at what other programs have on the node. Returns whether that calls for other rules of ours.
    fn look_around(&mut self, rules_have_changed: bool, report: &dyn Fn(Report)) -> bool {
        let (meshes, presence) = (self.wanted.meshes.clone(), self.kube_proxy.presence());
        let had_host_ports = self.wanted.has_host_ports;
        let mut traces = None;
        if rules_have_changed {
            match self.read_neighbours() {
                Ok(found) => traces = Some(found),
                Err(_) => self.fingerprint = None,
            }
        }
        self.kube_proxy.look(traces);
        self.wanted.rank = self.kube_proxy.presence().rank();
        if self.wanted.meshes != meshes {
            report(Report::Mesh(!self.wanted.meshes.is_empty()));
        }
        if self.kube_proxy.presence() != presence {
            report(Report::KubeProxy(self.kube_proxy.presence()));
        }
        self.wanted.meshes != meshes
            || self.kube_proxy.presence() != presence
            || self.wanted.has_host_ports != had_host_ports
    }

    /// It fails if others change their rules too fast for them to be read.
    fn read_neighbours(&mut self) -> io::Result<Traces> {
        let chains = tables::read_chains(self.netfilter.as_mut())?;
        self.firewall.look_again(self.netfilter.as_mut(), &chains)?;
        self.look_for_meshes(&chains)?;
        let in_iptables = stacks::chain_names(&chains);
        self.wanted.has_host_ports = host_ports::are_in_use(&chains, &in_iptables);
        Ok(Traces::find(&chains, &in_iptables))
    }

    fn look_for_meshes(&mut self, nft_chains: &[nftables::Chain]) -> io::Result<()> {
        let ruleset = Ruleset::read(self.netfilter.as_mut(), nft_chains, Scope::SourceNat)?;
        let can_precede_one = |mode: &Capabilities| {
            mesh::find(&ruleset, mode.family).iter().any(|exemption| mode.can_precede(exemption.writer))
        };
        self.wanted.meshes = self.modes.families_with(can_precede_one).into_iter().collect();
        Ok(())
    }

    fn next_sweep(&self) -> Option<Instant> {
        self.sweeper
            .due()
            .filter(|_| self.has_taken_over && self.stacks.iter().any(|stack| stack.state == State::InStep))
    }

    fn sweep(&mut self, report: &dyn Fn(Report)) {
        let behind: Vec<_> =
            self.stacks.iter().filter(|stack| stack.state != State::InStep).map(Stack::family).collect();
        report(Report::Swept(self.sequence, self.sweeper.sweep(&self.wanted, &self.modes, &behind)));
    }
}
