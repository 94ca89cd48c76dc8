//! The checked settings that the rest of the program reads.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;

use crate::model::{InterceptMode, Marks, NodePortAddresses, PodDetection};

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub source: Source,
    pub node_name: String,
    /// A specific `bindAddress`, which stands in for the Node's primary IP.
    pub node_ip: Option<IpAddr>,
    /// `None` turns the server off.
    pub healthz_address: Option<SocketAddr>,
    /// `None` turns the server off.
    pub metrics_address: Option<SocketAddr>,
    pub bind_hard_fail: bool,
    pub node_port_addresses: NodePortAddresses,
    pub localhost_node_ports: bool,
    pub cluster_cidrs: Vec<IpNet>,
    pub pod_detection: PodDetection,
    /// How often the rules are read back in full. Twice this is the health timeout.
    pub sync_period: Duration,
    pub udp_idle_timeout: Duration,
    /// `None` leaves the choice to us.
    pub proxy_ports: Option<RangeInclusive<u16>>,
    /// `None` leaves the score alone.
    pub oom_score_adj: Option<i32>,
    pub conntrack: Conntrack,
    pub logging: Logging,
    pub intercept: Intercept,
    pub workers: usize,
    pub splice: bool,
    pub preserve_client_ip: bool,
    pub marks: Marks,
    /// Holds the lock, the control socket and the handover socket.
    pub state_dir: PathBuf,
    /// How long open connections may go on after SIGTERM.
    pub shutdown_timeout: Duration,
    /// Made once this process serves, for an exec readiness probe.
    pub ready_file: Option<PathBuf>,
    /// The effective KubeProxyConfiguration, for `/configz` and `--write-config-to`.
    pub effective: serde_json::Value,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// With neither field, the pod's service account.
    Api {
        kubeconfig: Option<PathBuf>,
        master: Option<String>,
    },
    Manifests(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intercept {
    Auto,
    Only(InterceptMode),
    /// Serve only addresses that the node has already, and change nothing in the kernel. The demo runs so.
    LocalAddresses,
}

/// A zero or `false` leaves the kernel's value alone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Conntrack {
    pub max_per_core: u32,
    pub min: u32,
    pub tcp_established_timeout: Duration,
    pub tcp_close_wait_timeout: Duration,
    pub udp_timeout: Duration,
    pub udp_stream_timeout: Duration,
    pub tcp_be_liberal: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Logging {
    pub verbosity: u32,
    pub json: bool,
}
