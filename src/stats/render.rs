//! The series that come from Service ports, in Prometheus's text format.

use std::collections::BTreeSet;
use std::fmt::{Display, Write};
use std::sync::atomic::Ordering::Relaxed;

use super::close_reason::CloseReason;
use super::counter::Counter;
use super::port::{CONNECT_BUCKETS, PortStats, RegisteredPort};
use crate::model::{Family, Protocol, TrafficPolicy, label_value};

/// A Service port in all its families, which share one set of labels.
struct LabelledPort<'a> {
    labels: String,
    protocol: Protocol,
    families: Vec<&'a RegisteredPort>,
}

impl LabelledPort<'_> {
    fn sum(&self, value: impl Fn(&PortStats) -> u64) -> u64 {
        self.families.iter().map(|port| value(&port.stats)).sum()
    }

    fn total(&self, counter: Counter) -> u64 {
        self.sum(|stats| stats.get(counter))
    }

    fn ready_endpoints(&self) -> u64 {
        let ready = |port: &&RegisteredPort| port.service_port.endpoints.iter().filter(|e| e.ready).count();
        self.families.iter().map(ready).max().unwrap_or(0) as u64
    }
}

/// Writes the samples of one metric.
struct Metric<'a> {
    name: &'a str,
    text: &'a mut String,
}

impl<'a> Metric<'a> {
    fn begin(text: &'a mut String, name: &'a str, kind: &str, help: &str) -> Self {
        let _ = writeln!(text, "# HELP kube_splice_{name} {help}\n# TYPE kube_splice_{name} {kind}");
        Self { name, text }
    }

    fn sample(&mut self, suffix: &str, port: &LabelledPort<'_>, label: impl Display, value: impl Display) {
        let _ = writeln!(self.text, "kube_splice_{}{suffix}{{{}{label}}} {value}", self.name, port.labels);
    }

    fn each<'p>(
        mut self,
        ports: impl IntoIterator<Item = &'p LabelledPort<'p>>,
        value: impl Fn(&LabelledPort<'_>) -> u64,
    ) {
        for port in ports {
            self.sample("", port, "", value(port));
        }
    }

    /// A series appears with its first event, so that thousands of healthy Services cost nothing here.
    fn sample_if_any(&mut self, port: &LabelledPort<'_>, counter: Counter, label: impl Display) {
        let value = port.total(counter);
        if value > 0 {
            self.sample("", port, label, value);
        }
    }

    fn by_reason<'p>(mut self, ports: impl IntoIterator<Item = &'p LabelledPort<'p>>, counters: &[Counter]) {
        for port in ports {
            for counter in counters {
                if let Some(reason) = counter.reason(port.protocol) {
                    self.sample_if_any(port, *counter, format_args!(",reason=\"{reason}\""));
                }
            }
        }
    }
}

