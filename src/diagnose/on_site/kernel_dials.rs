//! Dials a Service port through kube-proxy's rules, and asks conntrack where each dial went.

use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{join, join_all};
use tokio::time::timeout;

use super::addresses::{self, Dialled};
use super::vantage::Vantage;
use crate::admin::control::report::{Dial, EndpointReport, PortReport};
use crate::diagnose::dial::{self, DIAL_TIMEOUT};
use crate::model::{KernelPath, Protocol};
use crate::sys;
use crate::sys::netlink::conntrack::{ConntrackEntry, Flow};
use crate::sys::netlink::{Netlink, route};

/// So many of a port's endpoints are dialled directly, those in use first.
const MAX_ENDPOINTS: usize = 32;
/// kube-proxy chooses at random, so an address is dialled in rounds until every endpoint has been chosen. With ten
/// endpoints, all rounds miss one of them once in a million runs.
const MAX_ROUNDS: usize = 12;
const MAX_DIALS_IN_A_ROUND: usize = 16;
/// A packet that the node drops leaves no entry in conntrack, so the next one may go to another endpoint, and hide the
/// failure. This is when conntrack is asked about the first, which is sent again after a second.
const FIRST_LOOK: Duration = Duration::from_millis(300);
/// A host that is up refuses this port, which is "discard", at once.
const GATEWAY_PORT: u16 = 9;
const GATEWAY_TIMEOUT: Duration = Duration::from_millis(1500);

/// One dial of a Service's address.
pub struct Attempt {
    pub dial: Dial,
    /// Conntrack has no entry for a connection that was dropped on the node, or refused.
    pub entry: Option<ConntrackEntry>,
}

impl Attempt {
    pub fn endpoint(&self) -> Option<SocketAddr> {
        self.entry.filter(ConntrackEntry::is_translated).map(|entry| entry.reached)
    }

    /// How far it got, if it has failed.
    pub fn path(&self) -> KernelPath {
        match self.entry {
            _ if self.dial == Dial::Delayed => KernelPath::Dropped,
            None => KernelPath::Dropped,
            Some(entry) if !entry.is_translated() => KernelPath::Untranslated,
            Some(entry) if entry.has_seen_reply => KernelPath::AnswerDropped { endpoint: entry.reached },
            Some(entry) => {
                KernelPath::Sent { endpoint: entry.reached, is_masqueraded: entry.shown_as.ip() != entry.client.ip() }
            }
        }
    }
}

pub struct Sample {
    pub dialled: Dialled,
    pub attempts: Vec<Attempt>,
}

pub struct Observed {
    pub samples: Vec<Sample>,
    /// The endpoints that the node can't reach, nor the next hop towards them.
    pub cut_off: Vec<SocketAddr>,
}

impl Observed {
    pub fn has_doubts(&self) -> bool {
        self.samples.iter().flat_map(|sample| &sample.attempts).any(|attempt| !attempt.dial.is_answered())
    }
}

/// A running proxy has dialled the endpoints from the node already.
pub async fn observe(port: &mut PortReport, vantage: &Vantage, has_proxy: bool) -> Observed {
    let probe = Probe { protocol: port.protocol, datagram: dial::datagram_for(port.port) };
    let mut samples = Vec::new();
    for dialled in addresses::to_dial(port, vantage) {
        let used: Vec<_> = port.used_by(&port.frontends[dialled.frontend]).collect();
        // The proxy would take a client whose datagram gets no answer.
        if has_proxy && used.iter().any(|endpoint| endpoint.dial == Dial::Silent) {
            continue;
        }
        // Under affinity, every dial goes where the first did.
        let wanted = if port.affinity_seconds.is_some() { 1 } else { used.len() };
        samples.push(probe.sample(vantage, dialled, wanted));
    }
    let pod = Some(vantage).filter(|vantage| vantage.pod_ip(port.family).is_some());
    let mut endpoints: Vec<_> = port.endpoints.iter_mut().collect();
    let mut unused: Vec<_> = endpoints.extract_if(.., |endpoint| endpoint.used_for.is_empty()).collect();
    endpoints.append(&mut unused);
    let direct = endpoints.into_iter().take(MAX_ENDPOINTS).map(|endpoint| probe.directly(endpoint, pod, has_proxy));
    let (samples, cut_off) = join(join_all(samples), join_all(direct)).await;
    Observed { samples, cut_off: cut_off.into_iter().flatten().collect() }
}

