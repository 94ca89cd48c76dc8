//! Running short of files, ports and table space.

use std::net::UdpSocket;

use serde_json::json;
use socket2::Type;

use crate::fairness::hoard;
use crate::harness::{Cluster, Connection, Flow, Launch, Proxy, Service, TIMEOUT, Target, eventually, ip};

const FILES: usize = 600;

/// Six Services, on each of which a client of its own takes all that it can get. That leaves next to nothing.
fn exhaust(c: &Cluster, files: usize) -> (Proxy, Vec<Service>, Vec<Connection>) {
    let hogs: Vec<_> = (0..6).map(|n| c.service(&format!("hog-{n}")).ipv4_only().to(&[&c.red]).apply()).collect();
    let proxy = c.proxy().max_fds(files).start();
    let mut held = Vec::new();
    for (number, service) in (100..).zip(&hogs) {
        c.pod.configure(&format!("address add 10.244.1.{number}/24 dev eth0"));
        held.extend(hoard(&c.pod.sending_from(ip(&format!("10.244.1.{number}"))), service.tcp()));
    }
    assert!(held.len() > 100, "only {} connections fit", held.len());
    let limit = proxy.metric("kube_splice_files_limit");
    assert!(limit < files, "no files are kept in reserve");
    eventually("the files are seen to be used up", || proxy.metric("kube_splice_files_used") > limit * 9 / 10);
    (proxy, hogs, held)
}

#[test]
fn at_the_file_limit_only_new_connections_suffer() {
    let c = Cluster::new();
    let (proxy, hogs, held) = exhaust(&c, FILES);
    assert_eq!(proxy.metric("kube_splice_refused_connections_total reason=overload"), 6);
    let hoarder = c.pod.sending_from(ip("10.244.1.100"));
    let _crowd: Vec<_> = (0..200).map(|_| hoarder.try_connect(hogs[0].tcp(), TIMEOUT)).collect();
    proxy.assert_rests();
    held[0].assert_echoes(4 << 20);
    assert_eq!(proxy.health("/healthz"), 200);

    // A new listener and a rule update both need files.
    let late = c.service("late").ipv4_only().to(&[&c.green]).apply();
    eventually("the new Service has its rule", || {
        c.node.sh("nft list table ip kube-splice").contains(&format!("{} ", late.ip))
    });
    drop(held);
    c.pod.await_backend(late.tcp(), &c.green);
    c.pod.await_backend(hogs[0].tcp(), &c.red);
}

#[test]
fn at_the_file_limit_a_lost_watch_is_still_replaced() {
    let c = Cluster::with_api();
    // Other tests' Services take files too.
    let (proxy, hogs, _held) = exhaust(&c, 2 * FILES);
    c.api_link().cut();
    hogs[0].to(&[&c.red, &c.green]).apply();
    c.api_link().restore();
    let endpoints = format!("kube_splice_ready_endpoints namespace={} service=hog-0 protocol=TCP", c.namespace());
    proxy.await_metric(&endpoints, 2);
}

/// Its name sorts first, so at a start it is served first.
fn assert_a_wide_service_leaves_room(c: &Cluster, launch: Launch) {
    let ports: Vec<_> = (1..=1000).map(|n| json!({"name": format!("p{n}"), "protocol": "TCP", "port": n})).collect();
    c.service("a-wide-one").ipv4_only().spec(json!({"ports": ports})).apply();
    let early = c.service("early").ipv4_only().to(&[&c.red]).apply();
    let proxy = launch.start();
    let late = c.service("late").ipv4_only().to(&[&c.green]).apply();
    c.pod.await_backend(late.tcp(), &c.green);
    let _connections: Vec<_> = (0..20).map(|_| c.pod.open(early.tcp())).collect();
    assert_eq!(proxy.logged(&["a-wide-one"]).len(), 1);
    proxy.await_log(&["a-wide-one", "quota of listeners"]);
}

