//! Finds the Service ports that a target of `explain` means, or why there is none.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::cause::TargetCause;
use crate::admin::control::report::Target;
use crate::model::{Family, Frontend, FrontendKind, Host, ObjectName, ServicePort, any_contains};
use crate::services::{Notice, Table};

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
        Target::Ip(ip) => at_ip(*ip, table, host)?,
        Target::Service(name) => of_service(name, table)?,
        Target::ServicePort(name, port) => with_port(name, *port, table)?,
    };
    matches.sort_by_key(|Match { service_port, .. }| {
        (service_port.key.family, service_port.port, service_port.key.protocol)
    });
    Ok(matches)
}

/// What is wrong with the objects of the Services that a target means. `found` are the ports that [`find`] gave.
pub fn notices<'a>(
    target: &Target,
    found: impl Iterator<Item = &'a Arc<ServicePort>>,
    table: &Table,
) -> BTreeSet<Notice> {
    let mut services: BTreeSet<_> = found.map(|service_port| &service_port.key.service).collect();
    services.extend(target.service());
    // The port may be one that was ignored.
    if let Target::Address(address) = target
        && services.is_empty()
    {
        services.extend(frontends_at(address.ip(), table).map(|(service_port, _)| &service_port.key.service));
    }
    services.into_iter().flat_map(|name| table.notices_of(name)).collect()
}

/// What a client dials for a frontend. Of the addresses of a node port, that is the one asked about, or else the Node's.
pub fn reached_at(frontend: SocketAddr, target: &Target, host: &Host) -> Option<SocketAddr> {
    if !frontend.ip().is_unspecified() {
        return Some(frontend);
    }
    let family = Family::of(frontend.ip());
    let ips = || host.node_port_ips().filter(|ip| Family::of(*ip) == family);
    let ip = match target {
        Target::Address(asked) if !asked.ip().is_unspecified() => asked.ip(),
        _ => ips().find(|ip| Some(*ip) == host.stable_ip(family)).or_else(|| ips().find(|ip| !ip.is_loopback()))?,
    };
    Some(SocketAddr::new(ip, frontend.port()))
}

fn with_port(name: &ObjectName, port: u16, table: &Table) -> Result<Vec<Match>, TargetCause> {
    let mut matches = of_service(name, table)?;
    let ports: BTreeSet<_> = matches.iter().map(|one| (one.service_port.port, one.service_port.key.protocol)).collect();
    matches.retain(|one| one.service_port.port == port);
    if matches.is_empty() {
        return Err(TargetCause::UnknownServicePort {
            service: name.clone(),
            port,
            ports: ports.into_iter().collect(),
        });
    }
    Ok(matches)
}

fn at_ip(ip: IpAddr, table: &Table, host: &Host) -> Result<Vec<Match>, TargetCause> {
    let matches: Vec<_> = frontends_at(ip, table)
        .map(|(service_port, frontend)| Match { service_port: service_port.clone(), only: Some(*frontend) })
        .collect();
    if !matches.is_empty() {
        return Ok(matches);
    }
    if host.owns(ip) {
        return Err(TargetCause::IsThisNode(ip));
    }
    let endpoints = table.ports().flat_map(|port| port.endpoints.iter().map(|one| (&port.key.service, one.address)));
    Err(match endpoints.filter(|(_, address)| address.ip() == ip).min() {
        Some((service, address)) => TargetCause::IsEndpoint { address, service: service.clone() },
        None => TargetCause::UnknownAddress(ip),
    })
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
