//! Looks for an MTU black hole: a path that passes a handshake, and drops full-size packets without a word.
//!
//! Nothing large can be sent to an application that we don't know. So a ping is sent of the size that TCP has agreed
//! on, which also respects a clamped MSS. Its echo tries the way back.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::future::join_all;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::net::UdpSocket;
use tokio::time::{Instant, timeout, timeout_at};

use super::vantage::Vantage;
use crate::admin::control::report::{EndpointReport, Level, PortReport};
use crate::diagnose::cause::SiteCause;
use crate::diagnose::dial::{self, DIAL_TIMEOUT};
use crate::diagnose::finding::Finding;
use crate::model::{Family, Protocol};

const MAX_HOSTS: usize = 16;
/// Each try is one small ping and one large one.
const TRIES: usize = 4;
const TRY_TIMEOUT: Duration = Duration::from_millis(300);
const TCP_HEADER_BYTES: usize = 20;
const ECHO_HEADER_BYTES: usize = 8;

pub struct Sizes {
    pub finding: Option<Finding>,
    /// Every endpoint in use has had its answer.
    pub is_complete: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Passes,
    /// Packets of this size are lost.
    BlackHole(usize),
    Unknown,
}

/// An endpoint that has answered over TCP, and from where.
struct Peer<'a> {
    vantage: &'a Vantage,
    endpoint: &'a EndpointReport,
}

pub async fn check(ports: &[PortReport], client: &Vantage) -> Sizes {
    let peers = peers(ports, client);
    let is_tried =
        |endpoint: &EndpointReport| peers.iter().any(|peer| peer.endpoint.address.ip() == endpoint.address.ip());
    let mut used = ports.iter().flat_map(|port| &port.endpoints).filter(|endpoint| !endpoint.used_for.is_empty());
    let mut is_complete = used.all(is_tried);
    let outcomes = join_all(peers.iter().map(|peer| try_host(peer.vantage, peer.endpoint.address))).await;

    let mut endpoints = Vec::new();
    let mut bytes = 0;
    let mut level = Level::Warning;
    for (Peer { endpoint, .. }, outcome) in peers.iter().zip(outcomes) {
        match outcome.unwrap_or(Outcome::Unknown) {
            Outcome::Passes => {}
            Outcome::Unknown => is_complete = false,
            Outcome::BlackHole(size) => {
                endpoints.push(endpoint.address.ip());
                bytes = size;
                // Outside the cluster, some firewalls drop large pings on purpose.
                level = level.max(if endpoint.external { Level::Warning } else { Level::Fault });
            }
        }
    }
    let finding = (!endpoints.is_empty()).then(|| Finding::new(level, SiteCause::BlackHole { endpoints, bytes }));
    Sizes { finding, is_complete }
}

/// Gives each host once.
fn peers<'a>(ports: &'a [PortReport], client: &'a Vantage) -> Vec<Peer<'a>> {
    let mut peers: Vec<Peer> = Vec::new();
    for port in ports.iter().filter(|port| port.protocol == Protocol::Tcp) {
        for endpoint in port.endpoints.iter().filter(|endpoint| !endpoint.used_for.is_empty()) {
            // A proxy's packets to the endpoint are the node's.
            let (vantage, dial) = match &endpoint.client_dial {
                Some(dial) => (client, dial),
                None => (&Vantage::Node, &endpoint.dial),
            };
            let is_known = peers.iter().any(|peer| peer.endpoint.address.ip() == endpoint.address.ip());
            // A dial of an endpoint that has the Service's own address would be answered by the proxy.
            let is_shadowed = port.frontends.iter().any(|frontend| frontend.address == endpoint.address);
            if dial.is_answered() && !is_known && !is_shadowed && peers.len() < MAX_HOSTS {
                peers.push(Peer { vantage, endpoint });
            }
        }
    }
    peers
}

