//! UDP flows.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::json;
use socket2::Type;

use crate::harness::{Cluster, Flow, Host, Mode, Service, TIMEOUT, Target, each_mode, eventually, noise, throughout};

each_mode!(
    datagrams_of_every_size_arrive_whole,
    a_busy_flow_follows_endpoint_changes,
    a_flow_older_than_its_service_is_served,
    a_flow_goes_to_whichever_service_has_its_address,
    one_socket_may_talk_to_several_addresses,
    an_external_policy_leaves_the_flows_of_pods_alone,
    a_local_policy_moves_the_flows_that_it_forbids,
);
each_mode!(netfilter: a_flow_to_an_endpoint_at_the_services_own_address_outlives_other_changes);

/// A backend that receives and sends only when the test tells it to.
struct Manual(UdpSocket);

impl Manual {
    const PORT: u16 = 9000;

    fn on(host: &Host) -> Self {
        let socket = UdpSocket::from(host.bind(Type::DGRAM, Self::PORT));
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        Self(socket)
    }

    /// Sends a datagram on the flow and returns the address from which it arrives.
    #[track_caller]
    fn hear(&self, flow: &Flow) -> SocketAddr {
        flow.0.send(b"question").unwrap();
        self.0.recv_from(&mut [0; 16]).expect("the datagram did not arrive").1
    }

    #[track_caller]
    fn assert_answers(&self, sender: SocketAddr, flow: &Flow) {
        self.0.send_to(b"answer", sender).unwrap();
        assert_eq!(flow.receive(TIMEOUT).expect("the answer did not arrive"), b"answer");
    }
}

fn datagrams_of_every_size_arrive_whole(c: &Cluster) {
    let _echo = c.blue.serve_udp(9000, |socket, client, datagram| {
        let _ = socket.send_to(datagram, client);
    });
    let dns = c.service("dns").with_node_ports().to(&[&c.blue]).target_port(9000).apply();
    let _proxy = c.start();
    let paths = [
        (&c.pod, dns.udp()),
        (&c.pod, Target::udp(dns.ip6, 53)),
        (&c.node, dns.udp()),
        (&c.outside, dns.node_ports(&[c.node.ip])[1]),
    ];
    for (client, target) in paths {
        let flow = client.flow(target);
        for size in [0, 1, 1400, 1500, 9000, 65_507] {
            let datagram = noise(size as u64, size);
            flow.0.send(&datagram).unwrap();
            let echo = flow.receive(TIMEOUT);
            assert!(echo.is_ok_and(|echo| echo == datagram), "{size} bytes from {} to {target:?}", client.name);
        }
    }
}

fn a_busy_flow_follows_endpoint_changes(c: &Cluster) {
    let dns = c.service("dns").apply();
    let proxy = c.start();
    let flows = [dns.ip, dns.ip6].map(|ip| c.pod.flow(Target::udp(ip, 53)));
    let await_all = |backend: Option<&str>| {
        eventually(&format!("the flows go to {backend:?}"), || {
            flows.iter().all(|flow| flow.probe().backend() == backend)
        });
    };
    await_all(None);
    dns.to(&[&c.red]).apply();
    await_all(Some("red"));

    // A flow keeps its endpoint for as long as that is serving.
    dns.endpoints(&[c.red.terminating(), c.green.ready()]).apply();
    proxy.settle();
    for flow in &flows {
        assert_eq!(flow.ask().backend, "red");
    }

    for (hosts, backend) in [(vec![&c.blue], Some("blue")), (vec![], None), (vec![&c.green], Some("green"))] {
        dns.to(&hosts).apply();
        await_all(backend);
    }
}

