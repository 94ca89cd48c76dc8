//! Decides, from what is seen of kube-proxy, when its rules may be removed.

use std::time::{Duration, Instant};

use super::detector::Evidence;
use crate::intercept::wanted::Rank;

/// How long a kube-proxy has to take the port that we give up. It tries every five seconds to get a port that was
/// taken.
pub const DETECTION_TIMEOUT: Duration = Duration::from_secs(12);

/// What is known of kube-proxy on this node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// The node's rules have not been read yet. Any of kube-proxy's that are there count as stale unless it is
    /// detected.
    Unknown,
    /// kube-proxy has no rules here.
    Absent,
    /// kube-proxy has rules here, and has been detected.
    Running(Evidence),
    /// kube-proxy's rules have appeared at this time, while we serve, and it has not been detected. It may be waiting
    /// for the ports that we hold, so the daemon gives up the metrics port meanwhile.
    Suspected(Instant),
    /// kube-proxy has never been detected, but has put back the rules that we removed.
    Hidden,
    /// kube-proxy has gone, and its rules are yet to be removed.
    Stopped,
    /// kube-proxy has gone, and its rules could not be removed.
    Unremovable,
}

/// What one check of the node has found.
#[derive(Clone, Copy)]
pub struct Observation {
    pub has_rules: bool,
    pub evidence: Option<Evidence>,
    /// We have once removed rules whose writer we never saw.
    pub removed_undetected: bool,
    pub now: Instant,
}

impl Presence {
    /// Returns the state that follows this one.
    pub(super) fn after(self, Observation { has_rules, evidence, removed_undetected, now }: Observation) -> Self {
        match (self, evidence) {
            _ if !has_rules => Self::Absent,
            (_, Some(evidence)) => Self::Running(evidence),
            (Self::Absent, None) if removed_undetected => Self::Hidden,
            (Self::Absent, None) => Self::Suspected(now),
            (Self::Suspected(since), None) if now >= since + DETECTION_TIMEOUT => Self::Stopped,
            (Self::Unknown | Self::Running(_), None) => Self::Stopped,
            (Self::Suspected(_) | Self::Hidden | Self::Stopped | Self::Unremovable, None) => self,
        }
    }

    /// Returns where our NAT rules must stand in relation to kube-proxy's.
    pub(in crate::intercept) fn rank(self) -> Rank {
        match self {
            Self::Absent => Rank::Usual,
            Self::Unknown | Self::Running(_) | Self::Suspected(_) | Self::Hidden => Rank::AfterRunningKubeProxy,
            Self::Stopped | Self::Unremovable => Rank::BeforeStaleRules,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_are_removed_only_once_their_writer_has_had_every_chance_to_show_itself() {
        let start = Instant::now();
        let unseen = |seconds| Observation {
            has_rules: true,
            evidence: None,
            removed_undetected: false,
            now: start + Duration::from_secs(seconds),
        };
        let running = Presence::Running(Evidence::Process(7));
        let suspected = Presence::Suspected(start);
        assert_eq!(Presence::Absent.after(unseen(0)), suspected);
        assert_eq!(suspected.after(unseen(11)), suspected);
        assert_eq!(suspected.after(unseen(12)), Presence::Stopped);
        assert_eq!(Presence::Unknown.after(unseen(0)), Presence::Stopped);
        assert_eq!(running.after(unseen(0)), Presence::Stopped);
        assert_eq!(Presence::Absent.after(Observation { removed_undetected: true, ..unseen(0) }), Presence::Hidden);
        assert_eq!(Presence::Hidden.after(unseen(9999)), Presence::Hidden);
        for before in
            [Presence::Unknown, Presence::Absent, suspected, Presence::Hidden, Presence::Stopped, Presence::Unremovable]
        {
            assert_eq!(before.after(Observation { evidence: Some(Evidence::Process(7)), ..unseen(99) }), running);
            assert_eq!(before.after(Observation { has_rules: false, ..unseen(0) }), Presence::Absent);
        }
    }
}
