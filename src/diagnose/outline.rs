//! The part of `explain`'s report that follows from a Service's objects alone.

use crate::admin::control::report::{Clients, Dial, EndpointReport, FrontendReport, PortReport, Rule};
use crate::model::{Endpoint, Frontend, ServicePort, TrafficPolicy};

/// `frontends` are those that were asked about, whose traffic policies decide which endpoints are used.
pub fn port(service_port: &ServicePort, frontends: Vec<FrontendReport>) -> PortReport {
    let mut policies = vec![TrafficPolicy::Cluster, TrafficPolicy::Local];
    policies.retain(|policy| frontends.iter().any(|frontend| frontend.policy == *policy));
    PortReport {
        service: service_port.key.service.clone(),
        name: service_port.key.name.to_string(),
        port: service_port.port,
        protocol: service_port.key.protocol,
        family: service_port.key.family,
        algorithm: service_port.policies.algorithm,
        affinity_seconds: service_port.policies.affinity.map(|timeout| timeout.as_secs()),
        external_policy: service_port.policies.external,
        client: None,
        path: None,
        frontends,
        endpoints: service_port.endpoints.iter().map(|one| endpoint(one, &policies)).collect(),
        findings: Vec::new(),
    }
}

pub fn frontend(
    service_port: &ServicePort,
    frontend: Frontend,
    clients: Clients,
    policy: TrafficPolicy,
) -> FrontendReport {
    FrontendReport {
        kind: frontend.kind,
        address: frontend.address,
        clients,
        source_ranges: service_port.source_ranges_of(frontend.kind).map(|ranges| ranges.to_vec()),
        policy,
        listener: None,
        rule: Rule::NotNeeded,
        reached_at: None,
        dials: Vec::new(),
        causes: Vec::new(),
    }
}

fn endpoint(endpoint: &Endpoint, policies: &[TrafficPolicy]) -> EndpointReport {
    EndpointReport {
        address: endpoint.address,
        pod: endpoint.pod.as_deref().map(Into::into),
        local: endpoint.local,
        external: !endpoint.has_node,
        used_for: policies.iter().copied().filter(|policy| endpoint.in_set(*policy)).collect(),
        unused_because: policies.iter().find_map(|policy| why_unused(endpoint, *policy)).map(Into::into),
        serving: endpoint.may_take_connections(),
        terminating: endpoint.terminating,
        ejected: false,
        connections: 0,
        errors: 0,
        dial: Dial::NotTried,
        client_dial: None,
        dial_is_inconclusive: false,
        isolated_by: Vec::new(),
        network_policy: None,
    }
}

/// The reasons are values in the JSON output.
fn why_unused(endpoint: &Endpoint, policy: TrafficPolicy) -> Option<&'static str> {
    if endpoint.in_set(policy) {
        return None;
    }
    Some(match endpoint {
        Endpoint { ready: false, terminating: false, .. } => "not ready",
        Endpoint { ready: false, serving: false, .. } => "terminating, and no longer serving",
        Endpoint { local: false, .. } if policy == TrafficPolicy::Local => {
            "on another node, and the traffic policy is Local"
        }
        Endpoint { ready: false, .. } => "terminating, and others are ready",
        Endpoint { ready: true, .. } => "topology hints prefer others for this node",
    })
}

/// The way back from a report, for code that reasons about endpoints.
pub fn as_model(endpoint: &EndpointReport) -> Endpoint {
    Endpoint {
        address: endpoint.address,
        pod: None,
        local: endpoint.local,
        has_node: !endpoint.external,
        ready: endpoint.serving && !endpoint.terminating,
        serving: endpoint.serving,
        terminating: endpoint.terminating,
        in_cluster_set: endpoint.used_for.contains(&TrafficPolicy::Cluster),
        in_local_set: endpoint.used_for.contains(&TrafficPolicy::Local),
    }
}
