//! Draws the findings from the facts about one Service port.

use std::collections::HashSet;
use std::mem::discriminant;

use super::cause::{DialFailure, OtherEndpoints, PortCause};
use super::finding::Finding;
use crate::admin::control::report::{Clients, Dial, EndpointReport, FrontendReport, Level, PortReport, Rule};
use crate::dataplane::SourcePortShortage;
use crate::listeners::{Limitation, Unserved};
use crate::model::{PolicyMode, Protocol, TrafficPolicy, any_contains};

/// What the proxy itself knows to be wrong with a Service port.
#[derive(Default)]
pub struct KnownProblems {
    pub unserved: Vec<Unserved>,
    pub limitations: Vec<Limitation>,
    /// The file descriptors that the Service holds, if it may take no more.
    pub full_quota: Option<usize>,
    pub source_port_shortage: Option<SourcePortShortage>,
}

/// `needs_every_address` says that the question is about these very frontends, and not about the Service as a whole.
pub fn of(port: &PortReport, known: KnownProblems, needs_every_address: bool, mode: PolicyMode) -> Vec<Finding> {
    causes(port, known, needs_every_address, mode)
        .into_iter()
        .map(|(level, cause)| Finding::new(level, cause))
        .collect()
}

/// The findings that hold under any proxy, as they follow from the objects alone.
pub fn of_objects(port: &PortReport, needs_every_address: bool) -> Vec<Finding> {
    if port.frontends.is_empty() {
        return vec![Finding::fault(PortCause::AddressesTaken)];
    }
    let mut causes: Vec<_> =
        port.frontends.iter().filter_map(|frontend| missing_endpoints(port, frontend, needs_every_address)).collect();
    causes.extend(port.frontends.iter().filter_map(|frontend| excluded_source(port, frontend)));
    causes.dedup();
    causes.into_iter().map(|(level, cause)| Finding::new(level, cause)).collect()
}

fn causes(
    port: &PortReport,
    known: KnownProblems,
    needs_every_address: bool,
    mode: PolicyMode,
) -> Vec<(Level, PortCause)> {
    if port.frontends.is_empty() {
        let cause = known.limitations.first().copied().map_or(PortCause::AddressesTaken, PortCause::Limited);
        return vec![(Level::Fault, cause)];
    }
    let mut causes = Vec::new();
    // A listener is named once, however many frontends it has.
    let mut named = HashSet::new();
    // What we lack hurts nobody while all of the traffic is kube-proxy's.
    let if_we_fail = if port.leads_to_proxy() { Level::Fault } else { Level::Warning };
    for unserved in known.unserved {
        if named.insert(unserved) {
            causes.push((if_we_fail, PortCause::Unserved(unserved)));
        }
    }
    for limitation in known.limitations {
        causes.push((Level::Warning, PortCause::Limited(limitation)));
    }
    causes.extend(port.frontends.iter().filter_map(|frontend| missing_rule(frontend, if_we_fail)));
    causes.extend(port.frontends.iter().filter_map(|frontend| missing_endpoints(port, frontend, needs_every_address)));
    causes.extend(port.frontends.iter().filter_map(|frontend| excluded_source(port, frontend)));
    causes.dedup();
    if let Some(held) = known.full_quota {
        // A new UDP flow can take the place of an old one.
        let level = if port.protocol == Protocol::Udp && held > 0 { Level::Warning } else { if_we_fail };
        causes.push((level, PortCause::QuotaUsedUp { protocol: port.protocol, held }));
    }
    causes.extend(known.source_port_shortage.map(|shortage| (Level::Warning, PortCause::SourcePortsShort(shortage))));
    causes.extend(failed_dials(port, port.balancing_mode(mode)));
    causes.extend(node_shut_out(port));
    causes
}

fn missing_rule(frontend: &FrontendReport, level: Level) -> Option<(Level, PortCause)> {
    match frontend.rule {
        Rule::Missing if frontend.listener.is_some() => {
            Some((level, PortCause::RuleMissing { kind: frontend.kind, address: frontend.address }))
        }
        Rule::Unknown => Some((Level::Warning, PortCause::RulesUnread)),
        Rule::Missing | Rule::Present | Rule::NotNeeded => None,
    }
}

fn used_for(port: &PortReport, policy: TrafficPolicy) -> impl Iterator<Item = &EndpointReport> {
    port.endpoints.iter().filter(move |endpoint| endpoint.used_for.contains(&policy))
}

