//! What the command `explain` adds to a report by itself: dials of the Service's own addresses, from the node or from a
//! pod, and what they show.
//!
//! A proxy can't do this, as it may not enter a pod's network. Without a proxy, `without_proxy` makes the report that
//! this begins with.

mod addresses;
mod cure;
mod kernel_case;
mod kernel_causes;
mod kernel_dials;
mod mtu;
mod raw_probes;
mod relayed;
mod site;
mod survey;
mod vantage;
mod way_out;
pub mod without_proxy;

use std::collections::BTreeSet;

use futures_util::future::join_all;

use kernel_dials::Observed;
pub use site::Site;
use vantage::Vantage;

use super::cause::{NeighbourCause, SiteCause};
use super::finding::{Finding, Wording};
use crate::admin::control::report::{
    Cure, Dial, Explanation, FrontendReport, Level, PathReason, PortReport, Unchecked,
};
use crate::intercept::audit::RoutedPaths;
use crate::model::{DNS_PORT, FrontendKind, Protocol};
use crate::sys;

/// So many ports of a Service are dialled, counting each family.
const MAX_PORTS: usize = 16;
/// On kube-proxy's path, these ports share so many direct dials of their endpoints.
const MAX_ENDPOINTS: usize = 512;

/// Dials, adds the findings, and draws the conclusions of the whole report.
pub async fn examine(explanation: &mut Explanation, site: &Site, wording: Wording) {
    sys::process::raise_fd_limit();
    let has_proxy = explanation.mode.is_some();
    let policy_mode = explanation.policy_mode;
    // The proxy has dialled the endpoints and read the rules. If that shows a fault, the node's dial would only repeat it.
    let is_settled = has_proxy && !explanation.works && matches!(site.vantage, Vantage::Node);
    let dialled = if is_settled { 0 } else { explanation.ports.len().min(MAX_PORTS) };
    let ports = &mut explanation.ports[..dialled];
    let observed = join_all(ports.iter_mut().map(|port| async move {
        if port.is_in_kernel() {
            return Some(kernel_dials::observe(port, site, has_proxy, MAX_ENDPOINTS / dialled).await);
        }
        relayed::dial(port, &site.vantage, policy_mode).await;
        None
    }))
    .await;
    let sizes = mtu::check(ports, &site.vantage).await;

    let mut findings = judge(ports, &observed, site, has_proxy, wording);
    let mut cure = findings.cure;
    let loses_packets = !sizes.causes.is_empty();
    for (level, cause) in sizes.causes {
        // kube-splice sends from the node, whose MTU may fit where a pod's does not.
        cure =
            cure.and(if level == Level::Fault && site.vantage.pod_ips().is_empty() { Cure::No } else { Cure::Unknown });
        findings.general.push(Finding::new(level, cause));
    }
    let had_fault = explanation.findings.iter().any(|finding| finding.level == Level::Fault);
    explanation.findings.extend(findings.general.iter().map(|finding| wording.report(finding)));
    explanation.works = !explanation.has_fault();
    explanation.proven =
        explanation.works && !loses_packets && !explanation.ports.is_empty() && explanation.ports.iter().all(is_proven);
    if !is_settled {
        explanation.not_checked = not_checked(explanation, site, sizes.is_complete);
    }
    if !has_proxy {
        explanation.cure = Some(if had_fault { cure.and(Cure::No) } else { cure });
    }
}

struct Judgement {
    /// The findings that are not about one port.
    general: Vec<Finding>,
    cure: Cure,
}

