use super::WriteKind::{Full, Incremental};
use super::WriteOutcome::{Done, Failed};
use super::*;
use crate::model::Family::{V4, V6};

const SYNC_PERIOD: Duration = Duration::from_secs(30);

/// A dual-stack machine and its clock.
struct Rig {
    machine: Machine,
    now: Instant,
}

impl Rig {
    fn new() -> Self {
        let now = Instant::now();
        Self { machine: Machine::new(&Family::ALL, SYNC_PERIOD, now), now }
    }

    /// One that has taken over, and has no conntrack cleanup due.
    fn serving() -> Self {
        let mut rig = Self::new();
        rig.batch(&[V4, V6]);
        rig.on(Event::Written(vec![(V4, Done(Full)), (V6, Done(Full))]));
        rig.on(Event::ConntrackCleaned { has_pinned_ports: false, took: Duration::ZERO });
        rig
    }

    fn on(&mut self, event: Event) -> Vec<Action> {
        self.machine.step(event, self.now)
    }

    fn batch(&mut self, in_use: &[Family]) -> Vec<Action> {
        self.on(Event::Batch { in_use: in_use.to_vec(), follows_new_modes: false })
    }

    /// Lets time pass until the deadline, and returns how long that took and what is to be done.
    fn wait(&mut self) -> (Duration, Vec<Action>) {
        let waited = self.machine.deadline().expect("nothing is due").saturating_duration_since(self.now);
        self.now += waited;
        (waited, self.on(Event::Timer))
    }

    fn check(&mut self, damaged: &[Family]) -> Vec<Action> {
        assert!(matches!(self.wait().1[..], [Action::Check { .. }]));
        self.on(Event::Checked { damaged: damaged.to_vec(), neighbours_changed: false, took: Duration::ZERO })
    }

    /// Makes the first install work in IPv4 and fail in IPv6, until the last attempt.
    fn fail_first_install_in_ipv6(&mut self, in_use: &[Family]) -> Vec<Action> {
        self.batch(in_use);
        let mut actions = self.on(Event::Written(vec![(V4, Done(Full)), (V6, Failed)]));
        for _ in 1..FIRST_INSTALL_ATTEMPTS {
            assert_eq!(actions, [Action::ReportStatus]);
            assert_eq!(self.check(&[]), [Action::Write(vec![(V4, Incremental), (V6, Full)])]);
            actions = self.on(Event::Written(vec![(V4, Done(Incremental)), (V6, Failed)]));
        }
        actions
    }
}

#[test]
fn old_flows_go_before_listeners_open_and_others_rules_after() {
    let mut rig = Rig::new();
    assert_eq!(rig.machine.deadline(), None);
    assert_eq!(rig.batch(&[V4]), [Action::ReadNeighbours, Action::Write(vec![(V4, Full), (V6, Full)])]);
    assert_eq!(
        rig.on(Event::Written(vec![(V4, Done(Full)), (V6, Done(Full))])),
        [
            Action::CleanConntrack { behind: Vec::new() },
            Action::ReportStatus,
            Action::RemoveStaleKubeProxyRules,
            Action::TakeOver
        ]
    );
    assert_eq!(rig.batch(&[V4]), [Action::Write(vec![(V4, Incremental), (V6, Incremental)])]);
    assert_eq!(
        rig.on(Event::Written(vec![(V4, Done(Incremental)), (V6, Done(Incremental))])),
        [Action::ReportStatus, Action::RemoveStaleKubeProxyRules]
    );
}

#[test]
fn after_a_fallback_nothing_is_written_until_the_listeners_have_followed() {
    let mut rig = Rig::new();
    assert_eq!(rig.fail_first_install_in_ipv6(&[V4, V6]), [Action::FallBack(vec![V6])]);
    assert_eq!(rig.on(Event::FellBack(vec![V6])), [Action::ReadNeighbours]);
    assert_eq!(rig.batch(&[V4, V6]), []);
    assert_eq!(rig.machine.deadline(), None);
    assert_eq!(
        rig.on(Event::Batch { in_use: vec![V4, V6], follows_new_modes: true }),
        [Action::Write(vec![(V4, Incremental), (V6, Full)])]
    );
}

