//! A start while the API server is away, from the state that the last proxy saved.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::mount::{MountFlags, mount};
use serde_json::{Value, json};

use crate::api_load::mock::{Mock, Reply, Verb, at_version, event};
use crate::debugging::{explain, report, says};
use crate::harness::{Cluster, Launch, Proxy, Service, eventually, selecting, throughout};

const STALE: &str = "kube_splice_state_stale";
const EVERY_KIND: &str = "";

/// What a mock does with the requests for a resource.
#[derive(Clone)]
enum Answer {
    List(Vec<Value>),
    /// With `Retry-After`, so that the proxy is back after a second.
    Status(u16),
}

/// A mock whose answers the test can change. The answer for [`EVERY_KIND`] beats the others, for a client without a
/// token.
struct Api {
    answers: Arc<Mutex<BTreeMap<&'static str, Answer>>>,
    mock: Mock,
}

impl Api {
    fn new(c: &Cluster) -> Self {
        let answers = Arc::<Mutex<BTreeMap<_, Answer>>>::default();
        let shared = answers.clone();
        let mock = Mock::new(c, move |request| {
            let answers = shared.lock().unwrap();
            let for_every_kind = answers.get(EVERY_KIND).filter(|_| request.header("authorization").is_none());
            match for_every_kind.or(answers.get(&*request.resource)) {
                Some(Answer::List(items)) if request.verb == Verb::List => Reply::list(items),
                Some(Answer::Status(code)) => Reply::failure(*code).header("Retry-After: 1"),
                _ if request.resource == "selfsubjectaccessreviews" => {
                    Reply::new(201, r#"{"status":{"allowed":true}}"#)
                }
                _ => request.usual_reply(),
            }
        });
        Self { answers, mock }
    }

    fn set(&self, resource: &'static str, answer: Answer) {
        self.answers.lock().unwrap().insert(resource, answer);
    }

    fn list(&self, services: &[&Service]) {
        for (resource, kind) in [("services", "Service"), ("endpointslices", "EndpointSlice")] {
            let objects = services.iter().flat_map(|service| service.objects());
            self.set(resource, Answer::List(objects.filter(|object| object["kind"] == kind).collect()));
        }
    }

    /// Only the Pod `admitted` may reach `red`.
    fn guard_red(&self, c: &Cluster, admitted: &str) {
        let pods = [&c.red, &c.green, &c.pod].map(|host| {
            let metadata = json!({"name": host.name, "labels": {"pod": host.name}});
            json!({"metadata": metadata, "spec": {"nodeName": host.node_name}, "status": {"podIP": host.ip}})
        });
        let mut spec = selecting(&[&c.red]);
        spec["ingress"] = json!([{"from": [{"podSelector": {"matchLabels": {"pod": admitted}}}]}]);
        self.set("pods", Answer::List(pods.into()));
        self.set("networkpolicies", Answer::List(vec![json!({"metadata": {"name": "guard"}, "spec": spec})]));
    }

    fn leave(&self) {
        self.set(EVERY_KIND, Answer::Status(503));
    }

    fn come_back(&self) {
        self.answers.lock().unwrap().remove(EVERY_KIND);
    }
}

fn file(c: &Cluster) -> PathBuf {
    c.proxy().state_dir().join("saved-state.json")
}

fn saved(c: &Cluster) -> String {
    fs::read_to_string(file(c)).unwrap_or_default()
}

/// Makes a Service that leads to `red`, and a mock that lists it.
fn web_in_mock(c: &Cluster) -> (Service, Api) {
    let (web, api) = (c.service("web").ipv4_only().to(&[&c.red]), Api::new(c));
    api.list(&[&web]);
    (web, api)
}

#[track_caller]
fn assert_ignores_file(launch: &Launch, cause: &str) -> Proxy {
    let proxy = launch.spawn();
    proxy.await_log(&["WARN", "ignoring the saved state", cause]);
    assert_eq!(proxy.metric(STALE), 0);
    assert!(!proxy.is_ready());
    proxy
}

#[test]
fn the_last_services_are_served_and_marked_stale_until_the_api_server_is_back() {
    let c = Cluster::with_api();
    let [web, doomed] = ["web", "doomed"].map(|name| c.service(name).to(&[&c.red]).apply());
    let first = c.start();
    let late = c.service("late").to(&[&c.green]).apply();
    eventually("the change is saved", || saved(&c).contains(&format!("{}\",\"name\":\"late-", c.namespace())));
    assert_eq!(fs::metadata(file(&c)).unwrap().mode() & 0o777, 0o600);
    c.api_link().cut();
    first.kill();
    let before = saved(&c);

    c.start().kill();
    let proxy = c.start();
    c.pod.assert_reaches([web.cluster_ips(), doomed.cluster_ips()].concat(), &[&c.red]);
    c.pod.assert_reaches(late.ipv4(), &[&c.green]);
    assert_eq!(saved(&c), before, "the file must keep the age of its data");
    let health = || c.node.get(c.node.ip, 10256, "/healthz");
    assert_eq!((health().status, &health().json()["stale"], proxy.metric(STALE)), (200, &json!(true), 1));
    says(&c.proxy(), &explain(&web), 0, &["stale", "Services, EndpointSlices", "It answers"]);
    assert_eq!(report(&c.proxy(), &explain(&web), 0)["stale"], true);
    says(&c.proxy(), "doctor", 1, &["stale"]);

    web.to(&[&c.green]).apply();
    doomed.delete();
    let (connection, _) = c.pod.open(late.tcp());
    c.api_link().restore();
    proxy.await_metric(STALE, 0);
    proxy.settle();
    c.pod.assert_reaches(web.cluster_ips(), &[&c.green]);
    c.pod.assert_unserved(doomed.ipv4());
    connection.assert_echoes(100);
    assert!(!health().body.contains("stale"));
    assert!(!says(&c.proxy(), &explain(&web), 0, &[]).contains("stale"));
}

#[test]
fn a_server_that_works_is_waited_for_and_a_silent_one_for_three_seconds() {
    let c = Cluster::new();
    let (web, api) = web_in_mock(&c);
    let launch = api.mock.proxy(&c);
    launch.start().stop();

    // The proxy does without its Node, so this refusal is no outage.
    api.set("nodes", Answer::Status(403));
    let proxy = launch.start();
    proxy.stop();
    assert_eq!(proxy.logged(&["saved state"]), [""; 0]);

    let plugin = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "/bin/sleep", "args": ["60"]});
    let start = Instant::now();
    let proxy = api.mock.proxy_with(&c, "insecure-skip-tls-verify: true", &format!("exec: {plugin}")).start();
    assert!(start.elapsed() >= Duration::from_secs(3));
    assert_eq!(proxy.metric(STALE), 1);
    c.pod.assert_reaches(web.ipv4(), &[&c.red]);
}

