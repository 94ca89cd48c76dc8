//! Makes clusters from a seed, as the API's JSON. Names, labels and ports come from short lists, so that they often
//! meet.

use std::net::IpAddr;

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::naive::Packet;
use super::{NODE, NODE_ADDRESSES, OTHER_NODE_ADDRESSES, ip};

pub const NAMESPACES: [&str; 3] = ["x", "y", "z"];
/// There are so many pairs of addresses for pods. Their numbers start at 0.
pub const SLOTS: usize = 8;

const KEYS: [&str; 3] = ["app", "tier", "example.com/team"];
const VALUES: [&str; 3] = ["a", "b", ""];
const PORTS: [u16; 6] = [1, 79, 80, 81, 82, 65535];
const PORT_NAMES: [&str; 2] = ["http", "dns"];
const PROTOCOLS: [Option<&str>; 5] = [None, Some("TCP"), Some("UDP"), Some("UDP"), Some("SCTP")];
const OUTSIDER: [&str; 2] = ["198.51.100.7", "2001:db8:100::7"];

/// Each block, with the smaller ones that may be its exceptions.
const BLOCKS: [(&str, &[&str]); 8] = [
    ("0.0.0.0/0", &["10.244.0.0/16", "192.0.2.11/32", "198.51.100.0/24", "10.244.0.4/30"]),
    ("::/0", &["fd00:244::/32", "2001:db8::11/128", "2001:db8:100::/48", "fd00:244::4/126"]),
    ("10.244.0.0/16", &["10.244.0.0/30", "10.244.0.5/32"]),
    ("fd00:244::/64", &["fd00:244::/126", "fd00:244::5/128"]),
    ("192.0.2.0/24", &["192.0.2.12/32"]),
    ("2001:db8::/32", &["2001:db8::/64"]),
    // The API server has long taken an address with bits past the prefix.
    ("10.244.0.6/30", &["10.244.0.7/31"]),
    ("198.51.100.7/32", &[]),
];

pub fn slot_addresses(slot: usize) -> [IpAddr; 2] {
    [ip(&format!("10.244.0.{}", slot + 1)), ip(&format!("fd00:244::{}", slot + 1))]
}

/// Removes the fields that are `null`, as the API server does.
fn pruned(mut value: Value) -> Value {
    match &mut value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            for field in fields.values_mut() {
                *field = pruned(field.take());
            }
        }
        Value::Array(items) => *items = items.drain(..).map(pruned).collect(),
        _ => {}
    }
    value
}