fn judge(
    ports: &mut [PortReport],
    observed: &[Option<Observed>],
    site: &Site,
    has_proxy: bool,
    wording: Wording,
) -> Judgement {
    let mut general = Vec::new();
    let mut rules = None;
    if observed.iter().any(Option::is_some) {
        match RoutedPaths::read(&site.host) {
            Ok(read) => rules = Some(read),
            Err(error) => general.push(Finding::warning(NeighbourCause::RulesUnreadable(error))),
        }
    }
    let prospects = cure::Prospects::new(ports, site);
    let (mut of_faults, mut of_warnings) = (Cure::NotNeeded, Cure::NotNeeded);
    for (port, observed) in ports.iter_mut().zip(observed) {
        if port.findings.iter().any(|finding| finding.level == Level::Fault) {
            of_faults = of_faults.and(Cure::No);
        }
        let mut causes: Vec<(Level, SiteCause)> = match observed {
            Some(observed) => kernel_causes::of_port(port, observed, site, rules.as_mut(), has_proxy),
            None => relayed::judge(port),
        };
        causes.extend(silent_name_servers(port).filter(|_| causes.is_empty()));
        if !has_proxy && let Some(rules) = &mut rules {
            causes.extend(survey::other_clients(port, &site.host, &site.vantage, rules, &causes));
        }
        let is_watched = port.path.as_ref().is_some_and(|path| path.reason == PathReason::Watched);
        for (mut level, cause) in causes {
            let cure = prospects.of(port, &cause);
            // The proxy takes the client now that it has failed.
            if is_watched && cure == Cure::Yes {
                level = level.min(Level::Warning);
            }
            let total = if level == Level::Fault { &mut of_faults } else { &mut of_warnings };
            *total = total.and(cure);
            port.findings.push(wording.report(&Finding::new(level, cause)));
        }
    }
    Judgement { general, cure: if of_faults == Cure::NotNeeded { of_warnings } else { of_faults } }
}

fn silent_name_servers(port: &PortReport) -> Option<(Level, SiteCause)> {
    let silent =
        port.endpoints.iter().filter(|endpoint| !endpoint.used_for.is_empty() && endpoint.dial == Dial::Silent);
    let endpoints: Vec<_> = silent.map(|endpoint| endpoint.address).collect();
    (port.port == DNS_PORT && !endpoints.is_empty())
        .then_some((Level::Warning, SiteCause::SilentNameServers(endpoints)))
}

/// The proxy accepts a client before it has an endpoint, so that alone proves nothing.
fn is_proven(port: &PortReport) -> bool {
    let dials = || port.frontends.iter().flat_map(|frontend| &frontend.dials).map(|dials| &dials.dial);
    let has_endpoint = port.endpoints.iter().any(|one| !one.used_for.is_empty() && one.dial.is_answered());
    dials().next().is_some() && dials().all(|dial| dial.is_answered() || (*dial == Dial::Accepted && has_endpoint))
}

fn not_checked(explanation: &Explanation, site: &Site, has_checked_mtu: bool) -> Vec<Unchecked> {
    let mut gaps = BTreeSet::new();
    if explanation.ports.is_empty() {
        return Vec::new();
    }
    gaps.extend([Unchecked::OtherNodes, Unchecked::Payload]);
    let can_dial = !matches!(site.vantage, Vantage::Elsewhere);
    match (&explanation.from, can_dial) {
        (None, _) => gaps.insert(Unchecked::Pods),
        (Some(_), false) => gaps.insert(Unchecked::Client),
        (Some(_), true) => false,
    };
    if !has_checked_mtu {
        gaps.insert(Unchecked::Mtu);
    }
    if explanation.mode.is_none() && !site.knows_policies {
        gaps.insert(Unchecked::NetworkPolicy);
    }
    for port in &explanation.ports {
        if port.protocol == Protocol::Udp && port.endpoints.iter().any(|endpoint| endpoint.dial == Dial::Silent) {
            gaps.insert(Unchecked::SilentUdp);
        }
        for frontend in &port.frontends {
            if frontend.kind != FrontendKind::ClusterIp && explanation.from.is_none() {
                gaps.insert(Unchecked::Outsiders);
            }
            if frontend.dials.is_empty() && frontend.is_for(port.client) && !gaps.contains(&Unchecked::Client) {
                gaps.insert(Unchecked::Addresses);
            }
            if port.is_in_kernel() && explanation.works && has_unchosen_endpoint(port, frontend) {
                gaps.insert(Unchecked::Endpoints);
            }
        }
    }
    gaps.into_iter().collect()
}

fn has_unchosen_endpoint(port: &PortReport, frontend: &FrontendReport) -> bool {
    let was_chosen = |address| frontend.dials.iter().any(|dials| dials.endpoints.contains(address));
    !frontend.dials.is_empty() && port.used_by(frontend).any(|endpoint| !was_chosen(&endpoint.address))
}
