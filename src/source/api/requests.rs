//! Carries the lists and watches of one kind from kube's watcher to the shared client.
//!
//! kube's watcher starts a list again after any error, and can't list at a given resource version. So a request that
//! may yet succeed is repeated here, unseen by kube, and the version is put into the query here. kube would
//! also hold a page's JSON in memory twice, so the items are parsed and kept here, and kube gets pages without any.

use std::collections::BTreeMap;
use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::TryStreamExt;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Bytes, Frame};
use hyper::{Request, Response, Version};

use super::body::{self, WatchBody};
use super::client::{Client, RequestRecord};
use super::contact::Showing;
use super::error::{AnswerError, Error};
use super::kinds::WatchedKind;
use super::known::{Item, Known};
use super::message::causes;
use super::object::Compact;
use super::retry::Retry;

/// The most JSON in one list, over all its pages. Kubernetes allows 150,000 Pods, of about 10 KB each.
pub const MAX_LIST_BYTES: usize = 1 << 31;
/// HTTP/1 has no pings, so a watch that brings nothing for this long is replaced. Bookmarks come once a minute.
const HTTP1_IDLE_TIMEOUT: Duration = Duration::from_secs(90);

type Query = BTreeMap<String, String>;
type Body = UnsyncBoxBody<Bytes, Opaque>;

/// Carries our error through kube, which would swallow some if it saw their text or their source.
#[derive(Debug, thiserror::Error)]
#[error("the request failed")]
struct Opaque(Error);

/// Takes our error out of kube's. What kube fails at by itself is parsing.
pub fn from_kube(error: kube::Error) -> Error {
    if let Some(Opaque(ours)) = causes(&error).find_map(|cause| cause.downcast_ref()) {
        return ours.clone();
    }
    match error {
        kube::Error::Api(_) => AnswerError::UnknownEvent.into(),
        _ => AnswerError::Kube(error.into()).into(),
    }
}

/// How fresh the next list must be. The three cases are client-go's.
enum Freshness {
    /// Whatever the server's cache holds will do. Only the first list may be as old as that.
    Any,
    /// The cache must have everything that we have seen, as another server may be behind the last one.
    NotOlderThan(String),
    /// The read is consistent, because the server can't serve the version that we have seen.
    MostRecent,
}

impl Freshness {
    /// Changes kube's query for the first page, which asks for a consistent read.
    fn apply(&self, query: &mut Query) {
        match self {
            // The cache ignores the limit. A server without one still pages.
            Self::Any => {
                query.insert("resourceVersion".into(), "0".into());
            }
            Self::NotOlderThan(version) => {
                // With a limit, older servers would read from etcd, for every node at once.
                query.remove("limit");
                query.insert("resourceVersion".into(), version.clone());
                query.insert("resourceVersionMatch".into(), "NotOlderThan".into());
            }
            Self::MostRecent => {}
        }
    }
}

struct State<K: WatchedKind> {
    freshness: Freshness,
    /// The items of the pages so far.
    list: Vec<Item<K>>,
    known: Known<K>,
    /// What the pages so far have left of [`MAX_LIST_BYTES`].
    list_bytes_left: usize,
    open_watch: Option<RequestRecord>,
    retry: Retry,
}

pub struct Requests<K: WatchedKind> {
    client: Arc<Client>,
    state: Mutex<State<K>>,
}

impl<K: WatchedKind> Requests<K> {
    pub fn new(client: Arc<Client>) -> Self {
        let state = State {
            freshness: Freshness::Any,
            list: Vec::new(),
            known: Known::new(),
            list_bytes_left: 0,
            open_watch: None,
            retry: Retry::new(K::NAME),
        };
        Self { client, state: state.into() }
    }

    fn state(&self) -> MutexGuard<'_, State<K>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes a client for kube's watcher, whose requests come here.
    pub fn kube_client(self: &Arc<Self>) -> kube::Client {
        let requests = self.clone();
        let service = tower::service_fn(move |request: Request<kube::client::Body>| {
            let requests = requests.clone();
            let request = request.map(|_empty_body| ());
            async move { requests.send(request).await.map(Response::new).map_err(Opaque) }
        });
        kube::Client::new(service, "default")
    }

