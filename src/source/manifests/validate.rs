//! Finds mistakes that an API server would refuse. In a file they would pass for an edit that removes something.

use std::net::IpAddr;

use super::error::ContentError;
use super::tree::Node;
use crate::model::printable;
use crate::policy::objects::check_metadata_keys;
use crate::services::objects::{SERVICE_NAME_LABEL, ServiceObject, SliceObject};
use crate::services::{Entry, InvalidCause, Service, Slice};

const SLICE_KEYS: [&str; 6] = ["apiVersion", "kind", "metadata", "addressType", "ports", "endpoints"];

/// Converts a Service that was parsed from `object`, unless that has a mistake.
pub fn service(object: Node, parsed: ServiceObject) -> Entry<Service> {
    let entry = parsed.into_entry();
    if let Entry::Present(_) = entry
        && let Err(cause) = check_service(object)
    {
        return Entry::invalid(cause);
    }
    entry
}

/// Converts an EndpointSlice that was parsed from `object`, unless that has a mistake.
pub fn slice(object: Node, parsed: SliceObject, node_name: &str) -> Entry<Slice> {
    if object.get("metadata").get("labels").get(SERVICE_NAME_LABEL).is_null() {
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
pub fn policy_identity(object: Node) -> Result<(), ContentError> {
    let metadata = object.get("metadata");
    if metadata.get("name").as_str().is_none_or(str::is_empty) {
        return Err(ContentError::NamelessPolicy);
    }
    let namespace = metadata.get("namespace");
    let is_left_out =
        namespace.is_null() && object.find("namespace").is_none() && check_metadata_keys(metadata).is_ok();
    if namespace.as_str().is_some() || is_left_out { Ok(()) } else { Err(ContentError::PolicyNamespace) }
}

fn check_service(object: Node) -> Result<(), InvalidCause> {
    let ports = object.get("spec").get("ports");
    if ports.items().next().is_none() { Err(InvalidCause::NoPorts) } else { check_ports("spec.ports", ports) }
}

fn check_slice(object: Node, slice: &Slice) -> Result<(), InvalidCause> {
    // Either list may be left out, so only a stray key shows that it was meant to be there.
    if let Some(missing) = ["ports", "endpoints"].into_iter().find(|key| object.find(key).is_none())
        && let Some((stray, _)) = object.entries().find(|(key, _)| !SLICE_KEYS.contains(key))
    {
        return Err(InvalidCause::StrayKey { stray: printable(stray), missing });
    }
    if slice.endpoints.is_empty() {
        for endpoint in object.get("endpoints").items() {
            let addresses =
                Vec::from_iter(endpoint.get("addresses").items().filter_map(Node::as_str).map(String::from));
            if addresses.first().is_none_or(|ip| ip.parse::<IpAddr>().is_err()) {
                return Err(InvalidCause::NoUsableEndpoint { example: addresses });
            }
        }
    }
    check_ports("ports", object.get("ports"))
}

/// `list` names the field that holds `ports`.
fn check_ports(list: &'static str, ports: Node) -> Result<(), InvalidCause> {
    if ports.items().next().is_some() && ports.items().all(|port| port.get("port").is_null()) {
        return Err(InvalidCause::NoPortNumber { list });
    }
    for (index, port) in ports.items().enumerate() {
        for (key, least) in [("port", 1), ("nodePort", 0)] {
            // The number may be written `8080.0`.
            if let Some(number) = port.get(key).as_f64().map(|number| number as i64)
                && !(least..=65_535).contains(&number)
            {
                return Err(InvalidCause::PortRange { list, index, key, number });
            }
        }
        if let Some(protocol) = port.get("protocol").as_str()
            && !matches!(protocol, "" | "TCP" | "UDP" | "SCTP")
        {
            return Err(InvalidCause::Protocol { list, index, value: protocol.into() });
        }
    }
    Ok(())
}
