use serde_json::json;

use super::*;
use crate::model::TrafficPolicy::{Cluster, Local};
use crate::model::{Family, HealthCheck, ObjectName};
use crate::services::endpoints::count_ready_pods;
use crate::services::{Entry, InvalidCause};

#[test]
fn conditions_and_hints_decide_the_sets() {
    let here = |more| merged(json!({"nodeName": "here"}), more);
    let plain = || json!({});
    let unready = || json!({"conditions": {"ready": false}});
    let draining = || json!({"conditions": {"ready": false, "terminating": true}});
    let stopped = || json!({"conditions": {"ready": false, "serving": false, "terminating": true}});
    let zone = |name| json!({"hints": {"forZones": [{"name": name}]}});
    let both = |z, n| merged(zone(z), json!({"hints": {"forNodes": [{"name": n}]}}));
    let cases = [
        ("null conditions are ready", vec![json!({"conditions": null}), here(plain())], "1 2", "2"),
        ("unready is no fallback", vec![here(unready()), stopped()], "", ""),
        ("draining serves last", vec![draining(), here(draining()), stopped()], "1 2", "2"),
        ("local falls back alone", vec![plain(), here(draining())], "1", "2"),
        ("zone hints", vec![zone("east"), here(zone("west"))], "1", "2"),
        ("one hint missing", vec![zone("east"), zone("west"), plain()], "1 2 3", ""),
        ("unready needs no hint", vec![zone("east"), zone("west"), unready()], "1", ""),
        ("no hint for this zone", vec![zone("north"), zone("west")], "1 2", ""),
        ("node before zone", vec![both("east", "there"), both("west", "here")], "2", ""),
        ("zone if no node fits", vec![both("east", "there"), both("west", "there")], "1", ""),
        ("fallback ignores hints", vec![merged(draining(), zone("east")), merged(draining(), zone("west"))], "1 2", ""),
    ];
    for (what, endpoints, cluster, local) in cases {
        let endpoints: Vec<_> = endpoints.into_iter().zip(1..).map(|(more, n)| pod(n, more)).collect();
        let port = only_port([service("web", json!({})), slice("a", json!({"endpoints": endpoints}))]);
        assert_eq!((members(&port, Cluster).as_str(), members(&port, Local).as_str()), (cluster, local), "{what}");
    }
}

#[test]
fn of_two_copies_the_one_that_is_not_terminating_stays() {
    let old = pod(1, json!({"nodeName": "here", "conditions": {"ready": false, "terminating": true}}));
    for names in [["a", "b"], ["b", "a"]] {
        let port = only_port([
            service("web", json!({})),
            slice(names[0], json!({"endpoints": [old]})),
            slice(names[1], json!({"endpoints": [pod(1, json!({}))]})),
        ]);
        assert_eq!(port.endpoints.len(), 1);
        assert!(port.endpoints[0].ready && !port.endpoints[0].local);
    }
}

#[test]
fn slice_ports_match_by_name_and_protocol() {
    let with = |name, n, port| slice(name, json!({"ports": [port], "endpoints": [pod(n, json!({}))]}));
    let port = only_port([
        service("web", json!({"spec": {"ports": [{"name": "http", "port": 80}]}})),
        with("a", 1, json!({"name": "http", "port": 81})),
        with("b", 2, json!({"name": "http", "port": 82})),
        with("c", 3, json!({"name": "http", "port": 83, "protocol": "UDP"})),
        with("d", 4, json!({"name": "other", "port": 84})),
        with("e", 5, json!({"name": "http"})),
        with("f", 6, json!({"name": "http", "port": 0})),
    ]);
    assert_eq!(members(&port, Cluster), "1:81 2:82");
}

