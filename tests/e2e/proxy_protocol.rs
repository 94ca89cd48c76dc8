//! The PROXY protocol header that TCP backends can ask for.

mod restarts;
mod servers;

use std::net::{IpAddr, SocketAddr};
use std::thread;

use serde_json::json;

use crate::beside::paths::assert_in_kernel;
use crate::debugging::{explain, says};
use crate::harness::{Acceptor, Cluster, Connection, Host, Lack, Mode, Outcome, Protocol, Service, Target};
use crate::harness::{TIMEOUT, each_mode, eventually, ip, noise, selecting};

each_mode!(every_frontend_names_the_client_and_what_it_dialled);

const ANNOTATION: &str = "kube-splice/proxy-protocol";
/// The TCP port of the backends that these tests play.
const PORT: u16 = 9000;
const SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";

/// Its UDP port leads to the standard backend.
fn service(c: &Cluster, name: &str, version: &str, backends: &[&Host]) -> Service {
    c.service(name).annotated(ANNOTATION, version).to(backends).target_ports(PORT, Service::BACKEND_PORT)
}

fn tcp_only(targets: Vec<Target>) -> impl Iterator<Item = Target> {
    targets.into_iter().filter(|target| target.protocol == Protocol::Tcp)
}

/// The header for the addresses that the client's own socket has, written from the protocol's specification.
fn header(version: &str, client: &Connection) -> Vec<u8> {
    let (from, to) = (client.0.local_addr().unwrap(), client.0.peer_addr().unwrap());
    if version == "v1" {
        let family = if from.is_ipv4() { "TCP4" } else { "TCP6" };
        return format!("PROXY {family} {} {} {} {}\r\n", from.ip(), to.ip(), from.port(), to.port()).into();
    }
    let octets = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let kind: &[u8] = if from.is_ipv4() { b"\x21\x11\0\x0c" } else { b"\x21\x21\0\x24" };
    [SIGNATURE, kind, &octets(from), &octets(to), &from.port().to_be_bytes(), &to.port().to_be_bytes()].concat()
}

/// Checks that the backend gets `expected` while the client is silent, and then nothing but the client's bytes.
#[track_caller]
fn assert_begins_with(expected: &[u8], (client, server): &(Connection, Connection)) {
    assert_eq!(server.receive(expected.len()).escape_ascii().to_string(), expected.escape_ascii().to_string());
    client.send(b"data");
    assert_eq!(server.receive(4), b"data");
}

#[track_caller]
fn assert_announced(version: &str, backend: &Acceptor, client: &Host, targets: Vec<Target>) {
    for target in tcp_only(targets) {
        let pair = backend.pair(client, target);
        assert_begins_with(&header(version, &pair.0), &pair);
    }
}

fn every_frontend_names_the_client_and_what_it_dialled(c: &Cluster) {
    let backend = c.red.acceptor(PORT);
    let publish = |version, number| {
        let service = service(c, version, version, &[&c.red]).load_balancer(&c.external_ips(number));
        service.spec(json!({"externalIPs": c.external_ips(number + 1)}))
    };
    // The dials for the outsiders of the second have their clients' addresses.
    let services = [("v1", publish("v1", 1).apply(), 1), ("v2", publish("v2", 3).external_local().apply(), 3)];
    let _proxy = c.start();
    for (version, web, number) in services {
        let external = [web.at(&c.external_ips(number)), web.at(&c.external_ips(number + 1))].concat();
        let outer = [web.node_ports(&c.node.ips()), external].concat();
        assert_announced(version, &backend, &c.outside, outer.clone());
        for client in [&c.pod, &c.node] {
            assert_announced(version, &backend, client, [web.cluster_ips(), outer.clone()].concat());
        }
        // A node port has the address that was dialled, of all that the node has.
        assert_announced(version, &backend, &c.pod, web.node_ports(&[ip("10.244.1.1")]));
        let flow = c.pod.flow(web.udp());
        flow.0.send(b"query").unwrap();
        assert_eq!(flow.receive(TIMEOUT).unwrap(), b"red 10.244.1.1\nquery");
    }
}

