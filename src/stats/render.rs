//! The series that come from Service ports, in Prometheus's text format.

use std::collections::BTreeSet;
use std::fmt::{Display, Write};
use std::sync::atomic::Ordering::Relaxed;

use super::close_reason::CloseReason;
use super::counter::Counter;
use super::exposition::{LabelledPort, Metric};
use super::features::Features;
use super::node_errors;
use super::port::{CONNECT_BUCKETS, RegisteredPort};
use super::zeros::{self, Zeros};
use crate::model::{DNS_PORT, Family, Protocol, TrafficPolicy};

/// Writes the series of each Service port.
pub fn ports(ports: &[LabelledPort<'_>], features: Features, text: &mut String) {
    traffic(ports, text);
    let ports = zeros::share_out(ports);
    let help = "Service ports whose series of errors appear only with their first event.";
    let lazy = ports.iter().filter(|(_, zeros)| *zeros == Zeros::None);
    Metric::begin(text, "lazy_service_ports", "gauge", help).only_sample(lazy.count());
    errors(&ports, text);
    network_policy(&ports, features, text);

    let help = "Times that traffic got no answer through kube-proxy, was taken, and was then served.";
    let mut fallbacks = Metric::begin(text, "fallbacks_total", "counter", help);
    for (port, zeros) in &ports {
        let shows_zero = *zeros >= Zeros::Errors && features.beside_kube_proxy;
        sample(&mut fallbacks, port, "", port.total(Counter::Fallbacks), shows_zero);
    }
    let help = "Queries on port 53 that stayed unanswered, and were also sent to a second endpoint.";
    let mut hedged = Metric::begin(text, "hedged_queries_total", "counter", help);
    for (port, zeros) in ports.iter().filter(|(port, _)| port.protocol == Protocol::Udp) {
        let is_dns = port.families.iter().any(|family| family.service_port.port == DNS_PORT);
        sample(&mut hedged, port, "", port.total(Counter::HedgedQueries), *zeros >= Zeros::Errors && is_dns);
    }
    close_reasons(&ports, features, text);
    connect_latency(&ports, text);
}

/// Writes a series if it has had an event, or else if it `shows_zero`.
fn sample(metric: &mut Metric<'_>, port: &LabelledPort<'_>, label: impl Display, value: u64, shows_zero: bool) {
    if value > 0 || shows_zero {
        metric.sample("", &port.labels, label, value);
    }
}

/// Writes the series that every port has at all times.
fn traffic(ports: &[LabelledPort<'_>], text: &mut String) {
    for (name, counter, help) in [
        ("connections_total", Counter::Connections, "TCP connections accepted and UDP flows begun."),
        ("spliced_bytes_total", Counter::SplicedBytes, "Bytes relayed without being copied."),
        ("dial_retries_total", Counter::DialRetries, "Dials to a further endpoint for one connection or flow."),
    ] {
        let mut metric = Metric::begin(text, name, "counter", help);
        for port in ports {
            metric.sample("", &port.labels, "", port.total(counter));
        }
    }
    let mut active = Metric::begin(text, "active_connections", "gauge", "Open TCP connections and UDP flows.");
    for port in ports {
        active.sample("", &port.labels, "", port.sum(|stats| stats.active.load(Relaxed)));
    }
    let mut ready = Metric::begin(text, "ready_endpoints", "gauge", "Ready endpoints, in the family that has most.");
    for port in ports {
        let count = |family: &&RegisteredPort| family.service_port.endpoints.iter().filter(|e| e.ready).count() as u64;
        ready.sample("", &port.labels, "", port.families.iter().map(count).max().unwrap_or(0));
    }
    let mut bytes = Metric::begin(text, "bytes_total", "counter", "Payload bytes relayed.");
    for port in ports {
        bytes.sample("", &port.labels, ",direction=\"to_backend\"", port.total(Counter::BytesToBackend));
        bytes.sample("", &port.labels, ",direction=\"to_client\"", port.total(Counter::BytesToClient));
    }
    let mut evicted = Metric::begin(text, "evicted_flows_total", "counter", "UDP flows ended early to make room.");
    for port in ports.iter().filter(|port| port.protocol == Protocol::Udp) {
        evicted.sample("", &port.labels, "", port.total(Counter::EvictedFlows));
    }
}

fn errors(ports: &[(&LabelledPort<'_>, Zeros)], text: &mut String) {
    let refused = "TCP clients turned away before they reached a backend.";
    let dropped = "UDP datagrams that were not relayed.";
    for (name, counters, protocols, help) in [
        ("dial_errors_total", Counter::DIAL_ERRORS, &Protocol::ALL[..], "Dials to an endpoint that failed."),
        ("refused_connections_total", Counter::TURNED_AWAY, &[Protocol::Tcp], refused),
        ("dropped_datagrams_total", Counter::TURNED_AWAY, &[Protocol::Udp], dropped),
    ] {
        let mut metric = Metric::begin(text, name, "counter", help);
        for (port, zeros) in ports.iter().filter(|(port, _)| protocols.contains(&port.protocol)) {
            for counter in counters {
                if let Some(reason) = counter.reason(port.protocol) {
                    let label = format_args!(",reason=\"{reason}\"");
                    sample(&mut metric, port, label, port.total(counter), *zeros >= Zeros::Errors);
                }
            }
        }
    }
}

fn close_reasons(ports: &[(&LabelledPort<'_>, Zeros)], features: Features, text: &mut String) {
    let help = "TCP connections and UDP flows that have ended.";
    let mut closed = Metric::begin(text, "closed_connections_total", "counter", help);
    for (port, zeros) in ports {
        for reason in CloseReason::ALL {
            let can_happen = reason.applies_to(port.protocol)
                && (features.network_policy || !matches!(reason, CloseReason::Denied(_)));
            let label = format_args!(",reason=\"{}\"", reason.name());
            sample(
                &mut closed,
                port,
                label,
                port.sum(|stats| stats.closes(reason)),
                *zeros == Zeros::All && can_happen,
            );
        }
    }
}

fn network_policy(ports: &[(&LabelledPort<'_>, Zeros)], features: Features, text: &mut String) {
    let help = "Connections and datagrams that NetworkPolicy denied. Under audit they were served all the same.";
    let mut denied = Metric::begin(text, "policy_denied_total", "counter", help);
    for (port, zeros) in ports {
        let shows_zero = *zeros >= Zeros::Errors && features.network_policy;
        sample(&mut denied, port, ",direction=\"egress\"", port.total(Counter::DeniedEgress), shows_zero);
        sample(&mut denied, port, ",direction=\"ingress\"", port.total(Counter::DeniedIngress), shows_zero);
    }
    let help = "Dials that should have had their client's address, and had the node's.";
    let mut lost = Metric::begin(text, "client_address_lost_total", "counter", help);
    for (port, zeros) in ports {
        let keeps_addresses = features.network_policy
            || features.preserve_client_ip
            || port.families.iter().any(|family| family.service_port.shows_outsiders());
        sample(&mut lost, port, "", port.total(Counter::AddressLost), *zeros >= Zeros::Errors && keeps_addresses);
    }
}

fn connect_latency(ports: &[(&LabelledPort<'_>, Zeros)], text: &mut String) {
    let help = "Time from accepting a connection until a backend has accepted it, retries included.";
    let mut latency = Metric::begin(text, "connect_duration_seconds", "histogram", help);
    for (port, zeros) in ports.iter().filter(|(port, _)| port.protocol == Protocol::Tcp) {
        let mut buckets = [0; CONNECT_BUCKETS.len() + 1];
        for family in &port.families {
            for (bucket, count) in buckets.iter_mut().zip(family.stats.connects()) {
                *bucket += count;
            }
        }
        let total: u64 = buckets.iter().sum();
        if total == 0 && *zeros < Zeros::All {
            continue;
        }
        let mut below = 0;
        for (bound, count) in CONNECT_BUCKETS.into_iter().zip(buckets) {
            below += count;
            latency.sample("_bucket", &port.labels, format_args!(",le=\"{}\"", bound as f64 / 1e6), below);
        }
        latency.sample("_bucket", &port.labels, ",le=\"+Inf\"", total);
        latency.sample("_sum", &port.labels, "", port.total(Counter::ConnectMicros) as f64 / 1e6);
        latency.sample("_count", &port.labels, "", total);
    }
}

/// Writes the errors of all ports together.
pub fn node_errors(text: &mut String) {
    let help = "Dial errors, refused connections and dropped datagrams of all Services.";
    let mut metric = Metric::begin(text, "node_errors_total", "counter", help);
    for (kind, counters, protocol) in [
        ("dial", Counter::DIAL_ERRORS, Protocol::Tcp),
        ("dial", Counter::DIAL_ERRORS, Protocol::Udp),
        ("refusal", Counter::TURNED_AWAY, Protocol::Tcp),
        ("drop", Counter::TURNED_AWAY, Protocol::Udp),
    ] {
        for counter in counters {
            if let Some(reason) = counter.reason(protocol) {
                let labels = format!(r#"kind="{kind}",protocol="{protocol}",reason="{reason}""#);
                metric.sample("", &labels, "", node_errors::get(counter, protocol));
            }
        }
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
