//! Every pod tries the Services of every pod, under one set of policies after another, on the real API server.

use std::cell::Cell;

use serde_json::{Value, json};

use super::Expected;
use crate::harness::{Cluster, Host, Protocol, Proxy, Server, Service};

const PORTS: [u16; 2] = [8080, 8081];

/// The pods `x/a`, `x/b`, `y/a`, `y/b` and `z/a`. The letter before the slash is the namespace's label `team`, and the
/// one after it is the pod's label `role`. Those of role `a` are on one node and the others on the other.
struct Grid<'a> {
    c: &'a Cluster,
    pods: [&'a Host; 5],
    /// For each pod, one for each of [`PORTS`].
    services: [[Service; 2]; 5],
    /// The Services of one more Pod, in the test's own namespace. Only the one whose turn it is can be reached.
    marker: [Service; 2],
    marker_turn: Cell<usize>,
    _proxies: [Proxy; 2],
    _servers: Vec<Server>,
}

fn open_marker(c: &Cluster, port: u16) {
    c.set_policy("marker", json!({"podSelector": {}, "ingress": [{"ports": [{"port": port}]}]}));
}

impl<'a> Grid<'a> {
    fn new(c: &'a Cluster) -> Self {
        let pods = [&c.red, &c.blue, &c.green, &c.peer_pod, &c.pod];
        for (host, (team, role)) in pods.iter().zip([("x", "a"), ("x", "b"), ("y", "a"), ("y", "b"), ("z", "a")]) {
            let namespace = c.set_namespace(team, json!({"team": team}));
            let ports = [("web", "TCP", if role == "a" { 8080 } else { 8081 }), ("dns", "UDP", 8081)];
            c.pod_of(host).in_namespace(&namespace).labelled(json!({"role": role})).ports(&ports).apply();
        }
        let mut servers = Vec::from(pods.map(|host| host.serve(8081)));
        servers.extend([c.pod.serve(8080), c.peer_pod.serve(8080), c.outside.serve(8080), c.outside.serve(8081)]);
        let services_of = |host: &Host| {
            PORTS.map(|port| c.service(&format!("{}-{port}", host.name)).to(&[host]).target_port(port).apply())
        };
        // On a third node, the marker's Pod is open to neither of ours without a rule.
        let mut remote = c.outside.clone();
        remote.node_name = "third".into();
        let (services, marker) = (pods.map(services_of), services_of(&remote));
        c.pod_of(&remote).apply();
        open_marker(c, PORTS[0]);
        let proxies = [&c.node, &c.peer].map(|node| c.policy_proxy_on(node, "enforce").start());
        Self { c, pods, services, marker, marker_turn: Cell::new(0), _proxies: proxies, _servers: servers }
    }

    /// Waits until both proxies have every change of policies so far. A watch keeps their order, so it is enough to see
    /// the effect of one more, which opens the marker's other port.
    fn settle(&self) {
        let turn = 1 - self.marker_turn.get();
        self.marker_turn.set(turn);
        open_marker(self.c, PORTS[turn]);
        for node in [&self.c.node, &self.c.peer] {
            node.await_backend(self.marker[turn].tcp(), &self.c.outside);
        }
    }

    /// Each policy comes with its team. A row is a client, and a column is the pod behind the Services. A cell says
    /// what is served, in both families: `all`, `-`, a protocol, a port of the pod, or both as in `udp/8081`.
    fn check(&self, title: &str, policies: &[(&str, Value)], rows: [&str; 5]) {
        println!("the table of {title}");
        let place = |index: usize| (format!("{}-{}", self.c.namespace(), policies[index].0), format!("policy-{index}"));
        for (index, (_, spec)) in policies.iter().enumerate() {
            let (namespace, name) = place(index);
            self.c.set_policy_in(&namespace, &name, spec.clone());
        }
        self.settle();

        let mut expected = Expected::default();
        for (client, row) in self.pods.into_iter().zip(rows) {
            let cells: [&str; 5] = Vec::from_iter(row.split_whitespace()).try_into().unwrap();
            for (cell, services) in cells.into_iter().zip(&self.services) {
                for (service, port) in services.iter().zip(PORTS) {
                    for target in service.cluster_ips() {
                        let protocol = if target.protocol == Protocol::Tcp { "tcp" } else { "udp" };
                        let is_served =
                            cell.split('/').all(|word| ["all", protocol, &port.to_string()].contains(&word));
                        if is_served { &mut expected.served } else { &mut expected.denied }.push((client, target));
                    }
                }
            }
        }
        expected.check();

        for (namespace, name) in (0..policies.len()).map(place) {
            self.c.delete_policy_in(&namespace, &name);
        }
    }
}

fn role(role: &str) -> Value {
    json!({"matchLabels": {"role": role}})
}

fn team(team: &str) -> Value {
    json!({"matchLabels": {"team": team}})
}

fn expression(key: &str, operator: &str, values: &[&str]) -> Value {
    json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]})
}

#[test]
fn the_truth_tables_hold_on_the_real_api_server() {
    let c = Cluster::with_api();
    let grid = Grid::new(&c);
    grid.check("no policy", &[], ["all all all all all"; 5]);
    selectors(&grid);
    ports(&grid);
    directions(&grid);
}

