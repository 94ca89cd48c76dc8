//! Shares file descriptors and proxy ports among the listeners of all Services.
//!
//! While all that is wanted fits, there is no quota. Beyond that, small Services come first, and keep what they have.
//! The large ones share the rest evenly. Their quota follows from what the Services want, and not from the order in
//! which they came, so a large Service may have to give listeners up.

use std::collections::{BTreeSet, HashMap};

use super::error::ListenError;
use super::sockets::FdUsage;
use crate::model::{Family, ObjectName, PortKey, Protocol};

/// A Service that wants at most this many listeners is small. Cluster DNS wants six if it is dual-stack.
pub const SMALL: usize = 8;
/// Large Services that don't fit leave up to this many listeners. A new Service then need not wait until a proxy port
/// that was given up for it is out of quarantine.
const HEADROOM: usize = 256;
/// A Service that wants at most this many listeners gets them during a flood of connections too.
const FEW_LISTENERS: usize = 64;

/// How much of a resource the listeners may have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Limits {
    hard: usize,
    /// What they are cut back to if they want far more than `hard`.
    soft: usize,
}

impl Limits {
    fn of(resource: Resource, capacity: usize) -> Self {
        let (hard, share) = match resource {
            // Between 16,384 and 32,768 the share is more than half, so that a limit of 20,000 leaves some room beside
            // 10,000 Services.
            Resource::FileDescriptors => {
                (capacity * 3 / 4, (capacity / 2).max(capacity.saturating_sub(8192).min(16_384)))
            }
            Resource::ProxyPorts(..) => (capacity, capacity),
        };
        Self { hard, soft: share - HEADROOM.min(share / 4) }
    }

    /// The number of listeners for all large Services together. Each listener too many lowers it by one, so that a node
    /// which is just beyond the limit loses few.
    fn room_for_large(self, wanted_by_small: usize, demands: &[usize]) -> usize {
        let excess = (wanted_by_small + demands.iter().sum::<usize>()).saturating_sub(self.hard);
        let total = self.hard.saturating_sub(excess).max(self.soft);
        let with_each_as_if_small = (wanted_by_small + SMALL * demands.len()).min(self.hard);
        total.max(with_each_as_if_small).saturating_sub(wanted_by_small)
    }
}

/// Something of which a listener takes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    FileDescriptors,
    ProxyPorts(Family, Protocol),
}

impl Resource {
    const COUNT: usize = 5;

    fn index(self) -> usize {
        match self {
            Self::FileDescriptors => 0,
            Self::ProxyPorts(Family::V4, Protocol::Tcp) => 1,
            Self::ProxyPorts(Family::V4, Protocol::Udp) => 2,
            Self::ProxyPorts(Family::V6, Protocol::Tcp) => 3,
            Self::ProxyPorts(Family::V6, Protocol::Udp) => 4,
        }
    }
}

/// A number of listeners of one Service port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    pub listeners: u32,
    /// Those among them that are on proxy ports.
    pub proxy_ports: u32,
}

impl Count {
    pub fn one(is_on_proxy_port: bool) -> Self {
        Self { listeners: 1, proxy_ports: is_on_proxy_port.into() }
    }

    /// How much the listeners take of each resource that they need.
    fn amounts(self, key: &PortKey) -> impl Iterator<Item = (usize, u32)> + use<> {
        let ports = Resource::ProxyPorts(key.family, key.protocol);
        let all = [(Resource::FileDescriptors.index(), self.listeners), (ports.index(), self.proxy_ports)];
        all.into_iter().filter(|(_, amount)| *amount > 0)
    }
}

/// One Service's part of one resource.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Holding {
    wanted: u32,
    held: u32,
}

impl Holding {
    fn is_large(self) -> bool {
        self.wanted as usize > SMALL
    }
}

/// All Services' parts of one resource.
#[derive(Default)]
struct Pool {
    limit: usize,
    held: usize,
    wanted_by_small: usize,
    large: BTreeSet<ObjectName>,
    /// The most that a large Service may hold. There is none while all of them fit.
    quota: Option<usize>,
    /// The Services up to this one may hold one more. Rounding down would cost each of thousands a listener.
    last_with_one_more: Option<ObjectName>,
}

impl Pool {
    fn quota_of(&self, service: &ObjectName) -> Option<usize> {
        let has_one_more = self.last_with_one_more.as_ref().is_some_and(|last| service <= last);
        Some(self.quota? + usize::from(has_one_more))
    }
}

#[derive(Default)]
pub struct Quotas {
    pools: [Pool; Resource::COUNT],
    services: HashMap<ObjectName, [Holding; Resource::COUNT]>,
}

impl Quotas {
    /// Takes note that a Service port wants `new` listeners in place of `old`. [`Self::share_out`] must follow.
    pub fn set_wanted(&mut self, key: &PortKey, old: Count, new: Count) {
        for (index, amount) in new.amounts(key) {
            self.change(&key.service, index, |holding| holding.wanted += amount);
        }
        for (index, amount) in old.amounts(key) {
            self.change(&key.service, index, |holding| holding.wanted -= amount);
        }
    }

    pub fn take(&mut self, key: &PortKey, count: Count) {
        for (index, amount) in count.amounts(key) {
            self.change(&key.service, index, |holding| holding.held += amount);
        }
    }

    pub fn give_back(&mut self, key: &PortKey, count: Count) {
        for (index, amount) in count.amounts(key) {
            self.change(&key.service, index, |holding| holding.held -= amount);
        }
    }

