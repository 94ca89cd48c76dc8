//! What a line says, and above all that `source` is what the backend saw.

use std::net::SocketAddr;
use std::sync::mpsc;

use serde_json::json;
use socket2::{Domain, Socket, Type};

use super::{LOG, address_of, assert_fields, await_line, lines_in, listed, logging, target_ref};
use crate::harness::{Cluster, Connection, Flow, Host, Outcome, Server, TIMEOUT, each_mode, selecting};

each_mode!(a_line_leads_from_what_the_backend_saw_to_the_client);

const PORT: u16 = 9000;

fn canonical(address: SocketAddr) -> SocketAddr {
    (address.ip().to_canonical(), address.port()).into()
}

fn seen_by(backend: &Connection) -> SocketAddr {
    canonical(backend.0.peer_addr().unwrap())
}

/// Answers each datagram with two bytes, and tells the test where it came from.
struct UdpBackend {
    senders: mpsc::Receiver<SocketAddr>,
    _server: Server,
}

impl UdpBackend {
    fn on(host: &Host) -> Self {
        let (seen, senders) = mpsc::channel();
        let _server = host.serve_udp(PORT, move |socket, sender, _| {
            seen.send(canonical(sender)).unwrap();
            socket.send_to(b"hi", sender).unwrap();
        });
        Self { senders, _server }
    }

    /// Sends five bytes. Returns the client's address, and the one that the backend saw.
    fn exchange(&self, flow: &Flow) -> (SocketAddr, SocketAddr) {
        flow.0.send(b"hello").unwrap();
        flow.receive(TIMEOUT).unwrap();
        (flow.0.local_addr().unwrap(), self.senders.recv_timeout(TIMEOUT).unwrap())
    }
}

fn a_line_leads_from_what_the_backend_saw_to_the_client(c: &Cluster) {
    let (tcp, udp) = (c.red.acceptor(PORT), UdpBackend::on(&c.red));
    let web = c.service("web").target_port(PORT).endpoints(&[c.red.endpoint(target_ref("web-0"))]).apply();
    let proxy = logging(c.proxy()).start();
    let mut expected = Vec::new();
    let mut open = Vec::new();
    for (targets, ip) in web.cluster_ips().chunks(2).zip(c.red.ips()) {
        let (client, backend) = tcp.pair(&c.pod, targets[0]);
        client.send(b"hello");
        backend.receive(5);
        backend.send(b"hi");
        client.receive(2);
        let flow = c.pod.flow(targets[1]);
        let addresses = [(address_of(&client), seen_by(&backend)), udp.exchange(&flow)];
        for (((client, source), target), protocol) in addresses.into_iter().zip(targets).zip(["TCP", "UDP"]) {
            let fields = json!({
                "namespace": "default", "service": "web", "port_name": protocol.to_lowercase(), "protocol": protocol,
                "client": client, "client_pod": null, "dialled": target.address, "source": source,
                "endpoint": SocketAddr::new(ip, PORT), "endpoint_pod": "web-0",
                "bytes_to_backend": 5, "bytes_to_client": 2,
            });
            expected.push((client, fields, if protocol == "TCP" { "closed" } else { "shutdown" }));
        }
        open.push((client, backend));
    }
    let list = listed(c, "");
    assert_eq!(list.len(), 4);
    assert!(list.iter().all(|item| item.get("end").is_none()) && lines_in(LOG).is_empty());

    drop(open);
    proxy.stop();
    for (client, fields, end) in expected {
        assert_fields(list.iter().find(|item| item["client"] == json!(client)).unwrap(), fields.clone());
        let line = await_line(client);
        assert_fields(&line, fields);
        assert_eq!(line["end"], end);
        let ended: jiff::Timestamp = line["time"].as_str().unwrap().parse().unwrap();
        assert!((0..60).contains(&jiff::Timestamp::now().duration_since(ended).as_secs()), "{line}");
    }
}

#[test]
fn the_source_follows_the_nodes_masquerade_also_after_a_reset_or_an_expiry() {
    let c = Cluster::new();
    c.node.nft(
        "add table inet masq
         add chain inet masq post { type nat hook postrouting priority 100; }
         add rule inet masq post meta l4proto { tcp, udp } th dport 9000 masquerade to :2000-2999",
    );
    c.node.sysctl("netfilter/nf_conntrack_udp_timeout", 2);
    let (tcp, udp) = (c.blue.acceptor(PORT), UdpBackend::on(&c.blue));
    let web = c.service("web").with_node_ports().target_port(PORT).to(&[&c.blue]).apply();
    let _proxy = logging(c.proxy()).flag("--udp-timeout=2500ms").start();
    let mut expected = Vec::new();
    for targets in web.node_ports(&c.node.ips()).chunks(2) {
        let (client, source) = udp.exchange(&c.outside.flow(targets[1]));
        expected.push((client, json!({"source": source, "end": "idle"})));
        for end in ["closed", "client_reset", "backend_reset"] {
            let (client, backend) = tcp.pair(&c.outside, targets[0]);
            let (address, source) = (address_of(&client), seen_by(&backend));
            assert!((2000..3000).contains(&source.port()));
            assert_eq!(listed(&c, &format!("--client {address}"))[0]["source"], json!(source));
            expected.push((address, json!({"source": source, "end": end, "dialled": targets[0].address})));
            if end != "closed" {
                let (first, second) = if end == "client_reset" { (client, backend) } else { (backend, client) };
                first.reset();
                assert_eq!(second.rest().1, Outcome::Reset);
            }
        }
    }
    for (client, fields) in expected {
        assert_fields(&await_line(client), fields);
    }
}

