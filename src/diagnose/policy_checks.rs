//! `doctor`'s findings on whether NetworkPolicy holds on this node: the mode, and the network plugin beside it.

use super::cause::{PluginCause, PolicyCause};
use super::finding::Finding;
use crate::intercept::diagnosis::{self, PolicyPlugin};
use crate::intercept::{Capabilities, InterceptModes};
use crate::model::{PolicyMode, Protocol};
use crate::sys::netlink::conntrack;

/// What a serving proxy knows.
pub struct PolicyState {
    pub policies: usize,
    /// `audit` serves without any of its lists, and `enforce` without Pods for a moment after the first policy.
    pub missing_lists: Vec<&'static str>,
    pub has_pod_range: bool,
}

/// A proxy that still waits for its first lists has no `state`.
pub fn of_proxy(mode: PolicyMode, state: Option<&PolicyState>) -> Vec<Finding> {
    let policies = state.filter(|state| state.missing_lists.is_empty()).map(|state| state.policies);
    let mut findings = vec![Finding::ok(PolicyCause::Mode { mode, policies })];
    if let Some(state) = state
        && mode != PolicyMode::Off
    {
        if !state.missing_lists.is_empty() {
            findings.push(Finding::warning(PolicyCause::AwaitingLists { kinds: state.missing_lists.clone(), mode }));
        }
        if !state.has_pod_range {
            findings.push(Finding::warning(PolicyCause::NoPodRange));
        }
    }
    findings
}

/// `modes` are the intercept modes that are in use, or would be.
pub fn of_node(mode: PolicyMode, modes: &InterceptModes, plugins: &[PolicyPlugin]) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (families, capabilities) in modes.grouped() {
        if mode != PolicyMode::Off && !capabilities.uses_nat() {
            findings.push(Finding::warning(PolicyCause::AddressesNotKept { mode: capabilities.mode, families }));
        }
    }
    let lacks_source_nat = |capabilities: &Capabilities| {
        capabilities.uses_nat() && !conntrack::can_translate_source(capabilities.family, Protocol::Tcp)
    };
    if mode != PolicyMode::Off && modes.all().any(lacks_source_nat) {
        findings.push(Finding::warning(PolicyCause::NoSourceNat));
    }
    let node = Node {
        uses_nat: modes.all().any(|capabilities| capabilities.uses_nat()),
        calico_comes_after_us: plugins.contains(&PolicyPlugin::Calico) && diagnosis::calico_comes_after_us(),
    };
    findings.extend(of_plugins(mode, plugins, node));
    findings
}

#[derive(Clone, Copy)]
struct Node {
    uses_nat: bool,
    calico_comes_after_us: bool,
}

fn of_plugins(mode: PolicyMode, plugins: &[PolicyPlugin], node: Node) -> Vec<Finding> {
    if plugins.is_empty() {
        return vec![Finding::ok(PluginCause::NoPlugin)];
    }
    let mut findings = Vec::new();
    if mode == PolicyMode::Off {
        findings.push(Finding::warning(PluginCause::PluginsBypassed(plugins.to_vec())));
    }
    let mut untried = Vec::new();
    for &plugin in plugins {
        match plugin {
            PolicyPlugin::Calico if node.calico_comes_after_us => {
                findings.push(Finding::ok(PluginCause::CalicoComesAfterUs));
            }
            PolicyPlugin::Calico => {
                findings.push(Finding::warning(PluginCause::CalicoMayComeFirst { uses_nat: node.uses_nat }));
            }
            // kube-router lets the cluster IP range pass, but under `off` our NAT leads pods to an address of the node.
            PolicyPlugin::KubeRouter if mode == PolicyMode::Off && node.uses_nat => {
                findings.push(Finding::warning(PluginCause::KubeRouterBlocksServices));
            }
            PolicyPlugin::KubeRouter => findings.push(Finding::ok(PluginCause::KubeRouterPassesServices)),
            PolicyPlugin::Other(_) => untried.push(plugin),
        }
    }
    if mode != PolicyMode::Off && !untried.is_empty() {
        findings.push(Finding::warning(PluginCause::UntriedPlugins(untried)));
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::PolicyMode::{Audit, Enforce, Off};

    /// The level of each finding, and the name of its cause.
    fn names(findings: &[Finding]) -> String {
        let name = |finding: &Finding| {
            let cause = format!("{:?}", finding.cause);
            format!("{:?} {}", finding.level, cause.split(['(', ')', ' ']).nth(1).unwrap())
        };
        findings.iter().map(name).collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn each_plugin_is_judged_by_the_mode() {
        let usual = Node { uses_nat: true, calico_comes_after_us: false };
        let appending = Node { calico_comes_after_us: true, ..usual };
        let direct = Node { uses_nat: false, ..usual };
        let [calico, kube_router, cilium] =
            [PolicyPlugin::Calico, PolicyPlugin::KubeRouter, PolicyPlugin::Other("Cilium")];
        for (mode, plugin, node, expected) in [
            (Off, calico, usual, "Warning PluginsBypassed, Warning CalicoMayComeFirst"),
            (Off, calico, appending, "Warning PluginsBypassed, Ok CalicoComesAfterUs"),
            (Enforce, calico, usual, "Warning CalicoMayComeFirst"),
            (Enforce, calico, appending, "Ok CalicoComesAfterUs"),
            (Off, kube_router, usual, "Warning PluginsBypassed, Warning KubeRouterBlocksServices"),
            (Off, kube_router, direct, "Warning PluginsBypassed, Ok KubeRouterPassesServices"),
            (Audit, kube_router, usual, "Ok KubeRouterPassesServices"),
            (Off, cilium, usual, "Warning PluginsBypassed"),
            (Enforce, cilium, usual, "Warning UntriedPlugins"),
        ] {
            assert_eq!(names(&of_plugins(mode, &[plugin], node)), expected, "{plugin} under {mode}");
        }
        assert_eq!(names(&of_plugins(Enforce, &[], usual)), "Ok NoPlugin");
    }

    #[test]
    fn pods_and_their_range_are_missed_only_by_a_proxy_that_reads_policies() {
        let lacking = PolicyState { policies: 1, missing_lists: vec!["Pods"], has_pod_range: false };
        assert_eq!(names(&of_proxy(Off, Some(&lacking))), "Ok Mode");
        assert_eq!(names(&of_proxy(Audit, Some(&lacking))), "Ok Mode, Warning AwaitingLists, Warning NoPodRange");
        let whole = PolicyState { policies: 1, missing_lists: Vec::new(), has_pod_range: true };
        assert_eq!(names(&of_proxy(Enforce, Some(&whole))), "Ok Mode");
    }
}
