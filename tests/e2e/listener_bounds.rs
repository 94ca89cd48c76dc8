//! Listeners leave source ports and file descriptors to connections, and a Service that lacks one is reported.

use std::ops::Range;

use serde_json::json;

use crate::debugging::{explain, says};
use crate::harness::{Cluster, Mode, Service, TIMEOUT, Target, each_mode, eventually};

each_mode!(huge_services_leave_source_ports, huge_services_leave_file_descriptors);

const EPHEMERAL: &str = "ipv4/ip_local_port_range";
const UNSERVED: &str = "kube_splice_unserved_service_ports";

/// Publishes the Service for IPv4, with these ports in both protocols beside the usual two.
fn apply_wide(c: &Cluster, service: Service, numbers: Range<u16>) -> Service {
    let mut objects = service.ipv4_only().objects();
    for number in numbers {
        for protocol in ["TCP", "UDP"] {
            let name = format!("p{number}-{}", protocol.to_lowercase());
            let port = |number| json!({"name": name, "protocol": protocol, "port": number});
            objects[0]["spec"]["ports"].as_array_mut().unwrap().push(port(number));
            objects[1]["ports"].as_array_mut().unwrap().push(port(Service::BACKEND_PORT));
        }
    }
    c.publish(&service.name, objects);
    service
}

fn local_balancer(c: &Cluster, name: &str, number: u8) -> Service {
    c.service(name).ipv4_only().load_balancer(&c.external_ips(number)[..1]).external_local().to(&[&c.red])
}

fn health_of(c: &Cluster, service: &Service) -> Option<u16> {
    c.outside.try_get(c.node.ip, service.health_port(), "/healthz").ok().map(|response| response.status)
}

/// Holds so many connections and so many flows at once.
#[track_caller]
fn assert_carries(c: &Cluster, service: &Service, count: usize) {
    let _connections: Vec<_> = (0..count).map(|_| c.pod.open(service.tcp())).collect();
    let flows: Vec<_> = (0..count).map(|_| c.pod.flow(service.udp())).collect();
    for flow in &flows {
        flow.ask();
    }
}

/// The listeners want the ephemeral range as their proxy ports, or in `direct` as their frontends' ports.
fn huge_services_leave_source_ports(c: &Cluster) {
    c.node.sysctl(EPHEMERAL, "40000 40119");
    for (name, numbers) in [("huge-a", 40_000..40_060), ("huge-b", 40_060..40_120)] {
        apply_wide(c, c.service(name).to(&[&c.green]), numbers);
    }
    let small = c.service("small").to(&[&c.red]).apply();
    let proxy = c.proxy().flag("--proxy-port-range=40000-40119").start();
    assert_carries(c, &small, 35);
    let _of_the_node: Vec<_> = (0..15).map(|_| c.node.open(Target::tcp(c.red.ip, Service::BACKEND_PORT))).collect();
    assert!(proxy.metric(UNSERVED) > 0);

    let taken = || c.proxy_ports().iter().filter(|(_, port)| (40_000..40_120).contains(port)).count();
    let before = taken();
    // Reserved ports are no source ports, so listeners may have them all.
    c.node.sysctl(EPHEMERAL, "40000 41999");
    c.node.sysctl("ipv4/ip_local_reserved_ports", "40000-40119");
    eventually("the listeners take the reserved ports", || taken() > before);
}

fn huge_services_leave_file_descriptors(c: &Cluster) {
    let huge = ["huge-a", "huge-b", "huge-c"].map(|name| apply_wide(c, c.service(name).to(&[&c.green]), 1000..1100));
    let early = c.service("small").to(&[&c.red]).apply();
    let proxy = c.proxy().max_fds(600).start();
    eventually("the file descriptors are counted", || proxy.metric("kube_splice_files_used") > 0);
    assert!(proxy.metric("kube_splice_files_used") <= proxy.metric("kube_splice_files_limit") / 2);
    assert_carries(c, &early, 50);

    // These need more than the huge ones had left.
    let late: Vec<_> = (0..20).map(|n| c.service(&format!("late-{n}")).to(&[&c.red]).apply()).collect();
    for target in late.iter().flat_map(Service::cluster_ips) {
        c.pod.await_backend(target, &c.red);
    }
    for service in late.iter().chain(&huge) {
        service.delete();
    }
    proxy.await_metric(UNSERVED, 0);
}

