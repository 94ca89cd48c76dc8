//! Passes everything to the next process: listeners, connections with their bytes in flight, flows and counters.
//!
//! ```text
//! new: Hello       old: Listeners (or Refused)      the old one still serves
//! new: Prepared    old: Traffic                     traffic is paused from here
//! new: Restored    old: Commit                      the new one serves
//! ```
//!
//! Until it has read `Commit` the new process touches no socket, so the old one can go on whenever a step fails.

mod channel;
mod state_dir;
mod traffic;
mod wire;

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use socket2::Socket;

use channel::Channel;
pub use state_dir::{Claim, StateDir};
use wire::{Message, VERSION};

use crate::dataplane::{Dataplane, Paused};
use crate::model::ListenerId;
use crate::sys;

/// For steps during which traffic flows.
const STEP: Duration = Duration::from_secs(10);
/// The longest that a successor which hangs can stop traffic, and more for each thousand sockets and records.
const PAUSE: Duration = Duration::from_secs(2);
const PAUSE_PER_THOUSAND: Duration = Duration::from_millis(50);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the other process went away or did not answer in time: {0}")]
    Io(#[from] io::Error),
    #[error("the other process broke the protocol: {0}")]
    Protocol(String),
    #[error("{0}")]
    Refused(String),
    #[error("it runs in another network namespace; give each its own --state-dir")]
    OtherNetwork,
    #[error(
        "its sockets exceed our limit of {} files; raise the limit to the running proxy's",
        sys::process::file_limit()
    )]
    TooManyFiles,
}

fn unexpected<T>(expected: &str) -> Result<T, Error> {
    Err(Error::Protocol(format!("expected {expected}")))
}

fn longest_pause(traffic: &wire::Traffic, files: usize) -> Duration {
    PAUSE + PAUSE_PER_THOUSAND * ((files + traffic::records(traffic)) / 1000) as u32
}

/// Tells network namespaces apart, in which the same folder may be mounted.
fn network() -> u64 {
    rustix::fs::stat("/proc/self/ns/net").map_or(0, |stat| stat.st_ino)
}

/// A process that has asked to take over, and may.
pub struct Successor(Channel);

impl Successor {
    pub fn greet(stream: UnixStream) -> Result<Self, Error> {
        let mut channel = Channel::new(stream, STEP)?;
        let (Message::Hello { versions, network: theirs }, _) = channel.receive()? else { return unexpected("hello") };
        let (other_network, reason) = if theirs != network() {
            (true, Error::OtherNetwork.to_string())
        } else if !versions.contains(&VERSION) {
            (
                false,
                format!(
                    "the running proxy speaks handover version {VERSION} and the new one {versions:?}; stop the \
                     running one first"
                ),
            )
        } else {
            return Ok(Self(channel));
        };
        channel.send(&Message::Refused { reason: reason.clone(), other_network }, &[])?;
        Err(Error::Refused(reason))
    }

    /// On success the workers have ended, and the caller must drop everything without touching a socket.
    pub fn give(
        mut self,
        lock: BorrowedFd<'_>,
        dataplane: &Dataplane,
        admin: &[(SocketAddr, OwnedFd)],
    ) -> Result<Duration, Error> {
        let (listeners, sockets): (Vec<_>, Vec<_>) =
            dataplane.sockets().map(|(id, socket)| (id, socket.as_fd())).unzip();
        let files: Vec<_> =
            [lock].into_iter().chain(sockets).chain(admin.iter().map(|(_, socket)| socket.as_fd())).collect();
        let (admin, files_in_use) = (admin.iter().map(|(address, _)| *address).collect(), dataplane.files().0);
        self.0.allow(STEP);
        self.0.send(&Message::Listeners { version: VERSION, listeners, admin, files_in_use }, &files)?;
        let (Message::Prepared, _) = self.0.receive()? else { return unexpected("prepared") };

        let (started, mut paused) = (Instant::now(), dataplane.pause());
        paused.note_copies();
        let (traffic, files) = traffic::capture(dataplane, &paused);
        self.0.allow(longest_pause(&traffic, files.len()));
        self.0.send(&Message::Traffic(traffic), &files)?;
        let (Message::Restored, _) = self.0.receive()? else { return unexpected("restored") };
        self.0.allow(6 * STEP);
        self.0.send(&Message::Commit, &[])?;
        let pause = started.elapsed();
        self.0.confirm_read()?;
        paused.abandon();
        Ok(pause)
    }
}

/// What the running process offers while it still serves.
pub struct Offer {
    pub predecessor: Predecessor,
    pub lock: OwnedFd,
    pub listeners: BTreeMap<ListenerId, Socket>,
    pub admin: BTreeMap<SocketAddr, OwnedFd>,
}

pub struct Predecessor(Channel);

impl Predecessor {
    pub fn ask(stream: UnixStream) -> Result<Offer, Error> {
        let mut channel = Channel::new(stream, 3 * STEP)?;
        channel.send(&Message::Hello { versions: vec![VERSION], network: network() }, &[])?;
        match channel.receive()? {
            (Message::Listeners { version: VERSION, listeners, admin, files_in_use }, files)
                if files.len() == 1 + listeners.len() + admin.len() =>
            {
                sys::process::grow_file_table(files_in_use + files_in_use / 4 + 256);
                let mut files = files.into_iter();
                let Some(lock) = files.next() else { return unexpected("the lock") };
                let listeners = listeners.into_iter().zip(files.by_ref().map(Socket::from)).collect();
                Ok(Offer { predecessor: Self(channel), lock, listeners, admin: admin.into_iter().zip(files).collect() })
            }
            (Message::Refused { other_network: true, .. }, _) => Err(Error::OtherNetwork),
            (Message::Refused { reason, .. }, _) => Err(Error::Refused(reason.replace(char::is_control, " "))),
            _ => unexpected("listeners"),
        }
    }

    /// Takes the traffic into paused workers, lets them go once the old process has given it up, and says how many
    /// connections and flows there were.
    pub fn take(mut self, dataplane: &mut Dataplane, mut paused: Paused) -> Result<usize, Error> {
        let mut steps = || {
            paused.catch_up();
            self.0.allow(3 * STEP);
            self.0.send(&Message::Prepared, &[])?;
            let (Message::Traffic(traffic), files) = self.0.receive()? else { return unexpected("traffic") };
            let count = traffic::restore(traffic, files, dataplane, &mut paused)?;
            self.0.send(&Message::Restored, &[])?;
            let (Message::Commit, _) = self.0.receive()? else { return unexpected("commit") };
            Ok(count)
        };
        let result = steps();
        if result.is_err() {
            paused.abandon();
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_deadline_grows_with_sticky_clients_and_resting_ports_as_with_sockets() {
        let released: Vec<Message> = serde_json::from_str(include_str!("handover/version-1.json")).unwrap();
        let Some(Message::Traffic(mut traffic)) = released.into_iter().find(|m| matches!(m, Message::Traffic(_)))
        else {
            panic!("the released messages have no traffic");
        };
        let endpoint: SocketAddr = ([10, 0, 0, 1], 80).into();
        assert_eq!(longest_pause(&traffic, 1000), PAUSE + PAUSE_PER_THOUSAND);
        traffic.ports[0].affinity = vec![(endpoint.ip(), endpoint, 0); 65_000];
        traffic.resting = vec![(1, endpoint, 0); 4000];
        assert_eq!(longest_pause(&traffic, 1000), PAUSE + 70 * PAUSE_PER_THOUSAND);
    }
}
