//! Brings listeners in line with rows of the routing table, and collects the changes of rules that follow.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io;
use std::mem::{replace, take};
use std::net::SocketAddr;
use std::sync::Arc;

use socket2::Socket;

use super::proxy_ports::ProxyPorts;
use crate::dataplane::{self, Binding, Dataplane};
use crate::intercept::{AddressSupport, Batch, Capabilities, InterceptModes, ProxyPort, Target};
use crate::model::{
    AcceptPolicy, Admission, Family, FrontendKind, Host, InterceptMode, ListenerId, ObjectName, PortKey, Protocol,
    RedirectMatch, Role, ServicePort, TrafficPolicy,
};
use crate::services::{ListenerPlan, plan_bound, plan_redirected};
use crate::stats;
use crate::sys::ReservedPorts;

pub struct Listeners {
    pub dataplane: Dataplane,
    pub modes: InterceptModes,
    pub proxy_ports: ProxyPorts,
    host: Arc<Host>,
    /// False until our first rules are in place. An earlier process's may lead flows to a port that it has left us.
    open: bool,
    redirects: HashMap<PortKey, Box<[(RedirectMatch, Target)]>>,
    /// Why a port is not served in full. These are tried again.
    faults: BTreeMap<PortKey, Vec<String>>,
    logged: HashMap<ObjectName, BTreeSet<String>>,
    /// Listeners that stay until the batch that leads their traffic elsewhere is in force.
    lingering: BTreeMap<ListenerId, u64>,
    /// Proxy ports that no rule guards yet, each with the batch that will.
    unguarded: HashMap<ProxyPort, u64>,
    /// The families whose rules can't be written. Their unguarded ports are shut, or anyone who can reach the node
    /// could use them.
    failing: BTreeSet<Family>,
    /// A worker may not have closed a socket yet whose address is wanted again.
    closing: bool,
    /// The reserved ports are read once in each update, and only if it needs a proxy port.
    has_read_reserved_ports: bool,
    health_ports: BTreeSet<u16>,
    batch: Batch,
}

impl Listeners {
    pub fn new(
        dataplane: Dataplane,
        modes: InterceptModes,
        proxy_ports: ProxyPorts,
        host: Arc<Host>,
        keep_source: bool,
    ) -> Self {
        dataplane.set_host(host.clone());
        stats::node::reset_no_local_endpoints(&modes.families());
        Self {
            dataplane,
            modes,
            proxy_ports,
            batch: Batch { sequence: 1, host: Some(host.clone()), keep_source, ..Batch::default() },
            host,
            open: false,
            redirects: HashMap::new(),
            faults: BTreeMap::new(),
            logged: HashMap::new(),
            lingering: BTreeMap::new(),
            unguarded: HashMap::new(),
            failing: BTreeSet::new(),
            closing: false,
            has_read_reserved_ports: false,
            health_ports: BTreeSet::new(),
        }
    }

    pub fn plans(&self, service_port: &ServicePort) -> Vec<ListenerPlan> {
        match self.modes.of(service_port.key.family).map(|capabilities| capabilities.mode) {
            None => Vec::new(),
            Some(InterceptMode::Direct) => plan_bound(service_port, &self.host),
            Some(InterceptMode::Nftables | InterceptMode::Iptables) => plan_redirected(service_port),
        }
    }

    pub fn host(&self) -> &Arc<Host> {
        &self.host
    }

    pub fn redirects_of(&self, key: &PortKey) -> &[(RedirectMatch, Target)] {
        self.redirects.get(key).map_or(&[], |redirects| redirects)
    }

    pub fn has_ports_in(&self, family: Family) -> bool {
        self.redirects.keys().any(|key| key.family == family)
    }

    fn address_support(&self, family: Family) -> AddressSupport {
        self.modes.of(family).map_or(AddressSupport::None, |capabilities| capabilities.address_support)
    }

    /// Gives every port the listeners that these ways need.
    pub fn change_modes(&mut self, modes: InterceptModes) {
        self.modes = modes;
        self.batch.follows_new_modes = true;
        self.apply_all();
    }

    fn apply_all(&mut self) {
        self.apply(&self.dataplane.service_ports().cloned().collect::<Vec<_>>(), &[]);
    }

    /// Takes on a predecessor's listeners without changing their state. Those not wanted are left in `sockets`.
    pub fn adopt(
        &mut self,
        service_ports: &[Arc<ServicePort>],
        sockets: &mut BTreeMap<ListenerId, Socket>,
    ) -> io::Result<()> {
        self.open = true;
        for service_port in service_ports {
            self.set_service_port(service_port);
            for plan in self.plans(service_port) {
                let id = ListenerId { port: service_port.key.clone(), role: plan.role };
                if let Some(socket) = sockets.remove(&id) {
                    self.dataplane.add_listener(&id, socket, plan.admission)?;
                }
            }
            for (_, address) in self.dataplane.listeners(&service_port.key) {
                self.proxy_ports.mark_used(proxy_port(&service_port.key, address.port()));
            }
        }
        self.read_reserved_ports();
        Ok(())
    }

