//! Closes the listeners that hold more than listeners may, as after an upgrade or when another Service has come.
//!
//! The TCP connections of a closed listener go on, and its UDP flows end. So the least used listeners go first.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::mem;

use super::{Listeners, PortListeners};
use crate::listeners::batch::ProxyPort;
use crate::listeners::life_cycle::{BoundTo, Event, RulesStatus, State};
use crate::listeners::mode::ListenMode;
use crate::listeners::quotas::{Count, SMALL};
use crate::listeners::sockets::{Activity, Sockets};
use crate::model::{FrontendKind, ListenerId, PortKey, Protocol, Role};

/// A listener that moves refuses clients until its new rule is written, and a small batch is written sooner.
const MAX_MOVES: usize = 1024;

/// How well a Service port's claim to a source port stands. The least is the best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Claim {
    SmallAndOpen,
    Small,
    Busy,
    /// Its Service wants this many listeners.
    Large(usize),
}

impl PortListeners {
    fn open(&self) -> impl Iterator<Item = (Role, BoundTo)> {
        self.states.iter().filter_map(|(role, state)| match state {
            State::Open(bound_to, _) => Some((*role, *bound_to)),
            State::Closed | State::Failed(_) => None,
        })
    }

    fn cluster_ip_roles(&self) -> Vec<Role> {
        let cluster_ips = self.service_port.frontends.iter().filter(|one| one.kind == FrontendKind::ClusterIp);
        cluster_ips.map(|frontend| Role::Bound(frontend.address)).chain([Role::Main]).collect()
    }
}

/// Each method adds to `evicted` the Service ports that it has closed a listener of. The caller must serve those again.
impl Listeners {
    pub(super) fn evict_beyond_quotas(&mut self, sockets: &mut impl Sockets, evicted: &mut HashSet<PortKey>) {
        let services = self.opener.quotas.exceeded();
        if services.is_empty() {
            return;
        }
        let mut candidates = Vec::new();
        for (key, port) in self.ports.iter().filter(|(key, _)| services.contains(&key.service)) {
            let activity = sockets.activity(key);
            let cluster_ip_roles = port.cluster_ip_roles();
            for (role, bound_to) in port.open() {
                let is_on_proxy_port = matches!(bound_to, BoundTo::ProxyPort(_));
                let is_well_placed = !is_on_proxy_port || self.opener.proxy_ports.is_in_pool(bound_to.port());
                let worth = (activity, cluster_ip_roles.contains(&role), is_well_placed);
                let id = ListenerId { port: key.clone(), role };
                candidates.push((worth, Reverse((port.service_port.port, id)), is_on_proxy_port));
            }
        }
        candidates.sort_unstable();
        for (_, Reverse((_, id)), is_on_proxy_port) in candidates {
            if self.opener.quotas.is_exceeded(&id.port, Count::one(is_on_proxy_port)) {
                self.evict(sockets, id, evicted);
            }
        }
    }

    /// In `direct` the Services choose the listeners' ports. If they want too many source ports, this bars some.
    pub(super) fn bar_source_ports(&mut self, sockets: &mut impl Sockets, evicted: &mut HashSet<PortKey>) {
        let mut barred = HashSet::new();
        for protocol in Protocol::ALL {
            let mut claims = self.claims_to_source_ports(sockets, protocol);
            // The other family may be in a mode with proxy ports.
            let source_ports = self.opener.source_ports();
            let proxy_ports = self.opener.proxy_ports.used_among(source_ports, protocol);
            claims.retain(|number, _| !proxy_ports.contains(number));
            let mut ranked: Vec<_> = claims.into_iter().map(|(number, claim)| (claim, number)).collect();
            ranked.sort_unstable();
            let beyond_limit = ranked.into_iter().skip(source_ports.listener_limit().saturating_sub(proxy_ports.len()));
            barred.extend(beyond_limit.map(|(_, number)| (protocol, number)));
        }
        let mut ids = Vec::new();
        for (key, port) in self.ports.iter().filter(|_| !barred.is_empty()) {
            for (role, bound_to) in port.open() {
                if matches!(bound_to, BoundTo::Frontend(number) if barred.contains(&(key.protocol, number))) {
                    ids.push(ListenerId { port: key.clone(), role });
                }
            }
        }
        self.opener.barred = barred;
        for id in ids.into_iter().rev() {
            self.evict(sockets, id, evicted);
        }
    }