#[test]
fn the_default_range_is_left_for_free_ports_and_not_for_ephemeral_ones() {
    let c = Cluster::new();
    c.node.sysctl(EPHEMERAL, "60900 60999");
    c.node.sysctl("ipv4/ip_local_reserved_ports", "32768-60859,61010-65535");
    let wide = apply_wide(&c, c.service("wide").to(&[&c.red]), 1000..1150);
    let proxy = c.start();
    assert_eq!(proxy.metric(UNSERVED), 0);
    assert_carries(&c, &wide, 40);
    let ports = c.proxy_ports();
    let count = |range: Range<u16>| ports.iter().filter(|(_, port)| range.contains(port)).count() / 2;
    assert_eq!([61_000..61_010, 60_860..60_900, 60_900..61_000, 11_000..12_000].map(count), [10, 40, 33, 68]);
}

#[test]
fn a_service_that_lacks_listeners_is_named_and_passes_its_health_check_while_a_port_works() {
    let c = Cluster::new();
    let (huge, small) = (local_balancer(&c, "huge", 1).apply(), local_balancer(&c, "small", 2).apply());
    let proxy = c.proxy().flag("--proxy-port-range=2000-2039").start();
    let node_health = || c.outside.get(c.node.ip, 10256, "/healthz");
    assert_eq!([health_of(&c, &huge), health_of(&c, &small)], [Some(200); 2]);

    apply_wide(&c, huge.clone(), 1000..1050);
    eventually("the lack is reported", || proxy.metric(UNSERVED) > 0);
    proxy.settle();
    assert_eq!([health_of(&c, &huge), health_of(&c, &small)], [Some(200); 2]);
    assert_eq!([node_health().status, proxy.health("/livez")], [200; 2]);
    // Of its 51 ports in each protocol, 40 - 10 - 2 listeners serve at most 28.
    assert!(proxy.metric(UNSERVED) >= 46);
    assert_eq!(node_health().json()["unservedServicePorts"], proxy.metric(UNSERVED));
    says(&c.proxy(), "doctor", 1, &["not served for Service default/huge", "quota of listeners"]);
    says(&c.proxy(), &format!("explain {}:1049", huge.ip), 1, &["is not served", "quota of listeners"]);
    says(&c.proxy(), &explain(&small), 0, &["It answers"]);

    huge.apply();
    proxy.await_metric(UNSERVED, 0);
    assert_eq!(node_health().json().get("unservedServicePorts"), None);
}

#[test]
fn only_a_service_that_outsiders_cannot_reach_fails_its_health_check() {
    let c = Cluster::new();
    let first = local_balancer(&c, "first", 1).apply();
    let _proxy = c.proxy().flag("--proxy-port-range=2000-2001").start();
    let second = local_balancer(&c, "second", 2).apply();
    eventually("the second Service's check fails", || health_of(&c, &second) == Some(503));
    assert_eq!(health_of(&c, &first), Some(200));
    first.delete();
    eventually("the second Service's check passes", || health_of(&c, &second) == Some(200));
}

#[test]
fn a_health_check_gets_its_port_from_an_unused_listener() {
    let c = Cluster::new();
    let late = local_balancer(&c, "late", 1);
    let port = late.health_port();
    let early = c.service("early").ipv4_only().to(&[&c.green]).apply();
    let proxy = c.proxy().flag(&format!("--proxy-port-range={port}-{}", port + 9)).start();
    assert_eq!(c.proxy_ports().iter().filter(|(_, taken)| *taken == port).count(), 2);
    late.apply();
    proxy.await_log(&["moving 1 unused listeners"]);
    eventually("the check passes", || health_of(&c, &late) == Some(200));
    c.pod.assert_reaches(early.ipv4(), &[&c.green]);
}

