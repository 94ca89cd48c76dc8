//! Sockets and bytes: accept, balance, dial, relay.
//!
//! `Dataplane` is the control side. It owns the listeners and publishes endpoints; workers own all traffic.

mod budget;
mod dialer;
mod listener;
mod poll;
mod port;
mod tcp;
mod transfer;
mod udp;
mod worker;

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use socket2::Socket;

use budget::Share;
use dialer::Terrain;
pub use dialer::{Abilities, Probe};
use listener::Listener;
pub use listener::{Binding, bind};
pub use port::Port;
pub use tcp::{Break, Held};
pub use transfer::{ConnectionState, FlowState, Paused, SideState};
pub use udp::{ANSWER_TIMEOUT, SourcePort};
use worker::{Command, Shared};

use crate::model::{Admission, Host, ListenerId, ObjectName, PortKey, Protocol, Role, ServicePort};
use crate::stats::Registry;
use crate::sys;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub workers: usize,
    pub splice: bool,
    pub udp_idle_timeout: Duration,
    pub preserve_client_ip: bool,
}

struct Served {
    port: Arc<Port>,
    service_port: Arc<ServicePort>,
    /// Sorted by role. In `direct` a port has a listener for each of its addresses, which can be very many.
    listeners: Vec<Arc<Listener>>,
}

impl Served {
    /// Where the listener of this role is, or else where it belongs.
    fn position(&self, role: Role) -> Result<usize, usize> {
        self.listeners.binary_search_by_key(&role, |listener| listener.role)
    }
}

pub struct Dataplane {
    shared: Arc<Shared>,
    registry: Arc<Registry>,
    ports: HashMap<PortKey, Served>,
    shares: HashMap<(ObjectName, Protocol), Weak<Share>>,
}

impl Dataplane {
    pub fn start(options: Options, abilities: Abilities, registry: Arc<Registry>) -> io::Result<Self> {
        let shared = worker::start(options, Terrain::new(abilities))?;
        let dataplane = Self { shared, registry, ports: HashMap::new(), shares: HashMap::new() };
        dataplane.refresh_file_limit(0);
        dataplane.refresh_pipe_quota();
        Ok(dataplane)
    }

    /// Follows the limit, which can be changed from outside. `others` are the files of HTTP listeners.
    pub fn refresh_file_limit(&self, others: usize) {
        let limit = sys::process::file_limit();
        // For the API, rule updates, health checks and scrapes, which must go on when traffic has taken the rest.
        let reserve = (limit / 4).min(256) + 4 * self.shared.workers.len() + others;
        self.shared.files.set_capacity(limit.saturating_sub(reserve));
    }

    /// Follows the sysctls, which can be changed from outside.
    pub fn refresh_pipe_quota(&self) {
        self.shared.pipe_quota.set_user_limit(sys::process::user_pipe_limit());
    }

    /// The files in use, and those available.
    pub fn files(&self) -> (usize, usize) {
        (self.shared.files.used(), self.shared.files.capacity())
    }

    pub fn open_connections(&self) -> usize {
        self.shared.workers.iter().map(|worker| worker.connections.load(Relaxed)).sum()
    }

    pub fn set_host(&self, host: Arc<Host>) {
        self.shared.terrain_mut().host = host;
    }

    pub fn change_abilities(&self, change: impl FnOnce(&mut Abilities)) {
        change(&mut self.shared.terrain_mut().abilities);
    }

    /// Ends the connections and flows that have a socket on one of these addresses, which the node has lost.
    pub fn abandon_addresses(&self, lost: Arc<[IpAddr]>) {
        for worker in &self.shared.workers {
            worker.send(Command::Abandon(lost.clone()));
        }
    }

    pub fn port(&self, key: &PortKey) -> Option<&Arc<Port>> {
        self.ports.get(key).map(|served| &served.port)
    }

    pub fn probe(&self, key: &PortKey, endpoint: SocketAddr) -> Option<Probe> {
        Some(Probe::new(&self.shared.terrain(), self.port(key)?.clone(), endpoint))
    }

    pub fn service_port(&self, key: &PortKey) -> Option<&Arc<ServicePort>> {
        self.ports.get(key).map(|served| &served.service_port)
    }

    pub fn service_ports(&self) -> impl Iterator<Item = &Arc<ServicePort>> {
        self.ports.values().map(|served| &served.service_port)
    }

    pub fn ports(&self) -> impl Iterator<Item = &Arc<Port>> {
        self.ports.values().map(|served| &served.port)
    }

    pub fn set_port(&mut self, service_port: Arc<ServicePort>) {
        let old = self.ports.remove(&service_port.key);
        self.shared.terrain_mut().replace_frontends(old.as_ref().map(|old| &*old.service_port), Some(&service_port));
        let (port, listeners) =
            old.map_or_else(|| (self.new_port(&service_port.key), Vec::new()), |old| (old.port, old.listeners));
        port.number.store(service_port.port, Relaxed);
        port.balancer.update(&service_port.endpoints, service_port.policies, sys::now_millis());
        port.stats.ready_endpoints.store(service_port.endpoints.iter().filter(|e| e.ready).count() as u64, Relaxed);
        self.registry.insert(service_port.key.clone(), service_port.label(), port.stats.clone());
        self.ports.insert(service_port.key.clone(), Served { port, service_port, listeners });
    }