    /// Returns whether the number of source ports that proxy ports take from frontends has changed since the last call.
    pub(super) fn recount_borrowed_ports(&mut self) -> bool {
        if self.families.values().all(|support| support.listen_mode == ListenMode::ProxyPort) {
            return false;
        }
        let count = |protocol| self.opener.proxy_ports.used_among(self.opener.source_ports(), protocol).len();
        let counts = Protocol::ALL.map(count);
        mem::replace(&mut self.borrowed_ports, counts) != counts
    }

    /// Returns the best claim to each source port. Any number of listeners on one port take only that port.
    fn claims_to_source_ports(&self, sockets: &impl Sockets, protocol: Protocol) -> HashMap<u16, Claim> {
        let mut claims = HashMap::new();
        for (key, port) in &self.ports {
            if key.protocol != protocol || !self.wants_source_port(port) {
                continue;
            }
            let size = self.opener.quotas.wanted_by(&key.service);
            let claim = match (size <= SMALL, port.open().next().is_some()) {
                (true, true) => Claim::SmallAndOpen,
                (true, false) => Claim::Small,
                (false, true) if sockets.activity(key) == Activity::Busy => Claim::Busy,
                (false, _) => Claim::Large(size),
            };
            let numbers = port.service_port.frontends.iter().map(|frontend| frontend.address.port());
            for number in numbers.filter(|number| self.opener.source_ports().contains(*number)) {
                let best = claims.entry(number).or_insert(claim);
                *best = claim.min(*best);
            }
        }
        claims
    }

    pub(super) fn wants_source_port(&self, port: &PortListeners) -> bool {
        let support = self.families.get(&port.service_port.key.family);
        let mut numbers = port.service_port.frontends.iter().map(|frontend| frontend.address.port());
        port.wanted.listeners > 0
            && support.is_some_and(|support| support.listen_mode != ListenMode::ProxyPort)
            && numbers.any(|number| self.opener.source_ports().contains(number))
    }

    /// Closes listeners that are on too many source ports or on a health check's port, so that they get other proxy
    /// ports. Those that have had a client stay, as the next one might be refused.
    pub(super) fn move_out_of_the_way(&mut self, sockets: &mut impl Sockets, evicted: &mut HashSet<PortKey>) {
        let mut movable = self.opener.proxy_ports.movable(self.opener.source_ports());
        if movable.is_empty() {
            return;
        }
        let mut ids = Vec::new();
        for (key, port) in &self.ports {
            let has_current_rules =
                matches!(self.rules[&key.family], RulesStatus::InForce(batch) if batch.next() == self.batch.id);
            if !has_current_rules || sockets.activity(key) != Activity::Unused {
                continue;
            }
            for (role, bound_to) in port.open() {
                if let BoundTo::ProxyPort(port) = bound_to
                    && ids.len() < MAX_MOVES
                    && movable.take(ProxyPort { family: key.family, protocol: key.protocol, port })
                {
                    ids.push(ListenerId { port: key.clone(), role });
                }
            }
        }
        if !ids.is_empty() {
            tracing::info!("moving {} unused listeners off ephemeral ports or health-check node ports", ids.len());
        }
        for id in ids {
            self.evict(sockets, id, evicted);
        }
    }

    fn evict(&mut self, sockets: &mut impl Sockets, id: ListenerId, evicted: &mut HashSet<PortKey>) {
        self.drive(sockets, &id, Event::Evicted, None);
        evicted.insert(id.port);
    }
}
