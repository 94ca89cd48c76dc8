//! Prometheus's text format, for the series that stay outside the exporter.

use std::fmt::{Display, Write};

use super::counter::Counter;
use super::port::{PortStats, RegisteredPort};
use crate::model::{Protocol, label_value};

/// A Service port in all its families, which share one set of labels.
pub struct LabelledPort<'a> {
    pub labels: String,
    pub protocol: Protocol,
    pub families: Vec<&'a RegisteredPort>,
}

impl LabelledPort<'_> {
    pub fn sum(&self, value: impl Fn(&PortStats) -> u64) -> u64 {
        self.families.iter().map(|port| value(&port.stats)).sum()
    }

    pub fn total(&self, counter: Counter) -> u64 {
        self.sum(|stats| stats.get(counter))
    }
}

/// `ports` must be sorted by key.
pub fn merge_families(ports: &[RegisteredPort]) -> Vec<LabelledPort<'_>> {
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

/// Writes the samples of one metric.
pub struct Metric<'a> {
    name: &'a str,
    text: &'a mut String,
}

impl<'a> Metric<'a> {
    pub fn begin(text: &'a mut String, name: &'a str, kind: &str, help: &str) -> Self {
        let _ = writeln!(text, "# HELP kube_splice_{name} {help}\n# TYPE kube_splice_{name} {kind}");
        Self { name, text }
    }

    /// `more_labels` is empty, or begins with a comma.
    pub fn sample(&mut self, suffix: &str, labels: &str, more_labels: impl Display, value: impl Display) {
        let _ = writeln!(self.text, "kube_splice_{}{suffix}{{{labels}{more_labels}}} {value}", self.name);
    }

    /// Writes the one sample of a metric that has no labels.
    pub fn only_sample(self, value: usize) {
        let _ = writeln!(self.text, "kube_splice_{} {value}", self.name);
    }
}
