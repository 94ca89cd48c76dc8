//! Endpoints that are listed as ready and are not.

use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::harness::{Cluster, Outcome, Protocol, Target, each_mode, eventually};

/// The port of the backends that these tests start and stop.
const PORT: u16 = 9000;

each_mode!(a_loop_through_a_node_port_is_cut, a_loop_through_two_services_is_cut);

#[test]
fn a_refusing_endpoint_costs_no_client_and_comes_back_by_itself() {
    let c = Cluster::new();
    let _red = c.red.serve(PORT);
    let web = c.service("web").to(&[&c.red, &c.green]).target_port(PORT).apply();
    let proxy = c.start();
    for target in web.cluster_ips() {
        assert!(c.pod.tally(target, 40).into_keys().eq(["red"]));
    }
    for protocol in ["TCP", "UDP"] {
        let errors = proxy.metric(&format!("kube_splice_dial_errors_total reason=refused protocol={protocol}"));
        assert!((2..20).contains(&errors), "{errors} of 80 went to the dead endpoint over {protocol}");
    }
    assert!(proxy.metric("kube_splice_dial_retries_total protocol=TCP") >= 2);

    let _green = c.green.serve(PORT);
    for target in web.ipv4() {
        c.pod.await_backend(target, &c.green);
    }
}

#[test]
fn an_endpoint_without_a_route_costs_no_client() {
    let c = Cluster::new();
    c.node.configure("route replace unreachable 10.244.2.0/24");
    let web = c.service("web").to(&[&c.red, &c.blue]).apply();
    let proxy = c.start();
    c.pod.assert_reaches(web.ipv4(), &[&c.red]);
    assert!(proxy.metric("kube_splice_dial_errors_total reason=unreachable protocol=TCP") > 0);
}

#[test]
fn a_silent_endpoint_is_raced_and_ejected() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.red, &c.blue]).apply();
    let proxy = c.start();
    c.blue.vanish();
    assert!(c.pod.tally(web.tcp(), 60).into_keys().eq(["red"]));
    let races = proxy.metric("kube_splice_dial_retries_total service=web");
    assert!((1..15).contains(&races), "{races} of 60 connections waited for the silent endpoint");
    c.blue.reappear();
    c.pod.await_backend(web.tcp(), &c.blue);
}

#[test]
fn a_slow_endpoint_is_not_given_up_and_blocks_nobody() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.blue]).slice("dead", PORT, &[c.red.ready()]).apply();
    let other = c.service("other").to(&[&c.red]).apply();
    let proxy = c.proxy().flag("--workers=1").start();
    c.blue.vanish();
    let waiting: Vec<_> = (0..5).map(|_| c.pod.connect(web.tcp())).collect();
    eventually("the other endpoint has been tried", || proxy.metric("kube_splice_dial_errors_total service=web") >= 5);
    c.pod.assert_reaches(other.ipv4(), &[&c.red]);
    c.blue.reappear();
    for connection in waiting {
        assert_eq!(connection.greeting().unwrap().backend, "blue");
    }
}

#[test]
fn when_all_refuse_the_client_is_reset_and_all_are_tried_again() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.red, &c.green]).target_port(PORT).apply();
    let proxy = c.start();
    for _ in 0..5 {
        assert_eq!(c.pod.outcome(web.tcp()), Outcome::Reset);
    }
    proxy.await_metric("kube_splice_refused_connections_total service=web reason=dial_failed", 5);
    c.pod.assert_unserved([web.udp()]);
    let _green = c.green.serve(PORT);
    for target in web.ipv4() {
        assert_eq!(c.pod.ask(target).backend, "green");
    }
}

#[test]
fn when_all_are_silent_the_client_is_reset_after_a_while() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.blue]).apply();
    let proxy = c.start();
    c.blue.vanish();
    let start = Instant::now();
    assert_eq!(c.pod.outcome(web.tcp()), Outcome::Reset);
    assert!(start.elapsed() > Duration::from_secs(10), "it gave up after {:?}", start.elapsed());
    proxy.await_metric("kube_splice_dial_errors_total service=web reason=timeout", 1);
}

