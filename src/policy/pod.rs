//! What NetworkPolicy needs to know of a Pod.

use std::net::IpAddr;

use super::labels::Labels;
use crate::model::{ObjectName, Protocol};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pod {
    pub name: ObjectName,
    pub labels: Labels,
    /// This is empty until the kubelet has reported an address, which may be after the containers have started.
    pub ips: Box<[IpAddr]>,
    /// The Pod is bound to this node.
    pub is_local: bool,
    /// The Pod has its node's addresses. No policy selects it, and no selector of a peer matches it.
    pub has_host_network: bool,
    pub is_terminating: bool,
    /// The `creationTimestamp`, in seconds since 1970.
    pub created: i64,
    pub named_ports: Box<[NamedPort]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamedPort {
    pub name: Box<str>,
    pub protocol: Protocol,
    pub port: u16,
}