/// Writes the series of each Service port. `ports` must be sorted by key.
pub fn ports(ports: &[RegisteredPort], text: &mut String) {
    let ports = merge_families(ports);
    let of = |protocol| ports.iter().filter(move |port| port.protocol == protocol);
    for (name, counter, help) in [
        ("connections_total", Counter::Connections, "TCP connections accepted and UDP flows begun."),
        ("spliced_bytes_total", Counter::SplicedBytes, "Bytes relayed without being copied."),
        ("dial_retries_total", Counter::DialRetries, "Dials to a further endpoint for one connection or flow."),
    ] {
        Metric::begin(text, name, "counter", help).each(&ports, |port| port.total(counter));
    }
    Metric::begin(text, "active_connections", "gauge", "Open TCP connections and UDP flows.")
        .each(&ports, |port| port.sum(|stats| stats.active.load(Relaxed)));
    Metric::begin(text, "ready_endpoints", "gauge", "Ready endpoints, in the family that has most.")
        .each(&ports, |port| port.ready_endpoints());

    let mut bytes = Metric::begin(text, "bytes_total", "counter", "Payload bytes relayed.");
    for port in &ports {
        bytes.sample("", port, ",direction=\"to_backend\"", port.total(Counter::BytesToBackend));
        bytes.sample("", port, ",direction=\"to_client\"", port.total(Counter::BytesToClient));
    }
    Metric::begin(text, "evicted_flows_total", "counter", "UDP flows ended early to make room.")
        .each(of(Protocol::Udp), |port| port.total(Counter::EvictedFlows));

    Metric::begin(text, "dial_errors_total", "counter", "Dials to an endpoint that failed.")
        .by_reason(&ports, &Counter::DIAL_ERRORS);
    let help = "TCP clients turned away before they reached a backend.";
    Metric::begin(text, "refused_connections_total", "counter", help)
        .by_reason(of(Protocol::Tcp), &Counter::TURNED_AWAY);
    Metric::begin(text, "dropped_datagrams_total", "counter", "UDP datagrams that were not relayed.")
        .by_reason(of(Protocol::Udp), &Counter::TURNED_AWAY);
    let help = "Times that traffic got no answer through kube-proxy, was taken, and was then served.";
    let mut fallbacks = Metric::begin(text, "fallbacks_total", "counter", help);
    for port in &ports {
        fallbacks.sample_if_any(port, Counter::Fallbacks, "");
    }
    let help = "Queries on port 53 that stayed unanswered, and were also sent to a second endpoint.";
    let mut hedged = Metric::begin(text, "hedged_queries_total", "counter", help);
    for port in &ports {
        hedged.sample_if_any(port, Counter::HedgedQueries, "");
    }
    close_reasons(&ports, text);
    network_policy(&ports, text);
    connect_latency(&ports, text);
}

