//! Tests of the watcher, on real files that are written, replaced and removed.

use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::time::Duration;

use tempfile::TempDir;

use super::*;
use crate::model::Node;
use crate::services::{self, Table};
use crate::source::manifests::activity::WRITER_TIMEOUT;
use crate::source::manifests::watcher::STAMP_RESOLUTION;

/// A watcher on a clock of its own, feeding a table.
struct Rig {
    directory: TempDir,
    watcher: Watcher,
    now: Instant,
    table: Table,
    notices: Vec<String>,
}

impl Rig {
    /// Watches `a.yaml`, or with an empty `name` its directory.
    fn new(name: &str, text: impl AsRef<[u8]>) -> Self {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("a.yaml"), text).unwrap();
        let (watcher, events) = Watcher::start(directory.path().join(name), reader(PolicyMode::Off)).unwrap();
        let mut rig = Self { directory, watcher, now: Instant::now(), table: Table::default(), notices: Vec::new() };
        rig.apply(events);
        rig
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn write(&mut self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
        self.ticks(3);
    }

    fn replace(&self, name: &str, text: &str) {
        fs::write(self.path(".new"), text).unwrap();
        fs::rename(self.path(".new"), self.path(name)).unwrap();
    }

    fn ticks(&mut self, count: u32) {
        for _ in 0..count {
            thread::sleep(STAMP_RESOLUTION);
            self.now += TICK;
            self.watcher.next_listing = self.now;
            let events = self.watcher.tick(self.now);
            self.apply(events);
        }
    }

    fn apply(&mut self, events: Vec<Event>) {
        for event in events {
            let Event::Services(event) = event else { panic!("{event:?} is not for the Services") };
            self.table.apply(event);
        }
        self.notices.extend(self.table.take_changes().unwrap().notices.iter().map(ToString::to_string));
    }

    /// Lists each Service with its endpoints, as `web=10.0.0.1`.
    fn served(&self) -> String {
        let describe = |port: &crate::model::ServicePort| {
            let endpoints = port.endpoints.iter().map(|endpoint| endpoint.address.ip().to_string());
            format!("{}={}", port.key.service.name, endpoints.collect::<String>())
        };
        let mut ports: Vec<_> = self.table.ports().map(|port| describe(port)).collect();
        ports.sort();
        ports.join(" ")
    }
}

#[test]
fn every_form_of_a_file_gives_the_same_objects() {
    let service = service("web", "10.96.0.1");
    let slice = slice("web", "10.0.0.1");
    let list = json!({"apiVersion": "v1", "kind": "List", "items": [service, slice]});
    let typed = |kind: &str, item: &Value| {
        let mut item = item.clone();
        item.as_object_mut().unwrap().retain(|key, _| key != "kind" && key != "apiVersion");
        json!({"kind": kind, "items": [item]})
    };
    let other = self::service("other", "10.96.0.2");
    let mut knative = other.clone();
    knative["apiVersion"] = "serving.knative.dev/v1".into();
    let others = [
        knative,
        json!({"kind": "ConfigMap", "data": {"text": "one\n---\nkind: Service\n"}}),
        json!({"apiVersion": "example.com/v1", "kind": "Basket", "items": ["text", other]}),
        json!({"apiVersion": "apps/v1", "kind": "Deployment"}),
        json!({"kind": "ServiceList"}),
        json!({"kind": "PodList", "items": [{"metadata": {"name": "pod"}}]}),
    ];
    let anchors = "kind: List\nitems:\n\
        - {kind: Service, metadata: &meta {name: &name web}, spec: {clusterIP: 10.96.0.1, ports: [{port: 80}]}}\n\
        - kind: EndpointSlice\n  metadata: {<<: *meta, labels: {kubernetes.io/service-name: *name}}\n  \
        addressType: IPv4\n  ports: [{port: 8080}]\n  endpoints: [{addresses: [10.0.0.1], conditions: {ready: yes}}]";
    let plain = web("10.0.0.1");
    for text in [
        format!("%YAML 1.2\n---\n# nothing\n--- # still\nnull\n...\n{plain}---\n\n---"),
        format!("\u{feff}{}", plain.replace('\n', "\r\n").replace("---", "\u{feff}---")),
        to_yaml(&others) + &plain,
        to_yaml(std::slice::from_ref(&list)),
        to_yaml(&[json!({"kind": "List", "items": [list]})]),
        to_yaml(&[typed("ServiceList", &service), typed("EndpointSliceList", &slice)]),
        format!("{list:#}"),
        format!("[{service}, {slice}]"),
        format!("# from jq\n{service:#}\n{slice}"),
        format!("--- {service} # comment\n---\n{slice}\n"),
        format!("\u{feff}{service}\r\n\u{feff}{slice}\r\n"),
        format!(
            "\u{feff}# one\n{}\u{feff}# two\n{}",
            to_yaml(std::slice::from_ref(&service)),
            &to_yaml(std::slice::from_ref(&slice))[4..]
        ),
        format!("# saved on an old Mac\n{plain}").replace('\n', "\r"),
        format!("{service}\n{}", &to_yaml(std::slice::from_ref(&slice))[4..]),
        plain.replace("apiVersion", "\"apiVersion\"").replace("80\n", "80.0\n"),
        anchors.into(),
    ] {
        let rig = Rig::new("a.yaml", &text);
        assert_eq!(rig.served(), "web=10.0.0.1", "{text}");
        assert!(rig.notices.is_empty() && rig.watcher.warnings.is_empty(), "{text}");
    }
}

