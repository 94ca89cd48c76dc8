//! `explain --from`, and what `doctor` and `top` say about NetworkPolicy.

use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::thread;

use serde_json::{Value, json};

use crate::api_load::mock::{Mock, Reply, Verb};
use crate::debugging::{explain, report, says};
use crate::harness::{Cluster, Host, Mode, Service, eventually, selecting};

/// Isolates the host's Pod in one direction, which is `ingress` or `egress`, but for these peers.
fn isolate(c: &Cluster, name: &str, host: &Host, direction: &str, peers: &[Value]) {
    let (policy_type, key) = if direction == "ingress" { ("Ingress", "from") } else { ("Egress", "to") };
    let mut spec = selecting(&[host]);
    spec["policyTypes"] = json!([policy_type]);
    spec[direction] = peers.iter().map(|peer| json!({key: [peer]})).collect();
    c.set_policy(name, spec);
}

fn from(service: &Service, client: &str) -> String {
    format!("{} --from {client}", explain(service))
}

#[test]
fn each_verdict_names_its_policy() {
    let c = Cluster::new();
    c.add_pods(&[&c.pod, &c.red, &c.green]);
    isolate(&c, "lock-red", &c.red, "ingress", &[]);
    isolate(&c, "admit-pod", &c.green, "ingress", &[selecting(&[&c.pod])]);
    isolate(&c, "mute-red", &c.red, "egress", &[]);
    let both = c.service("both").to(&[&c.red, &c.green]).apply();
    let locked = c.service("locked").to(&[&c.red]).apply();
    let launch = c.policy_proxy("enforce");
    let proxy = launch.start();
    let pause = c.pod.occupy();

    let words = ["allowed by default/admit-pod", "isolated by default/lock-red", "1 of 2", "It answers"];
    assert!(!says(&launch, &from(&both, "default/pod"), 0, &words).contains("warning"));
    drop(pause);
    c.pod.assert_reaches(both.cluster_ips(), &[&c.green]);
    says(&launch, &from(&locked, "default/pod"), 1, &["for ingress by NetworkPolicy default/lock-red", "are reset"]);
    says(&launch, &from(&locked, &c.pod.ip.to_string()), 1, &["is the address of Pod default/pod", "lock-red"]);
    says(&launch, &from(&both, "default/red"), 0, &["reach itself", "for egress by NetworkPolicy default/mute-red"]);
    says(&launch, &from(&locked, &c.node.ip.to_string()), 0, &["reach its own pods"]);
    says(&launch, &explain(&locked), 0, &["default/lock-red isolates", "--from"]);

    let found = report(&launch, "explain default/both --from default/pod", 0);
    assert_eq!((&found["networkPolicy"], &found["from"]["pod"]["name"]), (&json!("enforce"), &json!("pod")));
    let name = |name| json!({"namespace": "default", "name": name});
    let clients: Vec<_> = found["ports"].as_array().unwrap().iter().map(|port| port["client"].clone()).collect();
    assert_eq!(clients, [c.pod.ip, c.pod.ip, c.pod.ip6, c.pod.ip6].map(|ip| json!(ip)));
    let denied = json!({
        "verdict": "denied", "pod": name("red"), "addressLost": null,
        "egress": {"ruling": "notIsolated", "policies": []},
        "ingress": {"ruling": "denied", "policies": [name("lock-red")]},
    });
    assert_eq!(found["ports"][3]["endpoints"][0]["networkPolicy"], denied);
    assert_eq!(found["ports"][3]["endpoints"][1]["networkPolicy"]["verdict"], "allowed");

    let errors_of_locked = || {
        let service = report(&launch, "top", 0)["services"][1].take();
        [service["policyDenied"].as_u64(), service["errors"].as_u64()]
    };
    c.pod.outcome(locked.tcp());
    assert_eq!(errors_of_locked(), [Some(1), Some(1)]);
    says(&launch, "top", 0, &["default/locked (1 denied)"]);

    proxy.stop();
    let _auditing = c.policy_proxy("audit").start();
    says(&launch, &from(&locked, "default/pod"), 0, &["warning  the client would be denied", "lock-red", "No fault"]);
    c.pod.ask(locked.tcp());
    assert_eq!(errors_of_locked(), [Some(1), Some(0)]);
    says(&launch, "top", 0, &["default/locked (1 would be denied)"]);
}