    /// Returns whether it has changed.
    pub fn set_host(&mut self, host: &Arc<Host>) -> bool {
        if Arc::ptr_eq(host, &self.host) {
            return false;
        }
        self.host = host.clone();
        self.dataplane.set_host(host.clone());
        self.batch.host = Some(host.clone());
        true
    }

    pub fn apply(&mut self, service_ports: &[Arc<ServicePort>], removed: &[PortKey]) {
        self.has_read_reserved_ports = false;
        removed.iter().for_each(|key| self.remove(key));
        // All that goes is given up first, as another of these rows may be about to take its address.
        for service_port in service_ports {
            self.set_service_port(service_port);
            let wanted: HashSet<Role> = self.plans(service_port).iter().map(|plan| plan.role).collect();
            // From the end, where taking a listener out moves no others.
            for (role, _) in self.dataplane.listeners(&service_port.key).into_iter().rev() {
                let id = ListenerId { port: service_port.key.clone(), role };
                match (wanted.contains(&role), role) {
                    (true, _) => drop(self.lingering.remove(&id)),
                    (false, Role::Bound(_)) => self.close(&id),
                    (false, _) => drop(self.lingering.entry(id).or_insert(self.batch.sequence)),
                }
            }
        }
        service_ports.iter().for_each(|service_port| self.serve(service_port));
    }

    fn set_service_port(&mut self, service_port: &Arc<ServicePort>) {
        let old = self.dataplane.service_port(&service_port.key).cloned();
        if old.as_ref().is_none_or(|old| !Arc::ptr_eq(old, service_port)) {
            old.iter().for_each(|old| count_no_local_endpoints(old, -1.0));
            count_no_local_endpoints(service_port, 1.0);
            self.dataplane.set_port(service_port.clone());
        }
    }

    fn remove(&mut self, key: &PortKey) {
        self.dataplane.service_port(key).iter().for_each(|old| count_no_local_endpoints(old, -1.0));
        for (role, _) in self.dataplane.listeners(key).into_iter().rev() {
            self.close(&ListenerId { port: key.clone(), role });
        }
        self.dataplane.remove_port(key);
        self.batch.remove.extend(self.redirects.remove(key).iter().flatten().map(|(redirect, _)| *redirect));
        self.faults.remove(key);
        self.logged.remove(&key.service);
    }

    fn close(&mut self, id: &ListenerId) {
        let sequence = self.lingering.remove(id).unwrap_or(self.batch.sequence);
        if let Some(address) = self.address_of(id).filter(|_| !matches!(id.role, Role::Bound(_))) {
            self.proxy_ports.release(proxy_port(&id.port, address.port()), sequence);
        }
        self.dataplane.remove_listener(id);
        self.closing = true;
    }

    pub fn address_of(&self, id: &ListenerId) -> Option<SocketAddr> {
        self.dataplane.listener_address(id)
    }

    fn serve(&mut self, service_port: &ServicePort) {
        let (mut redirects, mut faults) = (Vec::new(), Vec::new());
        let mut without_outside = HashSet::new();
        for mut plan in self.plans(service_port) {
            let refuses = self.refuses_by_route(&plan);
            // While connections are open the route must stay, and then a reset is the only way to turn a client away.
            if refuses && service_port.key.protocol == Protocol::Tcp {
                let is_balanced = plan.redirects.iter().any(|(kind, _)| *kind == FrontendKind::LoadBalancerIp);
                plan.admission.accept_policy = service_port
                    .source_ranges
                    .clone()
                    .filter(|_| is_balanced)
                    .map_or(AcceptPolicy::Open, AcceptPolicy::Only);
            }
            match self.listen(&ListenerId { port: service_port.key.clone(), role: plan.role }, &plan) {
                Ok(port) => redirects.extend(plan.redirects.iter().map(|(kind, redirect)| {
                    (*redirect, Target { port, is_cluster_ip: *kind == FrontendKind::ClusterIp, refuses })
                })),
                Err(cause) => {
                    if let Some((kind, RedirectMatch { address, protocol, .. })) = plan.redirects.first() {
                        let fault = format!("{kind} {address}/{protocol} is not served: {cause}");
                        self.warn_once(&service_port.key.service, cause, &fault);
                        faults.push(fault);
                    }
                    without_outside.extend(plan.redirects.iter().filter(|(_, c)| c.outside).map(|(_, c)| c.address));
                }
            }
        }
        // Outsiders would otherwise fall through to the listener that their policy keeps them from.
        redirects.retain(|(redirect, _)| !without_outside.contains(&redirect.address));
        let old = self.redirects.insert(service_port.key.clone(), redirects.as_slice().into()).unwrap_or_default();
        if *old != *redirects {
            self.batch.remove.extend(old.iter().map(|(redirect, _)| *redirect));
            self.batch.set.extend(redirects);
        }
        for limitation in self.limitations(service_port) {
            self.warn_once(&service_port.key.service, limitation.clone(), &limitation);
        }
        self.faults.remove(&service_port.key);
        self.faults.extend((!faults.is_empty()).then(|| (service_port.key.clone(), faults)));
    }

