//! Finds the host's chains that filter input, with what they hold of ours.

use std::collections::BTreeMap;
use std::io;

use crate::intercept::error::Error;
use crate::intercept::modes::InterceptModes;
use crate::intercept::names::{IPTABLES_FIREWALL_CHAIN, MARK_RULE_COMMENT, NFTABLES_FIREWALL_CHAIN, TABLE};
use crate::intercept::ruleset::{self, parse_rule};
use crate::intercept::xtables::names::Program;
use crate::intercept::xtables::{Flavour, Jump, Xtables};
use crate::intercept::{kube_proxy, program, tables};
use crate::model::{Family, printable};
use crate::sys::legacy_table::LegacyTable;
use crate::sys::netlink::Netlink;
use crate::sys::netlink::nftables::{self, Chain, Expression, Hook, ListedRule, Table};

pub const JUMP: Jump = Jump { table: "filter", from: "INPUT", to: IPTABLES_FIREWALL_CHAIN };

/// A table in which the host may block input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FilterTable {
    /// The `filter` table of iptables. Only iptables may write there, as it can't read every nftables rule.
    Iptables(Xtables),
    /// A `filter` table of iptables whose INPUT has rules, on a node where we have no program to write there.
    Unread(Xtables),
    /// An nftables table that iptables does not manage.
    Native(Table),
}

/// The rules of our chain in a place, for comparing two readings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    Netlink(Vec<Vec<u8>>),
    Saved(Vec<ruleset::NetfilterRule>),
}

/// A chain of the host that filters input.
#[derive(Clone, Debug)]
pub struct HostInputChain {
    pub name: String,
    /// The chain jumps to ours.
    pub has_jump: bool,
    /// The handles of the rules by which release 0.1.0 accepts its mark.
    pub mark_rules: Vec<u64>,
}

/// One of the host's tables, with its input chains and what our chain in it holds.
#[derive(Clone, Debug)]
pub struct HostFilter {
    pub place: FilterTable,
    pub chains: Vec<HostInputChain>,
    pub content: Content,
}

impl HostFilter {
    pub fn serves(&self, family: Family) -> bool {
        match &self.place {
            FilterTable::Iptables(tool) | FilterTable::Unread(tool) => tool.family == family,
            FilterTable::Native(table) => table.family.is_none_or(|own| own == family),
        }
    }

    /// The table's families whose traffic is redirected to proxy ports.
    pub fn redirected_families(&self, modes: &InterceptModes) -> Vec<Family> {
        modes.families_with(|mode| mode.uses_nat() && self.serves(mode.family))
    }

    pub fn name_of(&self, chain: &HostInputChain) -> String {
        match &self.place {
            FilterTable::Iptables(tool) | FilterTable::Unread(tool) => format!("INPUT of {}", tool),
            FilterTable::Native(table) => format!("{table} {}", printable(&chain.name)),
        }
    }

    /// The command that opens a chain by hand. `redirects` says that the intercept mode uses NAT.
    pub fn remedy(&self, chain: &HostInputChain, redirects: bool) -> String {
        let (iptables, nft, rest) = if redirects {
            ("-m conntrack --ctstate DNAT -j ACCEPT", "ct status dnat accept", "healthCheckNodePorts")
        } else {
            ("-d SERVICE_CIDR -j ACCEPT", "ip daddr SERVICE_CIDR accept", "node ports and external IPs")
        };
        let command = match &self.place {
            FilterTable::Iptables(tool) | FilterTable::Unread(tool) => format!("{} -I INPUT {iptables}", tool),
            FilterTable::Native(_) => format!("nft insert rule {} {nft}", self.name_of(chain)),
        };
        format!("`{command}`, and open {rest} too")
    }
}

/// `netfilter` is `None` on a kernel without nf_tables.
pub fn find(netfilter: Option<&mut Netlink>, nft_chains: &[Chain]) -> io::Result<Vec<HostFilter>> {
    let mut found = tables::empty_unless_interrupted(netfilter.map(|netlink| in_nftables(netlink, nft_chains)))?;
    found.extend(Family::ALL.into_iter().filter_map(in_legacy));
    Ok(found)
}

