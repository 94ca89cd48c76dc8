//! Finds mistakes that an API server would refuse. In a file they would pass for an edit that removes something.

use std::net::IpAddr;

use serde::Deserialize;
use serde_json::Value;

use super::error::ContentError;
use crate::policy::objects::check_metadata_keys;
use crate::services::objects::fields::items;
use crate::services::objects::{SERVICE_NAME_LABEL, ServiceObject, SliceObject};
use crate::services::{Entry, InvalidCause, Service, Slice};

const SLICE_KEYS: [&str; 6] = ["apiVersion", "kind", "metadata", "addressType", "ports", "endpoints"];

/// Converts a Service that was parsed from `object`, unless that has a mistake.
pub fn service(object: &Value, parsed: ServiceObject) -> Entry<Service> {
    let entry = parsed.into_entry();
    if let Entry::Present(_) = entry
        && let Err(cause) = check_service(object)
    {
        return Entry::invalid(cause);
    }
    entry
}

/// Converts an EndpointSlice that was parsed from `object`, unless that has a mistake.
pub fn slice(object: &Value, parsed: SliceObject, node_name: &str) -> Entry<Slice> {
    if object["metadata"]["labels"][SERVICE_NAME_LABEL].is_null() {
        return Entry::invalid(InvalidCause::NoServiceLabel);
    }
    let entry = parsed.into_entry(node_name);
    if let Entry::Present(slice) = &entry
        && let Err(cause) = check_slice(object, slice)
    {
        return Entry::invalid(cause);
    }
    entry
}

/// A policy must say which one it is. Otherwise neither its last good version nor the pods to isolate can be found.
pub fn policy_identity(object: &Value) -> Result<(), ContentError> {
    let metadata = &object["metadata"];
    if metadata["name"].as_str().is_none_or(str::is_empty) {
        return Err(ContentError::NamelessPolicy);
    }
    match metadata["namespace"] {
        Value::String(_) => Ok(()),
        Value::Null if object.get("namespace").is_none() && check_metadata_keys(object).is_ok() => Ok(()),
        _ => Err(ContentError::PolicyNamespace),
    }
}

fn check_service(object: &Value) -> Result<(), InvalidCause> {
    match items(&object["spec"]["ports"]) {
        [] => Err(InvalidCause::NoPorts),
        ports => check_ports("spec.ports", ports),
    }
}

fn check_slice(object: &Value, slice: &Slice) -> Result<(), InvalidCause> {
    // Either list may be left out, so only a stray key shows that it was meant to be there.
    if let Some(missing) = ["ports", "endpoints"].into_iter().find(|key| object.get(key).is_none())
        && let Some(fields) = object.as_object()
        && let Some(stray) = fields.keys().find(|key| !SLICE_KEYS.contains(&key.as_str()))
    {
        return Err(InvalidCause::StrayKey { stray: stray.clone(), missing });
    }
    if slice.endpoints.is_empty() {
        for endpoint in items(&object["endpoints"]) {
            let addresses = Vec::<String>::deserialize(&endpoint["addresses"]).unwrap_or_default();
            if addresses.first().is_none_or(|ip| ip.parse::<IpAddr>().is_err()) {
                return Err(InvalidCause::NoUsableEndpoint { example: addresses });
            }
        }
    }
    check_ports("ports", items(&object["ports"]))
}

/// `list` names the field that holds `ports`.
fn check_ports(list: &'static str, ports: &[Value]) -> Result<(), InvalidCause> {
    if !ports.is_empty() && ports.iter().all(|port| port["port"].is_null()) {
        return Err(InvalidCause::NoPortNumber { list });
    }
    for (index, port) in ports.iter().enumerate() {
        for (key, least) in [("port", 1), ("nodePort", 0)] {
            // The number may be written `8080.0`.
            if let Some(number) = port[key].as_f64().map(|number| number as i64)
                && !(least..=65_535).contains(&number)
            {
                return Err(InvalidCause::PortRange { list, index, key, number });
            }
        }
        if let Some(protocol) = port["protocol"].as_str()
            && !matches!(protocol, "" | "TCP" | "UDP" | "SCTP")
        {
            return Err(InvalidCause::Protocol { list, index, value: protocol.into() });
        }
    }
    Ok(())
}
