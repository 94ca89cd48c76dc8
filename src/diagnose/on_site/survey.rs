//! Reads from the node's rules and settings what would become of the clients that no dial stands for.

use super::vantage::Vantage;
use crate::admin::control::report::{Clients, EndpointReport, FrontendReport, Level, PortReport};
use crate::diagnose::cause::{Detail, KernelFailure, SiteCause, Sufferers};
use crate::diagnose::node_settings::node_settings;
use crate::diagnose::outline::as_model;
use crate::fallback::HairpinMode;
use crate::intercept::audit::{RoutedPaths, Sender, Stage};
use crate::intercept::tuning;
use crate::model::{FallbackCause, FrontendKind, Host};

/// So many of a port's endpoints and addresses are followed.
const MAX_ENDPOINTS: usize = 16;
const MAX_ADDRESSES: usize = 8;

/// A cause that is among those `found` by dials is not given again.
pub fn other_clients(
    port: &PortReport,
    host: &Host,
    vantage: &Vantage,
    rules: &mut RoutedPaths,
    found: &[(Level, SiteCause)],
) -> Vec<(Level, SiteCause)> {
    let mut causes = Vec::new();
    let frontends = || port.frontends.iter().take(MAX_ADDRESSES);
    match (port.client, vantage) {
        (Some(client), Vantage::Elsewhere) => {
            for frontend in frontends() {
                stopped(&mut causes, port, frontend, Sender::Pod(client), Sufferers::Client, host, rules);
            }
        }
        (Some(_), _) => {}
        (None, _) => {
            let pod = rules.local_pods(port.family).first().copied();
            for frontend in frontends() {
                if frontend.kind != FrontendKind::ClusterIp && frontend.clients != Clients::Inside {
                    stopped(&mut causes, port, frontend, Sender::Outsider, Sufferers::Outsiders, host, rules);
                } else if let Some(pod) = pod {
                    stopped(&mut causes, port, frontend, Sender::Pod(pod), Sufferers::Pods, host, rules);
                }
            }
            on_bridges(&mut causes, port, host);
            from_other_nodes(&mut causes, port, host, rules);
        }
    }
    let is_found = |cause: FallbackCause| {
        found.iter().any(|(_, found)| matches!(found, SiteCause::Kernel(failure) if failure.cause == cause))
    };
    causes.retain(|(_, cause)| !matches!(cause, SiteCause::Kernel(failure) if is_found(failure.cause)));
    causes
}

fn stopped(
    causes: &mut Vec<(Level, SiteCause)>,
    port: &PortReport,
    frontend: &FrontendReport,
    sender: Sender,
    sufferers: Sufferers,
    host: &Host,
    rules: &mut RoutedPaths,
) {
    let Some(dialled) = frontend.reached_at.filter(|address| !address.ip().is_loopback()) else { return };
    // One pod stands for all, and a network plugin may be right to stop that one.
    let level = if sufferers == Sufferers::Pods { Level::Warning } else { Level::Fault };
    for endpoint in port.used_by(frontend).take(MAX_ENDPOINTS).map(|endpoint| endpoint.address) {
        let (cause, detail) = if !tuning::forwards(port.family) && !host.owns(endpoint.ip()) {
            (FallbackCause::Forward, Detail::ForwardingOff(port.family))
        } else {
            match rules.through_service(sender, port.protocol, dialled, endpoint).filter(|block| block.is_certain) {
                Some(block) if block.stage == Stage::Forward => (FallbackCause::Forward, Detail::Chain(block)),
                Some(block) => (FallbackCause::Firewall, Detail::Chain(block)),
                None => continue,
            }
        };
        let failure = KernelFailure { sufferers, cause, endpoints: vec![endpoint], detail: Some(detail) };
        SiteCause::Kernel(failure).add_to(causes, level);
    }
}

fn pods_here<'a>(port: &'a PortReport, host: &Host) -> impl Iterator<Item = &'a EndpointReport> {
    let pods =
        port.endpoints.iter().filter(|one| one.local && !one.used_for.is_empty() && !host.owns(one.address.ip()));
    pods.take(MAX_ENDPOINTS)
}

fn from_other_nodes(causes: &mut Vec<(Level, SiteCause)>, port: &PortReport, host: &Host, rules: &mut RoutedPaths) {
    for endpoint in pods_here(port, host).map(|endpoint| endpoint.address) {
        if let Some((_, block)) =
            rules.blocks_other_nodes(port.protocol, endpoint).filter(|(_, block)| block.is_certain)
        {
            let (cause, detail) = (FallbackCause::Forward, Some(Detail::Chain(block)));
            let failure = KernelFailure { sufferers: Sufferers::OtherNodes, cause, endpoints: vec![endpoint], detail };
            SiteCause::Kernel(failure).add_to(causes, Level::Warning);
        }
    }
}

/// The two faults of a bridge hit only its own pods, on their way to an endpoint on the same bridge.
fn on_bridges(causes: &mut Vec<(Level, SiteCause)>, port: &PortReport, host: &Host) {
    for endpoint in pods_here(port, host) {
        let settings = node_settings(endpoint.address.ip(), &[as_model(endpoint)]);
        let cause = match settings.hairpin {
            HairpinMode::Irrelevant => continue,
            _ if !settings.bridges_call_netfilter => FallbackCause::BridgeNetfilter,
            HairpinMode::Off { is_promiscuous: false, .. } => FallbackCause::Hairpin,
            HairpinMode::Off { .. } | HairpinMode::On => continue,
        };
        let failure =
            KernelFailure { sufferers: Sufferers::Pods, cause, endpoints: vec![endpoint.address], detail: None };
        SiteCause::Kernel(failure).add_to(causes, Level::Warning);
    }
}
