//! Kernel settings: kube-proxy's, and one of our own. None of them is needed, so no failure to set one is fatal.

use std::fs;
use std::time::Duration;

use crate::config::Settings;
use crate::model::Family;
use crate::sys::sysctl::{REUSE_EVERYWHERE, TIME_WAIT_REUSE, conntrack_path, conntrack_timeout, number as read_number};

/// This is the kernel's default.
const REUSE_ON_LOOPBACK_ONLY: u64 = 2;

/// Without timestamps, no dial may take the source port of a connection that is in `TIME_WAIT`.
pub fn has_tcp_timestamps() -> bool {
    read_number("/proc/sys/net/ipv4/tcp_timestamps") != Some(0)
}

/// Returns the number of conntrack entries and the most there can be, if conntrack is loaded.
pub fn conntrack_use() -> Option<(usize, usize)> {
    let read = |name| read_number(&conntrack_path(name))?.try_into().ok();
    Some((read("count")?, read("max")?))
}

/// How long conntrack keeps a UDP flow that has had no answer, after its last datagram.
pub fn unanswered_udp_timeout() -> Option<Duration> {
    conntrack_timeout("udp_timeout")
}

/// Whether packets that cross a bridge pass netfilter. Without the module br_netfilter, the setting is missing.
pub fn bridges_call_netfilter(family: Family) -> bool {
    read_number(&format!("/proc/sys/net/bridge/bridge-nf-call-{}", family.pick("iptables", "ip6tables"))) == Some(1)
}

pub fn forwarding_sysctl(family: Family) -> &'static str {
    family.pick("net.ipv4.ip_forward", "net.ipv6.conf.all.forwarding")
}

/// Whether the node routes packets that are not its own. A setting that can't be read counts as on.
pub fn forwards(family: Family) -> bool {
    read_number(&format!("/proc/sys/{}", forwarding_sysctl(family).replace('.', "/"))) != Some(0)
}

pub fn set_oom_score(adjustment: i32) {
    write("/proc/self/oom_score_adj", adjustment);
}

/// Call it after our first rules are written: they load conntrack, whose settings don't exist before that.
pub fn apply(settings: &Settings) {
    // The node is kube-proxy's to tune, and must be as it was once we have gone.
    if settings.beside_kube_proxy {
        return;
    }
    let settings = &settings.conntrack;
    // All dials come from one address, and a closed one holds its port for a minute. With reuse, the dataplane
    // seldom has to pick ports itself. Only the default is changed, as a 0 is somebody's choice.
    if read_number(TIME_WAIT_REUSE) == Some(REUSE_ON_LOOPBACK_ONLY) {
        write(TIME_WAIT_REUSE, REUSE_EVERYWHERE);
    }
    if settings.max_per_core > 0 {
        let wanted = (u64::from(settings.max_per_core) * node_cores()).max(settings.min.into());
        // Each proxied connection takes two entries, so a table that is larger already is not made smaller.
        if read_number(&conntrack_path("max")).is_some_and(|max| max < wanted) {
            write(&conntrack_path("max"), wanted);
        }
    }
    for (name, value) in [
        ("tcp_timeout_established", settings.tcp_established_timeout.as_secs()),
        ("tcp_timeout_close_wait", settings.tcp_close_wait_timeout.as_secs()),
        ("udp_timeout", settings.udp_timeout.as_secs()),
        ("udp_timeout_stream", settings.udp_stream_timeout.as_secs()),
        ("tcp_be_liberal", settings.tcp_be_liberal.into()),
    ] {
        // As in kube-proxy, 0 means that the setting stays as it is.
        if value > 0 {
            write(&conntrack_path(name), value);
        }
    }
    let least = settings.least_udp_stream_timeout;
    if settings.udp_stream_timeout.is_zero() && conntrack_timeout("udp_timeout_stream").is_some_and(|now| now < least) {
        write(&conntrack_path("udp_timeout_stream"), least.as_secs());
    }
}

/// Counts all cores of the node, whatever CPU limit our container has.
fn node_cores() -> u64 {
    // The first line is the sum of all cores, and each further line that begins with `cpu` is one core.
    fs::read_to_string("/proc/stat").unwrap_or_default().matches("\ncpu").count().max(1) as u64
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
