//! Works out which ports may be proxy ports, and in which order they are given out.

use std::ops::RangeInclusive;

use super::source_ports::SourcePorts;

/// These are above the kernel's default ephemeral range, where nothing else is likely to be.
const PREFERRED: RangeInclusive<u16> = 61_000..=65_535;
/// No daemon is given a port in the default ephemeral range, so whatever of it a node does not use as such is free.
const UPPER: RangeInclusive<u16> = 32_768..=60_999;
/// These are below the default node ports, and above the ports of Kubernetes' own programs. They come last, because a
/// daemon that starts after us may want one. They are given out upward, as clusters widen their node ports downward.
const LOWER: RangeInclusive<u16> = 11_000..=29_999;
/// The usual ports in [`LOWER`] of programs that run in a node's network.
const DAEMONS: &[RangeInclusive<u16>] = &[
    11_211..=11_211, // memcached
    12_379..=12_380, // etcd, in MicroK8s
    14_250..=14_271, // Jaeger
    15_000..=15_090, // Istio
    15_671..=15_692, // RabbitMQ
    16_443..=16_443, // MicroK8s
    16_509..=16_514, // libvirt
    17_472..=17_472, // MetalLB
    19_001..=19_001, // dqlite
    19_999..=19_999, // Netdata
    20_048..=20_049, // NFS
    20_241..=20_245, // kube-router, cloudflared
    24_007..=24_009, // GlusterFS
    24_220..=24_231, // Fluentd
    25_000..=25_000, // MicroK8s
    25_672..=25_672, // RabbitMQ
    26_257..=26_257, // CockroachDB
    26_379..=26_379, // Redis Sentinel
    27_017..=27_019, // MongoDB
    29_600..=29_699, // The health checks of several CSI drivers
];

#[derive(Default)]
pub struct PortPool {
    /// A tier is used only when those before it are full. None is empty.
    tiers: Vec<Vec<u16>>,
    sorted: Vec<u16>,
}

impl PortPool {
    /// `range` is `--proxy-port-range`. The pool has the same source ports for both families, so that together they
    /// stay within the limit.
    pub fn new(range: Option<&RangeInclusive<u16>>, source_ports: &SourcePorts) -> Self {
        let reserved = &source_ports.reserved;
        // A range that was given to us and is reserved as a whole is reserved for us, to keep source ports out of it.
        let is_reserved_for_us = range.is_some_and(|range| reserved.count_in(range) == range.len());
        let is_allowed = |port: &u16| is_reserved_for_us || !reserved.contains(*port);
        let candidates: [Vec<u16>; 3] = match range {
            Some(range) => [range.clone().filter(is_allowed).collect(), Vec::new(), Vec::new()],
            None => [
                PREFERRED.filter(is_allowed).collect(),
                UPPER.rev().filter(is_allowed).collect(),
                LOWER.filter(is_allowed).filter(|port| !is_a_daemons(*port)).collect(),
            ],
        };
        let is_source_port = |port: &u16| source_ports.contains(*port);
        let borrowed =
            candidates.iter().flatten().copied().filter(is_source_port).take(source_ports.proxy_port_limit()).collect();
        let [first, second, last] =
            candidates.map(|ports| ports.into_iter().filter(|port| !is_source_port(port)).collect::<Vec<_>>());
        let mut tiers = vec![first, second, borrowed, last];
        tiers.retain(|tier| !tier.is_empty());
        let mut sorted = tiers.concat();
        sorted.sort_unstable();
        Self { tiers, sorted }
    }

    pub fn tiers(&self) -> &[Vec<u16>] {
        &self.tiers
    }

    pub fn len(&self) -> usize {
        self.sorted.len()
    }

    pub fn contains(&self, port: u16) -> bool {
        self.sorted.binary_search(&port).is_ok()
    }
}

fn is_a_daemons(port: u16) -> bool {
    DAEMONS.iter().any(|ports| ports.contains(&port))
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::sys::ReservedPorts;

    fn ends(pool: &PortPool) -> Vec<(u16, u16)> {
        pool.tiers().iter().map(|tier| (tier[0], tier[tier.len() - 1])).collect()
    }

    #[test]
    fn the_default_pool_borrows_a_third_of_the_ephemeral_range_before_it_goes_below_the_node_ports() {
        let pool = PortPool::new(None, &SourcePorts::default());
        assert_eq!(ends(&pool), [(61_000, 65_535), (60_999, 51_590), (11_000, 29_999)]);
        assert_eq!(pool.len(), 32_669);
        assert!([10_250, 15_021, 30_000, 32_767].iter().all(|port| !pool.contains(*port)));
    }

    #[test]
    fn ports_that_a_narrow_ephemeral_range_leaves_come_before_it() {
        let pool = PortPool::new(None, &SourcePorts { ephemeral: 60_500..=60_999, ..SourcePorts::default() });
        assert_eq!(ends(&pool), [(61_000, 65_535), (60_499, 32_768), (60_999, 60_834), (11_000, 29_999)]);
    }

    #[test]
    fn a_given_range_is_cut_where_it_overlaps_unless_it_is_reserved() {
        let pool = |reserved| {
            let source_ports = SourcePorts { ephemeral: 100..=129, reserved: ReservedPorts::parse(reserved) };
            ends(&PortPool::new(Some(&(110..=139)), &source_ports))
        };
        assert_eq!(pool(""), [(130, 139), (110, 119)]);
        assert_eq!(pool("110-139"), [(110, 139)]);
    }

    #[test]
    fn every_pool_leaves_two_thirds_of_the_source_ports() {
        let mut random = SmallRng::seed_from_u64(1);
        let mut range = || {
            let first = random.random_range(1024..=u16::MAX);
            first..=random.random_range(first..=u16::MAX)
        };
        for round in 0..20 {
            let (first, last) = range().into_inner();
            let ports = SourcePorts { ephemeral: range(), reserved: ReservedPorts::parse(&format!("{first}-{last}")) };
            let given = (round % 2 == 0).then(&mut range);
            let pool = PortPool::new(given.as_ref(), &ports);
            let all: Vec<_> = (0..=u16::MAX).filter(|port| ports.contains(*port)).collect();
            let taken = all.iter().filter(|port| pool.contains(**port)).count();
            assert!(3 * taken <= all.len(), "{given:?} takes {taken} of {ports:?}");
        }
    }
}