    /// Its open TCP connections go on.
    pub fn remove_port(&mut self, key: &PortKey) {
        let Some(Served { port, service_port, listeners }) = self.ports.remove(key) else { return };
        listeners.into_iter().for_each(|listener| self.close(listener, Command::Unlisten));
        port.balancer.update(&[], service_port.policies, sys::now_millis());
        self.shared.terrain_mut().replace_frontends(Some(&service_port), None);
        self.registry.remove(key);
    }

    fn new_port(&mut self, key: &PortKey) -> Arc<Port> {
        if self.shares.len() > 2 * self.ports.len() + 64 {
            self.shares.retain(|_, share| share.strong_count() > 0);
        }
        let owner = (key.service.clone(), key.protocol);
        // All of a Service's UDP is on one worker, which can then evict any of its flows to admit a new one.
        let worker = self.shares.hasher().hash_one(&owner) as usize % self.shared.workers.len();
        let share = self.shares.get(&owner).and_then(Weak::upgrade).unwrap_or_else(|| Share::new(&self.shared.files));
        self.shares.insert(owner, Arc::downgrade(&share));
        Arc::new(Port::new(key.clone(), share, worker))
    }

    /// The role and the address of each of a port's listeners.
    pub fn listeners(&self, key: &PortKey) -> Vec<(Role, SocketAddr)> {
        let listeners = self.ports.get(key).into_iter().flat_map(|served| &served.listeners);
        listeners.map(|listener| (listener.role, listener.address)).collect()
    }

    pub fn listener_address(&self, id: &ListenerId) -> Option<SocketAddr> {
        self.listener(id).map(|listener| listener.address)
    }

    /// Every listener's socket, for a successor.
    pub fn sockets(&self) -> impl Iterator<Item = (ListenerId, &Socket)> {
        self.ports.values().flat_map(|served| &served.listeners).map(|listener| (listener.id(), &listener.socket))
    }

    pub fn has_room_for_listener(&self) -> bool {
        self.shared.files.has_room_for_listener()
    }

    /// Whether the port's Service may have another listener, when this many proxy ports are free.
    pub fn is_within_quota(&self, key: &PortKey, free_ports: usize) -> bool {
        self.port(key).is_some_and(|port| port.share.may_add_listener(free_ports))
    }

    /// Serves a bound socket, whose state stays as it is until `admit`.
    pub fn add_listener(&mut self, id: &ListenerId, socket: Socket, admission: Admission) -> io::Result<()> {
        let served = self.ports.get_mut(&id.port).ok_or(io::ErrorKind::NotFound)?;
        let listener = Arc::new(Listener::new(served.port.clone(), id.role, socket, admission)?);
        // Most ports never get a second listener.
        if served.listeners.is_empty() {
            served.listeners.reserve_exact(1);
        }
        let (Ok(index) | Err(index)) = served.position(id.role);
        served.listeners.insert(index, listener.clone());
        served.port.share.add_listener();
        self.shared.terrain_mut().set_bound(id.port.protocol, listener.address, true);
        self.shared.workers[served.port.worker].send(Command::Listen(listener));
        Ok(())
    }

    pub fn admit(&mut self, id: &ListenerId, admission: Admission) -> io::Result<()> {
        if let Some(socket) = self.listener(id).ok_or(io::ErrorKind::NotFound)?.replacement(&admission.accept_policy)? {
            self.take_listener(id).into_iter().for_each(|old| self.close(old, Command::Retire));
            self.add_listener(id, socket, admission.clone())?;
        }
        self.listener(id).ok_or(io::ErrorKind::NotFound)?.admit(admission)
    }

    pub fn remove_listener(&mut self, id: &ListenerId) {
        self.take_listener(id).into_iter().for_each(|listener| self.close(listener, Command::Unlisten));
    }

    fn take_listener(&mut self, id: &ListenerId) -> Option<Arc<Listener>> {
        let served = self.ports.get_mut(&id.port)?;
        let index = served.position(id.role).ok()?;
        Some(served.listeners.remove(index))
    }

    fn listener(&self, id: &ListenerId) -> Option<&Arc<Listener>> {
        let served = self.ports.get(&id.port)?;
        served.listeners.get(served.position(id.role).ok()?)
    }

    fn close(&self, listener: Arc<Listener>, how: fn(Arc<Listener>) -> Command) {
        listener.count_drops();
        listener.port.share.remove_listener();
        self.shared.terrain_mut().set_bound(listener.port.key.protocol, listener.address, false);
        self.shared.workers[listener.port.worker].send(how(listener));
    }

    pub fn count_drops(&self) {
        self.ports.values().flat_map(|served| &served.listeners).for_each(|listener| listener.count_drops());
    }

    /// Stops every worker between two events, with all commands so far carried out.
    pub fn pause(&self) -> Paused {
        Paused::new(&self.shared)
    }
}

/// Workers close what they hold without a word on the wire, so sockets that a successor shares are not disturbed.
impl Drop for Dataplane {
    fn drop(&mut self) {
        self.shared.workers.iter().for_each(|worker| worker.send(Command::Stop));
        self.ports.keys().for_each(|key| self.registry.remove(key));
    }
}