#[test]
fn names_that_are_not_valid_text_are_refused_and_not_merged() {
    let latin_1 = |text: String| text.chars().map(|c| c as u8).collect::<Vec<_>>();
    let mut rig = Rig::new("a.yaml", latin_1(format!("# caf\u{e9}\n{}", web("10.0.0.1"))));
    assert_eq!(rig.served(), "web=10.0.0.1");
    let twins = to_yaml(&[service("caf\u{e9}", "10.96.0.1"), service("caf\u{e8}", "10.96.0.2")]);
    fs::write(rig.path("a.yaml"), latin_1(twins)).unwrap();
    rig.ticks(3);
    assert_eq!(rig.served(), "web=10.0.0.1");
    let error = rig.watcher.logged_error.unwrap();
    assert!(error.contains("a.yaml:5: the name \"caf\u{fffd}\" of this Service") && error.contains("UTF-8"), "{error}");
}

#[test]
fn a_broken_or_missing_file_changes_nothing() {
    let mut rig = Rig::new("a.yaml", web("10.0.0.1"));
    rig.write("a.yaml", &format!("{}  spec: [", web("10.0.0.2")));
    assert!(rig.watcher.logged_error.as_ref().is_some_and(|error| error.contains("a.yaml:")));
    fs::remove_file(rig.path("a.yaml")).unwrap();
    rig.ticks(10);
    assert_eq!(rig.served(), "web=10.0.0.1");
    rig.write("a.yaml", &web("10.0.0.3"));
    assert_eq!((rig.served().as_str(), &rig.watcher.logged_error), ("web=10.0.0.3", &None));
}

#[test]
fn an_invalid_service_keeps_its_last_good_version_and_harms_no_other() {
    let mut bad = service("bad", "10.96.0.2");
    let mut rig = Rig::new("a.yaml", to_yaml(&[bad.clone()]));
    bad["spec"]["ports"][0]["port"] = "http".into();
    // The second edit moves the invalid Service, which is no reason to report it again.
    for (comment, pod) in [("", "10.0.0.1"), ("# moved\n", "10.0.0.2")] {
        rig.write("a.yaml", &format!("{comment}{}{}", to_yaml(&[bad.clone()]), web(pod)));
        assert_eq!(rig.served(), format!("bad= web={pod}"));
    }
    let [notice] = &rig.notices[..] else { panic!("{:?}", rig.notices) };
    assert!(notice.contains("default/bad") && notice.contains("spec.ports[0].port") && notice.contains("a.yaml:2"));
}

