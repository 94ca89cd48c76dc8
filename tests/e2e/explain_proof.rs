//! `explain` with a running proxy says no more than it has seen, and no less.

use serde_json::json;

use crate::debugging::{explain, report, says};
use crate::harness::{Cluster, Mode, Service, each_mode};

each_mode!(a_pod_dials_through_the_proxy);

fn a_pod_dials_through_the_proxy(c: &Cluster) {
    let web = c.service("web").with_node_ports().to(&[&c.blue]).apply();
    let _proxy = c.start();
    let from_pod = format!("explain {} --from {}", web.ip, c.pod.ip);
    let unseen = report(&c.proxy(), &from_pod, 0);
    assert_eq!((&unseen["proven"], &unseen["notChecked"][0]), (&json!(false), &json!("client")));

    let _pause = c.pod.occupy();
    let found = report(&c.proxy(), &from_pod, 0);
    assert_eq!((&found["proven"], &found["notChecked"]), (&json!(true), &json!(["otherNodes", "payload"])));
    assert_eq!(found.get("networkNamespace"), None);

    // Nothing on the node shows this, and the endpoint is well.
    c.pod.nft(&format!(
        "table ip own {{ chain output {{ type filter hook output priority 0; ip daddr {} reject; }}; }}",
        web.ip
    ));
    says(&c.proxy(), &from_pod, 1, &["the client's way to the proxy is broken"]);
    says(&c.proxy(), &explain(&web), 0, &["It answers", "a pod's own way (give --from)"]);
}

#[test]
fn a_first_leg_that_no_rule_is_certain_to_drop_is_found_by_dialling() {
    let c = Cluster::using(Mode::Nftables);
    let web = c.service("web").to(&[&c.red]).apply();
    let _proxy = c.start();
    says(&c.proxy(), "explain web.default.svc.cluster.local", 0, &["It answers"]);
    let rule = format!("ip daddr {} numgen random mod 1 0 drop", web.ip);
    c.node.nft(&format!("table ip host {{ chain raw {{ type filter hook output priority raw; {rule}; }}; }}"));
    let found = report(&c.proxy(), &format!("explain {}", web.ip), 1);
    for port in found["ports"].as_array().unwrap() {
        assert_eq!(port["endpoints"][0]["dial"]["result"], "answered");
        assert_eq!(port["findings"][0]["level"], "fault", "{port}");
    }
}

#[test]
fn a_silent_udp_endpoint_is_not_said_to_answer_and_the_counters_add_what_they_know() {
    let c = Cluster::new();
    let _sink = c.red.serve_udp(9000, |_, _, _| {});
    let sink = c.service("sink").ipv4_only().target_ports(Service::BACKEND_PORT, 9000).to(&[&c.red]).apply();
    let proxy = c.start();
    c.pod.flow(sink.udp()).probe();
    assert!(proxy.metric("kube_splice_bytes_total service=sink direction=to_backend") > 0);
    let words = [
        "no endpoint has ever sent one back",
        "a DNS query to",
        "whether silent UDP endpoints serve",
        "not every port was seen",
    ];
    assert!(!says(&c.proxy(), "explain sink", 0, &words).contains("It answers"));
}

#[test]
fn failures_that_the_proxy_has_counted_are_told_although_its_dials_pass() {
    let c = Cluster::new();
    let web = c.service("web").target_port(9000).to(&[&c.red]).apply();
    let proxy = c.start();
    c.pod.outcome(web.tcp());
    proxy.await_metric("kube_splice_active_connections", 0);
    let _server = c.red.serve(9000);
    says(&c.proxy(), &explain(&web), 0, &["1 as dial_failed", "so far 0 connections, 1 failed dials", "It answers"]);
}

