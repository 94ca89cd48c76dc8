//! Each broken network is cured for the clients that it breaks, and the cause is named.

use serde_json::json;

use super::paths::{
    assert_cured, assert_in_kernel, assert_relayed, await_cures, block_forwarding, elements, fallbacks,
    for_each_at_once, is_from_kernel, mend_forwarding, set_bridge_netfilter,
};
use crate::harness::{Cluster, Mode, Outcome, Programs, Protocol, Target, eventually, ip};

#[test]
fn beside_the_real_kube_proxy_only_the_hairpin_is_taken() {
    let c = Cluster::with_api();
    set_bridge_netfilter(&c, true);
    let web = c.service("web").to(&[&c.red]).apply();
    let _kube_proxy = c.start_kube_proxy("nftables");
    for target in web.cluster_ips() {
        c.pod.await_backend(target, &c.red);
    }
    c.red.assert_dropped(web.cluster_ips());
    let (connection, _) = c.pod.open(web.tcp());
    let flow = c.pod.flow(web.udp());
    flow.ask();
    let theirs = || c.node.sh("nft list chain ip kube-proxy nat-prerouting; sysctl net.ipv4.tcp_tw_reuse");
    let before = theirs();

    let proxy = c.proxy_beside().start();
    assert_cured(&c.red, &web.cluster_ips());
    await_cures(&proxy, "web", 4, "hairpin");
    assert_in_kernel(&c.pod, web.cluster_ips());
    connection.assert_echoes(1000);
    assert_eq!(flow.ask().client, c.pod.ip);
    assert_eq!((theirs(), c.node.get(c.node.ip, 10256, "/healthz").status), (before, 200));
}

#[test]
fn a_forward_drop_is_cured_on_every_frontend_for_outsiders_and_pods() {
    let c = Cluster::new();
    let external = c.external_ips(1);
    let web = c.service("web").with_node_ports().spec(json!({"externalIPs": external})).to(&[&c.red]).apply();
    let [node_ports, external] = [web.node_ports(&c.node.ips()), web.at(&external)];
    c.imitate_kube_proxy([&node_ports[..], &external, &web.cluster_ips()].concat(), &[&c.red]);
    let proxy = c.proxy_beside().start();
    assert_in_kernel(&c.outside, [&node_ports[..], &external].concat());
    assert_eq!(proxy.metric("kube_splice_connections_total service=web"), 0);

    block_forwarding(&c, "drop");
    assert_cured(&c.outside, &node_ports);
    assert_relayed(&c.outside, external);
    await_cures(&proxy, "web", 4, "FORWARD");
    proxy.await_metric("kube_splice_active_fallbacks", 4);
    // The node's own connections are not forwarded.
    let before = proxy.metric("kube_splice_connections_total service=web");
    c.node.assert_reaches(web.cluster_ips(), &[&c.red]);
    assert_eq!(proxy.metric("kube_splice_connections_total service=web"), before);
}

#[test]
fn an_outsider_keeps_its_address_under_a_local_policy_and_only_its_cure_brings_routing_rules() {
    let c = Cluster::new();
    let web = c.service("web").with_node_ports().external_local().to(&[&c.red]).apply();
    let node_ports = web.node_ports(&c.node.ips());
    c.imitate_kube_proxy(node_ports.clone(), &[&c.red]);
    let before = c.node.routing();
    let proxy = c.proxy_beside().start();
    assert_eq!(c.node.routing(), before);
    // The kernel keeps the tables `main` and `local` as one until a routing rule is first added, and is faster so.
    let main_has_local_routes = || c.node.sh("sed -n '/^Main/,/^Local/p' /proc/net/fib_trie").contains("host LOCAL");
    assert!(main_has_local_routes());

    block_forwarding(&c, "drop");
    for target in [node_ports[0], node_ports[2]] {
        assert!(c.outside.ips().contains(&c.outside.ask(target).client));
    }
    await_cures(&proxy, "web", 2, "FORWARD");
    eventually("the rules for kept addresses are there", || c.node.routing() != before && !main_has_local_routes());
}

#[test]
fn a_rejected_client_is_served_from_its_next_try_and_its_open_connection_stays() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.blue]).apply();
    c.imitate_kube_proxy(web.cluster_ips(), &[&c.blue]);
    let proxy = c.proxy_beside().start();
    let (connection, _) = c.pod.open(web.tcp());
    block_forwarding(&c, "ct state new reject with icmpx admin-prohibited");
    assert_eq!(c.pod.outcome(web.tcp()), Outcome::Unreachable);
    c.pod.await_backend(web.tcp(), &c.blue);
    await_cures(&proxy, "web", 1, "FORWARD");
    connection.assert_echoes(1000);
    assert_eq!(
        proxy.metric("kube_splice_bytes_total service=web direction=to_backend"),
        proxy.metric("kube_splice_connections_total service=web")
    );
}

#[test]
fn an_answer_that_the_node_drops_is_no_answer() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.blue]).apply();
    c.imitate_kube_proxy(web.cluster_ips(), &[&c.blue]);
    block_forwarding(&c, "ct direction reply drop");
    let proxy = c.proxy_beside().start();
    assert_cured(&c.pod, &web.ipv4());
    await_cures(&proxy, "web", 2, "FORWARD");
}

#[test]
fn a_bridge_without_br_netfilter_is_cured() {
    let c = Cluster::new();
    set_bridge_netfilter(&c, false);
    let web = c.service("web").to(&[&c.red]).apply();
    c.imitate_kube_proxy(web.cluster_ips(), &[&c.red]);
    c.pod.assert_dropped(web.cluster_ips());
    let proxy = c.proxy_beside().start();
    assert_cured(&c.pod, &[web.tcp(), Target::tcp(web.ip6, 80)]);
    await_cures(&proxy, "web", 2, "br_netfilter");
}

