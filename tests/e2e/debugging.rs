//! `explain`, `doctor` and `top`, on nodes that are well and on nodes that are broken in one way each.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::api_load::mock::{Mock, Reply, Verb};
use crate::harness::{Cluster, Lack, Launch, Mode, Service, TIMEOUT, each_mode, eventually};

each_mode!(every_address_of_a_working_service_is_followed, doctor_passes_a_node_and_leaves_its_rules_alone);
each_mode!(netfilter: an_endpoint_behind_our_own_address_is_dialled_as_the_proxy_does);
each_mode!(netfilter: a_rule_to_which_nothing_leads_is_missing);

/// Runs a command line, checks its exit code and that it says each of `words`, and returns all that it said.
#[track_caller]
pub fn says(launch: &Launch, line: &str, code: i32, words: &[&str]) -> String {
    let (status, output) = launch.command(&line.split(' ').collect::<Vec<_>>());
    assert_eq!(status.code(), Some(code), "{line}:\n{output}");
    words.iter().for_each(|word| assert!(output.contains(word), "{line} does not say {word:?}:\n{output}"));
    assert!(!output.contains(|c: char| c.is_control() && c != '\n'), "{line}: {output:?}");
    println!("$ kube-splice {line}\n{output}");
    output
}

#[track_caller]
pub fn report(launch: &Launch, line: &str, code: i32) -> Value {
    serde_json::from_str(&says(launch, &format!("{line} --output json"), code, &[])).unwrap()
}

pub fn explain(service: &Service) -> String {
    format!("explain {}:80", service.ip)
}

fn every_address_of_a_working_service_is_followed(c: &Cluster) {
    let balanced = c.external_ips(1);
    let web = c.service("web").load_balancer(&balanced).external_local().to(&[&c.red, &c.blue]).apply();
    let proxy = c.start();
    for target in [web.cluster_ips(), web.at(&balanced), web.node_ports(&c.node.ips())].concat() {
        let found = report(&c.proxy(), &format!("explain {}", target.address), 0);
        let [port] = &found["ports"].as_array().unwrap()[..] else { panic!("{found}") };
        assert_eq!((&port["service"]["name"], &found["way"]), (&json!("web"), &json!(c.mode.name())));
        let is_local = c.mode == Mode::Direct && c.node.ips().contains(&target.address.ip());
        assert_eq!(port["frontends"][0]["rule"], if is_local { "notNeeded" } else { "present" });
        let results = [0, 1].map(|index| &port["endpoints"][index]["dial"]["result"]);
        assert_eq!(results, ["answered"; 2]);
        let findings = port["findings"].as_array().unwrap();
        assert_eq!(findings.len(), usize::from(c.mode == Mode::Direct), "only direct loses the client's address");
    }
    assert_eq!(proxy.metric("kube_splice_connections_total"), 12, "only the dial of each address is traffic");
    says(&c.proxy(), &format!("explain {}/web", c.namespace()), 0, &["53/UDP", "IPv6", "from outside", "It answers"]);
}

#[test]
fn what_is_not_a_service_is_named_for_what_it_is() {
    let c = Cluster::new();
    let web = c.service("web").with_node_ports().to(&[&c.red]).apply();
    let launch = c.proxy().flag("--nodeport-addresses=192.0.2.0/24");
    let _proxy = launch.start();
    let cases = [
        ("10.96.99.99:80".into(), "no Service has the address"),
        (format!("{}:81", web.ip), "use 53/UDP or 80/TCP"),
        (format!("{}:8080", c.red.ip), "it is an endpoint of Service"),
        (format!("{}:32767", c.node.ip), "no Service has the node port"),
        (format!("{}:{}", c.peer.ip, web.node_port), "no interface of this node"),
        (format!("10.244.1.1:{}", web.node_port), "nodePortAddresses"),
        ("shop/none".into(), "check the manifests"),
    ];
    cases.iter().for_each(|(target, cause)| drop(says(&launch, &format!("explain {target}"), 1, &[cause])));
    says(&launch, "explain web:81", 1, &["has no TCP or UDP port 81", "use 53/UDP or 80/TCP"]);
    says(&launch, &format!("explain {}", c.red.ip), 1, &["it is an endpoint of Service"]);
    says(&launch, &format!("explain {}", c.node.ip), 1, &["add a node port"]);
    says(&launch, "explain 10.96.0.300", 2, &["kube-system/kube-dns"]);
    says(&launch, "explain -n shop default/web", 2, &["another namespace"]);
}

