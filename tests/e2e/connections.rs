//! Who connected: the connection log, `connections`, and `top`'s clients.

mod files;
mod listing;
mod pods;
mod records;
mod restarts;

use std::fs;
use std::net::SocketAddr;

use serde_json::{Value, json};

use crate::harness::{Cluster, Connection, Host, Launch, Service, eventually};

const LOG: &str = "/run/connections.json";

fn logging(launch: Launch) -> Launch {
    launch.flag(&format!("--connection-log={LOG}"))
}

/// Every line must be whole. A reader may see the first part of a write that is under way.
#[track_caller]
fn lines_of(text: &str) -> Vec<Value> {
    let whole = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    whole.map(|line| serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line:?}"))).collect()
}

#[track_caller]
fn lines_in(path: &str) -> Vec<Value> {
    lines_of(&fs::read_to_string(path).unwrap_or_default())
}

/// Waits for the line of this client, of which there must be only one.
#[track_caller]
fn await_line(client: SocketAddr) -> Value {
    let find = || lines_in(LOG).into_iter().filter(|line| line["client"] == json!(client)).collect::<Vec<_>>();
    eventually(&format!("{client} is logged"), || !find().is_empty());
    let mut found = find();
    assert_eq!(found.len(), 1, "{found:#?}");
    found.remove(0)
}

/// A `null` in `expected` also stands for a field that is absent.
#[track_caller]
fn assert_fields(line: &Value, expected: Value) {
    for (name, value) in expected.as_object().unwrap() {
        assert_eq!(&line[name], value, "{name} in {line}");
    }
}

fn address_of(connection: &Connection) -> SocketAddr {
    connection.0.local_addr().unwrap()
}

/// Makes one connection to a standard backend, ends it in good order, and returns its client's address.
fn visit(client: &Host, service: &Service) -> SocketAddr {
    let (connection, _) = client.open(service.tcp());
    address_of(&connection)
}

/// An IPv4 Service with this host as its endpoint, under the name of this Pod.
fn service_of_pod(c: &Cluster, service: &str, host: &Host, pod: &str) -> Service {
    c.service(service).ipv4_only().endpoints(&[host.endpoint(target_ref(pod))]).apply()
}

fn target_ref(pod: &str) -> Value {
    json!({"targetRef": {"kind": "Pod", "name": pod}})
}

#[track_caller]
fn output(c: &Cluster, arguments: &str) -> String {
    let (status, output) = c.proxy().command(&arguments.split_whitespace().collect::<Vec<_>>());
    assert!(status.success(), "{arguments}: {output}");
    output
}

#[track_caller]
fn report(c: &Cluster, arguments: &str) -> Value {
    serde_json::from_str(&output(c, &format!("{arguments} --output json"))).unwrap()
}

#[track_caller]
fn listed(c: &Cluster, filters: &str) -> Vec<Value> {
    report(c, &format!("connections {filters}"))["connections"].as_array().unwrap().clone()
}
