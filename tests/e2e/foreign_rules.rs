//! Rules of ours that are there and have no effect: traffic works all the same, or we name the cause and a remedy.

use crate::debugging::says;
use crate::harness::{Cluster, Host, Mode, Proxy, Service, Target, each_mode, eventually, throughout};

each_mode!(
    netfilter: a_plugin_above_us_in_input_is_named,
    a_plugin_above_us_in_mangle_breaks_no_local_service,
    a_rule_that_is_replaced_is_put_back,
    rules_for_other_traffic_are_no_finding,
    chains_that_stop_replies_before_conntrack_are_named,
    a_service_beats_a_host_port_on_the_nodes_own_address,
);
each_mode!(chains_that_stop_clients_are_named, chains_that_stop_dials_are_named, a_routing_rule_above_ours_is_named);

fn iptables(c: &Cluster) -> String {
    format!("iptables-{}", c.mode.flavour())
}

/// Starts a proxy that has the programs to read what the test writes. Node ports have one address, so one command fixes
/// each.
fn start(c: &Cluster) -> Proxy {
    let programs = c.mode.programs_for_host_rules();
    c.proxy().programs(programs).flag("--nodeport-addresses=192.0.2.0/24,2001:db8::/64").start()
}

fn explain(target: Target) -> String {
    format!("explain {}", target.address)
}

/// Checks that the log, a metric, `doctor` and `explain` name `chain`, and that the command which `explain` gives gets
/// the client through.
#[track_caller]
fn assert_named_and_fixed(c: &Cluster, proxy: &Proxy, chain: &str, client: &Host, target: Target) {
    assert_eq!(client.probe(target).backend(), None, "{chain} stops nothing");
    proxy.await_log(&["ERROR", chain, "run `"]);
    eventually("the metric shows it", || proxy.metric("kube_splice_blocking_rules") > 0);
    says(&c.proxy(), "doctor", 1, &[chain]);
    let output = says(&c.proxy(), &format!("{} --output json", explain(target)), 1, &[chain]);
    let report: serde_json::Value = serde_json::from_str(&output).unwrap();
    let faults = report["findings"].as_array().unwrap().iter().filter(|finding| finding["level"] == "fault");
    for remedy in faults.map(|finding| finding["remedy"].as_str().unwrap()) {
        c.node.sh(remedy.split('`').nth(1).unwrap());
    }
    client.await_backend(target, &c.red);
    says(&c.proxy(), &explain(target), 0, &["It answers"]);
    proxy.await_metric("kube_splice_blocking_rules", 0);
}

/// Makes a Service with one port, so that one command fixes it.
fn web(c: &Cluster) -> Service {
    let one_port = serde_json::json!({"ports": [{"name": "tcp", "port": 80}]});
    c.service("web").ipv4_only().spec(one_port).with_node_ports().to(&[&c.red]).apply()
}

/// The rules have the shape of kube-router's for a pod with an egress policy. Its jump goes back to the top at each
/// sync.
fn a_plugin_above_us_in_input_is_named(c: &Cluster) {
    let rules = format!(
        "*filter\n:KUBE-ROUTER-INPUT - [0:0]\n:KUBE-POD-FW-POD - [0:0]\n-I INPUT -j KUBE-ROUTER-INPUT
-A KUBE-ROUTER-INPUT -d 10.96.0.0/16 -j RETURN\n-A KUBE-ROUTER-INPUT -s {} -j KUBE-POD-FW-POD
-A KUBE-POD-FW-POD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A KUBE-POD-FW-POD -d {} -j MARK --set-xmark 0x10000/0x10000
-A KUBE-POD-FW-POD -m mark ! --mark 0x10000/0x10000 -j REJECT\nCOMMIT\n",
        c.pod.ip, c.red.ip
    );
    let restore = format!("{}-restore --noflush", iptables(c));
    c.node.feed(&restore, &rules);
    let web = web(c);
    let proxy = start(c);
    c.pod.assert_reaches([web.tcp()], &[&c.red]);
    c.node.feed(&restore, "*filter\n-D INPUT -j KUBE-ROUTER-INPUT\n-I INPUT -j KUBE-ROUTER-INPUT\nCOMMIT\n");
    proxy.await_log(&["KUBE-ROUTER-INPUT", &c.pod.ip.to_string()]);
    // Other clients are served, so load balancers must go on sending theirs.
    c.green.assert_reaches([web.tcp()], &[&c.red]);
    assert_eq!(proxy.health("/healthz"), 200);
    assert_named_and_fixed(c, &proxy, "INPUT > KUBE-ROUTER-INPUT > KUBE-POD-FW-POD", &c.pod, web.tcp());
}

