//! Gives each listener a proxy port, and never one to which conntrack may still send another Service's flows.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::ops::RangeInclusive;

use crate::intercept::ProxyPort;
use crate::model::{Family, FrontendKind, Protocol, RedirectMatch, Role};
use crate::services::ListenerPlan;
use crate::sys::ReservedPorts;

/// Above the ephemeral ports, where nothing else is likely to be.
const PREFERRED: RangeInclusive<u16> = 61_000..=65_535;
/// Taken from the top when those run out. Each then is one source port less for outgoing connections.
const OVERFLOW: RangeInclusive<u16> = 32_768..=60_999;

/// Each has its own port numbers.
type Space = (Family, Protocol);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "no proxy port is free; widen --proxy-port-range, or reserve less of it in net.ipv4.ip_local_reserved_ports"
    )]
    Exhausted,
    #[error("cannot open a listener: {0}")]
    Bind(io::Error),
}

pub struct ProxyPorts {
    preferred: RangeInclusive<u16>,
    may_overflow: bool,
    reserved: ReservedPorts,
    /// How many of the ports that we could give out are not reserved.
    capacity: usize,
    used: HashMap<Space, HashSet<u16>>,
    /// Those in which a search has found nothing. It is not repeated for each of thousands of waiting listeners.
    exhausted: HashSet<Space>,
    /// With the batch that gave each up.
    resting: HashMap<ProxyPort, u64>,
    /// Going round makes a freed port the last to be used again.
    cursors: HashMap<Space, u16>,
    /// The rules that an earlier process left, and how many captures lead to each of their ports.
    earlier: BTreeMap<RedirectMatch, u16>,
    earlier_counts: HashMap<ProxyPort, usize>,
}

impl ProxyPorts {
    pub fn new(
        range: Option<RangeInclusive<u16>>,
        earlier: BTreeMap<RedirectMatch, u16>,
        translated: BTreeSet<ProxyPort>,
    ) -> Self {
        let mut earlier_counts = HashMap::new();
        earlier
            .iter()
            .for_each(|(redirect, port)| *earlier_counts.entry(ProxyPort::of(redirect, *port)).or_default() += 1);
        let mut ports = Self {
            may_overflow: range.is_none(),
            reserved: ReservedPorts::default(),
            capacity: 0,
            preferred: range.unwrap_or(PREFERRED),
            used: HashMap::new(),
            exhausted: HashSet::new(),
            resting: earlier_counts.keys().copied().chain(translated).map(|port| (port, 0)).collect(),
            cursors: HashMap::new(),
            earlier,
            earlier_counts,
        };
        ports.capacity = ports.count_unreserved();
        ports
    }

    /// Keeps new listeners off these ports. If they have changed, returns those that listeners have already.
    pub fn set_reserved(&mut self, mut reserved: ReservedPorts) -> BTreeSet<u16> {
        // A range that was given to us and is reserved as a whole is reserved for us, to keep source ports out of it.
        if !self.may_overflow && reserved.count_in(&self.preferred) == self.preferred.len() {
            reserved = ReservedPorts::default();
        }
        if reserved == self.reserved {
            return BTreeSet::new();
        }
        self.reserved = reserved;
        self.capacity = self.count_unreserved();
        self.search_again();
        self.used.values().flatten().copied().filter(|port| self.reserved.contains(*port)).collect()
    }

    fn count_unreserved(&self) -> usize {
        let unreserved = |range: &RangeInclusive<u16>| range.len() - self.reserved.count_in(range);
        unreserved(&self.preferred) + if self.may_overflow { unreserved(&OVERFLOW) } else { 0 }
    }

    /// Calls `bind` with one port after another until it has one that no other program holds.
    pub fn take<T>(
        &mut self,
        plan: &ListenerPlan,
        mut bind: impl FnMut(u16) -> io::Result<T>,
    ) -> Result<(u16, T), Error> {
        let Some((_, first)) = plan.redirects.first() else { return Err(Error::Exhausted) };
        let space = (first.family(), first.protocol);
        let rested = self.search_order(space).filter(|port| !self.resting.contains_key(&ProxyPort::of(first, *port)));
        let is_unused = |port: &u16| !self.used.get(&space).is_some_and(|used| used.contains(port));
        let is_held = |error: &io::Error| matches!(error.kind(), ErrorKind::AddrInUse | ErrorKind::PermissionDenied);
        let candidates = self.earlier_port(plan).into_iter().chain(rested).filter(is_unused);
        let candidates = candidates.filter(|port| !self.reserved.contains(*port));
        let found = candidates.map(|port| (port, bind(port))).find(|(_, bound)| !bound.as_ref().is_err_and(is_held));
        let Some((port, socket)) = found else {
            self.exhausted.insert(space);
            return Err(Error::Exhausted);
        };
        let socket = socket.map_err(Error::Bind)?;
        self.cursors.insert(space, port);
        self.mark_used(ProxyPort::of(first, port));
        Ok((port, socket))
    }

    fn search_order(&self, space: Space) -> impl Iterator<Item = u16> + use<> {
        let (start, end) = (*self.preferred.start(), *self.preferred.end());
        let cursor = self.cursors.get(&space).copied().unwrap_or(start);
        let down_from = |top: u16| self.may_overflow.then_some(*OVERFLOW.start()..=top).into_iter().flatten().rev();
        // While overflowing, go on from the cursor, or each new listener would walk past all the others.
        let resumed = down_from(if cursor < start { cursor } else { 0 });
        let round = (cursor.max(start)..=end).chain(start..cursor.max(start));
        let all = resumed.chain(round).chain(down_from(*OVERFLOW.end()));
        all.take(if self.exhausted.contains(&space) { 0 } else { usize::MAX })
    }

