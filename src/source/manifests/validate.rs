//! Mistakes that an API server would refuse. In a file they would otherwise pass for an edit that removes something.

use std::net::IpAddr;

use serde_json::Value;

use crate::services::Slice;

const SLICE_KEYS: [&str; 6] = ["apiVersion", "kind", "metadata", "addressType", "ports", "endpoints"];

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn of_service(object: &Value) -> Option<String> {
    match items(&object["spec"]["ports"]) {
        [] => Some("it has no spec.ports; add some, or remove the Service".into()),
        ports => of_ports("spec.ports", ports),
    }
}

pub fn of_slice(object: &Value, slice: &Slice) -> Option<String> {
    // Either list may be left out, so only a stray key shows that it was meant to be there.
    let missing = ["ports", "endpoints"].into_iter().find(|key| object.get(key).is_none());
    let stray = object.as_object()?.keys().find(|key| !SLICE_KEYS.contains(&key.as_str()));
    if let (Some(missing), Some(stray)) = (missing, stray) {
        return Some(format!("it has {stray:?} and no `{missing}`; check the spelling and the indentation"));
    }
    let is_garbled =
        |endpoint: &&Value| endpoint["addresses"][0].as_str().is_none_or(|ip| ip.parse::<IpAddr>().is_err());
    match items(&object["endpoints"]).iter().find(is_garbled).filter(|_| slice.endpoints.is_empty()) {
        Some(endpoint) => {
            Some(format!("no endpoint has a usable IP in `addresses`; one has {}", endpoint["addresses"]))
        }
        None => of_ports("ports", items(&object["ports"])),
    }
}

fn of_ports(field: &str, ports: &[Value]) -> Option<String> {
    if !ports.is_empty() && ports.iter().all(|port| port["port"].is_null()) {
        return Some(format!("no entry of {field} has a `port`; give each its number"));
    }
    ports.iter().enumerate().find_map(|(index, port)| {
        let outside = |key, least| port[key].as_i64().is_some_and(|number| !(least..=65_535).contains(&number));
        let (key, remedy) = match port["protocol"].as_str() {
            _ if outside("port", 1) => ("port", "use 1 to 65535"),
            _ if outside("nodePort", 0) => ("nodePort", "use 1 to 65535"),
            None | Some("" | "TCP" | "UDP" | "SCTP") => return None,
            Some(_) => ("protocol", "write TCP or UDP"),
        };
        Some(format!("{field}[{index}].{key} is {}; {remedy}", port[key]))
    })
}
