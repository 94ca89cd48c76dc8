//! Services with very many ports, in the `direct` mode.

use std::net::IpAddr;

use serde_json::{Value, json};

use crate::harness::{Cluster, Mode, Outcome, Service, Target, eventually};

/// Publishes `service` with these ports in both protocols. All but the `unready` ones lead to `red`.
fn publish(c: &Cluster, service: &Service, ports: impl IntoIterator<Item = u16>, unready: &[u16]) {
    let ports: Vec<_> = ports.into_iter().flat_map(|port| [("TCP", port), ("UDP", port)]).collect();
    let entry = |protocol: &str, port: u16, number: u16| json!({"name": format!("{}-{port}", protocol.to_lowercase()), "protocol": protocol, "port": number});
    let mut objects = service.to(&[&c.red]).objects();
    objects[0]["spec"]["ports"] = ports.iter().map(|&(protocol, port)| entry(protocol, port, port)).collect();
    let ready = ports.iter().filter(|(_, port)| !unready.contains(port));
    let ready: Value = ready.map(|&(protocol, port)| entry(protocol, port, Service::BACKEND_PORT)).collect();
    for slice in &mut objects[1..] {
        slice["ports"] = ready.clone();
    }
    c.publish(&service.name, objects);
}

fn targets(ips: &[IpAddr], ports: &[u16]) -> Vec<Target> {
    let both = |ip, port| [Target::tcp(ip, port), Target::udp(ip, port)];
    ips.iter().flat_map(|&ip| ports.iter().flat_map(move |&port| both(ip, port))).collect()
}

/// Our routing rules in each family.
fn rule_counts(c: &Cluster) -> [usize; 2] {
    ["-4", "-6"].map(|family| c.node.sh(&format!("ip -details {family} rule")).matches("proto 107").count())
}

#[test]
fn consecutive_ports_share_a_rule_and_their_neighbours_are_left_alone() {
    let c = Cluster::using(Mode::Direct);
    let _neighbours = [c.peer.serve(1999), c.peer.serve(2200)];
    let media = c.service("media").spec(json!({"externalIPs": c.peer.ips()}));
    publish(&c, &media, 2000..2200, &[]);
    let _proxy = c.start();
    // One for each protocol, and three for fragments.
    assert_eq!(rule_counts(&c), [5, 5]);
    for client in [&c.pod, &c.node] {
        client.assert_reaches(targets(&[media.ip, media.ip6, c.peer.ip, c.peer.ip6], &[2000, 2199]), &[&c.red]);
        client.assert_reaches(targets(&c.peer.ips(), &[1999, 2200]), &[&c.peer]);
    }
}

#[test]
fn a_change_of_one_port_of_a_range_spares_the_others() {
    let c = Cluster::using(Mode::Direct);
    let media = c.service("media");
    let ips = [media.ip, media.ip6];
    publish(&c, &media, 2000..2060, &[]);
    let proxy = c.start();
    let open = |port| ips.map(|ip| c.pod.open(Target::tcp(ip, port)).0);
    let connections: Vec<_> = [2000, 2010, 2021, 2059].into_iter().flat_map(open).collect();
    let flows = ips.map(|ip| c.pod.flow(Target::udp(ip, 2000)));
    let assert_all_work = || {
        connections.iter().for_each(|connection| connection.assert_echoes(1000));
        assert!(flows.iter().all(|flow| flow.ask().backend == "red"));
        c.pod.assert_reaches(targets(&ips, &[2000, 2032]), &[&c.red]);
    };

    publish(&c, &media, (2000..2060).filter(|port| *port != 2010), &[2021, 2031]);
    proxy.settle();
    assert_all_work();
    c.assert_refused(&c.node, targets(&ips, &[2031]));
    // Only IPv6 sends a RST from an address that the node does not have.
    assert_eq!(ips.map(|ip| c.pod.outcome(Target::tcp(ip, 2031))), [Outcome::Unreachable, Outcome::Refused]);

    // So many ranges bring the gates, and then they go again.
    publish(&c, &media, (2000..2060).step_by(2), &[]);
    proxy.settle();
    assert!(c.node.sh("ip rule").contains(&format!("to {}", media.ip)));
    assert_all_work();
    publish(&c, &media, 2000..2060, &[]);
    proxy.settle();
    assert_all_work();
    c.pod.assert_reaches(targets(&ips, &[2010, 2021, 2031]), &[&c.red]);
    assert_eq!(proxy.metric("kube_splice_rule_repairs_total"), 0);
}

