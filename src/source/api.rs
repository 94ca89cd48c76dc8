//! Lists and watches Services, EndpointSlices and our Node, with nothing but kube-proxy's rights.

mod access;
mod client;
mod url;

use std::marker::PhantomData;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use kube::core::Request;
use kube::core::params::{ListParams, WatchParams};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tokio::sync::mpsc::Sender;

pub use client::{Client, Error};

use crate::model::{Node, ObjectName};
use crate::routing::objects::{HEADLESS_LABEL, Metadata, NodeObject, PROXY_NAME_LABEL, ServiceObject, SliceObject};
use crate::routing::{Entry, Event, Service, Slice};

const PAGE: u32 = 500;
/// The server ends each watch after about this long, so one that lasts longer has gone silent.
const WATCH_SECONDS: std::ops::Range<u32> = 30..40;
const WATCH_GRACE: Duration = Duration::from_secs(10);
const FIRST_BACKOFF: Duration = Duration::from_millis(200);
const LONGEST_BACKOFF: Duration = Duration::from_secs(5);

/// One kind of object.
trait Kind: DeserializeOwned + Send + 'static {
    type Value: Send;
    const NAME: &str;
    const PATH: &str;

    /// The label and the field selector.
    fn selectors(_node_name: &str) -> (Option<String>, Option<String>) {
        (Some(format!("!{PROXY_NAME_LABEL},!{HEADLESS_LABEL}")), None)
    }
    fn metadata(&self) -> &Metadata;
    fn entry(self, node_name: &str) -> Entry<Self::Value>;
    fn one(name: ObjectName, entry: Entry<Self::Value>) -> Option<Event>;
    fn all(list: Vec<(ObjectName, Entry<Self::Value>)>) -> Option<Event>;
}

impl Kind for ServiceObject {
    type Value = Service;
    const NAME: &str = "Services";
    const PATH: &str = "/api/v1/services";

    fn metadata(&self) -> &Metadata {
        &self.metadata
    }
    fn entry(self, _: &str) -> Entry<Service> {
        self.into_entry()
    }
    fn one(name: ObjectName, entry: Entry<Service>) -> Option<Event> {
        Some(Event::Service(name, entry))
    }
    fn all(list: Vec<(ObjectName, Entry<Service>)>) -> Option<Event> {
        Some(Event::Services(list))
    }
}

impl Kind for SliceObject {
    type Value = Slice;
    const NAME: &str = "EndpointSlices";
    const PATH: &str = "/apis/discovery.k8s.io/v1/endpointslices";

    fn metadata(&self) -> &Metadata {
        &self.metadata
    }
    fn entry(self, node_name: &str) -> Entry<Slice> {
        self.into_entry(node_name)
    }
    fn one(name: ObjectName, entry: Entry<Slice>) -> Option<Event> {
        Some(Event::Slice(name, entry))
    }
    fn all(list: Vec<(ObjectName, Entry<Slice>)>) -> Option<Event> {
        Some(Event::Slices(list))
    }
}

impl Kind for NodeObject {
    type Value = Node;
    const NAME: &str = "the Node";
    const PATH: &str = "/api/v1/nodes";

    fn selectors(node_name: &str) -> (Option<String>, Option<String>) {
        (None, Some(format!("metadata.name={node_name}")))
    }
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }
    fn entry(self, _: &str) -> Entry<Node> {
        Entry::Present(self.into_node())
    }
    /// A Node that is gone leaves its addresses and zone in force.
    fn one(name: ObjectName, entry: Entry<Node>) -> Option<Event> {
        match entry {
            Entry::Present(node) => return Some(Event::Node(node)),
            Entry::Absent => tracing::warn!("Node {} has been deleted", name.name.escape_debug()),
            Entry::Invalid(cause) => tracing::warn!("Node {} is skipped: {cause}", name.name.escape_debug()),
        }
        None
    }
    fn all(mut list: Vec<(ObjectName, Entry<Node>)>) -> Option<Event> {
        if list.is_empty() {
            tracing::warn!("no Node has our name, so local endpoints may go unnoticed; check --hostname-override");
        }
        list.pop().and_then(|(name, entry)| Self::one(name, entry))
    }
}

#[derive(Deserialize)]
struct Page<'a> {
    metadata: PageMetadata,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PageMetadata {
    resource_version: String,
    r#continue: String,
}

#[derive(Deserialize)]
struct Notification<'a> {
    r#type: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Named {
    metadata: Identity,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Identity {
    namespace: String,
    name: String,
    resource_version: String,
}

/// Fails only if the client can't be set up. From then on every fault is waited out.
pub fn watch(
    kubeconfig: Option<PathBuf>,
    master: Option<String>,
    node_name: String,
    events: Sender<Event>,
) -> Result<(), Error> {
    let client = Client::new(kubeconfig, master)?;
    tokio::spawn(async move {
        let mut node = Watcher::<NodeObject>::new(&client, &node_name, &events);
        // The zone decides between endpoints, so it should be known first; but Services don't wait long for it.
        let _ = tokio::time::timeout(Duration::from_secs(5), node.list()).await;
        tokio::spawn(Watcher::<ServiceObject>::new(&client, &node_name, &events).run());
        tokio::spawn(Watcher::<SliceObject>::new(&client, &node_name, &events).run());
        node.run().await;
    });
    Ok(())
}