#[test]
fn a_service_with_more_ports_than_there_are_files_leaves_room_for_others() {
    let c = Cluster::new();
    assert_a_wide_service_leaves_room(&c, c.proxy().max_fds(FILES));
}

#[test]
fn a_service_with_more_ports_than_the_port_range_leaves_room_for_others() {
    let c = Cluster::new();
    assert_a_wide_service_leaves_room(&c, c.proxy().flag("--proxy-port-range=2000+500"));
}

#[test]
fn datagrams_that_find_the_queue_full_are_counted() {
    let c = Cluster::new();
    let _sink = c.red.bind(Type::DGRAM, 9000);
    let dns = c.service("dns").to(&[&c.red]).target_port(9000).apply();
    let proxy = c.start();
    let flow = c.pod.flow(dns.udp());
    let relayed = || proxy.metric("kube_splice_bytes_total service=dns direction=to_backend");
    proxy.freeze();
    (0..10_000).for_each(|_| assert_eq!(flow.0.send(&[0; 1000]).unwrap(), 1000));
    proxy.thaw();
    let dropped = || proxy.metric("kube_splice_dropped_datagrams_total service=dns reason=queue_full");
    eventually("each datagram is relayed or counted", || relayed() / 1000 + dropped() == 10_000);
    assert!(dropped() > 0);
}

#[test]
fn a_service_that_leaks_connections_leaves_room_for_others() {
    let c = Cluster::new();
    let [leaky, modest] = ["leaky", "modest"].map(|name| c.service(name).to(&[&c.red]).apply());
    let proxy = c.proxy().max_fds(FILES).start();
    let held = hoard(&c.pod, leaky.tcp());
    assert!((FILES / 5..=FILES * 3 / 8).contains(&held.len()), "it got {} connections", held.len());
    let _others: Vec<_> = (0..20).map(|_| c.pod.open(modest.tcp())).collect();
    c.pod.assert_reaches([modest.udp()], &[&c.red]);
    // The quota is the Service's, whatever the family, so the pod's other address gets its part of the same.
    let more = hoard(&c.pod, Target::tcp(leaky.ip6, 80));
    assert!((1..held.len() * 2 / 3).contains(&more.len()), "it got {} more", more.len());
    assert!(proxy.metric("kube_splice_refused_connections_total service=leaky") > 0);
    assert_eq!(proxy.metric("kube_splice_refused_connections_total service=modest"), 0);
}

#[test]
fn a_flood_of_flows_evicts_only_its_own() {
    let c = Cluster::new();
    let flooded = c.service("flooded").to(&[&c.red]).apply();
    let calm = c.service("calm").to(&[&c.red, &c.green, &c.blue]).apply();
    let proxy = c.proxy().flag("--udp-timeout=1h").max_fds(FILES).start();
    let flow = c.pod.flow(calm.udp());
    let backend = flow.ask().backend;
    c.pod.tally(flooded.udp(), 2 * FILES);
    assert!(proxy.metric("kube_splice_evicted_flows_total service=flooded") > FILES);
    assert!(proxy.metric("kube_splice_active_connections service=flooded") <= FILES / 2);
    assert_eq!(flow.ask().backend, backend);
    let _connections: Vec<_> = (0..40).map(|_| c.pod.open(calm.tcp())).collect();
    c.pod.tally(calm.udp(), 20);
    assert_eq!(proxy.series("kube_splice_evicted_flows_total service=calm"), [0.0]);
}

