//! The state from which health checks are answered. The main thread writes it, and the HTTP thread reads it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use jiff::Timestamp;

use crate::model::{Family, HealthCheck, ObjectName};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// This process is the node's proxy, and has served nothing since this time.
    Starting(Instant),
    Serving,
    /// SIGTERM has arrived, and no other process is taking over.
    Draining,
}

pub struct Health {
    pub phase: Phase,
    /// The address families that the proxy serves.
    pub families: Vec<Family>,
    /// When the rules were last written.
    pub last_updated: Timestamp,
    /// The time since which a change or a repair has been waiting for the rules to be written.
    pub waiting_since: Option<Instant>,
    /// The families whose rules can't be written while those of another can, each with the time of its first
    /// failure. They don't count for `/livez`, because a restart would end the connections of the working family.
    pub failing_families: BTreeMap<Family, Instant>,
    /// Whether another program's rules stop every client, or every dial.
    pub is_blocked: bool,
    /// The time since which `enforce` has had policies and no list of Pods or Namespaces to judge clients by.
    pub lacks_pods_since: Option<Instant>,
    /// Beside kube-proxy: we have yet to begin, or have lost the lease or the watch, so nothing can be taken.
    pub cannot_fall_back: bool,
    /// The saved state is served, as the API server's lists have not come. That fails no check.
    pub is_stale: bool,
    /// The number of Service ports that lack a listener. `/healthz` tells it and still passes: every node has the same
    /// Services, so a failure would make load balancers drop all nodes for all Services.
    pub unserved_ports: usize,
    /// The Services whose `healthCheckNodePort` fails, because no listener is left for clients from outside.
    pub cut_off_services: BTreeSet<ObjectName>,
    /// Whether the Node is being removed, so that load balancers should stop sending to it.
    pub node_is_leaving: bool,
    /// The health check of each Service that has a `healthCheckNodePort`.
    pub checks: BTreeMap<ObjectName, HealthCheck>,
    /// Whether a worker or the rules thread has left a roll call unanswered for too long.
    pub has_hung_thread: bool,
    /// When the next heartbeat of the main loop is due. A stuck loop can't even report that changes are waiting.
    heartbeat_due: Instant,
    /// How long something may be overdue before a check fails. It is twice `syncPeriod`, as in kube-proxy.
    timeout: Duration,
}

