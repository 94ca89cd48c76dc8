//! Follows a connection's path: the Service port, the rule, the listener, the endpoints.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::access::Protection;
use super::cause::{BesideCause, ProxyCause, TargetCause};
use super::client::Place;
use super::finding::{Finding, Wording};
use super::path::PathSnapshot;
use super::snapshot::{ExplainInput, FrontendSnapshot, PortSnapshot};
use super::verdict::{self, KnownProblems};
use super::{access_verdict, dial, neighbours};
use crate::admin::control::report::{
    Clients, Dial, EndpointReport, Explanation, FrontendReport, Level, PortReport, Rule, Target, Verdict,
};
use crate::dataplane::Probe;
use crate::listeners::Placement;
use crate::model::TrafficPolicy::{self, Cluster, Local};
use crate::model::{Endpoint, EndpointScope, RedirectMatch};

/// How long reading the kernel's rules may take. The report then goes without them.
const KERNEL_TIMEOUT: Duration = Duration::from_secs(10);

/// The redirects that the kernel has, each with its listener's port, if they could be read.
type InForce<'a> = Option<&'a BTreeMap<RedirectMatch, u16>>;

pub async fn run(input: ExplainInput, wording: Wording) -> Explanation {
    let mut findings = input.client_findings;
    let mut snapshots = input.ports.unwrap_or_else(|cause| {
        findings.push(no_port(cause, input.modes.is_beside()));
        Vec::new()
    });
    for notice in input.notices {
        findings.push(Finding::warning(TargetCause::Notice(notice)));
    }
    let stale = input.staleness.is_some();
    findings.extend(input.staleness.map(|staleness| Finding::warning(ProxyCause::Stale(staleness))));
    if let Some((family, error)) = input.rule_failures.into_iter().next() {
        findings.push(Finding::warning(ProxyCause::RulesFail(family, error)));
    }

    let needs_kube_proxy = snapshots.iter().filter_map(|port| port.path.as_ref()).any(PathSnapshot::is_in_kernel);
    let in_the_way =
        spawn_blocking(move || neighbours::in_the_way(&input.subject, &input.neighbourhood, needs_kube_proxy));
    let (dials, in_force, in_the_way) = tokio::join!(
        dial::all(take_probes(&mut snapshots)),
        timeout(KERNEL_TIMEOUT, input.redirects_in_force),
        timeout(KERNEL_TIMEOUT, in_the_way),
    );
    let in_force = in_force.ok().and_then(Result::ok);
    let mut ports: Vec<_> = snapshots.iter().map(|snapshot| describe(snapshot, in_force.as_ref())).collect();
    for (position, dial) in dials {
        let snapshot = &snapshots[position.port];
        let is_in_kernel = ports[position.port].is_in_kernel();
        let endpoint = &mut ports[position.port].endpoints[position.endpoint];
        // A plugin drops what it denies, or rejects it as a closed port would.
        endpoint.dial_is_inconclusive =
            matches!(dial, Dial::Timeout | Dial::Refused) && only_we_are_shut_out(snapshot, endpoint, is_in_kernel);
        endpoint.dial = dial;
    }
    let asked_by_address = matches!(input.target, Target::Address(_));
    for (port, snapshot) in ports.iter_mut().zip(snapshots) {
        let known = KnownProblems {
            unserved: snapshot.frontends.iter().filter_map(|frontend| frontend.unserved).collect(),
            limitations: snapshot.limitations,
            full_quota: snapshot.full_quota,
            source_port_shortage: snapshot.source_port_shortage,
        };
        let is_from_afar =
            snapshot.origin.is_some_and(|origin| matches!(origin.place, Place::OtherNode | Place::Unknown));
        let mut found = verdict::of(port, known, asked_by_address || is_from_afar, input.policy_mode);
        for (level, cause) in access_verdict::causes(port, &snapshot.protections, input.policy_mode) {
            found.push(Finding::new(level, cause));
        }
        if let Some(path) = &snapshot.path {
            found.extend(path.findings(port.family, input.from.is_some()));
        }
        port.findings = found.iter().map(|one| wording.report(one)).collect();
    }
    if let Ok(Ok(found)) = in_the_way
        && !ports.is_empty()
    {
        let worst = if ports.iter().any(PortReport::leads_to_proxy) { Level::Fault } else { Level::Warning };
        findings.extend(found.into_iter().map(|finding| Finding::new(finding.level.min(worst), finding.cause)));
    }

    let findings: Vec<_> = findings.iter().map(|finding| wording.report(finding)).collect();
    let works = ports.iter().flat_map(|port| &port.findings).chain(&findings).all(|one| one.level != Level::Fault);
    let capabilities = ports.first().and_then(|port| input.modes.of(port.family)).unwrap_or(input.modes.first());
    Explanation {
        works,
        stale,
        node: input.node,
        mode: capabilities.mode,
        policy_mode: input.policy_mode,
        from: input.from,
        ports,
        findings,
    }
}

