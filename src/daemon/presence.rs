//! Lets a proxy and `--cleanup` see each other when they share no state directory, as in two containers.
//!
//! Each listens on an abstract Unix socket, which belongs to the network namespace as the rules do, and vanishes with
//! its process. Each announces itself before it looks for the other, so of two that start at once, one at least sees
//! the other.
//!
//! Any user may bind any abstract name. So a name ends in a random number, which nobody can take first, and counts only
//! if root or our own user listens on it.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::time::Duration;
use std::{fs, io, thread};

use socket2::{Domain, SockAddr, Socket, Type};

use crate::sys;

/// The wait after a failed `accept`, such as at the limit on file descriptors.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
pub enum Activity {
    Proxy,
    Cleanup,
}

impl Activity {
    /// Other releases look for these names, so they must not change.
    fn prefix(self) -> &'static str {
        match self {
            Self::Proxy => "kube-splice/proxy/",
            Self::Cleanup => "kube-splice/cleanup/",
        }
    }
}

/// Shows this process to others until it exits.
pub fn announce(activity: Activity) -> io::Result<()> {
    let name = format!("{}{:016x}", activity.prefix(), rand::random::<u64>());
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    // A caller learns our user from the kernel. Its connection is accepted only to keep the backlog from filling.
    let hang_up = move || {
        loop {
            if listener.accept().is_err() {
                thread::sleep(ACCEPT_BACKOFF);
            }
        }
    };
    thread::Builder::new().name("presence".into()).spawn(hang_up)?;
    Ok(())
}

/// Whether a process in this network namespace has announced `activity`.
pub fn is_running(activity: Activity) -> io::Result<bool> {
    let table = fs::read("/proc/self/net/unix")?;
    let table = String::from_utf8_lossy(&table);
    // The table's last column is the address, with `@` in front of an abstract name.
    let names = table.lines().filter_map(|line| line.rsplit(' ').next()?.strip_prefix('@'));
    let names: BTreeSet<_> = names.filter(|name| name.starts_with(activity.prefix())).collect();
    let trusted = [0, rustix::process::geteuid().as_raw()];
    Ok(names.into_iter().any(|name| listening_user(name).is_ok_and(|user| trusted.contains(&user))))
}

fn listening_user(name: &str) -> io::Result<u32> {
    // A blocking connect would hang on a stranger's socket whose backlog is full.
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    socket.connect(&SockAddr::unix(format!("\0{name}"))?)?;
    sys::peer_user(socket.as_fd())
}
