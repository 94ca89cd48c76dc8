//! Where a proxied Service differs from a translated one, as the manual says.
//!
//! Each test shows a difference of `docs/differences.md`, and that its remedy works.

use std::io::ErrorKind;
use std::net::UdpSocket;
use std::thread;
use std::time::Duration;

use socket2::Type;

use crate::beside::paths::assert_in_kernel;
use crate::harness::{
    Cluster, Flow, Host, Outcome, Server, Service, TIMEOUT, Target, await_round_trip, each_mode, eventually, ip,
};

const SERVE: &str = "kube-splice/serve";
const PRESERVE: &str = "--preserve-client-ip";
const CLOSED_PORT: u16 = 9;

each_mode!(netfilter: a_conntrack_flush_resets_the_connections_with_a_kept_address);

#[test]
fn a_connect_succeeds_before_an_endpoint_answers_and_never_changes_nothing_in_kube_proxys_place() {
    let c = Cluster::new();
    let closed = c.service("closed").to(&[&c.red]).target_port(CLOSED_PORT).apply();
    let annotated = c.service("annotated").annotated(SERVE, "never").to(&[&c.red]).target_port(CLOSED_PORT).apply();
    let unready = c.service("unready").endpoints(&[c.red.unready()]).apply();
    let _proxy = c.start();

    assert_eq!(c.pod.outcome(Target::tcp(c.red.ip, CLOSED_PORT)), Outcome::Refused);
    for service in [closed, annotated] {
        // The reset may come before the client has looked at the outcome of its connect, but it is never a refusal.
        assert_eq!(c.pod.outcome(service.tcp()), Outcome::Reset, "{}", service.name);
    }
    c.assert_refused(&c.pod, [unready.tcp()]);
}

#[test]
fn beside_kube_proxy_a_connect_to_a_silent_endpoint_succeeds_unless_the_service_says_never() {
    let c = Cluster::new();
    let watched = c.service("watched").to(&[&c.blue]).apply();
    let left = c.service("left").annotated(SERVE, "never").to(&[&c.blue]).apply();
    c.imitate_kube_proxy([watched.tcp(), left.tcp()], &[&c.blue]);
    let _proxy = c.proxy_beside().start();
    assert_in_kernel(&c.pod, [watched.tcp(), left.tcp()]);

    c.blue.vanish();
    thread::scope(|scope| {
        // This outlasts the second SYN, with which a client that is taken gets through.
        let left = scope.spawn(|| c.pod.try_connect(left.tcp(), Duration::from_millis(1500)).map(drop));
        c.pod.connect(watched.tcp());
        assert_eq!(left.join().unwrap().unwrap_err().kind(), ErrorKind::TimedOut);
    });
}

/// Answers each request from a new port, as a TFTP server does.
fn serve_from_new_ports(host: &Host) -> Server {
    let own = host.clone();
    host.serve_udp(Service::BACKEND_PORT, move |_, client, request| {
        UdpSocket::from(own.bind(Type::DGRAM, 0)).send_to(request, client).unwrap();
    })
}

/// Sends a request from a socket that is not connected, and so takes an answer from any address and port.
fn is_answered_from_anywhere(client: &Host, target: Target, timeout: Duration) -> bool {
    let socket = client.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    socket.send_to(b"read", target.address).unwrap();
    await_round_trip();
    Flow(socket).receive(timeout).is_ok_and(|answer| answer.ends_with(b"read"))
}

#[test]
fn an_answer_from_another_port_is_lost_unless_the_pods_address_is_kept() {
    let c = Cluster::new();
    let _server = serve_from_new_ports(&c.peer_pod);
    let tftp = c.service("tftp").to(&[&c.peer_pod]).apply();
    let single_port = c.service("single-port").to(&[&c.blue]).apply();
    assert!(is_answered_from_anywhere(&c.pod, Target::udp(c.peer_pod.ip, Service::BACKEND_PORT), TIMEOUT));

    let plain = c.start();
    assert!(is_answered_from_anywhere(&c.pod, single_port.udp(), TIMEOUT));
    assert!(!is_answered_from_anywhere(&c.pod, tftp.udp(), Duration::from_millis(300)));
    plain.kill();

    let _preserving = c.proxy().flag(PRESERVE).start();
    assert!(is_answered_from_anywhere(&c.pod, tftp.udp(), TIMEOUT));
}

/// An FTP server compares the addresses of a client's two connections, and a server that bans tells clients apart.
#[test]
fn clients_share_an_address_that_is_not_that_of_their_direct_connections() {
    let c = Cluster::new();
    let control = c.service("control").to(&[&c.blue]).apply();
    let data = c.service("data").to(&[&c.blue]).apply();
    let direct = c.pod.ask(Target::tcp(c.blue.ip, Service::BACKEND_PORT)).client;

    let plain = c.start();
    let relayed = c.pod.ask(control.tcp()).client;
    assert_ne!(relayed, direct);
    assert_eq!(c.pod.ask(data.tcp()).client, relayed);
    assert_eq!(c.red.ask(control.tcp()).client, relayed);
    plain.kill();

    let _preserving = c.proxy().flag(PRESERVE).start();
    assert_eq!(c.pod.ask(control.tcp()).client, direct);
    assert_eq!(c.red.ask(control.tcp()).client, c.red.ip);
}

