//! Finds the Service ports that a target of `explain` means, or why there is none.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::cause::TargetCause;
use crate::admin::control::report::Target;
use crate::model::{Family, Frontend, FrontendKind, Host, ObjectName, ServicePort, any_contains};
use crate::services::Table;

pub struct Match {
    pub service_port: Arc<ServicePort>,
    /// The one frontend that was asked about, unless the whole Service was.
    only: Option<Frontend>,
}

impl Match {
    /// Whether a listener's frontend was asked about. A node port counts on whichever address it is bound.
    pub fn includes(&self, kind: FrontendKind, address: SocketAddr) -> bool {
        self.only.is_none_or(|only| only.kind == kind && (kind == FrontendKind::NodePort || only.address == address))
    }
}

pub fn find(target: &Target, table: &Table, host: &Host) -> Result<Vec<Match>, TargetCause> {
    let mut matches = match target {
        Target::Address(address) => at_address(*address, table, host)?,
        Target::Service(name) => of_service(name, table)?,
    };
    matches.sort_by_key(|Match { service_port, .. }| {
        (service_port.key.family, service_port.port, service_port.key.protocol)
    });
    Ok(matches)
}

/// The Services that have this IP on some port.
pub fn services_at(ip: IpAddr, table: &Table) -> impl Iterator<Item = &ObjectName> {
    frontends_at(ip, table).map(|(service_port, _)| &service_port.key.service)
}

fn of_service(name: &ObjectName, table: &Table) -> Result<Vec<Match>, TargetCause> {
    let service_ports = table.ports().filter(|service_port| service_port.key.service == *name);
    let matches: Vec<_> =
        service_ports.map(|service_port| Match { service_port: service_port.clone(), only: None }).collect();
    if matches.is_empty() { Err(TargetCause::UnknownService(name.clone())) } else { Ok(matches) }
}

/// A Service port holds only the frontends that it has won, so a contested address finds its winner.
fn at_address(address: SocketAddr, table: &Table, host: &Host) -> Result<Vec<Match>, TargetCause> {
    let ip = address.ip();
    let node_port = SocketAddr::new(Family::of(ip).unspecified(), address.port());
    let mut matches = Vec::new();
    let mut node_port_owner = None;
    for (service_port, frontend) in frontends(table) {
        let is_served_node_port = frontend.address == node_port
            && any_contains(&host.node_port_nets, ip)
            && !service_port.node_port_taken_on.contains(&ip);
        if frontend.address == address || is_served_node_port {
            matches.push(Match { service_port: service_port.clone(), only: Some(*frontend) });
        } else if frontend.address == node_port {
            node_port_owner.get_or_insert(&service_port.key.service);
        }
    }
    if !matches.is_empty() {
        return Ok(matches);
    }
    if let Some(cause) = unknown_port(address, table) {
        return Err(cause);
    }
    Err(match node_port_owner.cloned() {
        Some(service) if host.owns(ip) => TargetCause::NodePortNotOnAddress { address, service },
        Some(service) => TargetCause::NodePortOfOtherNode { address, service },
        None => unknown_address(address, table, host),
    })
}

fn frontends(table: &Table) -> impl Iterator<Item = (&Arc<ServicePort>, &Frontend)> {
    table.ports().flat_map(|service_port| service_port.frontends.iter().map(move |frontend| (service_port, frontend)))
}

fn frontends_at(ip: IpAddr, table: &Table) -> impl Iterator<Item = (&Arc<ServicePort>, &Frontend)> {
    frontends(table).filter(move |(_, frontend)| frontend.address.ip() == ip && frontend.kind != FrontendKind::NodePort)
}

/// The cause, if a Service has the IP on other ports.
fn unknown_port(address: SocketAddr, table: &Table) -> Option<TargetCause> {
    let same_ip: Vec<_> = frontends_at(address.ip(), table).collect();
    let (first, frontend) = same_ip.iter().min_by_key(|(service_port, _)| &service_port.key)?;
    let ports: BTreeSet<_> =
        same_ip.iter().map(|(service_port, _)| (service_port.port, service_port.key.protocol)).collect();
    Some(TargetCause::UnknownPort {
        address,
        kind: frontend.kind,
        service: first.key.service.clone(),
        ports: ports.into_iter().collect(),
    })
}

fn unknown_address(address: SocketAddr, table: &Table, host: &Host) -> TargetCause {
    let has_endpoint = |service_port: &&Arc<ServicePort>| {
        service_port.endpoints.binary_search_by_key(&address, |endpoint| endpoint.address).is_ok()
    };
    if let Some(service) = table.ports().filter(has_endpoint).map(|service_port| &service_port.key.service).min() {
        TargetCause::IsEndpoint { address, service: service.clone() }
    } else if host.owns(address.ip()) || address.ip().is_unspecified() {
        TargetCause::UnknownNodePort(address.port())
    } else {
        TargetCause::UnknownAddress(address.ip())
    }
}