fn in_legacy(family: Family) -> Option<HostFilter> {
    let table = LegacyTable::named(family, JUMP.table)?;
    let legacy = Xtables { flavour: Flavour::Legacy, family };
    let input = |has_jump| vec![HostInputChain { name: JUMP.from.into(), has_jump, mark_rules: Vec::new() }];
    let (tool, saved) = match legacy.save_or_plain(Some(JUMP.table)) {
        Ok(read) => read,
        Err(Error::Missing(_)) if table.has_rules(Hook::Input) => {
            return Some(HostFilter {
                place: FilterTable::Unread(legacy),
                chains: input(false),
                content: Content::Saved(Vec::new()),
            });
        }
        Err(_) => return None,
    };
    let key = |chain: &str| (JUMP.table.to_owned(), chain.to_owned());
    if !table.has_rules(Hook::Input) && !saved.dropping.contains(&key(JUMP.from)) {
        return None;
    }
    let ours = saved.chains.get(&key(JUMP.to)).into_iter().flatten();
    Some(HostFilter {
        place: FilterTable::Iptables(tool),
        chains: input(JUMP.position(&saved.chains).is_some()),
        content: Content::Saved(ours.map(|rule| parse_rule(rule)).collect()),
    })
}

/// Returns `None` for our table, kube-proxy's, and the input chains of iptables' other tables, which are no firewall.
fn place_of(netlink: &mut Netlink, chain: &Chain) -> io::Result<Option<FilterTable>> {
    let native = FilterTable::Native(chain.table.clone());
    if chain.table.name == TABLE || chain.table.name == kube_proxy::TABLE {
        return Ok(None);
    }
    let Some(family) = chain.table.family else { return Ok(Some(native)) };
    let tool = Xtables { flavour: Flavour::Nft, family };
    Ok(match (chain.table.name.as_str(), chain.name.as_str()) {
        ("mangle" | "security", "INPUT") => None,
        ("filter", "INPUT") if program::exists(&Program::Restore(tool).to_string()) => {
            Some(FilterTable::Iptables(tool))
        }
        // The host's iptables would refuse the whole table once it held a rule that we wrote through netlink.
        ("filter", "INPUT") if uses_xtables_modules(netlink, &chain.table)? => Some(FilterTable::Unread(tool)),
        _ => Some(native),
    })
}

/// Only iptables writes such rules. A table with its names and none of those rules may have been written with `nft`.
fn uses_xtables_modules(netlink: &mut Netlink, table: &Table) -> io::Result<bool> {
    let rules = nftables::rules(netlink, table, None)?;
    let mut expressions = rules.iter().flat_map(ListedRule::expressions);
    Ok(expressions.any(|expression| matches!(expression, Expression::XtablesMatch(_) | Expression::XtablesTarget(_))))
}

fn our_chain(place: &FilterTable) -> &'static str {
    if matches!(place, FilterTable::Native(_)) { NFTABLES_FIREWALL_CHAIN } else { IPTABLES_FIREWALL_CHAIN }
}

/// Reads our chain in a place that is in nf_tables.
pub fn read_content(netlink: &mut Netlink, place: &FilterTable) -> io::Result<Content> {
    let table = match place {
        FilterTable::Iptables(tool) | FilterTable::Unread(tool) => Table::new(tool.family, JUMP.table),
        FilterTable::Native(table) => table.clone(),
    };
    let rules = nftables::rules(netlink, &table, Some(our_chain(place)))?;
    Ok(Content::Netlink(rules.iter().map(ListedRule::content).collect()))
}

fn in_nftables(netlink: &mut Netlink, chains: &[Chain]) -> io::Result<Vec<HostFilter>> {
    let mut found: BTreeMap<(Table, &str), HostFilter> = BTreeMap::new();
    for chain in chains.iter().filter(|chain| chain.filters_input()).cloned() {
        let Some(place) = place_of(netlink, &chain)? else { continue };
        let rules = nftables::rules(netlink, &chain.table, Some(&chain.name))?;
        if rules.is_empty() && !chain.base.is_some_and(|base| base.drops_by_default) {
            continue;
        }
        let ours = our_chain(&place);
        let input = HostInputChain {
            name: chain.name,
            has_jump: rules.iter().any(|rule| rule.always_jumps_to().as_deref() == Some(ours)),
            mark_rules: rules.iter().filter(|rule| rule.comment == MARK_RULE_COMMENT).map(|rule| rule.handle).collect(),
        };
        let content = read_content(netlink, &place)?;
        found
            .entry((chain.table, ours))
            .or_insert(HostFilter { place, chains: Vec::new(), content })
            .chains
            .push(input);
    }
    Ok(found.into_values().collect())
}
