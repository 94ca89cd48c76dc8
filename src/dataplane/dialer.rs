//! Opens a socket to an endpoint: from which address, and whether that would lead back to us.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::{HashMap, HashSet};
use rustix::io::Errno;
use socket2::Socket;

use super::port::Port;
use crate::balance::{Backend, Millis};
use crate::model::{Family, FrontendKind, Host, Protocol, ServicePort, any_contains};
use crate::stats::Counter;
use crate::sys;
use crate::sys::netlink::Netlink;
use crate::sys::netlink::route::{self, NextHop};

/// What the way to intercept does for dials.
#[derive(Clone, Debug, Default)]
pub struct Abilities {
    /// The families in which rules capture frontends whether or not we are bound to them.
    pub redirects: Vec<Family>,
    /// The mark by which our rules know a dial.
    pub dial_mark: u32,
    /// The families whose rules let a socket with that mark pass.
    pub bypass: Vec<Family>,
    /// A mesh would take any TCP dial without the mark for a probe.
    pub has_mesh: bool,
    /// The families in which replies to a client's address come back to us.
    pub keep_source: Vec<Family>,
}

/// The addresses that lead to this proxy.
pub struct Terrain {
    pub host: Arc<Host>,
    pub abilities: Abilities,
    /// How many ports have each, which is two while it moves between Services. The flag marks a cluster IP.
    frontends: HashMap<(Protocol, SocketAddr, bool), u32>,
    bound: HashSet<(Protocol, SocketAddr)>,
}

#[derive(PartialEq, Eq)]
enum Path {
    Clear,
    /// Ours, but a host-network pod or another machine may have the same address, and a mark gets us there.
    Shadowed,
    Loop,
    /// Another node's node port, for a client that is one too. They would pass it back and forth for ever.
    RoundTrip,
}

impl Terrain {
    pub fn new(abilities: Abilities) -> Self {
        Self { host: Arc::default(), abilities, frontends: HashMap::default(), bound: HashSet::default() }
    }

    pub fn replace_frontends(&mut self, old: Option<&ServicePort>, new: Option<&ServicePort>) {
        for (port, change) in [(new, 1), (old, -1)] {
            for (port, frontend) in port.iter().flat_map(|port| port.frontends.iter().map(move |f| (port, f))) {
                let key = (port.key.protocol, frontend.address, frontend.kind == FrontendKind::ClusterIp);
                let count = self.frontends.entry(key).or_default();
                *count = count.saturating_add_signed(change);
                if *count == 0 {
                    self.frontends.remove(&key);
                }
            }
        }
    }

    pub fn set_bound(&mut self, protocol: Protocol, address: SocketAddr, bound: bool) {
        if bound {
            self.bound.insert((protocol, address));
        } else {
            self.bound.remove(&(protocol, address));
        }
    }

    /// Whether a Service has exactly this address and port, which a node port has not.
    pub fn has_frontend(&self, protocol: Protocol, address: SocketAddr) -> bool {
        [false, true].into_iter().any(|is_cluster_ip| self.frontends.contains_key(&(protocol, address, is_cluster_ip)))
    }

    fn path(&self, port: &Port, client: IpAddr, to: SocketAddr) -> Path {
        let (protocol, family) = (port.key.protocol, port.key.family);
        let wildcard = SocketAddr::new(family.unspecified(), to.port());
        let redirects = self.abilities.redirects.contains(&family);
        let is_node_port = self.frontends.contains_key(&(protocol, wildcard, false));
        if self.bound.contains(&(protocol, to))
            || (self.bound.contains(&(protocol, wildcard)) && self.host.owns(to.ip()))
            || (redirects && self.frontends.contains_key(&(protocol, to, true)))
        {
            return Path::Loop;
        }
        if is_node_port && !self.host.owns(to.ip()) && self.is_node_among_endpoints(port, (client, to.port()).into()) {
            return Path::RoundTrip;
        }
        let captured = self.frontends.contains_key(&(protocol, to, false))
            || (is_node_port && any_contains(&self.host.node_port_nets, to.ip()));
        match (captured && redirects, self.abilities.bypass.contains(&family)) {
            (false, _) => Path::Clear,
            (true, true) => Path::Shadowed,
            (true, false) => Path::Loop,
        }
    }