impl Health {
    pub fn new(sync_period: Duration, now: Instant) -> Self {
        Self {
            phase: Phase::Starting(now),
            families: Vec::new(),
            last_updated: Timestamp::default(),
            waiting_since: None,
            failing_families: BTreeMap::new(),
            is_blocked: false,
            lacks_pods_since: None,
            cannot_fall_back: false,
            is_stale: false,
            unserved_ports: 0,
            cut_off_services: BTreeSet::new(),
            node_is_leaving: false,
            checks: BTreeMap::new(),
            has_hung_thread: false,
            heartbeat_due: now,
            timeout: sync_period.saturating_mul(2),
        }
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Whether the main loop, the workers and the rules thread all come round, which is what `/livez?exclude=rules`
    /// tells. Only its failure is worth a restart: rules that keep failing would fail for the next process too.
    pub fn is_responsive(&self, now: Instant) -> bool {
        !self.has_hung_thread && !self.has_timed_out(self.heartbeat_due, now)
    }

    /// Whether changes get applied, which is what `/livez` tells. It stays true while the API server is
    /// unreachable, because a restart would not help.
    pub fn is_live(&self, now: Instant) -> bool {
        let changes_are_stuck = self.waiting_since.is_some_and(|since| self.has_timed_out(since, now));
        !changes_are_stuck && self.is_responsive(now)
    }

    /// Whether the proxy is live, can be reached, and has not been starting for too long. `/healthz` reports this.
    pub fn is_healthy(&self, now: Instant) -> bool {
        self.can_relay(now) && !self.cannot_fall_back
    }

    fn can_relay(&self, now: Instant) -> bool {
        let start_is_stuck = matches!(self.phase, Phase::Starting(since) if self.has_timed_out(since, now));
        let cannot_judge = self.lacks_pods_since.is_some_and(|since| self.has_timed_out(since, now));
        self.is_live(now) && !start_is_stuck && !self.is_blocked && !cannot_judge
    }

    /// Whether the rules of `family` have been failing for too long.
    pub fn has_failed_in(&self, family: Family, now: Instant) -> bool {
        self.failing_families.get(&family).is_some_and(|since| self.has_timed_out(*since, now))
    }

    /// Whether a `healthCheckNodePort` may draw its Service's traffic to this node. Beside kube-proxy those ports are
    /// of labelled Services, which need neither the lease nor the watch.
    pub fn is_serving(&self, now: Instant) -> bool {
        self.phase == Phase::Serving && self.can_relay(now)
    }

    /// Whether a Service's `healthCheckNodePort` passes, given a local endpoint.
    pub fn serves(&self, service: &ObjectName, check: &HealthCheck, now: Instant) -> bool {
        let has_failed_family = check.families.iter().any(|family| self.has_failed_in(*family, now));
        self.is_serving(now) && !has_failed_family && !self.cut_off_services.contains(service)
    }

    /// Returns the Service whose `healthCheckNodePort` is `port`, and its check.
    pub fn check_on(&self, port: u16) -> Option<(&ObjectName, &HealthCheck)> {
        self.checks.iter().find(|(_, check)| check.node_port == port)
    }

    /// Whether load balancers should send traffic to this node. `/healthz` reports this as `nodeEligible`.
    pub fn is_eligible(&self) -> bool {
        !self.node_is_leaving && self.phase != Phase::Draining
    }

    fn has_timed_out(&self, since: Instant, now: Instant) -> bool {
        now.saturating_duration_since(since) >= self.timeout
    }

    pub fn expect_heartbeat_by(&mut self, due: Instant) {
        self.heartbeat_due = due;
    }

    /// Moves from `Starting` to `Serving`. A drain that has begun meanwhile goes on.
    pub fn began_serving(&mut self) {
        if matches!(self.phase, Phase::Starting(_)) {
            self.phase = Phase::Serving;
        }
    }

    /// Records that the rules have been written. `waiting_since` is the time of the oldest change that still waits.
    pub fn updated(&mut self, waiting_since: Option<Instant>) {
        self.last_updated = Timestamp::now();
        self.waiting_since = waiting_since;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SYNC_PERIOD: Duration = Duration::from_secs(30);

    /// Returns the verdicts of `/livez`, `/healthz` and a `healthCheckNodePort`.
    fn verdicts(health: &Health, now: Instant) -> [bool; 3] {
        [health.is_live(now), health.is_healthy(now), health.is_serving(now)]
    }

    #[test]
    fn a_long_start_is_live_but_not_healthy() {
        let start = Instant::now();
        let mut health = Health::new(SYNC_PERIOD, start);
        let late = start + 2 * SYNC_PERIOD;
        health.expect_heartbeat_by(late);
        assert_eq!(verdicts(&health, start + SYNC_PERIOD), [true, true, false]);
        assert_eq!(verdicts(&health, late), [true, false, false]);
        health.began_serving();
        assert_eq!(verdicts(&health, late), [true; 3]);
    }

    #[test]
    fn policies_that_stay_without_pods_are_live_but_not_healthy() {
        let start = Instant::now();
        let mut health = Health::new(SYNC_PERIOD, start);
        let late = start + 2 * SYNC_PERIOD;
        health.began_serving();
        health.expect_heartbeat_by(late);
        health.lacks_pods_since = Some(start);
        assert_eq!(verdicts(&health, start + SYNC_PERIOD), [true; 3]);
        assert_eq!(verdicts(&health, late), [true, false, false]);
    }

    #[test]
    fn a_missed_heartbeat_fails_every_check_until_the_next() {
        let start = Instant::now();
        let mut health = Health::new(SYNC_PERIOD, start);
        health.began_serving();
        let late = start + 2 * SYNC_PERIOD;
        assert_eq!(verdicts(&health, start + SYNC_PERIOD), [true; 3]);
        assert_eq!(verdicts(&health, late), [false; 3]);
        health.expect_heartbeat_by(late);
        assert_eq!(verdicts(&health, late), [true; 3]);
    }

    #[test]
    fn only_a_hang_calls_for_a_restart() {
        let start = Instant::now();
        let mut health = Health::new(SYNC_PERIOD, start);
        let late = start + 2 * SYNC_PERIOD;
        health.began_serving();
        assert!(!health.is_responsive(late));
        health.expect_heartbeat_by(late);
        health.waiting_since = Some(start);
        assert_eq!((verdicts(&health, late), health.is_responsive(late)), ([false; 3], true));
        health.updated(None);
        health.has_hung_thread = true;
        assert_eq!((verdicts(&health, late), health.is_responsive(late)), ([false; 3], false));
    }

    #[test]
    fn a_lost_lease_fails_only_the_nodes_own_check() {
        let now = Instant::now();
        let mut health = Health::new(SYNC_PERIOD, now);
        health.began_serving();
        health.cannot_fall_back = true;
        assert_eq!(verdicts(&health, now), [true, false, true]);
    }

    #[test]
    fn the_first_rules_do_not_end_a_drain() {
        let mut health = Health::new(SYNC_PERIOD, Instant::now());
        health.phase = Phase::Draining;
        health.began_serving();
        assert!(!health.is_eligible());
    }
}
