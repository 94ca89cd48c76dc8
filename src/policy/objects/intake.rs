//! Passes what a source has read on to the table. Chooses between a stand-in and the last good version, and reports
//! each flaw once.

use std::fmt;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::reading::{Flaw, Reading, UnusablePart};
use crate::model::{ObjectName, printable};
use crate::policy::event::Event;
use crate::policy::labels::Labels;
use crate::policy::network_policy::{Direction, NetworkPolicy};
use crate::policy::pod::Pod;
use crate::policy::table::Table;
use crate::services::{Entry, Invalid, ObjectKind};

/// What a source has read.
#[derive(Clone, Debug, PartialEq)]
pub enum Report {
    Policies(Update<Arc<NetworkPolicy>>),
    Pods(Update<Arc<Pod>>),
    Namespaces(Update<Labels>),
    PodsUnwatched,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Update<T> {
    One(ObjectName, Entry<Reading<T>>),
    /// The list has every object of its kind.
    All(Vec<(ObjectName, Entry<Reading<T>>)>),
}

/// What an operator should fix in an object, as the log shows it.
#[derive(Debug)]
pub struct Notice {
    kind: ObjectKind,
    name: ObjectName,
    problem: Problem,
}

#[derive(Debug)]
enum Problem {
    Part(UnusablePart),
    Invalid(Invalid, InForce),
}

/// What counts in the place of an invalid object.
#[derive(Clone, Copy, Debug, PartialEq)]
enum InForce {
    LastGoodVersion,
    ReadableFields,
    Isolation { egress: bool, ingress: bool, is_whole_namespace: bool },
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            ObjectKind::Namespace => write!(f, "Namespace {}", printable(&self.name.name))?,
            kind => write!(f, "{kind} {}", self.name)?,
        }
        match &self.problem {
            Problem::Part(part) => write!(f, ": {part}"),
            Problem::Invalid(invalid, in_force) => write!(f, " is invalid: {invalid}; until that is fixed, {in_force}"),
        }
    }
}

impl fmt::Display for InForce {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::LastGoodVersion => f.write_str("its last good version stays in force"),
            Self::ReadableFields => f.write_str("it counts with what can be read of it"),
            Self::Isolation { egress, ingress, is_whole_namespace } => {
                let pods = if is_whole_namespace { "every pod of its namespace" } else { "the pods that it selects" };
                let directions = match (ingress, egress) {
                    (true, true) => "ingress and egress",
                    (true, false) => "ingress",
                    (false, _) => "egress",
                };
                write!(f, "it allows nothing, and isolates {pods} for {directions}")
            }
        }
    }
}

/// A value that the table keeps.
trait Kept: Sized {
    const KIND: ObjectKind;
    const CHANGED: fn(ObjectName, Entry<Self>) -> Event;
    const LISTED: fn(List<Self>) -> Event;

    fn is_in(table: &Table, name: &ObjectName) -> bool;

    fn effect_as_stand_in(&self) -> InForce {
        InForce::ReadableFields
    }
}

type List<T> = Vec<(ObjectName, Entry<T>)>;

impl Kept for Arc<NetworkPolicy> {
    const KIND: ObjectKind = ObjectKind::NetworkPolicy;
    const CHANGED: fn(ObjectName, Entry<Self>) -> Event = Event::Policy;
    const LISTED: fn(List<Self>) -> Event = Event::Policies;

    fn is_in(table: &Table, name: &ObjectName) -> bool {
        table.has_policy(name)
    }

    fn effect_as_stand_in(&self) -> InForce {
        let [egress, ingress] = Direction::ALL.map(|direction| self.rules(direction).is_some());
        InForce::Isolation { egress, ingress, is_whole_namespace: self.pod_selector.0.is_empty() }
    }
}

impl Kept for Arc<Pod> {
    const KIND: ObjectKind = ObjectKind::Pod;
    const CHANGED: fn(ObjectName, Entry<Self>) -> Event = Event::Pod;
    const LISTED: fn(List<Self>) -> Event = Event::Pods;

    fn is_in(table: &Table, name: &ObjectName) -> bool {
        table.pod(name).is_some()
    }
}

