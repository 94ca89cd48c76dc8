//! Serves HTTP connections, with bounds on their number, on the size of their headers and on how long they last.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::AbortHandle;

const MAX_CONNECTIONS: usize = 24;
const MAX_HEADER_BYTES: usize = 16 << 10;
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(60);
/// An accept loop waits this long after an error. The usual one is `EMFILE`, which would recur at once.
pub const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);

pub type Request = hyper::Request<Incoming>;
pub type Response = hyper::Response<Full<Bytes>>;

/// At its limit it closes the oldest connection, so that idle connections can't keep a health check out.
#[derive(Default)]
pub struct ConnectionLimiter {
    /// The task of each open connection, oldest first.
    tasks: Mutex<VecDeque<AbortHandle>>,
}

impl ConnectionLimiter {
    /// Answers one request on `stream`, in a task of the current runtime.
    pub fn serve<F>(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        answer: impl Fn(Request) -> F + Send + 'static,
    ) where
        F: Future<Output = Response> + Send + 'static,
    {
        let service = hyper::service::service_fn(move |request| {
            let response = answer(request);
            async { Ok::<_, Infallible>(response.await) }
        });
        let connection = hyper::server::conn::http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT)
            .max_buf_size(MAX_HEADER_BYTES)
            .half_close(true)
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), service);
        let mut tasks = self.tasks.lock().unwrap_or_else(PoisonError::into_inner);
        tasks.retain(|task| !task.is_finished());
        if tasks.len() >= MAX_CONNECTIONS
            && let Some(oldest) = tasks.pop_front()
        {
            oldest.abort();
        }
        tasks.push_back(tokio::spawn(tokio::time::timeout(CONNECTION_TIMEOUT, connection)).abort_handle());
    }
}
