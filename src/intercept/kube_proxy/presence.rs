//! Decides, from what is seen of kube-proxy, when its rules may be removed.

use std::time::{Duration, Instant};

use super::detector::Evidence;
use crate::intercept::wanted::Rank;

/// kube-proxy tries every five seconds to get a port that was taken.
pub const TIME_TO_SHOW_ITSELF: Duration = Duration::from_secs(12);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// The node's rules have not been read yet. Any of its that are there count as stale unless it shows itself.
    Unknown,
    /// It has no rules here.
    Absent,
    Running(Evidence),
    /// Its rules have appeared while we serve, and it can't be seen. It may be waiting for the ports that we hold, so
    /// the daemon gives up that of the metrics meanwhile.
    Suspected(Instant),
    /// It has never shown itself, but has put back the rules that we removed.
    Hidden,
    /// It has gone, and its rules are yet to be removed.
    Stopped,
    /// It has gone, and its rules could not be removed.
    Unremovable,
}

/// One look at the node.
#[derive(Clone, Copy)]
pub struct Sighting {
    pub has_rules: bool,
    pub evidence: Option<Evidence>,
    /// We have once removed rules whose writer we never saw.
    pub removed_unseen: bool,
    pub now: Instant,
}

impl Presence {
    pub(super) fn after(self, Sighting { has_rules, evidence, removed_unseen, now }: Sighting) -> Self {
        match (self, evidence) {
            _ if !has_rules => Self::Absent,
            (_, Some(evidence)) => Self::Running(evidence),
            (Self::Absent, None) if removed_unseen => Self::Hidden,
            (Self::Absent, None) => Self::Suspected(now),
            (Self::Suspected(since), None) if now >= since + TIME_TO_SHOW_ITSELF => Self::Stopped,
            (Self::Unknown | Self::Running(_), None) => Self::Stopped,
            (Self::Suspected(_) | Self::Hidden | Self::Stopped | Self::Unremovable, None) => self,
        }
    }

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
        let unseen = |seconds| Sighting {
            has_rules: true,
            evidence: None,
            removed_unseen: false,
            now: start + Duration::from_secs(seconds),
        };
        let running = Presence::Running(Evidence::Process(7));
        let suspected = Presence::Suspected(start);
        assert_eq!(Presence::Absent.after(unseen(0)), suspected);
        assert_eq!(suspected.after(unseen(11)), suspected);
        assert_eq!(suspected.after(unseen(12)), Presence::Stopped);
        assert_eq!(Presence::Unknown.after(unseen(0)), Presence::Stopped);
        assert_eq!(running.after(unseen(0)), Presence::Stopped);
        assert_eq!(Presence::Absent.after(Sighting { removed_unseen: true, ..unseen(0) }), Presence::Hidden);
        assert_eq!(Presence::Hidden.after(unseen(9999)), Presence::Hidden);
        for before in
            [Presence::Unknown, Presence::Absent, suspected, Presence::Hidden, Presence::Stopped, Presence::Unremovable]
        {
            assert_eq!(before.after(Sighting { evidence: Some(Evidence::Process(7)), ..unseen(99) }), running);
            assert_eq!(before.after(Sighting { has_rules: false, ..unseen(0) }), Presence::Absent);
        }
    }
}
