//! Words for what `doctor` finds about NetworkPolicy.

use super::words::{fact, problem};
use crate::diagnose::cause::{PluginCause, PolicyCause};
use crate::diagnose::{ServiceSource, Words};
use crate::intercept::diagnosis::PolicyPlugin;
use crate::model::PolicyMode;

const NOT_EVALUATED: &str = "which kube-splice does not evaluate, so a Service is a way round them";
const FOREIGN_REMEDY: &str = "say the same in NetworkPolicies, or keep kube-proxy where they must hold";

pub fn policy(cause: &PolicyCause, source: ServiceSource) -> Words {
    let holder = match source {
        ServiceSource::Api => "the cluster has",
        ServiceSource::Manifests => "the manifests have",
    };
    let cannot_tell = format!("can't tell whether {holder} NetworkPolicies, which the mode off would ignore");
    match cause {
        PolicyCause::Mode { mode, policies: Some(count) } if *mode != PolicyMode::Off => {
            fact(format!("the mode is {mode}: {}. NetworkPolicies known: {count}", meaning(*mode)))
        }
        PolicyCause::Mode { mode, .. } => fact(format!("the mode is {mode}: {}", meaning(*mode))),
        PolicyCause::ModeAssumed(mode) => {
            fact(format!("these checks are for the mode {mode}; give --network-policy for another"))
        }
        PolicyCause::AwaitingLists { kinds, mode } => problem(
            format!(
                "the proxy is still waiting for the list of {}; until then {}",
                kinds.join(", "),
                if *mode == PolicyMode::Enforce {
                    "it holds back or denies clients"
                } else {
                    "its counts are not right"
                }
            ),
            "if this lasts, look at the check of the API server, and at the proxy's log",
        ),
        PolicyCause::PoliciesIgnored => problem(
            format!("{holder} NetworkPolicies, but the mode is off, so a Service is a way round them"),
            turn_on(source),
        ),
        PolicyCause::NoPoliciesToIgnore => fact(format!("{holder} no NetworkPolicy")),
        PolicyCause::ListForbidden => problem(
            format!("{cannot_tell}: these credentials may not list them"),
            "look with `kubectl get networkpolicy -A`",
        ),
        PolicyCause::ListFailed(error) => fact(format!("{cannot_tell}: {error}")),
        PolicyCause::ManifestsUnread(error) => fact(format!("{cannot_tell}: {error}")),
        PolicyCause::ForeignPolicies(kinds) => {
            problem(format!("the cluster has {}, {NOT_EVALUATED}", kinds.join(", ")), FOREIGN_REMEDY)
        }
        PolicyCause::ForeignKindsServed(kinds) => problem(
            format!("the API server serves {}, {NOT_EVALUATED}", kinds.join(", ")),
            format!("look with `kubectl get` whether there are any; if so, {FOREIGN_REMEDY}"),
        ),
        PolicyCause::DiscoveryFailed(error) => {
            fact(format!("can't tell whether the cluster has other kinds of policy: {error}"))
        }
        PolicyCause::NoPodRange => problem(
            "no pod range is known, as there is no clusterCIDR and the Node has no podCIDRs, so a new pod that the \
             watch has not shown yet is recognised only by a heuristic, and may pass for a client from outside; \
             nor can pods be led past kube-router",
            "give the pods' ranges in clusterCIDR or --cluster-cidr",
        ),
        PolicyCause::NoSourceNat => problem(
            "this kernel can't give a dial the client's address, so another node's plugin sees this node as the client, \
             and blocks allowed clients of its isolated pods",
            "load nf_conntrack_netlink and set bit 1 of net.ipv4.tcp_fastopen (Linux 4.15), or admit the nodes' addresses \
             with an ipBlock",
        ),
        PolicyCause::AddressesNotKept { mode, families } => problem(
            format!(
                "the intercept mode {mode} can't keep the client's address here ({families}), so another node's plugin \
                 sees this node as the client, and blocks allowed clients of its isolated pods"
            ),
            "use an intercept mode that can, or admit the nodes' addresses with an ipBlock",
        ),
    }
}

pub fn plugin(cause: &PluginCause, source: ServiceSource) -> Words {
    match cause {
        PluginCause::NoPlugin => fact("no plugin that is known to enforce NetworkPolicy was found"),
        PluginCause::PluginsBypassed(plugins) => problem(
            format!(
                "{} can enforce NetworkPolicy, but under the mode off a plugin sees a node as the client of Service \
                 traffic: denied clients can get through, and allowed ones be blocked",
                names(plugins)
            ),
            turn_on(source),
        ),
        PluginCause::CalicoMayComeFirst { uses_nat: true } => problem(
            "Calico judges a pod's egress in INPUT, where it sees the proxy's port and not the endpoint, so pods with \
             an egress policy lose their Services while its chain comes before ours",
            "set `chainInsertMode: Append` in Calico's FelixConfiguration",
        ),
        PluginCause::CalicoMayComeFirst { uses_nat: false } => problem(
            "Calico judges a pod's egress in INPUT, where it sees the Service's address and not the endpoint, so pods \
             with an egress policy lose their Services",
            "use --intercept=nftables or iptables, and set `chainInsertMode: Append` in Calico's FelixConfiguration",
        ),
        PluginCause::CalicoComesAfterUs => {
            fact("Calico's input chain comes after ours, and so does not block Services")
        }
        PluginCause::KubeRouterPassesServices => fact(format!(
            "{} lets traffic to its range of cluster IPs pass, and needs no setting if that is the cluster's",
            PolicyPlugin::KubeRouter
        )),
        PluginCause::KubeRouterBlocksServices => problem(
            "under the mode off, kube-router sees the proxy's port on the node as the destination, so pods with an \
             egress policy lose all Services, DNS too",
            "use --network-policy=audit or enforce, with which kube-router needs no setting",
        ),
        PluginCause::UntriedPlugins(plugins) => problem(
            format!(
                "{} can enforce NetworkPolicy too, and may judge a pod's egress by the Service's address or the \
                 proxy's port, which would block what a policy allows",
                names(plugins)
            ),
            "check that a pod with an egress policy reaches the Services that it may",
        ),
    }
}

fn turn_on(source: ServiceSource) -> String {
    let rights = match source {
        ServiceSource::Api => ", and the rights to list and watch Pods, Namespaces and NetworkPolicies",
        ServiceSource::Manifests => "",
    };
    format!("run the proxy with --network-policy=enforce{rights}")
}

fn meaning(mode: PolicyMode) -> &'static str {
    match mode {
        PolicyMode::Off => "the proxy reads no NetworkPolicy",
        PolicyMode::Audit => "clients that NetworkPolicy denies are counted, and served",
        PolicyMode::Enforce => "clients that NetworkPolicy denies are turned away",
    }
}

fn names(plugins: &[PolicyPlugin]) -> String {
    plugins.iter().map(ToString::to_string).collect::<Vec<_>>().join(" and ")
}
