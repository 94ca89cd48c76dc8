//! Reads the node's tables from the kernel: by netlink where that will do, else through `iptables-save`.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::io;

use super::rule::Rule;
use super::{from_iptables, from_nftables};
use crate::intercept::names::TABLE;
use crate::intercept::xtables::{Flavour, Saved, Xtables};
use crate::model::Family;
use crate::sys::legacy_table::LegacyTable;
use crate::sys::netlink::Netlink;
use crate::sys::netlink::nftables::{self, Base, Hook};

/// The tables of iptables, with the priorities of their chains.
const XTABLES: [(&str, i32); 5] = [("raw", -300), ("mangle", -150), ("nat", -100), ("filter", 0), ("security", 50)];

/// Each rule holds a copy of its sets, so a larger one counts as a condition that can't be judged.
const MAX_ELEMENTS: usize = 16_384;

const ANONYMOUS_SET_PREFIX: &str = "__";

/// What to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The chains that source NAT runs through. It starts no program for iptables-nft, and so misses most conditions.
    SourceNat,
    Everything,
}

/// The program in whose language a table is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writer {
    Iptables(Xtables),
    Nft,
}

#[derive(Clone, Debug, Default)]
pub struct Chain {
    pub base: Option<Base>,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug)]
pub struct Table {
    pub writer: Writer,
    pub id: nftables::Table,
    pub chains: BTreeMap<String, Chain>,
    /// The names of those at a hook.
    pub base_chains: Vec<String>,
}

impl Table {
    fn new(writer: Writer, id: nftables::Table, chains: BTreeMap<String, Chain>) -> Self {
        let base_chains =
            chains.iter().filter(|(_, chain)| chain.base.is_some()).map(|(name, _)| name.clone()).collect();
        Self { writer, id, chains, base_chains }
    }

    pub fn serves(&self, family: Family) -> bool {
        self.id.family.is_none_or(|own| own == family)
    }

    /// A name for one of its chains, or for a path of jumps, that a person can look up.
    pub fn name_of(&self, chain: impl fmt::Display) -> String {
        let name = match self.writer {
            Writer::Iptables(tool) => format!("{chain} of {} (table {})", tool.program(), self.id.name),
            Writer::Nft => format!("{} {} {chain}", self.id.family_keyword(), self.id.name),
        };
        name.escape_debug().to_string()
    }

    pub fn from_saved(tool: Xtables, saved: &Saved, name: &str) -> Self {
        let mut chains = BTreeMap::new();
        for (key, rules) in saved.chains.iter().filter(|((table, _), _)| table == name) {
            let hook = Hook::ALL.into_iter().find(|hook| hook.chain() == key.1);
            let base = hook.map(|hook| Base {
                hook,
                priority: xtables_priority(name, hook),
                is_nat: name == "nat",
                drops_by_default: saved.dropping.contains(key),
            });
            let rules = rules.iter().map(|rule| from_iptables::parse_rule(rule)).collect();
            chains.insert(key.1.clone(), Chain { base, rules });
        }
        Self::new(Writer::Iptables(tool), nftables::Table::new(tool.family, name), chains)
    }
}

fn xtables_priority(table: &str, hook: Hook) -> i32 {
    match (table, hook) {
        ("nat", Hook::Input | Hook::Postrouting) => libc::NF_IP_PRI_NAT_SRC,
        _ => XTABLES.iter().find(|(name, _)| *name == table).map_or(0, |(_, priority)| *priority),
    }
}

#[derive(Clone, Debug, Default)]
pub struct Ruleset {
    pub tables: Vec<Table>,
}

impl Ruleset {
    /// `netlink` is `None` on a kernel without nf_tables.
    pub fn read(netlink: Option<&mut Netlink>, nft_chains: &[nftables::Chain], scope: Scope) -> io::Result<Self> {
        let mut tables = match netlink {
            Some(netlink) => read_nftables(netlink, nft_chains, scope)?,
            None => Vec::new(),
        };
        for table in Family::ALL.into_iter().flat_map(LegacyTable::loaded) {
            if scope == Scope::Everything || (table.name == "nat" && table.has_rules(Hook::Postrouting)) {
                tables.push(read_legacy(&table));
            }
        }
        Ok(Self { tables })
    }
}

