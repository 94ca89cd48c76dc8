//! Turns `Results` into text and a picture.

pub mod chart;
pub mod markdown;
pub mod units;

use crate::plan::Workload;
use crate::results::{Comparison, Figure, Figures, Setting};

const DNAT_NOTE: &str =
    "Kernel DNAT works on the load's cores and leaves the proxy's idle, so its lead shows in machine CPU, not in rate.";

/// One line of progress.
pub fn summary(workload: Workload, figures: &Figures) -> String {
    let parts = [
        (Figure::Rate, ""),
        (Figure::BulkRate, "bulk "),
        (Figure::P99, "p99 "),
        (Figure::ProxyCpuPerOperation, "CPU "),
        (Figure::MemoryPerConnection, "each "),
        (Figure::Duel, "duel "),
    ];
    let part = |(figure, label)| Some(format!("{label}{}", units::figure(workload, figure, *figures.get(&figure)?)));
    parts.into_iter().filter_map(part).map(|text| format!("{text:<13}  ")).collect::<String>().trim_end().to_owned()
}

fn headline(comparison: &Comparison) -> Option<String> {
    let (peer, ratio) = comparison.against_best_peer()?;
    let cost = if comparison.workload == Workload::Idle { "memory" } else { "CPU" };
    Some(format!("{ratio:.2} × {}'s {cost}", peer.title()))
}

fn hardware_and_versions(setting: &Setting) -> String {
    let Setting { processor, cores, kernel, .. } = setting;
    let machine = format!("{processor}, {cores} cores, {}, {kernel}", units::bytes(setting.memory));
    [&[machine], &setting.versions[..]].concat().join(", ")
}

fn method(setting: &Setting) -> String {
    let load = if setting.server_shares_client_core { "share another" } else { "have one each" };
    let Setting { rounds, duration, .. } = setting;
    format!("Medians of {rounds} × {duration} s. A proxy has one worker on one core; the client and the server {load}.")
}

pub fn noise_warning(setting: &Setting) -> Option<String> {
    let percent = setting.background_load * 100.0;
    (percent > 10.0)
        .then(|| format!("Other programs were using {percent:.0}% of these cores, which spoils the figures."))
}
