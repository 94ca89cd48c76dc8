//! The control socket, over which `explain`, `doctor` and `top` ask the running proxy: HTTP with JSON bodies.
//!
//! Its answers list the cluster's Services and make the proxy dial, so only root and the proxy's own user may ask.

mod client;
pub mod report;

use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::{Method, StatusCode};
use serde::Serialize;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot};

pub use client::{Error, ask};
use report::{Detail, Target};

use super::server::{Crowd, Request, Response};

pub const SOCKET: &str = "control.sock";
const EXPLAIN: &str = "/v1/explain";
const DOCTOR: &str = "/v1/doctor";
const TRAFFIC: &str = "/v1/traffic";
const LARGEST_QUERY: usize = 1 << 20;

pub enum Query {
    Explain(Target),
    Doctor,
    Traffic(Detail),
}

pub struct Reply(oneshot::Sender<Response>);

impl Reply {
    pub fn send(self, report: &impl Serialize) {
        match serde_json::to_vec(report) {
            Ok(body) => drop(self.0.send(Response::new(body.into()))),
            Err(error) => self.decline(&error.to_string()),
        }
    }

    pub fn decline(self, reason: &str) {
        let _ = self.0.send(failure(StatusCode::SERVICE_UNAVAILABLE, reason));
    }
}

/// Serves until the receiver is dropped. Without a listener, no query ever comes.
pub fn serve(listener: Option<UnixListener>) -> mpsc::Receiver<(Query, Reply)> {
    let (queries, receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        // The channel stays open, as its closing tells the daemon that this task has died.
        let Some(listener) = listener else { return queries.closed().await };
        let crowd = Crowd::default();
        loop {
            let accepted = tokio::select! {
                () = queries.closed() => return,
                accepted = listener.accept() => accepted,
            };
            match accepted {
                Ok((stream, _)) if is_trusted(&stream) => {
                    let queries = queries.clone();
                    crowd.serve(stream, move |request| answer(queries.clone(), request));
                }
                Ok(_) => {}
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    });
    receiver
}

fn is_trusted(stream: &UnixStream) -> bool {
    stream.peer_cred().is_ok_and(|peer| [0, rustix::process::geteuid().as_raw()].contains(&peer.uid()))
}

async fn answer(queries: mpsc::Sender<(Query, Reply)>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let body = Limited::new(body, LARGEST_QUERY).collect().await.map(|body| body.to_bytes()).unwrap_or_default();
    let query = match (head.method, head.uri.path()) {
        (Method::POST, EXPLAIN) => serde_json::from_slice(&body).map(Query::Explain),
        (Method::POST, DOCTOR) => Ok(Query::Doctor),
        (Method::POST, TRAFFIC) => serde_json::from_slice(&body).map(Query::Traffic),
        _ => return failure(StatusCode::NOT_FOUND, "it is of another release; use the binary that it runs"),
    };
    let query = match query {
        Ok(query) => query,
        Err(error) => return failure(StatusCode::BAD_REQUEST, &format!("the query does not parse: {error}")),
    };
    let (reply, replied) = oneshot::channel();
    let _ = queries.send((query, Reply(reply))).await;
    replied.await.unwrap_or_else(|_| failure(StatusCode::SERVICE_UNAVAILABLE, "it is handing over; try again"))
}

fn failure(status: StatusCode, reason: &str) -> Response {
    let mut response = Response::new(reason.to_owned().into());
    *response.status_mut() = status;
    response
}
