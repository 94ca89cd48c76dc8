//! Looks for an MTU black hole: a path that passes a handshake, and drops full-size packets without a word.
//!
//! The probes are of the size that TCP has agreed on, so a clamped MSS counts. A SYN tries the way there as TCP would,
//! and a ping tries the way back too.

use std::io;
use std::net::SocketAddr;

use futures_util::future::{join, join_all};
use socket2::SockRef;
use tokio::time::timeout;

use super::raw_probes::{Answers, Kind, Prober, TCP_HEADER_BYTES};
use super::vantage::Vantage;
use crate::admin::control::report::{EndpointReport, Level, PortReport};
use crate::diagnose::cause::{LostPackets, SiteCause};
use crate::diagnose::dial::{self, DIAL_TIMEOUT};
use crate::model::{Family, Protocol};

const MAX_HOSTS: usize = 16;
const TRIES: usize = 4;

pub struct Sizes {
    pub causes: Vec<(Level, SiteCause)>,
    /// Every endpoint in use has had its answer.
    pub is_complete: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Passes,
    BlackHole { bytes: usize, lost: LostPackets },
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

    let mut causes: Vec<(Level, SiteCause)> = Vec::new();
    for (Peer { endpoint, .. }, outcome) in peers.iter().zip(outcomes) {
        match outcome.unwrap_or(Outcome::Unknown) {
            Outcome::Passes => {}
            Outcome::Unknown => is_complete = false,
            Outcome::BlackHole { bytes, lost } => {
                // Outside the cluster, some firewalls drop such probes on purpose.
                let cause = SiteCause::BlackHole { endpoints: vec![endpoint.address], bytes, lost };
                cause.add_to(&mut causes, if endpoint.external { Level::Warning } else { Level::Fault });
            }
        }
    }
    Sizes { causes, is_complete }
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
    let size = SockRef::from(&stream).tcp_mss()? as usize + TCP_HEADER_BYTES;
    drop(stream);
    let (syns, pings) =
        join(passes(vantage, Kind::Syn, endpoint, size), passes(vantage, Kind::Ping, endpoint, size)).await;
    let black_hole = |lost| Outcome::BlackHole { bytes: size + Family::of(endpoint.ip()).pick(20, 40), lost };
    Ok(match (syns, pings) {
        (Some(false), _) => black_hole(LostPackets::Tcp),
        (None, Some(false)) => black_hole(LostPackets::Pings),
        (Some(true), Some(false)) => black_hole(LostPackets::OnlyPings),
        (_, Some(true)) => Outcome::Passes,
        // Nothing has tried the way back.
        (_, None) => Outcome::Unknown,
    })
}

/// Returns `None` if that can't be told: a path that loses small packets too says nothing by losing large ones.
async fn passes(vantage: &Vantage, kind: Kind, endpoint: SocketAddr, size: usize) -> Option<bool> {
    let prober = Prober::open(vantage, kind, endpoint).ok()?;
    let mut small_answers = 0;
    for _ in 0..TRIES {
        match prober.try_once(size).await {
            Ok(Answers::Large) => return Some(true),
            Ok(Answers::OnlySmall) => small_answers += 1,
            Ok(Answers::None) => {}
            // A router has said that the packet is too big, and TCP heeds that.
            Err(error) => return (error.raw_os_error() == Some(libc::EMSGSIZE)).then_some(true),
        }
    }
    (small_answers == TRIES).then_some(false)
}
