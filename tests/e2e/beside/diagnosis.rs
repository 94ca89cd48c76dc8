//! What `explain`, `top`, `doctor` and the audit say beside kube-proxy.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::debugging::{explain, report, says};
use crate::harness::{Cluster, Launch, Mode, Service, Target, each_mode, eventually, selecting};

each_mode!(netfilter: a_blocking_rule_fails_healthz_only_for_traffic_that_is_always_ours);

const SERVE: &str = "kube-splice/serve";

/// The `via` and the `reason` of the only port that `explain` reports.
#[track_caller]
fn path(launch: &Launch, line: &str) -> String {
    let found = report(launch, line, 0);
    let [port] = &found["ports"].as_array().unwrap()[..] else { panic!("{found}") };
    ["via", "reason"].map(|field| port["path"][field].as_str().unwrap()).join(" ")
}

/// The levels of `doctor`'s checks under these topics.
#[track_caller]
fn levels(checkup: &Value, topics: &[&str]) -> Vec<String> {
    let checks = checkup["checks"].as_array().unwrap().iter();
    let chosen = checks.filter(|check| topics.contains(&check["topic"].as_str().unwrap()));
    chosen.map(|check| check["level"].as_str().unwrap().into()).collect()
}

/// The words of the first line of `top`'s table that holds `label`, from that label on.
#[track_caller]
fn row(table: &str, label: &str) -> String {
    let Some((_, rest)) = table.lines().find_map(|line| line.split_once(label)) else { panic!("{label}:\n{table}") };
    rest.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn labelled(service: &Service) -> Service {
    service.with(json!({"metadata": {"labels": {"service.kubernetes.io/service-proxy-name": "kube-splice"}}}))
}

#[test]
fn a_cured_client_is_shown_with_its_cause_and_the_others_stay_in_the_kernel() {
    let c = Cluster::using(Mode::Nftables);
    let web = c.service("web").ipv4_only().to(&[&c.blue]).apply();
    c.imitate_kube_proxy([web.tcp()], &[&c.blue]);
    let launch = c.proxy_beside();
    let proxy = launch.start();
    c.green.assert_reaches([web.tcp()], &[&c.blue]);
    assert_eq!(levels(&report(&launch, "doctor", 0), &["fallbacks"]), ["ok"]);

    let drop = format!("type filter hook forward priority 0; ip saddr {} drop;", c.pod.ip);
    c.node.nft(&format!("table ip host {{ chain forward {{ {drop} }}; }}"));
    c.pod.ask(web.tcp());
    proxy.await_metric("kube_splice_fallbacks_total service=web", 1);

    let taken = format!("traffic from {} got no answer through kube-proxy", c.pod.ip);
    let words = ["except for 1 client", &taken, "likely cause is FORWARD", "FORWARD chains", "tried again in "];
    says(&launch, &explain(&web), 0, &words);
    let from = |client: &str| format!("{} --from {client}", explain(&web));
    assert_eq!(path(&launch, &from(&c.pod.ip.to_string())), "proxy takenClient");
    assert_eq!(path(&launch, &from(&c.green.ip.to_string())), "kernel watched");
    assert!(!says(&launch, &from(&c.green.ip.to_string()), 0, &[]).contains(&taken));
    // With no policy in the cluster, no Pod is watched.
    says(&launch, &from("default/pod"), 0, &["address is not known"]);

    let table = says(&launch, "top", 0, &["is not counted"]);
    assert!(row(&table, "/web").starts_with("FALLBACK 1 ready"), "{table}");
    assert!(row(&table, "port 80/TCP, IPv4").starts_with("1 client"), "{table}");
    assert!(row(&table, &format!("{}:", c.pod.ip)).starts_with("forward, "), "{table}");
    assert_eq!(row(&table, "port 53/UDP, IPv4"), "kernel - - - -");
    let port = &report(&launch, "top", 0)["services"][0]["ports"][0];
    assert_eq!([&port["connections"], &port["fallbacksTotal"], &port["path"]["takenClients"]], [1; 3], "{port}");
    let fallback = &port["path"]["fallbacks"][0];
    assert_eq!((&fallback["client"], &fallback["cause"]), (&json!(c.pod.ip), &json!("forward")));
    assert!((500..=600).contains(&fallback["remainingSeconds"].as_u64().unwrap()), "{fallback}");

    says(&launch, "doctor", 0, &["warning  fallbacks", "/web got no answer", "likely cause is FORWARD"]);
}

#[test]
fn each_choice_has_its_path_until_the_lease_is_lost() {
    let c = Cluster::using(Mode::Nftables);
    let service = |name| c.service(name).ipv4_only().to(&[&c.red]);
    let never = service("never").annotated(SERVE, "never").with_node_ports().apply();
    let always = service("always").annotated(SERVE, "always").apply();
    let ours = labelled(&service("ours")).apply();
    let syslog = service("syslog").spec(json!({"ports": [{"name": "udp", "protocol": "UDP", "port": 80}]})).apply();
    c.imitate_kube_proxy([never.tcp(), always.tcp(), Target::udp(syslog.ip, 80)], &[&c.red]);
    let launch = c.proxy_beside().flag("--shutdown-timeout=60s");
    let proxy = launch.start();
    let paths = || [&never, &always, &ours, &syslog].map(|service| path(&launch, &explain(service)));
    assert_eq!(paths(), ["kernel never", "proxy always", "proxy labelled", "kernel noAnswerSeen"]);

    let text = says(&launch, &explain(&never), 0, &["by kube-proxy", "sent to 10.244.1.2:8080", "It answers"]);
    assert!(!text.contains("listen"), "{text}");
    assert!(!says(&launch, &explain(&always), 0, &["It answers"]).contains("warning"));
    says(&launch, &format!("explain 10.244.1.1:{}", never.node_port), 0, &["kube-proxy may serve it there"]);
    let table = says(&launch, "top", 0, &[]);
    assert_eq!(row(&table, "/never"), "kernel 1 ready - - - -");
    assert!(row(&table, "/always").starts_with("always 1 ready 0 2 "), "explain has dialled it twice:\n{table}");
    let words =
        ["1 taken on failure, 4 always ours, 2 left alone", "can take traffic on failure", "is not seen to run"];
    let checkup = says(&launch, "doctor", 0, &words);
    assert!(!checkup.contains("sysctl") && !checkup.contains("stop"), "{checkup}");

    c.node.nft("table ip host { chain raw { type filter hook output priority raw; udp dport 9 notrack; }; }");
    proxy.await_log(&["cannot renew the lease"]);
    says(&launch, "doctor", 1, &["lease can't be renewed"]);
    assert_eq!(paths(), ["kernel never", "kernel leaseLost", "proxy labelled", "kernel leaseLost"]);
    c.node.nft("delete table ip host");
    eventually("the lease is back", || launch.command(&["doctor"]).0.success());

    let _delays_the_stop = c.pod.open(always.tcp());
    proxy.signal(Signal::TERM);
    proxy.await_log(&["stopping"]);
    assert_eq!(paths(), ["kernel never", "kernel stopping", "proxy labelled", "kernel stopping"]);
}

#[test]
fn a_mode_without_a_lease_says_so_only_for_a_service_that_asks_for_always() {
    let c = Cluster::using(Mode::Direct);
    let service = |name| c.service(name).with_node_ports().external_local().to(&[&c.red]);
    let (plain, always) = (service("plain").apply(), service("always").annotated(SERVE, "always").apply());
    c.imitate_kube_proxy([plain.tcp(), always.tcp()], &[&c.red]);
    let launch = c.proxy_beside();
    let proxy = launch.start();
    assert_eq!(proxy.logged(&["WARN", "/always", "left to kube-proxy"]).len(), 1);
    assert_eq!(proxy.logged(&["WARN", "Service default/"]).len(), 1);
    says(&launch, &explain(&always), 0, &["warning  despite kube-splice/serve: always"]);
    assert_eq!(path(&launch, &explain(&plain)), "kernel unsupported");
    assert_eq!(report(&launch, &explain(&plain), 0)["ports"][0]["findings"], json!([]));
    says(&launch, "doctor", 0, &["direct has no lease here", "nftables and Linux 5.4"]);
}

#[test]
fn in_the_kernel_a_denial_is_left_to_the_plugin() {
    let c = Cluster::using(Mode::Nftables);
    c.add_pods(&[&c.pod, &c.red]);
    c.set_policy("lock", selecting(&[&c.red]));
    let web = c.service("web").to(&[&c.red]).apply();
    let always = c.service("always").annotated(SERVE, "always").to(&[&c.red]).apply();
    let launch = c.proxy_beside().flag("--network-policy=enforce");
    let _proxy = launch.start();
    let from = |service, client| format!("{} --from default/{client}", explain(service));
    says(&launch, &from(&web, "pod"), 0, &["isolated by default/lock", "only the network plugin enforces that"]);
    assert!(!says(&launch, &from(&web, "red"), 0, &["allowed"]).contains("denies"));
    says(&launch, &from(&always, "pod"), 1, &["are reset"]);
}

#[test]
fn in_kube_proxys_place_the_reports_have_no_path() {
    let c = Cluster::new();
    let web = c.service("web").annotated(SERVE, "never").to(&[&c.red]).apply();
    let _proxy = c.start();
    assert_eq!(report(&c.proxy(), &explain(&web), 0)["ports"][0].get("path"), None);
    let traffic = report(&c.proxy(), "top", 0);
    assert_eq!([traffic.get("besideKubeProxy"), traffic["services"][0].get("ports")], [None; 2]);
    assert!(!says(&c.proxy(), "top", 0, &["STATE"]).contains("PATH"));
}

#[test]
fn a_running_kube_proxy_is_right_and_its_rules_are_no_finding() {
    for (our_mode, their_mode) in [(Mode::Nftables, "nftables"), (Mode::IptablesNft, "iptables")] {
        let c = Cluster::with_api();
        let web = c.service("web").with_node_ports().to(&[&c.blue]).apply();
        let always = c.service("always").annotated(SERVE, "always").with_node_ports().to(&[&c.blue]).apply();
        let theirs = c.start_kube_proxy(their_mode);
        c.pod.await_backend(web.tcp(), &c.blue);
        says(&c.proxy(), "doctor", 0, &["and is running", "--beside-kube-proxy"]);

        let launch = c.proxy_beside().mode(our_mode);
        let _proxy = launch.start();
        let checkup = report(&launch, "doctor", 0);
        assert_eq!(levels(&checkup, &["firewall", "marks", "other proxies", "source ports"]), ["ok"; 3], "{checkup}");
        for service in [&web, &always] {
            assert_eq!(report(&launch, &explain(service), 0)["findings"], json!([]));
        }
        if their_mode == "nftables" {
            assert!(!c.node.sh("nft list table ip kube-proxy").contains("KUBE-SPLICE"), "it passed for a firewall");
        }

        theirs.signal(Signal::TERM);
        theirs.wait();
        says(&launch, &explain(&web), 0, &["warning  kube-proxy has rules in", "is not seen to run"]);
    }
}

fn a_blocking_rule_fails_healthz_only_for_traffic_that_is_always_ours(c: &Cluster) {
    let service = |name| c.service(name).ipv4_only().to(&[&c.blue]);
    let web = service("web").apply();
    let never = service("never").annotated(SERVE, "never").apply();
    c.imitate_kube_proxy([web.tcp(), never.tcp()], &[&c.blue]);
    let launch = c.proxy_beside();
    let proxy = launch.start();
    assert_eq!(levels(&report(&launch, "doctor", 0), &["firewall", "marks"]), ["ok"; 2]);

    let drop = format!("type filter hook output priority 0; ip daddr {} drop;", c.blue.ip);
    c.node.nft(&format!("table ip host {{ chain output {{ {drop} }}; }}"));
    c.node.assert_unserved([Target::tcp(c.blue.ip, Service::BACKEND_PORT)]);
    c.pod.assert_reaches([web.tcp(), never.tcp()], &[&c.blue]);
    // Only nftables takes anything on failure.
    if c.mode == Mode::Nftables {
        proxy.await_log(&["ip host output", "only the traffic that is taken from kube-proxy"]);
        proxy.await_metric("kube_splice_blocking_rules", 1);
        says(&launch, "doctor", 1, &["ip host output"]);
    } else {
        assert_eq!(levels(&report(&launch, "doctor", 0), &["firewall"]), ["ok"]);
    }
    assert_eq!(proxy.health("/healthz"), 200);

    web.annotated(SERVE, "always").apply();
    eventually("/healthz fails", || proxy.health("/healthz") == 503);
    c.node.nft("delete table ip host");
    eventually("/healthz passes", || proxy.health("/healthz") == 200);
}
