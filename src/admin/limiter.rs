//! Serves HTTP connections, with bounds on their number, on the size of their headers, on how long they last, and on
//! the answers that they have yet to read.

mod connections;

use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::AbortHandle;

use connections::{ConnectionId, Connections};

const MAX_HEADER_BYTES: usize = 16 << 10;
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(60);
/// A large answer waits this long for clients that are still reading earlier ones. Prometheus gives up after 10 s.
const MAX_WAIT_FOR_ROOM: Duration = Duration::from_secs(3);
const ROOM_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// An accept loop waits this long after an error. The usual one is `EMFILE`, which would recur at once.
pub const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);

pub type Request = hyper::Request<Incoming>;
pub type Response = hyper::Response<Bytes>;

/// At a limit it closes the connections that have been idle longest, so that those can't keep a good client out.
#[derive(Clone, Default)]
pub struct ConnectionLimiter(Arc<Mutex<Connections<Task>>>);

/// A connection's task ends when this is dropped.
struct Task(AbortHandle);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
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
        let id = self.connections().next_id();
        let limiter = self.clone();
        let service = hyper::service::service_fn(move |request| {
            limiter.connections().note_request(id);
            let (limiter, response) = (limiter.clone(), answer(request));
            async move {
                let response = response.await;
                limiter.connections().answer(id, response.body(), Instant::now());
                Ok::<_, Infallible>(response.map(Full::new))
            }
        });
        let connection = hyper::server::conn::http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT)
            .max_buf_size(MAX_HEADER_BYTES)
            // Otherwise hyper would copy the answer into a buffer of each connection.
            .writev(true)
            .half_close(true)
            .keep_alive(false)
            .serve_connection(TokioIo::new(Watched { stream, id, limiter: self.clone() }), service);
        let limiter = self.clone();
        // Each runtime has one thread, so the task can't run before it is listed.
        let task = tokio::spawn(async move {
            let _ = tokio::time::timeout(CONNECTION_TIMEOUT, connection).await;
            limiter.connections().remove(id);
        });
        self.connections().open(id, Task(task.abort_handle()), Instant::now());
    }

    /// Call this before making a large answer. It waits for a while if that would cut off a client that is reading.
    pub async fn await_room(&self) {
        let deadline = Instant::now() + MAX_WAIT_FOR_ROOM;
        while !self.connections().make_room(Instant::now()) && Instant::now() < deadline {
            tokio::time::sleep(ROOM_POLL_INTERVAL).await;
        }
    }

    fn connections(&self) -> MutexGuard<'_, Connections<Task>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A stream that tells the limiter whenever it takes some of its answer.
struct Watched<S> {
    stream: S,
    id: ConnectionId,
    limiter: ConnectionLimiter,
}

impl<S: AsyncRead + Unpin> AsyncRead for Watched<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Watched<S> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[io::IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[io::IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.stream).poll_write_vectored(context, parts))?;
        self.limiter.connections().note_progress(self.id, Instant::now());
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
