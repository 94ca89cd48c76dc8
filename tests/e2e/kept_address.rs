//! A dial that has its client's address: its port, its conntrack entry, and the client's own connections beside it.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr};

use serde_json::json;
use socket2::{Domain, Socket, Type};

use crate::harness::{
    Cluster, Host, Mode, Outcome, Protocol, Server, TIMEOUT, Target, each_mode, eventually, selecting,
};

each_mode!(
    netfilter: the_port_is_kept_with_the_address,
    the_clients_own_connections_from_the_same_port_go_on,
    a_plugin_on_the_endpoints_node_sees_the_client,
);

const PRESERVE: &str = "--preserve-client-ip";
const LOST: &str = "kube_splice_client_address_lost_total";
/// The backends on this port answer each message with the client's address and port.
const MIRROR: u16 = 9000;

fn serve_mirror(host: &Host) -> [Server; 2] {
    let canonical = |client: SocketAddr| SocketAddr::new(client.ip().to_canonical(), client.port()).to_string();
    let tcp = host.serve_tcp(MIRROR, move |stream| {
        while let (Ok(1), Ok(client)) = ((&stream).read(&mut [0]), stream.peer_addr()) {
            let _ = (&stream).write_all(canonical(client).as_bytes());
        }
    });
    [tcp, host.serve_udp(MIRROR, move |socket, client, _| drop(socket.send_to(canonical(client).as_bytes(), client)))]
}

/// A connection or flow to a mirror.
struct Session(Socket);

impl Session {
    /// With port 0 the kernel chooses one.
    fn open(client: &Host, port: u16, target: Target) -> Self {
        let kind = if target.protocol == Protocol::Tcp { Type::STREAM } else { Type::DGRAM };
        let socket = client.enter(|| Socket::new(Domain::for_address(target.address), kind, None)).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        if port != 0 {
            socket.set_reuse_address(true).unwrap();
            socket.bind(&SocketAddr::new(in_family_of(client, target), port).into()).unwrap();
        }
        socket.connect_timeout(&target.address.into(), TIMEOUT).unwrap();
        Self(socket)
    }

    fn own_address(&self) -> SocketAddr {
        self.0.local_addr().unwrap().as_socket().unwrap()
    }

    #[track_caller]
    fn seen_as(&self) -> SocketAddr {
        self.0.send(b"?").unwrap();
        let mut answer = [0; 64];
        let length = (&self.0).read(&mut answer).expect("the mirror's answer");
        std::str::from_utf8(&answer[..length]).unwrap().parse().unwrap()
    }
}

fn in_family_of(host: &Host, target: Target) -> IpAddr {
    host.ips()[usize::from(target.address.is_ipv6())]
}

fn straight_to(backend: &Host, like: Target) -> Target {
    Target { address: SocketAddr::new(in_family_of(backend, like), MIRROR), ..like }
}

/// The entries by which the node's dials to `backend` have the address of `client`.
fn translations(c: &Cluster, client: &Host, backend: &Host) -> usize {
    let entries = c.node.sh(&format!("conntrack -L -s {} -d {} -q {} 2>/dev/null", c.node.ip, backend.ip, client.ip));
    entries.lines().count()
}

fn protect(c: &Cluster, backend: &Host, from: serde_json::Value) {
    let mut spec = selecting(&[backend]);
    spec["ingress"] = json!([{"from": from}]);
    c.set_policy("protect", spec);
}

fn the_port_is_kept_with_the_address(c: &Cluster) {
    let _mirrors = [serve_mirror(&c.red), serve_mirror(&c.blue)];
    let near = c.service("near").with_node_ports().external_local().target_port(MIRROR).to(&[&c.red]).apply();
    let far = c.service("far").target_port(MIRROR).to(&[&c.blue]).apply();
    let proxy = c.proxy().flag(PRESERVE).start();
    for (client, targets) in [(&c.outside, near.node_ports(&c.node.ips())), (&c.pod, far.cluster_ips())] {
        for target in targets {
            // The node's own health port is no obstacle, as the dial is not bound to the client's port.
            for port in [0, 10256] {
                let session = Session::open(client, port, target);
                assert_eq!(session.seen_as(), session.own_address(), "{target:?}");
            }
        }
    }
    assert_eq!(proxy.metric(LOST), 0);
}

