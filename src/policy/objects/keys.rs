//! The keys that a NetworkPolicy may have.
//!
//! Nearly every field of a policy matches everything when it is left out, so a misspelt key in a file would widen it.
//! An API server's objects don't come here, as a later Kubernetes may add keys.

use serde_json::Value;

use crate::services::InvalidCause;

#[derive(Clone, Copy)]
enum Shape {
    /// The parser checks the value, or nothing reads it.
    Any,
    Object(Keys),
    ListOf(Keys),
}
use Shape::{Any, ListOf, Object};

type Keys = &'static [(&'static str, Shape)];

/// Kubernetes 1.24 to 1.27 print an empty `status`.
const POLICY: Keys =
    &[("apiVersion", Any), ("kind", Any), ("metadata", Object(METADATA)), ("spec", Object(SPEC)), ("status", Any)];
const METADATA: Keys = &[
    ("name", Any),
    ("namespace", Any),
    ("labels", Any),
    ("annotations", Any),
    ("creationTimestamp", Any),
    ("deletionGracePeriodSeconds", Any),
    ("deletionTimestamp", Any),
    ("finalizers", Any),
    ("generateName", Any),
    ("generation", Any),
    ("managedFields", Any),
    ("ownerReferences", Any),
    ("resourceVersion", Any),
    ("selfLink", Any),
    ("uid", Any),
];
const SPEC: Keys = &[
    ("podSelector", Object(SELECTOR)),
    ("policyTypes", Any),
    ("ingress", ListOf(&[("from", ListOf(PEER)), ("ports", ListOf(PORT))])),
    ("egress", ListOf(&[("to", ListOf(PEER)), ("ports", ListOf(PORT))])),
];
const PEER: Keys = &[
    ("podSelector", Object(SELECTOR)),
    ("namespaceSelector", Object(SELECTOR)),
    ("ipBlock", Object(&[("cidr", Any), ("except", Any)])),
];
const PORT: Keys = &[("protocol", Any), ("port", Any), ("endPort", Any)];
const SELECTOR: Keys =
    &[("matchLabels", Any), ("matchExpressions", ListOf(&[("key", Any), ("operator", Any), ("values", Any)]))];

/// Refuses the keys that `kubectl apply` would refuse.
pub fn check_policy_keys(policy: &Value) -> Result<(), InvalidCause> {
    check(policy, POLICY, "")
}

/// A Pod or a Namespace whose `labels` are misspelt would escape the policies that select it.
pub fn check_metadata_keys(object: &Value) -> Result<(), InvalidCause> {
    check(&object["metadata"], METADATA, "metadata")
}

pub fn has_only_known_spec_keys(spec: &Value) -> bool {
    spec.as_object().is_some_and(|fields| fields.keys().all(|key| shape_of(SPEC, key).is_some()))
}

fn shape_of(keys: Keys, key: &str) -> Option<Shape> {
    keys.iter().find(|(known, _)| *known == key).map(|(_, shape)| *shape)
}

fn check(object: &Value, keys: Keys, path: &str) -> Result<(), InvalidCause> {
    // serde would take an empty list for an object with no fields.
    let Some(fields) = object.as_object() else { return Err(InvalidCause::NotAMapping { field: path.into() }) };
    for (key, value) in fields {
        let field = if path.is_empty() { key.clone() } else { format!("{path}.{key}") };
        match (shape_of(keys, key), value) {
            (None, _) => {
                return Err(InvalidCause::UnknownKey { field, known: keys.iter().map(|(key, _)| *key).collect() });
            }
            (Some(Any), _) | (_, Value::Null) => {}
            (Some(Object(keys)), _) => check(value, keys, &field)?,
            (Some(ListOf(keys)), Value::Array(items)) => {
                for (index, item) in items.iter().enumerate() {
                    check(item, keys, &format!("{field}[{index}]"))?;
                }
            }
            (Some(ListOf(_)), _) => return Err(InvalidCause::NotAList { field }),
        }
    }
    Ok(())
}
