//! The client that all kinds share. It signs each request in, and renews what a failure shows to be stale.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::body::Bytes;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue, RETRY_AFTER, USER_AGENT};
use hyper::{Method, Request, Response, StatusCode};
use kube::core::Status;
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::access::{Access, Origin};
use super::body;
use super::contact::{Contact, Showing};
use super::credential::Credential;
use super::credential_cache::CredentialCache;
use super::error::Error;
use super::server::Server;
use super::status::Failure;
use super::transport::{Body, Transport};
use crate::stats;

/// How long the server may take to begin its answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_STATUS_BYTES: usize = 1 << 16;
const MAX_CREATED_BYTES: usize = 1 << 16;
const AGENT: &str = concat!("kube-splice/", env!("CARGO_PKG_VERSION"));

/// An answer with status 200, or 201 to a POST, whose body has yet to be read.
pub struct Answer {
    pub response: Response<Body>,
    pub record: RequestRecord,
}

/// What a client is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Serving,
    /// Its requests are not counted: `doctor` expects to be refused some, and that must not raise an alert.
    Diagnosis,
}

/// What the metrics hold of a request, besides its outcome.
pub struct RequestRecord {
    host: String,
    latency: Duration,
    purpose: Purpose,
}

impl RequestRecord {
    /// `code` is `None` if the server gave none.
    pub fn count(&self, code: Option<u16>) {
        if self.purpose == Purpose::Serving {
            stats::node::api_request(&self.host, code, self.latency);
        }
    }
}

/// One reading of the kubeconfig, one credential from its plugin, and the connections that were made with them.
struct Session {
    access: Arc<Access>,
    credential: Option<Arc<Credential>>,
    transport: Transport,
}

impl Session {
    fn new(access: Arc<Access>, credential: Option<Arc<Credential>>) -> Result<Arc<Self>, Error> {
        let from_plugin = credential.as_ref().and_then(|credential| credential.identity.as_ref());
        let transport = Transport::new(&access, from_plugin.or(access.identity.as_ref()))?;
        Ok(Arc::new(Self { access, credential, transport }))
    }

    fn authorization(&self) -> Option<HeaderValue> {
        match &self.credential {
            Some(credential) => credential.authorization.clone(),
            None => self.access.token.as_ref().map(|token| token.header()),
        }
    }
}

struct State {
    session: Arc<Session>,
    /// A request has failed in a way that rotated files or new connections may cure.
    is_stale: bool,
    credentials: CredentialCache,
    /// The line that was logged when the files last could not be read, so that it is not repeated.
    logged_reload_error: Option<String>,
}

pub struct Client {
    /// The server that the first reading of the files named.
    pub(super) server: Server,
    pub(super) contact: Contact,
    origin: Origin,
    purpose: Purpose,
    /// The lock is held during a renewal, so that requests wait for one run of the plugin and do not each start one.
    state: Mutex<State>,
}

impl Client {
    /// Reads and checks the files. It runs no plugin and makes no connection.
    pub fn new(kubeconfig: Option<PathBuf>, master: Option<String>, purpose: Purpose) -> Result<Self, Error> {
        Self::of(Origin { kubeconfig, master, token: None }, purpose)
    }

    pub fn of(origin: Origin, purpose: Purpose) -> Result<Self, Error> {
        let session = Session::new(Arc::new(origin.load()?), None)?;
        let server = Server::of(&session.access.config);
        let state =
            State { session, is_stale: false, credentials: CredentialCache::default(), logged_reload_error: None };
        Ok(Self { server, contact: Contact::begin(), origin, purpose, state: state.into() })
    }

    /// The server's host and port.
    pub async fn host(&self) -> String {
        self.state.lock().await.session.access.host()
    }

    /// Runs the credential plugin, if there is one, and gives up after `limit`.
    pub async fn sign_in(&self, limit: Duration) -> Result<(), Error> {
        let access = self.state.lock().await.session.access.clone();
        if let Some(plugin) = &access.plugin {
            timeout(limit, self.session()).await.map_err(|_| plugin.timed_out(limit))??;
        }
        Ok(())
    }

    /// Sends a GET once.
    pub(super) async fn send(&self, request: Request<()>) -> Result<Answer, Error> {
        self.send_with_body(request.map(|()| Bytes::new())).await
    }

    /// Sends a POST once, and returns the answer's body.
    pub(super) async fn post(&self, path: &str, object: &Value) -> Result<Vec<u8>, Error> {
        let request = Request::post(path).header(CONTENT_TYPE, "application/json").body(object.to_string().into());
        let request =
            request.map_err(|error| Error::Request(kube::core::request::Error::BuildRequest(error).into()))?;
        body::read_all(self.send_with_body(request).await?.response.into_body(), MAX_CREATED_BYTES).await
    }

