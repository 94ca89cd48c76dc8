//! The sets of one family that the watch thread writes, and those that it reads.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{io, mem};

use super::pace::Pace;
use crate::intercept::names::TABLE;
use crate::intercept::nftables::PROXY_PORTS;
use crate::intercept::nftables::beside_layout::{self as layout, ANSWERED_TIMEOUT, Gate, WAITING_TIMEOUT, key_of};
use crate::model::{Clients, FallbackCause, FallbackChanges, Family, FrontendKey, Hold, Protocol, Traffic};
use crate::sys::netlink::Netlink;
use crate::sys::netlink::conntrack::Flow;
use crate::sys::netlink::nftables::{self, Destination, Element, ElementKey, Lifetime, Table, Transaction};

/// How long a flooded frontend is not watched.
const MUTE_DURATION: Duration = Duration::from_secs(10);
/// A flood that lasts is logged again only after this time.
const FLOOD_LOG_PERIOD: Duration = Duration::from_secs(600);

pub struct Sets {
    family: Family,
    netlink: Netlink,
    watched: BTreeSet<FrontendKey>,
    /// The watched frontends that are left out of the kernel's set, each until a time.
    muted: BTreeMap<FrontendKey, Instant>,
    flood_logged_at: Option<Instant>,
    /// `waiting` is full of a flood's connections, and the next write empties it.
    is_flooded: bool,
    taken: BTreeMap<Traffic, Hold>,
    /// The elements that the kernel may not have as they are wanted.
    dirty_watched: BTreeSet<FrontendKey>,
    dirty_taken: BTreeSet<Traffic>,
    pace: Pace,
}

/// What a write has changed.
#[derive(Clone, Copy, Default)]
pub struct Written {
    pub changes_taken: bool,
    pub watches_more_udp: bool,
    pub gives_udp_back: bool,
}

impl Sets {
    pub fn open(family: Family) -> io::Result<Self> {
        Ok(Self {
            family,
            netlink: Netlink::netfilter()?,
            watched: BTreeSet::new(),
            muted: BTreeMap::new(),
            flood_logged_at: None,
            is_flooded: false,
            taken: BTreeMap::new(),
            dirty_watched: BTreeSet::new(),
            dirty_taken: BTreeSet::new(),
            pace: Pace::default(),
        })
    }

    /// Ignores the changes of the other family.
    pub fn apply(&mut self, changes: &FallbackChanges) {
        for (&frontend, &is_watched) in changes.watched.iter().filter(|(frontend, _)| frontend.family() == self.family)
        {
            self.dirty_watched.insert(frontend);
            if is_watched {
                self.watched.insert(frontend);
            } else {
                self.watched.remove(&frontend);
            }
        }
        for (&traffic, &hold) in changes.taken.iter().filter(|(traffic, _)| traffic.frontend.family() == self.family) {
            self.dirty_taken.insert(traffic);
            match hold {
                Some(hold) => self.taken.insert(traffic, hold),
                None => self.taken.remove(&traffic),
            };
        }
    }

    /// Whether the kernel watches anything, and has the fallbacks that are wanted.
    pub fn is_in_force(&self) -> bool {
        self.watches_any() && self.dirty_taken.is_empty()
    }

    pub fn watches_any(&self) -> bool {
        !self.watched.is_empty()
    }

    pub fn watched_frontend(&self, flow: Flow) -> Option<FrontendKey> {
        FrontendKey::candidates(flow.protocol, flow.dialled)
            .into_iter()
            .find(|frontend| self.watched.contains(frontend))
    }

    /// Whether the kernel would hand this flow to us, if it began now.
    pub fn takes(&self, flow: Flow) -> bool {
        let Some(frontend) = self.watched_frontend(flow) else { return false };
        [Clients::All, Clients::One(flow.client.ip())].into_iter().any(|clients| {
            let traffic = Traffic { frontend, clients };
            self.taken.contains_key(&traffic) && !self.dirty_taken.contains(&traffic)
        })
    }

