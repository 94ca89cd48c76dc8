//! Follows a connection's way: the Service port, the rule, the listener, the endpoints.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use tokio::sync::oneshot;

use super::lookup::{self, Match};
use super::{dial, doctor, verdict};
use crate::admin::control::report::{
    Clients, Dial, EndpointReport, Explanation, Finding, FrontendReport, Level, PortReport, Rule, Target,
};
use crate::config::{Settings, Source};
use crate::daemon::audit_subject;
use crate::daemon::cluster_state::ClusterState;
use crate::daemon::listeners::Listeners;
use crate::daemon::proxy::Proxy;
use crate::intercept::AddressSupport;
use crate::model::TrafficPolicy::{self, Cluster, Local};
use crate::model::{Endpoint, EndpointScope, FrontendKind, Host, InterceptMode, ListenerId, Protocol, RedirectMatch};
use crate::sys;
use crate::sys::netlink::{Netlink, route};

const KERNEL_PATIENCE: Duration = Duration::from_secs(10);

/// Takes what it needs from the proxy at once. The slow part is the future, which borrows nothing.
pub fn begin(
    target: &Target,
    settings: &Settings,
    proxy: &Proxy,
    cluster: &ClusterState,
) -> impl Future<Output = Explanation> + use<> {
    let listeners = &proxy.listeners;
    let from_files = matches!(settings.source, Source::Manifests(_));
    let (matches, mut findings) = match lookup::find(target, &cluster.table, &cluster.host) {
        Ok(matches) => (matches, Vec::new()),
        Err(finding) => (Vec::new(), vec![finding]),
    };
    let mut names: BTreeSet<_> = matches.iter().map(|found| &found.service_port.key.service).collect();
    match target {
        Target::Service(name) => names.extend([name]),
        // The port may be one that was skipped.
        Target::Address(address) if matches.is_empty() => {
            names.extend(lookup::services_at(address.ip(), &cluster.table))
        }
        Target::Address(_) => {}
    }
    let notices: BTreeSet<_> = names.into_iter().flat_map(|name| cluster.table.notices_of(name)).collect();
    findings.extend(notices.into_iter().map(|notice| Level::Warning.because(notice)));
    findings.extend(proxy.rule_error.iter().map(|error| doctor::failing_rules(Level::Warning, error)));

    let mut ports: Vec<_> = matches.iter().map(|found| describe(found, target, listeners, &cluster.host)).collect();
    let problems_of = |Match { service_port, .. }: &Match| verdict::Problems {
        faults: listeners.faults().get(&service_port.key).cloned().unwrap_or_default(),
        limitations: listeners.limitations(service_port),
        full_quota: listeners.dataplane.port(&service_port.key).and_then(|port| port.full_quota()),
    };
    let problems: Vec<_> = matches.iter().map(problems_of).collect();
    let mut probes = Vec::new();
    for (p, (port, Match { service_port, .. })) in ports.iter().zip(&matches).enumerate() {
        let each = port.endpoints.iter().enumerate();
        probes.extend(
            each.filter_map(|(e, to)| Some(((p, e), listeners.dataplane.probe(&service_port.key, to.address)?))),
        );
    }
    // Should time run out, every port has had some dials, and the endpoints in use came first.
    probes.sort_by_key(|((p, e), _)| (ports[*p].endpoints[*e].used_for.is_empty(), *e));
    let (sender, redirects) = oneshot::channel();
    proxy.rules.read_back(move |redirects| drop(sender.send(redirects)));

    let (node, by_address) = (settings.node_name.clone(), matches!(target, Target::Address(_)));
    let asked: BTreeSet<_> = ports.iter().flat_map(|port| &port.frontends).map(|frontend| frontend.address).collect();
    let is_asked = |redirect: &RedirectMatch| asked.contains(&redirect.address);
    let subject = audit_subject::of(settings, listeners, matches.iter().map(|found| &*found.service_port), is_asked);
    let (modes, neighbourhood) = (listeners.modes.clone(), proxy.neighbourhood.clone());
    async move {
        let mode_of = |port: &PortReport| modes.of(port.family).unwrap_or(modes.first()).mode;
        let mode = ports.first().map_or(modes.first().mode, mode_of);
        let (dials, redirects, surroundings) = tokio::join!(
            dial::all(probes),
            tokio::time::timeout(KERNEL_PATIENCE, redirects),
            tokio::time::timeout(
                KERNEL_PATIENCE,
                tokio::task::spawn_blocking(move || doctor::in_the_way(&subject, &neighbourhood))
            ),
        );
        dials.into_iter().for_each(|((p, e), dial)| ports[p].endpoints[e].dial = dial);
        let redirects = redirects.ok().and_then(Result::ok);
        for (port, problems) in ports.iter_mut().zip(problems) {
            let mode = mode_of(port);
            for frontend in port.frontends.iter_mut().filter(|frontend| frontend.rule == Rule::Unknown) {
                frontend.rule =
                    redirects.as_ref().map_or(Rule::Unknown, |found| rule(frontend, port.protocol, mode, found));
            }
            port.findings = verdict::of(port, problems, by_address);
        }
        findings.extend(surroundings.ok().and_then(Result::ok).filter(|_| !ports.is_empty()).into_iter().flatten());
        if from_files {
            ports.iter_mut().flat_map(|port| &mut port.findings).chain(&mut findings).for_each(without_cluster);
        }
        let works = ports.iter().flat_map(|port| &port.findings).chain(&findings).all(|f| f.level != Level::Fault);
        Explanation { works, node, mode, ports, findings }
    }
}

