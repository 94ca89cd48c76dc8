//! The `nftables` mode writes through netlink, so the node's `nft` program does not matter to it.

use std::path::Path;

use crate::debugging::says;
use crate::harness::{Cluster, Launch, Programs, eventually};

const FIREWALL: &str = "table inet host {
    chain input { type filter hook input priority 0; iifname cni0 meta l4proto { tcp, udp } ct state new drop; }
}";

/// Goes through every kind of write: the trial, the install, an update, a repair, a takeover and the cleanup.
fn assert_whole_life_works(c: &Cluster, launch: &Launch) {
    let web = c.service("web").to(&[&c.red]).apply();
    c.node.nft(FIREWALL);
    let before = c.node.rules();
    c.node.nft("table ip kube-proxy { chain services { }; }");

    let proxy = launch.start();
    proxy.await_log(&["intercepting with nftables", "IPv4 and IPv6"]);
    proxy.await_log(&["removed the rules of kube-proxy"]);
    c.pod.assert_reaches(web.cluster_ips(), &[&c.red]);
    says(launch, "doctor", 0, &["nftables (netlink) is in use"]);

    let late = c.service("late").to(&[&c.green]).apply();
    for target in late.cluster_ips() {
        c.pod.await_backend(target, &c.green);
    }

    c.node.nft(&format!("flush ruleset\n{FIREWALL}"));
    eventually("the repair is counted", || proxy.metric("kube_splice_rule_repairs_total") > 0);
    for target in web.cluster_ips() {
        c.pod.await_backend(target, &c.red);
    }
    assert_eq!(proxy.metric("kube_splice_rule_failures_total"), 0);

    proxy.stop();
    let (status, output) = launch.command(&["--cleanup"]);
    assert!(status.success(), "{output}");
    assert_eq!(c.node.rules(), before);
}

#[test]
fn nftables_needs_no_program() {
    let c = Cluster::new();
    assert_whole_life_works(&c, &c.proxy().programs(Programs::none()));
}

/// An `nft` crashes like this on a set that a newer one has made.
#[test]
fn an_nft_that_crashes_is_never_run() {
    let c = Cluster::new();
    let crashing = Programs::none().nft().wrap("nft", ": >/run/nft-was-run; kill -SEGV $$");
    assert_whole_life_works(&c, &c.proxy().programs(crashing));
    assert!(!Path::new("/run/nft-was-run").exists());
}

#[test]
fn a_host_can_save_and_restore_its_ruleset_with_ours_in_it() {
    let c = Cluster::new();
    let web = c.service("web").with_node_ports().external_local().to(&[&c.red]).apply();
    c.node.nft(FIREWALL);
    let proxy = c.start();
    proxy.freeze();
    let saved = c.node.sh("nft list ruleset");
    c.node.nft(&format!("flush ruleset\n{saved}"));
    assert_eq!(c.node.sh("nft list ruleset"), saved);
    proxy.thaw();
    proxy.settle();
    c.pod.assert_reaches(web.cluster_ips(), &[&c.red]);
    c.outside.assert_reaches(web.node_ports(&c.node.ips()), &[&c.red]);
    assert_eq!(proxy.metric("kube_splice_rule_failures_total"), 0);
}
