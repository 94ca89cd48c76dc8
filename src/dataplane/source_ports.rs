//! The node's source ports: how many of them one TCP client may have towards one endpoint, and which a dial takes.
//!
//! Every dial comes from the node's address, so all pods share with the kubelet what each would have for itself under
//! DNAT. An eighth of the ephemeral range is left to the node's own programs.
//!
//! `connect` takes every second port first, beginning with the lowest, so while we let it pick no more than half, it
//! stays on those. Beyond that we name ports ourselves, and of the ones between we take three in four.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use arc_swap::ArcSwap;
use foldhash::HashMap;

use super::holders::{Holders, Ruling, Supply};
use crate::balance::Millis;
use crate::sys::ReservedPorts;

/// The ports below this are root's alone, which an NFS server takes as proof.
pub const FIRST_UNPRIVILEGED: u16 = 1024;
/// The kernel's NFS client takes its own from this range.
const PRIVILEGED: RangeInclusive<u16> = 665..=1023;
/// These are Kerberos's kadmin, DNS over TLS, rsync, FTPS, IMAPS and POP3S, whose servers may start after our dial.
const WELL_KNOWN: [u16; 7] = [749, 853, 873, 989, 990, 993, 995];

/// How long a closed connection keeps its port from the kernel's choice, without `net.ipv4.tcp_tw_reuse` and with it.
pub const TIME_WAIT: Millis = 60_000;
pub const TIME_WAIT_WITH_REUSE: Millis = 1_000;
const SHARDS: usize = 16;

/// The kernel's settings for source ports.
pub struct PortSpace {
    pub ephemeral: RangeInclusive<u16>,
    pub reserved: ReservedPorts,
    /// The number of ephemeral ports that are neither reserved nor a TCP listener's.
    pub usable: usize,
    pub time_wait: Millis,
}

impl Default for PortSpace {
    fn default() -> Self {
        let ephemeral = FIRST_UNPRIVILEGED..=u16::MAX;
        Self { usable: ephemeral.len(), ephemeral, reserved: ReservedPorts::default(), time_wait: TIME_WAIT }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SourcePortShortage {
    pub endpoint: SocketAddr,
    /// The client that holds most, and how many that is.
    pub holder: IpAddr,
    pub held: usize,
}

/// Who picks a dial's source port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortChoice {
    Kernel,
    /// We do, because half of the ports are taken. That keeps us off the reserve. And a socket that names its port may
    /// take one in `TIME_WAIT` at once, if both ends use TCP timestamps, whatever `net.ipv4.tcp_tw_reuse` says.
    Recycled,
    Privileged,
}

impl PortSpace {
    /// A sixth of the ports that we name stay free too, so that a few draws find one.
    fn max_connections(&self) -> usize {
        self.usable * 13 / 16
    }

    /// Whether this is one of the ephemeral ports that we name ourselves.
    fn is_for_recycling(&self, port: u16) -> bool {
        self.ephemeral.contains(&port) && matches!((port - self.ephemeral.start()) % 8, 3 | 5 | 7)
    }

    /// Returns a port to try, unless the choice is the kernel's or `random` has hit one that is not ours to take.
    pub fn candidate(&self, choice: PortChoice, random: u32) -> Option<u16> {
        let within = |range: &RangeInclusive<u16>| Some(range.start() + random.checked_rem(range.len() as u32)? as u16);
        let port = match choice {
            PortChoice::Kernel => None,
            PortChoice::Privileged => within(&PRIVILEGED),
            PortChoice::Recycled => within(&self.ephemeral).filter(|port| self.is_for_recycling(*port)),
        };
        port.filter(|port| !self.reserved.contains(*port) && !WELL_KNOWN.contains(port))
    }
}

/// Counts the connections that have closed within the last `TIME_WAIT`, and at most a seventh more.
#[derive(Default)]
struct RecentCloses {
    counts: [u32; 8],
    /// When the first of the counts began.
    latest_began: Millis,
}

impl RecentCloses {
    fn advance(&mut self, now: Millis, time_wait: Millis) {
        let step = time_wait.div_ceil(self.counts.len() as Millis - 1);
        let elapsed = now.saturating_sub(self.latest_began);
        if elapsed >= step {
            let steps = ((elapsed / step) as usize).min(self.counts.len());
            self.counts.rotate_right(steps);
            self.counts[..steps].fill(0);
            self.latest_began = now - elapsed % step;
        }
    }

