//! Decides by `apiVersion` and `kind` what becomes of an object.

use crate::model::PolicyMode;
use crate::services::ObjectKind;

/// The kinds of `apiVersion: v1` that Services have no use for. Nobody can add a kind to that group, so one that is not
/// here is misspelt. `Config` is a kubeconfig.
const OTHER_CORE_KINDS: [&str; 16] = [
    "Binding",
    "ComponentStatus",
    "Config",
    "ConfigMap",
    "Event",
    "LimitRange",
    "Namespace",
    "PersistentVolume",
    "PersistentVolumeClaim",
    "Pod",
    "PodTemplate",
    "ReplicationController",
    "ResourceQuota",
    "Secret",
    "ServiceAccount",
    "Status",
];

const POLICY_GROUP: &str = "networking.k8s.io";
/// Any other kind of that group is taken for a misspelt NetworkPolicy.
const OTHER_NETWORKING_KINDS: [&str; 5] = ["ClusterCIDR", "IPAddress", "Ingress", "IngressClass", "ServiceCIDR"];

pub enum Treatment {
    Read(ObjectKind),
    Ignore,
    /// The object is of the older kind Endpoints, so its author expects it to give a Service backends.
    WarnOfEndpoints,
    /// The object is a NetworkPolicy, and `--network-policy` is `off`.
    CountAsUnreadPolicy,
    /// The object is a policy of another API, such as Calico's, or its `apiVersion` is misspelt.
    WarnOfOtherPolicy,
    /// The object's API group has no such kind.
    Refuse,
}

/// An object without an `apiVersion` counts as `v1`.
pub fn treatment(api_version: Option<&str>, kind: &str, policy_mode: PolicyMode) -> Treatment {
    let group = api_version.and_then(|version| version.split_once('/')).map_or("", |(group, _)| group);
    let for_policies = match policy_mode {
        PolicyMode::Off if (group, kind) == (POLICY_GROUP, "NetworkPolicy") => Some(Treatment::CountAsUnreadPolicy),
        PolicyMode::Off => None,
        PolicyMode::Audit | PolicyMode::Enforce => treatment_for_policies(group, kind),
    };
    for_policies.unwrap_or_else(|| treatment_for_services(group, kind))
}

fn treatment_for_policies(group: &str, kind: &str) -> Option<Treatment> {
    if group.contains('.') && group != POLICY_GROUP {
        return kind.ends_with("NetworkPolicy").then_some(Treatment::WarnOfOtherPolicy);
    }
    match ObjectKind::FOR_POLICIES.into_iter().find(|known| known.name() == kind) {
        Some(known) => Some(Treatment::Read(known)),
        None if group == POLICY_GROUP && !OTHER_NETWORKING_KINDS.contains(&kind) => Some(Treatment::Refuse),
        None => None,
    }
}

fn treatment_for_services(group: &str, kind: &str) -> Treatment {
    let is_our_group = matches!(group, "" | "discovery.k8s.io");
    // Custom resources, whose groups have a dot, can have our kinds' names, as Knative's Service does.
    if !is_our_group && group.contains('.') {
        return Treatment::Ignore;
    }
    match ObjectKind::FOR_SERVICES.into_iter().find(|known| known.name() == kind) {
        Some(known) => Treatment::Read(known),
        None if kind == "Endpoints" => Treatment::WarnOfEndpoints,
        None if is_our_group && !OTHER_CORE_KINDS.contains(&kind) => Treatment::Refuse,
        None => Treatment::Ignore,
    }
}
