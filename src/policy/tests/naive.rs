//! A second evaluator, which follows the API's documentation sentence by sentence and shares no code with the product.
//!
//! It expands each policy into sets of addresses and ports, as a plugin that writes firewall rules would. Quotes are
//! from the reference of `networking.k8s.io/v1` and the page on its concepts. "Our choice" marks where those are
//! silent.

use std::collections::BTreeSet;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::{Namespace, Pod};
use k8s_openapi::api::networking::v1::{NetworkPolicy, NetworkPolicyPeer, NetworkPolicyPort};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::Deserialize;
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Packet {
    pub from: IpAddr,
    pub to: IpAddr,
    pub protocol: &'static str,
    pub port: u16,
}

/// The packets that may not leave their source, and those that may not enter their destination.
#[derive(PartialEq)]
pub struct Blocked {
    pub leaving: BTreeSet<Packet>,
    pub entering: BTreeSet<Packet>,
}

impl Blocked {
    /// "Both the egress policy on the source pod and the ingress policy on the destination pod need to allow the
    /// connection."
    pub fn contains(&self, packet: &Packet) -> bool {
        self.leaving.contains(packet) || self.entering.contains(packet)
    }
}

pub struct World {
    namespaces: Vec<Namespace>,
    pods: Vec<Pod>,
    policies: Vec<NetworkPolicy>,
}

fn list<T>(field: &Option<Vec<T>>) -> &[T] {
    field.as_deref().unwrap_or_default()
}

/// "The result of matchLabels and matchExpressions are ANDed. An empty label selector matches all objects."
fn selects(selector: &LabelSelector, object: &ObjectMeta) -> bool {
    let has = |key: &String, value: &String| object.labels.iter().flatten().any(|label| label == (key, value));
    let has_key = |key: &String| object.labels.iter().flatten().any(|label| label.0 == key);
    selector.match_labels.iter().flatten().all(|(key, value)| has(key, value))
        && list(&selector.match_expressions).iter().all(|expression| match expression.operator.as_str() {
            "In" => list(&expression.values).iter().any(|value| has(&expression.key, value)),
            "NotIn" => list(&expression.values).iter().all(|value| !has(&expression.key, value)),
            "Exists" => has_key(&expression.key),
            "DoesNotExist" => !has_key(&expression.key),
            other => panic!("the operator {other}"),
        })
}

fn is_in_cidr(address: IpAddr, cidr: &str) -> bool {
    let (base, length) = cidr.split_once('/').unwrap();
    let (difference, width) = match (address, base.parse().unwrap()) {
        (IpAddr::V4(address), IpAddr::V4(base)) => (u128::from(address.to_bits() ^ base.to_bits()), 32),
        (IpAddr::V6(address), IpAddr::V6(base)) => (address.to_bits() ^ base.to_bits(), 128),
        _ => return false,
    };
    difference.checked_shr(width - length.parse::<u32>().unwrap()).unwrap_or(0) == 0
}

fn addresses_of(pod: &Pod) -> impl Iterator<Item = IpAddr> {
    let status = pod.status.as_ref().unwrap();
    list(&status.pod_ips).iter().map(|entry| &entry.ip).chain(&status.pod_ip).map(|ip| ip.parse().unwrap())
}

