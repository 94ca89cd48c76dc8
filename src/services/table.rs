//! The table of Service ports. An event marks the Services that it touches, and only those are worked out again.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::mem::{replace, take};
use std::sync::Arc;
use std::time::SystemTime;

use super::claims::Claims;
use super::contents::Contents;
use super::entry::{Entry, Invalid};
use super::event::Event;
use super::notice::{Notice, ObjectKind, ObjectNotice};
use super::objects::{Service, Slice};
use super::ports::{self, Resolved, claims_of};
use crate::model::{Family, HealthCheck, Node, ObjectName, PortKey, Serve, ServicePort};

#[derive(Debug, Default)]
pub struct Changes {
    /// The Service ports that are new or have changed.
    pub ports: Vec<Arc<ServicePort>>,
    pub removed: Vec<PortKey>,
    pub health_checks: Vec<(ObjectName, Option<HealthCheck>)>,
    /// What an operator should fix. Each notice is given once, until it has been fixed and comes back.
    pub notices: Vec<ObjectNotice>,
    /// The times at which the cluster made the changes of endpoints among these.
    pub triggers: Vec<(Family, SystemTime)>,
}

impl Changes {
    /// Adds the notices that the new version of an object has, and the old one did not.
    fn add_new_notices(&mut self, kind: ObjectKind, name: &ObjectName, old: &[Notice], new: &[Notice]) {
        let mut known: HashSet<_> = old.iter().collect();
        for notice in new {
            if known.insert(notice) {
                self.notices.push(ObjectNotice { kind, name: name.clone(), notice: notice.clone() });
            }
        }
    }

    /// Adds the notice that an object is skipped, unless its last version was skipped for the same cause.
    fn add_invalid(&mut self, kind: ObjectKind, name: &ObjectName, old: Option<Invalid>, new: &Invalid) {
        if old.is_none_or(|old| old.cause != new.cause) {
            self.notices.push(ObjectNotice { kind, name: name.clone(), notice: Notice::Invalid(new.clone().into()) });
        }
    }
}

#[derive(Default)]
pub struct Table {
    node: Node,
    /// The last good version of each Service.
    services: HashMap<ObjectName, Arc<Service>>,
    /// The last good version of each EndpointSlice.
    slices: HashMap<ObjectName, Arc<Slice>>,
    /// The names of each Service's slices. They are sorted, so that the order of events can't decide between two
    /// copies of an endpoint.
    slices_of: HashMap<ObjectName, Vec<ObjectName>>,
    claims: Claims,
    /// What [`Self::take_changes`] last published of each Service.
    published: HashMap<ObjectName, Resolved>,
    invalid_services: HashMap<ObjectName, Invalid>,
    invalid_slices: HashMap<ObjectName, Invalid>,
    services_listed: bool,
    slices_listed: bool,
    /// The Services that have to be worked out again.
    dirty: BTreeSet<ObjectName>,
    pending: Changes,
    revision: u64,
    is_beside_kube_proxy: bool,
}

impl Table {
    /// A table that leaves `healthCheckNodePort`s to kube-proxy, except those of the Services that are labelled as
    /// ours.
    pub fn beside_kube_proxy() -> Self {
        Self { is_beside_kube_proxy: true, ..Self::default() }
    }

    pub fn node(&self) -> &Node {
        &self.node
    }

    pub fn is_complete(&self) -> bool {
        self.services_listed && self.slices_listed
    }

