//! Reads the network settings of the kernel. One that is missing gives `None`, as those of an unloaded module are.

use std::fs;
use std::ops::RangeInclusive;
use std::time::Duration;

const DEFAULT_EPHEMERAL_PORTS: RangeInclusive<u16> = 32_768..=60_999;

pub const TIME_WAIT_REUSE: &str = "/proc/sys/net/ipv4/tcp_tw_reuse";
pub const REUSE_EVERYWHERE: u64 = 1;

pub fn number(path: &str) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

pub fn conntrack_path(name: &str) -> String {
    format!("/proc/sys/net/netfilter/nf_conntrack_{name}")
}

/// One of conntrack's timeouts, such as `udp_timeout`.
pub fn conntrack_timeout(name: &str) -> Option<Duration> {
    number(&conntrack_path(name)).map(Duration::from_secs)
}

/// Whether the kernel gives a dial the source port of a connection that has been in `TIME_WAIT` for a second.
pub fn reuses_time_wait() -> bool {
    number(TIME_WAIT_REUSE) == Some(REUSE_EVERYWHERE)
}

/// The ports from which the kernel picks source ports, in both families and both protocols.
pub fn ephemeral_ports() -> RangeInclusive<u16> {
    let text = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    let mut numbers = text.split_whitespace().map(str::parse);
    match (numbers.next(), numbers.next()) {
        (Some(Ok(first)), Some(Ok(last))) => first..=last,
        _ => DEFAULT_EPHEMERAL_PORTS,
    }
}
