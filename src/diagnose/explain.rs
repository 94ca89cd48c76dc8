//! Follows a connection's path: the Service port, the rule, the listener, the endpoints.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::cause::{ProxyCause, TargetCause};
use super::finding::{Finding, Wording};
use super::snapshot::{ExplainInput, FrontendSnapshot, PortSnapshot};
use super::verdict::{self, KnownProblems};
use super::{dial, neighbours};
use crate::admin::control::report::{
    Clients, Dial, EndpointReport, Explanation, FrontendReport, Level, PortReport, Rule, Target,
};
use crate::dataplane::Probe;
use crate::listeners::Placement;
use crate::model::TrafficPolicy::{self, Cluster, Local};
use crate::model::{Endpoint, EndpointScope, FrontendKind, RedirectMatch, ServicePort};

/// How long reading the kernel's rules may take. The report then goes without them.
const KERNEL_TIMEOUT: Duration = Duration::from_secs(10);

/// The redirects that the kernel has, each with its listener's port, if they could be read.
type InForce<'a> = Option<&'a BTreeMap<RedirectMatch, u16>>;

pub async fn run(input: ExplainInput, wording: Wording) -> Explanation {
    let mut findings = Vec::new();
    let mut snapshots = input.ports.unwrap_or_else(|cause| {
        findings.push(Finding::fault(cause));
        Vec::new()
    });
    for notice in input.notices {
        findings.push(Finding::warning(TargetCause::Notice(notice)));
    }
    if let Some((family, error)) = input.rule_failures.into_iter().next() {
        findings.push(Finding::warning(ProxyCause::RulesFail(family, error)));
    }

    let in_the_way = spawn_blocking(move || neighbours::in_the_way(&input.subject, &input.neighbourhood));
    let (dials, in_force, in_the_way) = tokio::join!(
        dial::all(take_probes(&mut snapshots)),
        timeout(KERNEL_TIMEOUT, input.redirects_in_force),
        timeout(KERNEL_TIMEOUT, in_the_way),
    );
    let in_force = in_force.ok().and_then(Result::ok);
    let mut ports: Vec<_> = snapshots.iter().map(|snapshot| describe(snapshot, in_force.as_ref())).collect();
    for (position, dial) in dials {
        ports[position.port].endpoints[position.endpoint].dial = dial;
    }
    let asked_by_address = matches!(input.target, Target::Address(_));
    for (port, snapshot) in ports.iter_mut().zip(snapshots) {
        let known = KnownProblems {
            unserved: snapshot.frontends.iter().filter_map(|frontend| frontend.unserved).collect(),
            limitations: snapshot.limitations,
            full_quota: snapshot.full_quota,
        };
        port.findings = verdict::of(port, known, asked_by_address).iter().map(|one| wording.report(one)).collect();
    }
    if let Ok(Ok(found)) = in_the_way
        && !ports.is_empty()
    {
        findings.extend(found);
    }

    let findings: Vec<_> = findings.iter().map(|finding| wording.report(finding)).collect();
    let works = ports.iter().flat_map(|port| &port.findings).chain(&findings).all(|one| one.level != Level::Fault);
    let capabilities = ports.first().and_then(|port| input.modes.of(port.family)).unwrap_or(input.modes.first());
    Explanation { works, node: input.node, mode: capabilities.mode, ports, findings }
}

/// Where in the reports the result of a dial belongs.
struct Position {
    port: usize,
    endpoint: usize,
}

/// Should time run out, every port has had some dials, and the endpoints in use have come first.
fn take_probes(snapshots: &mut [PortSnapshot]) -> Vec<(Position, Probe)> {
    let mut probes = Vec::new();
    for (port, snapshot) in snapshots.iter_mut().enumerate() {
        let policies = policies_of(snapshot);
        for (index, endpoint) in snapshot.service_port.endpoints.iter().enumerate() {
            if let Some(probe) = snapshot.probes.remove(&endpoint.address) {
                let is_unused = !policies.iter().any(|policy| endpoint.in_set(*policy));
                probes.push((is_unused, Position { port, endpoint: index }, probe));
            }
        }
    }
    probes.sort_by_key(|(is_unused, position, _)| (*is_unused, position.endpoint));
    probes.into_iter().map(|(_, position, probe)| (position, probe)).collect()
}

/// The traffic policies that hold for some client of the frontends that were asked about.
fn policies_of(snapshot: &PortSnapshot) -> Vec<TrafficPolicy> {
    let holds = |policy: &TrafficPolicy| {
        let mut all = snapshot.frontends.iter().flat_map(|frontend| audiences(&snapshot.service_port, frontend));
        all.any(|(_, other)| other == *policy)
    };
    [Cluster, Local].into_iter().filter(holds).collect()
}

/// The report has no dials and no findings yet.
fn describe(snapshot: &PortSnapshot, in_force: InForce) -> PortReport {
    let service_port = &snapshot.service_port;
    let policies = policies_of(snapshot);
    let endpoints = service_port.endpoints.iter().map(|endpoint| EndpointReport {
        address: endpoint.address,
        local: endpoint.local,
        used_for: policies.iter().copied().filter(|policy| endpoint.in_set(*policy)).collect(),
        unused_because: policies.iter().find_map(|policy| why_unused(endpoint, *policy)).map(Into::into),
        serving: endpoint.may_take_connections(),
        terminating: endpoint.terminating,
        ejected: snapshot.ejected.contains(&endpoint.address),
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
        frontends: describe_frontends(snapshot, in_force),
        findings: Vec::new(),
    }
}

fn describe_frontends(snapshot: &PortSnapshot, in_force: InForce) -> Vec<FrontendReport> {
    let mut reports = Vec::new();
    for frontend in &snapshot.frontends {
        for (clients, policy) in audiences(&snapshot.service_port, frontend) {
            reports.push(FrontendReport {
                kind: frontend.kind,
                address: frontend.redirect.address,
                clients,
                source_ranges: snapshot.service_port.source_ranges_of(frontend.kind).map(|ranges| ranges.to_vec()),
                policy,
                listener: frontend.listener,
                rule: rule(frontend, in_force),
            });
        }
    }
    reports
}

/// The kinds of client that a frontend's listener gets, each with the traffic policy that holds for it.
fn audiences(service_port: &ServicePort, frontend: &FrontendSnapshot) -> Vec<(Clients, TrafficPolicy)> {
    let outsiders_go_elsewhere = frontend.kind != FrontendKind::ClusterIp && service_port.policies.external == Local;
    match frontend.scope {
        EndpointScope::Set(policy) if outsiders_go_elsewhere => vec![(Clients::Inside, policy)],
        EndpointScope::Set(policy) => vec![(Clients::All, policy)],
        EndpointScope::Outside => vec![(Clients::Outside, Local)],
        EndpointScope::BySource(_) => vec![(Clients::Inside, Cluster), (Clients::Outside, Local)],
    }
}

fn rule(frontend: &FrontendSnapshot, in_force: InForce) -> Rule {
    if matches!(frontend.placement, Placement::NodeAddress { .. }) {
        return Rule::NotNeeded;
    }
    let Some(in_force) = in_force else { return Rule::Unknown };
    match in_force.get(&frontend.redirect) {
        Some(port) if frontend.listener.is_none_or(|listener| listener.port() == *port) => Rule::Present,
        _ => Rule::Missing,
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
        Endpoint { local: false, .. } if policy == Local => "on another node, and the traffic policy is Local",
        Endpoint { ready: false, .. } => "terminating, and others are ready",
        Endpoint { ready: true, .. } => "topology hints prefer others for this node",
    })
}
