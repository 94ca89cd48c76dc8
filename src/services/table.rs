//! The routing table. An event marks the Services that it touches, and only those are worked out again.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::mem::take;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::SystemTime;

use ipnet::IpNet;

use super::claims::{Claim, Claims, Place};
use super::objects::{Service, Slice};
use super::{Entry, Event, endpoints};
use crate::model::{
    Family, Frontend, FrontendKind, HealthCheck, Node, ObjectName, PortKey, Protocol, ServicePort, any_contains,
};

/// Ports times endpoints in one family of one Service, at about 150 bytes each. Kubernetes is tested with 5,000
/// endpoints in a Service.
const MAX_BACKENDS: usize = 1 << 19;

#[derive(Debug, Default)]
pub struct Changes {
    /// New and changed rows.
    pub ports: Vec<Arc<ServicePort>>,
    pub removed: Vec<PortKey>,
    pub health_checks: Vec<(ObjectName, Option<HealthCheck>)>,
    /// What an operator should mend. Each is given once, until it has been mended and comes back.
    pub notices: Vec<String>,
    /// When the changes of endpoints among these were made.
    pub triggers: Vec<(Family, SystemTime)>,
}

/// What was last published of a Service.
#[derive(Default)]
struct Rows {
    ports: Vec<Arc<ServicePort>>,
    health_check: Option<HealthCheck>,
    notices: Vec<String>,
}

#[derive(Default)]
pub struct Table {
    node: Node,
    services: HashMap<ObjectName, Service>,
    slices: HashMap<ObjectName, Slice>,
    /// Sorted, so that the order of events can't decide between two copies of an endpoint.
    slices_of: HashMap<ObjectName, Vec<ObjectName>>,
    claims: Claims,
    rows: HashMap<ObjectName, Rows>,
    invalid_services: HashMap<ObjectName, String>,
    invalid_slices: HashMap<ObjectName, String>,
    services_listed: bool,
    slices_listed: bool,
    dirty: BTreeSet<ObjectName>,
    pending: Changes,
}

impl Table {
    pub fn node(&self) -> &Node {
        &self.node
    }

    pub fn is_complete(&self) -> bool {
        self.services_listed && self.slices_listed
    }

    pub fn ports(&self) -> impl Iterator<Item = &Arc<ServicePort>> {
        self.rows.values().flat_map(|rows| &rows.ports)
    }

    /// Everything that is wrong with a Service or its slices at present.
    pub fn notices_of(&self, name: &ObjectName) -> Vec<String> {
        let own = self.services.get(name).into_iter().flat_map(|service| &service.notices);
        let rows = self.rows.get(name).into_iter().flat_map(|rows| &rows.notices);
        let slices = self.slices_of(name).flat_map(|slice| &slice.notices);
        self.invalid_services.get(name).into_iter().chain(own).chain(rows).chain(slices).cloned().collect()
    }

    pub fn apply(&mut self, event: Event) {
        match event {
            Event::Service(name, entry) => self.set_service(name, entry),
            Event::Slice(name, entry) => self.set_slice(name, entry),
            Event::Services(list) => {
                let gone = missing_from(&list, self.services.keys().chain(self.invalid_services.keys()));
                gone.into_iter().chain(list).for_each(|(name, entry)| self.set_service(name, entry));
                self.services_listed = true;
            }
            Event::Slices(list) => {
                let gone = missing_from(&list, self.slices.keys().chain(self.invalid_slices.keys()));
                gone.into_iter().chain(list).for_each(|(name, entry)| self.set_slice(name, entry));
                self.slices_listed = true;
            }
            Event::Node(node) => {
                if (&node.zone, &node.ips) != (&self.node.zone, &self.node.ips) {
                    self.dirty.extend(self.services.keys().cloned());
                }
                self.node = node;
            }
        }
    }

    fn set_service(&mut self, name: ObjectName, entry: Entry<Service>) {
        let notices = &mut self.pending.notices;
        let Some(new) = accept("Service", &name, entry, &mut self.invalid_services, notices) else { return };
        if self.services.get(&name) == new.as_ref() {
            return;
        }
        let old = self.services.remove(&name);
        let lists = [&old, &new].map(|service| service.as_ref().map_or(&[][..], |service| &service.notices));
        notices.extend(fresh(format_args!("Service {name}"), lists));
        for (place, claim) in old.iter().flat_map(|service| claims_of(&name, service)) {
            self.claims.remove(place, &claim);
            self.dirty.extend(self.claims.affected_by(place).cloned());
        }
        for (place, claim) in new.iter().flat_map(|service| claims_of(&name, service)) {
            self.dirty.extend(self.claims.affected_by(place).cloned());
            self.claims.add(place, claim);
        }
        self.services.extend(new.map(|service| (name.clone(), service)));
        self.dirty.insert(name);
    }

