//! No frontend is a way round a policy, however the traffic is intercepted.

use serde_json::json;

use super::{DENIED, Expected, egress, enforce, ingress};
use crate::harness::{Cluster, Host, Service, Target, each_mode, selecting};

each_mode!(every_frontend_obeys_the_policies);

/// A Service with every kind of frontend, and the targets that an outsider can reach.
fn exposed(c: &Cluster, name: &str, number: u8) -> (Service, Vec<Target>) {
    let (balancer, external) = (c.external_ips(number), c.external_ips(number + 100));
    let service = c.service(name).load_balancer(&balancer).spec(json!({"externalIPs": external}));
    let targets = [service.at(&balancer), service.at(&external), service.node_ports(&c.node.ips())].concat();
    (service, targets)
}

fn blocks_of(host: &Host) -> serde_json::Value {
    json!([{"ipBlock": {"cidr": format!("{}/32", host.ip)}}, {"ipBlock": {"cidr": format!("{}/128", host.ip6)}}])
}

fn every_frontend_obeys_the_policies(c: &Cluster) {
    c.add_pods(&[&c.red, &c.green, &c.blue, &c.pod]);
    let services = [("near", 1), ("far", 2), ("local", 3)].map(|(name, number)| exposed(c, name, number));
    let [(near, near_outside), (far, far_outside), (local, local_outside)] = services;
    near.to(&[&c.red]).apply();
    far.to(&[&c.blue]).apply();
    local.external_local().spec(json!({"internalTrafficPolicy": "Local"})).to(&[&c.red]).apply();
    let outer = [near_outside, local_outside].concat();
    let to_red = [outer.clone(), near.cluster_ips(), local.cluster_ips()].concat();
    let to_blue = [far_outside.clone(), far.cluster_ips()].concat();
    let all = [to_red.clone(), to_blue.clone()].concat();

    // The node reaches its own pods whatever they say, and those of another node only by a rule.
    c.set_policy("guard", ingress(&[&c.red, &c.blue], &[&c.pod]));
    let proxy = enforce(c);
    let outsiders = [outer, far_outside].concat();
    let expected = Expected::default().served(&c.pod, &all).denied(&c.green, &all).denied(&c.outside, &outsiders);
    expected.served(&c.node, &to_red).denied(&c.node, &to_blue).check();

    let rules = json!([{"from": blocks_of(&c.outside)}, {"from": blocks_of(&c.node)}]);
    c.set_policy("guard", json!({"podSelector": selecting(&[&c.red, &c.blue])["podSelector"], "ingress": rules}));
    proxy.settle();
    let expected = Expected::default().served(&c.outside, &outsiders).denied(&c.pod, &all);
    expected.served(&c.node, &[near.cluster_ips(), far.cluster_ips()].concat()).check();

    c.set_policy("guard", egress(&[&c.pod], &[&c.blue]));
    proxy.settle();
    Expected::default().served(&c.pod, &to_blue).denied(&c.pod, &to_red).served(&c.green, &all).check();
}

#[test]
fn a_local_policy_does_not_fall_back_to_an_allowed_endpoint_elsewhere() {
    let c = Cluster::new();
    c.add_pods(&[&c.red, &c.blue, &c.pod]);
    c.set_policy("guard", egress(&[&c.pod], &[&c.blue]));
    let anywhere = c.service("anywhere").to(&[&c.red, &c.blue]).apply();
    let local = c.service("local").spec(json!({"internalTrafficPolicy": "Local"})).to(&[&c.red, &c.blue]).apply();
    let _proxy = enforce(&c);
    Expected::default().served(&c.pod, &anywhere.cluster_ips()).denied(&c.pod, &local.cluster_ips()).check();
}

#[test]
fn a_host_network_pod_counts_as_its_node() {
    let c = Cluster::new();
    c.add_pods(&[&c.red, &c.pod]);
    let services = [&c.node, &c.peer].map(|node| {
        c.pod_of(node).host_network().apply();
        c.service(&node.name).to(&[node]).apply().cluster_ips()
    });
    let web = c.service("web").with_node_ports().to(&[&c.red]).apply();
    let node_ports = web.node_ports(&c.node.ips());
    let all_pods = json!([{"podSelector": {}}]);
    c.set_policy("pods", json!({"podSelector": {}, "ingress": [{"from": all_pods}], "egress": [{"to": all_pods}]}));
    let proxy = enforce(&c);
    let expected = Expected::default().denied(&c.pod, &services.concat()).denied(&c.peer, &node_ports);
    expected.served(&c.pod, &node_ports).served(&c.node, &services.concat()).check();

    let [node, peer] = [&c.node, &c.peer].map(blocks_of);
    let egress = json!([{"to": node}, {"to": peer}]);
    c.set_policy("nodes", json!({"podSelector": {}, "ingress": [{"from": peer}], "egress": egress}));
    proxy.settle();
    Expected::default().served(&c.pod, &services.concat()).served(&c.peer, &node_ports).check();
}

#[test]
fn denials_are_counted_by_direction_and_audit_serves_them() {
    let c = Cluster::new();
    c.add_pods(&[&c.red, &c.green, &c.blue, &c.pod]);
    c.set_policy("in", ingress(&[&c.red], &[&c.pod]));
    c.set_policy("out", egress(&[&c.pod], &[&c.red]));
    let [red, blue] = [&c.red, &c.blue].map(|host| c.service(&host.name).to(&[host]).apply());
    let mixed = c.service("mixed").to(&[&c.red, &c.blue]).apply();
    for mode in ["enforce", "audit"] {
        let proxy = c.policy_proxy(mode).start();
        let mut expected = Expected::default().denied(&c.green, &red.cluster_ips()).denied(&c.pod, &blue.cluster_ips());
        if mode == "audit" {
            expected.served.append(&mut expected.denied);
        }
        expected.served(&c.pod, &red.cluster_ips()).check();
        for protocol in ["TCP", "UDP"] {
            proxy.await_metric(&format!("{DENIED} service=red protocol={protocol} direction=ingress"), 2);
            proxy.await_metric(&format!("{DENIED} service=blue protocol={protocol} direction=egress"), 2);
        }
        assert_eq!(proxy.metric(DENIED), 8, "in {mode}");

        let reached: &[&Host] = if mode == "audit" { &[&c.red, &c.blue] } else { &[&c.red] };
        c.pod.assert_reaches(mixed.cluster_ips(), reached);
        proxy.stop();
    }
}
