//! `explain`'s live dials. Those of endpoints count in no metric, and eject none.

use std::io::{self, ErrorKind};
use std::time::Duration;

use socket2::Socket;
use tokio::io::Interest;
use tokio::net::{TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use crate::admin::control::report::Dial;
use crate::dataplane::Probe;
use crate::model::{DNS_PORT, Protocol};

/// This is longer than the three seconds after which the kernel gives up on a neighbour and says "no route to host".
pub const DIAL_TIMEOUT: Duration = Duration::from_secs(4);
/// No dial begins later than this.
const LAST_START: Duration = Duration::from_secs(7);
const RESEND_INTERVAL: Duration = Duration::from_secs(1);
/// A query for the name servers of the root, without recursion. Every name server says something to it.
const DNS_QUERY: &[u8] = &[0x6b, 0x73, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 2, 0, 1];

/// The limit is for all callers together, as the sockets come out of the file descriptors that traffic leaves in
/// reserve.
static SLOTS: Semaphore = Semaphore::const_new(64);

/// Dials in the order given, and returns each result with its key.
pub async fn all<K: Send + 'static>(probes: Vec<(K, Probe, &'static [u8])>) -> Vec<(K, Dial)> {
    let deadline = Instant::now() + LAST_START;
    let mut dials = JoinSet::new();
    for (key, probe, datagram) in probes {
        let slot = tokio::time::timeout_at(deadline, SLOTS.acquire()).await;
        if Instant::now() >= deadline {
            break;
        }
        dials.spawn(async move {
            let _slot = slot;
            (key, one(probe, datagram).await)
        });
    }
    dials.join_all().await
}

async fn one(probe: Probe, datagram: &[u8]) -> Dial {
    let Some(socket) = probe.connect() else { return Dial::Loop };
    let dial = match socket {
        Ok(socket) => await_answer(socket, probe.protocol(), datagram, DIAL_TIMEOUT).await,
        Err(error) => failed(&error),
    };
    if probe.is_shadowed() && dial.has_failed() && dial != Dial::Timeout { Dial::Loop } else { dial }
}

/// What is sent to a UDP port of a Service. One zero byte draws "port unreachable" from a closed port, and some
/// servers take an empty datagram for the end.
pub fn datagram_for(service_port: u16) -> &'static [u8] {
    if service_port == DNS_PORT { DNS_QUERY } else { &[0] }
}

/// Waits for the outcome on a socket that has begun to connect.
pub async fn await_answer(socket: Socket, protocol: Protocol, datagram: &[u8], limit: Duration) -> Dial {
    let started = Instant::now();
    let result = match protocol {
        Protocol::Tcp => timeout(limit, established(socket)).await.or(Err(Dial::Timeout)),
        Protocol::Udp => timeout(limit, answered(socket, datagram)).await.or(Err(Dial::Silent)),
    };
    match result {
        Err(silence) => silence,
        Ok(Ok(())) => Dial::Answered { micros: started.elapsed().as_micros() as u64 },
        Ok(Err(error)) => failed(&error),
    }
}

pub fn failed(error: &io::Error) -> Dial {
    match error.kind() {
        ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset => Dial::Refused,
        // A blackhole route gives EINVAL.
        ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable | ErrorKind::InvalidInput => Dial::NoRoute,
        ErrorKind::TimedOut => Dial::Timeout,
        _ => Dial::Failed { error: error.to_string() },
    }
}

pub async fn established(socket: Socket) -> io::Result<()> {
    connected(socket).await.map(drop)
}

pub async fn connected(socket: Socket) -> io::Result<TcpStream> {
    // The socket closes with a FIN, so that the backend logs no reset.
    socket.set_linger(None)?;
    let stream = TcpStream::from_std(socket.into())?;
    stream.writable().await?;
    stream.take_error()?.map_or(Ok(stream), Err)
}

async fn answered(socket: Socket, datagram: &[u8]) -> io::Result<()> {
    let socket = UdpSocket::from_std(socket.into())?;
    loop {
        socket.send(datagram).await?;
        if let Ok(readiness) = timeout(RESEND_INTERVAL, socket.ready(Interest::READABLE | Interest::ERROR)).await {
            readiness?;
            return socket.take_error()?.map_or(Ok(()), Err);
        }
    }
}
