//! The HTTP servers: health checks, metrics and the control socket.

mod bind_error;
pub mod control;
mod health;
mod limiter;
mod routes;
mod scrapes;
mod server;
mod state;
mod stream;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

pub use bind_error::BindError;
pub use health::Phase;
use limiter::ConnectionLimiter;
use routes::Purpose;
use scrapes::Scrapes;
use server::Server;
pub use state::State;

use crate::config::Settings;
use crate::model::{Family, Host, NodePortAddresses, Protocol};
use crate::state_dir::OfferedAddresses;

/// The servers for health checks and metrics. They stop when this is dropped.
pub struct Admin {
    state: Arc<State>,
    healthz_address: Option<SocketAddr>,
    metrics_address: Option<SocketAddr>,
    /// While this is set, `reconcile` leaves the metrics port free for another program.
    pub yields_metrics_port: bool,
    /// A frozen successor has copies of listeners on these addresses.
    pub frozen_addresses: OfferedAddresses,
    /// Whether a `healthCheckNodePort` is served on the wildcard address, instead of on each NodePort address.
    checks_on_all_addresses: bool,
    servers: BTreeMap<SocketAddr, Server>,
    /// Each purpose has its own limiter, so that a flood of one kind of request can't push out another.
    limiters: BTreeMap<Purpose, ConnectionLimiter>,
    scrapes: Arc<Scrapes>,
    /// The listening sockets that the previous process handed over, until a server takes each.
    inherited: BTreeMap<SocketAddr, OwnedFd>,
    /// The addresses on which a server is wanted and could not be started. Each `reconcile` tries them again.
    failing: BTreeSet<SocketAddr>,
}

impl Admin {
    pub fn new(settings: &Settings, state: Arc<State>, inherited: BTreeMap<SocketAddr, OwnedFd>) -> Self {
        let metrics_limiter = ConnectionLimiter::default();
        Self {
            scrapes: Scrapes::new(state.clone(), metrics_limiter.clone()).into(),
            state,
            healthz_address: settings.healthz_address,
            metrics_address: settings.metrics_address,
            yields_metrics_port: false,
            frozen_addresses: OfferedAddresses::new(),
            checks_on_all_addresses: settings.node_port_addresses == NodePortAddresses::All,
            servers: BTreeMap::new(),
            limiters: BTreeMap::from([(Purpose::Metrics, metrics_limiter)]),
            inherited,
            failing: BTreeSet::new(),
        }
    }

    /// Starts and stops servers to match the Services and the host, and returns the failures that are new.
    pub fn reconcile(&mut self, host: &Host) -> Vec<BindError> {
        let wanted = self.wanted_servers(host);
        self.servers.retain(|address, _| wanted.contains_key(address));
        self.failing.retain(|address| wanted.contains_key(address));
        self.inherited.retain(|address, _| wanted.contains_key(address));
        let mut errors = Vec::new();
        for (address, purpose) in wanted {
            if self.servers.contains_key(&address) {
                continue;
            }
            match self.start_server(address, purpose) {
                Ok(server) => {
                    self.failing.remove(&address);
                    self.servers.insert(address, server);
                }
                Err(cause) => {
                    let is_new = self.failing.insert(address);
                    if is_new {
                        let service = self.state.health().check_on(address.port()).map(|(name, _)| name.clone());
                        errors.push(BindError::new(purpose, service, address, cause));
                    }
                }
            }
        }
        errors
    }

    fn wanted_servers(&self, host: &Host) -> BTreeMap<SocketAddr, Purpose> {
        let ips: Vec<IpAddr> =
            if self.checks_on_all_addresses { vec![Family::V4.unspecified()] } else { host.node_port_ips().collect() };
        let mut wanted = BTreeMap::new();
        for port in self.state.health_ports() {
            for ip in &ips {
                wanted.insert(SocketAddr::new(*ip, port), Purpose::ServiceHealth);
            }
        }
        if let Some(address) = self.healthz_address {
            wanted.insert(address, Purpose::NodeHealth);
        }
        if let Some(address) = self.metrics_address {
            wanted.insert(address, Purpose::Metrics);
        }
        if self.yields_metrics_port {
            wanted.retain(|_, purpose| *purpose != Purpose::Metrics);
        }
        wanted
    }

    fn start_server(&mut self, address: SocketAddr, purpose: Purpose) -> io::Result<Server> {
        let socket = match self.inherited.remove(&address) {
            Some(socket) => socket,
            None => server::bind(address, self.frozen_addresses.contains(&(Protocol::Tcp, address)))?,
        };
        let limiter = self.limiters.entry(purpose).or_default().clone();
        let (state, scrapes) = (self.state.clone(), self.scrapes.clone());
        let answer = move |request| routes::answer(state.clone(), scrapes.clone(), purpose, address.port(), request);
        Server::start(&self.state.runtime, socket, limiter, answer)
    }

    /// Returns the `healthCheckNodePort`s that this process listens on. Opening the firewall for a port that another
    /// program holds would expose that program.
    pub fn health_ports(&self) -> BTreeSet<u16> {
        let mut ports = self.state.health_ports();
        ports.retain(|port| !self.failing.iter().any(|address| address.port() == *port));
        ports
    }

    pub fn has_failures(&self) -> bool {
        !self.failing.is_empty()
    }

    /// Returns the listening sockets, which a handover passes to the next process.
    pub fn sockets(&self) -> impl ExactSizeIterator<Item = (SocketAddr, BorrowedFd<'_>)> {
        self.servers.iter().map(|(address, server)| (*address, server.as_fd()))
    }
}