/// Conntrack remembers such a flow as untranslated for as long as it keeps sending.
fn a_flow_older_than_its_service_is_served(c: &Cluster) {
    c.node.nft("table inet host { chain nat { type nat hook prerouting priority 0; ct state new counter; }; }");
    c.service("other").to(&[&c.green]).apply();
    let dns = c.service("dns").with_node_ports().to(&[&c.red]);
    let before_the_proxy = c.service("early").to(&[&c.red]).apply();
    let early = c.pod.flow(before_the_proxy.udp());
    assert_eq!(early.probe().backend(), None);
    let _proxy = c.start();
    let flows = [
        c.pod.flow(dns.udp()),
        c.pod.flow(Target::udp(dns.ip6, 53)),
        c.node.flow(dns.udp()),
        c.outside.flow(dns.node_ports(&[c.node.ip])[1]),
    ];
    for flow in &flows {
        assert_eq!(flow.probe().backend(), None);
    }
    dns.apply();
    for (index, flow) in flows.iter().chain([&early]).enumerate() {
        eventually(&format!("flow {index} is served"), || flow.probe().backend() == Some("red"));
    }
}

fn a_flow_goes_to_whichever_service_has_its_address(c: &Cluster) {
    let first = c.service("first").to(&[&c.red]).apply();
    let proxy = c.start();
    let flow = c.pod.flow(first.udp());
    assert_eq!(flow.ask().backend, "red");

    first.delete();
    proxy.settle();
    for n in 0..4 {
        c.service(&format!("bystander-{n}")).to(&[&c.green]).apply();
    }
    proxy.settle();
    assert_eq!(flow.probe().backend(), None);

    let addresses = json!({"clusterIP": first.ip, "clusterIPs": [first.ip, first.ip6]});
    c.service("second").spec(addresses).to(&[&c.blue]).apply();
    eventually("the second Service serves the flow", || flow.probe().backend() == Some("blue"));
}

/// After redirection these flows differ in nothing that the proxy's socket sees, unless the kernel changes a port.
fn one_socket_may_talk_to_several_addresses(c: &Cluster) {
    let balancer = c.external_ips(1);
    let dns = c.service("dns").load_balancer(&balancer).to(&[&c.red]).apply();
    let _proxy = c.start();
    let socket = c.pod.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    let asked = [dns.udp(), Target::udp(balancer[0], 53), dns.node_ports(&[c.node.ip])[1]];
    for target in asked.iter().chain(&asked) {
        socket.send_to(b"question", target.address).unwrap();
        assert_eq!(socket.recv_from(&mut [0; 64]).unwrap().1, target.address);
    }
}

fn an_external_policy_leaves_the_flows_of_pods_alone(c: &Cluster) {
    let backend = Manual::on(&c.blue);
    let balancer = c.external_ips(1);
    let dns = c.service("dns").load_balancer(&balancer).to(&[&c.blue]).target_port(Manual::PORT).apply();
    let proxy = c.start();
    let flows = [&c.pod, &c.node].map(|client| client.flow(Target::udp(balancer[0], 53)));
    let senders = flows.each_ref().map(|flow| backend.hear(flow));
    for version in [dns.external_local(), dns] {
        version.apply();
        proxy.settle();
        for (sender, flow) in senders.iter().zip(&flows) {
            backend.assert_answers(*sender, flow);
        }
    }
}

fn a_local_policy_moves_the_flows_that_it_forbids(c: &Cluster) {
    let dns = c.service("dns").with_node_ports().to(&[&c.blue]).apply();
    let proxy = c.start();
    let inside = c.pod.flow(dns.udp());
    let outside = c.outside.flow(dns.node_ports(&[c.node.ip])[1]);
    let backends = || [inside.ask().backend, outside.ask().backend];
    assert_eq!(backends(), ["blue", "blue"]);

    let internal = dns.to(&[&c.blue, &c.red]).spec(json!({"internalTrafficPolicy": "Local"})).apply();
    proxy.settle();
    assert_eq!(inside.ask().backend, "red");
    internal.external_local().apply();
    eventually("the outsider's flow moves", || outside.probe().backend() == Some("red"));
    assert_eq!(backends(), ["red", "red"]);
}

