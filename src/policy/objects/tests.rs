//! Tests of what objects mean, and of what becomes of bad ones.

use std::sync::Arc;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::reading::Flaw;
use super::*;
use crate::model::{Host, Protocol};
use crate::policy::labels::{Labels, Operator, Requirement, Selector};
use crate::policy::network_policy::{Direction, NetworkPolicy, Peer, PortMatch, Ports, Rule};
use crate::policy::pod::{NamedPort, Pod};
use crate::policy::table::{MissingNamespaces, Table};
use crate::policy::verdict::{Connection, Verdict};
use crate::services::objects::name_of;
use crate::services::tests::any_json;
use crate::services::{Entry, Invalid};

fn entry<O: PolicyInput>(object: &Value) -> Entry<Reading<O::Compact>> {
    let read = serde_path_to_error::deserialize::<_, O>(object).map_err(Into::into).and_then(|o| o.read("node1"));
    read.unwrap_or_else(|cause| O::invalid(object, "node1", Invalid { cause, location: None }))
}

fn reading<O: PolicyInput>(object: &Value) -> Reading<O::Compact> {
    let Entry::Present(reading) = entry::<O>(object) else { panic!("{object} gives nothing") };
    reading
}

fn policy_object(spec: Value) -> Value {
    json!({"metadata": {"name": "p", "namespace": "shop"}, "spec": spec})
}

fn policy(spec: Value) -> Reading<Arc<NetworkPolicy>> {
    reading::<PolicyObject>(&policy_object(spec))
}

/// The one rule of a policy, and what is said of its unusable parts.
fn rule(rule: Value) -> (Rule, Vec<String>) {
    let Reading { value, flaw } = policy(json!({"ingress": [rule]}));
    let notices = match flaw.map(|flaw| *flaw) {
        None => Vec::new(),
        Some(Flaw::Parts(parts)) => parts.iter().map(ToString::to_string).collect(),
        Some(Flaw::Invalid(invalid)) => panic!("{invalid}"),
    };
    (value.ingress.as_ref().unwrap()[0].clone(), notices)
}

fn requirement(key: &str, operator: Operator) -> Requirement {
    Requirement { key: key.into(), operator }
}

fn is(key: &str, value: &str) -> Requirement {
    requirement(key, Operator::In([value.into()].into()))
}

/// The numbers of rules for ingress and for egress.
fn rule_counts(policy: &NetworkPolicy) -> [Option<usize>; 2] {
    [Direction::Ingress, Direction::Egress].map(|direction| policy.rules(direction).map(<[_]>::len))
}

#[test]
fn policy_types_have_the_api_servers_defaults() {
    for (spec, counts) in [
        (json!(null), [Some(0), None]),
        (json!({"ingress": null, "egress": [], "policyTypes": []}), [Some(0), None]),
        (json!({"egress": [{}]}), [Some(0), Some(1)]),
        (json!({"policyTypes": ["Egress"], "ingress": [{"from": [{}]}]}), [None, Some(0)]),
        (json!({"policyTypes": ["Ingress"], "ingress": [{}], "egress": [{}]}), [Some(1), None]),
    ] {
        let Reading { value, flaw } = policy(spec.clone());
        assert_eq!((rule_counts(&value), &value.pod_selector, flaw), (counts, &Selector::default(), None), "{spec}");
    }
}

#[test]
fn a_missing_or_empty_list_matches_everything() {
    for json in [json!({}), json!({"from": null, "ports": null}), json!({"from": [], "ports": []})] {
        assert_eq!(rule(json), (Rule { peers: None, ports: None }, Vec::new()));
    }
}

#[test]
fn peers_of_every_form_are_read() {
    let (rule, notices) = rule(json!({"from": [
        {"podSelector": {}, "namespaceSelector": null},
        {"namespaceSelector": {"matchLabels": {"example.com/a": "b", "empty": null}}, "laterField": 1},
        {"namespaceSelector": {}, "podSelector": {"matchExpressions": [
            {"key": "a", "operator": "NotIn", "values": ["b"]},
            {"key": "c", "operator": "Exists", "values": null},
            {"key": "d", "operator": "DoesNotExist"},
        ]}},
        {"ipBlock": {"cidr": "010.1.2.3/08", "except": ["::ffff:10.9.9.9/112"]}},
        {"ipBlock": {"cidr": "fd00::1/64", "except": null}},
    ]}));
    let expressions = [
        requirement("a", Operator::NotIn(["b".into()].into())),
        requirement("c", Operator::Exists),
        requirement("d", Operator::DoesNotExist),
    ];
    let all = Selector::default;
    let expected = [
        Peer::Pods { namespaces: None, pods: all() },
        Peer::Pods { namespaces: Some(Selector([is("empty", ""), is("example.com/a", "b")].into())), pods: all() },
        Peer::Pods { namespaces: Some(all()), pods: Selector(expressions.into()) },
        Peer::IpBlock { cidr: "10.0.0.0/8".parse().unwrap(), except: ["10.9.0.0/16".parse().unwrap()].into() },
        Peer::IpBlock { cidr: "fd00::/64".parse().unwrap(), except: [].into() },
    ];
    assert_eq!((rule.peers, notices), (Some(expected.into()), Vec::new()));
}

