//! The proxy's end of the control socket. It passes each query to the daemon, and sends back the daemon's reply.

use http_body_util::{BodyExt, Limited};
use hyper::{Method, StatusCode};
use serde::Serialize;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot};

use super::query::Query;
use crate::admin::limiter::{ACCEPT_BACKOFF, ConnectionLimiter, Request, Response};

const MAX_QUERY_BYTES: usize = 1 << 20;

/// The means to answer one query. If it is dropped unused, the client is told to try again.
pub struct Reply(oneshot::Sender<Response>);

impl Reply {
    pub fn send(self, report: &impl Serialize) {
        match serde_json::to_vec(report) {
            Ok(body) => self.respond(Response::new(body.into())),
            Err(error) => self.decline(&error.to_string()),
        }
    }

    /// The client prints `reason` after "the proxy can't answer: ".
    pub fn decline(self, reason: &str) {
        self.respond(failure(StatusCode::SERVICE_UNAVAILABLE, reason.to_owned()));
    }

    fn respond(self, response: Response) {
        // The client may have hung up meanwhile.
        let _ = self.0.send(response);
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

/// Serves until the receiver is dropped. Without a listener, no query ever comes.
pub fn serve(listener: Option<UnixListener>) -> mpsc::Receiver<(Query, Reply)> {
    let (queries, receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        // The channel must stay open, because its closing tells the daemon that this task has died.
        let Some(listener) = listener else { return queries.closed().await };
        let limiter = ConnectionLimiter::default();
        loop {
            let accepted = tokio::select! {
                () = queries.closed() => return,
                accepted = listener.accept() => accepted,
            };
            match accepted {
                Ok((stream, _)) if is_trusted(&stream) => {
                    let queries = queries.clone();
                    limiter.serve(stream, move |request| answer(queries.clone(), request));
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

async fn answer(queries: mpsc::Sender<(Query, Reply)>, request: Request) -> Response {
    ask_daemon(queries, request).await.unwrap_or_else(|cause| failure(cause.status(), cause.to_string()))
}

async fn ask_daemon(queries: mpsc::Sender<(Query, Reply)>, request: Request) -> Result<Response, Unanswered> {
    let (head, body) = request.into_parts();
    // A body that is too large or cut off counts as empty, so a query that needs one does not parse.
    let body = Limited::new(body, MAX_QUERY_BYTES).collect().await.map(|body| body.to_bytes()).unwrap_or_default();
    if head.method != Method::POST {
        return Err(Unanswered::UnknownRoute);
    }
    let query = Query::from_request(head.uri.path(), &body)?.ok_or(Unanswered::UnknownRoute)?;
    let (reply, replied) = oneshot::channel();
    queries.send((query, Reply(reply))).await.map_err(|_| Unanswered::HandingOver)?;
    replied.await.map_err(|_| Unanswered::HandingOver)
}

fn failure(status: StatusCode, reason: String) -> Response {
    let mut response = Response::new(reason.into());
    *response.status_mut() = status;
    response
}