fn the_clients_own_connections_from_the_same_port_go_on(c: &Cluster) {
    c.outside.configure(&format!("route add {} via {}", c.red.ip, c.node.ip));
    c.outside.configure(&format!("route add {} via {}", c.red.ip6, c.node.ip6));
    let _mirrors = [serve_mirror(&c.red), serve_mirror(&c.blue)];
    let near = c.service("near").with_node_ports().external_local().target_port(MIRROR).to(&[&c.red]).apply();
    let far = c.service("far").target_port(MIRROR).to(&[&c.blue]).apply();
    let _proxy = c.proxy().flag(PRESERVE).start();
    let cases = [(&c.outside, &c.red, near.node_ports(&c.node.ips())), (&c.pod, &c.blue, far.cluster_ips())];
    for (client, backend, targets) in cases {
        for service in targets {
            let straight = straight_to(backend, service);
            for (port, [first, second]) in [(20_001, [service, straight]), (20_002, [straight, service])] {
                let earlier = Session::open(client, port, first);
                assert_eq!(earlier.seen_as(), earlier.own_address());
                let later = Session::open(client, port, second);
                let moved = later.seen_as();
                assert!(moved.ip() == later.own_address().ip() && moved.port() != port, "{second:?} came as {moved}");
                assert_eq!((earlier.seen_as(), later.seen_as()), (earlier.own_address(), moved));
            }
        }
    }
}

/// With so few ports, the kernel gives many of them to a connection of each kind, also while one is in TIME_WAIT.
#[test]
fn a_busy_client_loses_none_of_its_own_connections() {
    let c = Cluster::new();
    for host in [&c.pod, &c.node] {
        host.sysctl("ipv4/ip_local_port_range", "40000 40399");
    }
    let _mirror = serve_mirror(&c.blue);
    let far = c.service("far").target_port(MIRROR).to(&[&c.blue]).apply();
    let _proxy = c.proxy().flag(PRESERVE).start();
    let mut open = Vec::new();
    for round in 0..150 {
        for target in [far.tcp(), straight_to(&c.blue, far.tcp())] {
            let session = Session::open(&c.pod, 0, target);
            assert_eq!(session.seen_as().ip(), c.pod.ip);
            if round % 2 == 0 {
                open.push(session);
            }
        }
    }
    assert!(open.iter().all(|session| session.seen_as().ip() == c.pod.ip));
}

#[test]
fn a_flow_keeps_its_address_through_an_upgrade_and_a_lost_entry_and_leaves_none_behind() {
    let c = Cluster::new();
    let _mirror = serve_mirror(&c.blue);
    let far = c.service("far").target_port(MIRROR).to(&[&c.blue]).apply();
    let launch = c.proxy().flag(PRESERVE);
    let _old = launch.start();
    let sessions = far.ipv4().map(|target| Session::open(&c.pod, 0, target));
    assert!(sessions.iter().all(|session| session.seen_as() == session.own_address()));
    let _new = launch.start();
    assert!(sessions.iter().all(|session| session.seen_as() == session.own_address()));

    let [_, flow] = sessions;
    c.node.sh(&format!("conntrack -D -p udp -d {} 2>/dev/null", c.blue.ip));
    eventually("the flow has its address again", || flow.seen_as() == flow.own_address());
    let with_the_flow = translations(&c, &c.pod, &c.blue);
    far.delete();
    eventually("the flow's entry goes with it", || translations(&c, &c.pod, &c.blue) == with_the_flow - 1);
}

#[test]
fn a_dial_that_is_given_up_leaves_no_entry() {
    let c = Cluster::new();
    let far = c.service("far").to(&[&c.blue]).apply();
    let _proxy = c.proxy().flag(PRESERVE).start();
    c.blue.nft("table ip silence { chain input { type filter hook input priority 0; tcp dport 8080 drop; }; }");
    let connection = c.pod.connect(far.tcp());
    eventually("the dial is under way", || translations(&c, &c.pod, &c.blue) == 1);
    connection.reset();
    eventually("the entry has gone", || translations(&c, &c.pod, &c.blue) == 0);
}