    fn is_node_among_endpoints(&self, port: &Port, address: SocketAddr) -> bool {
        let (host, ip) = (&self.host, address.ip());
        !host.is_pod(ip) && !host.owns(ip) && port.balancer.backend(address).is_some_and(|backend| !backend.is_local())
    }

    /// The mark for a dial from the node's own address, if it needs one.
    fn mark_for(&self, port: &Port, path: &Path) -> Option<u32> {
        let passes_mesh = self.abilities.has_mesh && port.key.protocol == Protocol::Tcp;
        (passes_mesh || *path == Path::Shadowed).then_some(self.abilities.dial_mark)
    }

    /// Which counter a failure belongs to.
    fn classify(&self, port: &Port, client: IpAddr, to: SocketAddr, error: &io::Error) -> Counter {
        match Errno::from_io_error(error) {
            _ if self.path(port, client, to) != Path::Clear => Counter::DialLoop,
            Some(Errno::CONNREFUSED | Errno::CONNRESET) => Counter::DialRefused,
            Some(Errno::TIMEDOUT) => Counter::DialTimeout,
            Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS | Errno::NOSPC) => Counter::DialLocal,
            Some(Errno::ADDRNOTAVAIL | Errno::ADDRINUSE | Errno::AGAIN) => Counter::DialLocal,
            _ => Counter::DialUnreachable,
        }
    }

    /// Counts a failed dial, and sets the endpoint aside unless the fault is this node's or this client's.
    pub fn failed(&self, port: &Port, client: IpAddr, backend: &Backend, error: &io::Error, now: Millis) {
        let counter = self.classify(port, client, backend.address, error);
        port.stats.count(counter);
        tracing::debug!("{}: endpoint {} failed: {error}", port.key, backend.address);
        if counter == Counter::DialLocal || self.path(port, client, backend.address) == Path::RoundTrip {
            backend.errors.fetch_add(1, Relaxed);
        } else {
            backend.failed(now);
        }
    }
}

/// A dial as it would be made for the node itself, to try an endpoint.
pub struct Probe {
    port: Arc<Port>,
    to: SocketAddr,
    path: Path,
    mark: Option<u32>,
}

impl Probe {
    pub(super) fn new(terrain: &Terrain, port: Arc<Port>, to: SocketAddr) -> Self {
        let path = terrain.path(&port, port.key.family.loopback(), to);
        Self { mark: terrain.mark_for(&port, &path), path, port, to }
    }

    pub fn protocol(&self) -> Protocol {
        self.port.key.protocol
    }

    /// The endpoint is one of our frontends, so a failure means that nobody else has the address.
    pub fn is_shadowed(&self) -> bool {
        self.path == Path::Shadowed
    }

    /// `None` if it would lead back to us.
    pub fn connect(&self) -> Option<io::Result<Socket>> {
        (self.path != Path::Loop).then(|| connect(&self.port, self.to, Source::Any, self.mark))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub ip: IpAddr,
    /// From outside the cluster, under `externalTrafficPolicy: Local`.
    pub outside: bool,
}

/// The address that a dial comes from.
#[derive(Clone, Copy)]
enum Source {
    /// The kernel chooses.
    Any,
    Node(IpAddr),
    Client(IpAddr),
}

pub struct Dialer {
    preserve_client_ip: bool,
    routes: Option<Netlink>,
    /// A dial has lost its client's address through an error, and the log has said so.
    has_warned: bool,
}

impl Dialer {
    pub fn new(preserve_client_ip: bool) -> Self {
        Self { preserve_client_ip, routes: None, has_warned: false }
    }

    /// A connected UDP socket, or a TCP socket whose connect has begun.
    pub fn dial(&mut self, terrain: &Terrain, port: &Port, caller: Caller, backend: &Backend) -> io::Result<Socket> {
        let path = terrain.path(port, caller.ip, backend.address);
        if matches!(path, Path::Loop | Path::RoundTrip) {
            return Err(io::Error::other("it leads back to the proxy"));
        }
        let kept = self.may_keep_source(terrain, caller, backend).and_then(|may| {
            let mark = Some(terrain.abilities.dial_mark);
            may.then(|| connect(port, backend.address, Source::Client(caller.ip), mark)).transpose()
        });
        match kept {
            Ok(Some(socket)) => return Ok(socket),
            Ok(None) => {}
            Err(error) => self.warn_of_lost_source(port, &error),
        }
        let source = self.lasting_source(&terrain.host, backend.address.ip());
        connect(port, backend.address, source, terrain.mark_for(port, &path))
    }