fn chains_that_stop_clients_are_named(c: &Cluster) {
    let web = web(c);
    let proxy = start(c);
    let tool = iptables(c);
    let node_port = web.node_ports(&[c.node.ip])[0];
    let mut cases = vec![
        ("raw", format!("-d {} -j DROP", web.ip), &c.pod, web.tcp()),
        ("mangle", "-i cni0 -p tcp -m multiport --dports 80,443 -j DROP".into(), &c.pod, web.tcp()),
    ];
    if c.mode != Mode::Nftables {
        cases.push(("nat", format!("-d {} -p tcp -j DNAT --to-destination 192.0.2.100:9", web.ip), &c.pod, web.tcp()));
    }
    if c.mode != Mode::Direct {
        cases.push(("raw", format!("-i eth0 -p tcp --dport {} -j CT --notrack", web.node_port), &c.outside, node_port));
    }
    for (table, rule, client, target) in cases {
        client.assert_reaches([target], &[&c.red]);
        c.node.sh(&format!("{tool} -t {table} -I PREROUTING {rule}"));
        assert_named_and_fixed(c, &proxy, &format!("PREROUTING of {tool} (table {table})"), client, target);
        if table != "nat" {
            c.node.sh(&format!("{tool} -t {table} -F PREROUTING"));
        }
    }

    c.node.nft(
        "table inet edge {
            set guarded { type inet_service; flags interval; elements = { 22, 30000-32767 }; }
            chain outside { ct state vmap { established : accept, invalid : drop }; tcp dport @guarded reject; }
            chain early { type filter hook prerouting priority -180; iifname vmap { \"eth0\" : jump outside }; }
        }",
    );
    eventually("the health check fails", || proxy.health("/healthz") == 503);
    assert_eq!(proxy.health("/livez"), 200);
    assert_named_and_fixed(c, &proxy, "inet edge early > outside", &c.outside, node_port);
    eventually("the health check passes", || proxy.health("/healthz") == 200);
}

fn chains_that_stop_dials_are_named(c: &Cluster) {
    let web = web(c);
    let proxy = start(c);
    c.pod.assert_reaches([web.tcp()], &[&c.red]);
    let tool = iptables(c);
    c.node.sh(&format!(
        "{tool} -N EGRESS; {tool} -A EGRESS -d 10.244.0.0/16 -j REJECT; {tool} -A OUTPUT -p tcp --syn -j EGRESS"
    ));
    assert_named_and_fixed(c, &proxy, "OUTPUT > EGRESS", &c.pod, web.tcp());

    let allowed = "oif lo accept; ct state established accept; meta l4proto { icmp, ipv6-icmp } accept; ip daddr 10.96.0.0/16 accept";
    c.node.nft(&format!(
        "table inet host {{ chain out {{ type filter hook output priority 10; policy drop; {allowed}; }}; }}"
    ));
    assert_named_and_fixed(c, &proxy, "inet host out", &c.pod, web.tcp());
}

fn chains_that_stop_replies_before_conntrack_are_named(c: &Cluster) {
    let web = web(c);
    let proxy = start(c);
    let tool = iptables(c);
    c.node.sh(&format!("{tool} -t raw -A PREROUTING -i lo -j CT --notrack"));
    c.node.assert_reaches([web.tcp()], &[&c.red]);
    says(&c.proxy(), &explain(web.tcp()), 0, &["It answers"]);

    c.node.sh(&format!("{tool} -t raw -A PREROUTING -s {} -p tcp --sport 8080 -j DROP", c.red.ip));
    assert_named_and_fixed(c, &proxy, &format!("PREROUTING of {tool} (table raw)"), &c.pod, web.tcp());

    c.node.sh(&format!("{tool} -t raw -A OUTPUT -o lo -p tcp --sport 61000 -j CT --notrack"));
    assert_named_and_fixed(c, &proxy, &format!("OUTPUT of {tool} (table raw)"), &c.node, web.tcp());
}

/// The setup is that of k3s, whose load balancer has the node's IP and a pod with the Service's port as a host port.
fn a_service_beats_a_host_port_on_the_nodes_own_address(c: &Cluster) {
    let local = c.service("local").ipv4_only().load_balancer(&[c.node.ip]).external_local().to(&[&c.red]).apply();
    let target = Target::tcp(c.node.ip, 80);
    let proxy = start(c);
    let jump = "-m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT";
    let host_ports =
        format!("-A CNI-HOSTPORT-DNAT -p tcp -m multiport --dports 80,81 -j DNAT --to-destination {}:8080", c.green.ip);
    c.node.feed(
        &format!("{}-restore --noflush", iptables(c)),
        &format!("*nat\n:CNI-HOSTPORT-DNAT - [0:0]\n-A PREROUTING {jump}\n-A OUTPUT {jump}\n{host_ports}\nCOMMIT\n"),
    );
    c.outside.assert_reaches([Target::tcp(c.node.ip, 81)], &[&c.green]);
    c.outside.await_backend(target, &c.red);
    assert_eq!(c.outside.ask(target).client, c.outside.ip);
    c.node.assert_reaches([target, local.tcp()], &[&c.red]);
    says(&c.proxy(), "doctor", 0, &["no chain of another program is in the way"]);

    proxy.stop();
    c.outside.assert_reaches([target], &[&c.green]);
}

#[test]
fn a_set_of_all_addresses_is_not_taken_for_one() {
    let c = Cluster::new();
    let web = web(&c);
    let _proxy = c.start();
    c.node.nft(
        "table ip host { set ok { type ipv4_addr; flags interval; elements = { 0.0.0.0/0 }; }
            chain out { type filter hook output priority 0; policy drop; ip daddr @ok accept; }; }",
    );
    c.pod.assert_reaches([web.tcp()], &[&c.red]);
    says(&c.proxy(), "doctor", 0, &[]);
    c.node.nft("flush set ip host ok\nadd element ip host ok { 127.0.0.0/8 }");
    says(&c.proxy(), "doctor", 1, &["ip host out"]);
}

