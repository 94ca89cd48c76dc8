//! Decides what the rules thread does next, as a pure function from events and the time to actions.
//!
//! The caller carries out the actions in order. Where an action has an outcome, the caller feeds that back as an event
//! at once, and carries out the actions that follow from it before it goes on with the rest.
//!
//! ```text
//! AwaitingFirstBatch ─► Installing ─► Serving
//!                         ▲   │ a family falls back to another intercept mode
//!                         │   ▼
//!                 AwaitingNewRedirects
//! ```

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::model::Family;

/// How often the kernel is asked whether anything has changed, and a failed write is tried again.
const CHECK_PERIOD: Duration = Duration::from_millis(500);
/// So many failures of a first install, half a second apart, show that it is not just a busy lock.
const FIRST_INSTALL_ATTEMPTS: u32 = 3;
/// After a check or a conntrack cleanup the next waits so many times as long, so that each takes a tenth of a core
/// however large the tables are.
const BACKOFF_FACTOR: u32 = 10;
/// kube-proxy may change its rules all the time, and while ours are damaged it serves.
const CHECK_BACKOFF_FACTOR_BESIDE_KUBE_PROXY: u32 = 50;
const MAX_CLEANUP_BACKOFF: Duration = Duration::from_secs(2);
/// How often to look again at conntrack entries that pin a proxy port and can't be deleted.
const PINNED_PORTS_PERIOD: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    AwaitingFirstBatch,
    /// Our rules are not in force yet, so those of earlier proxies are left alone.
    Installing,
    /// The wanted redirects are still those of an intercept mode that has been given up.
    AwaitingNewRedirects,
    Serving,
}