pub struct Random(SmallRng);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(SmallRng::seed_from_u64(seed))
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.0.random_range(0..limit)
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.0).unwrap()
    }

    /// Sometimes the list is empty, and sometimes it is missing.
    fn list(&mut self, make: impl Fn(&mut Self) -> Value) -> Value {
        match self.pick(&[None, Some(0), Some(1), Some(1), Some(1), Some(2), Some(2), Some(3)]) {
            Some(length) => (0..length).map(|_| make(self)).collect(),
            None => Value::Null,
        }
    }

    fn labels(&mut self) -> Value {
        let keys: Vec<_> = KEYS.into_iter().filter(|_| !self.one_in(3)).collect();
        keys.into_iter().map(|key| (key, self.pick(&VALUES))).collect()
    }

    fn key_and_values(&mut self, kind: &str) -> (&'static str, [&'static str; 3]) {
        if kind == "Namespace" && self.one_in(3) {
            ("kubernetes.io/metadata.name", NAMESPACES)
        } else {
            (self.pick(&KEYS), VALUES)
        }
    }

    fn selector(&mut self, kind: &str) -> Value {
        let mut selector = json!({"matchExpressions": self.one_in(2).then_some(json!([]))});
        let mut expressions = Vec::new();
        for _ in 0..self.pick(&[0, 0, 1, 1, 1, 1, 2, 2]) {
            let (key, values) = self.key_and_values(kind);
            let values = [self.pick(&values), self.pick(&values)];
            match self.pick(&["matchLabels", "In", "NotIn", "Exists", "DoesNotExist"]) {
                "matchLabels" => selector["matchLabels"][key] = values[0].into(),
                name @ ("In" | "NotIn") => expressions.push(json!({"key": key, "operator": name, "values": values})),
                name => expressions.push(json!({"key": key, "operator": name})),
            }
        }
        if !expressions.is_empty() {
            selector["matchExpressions"] = expressions.into();
        }
        selector
    }

    fn peer(&mut self) -> Value {
        match self.below(4) {
            0 => json!({"podSelector": self.selector("Pod")}),
            1 => json!({"namespaceSelector": self.selector("Namespace")}),
            2 => json!({"podSelector": self.selector("Pod"), "namespaceSelector": self.selector("Namespace")}),
            _ => {
                let (cidr, inside) = self.pick(&BLOCKS);
                let except: Vec<_> = inside.iter().filter(|_| self.one_in(3)).collect();
                json!({"ipBlock": {"cidr": cidr, "except": (!except.is_empty()).then_some(except)}})
            }
        }
    }

    fn policy_port(&mut self) -> Value {
        let (protocol, one, other) = (self.pick(&PROTOCOLS), self.pick(&PORTS), self.pick(&PORTS));
        match self.below(5) {
            0 => json!({"protocol": protocol}),
            1 => json!({"protocol": protocol, "port": one}),
            2 => json!({"protocol": protocol, "port": one.min(other), "endPort": one.max(other)}),
            _ => json!({"protocol": protocol, "port": self.pick(&PORT_NAMES)}),
        }
    }

    fn rules(&mut self, peers: &str) -> Value {
        self.list(|random| json!({peers: random.list(Self::peer), "ports": random.list(Self::policy_port)}))
    }

    pub fn policy(&mut self, namespace: &str, name: &str) -> Value {
        let types: [Option<&[&str]>; 6] =
            [None, None, Some(&[]), Some(&["Ingress"]), Some(&["Egress"]), Some(&["Egress", "Ingress"])];
        pruned(json!({
            "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
            "metadata": {"namespace": namespace, "name": name},
            "spec": {
                "podSelector": (!self.one_in(10)).then(|| self.selector("Pod")), "policyTypes": self.pick(&types),
                "ingress": self.rules("from"), "egress": self.rules("to"),
            },
        }))
    }

    pub fn namespace(&mut self, name: &str) -> Value {
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": self.labels()}})
    }

    fn container_port(&mut self, name: Option<&str>) -> Value {
        json!({"name": name, "protocol": self.pick(&PROTOCOLS), "containerPort": self.pick(&PORTS)})
    }

    /// It names the slot's addresses, unless it has the host's network or is still to get any.
    pub fn pod(&mut self, namespace: &str, name: &str, slot: usize) -> Value {
        let (node, node_addresses) = self.pick(&[(NODE, NODE_ADDRESSES), ("other", OTHER_NODE_ADDRESSES)]);
        let has_host_network = self.one_in(10);
        let [v4, v6] = if has_host_network { node_addresses.map(ip) } else { slot_addresses(slot) };
        let ips = match self.below(12) {
            0 => vec![],
            1 => vec![v4],
            2 => vec![v6],
            3 => vec![v6, v4],
            _ => vec![v4, v6],
        };
        let entries: Vec<_> = ips.iter().map(|ip| json!({"ip": ip})).collect();
        let phase = if self.one_in(4) { self.pick(&["Pending", "Unknown", "Succeeded", "Failed"]) } else { "Running" };
        let mut spec = json!({
            "nodeName": node, "hostNetwork": has_host_network.then_some(true),
            "containers": [{"name": "app", "ports": [self.container_port(None), self.container_port(Some("http"))]}],
        });
        let mut second = json!({"name": "second", "ports": [self.container_port(Some("dns"))]});
        match self.below(4) {
            0 => {}
            1 => {
                second["restartPolicy"] = "Always".into();
                spec["initContainers"] = json!([second]);
            }
            _ => spec["containers"].as_array_mut().unwrap().push(second),
        }
        pruned(json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {
                "namespace": namespace, "name": name, "labels": self.labels(),
                "creationTimestamp": self.pick(&["2026-01-01T00:00:00Z", "2026-01-02T00:00:00Z"]),
                "deletionTimestamp": self.one_in(8).then_some("2026-01-03T00:00:00Z"),
            },
            "spec": spec,
            "status": {"phase": phase, "podIP": ips.first(), "podIPs": entries},
        }))
    }

    /// Every Namespace, a Pod in each slot, and a few policies.
    pub fn cluster(&mut self) -> Vec<Value> {
        let mut objects = NAMESPACES.map(|name| self.namespace(name)).to_vec();
        for slot in 0..SLOTS {
            let namespace = self.pick(&NAMESPACES);
            objects.push(self.pod(namespace, &format!("pod-{slot}"), slot));
        }
        for number in 0..2 + self.below(7) {
            let namespace = self.pick(&NAMESPACES);
            objects.push(self.policy(namespace, &format!("policy-{number}")));
        }
        objects
    }

    /// They go between any two of the slots, the nodes and a host outside.
    pub fn packets(&mut self, count: usize) -> Vec<Packet> {
        let others = [NODE_ADDRESSES, OTHER_NODE_ADDRESSES, OUTSIDER].map(|addresses| addresses.map(ip));
        let hosts: Vec<_> = (0..SLOTS).map(slot_addresses).chain(others).collect();
        let packet = |_| {
            let family = self.below(2);
            let [from, to] = [self.pick(&hosts)[family], self.pick(&hosts)[family]];
            Packet { from, to, protocol: self.pick(&["TCP", "UDP"]), port: self.pick(&PORTS) }
        };
        (0..count).map(packet).collect()
    }
}
