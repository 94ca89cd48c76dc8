//! Gives each listener a proxy port, and never one to which conntrack may still send another Service's flows.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io;
use std::ops::RangeInclusive;

use crate::intercept::ProxyPort;
use crate::model::{Capture, Family, Protocol, Role};
use crate::routing::ListenerPlan;

/// Above the ephemeral ports, where nothing else is likely to be.
const PREFERRED: RangeInclusive<u16> = 61_000..=65_535;
/// Taken from the top when those run out. Each then is one source port less for outgoing connections.
const OVERFLOW: RangeInclusive<u16> = 32_768..=60_999;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no proxy port is free; widen --proxy-port-range")]
    Exhausted,
    #[error("cannot open a listener: {0}")]
    Bind(io::Error),
}

pub struct ProxyPorts {
    preferred: RangeInclusive<u16>,
    may_overflow: bool,
    used: HashSet<ProxyPort>,
    /// With the batch that gave each up.
    resting: HashMap<ProxyPort, u64>,
    /// Going round makes a freed port the last to be used again.
    cursors: HashMap<(Family, Protocol), u16>,
    /// The rules that an earlier process left, and how many captures lead to each of their ports.
    earlier: BTreeMap<Capture, u16>,
    earlier_counts: HashMap<ProxyPort, usize>,
}

impl ProxyPorts {
    pub fn new(
        range: Option<RangeInclusive<u16>>,
        earlier: BTreeMap<Capture, u16>,
        translated: BTreeSet<ProxyPort>,
    ) -> Self {
        let mut earlier_counts = HashMap::new();
        earlier
            .iter()
            .for_each(|(capture, port)| *earlier_counts.entry(ProxyPort::of(capture, *port)).or_default() += 1);
        Self {
            may_overflow: range.is_none(),
            preferred: range.unwrap_or(PREFERRED),
            used: HashSet::new(),
            resting: earlier_counts.keys().copied().chain(translated).map(|port| (port, 0)).collect(),
            cursors: HashMap::new(),
            earlier,
            earlier_counts,
        }
    }

    /// Calls `bind` with one port after another until it has one that no other program holds.
    pub fn take<T>(
        &mut self,
        plan: &ListenerPlan,
        mut bind: impl FnMut(u16) -> io::Result<T>,
    ) -> Result<(u16, T), Error> {
        let Some((_, first)) = plan.captures.first() else { return Err(Error::Exhausted) };
        let (kind, of) = ((first.family(), first.protocol), |port| ProxyPort::of(first, port));
        let (start, end) = (*self.preferred.start(), *self.preferred.end());
        let cursor = self.cursors.get(&kind).copied().unwrap_or(start);
        let below =
            self.may_overflow.then_some(*OVERFLOW.start()..=cursor.min(*OVERFLOW.end())).into_iter().flatten().rev();
        let round = (cursor.max(start)..=end).chain(start..cursor.max(start));
        let overflow = self.may_overflow.then_some(OVERFLOW).into_iter().flatten().rev();
        // While overflowing, go on from the cursor, or each new listener would walk past all the others.
        let fresh = below.filter(|_| cursor < start).chain(round).chain(overflow);
        let fresh = fresh.filter(|port| !self.resting.contains_key(&of(*port)));
        let mut found = None;
        for port in self.earlier_port(plan).into_iter().chain(fresh).filter(|port| !self.used.contains(&of(*port))) {
            match bind(port) {
                Ok(socket) => found = Some((port, socket)),
                Err(error) if matches!(error.kind(), io::ErrorKind::AddrInUse | io::ErrorKind::PermissionDenied) => {
                    continue;
                }
                Err(error) => return Err(Error::Bind(error)),
            }
            break;
        }
        let (port, socket) = found.ok_or(Error::Exhausted)?;
        self.cursors.insert(kind, port);
        self.mark_used(of(port));
        Ok((port, socket))
    }

    /// The port that this listener had before a restart. A cluster IP identifies its Service; other frontends can move
    /// between Services, so they claim a port only if they were all that led to it.
    fn earlier_port(&self, plan: &ListenerPlan) -> Option<u16> {
        let (_, first) = plan.captures.first()?;
        let port = *self.earlier.get(first)?;
        let own = plan.captures.iter().filter(|(_, capture)| self.earlier.get(capture) == Some(&port)).count();
        let is_cluster_ip = plan.role == Role::Main && plan.captures[0].0 == crate::model::FrontendKind::ClusterIp;
        let allowed = self.preferred.contains(&port) || (self.may_overflow && OVERFLOW.contains(&port));
        (allowed && (is_cluster_ip || self.earlier_counts.get(&ProxyPort::of(first, port)) == Some(&own)))
            .then_some(port)
    }

    pub fn is_earlier(&self, port: &ProxyPort) -> bool {
        self.earlier_counts.contains_key(port)
    }

    pub fn mark_used(&mut self, port: ProxyPort) {
        self.resting.remove(&port);
        self.used.insert(port);
    }

    pub fn release(&mut self, port: ProxyPort, sequence: u64) {
        self.used.remove(&port);
        self.resting.insert(port, sequence);
    }

    /// Frees the ports that were given up by batch `sequence`, unless they are `pinned`.
    pub fn swept(&mut self, sequence: u64, pinned: &BTreeSet<ProxyPort>) {
        self.resting.retain(|port, since| *since > sequence || pinned.contains(port));
        (self.earlier, self.earlier_counts) = Default::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Admission, FrontendKind, Gate, Selection};

    fn capture(host: u8) -> Capture {
        Capture { protocol: Protocol::Udp, address: ([10, 96, 0, host], 53).into(), outside: false }
    }

    fn port(number: u16) -> ProxyPort {
        ProxyPort::of(&capture(0), number)
    }

    fn take(ports: &mut ProxyPorts, host: u8) -> Option<u16> {
        let admission = Admission { gate: Gate::Open, selection: Selection::Outside };
        let plan =
            ListenerPlan { role: Role::Main, admission, captures: vec![(FrontendKind::ClusterIp, capture(host))] };
        let bind = |port| if port == 103 { Err(io::ErrorKind::AddrInUse.into()) } else { Ok(()) };
        ports.take(&plan, bind).ok().map(|(port, ())| port)
    }

    #[test]
    fn a_restart_keeps_ports_and_avoids_those_of_other_flows() {
        let earlier = [(capture(1), 100), (capture(2), 101)].into();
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
    fn the_default_range_overflows_downward() {
        let mut ports = ProxyPorts::new(None, BTreeMap::new(), BTreeSet::new());
        assert!(PREFERRED.clone().all(|expected| take(&mut ports, 1) == Some(expected)));
        assert_eq!([1, 1].map(|host| take(&mut ports, host)), [Some(60_999), Some(60_998)]);
    }
}
