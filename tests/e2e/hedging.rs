//! Queries on port 53 that stay unanswered.

use std::collections::BTreeSet;
use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use serde_json::json;
use socket2::Type;

use crate::harness::{Cluster, Flow, Host, Proxy, Service, TIMEOUT, eventually, throughout};

const HEDGED: &str = "kube_splice_hedged_queries_total";

/// The header of a query with one question.
fn query(id: u8) -> [u8; 12] {
    [0, id, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0]
}

/// A name server that answers only when the test tells it to.
struct NameServer(UdpSocket);

impl NameServer {
    fn on(host: &Host) -> Self {
        let socket = UdpSocket::from(host.bind(Type::DGRAM, 9000));
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        Self(socket)
    }

    #[track_caller]
    fn hear(&self, expected: [u8; 12]) -> SocketAddr {
        let mut datagram = [0; 12];
        let sender = self.0.recv_from(&mut datagram).expect("the query did not arrive").1;
        assert_eq!(datagram, expected);
        sender
    }

    fn answer(&self, id: u8, mark: u8, to: SocketAddr) {
        self.0.send_to(&[0, id, 0x81, mark], to).unwrap();
    }

    fn has_heard_nothing(&self) -> bool {
        rustix::io::ioctl_fionread(&self.0) == Ok(0)
    }
}

/// Returns two name servers, of which the first gets the first flow.
fn two_servers(c: &Cluster) -> ([NameServer; 2], Service, Proxy) {
    let mut hosts = [&c.red, &c.green];
    hosts.sort_by_key(|host| host.ip);
    let dns = c.service("dns").to(&hosts).target_port(9000).apply();
    (hosts.map(NameServer::on), dns, c.start())
}

#[track_caller]
fn assert_next_answer(flow: &Flow, id: u8, mark: u8) {
    assert_eq!(flow.receive(TIMEOUT).unwrap(), [0, id, 0x81, mark]);
}

#[test]
fn a_silent_name_server_is_ejected_and_loses_its_flows() {
    let c = Cluster::new();
    let dns = c.service("dns").to(&[&c.red, &c.blue]).apply();
    let proxy = c.start();
    let flows: Vec<_> = (0..10).map(|_| c.pod.flow(dns.udp())).collect();
    assert_eq!(flows.iter().filter(|flow| flow.ask().backend == "blue").count(), 5);
    let before = proxy.series(HEDGED).iter().sum::<f64>();
    c.blue.vanish();
    assert!(flows.iter().all(|flow| flow.ask().backend == "red"));
    assert_eq!(proxy.metric("kube_splice_dial_errors_total reason=timeout"), 1);
    assert!(proxy.metric(HEDGED) - (before as usize) < 5, "each flow waited for a hedge of its own");
    assert_eq!(c.pod.tally(dns.udp(), 20)["red"], 20);
    c.blue.reappear();
    c.pod.await_backend(dns.udp(), &c.blue);
}

/// The lookup has two queries, as for A and AAAA.
#[test]
fn each_query_gets_one_answer_whichever_server_is_first() {
    let c = Cluster::new();
    let ([first, second], dns, proxy) = two_servers(&c);
    let flow = c.pod.flow(dns.udp());
    for id in [1, 2] {
        flow.0.send(&query(id)).unwrap();
    }
    let [at_first, at_second] = [&first, &second].map(|server| [1, 2].map(|id| server.hear(query(id)))[0]);
    first.answer(2, b'f', at_first);
    assert_next_answer(&flow, 2, b'f');
    second.answer(2, b's', at_second);
    second.answer(1, b's', at_second);
    assert_next_answer(&flow, 1, b's');
    first.answer(1, b'f', at_first);

    // The first server has answered, so it keeps the flow. Its next answer comes behind any duplicate.
    flow.0.send(&query(3)).unwrap();
    first.answer(3, b'f', first.hear(query(3)));
    assert_next_answer(&flow, 3, b'f');
    assert_eq!(proxy.metric("kube_splice_dial_errors_total"), 0);
}

#[test]
fn only_queries_on_port_53_are_repeated() {
    let c = Cluster::new();
    let ports = json!({"ports": [{"name": "udp", "protocol": "UDP", "port": 54}]});
    let other = c.service("other").spec(ports).to(&[&c.red, &c.green]).target_port(9000).apply();
    let ([first, second], dns, _proxy) = two_servers(&c);
    c.pod.flow(crate::harness::Target::udp(other.ip, 54)).0.send(&query(1)).unwrap();
    first.hear(query(1));
    let mut update = query(2);
    update[2] = 5 << 3;
    let flow = c.pod.flow(dns.udp());
    for datagram in [update, query(3)] {
        flow.0.send(&datagram).unwrap();
        first.hear(datagram);
    }
    second.hear(query(3));
    assert!(second.has_heard_nothing());
}

#[test]
fn names_that_nobody_answers_add_a_tenth_and_eject_no_server() {
    let c = Cluster::new();
    let (_servers, dns, proxy) = two_servers(&c);
    for id in 0..200 {
        c.pod.flow(dns.udp()).0.send(&query(id)).unwrap();
    }
    eventually("some are hedged", || proxy.series(HEDGED).iter().sum::<f64>() >= 20.0);
    throughout(Duration::from_secs(1), || assert!(proxy.metric(HEDGED) <= 40, "{}", proxy.metric(HEDGED)));
    assert_eq!(proxy.metric("kube_splice_dial_errors_total"), 0);
}

/// A forwarding resolver keeps one socket, and has far more queries under way than are hedged.
#[test]
fn a_flow_that_leaves_a_silent_server_takes_its_queries_along() {
    let c = Cluster::new();
    let ([_silent, second], dns, _proxy) = two_servers(&c);
    let flow = c.pod.flow(dns.udp());
    for id in 0..150 {
        flow.0.send(&query(id)).unwrap();
    }
    let mut answered = BTreeSet::new();
    while answered.len() < 151 {
        let mut datagram = [0; 12];
        let sender = second.0.recv_from(&mut datagram).expect("a query is lost").1;
        second.answer(datagram[1], b's', sender);
        assert_next_answer(&flow, datagram[1], b's');
        assert!(answered.insert(datagram[1]));
        if answered.len() == 1 {
            flow.0.send(&query(150)).unwrap();
        }
    }
}