#[test]
fn a_sticky_client_moves_and_stays_moved() {
    let c = Cluster::new();
    let hosts = [&c.red, &c.green, &c.blue];
    let mut servers = Vec::from(hosts.map(|host| host.serve(PORT)));
    let web = c.service("web").sticky().to(&hosts).target_port(PORT).apply();
    let _proxy = c.start();
    let first = c.pod.ask(web.tcp()).backend;
    let index = hosts.iter().position(|host| host.name == first).unwrap();
    drop(servers.remove(index));
    let moved = c.pod.tally(web.tcp(), 6);
    assert!(moved.len() == 1 && !moved.contains_key(&first), "{moved:?}");

    let _back = hosts[index].serve(PORT);
    thread::sleep(Duration::from_secs(3));
    assert_eq!(c.pod.tally(web.tcp(), 6), moved);
}

#[test]
fn a_retry_never_leaves_the_node_under_a_local_policy() {
    let c = Cluster::new();
    let _blue = c.blue.serve(PORT);
    let web = c.service("web").with_node_ports().external_local().spec(json!({"internalTrafficPolicy": "Local"}));
    let web = web.to(&[&c.red, &c.blue]).target_port(PORT).apply();
    let _proxy = c.start();
    let node_ports = web.node_ports(&[c.node.ip]);
    assert_eq!(c.pod.outcome(web.tcp()), Outcome::Reset);
    assert_eq!(c.outside.outcome(node_ports[0]), Outcome::Reset);
    c.pod.assert_unserved([web.udp()]);
    c.outside.assert_unserved([node_ports[1]]);
    c.pod.assert_reaches(node_ports.clone(), &[&c.blue]);

    let _red = c.red.serve(PORT);
    c.pod.assert_reaches(web.ipv4(), &[&c.red]);
    c.outside.assert_reaches(node_ports, &[&c.red]);
}

#[test]
fn a_flow_leaves_an_endpoint_that_dies() {
    let c = Cluster::new();
    let mut servers = vec![c.green.serve(PORT), c.red.serve(PORT)];
    let dns = c.service("dns").to(&[&c.red, &c.green]).target_port(PORT).apply();
    let _proxy = c.start();
    let flow = c.pod.flow(dns.udp());
    let first = flow.ask().backend;
    drop(servers.remove(usize::from(first == "red")));
    eventually("the other endpoint answers", || flow.probe().backend().is_some_and(|backend| backend != first));
}

#[test]
fn a_datagram_that_a_router_cannot_deliver_goes_to_another_endpoint() {
    let c = Cluster::new();
    let dns = c.service("dns").to(&[&c.red, &c.blue]).apply();
    let lone = c.service("lone").to(&[&c.blue]).apply();
    let proxy = c.start();
    c.peer.configure(&c.blue.ips().map(|ip| format!("route replace unreachable {ip}")).join("\n"));
    // The kernel sends only a few such errors a second, so each family gets one try at each endpoint.
    for ip in [dns.ip, dns.ip6] {
        assert!(c.pod.tally(Target::udp(ip, 53), 2).into_keys().eq(["red"]));
    }
    assert!(proxy.metric("kube_splice_dial_errors_total service=dns reason=unreachable") >= 2);
    // With nowhere to move, the flow keeps its socket, and the errors that are queued there.
    let flow = c.pod.flow(Target::udp(lone.ip6, 53));
    for _ in 0..3 {
        assert_eq!(flow.0.send(b"question").unwrap(), 8);
    }
    eventually("it is counted", || proxy.metric("kube_splice_dial_errors_total service=lone") > 0);
    proxy.assert_rests();
}