#[test]
fn each_kind_of_client_is_named_for_what_it_is() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.red]).apply();
    let launch = c.policy_proxy("enforce");
    let proxy = launch.start();
    assert!(!says(&launch, &from(&web, "default/pod"), 0, &["nothing is denied"]).contains("unknown"));

    c.add_pods(&[&c.pod, &c.red, &c.peer_pod]);
    let pod = c.pod_of(&c.pod);
    pod.named("starting").addresses(&[]).apply();
    pod.named("done").phase("Succeeded").apply();
    c.pod_of(&c.node).named("daemon").host_network().apply();
    c.pod_of(&c.peer).named("far-daemon").host_network().apply();
    let single = pod.named("single").addresses(&["10.244.1.50".parse().unwrap()]).apply();
    isolate(&c, "admit-pods", &c.red, "ingress", &[json!({"podSelector": {}})]);
    proxy.settle();
    for (client, code, words) in [
        ("default/pod", 0, "allowed by default/admit-pods"),
        ("default/nobody", 1, "is unknown"),
        ("default/done", 1, "has finished"),
        ("default/starting", 1, "has no address yet"),
        ("default/daemon", 0, "counts as its node"),
        ("default/far-daemon", 1, "denied"),
        ("default/peer-pod", 0, "is on another node"),
        ("10.244.1.99", 1, "waits up to 2 s"),
        ("192.0.2.100", 1, "is no pod's address"),
        ("fd00:244:1::4", 1, "is no IPv4 address"),
        ("10.244.1.0/24", 2, "shop/web-0"),
    ] {
        says(&launch, &from(&web, client), code, &[words]);
    }
    says(&launch, "explain default/web --from default/single", 0, &["has no IPv6 address", "No fault"]);
    single.named("heir").with(json!({"metadata": {"creationTimestamp": "2030-01-01T00:00:00Z"}})).apply();
    proxy.settle();
    says(&launch, &from(&web, "default/single"), 1, &["now belongs to Pod default/heir"]);

    proxy.stop();
    let _off = c.start();
    says(&launch, &from(&web, "default/pod"), 0, &["--network-policy is off", "denies no client"]);
}

#[test]
fn only_the_endpoints_that_the_client_can_use_count() {
    let c = Cluster::new();
    c.add_pods(&[&c.pod, &c.red, &c.green, &c.blue]);
    isolate(&c, "lock-red", &c.red, "ingress", &[]);
    let internal = c.service("internal").spec(json!({"internalTrafficPolicy": "Local"}));
    let internal = internal.to(&[&c.red, &c.blue]).apply();
    let external = c.service("external").with_node_ports().external_local().to(&[&c.red, &c.blue]).apply();
    // Nothing listens in `pod`, and the endpoint that answers is denied.
    let closed = c.service("closed").to(&[&c.red, &c.pod]).apply();
    let balanced = c.external_ips(1);
    let restricted = c.service("restricted").load_balancer(&balanced).to(&[&c.green]);
    restricted.spec(json!({"loadBalancerSourceRanges": ["192.0.2.100/32"]})).apply();
    for mode in [Mode::Nftables, Mode::Direct] {
        let launch = c.policy_proxy("enforce").mode(mode);
        let proxy = launch.start();
        let node_port = |client| format!("explain {}:{} --from {client}", c.node.ip, external.node_port);
        says(&launch, &from(&internal, "default/pod"), 1, &["lock-red", "no endpoint left"]);
        says(&launch, &node_port("default/pod"), 0, &["goes to the other endpoints"]);
        says(&launch, &node_port("192.0.2.100"), 1, &["from outside", "no endpoint left"]);
        says(&launch, &from(&closed, "default/green"), 1, &["fault    refused by 10.244.1.4:8080"]);
        says(&launch, &format!("explain {}:80 --from 192.0.2.100", balanced[0]), 0, &["No fault"]);
        says(&launch, &format!("explain {}:80 --from 192.0.2.101", balanced[0]), 1, &["loadBalancerSourceRanges"]);
        proxy.stop();
    }
}

