//! Brings listeners in line with rows of the routing table, and collects the changes of rules that follow.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io;
use std::mem::{replace, take};
use std::net::SocketAddr;
use std::sync::Arc;

use socket2::Socket;

use super::proxy_ports::ProxyPorts;
use crate::dataplane::{self, Binding, Dataplane};
use crate::intercept::{Batch, Capabilities, ProxyPort, Reach, Target, Ways};
use crate::model::{
    Admission, Capture, Family, FrontendKind, Gate, Host, ListenerId, ObjectName, PortKey, Protocol, Role, ServicePort,
    TrafficPolicy, Way,
};
use crate::routing::{ListenerPlan, plan_bound, plan_redirected};
use crate::stats;
use crate::sys::ReservedPorts;

pub struct Services {
    pub dataplane: Dataplane,
    pub ways: Ways,
    pub proxy_ports: ProxyPorts,
    host: Arc<Host>,
    /// False until our first rules are in place. An earlier process's may lead flows to a port that it has left us.
    open: bool,
    captures: HashMap<PortKey, Box<[(Capture, Target)]>>,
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

impl Services {
    pub fn new(dataplane: Dataplane, ways: Ways, proxy_ports: ProxyPorts, host: Arc<Host>, keep_source: bool) -> Self {
        dataplane.set_host(host.clone());
        stats::node::reset_no_local_endpoints(&ways.families());
        Self {
            dataplane,
            ways,
            proxy_ports,
            batch: Batch { sequence: 1, host: Some(host.clone()), keep_source, ..Batch::default() },
            host,
            open: false,
            captures: HashMap::new(),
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

    pub fn plans(&self, row: &ServicePort) -> Vec<ListenerPlan> {
        match self.ways.of(row.key.family).map(|capabilities| capabilities.way) {
            None => Vec::new(),
            Some(Way::Direct) => plan_bound(row, &self.host),
            Some(Way::Nftables | Way::Iptables) => plan_redirected(row),
        }
    }

    pub fn host(&self) -> &Arc<Host> {
        &self.host
    }

    pub fn captures_of(&self, key: &PortKey) -> &[(Capture, Target)] {
        self.captures.get(key).map_or(&[], |captures| captures)
    }

    pub fn has_ports_in(&self, family: Family) -> bool {
        self.captures.keys().any(|key| key.family == family)
    }

    fn reach(&self, family: Family) -> Reach {
        self.ways.of(family).map_or(Reach::None, |capabilities| capabilities.reach)
    }

    /// Gives every port the listeners that these ways need.
    pub fn change_ways(&mut self, ways: Ways) {
        self.ways = ways;
        self.batch.follows_new_ways = true;
        self.apply_all();
    }

    fn apply_all(&mut self) {
        self.apply(&self.dataplane.rows().cloned().collect::<Vec<_>>(), &[]);
    }

    /// Takes on a predecessor's listeners without changing their state. Those not wanted are left in `sockets`.
    pub fn adopt(&mut self, rows: &[Arc<ServicePort>], sockets: &mut BTreeMap<ListenerId, Socket>) -> io::Result<()> {
        self.open = true;
        for row in rows {
            self.set_row(row);
            for plan in self.plans(row) {
                let id = ListenerId { port: row.key.clone(), role: plan.role };
                if let Some(socket) = sockets.remove(&id) {
                    self.dataplane.add_listener(&id, socket, plan.admission)?;
                }
            }
            for (_, address) in self.dataplane.listeners(&row.key) {
                self.proxy_ports.mark_used(proxy_port(&row.key, address.port()));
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

    pub fn apply(&mut self, rows: &[Arc<ServicePort>], removed: &[PortKey]) {
        self.has_read_reserved_ports = false;
        removed.iter().for_each(|key| self.remove(key));
        // All that goes is given up first, as another of these rows may be about to take its address.
        for row in rows {
            self.set_row(row);
            let wanted: HashSet<Role> = self.plans(row).iter().map(|plan| plan.role).collect();
            // From the end, where taking a listener out moves no others.
            for (role, _) in self.dataplane.listeners(&row.key).into_iter().rev() {
                let id = ListenerId { port: row.key.clone(), role };
                match (wanted.contains(&role), role) {
                    (true, _) => drop(self.lingering.remove(&id)),
                    (false, Role::Bound(_)) => self.close(&id),
                    (false, _) => drop(self.lingering.entry(id).or_insert(self.batch.sequence)),
                }
            }
        }
        rows.iter().for_each(|row| self.serve(row));
    }

    fn set_row(&mut self, row: &Arc<ServicePort>) {
        let old = self.dataplane.row(&row.key).cloned();
        if old.as_ref().is_none_or(|old| !Arc::ptr_eq(old, row)) {
            old.iter().for_each(|old| count_no_local_endpoints(old, -1.0));
            count_no_local_endpoints(row, 1.0);
            self.dataplane.set_port(row.clone());
        }
    }

    fn remove(&mut self, key: &PortKey) {
        self.dataplane.row(key).iter().for_each(|old| count_no_local_endpoints(old, -1.0));
        for (role, _) in self.dataplane.listeners(key).into_iter().rev() {
            self.close(&ListenerId { port: key.clone(), role });
        }
        self.dataplane.remove_port(key);
        self.batch.remove.extend(self.captures.remove(key).iter().flatten().map(|(capture, _)| *capture));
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

    fn serve(&mut self, row: &ServicePort) {
        let (mut captures, mut faults) = (Vec::new(), Vec::new());
        let mut without_outside = HashSet::new();
        for mut plan in self.plans(row) {
            let refuses = self.refuses_by_route(&plan);
            // While connections are open the route must stay, and then a reset is the only way to turn a client away.
            if refuses && row.key.protocol == Protocol::Tcp {
                let is_balanced = plan.captures.iter().any(|(kind, _)| *kind == FrontendKind::LoadBalancerIp);
                plan.admission.gate = row.source_ranges.clone().filter(|_| is_balanced).map_or(Gate::Open, Gate::Only);
            }
            match self.listen(&ListenerId { port: row.key.clone(), role: plan.role }, &plan) {
                Ok(port) => captures.extend(plan.captures.iter().map(|(kind, capture)| {
                    (*capture, Target { port, is_cluster_ip: *kind == FrontendKind::ClusterIp, refuses })
                })),
                Err(cause) => {
                    if let Some((kind, Capture { address, protocol, .. })) = plan.captures.first() {
                        let fault = format!("{kind} {address}/{protocol} is not served: {cause}");
                        self.warn_once(&row.key.service, cause, &fault);
                        faults.push(fault);
                    }
                    without_outside.extend(plan.captures.iter().filter(|(_, c)| c.outside).map(|(_, c)| c.address));
                }
            }
        }
        // Outsiders would otherwise fall through to the listener that their policy keeps them from.
        captures.retain(|(capture, _)| !without_outside.contains(&capture.address));
        let old = self.captures.insert(row.key.clone(), captures.as_slice().into()).unwrap_or_default();
        if *old != *captures {
            self.batch.remove.extend(old.iter().map(|(capture, _)| *capture));
            self.batch.set.extend(captures);
        }
        for limitation in self.limitations(row) {
            self.warn_once(&row.key.service, limitation.clone(), &limitation);
        }
        self.faults.remove(&row.key);
        self.faults.extend((!faults.is_empty()).then(|| (row.key.clone(), faults)));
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
        is_foreign && self.reach(Family::V4) == Reach::Ports && plan.admission.gate == Gate::Refuse
    }

    /// Opens the listener if need be, sets its gate, and returns its port.
    fn listen(&mut self, id: &ListenerId, plan: &ListenerPlan) -> Result<u16, String> {
        let port = match (self.address_of(id), id.role) {
            (Some(address), _) => address.port(),
            (None, Role::Bound(address)) if !self.can_reach(plan, address) => {
                return Err(match self.reach(id.port.family) {
                    Reach::None => {
                        "the node does not have the address, and we may not add routes; run with CAP_NET_ADMIN"
                    }
                    _ => "this kernel could only take the address with all its ports, which are not ours",
                }
                .into());
            }
            // A closed port refuses by itself, and a host-network pod may need it in order to become ready.
            (None, Role::Bound(address)) if plan.admission.gate == Gate::Refuse && self.host.owns(address.ip()) => {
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
            || match self.reach(Family::of(address.ip())) {
                Reach::Ports => true,
                Reach::WholeClusterIps => plan.captures.iter().all(|(kind, _)| *kind == FrontendKind::ClusterIp),
                Reach::None => false,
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
        if !self.dataplane.is_within_share(&id.port, self.proxy_ports.free(id.port.family, protocol)) {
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
        let binding = Binding { protocol, address, transparent: self.reach(id.port.family) != Reach::None };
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
        if !self.ways.all().any(Capabilities::redirects) {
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
    pub fn limitations(&self, row: &ServicePort) -> Vec<String> {
        let family = row.key.family;
        let Some(Capabilities { way, keep_source, .. }) = self.ways.of(family) else {
            let way = self.ways.first().way;
            return vec![format!(
                "its {family} addresses are not served: {way} does not work for {family} on this node"
            )];
        };
        let is_local = row.shows_outsiders();
        let mut found = Vec::new();
        if is_local && !keep_source {
            found.push(format!(
                "despite externalTrafficPolicy: Local, backends see the node's address: keeping the client's takes \
                 connection marks and policy routing, which {way} does not have here"
            ));
        }
        if is_local && *way == Way::Direct && self.host.pod_interface.is_some() {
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
        let rows: Vec<_> = self.faults.keys().filter_map(|key| self.dataplane.row(key).cloned()).collect();
        self.apply(&rows, &[]);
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
    Admission { gate: Gate::Only([].into()), ..plan.admission.clone() }
}

fn count_no_local_endpoints(row: &ServicePort, change: f64) {
    if row.has_endpoints(TrafficPolicy::Cluster) && !row.has_endpoints(TrafficPolicy::Local) {
        for (name, policy) in [("internal", row.policies.internal), ("external", row.policies.external)] {
            if policy == TrafficPolicy::Local {
                stats::node::no_local_endpoints(name, row.key.family, change);
            }
        }
    }
}