/// This happens with an ingress on the host network, behind a load balancer that announces the node's address.
fn a_flow_to_an_endpoint_at_the_services_own_address_outlives_other_changes(c: &Cluster) {
    let backend = Manual::on(&c.node);
    let ports = json!({"ports": [{"name": "udp", "protocol": "UDP", "port": Manual::PORT}]});
    let dns = c.service("dns").ipv4_only().load_balancer(&[c.node.ip]).external_local().spec(ports);
    dns.to(&[&c.node]).target_port(Manual::PORT).apply();
    let proxy = c.start();
    let flow = c.outside.flow(Target::udp(c.node.ip, Manual::PORT));
    let sender = backend.hear(&flow);
    assert_eq!(sender.ip().to_canonical(), c.outside.ip);
    c.service("other").to(&[&c.red]).apply();
    proxy.settle();
    backend.assert_answers(sender, &flow);
    backend.assert_answers(backend.hear(&flow), &flow);
}

#[test]
fn an_answer_under_way_arrives_after_its_endpoint_has_left() {
    let c = Cluster::new();
    let backend = Manual::on(&c.red);
    let dns = c.service("dns").to(&[&c.red]).target_port(Manual::PORT).apply();
    let _proxy = c.start();
    let flow = c.pod.flow(dns.udp());
    let sender = backend.hear(&flow);
    dns.to(&[&c.green]).target_port(8080).apply();
    c.pod.await_backend(dns.udp(), &c.green);
    backend.assert_answers(sender, &flow);
    assert_eq!(flow.ask().backend, "green");
}

#[test]
fn a_slow_answer_arrives_whatever_the_idle_timeout() {
    let c = Cluster::new();
    let backend = Manual::on(&c.red);
    let dns = c.service("dns").to(&[&c.red]).target_port(Manual::PORT).apply();
    let proxy = c.proxy().flag("--udp-timeout=100ms").start();
    let flow = c.pod.flow(dns.udp());
    let sender = backend.hear(&flow);
    // Once a younger flow has expired, the proxy has looked at this one too, and has kept it.
    let younger = c.pod.flow(dns.udp());
    backend.assert_answers(backend.hear(&younger), &younger);
    proxy.await_metric("kube_splice_active_connections service=dns", 1);
    backend.assert_answers(sender, &flow);
}

#[test]
fn traffic_in_either_direction_keeps_a_flow_and_silence_ends_it() {
    const TIMEOUT: Duration = Duration::from_secs(2);
    let c = Cluster::new();
    let backend = Manual::on(&c.red);
    let dns = c.service("dns").to(&[&c.red]).target_port(Manual::PORT).apply();
    let proxy = c.proxy().flag("--udp-timeout=2s").start();
    // A stall of the machine is silence too, so an attempt that had one proves nothing and is made again.
    eventually("an attempt runs without a stall", || {
        let (listening, talking) = (c.pod.flow(dns.udp()), c.pod.flow(dns.udp()));
        let mut rounds = vec![Instant::now()];
        let senders = [backend.hear(&listening), backend.hear(&talking)];
        let mut both_are_kept = true;
        // This is longer than the 5 s for which an unanswered flow is kept anyway.
        throughout(3 * TIMEOUT, || {
            rounds.push(Instant::now());
            backend.0.send_to(b"event", senders[0]).unwrap();
            both_are_kept &= listening.receive(TIMEOUT).is_ok() && backend.hear(&talking) == senders[1];
        });
        rounds.push(Instant::now());
        let has_stalled = rounds.windows(3).any(|times| times[2] - times[0] >= TIMEOUT);
        assert!(both_are_kept || has_stalled, "a flow in use has ended");
        both_are_kept
    });
    proxy.await_metric("kube_splice_active_connections service=dns", 0);
}

/// Makes a Service on CoAP's port, whose servers send to a subscriber long after their first answer.
fn devices(c: &Cluster, name: &str) -> (Service, Target) {
    let ports = json!({"ports": [{"name": "udp", "protocol": "UDP", "port": 5683}]});
    let service = c.service(name).ipv4_only().spec(ports).to(&[&c.red]).target_port(Manual::PORT).apply();
    let target = Target::udp(service.ip, 5683);
    (service, target)
}

