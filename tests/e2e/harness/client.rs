//! The client's side of TCP and UDP.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpStream, UdpSocket};
use std::thread;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use socket2::{Domain, SockRef, Socket, Type};

use super::{Host, TIMEOUT, eventually};

/// How long to listen for something that may well not come.
pub(super) const GLANCE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Tcp,
    Udp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub protocol: Protocol,
    pub address: SocketAddr,
}

impl Target {
    pub fn tcp(ip: IpAddr, port: u16) -> Self {
        Self { protocol: Protocol::Tcp, address: (ip, port).into() }
    }

    pub fn udp(ip: IpAddr, port: u16) -> Self {
        Self { protocol: Protocol::Udp, address: (ip, port).into() }
    }
}

/// The first line of what a standard backend sends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    pub backend: String,
    /// The address from which the backend saw the client come.
    pub client: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Answered(Answer),
    Refused,
    Unreachable,
    /// Accepted, then reset.
    Reset,
    /// Accepted, then closed in good order with no answer.
    Closed,
    /// Accepted, and then nothing.
    Stalled,
    Silent,
}

impl Outcome {
    pub(super) fn of(result: io::Result<Answer>) -> Self {
        result.map_or_else(|error| Self::of_error(&error), Self::Answered)
    }

    pub(super) fn of_error(error: &io::Error) -> Self {
        match error.kind() {
            ErrorKind::ConnectionRefused => Self::Refused,
            // The node's own firewall tells a local sender EPERM, and IPv6 reports "prohibited" as EACCES.
            ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable | ErrorKind::PermissionDenied => {
                Self::Unreachable
            }
            ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => Self::Reset,
            ErrorKind::UnexpectedEof => Self::Closed,
            ErrorKind::TimedOut | ErrorKind::WouldBlock => Self::Silent,
            _ => panic!("unexpected error: {error}"),
        }
    }

    pub fn backend(&self) -> Option<&str> {
        match self {
            Self::Answered(answer) => Some(&answer.backend),
            _ => None,
        }
    }
}

pub(super) fn parse_answer(bytes: &[u8]) -> Answer {
    let text = String::from_utf8_lossy(bytes);
    let parts = text.lines().next().and_then(|line| line.split_once(' '));
    let answer = parts.and_then(|(name, ip)| Some(Answer { backend: name.into(), client: ip.parse().ok()? }));
    answer.unwrap_or_else(|| panic!("not a backend's answer: {text:?}"))
}

/// Bytes in which any loss, repeat or swap shows.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut block = vec![0; length.min(100_003)];
    SmallRng::seed_from_u64(seed).fill_bytes(&mut block);
    let mut bytes = block.repeat(length.div_ceil(block.len().max(1)));
    bytes.truncate(length);
    for (index, chunk) in bytes.chunks_exact_mut(4096).enumerate() {
        chunk[..8].copy_from_slice(&(seed ^ index as u64).to_le_bytes());
    }
    bytes
}

/// Either end of a TCP connection. Nothing on it blocks for longer than [`TIMEOUT`].
pub struct Connection(pub TcpStream);

impl Connection {
    pub(super) fn new(stream: TcpStream) -> Self {
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.set_write_timeout(Some(TIMEOUT)).unwrap();
        Self(stream)
    }

    pub fn socket(&self) -> SockRef<'_> {
        SockRef::from(&self.0)
    }

    pub fn greeting(&self) -> io::Result<Answer> {
        let (mut line, mut byte) = (Vec::new(), [0]);
        while byte != *b"\n" {
            (&self.0).read_exact(&mut byte)?;
            line.push(byte[0]);
        }
        Ok(parse_answer(&line))
    }

    /// The greeting alone would not show that anything gets through to the backend.
    fn round_trip(&self) -> io::Result<()> {
        let mut echo = [0];
        (&self.0).write_all(b"?").and_then(|()| (&self.0).read_exact(&mut echo))?;
        assert_eq!(&echo, b"?");
        Ok(())
    }

    #[track_caller]
    pub fn send(&self, bytes: &[u8]) {
        (&self.0).write_all(bytes).expect("sending");
    }

    #[track_caller]
    pub fn receive(&self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        (&self.0).read_exact(&mut bytes).expect("receiving");
        bytes
    }

    /// All that still comes, and how it ends: `Closed`, `Reset` or `Silent`.
    pub fn rest(&self) -> (Vec<u8>, Outcome) {
        let mut bytes = Vec::new();
        let end = (&self.0).read_to_end(&mut bytes).map_or_else(|error| Outcome::of_error(&error), |_| Outcome::Closed);
        (bytes, end)
    }

    /// Checks that so many bytes come back from a standard backend as they were sent.
    #[track_caller]
    pub fn assert_echoes(&self, length: usize) {
        let sent = noise(length as u64, length);
        let received = thread::scope(|scope| {
            scope.spawn(|| self.send(&sent));
            self.receive(length)
        });
        assert!(received == sent, "the echo differs");
    }

    #[track_caller]
    pub fn finish(&self) {
        self.0.shutdown(Shutdown::Write).expect("half-closing");
    }

    pub fn reset(self) {
        self.socket().set_linger(Some(Duration::ZERO)).unwrap();
    }
}

/// One UDP source port, connected, so that it takes replies only from the address that it asked.
pub struct Flow(pub UdpSocket);