#[test]
fn in_a_cluster_the_remedies_name_kubectl() {
    let c = Cluster::with_api();
    let empty = c.service("empty").apply();
    let unready = c.service("unready").endpoints(&[c.red.unready()]).apply();
    let (_proxy, launch) = (c.start(), c.proxy());
    says(&launch, "explain shop/none", 1, &["Headless"]);
    says(&launch, &explain(&empty), 1, &["selector matches", "kubectl"]);
    says(&launch, &explain(&unready), 1, &["readiness", "kubectl"]);
}

#[test]
fn a_port_that_was_skipped_has_its_reason() {
    let c = Cluster::new();
    let ports = json!([{"name": "sctp", "protocol": "SCTP", "port": 80}, {"name": "tcp", "port": 81}]);
    let mixed = c.service("mixed").spec(json!({"ports": ports})).apply();
    let _proxy = c.start();
    says(&c.proxy(), &explain(&mixed), 1, &["no TCP or UDP port 80", "SCTP"]);
}

#[test]
fn each_unused_endpoint_has_its_reason() {
    let c = Cluster::new();
    let hinted = |zone| json!({"hints": {"forZones": [{"name": zone}]}});
    let endpoints =
        [c.red.endpoint(hinted("east")), c.blue.endpoint(hinted("west")), c.green.unready(), c.node.terminating()];
    let mixed = c.service("mixed").endpoints(&endpoints).apply();
    let empty = c.service("empty").apply();
    let unready = c.service("unready").endpoints(&[c.red.unready()]).apply();
    let internal = c.service("internal").spec(json!({"internalTrafficPolicy": "Local"})).to(&[&c.blue]).apply();
    let external = c.service("external").ipv4_only().with_node_ports().external_local().to(&[&c.blue]).apply();
    let (_proxy, launch) = (c.start(), c.proxy());
    says(&launch, &explain(&mixed), 0, &["1 of 4", "not used: not ready", "topology hints", "others are ready"]);
    says(&launch, &explain(&empty), 1, &["no endpoints", "EndpointSlice"]);
    says(&launch, &explain(&unready), 1, &["no endpoint is ready", "manifests"]);
    says(&launch, &explain(&internal), 1, &["internalTrafficPolicy is Local", "on another node"]);
    says(&launch, &format!("explain {}:{}", c.node.ip, external.node_port), 1, &["externalTrafficPolicy is Local"]);
    says(&launch, &format!("explain {}/external", c.namespace()), 0, &["warning  externalTrafficPolicy is Local"]);
}

#[test]
fn each_failure_of_a_dial_has_its_cause() {
    let c = Cluster::new();
    let half = c.service("web").to(&[&c.red, &c.pod]).apply();
    let closed = c.service("closed").to(&[&c.pod]).apply();
    let remote = c.service("remote").to(&[&c.blue]).apply();
    let dropping = c.service("dropping").to(&[&c.green]).apply();
    let (_proxy, launch) = (c.start(), c.proxy());
    says(&launch, &explain(&half), 0, &["warning  refused by 10.244.1.4:8080"]);
    says(&launch, &explain(&closed), 1, &["fault    refused by 10.244.1.4:8080", "targetPort"]);
    says(&launch, &format!("explain {}:53", closed.ip), 1, &["refused by 10.244.1.4:8080"]);
    for kind in ["unreachable", "blackhole"] {
        c.node.configure(&format!("route replace {kind} 10.244.2.0/24"));
        says(&launch, &explain(&remote), 1, &["no route from this node to 10.244.2.2:8080"]);
    }
    c.green.vanish();
    says(&launch, &explain(&dropping), 1, &["timeout", "NetworkPolicy"]);
    says(&launch, &format!("explain {}:53", dropping.ip), 0, &["proves nothing", "not every port was seen to answer"]);
}

