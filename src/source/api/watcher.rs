//! Runs kube's watcher for one kind, and turns what it yields into our events.

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;

use futures_util::StreamExt;
use k8s_openapi::Resource;
use kube::runtime::watcher::{self, Event as Change, watcher};
use kube::{Api, ResourceExt};
use tokio::sync::Notify;
use tokio::sync::mpsc::Sender;

use super::client::Client;
use super::error::{AnswerError, Error};
use super::kinds::WatchedKind;
use super::object::{Compact, NODE_NAME};
use super::requests::{self, Requests};
use crate::services::Entry;
use crate::source::event::Event;
use crate::source::rights::{MissingRights, Right};

/// How long the server is asked to keep a watch open. The range is client-go's, and keeps nodes out of step.
const WATCH_SECONDS: Range<u32> = 300..600;

pub struct Watcher<'a, K: WatchedKind> {
    requests: Arc<Requests<K>>,
    node_name: &'a str,
    events: &'a Sender<Event>,
    attempted: Notify,
}

impl<'a, K: WatchedKind> Watcher<'a, K> {
    pub fn new(client: &Arc<Client>, node_name: &'a str, events: &'a Sender<Event>) -> Self {
        let requests = Arc::new(Requests::new(client.clone()));
        Self { requests, node_name, events, attempted: Notify::new() }
    }

    /// Waits until [`Self::run`] has sent its first list, or has been refused it.
    pub async fn first_attempt(&self) {
        self.attempted.notified().await;
    }

    /// Lists and watches for ever.
    pub async fn run(&self) {
        loop {
            NODE_NAME.scope(self.node_name.into(), self.list_and_watch()).await;
        }
    }

    /// Returns when only a new list can tell what has changed. After any other error, kube resumes the watch.
    async fn list_and_watch(&self) {
        let api = Api::<Compact<K>>::all(self.requests.kube_client());
        let config = K::selectors(self.node_name).timeout(rand::random_range(WATCH_SECONDS));
        let mut changes = pin!(watcher(api, config));
        // kube finds items only in a page whose key `items` is spelt with escapes.
        let mut list = Vec::new();
        while let Some(change) = changes.next().await {
            match change {
                Ok(Change::Init) => list.clear(),
                Ok(Change::InitApply(object)) => list.push((object.name, object.entry)),
                Ok(Change::InitDone) => {
                    let mut all = self.requests.take_list();
                    all.append(&mut list);
                    self.send(K::listed(all)).await;
                    self.attempted.notify_one();
                }
                Ok(Change::Apply(object)) => self.send_change(object).await,
                Ok(Change::Delete(mut object)) => {
                    object.entry = Entry::Absent;
                    self.send_change(object).await;
                }
                Err(error) => {
                    self.attempted.notify_one();
                    let verb = if matches!(error, watcher::Error::InitialListFailed(_)) { "list" } else { "watch" };
                    let error = self.classify(error);
                    if error.code() == Some(403) {
                        self.report_refusal(verb).await;
                    }
                    self.requests.back_off(&error).await;
                    // What we could not read may have been a change.
                    if error.is_version_unavailable() || matches!(error, Error::Unreadable(_)) {
                        return;
                    }
                }
            }
        }
    }

    /// Gives kube's error as ours, and counts it if it ended a watch that the metrics hold as a success.
    fn classify(&self, error: watcher::Error) -> Error {
        let error = match error {
            watcher::Error::InitialListFailed(error) | watcher::Error::WatchStartFailed(error) => {
                return requests::from_kube(error);
            }
            watcher::Error::NoResourceVersion => return AnswerError::NoResourceVersion.into(),
            watcher::Error::WatchError(status) => Error::WatchEnded((*status).into()),
            watcher::Error::WatchFailed(error) => requests::from_kube(error),
        };
        self.requests.count_failed_watch(&error);
        error
    }

    /// Reports a missing right, if it is one of those that NetworkPolicy takes.
    async fn report_refusal(&self, verb: &str) {
        let right = Right::all().find(|right| right.verb == verb && right.resource == K::Api::URL_PATH_SEGMENT);
        self.send(right.map(|right| Event::MissingRights(MissingRights(vec![right])))).await;
    }

    async fn send_change(&self, object: Compact<K>) {
        let version = object.resource_version();
        let (name, entry) = self.requests.saw_change((object.name, object.entry), version);
        self.send(K::changed(name, entry)).await;
    }

    async fn send(&self, event: Option<Event>) {
        if let Some(event) = event {
            // `watch_all` ends once the receiver has gone.
            let _ = self.events.send(event).await;
        }
    }
}
