//! Table tests and properties of the whole module, from API JSON to Service ports.

mod annotations;
mod contents;
mod endpoints;
mod frontends;
mod order;
mod serve;

use std::sync::Arc;

use serde_json::{Value, json};

use super::objects::{NodeObject, ServiceObject, SliceObject};
use super::{Changes, Event, Table};
use crate::model::{ServicePort, TrafficPolicy};

fn merged(mut base: Value, more: Value) -> Value {
    for (key, value) in more.as_object().unwrap() {
        let old = base[key].take();
        base[key] = if old.is_object() && value.is_object() { merged(old, value.clone()) } else { value.clone() };
    }
    base
}

fn service(name: &str, more: Value) -> Event {
    let base = json!({"metadata": {"name": name}, "spec": {"clusterIP": "10.96.0.10", "ports": [{"port": 80}]}});
    let object: ServiceObject = serde_json::from_value(merged(base, more)).unwrap();
    Event::Service(object.metadata.object_name(), object.into_entry())
}

fn slice(name: &str, more: Value) -> Event {
    let metadata = json!({"name": name, "labels": {"kubernetes.io/service-name": "web"}});
    let base = json!({"metadata": metadata, "addressType": "IPv4", "ports": [{"port": 8080}]});
    let object: SliceObject = serde_json::from_value(merged(base, more)).unwrap();
    Event::Slice(object.metadata.object_name(), object.into_entry("here"))
}

fn node(zone: &str) -> Event {
    let object = json!({
        "metadata": {"labels": {"topology.kubernetes.io/zone": zone}},
        "status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.1"}]},
    });
    Event::Node(serde_json::from_value::<NodeObject>(object).unwrap().into_node())
}

/// The endpoint `10.0.0.n`.
fn pod(n: u8, more: Value) -> Value {
    merged(json!({"addresses": [format!("10.0.0.{n}")]}), more)
}

fn empty_table() -> Table {
    let mut table = Table::default();
    for event in [node("east"), Event::Services(vec![]), Event::Slices(vec![])] {
        table.apply(event);
    }
    table
}

fn changes(table: &mut Table, events: impl IntoIterator<Item = Event>) -> Changes {
    for event in events {
        table.apply(event);
    }
    table.take_changes().unwrap()
}

fn only_port(events: impl IntoIterator<Item = Event>) -> Arc<ServicePort> {
    let mut ports = changes(&mut empty_table(), events).ports;
    assert_eq!(ports.len(), 1, "{ports:?}");
    ports.remove(0)
}

fn members(port: &ServicePort, policy: TrafficPolicy) -> String {
    let members = port.endpoints.iter().filter(|endpoint| endpoint.in_set(policy));
    members
        .map(|endpoint| endpoint.address.to_string().replace("10.0.0.", "").replace(":8080", ""))
        .collect::<Vec<_>>()
        .join(" ")
}

/// Any JSON value, whose strings and keys are among `words`.
pub fn any_json(words: &'static [&'static str]) -> impl proptest::strategy::Strategy<Value = Value> {
    use proptest::collection::vec;
    use proptest::prelude::*;
    let word = move || prop::sample::select(words);
    let number = prop_oneof![any::<i64>(), -1..70_000_i64].prop_map(Value::from);
    let leaf =
        prop_oneof![Just(json!(null)), Just(json!(true)), Just(json!(0.5)), number, word().prop_map(Value::from)];
    leaf.prop_recursive(3, 12, 3, move |inner| {
        prop_oneof![
            vec(inner.clone(), 0..3).prop_map(Value::from),
            vec((word(), inner), 0..3).prop_map(Value::from_iter)
        ]
    })
}
