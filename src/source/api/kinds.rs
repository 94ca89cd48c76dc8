//! The kinds of object that we watch. A further kind takes an `impl WatchedKind`, and its lines in `watch_all`
//! and `probe`.

use std::fmt::Debug;

use k8s_openapi::api::{core, discovery, networking};
use kube::runtime::watcher::Config;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::model::{Node, ObjectName};
use crate::policy::objects::{NamespaceObject, PodObject, PolicyInput, PolicyObject, Reading, Report, Update};
use crate::services::objects::{HEADLESS_LABEL, Metadata, NodeObject, ServiceObject, SliceObject};
use crate::services::{Entry, Event, Invalid, InvalidCause, Service, Slice};
use crate::source::event::Event as SourceEvent;

/// The few fields that we parse of one kind of object.
pub trait WatchedKind: DeserializeOwned + 'static {
    /// The full type, which only lends its group, version and URL.
    type Api: k8s_openapi::Resource;
    /// The compact value that we keep.
    type Value: Clone + Debug + PartialEq + Send;
    /// What the log and `doctor` call the objects.
    const NAME: &str;

    /// Gives the label and field selectors.
    fn selectors(node_name: &str) -> Config;
    fn metadata(&self) -> &Metadata<impl Sized>;
    fn entry(self, node_name: &str) -> Result<Entry<Self::Value>, InvalidCause>;
    /// Makes the entry of an object that does not parse, or that `entry` refuses.
    fn invalid(_object: &Value, _node_name: &str, cause: InvalidCause) -> Entry<Self::Value> {
        Entry::invalid(cause)
    }
    /// Gives the name that a value holds, if clones of the value share their memory.
    fn shared_name(_value: &Self::Value) -> Option<&ObjectName> {
        None
    }
    /// Makes the event for a change of one object.
    fn changed(name: ObjectName, entry: Entry<Self::Value>) -> Option<SourceEvent>;
    /// Makes the event for a complete list.
    fn listed(list: Vec<(ObjectName, Entry<Self::Value>)>) -> Option<SourceEvent>;
}

/// Leaves out what is headless. A selector can't say "for no proxy or for us", so what belongs to another proxy comes
/// too, and is `Absent` once parsed. With one watch, a change of that label is one event and leaves no gap.
fn proxied() -> Config {
    Config::default().labels(&format!("!{HEADLESS_LABEL}"))
}

impl WatchedKind for ServiceObject {
    type Api = core::v1::Service;
    type Value = Service;
    const NAME: &str = "Services";

    fn selectors(_: &str) -> Config {
        proxied()
    }
    fn metadata(&self) -> &Metadata<impl Sized> {
        &self.metadata
    }
    fn entry(self, _: &str) -> Result<Entry<Service>, InvalidCause> {
        Ok(self.into_entry())
    }
    fn changed(name: ObjectName, entry: Entry<Service>) -> Option<SourceEvent> {
        Some(Event::Service(name, entry).into())
    }
    fn listed(list: Vec<(ObjectName, Entry<Service>)>) -> Option<SourceEvent> {
        Some(Event::Services(list).into())
    }
}

impl WatchedKind for SliceObject {
    type Api = discovery::v1::EndpointSlice;
    type Value = Slice;
    const NAME: &str = "EndpointSlices";

    fn selectors(_: &str) -> Config {
        proxied()
    }
    fn metadata(&self) -> &Metadata<impl Sized> {
        &self.metadata
    }
    fn entry(self, node_name: &str) -> Result<Entry<Slice>, InvalidCause> {
        Ok(self.into_entry(node_name))
    }
    fn changed(name: ObjectName, entry: Entry<Slice>) -> Option<SourceEvent> {
        Some(Event::Slice(name, entry).into())
    }
    fn listed(list: Vec<(ObjectName, Entry<Slice>)>) -> Option<SourceEvent> {
        Some(Event::Slices(list).into())
    }
}

impl WatchedKind for NodeObject {
    type Api = core::v1::Node;
    type Value = Node;
    const NAME: &str = "the Node";

