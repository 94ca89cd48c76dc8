//! The choice of an endpoint. Time and chance are arguments, so nothing here needs a socket or a sleep.

mod affinity;
mod backend;
mod candidates;
mod pod_name;
mod pools;
#[cfg(test)]
mod tests;
mod time;

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use arc_swap::ArcSwap;

use affinity::Affinity;
pub use backend::{Backend, EndpointGuard};
pub use candidates::Candidates;
use candidates::{Subset, SubsetCursors};
use pools::Pools;
pub use time::Millis;

use crate::model::{Algorithm, Endpoint, Policies, TrafficPolicy};

/// The balancer of one Service port. All workers share it, which is what keeps round robin exact.
#[derive(Default)]
pub struct Balancer {
    pools: ArcSwap<Pools>,
    /// The position of round robin in the Cluster set and in the Local set.
    cursors: [AtomicUsize; 2],
    subset_cursors: Mutex<SubsetCursors>,
    /// A dial takes this lock only under ClientIP affinity, and makes no system call while it holds it.
    affinity: Mutex<Affinity>,
}

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub policy: TrafficPolicy,
    pub client: IpAddr,
    /// Without these, the client may use any endpoint of its traffic policy.
    pub candidates: Option<&'a Candidates>,
    /// The endpoints that this connection has dialled already.
    pub tried: &'a [SocketAddr],
    pub now: Millis,
}

fn find(backends: &[Arc<Backend>], address: SocketAddr) -> Option<&Arc<Backend>> {
    backends.binary_search_by_key(&address, |backend| backend.address).ok().map(|index| &backends[index])
}

impl Balancer {
    /// Publishes a new snapshot. `endpoints` must be sorted by address.
    pub fn update(&self, endpoints: &[Endpoint], policies: Policies, now: Millis) {
        let old = self.pools.load();
        let backend_of = |endpoint: &Endpoint| {
            let backend = find(&old.all, endpoint.address).cloned().unwrap_or_else(|| Backend::new(endpoint.address));
            backend.set_place(endpoint, now);
            if endpoint.may_keep_connections() {
                backend.mark_serving();
            } else {
                backend.mark_left(now);
            }
            backend
        };
        let mut all: Vec<_> = endpoints.iter().map(backend_of).collect();
        let by_policy = [TrafficPolicy::Cluster, TrafficPolicy::Local].map(|policy| {
            let members = all.iter().zip(endpoints).filter(|(_, endpoint)| endpoint.in_set(policy));
            members.map(|(backend, _)| backend.clone()).collect()
        });
        for gone in old.all.iter().filter(|old| endpoints.binary_search_by_key(&old.address, |e| e.address).is_err()) {
            gone.mark_left(now);
            if gone.active() > 0 {
                all.push(gone.clone());
            }
        }
        all.sort_by_key(|backend| backend.address);
        self.pools.store(Arc::new(Pools { policies, all: all.into(), by_policy }));
        if policies.affinity.is_none() {
            // The table is freed after the lock has been released.
            let _forgotten = std::mem::take(&mut *self.affinity());
        }
    }

    pub fn policies(&self) -> Policies {
        self.pools.load().policies
    }

    pub fn has_endpoints(&self, policy: TrafficPolicy) -> bool {
        !self.pools.load().by_policy[policy as usize].is_empty()
    }

    /// The endpoint at this index among those of the traffic policy, if there are as many.
    pub fn nth_endpoint(&self, policy: TrafficPolicy, index: usize) -> Option<SocketAddr> {
        self.pools.load().by_policy[policy as usize].get(index).map(|backend| backend.address)
    }

    pub fn backends(&self) -> Vec<Arc<Backend>> {
        self.pools.load().all.to_vec()
    }

    pub fn backend(&self, address: SocketAddr) -> Option<Arc<Backend>> {
        find(&self.pools.load().all, address).cloned()
    }

    /// Takes on a connection that another process has dialled. `left_at` counts only if the endpoint serves no more.
    pub fn resume(&self, address: SocketAddr, left_at: Millis) -> EndpointGuard {
        let known = self.backend(address);
        let serves = known.as_ref().is_some_and(|backend| backend.left_at().is_none());
        let backend = known.unwrap_or_else(|| self.add_departed(address));
        if !serves {
            backend.mark_left(left_at);
        }
        EndpointGuard::new(backend)
    }

    fn add_departed(&self, address: SocketAddr) -> Arc<Backend> {
        let backend = Backend::new(address);
        let mut pools = Pools::clone(&self.pools.load());
        let (before, after) = pools.all.split_at(pools.all.partition_point(|other| other.address < address));
        pools.all = [before, std::slice::from_ref(&backend), after].concat().into();
        self.pools.store(pools.into());
        backend
    }

