//! Passes everything to the next process: listeners, connections with their bytes in flight, flows and counters.
//!
//! ```text
//! new: Hello       old: Listeners (or Refused)      the old one still serves
//! new: Prepared    old: Traffic                     traffic is paused from here
//! new: Restored    old: Commit                      the new one serves
//! ```
//!
//! Until it has read `Commit` the new process touches no socket, so the old one can go on whenever a step fails.
//!
//! Where the next process is not there yet, the keeper stands between them: `park` leaves everything with it, and
//! `kept` takes that, or what a crash has left. `recover` turns each kept connection into this protocol's form, so
//! `restore` is the one way in which a connection goes on.

mod channel;
mod error;
mod kept;
mod park;
mod pause_limit;
mod recover;
mod restore;
mod save;
mod wire;

use std::collections::BTreeMap;
use std::io::Write;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use socket2::Socket;

use channel::Channel;
pub use error::Error;
use error::ProtocolError;
pub use kept::{Kept, Unusable};
pub use park::{IfFull, park};
pub use pause_limit::keeper_time_limit;
use pause_limit::pause_limit;
use wire::{Message, Step, VERSION};

use crate::dataplane::{Dataplane, Paused};
use crate::model::ListenerId;
use crate::state_dir::OfferedLock;
use crate::sys;
use crate::sys::process::network_namespace;

/// How long the old process waits for the new one in a step during which traffic flows.
const SUCCESSOR_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the new process waits for the old one, which may be busy with another successor.
const PREDECESSOR_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the old process waits to learn whether its commit was read. After that the traffic is the new one's.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(60);

fn expected(step: Step) -> Error {
    ProtocolError::Expected(step).into()
}

/// A process that has asked to take over, and may.
pub struct Successor {
    channel: Channel,
    knows_keeper: bool,
    knows_gro: bool,
}

impl Successor {
    pub fn greet(stream: UnixStream) -> Result<Self, Error> {
        let mut channel = Channel::new(stream, SUCCESSOR_TIMEOUT)?;
        let (Message::Hello { versions, network, knows_keeper, knows_gro }, _) = channel.receive()? else {
            return Err(expected(Step::Hello));
        };
        let other_network = network != network_namespace();
        let refusal = if other_network {
            Error::OtherNetwork
        } else if !versions.contains(&VERSION) {
            Error::OtherVersion { offered: versions }
        } else {
            return Ok(Self { channel, knows_keeper, knows_gro });
        };
        channel.send(&Message::Refused { reason: refusal.to_string(), other_network }, &[])?;
        Err(refusal)
    }

    /// Returns how long traffic was paused. On success the workers have ended, and the caller must drop everything
    /// without touching a socket.
    pub fn give(
        self,
        lock: &OfferedLock,
        dataplane: &Dataplane,
        admin: &[(SocketAddr, OwnedFd)],
    ) -> Result<Duration, Error> {
        let Self { mut channel, knows_keeper, knows_gro } = self;
        let mut fds = vec![lock.as_fd()];
        let mut listeners = Vec::new();
        for (id, socket) in dataplane.sockets() {
            listeners.push(id);
            fds.push(socket.as_fd());
        }
        fds.extend(admin.iter().map(|(_, socket)| socket.as_fd()));
        let admin = admin.iter().map(|(address, _)| *address).collect();
        let (fds_in_use, _) = dataplane.fd_usage();
        channel.set_timeout(SUCCESSOR_TIMEOUT);
        channel.send(&Message::Listeners { version: VERSION, listeners, admin, fds_in_use }, &fds)?;
        let (Message::Prepared, _) = channel.receive()? else { return Err(expected(Step::Prepared)) };

        let started = Instant::now();
        let mut paused = dataplane.pause();
        paused.note_copies();
        if !knows_gro {
            paused.simplify_udp_sockets();
        }
        let (traffic, fds) = save::traffic(dataplane, &paused);
        channel.set_timeout(pause_limit(&traffic, fds.len()));
        channel.send(&Message::Traffic(traffic), &fds)?;
        let (Message::Restored, _) = channel.receive()? else { return Err(expected(Step::Restored)) };

        let end_of_commit = channel.send_all_but_last_byte(&Message::Commit)?;
        // The keeper's copies would delay the closes of a process that does not know of them.
        if let Some(session) = dataplane.keeper().filter(|_| !knows_keeper) {
            session.supersede();
        }
        lock.put_in_force()?;
        channel.set_timeout(COMMIT_TIMEOUT);
        channel.write_all(&end_of_commit)?;
        let pause = started.elapsed();
        channel.confirm_read()?;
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

/// The running process, as its successor sees it.
pub struct Predecessor(Channel);

impl Predecessor {
    /// `knows_keeper` says that a keeper has welcomed us. If not, the running process dismisses its own.
    pub fn ask(stream: UnixStream, knows_keeper: bool) -> Result<Offer, Error> {
        let mut channel = Channel::new(stream, PREDECESSOR_TIMEOUT)?;
        let network = network_namespace();
        channel.send(&Message::Hello { versions: vec![VERSION], network, knows_keeper, knows_gro: true }, &[])?;
        match channel.receive()? {
            (Message::Listeners { version: VERSION, listeners, admin, fds_in_use }, fds) => {
                let mut fds = fds.into_iter();
                let lock = fds.next().ok_or(ProtocolError::WrongFdCount)?;
                if fds.len() != listeners.len() + admin.len() {
                    return Err(ProtocolError::WrongFdCount.into());
                }
                // Growing the table is slow in a process with threads, so it is done before traffic pauses.
                sys::process::grow_fd_table(fds_in_use + fds_in_use / 4 + 256);
                let listeners = listeners.into_iter().zip(fds.by_ref().map(Socket::from)).collect();
                Ok(Offer { predecessor: Self(channel), lock, listeners, admin: admin.into_iter().zip(fds).collect() })
            }
            (Message::Refused { other_network: true, .. }, _) => Err(Error::OtherNetwork),
            (Message::Refused { reason, .. }, _) => Err(Error::Refused { reason }),
            _ => Err(expected(Step::Listeners)),
        }
    }

    /// Takes the traffic into paused workers, and says how many connections and flows there were. The workers may run
    /// only if this succeeds, which is when the old process has given the traffic up.
    pub fn take(self, dataplane: &mut Dataplane, paused: &mut Paused) -> Result<usize, Error> {
        let Self(mut channel) = self;
        paused.catch_up();
        channel.set_timeout(PREDECESSOR_TIMEOUT);
        channel.send(&Message::Prepared, &[])?;
        let (Message::Traffic(traffic), fds) = channel.receive()? else { return Err(expected(Step::Traffic)) };
        let count = restore::traffic(traffic, fds, dataplane, paused)?;
        channel.send(&Message::Restored, &[])?;
        let (Message::Commit, _) = channel.receive()? else { return Err(expected(Step::Commit)) };
        Ok(count)
    }
}
