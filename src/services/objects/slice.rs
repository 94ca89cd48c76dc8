//! The EndpointSlice object.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use serde::Deserialize;

use super::{Metadata, nullable, parse_ip, parse_port, parse_protocol, parse_time};
use crate::model::{Family, ObjectName, PortKey, Protocol};
use crate::services::Entry;

#[derive(Clone, Debug, PartialEq)]
pub struct Slice {
    pub service: ObjectName,
    pub family: Family,
    /// Sorted, as a Service with thousands of ports looks each of them up.
    ports: Box<[(Arc<str>, Protocol, u16)]>,
    pub endpoints: Box<[SliceEndpoint]>,
    /// When the change that led to this version was made.
    pub triggered: Option<SystemTime>,
    /// What was skipped, and why.
    pub notices: Vec<String>,
}

impl Slice {
    /// The port that its endpoints have for this Service port.
    pub fn port_for(&self, key: &PortKey) -> Option<u16> {
        let wanted = (&key.name, key.protocol);
        let index = self.ports.partition_point(|(name, protocol, _)| (name, *protocol) < wanted);
        let (name, protocol, number) = self.ports.get(index)?;
        (self.family == key.family && (name, *protocol) == wanted).then_some(*number)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct SliceEndpoint {
    pub ip: IpAddr,
    pub local: bool,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    /// Whether its node hints name this node, if it has any.
    pub hinted_here: Option<bool>,
    pub hinted_zones: Box<[Box<str>]>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SliceObject {
    #[serde(deserialize_with = "nullable")]
    pub metadata: Metadata,
    #[serde(deserialize_with = "nullable")]
    address_type: String,
    #[serde(deserialize_with = "nullable")]
    ports: Vec<Port>,
    #[serde(deserialize_with = "nullable")]
    endpoints: Vec<Endpoint>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Port {
    name: Option<String>,
    protocol: Option<String>,
    port: Option<i64>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Endpoint {
    #[serde(deserialize_with = "nullable")]
    addresses: Vec<String>,
    #[serde(deserialize_with = "nullable")]
    conditions: Conditions,
    node_name: Option<String>,
    #[serde(deserialize_with = "nullable")]
    hints: Hints,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Conditions {
    ready: Option<bool>,
    serving: Option<bool>,
    terminating: Option<bool>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Hints {
    #[serde(deserialize_with = "nullable")]
    for_zones: Vec<Hint>,
    #[serde(deserialize_with = "nullable")]
    for_nodes: Vec<Hint>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Hint {
    name: String,
}

impl SliceObject {
    pub fn into_entry(self, node_name: &str) -> Entry<Slice> {
        let service = match self.metadata.label("kubernetes.io/service-name") {
            Some(name) if !name.is_empty() && !self.metadata.is_hidden() => {
                ObjectName { name: name.into(), ..self.metadata.object_name() }
            }
            _ => return Entry::Absent,
        };
        let Some(family) = Family::ALL.into_iter().find(|family| family.name() == self.address_type) else {
            return Entry::Invalid(format!("addressType {:?} can't be proxied; use IPv4 or IPv6", self.address_type));
        };
        // The API server gives a port without a name the empty one; files get the same default.
        let ports = self.ports.iter().filter_map(|port| {
            let name = port.name.as_deref().unwrap_or_default().into();
            Some((name, parse_protocol(port.protocol.as_deref())?, parse_port(port.port?)?))
        });
        let mut ports: Box<[_]> = ports.collect();
        ports.sort();
        let mut notices = Vec::new();
        let endpoints = self.endpoints.into_iter().filter_map(|endpoint| {
            let address = endpoint.addresses.first().map_or("", String::as_str);
            let Some(ip) = parse_ip(address).filter(|ip| Family::of(*ip) == family) else {
                notices.push(format!("endpoint {address:?} is skipped: it is not the {family} address of a host"));
                return None;
            };
            let Hints { for_zones, for_nodes } = endpoint.hints;
            Some(SliceEndpoint {
                ip,
                local: endpoint.node_name.as_deref() == Some(node_name),
                ready: endpoint.conditions.ready.unwrap_or(true),
                serving: endpoint.conditions.serving.unwrap_or(true),
                terminating: endpoint.conditions.terminating.unwrap_or(false),
                hinted_here: (!for_nodes.is_empty()).then(|| for_nodes.iter().any(|hint| hint.name == node_name)),
                hinted_zones: for_zones.into_iter().map(|hint| hint.name.into()).collect(),
            })
        });
        let triggered = parse_time(self.metadata.annotation("endpoints.kubernetes.io/last-change-trigger-time"));
        Entry::Present(Slice {
            service,
            family,
            ports,
            endpoints: endpoints.collect(),
            triggered: triggered.and_then(|time| time.try_into().ok()),
            notices,
        })
    }
}
