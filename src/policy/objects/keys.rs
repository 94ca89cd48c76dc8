//! The keys that a NetworkPolicy may have.
//!
//! Nearly every field of a policy matches everything when it is left out, so a misspelt key in a file would widen it.
//! An API server's objects don't come here, as a later Kubernetes may add keys.

use serde_json::Value;

use crate::model::printable;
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

/// As much of a parsed file as the checks look at. A whole policy as a `Value` takes 40 times its text.
pub trait Outline<'a>: Copy {
    fn is_null(self) -> bool;
    fn as_map(self) -> Option<impl Iterator<Item = (&'a str, Self)>>;
    fn as_list(self) -> Option<impl Iterator<Item = Self>>;
}

#[cfg(test)]
impl<'a> Outline<'a> for &'a Value {
    fn is_null(self) -> bool {
        self.is_null()
    }

    fn as_map(self) -> Option<impl Iterator<Item = (&'a str, Self)>> {
        Some(self.as_object()?.iter().map(|(key, value)| (key.as_str(), value)))
    }

    fn as_list(self) -> Option<impl Iterator<Item = Self>> {
        Some(self.as_array()?.iter())
    }
}

/// Refuses the keys that `kubectl apply` would refuse.
pub fn check_policy_keys<'a>(policy: impl Outline<'a>) -> Result<(), InvalidCause> {
    check(policy, POLICY, "")
}

/// A Pod or a Namespace whose `labels` are misspelt would escape the policies that select it.
pub fn check_metadata_keys<'a>(metadata: impl Outline<'a>) -> Result<(), InvalidCause> {
    check(metadata, METADATA, "metadata")
}

pub fn has_only_known_spec_keys(spec: &Value) -> bool {
    spec.as_object().is_some_and(|fields| fields.keys().all(|key| shape_of(SPEC, key).is_some()))
}

fn shape_of(keys: Keys, key: &str) -> Option<Shape> {
    keys.iter().find(|(known, _)| *known == key).map(|(_, shape)| *shape)
}

fn check<'a>(object: impl Outline<'a>, keys: Keys, path: &str) -> Result<(), InvalidCause> {
    // serde would take an empty list for an object with no fields.
    let Some(fields) = object.as_map() else { return Err(InvalidCause::NotAMapping { field: path.into() }) };
    for (key, value) in fields {
        let field = if path.is_empty() { key.to_owned() } else { format!("{path}.{key}") };
        match shape_of(keys, key) {
            None => {
                let known = keys.iter().map(|(key, _)| *key).collect();
                return Err(InvalidCause::UnknownKey { field: printable(field), known });
            }
            Some(Any) => {}
            Some(_) if value.is_null() => {}
            Some(Object(keys)) => check(value, keys, &field)?,
            Some(ListOf(keys)) => {
                let Some(items) = value.as_list() else { return Err(InvalidCause::NotAList { field }) };
                for (index, item) in items.enumerate() {
                    check(item, keys, &format!("{field}[{index}]"))?;
                }
            }
        }
    }
    Ok(())
}
