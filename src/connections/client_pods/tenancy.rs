//! Which Pods have had one address, and when.

use crate::balance::Millis;
use crate::model::ObjectName;

/// A Pod's containers run a moment before the API shows its address, and many connect at once.
const API_DELAY: Millis = 3_000;
/// Connections that began before so many changes get no name.
const MAX_HISTORY: usize = 6;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tenant {
    pub pod: ObjectName,
    /// Only an EndpointSlice says so, and they also list a host-network Pod, with the address of its node.
    pub may_be_other_node: bool,
}

#[derive(Default)]
pub struct Tenancy {
    /// The Pods that EndpointSlices name at this address, each with the number of Service ports that list it.
    listed: Vec<(Tenant, u32)>,
    /// What the watch of Pods says, which is the better source.
    watched: Watched,
    /// Each change with its time, oldest first.
    history: Vec<(Millis, Option<Tenant>)>,
    /// The history has lost its beginning.
    has_forgotten: bool,
    /// The address is in the queue of those that will be removed if they stay vacant.
    pub is_queued: bool,
}

#[derive(Default)]
pub enum Watched {
    #[default]
    Unknown,
    Pod(ObjectName),
    /// The address is a node's, or its Pod has ended.
    NoPod,
}

impl Tenancy {
    pub fn list(&mut self, tenant: Tenant) {
        match self.listed.iter_mut().find(|(listed, _)| *listed == tenant) {
            Some((_, count)) => *count += 1,
            None => {
                self.listed.reserve_exact(1);
                self.listed.push((tenant, 1));
            }
        }
    }

    pub fn unlist(&mut self, tenant: &Tenant) {
        self.listed.retain_mut(|(listed, count)| {
            *count -= u32::from(listed == tenant);
            *count > 0
        });
    }

    pub fn set_watched(&mut self, watched: Watched) {
        self.watched = watched;
    }

    pub fn is_vacant(&self) -> bool {
        self.listed.is_empty() && !matches!(self.watched, Watched::Pod(_))
    }

    /// Enters the present tenant into the history.
    pub fn note(&mut self, now: Millis) {
        let tenant = match (&self.watched, &self.listed[..]) {
            (Watched::Pod(pod), _) => Some(Tenant { pod: pod.clone(), may_be_other_node: false }),
            (Watched::Unknown, [(first, _), others @ ..]) if others.iter().all(|(other, _)| other.pod == first.pod) => {
                Some(first.clone())
            }
            // Slices that disagree don't tell which of them is out of date.
            (Watched::Unknown | Watched::NoPod, _) => None,
        };
        self.history.pop_if(|(since, _)| *since == now);
        if self.history.last().and_then(|(_, last)| last.as_ref()) != tenant.as_ref() {
            if self.history.len() == MAX_HISTORY {
                self.history.remove(0);
                self.has_forgotten = true;
            }
            self.history.reserve_exact(1);
            self.history.push((now, tenant));
        }
    }

    /// The tenant for a connection that began at this time.
    pub fn tenant_at(&self, started: Millis) -> Option<&Tenant> {
        let (earlier, later) = self.history.split_at(self.history.partition_point(|(since, _)| *since <= started));
        match (earlier.last(), later.first()) {
            (Some((_, Some(tenant))), _) => Some(tenant),
            (None, _) if self.has_forgotten => None,
            (_, Some((since, next))) if *since <= started + API_DELAY => next.as_ref(),
            _ => None,
        }
    }

    pub fn pods(&self) -> impl Iterator<Item = &ObjectName> {
        self.history.iter().filter_map(|(_, tenant)| Some(&tenant.as_ref()?.pod))
    }
}
