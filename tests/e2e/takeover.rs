//! What other proxies left on the node is removed, and `--cleanup` removes what is ours.

use std::time::Duration;

use serde_json::json;

use crate::harness::{Cluster, Lack, Mode, Programs, Proxy, Service, each_mode, eventually, throughout};

each_mode!(cleanup_leaves_the_node_as_it_was, the_rules_of_our_other_modes_are_removed);
each_mode!(netfilter: the_iptables_modes_rules_go_and_the_kubelets_stay, the_userspace_modes_rules_go);

/// The kubelet's rules, and those of a host that happens to use a name with `KUBE-` too.
const KEPT: &str = "*mangle
:KUBE-IPTABLES-HINT - [0:0]
:KUBE-KUBELET-CANARY - [0:0]
COMMIT
*filter
:KUBE-FIREWALL - [0:0]
:KUBE-KUBELET-CANARY - [0:0]
:KUBE-ROUTER-INPUT - [0:0]
-A INPUT -j KUBE-FIREWALL
-A INPUT -j KUBE-ROUTER-INPUT
-A OUTPUT -j KUBE-FIREWALL
-A KUBE-FIREWALL ! -s 127.0.0.0/8 -d 127.0.0.0/8 -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP
-A KUBE-ROUTER-INPUT -p tcp -m tcp --dport 4444 -j DROP
COMMIT
*nat
:KUBE-KUBELET-CANARY - [0:0]
-A POSTROUTING -s 172.17.0.0/16 -j MASQUERADE
COMMIT
";

fn load(c: &Cluster, rules: &str) {
    c.node.feed(&format!("iptables-{}-restore --noflush", c.mode.flavour()), rules);
}

/// Lists the chains and rules of iptables, apart from the built-in chains and what is ours.
fn foreign_rules(c: &Cluster) -> Vec<String> {
    let saved = c.node.sh(&format!("iptables-{}-save", c.mode.flavour()));
    let listed = saved.lines().filter(|line| line.starts_with(":KUBE") || line.starts_with("-A"));
    let mut lines: Vec<_> = listed.filter(|line| !line.contains("KUBE-SPLICE")).map(String::from).collect();
    lines.sort();
    lines
}

/// Makes two Services that the stale rules send to `green`: one has moved to `red` since, and one is gone.
fn stale_services(c: &Cluster) -> [Service; 2] {
    [c.service("moved").to(&[&c.red]).apply(), c.service("gone")]
}

#[track_caller]
fn assert_takes_over(c: &Cluster, [moved, gone]: &[Service; 2]) -> Proxy {
    c.pod.assert_reaches([moved.tcp(), gone.tcp()], &[&c.green]);
    let proxy = c.start();
    eventually("the stale rules are gone", || c.pod.probe(gone.tcp()).backend().is_none());
    c.pod.assert_reaches(moved.ipv4(), &[&c.red]);
    proxy
}