    /// The kinds whose lists keep the table from being complete.
    pub fn missing_lists(&self) -> Vec<&'static str> {
        let kinds = [("Services", self.services_listed), ("EndpointSlices", self.slices_listed)];
        kinds.into_iter().filter_map(|(kind, is_listed)| (!is_listed).then_some(kind)).collect()
    }

    pub fn ports(&self) -> impl Iterator<Item = &Arc<ServicePort>> {
        self.published.values().flat_map(|resolved| &resolved.ports)
    }

    pub fn uid_of(&self, service: &ObjectName) -> Option<&str> {
        self.services.get(service).map(|service| &*service.uid)
    }

    /// Lists everything that is wrong with a Service or its slices at present.
    pub fn notices_of(&self, name: &ObjectName) -> Vec<Notice> {
        let mut notices = Vec::new();
        if let Some(invalid) = self.invalid_services.get(name) {
            notices.push(Notice::Invalid(invalid.clone().into()));
        }
        if let Some(service) = self.services.get(name) {
            notices.extend_from_slice(&service.notices);
        }
        if let Some(resolved) = self.published.get(name) {
            notices.extend_from_slice(&resolved.notices);
        }
        for slice in self.slices_of(name) {
            notices.extend_from_slice(&slice.notices);
        }
        notices
    }

    /// Lists everything that is wrong with the annotations of any Service at present, in the order of their names.
    pub fn annotation_notices(&self) -> Vec<(&ObjectName, &Notice)> {
        let mut found = Vec::new();
        for (name, service) in &self.services {
            let notices = service.notices.iter().filter(|notice| notice.is_about_annotation());
            found.extend(notices.map(|notice| (name, notice)));
        }
        found.sort_unstable();
        found
    }

    /// A number that grows with each change of [`Self::contents`].
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn contents(&self) -> Contents {
        Contents {
            services: self.services.iter().map(|(name, service)| (name.clone(), service.clone())).collect(),
            slices: self.slices.iter().map(|(name, slice)| (name.clone(), slice.clone())).collect(),
        }
    }

    /// Fills an empty table, which is then complete.
    pub fn fill(&mut self, contents: Contents) {
        for (name, service) in contents.services {
            self.set_service(name, Some(service));
        }
        for (name, slice) in contents.slices {
            self.set_slice(name, Some(slice));
        }
        self.services_listed = true;
        self.slices_listed = true;
    }

    /// Puts `next` in this table's place, with this table's Node, and returns this table. The next changes are the
    /// difference between the two, so a Service port that is the same in both is left alone.
    pub fn replace(&mut self, mut next: Self) -> Self {
        next.node = self.node.clone();
        next.published = take(&mut self.published);
        next.dirty.extend(next.published.keys().chain(next.services.keys()).cloned());
        replace(self, next)
    }

    /// Returns only the notices, and forgets the other changes. That is for a table which is yet to replace another.
    pub fn take_notices(&mut self) -> Vec<ObjectNotice> {
        self.dirty.clear();
        take(&mut self.pending).notices
    }

    pub fn apply(&mut self, event: Event) {
        match event {
            Event::Service(name, entry) => self.apply_service(name, entry),
            Event::Slice(name, entry) => self.apply_slice(name, entry),
            Event::Services(list) => {
                for name in missing_from(&list, self.services.keys().chain(self.invalid_services.keys())) {
                    self.apply_service(name, Entry::Absent);
                }
                for (name, entry) in list {
                    self.apply_service(name, entry);
                }
                self.services_listed = true;
            }
            Event::Slices(list) => {
                for name in missing_from(&list, self.slices.keys().chain(self.invalid_slices.keys())) {
                    self.apply_slice(name, Entry::Absent);
                }
                for (name, entry) in list {
                    self.apply_slice(name, entry);
                }
                self.slices_listed = true;
            }
            Event::Node(node) => {
                if node.zone != self.node.zone || node.ips != self.node.ips {
                    self.dirty.extend(self.services.keys().cloned());
                }
                self.node = node;
            }
        }
    }

    fn apply_service(&mut self, name: ObjectName, entry: Entry<Service>) {
        let was_invalid = self.invalid_services.remove(&name);
        match entry {
            Entry::Present(mut service) => {
                service.notices.retain(|notice| self.is_beside_kube_proxy || !notice.holds_only_beside_kube_proxy());
                self.set_service(name, Some(service.into()));
            }
            Entry::Absent => self.set_service(name, None),
            Entry::Invalid(invalid) => {
                self.pending.add_invalid(ObjectKind::Service, &name, was_invalid, &invalid);
                self.invalid_services.insert(name, *invalid);
            }
        }
    }

    fn apply_slice(&mut self, name: ObjectName, entry: Entry<Slice>) {
        let was_invalid = self.invalid_slices.remove(&name);
        match entry {
            Entry::Present(slice) => self.set_slice(name, Some(slice.into())),
            Entry::Absent => self.set_slice(name, None),
            Entry::Invalid(invalid) => {
                self.pending.add_invalid(ObjectKind::EndpointSlice, &name, was_invalid, &invalid);
                self.invalid_slices.insert(name, *invalid);
            }
        }
    }

    fn set_service(&mut self, name: ObjectName, new: Option<Arc<Service>>) {
        if self.services.get(&name) == new.as_ref() {
            return;
        }
        self.revision += 1;
        let old = self.services.remove(&name);
        if let Some(old) = &old {
            for (key, claim) in claims_of(&name, old) {
                self.claims.remove(key, &claim);
                self.dirty.extend(self.claims.affected_by(key).cloned());
            }
        }
        if let Some(new) = new {
            let old_notices = old.as_ref().map_or(&[][..], |old| &old.notices);
            self.pending.add_new_notices(ObjectKind::Service, &name, old_notices, &new.notices);
            for (key, claim) in claims_of(&name, &new) {
                self.dirty.extend(self.claims.affected_by(key).cloned());
                self.claims.add(key, claim);
            }
            self.services.insert(name.clone(), new);
        }
        self.dirty.insert(name);
    }

    fn set_slice(&mut self, name: ObjectName, new: Option<Arc<Slice>>) {
        if self.slices.get(&name) == new.as_ref() {
            return;
        }
        self.revision += 1;
        let old = self.slices.remove(&name);
        if let Some(old) = &old {
            if let Some(names) = self.slices_of.get_mut(&old.service) {
                names.retain(|other| *other != name);
                if names.is_empty() {
                    self.slices_of.remove(&old.service);
                }
            }
            self.dirty.insert(old.service.clone());
        }
        if let Some(new) = new {
            if let Some(time) = new.triggered
                && self.is_complete()
                && old.as_ref().is_none_or(|old| old.triggered != new.triggered)
            {
                self.pending.triggers.push((new.family, time));
            }
            let old_notices = old.as_ref().map_or(&[][..], |old| &old.notices);
            self.pending.add_new_notices(ObjectKind::EndpointSlice, &name, old_notices, &new.notices);
            let names = self.slices_of.entry(new.service.clone()).or_insert_with(|| Vec::with_capacity(1));
            names.insert(names.partition_point(|other| *other < name), name.clone());
            self.dirty.insert(new.service.clone());
            self.slices.insert(name, new);
        }
    }

    /// Returns everything that has changed since the last call, or `None` until both lists are complete.
    pub fn take_changes(&mut self) -> Option<Changes> {
        if !self.is_complete() {
            return None;
        }
        let mut changes = take(&mut self.pending);
        for name in take(&mut self.dirty) {
            let old = self.published.remove(&name).unwrap_or_default();
            let mut new = self.resolve(&name);
            let mut before: BTreeMap<_, _> = old.ports.iter().map(|port| (&port.key, port)).collect();
            for port in &mut new.ports {
                match before.remove(&port.key) {
                    // Others hold the old `Arc`, so keeping it saves a second copy.
                    Some(same) if same == port => *port = same.clone(),
                    _ => changes.ports.push(port.clone()),
                }
            }
            changes.removed.extend(before.into_keys().cloned());
            changes.add_new_notices(ObjectKind::Service, &name, &old.notices, &new.notices);
            if old.health_check != new.health_check {
                changes.health_checks.push((name.clone(), new.health_check.clone()));
            }
            if self.services.contains_key(&name) {
                self.published.insert(name, new);
            }
        }
        Some(changes)
    }

    /// Works out the ports of a Service. One that is gone has none.
    fn resolve(&self, name: &ObjectName) -> Resolved {
        let Some(service) = self.services.get(name) else { return Resolved::default() };
        let slices: Vec<_> = self.slices_of(name).collect();
        let mut resolved = ports::resolve(name, service, &slices, &self.claims, &self.node);
        if self.is_beside_kube_proxy && service.policies.serve != Serve::Labelled {
            resolved.health_check = None;
        }
        resolved
    }

    fn slices_of(&self, name: &ObjectName) -> impl Iterator<Item = &Slice> {
        self.slices_of.get(name).into_iter().flatten().filter_map(|slice| self.slices.get(slice).map(Arc::as_ref))
    }
}

/// Picks the `known` names that a complete list no longer has.
fn missing_from<'a, T>(
    list: &[(ObjectName, Entry<T>)],
    known: impl Iterator<Item = &'a ObjectName>,
) -> Vec<ObjectName> {
    let listed: HashSet<_> = list.iter().map(|(name, _)| name).collect();
    known.filter(|name| !listed.contains(name)).cloned().collect()
}