#[test]
fn the_health_check_counts_local_ready_pods_once() {
    let ports = json!([{"name": "a", "port": 1}, {"name": "b", "port": 2}]);
    let draining = json!({"nodeName": "here", "conditions": {"ready": false, "terminating": true}});
    let endpoints = [pod(1, json!({"nodeName": "here"})), pod(2, draining), pod(3, json!({}))];
    let spec = json!({"ports": ports, "externalTrafficPolicy": "Local", "healthCheckNodePort": 32000});
    let events = [service("web", json!({"spec": spec})), slice("a", json!({"ports": ports, "endpoints": endpoints}))];
    let checks = changes(&mut empty_table(), events).health_checks;
    assert_eq!(checks[0].1, Some(HealthCheck { node_port: 32000, families: vec![Family::V4], local_endpoints: 1 }));
}

#[test]
fn a_dual_stack_pod_counts_once() {
    let events = [
        service("web", json!({"spec": {"clusterIPs": ["10.96.0.10", "fd96::a"]}})),
        slice("a", json!({"endpoints": [pod(1, json!({})), pod(2, json!({}))]})),
        slice("b", json!({"addressType": "IPv6", "endpoints": [{"addresses": ["fd00::1"]}]})),
    ];
    let ports = changes(&mut empty_table(), events).ports;
    assert_eq!(count_ready_pods(ports.iter().map(Arc::as_ref), |_| true), 2);
}

#[test]
fn what_cannot_be_served_is_reported_once_and_spoils_nothing() {
    let events = || {
        let ports = json!([{"port": 80}, {"name": "s", "port": 81, "protocol": "SCTP"}]);
        let annotations = json!({"kube-splice/balance": "fastest", "kube-splice/drain-timeout": "soon"});
        [
            service(
                "web",
                json!({"metadata": {"annotations": annotations}, "spec": {"ports": ports, "externalIPs": ["fd00::1"]}}),
            ),
            service("bad", json!({"spec": {"clusterIP": "10.96.0.x\n"}})),
            slice("a", json!({"endpoints": [pod(1, json!({})), {"addresses": ["fd00::2"]}]})),
            slice("b", json!({"addressType": "FQDN", "endpoints": [{"addresses": ["db.example"]}]})),
        ]
    };
    let mut table = empty_table();
    let first = changes(&mut table, events());
    assert_eq!(members(&first.ports[0], Cluster), "1");
    for cause in ["SCTP", "fastest", "soon", "fd00::1", "10.96.0.x\\n", "fd00::2", "FQDN"] {
        assert_eq!(first.notices.iter().filter(|notice| notice.to_string().contains(cause)).count(), 1, "{cause}");
    }
    let second = changes(&mut table, events());
    assert!(second.notices.is_empty() && second.ports.is_empty(), "{second:?}");
}

#[test]
fn an_invalid_version_leaves_the_last_good_one() {
    let mut table = empty_table();
    changes(&mut table, [service("web", json!({}))]);
    let list = vec![(ObjectName::new("default", "web"), Entry::invalid(InvalidCause::NoPorts))];
    assert!(changes(&mut table, [Event::Services(list)]).removed.is_empty());
    assert_eq!(changes(&mut table, [Event::Services(vec![])]).removed.len(), 1);
}

#[test]
fn nothing_is_published_before_both_lists() {
    let mut table = Table::default();
    table.apply(Event::Services(vec![]));
    table.apply(service("web", json!({})));
    assert!(table.take_changes().is_none());
    assert_eq!(changes(&mut table, [Event::Slices(vec![])]).ports.len(), 1);
}

#[test]
fn ports_times_endpoints_are_bounded() {
    let ports: Vec<_> = (1..=4096).map(|port| json!({"name": format!("p{port}"), "port": port})).collect();
    let pods = |count: u8| {
        slice("a", json!({"ports": ports, "endpoints": Vec::from_iter((1..=count).map(|n| pod(n, json!({}))))}))
    };
    let mut table = empty_table();
    let fits = changes(&mut table, [service("web", json!({"spec": {"ports": ports}})), pods(128)]);
    assert!(fits.notices.is_empty());
    assert!(fits.ports.iter().all(|port| port.endpoints.len() == 128 && port.endpoints[0].address.port() == port.port));
    let cut = changes(&mut table, [pods(129)]);
    assert!(cut.ports.is_empty() && cut.notices[0].to_string().contains("first 128 endpoints"), "{:?}", cut.notices);
}
