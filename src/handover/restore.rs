//! Fills paused workers from a predecessor's message and its file descriptors.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::error::{Error, ProtocolError};
use super::wire::{SavedConnection, SavedFlow, SavedPending, SavedPort, SavedSide, SavedTraffic};
use crate::balance::Millis;
use crate::dataplane::{Client, ConnectionState, Delivery, NewConnection, Pending, Side, Upstream, Usage};
use crate::dataplane::{Dataplane, Paused, QuotaPermit, ServedPort, SourcePort};
use crate::model::TrafficPolicy;
use crate::stats::{CloseReason, Counter};
use crate::sys;

/// Returns the number of connections and flows.
pub fn traffic(
    traffic: SavedTraffic,
    fds: Vec<OwnedFd>,
    dataplane: &mut Dataplane,
    paused: &mut Paused,
) -> Result<usize, Error> {
    let mut restorer = Restorer { now: sys::now_millis(), fds: fds.into_iter(), dataplane };
    let mut count = 0;
    for saved in traffic.ports {
        let port = restorer.port(&saved);
        count += saved.connections.len();
        for connection in saved.connections {
            paused.restore_connection(restorer.connection(&port, connection)?)?;
        }
    }
    for (listener, flows) in traffic.flows {
        count += flows.len();
        for SavedFlow { endpoint, idle, mut state } in flows {
            state.last_active = restorer.time(idle);
            let socket = restorer.next_fd()?.into();
            restorer.dataplane.restore_flow(paused, &listener, socket, endpoint, state)?;
        }
    }
    for (port, endpoint, left) in traffic.quarantined {
        restorer.dataplane.quarantine().inherit(SourcePort { port, endpoint }, restorer.now.saturating_add(left));
    }
    Ok(count)
}

/// Hands out the file descriptors in the order in which the message names them.
struct Restorer<'a> {
    now: Millis,
    fds: std::vec::IntoIter<OwnedFd>,
    dataplane: &'a mut Dataplane,
}

impl Restorer<'_> {
    fn time(&self, age: Millis) -> Millis {
        self.now.saturating_sub(age)
    }

    fn next_fd(&mut self) -> Result<OwnedFd, ProtocolError> {
        self.fds.next().ok_or(ProtocolError::WrongFdCount)
    }

    /// Restores all of a port but its connections.
    fn port(&mut self, saved: &SavedPort) -> Arc<ServedPort> {
        let port = self.dataplane.port_or_orphan(&saved.key, saved.drain_timeout.map(Duration::from_millis));
        // An orphan comes without counters, and must not move the round robin of a new Service of its name.
        if !saved.counters.is_empty() {
            port.balancer.set_cursors(saved.turns.map(|turn| turn as usize));
        }
        for (name, value) in &saved.counters {
            if let Some(counter) = Counter::from_name(name) {
                port.stats.add_to_port_only(counter, *value);
            }
        }
        for (name, value) in &saved.closes {
            if let Some(reason) = CloseReason::from_name(name) {
                port.stats.add_closes(reason, *value);
            }
        }
        port.stats.add_connects(&saved.connects);
        for (client, endpoint, age) in &saved.affinity {
            port.balancer.set_affinity(*client, *endpoint, self.time(*age));
        }
        port
    }

    fn connection(&mut self, port: &Arc<ServedPort>, saved: SavedConnection) -> Result<NewConnection, ProtocolError> {
        let permit = QuotaPermit::new(port);
        match saved {
            SavedConnection::Dialling { client, state, ip, outside, policy } => {
                let client = self.side(client)?;
                let state = state.unwrap_or_else(|| {
                    let found = self.state_from_socket(port, &client);
                    let delivery = self.delivery_of(&client);
                    ConnectionState { client: Client { ip, outside, policy, ..found.client }, delivery, ..found }
                });
                Ok(NewConnection { permit, state, client, upstream: None })
            }
            SavedConnection::Up { sides: [client, backend], endpoint, left, state, has_keepalive } => {
                let client = self.side(client)?;
                let side = self.side(backend)?;
                let state =
                    state.unwrap_or_else(|| ConnectionState { has_keepalive, ..self.state_from_socket(port, &client) });
                let endpoint = port.balancer.resume(endpoint, self.time(left.unwrap_or(0)));
                Ok(NewConnection { permit, state, client, upstream: Some(Upstream { side, endpoint }) })
            }
        }
    }

    /// The first release keeps no record of a connection, so its time and bytes count from now. The kernel still knows
    /// the client, unless that has just reset the connection.
    fn state_from_socket(&self, port: &ServedPort, client: &Side) -> ConnectionState {
        let peer = client.socket.peer_addr().ok().and_then(|address| address.as_socket());
        let peer = peer.unwrap_or(SocketAddr::new(port.key.family.unspecified(), 0));
        ConnectionState {
            client: Client { ip: peer.ip(), port: peer.port(), policy: TrafficPolicy::Cluster, outside: false },
            delivery: Delivery::Redirected,
            usage: Usage::starting_at(self.now),
            has_keepalive: false,
        }
    }

    /// A dial needs this for its PROXY header. It looks at every listener, which is too slow for all connections.
    fn delivery_of(&self, client: &Side) -> Delivery {
        let local = sys::local_address(&client.socket);
        let is_direct = self.dataplane.frontend_sockets().any(|(_, address, _)| Some(address) == local);
        if is_direct { Delivery::Direct } else { Delivery::Redirected }
    }

    fn side(&mut self, saved: SavedSide) -> Result<Side, ProtocolError> {
        let socket = self.next_fd()?.into();
        let pending = match saved.pending {
            None => None,
            Some(SavedPending::Bytes { base64, urgent }) => {
                Some(Pending::Bytes { data: BASE64_STANDARD.decode(base64).map_err(ProtocolError::Base64)?, urgent })
            }
            Some(SavedPending::Piped { length }) => {
                let read = self.next_fd()?;
                let write = self.next_fd()?;
                Some(Pending::Piped { pipe: self.dataplane.restore_pipe(read, write), length })
            }
        };
        let mut side = Side::new(socket, saved.state, pending);
        side.has_source_nat = saved.has_source_nat;
        Ok(side)
    }
}