/// Opens `count` flows that each get one answer, and returns the source ports that the backend saw.
#[track_caller]
fn subscribe(c: &Cluster, backend: &Manual, target: Target, count: usize) -> Vec<u16> {
    let subscriber = |_| {
        let flow = c.pod.flow(target);
        let sender = backend.hear(&flow);
        backend.assert_answers(sender, &flow);
        sender.port()
    };
    (0..count).map(subscriber).collect()
}

/// With 400 source ports, of which 100 are used, 50 picks at random would all but surely repeat one.
const FEW_SOURCE_PORTS: &str = "40000 40399";

/// The Services are spread over the workers, and all have the same endpoint.
#[test]
fn the_source_port_of_an_expired_flow_goes_to_no_other_client() {
    let c = Cluster::new();
    let backend = Manual::on(&c.red);
    let targets: Vec<_> = (0..6).map(|n| devices(&c, &format!("devices-{n}")).1).collect();
    let proxy = c.proxy().flag("--udp-timeout=200ms").flag("--workers=4").start();
    c.node.sysctl("ipv4/ip_local_port_range", FEW_SOURCE_PORTS);
    let old = subscribe(&c, &backend, targets[0], 100);
    proxy.await_metric("kube_splice_active_connections protocol=UDP", 0);
    for target in &targets[1..] {
        let new = subscribe(&c, &backend, *target, 10);
        assert!(new.iter().all(|port| !old.contains(port)), "{old:?} and then {new:?}");
    }
}

#[test]
fn the_source_port_of_a_deleted_services_flow_goes_to_no_other_client_even_after_an_upgrade() {
    let c = Cluster::new();
    let backend = Manual::on(&c.red);
    let (deleted, first) = devices(&c, "deleted");
    let (_, second) = devices(&c, "kept");
    let launch = c.proxy().flag("--udp-timeout=1h");
    let proxy = launch.start();
    c.node.sysctl("ipv4/ip_local_port_range", FEW_SOURCE_PORTS);
    let bystander = c.pod.flow(second);
    let sender = backend.hear(&bystander);
    let old = subscribe(&c, &backend, first, 100);
    let sockets = proxy.open_fds("socket");
    deleted.delete();
    eventually("its flows are closed", || proxy.open_fds("socket") <= sockets - 100);
    let _successor = launch.start();
    backend.assert_answers(sender, &bystander);
    let new = subscribe(&c, &backend, second, 50);
    assert!(new.iter().all(|port| !old.contains(port)), "{old:?} and then {new:?}");
}

/// The quota is about 4,360 flows, which is past the number from which sockets are reused.
#[test]
fn at_its_quota_only_dns_gives_a_flows_socket_to_a_new_client() {
    const CLIENTS: usize = 5000;
    let c = Cluster::new();
    let backend = Manual::on(&c.red);
    let (service, target) = devices(&c, "devices");
    let launch = c.proxy().flag("--udp-timeout=1h").max_fds(9000);
    let proxy = launch.start();
    let ports = subscribe(&c, &backend, target, CLIENTS);
    assert!(proxy.metric("kube_splice_evicted_flows_total") > 500);
    assert_eq!(ports.iter().collect::<HashSet<_>>().len(), CLIENTS, "two clients had one source port");

    proxy.stop();
    service.delete();
    let dns = c.service("dns").to(&[&c.red]).target_port(Manual::PORT).apply();
    let _proxy = launch.start();
    let ports = subscribe(&c, &backend, dns.udp(), CLIENTS);
    let reused = CLIENTS - ports.iter().collect::<HashSet<_>>().len();
    assert!(reused > 500, "only {reused} sockets were reused");
}

