//! The load generator: a server, and a client that checks what comes back. Each is one thread on epoll.

mod batch;
mod client;
mod pattern;
mod server;
mod tally;
#[cfg(test)]
mod tests;

use std::net::Ipv4Addr;
use std::time::Duration;

pub use client::Client;
pub use server::Server;
pub use tally::{Failures, Tally};

/// The first byte of a connection that asks for an endless stream, or of a datagram that asks for a batch. Any other
/// asks for an echo.
const STREAM_REQUEST: u8 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Shape {
    /// Endless TCP downloads
    Bulk,
    /// Request and reply on TCP connections that stay open
    Requests,
    /// A new TCP connection for each request
    Connections,
    /// Request and reply on UDP flows that stay open
    Udp,
    /// QUIC-like downloads: each request draws 40 datagrams of 1200 bytes, sent as one batch
    UdpBulk,
    /// A new UDP source port for each request
    Dns,
}

impl Shape {
    pub fn is_udp(self) -> bool {
        matches!(self, Self::Udp | Self::UdpBulk | Self::Dns)
    }

    fn reuses_sockets(self) -> bool {
        matches!(self, Self::Requests | Self::Udp | Self::UdpBulk)
    }

    fn largest_message(self) -> usize {
        if self.is_udp() { 65_507 } else { pattern::MAX_SLICE }
    }
}

/// A closed loop: each connection sends its next request once the last one has been answered.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub shape: Shape,
    pub connections: usize,
    /// Bytes in a request, and so in its reply. Downloads ignore it.
    pub size: usize,
    /// The rest between a reply and the next request.
    pub pause: Duration,
    pub timeout: Duration,
    /// A local /16 to take source addresses from. Without it the kernel repeats its ports within a second, and a
    /// proxy finds an old flow where it should have to make a new one.
    pub sources: Option<Ipv4Addr>,
}

impl Load {
    pub const fn new(shape: Shape, connections: usize, size: usize) -> Self {
        Self { shape, connections, size, pause: Duration::ZERO, timeout: Duration::from_secs(3), sources: None }
    }

    pub const fn paced(self, pause: Duration) -> Self {
        Self { pause, ..self }
    }
}
