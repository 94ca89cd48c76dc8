//! A client is balanced over the endpoints that it may reach, and gets no other.

use std::collections::BTreeMap;

use serde_json::json;

use super::{DENIED, egress, enforce, ingress};
use crate::harness::{Cluster, Outcome, Proxy, Service};

/// `pod` may reach `red` and `blue`, but not `green`. The node may reach all three.
fn restricted(c: &Cluster, service: &Service) -> Proxy {
    c.add_pods(&[&c.red, &c.green, &c.blue, &c.pod]);
    c.set_policy("guard", egress(&[&c.pod], &[&c.red, &c.blue]));
    service.to(&[&c.red, &c.green, &c.blue]).apply();
    enforce(c)
}

fn shares(backends: impl IntoIterator<Item = String>) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    for backend in backends {
        *counts.entry(backend).or_default() += 1;
    }
    Vec::from_iter(counts.iter().map(|(backend, count)| format!("{backend} {count}"))).join(", ")
}

#[test]
fn round_robin_is_exact_for_clients_with_different_rights_that_connect_in_turn() {
    let c = Cluster::new();
    let web = c.service("web");
    let _proxy = restricted(&c, &web);
    for target in web.cluster_ips() {
        assert_eq!(shares((0..30).map(|_| c.pod.ask(target).backend)), "blue 15, red 15", "{target:?}");
        let in_turn = (0..30).map(|_| (c.pod.ask(target).backend, c.node.ask(target).backend));
        let (of_pod, of_node): (Vec<_>, Vec<_>) = in_turn.unzip();
        assert_eq!([shares(of_pod), shares(of_node)], ["blue 15, red 15", "blue 10, green 10, red 10"], "{target:?}");
    }
}

#[test]
fn least_connections_passes_over_an_idle_endpoint_that_is_denied() {
    let c = Cluster::new();
    let web = c.service("web").annotated("kube-splice/balance", "least-connections");
    let _proxy = restricted(&c, &web);
    let held =
        [(&c.pod, 20), (&c.node, 10)].map(|(client, count)| Vec::from_iter((0..count).map(|_| client.open(web.tcp()))));
    let backends = held.each_ref().map(|held| shares(held.iter().map(|(_, answer)| answer.backend.clone())));
    assert_eq!(backends, ["blue 10, red 10", "green 10"]);
    assert_eq!(shares((0..20).map(|_| c.pod.ask(web.udp()).backend)), "blue 10, red 10");
}

#[test]
fn random_gives_a_denied_endpoints_share_to_no_one_neighbour() {
    let c = Cluster::new();
    let web = c.service("web").annotated("kube-splice/balance", "random");
    let _proxy = restricted(&c, &web);
    for target in web.ipv4() {
        // The limits are over five deviations from a half, and as far from the third that a neighbour would leave.
        let tally = c.pod.tally(target, 1000);
        assert!(tally.keys().eq(["blue", "red"]) && (417..=583).contains(&tally["red"]), "{target:?}: {tally:?}");
    }
}

#[test]
fn affinity_moves_from_an_endpoint_that_becomes_denied_and_holds_at_the_next() {
    let c = Cluster::new();
    let web = c.service("web").sticky();
    let proxy = restricted(&c, &web);
    for target in web.cluster_ips() {
        let first = c.pod.ask(target).backend;
        let (denied, others): (Vec<_>, Vec<_>) =
            [&c.red, &c.green, &c.blue].into_iter().partition(|host| host.name == first);
        c.set_policy("guard", egress(&[&c.pod], &others));
        proxy.settle();
        let second = c.pod.ask(target).backend;
        assert_ne!(second, first);
        let second = *others.iter().find(|host| host.name == second).unwrap();
        c.pod.assert_reaches([target], &[second]);

        c.set_policy("guard", egress(&[&c.pod], &[denied, others].concat()));
        proxy.settle();
        c.pod.assert_reaches([target], &[second]);
    }
}

#[test]
fn a_retry_after_a_refusal_never_goes_to_a_denied_endpoint() {
    const PORT: u16 = 9000;
    let c = Cluster::new();
    let (_green, blue) = (c.green.serve(PORT), c.blue.serve(PORT));
    let web = c.service("web").target_port(PORT);
    let proxy = restricted(&c, &web);
    c.pod.assert_reaches(web.cluster_ips(), &[&c.blue]);
    for protocol in ["TCP", "UDP"] {
        assert!(proxy.metric(&format!("kube_splice_dial_retries_total service=web protocol={protocol}")) >= 2);
    }

    // Now the only endpoint that is not ejected is the denied one.
    drop(blue);
    for _ in 0..6 {
        assert_eq!(c.pod.outcome(web.tcp()), Outcome::Reset);
    }
    c.pod.assert_unserved(web.cluster_ips().repeat(6));
    c.node.assert_reaches(web.cluster_ips(), &[&c.green]);
}

#[test]
fn a_silent_endpoint_is_not_raced_against_a_denied_one() {
    let c = Cluster::new();
    c.add_pods(&[&c.red, &c.blue, &c.pod]);
    c.set_policy("guard", ingress(&[&c.red], &[&c.blue]));
    let web = c.service("web").to(&[&c.red, &c.blue]).apply();
    let _proxy = enforce(&c);
    c.blue.vanish();
    let waiting = [(); 4].map(|()| c.pod.connect(web.tcp()));
    // The node's own race ends only after those above would have begun.
    c.node.assert_reaches([web.tcp()], &[&c.red]);
    c.blue.reappear();
    for connection in waiting {
        assert_eq!(connection.greeting().unwrap().backend, "blue");
    }
}

#[test]
fn a_large_service_gives_each_client_only_what_it_may_reach() {
    let c = Cluster::new();
    c.add_pods(&[&c.red, &c.green, &c.pod, &c.peer_pod]);
    // Each of `green`'s further addresses is an endpoint, and so is `red`, which comes first.
    let mut endpoints = vec![c.red.ready()];
    for number in 100..200 {
        let mut alias = c.green.clone();
        alias.ip = [10, 244, 1, number].into();
        c.green.configure(&format!("address add {}/24 dev eth0", alias.ip));
        endpoints.push(alias.ready());
    }
    let web = c.service("web").ipv4_only().with_node_ports().endpoints(&endpoints).apply();
    let only = |host, cidr: String| {
        let mut spec = egress(&[host], &[]);
        spec["egress"] = json!([{"to": [{"ipBlock": {"cidr": cidr}}]}]);
        spec
    };
    c.set_policy("one", only(&c.pod, format!("{}/32", c.red.ip)));
    c.set_policy("none", only(&c.peer_pod, "198.51.100.0/24".into()));
    let node_port = web.node_ports(&[c.node.ip])[0];

    let auditing = c.policy_proxy("audit").start();
    for client in [&c.pod, &c.node, &c.peer_pod] {
        client.ask(node_port);
    }
    assert_eq!(auditing.metric(DENIED), 1);

    let _enforcing = enforce(&c);
    assert_eq!(shares((0..20).map(|_| c.pod.ask(web.tcp()).backend)), "red 20");
    assert_eq!(shares((0..101).map(|_| c.node.ask(web.tcp()).backend)), "green 100, red 1");
    assert_eq!(c.peer_pod.outcome(node_port), Outcome::Reset);
}