#[test]
fn a_connection_that_its_endpoint_resets_leaves_no_entry() {
    let c = Cluster::new();
    let backend = c.blue.acceptor(MIRROR);
    let far = c.service("far").target_port(MIRROR).to(&[&c.blue]).apply();
    let _old = c.proxy().flag(PRESERVE).start();
    let (client, accepted) = backend.pair(&c.pod, far.tcp());
    client.send(b"x");
    accepted.receive(1);
    let _new = c.proxy().flag(PRESERVE).start();
    assert_eq!(translations(&c, &c.pod, &c.blue), 1);
    accepted.reset();
    assert_eq!(client.rest(), (Vec::new(), Outcome::Reset));
    assert_eq!(translations(&c, &c.pod, &c.blue), 0);
}

#[test]
fn a_local_policy_has_more_connections_than_the_node_has_ports() {
    let c = Cluster::new();
    let near = c.service("near").with_node_ports().external_local().to(&[&c.red]).apply();
    let _proxy = c.start();
    c.node.sysctl("ipv4/ip_local_port_range", "40000 40019");
    let open: Vec<_> = (0..30).map(|_| c.outside.open(near.node_ports(&[c.node.ip])[0])).collect();
    assert!(open.iter().all(|(_, answer)| answer.client == c.outside.ip));
}

#[test]
fn a_one_way_flow_gets_the_clients_address_when_its_endpoint_is_isolated() {
    let c = Cluster::new();
    let (sender, sources) = std::sync::mpsc::channel();
    let _sink = c.blue.serve_udp(MIRROR, move |_, client, _| sender.send(client.ip().to_canonical()).unwrap());
    c.add_pods(&[&c.pod, &c.blue]);
    let far = c.service("far").target_port(MIRROR).to(&[&c.blue]).apply();
    let _proxy = c.policy_proxy("enforce").start();
    let flow = c.pod.flow(far.udp());
    let seen_as = || flow.0.send(b"x").ok().and_then(|_| sources.recv_timeout(TIMEOUT).ok());
    assert_eq!(seen_as(), Some(c.node.ip));
    protect(&c, &c.blue, json!([selecting(&[&c.pod])]));
    eventually("the flow has the client's address", || seen_as() == Some(c.pod.ip));
}

#[test]
fn preserving_goes_by_the_nodes_pod_cidrs_without_a_cluster_cidr() {
    let c = Cluster::new();
    let far = c.service("far").to(&[&c.blue]).apply();
    let on_a_node = c.service("on-a-node").to(&[&c.peer]).apply();
    let proxy = c.proxy().without("--cluster-cidr").flag(PRESERVE).start();
    for target in far.cluster_ips() {
        assert_eq!(c.pod.ask(target).client, in_family_of(&c.pod, target));
    }
    for target in on_a_node.cluster_ips() {
        assert_eq!(c.pod.ask(target).client, in_family_of(&c.node, target));
    }
    assert_eq!(proxy.logged(&["has no effect"]), [""; 0]);
}

fn a_plugin_on_the_endpoints_node_sees_the_client(c: &Cluster) {
    c.add_pods(&[&c.pod, &c.green, &c.blue, &c.peer_pod]);
    protect(c, &c.blue, json!([selecting(&[&c.pod])]));
    let [v4, v6] = c.pod.ips();
    c.peer.nft(&format!(
        "table inet plugin {{
            chain forward {{
                type filter hook forward priority filter;
                ct state new ip daddr {} ip saddr != {v4} drop
                ct state new ip6 daddr {} ip6 saddr != {v6} drop
            }}
        }}",
        c.blue.ip, c.blue.ip6
    ));
    let _unprotected = c.peer_pod.serve(8080);
    let protected = c.service("protected").with_node_ports().to(&[&c.blue]).apply();
    let open = c.service("open").to(&[&c.peer_pod]).apply();
    let proxy = c.policy_proxy("enforce").start();
    for target in [protected.cluster_ips(), protected.node_ports(&c.node.ips())].concat() {
        assert_eq!(c.pod.ask(target).client, in_family_of(&c.pod, target));
    }
    c.pod.open(protected.tcp()).0.assert_echoes(1 << 20);
    assert_eq!(c.green.outcome(protected.tcp()), Outcome::Reset);
    assert_eq!(c.pod.ask(open.tcp()).client, c.node.ip);
    assert_eq!(proxy.metric(LOST), 0);
}