fn missing_endpoints(
    port: &PortReport,
    frontend: &FrontendReport,
    needs_every_address: bool,
) -> Option<(Level, PortCause)> {
    if used_for(port, frontend.policy).next().is_some() {
        return None;
    }
    Some(if port.endpoints.is_empty() {
        (Level::Fault, PortCause::NoEndpoints(port.service.clone()))
    } else if !port.endpoints.iter().any(|endpoint| endpoint.serving) {
        (Level::Fault, PortCause::NoReadyEndpoint(port.service.clone()))
    } else if frontend.clients == Clients::Outside {
        // For the Service as a whole, this is how the policy is meant to work.
        let level = if needs_every_address { Level::Fault } else { Level::Warning };
        (level, PortCause::NoLocalEndpointForOutsiders)
    } else {
        (Level::Fault, PortCause::NoLocalEndpoint)
    })
}

fn excluded_source(port: &PortReport, frontend: &FrontendReport) -> Option<(Level, PortCause)> {
    let client = port.client?;
    let excludes =
        |frontend: &FrontendReport| frontend.source_ranges.as_ref().is_some_and(|ranges| !any_contains(ranges, client));
    let level = if port.frontends.iter().all(excludes) { Level::Fault } else { Level::Warning };
    excludes(frontend).then_some((level, PortCause::SourceNotInRanges { address: frontend.address, client }))
}

/// An endpoint that a policy isolates has a finding of its own.
fn node_shut_out(port: &PortReport) -> Option<(Level, PortCause)> {
    let shut = || {
        port.endpoints
            .iter()
            .filter(|one| one.dial_is_inconclusive && one.isolated_by.is_empty() && !one.used_for.is_empty())
    };
    let endpoints: Vec<_> = shut().map(|endpoint| endpoint.address).collect();
    let served = shut().map(|endpoint| endpoint.connections).sum();
    (!endpoints.is_empty()).then_some((Level::Warning, PortCause::NodeShutOut { endpoints, served }))
}

fn failure_of(dial: &Dial) -> Option<DialFailure> {
    match dial {
        Dial::Answered { .. } | Dial::Delayed | Dial::Accepted | Dial::Silent | Dial::NotTried => None,
        Dial::Refused | Dial::Reset => Some(DialFailure::Refused),
        Dial::NoRoute => Some(DialFailure::NoRoute),
        Dial::Timeout => Some(DialFailure::Timeout),
        Dial::Loop => Some(DialFailure::Loop),
        Dial::Failed { error } => Some(DialFailure::Other(error.clone())),
    }
}

/// Gives one cause for each kind of failure. The proxy tries the next endpoint, so it is a fault only if all the
/// endpoints of a traffic policy fail that the client may reach.
fn failed_dials(port: &PortReport, mode: PolicyMode) -> Vec<(Level, PortCause)> {
    let fails = |endpoint: &EndpointReport| {
        !endpoint.dial_is_inconclusive && (endpoint.dial == Dial::NotTried || failure_of(&endpoint.dial).is_some())
    };
    let all_fail =
        |policy: &TrafficPolicy| used_for(port, *policy).filter(|endpoint| endpoint.takes_client(mode)).all(fails);
    let dead_policies: Vec<_> = [TrafficPolicy::Cluster, TrafficPolicy::Local].into_iter().filter(all_fail).collect();
    let mut left: Vec<_> =
        port.endpoints.iter().filter(|one| one.takes_client(mode) && !one.dial_is_inconclusive).collect();
    let mut causes = Vec::new();
    while let Some(dial) = left.first().map(|first| &first.dial) {
        let alike: Vec<_> = left.extract_if(.., |other| discriminant(&other.dial) == discriminant(dial)).collect();
        let Some(failure) = failure_of(dial) else { continue };
        let others_answer = alike.iter().flat_map(|one| &one.used_for).all(|policy| !dead_policies.contains(policy));
        let endpoints = alike.iter().map(|endpoint| endpoint.address).collect();
        let others = match (others_answer, port.is_in_kernel()) {
            (false, _) => OtherEndpoints::FailToo,
            (true, false) => OtherEndpoints::TakeOver,
            (true, true) => OtherEndpoints::AreNotTried,
        };
        // kube-proxy's clients don't dial from the node, so only what the endpoint or the route does holds for them.
        let hits_clients = port.leads_to_proxy() || matches!(failure, DialFailure::Refused | DialFailure::NoRoute);
        let level = if hits_clients && !others_answer { Level::Fault } else { Level::Warning };
        causes.push((level, PortCause::DialsFail { failure, endpoints, others }));
    }
    causes
}