    fn set_slice(&mut self, name: ObjectName, entry: Entry<Slice>) {
        let notices = &mut self.pending.notices;
        let Some(new) = accept("EndpointSlice", &name, entry, &mut self.invalid_slices, notices) else { return };
        if self.slices.get(&name) == new.as_ref() {
            return;
        }
        let old = self.slices.remove(&name);
        let lists = [&old, &new].map(|slice| slice.as_ref().map_or(&[][..], |slice| &slice.notices));
        notices.extend(fresh(format_args!("EndpointSlice {name}"), lists));
        if let Some(old) = &old {
            if let Some(names) = self.slices_of.get_mut(&old.service) {
                names.retain(|other| *other != name);
                if names.is_empty() {
                    self.slices_of.remove(&old.service);
                }
            }
            self.dirty.insert(old.service.clone());
        }
        if let Some(new) = new {
            if self.is_complete() && new.triggered != old.and_then(|old| old.triggered) {
                self.pending.triggers.extend(new.triggered.map(|time| (new.family, time)));
            }
            let names = self.slices_of.entry(new.service.clone()).or_insert_with(|| Vec::with_capacity(1));
            names.insert(names.partition_point(|other| *other < name), name.clone());
            self.dirty.insert(new.service.clone());
            self.slices.insert(name, new);
        }
    }

    /// Everything that has changed since the last call; nothing until both lists are complete.
    pub fn take_changes(&mut self) -> Option<Changes> {
        if !self.is_complete() {
            return None;
        }
        let mut changes = take(&mut self.pending);
        for name in take(&mut self.dirty) {
            let old = self.rows.remove(&name).unwrap_or_default();
            let new = self.services.get(&name).map(|service| self.rows_of(&name, service));
            let (keep, mut new) = (new.is_some(), new.unwrap_or_default());
            let mut before: BTreeMap<_, _> = old.ports.iter().map(|port| (&port.key, port)).collect();
            for port in &mut new.ports {
                match before.remove(&port.key) {
                    Some(same) if same == port => *port = same.clone(),
                    _ => changes.ports.push(port.clone()),
                }
            }
            changes.removed.extend(before.into_keys().cloned());
            changes.notices.extend(fresh(format_args!("Service {name}"), [&old.notices, &new.notices]));
            if old.health_check != new.health_check {
                changes.health_checks.push((name.clone(), new.health_check.clone()));
            }
            if keep {
                self.rows.insert(name, new);
            }
        }
        Some(changes)
    }

    fn slices_of(&self, name: &ObjectName) -> impl Iterator<Item = &Slice> {
        self.slices_of.get(name).into_iter().flatten().filter_map(|slice| self.slices.get(slice))
    }

    fn rows_of(&self, name: &ObjectName, service: &Service) -> Rows {
        let mut rows = Rows::default();
        let (most_endpoints, mut is_cut) = (MAX_BACKENDS / service.ports.len().max(1), false);
        for family in families_of(service) {
            let source_ranges = self.source_ranges(service, family);
            for spec in &service.ports {
                let key = PortKey { service: name.clone(), name: spec.name.clone(), protocol: spec.protocol, family };
                let (mut frontends, mut node_port_taken_on) = (Vec::new(), Vec::new());
                for frontend in frontends_of(service, family, spec.port, spec.node_port) {
                    let place = Place::new(spec.protocol, frontend.address);
                    match self.claims.winner(place) {
                        Some(winner) if (&winner.service, &winner.port_name) != (name, &spec.name) => {
                            rows.notices.push(conflict(frontend, spec.protocol));
                            continue;
                        }
                        _ if frontend.kind == FrontendKind::NodePort => {
                            node_port_taken_on = self.claims.exact_rivals(place);
                        }
                        _ => {}
                    }
                    frontends.push(frontend);
                }
                frontends.shrink_to_fit();
                let mut candidates: Vec<_> =
                    endpoints::candidates(&key, self.slices_of(name)).take(most_endpoints + 1).collect();
                is_cut |= candidates.len() > most_endpoints;
                candidates.truncate(most_endpoints);
                rows.ports.push(Arc::new(ServicePort {
                    endpoints: endpoints::select(candidates, self.node.zone.as_deref()),
                    key,
                    port: spec.port,
                    frontends,
                    node_port_taken_on,
                    source_ranges: source_ranges.clone(),
                    policies: service.policies,
                }));
            }
        }
        if is_cut {
            rows.notices.push(format!(
                "only its first {most_endpoints} endpoints are used, as ports times endpoints may be at most \
                 {MAX_BACKENDS}; split its ports among several Services"
            ));
        }
        rows.health_check = service.health_check_node_port.map(|node_port| {
            // A dual-stack pod has an address in each family and is still one pod.
            let in_family = |family| {
                let endpoints = rows.ports.iter().filter(|p| p.key.family == family).flat_map(|p| &p.endpoints);
                endpoints.filter(|e| e.local && e.ready).map(|e| e.address.ip()).collect::<HashSet<_>>().len()
            };
            let has_ports = |family: &Family| rows.ports.iter().any(|port| port.key.family == *family);
            let families = Family::ALL.into_iter().filter(has_ports).collect();
            HealthCheck { node_port, families, local_endpoints: in_family(Family::V4).max(in_family(Family::V6)) }
        });
        rows
    }