#[test]
fn a_file_that_is_damaged_foreign_or_superseded_is_ignored() {
    let c = Cluster::new();
    let (web, api) = web_in_mock(&c);
    let launch = api.mock.proxy(&c);
    launch.start().stop();
    api.leave();
    assert_ignores_file(&launch.clone().flag("--hostname-override=other"), "from the node").kill();
    assert_ignores_file(&launch.clone().flag("--master=http://127.0.0.1:1"), "from the API server").kill();
    assert_ignores_file(&launch.clone().flag("--network-policy=enforce"), "lacks the NetworkPolicies").kill();

    // A release that does not know the file leaves a socket of its own or, after a cleanup, none.
    let socket = launch.state_dir().join("handover.sock");
    fs::remove_file(&socket).unwrap();
    assert_ignores_file(&launch, "out of date").kill();
    UnixListener::bind(socket).unwrap();
    assert_ignores_file(&launch, "out of date").kill();

    let damaged = saved(&c).replace("8080", "8081");
    fs::write(file(&c), &damaged).unwrap();
    let proxy = assert_ignores_file(&launch, "checksum");
    api.come_back();
    proxy.await_ready();
    c.pod.assert_reaches(web.ipv4(), &[&c.red]);
    proxy.stop();
    api.leave();
    launch.start().stop();

    fs::write(file(&c).with_extension("new"), "a draft").unwrap();
    assert!(launch.command(&["--cleanup"]).0.success());
    assert_eq!(fs::read_dir(launch.state_dir()).unwrap().count(), 0);
}

#[test]
fn policies_are_enforced_from_the_file_and_no_new_service_comes_before_the_new_ones() {
    let c = Cluster::new();
    let (web, api) = web_in_mock(&c);
    api.guard_red(&c, "green");
    let launch = api.mock.proxy(&c).flag("--network-policy=enforce");
    launch.start().stop();
    api.leave();
    let proxy = launch.start();
    let admitted = || [&c.green, &c.pod].map(|client| client.probe(web.tcp()).backend().is_some());
    eventually("the saved policy holds", || admitted() == [true, false]);

    // Only the Pods are missing now. The saved policy is known to be wrong, and the new one can't judge yet.
    let new = c.service("new").ipv4_only().to(&[&c.red]);
    api.list(&[&web, &new]);
    api.guard_red(&c, "pod");
    api.set("pods", Answer::Status(503));
    api.come_back();
    api.mock.await_requests("pods", Verb::List, 2);
    eventually("the saved policy admits nobody", || c.green.probe(web.tcp()).backend().is_none());
    eventually("the Services have come", || proxy.metric("kubeproxy_sync_proxy_rules_service_changes_total") == 2);
    c.green.assert_unserved([new.tcp()]);
    assert_eq!(proxy.metric(STALE), 1);

    api.guard_red(&c, "pod");
    c.pod.await_backend(new.tcp(), &c.red);
    assert_eq!((admitted(), proxy.metric(STALE)), ([false, true], 0));
}

