//! Finds the rule by which a service mesh takes the node's own connections for the kubelet's probes.
//!
//! Istio's ambient mode gives every TCP connection from a socket of the node to one of its pods a special source
//! address, and the pod lets that address past mTLS and authorization. Our dials are such connections, whoever the
//! client is. The fix is a NAT rule of ours that comes first and leaves the source of a dial as it is, which the
//! `direct` mode can't have.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::ruleset::{Action, ChainPath, Field, Match, NetfilterRule, Ruleset, Table};
use crate::model::Family;

/// Istio's chain in iptables. It counts even while it is empty, or can't be read.
pub const ISTIO_CHAIN: &str = "ISTIO_POSTRT";
/// The name of Istio's table in nftables begins with this.
const ISTIO_TABLE_PREFIX: &str = "istio-ambient";
/// The source addresses that Istio gives to probes by default.
const PROBE_ADDRESSES: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(169, 254, 7, 127)),
    IpAddr::V6(Ipv6Addr::new(0xfd16, 0x9254, 0x7127, 0x1337, 0xffff, 0xffff, 0xffff, 0xffff)),
];
/// The kernel's name for iptables' `-m owner`. Netlink tells no more than that name of a match that iptables-nft wrote.
const OWNER_EXTENSION: &str = "owner";

/// Whether the rule does source NAT to Istio's address for probes, or for every socket of the node.
pub fn exempts_probes(rule: &NetfilterRule) -> bool {
    let is_probe_address = |source: &str| source.parse().is_ok_and(|ip| PROBE_ADDRESSES.contains(&ip));
    rule.actions.iter().any(|action| match action {
        Action::SourceNat(source) => is_probe_address(source) || rule.matches.iter().any(tests_for_a_socket),
        _ => false,
    })
}

fn tests_for_a_socket(condition: &Match) -> bool {
    match condition {
        // With a mask of 0 any owner will do, so the rule asks only whether a socket of the node sends the packet.
        Match::Known { field: Field::User, mask: 0, inverted: false, .. } => true,
        Match::Known { .. } => false,
        Match::Unknown(extension) => extension == OWNER_EXTENSION,
    }
}

fn find_in_table(table: &Table) -> Option<ChainPath> {
    let is_istio_table = table.id.name.starts_with(ISTIO_TABLE_PREFIX);
    let (name, _) = table.chains.iter().find(|(name, chain)| {
        let is_nat = chain.base.is_some_and(|base| base.is_nat);
        *name == ISTIO_CHAIN || (is_istio_table && is_nat) || chain.rules.iter().any(exempts_probes)
    })?;
    Some(table.path(&[name]))
}

/// Returns the chains that exempt probes from a mesh, at most one for each table.
pub fn find(ruleset: &Ruleset, family: Family) -> Vec<ChainPath> {
    ruleset.tables.iter().filter(|table| table.serves(family)).filter_map(find_in_table).collect()
}