#[test]
fn a_plugin_that_shuts_out_the_node_fails_only_clients_whose_address_is_lost() {
    let c = Cluster::new();
    c.add_pods(&[&c.pod, &c.blue]);
    let block = |host: &Host| json!({"ipBlock": {"cidr": format!("{}/32", host.ip)}});
    isolate(&c, "admit", &c.blue, "ingress", &[selecting(&[&c.pod]), block(&c.outside)]);
    let web = c.service("web").ipv4_only().with_node_ports().to(&[&c.blue]).apply();
    let rule = format!("ip daddr {} ip saddr {} reject", c.blue.ip, c.node.ip);
    c.peer.nft(&format!("table ip plugin {{ chain forward {{ type filter hook forward priority 0; {rule}; }}; }}"));
    let launch = c.policy_proxy("enforce");
    let proxy = launch.start();
    c.pod.assert_reaches([web.tcp()], &[&c.blue]);
    for line in [explain(&web), from(&web, "default/pod")] {
        says(&launch, &line, 0, &["not checked", "No fault found"]);
    }
    let outsider = format!("explain {}:{} --from {}", c.node.ip, web.node_port, c.outside.ip);
    says(&launch, &outsider, 1, &["can't be kept", "its plugin blocks", "externalTrafficPolicy: Local", "refused by"]);

    // Once the policy admits the node, a failed dial is a real fault.
    isolate(&c, "admit", &c.blue, "ingress", &[selecting(&[&c.pod]), block(&c.outside), block(&c.node)]);
    proxy.settle();
    says(&launch, &from(&web, "default/pod"), 1, &["refused by"]);
    c.peer.nft("delete table ip plugin");
    says(&launch, &outsider, 0, &["which the policy allows too", "No fault"]);

    proxy.stop();
    isolate(&c, "admit", &c.blue, "ingress", &[selecting(&[&c.pod])]);
    let _direct = launch.clone().mode(Mode::Direct).without("--cluster-cidr").start();
    says(&launch, &from(&web, "default/pod"), 0, &["has no NAT", "--intercept=nftables"]);
    says(&launch, "doctor", 0, &["direct can't keep the client's address"]);
}

/// The server answers as release 0.1.0 does to a route that it lacks.
#[test]
fn a_proxy_that_does_not_know_from_is_named() {
    let c = Cluster::new();
    let listener = UnixListener::bind(c.proxy().state_dir().join("control.sock")).unwrap();
    let server = thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        let mut request = [0; 1024];
        let length = stream.read(&mut request).unwrap();
        stream.write_all(b"HTTP/1.0 404 Not Found\r\n\r\nit is of another release").unwrap();
        String::from_utf8_lossy(&request[..length]).into_owned()
    });
    says(&c.proxy(), "explain shop/web --from shop/pod", 2, &["knows neither --from"]);
    assert!(!server.join().unwrap().starts_with("POST /v1/explain "), "that release would answer for any client");
}

#[test]
fn doctor_says_the_mode_and_what_it_lacks() {
    let c = Cluster::new();
    let proxy = c.start();
    says(&c.proxy(), "doctor", 0, &["the mode is off", "the manifests have no NetworkPolicy", "warnings: 0"]);
    isolate(&c, "lock-red", &c.red, "ingress", &[]);
    proxy.settle();
    says(&c.proxy(), "doctor", 0, &["the manifests have NetworkPolicies, but the mode is off", "warnings: 1"]);

    proxy.stop();
    let proxy = c.policy_proxy("enforce").without("--cluster-cidr").start();
    says(&c.proxy(), "doctor", 0, &["the mode is enforce", "NetworkPolicies known: 1", "warnings: 0"]);
    c.patch_node(&c.node, json!({"spec": {"podCIDRs": null}}));
    proxy.settle();
    says(&c.proxy(), "doctor", 0, &["no pod range is known", "--cluster-cidr"]);
}

#[test]
fn doctor_names_the_setting_that_a_plugin_needs() {
    let c = Cluster::using(Mode::IptablesNft);
    let restore = |rules: &str| c.node.feed("iptables-nft-restore --noflush", &format!("*filter\n{rules}\nCOMMIT\n"));
    restore(":cali-INPUT - [0:0]\n:KUBE-ROUTER-INPUT - [0:0]\n-A INPUT -j cali-INPUT");
    says(&c.proxy(), "doctor", 0, &["for the mode off", "chainInsertMode: Append", "lose all Services"]);
    says(&c.proxy(), "doctor --network-policy=enforce", 0, &["chainInsertMode: Append", "needs no setting"]);

    let _proxy = c.policy_proxy("enforce").start();
    says(&c.proxy(), "doctor", 0, &["Calico's input chain comes after ours", "needs no setting", "warnings: 0"]);
    restore("-D INPUT -j cali-INPUT\n-I INPUT -j cali-INPUT");
    says(&c.proxy(), "doctor", 0, &["chainInsertMode: Append"]);
}