#[test]
fn missing_rights_end_a_start_but_not_a_proxy_that_serves_the_saved_state() {
    let c = Cluster::new();
    let (web, api) = web_in_mock(&c);
    let launch = api.mock.proxy(&c).flag("--network-policy=enforce");
    launch.start().stop();
    api.set("networkpolicies", Answer::Status(403));
    assert_eq!(launch.spawn().wait().code(), Some(1));

    api.leave();
    let proxy = launch.start();
    api.come_back();
    proxy.await_log(&["WARN", "the saved state stays in force", "may not list networkpolicies"]);
    c.pod.assert_reaches(web.ipv4(), &[&c.red]);
    assert_eq!(proxy.metric(STALE), 1);
}

#[test]
fn a_successor_waits_for_the_api_server_for_as_long_as_a_proxy_runs() {
    let c = Cluster::new();
    let (web, api) = web_in_mock(&c);
    let launch = api.mock.proxy(&c);
    let standby = launch.start();
    let web = web.to(&[&c.green]);
    api.list(&[&web]);
    let running = launch.start();
    eventually("the successor saves", || saved(&c).contains(&c.green.ip.to_string()));
    standby.stop();

    api.leave();
    let next = launch.spawn();
    next.await_log(&["cannot follow"]);
    throughout(Duration::from_millis(500), || assert!(!next.is_ready()));
    running.kill();
    next.await_ready();
    c.pod.assert_reaches(web.ipv4(), &[&c.green]);
}

#[test]
fn a_stale_standby_takes_the_node_back_with_its_successors_state() {
    let c = Cluster::new();
    let (web, api) = web_in_mock(&c);
    let launch = api.mock.proxy(&c);
    launch.start().stop();
    api.leave();
    let standby = launch.start();
    api.list(&[&web.to(&[&c.green])]);
    // Only the successor has a token, and so the server is back only for it.
    api.mock.proxy_with(&c, "insecure-skip-tls-verify: true", "token: new").start().stop();
    c.pod.await_backend(web.tcp(), &c.green);
    assert_eq!(standby.metric(STALE), 1);
}

#[test]
fn a_storm_shares_few_writes_and_its_end_is_saved_at_a_stop() {
    let c = Cluster::new();
    let web = c.service("web").ipv4_only().to(&[&c.red]);
    let slice_with_port = |port| at_version(web.target_port(port).objects().remove(1), "6");
    let storm: Vec<_> = (20_000..=21_000).map(|port| event("MODIFIED", slice_with_port(port))).collect();
    let has_begun = Arc::new(Mutex::new(()));
    let (gate, closed) = (has_begun.clone(), has_begun.lock().unwrap());
    let mock = Mock::new(&c, move |request| match request.key() {
        ("endpointslices", Verb::Watch, 0) => {
            drop(gate.lock());
            Reply::lines(&storm).held_open()
        }
        _ => request.usual_reply(),
    });
    let start = Instant::now();
    let proxy = mock.proxy(&c).start();
    eventually("the first state is saved", || file(&c).exists());
    let first = saved(&c);
    drop(closed);
    proxy.await_metric("kubeproxy_sync_proxy_rules_endpoint_changes_total", 1001);
    assert!(saved(&c) == first || start.elapsed() >= Duration::from_secs(1), "two writes within a second");
    proxy.stop();
    assert!(saved(&c).contains("21000"), "{}", saved(&c));
}

#[test]
fn a_full_disk_gets_one_warning_and_does_no_harm() {
    let c = Cluster::new();
    let (web, api) = web_in_mock(&c);
    let launch = api.mock.proxy(&c);
    mount("tmpfs", launch.state_dir(), "tmpfs", MountFlags::empty(), c"size=64k").unwrap();
    let filler = launch.state_dir().join("filler");
    assert!(fs::write(&filler, vec![1; 1 << 20]).is_err());
    let proxy = launch.start();
    proxy.await_log(&["cannot save"]);
    throughout(Duration::from_millis(1200), || assert_eq!(c.pod.ask(web.tcp()).backend, "red"));
    fs::remove_file(filler).unwrap();
    proxy.await_log(&["saving the state", "again"]);
    assert_eq!(proxy.logged(&["WARN", "cannot save", "No space left"]).len(), 1);
    assert!(saved(&c).contains(&web.ip.to_string()));
}

#[test]
fn nothing_is_left_by_manifests_or_by_a_stop_beside_kube_proxy() {
    let c = Cluster::new();
    let (_, api) = web_in_mock(&c);
    let proxy = api.mock.proxy(&c).flag("--beside-kube-proxy").start();
    eventually("the state is saved", || file(&c).exists());
    proxy.stop();
    assert!(!file(&c).exists());
    c.start().stop();
    assert!(!file(&c).exists());
}