#[test]
fn an_mtu_black_hole_is_a_fault_but_a_small_mtu_that_tcp_learns_of_is_none() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.blue]).apply();
    let _proxy = c.start();
    let tcp = "explain default/web:80";
    assert!(!says(&c.proxy(), tcp, 0, &["It answers"]).contains("MTU"));

    let filter = |rule: &str| {
        c.peer.nft(&format!(
            "flush ruleset\ntable inet path {{ chain c {{ type filter hook forward priority 0; {rule}; }}; }}"
        ));
    };
    filter("iifname veth-blue meta length > 1400 drop");
    says(&c.proxy(), tcp, 1, &["the way back is an MTU black hole"]);
    let both = format!("{}, {} answered each small TCP packet", c.blue.ip, c.blue.ip6);
    filter("meta l4proto tcp meta length > 1400 drop");
    says(&c.proxy(), tcp, 1, &["an MTU black hole", &both]);
    // TCP agrees on smaller segments.
    c.blue.configure("link set eth0 mtu 1400");
    assert!(!says(&c.proxy(), tcp, 0, &["It answers"]).contains("MTU"));
    c.node.open(web.tcp()).0.assert_echoes(100_000);

    // The node learns of a narrow link on the way.
    c.blue.configure("link set eth0 mtu 1500");
    filter("counter");
    c.peer.configure(&c.blue.ips().map(|ip| format!("route replace {ip} dev veth-blue mtu lock 1300")).join("\n"));
    assert!(!says(&c.proxy(), tcp, 0, &["It answers"]).contains("MTU"));

    filter("icmp type echo-request drop");
    says(&c.proxy(), tcp, 0, &["Not checked: the MTU"]);
}

#[test]
fn an_endpoint_that_admits_only_kept_addresses_is_no_fault() {
    let c = Cluster::new();
    let web = c.service("web").ipv4_only().to(&[&c.blue]).apply();
    let local = c.service("local").ipv4_only().with_node_ports().external_local().to(&[&c.red]).apply();
    for (pod, client) in [(&c.blue, &c.pod), (&c.red, &c.outside)] {
        let rule = format!("meta l4proto tcp ip saddr != {} reject with tcp reset", client.ip);
        pod.nft(&format!("table ip own {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}"));
    }
    let launch = c.proxy().flag("--preserve-client-ip");
    let proxy = launch.start();
    let _pause = c.pod.occupy();
    // The pod's own dial overrules the proxy's.
    says(&launch, &format!("{} --from {}", explain(&web), c.pod.ip), 0, &["It answers"]);
    says(&launch, &explain(&web), 0, &["1 of their connections were accepted", "No fault found"]);
    says(&launch, &format!("{} --from {}", explain(&web), c.node.ip), 1, &["refused by"]);

    let node_port = local.node_ports(&[c.node.ip])[0];
    c.outside.ask(node_port);
    says(&launch, &format!("explain {}", node_port.address), 0, &["clients arrive there with their own"]);
    assert_eq!(proxy.metric("kube_splice_dial_errors_total"), 0, "explain made the proxy eject an endpoint");
}

#[test]
fn beside_kube_proxy_a_service_that_is_left_alone_gets_its_cause() {
    let c = Cluster::using(Mode::Nftables);
    let never = c.service("never").annotated("kube-splice/serve", "never").to(&[&c.blue]).apply();
    c.imitate_kube_proxy([never.tcp()], &[&c.blue]);
    let launch = c.proxy_beside();
    let _proxy = launch.start();
    let _pause = c.pod.occupy();
    let from_pod = format!("{} --from {}", explain(&never), c.pod.ip);
    says(&launch, &from_pod, 0, &["It answers"]);
    c.node.nft("table ip host { chain forward { type filter hook forward priority 0; reject; }; }");
    assert!(!says(&launch, &from_pod, 1, &["likely cause is FORWARD", "ip host forward"]).contains("would cure"));
}

#[test]
fn a_pod_is_looked_up_although_the_proxy_watches_none() {
    let c = Cluster::with_api();
    c.add_pods(&[&c.pod]);
    let web = c.service("web").to(&[&c.red]).apply();
    let _proxy = c.start();
    let _pause = c.pod.occupy();
    let line = format!("{} --from {}/pod", explain(&web), c.namespace());
    says(&c.proxy(), &line, 0, &["Not checked: the client's own way"]);
    c.grant_policy_rights();
    assert_eq!(report(&c.proxy(), &line, 0)["proven"], true);
}