#[test]
fn neither_the_landing_address_nor_a_kept_address_changes_the_header() {
    let c = Cluster::new();
    let backend = c.blue.acceptor(PORT);
    let web = service(&c, "web", "v2", &[&c.blue]).with_node_ports().apply();
    c.add_pods(&[&c.pod, &c.blue]);
    let mut spec = selecting(&[&c.pod]);
    spec["policyTypes"] = json!(["Egress"]);
    spec["egress"] = json!([{"to": [selecting(&[&c.blue])]}]);
    c.set_policy("egress", spec);
    let _proxy = c.policy_proxy("enforce").flag("--preserve-client-ip").start();
    eventually("there are landing addresses", || c.node.routing().matches("proto 108").count() == 2);
    assert_announced("v2", &backend, &c.pod, [web.cluster_ips(), web.node_ports(&c.node.ips())].concat());
    let (_client, server) = backend.pair(&c.pod, web.tcp());
    assert_eq!(server.0.peer_addr().unwrap().ip().to_canonical(), c.pod.ip);
}

#[test]
fn the_header_comes_before_bulk_and_before_a_fin_and_is_not_counted() {
    let c = Cluster::new();
    let backend = c.red.acceptor(PORT);
    let web = service(&c, "web", "v2", &[&c.red]).apply();
    let proxy = c.proxy().flag("-v=4").start();
    let bulk = noise(1, 4 << 20);
    for sent in [&[][..], &bulk] {
        // The bytes and the FIN are there before the proxy sees the client.
        let (first, rest) = sent.split_at(sent.len().min(30_000));
        proxy.freeze();
        let client = c.pod.connect(web.tcp());
        let expected = [&header("v2", &client), sent].concat();
        client.send(first);
        if rest.is_empty() {
            client.finish();
        }
        proxy.thaw();
        thread::scope(|scope| {
            if !rest.is_empty() {
                scope.spawn(|| {
                    client.send(rest);
                    client.finish();
                });
            }
            assert!(backend.accept().rest() == (expected, Outcome::Closed), "the stream differs");
        });
        proxy.await_log(&["connection ended", &format!("bytes_to_backend={} ", sent.len())]);
    }
    assert_eq!(proxy.metric("kube_splice_bytes_total direction=to_backend protocol=TCP"), bulk.len());
    assert!(proxy.metric("kube_splice_spliced_bytes_total") > 0);
}

#[test]
fn the_smallest_buffers_and_segments_take_the_header_whole() {
    let c = Cluster::new();
    let listener = c.red.bind(socket2::Type::STREAM, PORT);
    listener.set_recv_buffer_size(1).unwrap();
    listener.set_tcp_mss(88).unwrap();
    listener.set_read_timeout(Some(TIMEOUT)).unwrap();
    listener.listen(1).unwrap();
    let web = service(&c, "web", "v1", &[&c.red]).apply();
    let _proxy = c.start();
    c.node.sysctl("ipv4/tcp_wmem", "4096 4096 4096");
    let client = c.pod.connect(Target::tcp(web.ip6, 80));
    let server = Connection(listener.accept().unwrap().0.into());
    assert_begins_with(&header("v1", &client), &(client, server));
}