    async fn send_with_body(&self, mut request: Request<Bytes>) -> Result<Answer, Error> {
        let success = if request.method() == Method::POST { StatusCode::CREATED } else { StatusCode::OK };
        let session = self.session().await?;
        request.headers_mut().insert(USER_AGENT, HeaderValue::from_static(AGENT));
        if let Some(authorization) = session.authorization() {
            request.headers_mut().insert(AUTHORIZATION, authorization);
        }
        let started = Instant::now();
        let response = timeout(ANSWER_TIMEOUT, session.transport.send(request)).await.unwrap_or(Err(Error::Silent));
        let record = RequestRecord { host: session.access.host(), latency: started.elapsed(), purpose: self.purpose };
        record.count(response.as_ref().ok().map(|response| response.status().as_u16()));
        let error = match response {
            Ok(response) if [StatusCode::OK, success].contains(&response.status()) => {
                self.contact.note(Showing::Answers);
                return Ok(Answer { response, record });
            }
            Ok(response) => Error::Status(read_failure(response).await),
            Err(error) => error,
        };
        self.note_failure(&session, &error).await;
        Err(error)
    }

    /// Returns the session for the next request, renewed if it has to be.
    async fn session(&self) -> Result<Arc<Session>, Error> {
        let mut state = self.state.lock().await;
        if state.is_stale {
            self.reload(&mut state).await?;
            state.is_stale = false;
        }
        let access = state.session.access.clone();
        if let Some(plugin) = &access.plugin {
            let credential = state.credentials.get(plugin, &access.tls).await;
            // The cure for a failing plugin may be an edit of the kubeconfig.
            let credential = credential.inspect_err(|_| state.is_stale = true)?;
            if !state.session.credential.as_ref().is_some_and(|in_use| Arc::ptr_eq(in_use, &credential)) {
                state.session = Session::new(access, Some(credential))?;
            }
        }
        Ok(state.session.clone())
    }

    /// Reads the files again and leaves the old connections, which may be dead. Files that have become unusable
    /// leave their last reading in force.
    async fn reload(&self, state: &mut State) -> Result<(), Error> {
        let origin = self.origin.clone();
        let loaded = spawn_blocking(move || Session::new(Arc::new(origin.load()?), None)).await;
        state.session = match loaded.map_err(|error| Error::LoadAborted(error.into()))? {
            Ok(session) => {
                state.logged_reload_error = None;
                session
            }
            Err(error) => {
                let text = error.to_string();
                if state.logged_reload_error.as_ref() != Some(&text) {
                    tracing::warn!("{text}; the credentials that were read before stay in use");
                }
                state.logged_reload_error = Some(text);
                Session::new(state.session.access.clone(), None)?
            }
        };
        Ok(())
    }

    /// Decides what the next request renews. An overloaded or failing server renews nothing, and only a refusal of the
    /// plugin's own credential runs the plugin again.
    async fn note_failure(&self, session: &Arc<Session>, error: &Error) {
        if error.code().is_some_and(|code| !matches!(code, 401 | 403)) {
            return;
        }
        let mut state = self.state.lock().await;
        // The other requests of a session fail as well, often after the first has renewed it.
        if !Arc::ptr_eq(&state.session, session) {
            return;
        }
        state.is_stale = true;
        let plugin_gave_certificate = session.credential.as_ref().is_some_and(|given| given.identity.is_some());
        if error.code() == Some(401) || (matches!(error, Error::Tls { .. }) && plugin_gave_certificate) {
            state.credentials.reject();
        }
    }
}

/// Reads an answer other than 200. A load balancer's has no `Status` object in it.
async fn read_failure(response: Response<Body>) -> Failure {
    let (head, body) = response.into_parts();
    let body = body::read_all(body, MAX_STATUS_BYTES).await.unwrap_or_default();
    let mut status: Status = serde_json::from_slice(&body).unwrap_or_default();
    status.code = head.status.as_u16();
    if status.message.is_empty() {
        status.message = head.status.canonical_reason().unwrap_or_default().into();
    }
    let mut failure = Failure::from(status);
    // As in client-go, the header counts only on these codes, and only as a number of seconds.
    if matches!(failure.code, 429 | 500..)
        && let Some(seconds) = head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok())
    {
        failure.retry_after = Some(Duration::from_secs(seconds));
    }
    failure
}
