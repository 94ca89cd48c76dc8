//! Keeps, of the objects in a file, the compact forms of those that a proxy reads.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::validate;
use crate::config::yaml::{self, Error};
use crate::model::{Node, ObjectName};
use crate::services::objects::{NodeObject, ServiceObject, SliceObject};
use crate::services::{Entry, Service, Slice};

const KINDS: [&str; 3] = ["Service", "EndpointSlice", "Node"];

#[derive(Debug, Default)]
pub struct Contents {
    pub objects: Vec<Object>,
    pub warnings: Vec<String>,
    /// By the hash of a document's text, its first line and its objects. Only for those that gave no message,
    /// as a message holds a line number.
    documents: HashMap<u64, (usize, Range<usize>)>,
    /// The kinds of which an object has no name.
    nameless: HashSet<&'static str>,
}

impl Contents {
    /// An object that has lost its name may be any of those that are missing now, so none of them goes.
    pub fn keep_for_the_nameless(&mut self, earlier: &Self) {
        let of_interest = |object: &&Object| self.nameless.contains(object.body.kind());
        let named: HashSet<_> = self.objects.iter().filter(of_interest).map(|o| (o.body.kind(), &o.name)).collect();
        let missing = earlier.objects.iter().filter(of_interest).filter(|o| !named.contains(&(o.body.kind(), &o.name)));
        let missing: Vec<_> = missing.cloned().collect();
        self.objects.extend(missing);
    }
}

#[derive(Clone, Debug)]
pub struct Object {
    /// Where its document starts.
    pub line: usize,
    pub name: ObjectName,
    pub body: Body,
}

#[derive(Clone, Debug)]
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

    fn is_invalid(&self) -> bool {
        matches!(
            self,
            Self::Service(Entry::Invalid(_)) | Self::Slice(Entry::Invalid(_)) | Self::Node(Entry::Invalid(_))
        )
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

    /// Returns whether there were objects to forget.
    pub fn forget_since(&mut self, (objects, warnings): (usize, usize)) -> bool {
        self.contents.warnings.truncate(warnings);
        self.contents.objects.drain(objects..).len() > 0
    }

    /// Takes the objects of the present document from an earlier version of the file, if that had it too.
    pub fn reuse(&mut self, hash: u64, earlier: &Contents) -> bool {
        let Some((first_line, range)) = earlier.documents.get(&hash) else { return false };
        let moved = |object: &Object| Object { line: object.line - first_line + self.line, ..object.clone() };
        self.contents.objects.extend(earlier.objects[range.clone()].iter().map(moved));
        true
    }

    pub fn remember(&mut self, hash: u64, line: usize, (objects, warnings): (usize, usize)) {
        let contents = &mut self.contents;
        if contents.warnings.len() == warnings && !contents.objects[objects..].iter().any(|o| o.body.is_invalid()) {
            contents.documents.insert(hash, (line, objects..contents.objects.len()));
        }
    }

    pub fn broken(&self, problem: &str) -> Error {
        Error::at(self.path, self.line, problem)
    }

    /// An object whose kind is missing or misspelt breaks the file: passing over it would take a Service down.
    /// `had_items` says that it held objects of our kinds, as only a List should.
    pub fn add(&mut self, object: Value, had_items: bool) -> Result<(), Error> {
        let Some(kind) = object["kind"].as_str().filter(|kind| !kind.is_empty()) else {
            return Err(self.broken("this object has no `kind`"));
        };
        // Others have such kinds too, as Knative has its Service.
        let group = object["apiVersion"].as_str().and_then(|version| version.split_once('/')).unwrap_or_default().0;
        if group.contains('.') && group != "discovery.k8s.io" {
            return Ok(());
        }
        let signs = [
            (!object["spec"]["clusterIP"].is_null(), "Service"),
            (!object["addressType"].is_null(), "EndpointSlice"),
            (had_items, "List"),
        ];
        let by_content = signs.into_iter().find_map(|(shown, kind)| shown.then_some(kind));
        match KINDS.into_iter().find(|known| known.eq_ignore_ascii_case(kind.trim())).or(by_content) {
            Some(known) if known == kind => self.add_as(known, &object)?,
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
        let Some(kind) = KINDS.into_iter().find(|kind| list.strip_suffix("List") == Some(kind)) else { return Ok(()) };
        for item in items {
            self.add_as(kind, &serde_json::from_str(&item).map_err(|error| self.broken(&error.to_string()))?)?;
        }
        Ok(())
    }

    fn add_as(&mut self, kind: &'static str, object: &Value) -> Result<(), Error> {
        // Read apart from the rest, so that an object that is otherwise unusable can keep its last good version.
        let text = |key| object["metadata"][key].as_str().filter(|text: &&str| !text.is_empty());
        let Some(name) = text("name") else {
            self.contents.nameless.insert(kind);
            let remedy = "it needs a metadata.name, as a string";
            self.warn(&format!("this {kind} is skipped, and no {kind} of this file is removed: {remedy}"));
            return Ok(());
        };
        let name = ObjectName::new(text("namespace").unwrap_or("default"), name);
        // Bytes that are not text all read as this one character, so two objects could come to share a name.
        let owner = object["metadata"]["labels"]["kubernetes.io/service-name"].as_str().unwrap_or_default();
        if [&name.namespace, &name.name, owner].iter().any(|text| text.contains(char::REPLACEMENT_CHARACTER)) {
            return Err(self.broken(&format!("a name in this {kind} is not valid text; save the file as UTF-8")));
        }
        let body = match kind {
            "Service" => Body::Service(self.entry(object, |service: ServiceObject| {
                unless(service.into_entry(), |_| validate::of_service(object))
            })),
            "EndpointSlice" => Body::Slice(self.entry(object, |slice: SliceObject| {
                if object["metadata"]["labels"]["kubernetes.io/service-name"].is_null() {
                    return Entry::Invalid("it needs the label kubernetes.io/service-name".into());
                }
                unless(slice.into_entry(self.node_name), |slice| validate::of_slice(object, slice))
            })),
            _ if *name.name == *self.node_name => {
                Body::Node(self.entry(object, |node: NodeObject| Entry::Present(node.into_node())))
            }
            _ => return Ok(()),
        };
        self.contents.objects.push(Object { line: self.line, name, body });
        Ok(())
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

fn unless<T>(entry: Entry<T>, slip: impl FnOnce(&T) -> Option<String>) -> Entry<T> {
    match entry {
        Entry::Present(object) => slip(&object).map_or(Entry::Present(object), Entry::Invalid),
        entry => entry,
    }
}
