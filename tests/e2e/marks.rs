//! Other programs' packet marks and conntrack marks get nothing accepted, diverted or past our redirect.

use crate::debugging::says;
use crate::harness::{Cluster, Host, TIMEOUT, Target, daemons, each_mode, ip, within};

each_mode!(
    netfilter: no_mark_opens_a_port,
    no_mark_diverts_forwarded_traffic_or_is_changed,
    no_mark_gets_past_the_redirect,
    the_client_address_is_kept_whatever_others_do_to_the_marks,
    an_upgrade_can_move_the_marks,
);

/// These are the bits of release 0.1.0, NetBird's and WireGuard's marks, ours with one more bit, and all bits.
const FOREIGN: [u32; 8] = [0x10, 0x20, 0x30, 0x1bd30, 0xca6c, 0x1051, 0x1_1060, u32::MAX];

/// Loads a VPN's table, which runs `rule` at a hook.
fn vpn(node: &Host, hook: &str, rule: &str) {
    node.nft(&format!(
        "add table inet vpn\ndelete table inet vpn\ntable inet vpn {{ chain marks {{ type {hook}; {rule}; }}; }}"
    ));
}

fn no_mark_opens_a_port(c: &Cluster) {
    let web = c.service("web").with_node_ports().external_local().to(&[&c.red]).apply();
    // The host sends one port on to its daemon, and then shuts that to everyone.
    c.node.nft("table inet host { chain nat { type nat hook prerouting priority -100; th dport 2222 meta l4proto { tcp, udp } redirect to :8080; }; }");
    let closed = [daemons(c.node.ips()), vec![Target::tcp(c.node.ip, 2222)]].concat();
    c.outside.assert_reaches(closed.clone(), &[&c.node]);
    c.node.nft("table inet host { chain input { type filter hook input priority 0; meta l4proto { tcp, udp } ct state new drop; }; }");
    for tool in ["iptables", "ip6tables"] {
        let flavour = c.mode.flavour();
        c.node.sh(&format!("{tool}-{flavour} -A INPUT -p tcp --syn -j DROP"));
    }
    let programs = c.mode.programs_for_host_rules();
    let _proxy = c.proxy().programs(programs).start();
    for mark in [0x20, 0x1bd30, 0x1050, 0x1060, 0x1070, u32::MAX] {
        vpn(&c.node, "filter hook prerouting priority -150", &format!("iifname eth0 meta mark set {mark}"));
        c.outside.assert_reaches(web.node_ports(&c.node.ips()), &[&c.red]);
        c.outside.assert_dropped(closed.clone());
    }
}

fn no_mark_diverts_forwarded_traffic_or_is_changed(c: &Cluster) {
    let local = c.service("local").with_node_ports().external_local().to(&[&c.red]).apply();
    let host_port = format!("tcp dport 4000 dnat ip to {}:8080", c.green.ip);
    c.node.nft(&format!(
        "table inet portmap {{ chain nat {{ type nat hook prerouting priority -100; {host_port}; }}; }}"
    ));
    let _proxy = c.start();
    for mark in FOREIGN {
        vpn(
            &c.node,
            "filter hook prerouting priority -160",
            &format!("meta l4proto {{ tcp, udp }} meta mark set {mark} ct mark set {mark}"),
        );
        let unchanged = format!(
            "meta l4proto {{ tcp, udp }} meta mark != {mark} drop; meta l4proto {{ tcp, udp }} ct mark != {mark} drop"
        );
        c.node
            .nft(&format!("table inet vpn {{ chain check {{ type filter hook forward priority 0; {unchanged}; }}; }}"));
        c.pod.assert_reaches(daemons(c.blue.ips()), &[&c.blue]);
        c.outside.assert_reaches([Target::tcp(c.node.ip, 4000)], &[&c.green]);
        c.outside.assert_reaches(daemons(c.node.ips()), &[&c.node]);
    }
    // Even our very own mark for replies takes no foreign packet with it.
    vpn(&c.node, "filter hook prerouting priority -160", "meta mark set 0x1060");
    c.pod.assert_reaches(daemons(c.blue.ips()), &[&c.blue]);
    c.outside.assert_reaches(local.node_ports(&c.node.ips()), &[&c.red]);
}

fn no_mark_gets_past_the_redirect(c: &Cluster) {
    let web = c.service("web").load_balancer(&c.external_ips(1)).external_local().to(&[&c.red]).apply();
    let _proxy = c.start();
    let targets = [web.cluster_ips(), web.at(&c.external_ips(1)), web.node_ports(&c.node.ips())].concat();
    for mark in FOREIGN {
        // The rule marks only clients' connections, as the proxy's own go to port 8080.
        vpn(&c.node, "route hook output priority -300", &format!("th dport != 8080 meta mark set {mark}"));
        c.node.assert_reaches(targets.clone(), &[&c.red]);
        c.node.assert_reaches(daemons(c.peer.ips()), &[&c.peer]);
    }
}

