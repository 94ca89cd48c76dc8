//! One client costs no other client anything, and the node's own programs neither.

use std::io::{ErrorKind, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use crate::harness::{Cluster, Connection, Host, Outcome, Proxy, TIMEOUT, Target, each_mode, eventually, noise};

each_mode!(only_a_privileged_client_on_the_node_gets_a_privileged_port);

const EVICTED: &str = "kube_splice_closed_connections_total reason=evicted";

/// Opens connections until the proxy sheds one, which it must do with a reset.
pub fn hoard(client: &Host, target: Target) -> Vec<Connection> {
    let mut held = Vec::new();
    loop {
        assert!(held.len() < 1000, "nothing is shed");
        match client.try_connect(target, TIMEOUT).and_then(|new| new.greeting().map(|_| new)) {
            Ok(connection) => held.push(connection),
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::ConnectionReset);
                return held;
            }
        }
    }
}

fn count_open(connections: &[Connection]) -> usize {
    connections.iter().filter(|connection| connection.0.peer_addr().is_ok()).count()
}

/// One hoarder is stopped early. A second takes the rest and then half of all, and neither costs a third anything.
fn assert_hoarders_give_way(c: &Cluster, proxy: &Proxy, target: Target) -> Vec<Connection> {
    let first = hoard(&c.pod, target);
    let modest: Vec<_> = (0..10).map(|_| c.outside.open(target).0).collect();
    assert_eq!(proxy.metric(EVICTED), 0);
    proxy.await_log(&["WARN", &format!("client {}", c.pod.ip)]);

    let second = hoard(&c.green, target);
    assert!(second.len() > first.len() * 2 / 5, "{} and then {}", first.len(), second.len());
    let late: Vec<_> = (0..10).map(|_| c.outside.open(target).0).collect();
    eventually("the hoarders have equal parts", || count_open(&first).abs_diff(count_open(&second)) <= 12);
    let lost = || first.len() + second.len() - count_open(&first) - count_open(&second);
    eventually("each loss is counted", || proxy.metric(EVICTED) == lost());
    for connection in [&first[0], &second[0]].into_iter().chain(&modest).chain(&late) {
        connection.assert_echoes(10);
    }
    [first, second].into_iter().flatten().collect()
}

#[test]
fn the_client_that_holds_most_of_a_services_descriptors_gives_way() {
    let c = Cluster::new();
    let web = c.service("web").with_node_ports().to(&[&c.red]).apply();
    let proxy = c.proxy().max_fds(600).flag("--workers=3").start();
    assert_hoarders_give_way(&c, &proxy, web.node_ports(&[c.node.ip])[0]);
}

#[test]
fn the_client_that_holds_most_source_ports_gives_way_and_the_node_keeps_its_reserve() {
    let c = Cluster::new();
    let web = c.service("web").with_node_ports().to(&[&c.red]).apply();
    c.node.sysctl("ipv4/ip_local_port_range", "40000 40199");
    let proxy = c.proxy().flag("--workers=3").start();
    let explanation = || c.proxy().command(&["explain", &web.tcp().address.to_string()]).1;
    assert!(!explanation().contains("source ports"));
    let _held = assert_hoarders_give_way(&c, &proxy, web.node_ports(&[c.node.ip])[0]);
    assert!(explanation().contains(&format!("source ports to {}:8080 are short", c.red.ip)));
    let _probes: Vec<_> = (0..20).map(|_| c.node.open(Target::tcp(c.red.ip, 8080))).collect();
}

#[test]
fn a_client_that_hoards_on_every_service_leaves_room_on_each_also_after_an_upgrade() {
    let c = Cluster::new();
    let services: Vec<_> = (0..5).map(|n| c.service(&format!("web-{n}")).ipv4_only().to(&[&c.red]).apply()).collect();
    let launch = c.proxy().max_fds(1000);
    let old = launch.start();
    let held: Vec<_> = services.iter().flat_map(|service| hoard(&c.pod, service.tcp())).collect();
    let new = launch.start();
    old.stop();
    assert_eq!(c.pod.outcome(services[4].tcp()), Outcome::Reset);
    let _others: Vec<_> = services.iter().flat_map(|service| (0..4).map(|_| c.green.open(service.tcp()))).collect();
    c.green.assert_reaches([services[0].udp()], &[&c.red]);
    let lost = || held.len() - count_open(&held);
    eventually("each loss is counted", || new.metric(EVICTED) == lost());
    assert!(lost() <= 20, "the hoarder has lost {} connections to 20 others", lost());
}

/// The client closes first, so each connection leaves a port of the node in `TIME_WAIT`.
fn make_short_connections(client: &Host, target: Target) {
    for _ in 0..500 {
        let (connection, _) = client.open(target);
        connection.finish();
        assert_eq!(connection.rest().1, Outcome::Closed);
    }
}

