//! The settings of kube-proxy 1.25 to 1.34 that kube-splice reads.
//!
//! An entry in the list below is all that a setting needs to be read from the file and from its flag, and to appear in
//! `--help`, `/configz` and `--write-config-to`. `check` then gives it its effect.

use serde_json::{Value, json};

use super::document::{API_VERSION, KIND};
use super::field::{AnyField, Field, flag_only, path};
use super::value::{Count, GoDuration, Int, Period, PortNumber};
use super::without_effect;

/// Declares `KubeProxyConfiguration` from entries of the form `name: Type = default, definition;`.
macro_rules! kube_proxy_configuration {
    ($($name:ident: $type:ty = $default:expr, $definition:expr;)*) => {
        /// kube-proxy's settings as the user gave them. Each has the right type, but may still be meaningless.
        pub struct KubeProxyConfiguration {
            $(pub $name: Field<$type>,)*
            without_effect: Vec<Box<dyn AnyField>>,
            /// Whether `--config` was given. Some of kube-proxy's defaults depend on that.
            pub is_from_file: bool,
            pub is_beside_kube_proxy: bool,
        }

        impl Default for KubeProxyConfiguration {
            fn default() -> Self {
                Self {
                    $($name: Field::new($default, $definition),)*
                    without_effect: without_effect::fields(),
                    is_from_file: false,
                    is_beside_kube_proxy: false,
                }
            }
        }

        impl KubeProxyConfiguration {
            pub fn fields(&self) -> impl Iterator<Item = &(dyn AnyField + 'static)> {
                let named = [$(&self.$name as &dyn AnyField),*];
                named.into_iter().chain(self.without_effect.iter().map(Box::as_ref))
            }

            pub fn fields_mut(&mut self) -> impl Iterator<Item = &mut (dyn AnyField + 'static)> {
                let named = [$(&mut self.$name as &mut dyn AnyField),*];
                named.into_iter().chain(self.without_effect.iter_mut().map(Box::as_mut))
            }
        }
    };
}