#[test]
fn scattered_ports_are_served_behind_gates_and_logged() {
    let c = Cluster::using(Mode::Direct);
    let _neighbour = c.peer.serve(2001);
    let web = c.service("web").to(&[&c.green]).apply();
    let games = c.service("games").spec(json!({"externalIPs": c.peer.ips()}));
    publish(&c, &games, (2000..2520).step_by(2), &[]);
    let before = c.node.routing();
    let proxy = c.start();
    assert_eq!(proxy.logged(&["routing rules for", "the most ranges of ports, 520"]).len(), 2);
    let served = targets(&[games.ip, games.ip6, c.peer.ip, c.peer.ip6], &[2000, 2518]);
    for client in [&c.pod, &c.node] {
        client.assert_reaches(served.clone(), &[&c.red]);
        client.assert_reaches(web.cluster_ips(), &[&c.green]);
        client.assert_reaches(targets(&c.peer.ips(), &[2001]), &[&c.peer]);
    }

    // This rule comes right after those of the scattered ports, so it shows which packets pass them all.
    let installed = rule_counts(&c);
    c.node.sh("for family in -4 -6; do ip $family rule add pref 77 prohibit; done");
    c.pod.assert_reaches(web.cluster_ips(), &[&c.green]);
    c.node.assert_reaches(targets(&c.red.ips(), &[Service::BACKEND_PORT]), &[&c.red]);
    c.assert_refused(&c.node, targets(&c.peer.ips(), &[2001]));
    c.node.sh("for family in -4 -6; do ip $family rule del pref 77 prohibit; done");

    c.node.sh("for family in -4 -6; do for priority in 74 76 78; do ip $family rule del pref $priority; done; done");
    eventually("the rules are repaired", || rule_counts(&c) == installed);
    c.pod.assert_reaches(served, &[&c.red]);
    proxy.stop();
    assert!(c.proxy().command(&["--cleanup"]).0.success());
    assert_eq!(c.node.routing(), before);
}

/// No routing rule can name this port.
#[test]
fn port_65535_is_served() {
    let c = Cluster::using(Mode::Direct);
    let last = c.service("last").spec(json!({"externalIPs": c.peer.ips()}));
    publish(&c, &last, 65_533..=65_535, &[]);
    let _proxy = c.start();
    for client in [&c.pod, &c.node] {
        client.assert_reaches(targets(&[last.ip, last.ip6, c.peer.ip, c.peer.ip6], &[65_534, 65_535]), &[&c.red]);
        client.assert_reaches(targets(&c.peer.ips(), &[Service::BACKEND_PORT]), &[&c.peer]);
    }
}

#[test]
fn the_rule_for_each_port_of_release_0_1_0_is_replaced() {
    let c = Cluster::using(Mode::Direct);
    let media = c.service("media").ipv4_only();
    publish(&c, &media, 2000..2020, &[]);
    let mut released = String::from(
        "rule add pref 76 protocol 107 nop
         rule add pref 75 protocol 107 ipproto 17 lookup 0x6b000002
         rule add pref 74 protocol 107 ipproto 17 dport 1-65534 goto 76\n",
    );
    for port in 2000..2020 {
        let table = 0x6b06_0000 + port;
        released += &format!("route add local {} dev lo proto 107 table {table}\n", media.ip);
        released += &format!("rule add pref 73 protocol 107 ipproto 6 dport {port} lookup {table}\n");
    }
    c.node.configure(&released);
    assert_eq!(rule_counts(&c), [23, 0]);
    let _proxy = c.start();
    assert_eq!(rule_counts(&c), [5, 0]);
    assert_eq!(c.node.sh("ip route show table all proto 107").lines().count(), 3);
    c.pod.assert_reaches(targets(&[media.ip], &[2000, 2019]), &[&c.red]);
}