#[test]
fn short_connections_neither_run_out_of_source_ports_nor_take_the_nodes() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.red]).apply();
    c.node.sysctl("ipv4/ip_local_port_range", "40000 40199");
    c.node.sysctl("ipv4/tcp_tw_reuse", 0);
    let proxy = c.start();
    for ip in [web.ip, web.ip6] {
        make_short_connections(&c.pod, Target::tcp(ip, 80));
        let _probes: Vec<_> =
            (0..20).map(|_| c.node.open(Target::tcp(c.red.ips()[usize::from(ip.is_ipv6())], 8080))).collect();
    }
    proxy.await_metric("kube_splice_closed_connections_total reason=closed", 1000);
    let is_warned_of = || c.proxy().command(&["doctor"]).1.contains("net.ipv4.tcp_timestamps=1");
    assert!(!is_warned_of());
    c.node.sysctl("ipv4/tcp_timestamps", 0);
    assert!(is_warned_of());
}

/// The ports that the proxy has named for the first endpoint are closed to the kernel's choice for every other. A
/// successor knows nothing of those in `TIME_WAIT`.
#[test]
fn short_connections_to_one_endpoint_leave_the_reserve_of_another_and_survive_an_upgrade() {
    let c = Cluster::new();
    let [busy, hoarded] =
        [("busy", &c.blue), ("hoarded", &c.red)].map(|(name, host)| c.service(name).to(&[host]).apply());
    c.node.sysctl("ipv4/ip_local_port_range", "40000 40199");
    c.node.sysctl("ipv4/tcp_tw_reuse", 0);
    let old = c.start();
    make_short_connections(&c.pod, busy.tcp());
    let _held = hoard(&c.pod, hoarded.tcp());
    let _others: Vec<_> = (0..10).map(|_| c.green.open(hoarded.tcp())).collect();
    let _probes: Vec<_> = (0..20).map(|_| c.node.open(Target::tcp(c.red.ip, 8080))).collect();
    let _new = c.start();
    old.stop();
    make_short_connections(&c.pod, busy.tcp());
}

/// The first connections leave half of the ports in `TIME_WAIT`, where only the kernel could take them back.
#[test]
fn a_client_that_closes_all_and_hoards_again_leaves_the_node_its_reserve() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.red]).apply();
    c.node.sysctl("ipv4/ip_local_port_range", "40000 40199");
    c.node.sysctl("ipv4/tcp_tw_reuse", 0);
    let proxy = c.start();
    drop(hoard(&c.pod, web.tcp()));
    proxy.await_metric("kube_splice_active_connections", 0);
    let again = hoard(&c.pod, web.tcp());
    assert!(again.len() > 40, "it got {}", again.len());
    let _probes: Vec<_> = (0..16).map(|_| c.node.open(Target::tcp(c.red.ip, 8080))).collect();
}

#[test]
fn a_services_quota_does_not_refuse_a_client_that_holds_less_than_the_hoarders() {
    let c = Cluster::new();
    let services: Vec<_> = (0..4).map(|n| c.service(&format!("web-{n}")).ipv4_only().to(&[&c.red]).apply()).collect();
    let proxy = c.proxy().max_fds(1000).start();
    let _held: Vec<_> = [&c.pod, &c.green]
        .iter()
        .flat_map(|client| services[1..].iter().map(|service| hoard(client, service.tcp())))
        .collect();
    let modest = hoard(&c.node, services[0].tcp());
    assert!(modest.len() > proxy.metric("kube_splice_files_limit") / 2 / 4, "it got {}", modest.len());
}

#[test]
fn flows_on_many_services_leave_source_ports_for_another_client() {
    let c = Cluster::new();
    let _sink = c.red.bind(Type::DGRAM, 9000);
    let sink = |n| c.service(&format!("sink-{n}")).ipv4_only().to(&[&c.red]).target_port(9000).apply();
    let sinks: Vec<_> = (0..7).map(sink).collect();
    let dns = c.service("dns").to(&[&c.red]).apply();
    c.node.sysctl("ipv4/ip_local_port_range", "40000 40399");
    let proxy = c.start();
    for (sink, count) in sinks.iter().zip([300, 80, 20, 10, 10, 10, 10]) {
        for _ in 0..count {
            c.pod.flow(sink.udp()).0.send(b"a line").unwrap();
        }
        let total = |name| proxy.metric(&format!("kube_splice_{name}_total service={} protocol=UDP", sink.name));
        eventually("each has a flow or is dropped", || total("connections") + total("dropped_datagrams") == count);
    }
    assert!(proxy.metric("kube_splice_active_connections") >= 335, "the node's ports are not nearly gone");
    assert_eq!(c.green.tally(dns.udp(), 50)["red"], 50);
}

#[test]
fn finished_lookups_give_their_descriptors_to_connections() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.red]).apply();
    let proxy = c.proxy().max_fds(600).start();
    c.pod.tally(web.udp(), 200);
    assert_eq!(proxy.metric("kube_splice_active_connections"), 200);
    let mut held: Vec<_> = (0..40).map(|_| c.pod.open(web.tcp()).0).collect();
    proxy.await_metric("kube_splice_active_connections protocol=UDP", 0);
    held.extend(hoard(&c.pod, web.tcp()));
    assert!(held.len() > 130, "it got {}", held.len());
}

