//! The listeners that a Service port needs, and whom each lets in.

use std::net::SocketAddr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::model::TrafficPolicy::{Cluster, Local};
use crate::model::{Admission, Capture, Frontend, FrontendKind, Gate, Host, Role, Selection, ServicePort};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListenerPlan {
    pub role: Role,
    pub admission: Admission,
    pub captures: Vec<(FrontendKind, Capture)>,
}

/// For ways that redirect: frontends that are served alike share a listener.
pub fn plan_redirected(port: &ServicePort) -> Vec<ListenerPlan> {
    let mut plans: Vec<ListenerPlan> = Vec::new();
    for frontend in &port.frontends {
        let ranges = ranges_of(port, frontend);
        let mut add = |role, selection: Selection| {
            let outside = selection == Selection::Outside;
            let capture = (frontend.kind, Capture { protocol: port.key.protocol, address: frontend.address, outside });
            match plans.iter_mut().find(|plan| plan.role == role) {
                Some(plan) => plan.captures.push(capture),
                None => plans.push(ListenerPlan {
                    role,
                    admission: admit(port, selection, ranges),
                    captures: vec![capture],
                }),
            }
        };
        if frontend.kind == FrontendKind::ClusterIp {
            add(Role::Main, Selection::Set(port.policies.internal));
            continue;
        }
        let (inside, outside) = match (ranges, port.policies.internal) {
            (Some(_), _) => (Role::Restricted, Role::RestrictedOutside),
            (None, Cluster) => (Role::Main, Role::Outside),
            (None, Local) => (Role::External, Role::Outside),
        };
        add(inside, Selection::Set(Cluster));
        if port.policies.external == Local {
            add(outside, Selection::Outside);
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
        let selection = match (frontend.kind, port.policies.external) {
            (FrontendKind::ClusterIp, _) => Selection::Set(port.policies.internal),
            (_, Cluster) => Selection::Set(Cluster),
            (_, Local) => {
                let pods = host.pod_cidrs.iter().copied().filter(|net| family.holds(net));
                Selection::BySource(pods.chain(host.local_nets(family)).collect())
            }
        };
        let admission = admit(port, selection, ranges_of(port, frontend));
        let ips = match frontend.kind {
            FrontendKind::NodePort => host
                .node_port_ips()
                .filter(|ip| family.holds(&(*ip).into()) && !port.node_port_taken_on.contains(ip))
                .collect(),
            _ => vec![frontend.address.ip()],
        };
        plans.extend(ips.into_iter().map(|ip| {
            let address = SocketAddr::new(ip, frontend.address.port());
            let capture = Capture { protocol: port.key.protocol, address, outside: false };
            ListenerPlan {
                role: Role::Bound(address),
                admission: admission.clone(),
                captures: vec![(frontend.kind, capture)],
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
fn admit(port: &ServicePort, selection: Selection, ranges: Option<&Arc<[IpNet]>>) -> Admission {
    let gate = match (&selection, ranges) {
        _ if !port.has_endpoints(Cluster) => Gate::Refuse,
        (Selection::Set(Local) | Selection::Outside, _) if !port.has_endpoints(Local) => Gate::Only([].into()),
        (Selection::BySource(inside), _) if !port.has_endpoints(Local) => {
            Gate::Only(ranges.map_or_else(|| inside.clone(), |ranges| intersection(inside, ranges)))
        }
        (_, Some(ranges)) => Gate::Only(ranges.clone()),
        (_, None) => Gate::Open,
    };
    Admission { gate, selection }
}

fn intersection(these: &[IpNet], those: &[IpNet]) -> Arc<[IpNet]> {
    let within = |nets: &[IpNet], net: &IpNet| nets.iter().any(|outer| outer.contains(net));
    let common = these.iter().filter(|net| within(those, net)).chain(those.iter().filter(|net| within(these, net)));
    common.copied().collect()
}
