//! Which Service ports a target of `explain` means, or why there is none.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use crate::admin::control::report::{Finding, Level, Target};
use crate::model::{Family, Frontend, FrontendKind, Host, ObjectName, ServicePort, any_contains};
use crate::services::Table;

pub struct Match {
    pub service_port: Arc<ServicePort>,
    /// The one frontend that was asked about.
    pub only: Option<Frontend>,
}

pub fn find(target: &Target, table: &Table, host: &Host) -> Result<Vec<Match>, Finding> {
    let mut matches: Vec<_> = match target {
        Target::Address(address) => at_address(*address, table, host)?,
        Target::Service(name) => {
            let service_ports = table.ports().filter(|service_port| service_port.key.service == *name);
            service_ports.map(|service_port| Match { service_port: service_port.clone(), only: None }).collect()
        }
    };
    if let (Target::Service(name), true) = (target, matches.is_empty()) {
        return Err(Level::Fault.because(format!("the proxy serves no port of a Service {name}")).remedy(
            "check the name with `kubectl get service -A`. Headless and ExternalName Services work through DNS alone, \
             and those labelled service.kubernetes.io/service-proxy-name belong to another proxy",
        ));
    }
    matches.sort_by_key(|Match { service_port, .. }| {
        (service_port.key.family, service_port.port, service_port.key.protocol)
    });
    Ok(matches)
}

fn frontends(table: &Table) -> impl Iterator<Item = (&Arc<ServicePort>, &Frontend)> {
    table.ports().flat_map(|service_port| service_port.frontends.iter().map(move |frontend| (service_port, frontend)))
}

fn frontends_at(ip: IpAddr, table: &Table) -> impl Iterator<Item = (&Arc<ServicePort>, &Frontend)> {
    frontends(table).filter(move |(_, f)| f.address.ip() == ip && f.kind != FrontendKind::NodePort)
}

/// The Services that have this IP on some port.
pub fn services_at(ip: IpAddr, table: &Table) -> impl Iterator<Item = &ObjectName> {
    frontends_at(ip, table).map(|(service_port, _)| &service_port.key.service)
}

/// Rows hold only the frontends that they have won, so a contested address finds its winner.
fn at_address(address: SocketAddr, table: &Table, host: &Host) -> Result<Vec<Match>, Finding> {
    let (ip, port) = (address.ip(), address.port());
    let wildcard = SocketAddr::new(Family::of(ip).unspecified(), port);
    let (mut found, node_ports): (Vec<_>, Vec<_>) = frontends(table)
        .filter(|(_, frontend)| frontend.address == address || frontend.address == wildcard)
        .partition(|(_, frontend)| frontend.address == address);
    if any_contains(&host.node_port_nets, ip) {
        found.extend(node_ports.iter().filter(|(service_port, _)| !service_port.node_port_taken_on.contains(&ip)));
    }
    if !found.is_empty() {
        return Ok(found
            .iter()
            .map(|(service_port, frontend)| Match { service_port: (*service_port).clone(), only: Some(**frontend) })
            .collect());
    }
    Err(unknown_port(address, table).unwrap_or_else(|| match node_ports.first() {
        Some((service_port, _)) => elsewhere(address, service_port, host),
        None => unknown_address(address, table, host),
    }))
}

fn unknown_port(address: SocketAddr, table: &Table) -> Option<Finding> {
    let same_ip: Vec<_> = frontends_at(address.ip(), table).collect();
    let (service_port, frontend) = same_ip.iter().min_by_key(|(service_port, _)| &service_port.key)?;
    let ports: BTreeSet<_> =
        same_ip.iter().map(|(service_port, _)| (service_port.port, service_port.key.protocol)).collect();
    let ports: Vec<_> = ports.iter().map(|(port, protocol)| format!("{port}/{protocol}")).collect();
    let (ip, kind, service) = (address.ip(), frontend.kind, &service_port.key.service);
    let message = format!("{ip} is the {kind} of Service {service}, but has no TCP or UDP port {}", address.port());
    Some(Level::Fault.because(message).remedy(format!("use {}, or add the port to the Service", ports.join(" or "))))
}

fn elsewhere(address: SocketAddr, service_port: &ServicePort, host: &Host) -> Finding {
    let (ip, known) =
        (address.ip(), format!("{} is the node port of Service {}", address.port(), service_port.key.service));
    if host.owns(ip) {
        Level::Fault
            .because(format!("{known}, but node ports are not served on {ip}"))
            .remedy("use another of the node's addresses, or change nodePortAddresses or localhostNodePorts")
    } else {
        Level::Fault
            .because(format!("{known}, but no interface of this node has {ip}"))
            .remedy("run this on the node that has the address, or give one of this node's")
    }
}

fn unknown_address(address: SocketAddr, table: &Table, host: &Host) -> Finding {
    let has_endpoint =
        |service_port: &&Arc<ServicePort>| service_port.endpoints.binary_search_by_key(&address, |e| e.address).is_ok();
    if let Some(service) = table.ports().filter(has_endpoint).map(|service_port| &service_port.key.service).min() {
        return Level::Fault
            .because(format!("{address} is no Service's address; it is an endpoint of Service {service}"))
            .remedy(format!("run `kube-splice explain {service}`"));
    }
    let message = match host.owns(address.ip()) || address.ip().is_unspecified() {
        true => format!("no Service has the node port {} in TCP or UDP", address.port()),
        false => format!("no Service has the address {} with a TCP or UDP port", address.ip()),
    };
    Level::Fault.because(message).remedy(
        "look it up with `kubectl get service -A`; if it is there, `kube-splice explain NAMESPACE/NAME` says \
         what was skipped, and `kube-splice doctor` whether the proxy is up to date",
    )
}