    pub fn mute(&mut self, frontend: FrontendKey, now: Instant) {
        if self.flood_logged_at.is_none_or(|logged| now >= logged + FLOOD_LOG_PERIOD) {
            self.flood_logged_at = Some(now);
            tracing::warn!(
                "thousands of connections to {}/{} get no answer, so it is watched only every {MUTE_DURATION:?} while \
                 that lasts; `tcpdump` shows their senders",
                frontend.address,
                frontend.protocol
            );
        }
        self.muted.insert(frontend, now + MUTE_DURATION);
        self.dirty_watched.insert(frontend);
        self.is_flooded = true;
    }

    fn belongs_in_kernel(&self, frontend: &FrontendKey) -> bool {
        self.watched.contains(frontend) && !self.muted.contains_key(frontend)
    }

    fn read(&mut self, set: &str) -> io::Result<Vec<Element>> {
        nftables::elements(&mut self.netlink, &Table::new(self.family, TABLE), set)
    }

    fn read_gate(&mut self, gate: Gate) -> io::Result<Vec<(Traffic, Element)>> {
        let mut found = Vec::new();
        for set in gate.sets() {
            let elements = self.read(set.name())?.into_iter();
            found.extend(elements.filter_map(|element| Some((set.parse(&element, self.family)?, element))));
        }
        Ok(found)
    }

    pub fn read_watched(&mut self) -> io::Result<BTreeSet<FrontendKey>> {
        Ok(self.read_gate(Gate::Watched)?.into_iter().map(|(traffic, _)| traffic.frontend).collect())
    }

    /// An element that somebody has added without a timeout has no time left.
    pub fn read_taken(&mut self, now: Instant) -> io::Result<BTreeMap<Traffic, Hold>> {
        let mut taken = BTreeMap::new();
        for gate in [Gate::Taken, Gate::TakenClients] {
            for (traffic, element) in self.read_gate(gate)? {
                let until = element.remaining.and_then(|remaining| now.checked_add(remaining)).unwrap_or(now);
                let cause = FallbackCause::from_name(&element.comment);
                taken.insert(traffic, Hold { length: element.timeout.unwrap_or_default(), until, cause });
            }
        }
        Ok(taken)
    }

    /// Reads the sets back, so that the next write corrects whatever differs.
    pub fn compare(&mut self, now: Instant) -> io::Result<()> {
        let watched = self.read_watched()?;
        let differs = |frontend: &&FrontendKey| watched.contains(frontend) != self.belongs_in_kernel(frontend);
        self.dirty_watched = watched.union(&self.watched).filter(differs).copied().collect();

        let taken: BTreeSet<_> = self.read_taken(now)?.into_keys().collect();
        self.taken.retain(|_, hold| hold.until > now);
        self.dirty_taken.extend(taken.symmetric_difference(&self.taken.keys().copied().collect()));
        Ok(())
    }

    /// Takes one transaction, if there are changes. Those of Services are not paced, as they make kube-proxy write
    /// anyway.
    pub fn write(&mut self, now: Instant) -> io::Result<Written> {
        let unmuted = self.muted.extract_if(.., |_, until| now >= *until);
        self.dirty_watched.extend(unmuted.map(|(frontend, _)| frontend));
        if self.dirty_watched.is_empty() && (self.dirty_taken.is_empty() || !self.pace.admit(now)) {
            return Ok(Written::default());
        }
        let mut transaction = Transaction::new(Table::new(self.family, TABLE));
        self.write_watched(&mut transaction);
        self.write_taken(&mut transaction, now);
        if self.is_flooded {
            transaction.flush_set(layout::waiting(self.family).name);
        }
        transaction.commit(&mut self.netlink)?;
        self.is_flooded = false;
        let (watched, taken) = (mem::take(&mut self.dirty_watched), mem::take(&mut self.dirty_taken));
        let is_udp = |frontend: FrontendKey| frontend.protocol == Protocol::Udp;
        Ok(Written {
            changes_taken: !taken.is_empty(),
            watches_more_udp: watched.iter().any(|frontend| is_udp(*frontend) && self.belongs_in_kernel(frontend)),
            gives_udp_back: taken.iter().any(|traffic| is_udp(traffic.frontend) && !self.taken.contains_key(traffic)),
        })
    }

