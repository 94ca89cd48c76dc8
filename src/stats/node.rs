//! Node-wide metrics: kube-proxy's, which dashboards expect, and a few of our own.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, SystemTime};

use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};

use super::endpoint_log;
use crate::model::{Family, InterceptMode};
use crate::sys::process;

const SYNC_DURATION: &str = "kubeproxy_sync_proxy_rules_duration_seconds";
const PROGRAMMING_DURATION: &str = "kubeproxy_network_programming_duration_seconds";
const LAST_SYNC: &str = "kubeproxy_sync_proxy_rules_last_timestamp_seconds";
const LAST_QUEUED: &str = "kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds";
const SERVICE_CHANGES: &str = "kubeproxy_sync_proxy_rules_service_changes_total";
const SERVICES_PENDING: &str = "kubeproxy_sync_proxy_rules_service_changes_pending";
const ENDPOINT_CHANGES: &str = "kubeproxy_sync_proxy_rules_endpoint_changes_total";
const ENDPOINTS_PENDING: &str = "kubeproxy_sync_proxy_rules_endpoint_changes_pending";
const HEALTHZ: &str = "kubeproxy_proxy_healthz_total";
const LIVEZ: &str = "kubeproxy_proxy_livez_total";
const REQUESTS: &str = "rest_client_requests_total";
const REQUEST_DURATION: &str = "rest_client_request_duration_seconds";
const BUILD_INFO: &str = "kube_splice_build_info";
const INTERCEPT_INFO: &str = "kube_splice_intercept_info";
const RULE_FAILURES: &str = "kube_splice_rule_failures_total";
const RULE_REPAIRS: &str = "kube_splice_rule_repairs_total";
const BLOCKING_RULES: &str = "kube_splice_blocking_rules";
const ACTIVE_FALLBACKS: &str = "kube_splice_active_fallbacks";
const STATE_STALE: &str = "kube_splice_state_stale";
const UNSERVED_PORTS: &str = "kube_splice_unserved_service_ports";
const FDS_USED: &str = "kube_splice_files_used";
const FDS_LIMIT: &str = "kube_splice_files_limit";
const SOCKET_MEMORY: &str = "kube_splice_socket_memory_bytes";
const SOCKET_MEMORY_LIMIT: &str = "kube_splice_socket_memory_limit_bytes";
const NETWORK_POLICIES: &str = "kube_splice_network_policies";
const POLICY_PODS: &str = "kube_splice_policy_pods";
const HANDOVERS: &str = "kube_splice_handovers_total";
const KEEPER_CONNECTED: &str = "kube_splice_keeper_connected";
const KEPT_CONNECTIONS: &str = "kube_splice_kept_connections";
const RESTORED_CONNECTIONS: &str = "kube_splice_restored_connections_total";
const START_TIME: &str = "process_start_time_seconds";

/// The codes whose series start at 0. Any other appears with its first request.
const USUAL_API_CODES: [&str; 10] = ["200", "401", "403", "410", "429", "500", "502", "503", "504", NO_CODE];
const NO_CODE: &str = "<error>";

static EXPORTER: OnceLock<Option<PrometheusHandle>> = OnceLock::new();
/// The families that [`intercepting`] has been called for.
static SERVED_FAMILIES: Mutex<BTreeSet<Family>> = Mutex::new(BTreeSet::new());

pub fn install() {
    EXPORTER.get_or_init(|| {
        let doubling: Vec<_> = (0..15).map(|n| 0.001 * f64::from(1 << n)).collect();
        let seconds = (1..60).chain((60..120).step_by(5)).chain((120..=300).step_by(30)).map(f64::from);
        let programming: Vec<_> = [0.25, 0.5].into_iter().chain(seconds).collect();
        let requests = [0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0];
        let mut builder = PrometheusBuilder::new();
        for (name, buckets) in
            [(SYNC_DURATION, &doubling[..]), (PROGRAMMING_DURATION, &programming), (REQUEST_DURATION, &requests)]
        {
            builder = builder.set_buckets_for_metric(Matcher::Full(name.into()), buckets).ok()?;
        }
        let handle = builder.install_recorder().ok()?;
        describe();
        Some(handle)
    });
}

