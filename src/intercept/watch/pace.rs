//! Limits how often fallbacks change the ruleset.
//!
//! Each transaction makes a running `iptables-restore` begin again, and kube-proxy's may take seconds.

use std::time::Instant;

use crate::model::RateLimit;

/// After a burst of 60 transactions, changes are collected for two seconds.
pub type Pace = RateLimit<Instant, 60, 2>;

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_burst_is_followed_by_one_in_each_interval() {
        let (mut pace, start) = (Pace::default(), Instant::now());
        let mut admitted = |now| (0..1000).filter(|_| pace.admit(now)).count();
        let times = [0, 1, 2, 1000].map(|seconds| start + Duration::from_secs(seconds));
        assert_eq!(times.map(&mut admitted), [60, 0, 1, 60]);
    }
}
