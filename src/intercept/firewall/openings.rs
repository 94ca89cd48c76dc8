//! What a host's firewall must let in, and the rules that say so. They test no mark, which anyone could set.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use crate::intercept::program::nft_set;
use crate::intercept::wanted::Wanted;
use crate::model::{Family, Protocol};

/// iptables tries its rules one by one for each packet. Past this many, the smallest gaps between ranges are opened too.
const MAX_IPTABLES_RANGES: usize = 32;

fn ranges(wanted: &Wanted, family: Family, protocol: Protocol) -> Vec<RangeInclusive<u16>> {
    let all = wanted.proxy_port_ranges(family).into_iter();
    all.filter(|(own, _)| *own == protocol).map(|(_, ports)| ports).collect()
}

/// Joins neighbours, those closest together first, until at most `limit` are left. `ranges` are in order.
fn at_most(limit: usize, ranges: Vec<RangeInclusive<u16>>) -> Vec<RangeInclusive<u16>> {
    let mut gaps: Vec<usize> = (1..ranges.len()).collect();
    gaps.sort_by_key(|&index| ranges[index].start() - ranges[index - 1].end());
    let closed: BTreeSet<_> = gaps.into_iter().take(ranges.len().saturating_sub(limit)).collect();
    let mut joined: Vec<RangeInclusive<u16>> = Vec::new();
    for (index, range) in ranges.into_iter().enumerate() {
        match joined.last_mut() {
            Some(last) if closed.contains(&index) => *last = *last.start()..=*range.end(),
            _ => joined.push(range),
        }
    }
    joined
}

/// Without the `conntrack` module a proxy port is opened to any packet. The way's guard turns away those that were
/// not redirected.
pub fn for_iptables(wanted: &Wanted, family: Family, has_conntrack: bool) -> Vec<String> {
    let return_unless = |states| has_conntrack.then(|| format!("-m conntrack ! --ctstate {states} -j RETURN"));
    let mut rules = Vec::from_iter(return_unless("NEW,DNAT"));
    rules.extend(wanted.health_ports.iter().map(|port| format!("-p tcp --dport {port} -j ACCEPT")));
    rules.extend(return_unless("DNAT"));
    for protocol in Protocol::ALL {
        for ports in at_most(MAX_IPTABLES_RANGES, ranges(wanted, family, protocol)) {
            rules.push(format!("-p {} --dport {}:{} -j ACCEPT", protocol.keyword(), ports.start(), ports.end()));
        }
    }
    rules
}

/// `is_inet` says that the table sees both families.
pub fn for_nftables(wanted: &Wanted, family: Family, is_inet: bool) -> Vec<String> {
    let only = if is_inet { family.pick("meta nfproto ipv4 ", "meta nfproto ipv6 ") } else { "" };
    let mut rules =
        Vec::from_iter(nft_set(&wanted.health_ports).map(|ports| format!("{only}tcp dport {ports} accept")));
    for protocol in Protocol::ALL {
        let text = |ports: RangeInclusive<u16>| match ports.len() {
            1 => ports.start().to_string(),
            _ => format!("{}-{}", ports.start(), ports.end()),
        };
        if let Some(ports) = nft_set(ranges(wanted, family, protocol).into_iter().map(text)) {
            rules.push(format!("{only}ct status dnat {} dport {ports} accept", protocol.keyword()));
        }
    }
    rules
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn rules() {
        let wanted = Wanted::example();
        let all = [
            for_iptables(&wanted, Family::V4, true),
            for_iptables(&wanted, Family::V6, false),
            for_nftables(&wanted, Family::V4, true),
            for_nftables(&wanted, Family::V6, false),
        ];
        insta::assert_snapshot!(all.map(|rules| rules.join("\n")).join("\n\n"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn joining_loses_no_port_and_adds_none_while_there_is_room(
            halves in prop::collection::btree_set(0..1000u16, 0..40),
            limit in 1..40usize,
        ) {
            let exact: Vec<_> = halves.iter().map(|half| 2 * half..=2 * half).collect();
            let joined = at_most(limit, exact.clone());
            prop_assert_eq!(joined.len(), exact.len().min(limit));
            prop_assert!(exact.iter().all(|port| joined.iter().any(|range| range.contains(port.start()))));
            prop_assert!(exact.len() > limit || joined == exact);
        }
    }
}
