//! The HTTP side: health checks, metrics and the control socket.

pub mod control;
mod health;
mod routes;
mod server;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

pub use health::Phase;
use routes::Purpose;
pub use routes::State;
use server::{Crowd, Server};

use crate::config::Settings;
use crate::model::{Family, Host, NodePortAddresses};

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot serve {purpose} on {address}: {source}; find the port's owner with `ss -ltnp 'sport = :{}'`",
    address.port()
)]
pub struct BindError {
    purpose: String,
    address: SocketAddr,
    source: io::Error,
    /// It is `healthzBindAddress` or `metricsBindAddress`, for which `bindAddressHardFail` holds.
    pub is_configured: bool,
}

/// The servers of a process that is serving. They stop when it is dropped.
pub struct Admin {
    state: Arc<State>,
    configured: Vec<(SocketAddr, Purpose)>,
    /// The port of the metrics is left free for now.
    pub yields_metrics_port: bool,
    checks_on_all_addresses: bool,
    servers: BTreeMap<SocketAddr, Server>,
    /// One for each purpose, so that a flood of one kind of request can't push out another.
    crowds: BTreeMap<Purpose, Arc<Crowd>>,
    /// Listeners of the previous process.
    inherited: BTreeMap<SocketAddr, OwnedFd>,
    failing: BTreeSet<SocketAddr>,
}

impl Admin {
    pub fn new(settings: &Settings, state: Arc<State>, inherited: BTreeMap<SocketAddr, OwnedFd>) -> Self {
        let configured = [(settings.healthz_address, Purpose::Health), (settings.metrics_address, Purpose::Metrics)];
        Self {
            state,
            configured: configured.into_iter().filter_map(|(address, purpose)| Some((address?, purpose))).collect(),
            yields_metrics_port: false,
            checks_on_all_addresses: settings.node_port_addresses == NodePortAddresses::All,
            servers: BTreeMap::new(),
            crowds: BTreeMap::new(),
            inherited,
            failing: BTreeSet::new(),
        }
    }

    /// Opens and closes listeners to match the Services and the host, and returns the failures that are new.
    pub fn reconcile(&mut self, host: &Host) -> Vec<BindError> {
        let ips: Vec<IpAddr> = match self.checks_on_all_addresses {
            true => vec![Family::V4.unspecified()],
            false => host.node_port_ips().collect(),
        };
        let ports = self.state.health_ports();
        let checks =
            ports.iter().flat_map(|port| ips.iter().map(|ip| (SocketAddr::new(*ip, *port), Purpose::ServiceHealth)));
        let mut wanted: BTreeMap<_, _> = checks.chain(self.configured.iter().copied()).collect();
        wanted.retain(|_, purpose| !(self.yields_metrics_port && *purpose == Purpose::Metrics));
        self.servers.retain(|address, _| wanted.contains_key(address));
        self.failing.retain(|address| wanted.contains_key(address));
        self.inherited.retain(|address, _| wanted.contains_key(address));
        let mut errors = Vec::new();
        for (address, purpose) in wanted {
            if self.servers.contains_key(&address) {
                continue;
            }
            let socket = self.inherited.remove(&address).map_or_else(|| server::bind(address), Ok);
            let (state, crowd) = (self.state.clone(), self.crowds.entry(purpose).or_default().clone());
            let answer = move |request| routes::answer(state.clone(), purpose, address.port(), request);
            match socket.and_then(|socket| Server::start(&self.state.runtime, socket, crowd, answer)) {
                Ok(server) => {
                    self.failing.remove(&address);
                    self.servers.insert(address, server);
                }
                Err(source) if self.failing.insert(address) => {
                    errors.push(BindError {
                        purpose: self.state.describe(purpose, address.port()),
                        address,
                        source,
                        is_configured: purpose != Purpose::ServiceHealth,
                    });
                }
                Err(_) => {}
            }
        }
        errors
    }

    /// The health-check ports that are ours. Opening the firewall for one that another program holds would expose that.
    pub fn health_ports(&self) -> BTreeSet<u16> {
        let mut ports = self.state.health_ports();
        ports.retain(|port| !self.failing.iter().any(|address| address.port() == *port));
        ports
    }

    pub fn has_failures(&self) -> bool {
        !self.failing.is_empty()
    }

    pub fn sockets(&self) -> impl ExactSizeIterator<Item = (SocketAddr, BorrowedFd<'_>)> {
        self.servers.iter().map(|(address, server)| (*address, server.as_fd()))
    }
}
