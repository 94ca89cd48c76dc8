//! Tests of the dashboard, the alert rules and the PodMonitor, with a real Prometheus.

use std::fs::{self, File};
use std::process::Command;

use serde_json::{Value, json};

use crate::deploy::{CHART, as_pod, find, items, render, succeeded};
use crate::harness::{
    Cluster, Host, Outcome, Process, Proxy, Service, enter_sandbox, eventually, ip, mortal, program, selecting,
};

const EVERYTHING: &str = "monitoring.podMonitor=true,monitoring.alerts=true,monitoring.dashboard=true";
/// This has series only beside kube-proxy, so what reads it has a test of its own.
const FALLBACKS: &str = "kube_splice_fallbacks_total";

struct Prometheus {
    host: Host,
    _process: Process,
}

impl Prometheus {
    fn start(host: &Host, jobs: &[Value], rules: &Value) -> Self {
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "scrape_configs": jobs,
            "rule_files": ["/run/rules.json"],
        });
        fs::write("/run/prometheus.json", config.to_string()).unwrap();
        fs::write("/run/rules.json", rules.to_string()).unwrap();
        let mut command = mortal(program("prometheus"));
        command.args(["--config.file=/run/prometheus.json", "--storage.tsdb.path=/run/prometheus"]);
        let place = host.clone();
        let process = Process::spawn(command, "/run/prometheus.log".as_ref(), move || place.settle_in());
        eventually("Prometheus is ready", || {
            host.try_get(ip("127.0.0.1"), 9090, "/-/ready").is_ok_and(|reply| reply.status == 200)
        });
        Self { host: host.clone(), _process: process }
    }

    fn get(&self, path: &str, parameter: &str) -> Value {
        let escaped: String = parameter.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let mut reply = self.host.get(ip("127.0.0.1"), 9090, &format!("/api/v1/{path}{escaped}")).json();
        assert_eq!(reply["status"], "success", "{parameter}: {reply}");
        reply["data"].take()
    }

    fn values(&self, query: &str) -> Vec<f64> {
        Self::numbers(&self.get("query?query=", query))
    }

    fn values_at(&self, time: f64, query: &str) -> Vec<f64> {
        Self::numbers(&self.get(&format!("query?time={time}&query="), query))
    }

    fn numbers(data: &Value) -> Vec<f64> {
        items(&data["result"]).map(|series| series["value"][1].as_str().unwrap().parse().unwrap()).collect()
    }
}

/// Publishes the chart's ServiceAccount and rights under `name`, as other tests have the chart's names in the API
/// server.
fn publish_rights(cluster: &Cluster, objects: &[Value], name: &str) {
    let [mut role, mut binding] = ["ClusterRole", "ClusterRoleBinding"].map(|kind| find(objects, kind).clone());
    role["metadata"]["name"] = json!(name);
    binding["metadata"]["name"] = json!(name);
    binding["roleRef"]["name"] = json!(name);
    cluster.publish("rbac", vec![find(objects, "ServiceAccount").clone(), role, binding]);
}

/// The chart's dashboard, with the node and the test's namespace chosen.
fn dashboard(cluster: &Cluster, objects: &[Value], interval: &str) -> Value {
    let text = find(objects, "ConfigMap")["data"]["kube-splice.json"].as_str().unwrap();
    let choices = [
        ("$job", "kube-splice"),
        ("$instance", &cluster.node.node_name),
        ("$namespace", cluster.namespace()),
        ("$service", ".*"),
        ("$__rate_interval", interval),
    ];
    serde_json::from_str(&choices.iter().fold(text.to_owned(), |text, (name, value)| text.replace(name, value)))
        .unwrap()
}

fn queries(dashboard: &Value) -> impl Iterator<Item = &str> {
    let targets = items(&dashboard["panels"]).flat_map(|panel| items(&panel["targets"]));
    targets.map(|target| target["expr"].as_str().unwrap())
}

