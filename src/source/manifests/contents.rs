//! What is kept of one file.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use super::budget::Usage;
use super::error::Warning;
use crate::model::{Node, ObjectName};
use crate::policy::objects::{Flaw, Reading};
use crate::policy::{Labels, NetworkPolicy, Pod};
use crate::services::{Entry, Notice, ObjectKind, Service, Slice};

#[derive(Debug, Default)]
pub struct Contents {
    pub objects: Vec<Object>,
    pub warnings: Vec<Warning>,
    /// The number of NetworkPolicies that were passed over, as `--network-policy` is `off`.
    pub unread_policies: usize,
    /// The file's share of the budget.
    pub usage: Usage,
    /// The documents that need not be parsed again, by the hash of their text. A document with a warning or an invalid
    /// object is not among them, as those hold a line number.
    pub reusable: HashMap<u64, ParsedDocument>,
}

impl Contents {
    /// An object that has lost its name may be any of its kind that is missing now, so this keeps them all.
    pub fn keep_for_the_nameless(&mut self, earlier: &Self) {
        let mut kinds = HashSet::new();
        for warning in &self.warnings {
            if let Warning::Nameless { kind, .. } = warning {
                kinds.insert(*kind);
            }
        }
        let is_of_those_kinds = |object: &&Object| kinds.contains(&object.body.kind());
        let present: HashSet<_> = self.objects.iter().filter(is_of_those_kinds).map(Object::identity).collect();
        let candidates = earlier.objects.iter().filter(is_of_those_kinds);
        let missing: Vec<_> = candidates.filter(|object| !present.contains(&object.identity())).cloned().collect();
        self.usage.memory += missing.iter().map(|object| object.bytes).sum::<usize>();
        self.objects.extend(missing);
    }
}

#[derive(Debug)]
pub struct ParsedDocument {
    pub first_line: usize,
    /// The document's part of [`Contents::objects`].
    pub objects: Range<usize>,
    pub unread_policies: usize,
    /// How many bytes its aliases repeat.
    pub aliases: usize,
}

#[derive(Clone, Debug)]
pub struct Object {
    /// The line on which the object's document starts.
    pub line: usize,
    pub name: ObjectName,
    pub body: Body,
    /// The memory that the budget is charged for it.
    pub bytes: usize,
}

impl Object {
    pub fn identity(&self) -> (ObjectKind, &ObjectName) {
        (self.body.kind(), &self.name)
    }
}

#[derive(Clone, Debug)]
pub enum Body {
    Service(Entry<Service>),
    Slice(Entry<Slice>),
    Node(Entry<Node>),
    Pod(Entry<Reading<Arc<Pod>>>),
    Namespace(Entry<Reading<Labels>>),
    Policy(Entry<Reading<Arc<NetworkPolicy>>>),
}

impl Body {
    pub fn kind(&self) -> ObjectKind {
        match self {
            Self::Service(_) => ObjectKind::Service,
            Self::Slice(_) => ObjectKind::EndpointSlice,
            Self::Node(_) => ObjectKind::Node,
            Self::Pod(_) => ObjectKind::Pod,
            Self::Namespace(_) => ObjectKind::Namespace,
            Self::Policy(_) => ObjectKind::NetworkPolicy,
        }
    }

    pub fn notices(&self) -> &[Notice] {
        match self {
            Self::Service(Entry::Present(service)) => &service.notices,
            Self::Slice(Entry::Present(slice)) => &slice.notices,
            _ => &[],
        }
    }

    /// How many lines it adds to the log.
    pub fn complaints(&self) -> usize {
        match self {
            Self::Policy(Entry::Present(Reading { flaw: Some(flaw), .. })) => match &**flaw {
                Flaw::Parts(parts) => parts.len(),
                Flaw::Invalid(_) => 1,
            },
            _ if self.is_invalid() => 1,
            _ => HashSet::<_>::from_iter(self.notices()).len(),
        }
    }

    pub fn is_invalid(&self) -> bool {
        match self {
            Self::Service(Entry::Invalid(_)) | Self::Slice(Entry::Invalid(_)) | Self::Node(Entry::Invalid(_)) => true,
            Self::Pod(Entry::Present(pod)) => pod.is_invalid(),
            Self::Namespace(Entry::Present(namespace)) => namespace.is_invalid(),
            Self::Policy(Entry::Present(policy)) => policy.is_invalid(),
            _ => false,
        }
    }
}
