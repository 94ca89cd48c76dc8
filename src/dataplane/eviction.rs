//! An order to end some connections of the client that holds most. They may be on any worker, so each gets the order.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::holders::Ruling;

/// What has run out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    NodeFds,
    /// The node's UDP source ports, of which each flow takes one.
    UdpPorts,
    /// The file descriptors of the Service whose quota has this address in memory.
    ServiceFds(usize),
    /// The node's TCP source ports towards this endpoint.
    SourcePorts(SocketAddr),
}

impl Resource {
    pub fn remedy(self) -> &'static str {
        match self {
            Self::NodeFds | Self::ServiceFds(_) => "raise the proxy's RLIMIT_NOFILE",
            Self::UdpPorts | Self::SourcePorts(_) => "widen net.ipv4.ip_local_port_range",
        }
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NodeFds => write!(formatter, "the proxy's file descriptors"),
            Self::UdpPorts => write!(formatter, "the node's UDP source ports"),
            Self::ServiceFds(_) => write!(formatter, "a Service's file descriptors"),
            Self::SourcePorts(endpoint) => write!(formatter, "the node's source ports to endpoint {endpoint}"),
        }
    }
}

#[derive(Debug)]
pub struct Eviction {
    pub resource: Resource,
    pub holder: IpAddr,
    /// How much of the resource is still to be freed.
    remaining: AtomicUsize,
}

impl Eviction {
    pub fn is_done(&self) -> bool {
        self.remaining.load(Relaxed) == 0
    }

    /// Returns whether the caller is to end something that frees this amount.
    pub fn claim(&self, amount: usize) -> bool {
        self.remaining.fetch_update(Relaxed, Relaxed, |left| (left > 0).then(|| left.saturating_sub(amount))).is_ok()
    }
}

/// The newcomers of one turn for whom the same client must give way.
struct Demand {
    resource: Resource,
    holder: IpAddr,
    /// A ruling frees more than its newcomer needs, so that the next ones need no eviction.
    ruled: usize,
    needed: usize,
}

/// The evictions that a worker orders at the end of its turn.
#[derive(Default)]
pub struct Evictions(Vec<Demand>);

impl Evictions {
    /// Notes what a ruling asks for a newcomer that takes `cost`.
    pub fn follow(&mut self, ruling: Ruling, resource: Resource, cost: usize) {
        let Ruling::Displace { holder, amount } = ruling else { return };
        match self.0.iter_mut().find(|demand| demand.resource == resource && demand.holder == holder) {
            Some(demand) => demand.needed += cost,
            None => self.0.push(Demand { resource, holder, ruled: amount, needed: cost }),
        }
    }

    pub fn take(&mut self) -> impl Iterator<Item = Eviction> {
        self.0.drain(..).map(|Demand { resource, holder, ruled, needed }| Eviction {
            resource,
            holder,
            remaining: ruled.max(needed).into(),
        })
    }
}
