//! A listening socket, and how it enforces its accept policy.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arc_swap::ArcSwap;
use socket2::Socket;

use super::drops::Drops;
use super::gro::Gro;
use super::port::ServedPort;
use super::record::Delivery;
use super::socket_options::{UDP_BUFFER, configure_tcp};
use crate::model::{AcceptPolicy, Admission, EndpointScope, Family, ListenerId, Protocol, Role, TrafficPolicy};
use crate::stats::Counter;
use crate::sys;

#[derive(Clone, Copy, Debug)]
pub struct Binding {
    pub protocol: Protocol,
    /// A proxy port has its family's unspecified IP. The port is never 0, because the kernel takes back a port that it
    /// chose when the socket stops listening.
    pub address: SocketAddr,
    /// The node does not have the address, or may lose it.
    pub transparent: bool,
    /// A frozen successor has a listener on this address, which ours must share it with and outrank.
    pub is_shared: bool,
}

/// Returns a socket that holds its port and lets nobody in yet.
pub fn bind(binding: Binding) -> io::Result<Socket> {
    let socket = prepare(binding)?;
    socket.bind(&binding.address.into())?;
    if binding.is_shared && binding.protocol == Protocol::Udp {
        sys::prefer_second_socket(socket.as_fd())?;
    }
    Ok(socket)
}

fn prepare(Binding { protocol, address, transparent, is_shared }: Binding) -> io::Result<Socket> {
    let family = Family::of(address.ip());
    let socket = sys::socket(family, protocol)?;
    if family == Family::V6 {
        socket.set_only_v6(true)?;
    }
    if is_shared {
        socket.set_reuse_port(true)?;
    }
    // Without the right to be transparent, a local route will make the address ours once we are bound to it.
    if transparent && sys::set_transparent(&socket, family).is_err() {
        socket.set_freebind_v4(true)?; // This one option serves both families.
    }
    match protocol {
        // Accepted sockets inherit these options.
        Protocol::Tcp => {
            socket.set_reuse_address(true)?;
            configure_tcp(&socket)?;
        }
        Protocol::Udp => {
            sys::udp::report_destinations(socket.as_fd(), family)?;
            sys::set_receive_buffer(&socket, UDP_BUFFER);
            sys::set_send_buffer(&socket, UDP_BUFFER);
        }
    }
    Ok(socket)
}

/// Makes a listener tell its clients' traffic classes. A kernel that can't do that leaves their packets unmarked.
fn report_classes(socket: &Socket, binding: Binding) {
    let _ = match binding.protocol {
        Protocol::Tcp => sys::save_syns(socket.as_fd()),
        Protocol::Udp => sys::udp::report_classes(socket.as_fd(), Family::of(binding.address.ip()), true),
    };
}

pub struct Listener {
    pub port: Arc<ServedPort>,
    pub role: Role,
    pub socket: Socket,
    pub binding: Binding,
    pub admission: ArcSwap<Admission>,
    /// Whether the socket is known to be in the state that `admission` asks for.
    in_force: AtomicBool,
    pub drops: Drops,
    pub gro: Gro,
    /// The accept policy drops clients because their traffic policy leaves them no endpoint.
    lacks_endpoints: AtomicBool,
}

impl Listener {
    pub fn new(port: Arc<ServedPort>, role: Role, socket: Socket, binding: Binding, admission: Admission) -> Self {
        // A proxy port may be reached on the landing address, which is local only by a route. IPv6 sends a datagram
        // from such an address only with this option, which a predecessor's socket may lack.
        if binding.protocol == Protocol::Udp && binding.address.ip() == Family::V6.unspecified() {
            let _ = socket.set_freebind_v4(true); // This one option serves both families.
        }
        report_classes(&socket, binding);
        Self {
            drops: Drops::from_now(&socket),
            gro: Gro::default(),
            port,
            role,
            socket,
            binding,
            admission: ArcSwap::from_pointee(admission),
            in_force: false.into(),
            lacks_endpoints: false.into(),
        }
    }

    pub fn id(&self) -> ListenerId {
        ListenerId { port: self.port.key.clone(), role: self.role }
    }

    pub fn delivery(&self) -> Delivery {
        if self.binding.address.ip().is_unspecified() { Delivery::Redirected } else { Delivery::Direct }
    }