/// What the kernel holds of one family's rules. Families fail apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum FamilyState {
    /// The first install has not succeeded yet, and has failed so many times.
    FirstInstall {
        failures: u32,
    },
    InSync,
    /// Somebody has changed our rules.
    Damaged,
    /// The last write failed. The next waits for the next check.
    Failing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteKind {
    Full,
    /// Only what has changed since the last write. If that fails, a full one is tried.
    Incremental,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteOutcome {
    Done(WriteKind),
    Failed,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// The wanted rules have changed. `in_use` are the families that have redirects now.
    Batch {
        in_use: Vec<Family>,
        follows_new_modes: bool,
    },
    /// Conntrack may have entries that contradict the rules.
    FlowsMayBeStale,
    Timer,
    Written(Vec<(Family, WriteOutcome)>),
    /// These families have a new intercept mode. There are none if no later mode works.
    FellBack(Vec<Family>),
    /// `neighbours_changed` says that other programs' rules call for other rules of ours.
    Checked {
        damaged: Vec<Family>,
        neighbours_changed: bool,
        took: Duration,
    },
    ConntrackCleaned {
        has_pinned_ports: bool,
        took: Duration,
    },
    RemovedKubeProxyRules,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Look at other programs' rules, on which ours depend.
    ReadNeighbours,
    /// Open the host's firewall, and write these families' rules. The outcome is [`Event::Written`].
    Write(Vec<(Family, WriteKind)>),
    /// Try later intercept modes for these families. The outcome is [`Event::FellBack`].
    FallBack(Vec<Family>),
    /// Compare these families' rules with the kernel's, if `thorough` even where nothing seems to have changed. The
    /// outcome is [`Event::Checked`].
    Check {
        families: Vec<Family>,
        thorough: bool,
    },
    /// Delete the conntrack entries that contradict the rules, except in the families that are `behind`. The outcome
    /// is [`Event::ConntrackCleaned`].
    CleanConntrack {
        behind: Vec<Family>,
    },
    ReportStatus,
    /// Remove the rules of a kube-proxy that has stopped. If there are any, [`Event::RemovedKubeProxyRules`] follows.
    RemoveStaleKubeProxyRules,
    /// Remove what our other intercept modes have left, and report that we serve. [`Event::FlowsMayBeStale`] follows.
    TakeOver,
}

pub struct Machine {
    phase: Phase,
    families: BTreeMap<Family, FamilyState>,
    in_use: Vec<Family>,
    /// How often the rules are read back even if nothing seems to have changed.
    sync_period: Duration,
    check_backoff_factor: u32,
    next_check: Instant,
    next_thorough_check: Instant,
    cleanup_due: Option<Instant>,
    cleanup_not_before: Instant,
}

impl Machine {
    pub fn new(families: &[Family], sync_period: Duration, now: Instant) -> Self {
        Self {
            phase: Phase::AwaitingFirstBatch,
            families: families.iter().map(|family| (*family, FamilyState::FirstInstall { failures: 0 })).collect(),
            in_use: Vec::new(),
            sync_period,
            check_backoff_factor: BACKOFF_FACTOR,
            next_check: now,
            next_thorough_check: now + sync_period,
            cleanup_due: None,
            cleanup_not_before: now,
        }
    }

    pub fn go_beside(&mut self) {
        self.check_backoff_factor = CHECK_BACKOFF_FACTOR_BESIDE_KUBE_PROXY;
    }

    pub fn has_had_a_batch(&self) -> bool {
        self.phase != Phase::AwaitingFirstBatch
    }

    pub fn families_in_sync(&self) -> Vec<Family> {
        self.families_where(|state| state == FamilyState::InSync)
    }

    /// When [`Event::Timer`] next leads to an action.
    pub fn deadline(&self) -> Option<Instant> {
        match self.phase {
            Phase::AwaitingFirstBatch | Phase::AwaitingNewRedirects => None,
            Phase::Installing | Phase::Serving => match self.next_cleanup() {
                Some(cleanup) => Some(cleanup.min(self.next_check)),
                None => Some(self.next_check),
            },
        }
    }

    pub fn step(&mut self, event: Event, now: Instant) -> Vec<Action> {
        match event {
            Event::Batch { in_use, follows_new_modes } => {
                self.in_use = in_use;
                self.on_batch(follows_new_modes, now)
            }
            Event::FlowsMayBeStale => {
                self.schedule_cleanup();
                Vec::new()
            }
            Event::Timer => self.on_timer(now),
            Event::Written(outcomes) => self.on_written(&outcomes, now),
            Event::FellBack(families) => self.on_fallback(&families),
            Event::Checked { damaged, neighbours_changed, took } => {
                self.next_check = now + (took * self.check_backoff_factor).min(self.sync_period).max(CHECK_PERIOD);
                self.on_checked(&damaged, neighbours_changed)
            }
            Event::ConntrackCleaned { has_pinned_ports, took } => {
                self.cleanup_due = has_pinned_ports.then(|| now + PINNED_PORTS_PERIOD);
                self.cleanup_not_before = now + (took * BACKOFF_FACTOR).min(MAX_CLEANUP_BACKOFF);
                Vec::new()
            }
            Event::RemovedKubeProxyRules => {
                self.schedule_cleanup();
                // Our rules stood ahead of the stale ones, and go back to their usual place.
                vec![self.write_where(|state| state == FamilyState::InSync)]
            }
        }
    }

    fn on_batch(&mut self, follows_new_modes: bool, now: Instant) -> Vec<Action> {
        let awaits_retry = |state| matches!(state, FamilyState::Failing | FamilyState::FirstInstall { failures: 1.. });
        let write = self.write_where(|state| !awaits_retry(state));
        match self.phase {
            Phase::AwaitingFirstBatch => {
                self.phase = Phase::Installing;
                self.next_check = now + CHECK_PERIOD;
                vec![Action::ReadNeighbours, write]
            }
            Phase::AwaitingNewRedirects if follows_new_modes => {
                self.phase = Phase::Installing;
                vec![write]
            }
            Phase::AwaitingNewRedirects => Vec::new(),
            Phase::Installing | Phase::Serving => vec![write],
        }
    }

    fn on_timer(&mut self, now: Instant) -> Vec<Action> {
        let mut actions = Vec::new();
        if self.deadline().is_none() {
            return actions;
        }
        if self.next_cleanup().is_some_and(|due| now >= due) {
            actions.push(self.clean_conntrack());
        }
        if now >= self.next_check {
            let thorough = now >= self.next_thorough_check;
            if thorough {
                self.next_thorough_check = now + self.sync_period;
            }
            actions.push(Action::Check { families: self.families_in_sync(), thorough });
        }
        actions
    }

    /// This is also where a failed write is tried again, as its family is not in sync.
    fn on_checked(&mut self, damaged: &[Family], neighbours_changed: bool) -> Vec<Action> {
        for family in damaged {
            self.families.insert(*family, FamilyState::Damaged);
        }
        if self.all_are_in_sync() && !neighbours_changed {
            return Vec::new();
        }
        vec![self.write_where(|_| true)]
    }

    fn on_written(&mut self, outcomes: &[(Family, WriteOutcome)], now: Instant) -> Vec<Action> {
        let mut given_up = Vec::new();
        for &(family, outcome) in outcomes {
            let state = match (outcome, self.families.get(&family)) {
                (WriteOutcome::Done(_), _) => FamilyState::InSync,
                (WriteOutcome::Failed, Some(FamilyState::FirstInstall { failures })) => {
                    if failures + 1 < FIRST_INSTALL_ATTEMPTS {
                        FamilyState::FirstInstall { failures: failures + 1 }
                    } else {
                        given_up.push(family);
                        FamilyState::Failing
                    }
                }
                (WriteOutcome::Failed, _) => FamilyState::Failing,
            };
            self.families.insert(family, state);
            if outcome == WriteOutcome::Done(WriteKind::Full) {
                // Flows that began while the rules were away were not translated.
                self.schedule_cleanup();
            }
            if outcome != WriteOutcome::Done(WriteKind::Incremental) {
                // However slow a full write is, the thread rests before it checks and writes again.
                self.next_check = self.next_check.max(now + CHECK_PERIOD);
            }
        }
        if given_up.is_empty() { self.conclude_write() } else { vec![Action::FallBack(given_up)] }
    }

    fn on_fallback(&mut self, families: &[Family]) -> Vec<Action> {
        if families.is_empty() {
            return self.conclude_write();
        }
        for family in families {
            self.families.insert(*family, FamilyState::FirstInstall { failures: 0 });
        }
        self.phase = Phase::AwaitingNewRedirects;
        vec![Action::ReadNeighbours]
    }

    fn conclude_write(&mut self) -> Vec<Action> {
        if !self.rules_serve() {
            // This report opens inherited listeners with no cleanup before it, as their clients can't wait for our
            // rules.
            return vec![Action::ReportStatus];
        }
        let is_first = self.phase != Phase::Serving;
        self.phase = Phase::Serving;
        let mut actions = Vec::new();
        if is_first {
            // The report opens inherited listeners, and no old flow may find one open that it should not reach.
            actions.push(self.clean_conntrack());
        }
        actions.push(Action::ReportStatus);
        // kube-proxy's rules may be all that serves a family in which ours fail.
        if self.families_where(|state| state != FamilyState::InSync).iter().all(|family| !self.in_use.contains(family))
        {
            actions.push(Action::RemoveStaleKubeProxyRules);
        }
        if is_first {
            actions.push(Action::TakeOver);
        }
        actions
    }

    /// Whether the rules are as far in force as they will get: all of them, or those of a family that has Services.
    fn rules_serve(&self) -> bool {
        if self.families.values().any(|state| matches!(state, FamilyState::FirstInstall { .. })) {
            return false;
        }
        self.all_are_in_sync() || self.families_in_sync().iter().any(|family| self.in_use.contains(family))
    }

    fn all_are_in_sync(&self) -> bool {
        self.families.values().all(|state| *state == FamilyState::InSync)
    }

    fn families_where(&self, test: impl Fn(FamilyState) -> bool) -> Vec<Family> {
        self.families.iter().filter(|(_, state)| test(**state)).map(|(family, _)| *family).collect()
    }

    fn write_where(&self, test: impl Fn(FamilyState) -> bool) -> Action {
        let mut writes = Vec::new();
        for (&family, &state) in &self.families {
            if test(state) {
                writes.push((
                    family,
                    if state == FamilyState::InSync { WriteKind::Incremental } else { WriteKind::Full },
                ));
            }
        }
        Action::Write(writes)
    }

    fn clean_conntrack(&self) -> Action {
        Action::CleanConntrack { behind: self.families_where(|state| state != FamilyState::InSync) }
    }

    fn schedule_cleanup(&mut self) {
        self.cleanup_due = Some(self.cleanup_not_before);
    }

    /// Entries are judged by the wanted rules, so some of those must be in force.
    fn next_cleanup(&self) -> Option<Instant> {
        if self.phase == Phase::Serving && !self.families_in_sync().is_empty() { self.cleanup_due } else { None }
    }
}