    /// Returns the items of the list that has just ended.
    pub fn take_list(&self) -> Vec<Item<K>> {
        let mut state = self.state();
        let list = mem::take(&mut state.list);
        state.known.note_list(&list);
        list
    }

    /// Notes that the watch has brought an object of this resource version, and returns the item to send.
    pub fn saw_change(&self, item: Item<K>, version: Option<String>) -> Item<K> {
        let mut state = self.state();
        state.retry.watch_delivered();
        if let Some(version) = version {
            state.freshness = Freshness::NotOlderThan(version);
        }
        let item = state.known.share(item);
        state.known.note_change(&item);
        item
    }

    /// Counts the open watch once more, now under its error, so that alerts on failed requests see it.
    pub fn count_failed_watch(&self, error: &Error) {
        // A watch that expires is routine.
        if let Some(watch) = self.state().open_watch.take()
            && !error.is_version_unavailable()
        {
            watch.count(error.code());
        }
    }

    /// Logs the error and waits until the next attempt is due.
    pub async fn back_off(&self, error: &Error) {
        self.client.contact.note(Showing::of(error));
        let delay = self.state().retry.failed(error);
        tokio::time::sleep(delay).await;
    }

    async fn send(&self, request: Request<()>) -> Result<Body, Error> {
        let query = request.uri().query().unwrap_or_default();
        let query: Query = form_urlencoded::parse(query.as_bytes()).into_owned().collect();
        loop {
            let result = if query.contains_key("watch") {
                self.watch(request.clone(), &query).await
            } else {
                self.list(request.clone(), query.clone()).await
            };
            match result {
                Err(error) if is_worth_repeating(&error) => self.back_off(&error).await,
                result => return result,
            }
        }
    }

    async fn list(&self, mut request: Request<()>, mut query: Query) -> Result<Body, Error> {
        if !query.contains_key("continue") {
            let mut state = self.state();
            state.freshness.apply(&mut query);
            state.list = Vec::new();
            state.list_bytes_left = MAX_LIST_BYTES;
        }
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
        let target = format!("{}?{query}", request.uri().path());
        *request.uri_mut() = target.parse().map_err(|error| AnswerError::NextUrl(Arc::new(error)))?;

        let response = match self.client.send(request).await {
            Ok(answer) => answer.response,
            Err(error) => {
                // A 504 is how a cache says that it has not reached our version, whether or not it names the cause.
                let mut state = self.state();
                let has_version = matches!(state.freshness, Freshness::NotOlderThan(_));
                if error.is_version_unavailable() || (has_version && error.code() == Some(504)) {
                    state.freshness = Freshness::MostRecent;
                }
                return Err(error);
            }
        };
        let limit = self.state().list_bytes_left;
        let parse = |json: &[u8]| {
            let object: Compact<K> = serde_json::from_slice(json)?;
            Ok(self.state().known.share((object.name, object.entry)))
        };
        let page = body::read_page(response.into_body(), limit, parse).await?;
        let mut state = self.state();
        state.list_bytes_left -= page.bytes;
        state.list.extend(page.items);
        state.retry.answered();
        Ok(Full::from(page.envelope).map_err(|never| match never {}).boxed_unsync())
    }

    async fn watch(&self, request: Request<()>, query: &Query) -> Result<Body, Error> {
        // Only here does kube show the version of a list or of a bookmark.
        if let Some(version) = query.get("resourceVersion") {
            self.state().freshness = Freshness::NotOlderThan(version.clone());
        }
        let answer = self.client.send(request).await?;
        let mut state = self.state();
        state.open_watch = Some(answer.record);
        state.retry.answered();
        let idle_timeout = if answer.response.version() < Version::HTTP_2 { HTTP1_IDLE_TIMEOUT } else { Duration::MAX };
        let events = WatchBody::new(answer.response.into_body(), idle_timeout).into_stream();
        Ok(StreamBody::new(events.map_ok(Frame::data).map_err(Opaque)).boxed_unsync())
    }
}

/// Whether the same request may succeed later. A 401 may, as the client renews its credentials.
pub fn is_worth_repeating(error: &Error) -> bool {
    match error {
        Error::Status(failure) => matches!(failure.code, 401 | 429 | 500..) && !error.is_version_unavailable(),
        Error::Unreadable(_) => false,
        _ => true,
    }
}