#[test]
fn a_mistake_is_reported_with_its_place_and_takes_nothing_down() {
    let good = web("10.0.0.1");
    for (right, wrong, said) in [
        ("port: 80\n", "port: 80800\n", "spec.ports[0].port is 80800"),
        ("port: 80\n", "port: 80800.0\n", "spec.ports[0].port is 80800"),
        ("port: 80\n", "port: 80.5\n", "spec.ports[0].port: invalid value: floating point `80.5`"),
        ("port: 8080", "port: 8080.5", "ports[0].port: invalid value: floating point `8080.5`"),
        ("port: 80\n", "{port: 80, protocol: tcp}\n", "write TCP or UDP"),
        ("port: 80\n", "{port: 80, nodePort: 300800}\n", "nodePort is 300800"),
        ("  ports:", "  port:", "no spec.ports"),
        ("port: 8080", "port: 80850", "ports[0].port is 80850"),
        ("port: 8080", "prot: 8080", "has a `port`"),
        ("endpoints:", "endpoint:", "no `endpoints`"),
        ("10.0.0.1", "10.0.0.256", "10.0.0.256"),
        ("addresses:", "address:", "`addresses`"),
        ("service-name", "servicename", "needs the label"),
        ("metadata:", "metdata:", "metadata.name"),
    ] {
        let mut rig = Rig::new("a.yaml", &good);
        assert!(good.contains(right), "{right}");
        rig.write("a.yaml", &(good.replace(right, wrong) + &to_yaml(&[service("db", "10.96.0.2")])));
        assert_eq!(rig.served(), "db= web=10.0.0.1", "{wrong}");
        let messages: Vec<_> = rig.watcher.warnings.iter().map(Warning::to_string).chain(rig.notices.clone()).collect();
        assert!(messages.iter().any(|line| line.contains(said) && line.contains("a.yaml:")), "{wrong}: {messages:?}");
        rig.write("a.yaml", "# none");
        assert_eq!(rig.served(), "", "{wrong}");
    }
}

#[test]
fn a_save_in_place_applies_only_when_it_is_complete() {
    let mut rig = Rig::new("a.yaml", web("10.0.0.1"));
    let mut file = fs::File::create(rig.path("a.yaml")).unwrap();
    for part in [String::new(), to_yaml(&[service("web", "10.96.0.1")]), to_yaml(&[slice("web", "10.0.0.2")])] {
        file.write_all(part.as_bytes()).unwrap();
        rig.ticks(10);
        assert_eq!(rig.served(), "web=10.0.0.1");
    }
    rig.now += WRITER_TIMEOUT;
    rig.ticks(1);
    assert_eq!(rig.served(), "web=10.0.0.2");
}

#[test]
fn a_file_cut_to_nothing_keeps_its_objects() {
    let mut rig = Rig::new("a.yaml", web("10.0.0.1"));
    rig.write("a.yaml", "");
    assert_eq!((rig.served().as_str(), rig.watcher.warnings.len()), ("web=10.0.0.1", 1));
    rig.replace("a.yaml", "[");
    rig.ticks(3);
    rig.write("a.yaml", "");
    assert_eq!(rig.served(), "web=10.0.0.1");
    rig.write("a.yaml", "# no Services\n");
    assert_eq!((rig.served().as_str(), rig.watcher.warnings.len()), ("", 0));
}

#[test]
fn a_file_that_never_stops_changing_is_still_read() {
    let mut rig = Rig::new("a.yaml", "");
    for _ in 0..7 {
        rig.replace("a.yaml", &web("10.0.0.1"));
        rig.ticks(1);
    }
    assert_eq!(rig.served(), "web=10.0.0.1");
}

#[test]
fn a_directory_is_the_sum_of_its_manifests() {
    let mut rig = Rig::new("", web("10.0.0.1"));
    fs::create_dir(rig.path("sub.yaml")).unwrap();
    symlink("nowhere", rig.path("link.yaml")).unwrap();
    for name in [".a.yaml.swp", ".#a.yaml", "#a.yaml#", "a.yaml~", "a.yaml.bak", "README.md", "sub.yaml/c.yaml"] {
        fs::write(rig.path(name), "[").unwrap();
    }
    rig.write("b.JSON", &format!("{}{}", service("db", "10.96.0.2"), slice("web", "10.0.0.2")));
    assert_eq!(rig.served(), "db= web=10.0.0.2");
    assert!(rig.watcher.warnings.iter().any(|warning| matches!(warning, Warning::Redefined { .. })));

    // Moving objects to a file that turns out broken must not lose them.
    fs::remove_file(rig.path("b.JSON")).unwrap();
    rig.write("c.yml", "[");
    assert_eq!(rig.served(), "db= web=10.0.0.2");
    rig.write("c.yml", "");
    assert_eq!(rig.served(), "web=10.0.0.1");
}