/// Without the programs, only the names of the chains are known.
fn read_legacy(table: &LegacyTable) -> Table {
    let tool = Xtables { flavour: Flavour::Legacy, family: table.family };
    match tool.save_or_plain(Some(&table.name)) {
        Ok((tool, saved)) => Table::from_saved(tool, &saved, &table.name),
        Err(_) => {
            let chains = table.chain_names().into_iter().map(|name| (name, Chain::default())).collect();
            Table::new(Writer::Iptables(tool), nftables::Table::new(table.family, &table.name), chains)
        }
    }
}

fn read_nftables(netlink: &mut Netlink, chains: &[nftables::Chain], scope: Scope) -> io::Result<Vec<Table>> {
    let mut by_table: BTreeMap<nftables::Table, BTreeMap<String, Chain>> = BTreeMap::new();
    for nftables::Chain { table, name, base } in chains.iter().cloned() {
        by_table.entry(table).or_default().insert(name, Chain { base, rules: Vec::new() });
    }
    let mut tables = Vec::new();
    for (id, chains) in by_table {
        let is_in_scope = |base: Base| scope == Scope::Everything || (base.is_nat && base.hook == Hook::Postrouting);
        let entries: Vec<_> = chains.iter().filter(|(_, chain)| chain.base.is_some_and(is_in_scope)).collect();
        let entries: Vec<_> = entries.into_iter().map(|(name, _)| name.clone()).collect();
        if entries.is_empty() || nftables::is_active(netlink, &id)? != Some(true) {
            continue;
        }
        let mut table = Table::new(Writer::Nft, id, chains);
        if let Some(tool) = iptables_for(&table) {
            if scope == Scope::SourceNat {
                table.writer = Writer::Iptables(tool);
            } else if let Some(saved) = read_with_iptables(tool, &table) {
                tables.push(saved);
                continue;
            }
        }
        read_reachable_chains(netlink, &mut table, entries)?;
        tables.push(table);
    }
    Ok(tables)
}

/// The flavour of iptables that has made this table, going by the names of the table and its base chains.
fn iptables_for(table: &Table) -> Option<Xtables> {
    let is_built_in = |(name, chain): (&String, &Chain)| chain.base.is_none_or(|base| base.hook.chain() == name);
    let is_xtables = XTABLES.iter().any(|(name, _)| *name == table.id.name) && table.chains.iter().all(is_built_in);
    is_xtables.then_some(Xtables { flavour: Flavour::Nft, family: table.id.family? })
}

/// Only iptables can read the options of its matches. It gives up on a table that `nft` has written to, though.
fn read_with_iptables(tool: Xtables, table: &Table) -> Option<Table> {
    let (tool, saved) = tool.save_or_plain(Some(&table.id.name)).ok()?;
    Some(Table::from_saved(tool, &saved, &table.id.name)).filter(|read| !read.chains.is_empty())
}

fn read_reachable_chains(netlink: &mut Netlink, table: &mut Table, mut next: Vec<String>) -> io::Result<()> {
    let mut sets = HashMap::new();
    let mut done = std::collections::HashSet::new();
    while let Some(name) = next.pop() {
        let Some(chain) = table.chains.get_mut(&name).filter(|_| done.insert(name.clone())) else { continue };
        for rule in nftables::rules(netlink, &table.id, Some(&name))? {
            let elements = |set: &str| {
                // Our named sets list every Service, and are the rules thread's to check.
                if table.id.name == TABLE && !set.starts_with(ANONYMOUS_SET_PREFIX) {
                    return None;
                }
                let read = || nftables::elements(netlink, &table.id, set).ok().filter(|all| all.len() <= MAX_ELEMENTS);
                sets.entry(set.to_owned()).or_insert_with(read).clone()
            };
            chain.rules.extend(from_nftables::parse_rule(rule.expressions(), elements));
        }
        next.extend(chain.rules.iter().filter_map(|rule| rule.target().map(str::to_owned)));
    }
    Ok(())
}
