//! Deserializes what a proxy reads of an object, within the budget.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::budget::Exceeded;
use super::tree::{Meter, Node, ReadError};
use crate::model::printable;
use crate::services::InvalidCause;
use crate::services::objects::looks_like_our_annotation;

/// Every annotation that is read begins with this, or looks like one of ours.
const SLICE_ANNOTATION_PREFIX: &str = "endpoints.kubernetes.io/";

/// Leaves out what the parsed forms would keep and never look at. An annotation of the wrong type must still be
/// noticed.
pub fn is_read(parent: &str, key: &str, value: Node) -> bool {
    match (parent, key) {
        ("annotations", _) => {
            let is_text = value.as_str().is_some() || value.is_null();
            !is_text || key.starts_with(SLICE_ANNOTATION_PREFIX) || looks_like_our_annotation(key)
        }
        ("targetRef", _) => matches!(key, "kind" | "namespace" | "name") && value.as_str().is_some(),
        ("metadata", "uid") => value.as_str().is_some(),
        _ => true,
    }
}

/// The stand-in of an invalid object needs no rule of a policy, and no container of a Pod.
pub fn is_read_for_stand_in(parent: &str, key: &str, _: Node) -> bool {
    match parent {
        "" => matches!(key, "metadata" | "spec" | "status"),
        "metadata" => matches!(key, "name" | "namespace" | "labels"),
        _ => !matches!(parent, "ingress" | "egress" | "containers" | "initContainers"),
    }
}

/// The inner error makes this object invalid, and the outer one stops the file.
pub fn parse<O: DeserializeOwned>(meter: &Meter, object: Node) -> Result<Result<O, InvalidCause>, Exceeded> {
    match O::deserialize(meter.deserializer(object)) {
        Ok(parsed) => Ok(Ok(parsed)),
        Err(ReadError::Budget(exceeded)) => Err(exceeded),
        Err(ReadError::Mismatch { path, problem }) => {
            // The object itself is called `.`, as it is when it comes from the API server.
            let field = printable(path.strip_prefix('.').unwrap_or("."));
            Ok(Err(InvalidCause::Malformed { field, problem }))
        }
    }
}

pub fn to_value(meter: &Meter, object: Node) -> Result<Value, Exceeded> {
    match Value::deserialize(meter.deserializer(object)) {
        Err(ReadError::Budget(exceeded)) => Err(exceeded),
        value => Ok(value.unwrap_or_default()),
    }
}
