//! `net.ipv4.ip_local_reserved_ports`: ports that the administrator keeps for certain programs.
//!
//! The list holds for both families and both protocols. The kernel honours it when it picks a port, such as the source
//! port of a dial, but not when we name one in `bind`.

use std::fs::File;
use std::io::{self, Read};
use std::ops::RangeInclusive;

const PATH: &str = "/proc/sys/net/ipv4/ip_local_reserved_ports";
/// This is enough for the longest value, which is every port in ranges of two with a gap after each.
const MAX_LENGTH: usize = 256 << 10;

/// The reserved ports, in ascending ranges that do not overlap, as the kernel prints them.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct ReservedPorts(Vec<RangeInclusive<u16>>);

impl ReservedPorts {
    pub fn read() -> io::Result<Self> {
        // The kernel gives this value to the first read only, cut to fit, so `read_to_string` would get just its start.
        let mut text = vec![0; MAX_LENGTH];
        let length = File::open(PATH)?.read(&mut text)?;
        Ok(Self::parse(&String::from_utf8_lossy(&text[..length])))
    }

    /// Parses a list such as `8080,30000-32767`.
    pub fn parse(list: &str) -> Self {
        let range = |item: &str| {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            Some(first.parse().ok()?..=last.parse().ok()?)
        };
        Self(list.trim().split(',').filter_map(range).collect())
    }

    pub fn contains(&self, port: u16) -> bool {
        let index = self.0.partition_point(|range| *range.end() < port);
        self.0.get(index).is_some_and(|range| range.contains(&port))
    }

    pub fn count_in(&self, ports: &RangeInclusive<u16>) -> usize {
        let overlap = |range: &RangeInclusive<u16>| *range.start().max(ports.start())..=*range.end().min(ports.end());
        self.0.iter().map(|range| overlap(range).len()).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_and_ranges_are_read() {
        let reserved = ReservedPorts::parse("5,7-9,65535\n");
        assert_eq!((0..=u16::MAX).filter(|port| reserved.contains(*port)).collect::<Vec<_>>(), [5, 7, 8, 9, 65_535]);
        assert_eq!(reserved.count_in(&(5..=8)), 3);
        assert_eq!(ReservedPorts::parse("\n"), ReservedPorts::default());
    }
}
