//! How Pods, Namespaces and NetworkPolicies get to the proxy: rights, watches, bad objects and memory.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::{Value, json};

use crate::api_load::mock::Verb::{List, Watch};
use crate::api_load::mock::{Mock, Reply, Request, at_version, event, status};
use crate::harness::{Cluster, Host, Launch, Proxy, eventually, selecting, throughout};

const REVIEWS: &str = "selfsubjectaccessreviews";

/// A switch that a test flips and its mock reads.
#[derive(Clone, Default)]
struct Switch(Arc<AtomicBool>);

impl Switch {
    fn turn_on(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    fn is_on(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    /// Holds back the mock's reply.
    fn wait(&self) {
        eventually("the test lets the mock go on", || self.is_on());
    }
}

fn review(is_allowed: bool) -> Reply {
    Reply::new(201, json!({"status": {"allowed": is_allowed}}).to_string())
}

/// A mock that grants every right, and gives the usual reply where `answer` has none.
fn mock(c: &Cluster, answer: impl Fn(&Request) -> Option<Reply> + Send + Sync + 'static) -> Mock {
    Mock::new(c, move |request| match answer(request) {
        Some(reply) => reply,
        None if request.resource == REVIEWS => review(true),
        None => request.usual_reply(),
    })
}

fn launch(c: &Cluster, mock: &Mock, mode: &str) -> Launch {
    mock.proxy(c).flag(&format!("--network-policy={mode}"))
}

fn deny_all(name: &str) -> Value {
    json!({"metadata": {"namespace": "default", "name": name}, "spec": {"podSelector": {}}})
}

fn count_requests(mock: &Mock, resources: &[&str]) -> usize {
    mock.requests().iter().filter(|request| resources.contains(&request.resource.as_str())).count()
}

#[test]
fn enforce_without_the_rights_names_them_and_leaves_the_running_proxy_alone() {
    let c = Cluster::with_api();
    let web = c.service("web").to(&[&c.red]).apply();
    let running = c.start();
    let (connection, _) = c.pod.open(web.tcp());

    let refused = c.proxy().flag("--network-policy=enforce").spawn();
    assert_eq!(refused.wait().code(), Some(1));
    let rights =
        "list networkpolicies, watch networkpolicies, list pods, watch pods, list namespaces, watch namespaces";
    assert_eq!(refused.logged(&[rights, "ClusterRole", "--network-policy=off"]).len(), 1, "{}", refused.log());
    assert_eq!(refused.logged(&["networkpolicies"]).len(), 1, "{}", refused.log());
    connection.assert_echoes(100);
    c.pod.assert_reaches(web.ipv4(), &[&c.red]);
    assert_eq!(running.status(), None);

    let _successor = c.policy_proxy("enforce").start();
    connection.assert_echoes(100);
}

#[test]
fn a_refused_list_ends_the_start_where_the_rights_cannot_be_asked_for() {
    let c = Cluster::new();
    let mock = mock(&c, |request| match request.key() {
        (REVIEWS, ..) => Some(Reply::failure(404)),
        ("networkpolicies", List, _) => Some(Reply::list(&[deny_all("p")])),
        ("pods", ..) => Some(Reply::failure(403)),
        _ => None,
    });
    let proxy = launch(&c, &mock, "enforce").spawn();
    assert_eq!(proxy.wait().code(), Some(1));
    proxy.await_log(&["cannot start", "may not list pods;"]);
}

#[test]
fn audit_without_the_rights_serves_and_follows_policies_once_they_are_granted() {
    let c = Cluster::new();
    let is_granted = Switch::default();
    let granted = is_granted.clone();
    let mock = mock(&c, move |request| (request.resource == REVIEWS).then(|| review(granted.is_on())));
    let proxy = launch(&c, &mock, "audit").start();
    // Two rounds of six have found the rights missing, and then the first has been asked for twice more.
    mock.await_requests(REVIEWS, List, 14);
    assert_eq!(count_requests(&mock, &["networkpolicies"]), 0);
    is_granted.turn_on();
    mock.await_requests("networkpolicies", Watch, 1);
    assert_eq!(proxy.logged(&["WARN", "may not list networkpolicies", "watch namespaces"]).len(), 1);
}

#[test]
fn enforce_serves_nothing_before_the_policies_and_their_pods_are_known_and_audit_does() {
    let c = Cluster::new();
    let web = c.service("web").ipv4_only().to(&[&c.red]);
    let [service, slice] = web.objects().try_into().unwrap();
    let gates = [Switch::default(), Switch::default(), Switch::default()];
    let [policies, pods, namespaces] = gates.clone();
    let mock = mock(&c, move |request| {
        let (gate, items) = match request.key() {
            // A server that is in trouble is waited for.
            (REVIEWS, _, 0) => return Some(Reply::failure(503)),
            ("services", List, _) => return Some(Reply::list(std::slice::from_ref(&service))),
            ("endpointslices", List, _) => return Some(Reply::list(std::slice::from_ref(&slice))),
            ("networkpolicies", List, _) => (&policies, vec![deny_all("p")]),
            ("pods", List, _) => (&pods, Vec::new()),
            ("namespaces", List, _) => (&namespaces, Vec::new()),
            _ => return None,
        };
        gate.wait();
        Some(Reply::list(&items))
    });
    let auditing = launch(&c, &mock, "audit").start();
    c.pod.assert_reaches(web.ipv4(), &[&c.red]);

    let enforcing = launch(&c, &mock, "enforce").spawn();
    for (resource, gate) in ["networkpolicies", "pods", "namespaces"].into_iter().zip(gates) {
        mock.await_requests(resource, List, 2);
        throughout(Duration::from_millis(700), || assert!(!enforcing.is_ready(), "ready without {resource}"));
        gate.turn_on();
    }
    enforcing.await_ready();
    assert_eq!(auditing.status(), None);
}

#[test]
fn clients_outwait_the_slow_lists_that_a_first_policy_brings() {
    let c = Cluster::new();
    let web = c.service("web").ipv4_only().to(&[&c.red]);
    let [service, slice] = web.objects().try_into().unwrap();
    let pod = |host: &Host| json!({"metadata": {"name": host.name}, "status": {"podIP": host.ip}});
    let all_pods = [pod(&c.pod), pod(&c.red)];
    let mut policy = deny_all("p");
    policy["spec"]["ingress"] = json!([{"from": [{"namespaceSelector": {"matchLabels": {"team": "a"}}}]}]);
    let steps = [Switch::default(), Switch::default()];
    let [add_policy, list_namespaces] = steps.clone();
    let mock = mock(&c, move |request| match request.key() {
        ("services", List, _) => Some(Reply::list(std::slice::from_ref(&service))),
        ("endpointslices", List, _) => Some(Reply::list(std::slice::from_ref(&slice))),
        ("networkpolicies", Watch, 0) => {
            add_policy.wait();
            Some(Reply::lines(&[event("ADDED", at_version(policy.clone(), "6"))]))
        }
        ("pods", List, _) => Some(Reply::list(&all_pods)),
        ("namespaces", List, _) => {
            list_namespaces.wait();
            Some(Reply::list(&[json!({"metadata": {"name": "default", "labels": {"team": "a"}}})]))
        }
        _ => None,
    });
    let proxy = launch(&c, &mock, "enforce").start();
    let (open, _) = c.pod.open(web.tcp());
    steps[0].turn_on();
    proxy.await_metric("kube_splice_policy_pods", 2);

    // This is longer than a client waits for a single Pod.
    let waiting = c.pod.connect(web.tcp());
    throughout(Duration::from_secs(3), || open.assert_echoes(10));
    assert_eq!(c.node.sh(&format!("ss -Htn state established dst {}", c.red.ip)).lines().count(), 1);
    steps[1].turn_on();
    assert_eq!(waiting.greeting().unwrap().backend, "red");
}

#[test]
fn pods_are_asked_for_only_while_a_policy_exists() {
    let c = Cluster::new();
    let steps = [Switch::default(), Switch::default()];
    let [add, delete] = steps.clone();
    let change = |kind, version| Some(Reply::lines(&[event(kind, at_version(deny_all("p"), version))]));
    let mock = mock(&c, move |request| match request.key() {
        ("networkpolicies", Watch, 0) => {
            add.wait();
            change("ADDED", "6")
        }
        ("networkpolicies", Watch, 1) => {
            delete.wait();
            change("DELETED", "7")
        }
        ("pods", List, _) => Some(Reply::list(&[json!({"metadata": {"name": "a"}, "status": {"podIP": "10.0.0.1"}})])),
        // These watches end at once, so a proxy that still follows them asks again every second.
        ("pods" | "namespaces", Watch, _) => Some(Reply::lines(&[event("BOOKMARK", bookmark())])),
        _ => None,
    });
    let asked = || count_requests(&mock, &["pods", "namespaces"]);
    let proxy = launch(&c, &mock, "enforce").start();
    throughout(Duration::from_millis(500), || assert_eq!(asked(), 0));

    steps[0].turn_on();
    proxy.await_metric("kube_splice_policy_pods", 1);
    let selector = "status.phase!=Succeeded,status.phase!=Failed";
    assert_eq!(mock.await_requests("pods", Watch, 2)[1].parameter("fieldSelector"), Some(selector));

    steps[1].turn_on();
    proxy.await_metric("kube_splice_policy_pods", 0);
    mock.await_requests("networkpolicies", Watch, 3);
    let before = asked();
    throughout(Duration::from_millis(2500), || assert_eq!(asked(), before));
}

fn bookmark() -> Value {
    at_version(json!({"kind": "Pod", "apiVersion": "v1"}), "9")
}

#[test]
fn off_asks_for_nothing_of_network_policy() {
    let c = Cluster::new();
    let mock = mock(&c, |_| None);
    let _proxy = launch(&c, &mock, "off").start();
    mock.await_requests("services", Watch, 1);
    assert_eq!(count_requests(&mock, &[REVIEWS, "networkpolicies", "pods", "namespaces"]), 0);
}

#[test]
fn rights_that_are_lost_later_leave_the_policies_in_force() {
    let c = Cluster::new();
    let is_revoked = Switch::default();
    let revoked = is_revoked.clone();
    let mock = mock(&c, move |request| match request.key() {
        ("networkpolicies", List, _) => Some(Reply::list(&[deny_all("p")])),
        ("networkpolicies", Watch, _) => {
            revoked.wait();
            let mut forbidden = status(403);
            forbidden["details"] = json!({"kind": "networkpolicies"});
            Some(Reply::new(403, forbidden.to_string()))
        }
        _ => None,
    });
    let proxy = launch(&c, &mock, "enforce").start();
    is_revoked.turn_on();
    proxy.await_log(&["WARN", "cannot follow NetworkPolicies", "grant list and watch"]);
    mock.await_requests("networkpolicies", Watch, 2);
    assert_eq!(proxy.metric("kube_splice_network_policies"), 1);
}

#[test]
fn a_bad_policy_in_a_manifest_lets_nobody_in_and_keeps_its_last_good_version() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.red]).apply();
    c.add_pods(&[&c.red, &c.green, &c.pod]);
    let set_policy = |rule: Value| {
        let mut spec = selecting(&[&c.red]);
        spec["ingress"] = json!([rule]);
        c.set_policy("guard", spec);
    };
    let misspelt = json!({"form": [selecting(&[&c.pod])]});
    set_policy(misspelt.clone());
    let proxy = c.policy_proxy("enforce").start();
    c.pod.assert_unserved(web.ipv4());

    set_policy(json!({"from": [{"ipBlock": {"cidr": "everyone"}}, selecting(&[&c.pod])]}));
    proxy.settle();
    c.pod.assert_reaches(web.ipv4(), &[&c.red]);
    set_policy(misspelt);
    proxy.settle();
    c.pod.assert_reaches(web.ipv4(), &[&c.red]);
    c.green.assert_unserved(web.ipv4());
    for words in [
        ["spec.ingress[0].form", "objects.yaml:", "isolates the pods that it selects for ingress"],
        ["spec.ingress[0].from[0] allows nothing", "everyone", "is not a CIDR"],
        ["spec.ingress[0].form", "objects.yaml:", "last good version"],
    ] {
        assert_eq!(proxy.logged(&words).len(), 1, "{words:?}");
    }

    c.delete_policy("guard");
    proxy.settle();
    c.green.assert_reaches(web.ipv4(), &[&c.red]);
}