    /// Once for each cause, however many of the Service's ports it hits.
    fn warn_once(&mut self, service: &ObjectName, cause: String, problem: &str) {
        if self.logged.entry(service.clone()).or_default().insert(cause) {
            tracing::warn!("Service {service}: {problem}");
        }
    }

    /// Over IPv4 the kernel sends no refusal from an address that the node does not have.
    fn refuses_by_route(&self, plan: &ListenerPlan) -> bool {
        let is_foreign =
            matches!(plan.role, Role::Bound(address) if address.is_ipv4() && !self.host.owns(address.ip()));
        is_foreign
            && self.address_support(Family::V4) == AddressSupport::Ports
            && plan.admission.accept_policy == AcceptPolicy::Refuse
    }

    /// Opens the listener if need be, sets its gate, and returns its port.
    fn listen(&mut self, id: &ListenerId, plan: &ListenerPlan) -> Result<u16, String> {
        let port = match (self.address_of(id), id.role) {
            (Some(address), _) => address.port(),
            (None, Role::Bound(address)) if !self.can_reach(plan, address) => {
                return Err(match self.address_support(id.port.family) {
                    AddressSupport::None => {
                        "the node does not have the address, and we may not add routes; run with CAP_NET_ADMIN"
                    }
                    _ => "this kernel could only take the address with all its ports, which are not ours",
                }
                .into());
            }
            // A closed port refuses by itself, and a host-network pod may need it in order to become ready.
            (None, Role::Bound(address))
                if plan.admission.accept_policy == AcceptPolicy::Refuse && self.host.owns(address.ip()) =>
            {
                return Ok(address.port());
            }
            (None, _) => {
                let (port, socket) = self.bind(id, plan)?;
                let admission = self.admission(id, port, plan).unwrap_or_else(|| shut(plan));
                self.dataplane.add_listener(id, socket, admission).map_err(|error| error.to_string())?;
                port
            }
        };
        if let Some(admission) = self.admission(id, port, plan)
            && let Err(error) = self.dataplane.admit(id, admission)
        {
            self.close(id);
            return Err(format!("cannot listen on port {port}: {error}"));
        }
        Ok(port)
    }

    /// `None` while the socket must stay as it is.
    fn admission(&self, id: &ListenerId, port: u16, plan: &ListenerPlan) -> Option<Admission> {
        let port = proxy_port(&id.port, port);
        if self.failing.contains(&port.family) && self.unguarded.contains_key(&port) {
            return Some(shut(plan));
        }
        (self.open || !self.proxy_ports.is_earlier(&port)).then(|| plan.admission.clone())
    }

    fn can_reach(&self, plan: &ListenerPlan, address: SocketAddr) -> bool {
        self.host.owns(address.ip())
            || match self.address_support(Family::of(address.ip())) {
                AddressSupport::Ports => true,
                AddressSupport::WholeClusterIps => {
                    plan.redirects.iter().all(|(kind, _)| *kind == FrontendKind::ClusterIp)
                }
                AddressSupport::None => false,
            }
    }