#[test]
fn ports_of_every_form_are_read_and_sctp_matches_nothing() {
    let (read, _) = rule(json!({"ports": [
        {"port": 80.0}, {"protocol": "UDP"}, {"port": "dns", "protocol": "UDP"}, {"port": 1, "endPort": 9},
    ]}));
    let expected = [
        (Protocol::Tcp, Ports::Numbers(80..=80)),
        (Protocol::Udp, Ports::Numbers(0..=65_535)),
        (Protocol::Udp, Ports::Named("dns".into())),
        (Protocol::Tcp, Ports::Numbers(1..=9)),
    ];
    assert_eq!(read.ports, Some(expected.map(|(protocol, ports)| PortMatch { protocol, ports }).into()));
    let (read, notices) = rule(json!({"ports": [{"protocol": "SCTP", "port": 80}]}));
    assert_eq!((read.ports, notices), (Some([].into()), Vec::new()));
}

#[test]
fn an_unusable_entry_allows_nothing_and_is_named() {
    let expression = |expression| json!({"podSelector": {"matchExpressions": [expression]}});
    for (list, entry, said) in [
        ("from", json!({"serviceAccountSelector": {}}), "it has no podSelector"),
        ("from", json!({"ipBlock": {"cidr": "0.0.0.0/0"}, "podSelector": {}}), "both an ipBlock and a selector"),
        ("from", json!({"ipBlock": {"cidr": "10.0.0.1"}}), "\"10.0.0.1\" is not a CIDR"),
        ("from", json!({"ipBlock": {"cidr": "10.0.0.0/8", "except": ["\n"]}}), "\"\\n\" is not a CIDR"),
        ("from", json!({"ipBlock": {"cidr": "10.0.0.0/8", "except": ["11.0.0.0/9"]}}), "is not inside"),
        ("from", expression(json!({"key": "a", "operator": "notin", "values": ["b"]})), "\"notin\" is not known"),
        ("from", expression(json!({"key": "a", "operator": "NotIn"})), "don't suit"),
        ("from", expression(json!({"key": "a", "operator": "Exists", "values": ["b"]})), "don't suit"),
        ("from", expression(json!({"key": "a ", "operator": "DoesNotExist"})), "is not the key"),
        ("from", expression(json!({"key": "a", "operator": "NotIn", "values": ["b,c"]})), "is not the value"),
        ("ports", json!({"protocol": "tcp"}), "its protocol is \"tcp\""),
        ("ports", json!({"port": 0}), "its port is 0"),
        ("ports", json!({"port": 65_616}), "its port is 65616"),
        ("ports", json!({"port": "80"}), "a number without quotes"),
        ("ports", json!({"port": 9, "endPort": 8}), "its endPort is 8"),
        ("ports", json!({"port": "http", "endPort": 90}), "its endPort is 90"),
        ("ports", json!({"endPort": 90}), "its endPort is 90"),
    ] {
        let (rule, notices) = rule(json!({list: [entry]}));
        assert!(rule.peers == Some([].into()) || rule.ports == Some([].into()), "{entry}");
        let [notice] = &notices[..] else { panic!("{entry}: {notices:?}") };
        assert!(notice.starts_with(&format!("spec.ingress[0].{list}[0] allows nothing: ")), "{notice}");
        assert!(notice.contains(said), "{notice}");
    }
}

#[test]
fn a_stand_in_isolates_all_that_may_have_been_meant() {
    let web = json!({"matchLabels": {"app": "web"}});
    let (ingress, egress, both) = ([Some(0), None], [None, Some(0)], [Some(0), Some(0)]);
    for (spec, selects_web, counts) in [
        (json!({"podSelector": web, "ingress": "all"}), true, ingress),
        (json!({"podSelector": web, "egress": {}}), true, both),
        (json!({"podSelector": web, "egress": 1, "policyTypes": ["Egress"]}), true, egress),
        (json!({"podSelector": web, "ingress": [{}], "policyTypes": ["ingress"]}), true, both),
        (json!({"podSelector": web, "ingress": 1, "egres": [{}]}), true, both),
        (json!({"podSelector": {"matchLabels": {"app": "web", "v": 1, "a b": "c"}}, "ingress": [{}]}), true, ingress),
        (json!({"podSelector": {"matchExpressions": [{"key": "a", "operator": "Gt"}]}}), false, ingress),
        (json!("text"), false, both),
    ] {
        let reading = policy(spec.clone());
        let selector = Selector(selects_web.then(|| is("app", "web")).into_iter().collect());
        assert!(reading.is_invalid(), "{spec}");
        assert_eq!((&reading.value.pod_selector, rule_counts(&reading.value)), (&selector, counts), "{spec}");
    }
}

