//! Decides which of the node's addresses serve node ports, and which clients are pods.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::model::{Address, Family, Host, Node, NodePortAddresses, PodDetection, any_contains};

/// The settings that a `Host` follows from.
#[derive(Clone, Debug, Default)]
pub struct HostRules {
    pub node_port_addresses: NodePortAddresses,
    pub localhost_node_ports: bool,
    pub cluster_cidrs: Vec<IpNet>,
    pub pod_detection: PodDetection,
}

impl HostRules {
    pub fn resolve(&self, node: &Node, addresses: &[Address]) -> Host {
        let (pod_cidrs, pod_interface) = match &self.pod_detection {
            PodDetection::ClusterCidr => (self.cluster_cidrs.clone(), None),
            PodDetection::NodeCidr => (node.pod_cidrs.clone(), None),
            PodDetection::BridgeInterface(name) => (self.guessed_pod_cidrs(node), Some(name.clone())),
            PodDetection::InterfaceNamePrefix(prefix) => (self.guessed_pod_cidrs(node), Some(format!("{prefix}*"))),
        };
        Host {
            addresses: addresses.to_vec(),
            node_ips: node.ips.clone(),
            node_port_nets: Family::ALL.iter().flat_map(|f| self.node_port_nets(*f, node, addresses)).collect(),
            pod_cidrs: IpNet::aggregate(&pod_cidrs),
            pod_interface,
            cluster_cidrs: self.cluster_cidrs.clone(),
            node_pod_cidrs: node.pod_cidrs.clone(),
        }
    }

    fn guessed_pod_cidrs(&self, node: &Node) -> Vec<IpNet> {
        if node.pod_cidrs.is_empty() { self.cluster_cidrs.clone() } else { node.pod_cidrs.clone() }
    }

    fn node_port_nets(&self, family: Family, node: &Node, addresses: &[Address]) -> Vec<IpNet> {
        let allows = |ip: IpAddr| match &self.node_port_addresses {
            NodePortAddresses::All => true,
            NodePortAddresses::Listed { cidrs, .. } if any_contains(cidrs, ip) => true,
            NodePortAddresses::Listed { primary: true, .. } => node.ips.contains(&ip),
            NodePortAddresses::Listed { primary: false, cidrs } => !cidrs.iter().any(|net| family.holds(net)),
        };
        let serves = |ip: &IpAddr| self.localhost_node_ports || !ip.is_loopback();
        let ips = addresses.iter().map(|address| address.ip).filter(|ip| Family::of(*ip) == family);
        let mut nets: Vec<_> = ips.filter(|ip| serves(ip) && allows(*ip)).map(IpNet::from).collect();
        let loopback = family.loopback_net();
        if nets.contains(&family.loopback().into()) && allows(loopback.broadcast()) {
            nets.retain(|net| !loopback.contains(net));
            nets.push(loopback);
        }
        nets.sort();
        nets.dedup();
        nets
    }
}
