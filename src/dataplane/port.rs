//! A Service port as workers see it.

use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arc_swap::ArcSwapOption;

use super::budget::ServiceQuota;
use super::client::Client;
use super::holders::Supply;
use super::trials::Trials;
use crate::balance::{Balancer, Candidates, EndpointGuard, Millis, Request};
use crate::model::{DNS_PORT, FrontendKind, PortKey, ServicePort, TrafficPolicy};
use crate::policy::Direction;
use crate::stats::{CloseReason, Counter, PortStats};

/// One connection tries no more endpoints than this. Those that failed are ejected, so the next one gets further.
const MAX_TRIES: usize = 64;

/// It lasts through every change of the Service, and after its deletion for as long as connections are open.
pub struct ServedPort {
    pub key: PortKey,
    pub balancer: Arc<Balancer>,
    pub stats: Arc<PortStats>,
    pub trials: Trials,
    /// The latest version of the Service port. There is none if it was deleted before this process took over.
    latest: ArcSwapOption<ServicePort>,
    pub(super) quota: Arc<ServiceQuota>,
    /// The index of the worker that has the port's listeners.
    pub(super) worker: usize,
}

impl ServedPort {
    pub(super) fn new(key: PortKey, quota: Arc<ServiceQuota>, worker: usize) -> Self {
        let balancer = Arc::new(Balancer::default());
        Self {
            stats: Arc::new(PortStats::new(key.protocol, balancer.clone())),
            key,
            balancer,
            trials: Trials::default(),
            latest: ArcSwapOption::empty(),
            quota,
            worker,
        }
    }

    pub(super) fn update(&self, service_port: &Arc<ServicePort>, now: Millis) {
        self.latest.store(Some(service_port.clone()));
        self.balancer.update(&service_port.endpoints, service_port.policies, now);
    }

    /// DNS is the one protocol of which we know that a query has a single answer, which the client checks by its ID.
    pub(super) fn is_dns(&self) -> bool {
        self.latest.load().as_ref().is_some_and(|service_port| service_port.port == DNS_PORT)
    }

    pub(super) fn has_several_endpoints(&self) -> bool {
        self.balancer.nth_endpoint(TrafficPolicy::Cluster, 1).is_some()
    }

    /// The address at which clients reach the port, if there is only one.
    pub(super) fn only_frontend(&self) -> Option<SocketAddr> {
        match self.latest.load().as_ref()?.frontends[..] {
            [frontend] if frontend.kind != FrontendKind::NodePort => Some(frontend.address),
            _ => None,
        }
    }

    /// Whether the Service's quota has room for another connection or flow.
    pub(super) fn has_room(&self) -> bool {
        self.quota.has_room(self.key.protocol)
    }

    /// The file descriptors that the Service holds for this protocol, if it turns clients away for that.
    pub fn full_quota(&self) -> Option<usize> {
        if self.quota.supply(self.key.protocol) == Supply::Ample { None } else { Some(self.quota.used()) }
    }

    /// Counts the end of a connection or flow.
    pub(super) fn count_close(&self, reason: CloseReason) {
        self.stats.add_closes(reason, 1);
        if let CloseReason::Denied(direction) = reason {
            self.count_denial(direction);
        }
    }

    pub(super) fn count_denial(&self, direction: Direction) {
        self.stats.count(match direction {
            Direction::Egress => Counter::DeniedEgress,
            Direction::Ingress => Counter::DeniedIngress,
        });
    }

    /// Only the gate calls this, as it has the say on the candidates.
    pub(super) fn pick(
        &self,
        client: Client,
        candidates: Option<&Candidates>,
        tried: &[SocketAddr],
        now: Millis,
    ) -> Option<EndpointGuard> {
        if tried.len() >= MAX_TRIES {
            return None;
        }
        let request = Request { policy: client.policy, client: client.ip, candidates, tried, now };
        self.balancer.pick(request, || rand::random::<u64>() as usize)
    }
}

/// Counts as an active connection or flow of a port, and against its Service's quota, until it is dropped.
pub struct QuotaPermit(Arc<ServedPort>);

impl QuotaPermit {
    pub fn new(port: &Arc<ServedPort>) -> Self {
        port.quota.take(port.key.protocol);
        port.stats.active.fetch_add(1, Relaxed);
        Self(port.clone())
    }
}

impl Deref for QuotaPermit {
    type Target = ServedPort;

    fn deref(&self) -> &ServedPort {
        &self.0
    }
}

impl Drop for QuotaPermit {
    fn drop(&mut self) {
        self.quota.give_back(self.key.protocol);
        self.stats.active.fetch_sub(1, Relaxed);
    }
}