    fn selectors(node_name: &str) -> Config {
        Config::default().fields(&format!("metadata.name={node_name}"))
    }
    fn metadata(&self) -> &Metadata<impl Sized> {
        &self.metadata
    }
    fn entry(self, _: &str) -> Result<Entry<Node>, InvalidCause> {
        Ok(Entry::Present(self.into_node()))
    }
    /// A Node that is gone leaves its addresses and zone in force.
    fn changed(name: ObjectName, entry: Entry<Node>) -> Option<SourceEvent> {
        match entry {
            Entry::Present(node) => return Some(Event::Node(node).into()),
            Entry::Absent => tracing::warn!("Node {} has been deleted", name.name),
            Entry::Invalid(invalid) => tracing::warn!("Node {} is skipped: {invalid}", name.name),
        }
        None
    }
    fn listed(mut list: Vec<(ObjectName, Entry<Node>)>) -> Option<SourceEvent> {
        let Some((name, entry)) = list.pop() else {
            tracing::warn!("no Node has our name, so local endpoints may go unnoticed; check --hostname-override");
            return None;
        };
        Self::changed(name, entry)
    }
}

/// The kinds that only NetworkPolicy takes differ in no more than this.
pub trait PolicyKind: PolicyInput<Compact: Clone + Debug + PartialEq + Send> + 'static {
    type Api: k8s_openapi::Resource;
    const NAME: &str;
    const FIELD_SELECTOR: Option<&str> = None;
    const REPORT: fn(Update<Self::Compact>) -> Report;

    fn name_in(_value: &Self::Compact) -> Option<&ObjectName> {
        None
    }
}

impl PolicyKind for PolicyObject {
    type Api = networking::v1::NetworkPolicy;
    const NAME: &str = "NetworkPolicies";
    const REPORT: fn(Update<Self::Compact>) -> Report = Report::Policies;

    fn name_in(policy: &Self::Compact) -> Option<&ObjectName> {
        Some(&policy.name)
    }
}

impl PolicyKind for PodObject {
    type Api = core::v1::Pod;
    const NAME: &str = "Pods";
    /// Finished Pods have given their addresses back, and Jobs can leave more of them than there are running ones.
    const FIELD_SELECTOR: Option<&str> = Some("status.phase!=Succeeded,status.phase!=Failed");
    const REPORT: fn(Update<Self::Compact>) -> Report = Report::Pods;

    fn name_in(pod: &Self::Compact) -> Option<&ObjectName> {
        Some(&pod.name)
    }
}

impl PolicyKind for NamespaceObject {
    type Api = core::v1::Namespace;
    const NAME: &str = "Namespaces";
    const REPORT: fn(Update<Self::Compact>) -> Report = Report::Namespaces;
}

impl<K: PolicyKind> WatchedKind for K {
    type Api = K::Api;
    type Value = Reading<K::Compact>;
    const NAME: &str = K::NAME;

    fn selectors(_: &str) -> Config {
        Config { field_selector: K::FIELD_SELECTOR.map(Into::into), ..Config::default() }
    }
    fn metadata(&self) -> &Metadata<impl Sized> {
        PolicyInput::metadata(self)
    }
    fn entry(self, node_name: &str) -> Result<Entry<Self::Value>, InvalidCause> {
        self.read(node_name)
    }
    fn invalid(object: &Value, node_name: &str, cause: InvalidCause) -> Entry<Self::Value> {
        <K as PolicyInput>::invalid(object, node_name, Invalid { cause, location: None })
    }
    fn shared_name(reading: &Self::Value) -> Option<&ObjectName> {
        K::name_in(&reading.value)
    }
    fn changed(name: ObjectName, entry: Entry<Self::Value>) -> Option<SourceEvent> {
        Some(K::REPORT(Update::One(name, entry)).into())
    }
    fn listed(list: Vec<(ObjectName, Entry<Self::Value>)>) -> Option<SourceEvent> {
        Some(K::REPORT(Update::All(list)).into())
    }
}