#[test]
fn a_datagram_skips_every_endpoint_that_the_node_blocks() {
    let c = Cluster::new();
    let dns = c.service("dns").to(&[&c.red, &c.green, &c.blue]).apply();
    let lost = c.service("lost").to(&[&c.peer_pod]).apply();
    let proxy = c.start();
    c.node.nft(
        "table ip host { chain out { type filter hook output priority 0; ip daddr 10.244.1.2-10.244.1.3 drop; }; }",
    );
    assert!(c.pod.tally(dns.udp(), 3).into_keys().eq(["blue"]));

    c.node.configure(&format!("route add unreachable {}", c.peer_pod.ip));
    let flow = c.pod.flow(lost.udp());
    for _ in 0..5 {
        assert_eq!(flow.0.send(b"question").unwrap(), 8);
    }
    proxy.await_metric("kube_splice_dropped_datagrams_total service=lost", 5);
    assert_eq!(proxy.metric("kube_splice_connections_total service=lost"), 0);
}

#[test]
fn a_lost_fragment_is_no_fault_of_the_endpoint() {
    let c = Cluster::new();
    let dns = c.service("dns").to(&[&c.blue]).apply();
    let proxy = c.start();
    c.blue.sysctl("ipv6/ip6frag_time", 1);
    c.blue.nft("table ip6 lossy { chain in { type filter hook prerouting priority -450; frag frag-off > 0 drop; }; }");
    let flow = c.pod.flow(Target::udp(dns.ip6, 53));
    flow.0.send(&[0; 3000]).unwrap();
    eventually("the error reaches the node", || {
        c.node.sh("awk '/InTimeExcds/ { print $2 }' /proc/net/snmp6").trim() != "0"
    });
    assert_eq!(flow.ask().backend, "blue");
    assert_eq!(proxy.metric("kube_splice_dial_errors_total"), 0);
    proxy.assert_rests();
}

/// The kernel reports a pending ICMP error on the next send, in place of sending.
#[test]
fn an_old_icmp_error_costs_no_later_datagram() {
    let c = Cluster::new();
    let dns = c.service("dns").to(&[&c.red]).target_port(PORT).apply();
    let _proxy = c.start();
    let flow = c.pod.flow(dns.udp());
    for _ in 0..2 {
        assert_eq!(flow.probe().backend(), None);
        let _red = c.red.serve(PORT);
        assert_eq!(flow.ask().backend, "red");
    }
}

/// Tries each target, which leads back to the proxy, and checks that this neither multiplies connections nor harms
/// others.
fn assert_cut(c: &Cluster, targets: Vec<Target>) {
    let good = c.service("good").to(&[&c.red]).apply();
    let proxy = c.start();
    for target in targets {
        match target.protocol {
            Protocol::Tcp => assert_eq!(c.pod.outcome(target), Outcome::Reset, "{target:?}"),
            Protocol::Udp => c.pod.assert_unserved([target]),
        }
    }
    for protocol in ["TCP", "UDP"] {
        let loops = format!("kube_splice_dial_errors_total reason=loop protocol={protocol}");
        eventually(&format!("{loops} counts"), || proxy.metric(&loops) > 0);
    }
    let connections = proxy.metric("kube_splice_connections_total");
    assert!(connections <= 16, "{connections} connections and flows came of it");
    proxy.assert_rests();
    c.pod.assert_reaches(good.ipv4(), &[&c.red]);
}

fn a_loop_through_a_node_port_is_cut(c: &Cluster) {
    let looped = c.service("looped").with_node_ports().to(&[&c.node]);
    looped.target_ports(looped.node_port, looped.node_port + 1).apply();
    assert_cut(c, looped.cluster_ips());
}

fn a_loop_through_two_services_is_cut(c: &Cluster) {
    let [ping, pong] = ["ping", "pong"].map(|name| c.service(name).ipv4_only());
    for (from, to) in [(&ping, &pong), (&pong, &ping)] {
        from.endpoints(&[c.blue.endpoint(json!({"addresses": [to.ip]}))]).target_ports(80, 53).apply();
    }
    assert_cut(c, ping.ipv4().into());
}
