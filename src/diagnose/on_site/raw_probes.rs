//! Sends packets of a chosen size to a host, without a byte reaching an application there: pings, and SYNs with a payload.
//!
//! A server ignores the payload of a SYN that has no Fast Open cookie. No socket of ours waits for its answer, so our
//! kernel resets the handshake.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tokio::net::UdpSocket;
use tokio::time::{Instant, timeout_at};

use super::vantage::Vantage;
use crate::model::{Family, Protocol};
use crate::sys;

const ANSWER_TIMEOUT: Duration = Duration::from_millis(300);
const ECHO_HEADER_BYTES: usize = 8;
pub const TCP_HEADER_BYTES: usize = 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Ping,
    Syn,
}

/// Which of a large packet and a small one were answered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Answers {
    None,
    OnlySmall,
    Large,
}

pub struct Prober<'a> {
    vantage: &'a Vantage,
    kind: Kind,
    /// It is a raw socket, which sends and receives as a UDP one does.
    socket: UdpSocket,
    source: IpAddr,
    target: SocketAddr,
}

impl<'a> Prober<'a> {
    /// A ping has no use for the port of `target`.
    pub fn open(vantage: &'a Vantage, kind: Kind, target: SocketAddr) -> io::Result<Self> {
        let family = Family::of(target.ip());
        let protocol = match kind {
            Kind::Ping => family.pick(socket2::Protocol::ICMPV4, socket2::Protocol::ICMPV6),
            Kind::Syn => socket2::Protocol::TCP,
        };
        let socket =
            vantage.open(|| Socket::new(Domain::for_address(target), Type::RAW.nonblocking(), Some(protocol)))?;
        socket.connect(&SocketAddr::new(target.ip(), 0).into())?;
        let source = sys::local_address(&socket).ok_or(io::ErrorKind::AddrNotAvailable)?.ip();
        Ok(Self { vantage, kind, socket: UdpSocket::from_std(socket.into())?, source, target })
    }

    /// `size` counts from the end of the IP header. The large packet goes first, so that a limit on the rate hits the
    /// small one.
    pub async fn try_once(&self, size: usize) -> io::Result<Answers> {
        // Each packet is known by a port that is reserved for it meanwhile.
        let (_large_socket, large) = self.reserve_port()?;
        let (_small_socket, small) = self.reserve_port()?;
        for (port, size) in [(large, size), (small, 0)] {
            self.socket.send(&packet(self.kind, (self.source, port).into(), self.target, size)).await?;
        }
        let deadline = Instant::now() + ANSWER_TIMEOUT;
        let mut answers = Answers::None;
        let mut buffer = [0; 128];
        while let Ok(length) = timeout_at(deadline, self.socket.recv(&mut buffer)).await {
            match answered_port(self.kind, Family::of(self.source), &buffer[..length?]) {
                Some(port) if port == large => return Ok(Answers::Large),
                Some(port) if port == small => answers = Answers::OnlySmall,
                // A busy host sends so much that the timeout alone would never end this.
                _ if Instant::now() >= deadline => break,
                _ => {}
            }
        }
        Ok(answers)
    }

    fn reserve_port(&self) -> io::Result<(Socket, u16)> {
        let socket = self.vantage.open(|| sys::socket(Family::of(self.source), Protocol::Tcp))?;
        socket.bind(&SocketAddr::new(self.source, 0).into())?;
        let port = sys::local_address(&socket).ok_or(io::ErrorKind::AddrNotAvailable)?.port();
        Ok((socket, port))
    }
}

/// The packet is padded with zeros to `size`, which adds nothing to a checksum but for the length.
fn packet(kind: Kind, from: SocketAddr, to: SocketAddr, size: usize) -> Vec<u8> {
    const SYN_WITHOUT_OPTIONS: u16 = 0x5002;
    const WINDOW: u16 = 1024;
    let (words, size) = match kind {
        // In IPv6 the kernel sets the checksum.
        Kind::Ping => {
            let request = Family::of(to.ip()).pick(8, 128) << 8;
            (vec![request, checksum([request, from.port()]), from.port(), 0], size.max(ECHO_HEADER_BYTES))
        }
        Kind::Syn => {
            let size = size.max(TCP_HEADER_BYTES);
            let mut header =
                vec![from.port(), to.port(), rand::random(), rand::random(), 0, 0, SYN_WITHOUT_OPTIONS, WINDOW];
            let pseudo_header =
                [words_of(from.ip()), words_of(to.ip()), vec![Protocol::Tcp.number().into(), size as u16]];
            header.push(checksum(pseudo_header.concat().into_iter().chain(header.clone())));
            (header, size)
        }
    };
    let mut packet: Vec<_> = words.into_iter().flat_map(u16::to_be_bytes).collect();
    packet.resize(size, 0);
    packet
}

fn words_of(ip: IpAddr) -> Vec<u16> {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_compatible().segments().to_vec(),
        IpAddr::V6(ip) => ip.segments().to_vec(),
    }
}

/// The Internet checksum, of RFC 1071.
fn checksum(words: impl IntoIterator<Item = u16>) -> u16 {
    let mut sum = 0u16;
    for word in words {
        let (low, carry) = sum.overflowing_add(word);
        sum = low + u16::from(carry);
    }
    !sum
}

/// The port of ours that a packet answers: an echo's identifier, or a segment's destination. In IPv4 a raw socket gets
/// the IP header too.
fn answered_port(kind: Kind, family: Family, packet: &[u8]) -> Option<u16> {
    let ip_header_bytes = family.pick(usize::from(packet.first()? & 0xf) * 4, 0);
    match (kind, packet.get(ip_header_bytes..)?) {
        (Kind::Ping, &[reply, _, _, _, high, low, ..]) if reply == family.pick(0, 129) => {
            Some(u16::from_be_bytes([high, low]))
        }
        (Kind::Syn, &[_, _, high, low, ..]) => Some(u16::from_be_bytes([high, low])),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_ping_has_a_valid_checksum() {
        for port in 0..=u16::MAX {
            let ping = packet(Kind::Ping, ([10, 0, 0, 1], port).into(), ([10, 0, 0, 2], 0).into(), 10);
            let sum: u32 = ping.chunks(2).map(|word| u32::from(u16::from_be_bytes([word[0], word[1]]))).sum();
            assert_eq!(sum % 0xffff, 0, "{port}");
        }
    }

    #[test]
    fn only_an_echo_with_its_identifier_counts() {
        let echo = [&[0x45][..], &[0; 19], &[0, 0, 0, 0, 0, 7]].concat();
        assert_eq!(answered_port(Kind::Ping, Family::V4, &echo), Some(7));
        assert_eq!(answered_port(Kind::Ping, Family::V6, &[128, 0, 0, 0, 0, 7]), None);
        assert!((0..echo.len()).all(|length| answered_port(Kind::Ping, Family::V4, &echo[..length]).is_none()));
    }
}