/// A Deployment's Pod, with 7 KB of JSON.
fn large_pod(number: usize) -> Value {
    let app = format!("application-{}", number / 10);
    let fields: serde_json::Map<_, _> =
        (0..120).map(|n| (format!("f:someFieldOfThePod{n}"), json!({".": {}}))).collect();
    let env: Vec<_> = (0..30).map(|n| json!({"name": format!("VARIABLE_{n}"), "value": "x".repeat(30)})).collect();
    let ports = json!([{"name": "http", "containerPort": 8080}, {"name": "metrics", "containerPort": 9090}]);
    let ips = [format!("10.128.{}.{}", number / 250, number % 250), format!("fd00:128::{number:x}")];
    json!({
        "metadata": {
            "name": format!("{app}-6d4cf56db6-{number:05}"), "namespace": format!("team-{}", number / 100),
            "creationTimestamp": "2025-01-01T00:00:00Z",
            "labels": {
                "app.kubernetes.io/name": app, "app.kubernetes.io/instance": app, "app.kubernetes.io/version": "1.2.3",
                "app.kubernetes.io/managed-by": "Helm", "helm.sh/chart": "chart-1.2.3", "pod-template-hash": "6d4cf56db6",
            },
            "annotations": {"checksum/config": "0".repeat(640)},
            "managedFields": [{"manager": "kube-controller-manager", "fieldsV1": fields}],
        },
        "spec": {"nodeName": format!("node-{}", number % 100), "containers": [{"env": env, "ports": ports}]},
        "status": {"phase": "Running", "podIP": ips[0], "podIPs": ips.each_ref().map(|ip| json!({"ip": ip}))},
    })
}

