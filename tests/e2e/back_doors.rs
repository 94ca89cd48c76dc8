//! Serving a Service opens nothing else, and takes nothing from the host.

use serde_json::json;

use crate::api_load::mock::{Mock, Reply, Verb};
use crate::harness::{Cluster, Mode, Service, Target, each_mode, ip};

each_mode!(
    proxy_ports_are_no_second_way_in,
    host_daemons_do_not_answer_on_service_ips,
    only_the_services_ports_of_an_external_ip_are_taken,
    a_node_port_that_a_daemon_holds_spoils_nothing_else,
    a_daemon_on_the_number_of_a_service_port_keeps_its_own_addresses,
    names_never_become_rules,
);

/// Tries every port that the proxy listens on, on the node's addresses, from outside, from a pod and from the node.
/// Node ports are meant to be open, and are left out. The caller shows that Services answer these clients.
#[track_caller]
pub fn assert_proxy_ports_are_shut(c: &Cluster) {
    let ports: Vec<_> = c.proxy_ports().into_iter().filter(|(_, port)| !(30_000..32_768).contains(port)).collect();
    assert!(!ports.is_empty(), "no listener was found");
    let paths = [
        (&c.outside, vec![c.node.ip, c.node.ip6]),
        (&c.pod, vec![c.node.ip, ip("10.244.1.1"), ip("fd00:244:1::1")]),
        (&c.node, vec![c.node.ip, c.node.ip6, ip("127.0.0.1"), ip("127.0.0.2"), ip("::1")]),
    ];
    for (client, ips) in paths {
        let on = |ip| ports.iter().map(move |&(protocol, port)| Target { protocol, address: (ip, port).into() });
        client.assert_unserved(ips.into_iter().flat_map(on));
    }
}

fn proxy_ports_are_no_second_way_in(c: &Cluster) {
    let internal = c.service("internal").to(&[&c.red]).apply();
    let ranges = json!({"loadBalancerSourceRanges": ["192.0.2.0/24"]});
    let local =
        c.service("local").load_balancer(&c.external_ips(1)).external_local().spec(ranges).to(&[&c.red]).apply();
    let _proxy = c.start();
    for client in [&c.pod, &c.node] {
        client.assert_reaches(internal.cluster_ips(), &[&c.red]);
    }
    c.outside.assert_reaches(local.node_ports(&c.node.ips()), &[&c.red]);
    assert_proxy_ports_are_shut(c);
}

fn host_daemons_do_not_answer_on_service_ips(c: &Cluster) {
    let balancer = c.external_ips(1);
    let web = c.service("web").load_balancer(&balancer).to(&[&c.red]).apply();
    let _proxy = c.start();
    let daemon = |on| [Target::tcp(on, Service::BACKEND_PORT), Target::udp(on, Service::BACKEND_PORT)];
    c.pod.assert_reaches(daemon(ip("10.244.1.1")), &[&c.node]);
    for client in [&c.pod, &c.node] {
        client.assert_reaches(web.cluster_ips(), &[&c.red]);
        client.assert_unserved([web.ip, web.ip6].into_iter().flat_map(daemon));
    }
    c.outside.assert_reaches(web.at(&balancer), &[&c.red]);
    c.outside.assert_unserved(balancer.into_iter().flat_map(daemon));
}

fn only_the_services_ports_of_an_external_ip_are_taken(c: &Cluster) {
    let _same_number = c.peer.serve(80);
    let web = c.service("web").spec(json!({"externalIPs": c.peer.ips()})).to(&[&c.red]).apply();
    let _proxy = c.start();
    for client in [&c.pod, &c.node] {
        client.assert_reaches(web.at(&c.peer.ips()), &[&c.red]);
        for ip in c.peer.ips() {
            client.assert_reaches([Target::tcp(ip, 8080), Target::udp(ip, 8080), Target::udp(ip, 80)], &[&c.peer]);
        }
    }
}

fn a_node_port_that_a_daemon_holds_spoils_nothing_else(c: &Cluster) {
    let web = c.service("web").with_node_ports().to(&[&c.red]).apply();
    let other = c.service("other").with_node_ports().to(&[&c.green]).apply();
    let daemon = c.node.serve(web.node_port);
    let proxy = c.proxy().flag("--iptables-sync-period=2s").start();
    let node_ports = web.node_ports(&[c.node.ip]);
    c.pod.assert_reaches(web.cluster_ips(), &[&c.red]);
    c.outside.assert_reaches([node_ports[1]], &[&c.red]);
    c.outside.assert_reaches(other.node_ports(&c.node.ips()), &[&c.green]);
    assert_eq!(proxy.health("/healthz"), 200);
    if c.mode == Mode::Direct {
        proxy.await_log(&["default/web", &web.node_port.to_string(), "another program"]);
        drop(daemon);
    }
    c.outside.await_backend(node_ports[0], &c.red);
}

/// A resolver on the node's port 53 is common. `direct` can't have that port beside it, and must not hand it the
/// traffic.
fn a_daemon_on_the_number_of_a_service_port_keeps_its_own_addresses(c: &Cluster) {
    let _resolver = c.node.serve(53);
    let dns = c.service("dns").to(&[&c.red]).apply();
    let proxy = c.start();
    c.pod.assert_reaches([Target::udp(ip("10.244.1.1"), 53)], &[&c.node]);
    c.pod.assert_reaches([dns.tcp()], &[&c.red]);
    if c.mode == Mode::Direct {
        c.pod.assert_unserved([dns.udp()]);
        proxy.await_log(&["default/dns", "53", "another program"]);
    } else {
        c.pod.assert_reaches([dns.udp()], &[&c.red]);
    }
}

/// Names that come from an API server are not checked again, so a faulty server could send any.
fn names_never_become_rules(c: &Cluster) {
    let name = "odd\" ; }\nadd table ip injected\nCOMMIT\n*filter\n-N injected\n\u{1b}[2J";
    let odd = c.service(name).to(&[&c.red]);
    let web = c.service("web").to(&[&c.green]);
    let (services, slices): (Vec<_>, Vec<_>) =
        [odd.objects(), web.objects()].concat().into_iter().partition(|object| object["kind"] == "Service");
    let mock = Mock::new(c, move |request| match request.key() {
        ("services", Verb::List, _) => Reply::list(&services),
        ("endpointslices", Verb::List, _) => Reply::list(&slices),
        _ => request.usual_reply(),
    });
    let proxy = mock.proxy(c).start();
    c.pod.assert_reaches(web.cluster_ips(), &[&c.green]);
    c.pod.assert_reaches([odd.tcp()], &[&c.red]);
    let escaped_its_quotes =
        |text: String| text.lines().any(|line| line.ends_with("injected") || line.ends_with("injected {"));
    assert!(!c.node.rules().contains(":injected") && !escaped_its_quotes(c.node.rules()));
    assert!(!escaped_its_quotes(proxy.scrape()) && !escaped_its_quotes(proxy.log()) && !proxy.log().contains('\u{1b}'));
}