#[test]
fn doctor_asks_the_api_server_for_policies_and_for_the_rights() {
    let c = Cluster::with_api();
    c.reserve_workloads();
    let (launch, doctor) = (c.proxy(), format!("doctor --kubeconfig {}", c.kubeconfig()));
    let enforcing = format!("{doctor} --network-policy=enforce");
    says(&launch, &doctor, 0, &["skipped  network policy  can't tell whether the cluster has NetworkPolicies"]);
    says(&launch, &enforcing, 1, &["cannot follow NetworkPolicies", "cannot follow Pods", "cannot follow Namespaces"]);
    c.node.nft("table inet kube-network-policies { chain postrouting { }; }");
    says(&launch, &doctor, 0, &["warning  network policy  can't tell whether the cluster has NetworkPolicies"]);

    c.grant_policy_rights();
    says(&launch, &enforcing, 0, &["NetworkPolicies, Pods and Namespaces"]);
    says(&launch, &doctor, 0, &["the cluster has no NetworkPolicy"]);
    isolate(&c, "lock-red", &c.red, "ingress", &[]);
    let _proxy = launch.start();
    for line in ["doctor", &doctor] {
        let output = says(&launch, line, 0, &[]);
        assert_eq!(output.matches("the cluster has NetworkPolicies, but the mode is off").count(), 1);
    }
}

#[test]
fn doctor_says_which_lists_a_proxy_waits_for() {
    let c = Cluster::new();
    let mock = Mock::new(&c, |request| match request.key() {
        ("networkpolicies", Verb::List, _) => Reply::failure(500),
        _ => request.usual_reply(),
    });
    let launch = mock.proxy(&c).flag("--network-policy=enforce");
    let _proxy = launch.spawn();
    let waits = || launch.command(&["doctor"]).1.contains("it is waiting for the list of NetworkPolicies\n");
    eventually("the proxy listens", || launch.state_dir().join("control.sock").exists());
    eventually("only the policies are missing", waits);
    says(&launch, "explain a/b", 2, &["still waiting for the list of NetworkPolicies"]);
}

#[test]
fn doctor_names_the_kinds_of_policy_that_are_not_evaluated() {
    let c = Cluster::with_api();
    let doctor = format!("doctor --kubeconfig {}", c.kubeconfig());
    assert!(!says(&c.proxy(), &doctor, 0, &[]).contains("does not evaluate"));

    let mut names = Vec::new();
    for (group, version, kind) in [
        ("policy.networking.k8s.io", "v1alpha1", "AdminNetworkPolicy"),
        ("policy.networking.k8s.io", "v1alpha2", "ClusterNetworkPolicy"),
        ("crd.projectcalico.org", "v1", "GlobalNetworkPolicy"),
        ("cilium.io", "v2", "CiliumNetworkPolicy"),
        ("cilium.io", "v2", "CiliumEgressGatewayPolicy"),
    ] {
        let plural = kind.to_lowercase().replace("policy", "policies");
        let schema = json!({"openAPIV3Schema": {"type": "object"}});
        let definition = json!({
            "metadata": {
                "name": format!("{plural}.{group}"),
                "annotations": {"api-approved.kubernetes.io": "unapproved, for a test"},
            },
            "spec": {
                "group": group, "scope": "Cluster", "names": {"kind": kind, "plural": plural},
                "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
            },
        });
        c.api().call("POST /apis/apiextensions.k8s.io/v1/customresourcedefinitions", &definition);
        eventually("the kind is served", || {
            c.api().call_as("admin", &format!("GET /apis/{group}/{version}"), &Value::Null).body.contains(kind)
                && c.api().call_as("admin", &format!("GET /apis/{group}"), &Value::Null).body.contains(version)
        });
        names.push(format!("{kind}.{group}"));
    }
    let no_policy = names.pop().unwrap();
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let output = says(&c.proxy(), &doctor, 0, &names);
    assert!(output.contains("the API server serves") && !output.contains(&no_policy));

    // An account that may list them learns which have objects.
    let object = json!({"apiVersion": "cilium.io/v2", "kind": "CiliumNetworkPolicy", "metadata": {"name": "one"}});
    c.api().call("POST /apis/cilium.io/v2/ciliumnetworkpolicies", &object);
    c.set_token("admin");
    eventually("the kinds without objects are left out", || {
        let (_, output) = c.proxy().command(&["doctor", "--kubeconfig", c.kubeconfig()]);
        output.contains("the cluster has CiliumNetworkPolicy.cilium.io, which")
            && !output.contains("AdminNetworkPolicy")
    });
}