#[test]
fn only_the_endpoint_can_answer() {
    let c = Cluster::new();
    let backend = Manual::on(&c.red);
    let stranger = Manual::on(&c.green);
    let dns = c.service("dns").to(&[&c.red]).target_port(Manual::PORT).apply();
    let _proxy = c.start();
    let flow = c.pod.flow(dns.udp());
    let sender = backend.hear(&flow);
    stranger.0.send_to(b"stray", sender).unwrap();
    backend.assert_answers(sender, &flow);
    assert_eq!(flow.receive(Duration::from_millis(200)).unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn a_burst_keeps_its_order() {
    let c = Cluster::new();
    let (arrivals, arrived) = mpsc::channel();
    let _sink = c.red.serve_udp(9000, move |_, _, datagram| arrivals.send(datagram[0]).unwrap());
    let logs = c.service("logs").to(&[&c.red]).target_port(9000).apply();
    let _proxy = c.start();
    let flow = c.pod.flow(logs.udp());
    for number in 0..100 {
        assert_eq!(flow.0.send(&[number]).unwrap(), 1);
    }
    for number in 0..100 {
        assert_eq!(arrived.recv_timeout(TIMEOUT), Ok(number));
    }
}

/// Two answers are due on one flow, as with the A and AAAA queries of one lookup.
#[test]
fn sigterm_waits_for_every_answer_under_way() {
    let c = Cluster::new();
    let backend = Manual::on(&c.red);
    let dns = c.service("dns").to(&[&c.red]).target_port(Manual::PORT).apply();
    let proxy = c.start();
    let flow = c.pod.flow(dns.udp());
    let senders = [backend.hear(&flow), backend.hear(&flow)];
    proxy.signal(Signal::TERM);
    proxy.await_log(&["stopping"]);
    for sender in senders {
        throughout(Duration::from_millis(300), || assert_eq!(proxy.health("/healthz"), 503));
        backend.assert_answers(sender, &flow);
    }
    assert!(proxy.wait().success());
}

#[test]
fn idle_flows_and_one_way_udp_do_not_hold_up_sigterm() {
    let c = Cluster::new();
    let backend = Manual::on(&c.red);
    let logs = c.service("logs").to(&[&c.red]).target_port(Manual::PORT).apply();
    let proxy = c.proxy().flag("--shutdown-timeout=1h").flag("--udp-timeout=1h").start();
    let idle = c.pod.flow(logs.udp());
    backend.assert_answers(backend.hear(&idle), &idle);
    backend.hear(&c.pod.flow(logs.udp()));
    proxy.signal(Signal::TERM);
    eventually("the proxy ends although new one-way flows keep coming", || {
        c.pod.flow(logs.udp()).0.send(b"a line").unwrap();
        proxy.status().is_some()
    });
    assert!(proxy.wait().success());
}

/// UDP has no `SO_ORIGINAL_DST`, so with several frontends behind one proxy port the record must not guess.
#[test]
fn a_flows_record_has_the_dialled_address_only_if_that_is_certain() {
    for (mode, knows_each_frontend) in [(Mode::Nftables, false), (Mode::Direct, true)] {
        let c = Cluster::using(mode);
        let backend = Manual::on(&c.red);
        let one = c.service("one").to(&[&c.red]).target_port(Manual::PORT).apply();
        let several = c.service("several").with_node_ports().to(&[&c.red]).target_port(Manual::PORT).apply();
        let proxy = c.proxy().flag("--v=4").flag("--udp-timeout=200ms").start();
        for (target, is_known) in [(one.udp(), true), (several.udp(), knows_each_frontend)] {
            let flow = c.pod.flow(target);
            backend.assert_answers(backend.hear(&flow), &flow);
            let dialled = if is_known { format!("dialled={} ", target.address) } else { String::new() };
            let client = flow.0.local_addr().unwrap();
            proxy.await_log(&[
                &format!("flow ended client={client} {dialled}endpoint={}:{} ", c.red.ip, Manual::PORT),
                "bytes_to_backend=8 bytes_to_client=6 reason=idle",
            ]);
        }
    }
}
