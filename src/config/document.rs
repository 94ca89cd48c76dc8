//! Finds the KubeProxyConfiguration among the documents of a YAML file, as a tree that keeps repeated keys.

use std::fmt;

use serde::de::value::SeqAccessDeserializer;
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

pub const API_VERSION: &str = "kubeproxy.config.k8s.io/v1alpha1";
pub const KIND: &str = "KubeProxyConfiguration";

#[derive(Debug, thiserror::Error)]
pub enum WrongDocument {
    #[error("found no kind; the file must have `kind: {KIND}` and `apiVersion: {API_VERSION}`")]
    NoKind,
    #[error("found kind {0:?}; the file must have `kind: {KIND}` and `apiVersion: {API_VERSION}`")]
    OtherKind(String),
    #[error("found {0} documents of kind {KIND}; keep one")]
    Several(usize),
    #[error("found no apiVersion; add `apiVersion: {API_VERSION}`")]
    NoApiVersion,
    #[error("apiVersion {0:?} is not known; use {API_VERSION}")]
    OtherApiVersion(String),
}

/// Ignores documents of other kinds, because kubeadm's own input file has the KubeProxyConfiguration among others.
pub fn choose(documents: Vec<Node>) -> Result<Mapping, WrongDocument> {
    let mut configs = Vec::new();
    let mut other_kind = None;
    for document in documents {
        let Node::Mapping(mapping) = document else { continue };
        match mapping.text("kind") {
            Some(KIND) => configs.push(mapping),
            Some(kind) if other_kind.is_none() => other_kind = Some(kind.to_owned()),
            _ => {}
        }
    }
    if configs.len() > 1 {
        return Err(WrongDocument::Several(configs.len()));
    }
    let Some(config) = configs.pop() else {
        return Err(other_kind.map_or(WrongDocument::NoKind, WrongDocument::OtherKind));
    };
    match config.text("apiVersion") {
        Some(API_VERSION) => Ok(config),
        Some(other) => Err(WrongDocument::OtherApiVersion(other.to_owned())),
        None => Err(WrongDocument::NoApiVersion),
    }
}

/// A node is like a JSON value, except that a mapping keeps repeated keys, so that each can be reported.
pub enum Node {
    Mapping(Mapping),
    Other(Value),
}

/// The entries of a mapping, in the order of the file.
pub struct Mapping(pub Vec<(String, Node)>);

impl Mapping {
    /// Returns the last value of a key, if that is a string.
    fn text(&self, wanted: &str) -> Option<&str> {
        match self.0.iter().rfind(|(key, _)| key == wanted)? {
            (_, Node::Other(value)) => value.as_str(),
            (_, Node::Mapping(_)) => None,
        }
    }
}

/// An untagged enum would copy a node once for each mapping around it.
impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NodeVisitor)
    }
}

struct NodeVisitor;

impl<'de> Visitor<'de> for NodeVisitor {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value")
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::Other(Value::Null))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Node, E> {
        Ok(Node::Other(value.into()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Node, E> {
        Ok(Node::Other(value.into()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Node, E> {
        Ok(Node::Other(value.into()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Node, E> {
        Ok(Node::Other(value.into()))
    }

    fn visit_str<E>(self, value: &str) -> Result<Node, E> {
        Ok(Node::Other(value.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Node, A::Error> {
        Value::deserialize(SeqAccessDeserializer::new(items)).map(Node::Other)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Node, A::Error> {
        let mut entries = Vec::new();
        while let Some((key, node)) = map.next_entry::<Value, Node>()? {
            match key {
                Value::String(key) => entries.push((key, node)),
                other => entries.push((other.to_string(), node)),
            }
        }
        Ok(Node::Mapping(Mapping(entries)))
    }
}
