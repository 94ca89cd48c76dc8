//! The EndpointSlice object.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::fields::{Integer, nullable, parse_ip, parse_port, parse_protocol, parse_time};
use super::metadata::{Metadata, SERVICE_NAME_LABEL};
use crate::model::{Family, MAX_POD_NAME_BYTES, ObjectName, PortKey, Protocol, usual};
use crate::services::entry::{Entry, InvalidCause};
use crate::services::notice::Notice;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Slice {
    pub service: ObjectName,
    pub family: Family,
    /// The ports are sorted, as a Service with thousands of ports looks each of them up.
    ports: Box<[(Arc<str>, Protocol, u16)]>,
    pub endpoints: Box<[SliceEndpoint]>,
    /// The time of the change that led to this version.
    #[serde(skip)]
    pub triggered: Option<SystemTime>,
    /// The endpoints that were skipped, and why.
    #[serde(skip)]
    pub notices: Vec<Notice>,
}

impl Slice {
    /// The port that its endpoints have for this Service port.
    pub fn port_for(&self, key: &PortKey) -> Option<u16> {
        let wanted = (&key.name, key.protocol);
        let index = self.ports.partition_point(|(name, protocol, _)| (name, *protocol) < wanted);
        let (name, protocol, number) = self.ports.get(index)?;
        if self.family == key.family && (name, *protocol) == wanted { Some(*number) } else { None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SliceEndpoint {
    pub ip: IpAddr,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<Arc<str>>,
    #[serde(default, skip_serializing_if = "usual::is_default")]
    pub local: bool,
    #[serde(default = "usual::yes", skip_serializing_if = "usual::is_true")]
    pub has_node: bool,
    #[serde(default = "usual::yes", skip_serializing_if = "usual::is_true")]
    pub ready: bool,
    #[serde(default = "usual::yes", skip_serializing_if = "usual::is_true")]
    pub serving: bool,
    #[serde(default, skip_serializing_if = "usual::is_default")]
    pub terminating: bool,
    /// Whether its node hints name this node, if it has any.
    #[serde(default, skip_serializing_if = "usual::is_default")]
    pub hinted_here: Option<bool>,
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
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
    ports: Vec<PortObject>,
    #[serde(deserialize_with = "nullable")]
    endpoints: Vec<EndpointObject>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct PortObject {
    name: Option<String>,
    protocol: Option<String>,
    port: Option<Integer>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct EndpointObject {
    #[serde(deserialize_with = "nullable")]
    addresses: Vec<String>,
    #[serde(deserialize_with = "nullable")]
    conditions: Conditions,
    node_name: Option<String>,
    #[serde(deserialize_with = "nullable")]
    hints: Hints,
    /// Traffic does not depend on it, so a manifest may have anything here.
    target_ref: Value,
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
        let service = match self.metadata.label(SERVICE_NAME_LABEL) {
            Some(name) if !name.is_empty() && !self.metadata.is_hidden() => {
                ObjectName { name: name.into(), ..self.metadata.object_name() }
            }
            _ => return Entry::Absent,
        };
        let Some(family) = Family::ALL.into_iter().find(|family| family.name() == self.address_type) else {
            return Entry::invalid(InvalidCause::AddressType(self.address_type));
        };
        // The API server gives a port without a name the empty one; files get the same default.
        let ports = self.ports.iter().filter_map(|port| {
            let name = port.name.as_deref().unwrap_or_default().into();
            Some((name, parse_protocol(port.protocol.as_deref().unwrap_or_default())?, parse_port(port.port?)?))
        });
        let mut ports: Box<[_]> = ports.collect();
        ports.sort();
        let mut notices = Vec::new();
        let mut endpoints = Vec::with_capacity(self.endpoints.len());
        for endpoint in self.endpoints {
            let address = endpoint.addresses.first().map_or("", String::as_str);
            match parse_ip(address) {
                Some(ip) if Family::of(ip) == family => {
                    endpoints.push(endpoint.compact(ip, &service.namespace, node_name))
                }
                _ => notices.push(Notice::UnusableEndpoint { address: address.into(), family }),
            }
        }
        let triggered = parse_time(self.metadata.annotation("endpoints.kubernetes.io/last-change-trigger-time"));
        Entry::Present(Slice {
            service,
            family,
            ports,
            endpoints: endpoints.into(),
            triggered: triggered.map(Into::into),
            notices,
        })
    }
}

impl EndpointObject {
    fn compact(self, ip: IpAddr, namespace: &str, node_name: &str) -> SliceEndpoint {
        let Hints { for_zones, for_nodes } = self.hints;
        let names_this_node = for_nodes.iter().any(|hint| hint.name == node_name);
        SliceEndpoint {
            ip,
            pod: pod_name(&self.target_ref, namespace),
            local: self.node_name.as_deref() == Some(node_name),
            has_node: self.node_name.as_deref().is_some_and(|name| !name.is_empty()),
            ready: self.conditions.ready.unwrap_or(true),
            serving: self.conditions.serving.unwrap_or(true),
            terminating: self.conditions.terminating.unwrap_or(false),
            hinted_here: if for_nodes.is_empty() { None } else { Some(names_this_node) },
            hinted_zones: for_zones.into_iter().map(|hint| hint.name.into()).collect(),
        }
    }
}

/// A text that is too long to be a Pod's name is left out, as every endpoint keeps its own.
fn pod_name(target_ref: &Value, own_namespace: &str) -> Option<Arc<str>> {
    let field = |key| target_ref[key].as_str().filter(|text: &&str| !text.is_empty());
    if field("kind") != Some("Pod") {
        return None;
    }
    let name = field("name")?;
    let text = match field("namespace") {
        Some(namespace) if namespace != own_namespace => format!("{namespace}/{name}"),
        _ => name.to_owned(),
    };
    (text.len() <= MAX_POD_NAME_BYTES).then(|| text.into())
}
