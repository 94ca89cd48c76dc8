//! The kernel settings that kube-proxy applies. None of them is needed, so none is fatal.

use std::fs;

use crate::config::Conntrack;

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

/// The files exist once conntrack is loaded, which our first rules see to.
pub fn apply_conntrack(settings: &Conntrack) {
    let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u64);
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
