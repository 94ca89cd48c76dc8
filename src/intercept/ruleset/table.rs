//! A netfilter table with its chains and rules.

use std::collections::BTreeMap;

use super::chain_path::{ChainPath, Writer};
use super::from_iptables;
use super::rule::NetfilterRule;
use crate::intercept::xtables::{Saved, Xtables};
use crate::model::Family;
use crate::sys::netlink::nftables::{self, Base, Hook};

#[derive(Clone, Debug, Default)]
pub struct Chain {
    /// The hook that the chain is attached to. A chain that only jumps lead to has none.
    pub base: Option<Base>,
    pub rules: Vec<NetfilterRule>,
}

#[derive(Clone, Debug)]
pub struct Table {
    pub writer: Writer,
    pub id: nftables::Table,
    pub chains: BTreeMap<String, Chain>,
    /// The names of the chains that are attached to a hook.
    pub base_chains: Vec<String>,
}

impl Table {
    pub(super) fn new(writer: Writer, id: nftables::Table, chains: BTreeMap<String, Chain>) -> Self {
        let base_chains =
            chains.iter().filter(|(_, chain)| chain.base.is_some()).map(|(name, _)| name.clone()).collect();
        Self { writer, id, chains, base_chains }
    }

    /// Picks the table `name` out of what `iptables-save` has printed.
    pub fn from_saved(tool: Xtables, saved: &Saved, name: &str) -> Self {
        let mut chains = BTreeMap::new();
        for (key @ (_, chain), rules) in saved.chains.iter().filter(|((table, _), _)| table == name) {
            let hook = Hook::ALL.into_iter().find(|hook| hook.chain() == chain);
            let base = hook.map(|hook| Base {
                hook,
                priority: iptables_priority(name, hook).unwrap_or(libc::NF_IP_PRI_FILTER),
                is_nat: name == "nat",
                drops_by_default: saved.dropping.contains(key),
            });
            let rules = rules.iter().map(|rule| from_iptables::parse_rule(rule)).collect();
            chains.insert(chain.clone(), Chain { base, rules });
        }
        Self::new(Writer::Iptables(tool), nftables::Table::new(tool.family, name), chains)
    }

    /// Whether the table sees packets of this family. An `inet` table sees both.
    pub fn serves(&self, family: Family) -> bool {
        self.id.family.is_none_or(|own| own == family)
    }

    /// Names one of the table's chains, or a path of jumps through them.
    pub fn path(&self, chains: &[&str]) -> ChainPath {
        let chains = chains.iter().map(|name| name.to_string()).collect();
        ChainPath { chains, writer: self.writer, table: self.id.clone() }
    }

    /// Whether the table and all its base chains have names that iptables gives.
    pub(super) fn has_iptables_names(&self) -> bool {
        self.chains.iter().all(|(name, chain)| {
            chain
                .base
                .is_none_or(|base| base.hook.chain() == name && iptables_priority(&self.id.name, base.hook).is_some())
        })
    }
}

/// Returns the priority of a built-in chain, or `None` if iptables has no table of this name.
fn iptables_priority(table: &str, hook: Hook) -> Option<i32> {
    match (table, hook) {
        ("raw", _) => Some(libc::NF_IP_PRI_RAW),
        ("mangle", _) => Some(libc::NF_IP_PRI_MANGLE),
        ("nat", Hook::Input | Hook::Postrouting) => Some(libc::NF_IP_PRI_NAT_SRC),
        ("nat", _) => Some(libc::NF_IP_PRI_NAT_DST),
        ("filter", _) => Some(libc::NF_IP_PRI_FILTER),
        ("security", _) => Some(libc::NF_IP_PRI_SECURITY),
        _ => None,
    }
}
