//! Every setting of kube-proxy 1.25 to 1.34: its field, its flag, its type and its default.

use super::kind::Kind::{self, Bool, Duration, Float, Gates, Int, List, Period, Text, Unchecked};

#[derive(Debug, PartialEq)]
pub struct Field {
    /// In the file, with dots between the levels. Empty for a flag without a field.
    pub path: &'static str,
    /// Without the dashes. Empty for a field without a flag.
    pub flag: &'static str,
    pub kind: Kind,
    /// As a flag would give it. Settings that have no effect have none.
    pub default: Option<&'static str>,
    /// The name of the value, and what the flag does. Flags without it stay out of `--help`.
    pub help: Option<(&'static str, &'static str)>,
    /// The flag acts beside `--config`.
    pub beats_file: bool,
}

const fn field(path: &'static str, flag: &'static str, kind: Kind) -> Field {
    Field { path, flag, kind, default: None, help: None, beats_file: false }
}

impl Field {
    const fn or(self, default: &'static str) -> Self {
        Self { default: Some(default), ..self }
    }

    const fn help(self, value_name: &'static str, text: &'static str) -> Self {
        Self { help: Some((value_name, text)), ..self }
    }

    const fn beats_file(self) -> Self {
        Self { beats_file: true, ..self }
    }

    pub(super) fn key(&self) -> &'static str {
        if self.path.is_empty() { self.flag } else { self.path }
    }
}

const COUNT: Kind = Int(0, i32::MAX);

