//! Tests of the metrics, the health checks and the log.

use serde_json::{Value, json};

use crate::harness::{Cluster, Outcome, Target, eventually, ip};

#[test]
fn service_metrics_are_exact_current_and_go_with_the_service() {
    let c = Cluster::new();
    let backend = c.red.acceptor(9000);
    let web = c.service("web").to(&[&c.red]).target_ports(9000, 8080).apply();
    let proxy = c.start();
    let tcp = |name: &str| format!("kube_splice_{name} namespace=default service=web port=tcp protocol=TCP");
    let udp = |name: &str| format!("kube_splice_{name} namespace=default service=web port=udp protocol=UDP");
    assert_eq!(proxy.series(&tcp("connections_total")), [0.0], "the families share one series, which starts at 0");
    assert!(proxy.metric(&tcp("ready_endpoints")) >= 1);

    for _ in 0..3 {
        backend.pair(&c.pod, Target::tcp(web.ip6, 80));
    }
    let (client, server) = backend.pair(&c.pod, web.tcp());
    server.send(b"hello");
    std::thread::scope(|scope| {
        scope.spawn(|| client.send(&vec![0; 3_000_000]));
        server.receive(3_000_000);
    });
    let flow = c.pod.flow(web.udp());
    flow.ask();
    flow.ask();
    for (selector, value) in [
        (tcp("connections_total"), 4),
        (tcp("active_connections"), 1),
        (tcp("connect_duration_seconds_count"), 4),
        (tcp("bytes_total direction=to_backend"), 3_000_000),
        (tcp("bytes_total direction=to_client"), 5),
        (udp("connections_total"), 1),
        (udp("active_connections"), 1),
        (udp("bytes_total direction=to_backend"), 2 * 8),
        (udp("bytes_total direction=to_client"), 2 * ("red 10.244.1.1\n".len() + 8)),
    ] {
        proxy.await_metric(&selector, value);
    }
    assert!((1..=3_000_000).contains(&proxy.metric(&tcp("spliced_bytes_total"))));

    web.to(&[&c.green]).with_node_ports().apply();
    proxy.settle();
    assert_eq!(proxy.metric(&tcp("connections_total")), 4, "a change must not reset the counters");
    web.delete();
    eventually("the series are gone", || !proxy.scrape().contains("service=\"web\""));
}

#[test]
fn a_port_without_a_name_is_labelled_with_its_number() {
    let c = Cluster::new();
    let web = c.service("web").ipv4_only().spec(json!({"ports": [{"port": 80}]})).to(&[&c.red]);
    let mut objects = web.objects();
    objects[1]["ports"] = json!([{"name": "", "port": 8080}]);
    c.publish("web", objects);
    let proxy = c.start();
    c.pod.ask(web.tcp());
    proxy.await_metric("kube_splice_connections_total service=web port=80 protocol=TCP", 1);
    assert_eq!(proxy.metric("kube_splice_spliced_bytes_total"), 0, "small messages are copied");
}

#[test]
fn node_wide_metrics_tell_the_truth() {
    let c = Cluster::new();
    c.service("far").spec(json!({"internalTrafficPolicy": "Local"})).to(&[&c.blue]).apply();
    let proxy = c.start();
    assert_eq!((proxy.health("/healthz"), proxy.health("/livez"), proxy.health("/livez")), (200, 200, 200));
    for (selector, value) in [
        (concat!("kube_splice_build_info version=", env!("CARGO_PKG_VERSION")), 1),
        ("kubeproxy_proxy_healthz_total code=200", 1),
        ("kubeproxy_proxy_livez_total code=200", 2),
        ("kubeproxy_sync_proxy_rules_no_local_endpoints_total traffic_policy=internal ip_family=IPv4", 2),
        ("kubeproxy_sync_proxy_rules_service_changes_pending", 0),
    ] {
        proxy.await_metric(selector, value);
    }
    for selector in [
        "kubeproxy_sync_proxy_rules_duration_seconds_count ip_family=IPv4",
        "kubeproxy_sync_proxy_rules_duration_seconds_bucket ip_family=IPv6 le=16.384",
        "kubeproxy_sync_proxy_rules_service_changes_total",
        "kubeproxy_sync_proxy_rules_endpoint_changes_total",
        "kube_splice_files_limit",
        "process_virtual_memory_bytes",
    ] {
        assert!(proxy.metric(selector) > 0, "{selector}");
    }
    let now = jiff::Timestamp::now().as_second() as usize;
    for (selector, expected, tolerance) in [
        ("kubeproxy_sync_proxy_rules_last_timestamp_seconds ip_family=IPv4", now, 300),
        ("kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds ip_family=IPv4", now, 300),
        ("process_start_time_seconds", now, 300),
        ("process_resident_memory_bytes", proxy.resident_bytes(), 4 << 20),
        ("process_open_fds", proxy.open_fds(""), 10),
    ] {
        assert!(proxy.metric(selector).abs_diff(expected) < tolerance, "{selector} should be near {expected}");
    }
    assert_eq!(proxy.series("process_cpu_seconds_total").len(), 1);
    // Alerts would compare the version in this metric with that of the rest of the cluster.
    assert!(!proxy.scrape().contains("kubernetes_build_info"));
}

