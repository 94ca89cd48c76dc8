//! All that is known at one moment of who has which address, and of the policies.

use std::net::IpAddr;
use std::sync::Arc;

use rpds::HashTrieMapSync;

use super::index::PolicyIndex;
use super::labels::Labels;
use super::network_policy::{Direction, NetworkPolicy};
use super::pod::Pod;
use crate::model::Host;

/// The maps share all but the changed path with those of the snapshot before, so publishing a change copies little.
#[derive(Clone, Default)]
pub struct Snapshot {
    /// Each snapshot of one table has a higher number than the one before.
    pub(super) generation: u64,
    pub(super) holders: HashTrieMapSync<IpAddr, Holder>,
    pub(super) namespaces: HashTrieMapSync<Arc<str>, Labels>,
    /// A namespace that is not in `namespaces` has no label but its name, rather than labels that we have yet to see.
    pub(super) has_all_namespaces: bool,
    /// The policies of each namespace that has any, for each direction.
    pub(super) policies: [HashTrieMapSync<Arc<str>, Arc<PolicyIndex>>; 2],
    pub(super) has_listed_pods: bool,
    pub(super) has_listed_namespaces: bool,
    /// A Pod is bound to this node, and has no address in the API yet.
    pub(super) has_pod_without_address: bool,
}

/// What the Pods say of an address.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Holder {
    Pod(Arc<Pod>),
    /// A host-network Pod has the address, so it is a node's, even if it is in the pod range.
    Node,
    /// The last Pod that had the address has ended, not long ago.
    Departed,
}

impl Holder {
    fn pod(&self) -> Option<&Pod> {
        match self {
            Self::Pod(pod) => Some(pod),
            Self::Node | Self::Departed => None,
        }
    }
}

/// One end of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Party<'a> {
    pub ip: IpAddr,
    pub identity: Identity<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Identity<'a> {
    ThisNode,
    Pod(&'a Pod),
    /// The address may be a pod's that the watch has not shown yet.
    Unseen,
    /// Another node, or a host outside the cluster.
    Other,
}

impl Snapshot {
    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn has_policies(&self) -> bool {
        Direction::ALL.into_iter().any(|direction| self.has_policies_for(direction))
    }

    pub fn has_policies_for(&self, direction: Direction) -> bool {
        !self.policies[direction as usize].is_empty()
    }

    /// This is false for a moment after a cluster's first policy has come, as neither is watched before.
    pub fn has_pods_and_namespaces(&self) -> bool {
        self.has_listed_pods && self.has_listed_namespaces
    }

    pub fn has_pod_without_address(&self) -> bool {
        self.has_pod_without_address
    }

    /// The Pod that has the address to itself.
    pub fn pod_at(&self, ip: IpAddr) -> Option<&Pod> {
        self.holders.get(&ip)?.pod()
    }

    /// Each address for which [`Self::pod_at`] has an answer.
    pub fn pods(&self) -> impl Iterator<Item = (IpAddr, &Pod)> {
        self.holders.iter().filter_map(|(ip, holder)| Some((*ip, holder.pod()?)))
    }

    /// Whether a host-network Pod has the address.
    pub fn is_a_node(&self, ip: IpAddr) -> bool {
        self.holders.get(&ip) == Some(&Holder::Node)
    }

    /// Whether the address was lately a pod's, and is nobody's now. That pod's connections may still have bytes to
    /// deliver, and can't be judged without it.
    pub fn has_departed(&self, ip: IpAddr) -> bool {
        self.holders.get(&ip) == Some(&Holder::Departed)
    }

    pub fn party(&self, ip: IpAddr, host: &Host) -> Party<'_> {
        let identity = match self.holders.get(&ip) {
            _ if host.owns(ip) => Identity::ThisNode,
            Some(Holder::Pod(pod)) => Identity::Pod(pod),
            Some(Holder::Node) => Identity::Other,
            Some(Holder::Departed) | None if host.is_pod(ip) || !self.has_listed_pods => Identity::Unseen,
            Some(Holder::Departed) | None => Identity::Other,
        };
        Party { ip, identity }
    }

    /// The policies that isolate the pod in this direction.
    pub(super) fn isolating<'a>(
        &'a self,
        pod: &'a Pod,
        direction: Direction,
    ) -> impl Iterator<Item = &'a NetworkPolicy> {
        let index = self.policies[direction as usize].get(&pod.name.namespace);
        index.into_iter().flat_map(|index| index.selecting(&pod.labels))
    }

    pub fn isolates(&self, pod: &Pod, direction: Direction) -> bool {
        self.isolating(pod, direction).next().is_some()
    }
}