fn a_routing_rule_above_ours_is_named(c: &Cluster) {
    let local =
        c.service("local").ipv4_only().load_balancer(&c.external_ips(1)[..1]).external_local().to(&[&c.red]).apply();
    let target = local.at(&c.external_ips(1))[0];
    // Without Fast Open a dial is bound to its client's address, and only then do replies need our routing rules.
    c.node.sysctl("ipv4/tcp_fastopen", 0);
    c.node.configure("rule add fwmark 0x200/0xf00 lookup 2004 priority 9");
    let proxy = start(c);
    c.outside.assert_reaches([target], &[&c.red]);
    says(&c.proxy(), "doctor", 0, &["no chain of another program is in the way"]);

    c.node.configure("rule add lookup main priority 50");
    assert_eq!(c.outside.probe(target).backend(), None);
    says(&c.proxy(), "doctor", 1, &["routing rule at priority 9 or 50", "80 or more"]);
    says(&c.proxy(), &explain(target), 1, &["routing rule at priority 9 or 50"]);
    c.service("news").apply();
    proxy.await_log(&["ERROR", "routing rule at priority 9 or 50"]);
    c.node.configure("rule add lookup main priority 80\nrule del priority 50");
    c.outside.await_backend(target, &c.red);

    c.node.configure("rule add iif cni0 lookup main priority 51");
    let stopped = if c.mode == Mode::Direct { c.pod.probe(local.tcp()) } else { c.outside.probe(target) };
    assert_eq!(stopped.backend(), None);
    says(&c.proxy(), "doctor", 1, &["routing rule at priority 9 or 51"]);
}

/// The rules have the shape of Calico's, which accept what is established before anything below them can mark it.
fn a_plugin_above_us_in_mangle_breaks_no_local_service(c: &Cluster) {
    let local = c.service("local").with_node_ports().external_local().to(&[&c.red]).apply();
    let on_the_node = c.service("host").with_node_ports().external_local().to(&[&c.node]).apply();
    let proxy = c.proxy().flag("--iptables-sync-period=1h").start();
    let restore = format!("{}-restore --noflush", iptables(c));
    let plugin = "-A cali-MANGLE -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT";
    c.node.feed(
        &restore,
        &format!(
            "*mangle\n:cali-MANGLE - [0:0]\n{plugin}\n-A PREROUTING -j cali-MANGLE\n-A OUTPUT -j cali-MANGLE\nCOMMIT\n"
        ),
    );
    for _ in 0..2 {
        let to_the_top =
            ["PREROUTING", "OUTPUT"].map(|hook| format!("-D {hook} -j cali-MANGLE\n-I {hook} -j cali-MANGLE\n"));
        c.node.feed(&restore, &format!("*mangle\n{}COMMIT\n", to_the_top.concat()));
        c.outside.await_backend(local.node_ports(&[c.node.ip])[0], &c.red);
        c.outside.await_backend(on_the_node.node_ports(&[c.node.ip])[0], &c.node);
        assert_eq!(c.outside.ask(local.node_ports(&[c.node.ip])[0]).client, c.outside.ip);
    }
    if c.mode != Mode::Nftables {
        proxy.await_log(&["WARN", "cali-MANGLE", "chainInsertMode: Append"]);
        says(&c.proxy(), "doctor", 0, &["cali-MANGLE", "moved ours back up"]);
    }
}

