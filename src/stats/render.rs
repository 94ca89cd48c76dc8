//! The per-Service series in Prometheus's text format.

use std::fmt::{Display, Write};
use std::sync::atomic::Ordering::Relaxed;

use super::Counter::{self, *};
use super::port::CONNECT_BUCKETS;
use super::{PortStats, Ports};
use crate::model::Protocol;

/// One set of labels: a Service port in all its families.
struct Row<'a> {
    labels: String,
    protocol: Protocol,
    families: Vec<&'a PortStats>,
}

impl Row<'_> {
    fn sum(&self, value: impl Fn(&PortStats) -> u64) -> u64 {
        self.families.iter().map(|stats| value(stats)).sum()
    }
}

struct Metric<'a> {
    name: &'a str,
    text: &'a mut String,
}

impl<'a> Metric<'a> {
    fn begin(text: &'a mut String, name: &'a str, kind: &str, help: &str) -> Self {
        let _ = writeln!(text, "# HELP kube_splice_{name} {help}\n# TYPE kube_splice_{name} {kind}");
        Self { name, text }
    }

    fn sample(&mut self, suffix: &str, row: &Row<'_>, label: impl Display, value: impl Display) {
        let _ = writeln!(self.text, "kube_splice_{}{suffix}{{{}{label}}} {value}", self.name, row.labels);
    }

    fn each(mut self, rows: &[Row<'_>], value: impl Fn(&Row<'_>) -> u64) {
        rows.iter().for_each(|row| self.sample("", row, "", value(row)));
    }

    /// A series appears with its first event, so that thousands of healthy Services cost nothing here.
    fn by_reason<'r>(mut self, rows: impl Iterator<Item = &'r Row<'r>>, counters: &[Counter], reasons: &[&str]) {
        for row in rows {
            for (counter, reason) in counters.iter().zip(reasons) {
                let value = row.sum(|stats| stats.get(*counter));
                if value > 0 {
                    self.sample("", row, format_args!(",reason=\"{reason}\""), value);
                }
            }
        }
    }
}

pub fn ports(ports: &Ports, text: &mut String) {
    let rows = rows(ports);
    let of = |protocol| rows.iter().filter(move |row| row.protocol == protocol);
    for (name, counter, help) in [
        ("connections_total", Connections, "TCP connections accepted and UDP flows begun."),
        ("spliced_bytes_total", SplicedBytes, "Bytes relayed without being copied."),
        ("dial_retries_total", DialRetries, "Dials to a further endpoint for one connection or flow."),
    ] {
        Metric::begin(text, name, "counter", help).each(&rows, |row| row.sum(|stats| stats.get(counter)));
    }
    Metric::begin(text, "active_connections", "gauge", "Open TCP connections and UDP flows.")
        .each(&rows, |row| row.sum(|stats| stats.active.load(Relaxed)));
    Metric::begin(text, "ready_endpoints", "gauge", "Ready endpoints, in the family that has most.")
        .each(&rows, |row| row.families.iter().map(|stats| stats.ready_endpoints.load(Relaxed)).max().unwrap_or(0));

    let mut bytes = Metric::begin(text, "bytes_total", "counter", "Payload bytes relayed.");
    for row in &rows {
        bytes.sample("", row, ",direction=\"to_backend\"", row.sum(|stats| stats.get(BytesToBackend)));
        bytes.sample("", row, ",direction=\"to_client\"", row.sum(|stats| stats.get(BytesToClient)));
    }
    let mut evicted = Metric::begin(text, "evicted_flows_total", "counter", "UDP flows ended early to make room.");
    of(Protocol::Udp).for_each(|row| evicted.sample("", row, "", row.sum(|stats| stats.get(EvictedFlows))));

    let reasons = ["refused", "unreachable", "timeout", "loop", "local"];
    Metric::begin(text, "dial_errors_total", "counter", "Dials to an endpoint that failed.").by_reason(
        rows.iter(),
        &Counter::DIAL_ERRORS,
        &reasons,
    );
    let reasons = |undeliverable| ["no_endpoints", "overload", "not_allowed", undeliverable, "queue_full"];
    Metric::begin(
        text,
        "refused_connections_total",
        "counter",
        "TCP clients turned away before they reached a backend.",
    )
    .by_reason(of(Protocol::Tcp), &Counter::TURNED_AWAY, &reasons("dial_failed"));
    Metric::begin(text, "dropped_datagrams_total", "counter", "UDP datagrams that were not relayed.").by_reason(
        of(Protocol::Udp),
        &Counter::TURNED_AWAY,
        &reasons("send_failed"),
    );

    let help = "Time from accepting a connection until a backend has accepted it, retries included.";
    let mut latency = Metric::begin(text, "connect_duration_seconds", "histogram", help);
    for row in &rows {
        let mut buckets = [0; CONNECT_BUCKETS.len() + 1];
        for stats in &row.families {
            buckets.iter_mut().zip(stats.connects()).for_each(|(bucket, count)| *bucket += count);
        }
        let (total, mut below) = (buckets.iter().sum::<u64>(), 0);
        if total == 0 {
            continue;
        }
        for (bound, count) in CONNECT_BUCKETS.into_iter().zip(buckets) {
            below += count;
            latency.sample("_bucket", row, format_args!(",le=\"{}\"", bound as f64 / 1e6), below);
        }
        latency.sample("_bucket", row, ",le=\"+Inf\"", total);
        latency.sample("_sum", row, "", row.sum(|stats| stats.get(ConnectMicros)) as f64 / 1e6);
        latency.sample("_count", row, "", total);
    }
}

fn rows(ports: &Ports) -> Vec<Row<'_>> {
    let mut rows: Vec<Row<'_>> = Vec::new();
    for (key, (port, stats)) in ports {
        let [namespace, service, port] = [&key.service.namespace, &key.service.name, port].map(|text| escaped(text));
        let protocol = key.protocol;
        let labels = format!(r#"namespace="{namespace}",service="{service}",port="{port}",protocol="{protocol}""#);
        match rows.last_mut() {
            Some(row) if row.labels == labels => row.families.push(stats),
            _ => rows.push(Row { labels, protocol, families: vec![stats] }),
        }
    }
    rows
}

fn escaped(label: &str) -> String {
    label.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n")
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::model::{Family, ObjectName, PortKey};

    #[test]
    fn families_add_up_and_names_stay_text() {
        let port = |family| {
            let stats = Arc::new(PortStats::default());
            stats.count(Connections);
            stats.count(DialRefused);
            stats.connected_after(1_000);
            let service = ObjectName::new("shop", "a\"}\n\\");
            (PortKey { service, name: "".into(), protocol: Protocol::Tcp, family }, ("80".into(), stats))
        };
        let mut text = String::new();
        ports(&Family::ALL.map(port).into(), &mut text);
        let labels = r#"namespace="shop",service="a\"}\n\\",port="80",protocol="TCP""#;
        for line in [
            format!("kube_splice_connections_total{{{labels}}} 2"),
            format!("kube_splice_dial_errors_total{{{labels},reason=\"refused\"}} 2"),
            format!("kube_splice_connect_duration_seconds_bucket{{{labels},le=\"0.00025\"}} 0"),
            format!("kube_splice_connect_duration_seconds_bucket{{{labels},le=\"0.001\"}} 2"),
        ] {
            assert!(text.lines().any(|found| found == line), "{line} is not in {text}");
        }
        assert!(!text.contains("timeout"));
    }
}
