//! Which endpoint a new connection gets.

use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::harness::{Cluster, Host, Outcome, each_mode, ip};

each_mode!(
    a_cluster_ip_serves_pods_and_the_node,
    round_robin_is_exact_and_counts_duplicates_once,
    a_port_without_usable_endpoints_refuses_at_connect,
    terminating_endpoints_serve_only_while_none_is_ready,
    connections_outlive_their_endpoint_and_their_service,
    a_named_port_may_differ_by_slice,
    hints_narrow_the_choice_only_when_complete,
    affinity_holds_on_every_address_while_its_endpoint_is_usable,
);

fn a_cluster_ip_serves_pods_and_the_node(c: &Cluster) {
    let all = [&c.red, &c.green, &c.blue];
    let web = c.service("web").to(&all).apply();
    let _proxy = c.start();
    for client in [&c.pod, &c.node] {
        client.assert_reaches(web.cluster_ips(), &all);
    }
}

fn round_robin_is_exact_and_counts_duplicates_once(c: &Cluster) {
    let twice = [c.green.ready(), c.blue.ready()];
    let web = c.service("web").to(&[&c.red, &c.green]).slice("other", 8080, &twice).apply();
    let _proxy = c.proxy().flag("--workers=4").start();
    for target in web.ipv4() {
        let shares: Vec<_> = c.pod.tally(target, 60).into_values().collect();
        assert_eq!(shares, [20; 3], "{target:?}");
    }
}

fn a_port_without_usable_endpoints_refuses_at_connect(c: &Cluster) {
    let balancer = c.external_ips(1);
    let web = c.service("web").load_balancer(&balancer).apply();
    let proxy = c.start();
    let from_outside = [web.at(&balancer), web.node_ports(&c.node.ips())].concat();
    let assert_refused = || {
        c.assert_refused(&c.pod, web.cluster_ips());
        c.assert_refused(&c.node, web.cluster_ips());
        c.assert_refused(&c.outside, from_outside.clone());
    };
    assert_refused();

    web.to(&[&c.red]).apply();
    proxy.settle();
    c.pod.assert_reaches(web.cluster_ips(), &[&c.red]);
    c.outside.assert_reaches(from_outside.clone(), &[&c.red]);

    web.endpoints(&[c.red.unready()]).apply();
    proxy.settle();
    assert_refused();
}

fn terminating_endpoints_serve_only_while_none_is_ready(c: &Cluster) {
    let stopped = c.blue.endpoint(json!({"conditions": {"ready": false, "serving": false, "terminating": true}}));
    // Absent conditions mean ready and serving.
    let draining = c.red.endpoint(json!({"conditions": {"ready": false, "terminating": true}}));
    let web = c.service("web").endpoints(&[draining.clone(), stopped.clone()]).apply();
    let proxy = c.start();
    c.pod.assert_reaches(web.ipv4(), &[&c.red]);

    web.endpoints(&[draining.clone(), stopped, c.green.endpoint(json!({}))]).apply();
    proxy.settle();
    c.pod.assert_reaches(web.ipv4(), &[&c.green]);

    // A new pod that has a terminating one's address wins over it.
    web.endpoints(&[draining, c.green.ready()]).slice("newer", 8080, &[c.red.ready()]).apply();
    proxy.settle();
    c.pod.assert_reaches(web.ipv4(), &[&c.red, &c.green]);
}

fn connections_outlive_their_endpoint_and_their_service(c: &Cluster) {
    let web = c.service("web").to(&[&c.red]).apply();
    let proxy = c.start();
    let (connection, _) = c.pod.open(web.tcp());
    for changed in [web.to(&[&c.green]).with_node_ports(), web.to(&[])] {
        changed.apply();
        proxy.settle();
        connection.assert_echoes(100_000);
    }
    web.delete();
    proxy.settle();
    connection.assert_echoes(100_000);
}

fn a_named_port_may_differ_by_slice(c: &Cluster) {
    let renamed = |host: &Host, name: &str| {
        let mut copy = host.clone();
        copy.name = name.into();
        copy
    };
    let newer = renamed(&c.green, "green-on-9090");
    let _backend = newer.serve(9090);
    let web = c.service("web").to(&[&c.red]).slice("newer", 9090, &[newer.ready()]).apply();
    let _proxy = c.start();
    c.pod.assert_reaches(web.cluster_ips(), &[&c.red, &newer]);
}

fn hints_narrow_the_choice_only_when_complete(c: &Cluster) {
    let zone = |host: &Host, zone: &str| host.endpoint(json!({"hints": {"forZones": [{"name": zone}]}}));
    let both = |host: &Host, zone: &str, node: &str| {
        host.endpoint(json!({"hints": {"forZones": [{"name": zone}], "forNodes": [{"name": node}]}}))
    };
    let cases = [
        (vec![zone(&c.red, "east"), zone(&c.blue, "west"), c.green.unready()], vec![&c.red]),
        (vec![zone(&c.red, "east"), c.blue.ready()], vec![&c.red, &c.blue]),
        (vec![zone(&c.red, "north"), zone(&c.blue, "west")], vec![&c.red, &c.blue]),
        (vec![both(&c.red, "east", "peer"), both(&c.blue, "west", "node")], vec![&c.blue]),
        (vec![both(&c.red, "east", "peer"), both(&c.blue, "west", "peer")], vec![&c.red]),
    ];
    let services: Vec<_> =
        cases.iter().enumerate().map(|(n, case)| c.service(&format!("case-{n}")).endpoints(&case.0).apply()).collect();
    let _proxy = c.start();
    for (service, (_, expected)) in services.iter().zip(&cases) {
        c.pod.assert_reaches(service.ipv4(), expected);
    }
}