/// Lists one object of each kind, and says for each whether that worked.
pub async fn check_access(client: &Client, node_name: &str) -> Vec<(&'static str, Result<(), Error>)> {
    async fn check<K: Kind>(client: &Client, node_name: &str) -> (&'static str, Result<(), Error>) {
        let (label_selector, field_selector) = K::selectors(node_name);
        let list = ListParams {
            label_selector: label_selector.clone(),
            field_selector: field_selector.clone(),
            limit: Some(1),
            ..Default::default()
        };
        let watch = WatchParams { label_selector, field_selector, timeout: Some(1), ..Default::default() };
        let attempt = async {
            client.fetch(Request::new(K::PATH).list(&list)?).await?;
            client.open(Request::new(K::PATH).watch(&watch, "0")?).await.map(drop)
        };
        (K::NAME, attempt.await)
    }
    let (services, slices, node) = tokio::join!(
        check::<ServiceObject>(client, node_name),
        check::<SliceObject>(client, node_name),
        check::<NodeObject>(client, node_name)
    );
    vec![services, slices, node]
}

struct Watcher<K> {
    client: Client,
    node_name: String,
    events: Sender<Event>,
    /// Where the next watch starts. `None` calls for a list.
    version: Option<String>,
    failing: bool,
    kind: PhantomData<fn() -> K>,
}

impl<K: Kind> Watcher<K> {
    fn new(client: &Client, node_name: &str, events: &Sender<Event>) -> Self {
        Self {
            client: client.clone(),
            node_name: node_name.into(),
            events: events.clone(),
            version: None,
            failing: false,
            kind: PhantomData,
        }
    }

    async fn run(mut self) {
        let (mut backoff, mut last_warning) = (FIRST_BACKOFF, None::<Instant>);
        while !self.events.is_closed() {
            let (started, is_list) = (Instant::now(), self.version.is_none());
            let result = if is_list { self.list().await } else { self.follow().await };
            if started.elapsed() > LONGEST_BACKOFF {
                backoff = FIRST_BACKOFF;
            }
            match result {
                Ok(()) if is_list || started.elapsed() > Duration::from_secs(1) => continue,
                Ok(()) => {}
                Err(Error::Expired) => self.version = None,
                Err(error) => {
                    if !std::mem::replace(&mut self.failing, true)
                        || last_warning.is_none_or(|at| at.elapsed().as_secs() >= 60)
                    {
                        tracing::warn!(
                            "cannot follow {}: {error}; the last state stays in force while we retry",
                            K::NAME
                        );
                        last_warning = Some(Instant::now());
                    }
                    self.client.renew();
                }
            }
            tokio::time::sleep(backoff.mul_f64(rand::random_range(0.5..1.0))).await;
            backoff = (backoff * 2).min(LONGEST_BACKOFF);
        }
    }

    async fn list(&mut self) -> Result<(), Error> {
        let (label_selector, field_selector) = K::selectors(&self.node_name);
        let mut params = ListParams { label_selector, field_selector, limit: Some(PAGE), ..Default::default() };
        let mut list = Vec::new();
        let version = loop {
            let body = self.client.fetch(Request::new(K::PATH).list(&params)?).await?;
            let page: Page<'_> = serde_json::from_slice(&body)?;
            list.extend(
                page.items.into_iter().flatten().map(|item| self.parse(item)).map(|(name, _, entry)| (name, entry)),
            );
            if page.metadata.r#continue.is_empty() {
                break page.metadata.resource_version;
            }
            params.continue_token = Some(page.metadata.r#continue);
        };
        self.version = Some(version);
        self.send(K::all(list)).await;
        Ok(())
    }

    async fn follow(&mut self) -> Result<(), Error> {
        let ((label_selector, field_selector), seconds) =
            (K::selectors(&self.node_name), rand::random_range(WATCH_SECONDS));
        let params = WatchParams {
            label_selector,
            field_selector,
            timeout: Some(seconds),
            bookmarks: true,
            ..Default::default()
        };
        let request = Request::new(K::PATH).watch(&params, self.version.as_deref().unwrap_or_default())?;
        let deadline = tokio::time::Instant::now() + Duration::from_secs(seconds.into()) + WATCH_GRACE;
        let mut lines = self.client.open(request).await?;
        if std::mem::take(&mut self.failing) {
            tracing::info!("following {} again", K::NAME);
        }
        while let Some(line) = lines.next(deadline).await? {
            // What we can't read may have been a change, and only a list can tell.
            let Notification { r#type, object } = serde_json::from_slice(&line).or(Err(Error::Expired))?;
            let (name, version, entry) = self.parse(object);
            match r#type {
                "ADDED" | "MODIFIED" => self.send(K::one(name, entry)).await,
                "DELETED" => self.send(K::one(name, Entry::Absent)).await,
                "BOOKMARK" => {}
                _ => return Err(Error::Expired),
            }
            if !version.is_empty() {
                self.version = Some(version);
            }
        }
        Ok(())
    }

    /// The name, the resource version and the value. One object that does not parse must not stop the others.
    fn parse(&self, object: &RawValue) -> (ObjectName, String, Entry<K::Value>) {
        match serde_json::from_str::<K>(object.get()) {
            Ok(object) => (
                object.metadata().object_name(),
                object.metadata().resource_version.clone(),
                object.entry(&self.node_name),
            ),
            Err(error) => {
                let Identity { namespace, name, resource_version } =
                    serde_json::from_str::<Named>(object.get()).unwrap_or_default().metadata;
                // Without the position, which moves with every edit and would make the fault look new.
                let cause = error.to_string();
                let cause = cause.rsplit_once(" at line ").map_or(cause.as_str(), |(cause, _)| cause);
                (
                    ObjectName::new(&namespace, &name),
                    resource_version,
                    Entry::Invalid(format!("it does not parse: {cause}")),
                )
            }
        }
    }

    async fn send(&self, event: Option<Event>) {
        if let Some(event) = event {
            let _ = self.events.send(event).await;
        }
    }
}
