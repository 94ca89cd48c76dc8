//! Works out who has an address, when several Pods name it or its Pod has ended.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;

use super::pod::Pod;
use super::snapshot::Holder;
use crate::model::ObjectName;

/// So many ended pods' addresses are remembered. At 100 Pods a second that is nearly three minutes' worth.
const MAX_DEPARTED: usize = 16_384;

struct Claim {
    pod: Arc<Pod>,
    /// The number of the event that first showed the Pod with this address.
    since: u64,
}

impl Claim {
    /// A plugin gives an address out again once it is free, while the API may show the last Pod with it for a long
    /// time. So the Pod that named it last has it. In a list, which has no order, a running Pod beats one that is
    /// terminating, and then the younger one wins.
    fn strength(&self) -> impl Ord + '_ {
        (self.since, !self.pod.is_terminating, self.pod.created, &self.pod.name)
    }
}

#[derive(Default)]
pub struct Addresses {
    claims: HashMap<IpAddr, Vec<Claim>>,
    /// The number of host-network Pods on each address.
    nodes: HashMap<IpAddr, usize>,
    /// The number of the event in which each address lost its last Pod.
    departed: HashMap<IpAddr, u64>,
    /// The same, oldest first. An entry whose number is no longer that in `departed` means nothing.
    departures: VecDeque<(IpAddr, u64)>,
}

impl Addresses {
    /// Replaces one version of a Pod with the next. Returns the addresses whose holder may have changed.
    pub fn replace(&mut self, old: Option<&Arc<Pod>>, new: Option<&Arc<Pod>>, event: u64) -> Vec<IpAddr> {
        let mut touched = Vec::new();
        // The new claims go in first, so that an address that stays does not count as departed.
        if let Some(pod) = new {
            for &ip in &pod.ips {
                self.claim(ip, pod, event);
                touched.push(ip);
            }
        }
        if let Some(pod) = old {
            for &ip in &pod.ips {
                self.release(ip, pod, event);
                touched.push(ip);
            }
        }
        while self.departures.len() > MAX_DEPARTED
            && let Some((ip, event)) = self.departures.pop_front()
        {
            if self.departed.get(&ip) == Some(&event) {
                self.departed.remove(&ip);
                touched.push(ip);
            }
        }
        touched
    }

    fn claim(&mut self, ip: IpAddr, pod: &Arc<Pod>, event: u64) {
        self.departed.remove(&ip);
        if pod.has_host_network {
            *self.nodes.entry(ip).or_default() += 1;
            return;
        }
        let claims = self.claims.entry(ip).or_insert_with(|| Vec::with_capacity(1));
        let is_same_pod = |claim: &&mut Claim| claim.pod.name == pod.name && claim.pod.created == pod.created;
        match claims.iter_mut().find(is_same_pod) {
            Some(claim) => claim.pod = pod.clone(),
            None => claims.push(Claim { pod: pod.clone(), since: event }),
        }
    }

    fn release(&mut self, ip: IpAddr, pod: &Arc<Pod>, event: u64) {
        if pod.has_host_network {
            if let Some(count @ 2..) = self.nodes.remove(&ip) {
                self.nodes.insert(ip, count - 1);
            }
            return;
        }
        let Some(claims) = self.claims.get_mut(&ip) else { return };
        claims.retain(|claim| !Arc::ptr_eq(&claim.pod, pod));
        if claims.is_empty() {
            self.claims.remove(&ip);
            self.departed.insert(ip, event);
            self.departures.push_back((ip, event));
        }
    }

    /// The Pods that share an address with another, from the weakest claim to the strongest.
    pub fn rivals(&self) -> Vec<ObjectName> {
        let mut claims: Vec<_> = self.claims.values().filter(|claims| claims.len() > 1).flatten().collect();
        claims.sort_by_key(|claim| claim.strength());
        claims.into_iter().map(|claim| claim.pod.name.clone()).collect()
    }

    pub fn holder(&self, ip: IpAddr) -> Option<Holder> {
        let claims = self.claims.get(&ip).into_iter().flatten();
        match claims.max_by_key(|claim| claim.strength()) {
            Some(claim) => Some(Holder::Pod(claim.pod.clone())),
            None if self.nodes.contains_key(&ip) => Some(Holder::Node),
            None if self.departed.contains_key(&ip) => Some(Holder::Departed),
            None => None,
        }
    }
}