fn an_endpoint_behind_our_own_address_is_dialled_as_the_proxy_does(c: &Cluster) {
    let web = c.service("web").to(&[&c.red]).apply();
    let chained = c.service("chained").ipv4_only();
    let mut objects = chained.target_port(80).to(&[&c.red]).objects();
    objects[1]["endpoints"][0]["addresses"] = json!([web.ip]);
    c.publish("chained", objects);
    let shadowing = json!({"externalIPs": [c.peer.ip], "ports": [{"name": "tcp", "port": 8080}]});
    c.service("host-network").ipv4_only().spec(shadowing).to(&[&c.peer]).apply();
    let proxy = c.start();
    says(&c.proxy(), &explain(&chained), 1, &["leads back to the proxy"]);
    says(&c.proxy(), &format!("explain {}:8080", c.peer.ip), 0, &["answered"]);
    assert_eq!(proxy.metric("kube_splice_connections_total"), 1, "a dial came back to the proxy");
}

#[test]
fn a_contested_address_names_its_winner() {
    let c = Cluster::new();
    let [shared, _] = c.external_ips(1);
    for name in ["first", "second"] {
        c.service(name).ipv4_only().spec(json!({"externalIPs": [shared]})).to(&[&c.red]).apply();
    }
    let _proxy = c.start();
    says(&c.proxy(), &format!("explain {}/second", c.namespace()), 0, &["better claim"]);
    assert!(!says(&c.proxy(), &format!("explain {shared}:80"), 0, &["/first"]).contains("second"));
}

#[test]
fn rules_that_are_gone_and_cannot_be_written_are_a_fault() {
    let c = Cluster::using(Mode::Nftables);
    let web = c.service("web").to(&[&c.red]).apply();
    let launch = c.proxy();
    let proxy = launch.start();
    let _owner = c.node.own_tables("flush ruleset\ntable ip kube-splice { flags owner; }");
    proxy.await_log(&["cannot update the rules"]);
    says(&launch, &explain(&web), 1, &["is missing", "the kernel refused"]);
    says(&launch, "doctor", 1, &["the rules can't be updated"]);
}

fn a_rule_to_which_nothing_leads_is_missing(c: &Cluster) {
    let web = c.service("web").with_node_ports().to(&[&c.red]).apply();
    let failing = "if [ -e /run/broken ] && [ -s $input ]; then exit 1; fi";
    let launch = c.proxy().programs(c.mode.programs().wrap("", failing)).flag("--nodeport-addresses=192.0.2.0/24");
    let _proxy = launch.start();
    says(&launch, &format!("explain {}/web", c.namespace()), 0, &["It answers"]);
    let chains = match c.mode {
        Mode::Nftables => ["prerouting", "output", "to-node-address"],
        _ => ["PREROUTING", "OUTPUT", "KUBE-SPLICE-SERVICES"],
    };
    for chain in chains {
        fs::write("/run/broken", "").unwrap();
        let owner = if c.mode == Mode::Nftables {
            Some(c.node.lock_proxy_table("ip", &format!("flush chain ip kube-splice {chain}")))
        } else {
            c.node.sh(&format!("iptables-{} -t nat -F {chain}", c.mode.flavour()));
            None
        };
        says(&launch, &explain(&web), 1, &["is missing"]);
        says(&launch, &format!("explain {}", web.cluster_ips().last().unwrap().address), 0, &["is in place"]);
        drop(owner);
        fs::remove_file("/run/broken").unwrap();
        eventually("the rules are back", || launch.command(&["explain", &web.tcp().address.to_string()]).0.success());
    }
}

#[test]
fn a_service_at_its_share_of_files_is_a_fault_unless_it_can_evict() {
    let c = Cluster::new();
    let [full, other] = ["full", "other"].map(|name| c.service(name).ipv4_only().to(&[&c.red]).apply());
    let (proxy, launch) = (c.proxy().max_fds(600).start(), c.proxy());
    let open = |_| c.pod.try_connect(full.tcp(), TIMEOUT).and_then(|new| new.greeting().map(|_| new)).ok();
    let held: Vec<_> = (0..600).map_while(open).collect();
    says(&launch, &explain(&full), 1, &["its quota", "new connections are reset", "LimitNOFILE"]);
    says(&launch, &explain(&other), 0, &["It answers"]);
    drop(held);
    proxy.await_metric("kube_splice_active_connections", 0);
    says(&launch, &explain(&full), 0, &["It answers"]);

    let _flows: Vec<_> = (0..300).map(|_| c.pod.flow(full.udp())).inspect(|flow| drop(flow.ask())).collect();
    says(&launch, &format!("explain {}:53", full.ip), 0, &["warning", "its quota", "each new flow ends another"]);
}