/// Makes `peer` drop what is not from a pod, at this hook: a tunnel does so on arrival, and a firewall in FORWARD.
fn admit_only_pods(c: &Cluster, hook: &str) {
    c.peer.nft(&format!(
        "table ip host {{
            chain filter {{
                type filter hook {hook} priority filter;
                ip daddr 10.244.2.0/24 ip saddr != 10.244.0.0/16 drop
            }}
        }}"
    ));
    c.pod.assert_reaches([Target::tcp(c.blue.ip, Service::BACKEND_PORT)], &[&c.blue]);
}

#[track_caller]
fn assert_stalls(client: &Host, target: Target) {
    assert_eq!(client.probe(target), Outcome::Stalled);
}

#[test]
fn a_tunnel_for_pod_addresses_drops_our_dials_until_the_route_has_such_a_source() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.blue]).apply();
    admit_only_pods(&c, "prerouting");
    let _proxy = c.start();
    assert_stalls(&c.pod, web.tcp());

    c.node.configure("route replace 10.244.2.0/24 via 192.0.2.12 src 10.244.1.1");
    for target in web.ipv4() {
        assert_eq!(c.pod.ask(target).client, ip("10.244.1.1"));
    }
}

#[test]
fn a_firewall_on_the_endpoints_node_has_to_admit_the_clients_node() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.blue]).apply();
    admit_only_pods(&c, "forward");
    let _proxy = c.start();
    assert_stalls(&c.pod, web.tcp());

    c.peer.nft("insert rule ip host filter ip saddr 192.0.2.0/24 accept");
    c.pod.assert_reaches(web.ipv4(), &[&c.blue]);
}

#[test]
fn a_routing_rule_for_the_pods_source_misses_our_dials_and_one_for_the_destination_does_not() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.blue]).apply();
    c.node.configure(
        "route delete 10.244.2.0/24
         route add 10.244.2.0/24 via 192.0.2.12 table 100
         rule add from 10.244.1.0/24 lookup 100 priority 1000",
    );
    c.pod.assert_reaches([Target::tcp(c.blue.ip, Service::BACKEND_PORT)], &[&c.blue]);
    let _proxy = c.start();
    assert_stalls(&c.pod, web.tcp());

    c.node.configure("rule add to 10.244.2.0/24 lookup 100 priority 1001");
    c.pod.assert_reaches(web.ipv4(), &[&c.blue]);
}

#[test]
fn replies_that_are_routed_by_a_connection_mark_need_it_restored_in_output() {
    let c = Cluster::new();
    let web = c.service("web").with_node_ports().to(&[&c.red]).apply();
    let node_port = Target::tcp(c.node.ip, web.node_port);
    // Only table 100 knows the way back to this client.
    c.outside.configure("address add 198.51.100.7/32 dev lo\nroute add 10.244.1.0/24 via 192.0.2.11");
    let client = c.outside.sending_from(ip("198.51.100.7"));
    c.node.configure(
        "route add 198.51.100.7 via 192.0.2.100 table 100
         rule add fwmark 0x80/0x80 lookup 100 priority 1000",
    );
    c.node.nft(
        "table ip card {
            chain prerouting {
                type filter hook prerouting priority mangle;
                ip saddr 198.51.100.7 ct mark set 0x80
                iifname cni0 ct mark 0x80 meta mark set 0x80
            }
        }",
    );
    client.assert_reaches([Target::tcp(c.red.ip, Service::BACKEND_PORT)], &[&c.red]);
    let _proxy = c.start();
    client.assert_dropped([node_port]);

    c.node.nft(
        "add chain ip card output { type route hook output priority mangle; }
         add rule ip card output ct mark 0x80 meta mark set 0x80",
    );
    client.assert_reaches([node_port], &[&c.red]);
}

fn a_conntrack_flush_resets_the_connections_with_a_kept_address(c: &Cluster) {
    let web = c.service("web").with_node_ports().external_local().to(&[&c.red]).apply();
    let _proxy = c.start();
    let (plain, _) = c.pod.open(web.tcp());
    let (kept, answer) = c.outside.open(Target::tcp(c.node.ip, web.node_port));
    assert_eq!(answer.client, c.outside.ip);
    let flow = c.pod.flow(web.udp());
    flow.ask();

    c.node.sh("conntrack -D -p udp");
    kept.assert_echoes(1);
    flow.ask();

    // The client has to be the first to send after the flush, so the proxy must have nothing left to repeat.
    eventually("the clients have acknowledged everything", || !c.node.sh("ss -Htin").contains("unacked"));
    c.node.sh("conntrack -F");
    plain.assert_echoes(1);
    flow.ask();
    kept.send(b"?");
    assert_eq!(kept.rest(), (Vec::new(), Outcome::Reset));
}