#[test]
fn of_two_endpoints_that_accept_only_the_winner_gets_the_header() {
    let c = Cluster::new();
    let backends = [c.red.acceptor(PORT), c.green.acceptor(PORT)];
    let web = service(&c, "web", "v2", &[&c.red, &c.green]).apply();
    let proxy = c.start();
    c.red.vanish();
    c.green.vanish();
    let client = c.pod.connect(web.tcp());
    client.finish();
    let expected = header("v2", &client);
    let connects = || c.node.sh(&format!("ss -Htn state syn-sent dport = {PORT}")).lines().count();
    eventually("both endpoints are dialled", || connects() == 2);
    proxy.freeze();
    c.red.reappear();
    c.green.reappear();
    let servers = backends.each_ref().map(Acceptor::accept);
    proxy.thaw();
    let mut streams = servers.each_ref().map(Connection::rest);
    streams.sort_by_key(|(bytes, _)| bytes.len());
    assert_eq!(streams, [(Vec::new(), Outcome::Reset), (expected, Outcome::Closed)]);
}

#[test]
fn a_change_applies_to_new_connections_and_a_mistake_is_explained() {
    let c = Cluster::new();
    let backend = c.red.acceptor(PORT);
    let web = service(&c, "web", "v3", &[&c.red]).annotated("kubesplice/balance", "random");
    // The probes of `explain` go to the standard backend.
    web.target_port(Service::BACKEND_PORT).apply();
    let proxy = c.start();
    let words =
        ["\"v3\" is ignored, so backends get no header: use v1 or v2", "nearest known one is kube-splice/balance"];
    says(&c.proxy(), &explain(&web), 0, &words);
    assert_eq!(words.map(|words| proxy.logged(&["WARN", "default/web", words]).len()), [1, 1]);

    web.apply();
    proxy.settle();
    let without = backend.pair(&c.pod, web.tcp());
    assert_begins_with(b"", &without);
    web.annotated(ANNOTATION, "v1").apply();
    proxy.settle();
    c.red.vanish();
    let dialling = c.pod.connect(web.tcp());
    proxy.await_metric("kube_splice_active_connections service=web", 2);
    web.annotated(ANNOTATION, "v2").apply();
    proxy.settle();
    c.red.reappear();
    assert_begins_with(&header("v1", &dialling), &(dialling, backend.accept()));
    assert_begins_with(b"", &without);
    assert_announced("v2", &backend, &c.pod, vec![web.tcp()]);
}

#[test]
fn an_address_that_conntrack_does_not_tell_is_not_guessed() {
    let c = Cluster::using(Mode::Nftables);
    let backend = c.red.acceptor(PORT);
    let several = service(&c, "several", "v1", &[&c.red]).with_node_ports().apply();
    let single = service(&c, "single", "v1", &[&c.red]).apply();
    let proxy = c.proxy().lacking(&[Lack::Xtables]).start();
    assert_announced("v1", &backend, &c.pod, single.cluster_ips());
    for target in tcp_only(several.cluster_ips()) {
        assert_begins_with(b"PROXY UNKNOWN\r\n", &backend.pair(&c.pod, target));
    }
    assert_eq!(proxy.logged(&["WARN", "default/several", "PROXY header names no addresses"]).len(), 1);
}

#[test]
fn beside_kube_proxy_every_tcp_client_is_taken_unless_the_service_says_never() {
    let c = Cluster::new();
    let backend = c.red.acceptor(PORT);
    let web = service(&c, "web", "v2", &[&c.red]).apply();
    let never = service(&c, "never", "v2", &[&c.red]).annotated("kube-splice/serve", "never").apply();
    c.imitate_kube_proxy([web.cluster_ips(), never.cluster_ips()].concat(), &[&c.blue]);
    let proxy = c.proxy_beside().start();
    assert_announced("v2", &backend, &c.pod, web.cluster_ips());
    assert_in_kernel(&c.pod, [web.udp(), never.tcp()]);
    assert_eq!(proxy.logged(&["WARN", "default/never", "kube-proxy, which sends no header"]).len(), 1);
    assert_eq!(proxy.logged(&["WARN", "default/web"]), [""; 0]);
    proxy.stop();

    let without_lease = c.proxy_beside().mode(Mode::Direct).start();
    without_lease.await_log(&["WARN", "default/web", "despite kube-splice/proxy-protocol, it is left to kube-proxy"]);
}