#[track_caller]
fn assert_keeps_the_address(c: &Cluster, targets: &[Target]) {
    for target in targets {
        assert!(c.outside.ips().contains(&c.outside.ask(*target).client), "{target:?}");
    }
}

fn the_client_address_is_kept_whatever_others_do_to_the_marks(c: &Cluster) {
    let local = c.service("local").with_node_ports().external_local().to(&[&c.red]).apply();
    let _proxy = c.start();
    for (hook, rule) in [
        ("filter hook prerouting priority -160", "meta mark set 0x1bd30"),
        ("filter hook prerouting priority -160", "ct mark set ct mark or 0x80"),
        ("filter hook postrouting priority 0", "ct mark set ct mark or 0x100"),
        ("route hook output priority -140", "meta mark set meta mark or 0xc00"),
    ] {
        vpn(&c.node, hook, rule);
        assert_keeps_the_address(c, &local.node_ports(&c.node.ips()));
    }
}

fn an_upgrade_can_move_the_marks(c: &Cluster) {
    let local = c.service("local").with_node_ports().external_local().to(&[&c.red]).apply();
    let backend = c.green.acceptor(9000);
    let quiet = c.service("quiet").with_node_ports().external_local().to(&[&c.green]).target_port(9000).apply();
    // Its dials bear 0x10, as those of release 0.1.0 do.
    let old = c.proxy().flag("--mark-mask=0x30").start();
    let (client, server) = backend.pair(&c.outside, quiet.node_ports(&[c.node.ip])[0]);
    let _new = c.proxy().flag("--mark-mask=0xf000000").start();
    old.stop();
    server.send(b"the backend speaks first");
    assert_eq!(client.receive(24), b"the backend speaks first");
    assert_keeps_the_address(c, &local.node_ports(&c.node.ips()));
    let rules = c.node.sh("ip rule");
    assert!(rules.contains("fwmark 0xe000000 ") && !rules.contains("fwmark 0x20 "), "{rules}");
}

/// This test takes over half a minute, in which a keepalive renews the marks of idle connections.
#[test]
fn a_predecessors_mark_is_free_again_once_its_connections_have_ended() {
    let c = Cluster::new();
    let local = c.service("local").with_node_ports().external_local().to(&[&c.red]).apply();
    let old = c.proxy().flag("--mark-mask=0x30").start();
    let (connection, _) = c.outside.open(local.node_ports(&[c.node.ip])[0]);
    let _new = c.start();
    old.stop();
    connection.assert_echoes(1000);
    let honours_it = || c.node.sh("nft list ruleset").contains("mark 0x00000010");
    assert!(honours_it());
    drop(connection);
    within(3 * TIMEOUT, "the rules no longer honour the mark", || !honours_it());
    vpn(&c.node, "route hook output priority -300", "th dport != 8080 meta mark set 0x10");
    c.node.assert_reaches(local.cluster_ips(), &[&c.red]);
}

#[test]
fn doctor_reports_other_users_of_the_bits_and_a_mask_that_is_free() {
    let c = Cluster::new();
    c.service("local").with_node_ports().external_local().to(&[&c.red]).apply();
    c.node.sh("iptables-nft -t nat -A POSTROUTING -m mark --mark 0x4000/0x4000 -j MASQUERADE");
    let proxy = c.start();
    says(&c.proxy(), "doctor", 0, &["no other rule uses the bits 0x1070"]);

    vpn(
        &c.node,
        "filter hook prerouting priority -150",
        &format!("ip saddr {} meta mark set 0x1bd30", ip("192.0.2.77")),
    );
    c.node.sh("iptables-legacy -t mangle -A OUTPUT -m mark --mark 0x10/0x10 -j ACCEPT; ip rule add fwmark 0xca6c lookup 9 priority 900");
    let words = [
        "inet vpn marks uses the mark 0x1bd30",
        "OUTPUT of iptables-legacy (table mangle)",
        "routing rule at priority 900",
    ];
    says(&c.proxy(), "doctor", 0, &words);
    proxy.await_log(&["WARN", "OUTPUT of iptables-legacy", "--mark-mask"]);

    c.node.nft("add rule inet vpn marks udp dport 9 ct mark set 0x1050");
    let output = says(&c.proxy(), "doctor", 1, &["is one of ours"]);
    let flag = output.split_whitespace().find(|word| word.starts_with("--mark-mask=")).unwrap();
    let _moved = c.proxy().flag(flag).start();
    says(&c.proxy(), "doctor", 0, &["no other rule uses the bits"]);
}
