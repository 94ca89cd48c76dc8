//! Kernel settings: kube-proxy's, and one of our own. None of them is needed, so none is fatal.

use std::fs;

use crate::config::Conntrack;

const TIME_WAIT_REUSE: &str = "/proc/sys/net/ipv4/tcp_tw_reuse";

pub fn reuses_time_wait() -> bool {
    fs::read_to_string(TIME_WAIT_REUSE).is_ok_and(|value| value.trim() == "1")
}

fn write(path: &str, value: impl ToString) {
    let value = value.to_string();
    if fs::read_to_string(path).is_ok_and(|old| old.trim() == value) {
        return;
    }
    if let Err(error) = fs::write(path, &value) {
        tracing::info!("{path} stays as it is, and is not set to {value}: {error}");
    }
}

pub fn set_oom_score(adjustment: i32) {
    write("/proc/self/oom_score_adj", adjustment);
}

/// Conntrack's files exist once it is loaded, which our first rules see to.
pub fn apply(settings: &Conntrack) {
    // All dials come from one address, and a closed one holds its port for a minute: without this, an endpoint can
    // take about 470 connections a second. 2 is the default, for loopback only; a 0 is somebody's choice.
    if fs::read_to_string(TIME_WAIT_REUSE).is_ok_and(|value| value.trim() == "2") {
        write(TIME_WAIT_REUSE, 1);
    }
    // The node's, whatever share of them our container has.
    let cores = fs::read_to_string("/proc/stat").unwrap_or_default().matches("\ncpu").count().max(1) as u64;
    let path = |name| format!("/proc/sys/net/netfilter/nf_conntrack_{name}");
    let wanted = (u64::from(settings.max_per_core) * cores).max(settings.min.into());
    // Each connection takes two entries here, so a table that is larger already is left so.
    let is_smaller = |old: String| old.trim().parse().is_ok_and(|old: u64| old < wanted);
    if settings.max_per_core > 0 && fs::read_to_string(path("max")).is_ok_and(is_smaller) {
        write(&path("max"), wanted);
    }
    let values = [
        ("tcp_timeout_established", settings.tcp_established_timeout.as_secs()),
        ("tcp_timeout_close_wait", settings.tcp_close_wait_timeout.as_secs()),
        ("udp_timeout", settings.udp_timeout.as_secs()),
        ("udp_timeout_stream", settings.udp_stream_timeout.as_secs()),
        ("tcp_be_liberal", settings.tcp_be_liberal.into()),
    ];
    values.into_iter().filter(|(_, value)| *value > 0).for_each(|(name, value)| write(&path(name), value));
}