#[test]
fn a_kept_address_is_logged_with_the_port_that_it_really_got() {
    let c = Cluster::new();
    let (tcp, udp) = (c.blue.acceptor(PORT), UdpBackend::on(&c.blue));
    let web = c.service("web").ipv4_only().target_port(PORT).to(&[&c.blue]).apply();
    let proxy = logging(c.proxy()).flag("--preserve-client-ip").start();
    let connect_from = |port: u16, to: SocketAddr| {
        let socket = c.pod.enter(|| Socket::new(Domain::IPV4, Type::STREAM, None)).unwrap();
        socket.set_reuse_address(true).unwrap();
        socket.bind(&SocketAddr::new(c.pod.ip, port).into()).unwrap();
        socket.connect_timeout(&to.into(), TIMEOUT).unwrap();
        (Connection(socket.into()), tcp.accept())
    };
    for (port, end) in [(2001, "closed"), (2002, "backend_reset")] {
        // The client's own connection to the endpoint has the port, so the dial gets another.
        let _own = connect_from(port, (c.blue.ip, PORT).into());
        let (client, backend) = connect_from(port, web.tcp().address);
        let (address, source) = (address_of(&client), seen_by(&backend));
        assert!(source.ip() == c.pod.ip && source.port() != port, "{source}");
        if end == "closed" {
            drop((client, backend));
        } else {
            backend.reset();
            assert_eq!(client.rest().1, Outcome::Reset);
        }
        assert_fields(&await_line(address), json!({"source": source, "end": end}));
    }
    let (client, source) = udp.exchange(&c.pod.flow(web.udp()));
    assert_eq!(client, source);
    proxy.stop();
    assert_eq!(await_line(client)["source"], json!(source));
}

#[test]
fn a_client_that_gets_no_endpoint_is_logged_with_the_reason() {
    let c = Cluster::new();
    let closed = c.service("closed").ipv4_only().target_port(1).to(&[&c.green]).apply();
    let guarded = c.service("guarded").ipv4_only().to(&[&c.red]).apply();
    c.add_pods(&[&c.red, &c.green, &c.pod]);
    let mut spec = selecting(&[&c.red]);
    spec["ingress"] = json!([]);
    c.set_policy("nobody", spec);
    let proxy = logging(c.policy_proxy("enforce")).start();
    let fields = |end| json!({"end": end, "endpoint": null, "source": null, "client_pod": "pod", "bytes_to_client": 0});
    for (service, end) in [(&closed, "dial_failed"), (&guarded, "policy_denied")] {
        // The reset may come before `connect` returns.
        let socket = c.pod.enter(|| Socket::new(Domain::IPV4, Type::STREAM, None)).unwrap();
        socket.bind(&SocketAddr::new(c.pod.ip, 0).into()).unwrap();
        let address = socket.local_addr().unwrap().as_socket().unwrap();
        let _ = socket.connect_timeout(&service.tcp().address.into(), TIMEOUT);
        assert_fields(&await_line(address), fields(end));
    }

    let flow = c.pod.flow(guarded.udp());
    for _ in 0..50 {
        flow.0.send(b"?").unwrap();
    }
    proxy.await_metric("kube_splice_policy_denied_total service=guarded protocol=UDP", 50);
    proxy.stop();
    let lines: Vec<_> = lines_in(LOG).into_iter().filter(|line| line["protocol"] == "UDP").collect();
    assert!((1..5).contains(&lines.len()), "{lines:#?}");
    assert_fields(&lines[0], fields("policy_denied"));
    assert_eq!(lines[0]["client"], json!(flow.0.local_addr().unwrap()));
}

#[test]
fn a_flow_that_its_endpoint_refuses_is_not_logged_as_idle() {
    let c = Cluster::new();
    let [open, closed] =
        [("open", &c.red), ("closed", &c.pod)].map(|(name, host)| super::service_of_pod(&c, name, host, name));
    let _proxy = logging(c.proxy()).flag("--udp-timeout=300ms").start();
    c.green.ask(open.udp());
    c.green.probe(closed.udp());
    let end_of = |service| {
        super::lines_in(super::LOG)
            .into_iter()
            .find(|line| line["service"] == service)
            .map(|mut line| line["end"].take())
    };
    crate::harness::eventually("both flows have ended", || end_of("open").is_some() && end_of("closed").is_some());
    assert_eq!([end_of("open"), end_of("closed")], [Some(json!("idle")), Some(json!("dial_failed"))]);
}
