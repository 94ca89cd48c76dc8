//! The changes that the daemon sends to the rules thread.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::model::{Duty, Family, Host, Protocol, RedirectMatch};

/// Batches are numbered in the order in which they are sent, and are written in that order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct BatchId(u64);

impl BatchId {
    /// Stands for whatever an earlier process wrote. It comes before every batch of ours.
    pub const EARLIER_PROCESS: Self = Self(0);
    pub const FIRST: Self = Self(1);

    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

/// Where the kernel is to hand the traffic that a [`RedirectMatch`] picks out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RedirectTarget {
    /// The port that the listener is bound to.
    pub port: u16,
    pub is_cluster_ip: bool,
    /// The kernel must refuse this traffic itself, because the listener's socket can't.
    pub refuses: bool,
    pub duty: Duty,
}

/// A port on all of the node's addresses, to which NAT rules lead a listener's traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ProxyPort {
    pub family: Family,
    pub protocol: Protocol,
    pub port: u16,
}

impl ProxyPort {
    pub fn of(redirect: &RedirectMatch, port: u16) -> Self {
        Self { family: redirect.family(), protocol: redirect.protocol, port }
    }
}

/// A field that is `None` has not changed since the previous batch.
#[derive(Debug, Default)]
pub struct Batch {
    pub id: BatchId,
    /// Removals are applied first, so that a frontend can move between Services in one batch.
    pub remove: Vec<RedirectMatch>,
    pub set: Vec<(RedirectMatch, RedirectTarget)>,
    pub host: Option<Arc<Host>>,
    pub health_ports: Option<BTreeSet<u16>>,
    /// Dials will bear pods' addresses, so the replies to those must come back to us.
    pub keep_source: bool,
    /// Policies isolate pods for egress and we judge their connections, so a network plugin need not judge the first
    /// leg.
    pub judges_egress: bool,
    /// A fallback has taken a Service port whose outside clients keep their addresses.
    pub takes_outsiders: bool,
    /// A fallback has taken UDP traffic from kube-proxy.
    pub takes_udp: bool,
    /// We drain beside kube-proxy, so new connections are its own again.
    pub gives_all_back: bool,
    /// The marks of a predecessor that sockets or conntrack entries still bear.
    pub earlier_dial_marks: Option<BTreeSet<u32>>,
    /// The listeners have been planned again, for the intercept modes that the rules thread last reported.
    pub follows_new_modes: bool,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        let has_redirects = !self.remove.is_empty() || !self.set.is_empty();
        let has_settings = self.host.is_some() || self.health_ports.is_some() || self.earlier_dial_marks.is_some();
        let has_flags = self.follows_new_modes
            || self.judges_egress
            || self.takes_outsiders
            || self.takes_udp
            || self.gives_all_back;
        !has_redirects && !has_settings && !has_flags
    }
}