    fn write_watched(&self, transaction: &mut Transaction) {
        for set in Gate::Watched.sets() {
            let (mut added, mut deleted) = (Vec::new(), Vec::new());
            for frontend in self.dirty_watched.iter().filter(|frontend| Gate::Watched.set_for(**frontend) == set) {
                let key = key_of(*frontend, Clients::All);
                if self.belongs_in_kernel(frontend) {
                    added.push((key, None));
                } else {
                    deleted.push(key);
                }
            }
            transaction.discard_elements(set.name(), &deleted);
            transaction.add_elements(set.name(), &added);
        }
    }

    /// An element's timeout and comment change only if it is deleted and added again. Packets see neither step alone.
    fn write_taken(&self, transaction: &mut Transaction, now: Instant) {
        for set in [Gate::Taken, Gate::TakenClients].into_iter().flat_map(Gate::sets) {
            let (mut added, mut deleted) = (Vec::new(), Vec::new());
            let is_in_set = |traffic: &&Traffic| Gate::for_taken(traffic.clients).set_for(traffic.frontend) == set;
            for traffic in self.dirty_taken.iter().filter(is_in_set) {
                let key = key_of(traffic.frontend, traffic.clients);
                deleted.push(key);
                let Some(hold) = self.taken.get(traffic) else { continue };
                let remaining = hold.until.saturating_duration_since(now).min(hold.length);
                if remaining.as_millis() > 0 {
                    added.push((
                        key,
                        Lifetime { timeout: hold.length, remaining },
                        hold.cause.map(FallbackCause::name),
                    ));
                }
            }
            transaction.discard_elements(set.name(), &deleted);
            transaction.add_timed_elements(set.name(), &added);
        }
    }

    /// The connections that have had no answer yet, each with its age.
    pub fn read_waiting(&mut self) -> io::Result<Vec<(Flow, Duration)>> {
        let family = self.family;
        let parse = |element: &Element| {
            let ElementKey { client, client_port, destination } =
                ElementKey::parse_with_client_port(&element.key, family)?;
            let dialled = SocketAddr::new(destination.address?, destination.port);
            let flow = Flow { protocol: destination.protocol, client: SocketAddr::new(client?, client_port?), dialled };
            let remaining = element.remaining.filter(|remaining| *remaining > ANSWERED_TIMEOUT)?;
            Some((flow, WAITING_TIMEOUT.saturating_sub(remaining)))
        };
        Ok(self.read(layout::waiting(family).name)?.iter().filter_map(parse).collect())
    }

    pub fn read_udp_proxy_ports(&mut self) -> io::Result<BTreeSet<u16>> {
        let elements = self.read(PROXY_PORTS.name)?;
        let ports = elements.iter().filter_map(|element| Destination::parse(&element.key));
        Ok(ports.filter(|port| port.protocol == Protocol::Udp).map(|port| port.port).collect())
    }

    /// The addresses from which a UDP answer has lately come, but for those that are watched already.
    pub fn read_answering(&mut self) -> io::Result<Vec<FrontendKey>> {
        let elements = self.read(layout::answering(self.family).name)?;
        let senders = elements.iter().filter_map(|element| Destination::parse(&element.key));
        let frontends = senders.map(|sender| layout::frontend_of(sender, self.family));
        Ok(frontends.filter(|frontend| !self.watched.contains(frontend)).collect())
    }
}