async fn try_host(vantage: &Vantage, endpoint: SocketAddr) -> io::Result<Outcome> {
    let stream = timeout(DIAL_TIMEOUT, dial::connected(vantage.connect(Protocol::Tcp, endpoint)?)).await??;
    let full_size = SockRef::from(&stream).tcp_mss()? as usize + TCP_HEADER_BYTES;
    drop(stream);

    let pinger = Pinger::open(vantage, endpoint.ip())?;
    let mut small_echoes = 0;
    for _ in 0..TRIES {
        match pinger.try_once(full_size).await {
            Ok(Echoes::Large) => return Ok(Outcome::Passes),
            Ok(Echoes::OnlySmall) => small_echoes += 1,
            Ok(Echoes::None) => {}
            // A router has said that the packet is too big, and TCP heeds that.
            Err(error) if error.raw_os_error() == Some(libc::EMSGSIZE) => return Ok(Outcome::Passes),
            Err(error) => return Err(error),
        }
    }
    // A path that loses small packets too says nothing by losing large ones.
    let ip_header_bytes = pinger.family.pick(20, 40);
    Ok(if small_echoes == TRIES { Outcome::BlackHole(full_size + ip_header_bytes) } else { Outcome::Unknown })
}

enum Echoes {
    None,
    OnlySmall,
    Large,
}

struct Pinger {
    /// It is a raw socket, which sends and receives as a UDP one does.
    socket: UdpSocket,
    family: Family,
    identifier: u16,
}

impl Pinger {
    fn open(vantage: &Vantage, host: IpAddr) -> io::Result<Self> {
        let family = Family::of(host);
        let (domain, icmp) =
            family.pick((Domain::IPV4, socket2::Protocol::ICMPV4), (Domain::IPV6, socket2::Protocol::ICMPV6));
        let socket = vantage.open(|| Socket::new(domain, Type::RAW.nonblocking(), Some(icmp)))?;
        socket.connect(&SocketAddr::new(host, 0).into())?;
        Ok(Self { socket: UdpSocket::from_std(socket.into())?, family, identifier: rand::random() })
    }

    /// The large ping goes first, so that a limit on the rate of pings hits the small one.
    async fn try_once(&self, full_size: usize) -> io::Result<Echoes> {
        for size in [full_size, ECHO_HEADER_BYTES] {
            self.socket.send(&request(self.family, self.identifier, size)).await?;
        }
        let deadline = Instant::now() + TRY_TIMEOUT;
        let mut echoes = Echoes::None;
        let mut packet = [0; 128];
        while let Ok(length) = timeout_at(deadline, self.socket.recv(&mut packet)).await {
            match echo_payload(self.family, self.identifier, &packet[..length?]) {
                Some([]) => echoes = Echoes::OnlySmall,
                Some(_) => return Ok(Echoes::Large),
                None => {}
            }
        }
        Ok(echoes)
    }
}

/// An echo request of `size` bytes with a payload of zeros. In IPv6 the kernel sets the checksum.
fn request(family: Family, identifier: u16, size: usize) -> Vec<u8> {
    let kind: u8 = family.pick(8, 128);
    let (sum, carry) = u16::from_be_bytes([kind, 0]).overflowing_add(identifier);
    let checksum = !(sum + u16::from(carry));
    let mut packet = [[kind, 0], checksum.to_be_bytes(), identifier.to_be_bytes()].concat();
    packet.resize(size.max(ECHO_HEADER_BYTES), 0);
    packet
}

/// Returns `None` for anything but an echo of ours. In IPv4 a raw socket gets the IP header too.
fn echo_payload(family: Family, identifier: u16, packet: &[u8]) -> Option<&[u8]> {
    let ip_header_bytes = family.pick(usize::from(packet.first()? & 0xf) * 4, 0);
    let (header, payload) = packet.get(ip_header_bytes..)?.split_first_chunk::<ECHO_HEADER_BYTES>()?;
    (header[0] == family.pick(0, 129) && header[4..6] == identifier.to_be_bytes()).then_some(payload)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_request_has_a_valid_checksum() {
        for identifier in 0..=u16::MAX {
            let packet = request(Family::V4, identifier, 10);
            let sum: u32 = packet.chunks(2).map(|word| u32::from(u16::from_be_bytes([word[0], word[1]]))).sum();
            assert_eq!(sum % 0xffff, 0, "{identifier}");
        }
    }

    #[test]
    fn only_a_whole_echo_of_ours_counts() {
        let echo = [&[0x45][..], &[0; 19], &[0, 0, 0, 0, 0, 7, 0, 0], b"x"].concat();
        assert_eq!(echo_payload(Family::V4, 7, &echo), Some(&b"x"[..]));
        assert_eq!(echo_payload(Family::V4, 8, &echo), None);
        assert_eq!(echo_payload(Family::V6, 7, &request(Family::V6, 7, 9)), None);
        assert!((0..28).all(|length| echo_payload(Family::V4, 7, &echo[..length]).is_none()));
    }
}