#[test]
fn a_successor_closes_unused_listeners_that_take_too_many_file_descriptors() {
    for mode in [Mode::Nftables, Mode::Direct] {
        let upgrade = move || {
            let c = Cluster::using(mode);
            let huge = apply_wide(&c, c.service("huge").to(&[&c.green]), 10..50);
            let wider = apply_wide(&c, c.service("wider").to(&[&c.green]), 1000..1200);
            let small = c.service("small").to(&[&c.red]).apply();
            let old = c.start();
            let (connection, _) = c.pod.open(wider.tcp());
            let flow = c.pod.flow(huge.udp());
            let source = flow.ask().client;
            let new = c.proxy().max_fds(600).start();
            old.stop();
            assert!(new.metric(UNSERVED) > 0);
            assert_carries(&c, &small, 50);
            connection.assert_echoes(1000);
            assert_eq!(flow.ask().client, source);
            c.pod.assert_reaches([wider.tcp()], &[&c.green]);
        };
        std::thread::spawn(upgrade).join().unwrap();
    }
}

#[test]
fn connections_outlive_a_listener_that_makes_room() {
    for mode in [Mode::Nftables, Mode::Direct] {
        let crowd = move || {
            let c = Cluster::using(mode);
            let wide = apply_wide(&c, c.service("wide").to(&[&c.red]), 1000..1040);
            let proxy = c.proxy().max_fds(600).start();
            let targets: Vec<_> = (1000..1040).map(|port| Target::tcp(wide.ip, port)).collect();
            let connections: Vec<_> = targets.iter().map(|target| c.pod.open(*target).0).collect();
            for n in 0..5 {
                apply_wide(&c, c.service(&format!("other-{n}")).to(&[&c.green]), 1000..1040);
            }
            proxy.settle();
            says(&c.proxy(), &format!("explain {}:1039", wide.ip), 1, &["1039/TCP is not served"]);
            for connection in &connections {
                connection.assert_echoes(1000);
            }
        };
        std::thread::spawn(crowd).join().unwrap();
    }
}

#[test]
fn listeners_move_off_ports_that_become_ephemeral_in_an_upgrade_or_a_restart() {
    let c = Cluster::new();
    let wide = apply_wide(&c, c.service("wide").to(&[&c.green]), 1000..1090);
    let launch = c.proxy().flag("--proxy-port-range=20000-20299");
    let taken = |range: Range<u16>| c.proxy_ports().iter().filter(|(_, port)| range.contains(port)).count() / 2;
    let old = launch.start();
    let (connection, _) = c.pod.open(wide.tcp());
    old.freeze();
    c.node.sysctl(EPHEMERAL, "20000 20089");
    let new = launch.spawn();
    old.thaw();
    new.await_ready();
    old.stop();
    eventually("two thirds of the ephemeral ports are free", || taken(20_000..20_090) == 30);
    connection.assert_echoes(1000);
    new.await_metric(UNSERVED, 0);
    // The dataplane counts the listeners' ports once a second.
    let open = |_| {
        let connection = c.pod.try_connect(wide.tcp(), TIMEOUT).ok()?;
        // A reset leaves no port in `TIME_WAIT`.
        connection.socket().set_linger(Some(std::time::Duration::ZERO)).unwrap();
        connection.greeting().is_ok().then_some(connection)
    };
    eventually("the freed ports are used", || (0..40).map(open).collect::<Option<Vec<_>>>().is_some());
    new.await_metric("kube_splice_active_connections", 1);
    assert_carries(&c, &wide, 40);

    new.kill();
    c.node.sysctl(EPHEMERAL, "20090 20149");
    let restarted = launch.start();
    assert!(taken(20_090..20_150) <= 20);
    assert_eq!(restarted.metric(UNSERVED), 0);
    c.pod.assert_reaches(wide.ipv4(), &[&c.green]);
}
