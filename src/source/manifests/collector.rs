//! Checks the objects of one file as they are parsed, and collects the compact forms of those that a proxy reads.

use std::path::Path;

use serde::de::DeserializeOwned;

use super::budget::{Budget, Exceeded, Usage};
use super::contents::{Body, Contents, Object, ParsedDocument};
use super::error::{ContentError, Warning};
use super::kinds::{Treatment, treatment};
use super::tree::{Meter, Node};
use super::{fields, names, validate};
use crate::model::{PolicyMode, printable_within};
use crate::policy::objects::{
    NamespaceObject, PodObject, PolicyInput, PolicyObject, Reading, check_metadata_keys, check_policy_keys,
};
use crate::services::objects::NodeObject;
use crate::services::{Entry, Invalid, InvalidCause, Location, ObjectKind};

/// What an object takes beside its lists and strings: its place in a vector that doubles, its name, and its share of
/// the maps that find it again.
const OBJECT_BYTES: usize = 2 * size_of::<Object>() + 144;
/// What a warning, or a notice about an object, takes on its way to the log, beside the path of its file.
const COMPLAINT_BYTES: usize = 384;
/// A document without objects is parsed again if it is shorter, as remembering it would take more than its text.
const MIN_REMEMBERED_BYTES: usize = 256;
const MAX_SHOWN_KIND_BYTES: usize = 100;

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
    pub budget: &'a Budget,
    reader: &'a Reader,
    contents: Contents,
}

/// How much had been collected at some moment.
#[derive(Clone, Copy)]
pub struct Checkpoint {
    objects: usize,
    warnings: usize,
    unread_policies: usize,
    aliases: usize,
}

impl<'a> Collector<'a> {
    pub fn new(path: &'a Path, reader: &'a Reader, budget: &'a Budget) -> Self {
        Self { path, line: 1, budget, reader, contents: Contents::default() }
    }

    /// `usage` is the file's share of the budget.
    pub fn finish(mut self, usage: Usage) -> Contents {
        self.contents.usage = usage;
        self.contents.objects.shrink_to_fit();
        self.contents
    }

    pub fn location(&self) -> Location {
        Location { path: self.path.to_owned(), line: self.line }
    }

    pub fn checkpoint(&self) -> Checkpoint {
        let Contents { objects, warnings, unread_policies, .. } = &self.contents;
        Checkpoint {
            objects: objects.len(),
            warnings: warnings.len(),
            unread_policies: *unread_policies,
            aliases: self.budget.used().aliases,
        }
    }

    /// Takes the objects of the present document from an earlier version of the file. Returns false if that version
    /// did not have the document.
    pub fn reuse(&mut self, hash: u64, earlier: &Contents) -> Result<bool, Exceeded> {
        let Some(document) = earlier.reusable.get(&hash) else { return Ok(false) };
        let objects = &earlier.objects[document.objects.clone()];
        let memory = objects.iter().map(|object| object.bytes).sum();
        self.budget.charge(Usage { memory, aliases: document.aliases })?;
        for object in objects {
            let line = object.line - document.first_line + self.line;
            self.contents.objects.push(Object { line, ..object.clone() });
        }
        self.contents.unread_policies += document.unread_policies;
        Ok(true)
    }

    /// Notes that everything since `start` came from one document of `size` bytes, so that the next version of the file
    /// can reuse it.
    pub fn remember(&mut self, hash: u64, first_line: usize, size: usize, start: Checkpoint) {
        let Contents { objects, warnings, unread_policies, reusable, .. } = &mut self.contents;
        let added = &objects[start.objects..];
        let is_worth_it = !added.is_empty() || size >= MIN_REMEMBERED_BYTES;
        if is_worth_it && warnings.len() == start.warnings && !added.iter().any(|object| object.body.is_invalid()) {
            let document = ParsedDocument {
                first_line,
                objects: start.objects..objects.len(),
                unread_policies: *unread_policies - start.unread_policies,
                aliases: self.budget.used().aliases - start.aliases,
            };
            reusable.insert(hash, document);
        }
    }

    /// Adds an object of this `apiVersion` and `kind`. They are its own, or follow from those of its list.
    pub fn add(&mut self, api_version: Option<&str>, kind: &str, object: Node) -> Result<(), ContentError> {
        match treatment(api_version, kind, self.reader.policy_mode) {
            Treatment::Read(kind) => self.read(kind, object)?,
            Treatment::Ignore => {}
            Treatment::WarnOfEndpoints => self.warn(Warning::Endpoints(self.location()))?,
            Treatment::CountAsUnreadPolicy => self.contents.unread_policies += 1,
            Treatment::WarnOfOtherPolicy => {
                let shown = |text| printable_within(text, MAX_SHOWN_KIND_BYTES);
                let (api_version, kind) = (shown(api_version.unwrap_or_default()), shown(kind));
                self.warn(Warning::OtherPolicy { location: self.location(), api_version, kind })?;
            }
            Treatment::Refuse => return Err(ContentError::UnknownKind(kind.into())),
        }
        Ok(())
    }