/// Returns the scrape job that the Prometheus Operator makes of a PodMonitor that names no port.
fn job(monitor: &Value, pods: &[Value]) -> Value {
    let selector = monitor["spec"]["selector"]["matchLabels"].as_object().unwrap();
    let mut steps = Vec::new();
    for (label, value) in selector {
        steps.push(json!({"action": "keep", "source_labels": [meta_label(label)], "regex": value}));
    }
    for (source, label) in [("namespace", "namespace"), ("pod_container_name", "container"), ("pod_name", "pod")] {
        steps.push(json!({"source_labels": [format!("__meta_kubernetes_{source}")], "target_label": label}));
    }
    let endpoint = &monitor["spec"]["podMetricsEndpoints"][0];
    let own = endpoint["relabelings"]
        .to_string()
        .replace("sourceLabels", "source_labels")
        .replace("targetLabel", "target_label");
    steps.extend(serde_json::from_str::<Vec<Value>>(&own).unwrap());
    json!({
        "job_name": "podMonitor/kube-splice/0",
        "honor_labels": endpoint["honorLabels"],
        "relabel_configs": steps,
        "static_configs": pods,
    })
}

fn meta_label(label: &str) -> String {
    format!("__meta_kubernetes_pod_label_{}", label.replace(['.', '/'], "_"))
}

/// Returns what Kubernetes discovery, which Debian's Prometheus lacks, reports of a pod that declares no port.
fn discovered(daemon_set: &Value, name: &str, node: &Host, address: &str) -> Value {
    let pod = &daemon_set["spec"]["template"];
    let mut labels = json!({
        "__meta_kubernetes_namespace": daemon_set["metadata"]["namespace"],
        "__meta_kubernetes_pod_name": name,
        "__meta_kubernetes_pod_container_name": pod["spec"]["containers"][0]["name"],
        "__meta_kubernetes_pod_node_name": node.node_name,
        "__meta_kubernetes_pod_ip": address,
    });
    for (label, value) in pod["metadata"]["labels"].as_object().unwrap() {
        labels[meta_label(label)] = value.clone();
    }
    json!({"targets": [address], "labels": labels})
}

/// A workload has Services that work and Services that fail, so that every metric has something to count.
struct Workload {
    healthy: Service,
    degraded: Service,
    dead: Service,
    guarded: Service,
}

impl Workload {
    fn apply(cluster: &Cluster, proxy: &Proxy) -> Self {
        // Nothing listens in `cluster.pod`.
        let healthy = cluster.service("healthy").to(&[&cluster.red]).apply();
        let degraded = cluster.service("degraded").to(&[&cluster.red, &cluster.pod]).apply();
        let dead = cluster.service("dead").to(&[&cluster.pod]).apply();
        cluster.service("elsewhere").with_node_ports().external_local().to(&[&cluster.blue]).apply();
        // Only `cluster.outside` may reach `cluster.blue`, and its address can't be kept on the way there.
        let guarded = cluster.service("guarded").with_node_ports().to(&[&cluster.blue]).apply();
        cluster.add_pods(&[&cluster.red, &cluster.blue, &cluster.pod, &cluster.peer_pod]);
        let mut policy = selecting(&[&cluster.blue]);
        policy["ingress"] = json!([{"from": [{"ipBlock": {"cidr": format!("{}/32", cluster.outside.ip)}}]}]);
        cluster.set_policy("guard", policy);
        proxy.settle();
        Self { healthy, degraded, dead, guarded }
    }

    fn run(&self, client: &Host) {
        client.open(self.healthy.tcp()).0.assert_echoes(1 << 20);
        client.ask(self.healthy.udp());
        client.tally(self.degraded.tcp(), 2);
        client.probe(self.dead.tcp());
        client.probe(self.dead.udp());
        client.probe(self.guarded.tcp());
    }
}

