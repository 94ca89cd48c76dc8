//! What a host's firewall must let in, and the rules that say so. They test no mark, which anyone could set.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use crate::intercept::wanted::Wanted;
use crate::model::{Family, Protocol};
use crate::sys::netlink::nftables::{AnyOf, Match, RuleSpec, Verdict};

/// iptables tries its rules one by one for each packet. Past this many, the smallest gaps between ranges are opened
/// too.
const MAX_IPTABLES_RANGES: usize = 32;

fn ranges(wanted: &Wanted, family: Family, protocol: Protocol) -> Vec<RangeInclusive<u16>> {
    let all = wanted.proxy_port_ranges(family).into_iter();
    all.filter(|(own, _)| *own == protocol).map(|(_, ports)| ports).collect()
}

/// Joins neighbours, those closest together first, until at most `limit` are left. `ranges` must be sorted.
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

/// Without the `conntrack` module a proxy port is opened to any packet. The mode's guard turns away those that were
/// not redirected.
pub fn for_iptables(wanted: &Wanted, family: Family, has_conntrack: bool) -> Vec<String> {
    let mut rules = Vec::new();
    if has_conntrack {
        rules.push("-m conntrack ! --ctstate NEW,DNAT -j RETURN".into());
    }
    rules.extend(wanted.health_ports.iter().map(|port| format!("-p tcp --dport {port} -j ACCEPT")));
    if has_conntrack {
        rules.push("-m conntrack ! --ctstate DNAT -j RETURN".into());
    }
    for protocol in Protocol::ALL {
        for ports in at_most(MAX_IPTABLES_RANGES, ranges(wanted, family, protocol)) {
            rules.push(format!("-p {} --dport {}:{} -j ACCEPT", protocol.keyword(), ports.start(), ports.end()));
        }
    }
    rules
}

/// `is_inet` says that the table sees both families.
pub fn for_nftables(wanted: &Wanted, family: Family, is_inet: bool) -> Vec<RuleSpec> {
    let mut rules = Vec::new();
    if let Some(ports) = AnyOf::new(wanted.health_ports.iter().map(|&port| port..=port)) {
        let matches = [Match::Protocol(AnyOf::one(Protocol::Tcp)), Match::DestinationPort(ports)];
        rules.push(RuleSpec::new(matches, Verdict::Accept));
    }
    for protocol in Protocol::ALL {
        if let Some(ports) = AnyOf::new(ranges(wanted, family, protocol)) {
            let matches =
                [Match::DestinationWasTranslated, Match::Protocol(AnyOf::one(protocol)), Match::DestinationPort(ports)];
            rules.push(RuleSpec::new(matches, Verdict::Accept));
        }
    }
    if is_inet {
        for rule in &mut rules {
            rule.matches.insert(0, Match::Family(family));
        }
    }
    rules
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::sys::netlink::nftables::testing::listing_after;
    use crate::sys::netlink::nftables::{ChainSpec, Table, Transaction};

    #[test]
    fn iptables_rules() {
        let wanted = Wanted::example();
        let all = [for_iptables(&wanted, Family::V4, true), for_iptables(&wanted, Family::V6, false)];
        insta::assert_snapshot!(all.map(|rules| rules.join("\n")).join("\n\n"));
    }

    #[test]
    fn nftables_rules() {
        let listing = |table_family: Option<Family>, family| {
            let chain = ChainSpec::regular("ours", for_nftables(&Wanted::example(), family, table_family.is_none()));
            let mut transaction = Transaction::new(Table { family: table_family, name: "host".into() });
            transaction.add_table();
            transaction.add_chain(&chain);
            transaction.add_rules(&chain);
            listing_after(transaction)
        };
        insta::assert_snapshot!(listing(None, Family::V4) + &listing(Some(Family::V6), Family::V6));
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