    fn source_ranges(&self, service: &Service, family: Family) -> Option<Arc<[IpNet]>> {
        let mut ranges: Vec<_> = service.source_ranges.iter().copied().filter(|net| family.holds(net)).collect();
        if (ranges.is_empty() && !service.unreadable_range) || ranges.iter().any(|net| net.prefix_len() == 0) {
            return None;
        }
        // A node that holds a load-balancer IP itself uses it as the source of its own connections there.
        if self.node.ips.iter().any(|ip| any_contains(&ranges, *ip)) {
            let balanced = service.ips.iter().filter(|(kind, _)| *kind == FrontendKind::LoadBalancerIp);
            ranges.extend(balanced.map(|(_, ip)| IpNet::from(*ip)).filter(|net| family.holds(net)));
        }
        Some(IpNet::aggregate(&ranges).into())
    }
}

/// The version to store, or `None` to keep the last one.
fn accept<T>(
    kind: &str,
    name: &ObjectName,
    entry: Entry<T>,
    invalid: &mut HashMap<ObjectName, String>,
    notices: &mut Vec<String>,
) -> Option<Option<T>> {
    let earlier = invalid.remove(name);
    match entry {
        Entry::Present(object) => Some(Some(object)),
        Entry::Absent => Some(None),
        Entry::Invalid(cause) => {
            if earlier.as_deref().map(without_place) != Some(without_place(&cause)) {
                notices.push(format!("{kind} {name} is skipped: {cause}"));
            }
            invalid.insert(name.clone(), cause);
            None
        }
    }
}

fn without_place(cause: &str) -> &str {
    cause.rsplit_once(" (").filter(|_| cause.ends_with(')')).map_or(cause, |(cause, _)| cause)
}

fn fresh(object: std::fmt::Arguments<'_>, [old, new]: [&[String]; 2]) -> Vec<String> {
    let mut known: HashSet<_> = old.iter().collect();
    new.iter().filter(|notice| known.insert(notice)).map(|notice| format!("{object}: {notice}")).collect()
}

fn missing_from<'a, T>(
    list: &[(ObjectName, Entry<T>)],
    known: impl Iterator<Item = &'a ObjectName>,
) -> Vec<(ObjectName, Entry<T>)> {
    let listed: HashSet<_> = list.iter().map(|(name, _)| name).collect();
    known.filter(|name| !listed.contains(name)).map(|name| (name.clone(), Entry::Absent)).collect()
}

fn conflict(Frontend { kind, address }: Frontend, protocol: Protocol) -> String {
    let place = if kind == FrontendKind::NodePort { address.port().to_string() } else { address.to_string() };
    format!(
        "{kind} {place}/{protocol} is not served: another Service port has a better claim to it; \
         `kube-splice explain` on the address names it"
    )
}

fn families_of(service: &Service) -> impl Iterator<Item = Family> {
    service.ips.iter().filter(|(kind, _)| *kind == FrontendKind::ClusterIp).map(|(_, ip)| Family::of(*ip))
}

fn frontends_of(
    service: &Service,
    family: Family,
    port: u16,
    node_port: Option<u16>,
) -> impl Iterator<Item = Frontend> {
    let frontend = |kind, ip: IpAddr, port| Frontend { kind, address: SocketAddr::new(ip, port) };
    let ips = service.ips.iter().filter(move |(_, ip)| Family::of(*ip) == family);
    let node_port = node_port.map(|port| frontend(FrontendKind::NodePort, family.unspecified(), port));
    ips.map(move |(kind, ip)| frontend(*kind, *ip, port)).chain(node_port)
}

fn claims_of(name: &ObjectName, service: &Service) -> Vec<(Place, Claim)> {
    let mut claims = Vec::new();
    for (family, spec) in families_of(service).flat_map(|family| service.ports.iter().map(move |spec| (family, spec))) {
        for Frontend { kind, address } in frontends_of(service, family, spec.port, spec.node_port) {
            let claim = Claim { kind, created: service.created, service: name.clone(), port_name: spec.name.clone() };
            claims.push((Place::new(spec.protocol, address), claim));
        }
    }
    claims
}