impl World {
    pub fn new<'a>(objects: impl IntoIterator<Item = &'a Value>) -> Self {
        let mut world = Self { namespaces: Vec::new(), pods: Vec::new(), policies: Vec::new() };
        for object in objects {
            match object["kind"].as_str().unwrap() {
                "Namespace" => world.namespaces.push(Namespace::deserialize(object).unwrap()),
                "Pod" => world.pods.push(Pod::deserialize(object).unwrap()),
                _ => world.policies.push(NetworkPolicy::deserialize(object).unwrap()),
            }
        }
        // Our choice: a host-network pod is "treated the same as all other traffic to/from the node IP". A finished pod
        // has no network.
        world.pods.retain(|pod| {
            let phase = pod.status.as_ref().unwrap().phase.as_deref();
            pod.spec.as_ref().unwrap().host_network != Some(true) && !matches!(phase, Some("Succeeded" | "Failed"))
        });
        world
    }

    /// "The control plane sets an immutable label kubernetes.io/metadata.name on all namespaces."
    fn namespace_of(&self, pod: &Pod) -> ObjectMeta {
        let mut all = self.namespaces.iter().map(|namespace| &namespace.metadata);
        let mut namespace = all.find(|namespace| namespace.name == pod.metadata.namespace).cloned().unwrap_or_default();
        let labels = namespace.labels.get_or_insert_default();
        labels.insert("kubernetes.io/metadata.name".into(), pod.metadata.namespace.clone().unwrap());
        namespace
    }

    /// The addresses of the pods that a peer's two selectors pick.
    fn picked(
        &self,
        policy: &NetworkPolicy,
        pods: Option<&LabelSelector>,
        namespaces: Option<&LabelSelector>,
    ) -> BTreeSet<IpAddr> {
        let mut picked: Vec<_> = self.pods.iter().collect();
        if let Some(selector) = pods {
            picked.retain(|pod| selects(selector, &pod.metadata));
        }
        match namespaces {
            Some(selector) => picked.retain(|pod| selects(selector, &self.namespace_of(pod))),
            // "Otherwise it selects the pods matching podSelector in the policy's own namespace."
            None => picked.retain(|pod| pod.metadata.namespace == policy.metadata.namespace),
        }
        picked.into_iter().flat_map(addresses_of).collect()
    }

    /// "If this field is empty or missing, this rule matches all sources." Our choice: a block holds pods' addresses
    /// too.
    fn expand(&self, policy: &NetworkPolicy, peers: &[NetworkPolicyPeer], all: &BTreeSet<IpAddr>) -> BTreeSet<IpAddr> {
        let mut addresses = if peers.is_empty() { all.clone() } else { BTreeSet::new() };
        for peer in peers {
            if let Some(block) = &peer.ip_block {
                let mut inside: Vec<_> = all.iter().filter(|address| is_in_cidr(**address, &block.cidr)).collect();
                for except in list(&block.except) {
                    inside.retain(|address| !is_in_cidr(**address, except));
                }
                addresses.extend(inside);
            } else {
                addresses.extend(self.picked(policy, peer.pod_selector.as_ref(), peer.namespace_selector.as_ref()));
            }
        }
        addresses
    }

    /// The numbers that a port's name has in the pod with this address. Sidecars are among the init containers.
    fn numbers(&self, address: IpAddr, name: &str, protocol: &str) -> Vec<i32> {
        let pods = self.pods.iter().filter(|pod| addresses_of(pod).any(|own| own == address));
        let containers = pods.flat_map(|pod| {
            let spec = pod.spec.as_ref().unwrap();
            let init = list(&spec.init_containers).iter();
            init.filter(|container| container.restart_policy.as_deref() == Some("Always")).chain(&spec.containers)
        });
        containers
            .flat_map(|container| list(&container.ports))
            .filter(|port| port.name.as_deref() == Some(name) && port.protocol.as_deref().unwrap_or("TCP") == protocol)
            .map(|port| port.container_port)
            .collect()
    }

    /// "If this field is empty or missing, this rule matches all ports."
    fn is_to_one_of(&self, ports: &[NetworkPolicyPort], packet: &Packet) -> bool {
        let number = i32::from(packet.port);
        // "If not specified, this field defaults to TCP."
        let mut entries = ports.iter().filter(|entry| entry.protocol.as_deref().unwrap_or("TCP") == packet.protocol);
        ports.is_empty()
            || entries.any(|entry| match (&entry.port, entry.end_port) {
                (None, _) => true,
                (Some(IntOrString::Int(port)), None) => number == *port,
                (Some(IntOrString::Int(port)), Some(end)) => *port <= number && number <= end,
                (Some(IntOrString::String(name)), _) => {
                    self.numbers(packet.to, name, packet.protocol).contains(&number)
                }
            })
    }

    /// "The traffic must match both ports and from", or `to`. `far_end` gives the address that the peers are about.
    fn matching(
        &self,
        policy: &NetworkPolicy,
        peers: &[NetworkPolicyPeer],
        ports: &[NetworkPolicyPort],
        packets: &[Packet],
        far_end: fn(&Packet) -> IpAddr,
    ) -> Vec<Packet> {
        let addresses = self.expand(policy, peers, &packets.iter().map(far_end).collect());
        let with_peers = packets.iter().copied().filter(|packet| addresses.contains(&far_end(packet)));
        with_peers.filter(|packet| self.is_to_one_of(ports, packet)).collect()
    }

    /// `node` is the name of the node that judges, and `node_addresses` are its own.
    pub fn blocked(&self, packets: &[Packet], node: &str, node_addresses: &[IpAddr]) -> Blocked {
        let (mut leaving, mut entering) = (BTreeSet::new(), BTreeSet::new());
        let (mut let_out, mut let_in) = (Vec::new(), Vec::new());
        for policy in &self.policies {
            let spec = policy.spec.as_ref().unwrap();
            let subjects = self.picked(policy, spec.pod_selector.as_ref(), None);
            let mut types: Vec<_> = list(&spec.policy_types).iter().map(String::as_str).collect();
            // "By default Ingress will always be set and Egress will be set if the NetworkPolicy has any egress rules."
            if types.is_empty() {
                types = if list(&spec.egress).is_empty() { vec!["Ingress"] } else { vec!["Ingress", "Egress"] };
            }
            if types.contains(&"Egress") {
                let sent: Vec<_> = packets.iter().copied().filter(|packet| subjects.contains(&packet.from)).collect();
                for rule in list(&spec.egress) {
                    let_out.extend(self.matching(policy, list(&rule.to), list(&rule.ports), &sent, |packet| packet.to));
                }
                leaving.extend(sent);
            }
            if types.contains(&"Ingress") {
                let received: Vec<_> = packets.iter().copied().filter(|packet| subjects.contains(&packet.to)).collect();
                for rule in list(&spec.ingress) {
                    let (sources, ports) = (list(&rule.from), list(&rule.ports));
                    let_in.extend(self.matching(policy, sources, ports, &received, |packet| packet.from));
                }
                entering.extend(received);
            }
        }

        // "Traffic is allowed to a pod [...] if the traffic source is the pod's local node." Our choice: the way back
        // needs a rule, and so does another node, whose addresses we don't know.
        let on_node = self.pods.iter().filter(|pod| pod.spec.as_ref().unwrap().node_name.as_deref() == Some(node));
        let local: BTreeSet<_> = on_node.flat_map(addresses_of).collect();
        entering.retain(|packet| !(node_addresses.contains(&packet.from) && local.contains(&packet.to)));

        // "A pod cannot block access to itself."
        for (blocked, allowed) in [(&mut leaving, let_out), (&mut entering, let_in)] {
            blocked.retain(|packet| packet.from != packet.to && !allowed.contains(packet));
        }
        Blocked { leaving, entering }
    }
}
