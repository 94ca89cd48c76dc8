//! The few fields of the API's objects that a proxy reads, and their compact, checked forms.
//!
//! k8s-openapi's types hold every field of every object, which would cost several times our whole memory.

mod node;
mod service;
mod slice;

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Deserializer};

pub use node::NodeObject;
pub use service::{Service, ServiceObject};
pub use slice::{Slice, SliceEndpoint, SliceObject};

use crate::model::{ObjectName, Protocol, unpad_numbers};

/// An object with this label belongs to another proxy, whatever the value.
pub const PROXY_NAME_LABEL: &str = "service.kubernetes.io/service-proxy-name";
pub const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    #[serde(deserialize_with = "nullable")]
    pub name: String,
    #[serde(deserialize_with = "nullable")]
    pub namespace: String,
    #[serde(deserialize_with = "nullable")]
    pub resource_version: String,
    creation_timestamp: Option<String>,
    deletion_timestamp: Option<String>,
    #[serde(deserialize_with = "nullable")]
    labels: BTreeMap<String, Option<String>>,
    #[serde(deserialize_with = "nullable")]
    annotations: BTreeMap<String, Option<String>>,
}

impl Metadata {
    pub fn object_name(&self) -> ObjectName {
        ObjectName::new(if self.namespace.is_empty() { "default" } else { &self.namespace }, &self.name)
    }

    fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key)?.as_deref()
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key)?.as_deref()
    }

    fn is_hidden(&self) -> bool {
        [PROXY_NAME_LABEL, HEADLESS_LABEL].iter().any(|label| self.labels.contains_key(*label))
    }
}

/// The API writes `null` for empty lists, and people leave YAML keys without a value.
fn nullable<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(deserializer: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

/// An address that one host can have.
fn parse_ip(text: &str) -> Option<IpAddr> {
    let ip = without_leading_zeros(text).parse::<IpAddr>().ok()?.to_canonical();
    (!ip.is_unspecified() && !ip.is_multicast()).then_some(ip)
}

/// The API server has long accepted `010.0.0.1`, and reads it as decimal.
fn without_leading_zeros(text: &str) -> String {
    let text = text.trim();
    if text.contains(':') { text.to_owned() } else { unpad_numbers(text, &['.']) }
}

fn parse_protocol(text: Option<&str>) -> Option<Protocol> {
    match text {
        None | Some("" | "TCP") => Some(Protocol::Tcp),
        Some("UDP") => Some(Protocol::Udp),
        Some(_) => None,
    }
}

fn parse_port(number: i64) -> Option<u16> {
    u16::try_from(number).ok().filter(|port| *port != 0)
}

fn parse_time(text: Option<&str>) -> Option<jiff::Timestamp> {
    text?.parse().ok()
}
