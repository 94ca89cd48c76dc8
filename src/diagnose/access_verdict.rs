//! Draws the findings on NetworkPolicy from the facts about one Service port.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use super::access::Protection;
use super::cause::{AccessCause, EndpointsLeft, Refusal};
use crate::admin::control::report::{Assessment, EndpointReport, Grounds, Level, PortReport, Ruling, Verdict};
use crate::model::{ObjectName, PolicyMode, TrafficPolicy};

pub fn causes(
    port: &PortReport,
    protections: &BTreeMap<SocketAddr, Protection>,
    mode: PolicyMode,
) -> Vec<(Level, AccessCause)> {
    let used: Vec<_> = port.endpoints.iter().filter(|endpoint| !endpoint.used_for.is_empty()).collect();
    let mut causes = Vec::new();
    if port.client.is_none() {
        causes.extend(isolated(&used));
        if port.leads_to_proxy() {
            causes.extend(unseen(&used, protections, mode));
        }
    } else if port.is_in_kernel() {
        let denied = addresses(&used, |endpoint| endpoint.verdict() == Verdict::Denied);
        if !denied.is_empty() {
            causes.push((Level::Warning, AccessCause::DeniedInKernel(denied)));
        }
    } else {
        causes.extend(refusals(&used, mode));
        causes.extend(lost_addresses(&used, protections, mode));
    }
    let unchecked = addresses(&used, |endpoint| {
        endpoint.dial_is_inconclusive && !endpoint.isolated_by.is_empty() && endpoint.takes_client(mode)
    });
    if !unchecked.is_empty() {
        causes.push((Level::Skipped, AccessCause::NotChecked(unchecked)));
    }
    causes
}

fn addresses(endpoints: &[&EndpointReport], is_wanted: impl Fn(&EndpointReport) -> bool) -> Vec<SocketAddr> {
    endpoints.iter().filter(|endpoint| is_wanted(endpoint)).map(|endpoint| endpoint.address).collect()
}

fn sorted_once<'a>(names: impl Iterator<Item = &'a ObjectName>) -> Vec<ObjectName> {
    names.collect::<BTreeSet<_>>().into_iter().cloned().collect()
}

fn isolated(used: &[&EndpointReport]) -> Option<(Level, AccessCause)> {
    let endpoints = addresses(used, |endpoint| !endpoint.isolated_by.is_empty());
    let policies = sorted_once(used.iter().flat_map(|endpoint| &endpoint.isolated_by));
    (!endpoints.is_empty()).then_some((Level::Ok, AccessCause::Isolated { endpoints, policies }))
}

fn unseen(
    used: &[&EndpointReport],
    protections: &BTreeMap<SocketAddr, Protection>,
    mode: PolicyMode,
) -> Option<(Level, AccessCause)> {
    let endpoints = addresses(used, |endpoint| protections.get(&endpoint.address) == Some(&Protection::Unseen));
    (!endpoints.is_empty()).then_some((Level::Warning, AccessCause::UnseenEndpoints { endpoints, mode }))
}

fn endpoints_left(used: &[&EndpointReport]) -> EndpointsLeft {
    let is_allowed = |endpoint: &&&EndpointReport| endpoint.verdict() == Verdict::Allowed;
    let local = || used.iter().filter(|endpoint| endpoint.used_for.contains(&TrafficPolicy::Local));
    if !used.iter().any(|endpoint| is_allowed(&endpoint)) {
        EndpointsLeft::None
    } else if local().next().is_some() && local().find(is_allowed).is_none() {
        EndpointsLeft::NoneOnThisNode
    } else {
        EndpointsLeft::Some
    }
}

fn refusals(used: &[&EndpointReport], mode: PolicyMode) -> Vec<(Level, AccessCause)> {
    let left = endpoints_left(used);
    let refusal = |verdict| {
        let endpoints = addresses(used, |endpoint| endpoint.verdict() == verdict);
        (!endpoints.is_empty()).then_some(Refusal { endpoints, mode, left })
    };
    let level = match (mode, left) {
        (PolicyMode::Off | PolicyMode::Audit, _) => Level::Warning,
        (PolicyMode::Enforce, EndpointsLeft::Some) => Level::Ok,
        (PolicyMode::Enforce, EndpointsLeft::NoneOnThisNode | EndpointsLeft::None) => Level::Fault,
    };
    let mut causes = Vec::new();
    if let Some(refusal) = refusal(Verdict::Denied) {
        let egress = denying(used, |assessment| &assessment.egress);
        let ingress = denying(used, |assessment| &assessment.ingress);
        causes.push((level, AccessCause::Denied { refusal, egress, ingress }));
    }
    if let Some(refusal) = refusal(Verdict::Undecided) {
        // A denial is what somebody wanted, but nobody wants a Pod to be missing.
        causes.push((level.max(Level::Warning), AccessCause::Undecided(refusal)));
    }
    causes
}

/// The policies that deny some endpoint in one direction.
fn denying(used: &[&EndpointReport], direction: impl Fn(&Assessment) -> &Grounds) -> Vec<ObjectName> {
    let grounds = used.iter().filter_map(|endpoint| endpoint.network_policy.as_ref()).map(direction);
    sorted_once(grounds.filter(|grounds| grounds.ruling == Ruling::Denied).flat_map(|grounds| &grounds.policies))
}

