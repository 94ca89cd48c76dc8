//! The checked settings that the rest of the program reads.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;

use super::source_file::SourceFile;
use crate::model::{InterceptMode, Marks, NodePortAddresses, PodDetection, PolicyMode};
use crate::services::HostRules;

pub const DEFAULT_STATE_DIR: &str = "/run/kube-splice";

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub source: Source,
    pub node_name: String,
    /// The `bindAddress`, unless that is `0.0.0.0` or `::`. It takes the place of the Node's primary IP.
    pub node_ip: Option<IpAddr>,
    /// The address of `/healthz` and `/livez`. `None` turns that server off.
    pub healthz_address: Option<SocketAddr>,
    /// The address of `/metrics`. `None` turns that server off.
    pub metrics_address: Option<SocketAddr>,
    /// Whether a failure to bind one of those two addresses ends the process. Otherwise the bind is retried.
    pub bind_hard_fail: bool,
    pub node_port_addresses: NodePortAddresses,
    pub localhost_node_ports: bool,
    pub cluster_cidrs: Vec<IpNet>,
    pub pod_detection: PodDetection,
    /// How often the rules are read back in full. Twice this is the health timeout.
    pub sync_period: Duration,
    pub udp_timeouts: GivenUdpTimeouts,
    /// How long an open connection waits for a peer that has stopped answering.
    pub peer_timeout: Duration,
    /// The bytes of kernel memory that streams may hold whose readers are behind.
    pub socket_memory_limit: usize,
    /// The ports that listeners may use. With `None`, the proxy chooses the range.
    pub proxy_ports: Option<RangeInclusive<u16>>,
    /// The process's `oom_score_adj`. `None` leaves it alone.
    pub oom_score_adj: Option<i32>,
    pub conntrack: Conntrack,
    pub logging: Logging,
    pub intercept: Intercept,
    /// kube-proxy serves this node, and we take only what fails there or asks for us.
    pub beside_kube_proxy: bool,
    pub workers: usize,
    pub splice: bool,
    pub preserve_client_ip: bool,
    pub network_policy: PolicyMode,
    /// `network_policy` follows from `beside_kube_proxy`, and not from a flag of its own.
    pub network_policy_is_implied: bool,
    pub marks: Marks,
    /// The state directory, which holds the lock, the control socket and the handover socket.
    pub state_dir: PathBuf,
    /// How long open connections may go on after SIGTERM.
    pub shutdown_timeout: Duration,
    /// A file that is created once this process serves, for an exec readiness probe.
    pub ready_file: Option<PathBuf>,
    /// The file that gets a line for each connection and flow that ends. `-` is standard output.
    pub connection_log: Option<PathBuf>,
    /// Whether `/metrics` has series for each endpoint.
    pub endpoint_metrics: bool,
    pub source_file: Option<SourceFile>,
    /// The effective KubeProxyConfiguration, for `/configz` and `--write-config-to`.
    pub effective: serde_json::Value,
}

impl Settings {
    pub fn host_rules(&self) -> HostRules {
        HostRules {
            node_port_addresses: self.node_port_addresses.clone(),
            localhost_node_ports: self.localhost_node_ports,
            cluster_cidrs: self.cluster_cidrs.clone(),
            pod_detection: self.pod_detection.clone(),
        }
    }
}

/// How long a UDP flow lasts in silence, as far as the configuration says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GivenUdpTimeouts {
    /// For a flow that is one-way, or has had one exchange.
    pub exchange: Option<Duration>,
    pub session: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// An API server. If neither field is set, the pod's service account is used.
    Api {
        kubeconfig: Option<PathBuf>,
        master: Option<String>,
    },
    Manifests(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intercept {
    /// The proxy uses the first intercept mode that works on this node.
    Auto,
    Only(InterceptMode),
    /// The proxy serves only addresses that the node has already, and changes nothing in the kernel. The demo uses it.
    LocalAddresses,
}

impl Intercept {
    pub fn changes_kernel(self) -> bool {
        self != Self::LocalAddresses
    }
}

/// A mode of kube-proxy that forwards in the kernel. It only picks defaults: kube-splice serves each in userspace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelMode {
    Iptables,
    Ipvs,
    Nftables,
}

impl fmt::Display for KernelMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Iptables => "iptables",
            Self::Ipvs => "ipvs",
            Self::Nftables => "nftables",
        })
    }
}

/// The node's conntrack sysctls. A zero or `false` leaves the kernel's value alone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Conntrack {
    pub max_per_core: u32,
    pub min: u32,
    pub tcp_established_timeout: Duration,
    pub tcp_close_wait_timeout: Duration,
    pub udp_timeout: Duration,
    pub udp_stream_timeout: Duration,
    /// IPVS's UDP timeout. A session that lasts as long needs its conntrack entry to last too.
    pub least_udp_stream_timeout: Duration,
    pub tcp_be_liberal: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Logging {
    pub verbosity: u32,
    pub json: bool,
}