    fn change(&mut self, service: &ObjectName, index: usize, change: impl FnOnce(&mut Holding)) {
        let holdings = self.services.entry(service.clone()).or_default();
        let old = holdings[index];
        change(&mut holdings[index]);
        let new = holdings[index];
        if *holdings == [Holding::default(); Resource::COUNT] {
            self.services.remove(service);
        }

        let pool = &mut self.pools[index];
        let if_small = |holding: Holding| if holding.is_large() { 0 } else { holding.wanted as usize };
        pool.held = pool.held + new.held as usize - old.held as usize;
        pool.wanted_by_small = pool.wanted_by_small + if_small(new) - if_small(old);
        if new.is_large() && !old.is_large() {
            pool.large.insert(service.clone());
        } else if old.is_large() && !new.is_large() {
            pool.large.remove(service);
        }
    }

    /// Works out the quota of a resource of which the process has this `capacity`.
    pub fn share_out(&mut self, resource: Resource, capacity: usize) {
        let limits = Limits::of(resource, capacity);
        let index = resource.index();
        let pool = &mut self.pools[index];
        let demands: Vec<_> = pool.large.iter().map(|name| self.services[name][index].wanted as usize).collect();
        let room = limits.room_for_large(pool.wanted_by_small, &demands);
        pool.limit = limits.hard;
        pool.quota = even_quota(demands.iter().copied(), room);
        pool.last_with_one_more = pool.quota.and_then(|quota| {
            let left = room - demands.iter().map(|demand| quota.min(*demand)).sum::<usize>();
            let wanting_more = pool.large.iter().zip(&demands).filter(|(_, demand)| **demand > quota);
            wanting_more.take(left).last().map(|(name, _)| name.clone())
        });
    }

    /// Says whether a Service port may have one more listener. The caller finds out whether a proxy port is free.
    pub fn check(&self, key: &PortKey, listener: Count, fds: FdUsage) -> Result<(), ListenError> {
        if self.held_and_quota(key, listener).any(|(held, quota)| held >= quota) {
            return Err(ListenError::QuotaUsedUp);
        }
        let pool = &self.pools[Resource::FileDescriptors.index()];
        if pool.held >= pool.limit {
            return Err(ListenError::TooManyListeners);
        }
        let is_flooded = fds.capacity.saturating_sub(fds.used) <= fds.capacity / 8;
        if is_flooded && self.wanted_by(&key.service) > FEW_LISTENERS {
            return Err(ListenError::NoFileDescriptor);
        }
        Ok(())
    }

    /// Whether the Service holds more than its quota of something that closing this listener would free.
    pub fn is_exceeded(&self, key: &PortKey, listener: Count) -> bool {
        self.held_and_quota(key, listener).any(|(held, quota)| held > quota)
    }

    /// What the Service holds and may hold, of each resource that a listener takes and that a quota bounds.
    fn held_and_quota(&self, key: &PortKey, listener: Count) -> impl Iterator<Item = (usize, usize)> {
        let holdings = self.services.get(&key.service).copied().unwrap_or_default();
        let bounded = listener.amounts(key).filter(move |(index, _)| holdings[*index].is_large());
        bounded.filter_map(move |(index, _)| {
            Some((holdings[index].held as usize, self.pools[index].quota_of(&key.service)?))
        })
    }

    /// The Services that hold more than their quota of anything.
    pub fn exceeded(&self) -> BTreeSet<&ObjectName> {
        let mut found = BTreeSet::new();
        for (index, pool) in self.pools.iter().enumerate() {
            let is_exceeded = |name: &&ObjectName| {
                pool.quota_of(name).is_some_and(|quota| self.services[*name][index].held as usize > quota)
            };
            found.extend(pool.large.iter().filter(is_exceeded));
        }
        found
    }

    /// The number of listeners that a Service wants.
    pub fn wanted_by(&self, service: &ObjectName) -> usize {
        self.services.get(service).map_or(0, |holdings| holdings[Resource::FileDescriptors.index()].wanted as usize)
    }
}

/// The highest quota at which all demands fit into `room`, or `None` if they fit without one.
fn even_quota(demands: impl Iterator<Item = usize>, mut room: usize) -> Option<usize> {
    let mut demands: Vec<_> = demands.collect();
    demands.sort_unstable();
    for (served, demand) in demands.iter().enumerate() {
        let share = room / (demands.len() - served);
        if *demand > share {
            return Some(share);
        }
        room -= demand;
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connections_are_left_a_quarter_of_the_file_descriptors_and_more_beside_huge_services() {
        let limits = [1000, 19_734, 524_288].map(|fds| Limits::of(Resource::FileDescriptors, fds));
        assert_eq!(limits.map(|limits| limits.hard), [750, 14_800, 393_216]);
        assert_eq!(limits.map(|limits| limits.soft), [375, 11_286, 261_888]);
    }

    #[test]
    fn the_room_for_large_services_shrinks_gradually_and_the_first_eight_listeners_go_last() {
        let limits = Limits { hard: 1000, soft: 750 };
        let room = |demand| limits.room_for_large(100, &[demand]);
        assert_eq!([900, 901, 1000, 50_000].map(room), [900, 899, 800, 650]);
        let room = |wanted_by_small| limits.room_for_large(wanted_by_small, &[9, 50_000]);
        assert_eq!([700, 900, 990, 2000].map(room), [50, 16, 10, 0]);
    }

    #[test]
    fn what_the_lesser_services_leave_goes_to_the_greater() {
        let quota = |room| even_quota([5000, 100, 3000].into_iter(), room);
        assert_eq!([0, 90, 2100, 7100, 8100].map(quota), [Some(0), Some(30), Some(1000), Some(4000), None]);
    }
}
