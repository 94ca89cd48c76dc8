//! A listening TCP socket with its accept loop, and the thread on which all such loops run.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::thread;

use tokio::net::TcpListener;
use tokio::runtime::{self, Handle};
use tokio::task::AbortHandle;

use super::limiter::{ACCEPT_BACKOFF, ConnectionLimiter, Request, Response};
use super::stream::ClientStream;
use crate::model::{Family, Protocol};
use crate::sys;

/// Opens a listening socket. As in Go, `0.0.0.0` and `::` both mean every address of both families.
///
/// `is_shared` says that a frozen successor has a listener on the address, which this one must outrank.
pub fn bind(mut address: SocketAddr, is_shared: bool) -> io::Result<OwnedFd> {
    if address.ip().is_unspecified() {
        let family = if sys::has_family(Family::V6) { Family::V6 } else { Family::V4 };
        address = SocketAddr::new(family.unspecified(), address.port());
    }
    let socket = sys::socket(Family::of(address.ip()), Protocol::Tcp)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    if is_shared {
        socket.set_reuse_port(true)?;
    }
    socket.bind(&address.into())?;
    socket.listen(1024)?;
    if is_shared {
        sys::prefer_second_socket(socket.as_fd())?;
    }
    Ok(socket.into())
}

/// Starts the thread that answers health checks and scrapes, so that no work of the main thread can delay them.
pub fn start_thread() -> io::Result<Handle> {
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    thread::Builder::new().name("http".into()).spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}

/// A server accepts connections until it is dropped.
pub struct Server {
    listener: Arc<TcpListener>,
    task: AbortHandle,
}

impl Server {
    pub fn start<F>(
        runtime: &Handle,
        socket: OwnedFd,
        limiter: ConnectionLimiter,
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
                    Ok((stream, _)) => limiter.serve(ClientStream::new(stream), answer.clone()),
                    Err(_) => tokio::time::sleep(ACCEPT_BACKOFF).await,
                }
                // Yielding lets a request that has arrived be answered before later connections can push it out.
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
