//! Decides which traffic is taken from kube-proxy, and for how long. Failures and the time go in, and changes of the
//! kernel's sets come out.
//!
//! `record` is the life of one fallback, `port` holds those of one Service port, and `cause` guesses why the kernel
//! failed.

mod cause;
mod port;
mod record;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

pub use cause::{EndpointState, Evidence, Filters, HairpinMode, NodeSettings, is_remote_pod, likely_cause};
use port::Port;
pub use record::Outcome;

use crate::model::{
    Clients, Fallback, FallbackCause, FallbackChanges, Frontend, FrontendKey, Hold, KernelPath, PortKey, Protocol,
    RelayProgress, ServicePort, Traffic,
};

/// The limit on the pairs of clients and a frontend that are taken on a node. A Service port has at most eight clients
/// of its own, so it takes thousands of broken ports to get here. What is taken then stays, and nothing more is.
pub const MAX_TAKEN: usize = 65_536;

/// Why a failure has begun no trial.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NotTaken {
    /// The client is taken already, or our own dial has failed for it a moment ago.
    Known,
    Full,
}

/// The Service ports whose duty is `OnFailure`.
#[derive(Default)]
pub struct Fallbacks {
    ports: HashMap<PortKey, Port>,
    owners: HashMap<FrontendKey, PortKey>,
    /// The ports that have a record.
    busy: BTreeSet<PortKey>,
    /// The number of elements that the kernel's sets of taken traffic have.
    taken: usize,
    changes: FallbackChanges,
    /// The Service ports of the first update are not new to kube-proxy.
    has_had_an_update: bool,
}

impl Fallbacks {
    /// Follows Service ports that are new or have changed, and those that have gone or have another duty now.
    pub fn update(&mut self, changed: &[Arc<ServicePort>], removed: &[PortKey], now: Instant) {
        let appeared_at = mem::replace(&mut self.has_had_an_update, true).then_some(now);
        // Every frontend is given up first, as it may have moved between two of these ports.
        let mut kept = Vec::new();
        for key in removed {
            self.detach(key);
        }
        for service_port in changed {
            match self.ports.get_mut(&service_port.key) {
                Some(port) if port.service_port.frontends == service_port.frontends => port.update(service_port, now),
                _ => kept.push((service_port, self.detach(&service_port.key))),
            }
        }
        for (service_port, earlier) in kept {
            let mut port = earlier.unwrap_or_else(|| Port::new(service_port.clone(), appeared_at));
            port.update(service_port, now);
            self.attach(port);
        }
    }

    fn detach(&mut self, key: &PortKey) -> Option<Port> {
        let port = self.ports.remove(key)?;
        self.busy.remove(key);
        for frontend in port.frontends() {
            self.owners.remove(&frontend);
            if port.expects_answers() {
                self.changes.watched.insert(frontend, false);
            }
        }
        self.note_holds(&port, &port.holds(), &BTreeMap::new());
        Some(port)
    }

    fn attach(&mut self, mut port: Port) {
        let key = port.service_port.key.clone();
        for frontend in port.frontends() {
            self.owners.insert(frontend, key.clone());
            if port.expects_answers() {
                self.changes.watched.insert(frontend, true);
            }
        }
        if !self.has_room_for(&port, port.holds().len()) {
            port.forget_records();
        }
        self.note_holds(&port, &BTreeMap::new(), &port.holds());
        self.insert(port);
    }

    fn insert(&mut self, port: Port) {
        let key = port.service_port.key.clone();
        if port.has_records() {
            self.busy.insert(key.clone());
        } else {
            self.busy.remove(&key);
        }
        self.ports.insert(key, port);
    }

    fn has_room_for(&self, port: &Port, holds: usize) -> bool {
        self.taken + holds * port.service_port.frontends.len() <= MAX_TAKEN
    }

    fn note_holds(&mut self, port: &Port, before: &BTreeMap<Clients, Hold>, after: &BTreeMap<Clients, Hold>) {
        let frontends = port.service_port.frontends.len();
        self.taken = self.taken + after.len() * frontends - before.len() * frontends;
        for &clients in before.keys().chain(after.keys()) {
            let hold = after.get(&clients);
            if before.get(&clients) != hold {
                self.changes
                    .taken
                    .extend(port.frontends().map(|frontend| (Traffic { frontend, clients }, hold.copied())));
            }
        }
    }

