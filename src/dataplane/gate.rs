//! Applies NetworkPolicy to new connections and flows: which endpoints a client may use, and what if there is none.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::client::Client;
use super::judge::Judge;
use super::port::ServedPort;
use super::recent::Recent;
use super::routes::Routes;
use super::shared::Shared;
use crate::balance::{Candidates, EndpointGuard, Millis};
use crate::model::{PolicyMode, TrafficPolicy};
use crate::policy::{Direction, Snapshot, Verdict};

/// How long a client waits for the watch to show a Pod. A container may run before its address is in the API.
const UNSEEN_POD_TIMEOUT: Millis = 2_000;
/// How long it waits while all Pods are being listed, after a cluster's first policy has come.
const POD_LIST_TIMEOUT: Millis = 10_000;
/// Under `audit`, the undecided clients past this many are not counted.
const MAX_POSTPONED: usize = 1024;

/// A new client of a port with more endpoints than this is first judged for one of them alone. That is enough for the
/// usual client, which may reach them all, and keeps its cost from growing with the Service.
const MAX_JUDGED_AT_ONCE: usize = 64;

/// Why a client gets no endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoPick {
    /// Each endpoint that it may use has been tried, or the port has none.
    NoneLeft,
    /// It may use none as yet, but a Pod that the watch has still to show may change that.
    Undecided(Direction),
    Denied(Direction),
}

/// The verdicts on one client for all endpoints of a port.
struct Access {
    /// The generation of the policies that gave them.
    generation: u64,
    candidates: Candidates,
    /// What follows if none of the candidates is left.
    otherwise: NoPick,
}

/// It has the port's address in memory. Should another port get that address, its endpoints would not be the current
/// ones.
type Key = (usize, IpAddr, TrafficPolicy);

fn key(port: &ServedPort, client: Client) -> Key {
    (std::ptr::from_ref(port).addr(), client.ip, client.policy)
}

pub struct Gate {
    shared: Arc<Shared>,
    recent: Recent<Key, Arc<Access>>,
    /// The clients that `audit` has served without a verdict, oldest first, each with the time at which it came.
    postponed: VecDeque<(Arc<ServedPort>, Client, Millis)>,
}

/// The time for which a client has had no verdict.
#[derive(Clone, Copy)]
pub struct Wait {
    pub since: Millis,
    pub now: Millis,
}

impl Wait {
    /// Whether the client is to be denied.
    pub fn is_over(self, policies: &Snapshot) -> bool {
        self.now >= self.since + if policies.has_pods_and_namespaces() { UNSEEN_POD_TIMEOUT } else { POD_LIST_TIMEOUT }
    }
}