#[cfg(test)]
pub mod tests {
    use std::net::SocketAddr;

    use super::*;
    use crate::diagnose::outline;
    use crate::diagnose::path::tests::watched;
    use crate::listeners::ListenError;
    use crate::model::{Endpoint, Family, Frontend, FrontendKind, ObjectName, PortKey, ServicePort};

    pub fn pod(number: u8) -> SocketAddr {
        ([10, 244, 0, number], 8080).into()
    }

    /// A node port for outsiders under `policy`, with a remote endpoint for each dial.
    pub fn port(policy: TrafficPolicy, dials: &[Dial]) -> PortReport {
        let key = PortKey {
            service: ObjectName::new("shop", "web"),
            name: "".into(),
            protocol: Protocol::Tcp,
            family: Family::V4,
        };
        let endpoints = (1..).take(dials.len()).map(|number| Endpoint::ready_at(pod(number), false)).collect();
        let service_port = ServicePort { endpoints, ..ServicePort::bare(key) };
        let node_port = Frontend { kind: FrontendKind::NodePort, address: ([0, 0, 0, 0], 30080).into() };
        let frontend = FrontendReport {
            listener: Some(([0, 0, 0, 0], 61000).into()),
            rule: Rule::Present,
            ..outline::frontend(&service_port, node_port, Clients::Outside, policy)
        };
        let mut port = outline::port(&service_port, vec![frontend]);
        for (endpoint, dial) in port.endpoints.iter_mut().zip(dials) {
            endpoint.dial = dial.clone();
        }
        port
    }

    #[test]
    fn failed_dials_are_a_fault_only_if_no_endpoint_is_left() {
        let refused =
            |others| PortCause::DialsFail { failure: DialFailure::Refused, endpoints: vec![pod(1), pod(3)], others };
        for (second, expected) in [
            (Dial::Answered { micros: 1 }, (Level::Warning, refused(OtherEndpoints::TakeOver))),
            (Dial::NotTried, (Level::Fault, refused(OtherEndpoints::FailToo))),
        ] {
            let port = port(TrafficPolicy::Cluster, &[Dial::Refused, second, Dial::Refused]);
            assert_eq!(causes(&port, KnownProblems::default(), false, PolicyMode::Off), [expected]);
        }
    }

    #[test]
    fn in_the_kernel_only_what_hits_kube_proxys_clients_is_a_fault() {
        let levels = |dials: &[Dial], rule, taken_clients| -> Vec<_> {
            let mut port = port(TrafficPolicy::Cluster, dials);
            port.frontends[0].rule = rule;
            port.path.insert(watched(&[]).report()).taken_clients = taken_clients;
            causes(&port, KnownProblems::default(), false, PolicyMode::Off).iter().map(|(level, _)| *level).collect()
        };
        assert_eq!(levels(&[Dial::Timeout], Rule::Missing, 0), [Level::Warning; 2]);
        assert_eq!(levels(&[Dial::Timeout], Rule::Missing, 1), [Level::Fault; 2]);
        assert_eq!(levels(&[Dial::Refused], Rule::Present, 0), [Level::Fault]);
        assert_eq!(levels(&[], Rule::Present, 0), [Level::Fault]);
    }

    #[test]
    fn each_failed_listener_is_named_once() {
        let unserved =
            |kind| Unserved { kind, address: pod(9), protocol: Protocol::Tcp, cause: ListenError::NoProxyPort };
        let listeners = [unserved(FrontendKind::ClusterIp), unserved(FrontendKind::ExternalIp)];
        let known = KnownProblems { unserved: listeners.repeat(3), ..KnownProblems::default() };
        let port = port(TrafficPolicy::Cluster, &[Dial::Answered { micros: 1 }]);
        assert_eq!(
            causes(&port, known, false, PolicyMode::Off),
            listeners.map(|one| (Level::Fault, PortCause::Unserved(one)))
        );
    }

    #[test]
    fn a_local_policy_without_a_local_endpoint_is_a_fault_only_for_that_address() {
        let port = port(TrafficPolicy::Local, &[Dial::Answered { micros: 1 }]);
        for (needs_every_address, level) in [(true, Level::Fault), (false, Level::Warning)] {
            let found = causes(&port, KnownProblems::default(), needs_every_address, PolicyMode::Off);
            assert_eq!(found, [(level, PortCause::NoLocalEndpointForOutsiders)]);
        }
    }
}
