//! The fallbacks of one Service port: those of a few clients, and that of all.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::record::{Outcome, Record};
use crate::model::{
    Clients, DNS_PORT, FallbackCause, FrontendKey, Hold, KernelPath, Protocol, RelayProgress, ServicePort,
    TrafficPolicy,
};

/// With so many clients failing, the port is taken whole. That also bounds the clients that are taken one by one.
pub const MANY_CLIENTS: usize = 8;
/// Past this many records, the client that would soon be forgotten anyway makes room. One that is taken never does.
const MAX_RECORDS: usize = 64;

/// A client that has not come back for this long may have lost one SYN, so it gives way, and is not one of many.
pub const UNUSED_TRIAL: Duration = Duration::from_secs(60);
/// A UDP flow that has left the node may yet be answered. It is two seconds old when it is taken, and a client is not
/// likely to wait for more than five.
const LATE_ANSWER_WINDOW: Duration = Duration::from_millis(2500);
/// A failure that we learn of this soon after a port's first endpoint is probably kube-proxy's reject for having none.
/// It writes at most once a second, and the rest is the time for which a connection may go unanswered.
const TCP_REJECT_LAG: Duration = Duration::from_millis(1700);
const UDP_REJECT_LAG: Duration = Duration::from_millis(3300);
/// How long kube-proxy may take to follow any other change.
const RULE_LAG: Duration = Duration::from_secs(10);

pub struct Port {
    pub service_port: Arc<ServicePort>,
    pub has_answered: bool,
    changed_at: Option<Instant>,
    /// When a traffic policy last came to have an endpoint.
    first_endpoint_at: Option<Instant>,
    records: BTreeMap<Clients, Record>,
}

impl Port {
    /// `appeared_at` is `None` for a port that was there before we were.
    pub fn new(service_port: Arc<ServicePort>, appeared_at: Option<Instant>) -> Self {
        Self {
            service_port,
            has_answered: false,
            changed_at: appeared_at,
            first_endpoint_at: appeared_at,
            records: BTreeMap::new(),
        }
    }

    pub fn update(&mut self, service_port: &Arc<ServicePort>, now: Instant) {
        let old = std::mem::replace(&mut self.service_port, service_port.clone());
        if old == *service_port {
            return;
        }
        self.changed_at = Some(now);
        let is_first = |policy| !old.has_endpoints(policy) && service_port.has_endpoints(policy);
        if is_first(TrafficPolicy::Cluster) || is_first(TrafficPolicy::Local) {
            self.first_endpoint_at = Some(now);
        }
        if old.endpoints != service_port.endpoints {
            for record in self.records.values_mut() {
                record.end_pause();
            }
        }
    }

    pub fn frontends(&self) -> impl Iterator<Item = FrontendKey> {
        let protocol = self.service_port.key.protocol;
        self.service_port.frontends.iter().map(move |frontend| FrontendKey { protocol, address: frontend.address })
    }

    pub fn expects_answers(&self) -> bool {
        self.service_port.key.protocol == Protocol::Tcp || self.service_port.port == DNS_PORT || self.has_answered
    }

    pub fn has_records(&self) -> bool {
        !self.records.is_empty()
    }

    pub fn forget_records(&mut self) {
        self.records.clear();
    }

    pub fn holds(&self) -> BTreeMap<Clients, Hold> {
        self.records.iter().filter_map(|(clients, record)| Some((*clients, record.hold()?))).collect()
    }

    pub fn would_take(&self, client: IpAddr) -> bool {
        let allows_trial = |clients| self.records.get(&clients).is_none_or(Record::allows_trial);
        self.expects_answers() && allows_trial(Clients::All) && allows_trial(Clients::One(client))
    }

    pub fn take(&mut self, client: IpAddr, path: KernelPath, now: Instant) -> Option<Clients> {
        if !self.would_take(client) {
            return None;
        }
        let is_one_of_many = |port: &Self| port.holds().len() + 1 >= MANY_CLIENTS;
        if is_one_of_many(self) {
            self.records.retain(|_, record| !record.is_unused_for(UNUSED_TRIAL, now));
        }
        let clients = if is_one_of_many(self) { Clients::All } else { Clients::One(client) };
        let earlier = self.records.get(&clients);
        let may_be_slow = self.service_port.key.protocol == Protocol::Udp && matches!(path, KernelPath::Sent { .. });
        let record = if self.kube_proxy_may_lag(path, now) {
            Record::stopgap(earlier, now)
        } else {
            Record::trial(earlier, client, if may_be_slow { now + LATE_ANSWER_WINDOW } else { now }, now)
        };
        self.insert(clients, record);
        Some(clients)
    }

    /// Whether kube-proxy's rules did what was right until a moment ago.
    fn kube_proxy_may_lag(&self, path: KernelPath, now: Instant) -> bool {
        let is_within = |since: Option<Instant>, lag| since.is_some_and(|since| now < since + lag);
        let is_usable = |address| {
            self.service_port.endpoints.iter().any(|one| one.address == address && one.may_take_connections())
        };
        match (path, self.service_port.key.protocol) {
            (KernelPath::Dropped, Protocol::Tcp) => is_within(self.first_endpoint_at, TCP_REJECT_LAG),
            (KernelPath::Dropped, Protocol::Udp) => is_within(self.first_endpoint_at, UDP_REJECT_LAG),
            (KernelPath::Sent { endpoint, .. }, _) if !is_usable(endpoint) => is_within(self.changed_at, RULE_LAG),
            (KernelPath::Untranslated, _) => is_within(self.changed_at, RULE_LAG),
            (KernelPath::Sent { .. } | KernelPath::AnswerDropped { .. }, _) => false,
        }
    }

    pub fn inherit(&mut self, clients: Clients, hold: Hold, now: Instant) {
        if clients == Clients::All || self.holds().len() < MANY_CLIENTS {
            self.insert(clients, Record::inherited(hold, now));
        }
    }

    fn insert(&mut self, clients: Clients, record: Record) {
        self.records.insert(clients, record);
        if self.records.len() > MAX_RECORDS {
            let spare =
                self.records.iter().filter(|(clients, record)| **clients != Clients::All && record.hold().is_none());
            if let Some((&oldest, _)) = spare.min_by_key(|(_, record)| record.until()) {
                self.records.remove(&oldest);
            }
        }
    }

    pub fn set_cause(&mut self, clients: Clients, cause: FallbackCause) {
        if let Some(record) = self.records.get_mut(&clients) {
            record.set_cause(cause);
        }
    }

    pub fn note_late_answer(&mut self, client: IpAddr, now: Instant) {
        for record in self.records.values_mut() {
            record.note_late_answer(client, now);
        }
    }

    pub fn advance(&mut self, progress: impl Fn(Clients) -> RelayProgress, now: Instant) -> Vec<(Clients, Outcome)> {
        let mut outcomes = Vec::new();
        for (&clients, record) in &mut self.records {
            let progress = if record.is_on_trial() { progress(clients) } else { RelayProgress::NoClientYet };
            outcomes.extend(record.advance(progress, now).map(|outcome| (clients, outcome)));
        }
        self.records.retain(|_, record| !record.is_forgotten(now));
        outcomes
    }
}
