//! The settings of kube-proxy 1.25 to 1.34 that have no effect on kube-splice.
//!
//! They are accepted so that a unit file or ConfigMap works unchanged. Their types are checked, and the effective
//! configuration repeats their values.

use serde_json::Number;

use super::field::{AnyField, Definition, Field, flag_only, path};
use super::value::{Count, FeatureGates, FieldType, GoDuration, Int, Period, Unchecked};

type MarkBit = Int<u8, 0, 31>;

fn field<T: FieldType>(definition: Definition) -> Box<dyn AnyField> {
    Box::new(Field::<Option<T>>::new(None, definition))
}

pub fn fields() -> Vec<Box<dyn AnyField>> {
    vec![
        // These tune kube-proxy's API client.
        field::<Number>(path("clientConnection.qps").flag("kube-api-qps")),
        field::<Count>(path("clientConnection.burst").flag("kube-api-burst")),
        field::<String>(path("clientConnection.contentType").flag("kube-api-content-type")),
        field::<String>(path("clientConnection.acceptContentTypes")),
        field::<Period>(path("configSyncPeriod").flag("config-sync-period")),
        // These control SNAT, which a proxy that dials the endpoints itself doesn't need.
        field::<bool>(path("iptables.masqueradeAll").flag("masquerade-all")),
        field::<MarkBit>(path("iptables.masqueradeBit").flag("iptables-masquerade-bit")),
        field::<bool>(path("nftables.masqueradeAll")),
        field::<MarkBit>(path("nftables.masqueradeBit")),
        // These are for IPVS.
        field::<String>(path("ipvs.scheduler").flag("ipvs-scheduler")),
        field::<Vec<String>>(path("ipvs.excludeCIDRs").flag("ipvs-exclude-cidrs")),
        field::<bool>(path("ipvs.strictARP").flag("ipvs-strict-arp")),
        field::<GoDuration>(path("ipvs.tcpTimeout").flag("ipvs-tcp-timeout")),
        field::<GoDuration>(path("ipvs.tcpFinTimeout").flag("ipvs-tcpfin-timeout")),
        // These are for Windows.
        field::<bool>(path("windowsRunAsService")),
        field::<String>(path("winkernel.networkName")),
        field::<String>(path("winkernel.sourceVip")),
        field::<bool>(path("winkernel.enableDSR")),
        field::<String>(path("winkernel.rootHnsEndpointName")),
        field::<bool>(path("winkernel.forwardHealthCheckVip")),
        // All Kubernetes components have these.
        field::<FeatureGates>(path("featureGates").flag("feature-gates")),
        field::<bool>(path("enableProfiling").flag("profiling")),
        field::<String>(path("showHiddenMetricsForVersion").flag("show-hidden-metrics-for-version")),
        field::<String>(flag_only("boot-id-file")),
        field::<String>(flag_only("machine-id-file")),
        // These are for klog. A flag whose form differs from that of its field is listed apart from the field.
        field::<Unchecked>(path("logging.flushFrequency")),
        field::<Unchecked>(path("logging.vmodule")),
        field::<bool>(path("logging.options.text.splitStream").flag("log-text-split-stream").beats_file()),
        field::<Unchecked>(path("logging.options.text.infoBufferSize").flag("log-text-info-buffer-size").beats_file()),
        field::<bool>(path("logging.options.json.splitStream").flag("log-json-split-stream").beats_file()),
        field::<Unchecked>(path("logging.options.json.infoBufferSize").flag("log-json-info-buffer-size").beats_file()),
        field::<GoDuration>(flag_only("log-flush-frequency")),
        field::<String>(flag_only("vmodule")),
        field::<bool>(flag_only("logtostderr")),
        field::<bool>(flag_only("alsologtostderr")),
        field::<bool>(flag_only("add-dir-header")),
        field::<bool>(flag_only("one-output")),
        field::<bool>(flag_only("skip-headers")),
        field::<bool>(flag_only("skip-log-headers")),
        field::<String>(flag_only("log-dir")),
        field::<String>(flag_only("log-file")),
        field::<String>(flag_only("log-file-max-size")),
        field::<String>(flag_only("log-backtrace-at")),
        field::<String>(flag_only("stderrthreshold")),
    ]
}