#[test]
fn an_address_that_cannot_be_kept_is_counted() {
    for mode in [Mode::Nftables, Mode::Direct] {
        let c = Cluster::using(mode);
        c.add_pods(&[&c.pod, &c.blue]);
        protect(&c, &c.blue, json!([selecting(&[&c.pod]), {"ipBlock": {"cidr": "192.0.2.0/24"}}]));
        let web = c.service("web").with_node_ports().to(&[&c.blue]).apply();
        let proxy = c.policy_proxy("enforce").start();
        assert_eq!(c.node.ask(web.tcp()).client, c.node.ip);
        assert_eq!(proxy.metric(LOST), 0);
        assert_eq!(c.outside.ask(web.node_ports(&[c.node.ip])[0]).client, c.node.ip);
        assert_eq!(proxy.metric(LOST), 1);
        let (seen, lost) = if mode == Mode::Direct { (c.node.ip, 2) } else { (c.pod.ip, 1) };
        assert_eq!((c.pod.ask(web.tcp()).client, proxy.metric(LOST)), (seen, lost));
    }
}

#[test]
fn a_client_that_a_plugin_blocks_for_the_nodes_address_ejects_no_endpoint() {
    let c = Cluster::new();
    c.add_pods(&[&c.pod, &c.red, &c.blue]);
    protect(&c, &c.blue, json!([selecting(&[&c.pod]), {"ipBlock": {"cidr": "192.0.2.100/32"}}]));
    let rule = format!("ip saddr {} reject", c.node.ip);
    c.peer.nft(&format!("table ip plugin {{ chain out {{ type filter hook forward priority 0; {rule}; }}; }}"));
    let web = c.service("web").with_node_ports().to(&[&c.red, &c.blue]).apply();
    let _proxy = c.policy_proxy("enforce").start();
    for (outside, inside) in web.node_ports(&[c.node.ip]).into_iter().zip(web.ipv4()) {
        assert_eq!(c.outside.tally(outside, 4), [("red".into(), 4)].into());
        assert_eq!(c.pod.tally(inside, 4), [("blue".into(), 2), ("red".into(), 2)].into());
    }
}

#[test]
fn without_fast_open_a_local_policy_binds_to_the_client_and_a_network_policy_counts_the_loss() {
    let c = Cluster::new();
    c.node.sysctl("ipv4/tcp_fastopen", 0);
    c.add_pods(&[&c.pod, &c.red, &c.blue]);
    protect(&c, &c.blue, json!([selecting(&[&c.pod])]));
    let near = c.service("near").with_node_ports().external_local().to(&[&c.red]).apply();
    let far = c.service("far").to(&[&c.blue]).apply();
    let proxy = c.policy_proxy("enforce").start();
    for target in near.node_ports(&c.node.ips()) {
        assert_eq!(c.outside.ask(target).client, in_family_of(&c.outside, target));
    }
    assert_eq!([far.tcp(), far.udp()].map(|target| c.pod.ask(target).client), [c.node.ip, c.pod.ip]);
    assert_eq!((proxy.metric(LOST), proxy.logged(&["WARN", "net.ipv4.tcp_fastopen"]).len()), (1, 1));
    let doctor = || c.proxy().command(&["doctor"]).1;
    assert!(doctor().contains("net.ipv4.tcp_fastopen"));
    c.node.sysctl("ipv4/tcp_fastopen", 1);
    assert!(!doctor().contains("net.ipv4.tcp_fastopen"));
}

/// The pod's packets leave by a second link, and the first lets only the node's own through, as a cloud's would.
#[test]
fn a_client_with_routes_of_its_own_is_not_sent_down_the_nodes() {
    let c = Cluster::new();
    let far = c.service("far").to(&[&c.blue]).apply();
    for (host, address) in [(&c.node, "198.18.0.1/24"), (&c.peer, "198.18.0.2/24")] {
        host.sysctl("ipv4/conf/all/arp_ignore", 1);
        host.configure(&format!("link add link eth0 name second up type macvlan\naddress add {address} dev second"));
    }
    c.node.configure(&format!(
        "route add default via 198.18.0.2 table 7\nrule add from {} to {} lookup 7",
        c.pod.ip, c.blue.ip
    ));
    c.peer.configure(&format!("route add {} via 198.18.0.1", c.pod.ip));
    c.peer.nft(&format!(
        "table ip cloud {{ chain in {{ type filter hook prerouting priority 0; iifname eth0 ip saddr {} drop; }}; }}",
        c.pod.ip
    ));
    let _proxy = c.proxy().flag(PRESERVE).start();
    for target in far.ipv4() {
        assert_eq!(c.pod.ask(target).client, c.pod.ip);
    }
}
