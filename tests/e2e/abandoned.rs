//! Connections and flows that nobody ends. These take a minute, and the file's name makes them start first.

use std::time::Duration;

use crate::harness::{Cluster, Outcome, Target, eventually, throughout, within};

/// This is twice the 60 s after which keepalive gives up on a connection that is half-closed.
const LIMIT: Duration = Duration::from_secs(120);

const ACTIVE: &str = "kube_splice_active_connections";

/// The outage lasts until the connections that can't expect their peer back have been freed, which takes a minute.
#[test]
fn in_an_outage_only_the_half_closed_and_those_of_a_departed_endpoint_are_freed() {
    let c = Cluster::new();
    let lost_backend = c.blue.acceptor(9000);
    let live_backend = c.red.acceptor(9000);
    let departing = c.service("departing").to(&[&c.blue]).target_port(9000).apply();
    let staying = c.service("staying").to(&[&c.blue]).target_port(9000).apply();
    let live = c.service("live").to(&[&c.red]).target_port(9000).apply();
    let proxy = c.start();
    let patient = [lost_backend.pair(&c.pod, staying.tcp()), live_backend.pair(&c.green, live.tcp())];
    let (left_client, _server) = lost_backend.pair(&c.pod, departing.tcp());
    let (half_closed, waiting_server) = live_backend.pair(&c.green, live.tcp());
    half_closed.finish();
    assert_eq!(waiting_server.rest().1, Outcome::Closed);
    proxy.await_metric(ACTIVE, 4);

    c.blue.vanish();
    c.green.vanish();
    eventually("the probes have begun", || c.node.sh("ss -Htno").matches("keepalive").count() == 8);
    departing.to(&[]).apply();
    within(LIMIT, "two connections are left", || proxy.metric(ACTIVE) == 2);
    assert_eq!(left_client.rest().1, Outcome::Reset);
    eventually("the half-closed one is reset", || waiting_server.0.take_error().unwrap().is_some());
    for selector in ["service=departing reason=backend_timeout", "service=live reason=client_timeout"] {
        assert_eq!(proxy.metric(&format!("kube_splice_closed_connections_total {selector}")), 1);
    }
    throughout(Duration::from_secs(3), || assert_eq!(proxy.metric(ACTIVE), 2));
    c.blue.reappear();
    c.green.reappear();
    for (client, server) in patient {
        client.send(b"still here");
        assert_eq!(server.receive(10), b"still here");
    }
}

/// One connection is idle and the other has bytes under way. A predecessor has set the idle one's probes.
#[test]
fn the_peer_timeout_frees_connections_to_a_vanished_peer_and_keeps_quiet_ones() {
    let c = Cluster::new();
    let [lost, live] = [("lost", &c.blue), ("live", &c.red)].map(|(name, host)| c.service(name).to(&[host]).apply());
    let old = c.start();
    let [idle, sending, quiet] = [&lost, &lost, &live].map(|service| c.pod.open(service.tcp()).0);
    eventually("the probes have begun", || c.node.sh("ss -Htno").matches("keepalive").count() == 6);
    let proxy = c.proxy().flag("--peer-timeout=5s").start();
    old.stop();
    c.blue.vanish();
    sending.send(b"lost");
    proxy.await_metric("kube_splice_closed_connections_total reason=backend_timeout", 2);
    assert_eq!([idle.rest().1, sending.rest().1], [Outcome::Reset, Outcome::Reset]);
    quiet.assert_echoes(10);
}

/// The client has closed its socket, and the backend neither answers nor closes.
#[test]
fn a_connection_that_its_client_has_left_is_freed() {
    let c = Cluster::new();
    c.pod.sysctl("ipv4/tcp_fin_timeout", 5);
    let backend = c.red.acceptor(9000);
    let web = c.service("web").to(&[&c.red]).target_port(9000).apply();
    let proxy = c.start();
    let (client, _server) = backend.pair(&c.pod, web.tcp());
    proxy.await_metric("kube_splice_active_connections", 1);
    drop(client);
    within(LIMIT, "the connection is freed", || proxy.metric("kube_splice_active_connections") == 0);
}

/// Conntrack forgets a half-closed connection after 60 s without a packet, and with it the redirection.
#[test]
fn an_answer_arrives_more_than_a_minute_after_a_half_close() {
    let c = Cluster::new();
    let backend = c.red.acceptor(9000);
    let web = c.service("web").to(&[&c.red]).target_port(9000).apply();
    let proxy = c.proxy().flag("--conntrack-tcp-timeout-close-wait=0").start();
    let (client, server) = backend.pair(&c.pod, web.tcp());
    client.finish();
    assert_eq!(server.rest().1, Outcome::Closed);
    std::thread::sleep(Duration::from_secs(70));
    server.send(b"done");
    drop(server);
    assert_eq!(client.rest(), (b"done".to_vec(), Outcome::Closed));
    proxy.await_metric("kube_splice_active_connections", 0);
}

#[test]
fn a_flow_ends_after_half_a_minute_of_silence() {
    let c = Cluster::new();
    let dns = c.service("dns").to(&[&c.red]).apply();
    let proxy = c.start();
    c.pod.ask(dns.udp());
    throughout(Duration::from_secs(15), || assert_eq!(proxy.metric("kube_splice_active_connections"), 1));
    within(LIMIT, "the flow ends", || proxy.metric("kube_splice_active_connections") == 0);
}

#[test]
fn an_http_client_that_sends_nothing_is_dropped() {
    let c = Cluster::new();
    let _proxy = c.start();
    let silent = c.outside.connect(Target::tcp(c.node.ip, 10256));
    silent.0.set_read_timeout(Some(LIMIT)).unwrap();
    assert_ne!(silent.rest().1, Outcome::Silent);
}
