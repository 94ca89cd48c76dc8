//! Reads from the node's rules and settings what would become of the clients that no dial stands for.

use std::net::IpAddr;

use super::kernel_causes::{add, as_model};
use super::vantage::Vantage;
use crate::admin::control::report::{Clients, FrontendReport, Level, PortReport};
use crate::diagnose::cause::{Detail, KernelFailure, SiteCause, Sufferers};
use crate::diagnose::node_settings::node_settings;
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
        add(causes, level, SiteCause::Kernel(failure));
    }
}

/// The two faults of a bridge hit only its own pods, on their way to an endpoint on the same bridge.
fn on_bridges(causes: &mut Vec<(Level, SiteCause)>, port: &PortReport, host: &Host) {
    let is_a_pod_here = |ip: IpAddr| !host.owns(ip);
    let local =
        port.endpoints.iter().filter(|one| one.local && !one.used_for.is_empty() && is_a_pod_here(one.address.ip()));
    for endpoint in local.take(MAX_ENDPOINTS) {
        let settings = node_settings(endpoint.address.ip(), &[as_model(endpoint)]);
        let cause = match settings.hairpin {
            HairpinMode::Irrelevant => continue,
            _ if !settings.bridges_call_netfilter => FallbackCause::BridgeNetfilter,
            HairpinMode::Off { .. } => FallbackCause::Hairpin,
            HairpinMode::On => continue,
        };
        let failure =
            KernelFailure { sufferers: Sufferers::Pods, cause, endpoints: vec![endpoint.address], detail: None };
        add(causes, Level::Warning, SiteCause::Kernel(failure));
    }
}