    /// Other programs may have given up ports since a search last failed.
    pub fn search_again(&mut self) {
        self.exhausted.clear();
    }

    /// How many ports none of our listeners has.
    pub fn free(&self, family: Family, protocol: Protocol) -> usize {
        self.capacity.saturating_sub(self.used.get(&(family, protocol)).map_or(0, HashSet::len))
    }

    /// The port that this listener had before a restart. A cluster IP identifies its Service; other frontends can move
    /// between Services, so they claim a port only if they were all that led to it.
    fn earlier_port(&self, plan: &ListenerPlan) -> Option<u16> {
        let (_, first) = plan.redirects.first()?;
        let port = *self.earlier.get(first)?;
        let own = plan.redirects.iter().filter(|(_, redirect)| self.earlier.get(redirect) == Some(&port)).count();
        let is_cluster_ip = plan.role == Role::Main && plan.redirects[0].0 == FrontendKind::ClusterIp;
        let allowed = self.preferred.contains(&port) || (self.may_overflow && OVERFLOW.contains(&port));
        (allowed && (is_cluster_ip || self.earlier_counts.get(&ProxyPort::of(first, port)) == Some(&own)))
            .then_some(port)
    }

    pub fn is_earlier(&self, port: &ProxyPort) -> bool {
        self.earlier_counts.contains_key(port)
    }

    pub fn mark_used(&mut self, port: ProxyPort) {
        self.resting.remove(&port);
        self.used.entry((port.family, port.protocol)).or_default().insert(port.port);
    }

    pub fn release(&mut self, port: ProxyPort, sequence: u64) {
        self.used.entry((port.family, port.protocol)).or_default().remove(&port.port);
        self.resting.insert(port, sequence);
    }

    /// Frees the ports that were given up by batch `sequence`, unless they are `pinned`.
    pub fn swept(&mut self, sequence: u64, pinned: &BTreeSet<ProxyPort>) {
        self.resting.retain(|port, since| *since > sequence || pinned.contains(port));
        (self.earlier, self.earlier_counts) = Default::default();
        self.search_again();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{AcceptPolicy, Admission, EndpointScope};

    fn redirect(host: u8) -> RedirectMatch {
        RedirectMatch { protocol: Protocol::Udp, address: ([10, 96, 0, host], 53).into(), outside: false }
    }

    fn port(number: u16) -> ProxyPort {
        ProxyPort::of(&redirect(0), number)
    }

    fn take(ports: &mut ProxyPorts, host: u8) -> Option<u16> {
        let admission = Admission { accept_policy: AcceptPolicy::Open, scope: EndpointScope::Outside };
        let plan =
            ListenerPlan { role: Role::Main, admission, redirects: vec![(FrontendKind::ClusterIp, redirect(host))] };
        let bind = |port| if port == 103 { Err(io::ErrorKind::AddrInUse.into()) } else { Ok(()) };
        ports.take(&plan, bind).ok().map(|(port, ())| port)
    }

    #[test]
    fn a_restart_keeps_ports_and_avoids_those_of_other_flows() {
        let earlier = [(redirect(1), 100), (redirect(2), 101)].into();
        let mut ports = ProxyPorts::new(Some(100..=104), earlier, [port(102)].into());
        assert_eq!([3, 2, 4].map(|host| take(&mut ports, host)), [Some(104), Some(101), None]);
        ports.swept(1, &[port(102)].into());
        assert_eq!([4, 5].map(|host| take(&mut ports, host)), [Some(100), None]);
    }

    #[test]
    fn a_freed_port_rests_until_its_flows_are_gone() {
        let mut ports = ProxyPorts::new(Some(100..=100), BTreeMap::new(), BTreeSet::new());
        assert_eq!(take(&mut ports, 1), Some(100));
        ports.release(port(100), 7);
        ports.swept(6, &BTreeSet::new());
        assert_eq!(take(&mut ports, 2), None);
        ports.swept(7, &BTreeSet::new());
        assert_eq!(take(&mut ports, 2), Some(100));
    }

    #[test]
    fn a_reserved_port_is_neither_inherited_nor_given_out() {
        let mut ports = ProxyPorts::new(Some(100..=105), [(redirect(1), 100)].into(), BTreeSet::new());
        assert!(ports.set_reserved(ReservedPorts::parse("90-101,104")).is_empty());
        assert_eq!(ports.free(Family::V4, Protocol::Udp), 3);
        assert_eq!([1, 2, 3].map(|host| take(&mut ports, host)), [Some(102), Some(105), None]);
        assert_eq!(ports.set_reserved(ReservedPorts::parse("100-102")), [102].into());
        assert_eq!(take(&mut ports, 3), Some(104));
    }

    #[test]
    fn a_given_range_that_is_reserved_as_a_whole_is_ours() {
        let mut ports = ProxyPorts::new(Some(100..=101), BTreeMap::new(), BTreeSet::new());
        ports.set_reserved(ReservedPorts::parse("100-101"));
        assert_eq!(take(&mut ports, 1), Some(100));

        let mut ports = ProxyPorts::new(None, BTreeMap::new(), BTreeSet::new());
        ports.set_reserved(ReservedPorts::parse("60999-65535"));
        assert_eq!(take(&mut ports, 1), Some(60_998));
    }

    #[test]
    fn the_default_range_overflows_downward() {
        let mut ports = ProxyPorts::new(None, BTreeMap::new(), BTreeSet::new());
        assert!(PREFERRED.clone().all(|expected| take(&mut ports, 1) == Some(expected)));
        assert_eq!([1, 1].map(|host| take(&mut ports, host)), [Some(60_999), Some(60_998)]);
    }
}