/// This is no fault by itself, as the other node may have no plugin. If it has one, the dial fails too.
fn lost_addresses(
    used: &[&EndpointReport],
    protections: &BTreeMap<SocketAddr, Protection>,
    mode: PolicyMode,
) -> Vec<(Level, AccessCause)> {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for endpoint in used.iter().filter(|endpoint| endpoint.takes_client(mode)) {
        let Some(loss) = endpoint.network_policy.as_ref().and_then(|assessment| assessment.address_lost) else {
            continue;
        };
        let protection = protections.get(&endpoint.address);
        let node_is_allowed = matches!(protection, Some(Protection::Isolated { shuts_out_node: false, .. }));
        groups.entry((node_is_allowed, loss)).or_default().push(endpoint.address);
    }
    let mut causes = Vec::new();
    for ((node_is_allowed, loss), endpoints) in groups {
        let level = if node_is_allowed { Level::Ok } else { Level::Warning };
        causes.push((level, AccessCause::AddressLost { endpoints, loss, node_is_allowed }));
    }
    causes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admin::control::report::Verdict::{Allowed, Denied, Undecided};
    use crate::admin::control::report::{AddressLoss, Dial};
    use crate::diagnose::verdict::tests::{pod, port};
    use crate::model::PolicyMode::{Audit, Enforce};

    fn lock() -> ObjectName {
        ObjectName::new("shop", "lock")
    }

    /// A port whose endpoints answer, and get these verdicts from an ingress policy.
    fn judged(verdicts: &[Verdict]) -> PortReport {
        let mut port = port(TrafficPolicy::Cluster, &vec![Dial::Answered { micros: 1 }; verdicts.len()]);
        port.client = Some(pod(99).ip());
        for (endpoint, &verdict) in port.endpoints.iter_mut().zip(verdicts) {
            let ruling = match verdict {
                Allowed => Ruling::Allowed,
                Undecided => Ruling::Undecided,
                Denied => Ruling::Denied,
            };
            let egress = Grounds { ruling: Ruling::NotIsolated, policies: Vec::new() };
            let ingress = Grounds { ruling, policies: vec![lock()] };
            endpoint.network_policy = Some(Assessment { verdict, pod: None, egress, ingress, address_lost: None });
        }
        port
    }

    #[test]
    fn only_a_client_that_enforce_leaves_no_endpoint_is_a_fault() {
        for (verdicts, mode, expected) in [
            (&[Allowed, Allowed], Enforce, &[][..]),
            (&[Allowed, Denied], Enforce, &[Level::Ok]),
            (&[Allowed, Undecided], Enforce, &[Level::Warning]),
            (&[Denied, Denied], Enforce, &[Level::Fault]),
            (&[Denied, Undecided], Enforce, &[Level::Fault, Level::Fault]),
            (&[Allowed, Denied], Audit, &[Level::Warning]),
            (&[Denied, Undecided], Audit, &[Level::Warning, Level::Warning]),
        ] {
            let found = causes(&judged(verdicts), &BTreeMap::new(), mode);
            let levels: Vec<_> = found.iter().map(|(level, _)| *level).collect();
            assert_eq!(levels, expected, "{verdicts:?} under {mode}");
        }
    }

    #[test]
    fn a_remote_endpoint_is_no_help_where_the_traffic_policy_is_local() {
        let mut port = judged(&[Denied, Allowed]);
        port.endpoints[0].used_for.push(TrafficPolicy::Local);
        let refusal = Refusal { endpoints: vec![pod(1)], mode: Enforce, left: EndpointsLeft::NoneOnThisNode };
        let denied = AccessCause::Denied { refusal, egress: Vec::new(), ingress: vec![lock()] };
        assert_eq!(causes(&port, &BTreeMap::new(), Enforce), [(Level::Fault, denied)]);
    }

    #[test]
    fn a_lost_address_costs_nothing_where_the_node_is_allowed() {
        let mut port = judged(&[Allowed]);
        let loss = AddressLoss::Kernel;
        port.endpoints[0].network_policy.as_mut().unwrap().address_lost = Some(loss);
        for (node_is_allowed, level) in [(true, Level::Ok), (false, Level::Warning)] {
            let protection = Protection::Isolated { policies: vec![lock()], shuts_out_node: !node_is_allowed };
            let lost = AccessCause::AddressLost { endpoints: vec![pod(1)], loss, node_is_allowed };
            assert_eq!(causes(&port, &[(pod(1), protection)].into(), Enforce), [(level, lost)]);
        }
    }

    #[test]
    fn an_endpoint_without_a_pod_is_a_warning_for_any_client() {
        let port = port(TrafficPolicy::Cluster, &[Dial::Answered { micros: 1 }]);
        let unseen = AccessCause::UnseenEndpoints { endpoints: vec![pod(1)], mode: Enforce };
        assert_eq!(causes(&port, &[(pod(1), Protection::Unseen)].into(), Enforce), [(Level::Warning, unseen)]);
    }
}
