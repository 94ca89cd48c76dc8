//! Decides by `apiVersion` and `kind` what becomes of an object.

use crate::services::ObjectKind;

/// The kinds of `apiVersion: v1` that a proxy has no use for. Nobody can add a kind to that group, so one that is not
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

pub enum Treatment {
    Read(ObjectKind),
    Ignore,
    /// The object is of the older kind Endpoints, so its author expects it to give a Service backends.
    WarnOfEndpoints,
    /// The object's API group has no such kind.
    Refuse,
}

/// An object without an `apiVersion` counts as `v1`.
pub fn treatment(api_version: Option<&str>, kind: &str) -> Treatment {
    let group = api_version.and_then(|version| version.split_once('/')).map_or("", |(group, _)| group);
    let is_our_group = matches!(group, "" | "discovery.k8s.io");
    // Custom resources, whose groups have a dot, can have our kinds' names, as Knative's Service does.
    if !is_our_group && group.contains('.') {
        return Treatment::Ignore;
    }
    match ObjectKind::ALL.into_iter().find(|known| known.name() == kind) {
        Some(known) => Treatment::Read(known),
        None if kind == "Endpoints" => Treatment::WarnOfEndpoints,
        None if is_our_group && !OTHER_CORE_KINDS.contains(&kind) => Treatment::Refuse,
        None => Treatment::Ignore,
    }
}