#[test]
fn follows_a_config_maps_swap_of_links() {
    for watched in ["", "a.yaml"] {
        let mut rig = Rig::new(watched, "");
        fs::remove_file(rig.path("a.yaml")).unwrap();
        symlink("..data/a.yaml", rig.path("a.yaml")).unwrap();
        for pod in ["10.0.0.1", "10.0.0.2"] {
            fs::create_dir(rig.path(&format!("..{pod}"))).unwrap();
            fs::write(rig.path(&format!("..{pod}/a.yaml")), web(pod)).unwrap();
            symlink(format!("..{pod}"), rig.path("..data_tmp")).unwrap();
            fs::rename(rig.path("..data_tmp"), rig.path("..data")).unwrap();
            rig.ticks(2);
            assert_eq!(rig.served(), format!("web={pod}"));
        }
    }
}

#[test]
fn takes_only_this_nodes_object() {
    let node = |name, zone| {
        let labels = json!({"topology.kubernetes.io/zone": zone});
        json!({"kind": "Node", "metadata": {"name": name, "labels": labels}})
    };
    let mut rig = Rig::new("a.yaml", to_yaml(&[node("node1", json!("a")), node("node2", json!("b"))]));
    assert_eq!(rig.table.node().zone.as_deref(), Some("a"));
    rig.write("a.yaml", &to_yaml(&[node("node1", json!([]))]));
    assert_eq!((rig.table.node().zone.as_deref(), rig.watcher.warnings.len()), (Some("a"), 1));
    rig.write("a.yaml", "# gone");
    assert_eq!(rig.table.node(), &Node::default());
}

#[tokio::test]
async fn sends_edits_until_the_receiver_is_dropped() {
    let rig = Rig::new("a.yaml", "");
    let (sender, mut events) = tokio::sync::mpsc::channel(1);
    let alive = sender.downgrade();
    watch(rig.path("a.yaml"), "node1".into(), PolicyMode::Off, sender).unwrap();
    rig.replace("a.yaml", &web("10.0.0.1"));
    let story = async move {
        let has_service =
            |event: &Event| matches!(event, Event::Services(services::Event::Services(list)) if list.len() == 1);
        while !matches!(events.recv().await.unwrap(), Event::Together(edit) if edit.iter().any(has_service)) {}
        drop(events);
        while alive.strong_count() > 0 {
            tokio::time::sleep(TICK / 10).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), story).await.expect("the edit arrives and the thread ends");
}

#[test]
fn all_files_share_one_budget_and_an_edit_beyond_it_changes_nothing() {
    let mut rig = Rig::new("", web("10.0.0.1") + &bounds::repeating(1));
    rig.write("b.yaml", &bounds::repeating(2));
    // A file's earlier version does not count against its next.
    rig.write("b.yaml", &bounds::repeating(3));
    assert_eq!(rig.watcher.logged_error, None);

    rig.write("c.yaml", &(web("10.0.0.2") + &bounds::repeating(4)));
    assert!(rig.watcher.logged_error.as_ref().unwrap().contains("the aliases of all manifests"));
    assert_eq!(rig.served(), "web=10.0.0.1");
    assert!(Watcher::start(rig.path(""), reader(PolicyMode::Off)).is_err());

    fs::remove_file(rig.path("b.yaml")).unwrap();
    rig.ticks(3);
    assert_eq!(rig.served(), "web=10.0.0.2");
}

#[test]
fn warnings_beyond_the_first_thousand_are_counted() {
    let rig = Rig::new("", "---\nkind: Endpoints\n".repeat(1005));
    assert_eq!(rig.watcher.warnings.len(), 1001);
    assert!(rig.watcher.warnings.contains(&Warning::More(5)));
    assert!(rig.watcher.warnings.iter().any(|warning| warning.to_string().contains("a.yaml:2: ")));
}