#[test]
fn kube_proxys_rules_stay_while_ours_fail_in_a_family_that_has_services() {
    for (in_use, removes) in [(vec![V4], true), (vec![V4, V6], false)] {
        let mut rig = Rig::new();
        rig.fail_first_install_in_ipv6(&in_use);
        let actions = rig.on(Event::FellBack(Vec::new()));
        assert_eq!(actions.first(), Some(&Action::CleanConntrack { behind: vec![V6] }));
        assert_eq!(actions.last(), Some(&Action::TakeOver));
        assert_eq!(actions.contains(&Action::RemoveStaleKubeProxyRules), removes);
    }
}

#[test]
fn there_is_no_takeover_while_only_a_family_without_services_works() {
    let mut rig = Rig::new();
    rig.fail_first_install_in_ipv6(&[V6]);
    assert_eq!(rig.on(Event::FellBack(Vec::new())), [Action::ReportStatus]);
}

#[test]
fn a_later_failure_is_retried_by_the_clock_and_never_changes_the_mode() {
    let mut rig = Rig::serving();
    rig.batch(&[V4, V6]);
    for _ in 0..2 * FIRST_INSTALL_ATTEMPTS {
        assert_eq!(rig.on(Event::Written(vec![(V4, Done(Incremental)), (V6, Failed)])), [Action::ReportStatus]);
        assert_eq!(rig.batch(&[V4, V6]), [Action::Write(vec![(V4, Incremental)])]);
        assert_eq!(rig.check(&[]), [Action::Write(vec![(V4, Incremental), (V6, Full)])]);
    }
}

#[test]
fn damage_is_repaired_in_full_and_then_conntrack_is_cleaned() {
    let mut rig = Rig::serving();
    assert_eq!(rig.check(&[]), []);
    assert_eq!(rig.check(&[V4]), [Action::Write(vec![(V4, Full), (V6, Incremental)])]);
    rig.on(Event::Written(vec![(V4, Done(Full)), (V6, Done(Incremental))]));
    assert_eq!(rig.wait(), (Duration::ZERO, vec![Action::CleanConntrack { behind: Vec::new() }]));
}

#[test]
fn a_slow_check_backs_off_but_not_past_the_sync_period() {
    let mut rig = Rig::serving();
    for (took, pause, thorough) in [
        (Duration::from_millis(1), CHECK_PERIOD, false),
        (Duration::from_secs(1), Duration::from_secs(10), false),
        (Duration::from_secs(60), SYNC_PERIOD, true),
    ] {
        rig.on(Event::Checked { damaged: Vec::new(), neighbours_changed: false, took });
        assert_eq!(rig.wait(), (pause, vec![Action::Check { families: vec![V4, V6], thorough }]));
    }
}

#[test]
fn a_storm_of_changes_does_not_keep_conntrack_cleanups_running() {
    let mut rig = Rig::serving();
    rig.on(Event::ConntrackCleaned { has_pinned_ports: false, took: Duration::from_millis(20) });
    rig.on(Event::FlowsMayBeStale);
    assert_eq!(rig.on(Event::Timer), []);
    assert_eq!(rig.wait(), (Duration::from_millis(200), vec![Action::CleanConntrack { behind: Vec::new() }]));
}

#[test]
fn slow_writes_starve_neither_the_cleanup_nor_the_check() {
    let mut rig = Rig::serving();
    rig.on(Event::FlowsMayBeStale);
    rig.batch(&[V4, V6]);
    rig.now += 4 * CHECK_PERIOD;
    rig.on(Event::Written(vec![(V4, Done(Incremental)), (V6, Done(Incremental))]));
    assert!(matches!(rig.on(Event::Timer)[..], [Action::CleanConntrack { .. }, Action::Check { .. }]));
}

#[test]
fn a_slow_repair_is_not_followed_by_the_next_check_at_once() {
    let mut rig = Rig::serving();
    rig.check(&[V4]);
    rig.now += 4 * CHECK_PERIOD;
    rig.on(Event::Written(vec![(V4, Done(Full)), (V6, Done(Incremental))]));
    assert_eq!(rig.on(Event::Timer), [Action::CleanConntrack { behind: Vec::new() }]);
}
