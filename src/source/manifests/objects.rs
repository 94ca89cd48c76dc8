//! Keeps, of the objects in a file, the compact forms of those that a proxy reads.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::config::yaml::{self, Error};
use crate::model::{Node, ObjectName};
use crate::routing::objects::{NodeObject, ServiceObject, SliceObject};
use crate::routing::{Entry, Service, Slice};

const KINDS: [&str; 3] = ["Service", "EndpointSlice", "Node"];

#[derive(Debug, Default)]
pub struct Contents {
    pub objects: Vec<Object>,
    pub warnings: Vec<String>,
}

#[derive(Debug)]
pub struct Object {
    /// Where its document starts.
    pub line: usize,
    pub name: ObjectName,
    pub body: Body,
}

#[derive(Debug)]
pub enum Body {
    Service(Entry<Service>),
    Slice(Entry<Slice>),
    Node(Entry<Node>),
}

impl Body {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Service(_) => "Service",
            Self::Slice(_) => "EndpointSlice",
            Self::Node(_) => "Node",
        }
    }
}

pub struct Collector<'a> {
    pub path: &'a Path,
    /// Where the present document starts.
    pub line: usize,
    node_name: &'a str,
    contents: Contents,
}

impl<'a> Collector<'a> {
    pub fn new(path: &'a Path, node_name: &'a str) -> Self {
        Self { path, line: 1, node_name, contents: Contents::default() }
    }

    pub fn finish(mut self) -> Contents {
        self.contents.objects.shrink_to_fit();
        self.contents
    }

    pub fn mark(&self) -> (usize, usize) {
        (self.contents.objects.len(), self.contents.warnings.len())
    }

    pub fn forget_since(&mut self, (objects, warnings): (usize, usize)) {
        self.contents.objects.truncate(objects);
        self.contents.warnings.truncate(warnings);
    }

    pub fn broken(&self, problem: &str) -> Error {
        Error::at(self.path, self.line, problem)
    }

    /// An object whose kind is missing or misspelt breaks the file: passing over it would take a Service down.
    pub fn add(&mut self, object: Value) -> Result<(), Error> {
        let Some(kind) = object["kind"].as_str().filter(|kind| !kind.is_empty()) else {
            return Err(self.broken("this object has no `kind`"));
        };
        // Others have such kinds too, as Knative has its Service.
        let group = object["apiVersion"].as_str().and_then(|version| version.split_once('/')).unwrap_or_default().0;
        if group.contains('.') && group != "discovery.k8s.io" {
            return Ok(());
        }
        match KINDS.into_iter().find(|known| known.eq_ignore_ascii_case(kind.trim())) {
            Some(known) if known == kind => self.add_as(known, &object),
            Some(known) => return Err(self.broken(&format!("kind {kind:?} is not known; write {known}"))),
            None if kind == "Endpoints" => self.warn("kind Endpoints is not read; write an EndpointSlice"),
            None => {}
        }
        Ok(())
    }

    /// Adds the items of a list of kind `list` that name no kind themselves.
    pub fn add_unnamed(&mut self, list: &str, items: Vec<String>) -> Result<(), Error> {
        if list == "List" && !items.is_empty() {
            return Err(self.broken("an item of this list has no `kind`"));
        }
        let Some(kind) = list.strip_suffix("List").filter(|kind| KINDS.contains(kind)) else { return Ok(()) };
        for item in items {
            self.add_as(kind, &serde_json::from_str(&item).map_err(|error| self.broken(&error.to_string()))?);
        }
        Ok(())
    }

    fn add_as(&mut self, kind: &str, object: &Value) {
        // Read apart from the rest, so that an object that is otherwise unusable can keep its last good version.
        let text = |key| object["metadata"][key].as_str().filter(|text: &&str| !text.is_empty());
        let Some(name) = text("name") else {
            return self.warn(&format!("this {kind} is skipped: it needs a metadata.name, as a string"));
        };
        let name = ObjectName::new(text("namespace").unwrap_or("default"), name);
        let body = match kind {
            "Service" => Body::Service(self.entry(object, ServiceObject::into_entry)),
            "EndpointSlice" => {
                if object["metadata"]["labels"]["kubernetes.io/service-name"].is_null() {
                    self.warn(&format!("{kind} {name} is skipped: it needs the label kubernetes.io/service-name"));
                }
                Body::Slice(self.entry(object, |slice: SliceObject| slice.into_entry(self.node_name)))
            }
            _ if *name.name == *self.node_name => {
                Body::Node(self.entry(object, |node: NodeObject| Entry::Present(node.into_node())))
            }
            _ => return,
        };
        self.contents.objects.push(Object { line: self.line, name, body });
    }

    fn entry<O: DeserializeOwned, T>(&self, object: &Value, convert: impl FnOnce(O) -> Entry<T>) -> Entry<T> {
        match serde_path_to_error::deserialize(object).map_or_else(|error| Entry::Invalid(error.to_string()), convert) {
            Entry::Invalid(cause) => {
                Entry::Invalid(format!("{} ({})", yaml::printable(&cause), yaml::place(self.path, self.line)))
            }
            entry => entry,
        }
    }

    fn warn(&mut self, what: &str) {
        self.contents.warnings.push(format!("{}: {what}", yaml::place(self.path, self.line)));
    }
}