fn close_reasons(ports: &[LabelledPort<'_>], text: &mut String) {
    let help = "TCP connections and UDP flows that have ended.";
    let mut closed = Metric::begin(text, "closed_connections_total", "counter", help);
    for port in ports {
        for reason in CloseReason::ALL {
            let count = port.sum(|stats| stats.closes(reason));
            if count > 0 {
                closed.sample("", port, format_args!(",reason=\"{}\"", reason.name()), count);
            }
        }
    }
}

fn network_policy(ports: &[LabelledPort<'_>], text: &mut String) {
    let help = "Connections and datagrams that NetworkPolicy denied. Under audit they were served all the same.";
    let mut denied = Metric::begin(text, "policy_denied_total", "counter", help);
    for port in ports {
        denied.sample_if_any(port, Counter::DeniedEgress, ",direction=\"egress\"");
        denied.sample_if_any(port, Counter::DeniedIngress, ",direction=\"ingress\"");
    }
    let help = "Dials that should have had their client's address, and had the node's.";
    let mut lost = Metric::begin(text, "client_address_lost_total", "counter", help);
    for port in ports {
        lost.sample_if_any(port, Counter::AddressLost, "");
    }
}

fn connect_latency(ports: &[LabelledPort<'_>], text: &mut String) {
    let help = "Time from accepting a connection until a backend has accepted it, retries included.";
    let mut latency = Metric::begin(text, "connect_duration_seconds", "histogram", help);
    for port in ports {
        let mut buckets = [0; CONNECT_BUCKETS.len() + 1];
        for family in &port.families {
            for (bucket, count) in buckets.iter_mut().zip(family.stats.connects()) {
                *bucket += count;
            }
        }
        let total: u64 = buckets.iter().sum();
        if total == 0 {
            continue;
        }
        let mut below = 0;
        for (bound, count) in CONNECT_BUCKETS.into_iter().zip(buckets) {
            below += count;
            latency.sample("_bucket", port, format_args!(",le=\"{}\"", bound as f64 / 1e6), below);
        }
        latency.sample("_bucket", port, ",le=\"+Inf\"", total);
        latency.sample("_sum", port, "", port.total(Counter::ConnectMicros) as f64 / 1e6);
        latency.sample("_count", port, "", total);
    }
}

/// Writes kube-proxy's gauge of the ports whose Local policy leaves them no endpoint. Each of the `served` families
/// has its series even while they are 0.
pub fn no_local_endpoints(ports: &[RegisteredPort], served: &BTreeSet<Family>, text: &mut String) {
    const NAME: &str = "kubeproxy_sync_proxy_rules_no_local_endpoints_total";
    const HELP: &str = "Service ports with a Local traffic policy and endpoints only on other nodes.";
    let _ = writeln!(text, "# HELP {NAME} {HELP}\n# TYPE {NAME} gauge");
    for family in Family::ALL {
        let mut internal = 0;
        let mut external = 0;
        for RegisteredPort { service_port: port, .. } in ports {
            if port.key.family == family
                && port.has_endpoints(TrafficPolicy::Cluster)
                && !port.has_endpoints(TrafficPolicy::Local)
            {
                internal += usize::from(port.policies.internal == TrafficPolicy::Local);
                external += usize::from(port.policies.external == TrafficPolicy::Local);
            }
        }
        for (policy, count) in [("internal", internal), ("external", external)] {
            if count > 0 || served.contains(&family) {
                let _ = writeln!(text, r#"{NAME}{{traffic_policy="{policy}",ip_family="{family}"}} {count}"#);
            }
        }
    }
}

fn merge_families(ports: &[RegisteredPort]) -> Vec<LabelledPort<'_>> {
    let mut merged: Vec<LabelledPort<'_>> = Vec::new();
    for port in ports {
        let key = &port.service_port.key;
        let labels = format!(
            r#"namespace="{}",service="{}",port="{}",protocol="{}""#,
            label_value(&key.service.namespace),
            label_value(&key.service.name),
            label_value(&port.service_port.label()),
            key.protocol,
        );
        match merged.last_mut() {
            Some(last) if last.labels == labels => last.families.push(port),
            _ => merged.push(LabelledPort { labels, protocol: key.protocol, families: vec![port] }),
        }
    }
    merged
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::model::{Endpoint, ObjectName, Policies, PortKey, ServicePort};

    /// A port with a Local internal policy, whose one endpoint is on another node.
    fn port(family: Family) -> RegisteredPort {
        let service = ObjectName::new("shop", "a\"}\n\\");
        let endpoint = Endpoint::ready_at((family.loopback(), 8080).into(), false);
        let service_port = ServicePort {
            policies: Policies { internal: TrafficPolicy::Local, ..Policies::default() },
            endpoints: vec![endpoint],
            ..ServicePort::bare(PortKey { service, name: "".into(), protocol: Protocol::Tcp, family })
        };
        RegisteredPort { service_port: Arc::new(service_port), stats: Arc::default() }
    }

    #[test]
    fn families_add_up_and_names_stay_text() {
        let both = Family::ALL.map(port);
        for RegisteredPort { stats, .. } in &both {
            stats.count(Counter::Connections);
            stats.count(Counter::DialRefused);
            stats.connected_after(1_000);
        }
        let mut text = String::new();
        ports(&both, &mut text);
        let labels = r#"namespace="shop",service="a\"}\n\\",port="80",protocol="TCP""#;
        for line in [
            format!("kube_splice_connections_total{{{labels}}} 2"),
            format!("kube_splice_ready_endpoints{{{labels}}} 1"),
            format!("kube_splice_dial_errors_total{{{labels},reason=\"refused\"}} 2"),
            format!("kube_splice_connect_duration_seconds_bucket{{{labels},le=\"0.00025\"}} 0"),
            format!("kube_splice_connect_duration_seconds_bucket{{{labels},le=\"0.001\"}} 2"),
        ] {
            assert!(text.lines().any(|found| found == line), "{line} is not in {text}");
        }
        assert!(!text.contains("timeout"));
    }

    #[test]
    fn ports_without_local_endpoints_are_counted_and_a_served_family_has_zeros() {
        let samples = |ports: &[RegisteredPort]| {
            let mut text = String::new();
            no_local_endpoints(ports, &[Family::V4].into(), &mut text);
            text.lines().filter_map(|line| Some(line.split_once('{')?.1.to_owned())).collect::<Vec<_>>()
        };
        let external = r#"traffic_policy="external",ip_family="IPv4"} 0"#;
        assert_eq!(samples(&[]), [r#"traffic_policy="internal",ip_family="IPv4"} 0"#, external]);
        assert_eq!(samples(&[port(Family::V4)]), [r#"traffic_policy="internal",ip_family="IPv4"} 1"#, external]);
    }
}