fn describe() {
    describe_histogram!(SYNC_DURATION, "Time to bring listeners and rules in line with a batch of changes.");
    describe_histogram!(PROGRAMMING_DURATION, "Time from a change of a pod or Service until it is in force here.");
    describe_gauge!(LAST_SYNC, "When changes were last put in force.");
    describe_gauge!(LAST_QUEUED, "When changes were last queued.");
    describe_counter!(SERVICE_CHANGES, "Changes of Services received.");
    describe_gauge!(SERVICES_PENDING, "Changes of Services not yet in the routing table.");
    describe_counter!(ENDPOINT_CHANGES, "Changes of EndpointSlices received.");
    describe_gauge!(ENDPOINTS_PENDING, "Changes of EndpointSlices not yet in the routing table.");
    describe_counter!(HEALTHZ, "Answers of /healthz.");
    describe_counter!(LIVEZ, "Answers of /livez.");
    describe_counter!(REQUESTS, "Requests to the API server.");
    describe_histogram!(REQUEST_DURATION, "Time until the API server began to answer.");
    describe_gauge!(BUILD_INFO, "The version of kube-splice.");
    describe_gauge!(INTERCEPT_INFO, "The intercept mode that is in use.");
    describe_counter!(RULE_FAILURES, "Rule updates that failed.");
    describe_counter!(RULE_REPAIRS, "Times that the rules were put back after something else changed them.");
    describe_gauge!(
        BLOCKING_RULES,
        "Other programs' chains and routing rules that are certain to stop Service traffic."
    );
    describe_gauge!(ACTIVE_FALLBACKS, "Clients and whole Service ports that we serve because the kernel did not.");
    describe_gauge!(STATE_STALE, "1 while the saved state is served, as the API server's lists have not come.");
    describe_gauge!(UNSERVED_PORTS, "Service ports that lack a listener, so that an address of theirs is not served.");
    describe_gauge!(FDS_USED, "File descriptors held for listeners, connections, flows and pipes.");
    describe_gauge!(FDS_LIMIT, "File descriptors available for listeners, connections, flows and pipes.");
    describe_gauge!(SOCKET_MEMORY, "Kernel memory held for streams whose readers are behind, and for busy UDP flows.");
    describe_gauge!(SOCKET_MEMORY_LIMIT, "The socket memory above which such streams are reset.");
    describe_gauge!(NETWORK_POLICIES, "NetworkPolicies that the proxy knows. It reads none while the mode is off.");
    describe_gauge!(POLICY_PODS, "Pods that the proxy knows. It reads none while there is no NetworkPolicy.");
    describe_counter!(HANDOVERS, "Handovers between an old and a new process.");
    describe_gauge!(KEEPER_CONNECTED, "Whether a keeper holds copies of the proxy's sockets.");
    describe_gauge!(KEPT_CONNECTIONS, "Open TCP connections of which the keeper has copies.");
    describe_counter!(RESTORED_CONNECTIONS, "TCP connections that an earlier process had left with the keeper.");
    describe_gauge!(START_TIME, "When the process started.");

    gauge!(BUILD_INFO, "version" => env!("CARGO_PKG_VERSION")).set(1);
    gauge!(START_TIME).set(unix_time());
    blocking_rules(0);
    active_fallbacks(0);
    stale(false);
    unserved_ports(0);
    policy_objects(0, 0);
    keeper(false, 0);
    restored_connections(0, 0);
    for name in [SERVICE_CHANGES, ENDPOINT_CHANGES, RULE_FAILURES, RULE_REPAIRS] {
        counter!(name).increment(0);
    }
    for name in [HEALTHZ, LIVEZ] {
        for code in ["200", "503"] {
            counter!(name, "code" => code).increment(0);
        }
    }
    for result in ["received", "given", "failed"] {
        counter!(HANDOVERS, "result" => result).increment(0);
    }
}

/// Does what is due every second. Recorded samples would pile up while nobody scrapes, so they are folded into their
/// buckets.
pub fn upkeep() {
    endpoint_log::write_due_lines();
    if let Some(Some(exporter)) = EXPORTER.get() {
        exporter.run_upkeep();
    }
}

pub(super) fn render() -> String {
    let mut text = EXPORTER.get().and_then(Option::as_ref).map(PrometheusHandle::render).unwrap_or_default();
    if let Ok(usage) = process::usage() {
        for (name, kind, help, value) in [
            ("cpu_seconds_total", "counter", "User and system CPU time.", usage.cpu_seconds),
            ("resident_memory_bytes", "gauge", "Resident memory.", usage.resident_bytes),
            ("virtual_memory_bytes", "gauge", "Virtual memory.", usage.virtual_bytes),
            ("open_fds", "gauge", "Open file descriptors.", usage.open_fds),
            ("max_fds", "gauge", "The limit on open file descriptors.", process::fd_limit() as f64),
        ] {
            let _ =
                writeln!(text, "# HELP process_{name} {help}\n# TYPE process_{name} {kind}\nprocess_{name} {value}");
        }
    }
    text
}