    fn total(&self) -> usize {
        self.counts.iter().sum::<u32>() as usize
    }
}

#[derive(Default)]
struct EndpointPorts {
    open: Holders,
    /// The ports of the kernel's choice: those of open connections, and those in `TIME_WAIT`.
    of_kernel: usize,
    closed: RecentCloses,
}

impl EndpointPorts {
    fn add(&mut self, client: IpAddr, choice: PortChoice) {
        self.open.add(client, 1);
        self.of_kernel += usize::from(choice == PortChoice::Kernel);
    }
}

type Shard = HashMap<SocketAddr, EndpointPorts>;

/// Services on different workers can share an endpoint, so the process has one of these. No lock is held across a
/// system call.
#[derive(Default)]
pub struct SourcePorts {
    pub space: ArcSwap<PortSpace>,
    shards: [Mutex<Shard>; SHARDS],
}

fn lock(shard: &Mutex<Shard>) -> MutexGuard<'_, Shard> {
    shard.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn shard_index(endpoint: SocketAddr, shards: usize) -> usize {
    let last_byte = match endpoint.ip() {
        IpAddr::V4(ip) => ip.octets()[3],
        IpAddr::V6(ip) => ip.octets()[15],
    };
    usize::from(last_byte) % shards
}

impl SourcePorts {
    fn shard(&self, endpoint: SocketAddr) -> MutexGuard<'_, Shard> {
        lock(&self.shards[shard_index(endpoint, SHARDS)])
    }

    /// Decides whether a client may have a port towards this endpoint. Unless it is refused, it gets a permit.
    pub fn request(self: &Arc<Self>, endpoint: SocketAddr, client: IpAddr, now: Millis) -> Option<SourcePortPermit> {
        let space = self.space.load();
        let mut shard = self.shard(endpoint);
        let ports = shard.entry(endpoint).or_default();
        let ruling = ports.open.rule(client, 1, Supply::of(ports.open.total(), space.max_connections()));
        if ruling == Ruling::Refuse {
            return None;
        }
        ports.closed.advance(now, space.time_wait);
        let is_crowded = ports.of_kernel + ports.closed.total() >= space.usable / 2;
        let choice = if is_crowded { PortChoice::Recycled } else { PortChoice::Kernel };
        ports.add(client, choice);
        Some(SourcePortPermit { ports: self.clone(), endpoint, client, ruling, choice, is_kept: false })
    }

    /// The client that holds most of the ports to this endpoint, with their number, if they are short.
    pub fn hoarder(&self, endpoint: SocketAddr) -> Option<(IpAddr, usize)> {
        let limit = self.space.load().max_connections();
        let mut shard = self.shard(endpoint);
        let open = &mut shard.get_mut(&endpoint)?.open;
        if Supply::of(open.total(), limit) == Supply::Ample { None } else { open.largest() }
    }

    /// Counts the port of a connection that another process has dialled, and returns what to release it as.
    pub fn hold(&self, endpoint: SocketAddr, client: IpAddr, port: u16) -> PortChoice {
        let choice = if self.space.load().is_for_recycling(port) { PortChoice::Recycled } else { PortChoice::Kernel };
        self.shard(endpoint).entry(endpoint).or_default().add(client, choice);
        choice
    }

    /// `closed_at` is `None` if a reset has ended the connection, which leaves no `TIME_WAIT`.
    pub fn release(&self, endpoint: SocketAddr, client: IpAddr, choice: PortChoice, closed_at: Option<Millis>) {
        let time_wait = self.space.load().time_wait;
        let mut shard = self.shard(endpoint);
        let Some(EndpointPorts { open, of_kernel, closed }) = shard.get_mut(&endpoint) else { return };
        open.release(client, 1);
        if choice == PortChoice::Kernel {
            *of_kernel -= 1;
            if let Some(now) = closed_at {
                closed.advance(now, time_wait);
                closed.counts[0] += 1;
            }
        }
    }

    /// Forgets the endpoints towards which no port is taken.
    pub fn remove_unused(&self, now: Millis) {
        let time_wait = self.space.load().time_wait;
        for shard in &self.shards {
            lock(shard).retain(|_, EndpointPorts { open, closed, .. }| {
                closed.advance(now, time_wait);
                open.total() + closed.total() > 0
            });
        }
    }
}

/// The port of a dial that may yet be given up. It is released on drop.
pub struct SourcePortPermit {
    ports: Arc<SourcePorts>,
    endpoint: SocketAddr,
    client: IpAddr,
    pub ruling: Ruling,
    choice: PortChoice,
    is_kept: bool,
}