impl Flow {
    pub fn receive(&self, timeout: Duration) -> io::Result<Vec<u8>> {
        let mut datagram = vec![0; 1 << 16];
        self.0.set_read_timeout(Some(timeout))?;
        let length = self.0.recv(&mut datagram)?;
        datagram.truncate(length);
        Ok(datagram)
    }

    fn attempt(&self, timeout: Duration) -> Outcome {
        // The tag tells this answer from a late one to an earlier question.
        let tag = rand::random::<u64>().to_le_bytes();
        Outcome::of(self.0.send(&tag).and_then(|_| {
            loop {
                let datagram = self.receive(timeout)?;
                if datagram.ends_with(&tag) {
                    break Ok(parse_answer(&datagram));
                }
            }
        }))
    }

    /// Sends one datagram, which must be answered.
    #[track_caller]
    pub fn ask(&self) -> Answer {
        match self.attempt(TIMEOUT) {
            Outcome::Answered(answer) => answer,
            other => panic!("the flow to {:?} got no answer: {other:?}", self.0.peer_addr()),
        }
    }

    /// Sends one datagram and waits only briefly.
    pub fn probe(&self) -> Outcome {
        self.attempt(GLANCE)
    }
}

impl Host {
    pub(super) fn socket(&self, target: Target, kind: Type, port: u16) -> io::Result<Socket> {
        let socket = self.enter(|| Socket::new(Domain::for_address(target.address), kind, None))?;
        let any = super::ip(if target.address.is_ipv4() { "0.0.0.0" } else { "::" });
        if port != 0 || self.source.is_some() {
            socket.bind(&SocketAddr::new(self.source.unwrap_or(any), port).into())?;
        }
        Ok(socket)
    }

    pub fn try_connect(&self, target: Target, timeout: Duration) -> io::Result<Connection> {
        let socket = self.socket(target, Type::STREAM, 0)?;
        socket.connect_timeout(&target.address.into(), timeout)?;
        Ok(Connection::new(socket.into()))
    }

    #[track_caller]
    pub fn connect(&self, target: Target) -> Connection {
        match self.try_connect(target, TIMEOUT) {
            Ok(connection) => connection,
            Err(error) => panic!("{} cannot connect to {}: {error}", self.name, target.address),
        }
    }

    /// Connects to a standard backend and reads its greeting.
    #[track_caller]
    pub fn open(&self, target: Target) -> (Connection, Answer) {
        let connection = self.connect(target);
        let answer = connection.greeting().expect("reading the greeting");
        (connection, answer)
    }

    pub(super) fn try_flow(&self, target: Target) -> io::Result<Flow> {
        let socket = self.socket(target, Type::DGRAM, self.fresh_port())?;
        socket.connect(&target.address.into())?;
        Ok(Flow(socket.into()))
    }

    #[track_caller]
    pub fn flow(&self, target: Target) -> Flow {
        self.try_flow(target).unwrap()
    }

    fn attempt(&self, target: Target, timeout: Duration) -> Outcome {
        if target.protocol == Protocol::Udp {
            return self.try_flow(target).map_or_else(|error| Outcome::of_error(&error), |flow| flow.attempt(timeout));
        }
        match self.try_connect(target, timeout) {
            Err(error) => Outcome::of_error(&error),
            Ok(connection) => {
                connection.0.set_read_timeout(Some(timeout)).unwrap();
                match Outcome::of(connection.greeting().and_then(|answer| connection.round_trip().map(|()| answer))) {
                    Outcome::Silent => Outcome::Stalled,
                    other => other,
                }
            }
        }
    }

    /// What comes of one new connection or flow, given all the time it needs.
    pub fn outcome(&self, target: Target) -> Outcome {
        self.attempt(target, TIMEOUT)
    }

    /// Like [`Self::outcome`], but waits only briefly: for polling, and where silence is expected.
    pub fn probe(&self, target: Target) -> Outcome {
        self.attempt(target, GLANCE)
    }

    /// One new connection or flow, which must be answered at the first try.
    #[track_caller]
    pub fn ask(&self, target: Target) -> Answer {
        match self.outcome(target) {
            Outcome::Answered(answer) => answer,
            other => panic!("{} got no answer from {target:?}: {other:?}", self.name),
        }
    }

    /// How often each backend answers in so many tries.
    #[track_caller]
    pub fn tally(&self, target: Target, tries: usize) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        for _ in 0..tries {
            *counts.entry(self.ask(target).backend).or_default() += 1;
        }
        counts
    }

    /// Checks that each target is served by all these backends and no other.
    #[track_caller]
    pub fn assert_reaches(&self, targets: impl IntoIterator<Item = Target>, backends: &[&Host]) {
        let expected: BTreeSet<_> = backends.iter().map(|host| host.name.clone()).collect();
        for target in targets {
            let seen: BTreeSet<_> = self.tally(target, 6).into_keys().collect();
            assert_eq!(seen, expected, "backends of {target:?}, from {}", self.name);
        }
    }

    #[track_caller]
    pub fn await_backend(&self, target: Target, backend: &Host) {
        let what = format!("{} reaches {} at {target:?}", self.name, backend.name);
        eventually(&what, || self.probe(target).backend() == Some(&backend.name));
    }
}

/// The standard backend's TCP and UDP port on each of these addresses.
pub fn daemons<const N: usize>(addresses: [IpAddr; N]) -> Vec<Target> {
    addresses.map(|ip| [Target::tcp(ip, 8080), Target::udp(ip, 8080)]).concat()
}