impl Gate {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, recent: Recent::default(), postponed: VecDeque::new() }
    }

    /// Picks an endpoint that is not in `tried`.
    pub fn pick(
        &mut self,
        port: &ServedPort,
        client: Client,
        tried: &[SocketAddr],
        wait: Wait,
        routes: &mut Routes,
    ) -> Result<EndpointGuard, NoPick> {
        let is_enforced = self.shared.options.network_policy == PolicyMode::Enforce;
        if is_enforced
            && self.sample_of_many(port, client, wait.now).is_some()
            && let Some(endpoint) = port.pick(client, None, tried, wait.now)
            && self.allows(port, client, endpoint.address, routes)
        {
            return Ok(endpoint);
        }
        let access = if is_enforced { self.access(port, client, wait.now, routes) } else { None };
        let candidates = access.as_ref().map(|access| &access.candidates);
        port.pick(client, candidates, tried, wait.now).ok_or_else(|| self.refusal(access.as_deref(), wait))
    }

    fn refusal(&self, access: Option<&Access>, wait: Wait) -> NoPick {
        match access.map_or(NoPick::NoneLeft, |access| access.otherwise) {
            NoPick::Undecided(direction) if wait.is_over(&self.shared.policies.load()) => NoPick::Denied(direction),
            other => other,
        }
    }

    /// Under `audit`, counts a new client that `enforce` would turn away.
    pub fn audit(&mut self, port: &Arc<ServedPort>, client: Client, now: Millis, routes: &mut Routes) {
        if self.shared.options.network_policy == PolicyMode::Audit {
            self.count_or_postpone(port, client, Wait { since: now, now }, routes);
        }
    }

    fn count_or_postpone(&mut self, port: &Arc<ServedPort>, client: Client, wait: Wait, routes: &mut Routes) {
        let policies = self.shared.policies.load();
        // `audit` serves without the list of Pods, and then knows nothing of what `enforce` would do.
        if !policies.has_pods_and_namespaces() && wait.is_over(&policies) {
            return;
        }
        if self.sample_of_many(port, client, wait.now).is_some_and(|one| self.allows(port, client, one, routes)) {
            return;
        }
        let access = self.access(port, client, wait.now, routes);
        match self.refusal(access.as_deref(), wait) {
            NoPick::Denied(direction) => port.count_denial(direction),
            NoPick::Undecided(_) if self.postponed.len() < MAX_POSTPONED => {
                self.postponed.push_back((port.clone(), client, wait.since));
            }
            NoPick::Undecided(_) | NoPick::NoneLeft => {}
        }
    }

    pub fn has_postponed(&self) -> bool {
        !self.postponed.is_empty()
    }

    pub fn audit_postponed(&mut self, now: Millis, routes: &mut Routes) {
        for (port, client, since) in std::mem::take(&mut self.postponed) {
            self.count_or_postpone(&port, client, Wait { since, now }, routes);
        }
    }

    /// Returns one of the client's endpoints if judging it would take many verdicts.
    fn sample_of_many(&mut self, port: &ServedPort, client: Client, now: Millis) -> Option<SocketAddr> {
        let policies = self.shared.policies.load();
        if !policies.has_policies() {
            return None;
        }
        let sample = port.balancer.nth_endpoint(client.policy, MAX_JUDGED_AT_ONCE)?;
        self.remembered(&policies, port, client, now).is_none().then_some(sample)
    }

    fn allows(&self, port: &ServedPort, client: Client, endpoint: SocketAddr, routes: &mut Routes) -> bool {
        let (policies, network) = (self.shared.policies.load(), self.shared.network.load());
        let mut judge = Judge { policies: &policies, host: &network.host, routes };
        let party = judge.party(client.ip);
        judge.verdict(party, endpoint, port.key.protocol) == Verdict::Allowed
    }

    fn remembered(
        &mut self,
        policies: &Snapshot,
        port: &ServedPort,
        client: Client,
        now: Millis,
    ) -> Option<Arc<Access>> {
        let access = self.recent.get(&key(port, client), now)?;
        let is_current = access.generation == policies.generation() && port.balancer.is_current(&access.candidates);
        is_current.then(|| access.clone())
    }

    /// Returns `None` while the cluster has no policy.
    fn access(&mut self, port: &ServedPort, client: Client, now: Millis, routes: &mut Routes) -> Option<Arc<Access>> {
        let policies = self.shared.policies.load();
        if !policies.has_policies() {
            return None;
        }
        if let Some(access) = self.remembered(&policies, port, client, now) {
            return Some(access);
        }
        let network = self.shared.network.load();
        let access = Arc::new(Access::new(Judge { policies: &policies, host: &network.host, routes }, port, client));
        self.recent.insert(key(port, client), access.clone());
        Some(access)
    }
}

impl Access {
    fn new(mut judge: Judge<'_>, port: &ServedPort, client: Client) -> Self {
        let party = judge.party(client.ip);
        let mut undecided = None;
        // Where the directions differ, ingress is named: the client's own policies did leave it an endpoint.
        let mut denied = Direction::Egress;
        let candidates = port.balancer.candidates(client.policy, |backend| {
            let verdict = judge.verdict(party, backend.address, port.key.protocol);
            match verdict {
                Verdict::Allowed => {}
                Verdict::Undecided(direction) => undecided = undecided.max(Some(direction)),
                Verdict::Denied(direction) => denied = denied.max(direction),
            }
            verdict == Verdict::Allowed
        });
        let otherwise = match undecided {
            _ if !candidates.are_all_excluded() => NoPick::NoneLeft,
            Some(direction) => NoPick::Undecided(direction),
            None => NoPick::Denied(denied),
        };
        Self { generation: judge.policies.generation(), candidates, otherwise }
    }
}
