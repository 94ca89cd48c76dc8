//! The Pod object.

use std::net::IpAddr;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::namespace::readable_labels;
use super::reading::{PolicyInput, Reading};
use crate::policy::labels::Labels;
use crate::policy::pod::{NamedPort, Pod};
use crate::services::objects::fields::{Integer, items, nullable, parse_ip, parse_port, parse_protocol, parse_time};
use crate::services::objects::{Metadata, name_of};
use crate::services::{Entry, InvalidCause};

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct PodObject {
    #[serde(deserialize_with = "nullable")]
    metadata: Metadata<IgnoredAny>,
    #[serde(deserialize_with = "nullable")]
    spec: Spec,
    #[serde(deserialize_with = "nullable")]
    status: Status,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: Option<String>,
    #[serde(deserialize_with = "nullable")]
    host_network: bool,
    #[serde(deserialize_with = "nullable")]
    containers: Vec<Container>,
    #[serde(deserialize_with = "nullable")]
    init_containers: Vec<Container>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    restart_policy: Option<String>,
    #[serde(deserialize_with = "nullable")]
    ports: Vec<ContainerPort>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerPort {
    #[serde(deserialize_with = "nullable")]
    name: String,
    #[serde(deserialize_with = "nullable")]
    protocol: String,
    #[serde(deserialize_with = "nullable")]
    container_port: Integer,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    #[serde(deserialize_with = "nullable")]
    phase: String,
    #[serde(rename = "podIP", deserialize_with = "nullable")]
    pod_ip: String,
    #[serde(rename = "podIPs", deserialize_with = "nullable")]
    pod_ips: Vec<PodIp>,
}

#[derive(Debug, Deserialize)]
struct PodIp {
    ip: String,
}

impl PolicyInput for PodObject {
    type Compact = Arc<Pod>;

    fn metadata(&self) -> &Metadata<IgnoredAny> {
        &self.metadata
    }

    fn read(self, node_name: &str) -> Result<Entry<Reading<Arc<Pod>>>, InvalidCause> {
        let Self { metadata, spec, status } = self;
        if matches!(status.phase.as_str(), "Succeeded" | "Failed") {
            return Ok(Entry::Absent);
        }
        let pod = Pod {
            name: metadata.object_name(),
            labels: Labels::new(metadata.labels()),
            ips: status.ips()?,
            is_local: spec.node_name.as_deref() == Some(node_name),
            has_host_network: spec.host_network,
            is_terminating: metadata.deletion_timestamp.is_some(),
            created: parse_time(metadata.creation_timestamp.as_deref()).map_or(0, jiff::Timestamp::as_second),
            named_ports: spec.named_ports(),
        };
        Ok(Entry::Present(Reading::flawless(pod.into())))
    }

    /// Without its Pod, an address would pass for one that no policy selects.
    fn stand_in(object: &Value, node_name: &str) -> Arc<Pod> {
        let status = &object["status"];
        let listed = items(&status["podIPs"]).iter().map(|entry| entry.get("ip").unwrap_or(entry));
        let ips = listed.chain([&status["podIP"]]).filter_map(|ip| parse_ip(ip.as_str()?));
        Arc::new(Pod {
            name: name_of(object),
            labels: readable_labels(object),
            ips: distinct(ips.collect()),
            is_local: object["spec"]["nodeName"] == node_name,
            has_host_network: object["spec"]["hostNetwork"] == true,
            is_terminating: false,
            created: 0,
            named_ports: Box::default(),
        })
    }
}

fn distinct(mut ips: Vec<IpAddr>) -> Box<[IpAddr]> {
    ips.sort();
    ips.dedup();
    ips.into()
}

impl Status {
    fn ips(self) -> Result<Box<[IpAddr]>, InvalidCause> {
        let mut texts: Vec<_> = self.pod_ips.into_iter().map(|entry| entry.ip).collect();
        if texts.is_empty() && !self.pod_ip.is_empty() {
            texts.push(self.pod_ip);
        }
        let ips: Result<_, _> =
            texts.into_iter().map(|text| parse_ip(&text).ok_or(InvalidCause::PodIp(text))).collect();
        ips.map(distinct)
    }
}

impl Spec {
    fn named_ports(self) -> Box<[NamedPort]> {
        // An init container that restarts is a sidecar, and runs for as long as the others.
        let sidecars = self.init_containers.into_iter().filter(|init| init.restart_policy.as_deref() == Some("Always"));
        let ports = self.containers.into_iter().chain(sidecars).flat_map(|container| container.ports);
        let read = |ContainerPort { name, protocol, container_port }| {
            Some(NamedPort {
                name: name.into(),
                protocol: parse_protocol(&protocol)?,
                port: parse_port(container_port)?,
            })
        };
        ports.filter(|port| !port.name.is_empty()).filter_map(read).collect()
    }
}