    fn bind(&mut self, id: &ListenerId, plan: &ListenerPlan) -> Result<(u16, Socket), String> {
        if !self.dataplane.has_room_for_listener() {
            return Err("no file is left for its listener; raise the limit on open files".into());
        }
        if !self.has_read_reserved_ports {
            self.read_reserved_ports();
        }
        let protocol = id.port.protocol;
        if !self.dataplane.is_within_quota(&id.port, self.proxy_ports.free(id.port.family, protocol)) {
            return Err(
                "the Service has so many ports that it has used up its share of listeners; raise the limit on \
                        open files, widen --proxy-port-range, or give it fewer"
                    .into(),
            );
        }
        let Role::Bound(address) = id.role else {
            let ip = id.port.family.unspecified();
            let bind = |port| dataplane::bind(Binding { protocol, address: (ip, port).into(), transparent: false });
            let (port, socket) = self.proxy_ports.take(plan, bind).map_err(|error| error.to_string())?;
            if !self.proxy_ports.is_earlier(&proxy_port(&id.port, port)) {
                self.unguarded.insert(proxy_port(&id.port, port), self.batch.sequence);
            }
            return Ok((port, socket));
        };
        if take(&mut self.closing) {
            drop(self.dataplane.pause());
        }
        let binding =
            Binding { protocol, address, transparent: self.address_support(id.port.family) != AddressSupport::None };
        dataplane::bind(binding).map(|socket| (address.port(), socket)).map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => format!(
                "another program has the port; find it with `ss -lnp --{} 'sport = :{}'` and bind it to one \
                 address, or give the Service another port",
                protocol.keyword(),
                address.port()
            ),
            _ => error.to_string(),
        })
    }

    /// A listener that is on a reserved port already stays there, as moving it would end its UDP flows.
    fn read_reserved_ports(&mut self) {
        self.has_read_reserved_ports = true;
        if !self.modes.all().any(Capabilities::uses_nat) {
            return;
        }
        // Without the sysctl nothing is reserved; after a passing failure the last value holds.
        let Ok(reserved) = ReservedPorts::read() else { return };
        let held = self.proxy_ports.set_reserved(reserved);
        if let Some(first) = held.first() {
            tracing::warn!(
                "net.ipv4.ip_local_reserved_ports reserves {} of the proxy ports that are in use, such as {first}; \
                 they stay in use, so as to drop no traffic. To free them, stop kube-splice and then start it",
                held.len()
            );
        }
    }

    /// What this Service asks for that the way in use can't give.
    pub fn limitations(&self, service_port: &ServicePort) -> Vec<String> {
        let family = service_port.key.family;
        let Some(Capabilities { mode, keep_source, .. }) = self.modes.of(family) else {
            let mode = self.modes.first().mode;
            return vec![format!(
                "its {family} addresses are not served: {mode} does not work for {family} on this node"
            )];
        };
        let is_local = service_port.shows_outsiders();
        let mut found = Vec::new();
        if is_local && !keep_source {
            found.push(format!(
                "despite externalTrafficPolicy: Local, backends see the node's address: keeping the client's takes \
                 connection marks and policy routing, which {mode} does not have here"
            ));
        }
        if is_local && *mode == InterceptMode::Direct && self.host.pod_interface.is_some() {
            found.push("direct can't tell pods by their interface, and goes by the pod CIDRs instead".into());
        }
        found
    }

    /// The ports that lack a listener, with the causes.
    pub fn faults(&self) -> &BTreeMap<PortKey, Vec<String>> {
        &self.faults
    }

    pub fn retry(&mut self) {
        self.read_reserved_ports();
        self.proxy_ports.search_again();
        let service_ports: Vec<_> =
            self.faults.keys().filter_map(|key| self.dataplane.service_port(key).cloned()).collect();
        self.apply(&service_ports, &[]);
    }

    pub fn set_earlier_dial_marks(&mut self, marks: BTreeSet<u32>) {
        self.batch.earlier_dial_marks = Some(marks);
    }

    pub fn set_health_ports(&mut self, ports: BTreeSet<u16>) {
        if ports != self.health_ports {
            self.health_ports.clone_from(&ports);
            self.batch.health_ports = Some(ports);
        }
    }

    pub fn take_batch(&mut self) -> Option<Batch> {
        let next = Batch { sequence: self.batch.sequence + 1, ..Batch::default() };
        (!self.batch.is_empty()).then(|| replace(&mut self.batch, next))
    }

    /// Takes note that every batch up to this one is in force, except in the `failing` families, and sets the gates
    /// that depend on it.
    pub fn written(&mut self, sequence: u64, failing: BTreeSet<Family>) {
        let is_in_force = |family: Family, batch: u64| batch <= sequence && !failing.contains(&family);
        let done = self.lingering.iter().filter(|(id, since)| is_in_force(id.port.family, **since));
        for id in done.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.close(&id);
        }
        self.unguarded.retain(|port, batch| !is_in_force(port.family, *batch));
        self.unguarded.shrink_to_fit();
        // Open even after a failure: an earlier process's rules may still lead here.
        if !self.open || self.failing != failing {
            self.open = true;
            self.failing = failing;
            self.apply_all();
        }
    }
}

fn proxy_port(key: &PortKey, port: u16) -> ProxyPort {
    ProxyPort { family: key.family, protocol: key.protocol, port }
}

fn shut(plan: &ListenerPlan) -> Admission {
    Admission { accept_policy: AcceptPolicy::Only([].into()), ..plan.admission.clone() }
}

fn count_no_local_endpoints(service_port: &ServicePort, change: f64) {
    if service_port.has_endpoints(TrafficPolicy::Cluster) && !service_port.has_endpoints(TrafficPolicy::Local) {
        for (name, policy) in
            [("internal", service_port.policies.internal), ("external", service_port.policies.external)]
        {
            if policy == TrafficPolicy::Local {
                stats::node::no_local_endpoints(name, service_port.key.family, change);
            }
        }
    }
}