#[test]
fn a_port_that_a_daemon_holds_is_a_fault() {
    let c = Cluster::using(Mode::Direct);
    let web = c.service("web").with_node_ports().to(&[&c.red]).apply();
    let _daemon = c.node.serve(web.node_port);
    let _proxy = c.start();
    says(&c.proxy(), &format!("explain {}:{}", c.node.ip, web.node_port), 1, &["another program has the port"]);
    assert!(!says(&c.proxy(), &explain(&web), 0, &[]).contains("node port"));
    says(&c.proxy(), "doctor", 1, &["kube-splice explain", "/web"]);
}

fn doctor_passes_a_node_and_leaves_its_rules_alone(c: &Cluster) {
    // nftables needs no program, so only a kernel without it makes another mode the best.
    let has_nftables = matches!(c.mode, Mode::Nftables | Mode::IptablesNft);
    let launch = if has_nftables { c.proxy() } else { c.proxy().lacking(&[Lack::Nftables]) };
    let mode = if has_nftables { "nftables" } else { c.mode.name() };
    let before = says(&launch, "doctor", 0, &["no kube-splice is running", "access was not checked"]);
    assert!(before.lines().any(|line| line.contains(mode) && line.contains("would be chosen")), "{before}");
    assert!(!c.node.rules().to_lowercase().contains("kube-splice"), "{}", c.node.rules());

    c.service("web").to(&[&c.red]).apply();
    let proxy = launch.without("--intercept").start();
    let kernel = (c.node.rules(), c.node.routing());
    let during = says(&c.proxy(), "doctor", 0, &["serves 4 Service ports", "Faults: 0, warnings: 0"]);
    assert!(during.lines().any(|line| line.contains(mode) && line.contains("is in use")), "{during}");
    assert_eq!(during.contains("nftables does not work here"), !has_nftables);
    assert_eq!((c.node.rules(), c.node.routing()), kernel);

    proxy.kill();
    says(&c.proxy(), "doctor", 1, &["--cleanup"]);
}

#[test]
fn doctor_finds_the_neighbours() {
    let c = Cluster::new();
    let kube_proxy = "*nat\n:KUBE-SERVICES - [0:0]\n-A KUBE-SERVICES -j RETURN\nCOMMIT\n";
    c.node.feed("iptables-legacy-restore", kube_proxy);
    c.node.feed("iptables-nft-restore", "*filter\n:cali-FORWARD - [0:0]\nCOMMIT\n");
    c.node.nft("table inet host { chain input { type filter hook input priority 0; tcp dport 23 drop; }; }");
    says(&c.proxy(), "doctor", 0, &["kube-proxy has rules in iptables-legacy", "Calico", "will open it"]);

    let _proxy = c.proxy().mode(Mode::Auto).flag("--intercept=direct").max_fds(1024).start();
    eventually("kube-proxy's rules are gone", || !c.node.rules().contains("KUBE-SERVICES"));
    says(&c.proxy(), "doctor", 0, &["nft insert rule inet host input", "LimitNOFILE"]);
    c.node.nft("table ip kube-proxy { chain services { }; }");
    assert_eq!(report(&c.proxy(), "doctor", 1)["healthy"], false);
}

#[test]
fn doctor_checks_the_api_server_before_and_after_the_start() {
    let c = Cluster::with_api();
    let (launch, with_kubeconfig) = (c.proxy(), format!("doctor --kubeconfig {}", c.kubeconfig()));
    says(&launch, &with_kubeconfig, 0, &["lets us list and watch"]);
    says(&launch, "doctor --kubeconfig /run/none", 1, &["/run/none"]);

    let accounts = format!("/api/v1/namespaces/{}/serviceaccounts", c.namespace());
    c.api().call(&format!("POST {accounts}"), &json!({"metadata": {"name": "powerless"}}));
    let token = c.api().call(&format!("POST {accounts}/powerless/token"), &json!({"spec": {}}));
    c.set_token(token["status"]["token"].as_str().unwrap());
    says(&launch, &with_kubeconfig, 1, &["cannot follow EndpointSlices", "system:node-proxier"]);

    c.set_token("proxy");
    c.api_link().cut();
    let proxy = launch.spawn();
    eventually("the proxy listens", || launch.state_dir().join("control.sock").exists());
    says(&launch, "doctor", 1, &["waiting for the list", "not the cluster IP"]);
    says(&launch, "explain 10.96.0.1:443", 2, &["still waiting"]);
    c.api_link().restore();
    proxy.await_ready();
    says(&launch, "doctor", 0, &["lets us list and watch"]);
}