    fn read(&mut self, kind: ObjectKind, object: Node) -> Result<(), ContentError> {
        if kind == ObjectKind::NetworkPolicy {
            validate::policy_identity(object)?;
        }
        // The name is read first, so that an object that is otherwise unusable can keep its last good version.
        let Some(mut name) = names::name_of(object) else {
            return Ok(self.warn(Warning::Nameless { location: self.location(), kind })?);
        };
        names::check(kind, object)?;
        match kind {
            ObjectKind::Node if *name.name != *self.reader.node_name => return Ok(()),
            // A Namespace is in no namespace, whatever a tool has written there.
            ObjectKind::Namespace => name.namespace = "default".into(),
            _ => {}
        }
        let (body, parts_bytes) = self.body(kind, object)?;
        if let Body::Pod(Entry::Present(pod)) = &body
            && pod.value.ips.is_empty()
        {
            self.warn(Warning::PodWithoutAddress { location: self.location(), name: name.clone() })?;
        }
        let notices_bytes = 2 * size_of_val(body.notices());
        let bytes = OBJECT_BYTES + parts_bytes + notices_bytes + body.complaints() * self.complaint_bytes();
        self.budget.charge(Usage { memory: bytes, aliases: 0 })?;
        self.contents.objects.push(Object { line: self.line, name, body, bytes });
        Ok(())
    }

    /// Returns the compact form of an object, and about how much memory its lists and strings take.
    fn body(&self, kind: ObjectKind, object: Node) -> Result<(Body, usize), Exceeded> {
        let meter = &Meter::new(self.budget, fields::is_read);
        let node_name = self.reader.node_name.as_str();
        let metadata_keys = || check_metadata_keys(object.get("metadata"));
        let body = match kind {
            ObjectKind::Service => {
                Body::Service(self.entry(meter, object, |parsed| validate::service(object, parsed))?)
            }
            ObjectKind::EndpointSlice => {
                Body::Slice(self.entry(meter, object, |parsed| validate::slice(object, parsed, node_name))?)
            }
            ObjectKind::Node => {
                Body::Node(self.entry(meter, object, |parsed: NodeObject| Entry::Present(parsed.into_node()))?)
            }
            ObjectKind::Pod => Body::Pod(self.reading::<PodObject>(meter, object, metadata_keys())?),
            ObjectKind::Namespace => {
                Body::Namespace(self.reading::<NamespaceObject>(meter, object, metadata_keys())?)
            }
            ObjectKind::NetworkPolicy => {
                Body::Policy(self.reading::<PolicyObject>(meter, object, check_policy_keys(object))?)
            }
        };
        Ok((body, meter.kept_bytes()))
    }

    /// Reads a Pod, a Namespace or a NetworkPolicy. It is invalid if it has failed the `checks`.
    fn reading<O: PolicyInput>(
        &self,
        meter: &Meter,
        object: Node,
        checks: Result<(), InvalidCause>,
    ) -> Result<Entry<Reading<O::Compact>>, Exceeded> {
        let node_name = &self.reader.node_name;
        let parsed = match checks {
            Ok(()) => fields::parse::<O>(meter, object)?,
            Err(cause) => Err(cause),
        };
        match parsed.and_then(|parsed| parsed.read(node_name)) {
            Ok(entry) => Ok(entry),
            Err(cause) => {
                meter.restart(fields::is_read_for_stand_in);
                let invalid = Invalid { cause, location: Some(self.location()) };
                Ok(O::invalid(&fields::to_value(meter, object)?, node_name, invalid))
            }
        }
    }

    /// Parses and converts an object. An invalid one gets its location.
    fn entry<O: DeserializeOwned, T>(
        &self,
        meter: &Meter,
        object: Node,
        convert: impl FnOnce(O) -> Entry<T>,
    ) -> Result<Entry<T>, Exceeded> {
        let mut entry = fields::parse(meter, object)?.map_or_else(Entry::invalid, convert);
        if let Entry::Invalid(invalid) = &mut entry {
            invalid.location = Some(self.location());
        }
        Ok(entry)
    }

    fn warn(&mut self, warning: Warning) -> Result<(), Exceeded> {
        self.budget.charge(Usage { memory: self.complaint_bytes(), aliases: 0 })?;
        self.contents.warnings.push(warning);
        Ok(())
    }

    fn complaint_bytes(&self) -> usize {
        COMPLAINT_BYTES + 2 * self.path.as_os_str().len()
    }
}