fn full_policy() -> Value {
    let selector = json!({"matchLabels": {}, "matchExpressions": [{"key": "a", "operator": "In", "values": ["b"]}]});
    let peers = json!([
        {"podSelector": selector, "namespaceSelector": selector},
        {"ipBlock": {"cidr": "10.0.0.0/8", "except": ["10.1.0.0/16"]}},
    ]);
    let ports = json!([{"protocol": "TCP", "port": 1, "endPort": 2}]);
    policy_object(json!({
        "podSelector": selector, "policyTypes": ["Ingress", "Egress"],
        "ingress": [{"from": peers, "ports": ports}], "egress": [{"to": peers, "ports": ports}],
    }))
}

#[test]
fn every_misspelt_key_is_refused() {
    let text = full_policy().to_string();
    assert_eq!(check_policy_keys(&full_policy()), Ok(()));
    for (at, _) in text.match_indices("\":") {
        let misspelt = format!("{}x{}", &text[..at], &text[at..]);
        let cause = check_policy_keys(&serde_json::from_str::<Value>(&misspelt).unwrap()).unwrap_err().to_string();
        assert!(cause.contains("x\" is not a known field"), "{cause}");
    }
    for rule in [json!({"to": []}), json!([]), json!(null), json!({"from": {}}), json!({"from": [{"podSelector": []}]})]
    {
        assert!(check_policy_keys(&policy_object(json!({"ingress": [rule]}))).is_err(), "{rule}");
    }
}

fn full_pod() -> Value {
    let port = |name, protocol| json!({"name": name, "protocol": protocol, "containerPort": 53});
    json!({
        "metadata": {
            "name": "web", "namespace": "shop", "labels": {"app": "web"}, "annotations": {"unread": 1},
            "creationTimestamp": "1970-01-01T00:01:00Z", "deletionTimestamp": "2030-01-01T00:00:00Z",
        },
        "spec": {
            "nodeName": "node1", "hostNetwork": true,
            "containers": [{"ports": [port("dns", "UDP"), port("", "TCP"), port("sctp", "SCTP")]}, {"ports": null}],
            "initContainers": [
                {"ports": [port("init", "TCP")]},
                {"restartPolicy": "Always", "ports": [{"name": "sidecar", "containerPort": 53}]},
            ],
        },
        "status": {"phase": "Running", "podIP": "10.0.0.9", "podIPs": [{"ip": "10.0.0.1"}, {"ip": "fd00::1"}]},
    })
}

#[test]
fn a_pod_is_read_until_it_has_finished() {
    let mut object = full_pod();
    let named = |name: &str, protocol| NamedPort { name: name.into(), protocol, port: 53 };
    let expected = Pod {
        name: name_of(&object),
        labels: Labels::new([("app", "web")]),
        ips: ["10.0.0.1", "fd00::1"].map(|ip| ip.parse().unwrap()).into(),
        is_local: true,
        has_host_network: true,
        is_terminating: true,
        created: 60,
        named_ports: [named("dns", Protocol::Udp), named("sidecar", Protocol::Tcp)].into(),
    };
    assert_eq!(reading::<PodObject>(&object), Reading::flawless(expected.into()));

    object["status"]["podIPs"] = json!([]);
    object["spec"] = json!({"nodeName": "node2"});
    let pod = reading::<PodObject>(&object).value;
    assert_eq!((pod.ips[0].to_string().as_str(), pod.is_local, pod.has_host_network), ("10.0.0.9", false, false));
    for phase in ["Succeeded", "Failed"] {
        object["status"]["phase"] = phase.into();
        assert_eq!(entry::<PodObject>(&object), Entry::Absent);
    }
}

#[test]
fn an_invalid_pod_keeps_the_addresses_and_labels_that_can_be_read() {
    let object = json!({"metadata": {"labels": {"v": 1}}, "status": {"podIPs": ["10.0.0.1", {"ip": "?"}]}});
    let pod = reading::<PodObject>(&object);
    assert!(pod.is_invalid());
    assert_eq!((pod.value.labels.get("v"), pod.value.ips.len()), (Some("1"), 1));
}