#[rustfmt::skip]
fn selectors(grid: &Grid<'_>) {
    grid.check("closed namespaces", &[
        ("x", json!({"podSelector": {}})),
        ("z", json!({"podSelector": {}, "policyTypes": ["Egress"]})),
    ], [
        "all -   all all all",
        "-   all all all all",
        "-   -   all all all",
        "-   -   all all all",
        "-   -   -   -   all",
    ]);
    grid.check("one selector", &[
        ("x", json!({"podSelector": role("a"), "ingress": [{"from": [{"podSelector": role("b")}]}]})),
        ("y", json!({"podSelector": {}, "ingress": [{"from": [{"namespaceSelector": team("x")}]}]})),
    ], [
        "all all all all all",
        "all all all all all",
        "-   all all -   all",
        "-   all -   all all",
        "-   all -   -   all",
    ]);
    let not_x = expression("team", "NotIn", &["x"]);
    let z_by_name = json!({"matchLabels": {"kubernetes.io/metadata.name": format!("{}-z", grid.c.namespace())}});
    grid.check("two selectors in one peer, and in two", &[
        ("x", json!({"podSelector": role("b"), "ingress": [{"from": [{"namespaceSelector": not_x, "podSelector": role("a")}]}]})),
        ("y", json!({"podSelector": role("b"), "ingress": [{"from": [{"namespaceSelector": z_by_name}, {"podSelector": role("a")}]}]})),
    ], [
        "all -   all -   all",
        "all all all -   all",
        "all all all all all",
        "all -   all all all",
        "all all all all all",
    ]);
    let [except, except6] = [format!("{}/32", grid.c.green.ip), format!("{}/128", grid.c.green.ip6)];
    let blocks = json!([
        {"ipBlock": {"cidr": "10.244.1.0/24", "except": [except]}},
        {"ipBlock": {"cidr": "fd00:244:1::/64", "except": [except6]}},
    ]);
    grid.check("blocks of addresses", &[
        ("x", json!({"podSelector": expression("role", "Exists", &[]), "policyTypes": ["Egress"], "egress": [{"to": blocks}]})),
        ("y", json!({"podSelector": expression("role", "DoesNotExist", &[])})),
        ("z", json!({"podSelector": {}, "ingress": [{"from": blocks}]})),
    ], [
        "all -   -   -   all",
        "all all -   -   -",
        "all all all all -",
        "all all all all -",
        "all all all all all",
    ]);
}

#[rustfmt::skip]
fn ports(grid: &Grid<'_>) {
    let only = |ports: Value| json!({"podSelector": {}, "ingress": [{"ports": ports}]});
    grid.check("numbered ports, which are the pod's and not the Service's", &[
        ("x", only(json!([{"port": 8081}, {"port": 80}, {"protocol": "UDP", "port": 53}]))),
        ("y", only(json!([{"protocol": "UDP"}, {"protocol": "SCTP", "port": 8080}]))),
        ("z", only(json!([{"port": 8000, "endPort": 8080}, {"protocol": "UDP", "port": 8080, "endPort": 8080}]))),
    ], [
        "all      tcp/8081 udp udp 8080",
        "tcp/8081 all      udp udp 8080",
        "tcp/8081 tcp/8081 all udp 8080",
        "tcp/8081 tcp/8081 udp all 8080",
        "tcp/8081 tcp/8081 udp udp all",
    ]);
    let dns = json!([{"protocol": "UDP", "port": "dns"}, {"protocol": "UDP", "port": "web"}]);
    grid.check("named ports, which each pod numbers in its own way", &[
        ("x", json!({"podSelector": {}, "ingress": [{"ports": [{"port": "web"}]}]})),
        ("z", json!({"podSelector": {}, "policyTypes": ["Egress"], "egress": [{"ports": dns}]})),
    ], [
        "all      tcp/8081 all      all      all",
        "tcp/8080 all      all      all      all",
        "tcp/8080 tcp/8081 all      all      all",
        "tcp/8080 tcp/8081 all      all      all",
        "-        -        udp/8081 udp/8081 all",
    ]);
}

#[rustfmt::skip]
fn directions(grid: &Grid<'_>) {
    let y = json!([{"namespaceSelector": team("y")}]);
    grid.check("the defaults of policyTypes", &[
        ("x", json!({"podSelector": role("a"), "egress": [{"to": y}]})),
        ("y", json!({"podSelector": role("a"), "ingress": [{}], "egress": []})),
        ("z", json!({"podSelector": {}, "policyTypes": ["Egress"], "ingress": [{"from": y}], "egress": [{}]})),
    ], [
        "all -   all all -",
        "-   all all all all",
        "-   all all all all",
        "-   all all all all",
        "-   all all all all",
    ]);
    grid.check("policies that add up, at both ends", &[
        ("x", json!({"podSelector": {}, "policyTypes": ["Egress"]})),
        ("x", json!({"podSelector": {}, "policyTypes": ["Egress"], "egress": [{"to": y, "ports": [{"protocol": "TCP"}]}]})),
        ("x", json!({"podSelector": role("b"), "policyTypes": ["Egress"], "egress": [{"to": [{"namespaceSelector": {}}]}]})),
        ("y", json!({"podSelector": role("b"), "ingress": [{"ports": [{"port": 8081}, {"protocol": "UDP", "port": 8081}]}]})),
    ], [
        "all -   tcp tcp/8081 -",
        "all all all 8081     all",
        "all all all 8081     all",
        "all all all all      all",
        "all all all 8081     all",
    ]);
}