#[test]
fn the_node_reaches_a_remote_pod_without_masquerade() {
    let c = Cluster::new();
    c.use_overlay_with_strict_rp_filter();
    let web = c.service("web").to(&[&c.blue]).apply();
    c.imitate_kube_proxy(web.ipv4(), &[&c.blue]);
    c.node.assert_unserved([web.tcp()]);
    let proxy = c.proxy_beside().start();
    assert_eq!(c.node.ask(web.tcp()).client, ip("10.244.1.0"));
    await_cures(&proxy, "web", 1, "masquerade");
    assert_in_kernel(&c.pod, web.ipv4());
}

#[test]
fn a_dead_node_whose_endpoint_is_ready_is_passed_over() {
    let c = Cluster::new();
    set_bridge_netfilter(&c, true);
    let web = c.service("web").to(&[&c.red, &c.blue]).apply();
    c.imitate_kube_proxy(web.ipv4(), &[&c.blue]);
    assert_in_kernel(&c.pod, web.ipv4());
    let proxy = c.proxy_beside().start();
    c.peer.vanish();
    assert_cured(&c.pod, &web.ipv4());
    await_cures(&proxy, "web", 2, "a dead endpoint");
    c.pod.assert_reaches(web.ipv4(), &[&c.red]);
}

#[test]
fn a_client_is_given_back_if_our_dial_fails_too_and_cured_once_that_works() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.blue]).apply();
    c.imitate_kube_proxy(web.ipv4(), &[&c.blue]);
    let proxy = c.proxy_beside().flag("-v=4").start();
    c.blue.vanish();
    for_each_at_once(&web.ipv4(), |target| {
        let protocol = if target.protocol == Protocol::Tcp { "(TCP" } else { "(UDP" };
        eventually("our dial has failed", || {
            assert_eq!(c.pod.probe(target).backend(), None);
            !proxy.logged(&[protocol, "has failed too"]).is_empty()
        });
    });
    assert_eq!(fallbacks(&proxy, "web"), 0);
    let warnings = proxy.logged(&["WARN", "/web "]);
    assert!(warnings.iter().all(|line| line.contains(" is failing: ")), "{warnings:?}");

    web.to(&[&c.blue, &c.red]).apply();
    c.pod.await_backend(web.tcp(), &c.red);
    await_cures(&proxy, "web", 1, "a dead endpoint");
}

#[test]
fn a_refusal_by_the_endpoint_is_an_answer() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.blue]).apply();
    let witness = c.service("witness").to(&[&c.blue]).apply();
    c.imitate_kube_proxy([web.tcp()], &[&c.blue]);
    c.blue.nft("table inet closed { chain in { type filter hook input priority 0; ct state new ip saddr 10.244.1.4 reject with tcp reset; }; }");
    let proxy = c.proxy_beside().start();
    assert_eq!(c.pod.outcome(web.tcp()), Outcome::Refused);
    // Nothing translates the witness, and its cure shows that the earlier connection has had its turn.
    c.pod.ask(witness.tcp());
    await_cures(&proxy, "witness", 1, "a missing rule");
    assert_eq!(c.pod.outcome(web.tcp()), Outcome::Refused);
}

#[test]
fn what_is_taken_survives_an_upgrade_and_a_flush_and_ends_in_time() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.blue]).apply();
    c.imitate_kube_proxy(web.ipv4(), &[&c.blue]);
    block_forwarding(&c, "drop");
    let old = c.proxy_beside().start();
    let (connection, _) = c.pod.open(web.tcp());
    await_cures(&old, "web", 1, "FORWARD");
    let is_held_for = |time: &str| elements(&c, "taken-clients").contains(&format!("timeout {time} "));
    eventually("the cure is stored", || is_held_for("10m") && elements(&c, "taken-clients").contains("\"forward\""));

    // With the network mended, only what is stored can bring the client to us.
    mend_forwarding(&c);
    let new = c.proxy_beside().start();
    old.stop();
    assert_relayed(&c.pod, [web.tcp()]);
    connection.assert_echoes(1000);
    assert_eq!(fallbacks(&new, "web"), 1);
    c.node.nft("delete table ip kube-splice");
    eventually(
        "the client is taken again",
        || matches!(c.pod.probe(web.tcp()), Outcome::Answered(answer) if answer.client != c.pod.ip),
    );

    // Ten minutes pass at once if the next process reads that they have.
    new.kill();
    c.node.nft(&format!(
        "flush set ip kube-splice taken-clients
         add element ip kube-splice taken-clients {{ {} . {} . tcp . 80 timeout 10m expires 8s comment forward }}",
        c.pod.ip, web.ip
    ));
    let last = c.proxy_beside().start();
    last.await_metric("kube_splice_active_fallbacks", 1);
    eventually("the kernel is tried again", || is_from_kernel(&c.pod, &c.pod.probe(web.tcp())));
    block_forwarding(&c, "drop");
    c.pod.await_backend(web.tcp(), &c.blue);
    last.await_log(&["for the next 20 minutes"]);
    assert!(is_held_for("20m"));
}

#[test]
fn where_nothing_can_be_watched_that_is_said_once() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.blue]).apply();
    c.imitate_kube_proxy(web.ipv4(), &[&c.blue]);
    let proxy = c.proxy_beside().mode(Mode::Direct).programs(Programs::none()).start();
    assert_eq!(proxy.logged(&["on-failure needs nftables and Linux 5.4"]).len(), 1);
    assert_in_kernel(&c.pod, web.ipv4());
    assert_eq!(c.proxy_ports(), []);
}
