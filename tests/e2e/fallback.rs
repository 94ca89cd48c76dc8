//! `auto` ends in an intercept mode that serves, and the two families fail apart.

use std::fs;

use crate::debugging::says;
use crate::harness::{Cluster, Lack, Mode, Programs, Proxy, Service, eventually};

/// Shell code for `Programs::wrap` that fails if the input has this in it.
fn refusing(pattern: &str) -> String {
    format!("if grep -qE -e '{pattern}' $input; then echo 'No such file or directory' >&2; exit 1; fi")
}

fn web(c: &Cluster) -> Service {
    c.service("web").with_node_ports().to(&[&c.blue]).apply()
}

#[track_caller]
fn assert_serves(c: &Cluster, proxy: &Proxy, web: &Service) {
    c.pod.assert_reaches(web.cluster_ips(), &[&c.blue]);
    c.node.assert_reaches(web.cluster_ips(), &[&c.blue]);
    c.outside.assert_reaches(web.node_ports(&c.node.ips()), &[&c.blue]);
    proxy.settle();
    assert_eq!(proxy.health("/healthz"), 200);
    says(&c.proxy(), &format!("explain {}/web", c.namespace()), 0, &["It answers"]);
}

#[test]
fn iptables_needs_no_table_but_nat() {
    let c = Cluster::new();
    let web = web(&c);
    let only_nat = Programs::none().iptables("legacy").wrap("restore", &refusing("^\\*(filter|mangle)"));
    let proxy = c.proxy().programs(only_nat).lacking(&[Lack::Nftables]).start();
    proxy.await_log(&["intercepting with iptables", "IPv4 and IPv6"]);
    assert_serves(&c, &proxy, &web);
}

/// iptables-nft garbles a rule like this on a kernel without the `mark` module.
#[test]
fn a_match_that_is_taken_but_garbled_is_not_used() {
    let c = Cluster::new();
    let web = web(&c);
    let garbling = Programs::none().iptables("legacy").wrap("restore", "sed -i 's/-m mark --mark [^ ]*//' $input");
    let proxy = c.proxy().programs(garbling).lacking(&[Lack::Nftables]).start();
    assert_serves(&c, &proxy, &web);
    says(&c.proxy(), "doctor", 0, &["iptables (iptables-legacy) is in use", "can't keep clients' addresses"]);
    assert_eq!(proxy.metric("kube_splice_rule_repairs_total"), 0);
}

#[test]
fn each_family_gets_the_best_mode_that_works_for_it() {
    let c = Cluster::new();
    let web = web(&c);
    let no_ipv6_nat = Programs::none().iptables("legacy").wrap("ip6tables", &refusing("^\\*nat"));
    let proxy = c.proxy().programs(no_ipv6_nat).lacking(&[Lack::Nftables]).start();
    proxy.await_log(&["intercepting with iptables", "for IPv4"]);
    proxy.await_log(&["intercepting with direct", "for IPv6"]);
    assert_serves(&c, &proxy, &web);
    says(&c.proxy(), "doctor", 0, &["iptables does not work here for IPv6"]);
}

/// The trials pass, and only the real rules are refused.
#[test]
fn a_mode_whose_first_install_fails_gives_place_to_the_next() {
    for mode in ["iptables", "direct"] {
        let c = Cluster::new();
        let web = web(&c);
        let _owner = c.node.own_tables("table ip kube-splice { flags owner; }\ntable ip6 kube-splice { flags owner; }");
        let mut programs = Programs::none().iptables("legacy");
        if mode == "direct" {
            programs = programs.wrap("restore", &refusing("KUBE-SPLICE-SERVICES"));
        }
        let proxy = c.proxy().programs(programs).start();
        assert_serves(&c, &proxy, &web);
        assert_eq!(proxy.metric(&format!("kube_splice_intercept_info way={mode}")), 1);
        assert_eq!(proxy.metric("kube_splice_intercept_info"), 1);
        says(&c.proxy(), "doctor", 0, &["nftables does not work here: cannot change the table ip kube-splice"]);
        assert_eq!(c.proxy_ports().iter().any(|(_, port)| *port >= 61_000), mode == "iptables");
    }
}

#[test]
fn a_first_install_that_fails_once_keeps_its_mode() {
    let c = Cluster::new();
    let web = web(&c);
    fs::write("/run/busy", "").unwrap();
    let once = "if grep -q KUBE-SPLICE-SERVICES $input && rm /run/busy; then echo 'the lock is taken' >&2; exit 4; fi";
    let programs = Programs::none().iptables("legacy").wrap("restore", once);
    let proxy = c.proxy().programs(programs).lacking(&[Lack::Nftables]).start();
    proxy.await_log(&["the lock is taken"]);
    assert_serves(&c, &proxy, &web);
    assert_eq!(proxy.logged(&["intercepting with"]).len(), 1);
}

#[test]
fn a_failure_in_ipv6_leaves_ipv4_working() {
    for mode in [Mode::Nftables, Mode::IptablesLegacy] {
        let c = Cluster::using(mode);
        let local = |name| c.service(name).to(&[&c.red]);
        let both = local("both").load_balancer(&c.external_ips(1)).external_local().apply();
        let ipv4 = local("ipv4").ipv4_only().load_balancer(&c.external_ips(2)[..1]).external_local().apply();
        let health_checks =
            || [&both, &ipv4].map(|service| c.outside.get(c.node.ip, service.health_port(), "/").status);
        // Each mode meets only one of these two faults.
        let owner = c.node.own_tables("table ip6 kube-splice { flags owner; }");
        fs::write("/run/broken", "").unwrap();
        let code = format!("if [ -e /run/broken ]; then {}; fi", refusing("fd00:96"));
        let proxy = c.proxy().programs(mode.programs().wrap("", &code)).flag("--iptables-sync-period=1s").start();
        let late = c.service("late").to(&[&c.red]).apply();
        late.ipv4().into_iter().for_each(|target| c.pod.await_backend(target, &c.red));
        c.pod.assert_unserved(late.at(&[late.ip6]));
        eventually("the health check says so", || proxy.health("/healthz") == 503);
        let status = c.node.get(c.node.ip, 10256, "/healthz").json()["status"].take();
        assert_eq!([&status["IPv4"]["healthy"], &status["IPv6"]["healthy"]], [true, false]);
        assert_eq!(proxy.health("/livez"), 200);
        assert_eq!(health_checks(), [503, 200]);

        drop(owner);
        fs::remove_file("/run/broken").unwrap();
        late.cluster_ips().into_iter().for_each(|target| c.pod.await_backend(target, &c.red));
        eventually("the health check passes", || proxy.health("/healthz") == 200);
        assert_eq!(health_checks(), [200, 200]);
    }
}

#[test]
fn an_old_kernel_does_not_get_nftables_unasked() {
    let c = Cluster::new();
    let web = web(&c);
    let launch = c.proxy().through("setarch", &["--uname-2.6"]);
    let proxy = launch.start();
    proxy.await_log(&["nftables does not work here", "4.18"]);
    proxy.await_log(&["intercepting with iptables"]);
    assert_serves(&c, &proxy, &web);
    proxy.kill();
    launch.mode(Mode::Nftables).start().await_log(&["intercepting with nftables"]);
}
