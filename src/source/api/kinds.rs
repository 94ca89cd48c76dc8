//! The kinds of object that we watch. A further kind takes an `impl WatchedKind`, and its lines in `watch_all`
//! and `check_access`.

use std::fmt::Debug;

use k8s_openapi::api::{core, discovery};
use kube::runtime::watcher::Config;
use serde::de::DeserializeOwned;

use crate::model::{Node, ObjectName};
use crate::services::objects::{HEADLESS_LABEL, Metadata, NodeObject, PROXY_NAME_LABEL, ServiceObject, SliceObject};
use crate::services::{Entry, Event, Service, Slice};

/// The few fields that we parse of one kind of object.
pub trait WatchedKind: DeserializeOwned + 'static {
    /// The full type, which only lends its group, version and URL.
    type Api: k8s_openapi::Resource;
    /// The compact value that we keep.
    type Value: Clone + Debug + Send;
    /// What the log and `doctor` call the objects.
    const NAME: &str;

    /// Gives the label and field selectors.
    fn selectors(node_name: &str) -> Config;
    fn metadata(&self) -> &Metadata;
    fn entry(self, node_name: &str) -> Entry<Self::Value>;
    /// Makes the event for a change of one object.
    fn changed(name: ObjectName, entry: Entry<Self::Value>) -> Option<Event>;
    /// Makes the event for a complete list.
    fn listed(list: Vec<(ObjectName, Entry<Self::Value>)>) -> Option<Event>;
}

/// Leaves out what is headless or belongs to another proxy.
fn proxied() -> Config {
    Config::default().labels(&format!("!{PROXY_NAME_LABEL},!{HEADLESS_LABEL}"))
}

impl WatchedKind for ServiceObject {
    type Api = core::v1::Service;
    type Value = Service;
    const NAME: &str = "Services";

    fn selectors(_: &str) -> Config {
        proxied()
    }
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }
    fn entry(self, _: &str) -> Entry<Service> {
        self.into_entry()
    }
    fn changed(name: ObjectName, entry: Entry<Service>) -> Option<Event> {
        Some(Event::Service(name, entry))
    }
    fn listed(list: Vec<(ObjectName, Entry<Service>)>) -> Option<Event> {
        Some(Event::Services(list))
    }
}

impl WatchedKind for SliceObject {
    type Api = discovery::v1::EndpointSlice;
    type Value = Slice;
    const NAME: &str = "EndpointSlices";

    fn selectors(_: &str) -> Config {
        proxied()
    }
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }
    fn entry(self, node_name: &str) -> Entry<Slice> {
        self.into_entry(node_name)
    }
    fn changed(name: ObjectName, entry: Entry<Slice>) -> Option<Event> {
        Some(Event::Slice(name, entry))
    }
    fn listed(list: Vec<(ObjectName, Entry<Slice>)>) -> Option<Event> {
        Some(Event::Slices(list))
    }
}

impl WatchedKind for NodeObject {
    type Api = core::v1::Node;
    type Value = Node;
    const NAME: &str = "the Node";

    fn selectors(node_name: &str) -> Config {
        Config::default().fields(&format!("metadata.name={node_name}"))
    }
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }
    fn entry(self, _: &str) -> Entry<Node> {
        Entry::Present(self.into_node())
    }
    /// A Node that is gone leaves its addresses and zone in force.
    fn changed(name: ObjectName, entry: Entry<Node>) -> Option<Event> {
        match entry {
            Entry::Present(node) => return Some(Event::Node(node)),
            Entry::Absent => tracing::warn!("Node {} has been deleted", name.name.escape_debug()),
            Entry::Invalid(invalid) => tracing::warn!("Node {} is skipped: {invalid}", name.name.escape_debug()),
        }
        None
    }
    fn listed(mut list: Vec<(ObjectName, Entry<Node>)>) -> Option<Event> {
        let Some((name, entry)) = list.pop() else {
            tracing::warn!("no Node has our name, so local endpoints may go unnoticed; check --hostname-override");
            return None;
        };
        Self::changed(name, entry)
    }
}
