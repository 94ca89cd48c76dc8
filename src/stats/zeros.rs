//! Which Service ports have their series before the first event.
//!
//! `increase()` needs a sample from before an event, so a series that is born at 40 shows nothing. But a TCP port has
//! over 30 such series, on every node, so only a bounded number of ports get them at 0. The choice is made from the
//! counters alone. It takes no memory between scrapes, and is the same for every scraper and after an upgrade.

use super::exposition::LabelledPort;

/// A port has 9 to 15 such series.
pub const MAX_PORTS_WITH_ERRORS: usize = 1_000;
/// A TCP port has 25 more, for the reasons of closes and the histogram.
pub const MAX_PORTS_WITH_ALL: usize = 100;

/// The series that a port has even while they are 0, apart from those that every port has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Zeros {
    None,
    /// Dial errors, refusals, drops, denials, lost addresses, fallbacks and hedges.
    Errors,
    All,
}

/// Ports that have had a client on this node come first, as they are the likeliest to have an error.
pub fn share_out<'a, 'p>(ports: &'a [LabelledPort<'p>]) -> Vec<(&'a LabelledPort<'p>, Zeros)> {
    let is_used =
        |port: &LabelledPort<'_>| port.families.iter().any(|one| one.stats.nonzero_counters().next().is_some());
    let (used, idle): (Vec<_>, Vec<_>) = ports.iter().partition(|port| is_used(port));
    let zeros_at = |rank| match rank {
        ..MAX_PORTS_WITH_ALL => Zeros::All,
        MAX_PORTS_WITH_ALL..MAX_PORTS_WITH_ERRORS => Zeros::Errors,
        _ => Zeros::None,
    };
    used.into_iter().chain(idle).enumerate().map(|(rank, port)| (port, zeros_at(rank))).collect()
}
