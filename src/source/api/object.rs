//! An API object in the form that kube's watcher carries.

use std::borrow::Cow;
use std::fmt;

use k8s_openapi::Resource as _;
use kube::core::{DynamicResourceScope, ObjectMeta, Resource};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

use super::kinds::WatchedKind;
use crate::model::ObjectName;
use crate::services::objects::name_of;
use crate::services::{Entry, InvalidCause};

tokio::task_local! {
    /// Our Node's name, which decides what endpoints are local. serde has no way to pass it to [`Compact`], so a
    /// watcher runs in its scope.
    pub static NODE_NAME: String;
}

/// An object that is reduced to its compact value as it is parsed.
///
/// Any JSON value gives one. An object that does not parse becomes an invalid entry, and so stops no other.
pub struct Compact<K: WatchedKind> {
    pub name: ObjectName,
    pub entry: Entry<K::Value>,
    /// The metadata holds only the resource version, from which kube resumes a watch.
    metadata: ObjectMeta,
}

impl<K: WatchedKind> Compact<K> {
    fn new(name: ObjectName, version: &str, entry: Entry<K::Value>) -> Self {
        Self { name, entry, metadata: ObjectMeta { resource_version: Some(version.into()), ..Default::default() } }
    }

    pub fn parse(json: &str, node_name: &str) -> Self {
        let Ok(object) = serde_json::from_str::<K>(json) else { return Self::invalid(json, node_name, None) };
        let name = object.metadata().object_name();
        let version = object.metadata().resource_version.clone();
        match object.entry(node_name) {
            Ok(entry) => Self::new(name, &version, entry),
            Err(cause) => Self::invalid(json, node_name, Some(cause)),
        }
    }

    /// Parses again to name the bad field. A line and column would move with every edit and make the fault look new.
    fn invalid(json: &str, node_name: &str, cause: Option<InvalidCause>) -> Self {
        let object: Value = serde_json::from_str(json).unwrap_or_default();
        let cause = cause.unwrap_or_else(|| match serde_path_to_error::deserialize::<_, K>(&object) {
            Err(error) => error.into(),
            Ok(_) => InvalidCause::RepeatedField,
        });
        let version = object["metadata"]["resourceVersion"].as_str().unwrap_or_default();
        Self::new(name_of(&object), version, K::invalid(&object, node_name, cause))
    }
}

impl<'de, K: WatchedKind> Deserialize<'de> for Compact<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = <&RawValue>::deserialize(deserializer)?.get();
        Ok(NODE_NAME.with(|node_name| Self::parse(json, node_name)))
    }
}

impl<K: WatchedKind> Resource for Compact<K> {
    type DynamicType = ();
    type Scope = DynamicResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        K::Api::KIND.into()
    }
    fn group((): &()) -> Cow<'_, str> {
        K::Api::GROUP.into()
    }
    fn version((): &()) -> Cow<'_, str> {
        K::Api::VERSION.into()
    }
    fn plural((): &()) -> Cow<'_, str> {
        K::Api::URL_PATH_SEGMENT.into()
    }
    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }
    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

// Deriving these two would demand them of `K`, which is not stored.
impl<K: WatchedKind> Clone for Compact<K> {
    fn clone(&self) -> Self {
        Self { name: self.name.clone(), entry: self.entry.clone(), metadata: self.metadata.clone() }
    }
}

impl<K: WatchedKind> fmt::Debug for Compact<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {:?}", self.name, self.entry)
    }
}