fn unix_time() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// Reports the mode of a family, and starts the series that each served family has before its first event.
pub fn intercepting(mode: InterceptMode, family: Family) {
    gauge!(INTERCEPT_INFO, "way" => mode.name()).set(1);
    let _ = histogram!(PROGRAMMING_DURATION, "ip_family" => family.name());
    SERVED_FAMILIES.lock().unwrap_or_else(PoisonError::into_inner).insert(family);
}

pub(super) fn served_families() -> BTreeSet<Family> {
    SERVED_FAMILIES.lock().unwrap_or_else(PoisonError::into_inner).clone()
}

pub fn no_longer_intercepting(mode: InterceptMode) {
    gauge!(INTERCEPT_INFO, "way" => mode.name()).set(0);
}

pub fn blocking_rules(count: usize) {
    gauge!(BLOCKING_RULES).set(count as f64);
}

pub fn active_fallbacks(count: usize) {
    gauge!(ACTIVE_FALLBACKS).set(count as f64);
}

pub fn stale(is_stale: bool) {
    gauge!(STATE_STALE).set(u8::from(is_stale));
}

pub fn unserved_ports(count: usize) {
    gauge!(UNSERVED_PORTS).set(count as f64);
}

pub fn services_changed(count: usize) {
    counter!(SERVICE_CHANGES).increment(count as u64);
    gauge!(SERVICES_PENDING).increment(count as f64);
}

pub fn slices_changed(count: usize) {
    counter!(ENDPOINT_CHANGES).increment(count as u64);
    gauge!(ENDPOINTS_PENDING).increment(count as f64);
}

pub fn queued(families: &[Family]) {
    gauge!(SERVICES_PENDING).set(0);
    gauge!(ENDPOINTS_PENDING).set(0);
    for family in families {
        gauge!(LAST_QUEUED, "ip_family" => family.name()).set(unix_time());
    }
}

pub fn synced(families: &[Family], took: Duration, triggers: &[(Family, SystemTime)]) {
    for family in families {
        histogram!(SYNC_DURATION, "ip_family" => family.name()).record(took);
        gauge!(LAST_SYNC, "ip_family" => family.name()).set(unix_time());
    }
    for (family, time) in triggers {
        histogram!(PROGRAMMING_DURATION, "ip_family" => family.name()).record(time.elapsed().unwrap_or_default());
    }
}

pub fn health_answered(livez: bool, healthy: bool) {
    counter!(if livez { LIVEZ } else { HEALTHZ }, "code" => if healthy { "200" } else { "503" }).increment(1);
}

/// `code` is `None` when no answer came.
pub fn api_request(host: &str, code: Option<u16>, took: Duration) {
    let requests = |code: String| counter!(REQUESTS, "code" => code, "method" => "GET", "host" => host.to_owned());
    for usual in USUAL_API_CODES {
        requests(usual.to_owned()).increment(0);
    }
    requests(code.map_or_else(|| NO_CODE.to_owned(), |code| code.to_string())).increment(1);
    histogram!(REQUEST_DURATION, "verb" => "GET", "host" => host.to_owned()).record(took);
}

pub fn rules_failed() {
    counter!(RULE_FAILURES).increment(1);
}

pub fn rules_repaired() {
    counter!(RULE_REPAIRS).increment(1);
}

pub fn policy_objects(policies: usize, pods: usize) {
    gauge!(NETWORK_POLICIES).set(policies as f64);
    gauge!(POLICY_PODS).set(pods as f64);
}

pub fn fds(used: usize, limit: usize) {
    gauge!(FDS_USED).set(used as f64);
    gauge!(FDS_LIMIT).set(limit as f64);
}

pub fn socket_memory(used: usize, limit: usize) {
    gauge!(SOCKET_MEMORY).set(used as f64);
    gauge!(SOCKET_MEMORY_LIMIT).set(limit as f64);
}

pub fn keeper(is_connected: bool, kept_connections: usize) {
    gauge!(KEEPER_CONNECTED).set(u8::from(is_connected));
    gauge!(KEPT_CONNECTIONS).set(kept_connections as f64);
}

pub fn restored_connections(resumed: usize, reset: usize) {
    counter!(RESTORED_CONNECTIONS, "result" => "resumed").increment(resumed as u64);
    counter!(RESTORED_CONNECTIONS, "result" => "reset").increment(reset as u64);
}

pub fn handover(result: &'static str) {
    counter!(HANDOVERS, "result" => result).increment(1);
}