fn the_iptables_modes_rules_go_and_the_kubelets_stay(c: &Cluster) {
    load(c, KEPT);
    let mut kept = foreign_rules(c);
    let services = stale_services(c);
    let [moved, gone] = [services[0].ip, services[1].ip];
    let green = c.green.ip;
    load(
        c,
        &format!(
            r#"*mangle
:KUBE-PROXY-CANARY - [0:0]
COMMIT
*filter
:KUBE-EXTERNAL-SERVICES - [0:0]
:KUBE-FORWARD - [0:0]
:KUBE-NODEPORTS - [0:0]
:KUBE-PROXY-CANARY - [0:0]
:KUBE-PROXY-FIREWALL - [0:0]
:KUBE-SERVICES - [0:0]
-A INPUT -m conntrack --ctstate NEW -m comment --comment "kubernetes load balancer firewall" -j KUBE-PROXY-FIREWALL
-A INPUT -m comment --comment "kubernetes health check service ports" -j KUBE-NODEPORTS
-A INPUT -m conntrack --ctstate NEW -m comment --comment "kubernetes externally-visible service portals" -j KUBE-EXTERNAL-SERVICES
-A FORWARD -m comment --comment "kubernetes forwarding rules" -j KUBE-FORWARD
-A FORWARD -m conntrack --ctstate NEW -m comment --comment "kubernetes service portals" -j KUBE-SERVICES
-A OUTPUT -m conntrack --ctstate NEW -m comment --comment "kubernetes service portals" -j KUBE-SERVICES
-A KUBE-FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT
COMMIT
*nat
:KUBE-EXT-AAAAAAAAAAAAAAAA - [0:0]
:KUBE-MARK-MASQ - [0:0]
:KUBE-NODEPORTS - [0:0]
:KUBE-POSTROUTING - [0:0]
:KUBE-PROXY-CANARY - [0:0]
:KUBE-SEP-BBBBBBBBBBBBBBBB - [0:0]
:KUBE-SERVICES - [0:0]
:KUBE-SVC-AAAAAAAAAAAAAAAA - [0:0]
-A PREROUTING -m comment --comment "kubernetes service portals" -j KUBE-SERVICES
-A OUTPUT -m comment --comment "kubernetes service portals" -j KUBE-SERVICES
-A POSTROUTING -m comment --comment "kubernetes postrouting rules" -j KUBE-POSTROUTING
-A KUBE-EXT-AAAAAAAAAAAAAAAA -j KUBE-SVC-AAAAAAAAAAAAAAAA
-A KUBE-MARK-MASQ -j MARK --set-xmark 0x4000/0x4000
-A KUBE-NODEPORTS -p tcp -m tcp --dport 31999 -j KUBE-EXT-AAAAAAAAAAAAAAAA
-A KUBE-POSTROUTING -m mark ! --mark 0x4000/0x4000 -j RETURN
-A KUBE-POSTROUTING -j MASQUERADE
-A KUBE-SEP-BBBBBBBBBBBBBBBB -p tcp -j DNAT --to-destination {green}:8080
-A KUBE-SEP-BBBBBBBBBBBBBBBB -p udp -j DNAT --to-destination {green}:8080
-A KUBE-SERVICES -d {moved}/32 -j KUBE-SVC-AAAAAAAAAAAAAAAA
-A KUBE-SERVICES -d {gone}/32 -j KUBE-SVC-AAAAAAAAAAAAAAAA
-A KUBE-SERVICES -m addrtype --dst-type LOCAL -j KUBE-NODEPORTS
-A KUBE-SVC-AAAAAAAAAAAAAAAA -j KUBE-MARK-MASQ
-A KUBE-SVC-AAAAAAAAAAAAAAAA -j KUBE-SEP-BBBBBBBBBBBBBBBB
COMMIT
"#
        ),
    );
    let flow = c.pod.flow(services[0].udp());
    assert_eq!(flow.ask().backend, "green");
    let (connection, _) = c.pod.open(services[0].tcp());
    let shared =
        |line: &String| ["KUBE-FORWARD", "KUBE-MARK-MASQ", "KUBE-POSTROUTING"].iter().any(|name| line.contains(name));
    kept.extend(foreign_rules(c).into_iter().filter(shared));
    kept.retain(|line| !line.starts_with("-A KUBE-SVC-"));
    kept.sort();
    let _proxy = assert_takes_over(c, &services);
    eventually("only the kubelet's rules and the shared chains are left", || foreign_rules(c) == kept);
    eventually("the old flow leaves its stale endpoint", || flow.probe().backend() == Some("red"));
    connection.assert_echoes(1000);
}

fn the_userspace_modes_rules_go(c: &Cluster) {
    let old_kubelet = "*nat\n:KUBE-MARK-DROP - [0:0]\n:KUBE-MARK-MASQ - [0:0]\n:KUBE-POSTROUTING - [0:0]
-A POSTROUTING -j KUBE-POSTROUTING\nCOMMIT\n";
    load(c, &format!("{KEPT}{old_kubelet}"));
    let kept = foreign_rules(c);
    let services = stale_services(c);
    let _old_proxy = {
        let mut node = c.node.clone();
        node.name = c.green.name.clone();
        node.serve(40_000)
    };
    load(c, &format!("*filter
:KUBE-NODEPORT-NON-LOCAL - [0:0]
-A INPUT -m comment --comment \"Ensure that non-local NodePort traffic can flow\" -j KUBE-NODEPORT-NON-LOCAL
COMMIT
*nat
:KUBE-NODEPORT-CONTAINER - [0:0]
:KUBE-NODEPORT-HOST - [0:0]
:KUBE-PORTALS-CONTAINER - [0:0]
:KUBE-PORTALS-HOST - [0:0]
-A PREROUTING -m comment --comment \"handle ClusterIPs; NOTE: this must be before the NodePort rules\" -j KUBE-PORTALS-CONTAINER
-A PREROUTING -m addrtype --dst-type LOCAL -j KUBE-NODEPORT-CONTAINER
-A OUTPUT -j KUBE-PORTALS-HOST
-A OUTPUT -m addrtype --dst-type LOCAL -j KUBE-NODEPORT-HOST
-A KUBE-PORTALS-CONTAINER -d {}/32 -p tcp -m tcp --dport 80 -j REDIRECT --to-ports 40000
-A KUBE-PORTALS-CONTAINER -d {}/32 -p tcp -m tcp --dport 80 -j REDIRECT --to-ports 40000
COMMIT
", services[0].ip, services[1].ip));
    let _proxy = assert_takes_over(c, &services);
    eventually("only the kept rules are left", || foreign_rules(c) == kept);
}

fn load_nftables_mode(c: &Cluster) {
    c.node.nft(&format!(
        "table ip kube-proxy {{
            chain nat-prerouting {{
                type nat hook prerouting priority dstnat;
                ip daddr 10.96.0.0/16 tcp dport 80 dnat to {}:8080
            }}
            chain nat-postrouting {{ type nat hook postrouting priority srcnat; ct status dnat masquerade; }}
        }}
        add table ip6 kube-proxy
        add table ip kube-router",
        c.green.ip
    ));
}

