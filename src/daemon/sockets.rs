//! Gives the table of listeners its sockets, which are the dataplane's.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use socket2::Socket;

use crate::dataplane::{self, Binding, Dataplane};
use crate::listeners::{Activity, BindAddress, FdUsage, ListenerPlan, Sockets, SourcePorts};
use crate::model::{Admission, ListenerId, PortKey, Protocol, ServicePort};
use crate::stats::Counter;
use crate::sys::{self, ReservedPorts};

impl Sockets for Dataplane {
    fn set_service_port(&mut self, service_port: &Arc<ServicePort>) {
        if self.service_port(&service_port.key).is_none_or(|known| !Arc::ptr_eq(known, service_port)) {
            self.set_port(service_port.clone());
        }
    }

    fn remove_service_port(&mut self, key: &PortKey) {
        self.remove_port(key);
    }

    fn fds(&self) -> FdUsage {
        let (used, capacity) = self.fd_usage();
        FdUsage { used, capacity }
    }

    fn has_fd_for_listener(&self) -> bool {
        self.has_room_for_listener()
    }

    fn activity(&self, key: &PortKey) -> Activity {
        match self.port(key) {
            Some(port) if port.stats.active.load(Relaxed) > 0 => Activity::Busy,
            Some(port) if port.stats.get(Counter::Connections) > 0 => Activity::Idle,
            _ => Activity::Unused,
        }
    }

    fn is_free(&self, protocol: Protocol, address: SocketAddr) -> bool {
        dataplane::bind(Binding { protocol, address, transparent: false, is_shared: false }).is_ok()
    }

    fn open(&mut self, id: &ListenerId, address: BindAddress, admission: Admission) -> io::Result<()> {
        let is_shared = self.frozen_addresses.contains(&(id.port.protocol, address.address));
        let binding = Binding { is_shared, ..binding(id, address) };
        self.add_listener(id, dataplane::bind(binding)?, binding, admission)
    }

    fn set_admission(&mut self, id: &ListenerId, admission: Admission) -> io::Result<()> {
        Dataplane::set_admission(self, id, admission)
    }

    fn close(&mut self, id: &ListenerId) {
        self.remove_listener(id);
    }

    fn wait_until_closed(&mut self) {
        Dataplane::wait_until_closed(self);
    }

    fn source_ports(&self) -> io::Result<SourcePorts> {
        let reserved = match ReservedPorts::read() {
            // A kernel without the sysctl reserves nothing.
            Err(error) if error.kind() == io::ErrorKind::NotFound => ReservedPorts::default(),
            result => result?,
        };
        Ok(SourcePorts { ephemeral: sys::sysctl::ephemeral_ports(), reserved })
    }
}

/// Gives a predecessor's listening socket to a worker, without changing its state. Returns the port that it is on.
pub fn adopt(dataplane: &mut Dataplane, id: &ListenerId, plan: &ListenerPlan, socket: Socket) -> io::Result<u16> {
    let port = port_of(&socket)?;
    let binding = binding(id, plan.bind_address(id.port.family, port));
    dataplane.add_listener(id, socket, binding, plan.admission.clone())?;
    Ok(port)
}

/// A refusing UDP socket reports the address that it is connected from, so only its port is of use.
pub fn port_of(listener: &Socket) -> io::Result<u16> {
    Ok(listener.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidInput)?.port())
}

fn binding(id: &ListenerId, BindAddress { address, transparent }: BindAddress) -> Binding {
    Binding { protocol: id.port.protocol, address, transparent, is_shared: false }
}