#[test]
fn flows_are_capped_and_the_oldest_keep_their_ports() {
    /// Three quarters of what the node's reserve leaves of 28,232 source ports.
    const CAP: usize = 18_528;
    let c = Cluster::new();
    // The backend answers with the source port, which tells one flow from the next.
    let _backend =
        c.red.serve_udp(9000, |socket, client, _| drop(socket.send_to(&client.port().to_be_bytes(), client)));
    let ports = json!({"ports": [{"name": "udp", "protocol": "UDP", "port": 5683}]});
    let devices = c.service("devices").spec(ports).to(&[&c.red]).target_port(9000).apply();
    let proxy = c.proxy().flag("--udp-timeout=1h").start();
    // Where the hard limit on files is below about 37,000, half of the free files is the lower quota.
    proxy.await_metric("kube_splice_files_used", 2);
    let quota = CAP.min((proxy.metric("kube_splice_files_limit") - 2).div_ceil(2));
    let open = |count| (0..count).map(|_| c.pod.flow(Target::udp(devices.ip, 5683))).collect::<Vec<_>>();
    let source_ports = |flows: &[Flow]| {
        flows.iter().for_each(|flow| assert_eq!(flow.0.send(b"?").unwrap(), 1));
        flows.iter().map(|flow| flow.receive(TIMEOUT).expect("a flow was not served")).collect::<Vec<_>>()
    };
    let oldest = open(32);
    let oldest_ports = source_ports(&oldest);
    for _ in 1..quota / 32 {
        source_ports(&open(32));
    }
    source_ports(&open(quota % 32));
    assert_eq!(proxy.series("kube_splice_evicted_flows_total service=devices"), [0.0]);
    for _ in 0..5 {
        source_ports(&open(32));
    }
    assert_eq!(proxy.metric("kube_splice_active_connections service=devices"), quota);
    assert_eq!(proxy.metric("kube_splice_evicted_flows_total service=devices"), 5 * 32);
    assert_eq!(source_ports(&oldest), oldest_ports);
}

#[test]
fn a_crowd_on_the_health_port_takes_neither_files_nor_the_port() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.red]).apply();
    let proxy = c.proxy().max_fds(FILES).start();
    let health = Target::tcp(c.node.ip, 10256);
    let crowd: Vec<_> = (0..FILES).filter_map(|_| c.outside.try_connect(health, TIMEOUT).ok()).collect();
    let _connections: Vec<_> = (0..100).map(|_| c.pod.open(web.tcp())).collect();
    assert!(proxy.open_fds("") < FILES - 50, "{} files are open", proxy.open_fds(""));
    eventually("/healthz answers", || c.node.try_get(c.node.ip, 10256, "/healthz").is_ok_and(|r| r.status == 200));
    drop(crowd);
}

/// With 48 ephemeral ports, 60 connections fit only if two backends can be dialled from the same port.
#[test]
fn ephemeral_ports_are_shared_between_backends() {
    let c = Cluster::new();
    let [plain, kept] = ["plain", "kept"].map(|name| c.service(name).with_node_ports().to(&[&c.red, &c.green]));
    let (plain, kept) = (plain.apply(), kept.external_local().apply());
    c.node.sysctl("ipv4/ip_local_port_range", "40000 40047");
    let _proxy = c.start();
    for (service, source) in [(plain, ip("10.244.1.1")), (kept, c.outside.ip)] {
        let open: Vec<_> = (0..60).map(|_| c.outside.open(service.node_ports(&[c.node.ip])[0])).collect();
        assert!(open.iter().all(|(_, answer)| answer.client == source));
    }
}

#[test]
fn a_full_port_range_harms_only_the_services_that_do_not_fit() {
    let c = Cluster::new();
    let _taken = UdpSocket::from(c.node.bind(Type::DGRAM, 2000));
    let first = c.service("first").ipv4_only().to(&[&c.red]).apply();
    let proxy = c.proxy().flag("--proxy-port-range=2000-2003").start();
    for n in 0..5 {
        c.service(&format!("later-{n}")).ipv4_only().to(&[&c.green]).apply();
    }
    proxy.await_log(&["default/later-", "--proxy-port-range"]);
    c.pod.assert_reaches(first.ipv4(), &[&c.red]);
    proxy.assert_rests();
}
