//! Works out the Service ports of one Service, from its object, its slices and the claims of all Services.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;

use super::claims::{Claim, ClaimKey, Claims};
use super::endpoints;
use super::notice::Notice;
use super::objects::{PortSpec, Service, Slice};
use crate::model::{Family, Frontend, FrontendKind, HealthCheck, Node, ObjectName, PortKey, ServicePort, any_contains};

/// The limit on ports times endpoints in one family of one Service, at about 150 bytes each. Kubernetes is tested with
/// 5,000 endpoints in a Service.
const MAX_BACKENDS: usize = 1 << 19;

/// Everything that is published of one Service.
#[derive(Default)]
pub struct Resolved {
    pub ports: Vec<Arc<ServicePort>>,
    pub health_check: Option<HealthCheck>,
    pub notices: Vec<Notice>,
}

pub fn resolve(name: &ObjectName, service: &Service, slices: &[&Slice], claims: &Claims, node: &Node) -> Resolved {
    let mut ports = Vec::new();
    let mut notices = Vec::new();
    let max_endpoints = MAX_BACKENDS / service.ports.len().max(1);
    let mut is_truncated = false;
    for family in families_of(service) {
        let source_ranges = source_ranges(service, family, node);
        for spec in &service.ports {
            let mut frontends = Vec::new();
            let mut node_port_taken_on = Vec::new();
            for frontend in frontends_of(service, family, spec) {
                let claimed = ClaimKey::new(spec.protocol, frontend.address);
                if claims.winner(claimed).is_some_and(|won| won.service != *name || won.port_name != spec.name) {
                    notices.push(Notice::ClaimedByAnother { frontend, protocol: spec.protocol });
                    continue;
                }
                if frontend.kind == FrontendKind::NodePort {
                    node_port_taken_on = claims.exact_rivals(claimed);
                }
                frontends.push(frontend);
            }
            frontends.shrink_to_fit();

            let key = PortKey { service: name.clone(), name: spec.name.clone(), protocol: spec.protocol, family };
            let mut candidates: Vec<_> =
                endpoints::candidates(&key, slices.iter().copied()).take(max_endpoints + 1).collect();
            is_truncated |= candidates.len() > max_endpoints;
            candidates.truncate(max_endpoints);
            ports.push(Arc::new(ServicePort {
                endpoints: endpoints::select(candidates, node.zone.as_deref()),
                key,
                port: spec.port,
                frontends,
                node_port_taken_on,
                source_ranges: source_ranges.clone(),
                policies: service.policies.for_protocol(spec.protocol),
            }));
        }
    }
    if is_truncated {
        notices.push(Notice::TooManyEndpoints { used: max_endpoints, limit: MAX_BACKENDS });
    }
    let health_check = service.health_check_node_port.map(|node_port| health_check(node_port, &ports));
    Resolved { ports, health_check, notices }
}

/// Lists the addresses that a Service asks for, each with its claim.
pub fn claims_of(name: &ObjectName, service: &Service) -> Vec<(ClaimKey, Claim)> {
    let mut claims = Vec::new();
    for family in families_of(service) {
        for spec in &service.ports {
            for Frontend { kind, address } in frontends_of(service, family, spec) {
                let claim =
                    Claim { kind, created: service.created, service: name.clone(), port_name: spec.name.clone() };
                claims.push((ClaimKey::new(spec.protocol, address), claim));
            }
        }
    }
    claims
}

fn health_check(node_port: u16, ports: &[Arc<ServicePort>]) -> HealthCheck {
    let has_ports = |family: &Family| ports.iter().any(|port| port.key.family == *family);
    HealthCheck {
        node_port,
        families: Family::ALL.into_iter().filter(has_ports).collect(),
        local_endpoints: endpoints::count_ready_pods(ports.iter().map(Arc::as_ref), |endpoint| endpoint.local),
    }
}

/// Decides who may use the load-balancer IPs of one family. `None` admits everyone.
fn source_ranges(service: &Service, family: Family, node: &Node) -> Option<Arc<[IpNet]>> {
    let mut ranges: Vec<_> = service.source_ranges.iter().copied().filter(|net| family.holds(net)).collect();
    if (ranges.is_empty() && !service.has_unreadable_range) || ranges.iter().any(|net| net.prefix_len() == 0) {
        return None;
    }
    // A node that holds a load-balancer IP itself uses it as the source of its own connections there.
    if node.ips.iter().any(|ip| any_contains(&ranges, *ip)) {
        let balanced = service.ips.iter().filter(|(kind, _)| *kind == FrontendKind::LoadBalancerIp);
        ranges.extend(balanced.map(|(_, ip)| IpNet::from(*ip)).filter(|net| family.holds(net)));
    }
    Some(IpNet::aggregate(&ranges).into())
}

fn families_of(service: &Service) -> impl Iterator<Item = Family> {
    service.ips.iter().filter(|(kind, _)| *kind == FrontendKind::ClusterIp).map(|(_, ip)| Family::of(*ip))
}

fn frontends_of(service: &Service, family: Family, spec: &PortSpec) -> impl Iterator<Item = Frontend> {
    let frontend = |kind, ip: IpAddr, port| Frontend { kind, address: SocketAddr::new(ip, port) };
    let ips = service.ips.iter().filter(move |(_, ip)| Family::of(*ip) == family);
    let node_port = spec.node_port.map(|port| frontend(FrontendKind::NodePort, family.unspecified(), port));
    ips.map(move |(kind, ip)| frontend(*kind, *ip, spec.port)).chain(node_port)
}
