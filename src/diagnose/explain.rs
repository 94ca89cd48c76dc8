//! Follows a connection's path: the Service port, the rule, the listener, the endpoints.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::access::Protection;
use super::api_access::look_up_pod;
use super::cause::{BesideCause, ProxyCause, TargetCause};
use super::client::Place;
use super::finding::{Finding, Wording};
use super::path::PathSnapshot;
use super::snapshot::{ExplainInput, FrontendSnapshot, PortSnapshot};
use super::verdict::{self, KnownProblems};
use super::{access_verdict, dial, neighbours, outline};
use crate::admin::control::report::{
    Clients, Dial, EndpointReport, Explanation, FrontendReport, Level, PortReport, Rule, Verdict,
};
use crate::dataplane::Probe;
use crate::listeners::Placement;
use crate::model::TrafficPolicy::{self, Cluster, Local};
use crate::model::{EndpointScope, Frontend, FrontendKind, PolicyMode, Protocol, RedirectMatch};
use crate::sys;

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
    let is_client_known = snapshots.iter().any(|port| port.origin.is_some());
    let (from_addresses, dials, in_force, in_the_way) = tokio::join!(
        look_up_pod(input.source, input.from.as_ref().filter(|_| !is_client_known)),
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
        let may_be_filtered = matches!(dial, Dial::Timeout | Dial::Refused);
        endpoint.dial = dial;
        endpoint.dial_is_inconclusive = may_be_filtered
            && (only_we_are_shut_out(snapshot, endpoint, is_in_kernel)
                || (!is_in_kernel && may_admit_only_clients(snapshot, endpoint)));
    }
    let asked_by_address = input.target.service().is_none();
    for (port, snapshot) in ports.iter_mut().zip(snapshots) {
        let found = judge(port, snapshot, asked_by_address, input.from.is_some(), input.policy_mode);
        port.findings = found.iter().map(|one| wording.report(one)).collect();
    }
    if let Ok(Ok(found)) = in_the_way
        && !ports.is_empty()
    {
        let worst = if ports.iter().any(PortReport::leads_to_proxy) { Level::Fault } else { Level::Warning };
        findings.extend(found.into_iter().map(|finding| Finding::new(finding.level.min(worst), finding.cause)));
    }

    let findings: Vec<_> = findings.iter().map(|finding| wording.report(finding)).collect();
    let capabilities = ports.first().and_then(|port| input.modes.of(port.family)).unwrap_or(input.modes.first());
    let mut explanation = Explanation {
        works: false,
        proven: false,
        stale,
        node: input.node,
        mode: Some(capabilities.mode),
        network_namespace: Some(sys::process::network_namespace()),
        policy_mode: input.policy_mode,
        from: input.from,
        from_addresses,
        ports,
        findings,
        not_checked: Vec::new(),
        cure: None,
    };
    explanation.works = !explanation.has_fault();
    explanation
}

