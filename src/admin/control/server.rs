//! The proxy's end of the control socket. It passes each query to the daemon, and sends back the daemon's reply.

use std::fmt::Display;
use std::sync::Arc;

use http_body_util::{BodyExt, Limited};
use hyper::{Method, StatusCode};
use serde::Serialize;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Mutex, OwnedMutexGuard, mpsc, oneshot};

use super::query::Query;
use crate::admin::limiter::{ACCEPT_BACKOFF, ConnectionLimiter, Request, Response};

const MAX_QUERY_BYTES: usize = 1 << 20;

/// The means to answer one query. If it is dropped unused, the client is told to try again.
pub struct Reply {
    sender: oneshot::Sender<Response>,
    /// The reply holds this, because the daemon goes on with a report if the client hangs up.
    _turn: Option<OwnedMutexGuard<()>>,
}

impl Reply {
    pub fn send(self, report: &impl Serialize) {
        match serde_json::to_vec(report) {
            Ok(body) => self.respond(Response::new(body.into())),
            Err(error) => self.decline(&error.to_string()),
        }
    }

    pub fn send_or_decline(self, report: Result<impl Serialize, impl Display>) {
        match report {
            Ok(report) => self.send(&report),
            Err(reason) => self.decline(&reason.to_string()),
        }
    }

    /// The client prints `reason` after "the proxy can't answer: ".
    pub fn decline(self, reason: &str) {
        self.respond(failure(StatusCode::SERVICE_UNAVAILABLE, reason.to_owned()));
    }

    fn respond(self, response: Response) {
        // The client may have hung up meanwhile.
        let _ = self.sender.send(response);
    }
}

/// Why a request got no reply from the daemon. The client prints the message after "the proxy can't answer: ".
#[derive(Debug, thiserror::Error)]
enum Unanswered {
    #[error("it is of another release; use the binary that it runs")]
    UnknownRoute,
    #[error("the query does not parse: {0}")]
    Malformed(#[from] serde_json::Error),
    #[error("it is handing over; try again")]
    HandingOver,
}

impl Unanswered {
    fn status(&self) -> StatusCode {
        match self {
            Self::UnknownRoute => StatusCode::NOT_FOUND,
            Self::Malformed(_) => StatusCode::BAD_REQUEST,
            Self::HandingOver => StatusCode::SERVICE_UNAVAILABLE,
        }
    }
}

/// What a request needs in order to ask the daemon.
#[derive(Clone)]
struct Daemon {
    queries: mpsc::Sender<(Query, Reply)>,
    limiter: ConnectionLimiter,
    /// A report of traffic grows with the cluster or with its connections, so one is made at a time.
    traffic_turn: Arc<Mutex<()>>,
}

/// Serves until the receiver is dropped. Without a listener, no query ever comes.
pub fn serve(listener: Option<UnixListener>) -> mpsc::Receiver<(Query, Reply)> {
    let (queries, receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        // The channel must stay open, because its closing tells the daemon that this task has died.
        let Some(listener) = listener else { return queries.closed().await };
        let daemon = Daemon { queries, limiter: ConnectionLimiter::default(), traffic_turn: Arc::default() };
        loop {
            let accepted = tokio::select! {
                () = daemon.queries.closed() => return,
                accepted = listener.accept() => accepted,
            };
            match accepted {
                Ok((stream, _)) if is_trusted(&stream) => {
                    let asked = daemon.clone();
                    daemon.limiter.serve(stream, move |request| answer(asked.clone(), request));
                }
                Ok(_untrusted) => {}
                Err(_) => tokio::time::sleep(ACCEPT_BACKOFF).await,
            }
        }
    });
    receiver
}

fn is_trusted(stream: &UnixStream) -> bool {
    stream.peer_cred().is_ok_and(|peer| peer.uid() == 0 || peer.uid() == rustix::process::geteuid().as_raw())
}

async fn answer(daemon: Daemon, request: Request) -> Response {
    ask_daemon(daemon, request).await.unwrap_or_else(|cause| failure(cause.status(), cause.to_string()))
}

async fn ask_daemon(daemon: Daemon, request: Request) -> Result<Response, Unanswered> {
    let (head, body) = request.into_parts();
    // A body that is too large or cut off counts as empty, so a query that needs one does not parse.
    let body = Limited::new(body, MAX_QUERY_BYTES).collect().await.map(|body| body.to_bytes()).unwrap_or_default();
    if head.method != Method::POST {
        return Err(Unanswered::UnknownRoute);
    }
    let query = Query::from_request(head.uri.path(), &body)?.ok_or(Unanswered::UnknownRoute)?;
    let mut turn = None;
    if let Query::Traffic(_) | Query::Connections(_) | Query::Clients(_) = query {
        turn = Some(daemon.traffic_turn.lock_owned().await);
        daemon.limiter.await_room().await;
    }
    let (sender, replied) = oneshot::channel();
    daemon.queries.send((query, Reply { sender, _turn: turn })).await.map_err(|_| Unanswered::HandingOver)?;
    replied.await.map_err(|_| Unanswered::HandingOver)
}

fn failure(status: StatusCode, reason: String) -> Response {
    let mut response = Response::new(reason.into());
    *response.status_mut() = status;
    response
}
