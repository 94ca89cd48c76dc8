//! An HTTP server with bounds on the number, the size and the life of its requests.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::runtime::{self, Handle};
use tokio::task::AbortHandle;

use crate::model::{Family, Protocol};
use crate::sys;

const MAX_CONNECTIONS: usize = 24;
const HEADER_WITHIN: Duration = Duration::from_secs(10);
const LONGEST_REQUEST: Duration = Duration::from_secs(60);
const LARGEST_HEADER: usize = 16 << 10;

pub type Request = hyper::Request<Incoming>;
pub type Response = hyper::Response<Full<Bytes>>;

/// Open connections, oldest first. At the bound the oldest goes, so idle ones can't keep a health check out.
#[derive(Default)]
pub struct Crowd(Mutex<VecDeque<AbortHandle>>);

impl Crowd {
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
            .header_read_timeout(HEADER_WITHIN)
            .max_buf_size(LARGEST_HEADER)
            .half_close(true)
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), service);
        let mut open = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        open.retain(|task| !task.is_finished());
        if open.len() >= MAX_CONNECTIONS {
            open.pop_front().iter().for_each(AbortHandle::abort);
        }
        open.push_back(tokio::spawn(tokio::time::timeout(LONGEST_REQUEST, connection)).abort_handle());
    }
}

/// As in Go, `0.0.0.0` means every address of both families.
pub fn bind(address: SocketAddr) -> io::Result<OwnedFd> {
    let address = match address.ip().is_unspecified() {
        true if sys::has_family(Family::V6) => (Ipv6Addr::UNSPECIFIED, address.port()).into(),
        true => (Family::V4.unspecified(), address.port()).into(),
        false => address,
    };
    let socket = sys::socket(Family::of(address.ip()), Protocol::Tcp)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(1024)?;
    Ok(socket.into())
}

/// Starts the thread that answers health checks and scrapes, so that no work of the main thread can delay them.
pub fn start_thread() -> io::Result<Handle> {
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    thread::Builder::new().name("http".into()).spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}

pub struct Server {
    listener: Arc<TcpListener>,
    task: AbortHandle,
}

impl Server {
    pub fn start<F>(
        runtime: &Handle,
        socket: OwnedFd,
        crowd: Arc<Crowd>,
        answer: impl Fn(Request) -> F + Clone + Send + 'static,
    ) -> io::Result<Self>
    where
        F: Future<Output = Response> + Send + 'static,
    {
        let _in_runtime = runtime.enter();
        let listener = Arc::new(TcpListener::from_std(socket.into())?);
        let accepting = listener.clone();
        let task = tokio::spawn(async move {
            loop {
                match accepting.accept().await {
                    Ok((stream, _)) => crowd.serve(stream, answer.clone()),
                    Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
                }
                // Lets a request that has arrived be answered before the next connection can push it out.
                tokio::task::yield_now().await;
            }
        });
        Ok(Self { listener, task: task.abort_handle() })
    }
}

impl AsFd for Server {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.task.abort();
    }
}
