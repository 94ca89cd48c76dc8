//! The Node object.

use serde::Deserialize;

use super::fields::{nullable, parse_cidr, parse_ip};
use super::metadata::Metadata;
use crate::model::Node;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeObject {
    #[serde(deserialize_with = "nullable")]
    pub metadata: Metadata,
    #[serde(deserialize_with = "nullable")]
    spec: Spec,
    #[serde(deserialize_with = "nullable")]
    status: Status,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Spec {
    #[serde(rename = "podCIDR")]
    pod_cidr: Option<String>,
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Option<Vec<String>>,
    #[serde(deserialize_with = "nullable")]
    taints: Vec<Taint>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Taint {
    key: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    #[serde(deserialize_with = "nullable")]
    addresses: Vec<NodeAddress>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct NodeAddress {
    r#type: String,
    address: String,
}

impl NodeObject {
    pub fn into_node(self) -> Node {
        let of_type = |kind| self.status.addresses.iter().filter(move |address| address.r#type == kind);
        let mut all = of_type("InternalIP").chain(of_type("ExternalIP")).filter_map(|a| parse_ip(&a.address));
        let primary = all.next();
        let secondary = primary.and_then(|primary| all.find(|ip| ip.is_ipv4() != primary.is_ipv4()));
        let pod_cidrs = self.spec.pod_cidrs.unwrap_or_else(|| self.spec.pod_cidr.into_iter().collect());
        Node {
            ips: primary.into_iter().chain(secondary).collect(),
            pod_cidrs: pod_cidrs.iter().filter_map(|cidr| parse_cidr(cidr)).collect(),
            zone: self.metadata.label("topology.kubernetes.io/zone").map(str::to_owned),
            leaving: self.metadata.deletion_timestamp.is_some()
                || self.spec.taints.iter().any(|taint| taint.key == "ToBeDeletedByClusterAutoscaler"),
        }
    }
}
