//! What `doctor` says of the config file, of annotations, and of other nodes' way to this node's pods.

use std::fs;

use crate::debugging::says;
use crate::harness::{Cluster, Service, Target};

#[test]
fn a_changed_config_file_is_named_with_its_fields() {
    let c = Cluster::new();
    let write = |fields: &str| {
        let head = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration";
        fs::write("/run/config.conf", format!("{head}\nconntrack: {{maxPerCore: 0}}\n{fields}\n")).unwrap();
    };
    write("clusterCIDR: 10.244.0.0/16");
    let _proxy = c.proxy().flag("--config=/run/config.conf").start();
    write("# A comment changes nothing.\r\nclusterCIDR: '10.244.0.0/16'");
    says(&c.proxy(), "doctor", 0, &["ok       config"]);
    write("clusterCIDR: 10.245.0.0/16\niptables: {syncPeriod: 5s}");
    says(&c.proxy(), "doctor", 0, &["warning  config", "clusterCIDR", "iptables.syncPeriod", "restart"]);
    write("clusterCIDR: nonsense");
    says(&c.proxy(), "doctor", 0, &["the next start would fail", "clusterCIDR"]);
    fs::remove_file("/run/config.conf").unwrap();
    says(&c.proxy(), "doctor", 0, &["the next start would fail", "/run/config.conf"]);
}

#[test]
fn a_misspelt_annotation_is_named_until_it_is_mended() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.red]);
    web.annotated("kube-splice/balanse", "random").apply();
    let proxy = c.start();
    says(
        &c.proxy(),
        "doctor",
        0,
        &["warning  annotations", "default/web", "kube-splice/balanse", "kube-splice/balance"],
    );
    web.annotated("kube-splice/balance", "random").apply();
    proxy.settle();
    says(&c.proxy(), "doctor", 0, &["warnings: 0"]);
}

#[test]
fn a_misspelt_annotation_is_named_before_there_is_a_proxy() {
    let c = Cluster::with_api();
    c.service("web").annotated("kube-splice/serv", "never").apply();
    let service = format!("Service {}/web", c.namespace());
    says(&c.proxy(), &format!("doctor --kubeconfig {}", c.kubeconfig()), 0, &[&service, "kube-splice/serve"]);
}

#[test]
fn a_forward_chain_that_shuts_other_nodes_out_is_a_fault_only_where_endpoints_are() {
    let c = Cluster::new();
    let web = c.service("web").ipv4_only().to(&[&c.blue]).apply();
    let red = [Target::tcp(c.red.ip, Service::BACKEND_PORT)];
    // Pods may pass, and the other node's own address may not.
    c.node.sh("iptables-nft -P FORWARD DROP; iptables-nft -A FORWARD -s 10.244.0.0/16 -j ACCEPT");
    c.peer.assert_unserved(red);
    let chain = "FORWARD of iptables-nft (table filter)";
    says(&c.proxy(), "doctor", 0, &["warning  forwarding", chain]);

    let proxy = c.start();
    assert!(!says(&c.proxy(), "doctor", 0, &[]).contains("forwarding"));
    web.to(&[&c.red]).apply();
    proxy.settle();
    c.node.sh("iptables-nft -F FORWARD");
    let output = says(&c.proxy(), "doctor", 1, &["fault    forwarding", chain, "from 192.0.2.12 to 10.244.1.2;"]);
    c.node.sh(output.split_once("forwarding").unwrap().1.split('`').nth(1).unwrap());
    c.peer.assert_reaches(red, &[&c.red]);
    assert!(!says(&c.proxy(), "doctor", 0, &[]).contains("forwarding"));

    c.node.sysctl("ipv4/ip_forward", 0);
    says(&c.proxy(), "doctor", 1, &["net.ipv4.ip_forward=1"]);
}

#[test]
fn over_a_tunnel_other_nodes_come_from_the_pods_range() {
    let c = Cluster::new();
    c.use_overlay_with_strict_rp_filter();
    c.service("web").ipv4_only().to(&[&c.red]).apply();
    let _proxy = c.start();
    c.node.sh("iptables-nft -P FORWARD DROP");
    says(&c.proxy(), "doctor", 1, &["from 10.244.2.0 to"]);
    c.node.sh("iptables-nft -A FORWARD -s 10.244.0.0/16 -j ACCEPT");
    c.peer.assert_reaches([Target::tcp(c.red.ip, Service::BACKEND_PORT)], &[&c.red]);
    says(&c.proxy(), "doctor", 0, &["Faults: 0"]);
}

#[test]
fn before_there_is_a_proxy_routed_pods_are_found_by_their_routes() {
    let c = Cluster::new();
    let pod = format!("to {};", c.blue.ip);
    c.peer.sh("ip neighbour flush all; iptables-nft -P FORWARD DROP");
    says(&c.proxy_on(&c.peer), "doctor", 0, &["warning  forwarding", &pod]);
    c.peer.sh("iptables-nft -P FORWARD ACCEPT");
    assert!(!says(&c.proxy_on(&c.peer), "doctor", 0, &[]).contains("forwarding"));
}
