//! Checks the objects of one file as they are parsed, and collects the compact forms of those that a proxy reads.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::contents::{Body, Contents, Object, ParsedDocument};
use super::error::{ContentError, Warning};
use super::kinds::{Treatment, treatment};
use super::{names, validate};
use crate::model::ObjectName;
use crate::services::objects::NodeObject;
use crate::services::{Entry, Location, ObjectKind};

pub struct Collector<'a> {
    pub path: &'a Path,
    /// The line on which the present document starts.
    pub line: usize,
    node_name: &'a str,
    contents: Contents,
}

/// How much had been collected at some moment.
#[derive(Clone, Copy)]
pub struct Checkpoint {
    objects: usize,
    warnings: usize,
}

impl<'a> Collector<'a> {
    pub fn new(path: &'a Path, node_name: &'a str) -> Self {
        Self { path, line: 1, node_name, contents: Contents::default() }
    }

    pub fn finish(mut self) -> Contents {
        self.contents.objects.shrink_to_fit();
        self.contents
    }

    pub fn location(&self) -> Location {
        Location { path: self.path.to_owned(), line: self.line }
    }

    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint { objects: self.contents.objects.len(), warnings: self.contents.warnings.len() }
    }

    pub fn roll_back(&mut self, checkpoint: Checkpoint) {
        self.contents.objects.truncate(checkpoint.objects);
        self.contents.warnings.truncate(checkpoint.warnings);
    }

    /// Takes the objects of the present document from an earlier version of the file. Returns false if that version
    /// did not have the document.
    pub fn reuse(&mut self, hash: u64, earlier: &Contents) -> bool {
        let Some(document) = earlier.reusable.get(&hash) else { return false };
        for object in &earlier.objects[document.objects.clone()] {
            let line = object.line - document.first_line + self.line;
            self.contents.objects.push(Object { line, ..object.clone() });
        }
        true
    }

    /// Notes that everything since `start` came from one document, so that the next version of the file can reuse it.
    pub fn remember(&mut self, hash: u64, first_line: usize, start: Checkpoint) {
        let Contents { objects, warnings, reusable } = &mut self.contents;
        if warnings.len() == start.warnings && !objects[start.objects..].iter().any(|object| object.body.is_invalid()) {
            reusable.insert(hash, ParsedDocument { first_line, objects: start.objects..objects.len() });
        }
    }

    /// Adds an object of this `apiVersion` and `kind`. They are its own, or follow from those of its list.
    pub fn add(&mut self, api_version: Option<&str>, kind: &str, object: &Value) -> Result<(), ContentError> {
        match treatment(api_version, kind) {
            Treatment::Read(kind) => self.read(kind, object)?,
            Treatment::Ignore => {}
            Treatment::WarnOfEndpoints => self.contents.warnings.push(Warning::Endpoints(self.location())),
            Treatment::Refuse => return Err(ContentError::UnknownKind(kind.into())),
        }
        Ok(())
    }

    fn read(&mut self, kind: ObjectKind, object: &Value) -> Result<(), ContentError> {
        // The name is read first, so that an object that is otherwise unusable can keep its last good version.
        let metadata = |key| object["metadata"][key].as_str().filter(|text: &&str| !text.is_empty());
        let Some(name) = metadata("name") else {
            self.contents.warnings.push(Warning::Nameless { location: self.location(), kind });
            return Ok(());
        };
        names::check(kind, object)?;
        let body = match kind {
            ObjectKind::Service => Body::Service(self.entry(object, |parsed| validate::service(object, parsed))),
            ObjectKind::EndpointSlice => {
                Body::Slice(self.entry(object, |parsed| validate::slice(object, parsed, self.node_name)))
            }
            ObjectKind::Node if name == self.node_name => {
                Body::Node(self.entry(object, |parsed: NodeObject| Entry::Present(parsed.into_node())))
            }
            ObjectKind::Node => return Ok(()),
        };
        let name = ObjectName::new(metadata("namespace").unwrap_or("default"), name);
        self.contents.objects.push(Object { line: self.line, name, body });
        Ok(())
    }

    /// Parses and converts an object. An invalid one gets its location.
    fn entry<O: DeserializeOwned, T>(&self, object: &Value, convert: impl FnOnce(O) -> Entry<T>) -> Entry<T> {
        let mut entry = match serde_path_to_error::deserialize(object) {
            Ok(parsed) => convert(parsed),
            Err(error) => Entry::invalid(error.into()),
        };
        if let Entry::Invalid(invalid) = &mut entry {
            invalid.location = Some(self.location());
        }
        entry
    }
}
