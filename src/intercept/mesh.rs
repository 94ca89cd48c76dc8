//! Finds the rule by which a service mesh takes the node's own connections for the kubelet's probes.
//!
//! Istio's ambient mode gives every TCP connection from a socket of the node to one of its pods a special source
//! address, and the pod lets that address past mTLS and authorization. Our dials are such connections, whoever the
//! client is. The cure is to settle their source NAT first, as "no change", which only the rules of a way can do.

use super::ruleset::{Action, Field, Match, Rule, Ruleset, Table, Writer};
use crate::model::Family;

/// Istio's chain in iptables. It counts even while it is empty, or can't be read.
pub const ISTIO_CHAIN: &str = "ISTIO_POSTRT";
/// How the name of its table begins in nftables.
const ISTIO_TABLE: &str = "istio-ambient";
const PROBE_ADDRESSES: [&str; 2] = ["169.254.7.127", "fd16:9254:7127:1337:ffff:ffff:ffff:ffff"];

/// A chain that exempts probes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProbeExemption {
    pub writer: Writer,
    pub chain: String,
}

pub fn exempts_probes(rule: &Rule) -> bool {
    let tests_socket = |condition: &Match| match condition {
        // Any owner at all: the rule asks only whether a socket of the node sends the packet.
        Match::Known { field: Field::User, mask: 0, inverted: false, .. } => true,
        Match::Known { .. } => false,
        Match::Unknown(words) => words == "owner",
    };
    rule.actions.iter().any(|action| match action {
        Action::SourceNat(to) => PROBE_ADDRESSES.contains(&to.as_str()) || rule.matches.iter().any(tests_socket),
        _ => false,
    })
}

fn in_table(table: &Table) -> Option<ProbeExemption> {
    let is_istios = table.id.name.starts_with(ISTIO_TABLE);
    let (name, _) = table.chains.iter().find(|(name, chain)| {
        let is_source_nat = chain.base.is_some_and(|base| base.is_nat);
        *name == ISTIO_CHAIN || (is_istios && is_source_nat) || chain.rules.iter().any(exempts_probes)
    })?;
    Some(ProbeExemption { writer: table.writer, chain: table.name_of(name) })
}

pub fn find(ruleset: &Ruleset, family: Family) -> Vec<ProbeExemption> {
    ruleset.tables.iter().filter(|table| table.serves(family)).filter_map(in_table).collect()
}