#[test]
fn the_nftables_modes_tables_go() {
    let c = Cluster::new();
    load_nftables_mode(&c);
    let _proxy = assert_takes_over(&c, &stale_services(&c));
    eventually("both tables are gone", || !c.node.sh("nft list tables").contains("kube-proxy"));
    assert!(c.node.sh("nft list tables").contains("kube-router"));
}

#[test]
fn stale_rules_stay_until_ours_are_in_place() {
    let c = Cluster::with_api();
    load_nftables_mode(&c);
    let web = c.service("web").to(&[&c.red]).apply();
    c.api_link().cut();
    let proxy = c.proxy().spawn();
    throughout(Duration::from_secs(3), || assert_eq!(c.pod.ask(web.tcp()).backend, "green"));
    c.api_link().restore();
    eventually("the proxy serves", || c.pod.ask(web.tcp()).backend == "red");
    proxy.await_ready();
}

#[test]
fn what_the_ipvs_mode_left_is_reported_with_the_remedy() {
    let c = Cluster::new();
    c.node.configure("link add kube-ipvs0 type bridge\naddress add 10.96.0.10/32 dev kube-ipvs0");
    c.start().await_log(&["WARN", "kube-ipvs0", "ipvsadm"]);
}

/// Lists all of the kernel's state that is not an empty table or a built-in chain of iptables.
fn state(c: &Cluster) -> String {
    let rules = c.node.rules();
    let skeleton = ["*", "COMMIT", ":INPUT", ":OUTPUT", ":FORWARD", ":PREROUTING", ":POSTROUTING", "}", "type "];
    let is_skeleton = |line: &str| {
        let words: Vec<_> = line.split(' ').collect();
        skeleton.iter().any(|start| line.starts_with(start))
            || matches!(words[..], ["table", _, "nat" | "mangle" | "filter" | "raw", "{"] | [""])
            || matches!(words[..], ["chain", "INPUT" | "OUTPUT" | "FORWARD" | "PREROUTING" | "POSTROUTING", "{"])
    };
    let lines: Vec<_> = rules.lines().map(str::trim).filter(|line| !is_skeleton(line)).collect();
    format!("{}\n{}", lines.join("\n"), c.node.routing())
}

fn cleanup_leaves_the_node_as_it_was(c: &Cluster) {
    load(c, KEPT);
    c.node.nft("table inet host { chain input { type filter hook input priority 0; tcp dport 1 drop; }; }");
    c.node.configure("rule add from 172.17.0.0/16 lookup 7\nroute add 172.18.0.0/16 dev eth0 table 7");
    let before = state(c);
    let web = c.service("web").load_balancer(&c.external_ips(1)).external_local().to(&[&c.red]).apply();
    let proxy = c.proxy().flag("--preserve-client-ip").start();
    c.pod.assert_reaches(web.cluster_ips(), &[&c.red]);
    proxy.stop();
    assert_ne!(state(c), before, "the rules should outlast the proxy");

    for _ in 0..2 {
        let (status, output) = c.proxy().command(&["--cleanup"]);
        assert!(status.success(), "{output}");
        assert_eq!(state(c), before);
    }
    c.pod.assert_dropped(web.cluster_ips());
}

