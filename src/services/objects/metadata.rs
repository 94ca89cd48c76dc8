//! The `metadata` that every object has.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::fields::nullable;
use crate::model::ObjectName;

/// An object with this label belongs to the proxy that it names. kube-proxy ignores it, whatever the value.
const PROXY_NAME_LABEL: &str = "service.kubernetes.io/service-proxy-name";
const OUR_PROXY_NAME: &str = "kube-splice";
pub const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";
/// This label ties an EndpointSlice to its Service.
pub const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";

type Strings = BTreeMap<String, Option<String>>;

/// A kind whose annotations are not read has `IgnoredAny` for them, so that they are not even copied.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound = "Annotations: Default + Deserialize<'de>")]
pub struct Metadata<Annotations = Strings> {
    #[serde(deserialize_with = "nullable")]
    pub name: String,
    #[serde(deserialize_with = "nullable")]
    pub namespace: String,
    #[serde(deserialize_with = "nullable")]
    pub resource_version: String,
    /// Only Events need it, so a manifest may have anything here.
    pub(super) uid: Value,
    pub creation_timestamp: Option<String>,
    pub deletion_timestamp: Option<String>,
    #[serde(deserialize_with = "nullable")]
    labels: Strings,
    #[serde(deserialize_with = "nullable")]
    annotations: Annotations,
}

impl<Annotations> Metadata<Annotations> {
    pub fn object_name(&self) -> ObjectName {
        ObjectName::new(if self.namespace.is_empty() { "default" } else { &self.namespace }, &self.name)
    }

    /// As in the API server, a value of `null` is the empty string.
    pub fn labels(&self) -> impl Iterator<Item = (&str, &str)> {
        self.labels.iter().map(|(key, value)| (key.as_str(), value.as_deref().unwrap_or_default()))
    }
}

impl Metadata {
    pub(super) fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key)?.as_deref()
    }

    pub(super) fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key)?.as_deref()
    }

    pub(super) fn annotation_keys(&self) -> impl Iterator<Item = &str> {
        self.annotations.keys().map(String::as_str)
    }

    /// Whether the object is headless or belongs to another proxy.
    pub(super) fn is_hidden(&self) -> bool {
        let is_for_another_proxy = self.labels.contains_key(PROXY_NAME_LABEL) && !self.is_labelled_ours();
        is_for_another_proxy || self.labels.contains_key(HEADLESS_LABEL)
    }

    pub(super) fn is_labelled_ours(&self) -> bool {
        self.label(PROXY_NAME_LABEL) == Some(OUR_PROXY_NAME)
    }
}

/// The name of an object that may not parse.
pub fn name_of(object: &Value) -> ObjectName {
    let metadata = |key| object["metadata"][key].as_str().filter(|text: &&str| !text.is_empty());
    ObjectName::new(metadata("namespace").unwrap_or("default"), metadata("name").unwrap_or_default())
}