fn a_rule_that_is_replaced_is_put_back(c: &Cluster) {
    c.node.nft(
        "table inet host { chain input { type filter hook input priority 0; iifname cni0 meta l4proto tcp ct state new drop; }; }",
    );
    let web = web(c);
    let proxy = start(c);
    let tool = iptables(c);
    let replace = |place: &str, pattern: &str, with: &str| {
        format!(
            "nft replace rule {place} handle $(nft -a list chain {place} | sed -n '/{pattern}/s/.* handle //p' | head -1) {with}"
        )
    };
    let mut damages = vec![replace("inet host KUBE-SPLICE-ACCEPT", "dnat", "udp dport 9 accept")];
    damages.extend(match c.mode {
        Mode::Nftables => vec![
            replace("ip kube-splice prerouting", "return", "return"),
            "nft chain ip kube-splice input '{ policy drop; }'".into(),
        ],
        _ => vec![
            format!("{tool} -t nat -R KUBE-SPLICE-PREROUTING 1 -d 10.0.0.0/8 -j RETURN"),
            format!("{tool} -t nat -R PREROUTING 1 -p udp -j KUBE-SPLICE-PREROUTING"),
        ],
    });
    for damage in damages {
        c.pod.assert_reaches([web.tcp()], &[&c.red]);
        proxy.freeze();
        c.node.sh(&damage);
        assert_eq!(c.pod.probe(web.tcp()).backend(), None, "{damage}");
        proxy.thaw();
        c.pod.await_backend(web.tcp(), &c.red);
    }
}

/// The rules are those of the kubelet, Docker, fail2ban and firewalld, each above ours.
fn rules_for_other_traffic_are_no_finding(c: &Cluster) {
    let web = c.service("web").load_balancer(&c.external_ips(1)).external_local().to(&[&c.red]).apply();
    c.node.sh(&format!("{} -A INPUT -p tcp --dport 23 -j DROP", iptables(c)));
    let proxy = start(c);
    c.node.feed(
        &format!("{}-restore --noflush", iptables(c)),
        "*filter\n:KUBE-FIREWALL - [0:0]\n:f2b-sshd - [0:0]\n-I INPUT -j KUBE-FIREWALL\n-I OUTPUT -j KUBE-FIREWALL
-A KUBE-FIREWALL ! -s 127.0.0.0/8 -d 127.0.0.0/8 -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP
-I INPUT -p tcp -m multiport --dports 22 -j f2b-sshd\n-A f2b-sshd -j REJECT\n-I INPUT -s 198.51.100.9 -j DROP
-I INPUT -m conntrack --ctstate INVALID -j DROP\nCOMMIT
*nat\n:DOCKER - [0:0]\n-I PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
-A DOCKER ! -i docker0 -p tcp --dport 8443 -j DNAT --to-destination 172.17.0.2:443\nCOMMIT\n",
    );
    c.node.nft(
        "table inet firewalld { chain rpfilter { type filter hook prerouting priority 10
            icmpv6 type { nd-router-advert, nd-neighbor-solicit } accept
            meta nfproto ipv6 fib saddr . mark . iif oif missing drop; }; }",
    );
    c.outside.assert_reaches(web.node_ports(&c.node.ips()), &[&c.red]);
    says(&c.proxy(), "doctor", 0, &["Faults: 0, warnings: 0"]);
    throughout(std::time::Duration::from_secs(3), || assert_eq!(proxy.logged(&["the chain"]), [""; 0]));
}

#[test]
fn a_rule_that_cannot_be_judged_is_a_warning() {
    let c = Cluster::new();
    let web = web(&c);
    let proxy = c.start();
    c.node.sh("iptables-nft -t raw -A PREROUTING -p tcp -m statistic --mode random --probability 0.001 -j DROP");
    proxy.await_log(&["WARN", "PREROUTING of iptables-nft (table raw) may drop"]);
    says(&c.proxy(), &explain(web.tcp()), 0, &["may drop"]);
    assert_eq!((proxy.health("/healthz"), proxy.metric("kube_splice_blocking_rules")), (200, 0));
}