kube_proxy_configuration! {
    kubeconfig: String = String::new(),
        path("clientConnection.kubeconfig").flag("kubeconfig")
            .help("FILE", "How to reach the API server; without it and --master, the pod's service account");
    hostname_override: String = String::new(),
        path("hostnameOverride").flag("hostname-override").beats_file()
            .help("NAME", "This node's name, if it isn't the host name");
    bind_address: String = "0.0.0.0".into(),
        path("bindAddress").flag("bind-address")
            .help("IP", "The node's primary IP; 0.0.0.0 or :: takes it from the Node");

    healthz_bind_address: String = "0.0.0.0:10256".into(),
        path("healthzBindAddress").flag("healthz-bind-address")
            .help("IP[:PORT]", "Where /healthz and /livez are served; empty for nowhere");
    metrics_bind_address: String = "127.0.0.1:10249".into(),
        path("metricsBindAddress").flag("metrics-bind-address")
            .help("IP[:PORT]", "Where /metrics is served; empty for nowhere");
    healthz_port: Option<PortNumber> = None,
        flag_only("healthz-port");
    metrics_port: Option<PortNumber> = None,
        flag_only("metrics-port");
    bind_address_hard_fail: bool = false,
        path("bindAddressHardFail").flag("bind-address-hard-fail")
            .help("BOOL", "Exit if the health or metrics address can't be bound, instead of retrying");

    mode: String = String::new(),
        path("mode").flag("proxy-mode")
            .help("MODE", "userspace, iptables, ipvs or nftables; all are served in userspace");
    node_port_addresses: Vec<String> = Vec::new(),
        path("nodePortAddresses").flag("nodeport-addresses")
            .help("CIDRS", "Which of the node's addresses serve NodePorts: ranges, `primary`, `localhost` or `all`");
    localhost_node_ports: bool = true,
        path("iptables.localhostNodePorts").flag("iptables-localhost-nodeports")
            .help("BOOL", "Serve NodePorts on loopback addresses");

    cluster_cidr: String = String::new(),
        path("clusterCIDR").flag("cluster-cidr")
            .help("CIDRS", "The pods' range, or one for each family");
    detect_local_mode: String = "ClusterCIDR".into(),
        path("detectLocalMode").flag("detect-local-mode")
            .help("MODE", "How pods are recognised: ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix");
    bridge_interface: String = String::new(),
        path("detectLocal.bridgeInterface").flag("pod-bridge-interface")
            .help("NAME", "The pods' bridge, for BridgeInterface");
    interface_name_prefix: String = String::new(),
        path("detectLocal.interfaceNamePrefix").flag("pod-interface-name-prefix")
            .help("PREFIX", "How the names of pods' interfaces begin, for InterfaceNamePrefix");

    iptables_sync_period: Period = "30s".into(),
        path("iptables.syncPeriod").flag("iptables-sync-period")
            .help("DURATION", "How often the rules are read back in full; twice this is the health timeout");
    ipvs_sync_period: Period = "30s".into(),
        path("ipvs.syncPeriod").flag("ipvs-sync-period")
            .help("DURATION", "The same, in mode ipvs");
    nftables_sync_period: Period = "30s".into(),
        path("nftables.syncPeriod");

    udp_idle_timeout: Period = "0s".into(),
        path("udpIdleTimeout").flag("udp-timeout")
            .help("DURATION", "How long any idle UDP flow is kept; at 0s, as long as under conntrack");
    ipvs_udp_timeout: Option<GoDuration> = None,
        path("ipvs.udpTimeout").flag("ipvs-udp-timeout")
            .help("DURATION", "The same, unless --udp-timeout is given");
    port_range: String = String::new(),
        path("portRange").flag("proxy-port-range")
            .help("FIRST-LAST", "The ports that the proxy listens on; without it, 61000-65535 first");
    oom_score_adj: Int<i32, -1000, 1000> = Int(-999),
        path("oomScoreAdj").flag("oom-score-adj")
            .help("N", "The process's OOM score adjustment");

    conntrack_max_per_core: Count = Int(32768),
        path("conntrack.maxPerCore").flag("conntrack-max-per-core")
            .help("N", "Conntrack entries for each CPU; 0 leaves the node's limit alone");
    conntrack_min: Count = Int(131072),
        path("conntrack.min").flag("conntrack-min")
            .help("N", "The least conntrack limit to set");
    conntrack_tcp_established_timeout: GoDuration = "24h".into(),
        path("conntrack.tcpEstablishedTimeout").flag("conntrack-tcp-timeout-established")
            .help("DURATION", "Conntrack's timeout for idle TCP connections; 0 leaves it alone");
    conntrack_tcp_close_wait_timeout: GoDuration = "1h".into(),
        path("conntrack.tcpCloseWaitTimeout").flag("conntrack-tcp-timeout-close-wait")
            .help("DURATION", "The same for half-closed ones");
    conntrack_udp_timeout: GoDuration = "0s".into(),
        path("conntrack.udpTimeout").flag("conntrack-udp-timeout")
            .help("DURATION", "Conntrack's and our timeout for UDP flows without a reply");
    conntrack_udp_stream_timeout: GoDuration = "0s".into(),
        path("conntrack.udpStreamTimeout").flag("conntrack-udp-timeout-stream")
            .help("DURATION", "The same for two-way UDP sessions");
    conntrack_tcp_be_liberal: bool = false,
        path("conntrack.tcpBeLiberal").flag("conntrack-tcp-be-liberal")
            .help("BOOL", "Have conntrack accept TCP segments outside the window");

    log_verbosity: Count = Int(0),
        path("logging.verbosity").flag("v").beats_file()
            .help("LEVEL", "4 or more adds debug logs");
    log_format: String = "text".into(),
        path("logging.format").flag("logging-format").beats_file()
            .help("FORMAT", "text or json");

    // Every change is applied at once, so the minimum sync periods are only checked against the sync periods.
    iptables_min_sync_period: Option<GoDuration> = None,
        path("iptables.minSyncPeriod").flag("iptables-min-sync-period");
    ipvs_min_sync_period: Option<GoDuration> = None,
        path("ipvs.minSyncPeriod").flag("ipvs-min-sync-period");
    nftables_min_sync_period: Option<GoDuration> = None,
        path("nftables.minSyncPeriod");
}

impl KubeProxyConfiguration {
    /// Returns a document that gives the same settings when it is read back.
    pub fn to_document(&self) -> Value {
        let mut document = json!({ "apiVersion": API_VERSION, "kind": KIND });
        for field in self.fields() {
            let Some(path) = field.definition().path else { continue };
            let value = field.to_json();
            if value.is_null() {
                continue;
            }
            let mut place = &mut document;
            for key in path.split('.') {
                place = &mut place[key];
            }
            *place = value;
        }
        document
    }
}