#[derive(Clone, Copy)]
struct Probe {
    protocol: Protocol,
    datagram: &'static [u8],
}

impl Probe {
    /// Stops once `wanted` endpoints have been chosen, or a dial has had no answer.
    async fn sample(self, vantage: &Vantage, dialled: Dialled, wanted: usize) -> Sample {
        let mut attempts = Vec::new();
        let mut chosen = Vec::new();
        let size = if wanted == 1 { 1 } else { (2 * wanted).min(MAX_DIALS_IN_A_ROUND) };
        for _ in 0..MAX_ROUNDS {
            let round = join_all((0..size).map(|_| self.attempt(vantage, dialled.address))).await;
            for endpoint in round.iter().filter_map(Attempt::endpoint) {
                if !chosen.contains(&endpoint) {
                    chosen.push(endpoint);
                }
            }
            // Conntrack does not see what a proxy in eBPF or a mesh's sidecar chooses.
            let is_over =
                chosen.is_empty() || chosen.len() >= wanted || round.iter().any(|one| !one.dial.is_answered());
            attempts.extend(round);
            if is_over {
                break;
            }
        }
        Sample { dialled, attempts }
    }

    async fn attempt(self, vantage: &Vantage, address: SocketAddr) -> Attempt {
        let socket = match vantage.connect(self.protocol, address) {
            Ok(socket) => socket,
            Err(error) => return Attempt { dial: dial::failed(&error), entry: None },
        };
        let client = sys::local_address(&socket);
        let look_up = || {
            let flow = Flow { protocol: self.protocol, client: client?, dialled: address };
            Some(flow.look_up(&mut Netlink::netfilter().ok()?).ok()??.entry)
        };
        let mut answer = pin!(dial::await_answer(socket, self.protocol, self.datagram, DIAL_TIMEOUT));
        if let Ok(dial) = timeout(FIRST_LOOK, &mut answer).await {
            return Attempt { dial, entry: look_up() };
        }
        let first_entry = look_up();
        let (dial, last_entry) = (answer.await, look_up());
        match (first_entry, last_entry) {
            (None, Some(_)) if dial.is_answered() => Attempt { dial: Dial::Delayed, entry: last_entry },
            _ => Attempt { dial, entry: last_entry.or(first_entry) },
        }
    }

    /// Returns the endpoint's address if it is cut off.
    async fn directly(
        self,
        endpoint: &mut EndpointReport,
        pod: Option<&Vantage>,
        has_proxy: bool,
    ) -> Option<SocketAddr> {
        let address = endpoint.address;
        let from_node =
            async { if has_proxy { None } else { Some(self.dial(&Vantage::Node, address, DIAL_TIMEOUT).await) } };
        let from_pod = async { Some(self.dial(pod?, address, DIAL_TIMEOUT).await) };
        let (from_node, from_pod) = join(from_node, from_pod).await;
        endpoint.dial = from_node.unwrap_or(endpoint.dial.clone());
        endpoint.client_dial = from_pod;
        let may_be_cut_off =
            matches!(endpoint.dial, Dial::Timeout | Dial::NoRoute) && !endpoint.local && !endpoint.external;
        (may_be_cut_off && is_cut_off(address.ip()).await).then_some(address)
    }

    async fn dial(self, vantage: &Vantage, address: SocketAddr, limit: Duration) -> Dial {
        match vantage.connect(self.protocol, address) {
            Ok(socket) => dial::await_answer(socket, self.protocol, self.datagram, limit).await,
            Err(error) => dial::failed(&error),
        }
    }
}

/// The next hop to another node's pods is that node, or its end of a tunnel.
async fn is_cut_off(endpoint: IpAddr) -> bool {
    let Ok(hop) = Netlink::route().and_then(|mut netlink| route::next_hop(&mut netlink, endpoint)) else { return true };
    let Some(gateway) = hop.gateway else { return false };
    let probe = Probe { protocol: Protocol::Tcp, datagram: &[] };
    matches!(
        probe.dial(&Vantage::Node, (gateway, GATEWAY_PORT).into(), GATEWAY_TIMEOUT).await,
        Dial::Timeout | Dial::NoRoute
    )
}