    /// Asks `allows` about each endpoint of the traffic policy.
    pub fn candidates(&self, policy: TrafficPolicy, mut allows: impl FnMut(&Backend) -> bool) -> Candidates {
        let pools = self.pools.load_full();
        let set = &pools.by_policy[policy as usize];
        let allowed: Vec<_> = set.iter().filter(|backend| allows(backend)).collect();
        if allowed.len() == set.len() {
            return Candidates { pools, subset: None };
        }
        let backends: Box<[_]> = allowed.into_iter().cloned().collect();
        let start = self.cursors[policy as usize].load(Relaxed);
        let cursor = self.subset_cursors.lock().unwrap_or_else(PoisonError::into_inner).of(&backends, start);
        Candidates { pools, subset: Some(Subset { backends, cursor }) }
    }

    /// Whether the candidates were chosen from the endpoints as they are now.
    pub fn is_current(&self, candidates: &Candidates) -> bool {
        Arc::ptr_eq(&self.pools.load(), &candidates.pools)
    }

    /// Returns `None` when the set that applies has nothing left to try. Only the random algorithm calls `random`.
    pub fn pick(&self, request: Request<'_>, random: impl FnOnce() -> usize) -> Option<EndpointGuard> {
        let latest = self.pools.load();
        let pools = request.candidates.map_or(&*latest, |candidates| &candidates.pools);
        let (set, cursor) = match request.candidates.and_then(|candidates| candidates.subset.as_ref()) {
            Some(subset) => (&subset.backends, &*subset.cursor),
            None => (&pools.by_policy[request.policy as usize], &self.cursors[request.policy as usize]),
        };
        let algorithm = pools.policies.algorithm;
        // The number is drawn before the lock is taken, as a generator may ask the kernel for a new seed.
        let random = if algorithm == Algorithm::Random { random() } else { 0 };
        let Some(timeout) = pools.policies.affinity else {
            return Some(Self::choose(set, cursor, algorithm, request, random)?.acquire(request.now));
        };
        // The lock is held to the end, so that a client's first connections agree even on different workers.
        let mut affinity = self.affinity();
        let own = affinity.get(request.client, timeout, request.now).and_then(|address| find(set, address));
        let own = own.filter(|own| {
            own.is_on_trial()
                || !own.is_ejected(request.now)
                || set.iter().all(|backend| backend.is_ejected(request.now))
        });
        let chosen = match own {
            Some(own) if !request.tried.contains(&own.address) => own,
            _ => Self::choose(set, cursor, algorithm, request, random)?,
        };
        // While its own endpoint is only being raced, the client has not moved. `set_affinity` is called if it does.
        affinity.set(request.client, own.unwrap_or(chosen).address, timeout, request.now);
        Some(chosen.acquire(request.now))
    }

    /// Binds a client to the endpoint that has answered it, if the Service has ClientIP affinity.
    pub fn set_affinity(&self, client: IpAddr, endpoint: SocketAddr, now: Millis) {
        if let Some(timeout) = self.policies().affinity {
            self.affinity().set(client, endpoint, timeout, now);
        }
    }

    /// Every sticky client with its endpoint and its latest connection, oldest first.
    pub fn sticky_clients(&self) -> Vec<(IpAddr, SocketAddr, Millis)> {
        self.affinity().entries().collect()
    }

    pub fn cursors(&self) -> [usize; 2] {
        self.cursors.each_ref().map(|cursor| cursor.load(Relaxed))
    }

    pub fn set_cursors(&self, cursors: [usize; 2]) {
        for (cursor, value) in self.cursors.iter().zip(cursors) {
            cursor.store(value, Relaxed);
        }
    }

    fn affinity(&self) -> MutexGuard<'_, Affinity> {
        self.affinity.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn choose<'a>(
        set: &'a [Arc<Backend>],
        cursor: &AtomicUsize,
        algorithm: Algorithm,
        request: Request<'_>,
        random: usize,
    ) -> Option<&'a Arc<Backend>> {
        let start = cursor.fetch_add(1, Relaxed).checked_rem(set.len())?;
        // Ejected endpoints come last, but they do come: all of them may have recovered.
        [false, true].into_iter().find_map(|ejected| {
            let mut candidates = set[start..].iter().chain(&set[..start]).enumerate().filter(|(_, backend)| {
                backend.is_ejected(request.now) == ejected && !request.tried.contains(&backend.address)
            });
            let (skipped, chosen) = match algorithm {
                Algorithm::RoundRobin => candidates.next(),
                Algorithm::LeastConnections => candidates.min_by_key(|(_, backend)| backend.active()),
                Algorithm::Random => {
                    let count = candidates.clone().count();
                    candidates.nth(random.checked_rem(count)?)
                }
            }?;
            // The skipped turns are used up, or the endpoint after a dead one would get twice the clients.
            if skipped > 0 {
                cursor.fetch_add(skipped, Relaxed);
            }
            Some(chosen)
        })
    }
}
