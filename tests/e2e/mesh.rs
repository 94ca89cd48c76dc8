//! Istio's ambient mode, by the shape of its rules: connections from the node's sockets skip the mesh, as probes.

use std::io::Write;

use crate::debugging::says;
use crate::harness::{Cluster, Host, Mode, Server, Service, Target, each_mode, eventually};

each_mode!(netfilter: clients_go_through_the_mesh_and_probes_past_it, the_hosts_source_nat_is_left_alone_without_a_mesh);

const PROBE_SOURCES: [&str; 2] = ["169.254.7.127", "fd16:9254:7127:1337:ffff:ffff:ffff:ffff"];

/// Sends all but the probes to a stand-in for the mesh's proxy in `red`.
fn enrol_red(c: &Cluster) -> Server {
    let [v4, v6] = PROBE_SOURCES;
    c.red.nft(&format!(
        "table inet mesh {{ chain in {{ type nat hook prerouting priority dstnat
            ip saddr {v4} accept; ip6 saddr {v6} accept; meta l4proto tcp redirect to :15006; }}; }}"
    ));
    c.red.serve_tcp(15006, |mut stream| {
        let _ = stream.write_all(b"mesh ::\n").and_then(|()| std::io::copy(&mut &stream, &mut &stream));
    })
}

fn exempt_probes_with_iptables(c: &Cluster, flavour: &str) {
    for ((tool, source), pod) in ["iptables", "ip6tables"].into_iter().zip(PROBE_SOURCES).zip(c.red.ips()) {
        c.node.feed(
            &format!("{tool}-{flavour}-restore --noflush"),
            &format!(
                "*nat\n:ISTIO_POSTRT - [0:0]\n-I POSTROUTING -j ISTIO_POSTRT
-A ISTIO_POSTRT -m owner --socket-exists -p tcp -d {pod} -j SNAT --to-source {source}\nCOMMIT\n"
            ),
        );
    }
}

fn exempt_probes_with_nftables(c: &Cluster) {
    let ([v4, v6], [pod, pod6]) = (PROBE_SOURCES, c.red.ips());
    c.node.nft(&format!(
        "table inet istio-ambient-nat {{ chain postrouting {{ type nat hook postrouting priority srcnat
            meta l4proto tcp meta skuid 0 ip daddr {pod} snat ip to {v4}
            meta l4proto tcp meta skuid 0 ip6 daddr {pod6} snat ip6 to {v6}; }}; }}"
    ));
}

fn clients<'a>(c: &'a Cluster, services: &[Service]) -> Vec<(&'a Host, Target)> {
    let mut all = Vec::new();
    for service in services {
        all.extend(
            [&c.pod, &c.node]
                .into_iter()
                .flat_map(|client| [service.ip, service.ip6].map(|ip| (client, Target::tcp(ip, 80)))),
        );
        all.extend(c.node.ips().map(|ip| (&c.outside, Target::tcp(ip, service.node_port))));
    }
    all
}

#[track_caller]
fn assert_only_probes_get_past(c: &Cluster, services: &[Service]) {
    for (client, target) in clients(c, services) {
        assert_eq!(client.ask(target).backend, "mesh", "{} at {target:?}", client.name);
    }
    c.node.assert_reaches(c.red.ips().map(|ip| Target::tcp(ip, 8080)), &[&c.red]);
}

fn services(c: &Cluster) -> [Service; 2] {
    let web = c.service("web").with_node_ports().to(&[&c.red]).apply();
    [web, c.service("local").with_node_ports().external_local().to(&[&c.red]).apply()]
}

fn clients_go_through_the_mesh_and_probes_past_it(c: &Cluster) {
    let _mesh = enrol_red(c);
    let services = services(c);
    exempt_probes_with_iptables(c, c.mode.flavour());
    let _proxy = c.start();
    assert_only_probes_get_past(c, &services);

    // Istio's agent restarts and moves its jump to the top, and a network plugin adds its own bits to every mark.
    exempt_probes_with_iptables(c, c.mode.flavour());
    c.node
        .nft("table inet cni { chain out { type filter hook output priority 0; meta mark set meta mark or 0xc00; }; }");
    let all_meshed = || clients(c, &services).iter().all(|(client, to)| client.probe(*to).backend() == Some("mesh"));
    eventually("our rule is first again", all_meshed);
    assert_only_probes_get_past(c, &services);
    assert!(!says(&c.proxy(), "doctor", 0, &[]).contains("gets past mTLS"));
}

#[test]
fn the_nftables_mode_precedes_a_mesh_that_comes_later_in_any_form() {
    for form in ["legacy", "nft", "native"] {
        let c = Cluster::using(Mode::Nftables);
        let _mesh = enrol_red(&c);
        let services = services(&c);
        let _proxy = c.start();
        if form == "native" {
            exempt_probes_with_nftables(&c)
        } else {
            exempt_probes_with_iptables(&c, form)
        }
        eventually("the mesh is noticed", || c.node.sh("nft list ruleset").matches("chain before-mesh").count() == 2);
        assert_only_probes_get_past(&c, &services);
    }
}

#[test]
fn a_mode_that_cannot_precede_the_mesh_is_a_fault() {
    for mode in [Mode::Direct, Mode::IptablesLegacy] {
        let c = Cluster::using(mode);
        let _mesh = enrol_red(&c);
        let services = services(&c);
        exempt_probes_with_nftables(&c);
        let proxy = c.start();
        assert_eq!(c.pod.ask(services[0].tcp()).backend, "red");
        proxy.await_log(&["ERROR", "istio-ambient-nat", "mTLS", "--intercept=nftables"]);
        says(&c.proxy(), "doctor", 1, &["istio-ambient-nat", "mTLS"]);
        proxy.kill();

        let _remedied = c.proxy().mode(Mode::Nftables).start();
        assert_only_probes_get_past(&c, &services);
    }
}

fn the_hosts_source_nat_is_left_alone_without_a_mesh(c: &Cluster) {
    let web = c.service("web").to(&[&c.red]).apply();
    c.node.sh(&format!(
        "iptables-{} -t nat -A POSTROUTING -d {} -j SNAT --to-source 10.244.9.9",
        c.mode.flavour(),
        c.red.ip
    ));
    c.service("local").with_node_ports().external_local().to(&[&c.green]).apply();
    let _proxy = c.start();
    assert_eq!(c.pod.ask(web.tcp()).client.to_string(), "10.244.9.9");
}