pub static FIELDS: &[Field] = &[
    field("clientConnection.kubeconfig", "kubeconfig", Text)
        .or("")
        .help("FILE", "How to reach the API server; without it and --master, the pod's service account"),
    field("hostnameOverride", "hostname-override", Text)
        .or("")
        .beats_file()
        .help("NAME", "This node's name, if it isn't the host name"),
    field("bindAddress", "bind-address", Text)
        .or("0.0.0.0")
        .help("IP", "The node's primary IP; 0.0.0.0 or :: takes it from the Node"),
    field("healthzBindAddress", "healthz-bind-address", Text)
        .or("0.0.0.0:10256")
        .help("IP[:PORT]", "Where /healthz and /livez are served; empty for nowhere"),
    field("metricsBindAddress", "metrics-bind-address", Text)
        .or("127.0.0.1:10249")
        .help("IP[:PORT]", "Where /metrics is served; empty for nowhere"),
    field("", "healthz-port", Int(0, 65535)),
    field("", "metrics-port", Int(0, 65535)),
    field("bindAddressHardFail", "bind-address-hard-fail", Bool)
        .or("false")
        .help("BOOL", "Exit if the health or metrics address can't be bound, instead of retrying"),
    field("mode", "proxy-mode", Text)
        .or("")
        .help("MODE", "userspace, iptables, ipvs or nftables; all are served in userspace"),
    field("nodePortAddresses", "nodeport-addresses", List)
        .or("")
        .help("CIDRS", "Which of the node's addresses serve NodePorts: ranges, `primary`, `localhost` or `all`"),
    field("iptables.localhostNodePorts", "iptables-localhost-nodeports", Bool)
        .or("true")
        .help("BOOL", "Serve NodePorts on loopback addresses"),
    field("clusterCIDR", "cluster-cidr", Text).or("").help("CIDRS", "The pods' range, or one for each family"),
    field("detectLocalMode", "detect-local-mode", Text)
        .or("ClusterCIDR")
        .help("MODE", "How pods are recognised: ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix"),
    field("detectLocal.bridgeInterface", "pod-bridge-interface", Text)
        .or("")
        .help("NAME", "The pods' bridge, for BridgeInterface"),
    field("detectLocal.interfaceNamePrefix", "pod-interface-name-prefix", Text)
        .or("")
        .help("PREFIX", "How the names of pods' interfaces begin, for InterfaceNamePrefix"),
    field("iptables.syncPeriod", "iptables-sync-period", Period)
        .or("30s")
        .help("DURATION", "How often the rules are read back in full; twice this is the health timeout"),
    field("ipvs.syncPeriod", "ipvs-sync-period", Period).or("30s").help("DURATION", "The same, in mode ipvs"),
    field("nftables.syncPeriod", "", Period).or("30s"),
    field("udpIdleTimeout", "udp-timeout", Period).or("30s").help("DURATION", "How long an idle UDP flow is kept"),
    field("portRange", "proxy-port-range", Text)
        .or("")
        .help("FIRST-LAST", "The ports that the proxy listens on; without it, 61000-65535 first"),
    field("oomScoreAdj", "oom-score-adj", Int(-1000, 1000)).or("-999").help("N", "The process's OOM score adjustment"),
    field("conntrack.maxPerCore", "conntrack-max-per-core", COUNT)
        .or("32768")
        .help("N", "Conntrack entries for each CPU; 0 leaves the node's limit alone"),
    field("conntrack.min", "conntrack-min", COUNT).or("131072").help("N", "The least conntrack limit to set"),
    field("conntrack.tcpEstablishedTimeout", "conntrack-tcp-timeout-established", Duration)
        .or("24h")
        .help("DURATION", "Conntrack's timeout for idle TCP connections; 0 leaves it alone"),
    field("conntrack.tcpCloseWaitTimeout", "conntrack-tcp-timeout-close-wait", Duration)
        .or("1h")
        .help("DURATION", "The same for half-closed ones"),
    field("conntrack.udpTimeout", "conntrack-udp-timeout", Duration)
        .or("0s")
        .help("DURATION", "The same for UDP flows without a reply"),
    field("conntrack.udpStreamTimeout", "conntrack-udp-timeout-stream", Duration)
        .or("0s")
        .help("DURATION", "The same for UDP flows with replies"),
    field("conntrack.tcpBeLiberal", "conntrack-tcp-be-liberal", Bool)
        .or("false")
        .help("BOOL", "Have conntrack accept TCP segments outside the window"),
    field("logging.verbosity", "v", COUNT).or("0").beats_file().help("LEVEL", "4 or more adds debug logs"),
    field("logging.format", "logging-format", Text).or("text").beats_file().help("FORMAT", "text or json"),
    // The rest is checked for its type and has no effect. Every change is applied at once:
    field("iptables.minSyncPeriod", "iptables-min-sync-period", Duration),
    field("ipvs.minSyncPeriod", "ipvs-min-sync-period", Duration),
    field("nftables.minSyncPeriod", "", Duration),
    // The API client:
    field("clientConnection.qps", "kube-api-qps", Float),
    field("clientConnection.burst", "kube-api-burst", COUNT),
    field("clientConnection.contentType", "kube-api-content-type", Text),
    field("clientConnection.acceptContentTypes", "", Text),
    field("configSyncPeriod", "config-sync-period", Period),
    // SNAT, which a proxy that dials for itself has no use for:
    field("iptables.masqueradeAll", "masquerade-all", Bool),
    field("iptables.masqueradeBit", "iptables-masquerade-bit", Int(0, 31)),
    field("nftables.masqueradeAll", "", Bool),
    field("nftables.masqueradeBit", "", Int(0, 31)),
    // IPVS:
    field("ipvs.scheduler", "ipvs-scheduler", Text),
    field("ipvs.excludeCIDRs", "ipvs-exclude-cidrs", List),
    field("ipvs.strictARP", "ipvs-strict-arp", Bool),
    field("ipvs.tcpTimeout", "ipvs-tcp-timeout", Duration),
    field("ipvs.tcpFinTimeout", "ipvs-tcpfin-timeout", Duration),
    field("ipvs.udpTimeout", "ipvs-udp-timeout", Duration),
    // Windows:
    field("windowsRunAsService", "", Bool),
    field("winkernel.networkName", "", Text),
    field("winkernel.sourceVip", "", Text),
    field("winkernel.enableDSR", "", Bool),
    field("winkernel.rootHnsEndpointName", "", Text),
    field("winkernel.forwardHealthCheckVip", "", Bool),
    // What all Kubernetes components have:
    field("featureGates", "feature-gates", Gates),
    field("enableProfiling", "profiling", Bool),
    field("showHiddenMetricsForVersion", "show-hidden-metrics-for-version", Text),
    field("", "boot-id-file", Text),
    field("", "machine-id-file", Text),
    // klog. Some flags have another form than their fields, and so stand apart from them.
    field("logging.flushFrequency", "", Unchecked),
    field("logging.vmodule", "", Unchecked),
    field("logging.options.text.splitStream", "log-text-split-stream", Bool).beats_file(),
    field("logging.options.text.infoBufferSize", "log-text-info-buffer-size", Unchecked).beats_file(),
    field("logging.options.json.splitStream", "log-json-split-stream", Bool).beats_file(),
    field("logging.options.json.infoBufferSize", "log-json-info-buffer-size", Unchecked).beats_file(),
    field("", "log-flush-frequency", Duration),
    field("", "vmodule", Text),
    field("", "logtostderr", Bool),
    field("", "alsologtostderr", Bool),
    field("", "add-dir-header", Bool),
    field("", "one-output", Bool),
    field("", "skip-headers", Bool),
    field("", "skip-log-headers", Bool),
    field("", "log-dir", Text),
    field("", "log-file", Text),
    field("", "log-file-max-size", Text),
    field("", "log-backtrace-at", Text),
    field("", "stderrthreshold", Text),
];
