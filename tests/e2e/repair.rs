//! Rules that someone else removes, and rule updates that fail.

use std::fs;
use std::time::Duration;

use serde_json::json;

use crate::back_doors::assert_proxy_ports_are_shut;
use crate::harness::{Cluster, Programs, Way, each_way, eventually, throughout};

each_way!(services_come_back_after_a_flush, services_come_back_after_a_partial_loss);
each_way!(netfilter: nothing_is_written_while_nothing_is_wrong, an_update_is_as_small_as_the_change, failing_updates_fail_the_health_checks);

const CALLS: &str = "/run/writes";

/// The way's programs, which note in [`CALLS`] all that they are given to load.
fn recording(c: &Cluster) -> Programs {
    fs::write(CALLS, "").unwrap();
    c.way.programs().wrap("", &format!("cat $input >>{CALLS}"))
}

fn take_writes() -> String {
    let writes = fs::read_to_string(CALLS).unwrap();
    fs::write(CALLS, "").unwrap();
    writes
}

/// With a sync period of an hour, only the quick check can have noticed.
fn assert_repairs(c: &Cluster, damage: impl Fn(&str) -> String) {
    let web = c.service("web").with_node_ports().external_local().to(&[&c.red]).apply();
    let proxy = c.proxy().flag("--iptables-sync-period=1h").start();
    let flow = c.pod.flow(web.udp());
    flow.ask();
    for round in 1..=2 {
        proxy.freeze();
        c.node.sh(&damage(c.way.flavour()));
        let during = c.pod.flow(web.udp());
        assert_eq!(during.probe().backend(), None);
        c.pod.assert_dropped([web.tcp()]);
        proxy.thaw();

        web.cluster_ips().into_iter().for_each(|target| c.pod.await_backend(target, &c.red));
        eventually("the repair is counted", || proxy.metric("kube_splice_rule_repairs_total") >= round);
        eventually("old flows are served", || [&flow, &during].iter().all(|flow| flow.probe().backend().is_some()));
        for target in web.node_ports(&c.node.ips()) {
            c.outside.await_backend(target, &c.red);
        }
    }
}

fn services_come_back_after_a_flush(c: &Cluster) {
    assert_repairs(c, |_| match c.way {
        Way::Direct => {
            "for family in -4 -6; do ip $family rule flush; ip $family rule add pref 32766 lookup main; done".into()
        }
        Way::IptablesLegacy => "for tool in iptables-legacy ip6tables-legacy; do for table in nat mangle filter; do
                 $tool -t $table -F; $tool -t $table -X
             done; done"
            .into(),
        _ => "nft flush ruleset".into(),
    });
}

/// Our tables and chains are still there, but no longer do anything.
fn services_come_back_after_a_partial_loss(c: &Cluster) {
    assert_repairs(c, |flavour| match c.way {
        Way::Direct => {
            "ip rule | sed -n 's/.* dport .* lookup \\([0-9]*\\).*/\\1/p' | sort -u | xargs -n1 ip route flush table"
                .into()
        }
        Way::Nftables => "nft flush table ip kube-splice".into(),
        _ => format!("iptables-{flavour} -t nat -F PREROUTING"),
    });
}

fn nothing_is_written_while_nothing_is_wrong(c: &Cluster) {
    c.node.nft("table inet host { chain input { type filter hook input priority 0; tcp dport 1 drop; }; }");
    let web = c.service("web").load_balancer(&c.external_ips(1)).external_local().to(&[&c.red]).apply();
    let proxy = c.proxy().programs(recording(c)).flag("--iptables-sync-period=2s").start();
    proxy.settle();
    assert_ne!(take_writes(), "");

    // Neither other people's rules nor new endpoints are a reason.
    c.node.nft("add table ip other");
    c.node.sh("iptables-legacy -t nat -N OTHER; iptables-nft -t nat -N OTHER");
    web.to(&[&c.green, &c.blue]).apply();
    c.pod.await_backend(web.tcp(), &c.green);
    throughout(Duration::from_secs(5), || assert_eq!(take_writes(), ""));
    assert_eq!(proxy.metric("kube_splice_rule_repairs_total"), 0);
}

fn an_update_is_as_small_as_the_change(c: &Cluster) {
    c.publish("crowd", (0..200).flat_map(|n| c.service(&format!("crowd-{n}")).to(&[&c.red]).objects()).collect());
    let _proxy = c.proxy().programs(recording(c)).start();
    let at_start = take_writes().len();
    let web = c.service("web").to(&[&c.green]).apply();
    web.cluster_ips().into_iter().for_each(|target| c.pod.await_backend(target, &c.green));
    let update = take_writes();
    assert!(update.len() < at_start / 10, "after {at_start} bytes at the start, one Service took:\n{update}");
}

fn failing_updates_fail_the_health_checks(c: &Cluster) {
    let failing = "if [ -e /run/broken ] && [ -s $input ]; then echo 'the disk is on fire' >&2; exit 1; fi";
    let web = c.service("web").load_balancer(&[]).external_local().to(&[&c.red]).apply();
    let proxy = c.proxy().programs(c.way.programs().wrap("", failing)).flag("--iptables-sync-period=2s").start();
    let statuses =
        || [proxy.health("/healthz"), proxy.health("/livez"), c.outside.get(c.node.ip, web.health_port(), "/").status];
    assert_eq!(statuses(), [200; 3]);

    fs::write("/run/broken", "").unwrap();
    let late = c.service("late").to(&[&c.green]).apply();
    eventually("all health checks fail", || statuses() == [503; 3]);
    proxy.await_log(&["the disk is on fire"]);
    assert!(proxy.metric("kube_splice_rule_failures_total") > 0);
    assert_proxy_ports_are_shut(c);
    // What needs no rule goes on, and is timed.
    let mut objects = web.to(&[&c.green]).objects();
    let now = jiff::Timestamp::now().to_string();
    objects[1]["metadata"]["annotations"] = json!({"endpoints.kubernetes.io/last-change-trigger-time": now});
    c.publish("web", objects);
    c.pod.await_backend(web.tcp(), &c.green);
    proxy.await_metric("kubeproxy_network_programming_duration_seconds_count", 1);

    fs::remove_file("/run/broken").unwrap();
    eventually("all health checks pass", || statuses() == [200; 3]);
    late.cluster_ips().into_iter().for_each(|target| c.pod.await_backend(target, &c.green));
}