#[test]
fn prometheus_scrapes_the_pods_and_every_dashboard_query_has_data() {
    let cluster = Cluster::with_api();
    // The chart goes into another namespace than the Services, to show that their series keep their own `namespace`.
    let objects = render("kube-public", EVERYTHING);
    let daemon_set = find(&objects, "DaemonSet");
    publish_rights(&cluster, &objects, "monitored");
    cluster.reserve_workloads();

    // One node is in the middle of an upgrade, and the other has an IPv6 address.
    let node_ip = cluster.node.ip.to_string();
    let peer_ip = cluster.peer.ip6.to_string();
    let pods = [("old", &cluster.node, &node_ip), ("new", &cluster.node, &node_ip), ("other", &cluster.peer, &peer_ip)];
    let job = job(find(&objects, "PodMonitor"), &pods.map(|(name, node, ip)| discovered(daemon_set, name, node, ip)));
    let prometheus = Prometheus::start(&cluster.outside, &[job], &find(&objects, "PrometheusRule")["spec"]);
    let _peer = as_pod(&cluster, &cluster.peer, &peer_ip, daemon_set).start();
    let proxy = as_pod(&cluster, &cluster.node, &node_ip, daemon_set).flag("--endpoint-metrics").start();
    eventually("Prometheus scrapes each node once", || prometheus.values(r#"up{job="kube-splice"}"#) == [1.0, 1.0]);

    let workload = Workload::apply(&cluster, &proxy);
    let dashboard = dashboard(&cluster, &objects, "5m");
    assert!(queries(&dashboard).count() > 20);
    for query in queries(&dashboard).filter(|query| !query.contains(FALLBACKS)) {
        eventually(&format!("{query} returns a number"), || {
            let has_data = prometheus.values(query).iter().any(|value| value.is_finite());
            if !has_data {
                workload.run(&cluster.peer_pod);
                workload.run(&cluster.node);
                cluster.outside.ask(workload.guarded.node_ports(&[cluster.node.ip])[0]);
                proxy.settle();
            }
            has_data
        });
    }
    for variable in items(&dashboard["templating"]["list"]).filter(|variable| variable["type"] == "query") {
        let arguments = variable["query"].as_str().unwrap().strip_prefix("label_values(").unwrap();
        let (series, label) = arguments.trim_end_matches(')').rsplit_once(", ").unwrap();
        assert_ne!(prometheus.get(&format!("label/{label}/values?match[]="), series), json!([]), "{variable}");
    }

    eventually("the dead Service sets off its alert", || {
        workload.run(&cluster.node);
        prometheus.values(r#"ALERTS{alertname="KubeSpliceServiceUnreachable", service="dead"}"#) == [1.0]
    });
    let groups = prometheus.get("rules", "");
    for rule in items(&groups["groups"][0]["rules"]) {
        assert_eq!(rule["health"], "ok", "{rule}");
        let words = rule["query"].as_str().unwrap().split(|letter: char| !letter.is_alphanumeric() && letter != '_');
        for metric in words.filter(|word| word.starts_with("kube_splice_") || word.starts_with("rest_client_")) {
            let has_series = !prometheus.values(metric).is_empty();
            assert_eq!(has_series, metric != FALLBACKS, "whether {metric}, which {} reads, has series", rule["name"]);
        }
    }
}

#[test]
fn beside_kube_proxy_a_cure_shows_in_the_dashboard_and_sets_off_only_its_alert() {
    let c = Cluster::with_api();
    let objects = render(c.namespace(), &format!("{EVERYTHING},besideKubeProxy=true,networkPolicy=off"));
    let (daemon_set, node_ip) = (find(&objects, "DaemonSet"), c.node.ip.to_string());
    publish_rights(&c, &objects, "monitored-beside");
    let [healthy, hairpin] = ["healthy", "hairpin"].map(|name| c.service(name).to(&[&c.red]).apply());
    c.imitate_kube_proxy([healthy.tcp(), hairpin.tcp()], &[&c.red]);
    let _proxy = as_pod(&c, &c.node, &node_ip, daemon_set).start();
    let job = job(find(&objects, "PodMonitor"), &[discovered(daemon_set, "pod", &c.node, &node_ip)]);
    let prometheus = Prometheus::start(&c.outside, &[job], &find(&objects, "PrometheusRule")["spec"]);

    c.node.ask(healthy.tcp());
    c.red.ask(hairpin.tcp());
    let alert = r#"ALERTS{alertname="KubeSpliceFallingBack", alertstate="firing", service="hairpin"}"#;
    eventually("the cure sets off its alert", || prometheus.values(alert) == [1.0]);
    // The proxy sees the Services of other tests too, and their endpoints come and go.
    assert_eq!(prometheus.values(&format!(r#"ALERTS{{namespace=~"{}|"}}"#, c.namespace())), [1.0]);

    let dashboard = dashboard(&c, &objects, "5m");
    let panels = queries(&dashboard).filter(|query| query.contains("fallbacks"));
    assert_eq!(panels.map(|query| prometheus.values(query)).collect::<Vec<_>>(), [[1.0], [1.0]]);
}

#[test]
fn a_first_burst_of_errors_shows_in_increase_the_dashboard_and_the_alerts() {
    let c = Cluster::new();
    let objects = render("kube-system", EVERYTHING);
    // Nothing listens in `c.pod`.
    let [known, new] = ["known", "new"].map(|name| c.service(name).to(&[&c.pod]));
    known.apply();
    let proxy = c.proxy().flag("--metrics-bind-address=0.0.0.0:10249").flag("--endpoint-metrics").start();
    // The second job scrapes as the other one of a pair of Prometheus servers would.
    let jobs = ["kube-splice", "replica"].map(|name| {
        let target = json!({"targets": [format!("{}:10249", c.node.ip)], "labels": {"instance": c.node.node_name}});
        json!({"job_name": name, "static_configs": [target]})
    });
    let prometheus = Prometheus::start(&c.outside, &jobs, &find(&objects, "PrometheusRule")["spec"]);
    let burst = |service: &Service| assert!((0..40).all(|_| c.node.outcome(service.tcp()) == Outcome::Reset));
    let twice_at_least_40 = |query: &str| prometheus.values(&format!("{query} >= 40")).len() == 2;
    eventually("both have scraped", || prometheus.values("kube_splice_build_info").len() == 2);

    burst(&known);
    for metric in ["dial_errors", "refused_connections", "closed_connections", "endpoint_dial_errors"] {
        let query = format!(r#"increase(kube_splice_{metric}_total{{service="known"}}[5m])"#);
        eventually(&format!("{query} has the burst"), || twice_at_least_40(&query));
    }

    // No scrape sees the next Service before its burst.
    let block = "add table inet gap; add chain inet gap out { type filter hook output priority 0; }
                 add rule inet gap out tcp dport 10249 reject with tcp reset";
    let before = prometheus.values(r#"timestamp(kube_splice_build_info{job="kube-splice"})"#)[0];
    c.outside.nft(block);
    eventually("no scrape is under way", || prometheus.values("up") == [0.0, 0.0]);
    new.apply();
    proxy.settle();
    burst(&new);
    c.outside.nft("delete table inet gap");
    let born = r#"kube_splice_dial_errors_total{service="new", protocol="TCP", reason="refused"}"#;
    eventually("both have the series", || twice_at_least_40(&format!("min_over_time({born}[5m])")));
    let of_node = r#"increase(kube_splice_node_errors_total{kind="dial"}[5m])"#;
    assert!(twice_at_least_40(&format!("{of_node} / 2")));

    // The interval begins just after a scrape from before the Service.
    let interval = (prometheus.values("vector(time())")[0] - before).ceil() + 1.0;
    let dashboard = dashboard(&c, &objects, &format!("{interval}s"));
    let panels = queries(&dashboard).filter(|query| query.contains("dial_errors") || query.contains("refused_conn"));
    let shown =
        panels.map(|query| prometheus.values_at(before + interval + 0.01, &query.replace(r#"".*""#, r#""new""#)));
    assert_eq!(shown.collect::<Vec<_>>(), [[40.0]; 3]);
    let alerts = r#"ALERTS{alertname="KubeSpliceErrorBurst", alertstate="firing"}"#;
    eventually("each burst sets off the alert", || prometheus.values(alerts) == [1.0, 1.0]);
}

#[test]
fn the_metrics_pass_promtool_and_are_all_in_the_manual() {
    let cluster = Cluster::with_api();
    let proxy = cluster.policy_proxy("enforce").flag("--endpoint-metrics").start();
    Workload::apply(&cluster, &proxy).run(&cluster.node);
    assert_eq!([proxy.health("/healthz"), proxy.health("/livez")], [200, 200]);
    let metrics = proxy.scrape();

    fs::write("/run/metrics", &metrics).unwrap();
    let mut promtool = Command::new(program("promtool"));
    let output = promtool.args(["check", "metrics"]).stdin(File::open("/run/metrics").unwrap()).output().unwrap();
    // kube-proxy gave this gauge its name, and dashboards read it.
    let known =
        "kubeproxy_sync_proxy_rules_no_local_endpoints_total non-counter metrics should not have \"_total\" suffix";
    assert_eq!(String::from_utf8_lossy(&output.stderr).trim(), known);

    let mut served: Vec<_> = metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' ')).collect();
    let rows = include_str!("../../docs/metrics.md").lines().filter_map(|line| {
        let (name, rest) = line.strip_prefix("| `")?.split_once("` | ")?;
        Some((name, rest.split(' ').next()?)).filter(|(_, kind)| ["counter", "gauge", "histogram"].contains(kind))
    });
    let mut documented: Vec<_> = rows.collect();
    served.sort_unstable();
    documented.sort_unstable();
    assert_eq!(served, documented);
}

#[test]
fn the_alert_rules_pass_their_unit_tests() {
    enter_sandbox();
    let tests = format!("{CHART}/monitoring/alerts_test.yaml");
    succeeded(Command::new(program("promtool")).args(["test", "rules", &tests]).output().unwrap());
}
