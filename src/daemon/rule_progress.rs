//! Follows each change from its arrival until its rules are in force, for the health checks and the latency metrics.

use std::collections::VecDeque;
use std::time::{Instant, SystemTime};

use crate::admin;
use crate::intercept::RuleFailures;
use crate::listeners::BatchId;
use crate::model::Family;
use crate::stats;

/// While the rules keep failing, changes past this many are not timed.
const MAX_PENDING: usize = 1024;

/// The clocks of one change.
pub struct Timing {
    /// When we began to apply it.
    pub started: Instant,
    /// When the pods changed that it is about, according to their EndpointSlices.
    pub triggers: Vec<(Family, SystemTime)>,
}

impl Timing {
    /// The timing of a change that did not come from the API.
    pub fn now() -> Self {
        Self { started: Instant::now(), triggers: Vec::new() }
    }
}

#[derive(Default)]
pub struct RuleProgress {
    /// The batches that have been sent and not yet written, oldest first.
    pending: VecDeque<(BatchId, Timing)>,
    failures: RuleFailures,
}

impl RuleProgress {
    pub fn failures(&self) -> &RuleFailures {
        &self.failures
    }

    pub fn sent(&mut self, state: &admin::State, batch: BatchId, timing: Timing) {
        state.health().waiting_since.get_or_insert(timing.started);
        if self.pending.len() < MAX_PENDING {
            self.pending.push_back((batch, timing));
        }
    }

    /// A change that needs no rule is in force already, whatever other changes wait for.
    pub fn needed_no_rules(&self, state: &admin::State, families: &[Family], timing: &Timing) {
        stats::node::synced(families, timing.started.elapsed(), &timing.triggers);
        if self.pending.is_empty() && self.failures.is_empty() {
            state.health().updated(None);
        }
    }

    /// `families` are all that have an intercept mode, and `has_services` is asked only if one of them fails.
    pub fn on_status(
        &mut self,
        state: &admin::State,
        batch: BatchId,
        failures: RuleFailures,
        families: &[Family],
        has_services: impl Fn(Family) -> bool,
    ) {
        let now = Instant::now();
        let in_sync: Vec<_> = families.iter().copied().filter(|family| !failures.contains_key(family)).collect();
        let mut health = state.health();
        if failures.is_empty() || in_sync.iter().any(|family| has_services(*family)) {
            while let Some((_, mut timing)) = self.pending.pop_front_if(|(pending, _)| *pending <= batch) {
                timing.triggers.retain(|(family, _)| in_sync.contains(family));
                stats::node::synced(&in_sync, timing.started.elapsed(), &timing.triggers);
            }
            health.updated(self.pending.front().map(|(_, timing)| timing.started));
            health.began_serving();
        } else {
            health.waiting_since.get_or_insert(now);
        }
        health.failing_families.retain(|family, _| failures.contains_key(family));
        for family in failures.keys().filter(|family| has_services(**family)) {
            health.failing_families.entry(*family).or_insert(now);
        }
        self.failures = failures;
    }
}