fn no_port(cause: TargetCause, is_beside_kube_proxy: bool) -> Finding {
    match cause {
        TargetCause::NodePortNotOnAddress { address, service } if is_beside_kube_proxy => {
            Finding::skipped(BesideCause::NodePortNotWatched { address, service })
        }
        _ => Finding::fault(cause),
    }
}

/// Whether the endpoint's policies deny our own dial, while the clients in question come from another address.
fn only_we_are_shut_out(snapshot: &PortSnapshot, endpoint: &EndpointReport, is_in_kernel: bool) -> bool {
    let clients_have_own_address = match &endpoint.network_policy {
        _ if snapshot.origin.is_some_and(|origin| origin.place == Place::ThisNode) => false,
        _ if is_in_kernel => true,
        // `audit` serves a client that is denied, but from the node's address.
        Some(assessment) => assessment.address_lost.is_none() && assessment.verdict != Verdict::Denied,
        None => snapshot.can_keep_addresses,
    };
    let protection = snapshot.protections.get(&endpoint.address);
    clients_have_own_address && matches!(protection, Some(Protection::Isolated { shuts_out_node: true, .. }))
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
        let mut all = snapshot.frontends.iter().flat_map(|frontend| audiences(snapshot, frontend));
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
        dial_is_inconclusive: false,
        isolated_by: match snapshot.protections.get(&endpoint.address) {
            Some(Protection::Isolated { policies, .. }) => policies.clone(),
            Some(Protection::Unseen) | None => Vec::new(),
        },
        network_policy: snapshot.assessments.get(&endpoint.address).cloned(),
    });
    PortReport {
        service: service_port.key.service.clone(),
        name: service_port.key.name.to_string(),
        port: service_port.port,
        protocol: service_port.key.protocol,
        family: service_port.key.family,
        algorithm: service_port.policies.algorithm,
        affinity_seconds: service_port.policies.affinity.map(|timeout| timeout.as_secs()),
        client: snapshot.origin.map(|origin| origin.ip),
        path: snapshot.path.as_ref().map(PathSnapshot::report),
        endpoints: endpoints.collect(),
        frontends: describe_frontends(snapshot, in_force),
        findings: Vec::new(),
    }
}

fn describe_frontends(snapshot: &PortSnapshot, in_force: InForce) -> Vec<FrontendReport> {
    let mut reports = Vec::new();
    for frontend in &snapshot.frontends {
        for (clients, policy) in audiences(snapshot, frontend) {
            reports.push(FrontendReport {
                kind: frontend.kind,
                address: frontend.redirect.address,
                clients,
                source_ranges: snapshot.service_port.source_ranges_of(frontend.kind).map(|ranges| ranges.to_vec()),
                policy,
                listener: frontend.listener,
                rule: if snapshot.is_left_alone() { Rule::NotNeeded } else { rule(frontend, in_force) },
            });
        }
    }
    reports
}

/// The kinds of client that a frontend's listener gets, each with the traffic policy that holds for it.
fn audiences(snapshot: &PortSnapshot, frontend: &FrontendSnapshot) -> Vec<(Clients, TrafficPolicy)> {
    match frontend.scope {
        EndpointScope::Set(policy) if snapshot.parts_outsiders(frontend) => vec![(Clients::Inside, policy)],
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
