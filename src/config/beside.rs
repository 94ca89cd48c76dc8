//! What `--beside-kube-proxy` changes in kube-proxy's settings. They may come from the very file that kube-proxy reads.

use super::field::{AnyField, Definition, Origin};
use super::kube_proxy::KubeProxyConfiguration;
use super::value::Int;
use super::warning::Warning;

pub const HEALTHZ_PORT: u16 = 10276;
pub const METRICS_PORT: u16 = 10279;

/// Whether this is a flag for the address of one of our servers. It acts beside `--config`, whose ports are
/// kube-proxy's.
pub fn is_server_flag(definition: Definition) -> bool {
    matches!(definition.flag, Some("healthz-bind-address" | "metrics-bind-address" | "healthz-port" | "metrics-port"))
}

/// Keeps node ports off the addresses on which kube-proxy may not serve them.
pub fn narrow_node_ports(config: &mut KubeProxyConfiguration) {
    let mode = config.mode.value.as_str();
    // Only these two modes default to all addresses. An empty mode may just mean that nobody told us kube-proxy's.
    if config.node_port_addresses.value.is_empty() && !matches!(mode, "iptables" | "ipvs") {
        config.node_port_addresses.value = vec!["primary".to_owned()];
    }
    // In these two modes kube-proxy serves no node port on loopback, whatever its file says.
    if matches!(mode, "ipvs" | "nftables") && config.localhost_node_ports.origin != Origin::Flag {
        config.localhost_node_ports.value = false;
    }
}

/// Sets each conntrack setting to the value that leaves its sysctl alone. The warning names those that asked for more.
pub fn clear_conntrack(config: &mut KubeProxyConfiguration) -> Option<Warning> {
    let mut given = Vec::new();
    let mut note = |definition: Definition, origin, is_set: bool| match origin {
        Origin::Flag if is_set => given.extend(definition.flag.map(|flag| format!("--{flag}"))),
        Origin::File if is_set => given.extend(definition.path.map(str::to_owned)),
        _ => {}
    };
    for count in [&mut config.conntrack_max_per_core, &mut config.conntrack_min] {
        note(count.definition(), count.origin, count.value.0 > 0);
        count.value = Int(0);
    }
    for timeout in [
        &mut config.conntrack_tcp_established_timeout,
        &mut config.conntrack_tcp_close_wait_timeout,
        &mut config.conntrack_udp_timeout,
        &mut config.conntrack_udp_stream_timeout,
    ] {
        note(timeout.definition(), timeout.origin, !timeout.duration().is_ok_and(|duration| duration.is_zero()));
        timeout.value = "0s".into();
    }
    let liberal = &mut config.conntrack_tcp_be_liberal;
    note(liberal.definition(), liberal.origin, liberal.value);
    liberal.value = false;
    (!given.is_empty()).then_some(Warning::SysctlsLeftAlone(given))
}