#[test]
fn cleanup_works_where_there_is_no_netfilter() {
    let c = Cluster::new();
    let before = state(&c);
    c.service("web").spec(json!({"externalIPs": c.external_ips(1)})).to(&[&c.red]).apply();
    for lacks in [&[Lack::Nftables, Lack::Xtables][..], &[Lack::Nftables, Lack::Xtables, Lack::Transparency]] {
        let launch = c.proxy().lacking(lacks);
        launch.start().kill();
        let (status, output) = launch.programs(Programs::none()).command(&["--cleanup"]);
        assert!(status.success(), "{output}");
        assert_eq!(state(&c), before);
    }
}

fn the_rules_of_our_other_modes_are_removed(c: &Cluster) {
    let all = [Mode::Nftables, Mode::IptablesLegacy, Mode::IptablesNft, Mode::Direct];
    let traces = |mode| match mode {
        Mode::Direct => c.node.sh("ip rule; ip -6 rule").contains("dport"),
        Mode::IptablesLegacy => c.node.sh("iptables-legacy-save; ip6tables-legacy-save").contains("KUBE-SPLICE"),
        Mode::IptablesNft => c.node.sh("iptables-nft-save; ip6tables-nft-save").contains("KUBE-SPLICE"),
        _ => c.node.sh("nft list tables").contains("kube-splice"),
    };
    let web = c.service("web").with_node_ports().to(&[&c.red]).apply();
    for earlier in all.into_iter().filter(|mode| mode.name() != c.mode.name()) {
        let old = c.proxy().mode(earlier).start();
        let flow = c.pod.flow(web.udp());
        flow.ask();
        old.kill();
        assert!(traces(earlier));

        let programs = c.mode.programs_for_host_rules();
        let new = c.proxy().programs(programs).start();
        eventually(&format!("nothing is left of {earlier:?}"), || !traces(earlier));
        c.pod.assert_reaches([web.cluster_ips(), web.node_ports(&c.node.ips())].concat(), &[&c.red]);
        eventually(&format!("a flow from {earlier:?} is served"), || flow.probe().backend() == Some("red"));
        new.kill();
        assert!(c.proxy().mode(Mode::Auto).command(&["--cleanup"]).0.success());
    }
}

#[test]
fn legacy_rules_that_no_program_can_read_are_reported() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.red]).apply();
    c.proxy().mode(Mode::IptablesLegacy).start().kill();
    let plain_nft = ["iptables-save", "iptables-restore"].into_iter();
    let plain_nft = plain_nft.fold(Programs::none(), |all, name| all.link(name, &name.replace('-', "-nft-")));
    for programs in [Programs::none(), plain_nft] {
        let launch = c.proxy().mode(Mode::Direct).programs(programs);
        let proxy = launch.start();
        proxy.await_log(&["WARN", "iptables-legacy-save is not on PATH", "install"]);
        for command in [&["doctor"][..], &["explain", &web.tcp().address.to_string()]] {
            let (_, output) = launch.command(command);
            assert!(output.contains("nat table of iptables-legacy") && !output.contains("no rules here"), "{output}");
        }
        proxy.kill();
        let (status, output) = launch.command(&["--cleanup"]);
        assert!(!status.success() && output.contains("nat table of iptables-legacy"), "{output}");
    }
}

#[test]
fn a_hosts_own_legacy_rules_fail_nothing_without_a_program() {
    let c = Cluster::new();
    let launch = c.proxy().programs(Programs::none());
    let warnings_after = |rules: &str| {
        c.node.feed("iptables-legacy-restore --noflush", rules);
        ["doctor", "--cleanup"].map(|command| {
            let (status, output) = launch.command(&[command]);
            assert!(status.success(), "{output}");
            output.matches("iptables-legacy has rules").count() + output.matches("may block").count()
        })
    };
    assert_eq!(warnings_after("*nat\nCOMMIT\n*mangle\nCOMMIT\n*filter\nCOMMIT\n"), [0, 0]);
    assert_eq!(warnings_after("*nat\n-A POSTROUTING -s 172.17.0.0/16 -j MASQUERADE\nCOMMIT\n"), [0, 0]);
    assert_eq!(warnings_after("*filter\n-A INPUT -p tcp --dport 23 -j DROP\nCOMMIT\n"), [1, 0]);
    let forward = |port| format!("-A PREROUTING -p tcp --dport {port} -j DNAT --to-destination 172.17.0.2\n");
    let forwards: String = (1..100).map(forward).collect();
    assert_eq!(
        warnings_after(&format!("*mangle\n-A OUTPUT -j MARK --set-mark 1\nCOMMIT\n*nat\n{forwards}COMMIT\n")),
        [2, 0]
    );
}
