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
use crate::daemon::proxy::Proxy;
use crate::daemon::services::Services;
use crate::daemon::world::World;
use crate::intercept::Reach;
use crate::model::TrafficPolicy::{self, Cluster, Local};
use crate::model::{Capture, Endpoint, FrontendKind, Host, ListenerId, Protocol, Selection, Way};
use crate::sys;
use crate::sys::netlink::{Netlink, route};

const KERNEL_PATIENCE: Duration = Duration::from_secs(10);

/// Takes what it needs from the proxy at once. The slow part is the future, which borrows nothing.
pub fn begin(
    target: &Target,
    settings: &Settings,
    proxy: &Proxy,
    world: &World,
) -> impl Future<Output = Explanation> + use<> {
    let services = &proxy.services;
    let from_files = matches!(settings.source, Source::Manifests(_));
    let (matches, mut findings) = match lookup::find(target, &world.table, &world.host) {
        Ok(matches) => (matches, Vec::new()),
        Err(finding) => (Vec::new(), vec![finding]),
    };
    let mut names: BTreeSet<_> = matches.iter().map(|found| &found.row.key.service).collect();
    match target {
        Target::Service(name) => names.extend([name]),
        // The port may be one that was skipped.
        Target::Address(address) if matches.is_empty() => names.extend(lookup::services_at(address.ip(), &world.table)),
        Target::Address(_) => {}
    }
    let notices: BTreeSet<_> = names.into_iter().flat_map(|name| world.table.notices_of(name)).collect();
    findings.extend(notices.into_iter().map(|notice| Level::Warning.because(notice)));
    findings.extend(proxy.rule_error.iter().map(|error| doctor::failing_rules(Level::Warning, error)));

    let mut ports: Vec<_> = matches.iter().map(|found| describe(found, target, services, &world.host)).collect();
    let problems_of = |Match { row, .. }: &Match| verdict::Problems {
        faults: services.faults().get(&row.key).cloned().unwrap_or_default(),
        limitations: services.limitations(row),
        full_share: services.dataplane.port(&row.key).and_then(|port| port.full_share()),
    };
    let problems: Vec<_> = matches.iter().map(problems_of).collect();
    let mut probes = Vec::new();
    for (p, (port, Match { row, .. })) in ports.iter().zip(&matches).enumerate() {
        let each = port.endpoints.iter().enumerate();
        probes.extend(each.filter_map(|(e, to)| Some(((p, e), services.dataplane.probe(&row.key, to.address)?))));
    }
    // Should time run out, every port has had some dials, and the endpoints in use came first.
    probes.sort_by_key(|((p, e), _)| (ports[*p].endpoints[*e].used_for.is_empty(), *e));
    let (sender, captures) = oneshot::channel();
    proxy.rules.read_back(move |captures| drop(sender.send(captures)));

    let (node, by_address) = (settings.node_name.clone(), matches!(target, Target::Address(_)));
    let asked: BTreeSet<_> = ports.iter().flat_map(|port| &port.frontends).map(|frontend| frontend.address).collect();
    let is_asked = |capture: &Capture| asked.contains(&capture.address);
    let subject = audit_subject::of(settings, services, matches.iter().map(|found| &*found.row), is_asked);
    let (ways, neighbourhood) = (services.ways.clone(), proxy.neighbourhood.clone());
    async move {
        let way_of = |port: &PortReport| ways.of(port.family).unwrap_or(ways.first()).way;
        let way = ports.first().map_or(ways.first().way, way_of);
        let (dials, captures, surroundings) = tokio::join!(
            dial::all(probes),
            tokio::time::timeout(KERNEL_PATIENCE, captures),
            tokio::time::timeout(
                KERNEL_PATIENCE,
                tokio::task::spawn_blocking(move || doctor::in_the_way(&subject, &neighbourhood))
            ),
        );
        dials.into_iter().for_each(|((p, e), dial)| ports[p].endpoints[e].dial = dial);
        let captures = captures.ok().and_then(Result::ok);
        for (port, problems) in ports.iter_mut().zip(problems) {
            let way = way_of(port);
            for frontend in port.frontends.iter_mut().filter(|frontend| frontend.rule == Rule::Unknown) {
                frontend.rule =
                    captures.as_ref().map_or(Rule::Unknown, |found| rule(frontend, port.protocol, way, found));
            }
            port.findings = verdict::of(port, problems, by_address);
        }
        findings.extend(surroundings.ok().and_then(Result::ok).filter(|_| !ports.is_empty()).into_iter().flatten());
        if from_files {
            ports.iter_mut().flat_map(|port| &mut port.findings).chain(&mut findings).for_each(without_cluster);
        }
        let works = ports.iter().flat_map(|port| &port.findings).chain(&findings).all(|f| f.level != Level::Fault);
        Explanation { works, node, way, ports, findings }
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

fn describe(found: &Match, target: &Target, services: &Services, host: &Host) -> PortReport {
    let (row, mut frontends) = (&found.row, frontends(found, services, host));
    // The direct way has a listener for a node port on each of the node's addresses.
    if let Target::Address(asked) = target
        && frontends.iter().any(|frontend| frontend.address == *asked)
    {
        frontends.retain(|frontend| frontend.address == *asked);
    }
    let policies: Vec<_> = [Cluster, Local].into_iter().filter(|p| frontends.iter().any(|f| f.policy == *p)).collect();
    let (port, now) = (services.dataplane.port(&row.key), sys::now_millis());
    let endpoints = row.endpoints.iter().map(|endpoint| EndpointReport {
        address: endpoint.address,
        local: endpoint.local,
        used_for: policies.iter().copied().filter(|policy| endpoint.in_set(*policy)).collect(),
        unused_because: policies.iter().find_map(|policy| why_unused(endpoint, *policy)).map(Into::into),
        serving: endpoint.ready || (endpoint.serving && endpoint.terminating),
        terminating: endpoint.terminating,
        set_aside: port.and_then(|port| port.balancer.backend(endpoint.address)).is_some_and(|b| b.is_set_aside(now)),
        dial: Dial::NotTried,
    });
    PortReport {
        service: row.key.service.clone(),
        name: row.key.name.to_string(),
        port: row.port,
        protocol: row.key.protocol,
        family: row.key.family,
        algorithm: row.policies.algorithm,
        affinity_seconds: row.policies.affinity.map(|timeout| timeout.as_secs()),
        endpoints: endpoints.collect(),
        frontends,
        findings: Vec::new(),
    }
}

fn frontends(Match { row, only }: &Match, services: &Services, host: &Host) -> Vec<FrontendReport> {
    let mut reports = Vec::new();
    for plan in services.plans(row) {
        let listener = services.address_of(&ListenerId { port: row.key.clone(), role: plan.role });
        for (kind, Capture { address, .. }) in plan.captures {
            if only.is_some_and(|only| only.kind != kind || (kind != FrontendKind::NodePort && only.address != address))
            {
                continue;
            }
            let is_split = kind != FrontendKind::ClusterIp && row.policies.external == Local;
            let audiences = match plan.admission.selection {
                Selection::Set(policy) => vec![(if is_split { Clients::Inside } else { Clients::All }, policy)],
                Selection::Outside => vec![(Clients::Outside, Local)],
                Selection::BySource(_) => vec![(Clients::Inside, Cluster), (Clients::Outside, Local)],
            };
            let rule = match services.ways.of(row.key.family).map(|way| (way.way, way.reach)) {
                Some((Way::Direct, _)) if host.owns(address.ip()) => Rule::NotNeeded,
                Some((Way::Direct, Reach::WholeClusterIps)) => local_route(address),
                _ => Rule::Unknown,
            };
            let ranges = row.source_ranges.as_deref().filter(|_| kind == FrontendKind::LoadBalancerIp);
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

fn rule(frontend: &FrontendReport, protocol: Protocol, way: Way, kernel: &BTreeMap<Capture, u16>) -> Rule {
    let outside = frontend.clients == Clients::Outside && way != Way::Direct;
    let leads_to = kernel.get(&Capture { protocol, address: frontend.address, outside });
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