impl Kept for Labels {
    const KIND: ObjectKind = ObjectKind::Namespace;
    const CHANGED: fn(ObjectName, Entry<Self>) -> Event = Event::Namespace;
    const LISTED: fn(List<Self>) -> Event = Event::Namespaces;

    fn is_in(table: &Table, name: &ObjectName) -> bool {
        table.has_namespace(&name.name)
    }
}

#[derive(Default)]
pub struct Intake {
    policies: Flawed,
    pods: Flawed,
    namespaces: Flawed,
}

impl Intake {
    /// Applies a report to the table, and returns the notices that are new.
    pub fn apply(&mut self, report: Report, table: &mut Table) -> Vec<Notice> {
        let mut notices = Vec::new();
        let event = match report {
            Report::Policies(update) => self.policies.event(update, table, &mut notices),
            Report::Pods(update) => self.pods.event(update, table, &mut notices),
            Report::Namespaces(update) => self.namespaces.event(update, table, &mut notices),
            Report::PodsUnwatched => {
                self.pods = Flawed::default();
                self.namespaces = Flawed::default();
                Event::PodsUnwatched
            }
        };
        table.apply(event);
        notices
    }
}

/// What has been reported of the objects of one kind whose present version has a flaw.
#[derive(Default)]
struct Flawed(HashMap<ObjectName, Reported>);

enum Reported {
    Parts(Vec<UnusablePart>),
    Invalid(Invalid, InForce),
}

impl Flawed {
    fn event<T: Kept>(&mut self, update: Update<T>, table: &Table, notices: &mut Vec<Notice>) -> Event {
        if let Update::All(list) = &update
            && !self.0.is_empty()
        {
            let listed: HashSet<_> = list.iter().map(|(name, _)| name).collect();
            self.0.retain(|name, _| listed.contains(name));
        }
        let mut admit = |(name, entry)| {
            let (entry, problems) = self.admit(&name, entry, table);
            notices.extend(problems.into_iter().map(|problem| Notice { kind: T::KIND, name: name.clone(), problem }));
            (name, entry)
        };
        match update {
            Update::One(name, entry) => {
                let (name, entry) = admit((name, entry));
                T::CHANGED(name, entry)
            }
            Update::All(list) => T::LISTED(list.into_iter().map(admit).collect()),
        }
    }

    /// Returns the entry for the table, and the problems that the object's version before did not have.
    fn admit<T: Kept>(
        &mut self,
        name: &ObjectName,
        entry: Entry<Reading<T>>,
        table: &Table,
    ) -> (Entry<T>, Vec<Problem>) {
        let before = self.0.remove(name);
        let (value, flaw) = match entry {
            Entry::Present(Reading { value, flaw: Some(flaw) }) => (value, *flaw),
            Entry::Present(Reading { value, flaw: None }) => return (Entry::Present(value), Vec::new()),
            Entry::Absent => return (Entry::Absent, Vec::new()),
            Entry::Invalid(invalid) => return (Entry::Invalid(invalid), Vec::new()),
        };
        match flaw {
            Flaw::Parts(parts) => {
                let is_new =
                    |part: &&UnusablePart| !matches!(&before, Some(Reported::Parts(old)) if old.contains(part));
                let problems = parts.iter().filter(is_new).cloned().map(Problem::Part).collect();
                self.0.insert(name.clone(), Reported::Parts(parts));
                (Entry::Present(value), problems)
            }
            Flaw::Invalid(invalid) => {
                let before = match before {
                    Some(Reported::Invalid(invalid, in_force)) => Some((invalid.cause, in_force)),
                    Some(Reported::Parts(_)) | None => None,
                };
                let has_stand_in = before.as_ref().is_some_and(|(_, in_force)| *in_force != InForce::LastGoodVersion);
                let (in_force, entry) = if T::is_in(table, name) && !has_stand_in {
                    (InForce::LastGoodVersion, Entry::Invalid(invalid.clone().into()))
                } else {
                    (value.effect_as_stand_in(), Entry::Present(value))
                };
                let mut problems = Vec::new();
                if before != Some((invalid.cause.clone(), in_force)) {
                    problems.push(Problem::Invalid(invalid.clone(), in_force));
                }
                self.0.insert(name.clone(), Reported::Invalid(invalid, in_force));
                (entry, problems)
            }
        }
    }
}
