//! The query and the report of `connections`, and those of `top`'s view by client.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub use crate::connections::Line;
use crate::model::{ObjectName, usual};

/// A list of this length takes the proxy about 30 MiB, for a moment.
pub const MAX_LISTED: u32 = 50_000;

#[derive(Debug, Serialize, Deserialize)]
pub struct ConnectionsQuery {
    pub namespace: Option<String>,
    pub service: Option<String>,
    pub client: Option<ClientFilter>,
    pub limit: u32,
}

/// The name of an object. Without a namespace it means that name in any.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NameFilter {
    pub namespace: Option<String>,
    pub name: String,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("write a name as shop/web, or as web for that name in any namespace")]
pub struct InvalidName;

impl FromStr for NameFilter {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (namespace, name) = text.split_once('/').map_or((None, text), |(namespace, name)| (Some(namespace), name));
        let is_name = |part: &str| {
            !part.is_empty() && part.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'))
        };
        // A mistyped address would otherwise pass for a name, and match nothing.
        let is_like_address = text.contains('.') && !text.contains(|character: char| character.is_ascii_lowercase());
        if !is_name(name) || !namespace.is_none_or(is_name) || is_like_address {
            return Err(InvalidName);
        }
        Ok(Self { namespace: namespace.map(Into::into), name: name.into() })
    }
}

impl NameFilter {
    pub fn matches(&self, object: &ObjectName) -> bool {
        *object.name == self.name && self.namespace.as_deref().is_none_or(|namespace| namespace == &*object.namespace)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ClientFilter {
    Net(IpNet),
    Socket(SocketAddr),
    Pod(NameFilter),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "write an address as 10.244.1.5 or 10.244.1.5:41000, a range as 10.244.1.0/24, or a Pod as shop/web-0 or web-0"
)]
pub struct InvalidClientFilter;

impl FromStr for ClientFilter {
    type Err = InvalidClientFilter;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Ok(ip) = text.parse::<IpAddr>() {
            Ok(Self::Net(ip.to_canonical().into()))
        } else if let Ok(address) = text.parse::<SocketAddr>() {
            Ok(Self::Socket((address.ip().to_canonical(), address.port()).into()))
        } else if let Ok(net) = text.parse() {
            Ok(Self::Net(net))
        } else {
            text.parse().map(Self::Pod).map_err(|_| InvalidClientFilter)
        }
    }
}

/// Its names have underscores, as those of the connection log do.
#[derive(Debug, Serialize, Deserialize)]
pub struct ConnectionList {
    pub node: String,
    /// The list then leaves out the connections that stay in the kernel.
    #[serde(default, skip_serializing_if = "usual::is_default")]
    pub beside_kube_proxy: bool,
    /// The proxy knows no address of the Pod that was asked for, so an empty list proves nothing.
    #[serde(default, skip_serializing_if = "usual::is_default")]
    pub unknown_pod: bool,
    /// How many match, including those beyond the limit.
    pub total: u64,
    pub truncated: bool,
    pub connections: Vec<Line>,
}

/// Which connections a report by client counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Counted {
    Open,
    /// This adds those that have ended since the first of a series of such queries, which is what gives rates.
    OpenAndEnded,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_is_an_address_a_range_or_a_pod() {
        let net = |text: &str| ClientFilter::Net(text.parse().unwrap());
        let pod = |namespace: Option<&str>, name: &str| {
            ClientFilter::Pod(NameFilter { namespace: namespace.map(Into::into), name: name.into() })
        };
        for (text, expected) in [
            ("10.0.0.1", net("10.0.0.1/32")),
            ("::ffff:10.0.0.1", net("10.0.0.1/32")),
            ("fd00::/64", net("fd00::/64")),
            ("[fd00::1]:80", ClientFilter::Socket("[fd00::1]:80".parse().unwrap())),
            ("shop/web-0", pod(Some("shop"), "web-0")),
            ("etcd-10.0.0.1", pod(None, "etcd-10.0.0.1")),
        ] {
            assert_eq!(text.parse(), Ok(expected));
        }
        for text in ["", "/", "a/", "/a", "a/b/c", "10.0.0.256", "10.0.0.0/33", "10.0.0", "fd00::/129", "Web", "a b"] {
            assert_eq!(text.parse::<ClientFilter>(), Err(InvalidClientFilter), "{text:?}");
        }
    }
}
