//! The control side's part in a handover: what a successor is given, and how a predecessor's traffic is taken on.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use socket2::Socket;

use super::Dataplane;
use super::paused::Paused;
use super::pipes::Pipe;
use super::port::ServedPort;
use super::quarantine::PortQuarantine;
use super::record::CloseReason;
use super::reporter::Reporter;
use super::source_nat::SourceNat;
use super::udp::{self, FlowState};
use crate::connections::{Record, Source};
use crate::model::{ListenerId, Policies, PortKey, Protocol, Role};
use crate::sys;

impl Dataplane {
    /// The socket of every listener.
    pub fn sockets(&self) -> impl Iterator<Item = (ListenerId, &Socket)> {
        self.all_listeners().map(|listener| (listener.id(), &listener.socket))
    }

    /// The sockets that are bound to frontends, and not to proxy ports.
    pub fn frontend_sockets(&self) -> impl Iterator<Item = (Protocol, SocketAddr, &Socket)> {
        let bound = self.all_listeners().filter(|listener| matches!(listener.role, Role::Bound(_)));
        bound.map(|listener| (listener.binding.protocol, listener.binding.address, &listener.socket))
    }

    pub fn quarantine(&self) -> &PortQuarantine {
        &self.shared.quarantine
    }

    pub fn restore_pipe(&self, read: OwnedFd, write: OwnedFd) -> Pipe {
        Pipe::inherited(read, write, &self.shared.pipe_quota)
    }

    /// Returns the port of this name. If its Service is gone, makes one for the connections that outlive it.
    pub fn port_or_orphan(&mut self, key: &PortKey, drain_timeout: Option<Duration>) -> Arc<ServedPort> {
        if let Some(port) = self.port(key) {
            return port.clone();
        }
        let orphan = self.new_port(key);
        orphan.balancer.update(&[], Policies { drain_timeout, ..Policies::default() }, sys::now_millis());
        orphan
    }

    /// Takes on a flow of the previous process. One whose listener is no longer wanted ends here.
    pub fn restore_flow(
        &mut self,
        paused: &mut Paused,
        id: &ListenerId,
        socket: Socket,
        endpoint: SocketAddr,
        state: FlowState,
    ) -> io::Result<()> {
        if let Some(listener) = self.listener(id) {
            return paused.restore_flow(listener, socket, endpoint, state);
        }
        let mut source = sys::local_address(&socket).map(Source::Socket);
        if state.has_source_nat {
            let source_nat = SourceNat::default();
            source = Some(Source::OnTheWire(source_nat.source_of(&socket, Protocol::Udp, endpoint, state.client)));
            source_nat.remove_of(&socket, Protocol::Udp, endpoint);
        }
        self.unrestored.push(Record { source, ..state.record(&id.port, endpoint) });
        udp::quarantine_flow(&socket, endpoint, &state, &self.shared);
        Ok(())
    }

    /// Says that the traffic is ours, and that every Service port and Pod has been entered.
    pub fn begin_serving(&mut self) {
        self.client_pods.begin_history();
        let reporter = Reporter::new(self.shared.log.clone());
        for record in std::mem::take(&mut self.unrestored) {
            reporter.report_end(CloseReason::ListenerClosed, &|_| record.clone());
        }
    }
}
