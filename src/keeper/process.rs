//! `kube-splice keep`: one thread that waits for its turn, and then for proxies, until SIGTERM or SIGINT.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use signal_hook::consts::{SIGINT, SIGTERM};
use socket2::Socket;

use super::link::Link;
use super::store::Store;
use super::wire::{Reply, Request};
use crate::state_dir::{Claim, FileIdentity, Lock, SocketFile, StateDir};
use crate::sys;

/// How often we look whether our socket's file is still there.
const IDLE_POLL: Duration = Duration::from_secs(1);
/// How often we look whether what a proxy has left is due to be closed, or whether a silent keeper's lock is free.
/// After this long without input we also count as idle.
const FAST_POLL: Duration = Duration::from_millis(100);
/// How long the keeper before us may take to welcome us, and to send what it holds.
const KEEPER_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot use {}: {source}; give the proxy's --state-dir, and run as its user", path.display())]
    StateDir { path: PathBuf, source: io::Error },
    #[error("cannot wait for signals: {0}; check the limit on open files")]
    Signals(io::Error),
}

/// The lock and the socket of the node's keeper.
struct Post {
    listener: Socket,
    identity: Option<FileIdentity>,
    lock: OwnedFd,
}

impl Post {
    fn new(state_dir: &StateDir, lock: OwnedFd, listener: Socket) -> Self {
        Self { listener, identity: state_dir.identity_of(SocketFile::Keeper), lock }
    }
}

/// `ready` is called once we serve, or have told the keeper that does that we are next.
pub fn run(path: &Path, timeout: Duration, ready: impl Fn()) -> Result<(), StartError> {
    sys::process::raise_fd_limit();
    let stop = stop_signals().map_err(StartError::Signals)?;
    let unusable = |source| StartError::StateDir { path: path.into(), source };
    let state_dir = StateDir::open(path).map_err(unusable)?;
    let mut store = Store::new(state_dir.clone(), timeout);
    // This comes round again if somebody removes the state directory.
    while let Some(post) = await_turn(path, &mut store, &stop, &ready).map_err(unusable)? {
        tracing::info!("keeping connections for the proxy that uses {}", path.display());
        ready();
        let mut waited = Waited::Input;
        while state_dir.identity_of(SocketFile::Keeper) == post.identity {
            let is_busy = waited == Waited::Input || store.has_orphans();
            let watched = store.links().chain([post.listener.as_fd()]);
            waited = wait(&stop, watched, if is_busy { FAST_POLL } else { IDLE_POLL }, waited);
            if waited == Waited::Stop {
                if !store.pass_to_next_keeper(&[post.lock.as_fd(), post.listener.as_fd()]) {
                    state_dir.remove_sockets(Lock::Keeper);
                }
                return Ok(());
            }
            accept_all(&post.listener, &mut store);
            store.serve();
            store.expire();
        }
    }
    Ok(())
}

/// Returns a socket that becomes readable at SIGTERM or SIGINT.
fn stop_signals() -> io::Result<UnixStream> {
    let (readable, writable) = UnixStream::pair()?;
    signal_hook::low_level::pipe::register(SIGINT, writable.try_clone()?)?;
    signal_hook::low_level::pipe::register(SIGTERM, writable)?;
    Ok(readable)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Waited {
    Stop,
    Input,
    Timeout,
}

/// `last` is how the wait before this one ended.
fn wait<'a>(
    stop: &'a UnixStream,
    others: impl IntoIterator<Item = BorrowedFd<'a>>,
    timeout: Duration,
    last: Waited,
) -> Waited {
    let watched = [stop.as_fd()].into_iter().chain(others);
    let mut watched: Vec<_> = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    // The program's code is the whole proxy's, and the kernel maps up to 2 MiB of it around each function that runs.
    if last == Waited::Timeout {
        sys::release_code_pages();
    }
    match poll(&mut watched, Timespec::try_from(timeout).ok().as_ref()) {
        Ok(0) | Err(_) => Waited::Timeout,
        Ok(_) if watched[0].revents().is_empty() => Waited::Input,
        Ok(_) => Waited::Stop,
    }
}

fn accept_all(listener: &Socket, store: &mut Store) {
    while let Ok((socket, _)) = listener.accept() {
        match Link::new(socket) {
            Ok(link) => store.admit(link),
            Err(error) => tracing::warn!("a process is turned away: {error}"),
        }
    }
}

/// Returns `None` if a signal comes before the lock is ours. What the keeper before us passes on goes into `store`.
fn await_turn(path: &Path, store: &mut Store, stop: &UnixStream, ready: &impl Fn()) -> io::Result<Option<Post>> {
    let mut place_in_line: Option<Link> = None;
    let mut has_waited = false;
    loop {
        let state_dir = StateDir::open(path)?;
        if place_in_line.is_none() {
            if let Claim::Ours(lock) = state_dir.claim(Lock::Keeper)? {
                return Ok(Some(Post::new(&state_dir, lock, state_dir.listen(SocketFile::Keeper)?)));
            }
            place_in_line = get_in_line(&state_dir);
            if !std::mem::replace(&mut has_waited, true) {
                tracing::info!("another keeper runs here; waiting for it to stop");
                ready();
            }
        }
        let timeout = if place_in_line.is_some() { IDLE_POLL } else { FAST_POLL };
        match wait(stop, place_in_line.as_ref().map(Link::as_fd), timeout, Waited::Timeout) {
            Waited::Stop => return Ok(None),
            Waited::Timeout => {}
            Waited::Input => {
                if let Some([lock, listener]) = place_in_line.take().and_then(|link| inherit(&link, store)) {
                    return Ok(Some(Post::new(&state_dir, lock, listener.into())));
                }
            }
        }
        store.expire();
    }
}

/// Returns `None` if the other keeper does not answer, or speaks another version.
fn get_in_line(state_dir: &StateDir) -> Option<Link> {
    let link = Link::open(state_dir).ok()??;
    link.await_welcome(Instant::now() + KEEPER_TIMEOUT).ok()?;
    link.try_send(&Request::AwaitTurn, &[]).ok()?;
    Some(link)
}

/// Takes what the other keeper passes on, and returns its lock and its listener. One that was killed passes nothing.
fn inherit(link: &Link, store: &mut Store) -> Option<[OwnedFd; 2]> {
    let deadline = Instant::now() + KEEPER_TIMEOUT;
    store.adopt(link.receive_holdings(deadline).ok()?);
    let (Reply::Turn, fds) = link.receive(deadline).ok()? else { return None };
    fds.try_into().ok()
}
