//! Checks the objects of one file as they are parsed, and collects the compact forms of those that a proxy reads.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::contents::{Body, Contents, Object, ParsedDocument};
use super::error::{ContentError, Warning};
use super::kinds::{Treatment, treatment};
use super::{names, validate};
use crate::model::PolicyMode;
use crate::policy::objects::{
    NamespaceObject, PodObject, PolicyInput, PolicyObject, Reading, check_metadata_keys, check_policy_keys,
};
use crate::services::objects::{NodeObject, name_of};
use crate::services::{Entry, Invalid, InvalidCause, Location, ObjectKind};

/// The settings that decide what a file means.
#[derive(Default)]
pub struct Reader {
    pub node_name: String,
    pub policy_mode: PolicyMode,
}

pub struct Collector<'a> {
    pub path: &'a Path,
    /// The line on which the present document starts.
    pub line: usize,
    reader: &'a Reader,
    contents: Contents,
}

/// How much had been collected at some moment.
#[derive(Clone, Copy)]
pub struct Checkpoint {
    objects: usize,
    warnings: usize,
    unread_policies: usize,
}

impl<'a> Collector<'a> {
    pub fn new(path: &'a Path, reader: &'a Reader) -> Self {
        Self { path, line: 1, reader, contents: Contents::default() }
    }

    pub fn finish(mut self) -> Contents {
        self.contents.objects.shrink_to_fit();
        self.contents
    }

    pub fn location(&self) -> Location {
        Location { path: self.path.to_owned(), line: self.line }
    }

    pub fn checkpoint(&self) -> Checkpoint {
        let Contents { objects, warnings, unread_policies, .. } = &self.contents;
        Checkpoint { objects: objects.len(), warnings: warnings.len(), unread_policies: *unread_policies }
    }

    pub fn roll_back(&mut self, checkpoint: Checkpoint) {
        self.contents.objects.truncate(checkpoint.objects);
        self.contents.warnings.truncate(checkpoint.warnings);
        self.contents.unread_policies = checkpoint.unread_policies;
    }

    /// Takes the objects of the present document from an earlier version of the file. Returns false if that version
    /// did not have the document.
    pub fn reuse(&mut self, hash: u64, earlier: &Contents) -> bool {
        let Some(document) = earlier.reusable.get(&hash) else { return false };
        for object in &earlier.objects[document.objects.clone()] {
            let line = object.line - document.first_line + self.line;
            self.contents.objects.push(Object { line, ..object.clone() });
        }
        self.contents.unread_policies += document.unread_policies;
        true
    }

    /// Notes that everything since `start` came from one document, so that the next version of the file can reuse it.
    pub fn remember(&mut self, hash: u64, first_line: usize, start: Checkpoint) {
        let Contents { objects, warnings, unread_policies, reusable } = &mut self.contents;
        if warnings.len() == start.warnings && !objects[start.objects..].iter().any(|object| object.body.is_invalid()) {
            let unread_policies = *unread_policies - start.unread_policies;
            reusable
                .insert(hash, ParsedDocument { first_line, objects: start.objects..objects.len(), unread_policies });
        }
    }

    /// Adds an object of this `apiVersion` and `kind`. They are its own, or follow from those of its list.
    pub fn add(&mut self, api_version: Option<&str>, kind: &str, object: &Value) -> Result<(), ContentError> {
        match treatment(api_version, kind, self.reader.policy_mode) {
            Treatment::Read(kind) => self.read(kind, object)?,
            Treatment::Ignore => {}
            Treatment::WarnOfEndpoints => self.contents.warnings.push(Warning::Endpoints(self.location())),
            Treatment::CountAsUnreadPolicy => self.contents.unread_policies += 1,
            Treatment::WarnOfOtherPolicy => {
                let (api_version, kind) = (api_version.unwrap_or_default().into(), kind.into());
                self.contents.warnings.push(Warning::OtherPolicy { location: self.location(), api_version, kind });
            }
            Treatment::Refuse => return Err(ContentError::UnknownKind(kind.into())),
        }
        Ok(())
    }

    fn read(&mut self, kind: ObjectKind, object: &Value) -> Result<(), ContentError> {
        // The name is read first, so that an object that is otherwise unusable can keep its last good version.
        let mut name = name_of(object);
        if kind == ObjectKind::NetworkPolicy {
            validate::policy_identity(object)?;
        }
        if name.name.is_empty() {
            self.contents.warnings.push(Warning::Nameless { location: self.location(), kind });
            return Ok(());
        }
        names::check(kind, object)?;
        let node_name = self.reader.node_name.as_str();
        let body = match kind {
            ObjectKind::Service => Body::Service(self.entry(object, |parsed| validate::service(object, parsed))),
            ObjectKind::EndpointSlice => {
                Body::Slice(self.entry(object, |parsed| validate::slice(object, parsed, node_name)))
            }
            ObjectKind::Node if *name.name == *node_name => {
                Body::Node(self.entry(object, |parsed: NodeObject| Entry::Present(parsed.into_node())))
            }
            ObjectKind::Node => return Ok(()),
            ObjectKind::Pod => Body::Pod(self.reading::<PodObject>(object, check_metadata_keys(object))),
            ObjectKind::Namespace => {
                // A Namespace is in no namespace, whatever a tool has written there.
                name.namespace = "default".into();
                Body::Namespace(self.reading::<NamespaceObject>(object, check_metadata_keys(object)))
            }
            ObjectKind::NetworkPolicy => Body::Policy(self.reading::<PolicyObject>(object, check_policy_keys(object))),
        };
        if let Body::Pod(Entry::Present(pod)) = &body
            && pod.value.ips.is_empty()
        {
            self.contents.warnings.push(Warning::PodWithoutAddress { location: self.location(), name: name.clone() });
        }
        self.contents.objects.push(Object { line: self.line, name, body });
        Ok(())
    }

    /// Reads a Pod, a Namespace or a NetworkPolicy. It is invalid if it has failed the `checks`.
    fn reading<O: PolicyInput>(&self, object: &Value, checks: Result<(), InvalidCause>) -> Entry<Reading<O::Compact>> {
        let node_name = &self.reader.node_name;
        let read = checks.and_then(|()| serde_path_to_error::deserialize::<_, O>(object)?.read(node_name));
        read.unwrap_or_else(|cause| O::invalid(object, node_name, Invalid { cause, location: Some(self.location()) }))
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
