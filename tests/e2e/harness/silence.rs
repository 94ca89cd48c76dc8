//! Checks that no answer comes.
//!
//! Silence may only mean that a busy machine has not yet run the proxy or the backend, so these checks go on listening
//! until both have had their turn. It may also mean that the path was never there. The test rules that out with a
//! control: it shows that the same client is answered at another time or address, or another client at this one.

use std::io;
use std::thread::sleep;
use std::time::{Duration, Instant};

use socket2::{Socket, Type};

use super::client::{GLANCE, parse_answer};
use super::threads::await_idle;
use super::{Connection, Flow, Host, Outcome, Protocol, Target};

/// Waits for the three turns that an answer takes: the proxy's, the backend's and the proxy's again.
pub fn await_round_trip() {
    for _ in 0..3 {
        await_idle();
    }
}

/// A SYN or a datagram that has been sent.
enum Probe {
    Tcp(Socket),
    Udp(Flow),
    Ended(Outcome),
}

impl Probe {
    fn send(client: &Host, target: Target) -> io::Result<Self> {
        if target.protocol == Protocol::Udp {
            let flow = client.try_flow(target)?;
            flow.0.send(b"probe")?;
            return Ok(Self::Udp(flow));
        }
        let socket = client.socket(target, Type::STREAM, 0)?;
        socket.set_nonblocking(true)?;
        match socket.connect(&target.address.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(Self::Tcp(socket)),
        }
    }

    /// What has come back so far. Once a connection is accepted, this waits for what becomes of it.
    fn outcome(&mut self) -> Outcome {
        let outcome = match self {
            Self::Tcp(socket) => tcp_outcome(socket),
            Self::Udp(flow) => Outcome::of(flow.receive(Duration::from_micros(1)).map(|bytes| parse_answer(&bytes))),
            Self::Ended(outcome) => outcome.clone(),
        };
        if outcome != Outcome::Silent {
            *self = Self::Ended(outcome.clone());
        }
        outcome
    }
}

fn tcp_outcome(socket: &Socket) -> Outcome {
    if socket.peer_addr().is_err() {
        return socket.take_error().unwrap().map_or(Outcome::Silent, |error| Outcome::of_error(&error));
    }
    socket.set_nonblocking(false).unwrap();
    match Outcome::of(Connection::new(socket.try_clone().unwrap().into()).greeting()) {
        Outcome::Silent => Outcome::Stalled,
        other => other,
    }
}

impl Host {
    #[track_caller]
    fn probe_all(&self, targets: impl IntoIterator<Item = Target>) -> Vec<(Target, Outcome)> {
        let mut probes = Vec::new();
        for target in targets {
            let probe = Probe::send(self, target).unwrap_or_else(|error| Probe::Ended(Outcome::of_error(&error)));
            probes.push((target, probe));
        }
        assert!(!probes.is_empty(), "there is no target to check");

        let start = Instant::now();
        while probes.iter_mut().any(|(_, probe)| probe.outcome() == Outcome::Silent) {
            if start.elapsed() > GLANCE {
                await_round_trip();
                break;
            }
            sleep(Duration::from_millis(20));
        }
        probes.into_iter().map(|(target, mut probe)| (target, probe.outcome())).collect()
    }

    /// Checks that no backend answers, and that no connection is accepted and left open.
    #[track_caller]
    pub fn assert_unserved(&self, targets: impl IntoIterator<Item = Target>) {
        for (target, outcome) in self.probe_all(targets) {
            let served = matches!(outcome, Outcome::Answered(_) | Outcome::Stalled);
            assert!(!served, "{} is served at {target:?}: {outcome:?}", self.name);
        }
    }

    /// Checks that not even an error comes back.
    #[track_caller]
    pub fn assert_dropped(&self, targets: impl IntoIterator<Item = Target>) {
        for (target, outcome) in self.probe_all(targets) {
            // The kernel tells a process on the node itself that its datagram was dropped.
            let told = self.node_name.starts_with(&self.name) && target.protocol == Protocol::Udp;
            let dropped = outcome == Outcome::Silent || (told && outcome == Outcome::Unreachable);
            assert!(dropped, "{target:?}, from {}: {outcome:?} instead of silence", self.name);
        }
    }
}