fn only_a_privileged_client_on_the_node_gets_a_privileged_port(c: &Cluster) {
    let tcp_backend = c.blue.acceptor(9000);
    let udp_backend = UdpSocket::from(c.blue.bind(Type::DGRAM, 9000));
    udp_backend.set_read_timeout(Some(TIMEOUT)).unwrap();
    let nfs = c.service("nfs").to(&[&c.blue]).target_port(9000).apply();
    let _proxy = c.start();
    for (client, port, is_privileged) in [(&c.node, 600, true), (&c.node, 1024, false), (&c.pod, 600, false)] {
        for Target { protocol, address } in nfs.cluster_ips() {
            let is_tcp = protocol == crate::harness::Protocol::Tcp;
            let kind = if is_tcp { Type::STREAM } else { Type::DGRAM };
            let socket = client.enter(|| Socket::new(Domain::for_address(address), kind, None)).unwrap();
            let any = crate::harness::ip(if address.is_ipv4() { "0.0.0.0" } else { "::" });
            socket.set_reuse_address(true).unwrap();
            socket.bind(&SocketAddr::new(any, port).into()).unwrap();
            socket.connect(&address.into()).unwrap();
            socket.send(b"mount").unwrap();
            let seen = if is_tcp {
                tcp_backend.accept().0.peer_addr().unwrap()
            } else {
                udp_backend.recv_from(&mut [0; 8]).unwrap().1
            };
            assert_eq!(
                seen.port() < 1024,
                is_privileged,
                "{} from port {port} to {address} came as {seen}",
                client.name
            );
        }
    }
}

const MEMORY: &str = "kube_splice_socket_memory_bytes";

/// Writes until the path takes no more, and returns how much that was.
fn write_until_stalled(mut stream: &TcpStream, data: &[u8]) -> usize {
    stream.set_write_timeout(Some(Duration::from_millis(100))).unwrap();
    let mut written = 0;
    while let Ok(count @ 1..) = stream.write(&data[written..]) {
        written += count;
    }
    written
}

/// The kernel's own figure for all TCP sockets of the node.
fn queued_on_node(c: &Cluster) -> usize {
    let listing = c.node.sh("ss -Htmn");
    let fields = listing.split(['(', ',']).filter_map(|field| field.strip_prefix(['r', 'w'])?.parse::<usize>().ok());
    fields.sum()
}

#[test]
fn a_reader_that_stops_after_a_fast_transfer_pins_little_memory_and_loses_nothing() {
    let c = Cluster::new();
    let backend = c.red.acceptor(9000);
    let web = c.service("web").to(&[&c.red]).target_port(9000).apply();
    let proxy = c.start();
    let data = noise(1, 48 << 20);
    let (client, server) = backend.pair(&c.pod, web.tcp());
    for (writer, reader) in [(&server, &client), (&client, &server)] {
        std::thread::scope(|scope| {
            scope.spawn(|| writer.send(&data));
            reader.receive(data.len());
        });
        let written = write_until_stalled(&writer.0, &data);
        eventually("the metric has what the kernel has", || proxy.metric(MEMORY) >= queued_on_node(&c).max(1));
        assert!((256 << 10..=3 << 19).contains(&proxy.metric(MEMORY)), "it holds {}", proxy.metric(MEMORY));
        assert!(reader.receive(written) == data[..written]);
        writer.0.set_write_timeout(Some(TIMEOUT)).unwrap();
        proxy.await_metric(MEMORY, 0);
    }
    for writer in [&client, &server] {
        write_until_stalled(&writer.0, &data);
    }
    eventually("the metric has what the kernel has", || proxy.metric(MEMORY) >= queued_on_node(&c).max(1));
    assert!(queued_on_node(&c) <= 3 << 19, "both directions hold {}", queued_on_node(&c));
}

#[test]
fn at_the_limit_of_socket_memory_the_client_that_holds_most_is_reset() {
    let c = Cluster::new();
    let backend = c.red.acceptor(9000);
    let web = c.service("web").to(&[&c.red]).target_port(9000).apply();
    c.red.sysctl("ipv4/tcp_wmem", "4096 16384 65536");
    let proxy = c.proxy().flag("--socket-memory-limit=4").flag("--workers=1").start();
    let data = noise(1, 16 << 20);
    let stall = |host| {
        let (client, server) = backend.pair(host, web.tcp());
        (write_until_stalled(&server.0, &data), client, server)
    };
    let (written, modest, _server) = stall(&c.green);
    let mut hoarded = Vec::new();
    eventually("a connection is evicted", || {
        hoarded.push(stall(&c.pod));
        // Bytes in the other direction must not make it look like a slow reader.
        for (_, client, _) in &hoarded {
            let _ = (&client.0).write(b"?");
        }
        proxy.metric(EVICTED) > 0
    });
    proxy.await_log(&["--socket-memory-limit", &format!("client {}", c.pod.ip)]);
    eventually("the limit holds", || proxy.metric(MEMORY) <= proxy.metric("kube_splice_socket_memory_limit_bytes"));
    assert!(modest.receive(written) == data[..written]);
}
