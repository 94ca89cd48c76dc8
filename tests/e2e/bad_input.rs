//! Objects that are not for us or make no sense, and edits that break a manifest.

use serde_json::json;

use crate::harness::{Cluster, Target, each_mode, eventually, ip};

each_mode!(what_cannot_be_served_is_skipped_with_one_line_each);

fn what_cannot_be_served_is_skipped_with_one_line_each(c: &Cluster) {
    let ports = json!([
        {"name": "tcp", "port": 80}, {"name": "udp", "protocol": "UDP", "port": 53},
        {"name": "signals", "protocol": "SCTP", "port": 2905},
    ]);
    let web = c.service("web").ipv4_only().spec(json!({"ports": ports, "externalIPs": ["2001:db8:113::7"]}));
    let web = web.endpoints(&[c.red.ready(), c.green.endpoint(json!({"addresses": [c.green.ip6]}))]).apply();
    let mut by_name = web.objects().remove(1);
    by_name["metadata"]["name"] = "by-name".into();
    by_name["addressType"] = "FQDN".into();
    by_name["endpoints"] = json!([{"addresses": ["db.invalid"]}]);
    c.publish("by-name", vec![by_name]);
    c.service("no-address").spec(json!({"clusterIP": "ten", "clusterIPs": ["ten"]})).apply();
    c.service("no-list").spec(json!({"ports": "http"})).apply();
    let proxy = c.start();
    c.pod.assert_reaches(web.ipv4(), &[&c.red]);

    proxy.settle();
    for words in [
        ["default/web", "SCTP"],
        ["default/web", "2001:db8:113::7"],
        ["default/web-main-0", "fd00:244:1::3"],
        ["default/by-name", "FQDN"],
        ["default/no-address", "ten"],
        ["default/no-list", "skipped"],
    ] {
        assert_eq!(proxy.logged(&words).len(), 1, "lines with {words:?}");
    }
}

#[test]
fn services_that_are_not_ours_are_left_alone_in_silence() {
    let c = Cluster::new();
    let label = json!({"metadata": {"labels": {"service.kubernetes.io/service-proxy-name": "other"}}});
    let foreign = c.service("foreign").with(label).with_node_ports().to(&[&c.red]).apply();
    c.service("headless").spec(json!({"clusterIP": "None", "clusterIPs": ["None"]})).to(&[&c.red]).apply();
    let alias = json!({"type": "ExternalName", "externalName": "db.invalid", "clusterIP": null, "clusterIPs": null});
    c.service("alias").spec(alias).apply();
    let proxy = c.start();
    c.pod.assert_dropped(foreign.cluster_ips());
    c.assert_refused(&c.outside, foreign.node_ports(&c.node.ips()));
    assert_eq!(c.proxy_ports(), []);
    assert_eq!(proxy.logged(&["default/"]), [""; 0]);

    foreign.with(json!({"metadata": {"labels": null}})).apply();
    proxy.settle();
    c.pod.assert_reaches(foreign.cluster_ips(), &[&c.red]);
}

#[test]
fn a_broken_edit_is_reported_with_its_line_and_changes_nothing() {
    let c = Cluster::new();
    let manifest = |backend| {
        format!(
            "\u{feff}# Saved on Windows.\r
apiVersion: v1\r
kind: Service\r
metadata: {{name: web}}\r
spec: {{clusterIP: 10.96.9.9, ports: [{{port: 80}}]}}\r
---\r
---\r
apiVersion: discovery.k8s.io/v1\r
kind: EndpointSlice\r
metadata: {{name: web, labels: {{kubernetes.io/service-name: web}}}}\r
addressType: IPv4\r
ports: [{{port: 8080}}]\r
endpoints: [{{addresses: [{backend}]}}]\r
"
        )
    };
    let web = Target::tcp(ip("10.96.9.9"), 80);
    c.write_manifest("web.yaml", &manifest(c.red.ip));
    let proxy = c.start();
    c.pod.assert_reaches([web], &[&c.red]);

    c.write_manifest("web.yaml", &format!("{}a: b: c\n", manifest(c.green.ip)));
    proxy.await_log(&["web.yaml:14", "`a: b: c`"]);
    c.pod.assert_reaches([web], &[&c.red]);

    c.write_manifest("web.yaml", &manifest(c.green.ip).replace("{name: web}", "{name: Web}"));
    proxy.await_log(&["web.yaml:4", "the name \"Web\""]);
    c.pod.assert_reaches([web], &[&c.red]);

    c.write_manifest("web.yaml", &manifest(c.blue.ip));
    c.pod.await_backend(web, &c.blue);
    c.write_manifest("web.yaml", "");
    eventually("the Service is gone", || c.pod.probe(web).backend().is_none());
}

#[test]
fn a_bad_setting_ends_the_start_and_is_named() {
    let c = Cluster::new();
    let config = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\nclusterCIDR: pods\n";
    std::fs::write("/run/config.conf", config).unwrap();
    let before = c.node.rules();
    for (flag, named) in [
        ("--no-such-flag", "--no-such-flag"),
        ("--workers=0", "--workers"),
        ("--proxy-port-range=9-1", "--proxy-port-range"),
        ("--config=/run/config.conf", "clusterCIDR"),
        ("--manifests=/run/nowhere", "/run/nowhere"),
    ] {
        let proxy = c.proxy().flag(flag).spawn();
        assert!(!proxy.wait().success(), "{flag} was accepted");
        assert!(proxy.log().contains(named), "{named} is not named");
    }
    assert_eq!(c.node.rules(), before);
}

#[test]
fn text_from_a_manifest_cannot_forge_or_flood_the_log() {
    let c = Cluster::new();
    let text = "\nforged\x1b[2J\u{9b}\u{202e}".repeat(2000);
    c.service("web").with(json!({"metadata": {"annotations": {"kube-splice/balance": text}}})).apply();
    for format in ["text", "json"] {
        let proxy = c.proxy().flag(&format!("--logging-format={format}")).start();
        proxy.await_log(&["default/web", "forged", "[...]", "use round-robin"]);
        c.write_manifest("a\nforged\x1b.yaml", &json!({"kind": text}).to_string());
        proxy.await_log(&["forged", ".yaml:1", "is not known"]);
        for line in proxy.log().lines() {
            assert!(line.len() < 1500 && !line.starts_with("forged"), "{line}");
            assert!(line.chars().all(|character| matches!(character, ' '..='~')), "{line:?}");
        }
        c.write_manifest("a\nforged\x1b.yaml", "# Nothing.");
    }
}
