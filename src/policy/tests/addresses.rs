//! Who has an address that passes from pod to pod, and the bounds on what is remembered.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use serde_json::{Value, json};

use super::{changed, deleted, host, ip, listed, lists, snapshot_after};
use crate::model::ObjectName;
use crate::policy::event::Event;
use crate::policy::{Affected, Identity, MissingNamespaces, Pod, Snapshot, Table};
use crate::services::{Entry, InvalidCause};

const SHARED: &str = "10.244.0.9";

/// A running Pod that names [`SHARED`], and was made on this day of a month.
fn pod(name: &str, day: u8) -> Value {
    json!({
        "kind": "Pod",
        "metadata": {"namespace": "x", "name": name, "creationTimestamp": format!("2026-01-{day:02}T00:00:00Z")},
        "spec": {"nodeName": "here"},
        "status": {"phase": "Running", "podIP": SHARED, "podIPs": [{"ip": SHARED}]},
    })
}

fn with(object: &Value, [part, field]: [&str; 2], value: impl Into<Value>) -> Value {
    let mut object = object.clone();
    object[part][field] = value.into();
    object
}

fn terminating(pod: &Value) -> Value {
    with(pod, ["metadata", "deletionTimestamp"], "2026-02-01T00:00:00Z")
}

fn table_with(objects: &[&Value]) -> Table {
    let mut table = Table::new(MissingNamespaces::AreStillToCome);
    snapshot_after(&mut table, lists(objects.iter().copied()));
    table
}

fn holder(snapshot: &Snapshot) -> String {
    match snapshot.party(ip(SHARED), &host()).identity {
        Identity::Pod(pod) => pod.name.name.to_string(),
        other => format!("{other:?}"),
    }
}

#[test]
fn the_pod_that_named_an_address_last_has_it_in_each_order_of_events() {
    // A Pod may wait long for a node, so the one that comes second may well be the older.
    for next in [pod("next", 1), pod("next", 3)] {
        let first = pod("first", 2);
        let relabelled = with(&first, ["metadata", "labels"], json!({"late": "change"}));
        let finished = with(&first, ["status", "phase"], "Succeeded");
        let ending = [
            (changed(&relabelled), "first"),
            (changed(&terminating(&first)), "first"),
            (changed(&finished), "Unseen"),
            (deleted(&first), "Unseen"),
        ];
        for arrival in 0..=ending.len() {
            let mut steps = ending[..arrival].to_vec();
            steps.push((changed(&next), "next"));
            steps.extend(ending[arrival..].iter().map(|(event, _)| (event.clone(), "next")));
            steps.push((deleted(&next), "Unseen"));
            let (mut table, mut current) = (table_with(&[&first]), String::new());
            for (step, (event, expected)) in steps.into_iter().enumerate() {
                table.apply(event);
                current = table.take_changes().map_or(current, |(snapshot, _)| holder(&snapshot));
                assert_eq!(current, expected, "step {step}, where the next Pod comes in step {arrival}");
            }
        }
    }
}

#[test]
fn in_a_first_list_a_running_pod_beats_a_terminating_one_and_then_the_younger_wins() {
    for (winner, loser) in [(pod("a", 1), terminating(&pod("b", 2))), (pod("a", 2), pod("b", 1))] {
        assert_eq!(holder(&listed([&winner, &loser])), "a");
        assert_eq!(holder(&listed([&loser, &winner])), "a");
    }
}

#[test]
fn a_later_list_keeps_what_the_order_of_events_has_shown() {
    let (first, next) = (pod("first", 2), pod("next", 1));
    let mut table = table_with(&[&first]);
    assert_eq!(holder(&snapshot_after(&mut table, lists([&next, &first]))), "next");
    let relabelled = with(&first, ["metadata", "labels"], json!({"late": "change"}));
    assert_eq!(holder(&snapshot_after(&mut table, lists([&next, &relabelled]))), "next");
}

#[test]
fn a_pod_that_is_made_again_under_its_name_claims_the_address_anew() {
    let mut table = table_with(&[&pod("web-0", 1)]);
    assert_eq!(holder(&snapshot_after(&mut table, [changed(&pod("other", 2))])), "other");
    assert_eq!(holder(&snapshot_after(&mut table, [changed(&pod("web-0", 3))])), "web-0");
}

#[test]
fn an_address_in_the_pod_range_is_a_nodes_while_any_host_network_pod_has_it() {
    let [one, two] = ["one", "two"].map(|name| with(&pod(name, 1), ["spec", "hostNetwork"], true));
    let mut table = table_with(&[&one, &two]);
    assert_eq!(holder(&snapshot_after(&mut table, [deleted(&one)])), "Other");
    assert_eq!(holder(&snapshot_after(&mut table, [deleted(&two)])), "Unseen");
}

#[test]
fn an_unusable_version_of_a_pod_leaves_the_last_good_one() {
    let mut table = table_with(&[]);
    let unusable = (ObjectName::new("x", "a"), Entry::invalid(InvalidCause::RepeatedField));
    let events = [changed(&pod("a", 1)), Event::Pods(vec![unusable.clone()]), Event::Pod(unusable.0, unusable.1)];
    assert_eq!(holder(&snapshot_after(&mut table, events)), "a");
}

fn address(number: u32) -> IpAddr {
    Ipv4Addr::from_bits(0x0af4_0000 + number).into()
}

/// One Pod takes each of these addresses in turn. Parsing as many objects would be slow.
fn moves(numbers: impl Iterator<Item = u32>) -> impl Iterator<Item = Event> {
    let Event::Pod(name, Entry::Present(pod)) = changed(&pod("restless", 1)) else { panic!("the Pod is unusable") };
    numbers.map(move |number| {
        let moved = Pod { ips: [address(number)].into(), ..Pod::clone(&pod) };
        Event::Pod(name.clone(), Entry::Present(Arc::new(moved)))
    })
}

#[test]
fn only_the_latest_16384_departures_are_remembered() {
    let mut table = table_with(&[]);
    // Address 0 is left twice, and only the second time counts.
    let snapshot = snapshot_after(&mut table, moves([0, 1, 0].into_iter().chain(2..=16_385)));
    let has_departed = [1, 0, 2, 16_384, 16_385].map(|number| snapshot.has_departed(address(number)));
    assert_eq!(has_departed, [false, true, true, true, false]);
    assert_eq!(snapshot.holders.size(), 16_384 + 1);
}

#[test]
fn a_pods_change_affects_its_own_addresses_until_4096_have_changed() {
    let mut table = table_with(&[]);
    for (numbers, expected) in [
        (0..1, Affected::Addresses([address(0)].into_iter().collect())),
        (1..4000, Affected::Addresses((0..4000).map(address).collect())),
        (0..4097, Affected::All),
    ] {
        for event in moves(numbers) {
            table.apply(event);
        }
        assert!(table.take_changes().unwrap().1 == expected);
    }
}
