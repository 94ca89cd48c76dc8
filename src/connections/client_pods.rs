//! Finds the Pod behind a client's address, from the watch of Pods where there is one, and else from EndpointSlices.
//!
//! A connection can outlive its Pod, and the address then passes to another. So each address has a short history, and a
//! connection gets the name that its address had when it began. Nothing is decided by these names.

mod tenancy;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;

use crate::balance::Millis;
use crate::model::{Endpoint, Host, ObjectName, ServicePort};
use crate::policy::{Affected, Snapshot};
use tenancy::{Tenancy, Tenant, Watched};

/// So many addresses are remembered after their Pods have gone.
const MAX_VACANT: usize = 1024;
/// This is twice the most Pods that nodes are set up for, in two families, and the vacant addresses.
const MAX_ADDRESSES_OF_NODE: usize = 2048 + MAX_VACANT;

/// Whose addresses are followed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Scope {
    /// A Pod's Service traffic is taken on its own node, so these are nearly all clients, and they take little memory.
    #[default]
    ThisNode,
    /// The Pods of other nodes come only through node ports and external addresses.
    Cluster,
}

/// The main loop writes this, and the threads that describe connections read it. No worker takes its lock.
#[derive(Default)]
pub struct ClientPods(Mutex<Table>);

#[derive(Default)]
struct Table {
    scope: Scope,
    host: Arc<Host>,
    addresses: HashMap<IpAddr, Tenancy>,
    /// The addresses that have lost their Pods, oldest first. Some may have one again.
    vacated: VecDeque<IpAddr>,
    /// Until this is set, Pods count as having always had their addresses, for the sake of inherited connections.
    has_history: bool,
}

impl ClientPods {
    pub fn new(scope: Scope) -> Self {
        Self(Mutex::new(Table { scope, ..Table::default() }))
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Says that the cluster's present state has been entered, so that all which follows is a change.
    pub fn begin_history(&self) {
        self.table().has_history = true;
    }

    pub fn set_host(&self, host: Arc<Host>) {
        self.table().host = host;
    }

    /// Follows a Service port from one version to the next. A new port has no `old`, and a deleted one no `new`.
    pub fn follow_port(&self, old: Option<&ServicePort>, new: Option<&ServicePort>, now: Millis) {
        let mut table = self.table();
        let scope = table.scope;
        // The new ones go in first, so that a Pod that stays never seems to have left.
        for (ip, tenant) in tenants_of(new, old, scope) {
            table.change(ip, now, |tenancy| tenancy.list(tenant));
        }
        for (ip, tenant) in tenants_of(old, new, scope) {
            table.change(ip, now, |tenancy| tenancy.unlist(&tenant));
        }
    }

    pub fn follow_pods(&self, snapshot: &Snapshot, affected: &Affected, now: Millis) {
        let mut table = self.table();
        let ips: Vec<IpAddr> = match affected {
            Affected::Addresses(ips) => ips.iter().copied().collect(),
            Affected::All => {
                let new = snapshot.pods().filter(|(_, pod)| pod.is_local || table.scope == Scope::Cluster);
                new.map(|(ip, _)| ip).chain(table.addresses.keys().copied()).collect()
            }
        };
        for ip in ips {
            let watched = match snapshot.pod_at(ip) {
                Some(pod) if pod.is_local || table.scope == Scope::Cluster => Watched::Pod(pod.name.clone()),
                Some(_) => Watched::NoPod,
                None if snapshot.is_a_node(ip) || snapshot.has_departed(ip) => Watched::NoPod,
                None => Watched::Unknown,
            };
            if matches!(watched, Watched::Pod(_)) || table.addresses.contains_key(&ip) {
                table.change(ip, now, |tenancy| tenancy.set_watched(watched));
            }
        }
    }

    /// The Pod behind a connection from this address that began at this time.
    pub fn pod_at(&self, ip: IpAddr, started: Millis) -> Option<ObjectName> {
        let table = self.table();
        let tenant = table.addresses.get(&ip)?.tenant_at(started)?;
        let host = &table.host;
        // Host-network Pods share their node's addresses with each other, and with all that the node masquerades.
        let is_node =
            host.owns(ip) || host.node_ips.contains(&ip) || (tenant.may_be_other_node && may_be_node(host, ip));
        (!is_node).then(|| tenant.pod.clone())
    }

    /// The addresses that such a Pod has or has had.
    pub fn addresses_of(&self, is_meant: &dyn Fn(&ObjectName) -> bool) -> Vec<IpAddr> {
        let table = self.table();
        table.addresses.iter().filter(|(_, tenancy)| tenancy.pods().any(is_meant)).map(|(ip, _)| *ip).collect()
    }
}

impl Table {
    fn change(&mut self, ip: IpAddr, now: Millis, change: impl FnOnce(&mut Tenancy)) {
        let is_full = self.scope == Scope::ThisNode && self.addresses.len() >= MAX_ADDRESSES_OF_NODE;
        if is_full && !self.addresses.contains_key(&ip) {
            return;
        }
        let tenancy = self.addresses.entry(ip).or_default();
        change(tenancy);
        tenancy.note(if self.has_history { now } else { 0 });
        if tenancy.is_vacant() && !tenancy.is_queued {
            tenancy.is_queued = true;
            self.vacated.push_back(ip);
        }
        if self.vacated.len() > MAX_VACANT
            && let Some(oldest) = self.vacated.pop_front()
            && let Some(tenancy) = self.addresses.get_mut(&oldest)
        {
            tenancy.is_queued = false;
            if tenancy.is_vacant() {
                self.addresses.remove(&oldest);
            }
        }
    }
}

/// Where pods and nodes draw from one range, as in some clouds, the range of pods alone proves nothing.
fn may_be_node(host: &Host, ip: IpAddr) -> bool {
    let mut node_subnets = host.addresses.iter().filter(|address| host.node_ips.contains(&address.ip));
    !host.is_pod(ip) || node_subnets.any(|address| address.subnet.contains(&ip))
}

/// The Pods that `port` lists, and that `other` does not list in the same way.
fn tenants_of<'a>(
    port: Option<&'a ServicePort>,
    other: Option<&'a ServicePort>,
    scope: Scope,
) -> impl Iterator<Item = (IpAddr, Tenant)> {
    let others = other.map_or(&[][..], |other| &other.endpoints);
    let is_unchanged = move |endpoint: &Endpoint| {
        let found = others.binary_search_by_key(&endpoint.address, |other| other.address).map(|index| &others[index]);
        found.is_ok_and(|other| {
            (&other.pod, other.local, other.has_node) == (&endpoint.pod, endpoint.local, endpoint.has_node)
        })
    };
    port.into_iter().flat_map(move |port| {
        let in_scope = port.endpoints.iter().filter(move |one| scope == Scope::Cluster || one.local || !one.has_node);
        in_scope.filter_map(move |endpoint| {
            let text = endpoint.pod.as_ref().filter(|_| !is_unchanged(endpoint))?;
            let pod = match text.split_once('/') {
                Some((namespace, name)) => ObjectName::new(namespace, name),
                None => ObjectName { namespace: port.key.service.namespace.clone(), name: text.clone() },
            };
            Some((endpoint.address.ip(), Tenant { pod, may_be_other_node: !endpoint.local }))
        })
    })
}
