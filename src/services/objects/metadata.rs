//! The `metadata` that every object has.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::fields::nullable;
use crate::model::ObjectName;

/// An object with this label belongs to another proxy, whatever the value.
pub const PROXY_NAME_LABEL: &str = "service.kubernetes.io/service-proxy-name";
pub const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";
/// This label ties an EndpointSlice to its Service.
pub const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    #[serde(deserialize_with = "nullable")]
    pub name: String,
    #[serde(deserialize_with = "nullable")]
    pub namespace: String,
    #[serde(deserialize_with = "nullable")]
    pub resource_version: String,
    pub(super) creation_timestamp: Option<String>,
    pub(super) deletion_timestamp: Option<String>,
    #[serde(deserialize_with = "nullable")]
    labels: BTreeMap<String, Option<String>>,
    #[serde(deserialize_with = "nullable")]
    annotations: BTreeMap<String, Option<String>>,
}

impl Metadata {
    pub fn object_name(&self) -> ObjectName {
        ObjectName::new(if self.namespace.is_empty() { "default" } else { &self.namespace }, &self.name)
    }

    pub(super) fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key)?.as_deref()
    }

    pub(super) fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key)?.as_deref()
    }

    /// Whether the object is headless or belongs to another proxy.
    pub(super) fn is_hidden(&self) -> bool {
        [PROXY_NAME_LABEL, HEADLESS_LABEL].iter().any(|label| self.labels.contains_key(*label))
    }
}