#[test]
fn top_counts_by_service_and_endpoint_also_after_an_upgrade() {
    let c = Cluster::new();
    c.service("idle").ipv4_only().apply();
    let web = c.service("web").ipv4_only().to(&[&c.red, &c.pod]).apply();
    let old = c.start();
    let (connection, _) = c.node.open(web.tcp());
    c.node.ask(web.tcp());
    connection.assert_echoes(10_000);
    old.await_metric("kube_splice_active_connections", 1);

    let service = &report(&c.proxy(), "top", 0)["services"][1];
    let numbers = |of: &Value| ["active", "connections", "errors"].map(|name| of[name].as_u64().unwrap());
    let endpoints = &service["endpoints"];
    assert_eq!([service, &endpoints[0]].map(numbers), [[1, 2, 1], [1, 2, 0]]);
    assert_eq!((&endpoints[1]["address"], &endpoints[1]["errors"]), (&json!("10.244.1.4:8080"), &json!(1)));
    assert!([service, &endpoints[0]].iter().all(|of| of["bytes"].as_u64() >= Some(20_000)), "{service}");

    let _new = c.start();
    old.stop();
    let table = says(&c.proxy(), "top", 0, &["10.244.1.2:8080/TCP"]);
    assert!(table.lines().nth(1).unwrap().contains("/web") && table.lines().last().unwrap().contains("/idle"));
}

#[test]
fn names_stay_text() {
    let c = Cluster::new();
    let name = "a\u{1b}[2J\u{9b}b";
    let odd = json!({"metadata": {"name": name}, "spec": {"ports": [{"name": name, "port": 80}]}});
    let web = c.service("web").ipv4_only().with(odd);
    // A manifest may not have such names, but those from an API server are not checked again.
    let object = web.objects().remove(0);
    let mock = Mock::new(&c, move |request| match request.key() {
        ("services", Verb::List, _) => Reply::list(std::slice::from_ref(&object)),
        _ => request.usual_reply(),
    });
    let _proxy = mock.proxy(&c).start();
    says(&c.proxy(), &explain(&web), 1, &["a\\u{1b}[2J\\u{9b}b"]);
    says(&c.proxy(), "top", 0, &["a\\u{1b}[2J\\u{9b}b"]);
    assert_eq!(report(&c.proxy(), &explain(&web), 1)["ports"][0]["name"], name);
}

#[test]
fn without_a_proxy_or_root_or_a_reader_the_commands_end_plainly() {
    let c = Cluster::new();
    let launch = c.proxy();
    let assert_absent = || ["top", "explain a/b"].map(|line| says(&launch, line, 2, &["no kube-splice is running"]));
    assert_absent();
    let proxy = c.start();

    fs::set_permissions(launch.state_dir(), fs::Permissions::from_mode(0o755)).unwrap();
    // A copy, as the checkout may be closed to other users.
    fs::copy(env!("CARGO_BIN_EXE_kube-splice"), "/run/copy").unwrap();
    let as_nobody = |command: &str| {
        let user = "setpriv --reuid=65534 --regid=65534 --clear-groups";
        c.node.sh(&format!(
            "{user} /run/copy {command} --state-dir {} 2>&1 || echo exit $?",
            launch.state_dir().display()
        ))
    };
    let (top, doctor) = (as_nobody("top"), as_nobody("doctor"));
    assert!(top.contains("only root") && top.ends_with("exit 2\n"), "{top}");
    assert!(doctor.contains("only root") && !doctor.contains("exit"), "{doctor}");

    for (arguments, code) in [(&["top"][..], 0), (&["doctor"], 0), (&["explain", "a/b"], 1)] {
        let (_, closed) = std::io::pipe().unwrap();
        let mut command = Command::new("/run/copy");
        command.args(arguments).arg("--state-dir").arg(launch.state_dir()).stdout(closed).stderr(Stdio::piped());
        let output = command.output().unwrap();
        assert_eq!((output.status.code(), &*String::from_utf8_lossy(&output.stderr)), (Some(code), ""));
    }
    proxy.kill();
    assert_absent();
}