fn affinity_holds_on_every_address_while_its_endpoint_is_usable(c: &Cluster) {
    let all = [&c.red, &c.green, &c.blue];
    let web = c.service("web").sticky().with_node_ports().to(&all).apply();
    let proxy = c.start();
    let first = c.pod.ask(web.tcp()).backend;
    let (own, others): (Vec<_>, Vec<_>) = all.into_iter().partition(|host| host.name == first);
    assert_ne!(c.node.ask(web.tcp()).backend, first, "another client should get the next endpoint");
    assert_eq!(c.pod.tally(web.udp(), 6).len(), 1);
    let addresses = [web.tcp(), web.node_ports(&[c.node.ip])[0]];
    c.pod.assert_reaches(addresses, &own);

    web.to(&[others[1], own[0]]).spec(json!({"externalIPs": c.external_ips(1)})).apply();
    proxy.settle();
    c.pod.assert_reaches(addresses, &own);

    web.to(&others).apply();
    proxy.settle();
    let second = c.pod.tally(web.tcp(), 6);
    assert!(second.len() == 1 && !second.contains_key(&first), "after its endpoint left: {second:?}");
}

#[test]
fn affinity_can_be_switched_on_a_live_service() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.red, &c.green]).apply();
    let proxy = c.start();
    let (connection, _) = c.pod.open(web.tcp());
    for (changed, backends) in [(web.sticky(), 1), (web.clone(), 2)] {
        changed.apply();
        proxy.settle();
        assert_eq!(c.pod.tally(web.tcp(), 6).len(), backends);
    }
    connection.assert_echoes(10);
}

#[test]
fn affinity_ends_after_its_timeout() {
    let c = Cluster::new();
    let timeout = json!({"sessionAffinityConfig": {"clientIP": {"timeoutSeconds": 1}}});
    let web = c.service("web").sticky().spec(timeout).to(&[&c.red, &c.green, &c.blue]).apply();
    let _proxy = c.start();
    let first = c.pod.ask(web.tcp()).backend;
    thread::sleep(Duration::from_secs(2));
    assert_ne!(c.pod.ask(web.tcp()).backend, first);
}

#[test]
fn sticky_clients_are_spread_and_each_stays() {
    let c = Cluster::new();
    let web = c.service("web").sticky().to(&[&c.red, &c.green, &c.blue]).apply();
    let addresses: Vec<_> = (100..130).map(|n| format!("10.244.1.{n}")).collect();
    c.pod.configure(&addresses.iter().map(|ip| format!("address add {ip}/24 dev eth0\n")).collect::<String>());
    let _proxy = c.start();
    let round =
        || -> Vec<_> { addresses.iter().map(|own| c.pod.sending_from(ip(own)).ask(web.tcp()).backend).collect() };
    let first = round();
    assert_eq!(first.iter().filter(|backend| *backend == "red").count(), 10);
    c.node.ask(web.tcp());
    assert_eq!(round(), first);
}

#[test]
fn least_connections_avoids_the_busy_endpoint() {
    let c = Cluster::new();
    let web = c.service("web").annotated("kube-splice/balance", "least-connections").to(&[&c.red]).apply();
    let proxy = c.start();
    let _busy: Vec<_> = (0..6).map(|_| c.pod.open(web.tcp())).collect();
    web.to(&[&c.red, &c.green]).apply();
    proxy.settle();
    let next: Vec<_> = (0..8).map(|_| c.pod.open(web.tcp())).collect();
    let backends: Vec<_> = next.iter().map(|(_, answer)| answer.backend.as_str()).collect();
    assert_eq!(backends[..6], ["green"; 6]);
    assert_ne!(backends[6], backends[7]);
}

#[test]
fn random_uses_every_endpoint_in_no_fixed_order() {
    let c = Cluster::new();
    let web = c.service("web").annotated("kube-splice/balance", "random").to(&[&c.red, &c.green]).apply();
    let _proxy = c.start();
    let order: Vec<_> = (0..80).map(|_| c.pod.ask(web.tcp()).backend).collect();
    assert!(order.windows(2).any(|pair| pair[0] == pair[1]), "they took turns");
    assert!(order.windows(2).any(|pair| pair[0] != pair[1]), "one got everything");
}

#[test]
fn a_drain_timeout_resets_only_connections_whose_endpoint_has_left() {
    let c = Cluster::new();
    let web = c.service("web").annotated("kube-splice/drain-timeout", "3s").to(&[&c.red, &c.green]).apply();
    let _proxy = c.start();
    let mut open = [(); 2].map(|()| c.pod.open(web.tcp()));
    open.sort_by_key(|(_, answer)| answer.backend.clone());
    let [(on_green, _), (on_red, _)] = open;

    let changed = Instant::now();
    web.to(&[&c.green]).apply();
    assert_eq!(on_red.rest().1, Outcome::Reset);
    assert!(changed.elapsed() >= Duration::from_millis(2900), "reset after only {:?}", changed.elapsed());
    on_green.assert_echoes(10);
}

#[test]
fn a_bad_annotation_is_logged_once_and_ignored() {
    let c = Cluster::new();
    let web =
        c.service("web").annotated("kube-splice/balance", "fastest").annotated("kube-splice/drain-timeout", "soon");
    let web = web.to(&[&c.red, &c.green]).apply();
    let proxy = c.start();
    assert!(c.pod.tally(web.tcp(), 10).into_values().eq([5, 5]));
    let (connection, _) = c.pod.open(web.tcp());
    web.to(&[&c.blue]).apply();
    proxy.settle();
    connection.assert_echoes(10);
    for words in
        [["default/web", "kube-splice/balance", "fastest"], ["default/web", "kube-splice/drain-timeout", "soon"]]
    {
        assert_eq!(proxy.logged(&words).len(), 1, "lines with {words:?}");
    }
}
