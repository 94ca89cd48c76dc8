//! Rules that someone else removes, and rule updates that fail.

use std::fs;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType, sockopt};
use serde_json::json;

use crate::back_doors::assert_proxy_ports_are_shut;
use crate::harness::{Cluster, Mode, Programs, each_mode, eventually, throughout};

each_mode!(services_come_back_after_a_flush, services_come_back_after_a_partial_loss);
each_mode!(netfilter: nothing_is_written_while_nothing_is_wrong, an_update_is_as_small_as_the_change, failing_updates_fail_the_health_checks);

const CALLS: &str = "/run/writes";

/// Records what the proxy writes: the input of the programs that it runs, and in the `nftables` mode the kernel's
/// notifications about its tables and chains.
struct Recorder {
    programs: Programs,
    notifications: Option<OwnedFd>,
}

impl Recorder {
    fn new(c: &Cluster) -> Self {
        fs::write(CALLS, "").unwrap();
        let programs = c.mode.programs().wrap("", &format!("cat $input >>{CALLS}"));
        let notifications = if c.mode == Mode::Nftables { Some(c.node.enter(subscribe_to_nftables)) } else { None };
        Self { programs, notifications }
    }

    /// Returns what was written since the last call.
    fn take(&self) -> String {
        let mut writes = fs::read_to_string(CALLS).unwrap();
        fs::write(CALLS, "").unwrap();
        let Some(socket) = &self.notifications else { return writes };
        let mut buffer = vec![0; 64 << 10];
        loop {
            let length = match net::recv(socket, &mut buffer[..], RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN) => return writes,
                result => result.unwrap().0,
            };
            let notification = String::from_utf8_lossy(&buffer[..length]);
            if notification.contains("kube-splice") || notification.contains("KUBE-SPLICE") {
                writes += &notification;
            }
        }
    }
}

fn subscribe_to_nftables() -> OwnedFd {
    let protocol = Some(netlink::NETFILTER);
    let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol).unwrap();
    sockopt::set_socket_recv_buffer_size_force(&socket, 8 << 20).unwrap();
    net::bind(&socket, &SocketAddrNetlink::new(0, 1 << (libc::NFNLGRP_NFTABLES - 1))).unwrap();
    socket
}

/// With a sync period of an hour, only the quick check can have noticed.
fn assert_repairs(c: &Cluster, damage: impl Fn(&str) -> String) {
    let web = c.service("web").with_node_ports().external_local().to(&[&c.red]).apply();
    let proxy = c.proxy().flag("--iptables-sync-period=1h").start();
    let flow = c.pod.flow(web.udp());
    flow.ask();
    for round in 1..=2 {
        proxy.freeze();
        c.node.sh(&damage(c.mode.flavour()));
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
    assert_repairs(c, |_| match c.mode {
        Mode::Direct => {
            "for family in -4 -6; do ip $family rule flush; ip $family rule add pref 32766 lookup main; done".into()
        }
        Mode::IptablesLegacy => "for tool in iptables-legacy ip6tables-legacy; do for table in nat mangle filter; do
                 $tool -t $table -F; $tool -t $table -X
             done; done"
            .into(),
        _ => "nft flush ruleset".into(),
    });
}

/// Our tables and chains are still there, but no longer do anything.
fn services_come_back_after_a_partial_loss(c: &Cluster) {
    assert_repairs(c, |flavour| match c.mode {
        Mode::Direct => {
            "ip rule | sed -n 's/.* dport .* lookup \\([0-9]*\\).*/\\1/p' | sort -u | xargs -n1 ip route flush table"
                .into()
        }
        Mode::Nftables => "nft flush table ip kube-splice".into(),
        _ => format!("iptables-{flavour} -t nat -F PREROUTING"),
    });
}

fn nothing_is_written_while_nothing_is_wrong(c: &Cluster) {
    c.node.nft("table inet host { chain input { type filter hook input priority 0; tcp dport 1 drop; }; }");
    let web = c.service("web").load_balancer(&c.external_ips(1)).external_local().to(&[&c.red]).apply();
    let recorder = Recorder::new(c);
    let proxy = c.proxy().programs(recorder.programs.clone()).flag("--iptables-sync-period=2s").start();
    proxy.settle();
    assert_ne!(recorder.take(), "");

    // Neither other people's rules nor new endpoints are a reason.
    c.node.nft("add table ip other");
    c.node.sh("iptables-legacy -t nat -N OTHER; iptables-nft -t nat -N OTHER");
    web.to(&[&c.green, &c.blue]).apply();
    c.pod.await_backend(web.tcp(), &c.green);
    throughout(Duration::from_secs(5), || assert_eq!(recorder.take(), ""));
    assert_eq!(proxy.metric("kube_splice_rule_repairs_total"), 0);
}

fn an_update_is_as_small_as_the_change(c: &Cluster) {
    c.publish("crowd", (0..200).flat_map(|n| c.service(&format!("crowd-{n}")).to(&[&c.red]).objects()).collect());
    let recorder = Recorder::new(c);
    let _proxy = c.proxy().programs(recorder.programs.clone()).start();
    let at_start = recorder.take().len();
    let web = c.service("web").to(&[&c.green]).apply();
    web.cluster_ips().into_iter().for_each(|target| c.pod.await_backend(target, &c.green));
    let update = recorder.take();
    assert_ne!(update, "");
    assert!(update.len() < at_start / 10, "after {at_start} bytes at the start, one Service took:\n{update}");
}

fn failing_updates_fail_the_health_checks(c: &Cluster) {
    let failing = "if [ -e /run/broken ] && [ -s $input ]; then echo 'the disk is on fire' >&2; exit 1; fi";
    let web = c.service("web").load_balancer(&[]).external_local().to(&[&c.red]).apply();
    let proxy = c.proxy().programs(c.mode.programs().wrap("", failing)).flag("--iptables-sync-period=2s").start();
    let statuses =
        || [proxy.health("/healthz"), proxy.health("/livez"), c.outside.get(c.node.ip, web.health_port(), "/").status];
    assert_eq!(statuses(), [200; 3]);

    let mut owners = Vec::new();
    let cause = if c.mode == Mode::Nftables {
        owners.extend(["ip", "ip6"].map(|family| c.node.lock_proxy_table(family, "")));
        "the kernel refused to add the table: Operation not permitted"
    } else {
        fs::write("/run/broken", "").unwrap();
        "the disk is on fire"
    };
    let late = c.service("late").to(&[&c.green]).apply();
    eventually("all health checks fail", || statuses() == [503; 3]);
    proxy.await_log(&[cause]);
    assert!(proxy.metric("kube_splice_rule_failures_total") > 0);
    assert_proxy_ports_are_shut(c);
    // What needs no rule goes on, and is timed.
    let mut objects = web.to(&[&c.green]).objects();
    let now = jiff::Timestamp::now().to_string();
    objects[1]["metadata"]["annotations"] = json!({"endpoints.kubernetes.io/last-change-trigger-time": now});
    c.publish("web", objects);
    c.pod.await_backend(web.tcp(), &c.green);
    proxy.await_metric("kubeproxy_network_programming_duration_seconds_count", 1);

    if c.mode == Mode::Nftables {
        owners.clear();
    } else {
        fs::remove_file("/run/broken").unwrap();
    }
    eventually("all health checks pass", || statuses() == [200; 3]);
    late.cluster_ips().into_iter().for_each(|target| c.pod.await_backend(target, &c.green));
}
