//! The listeners that a Service port needs, and whom each lets in.

use std::net::SocketAddr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::model::TrafficPolicy::{Cluster, Local};
use crate::model::{
    AcceptPolicy, Admission, EndpointScope, Frontend, FrontendKind, Host, RedirectMatch, Role, ServicePort,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListenerPlan {
    pub role: Role,
    pub admission: Admission,
    pub redirects: Vec<(FrontendKind, RedirectMatch)>,
}

/// For ways that redirect: frontends that are served alike share a listener.
pub fn plan_redirected(port: &ServicePort) -> Vec<ListenerPlan> {
    let mut plans: Vec<ListenerPlan> = Vec::new();
    for frontend in &port.frontends {
        let ranges = ranges_of(port, frontend);
        let mut add = |role, scope: EndpointScope| {
            let outside = scope == EndpointScope::Outside;
            let redirect =
                (frontend.kind, RedirectMatch { protocol: port.key.protocol, address: frontend.address, outside });
            match plans.iter_mut().find(|plan| plan.role == role) {
                Some(plan) => plan.redirects.push(redirect),
                None => {
                    plans.push(ListenerPlan { role, admission: admit(port, scope, ranges), redirects: vec![redirect] })
                }
            }
        };
        if frontend.kind == FrontendKind::ClusterIp {
            add(Role::Main, EndpointScope::Set(port.policies.internal));
            continue;
        }
        let (inside, outside) = match (ranges, port.policies.internal) {
            (Some(_), _) => (Role::Restricted, Role::RestrictedOutside),
            (None, Cluster) => (Role::Main, Role::Outside),
            (None, Local) => (Role::External, Role::Outside),
        };
        add(inside, EndpointScope::Set(Cluster));
        if port.policies.external == Local {
            add(outside, EndpointScope::Outside);
        }
    }
    plans
}

/// For the `direct` way: a listener on each frontend itself.
///
/// A node port gets one for each of the node's addresses, as a wildcard would clash with any cluster IP on that port.
pub fn plan_bound(port: &ServicePort, host: &Host) -> Vec<ListenerPlan> {
    let family = port.key.family;
    let mut plans = Vec::new();
    for frontend in &port.frontends {
        let scope = match (frontend.kind, port.policies.external) {
            (FrontendKind::ClusterIp, _) => EndpointScope::Set(port.policies.internal),
            (_, Cluster) => EndpointScope::Set(Cluster),
            (_, Local) => {
                let pods = host.pod_cidrs.iter().copied().filter(|net| family.holds(net));
                EndpointScope::BySource(pods.chain(host.local_nets(family)).collect())
            }
        };
        let admission = admit(port, scope, ranges_of(port, frontend));
        let ips = match frontend.kind {
            FrontendKind::NodePort => host
                .node_port_ips()
                .filter(|ip| family.holds(&(*ip).into()) && !port.node_port_taken_on.contains(ip))
                .collect(),
            _ => vec![frontend.address.ip()],
        };
        plans.extend(ips.into_iter().map(|ip| {
            let address = SocketAddr::new(ip, frontend.address.port());
            let redirect = RedirectMatch { protocol: port.key.protocol, address, outside: false };
            ListenerPlan {
                role: Role::Bound(address),
                admission: admission.clone(),
                redirects: vec![(frontend.kind, redirect)],
            }
        }));
    }
    plans
}

fn ranges_of<'a>(port: &'a ServicePort, frontend: &Frontend) -> Option<&'a Arc<[IpNet]>> {
    port.source_ranges.as_ref().filter(|_| frontend.kind == FrontendKind::LoadBalancerIp)
}

/// With no endpoint anywhere, everyone is refused. With none where the policy needs one, clients are dropped, so that
/// their retries can reach a node that has one.
fn admit(port: &ServicePort, scope: EndpointScope, ranges: Option<&Arc<[IpNet]>>) -> Admission {
    let accept_policy = match (&scope, ranges) {
        _ if !port.has_endpoints(Cluster) => AcceptPolicy::Refuse,
        (EndpointScope::Set(Local) | EndpointScope::Outside, _) if !port.has_endpoints(Local) => {
            AcceptPolicy::Only([].into())
        }
        (EndpointScope::BySource(inside), _) if !port.has_endpoints(Local) => {
            AcceptPolicy::Only(ranges.map_or_else(|| inside.clone(), |ranges| intersection(inside, ranges)))
        }
        (_, Some(ranges)) => AcceptPolicy::Only(ranges.clone()),
        (_, None) => AcceptPolicy::Open,
    };
    Admission { accept_policy, scope }
}

fn intersection(these: &[IpNet], those: &[IpNet]) -> Arc<[IpNet]> {
    let within = |nets: &[IpNet], net: &IpNet| nets.iter().any(|outer| outer.contains(net));
    let common = these.iter().filter(|net| within(those, net)).chain(those.iter().filter(|net| within(these, net)));
    common.copied().collect()
}