#[test]
fn the_last_good_version_beats_a_stand_in_and_each_flaw_is_reported_once() {
    let (mut intake, mut table) = (Intake::default(), Table::new(MissingNamespaces::HaveNoLabels));
    let pod = json!({"metadata": {"namespace": "shop", "name": "web"}, "status": {"podIP": "10.0.0.1"}});
    intake.apply(Report::Pods(Update::All(vec![(name_of(&pod), entry::<PodObject>(&pod))])), &mut table);
    let mut snapshot = table.take_changes().unwrap().0;
    // Lists the policy, if there is one. Returns whether an outsider gets in, and what is logged.
    let mut step = |spec: Option<Value>| {
        let list = spec.map(policy_object).map(|object| (name_of(&object), entry::<PolicyObject>(&object)));
        let notices = intake.apply(Report::Policies(Update::All(list.into_iter().collect())), &mut table);
        if let Some((changed, _)) = table.take_changes() {
            snapshot = changed;
        }
        let [client, endpoint] =
            ["192.0.2.1", "10.0.0.1"].map(|ip| snapshot.party(ip.parse().unwrap(), &Host::default()));
        let verdict = snapshot.verdict(&Connection { client, endpoint, protocol: Protocol::Tcp, port: 80 });
        (verdict == Verdict::Allowed, notices.iter().map(|notice| format!("{notice}\n")).collect::<String>())
    };
    let bad = || Some(json!({"policyTypes": ["Inbound"], "ingress": [{}]}));
    let invalid = "NetworkPolicy shop/p is invalid: spec.policyTypes has \"Inbound\"; write Ingress or Egress; \
                   until that is fixed,";
    let isolating =
        format!("{invalid} it allows nothing, and isolates every pod of its namespace for ingress and egress\n");
    assert_eq!(step(bad()), (false, isolating.clone()));
    assert_eq!(step(bad()), (false, String::new()));
    let partly_usable = || Some(json!({"ingress": [{"ports": [{"port": 0}, {"port": 80}]}]}));
    let part = "NetworkPolicy shop/p: spec.ingress[0].ports[0] allows nothing: its port is 0; use 1 to 65535\n";
    assert_eq!(step(partly_usable()), (true, part.into()));
    assert_eq!(step(partly_usable()), (true, String::new()));
    assert_eq!(step(bad()), (true, format!("{invalid} its last good version stays in force\n")));
    assert_eq!(step(bad()), (true, String::new()));
    assert_eq!(step(None), (true, String::new()));
    assert_eq!(step(bad()), (false, isolating));
}

/// The JSON pointer of every value in `value`.
fn pointers(value: &Value, prefix: &str) -> Vec<String> {
    let children: Vec<_> = match value {
        Value::Object(fields) => fields.iter().map(|(key, child)| (key.clone(), child)).collect(),
        Value::Array(items) => items.iter().enumerate().map(|(index, child)| (index.to_string(), child)).collect(),
        _ => Vec::new(),
    };
    let below = children.into_iter().flat_map(|(key, child)| pointers(child, &format!("{prefix}/{key}")));
    below.chain([prefix.into()]).collect()
}

/// `object` with any JSON in the place of one of its values, or of the whole.
fn damaged(object: Value) -> impl Strategy<Value = Value> {
    const WORDS: &[&str] = &["", "\n\u{1b}", "Egress", "NotIn", "::ffff:0.0.0.0/9", "0.0.0.0/0", "ip", "key", "port"];
    (prop::sample::select(pointers(&object, "")), any_json(WORDS)).prop_map(move |(pointer, junk)| {
        let mut object = object.clone();
        *object.pointer_mut(&pointer).unwrap() = junk;
        object
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(12),
        failure_persistence: None,
        ..ProptestConfig::with_cases(2000)
    })]

    #[test]
    fn a_damaged_policy_still_isolates_and_an_invalid_one_allows_nothing(object in damaged(full_policy())) {
        let reading = reading::<PolicyObject>(&object);
        let counts = rule_counts(&reading.value);
        prop_assert!(counts.iter().any(Option::is_some));
        prop_assert!(!reading.is_invalid() || counts.iter().flatten().all(|count| *count == 0));
        let mut said = check_policy_keys(&object).err().map(|cause| cause.to_string()).unwrap_or_default();
        let report = Report::Policies(Update::One(name_of(&object), Entry::Present(reading)));
        let notices = Intake::default().apply(report, &mut Table::new(MissingNamespaces::HaveNoLabels));
        said.extend(notices.iter().map(ToString::to_string));
        prop_assert!(!said.contains(char::is_control), "{said:?}");
    }

    #[test]
    fn a_damaged_pod_or_namespace_gives_a_value(object in damaged(full_pod())) {
        prop_assert!(matches!(entry::<PodObject>(&object), Entry::Present(_)));
        prop_assert!(matches!(entry::<NamespaceObject>(&object), Entry::Present(_)));
    }
}