    /// Changes a port's records, and notes what follows for the kernel.
    fn edit<T>(&mut self, key: &PortKey, change: impl FnOnce(&mut Port) -> T) -> Option<T> {
        let mut port = self.ports.remove(key)?;
        let before = port.holds();
        let result = change(&mut port);
        self.note_holds(&port, &before, &port.holds());
        self.insert(port);
        Some(result)
    }

    /// Takes on what an earlier process has taken, as far as its Service ports are still there.
    pub fn inherit(&mut self, taken: BTreeMap<Traffic, Hold>, now: Instant) {
        for (traffic, hold) in taken {
            if let Some(key) = self.owners.get(&traffic.frontend).cloned()
                && self.ports.get(&key).is_some_and(|port| self.has_room_for(port, 1))
            {
                self.edit(&key, |port| port.inherit(traffic.clients, hold, now));
            }
        }
    }

    /// Finds the Service port and its frontend that a client means by this address.
    pub fn find(&self, protocol: Protocol, dialled: SocketAddr) -> Option<(&Arc<ServicePort>, Frontend)> {
        FrontendKey::candidates(protocol, dialled).into_iter().find_map(|key| {
            let service_port = &self.ports.get(self.owners.get(&key)?)?.service_port;
            Some((service_port, *service_port.frontends.iter().find(|frontend| frontend.address == key.address)?))
        })
    }

    /// Takes note that a UDP port has answered, so that its silence means something from now on.
    pub fn note_answer(&mut self, key: &PortKey) {
        if let Some(port) = self.ports.get_mut(key)
            && !port.expects_answers()
        {
            port.has_answered = true;
            self.changes.watched.extend(port.frontends().map(|frontend| (frontend, true)));
        }
    }

    /// Whether a failure of this client would begin a trial.
    pub fn would_take(&self, key: &PortKey, client: IpAddr) -> bool {
        self.ports.get(key).is_some_and(|port| port.would_take(client))
    }

    /// Takes a client that has had no answer, or all clients, and returns which.
    pub fn take(&mut self, key: &PortKey, client: IpAddr, path: KernelPath, now: Instant) -> Result<Clients, NotTaken> {
        if self.ports.get(key).is_some_and(|port| !self.has_room_for(port, 1)) {
            return Err(NotTaken::Full);
        }
        self.edit(key, |port| port.take(client, path, now)).flatten().ok_or(NotTaken::Known)
    }

    pub fn set_cause(&mut self, key: &PortKey, clients: Clients, cause: FallbackCause) {
        self.edit(key, |port| port.set_cause(clients, cause));
    }

    /// Ends the trial that this client has begun, as the kernel was only slow.
    pub fn note_late_answer(&mut self, key: &PortKey, client: IpAddr, now: Instant) {
        self.edit(key, |port| port.note_late_answer(client, now));
    }

    /// Ends the port's trials that our relay has decided, and its fallbacks whose time is up.
    pub fn advance(
        &mut self,
        key: &PortKey,
        progress: impl Fn(Clients) -> RelayProgress,
        now: Instant,
    ) -> Vec<(Clients, Outcome)> {
        self.edit(key, |port| port.advance(progress, now)).unwrap_or_default()
    }

    pub fn take_changes(&mut self) -> FallbackChanges {
        mem::take(&mut self.changes)
    }

    /// The Service ports that have fallbacks, or have lately had any.
    pub fn busy_ports(&self) -> impl Iterator<Item = &Arc<ServicePort>> {
        self.busy.iter().filter_map(|key| self.ports.get(key)).map(|port| &port.service_port)
    }

    /// What is taken of a Service port at present. A fallback of all clients comes first.
    pub fn of_port(&self, key: &PortKey, now: Instant) -> Vec<Fallback> {
        let holds = self.ports.get(key).map(Port::holds).unwrap_or_default();
        let fallback = |(clients, hold): (Clients, Hold)| Fallback {
            clients,
            cause: hold.cause,
            remaining: hold.until.saturating_duration_since(now),
        };
        holds.into_iter().map(fallback).collect()
    }

    /// Whether silence counts as a failure. On a UDP port other than 53 it does only once an answer has been seen.
    pub fn expects_answers(&self, service_port: &ServicePort) -> bool {
        self.ports.get(&service_port.key).is_some_and(Port::expects_answers)
    }
}