impl SourcePortPermit {
    pub fn choice(&self) -> PortChoice {
        self.choice
    }

    /// The present choice has found no port. Changes to the other, and returns whether that may be tried.
    pub fn change_choice(&mut self) -> bool {
        let usable = self.ports.space.load().usable;
        let mut shard = self.ports.shard(self.endpoint);
        let EndpointPorts { of_kernel, closed, .. } = shard.entry(self.endpoint).or_default();
        if self.choice == PortChoice::Kernel {
            // Ports are taken that we don't know of, as a predecessor's in `TIME_WAIT` are.
            closed.counts[0] = closed.counts[0].max(usable.div_ceil(2) as u32);
            *of_kernel -= 1;
            self.choice = PortChoice::Recycled;
        } else if *of_kernel + closed.total() <= usable / 2 + usable / 32 {
            // Other programs may have the ports that we name. Up to a quarter of the reserve stands in for those.
            *of_kernel += 1;
            self.choice = PortChoice::Kernel;
        } else {
            return false;
        }
        true
    }

    /// Leaves the port counted. It is then up to the connection to release it, which thus need not store a permit.
    pub fn keep(mut self) -> PortChoice {
        self.is_kept = true;
        self.choice
    }
}

impl Drop for SourcePortPermit {
    fn drop(&mut self) {
        if !self.is_kept {
            self.ports.release(self.endpoint, self.client, self.choice, None);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const CLIENT: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(10, 0, 0, 1));

    fn endpoint(port: u16) -> SocketAddr {
        ([10, 0, 1, 1], port).into()
    }

    fn thousand_ports() -> Arc<SourcePorts> {
        let reserved = ReservedPorts::parse("40999");
        let space = PortSpace { ephemeral: 40_000..=40_999, reserved, usable: 1000, time_wait: TIME_WAIT };
        Arc::new(SourcePorts { space: ArcSwap::from_pointee(space), ..SourcePorts::default() })
    }

    #[test]
    fn a_client_is_bounded_for_each_endpoint_until_it_gives_ports_back() {
        let ports = thousand_ports();
        let held: Vec<_> = std::iter::from_fn(|| ports.request(endpoint(80), CLIENT, 0)).collect();
        assert_eq!(held.len(), 711);
        assert_eq!(held.iter().filter(|permit| permit.choice == PortChoice::Kernel).count(), 500);
        assert!(ports.request(endpoint(81), CLIENT, 0).is_some());
        drop(held);
        assert!(ports.request(endpoint(80), CLIENT, 0).is_some());
    }

    #[test]
    fn ports_are_recycled_while_half_of_them_may_be_in_time_wait() {
        let ports = thousand_ports();
        let choice_at = |now| ports.request(endpoint(80), CLIENT, now).unwrap().choice;
        for _ in 0..500 {
            assert_eq!(choice_at(1_000), PortChoice::Kernel);
            let choice = ports.hold(endpoint(80), CLIENT, 40_000);
            ports.release(endpoint(80), CLIENT, choice, Some(1_000));
        }
        assert_eq!([61_000, 70_000].map(choice_at), [PortChoice::Recycled, PortChoice::Kernel]);
        ports.remove_unused(70_000);
        assert!(ports.shard(endpoint(80)).is_empty());
    }

    #[test]
    fn the_kernel_stands_in_for_our_choice_with_a_quarter_of_the_reserve() {
        let ports = thousand_ports();
        let mut held: Vec<_> = std::iter::from_fn(|| ports.request(endpoint(80), CLIENT, 0)).collect();
        assert_eq!(held[500..].iter_mut().map(SourcePortPermit::change_choice).filter(|may| *may).count(), 32);
    }

    #[test]
    fn candidates_keep_to_their_range_and_leave_the_reserve() {
        let space = thousand_ports().space.load_full();
        let all = |choice| (0..2000).filter_map(|random| space.candidate(choice, random)).collect::<BTreeSet<_>>();
        assert_eq!(all(PortChoice::Recycled), (40_000..40_999).filter(|port| port % 2 == 1 && port % 8 != 1).collect());
        assert_eq!(all(PortChoice::Privileged), PRIVILEGED.filter(|port| !WELL_KNOWN.contains(port)).collect());
        assert!(all(PortChoice::Kernel).is_empty());
        let one_port = PortSpace { ephemeral: 65_535..=65_535, ..PortSpace::default() };
        assert_eq!(one_port.candidate(PortChoice::Recycled, 7), None);
    }
}