    /// An IPv6 UDP socket remembers its peer after a disconnect, so one that has refused can never serve again.
    /// Returns a new socket on its port, if `accept_policy` needs one.
    pub fn replacement(&self, accept_policy: &AcceptPolicy) -> io::Result<Option<Socket>> {
        let Binding { protocol, address, .. } = self.binding;
        if protocol != Protocol::Udp
            || address.is_ipv4()
            || *accept_policy == AcceptPolicy::Refuse
            || self.socket.peer_addr().is_err()
        {
            return Ok(None);
        }
        let socket = prepare(self.binding)?;
        self.socket.set_reuse_address(true)?;
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
        socket.set_reuse_address(false)?;
        Ok(Some(socket))
    }

    pub fn set_admission(&self, admission: Admission) -> io::Result<()> {
        let accept_policy = admission.accept_policy.clone();
        let is_same = self.admission.load().accept_policy == accept_policy && self.in_force.load(Relaxed);
        if !is_same {
            self.read_drops();
        }
        let needs_local = admission.scope != EndpointScope::Set(TrafficPolicy::Cluster);
        self.lacks_endpoints.store(needs_local && !self.port.balancer.has_endpoints(TrafficPolicy::Local), Relaxed);
        self.admission.store(Arc::new(admission));
        if is_same {
            return Ok(());
        }
        let result = self.apply_to_socket(&accept_policy);
        self.in_force.store(result.is_ok(), Relaxed);
        result
    }

    /// Counts the clients that no worker has seen. Most listeners can't have had any, and cost no system call.
    pub fn count_drops(&self) {
        let has_flows = self.port.key.protocol == Protocol::Udp && self.port.stats.active.load(Relaxed) > 0;
        if has_flows || matches!(self.admission.load().accept_policy, AcceptPolicy::Only(_)) {
            self.read_drops();
        }
    }

    fn read_drops(&self) {
        let new_drops = self.drops.take(&self.socket);
        let reason = match (&self.admission.load().accept_policy, self.port.key.protocol) {
            (AcceptPolicy::Only(_), _) if self.lacks_endpoints.load(Relaxed) => Counter::NoEndpoints,
            (AcceptPolicy::Only(_), _) => Counter::NotAllowed,
            (_, Protocol::Udp) => Counter::QueueFull,
            // A SYN that finds the queue full is sent again, and nobody has been turned away.
            (_, Protocol::Tcp) => return,
        };
        self.port.stats.add(reason, new_drops);
    }

    fn apply_to_socket(&self, accept_policy: &AcceptPolicy) -> io::Result<()> {
        // Workers check each client again, so a filter that the kernel won't take only turns a drop into a reset.
        let has_filter = match accept_policy {
            AcceptPolicy::Only(sources) => self.socket.attach_filter(&sys::source_filter(sources)).is_ok(),
            AcceptPolicy::Open | AcceptPolicy::Refuse => false,
        };
        if !has_filter {
            let _ = self.socket.detach_filter();
        }
        // A socket that does not listen, or is connected elsewhere, keeps its port while the kernel refuses clients.
        match (self.port.key.protocol, accept_policy) {
            (Protocol::Tcp, AcceptPolicy::Refuse) => {
                // On a socket that does not listen, `shutdown` would fail and yet mark it, and all that it later
                // accepts, as having nothing to read.
                if self.socket.is_listener()? {
                    self.socket.shutdown(std::net::Shutdown::Read)?;
                }
                self.socket.set_reuse_address(false)
            }
            (Protocol::Tcp, _) => {
                self.socket.set_reuse_address(true)?;
                self.socket.listen(i32::MAX)?; // The kernel cuts the backlog to net.core.somaxconn.
                if self.binding.is_shared && self.socket.reuse_port()? {
                    sys::prefer_second_socket(self.socket.as_fd())?;
                }
                Ok(())
            }
            (Protocol::Udp, AcceptPolicy::Refuse) => {
                // With loopback down this fails, and workers drop the datagrams instead.
                let _ = self.socket.connect(&SocketAddr::new(self.port.key.family.loopback(), 1).into());
                Ok(())
            }
            (Protocol::Udp, _) if self.socket.peer_addr().is_ok() => Ok(rustix::net::connect_unspec(&self.socket)?),
            (Protocol::Udp, _) => Ok(()),
        }
    }
}