fn judge(
    port: &PortReport,
    snapshot: PortSnapshot,
    asked_by_address: bool,
    names_client: bool,
    mode: PolicyMode,
) -> Vec<Finding> {
    let known = KnownProblems {
        unserved: snapshot.frontends.iter().filter_map(|frontend| frontend.unserved).collect(),
        limitations: snapshot.limitations,
        full_quota: snapshot.full_quota,
        source_port_shortage: snapshot.source_port_shortage,
    };
    let is_from_afar = snapshot.origin.is_some_and(|origin| matches!(origin.place, Place::OtherNode | Place::Unknown));
    let mut found = verdict::of(port, known, asked_by_address || is_from_afar, mode);
    for (level, cause) in snapshot.counters.causes(port) {
        found.push(Finding::new(level, cause));
    }
    for (level, cause) in access_verdict::causes(port, &snapshot.protections, mode) {
        found.push(Finding::new(level, cause));
    }
    if let Some(path) = &snapshot.path {
        found.extend(path.findings(port.family, names_client));
    }
    found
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

/// Whether the endpoint sees clients' own addresses, so that a firewall may let those in and not the node's.
fn may_admit_only_clients(snapshot: &PortSnapshot, endpoint: &EndpointReport) -> bool {
    let shows_outsiders = snapshot.service_port.shows_outsiders() && endpoint.local;
    let is_about_outsiders = match snapshot.origin {
        Some(origin) => origin.is_external,
        None => snapshot.frontends.iter().all(|frontend| frontend.kind != FrontendKind::ClusterIp),
    };
    let is_about_pods = snapshot.origin.is_none_or(|origin| origin.place != Place::ThisNode && !origin.is_external);
    let all_are_kept = (snapshot.keeps_pod_addresses && is_about_pods) || (shows_outsiders && is_about_outsiders);
    let some_are_kept = all_are_kept || (shows_outsiders && snapshot.origin.is_none());
    // A UDP flow counts before its endpoint has answered.
    let has_served = snapshot.service_port.key.protocol == Protocol::Tcp
        && endpoint.connections > endpoint.errors
        && !endpoint.ejected;
    // Without a client's success to go by, a refusal is far more likely a closed port.
    let is_untried = endpoint.errors == 0 && endpoint.dial == Dial::Timeout;
    snapshot.can_keep_addresses && ((some_are_kept && has_served) || (all_are_kept && is_untried))
}

/// Where in the reports the result of a dial belongs.
struct Position {
    port: usize,
    endpoint: usize,
}

/// Should time run out, every port has had some dials, and the endpoints in use have come first.
fn take_probes(snapshots: &mut [PortSnapshot]) -> Vec<(Position, Probe, &'static [u8])> {
    let mut probes = Vec::new();
    for (port, snapshot) in snapshots.iter_mut().enumerate() {
        let policies = policies_of(snapshot);
        for (index, endpoint) in snapshot.service_port.endpoints.iter().enumerate() {
            if let Some(probe) = snapshot.probes.remove(&endpoint.address) {
                let is_unused = !policies.iter().any(|policy| endpoint.in_set(*policy));
                let datagram = dial::datagram_for(snapshot.service_port.port);
                probes.push((is_unused, Position { port, endpoint: index }, probe, datagram));
            }
        }
    }
    probes.sort_by_key(|(is_unused, position, ..)| (*is_unused, position.endpoint));
    probes.into_iter().map(|(_, position, probe, datagram)| (position, probe, datagram)).collect()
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
    let mut report = outline::port(&snapshot.service_port, describe_frontends(snapshot, in_force));
    report.client = snapshot.origin.map(|origin| origin.ip);
    report.path = snapshot.path.as_ref().map(PathSnapshot::report);
    for endpoint in &mut report.endpoints {
        let counters = snapshot.counters.of_endpoint(endpoint.address);
        endpoint.ejected = counters.is_ejected;
        endpoint.connections = counters.connections;
        endpoint.errors = counters.errors;
        if let Some(Protection::Isolated { policies, .. }) = snapshot.protections.get(&endpoint.address) {
            endpoint.isolated_by = policies.clone();
        }
        endpoint.network_policy = snapshot.assessments.get(&endpoint.address).cloned();
    }
    report
}

fn describe_frontends(snapshot: &PortSnapshot, in_force: InForce) -> Vec<FrontendReport> {
    let mut reports = Vec::new();
    for frontend in &snapshot.frontends {
        for (clients, policy) in audiences(snapshot, frontend) {
            let address = Frontend { kind: frontend.kind, address: frontend.redirect.address };
            reports.push(FrontendReport {
                listener: frontend.listener,
                rule: if snapshot.is_left_alone() { Rule::NotNeeded } else { rule(frontend, in_force) },
                reached_at: frontend.reached_at,
                ..outline::frontend(&snapshot.service_port, address, clients, policy)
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