fn large_policy(number: usize) -> Value {
    let app = |number| json!({"matchLabels": {"app.kubernetes.io/name": format!("application-{number}")}});
    let peers = json!([{"podSelector": app(number + 1)}, {"namespaceSelector": {"matchLabels": {"team": "ops"}}}]);
    let ports = json!([{"port": "http"}, {"port": 53, "protocol": "UDP"}]);
    json!({
        "metadata": {"name": format!("policy-{number}"), "namespace": format!("team-{}", number / 10)},
        "spec": {
            "podSelector": app(number),
            "ingress": [{"from": peers, "ports": ports}], "egress": [{"to": peers, "ports": ports}],
        },
    })
}

/// Gives a page's JSON, without holding all its objects as trees.
fn page(count: usize, object: fn(usize) -> Value) -> String {
    let items: Vec<_> = (0..count).map(|number| object(number).to_string()).collect();
    format!(r#"{{"metadata":{{"resourceVersion":"5"}},"items":[{}]}}"#, items.join(","))
}

/// `field` is `VmRSS:` for the resident memory, or `VmHWM:` for its peak.
fn kib(proxy: &Proxy, field: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", proxy.id())).unwrap();
    status.split_once(field).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn ten_thousand_pods_and_a_thousand_policies_take_at_most_25_mib_and_give_it_back() {
    let c = Cluster::new();
    let (pods, policies) = (page(10_000, large_pod), page(1000, large_policy));
    let json_mib = pods.len() >> 20;
    let is_deleted = Switch::default();
    let deleted = is_deleted.clone();
    let mock = mock(&c, move |request| match request.key() {
        ("networkpolicies", List, _) if deleted.is_on() => None,
        ("pods", List, _) => Some(Reply::new(200, pods.clone())),
        ("networkpolicies", List, _) => Some(Reply::new(200, policies.clone())),
        ("pods" | "networkpolicies", Watch, 0) => Some(Reply::failure(410)),
        ("networkpolicies", Watch, _) if !deleted.is_on() => Some(Reply::lines(&[event("BOOKMARK", bookmark())])),
        ("networkpolicies", Watch, _) => Some(Reply::failure(410)),
        // The gauge shows by this that the second list has been applied.
        ("pods", Watch, 1) => Some(Reply::lines(&[event("ADDED", at_version(large_pod(10_000), "6"))]).held_open()),
        _ => None,
    });
    let without = kib(&launch(&c, &mock, "off").start(), "VmHWM:");
    let proxy = launch(&c, &mock, "enforce").start();
    mock.await_requests("pods", Watch, 2);
    proxy.await_metric("kube_splice_policy_pods", 10_001);
    let [peak, resident] = ["VmHWM:", "VmRSS:"].map(|field| kib(&proxy, field));
    println!("{json_mib} MiB of Pods: {resident} KiB resident, {peak} KiB at the peak, and {without} KiB with `off`");
    assert!(peak <= without + (25 << 10), "{peak} KiB against {without} KiB");

    is_deleted.turn_on();
    eventually("the memory is given back", || kib(&proxy, "VmRSS:") + (8 << 10) < resident);
    println!("without policies: {} KiB resident", kib(&proxy, "VmRSS:"));
}