    /// An endpoint without a route fails from the node's address too, and is counted then.
    fn warn_of_lost_source(&mut self, port: &Port, error: &io::Error) {
        let is_unreachable = matches!(error.kind(), io::ErrorKind::NetworkUnreachable | io::ErrorKind::HostUnreachable);
        if !is_unreachable && !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(
                "{}: cannot dial with the client's address, so the endpoint sees the node's: {error}; later failures \
                 of this kind are not logged",
                port.key
            );
        }
    }

    fn next_hop(&mut self, to: IpAddr) -> io::Result<NextHop> {
        let routes = match &mut self.routes {
            Some(routes) => routes,
            none => none.insert(Netlink::route()?),
        };
        route::next_hop(routes, to)
    }

    /// Of several addresses in one subnet the kernel takes the first or the newest, which may be a floating one that
    /// would take the connection with it. The Node's IP does as well, and stays.
    fn lasting_source(&mut self, host: &Host, endpoint: IpAddr) -> Source {
        let Some(stable_ip) = host.stable_address(Family::of(endpoint)).filter(|a| host.node_ips.contains(&a.ip))
        else {
            return Source::Any;
        };
        let is_sibling = |ip: IpAddr| ip != stable_ip.ip && stable_ip.subnet.contains(&ip);
        let has_sibling =
            host.addresses.iter().any(|other| other.interface == stable_ip.interface && is_sibling(other.ip));
        if !has_sibling {
            return Source::Any;
        }
        match self.next_hop(endpoint) {
            Ok(hop) if !hop.is_local() && hop.source.is_some_and(is_sibling) => Source::Node(stable_ip.ip),
            _ => Source::Any,
        }
    }

    /// Only where the reply is sure to pass this node's routing: elsewhere it would go straight to the client.
    fn may_keep_source(&mut self, terrain: &Terrain, caller: Caller, backend: &Backend) -> io::Result<bool> {
        let (host, client, endpoint) = (&terrain.host, caller.ip, backend.address.ip());
        let wanted = caller.outside || (self.preserve_client_ip && any_contains(&host.pod_cidrs, client));
        if !wanted || !terrain.abilities.keep_source.contains(&Family::of(client)) || host.owns(client) {
            return Ok(false);
        }
        if host.owns(endpoint) {
            return Ok(!endpoint.is_loopback());
        }
        let (to_client, to_endpoint) = (self.next_hop(client)?, self.next_hop(endpoint)?);
        // One interface means one bridge, or the client itself.
        Ok(to_client.interface != to_endpoint.interface
            && if backend.is_local() {
                // Some plugins put a router of their own before the node's pods.
                to_endpoint.on_link || (caller.outside && host.is_pod(endpoint))
            } else {
                // Other nodes route our pods' addresses to us; hosts outside the pod network may not.
                to_client.on_link && any_contains(&host.cluster_cidrs, endpoint)
            })
    }
}

fn connect(port: &Port, to: SocketAddr, source: Source, mark: Option<u32>) -> io::Result<Socket> {
    let socket = sys::socket(port.key.family, port.key.protocol)?;
    if port.key.protocol == Protocol::Tcp {
        super::tcp::configure(&socket)?;
        let _ = sys::defer_handshake(socket.as_fd());
    } else {
        let _ = sys::report_unreachable(socket.as_fd(), port.key.family);
    }
    if let Some(mark) = mark {
        socket.set_mark(mark)?;
    }
    if let Source::Client(_) = source {
        sys::set_transparent(&socket, port.key.family)?;
    }
    if let Source::Node(source) | Source::Client(source) = source {
        let _ = sys::share_source_ports(socket.as_fd()); // Linux 4.2
        socket.bind(&SocketAddr::new(source, 0).into())?;
    }
    match rustix::net::connect(&socket, &to) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(error) => Err(error.into()),
    }
}