#[test]
fn health_checks_answer_as_kube_proxys_do() {
    let c = Cluster::new();
    let proxy = c.start();
    let get = |path| c.outside.get(c.node.ip, 10256, path);
    let health = get("/healthz");
    assert_eq!(health.status, 200);
    assert_eq!(health.header("Content-Type"), Some("application/json"));
    assert_eq!(health.header("X-Content-Type-Options"), Some("nosniff"));
    let body = health.json();
    for pointer in ["/healthy", "/nodeEligible", "/status/IPv4/healthy", "/status/IPv6/healthy"] {
        assert_eq!(body.pointer(pointer), Some(&json!(true)), "{pointer}");
    }
    for key in ["lastUpdated", "currentTime"] {
        body[key].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    }
    assert_eq!(get("/livez").json().get("nodeEligible"), None);
    assert_eq!(get("/metrics").status, 404);

    c.patch_node(&c.node, json!({"metadata": {"deletionTimestamp": "2025-01-01T00:00:00Z"}}));
    eventually("/healthz fails", || proxy.health("/healthz") == 503);
    let body = get("/healthz").json();
    assert_eq!((&body["healthy"], &body["nodeEligible"]), (&json!(true), &json!(false)));
    assert_eq!(get("/livez").status, 200);
}

#[test]
fn the_metrics_port_tells_the_mode_and_the_config_to_the_node_only() {
    let c = Cluster::new();
    let _proxy = c.proxy().flag("--proxy-mode=userspace").start();
    let get = |path| c.node.get(ip("127.0.0.1"), 10249, path);
    assert_eq!(get("/proxyMode").body, "userspace");
    assert_eq!(get("/healthz").body, "ok");
    let config = get("/configz").json()["kubeproxy.config.k8s.io"].to_string();
    assert!(config.contains("10.244.0.0/16"), "{config}");
    assert_eq!(get("/nothing").status, 404);
    assert_eq!(c.outside.outcome(Target::tcp(c.node.ip, 10249)), Outcome::Refused);
}

#[test]
fn the_servers_can_be_moved_or_turned_off() {
    let c = Cluster::new();
    let _proxy = c.proxy().flag("--metrics-bind-address=[::]:9100").flag("--healthz-bind-address=").start();
    assert_eq!(c.outside.get(c.node.ip6, 9100, "/metrics").status, 200);
    assert_eq!(c.node.outcome(Target::tcp(c.node.ip, 10256)), Outcome::Refused);
}

#[test]
fn a_taken_health_port_is_retried_or_fatal_as_configured() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.red]).apply();
    let other_program = c.node.serve(10256);
    let strict = c.proxy().flag("--bind-address-hard-fail").spawn();
    assert!(!strict.wait().success());
    strict.await_log(&["10256", "in use"]);

    let _proxy = c.start();
    c.pod.assert_reaches(web.ipv4(), &[&c.red]);
    drop(other_program);
    eventually("/healthz answers", || c.node.try_get(c.node.ip, 10256, "/healthz").is_ok());
}

#[test]
fn nonsense_on_the_health_port_harms_nothing() {
    let c = Cluster::new();
    let proxy = c.start();
    for request in [&b"\x16\x03\x01\x02\x00\x01\r\n\r\n"[..], b"GET /healthz HTTP/9\r\n\r\n", &[b'A'; 1 << 20]] {
        let connection = c.outside.connect(Target::tcp(c.node.ip, 10256));
        // The server may hang up before it has read everything.
        let _ = std::io::Write::write_all(&mut &connection.0, request);
        assert_ne!(connection.rest().1, Outcome::Silent);
    }
    assert_eq!(proxy.health("/healthz"), 200);
}

#[test]
fn the_log_says_nothing_about_ordinary_connections_and_can_be_json() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.red]).apply();
    let proxy = c.proxy().flag("--logging-format=json").start();
    proxy.settle();
    let before = proxy.log();
    c.pod.assert_reaches(web.cluster_ips(), &[&c.red]);
    c.pod.open(web.tcp()).0.reset();
    proxy.await_metric("kube_splice_active_connections protocol=TCP", 0);
    assert_eq!(proxy.log(), before);
    assert!(!before.is_empty() && before.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()), "{before}");
}