/// Remedies that send the user to `kubectl` are of no use with `--manifests`.
fn without_cluster(finding: &mut Finding) {
    if let Some(remedy) = finding.remedy.as_mut().filter(|remedy| remedy.contains("`kubectl ")) {
        *remedy = "check the manifests and the proxy's log. A Service needs a clusterIP, and an EndpointSlice in its \
            namespace with the label kubernetes.io/service-name, ready endpoints, and ports of the same name and \
            protocol; a selector has no effect"
            .into();
    }
}

fn describe(found: &Match, target: &Target, listeners: &Listeners, host: &Host) -> PortReport {
    let (service_port, mut frontends) = (&found.service_port, frontends(found, listeners, host));
    // The direct way has a listener for a node port on each of the node's addresses.
    if let Target::Address(asked) = target
        && frontends.iter().any(|frontend| frontend.address == *asked)
    {
        frontends.retain(|frontend| frontend.address == *asked);
    }
    let policies: Vec<_> = [Cluster, Local].into_iter().filter(|p| frontends.iter().any(|f| f.policy == *p)).collect();
    let (port, now) = (listeners.dataplane.port(&service_port.key), sys::now_millis());
    let endpoints = service_port.endpoints.iter().map(|endpoint| EndpointReport {
        address: endpoint.address,
        local: endpoint.local,
        used_for: policies.iter().copied().filter(|policy| endpoint.in_set(*policy)).collect(),
        unused_because: policies.iter().find_map(|policy| why_unused(endpoint, *policy)).map(Into::into),
        serving: endpoint.ready || (endpoint.serving && endpoint.terminating),
        terminating: endpoint.terminating,
        set_aside: port.and_then(|port| port.balancer.backend(endpoint.address)).is_some_and(|b| b.is_ejected(now)),
        dial: Dial::NotTried,
    });
    PortReport {
        service: service_port.key.service.clone(),
        name: service_port.key.name.to_string(),
        port: service_port.port,
        protocol: service_port.key.protocol,
        family: service_port.key.family,
        algorithm: service_port.policies.algorithm,
        affinity_seconds: service_port.policies.affinity.map(|timeout| timeout.as_secs()),
        endpoints: endpoints.collect(),
        frontends,
        findings: Vec::new(),
    }
}

fn frontends(Match { service_port, only }: &Match, listeners: &Listeners, host: &Host) -> Vec<FrontendReport> {
    let mut reports = Vec::new();
    for plan in listeners.plans(service_port) {
        let listener = listeners.address_of(&ListenerId { port: service_port.key.clone(), role: plan.role });
        for (kind, RedirectMatch { address, .. }) in plan.redirects {
            if only.is_some_and(|only| only.kind != kind || (kind != FrontendKind::NodePort && only.address != address))
            {
                continue;
            }
            let is_split = kind != FrontendKind::ClusterIp && service_port.policies.external == Local;
            let audiences = match plan.admission.scope {
                EndpointScope::Set(policy) => vec![(if is_split { Clients::Inside } else { Clients::All }, policy)],
                EndpointScope::Outside => vec![(Clients::Outside, Local)],
                EndpointScope::BySource(_) => vec![(Clients::Inside, Cluster), (Clients::Outside, Local)],
            };
            let rule = match listeners.modes.of(service_port.key.family).map(|mode| (mode.mode, mode.address_support)) {
                Some((InterceptMode::Direct, _)) if host.owns(address.ip()) => Rule::NotNeeded,
                Some((InterceptMode::Direct, AddressSupport::WholeClusterIps)) => local_route(address),
                _ => Rule::Unknown,
            };
            let ranges = service_port.source_ranges.as_deref().filter(|_| kind == FrontendKind::LoadBalancerIp);
            reports.extend(audiences.into_iter().map(|(clients, policy)| FrontendReport {
                kind,
                address,
                clients,
                source_ranges: ranges.map(Vec::from),
                policy,
                listener,
                rule,
            }));
        }
    }
    reports.sort_by_key(|report| (report.kind, report.address));
    reports
}

fn local_route(address: SocketAddr) -> Rule {
    match Netlink::route().and_then(|mut netlink| route::next_hop(&mut netlink, address.ip())) {
        Ok(hop) if hop.is_local() => Rule::Present,
        _ => Rule::Missing,
    }
}

fn rule(
    frontend: &FrontendReport,
    protocol: Protocol,
    mode: InterceptMode,
    kernel: &BTreeMap<RedirectMatch, u16>,
) -> Rule {
    let outside = frontend.clients == Clients::Outside && mode != InterceptMode::Direct;
    let leads_to = kernel.get(&RedirectMatch { protocol, address: frontend.address, outside });
    match leads_to.is_some_and(|port| frontend.listener.is_none_or(|listener| listener.port() == *port)) {
        true => Rule::Present,
        false => Rule::Missing,
    }
}

fn why_unused(endpoint: &Endpoint, policy: TrafficPolicy) -> Option<&'static str> {
    Some(match endpoint {
        _ if endpoint.in_set(policy) => return None,
        Endpoint { ready: false, terminating: false, .. } => "not ready",
        Endpoint { ready: false, serving: false, .. } => "terminating, and no longer serving",
        Endpoint { local: false, .. } if policy == Local => "on another node, and the traffic policy is Local",
        Endpoint { ready: false, .. } => "terminating, and others are ready",
        Endpoint { ready: true, .. } => "topology hints prefer others for this node",
    })
}
