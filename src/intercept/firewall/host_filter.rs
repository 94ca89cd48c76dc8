//! Finds the host's chains that filter input, with what they hold of ours.

use std::collections::BTreeMap;
use std::io;

use crate::intercept::error::Error;
use crate::intercept::modes::InterceptModes;
use crate::intercept::names::{IPTABLES_FIREWALL_CHAIN, MARK_RULE_COMMENT, NFTABLES_FIREWALL_CHAIN, TABLE};
use crate::intercept::ruleset::{self, parse_rule};
use crate::intercept::xtables::{Flavour, Jump, Xtables};
use crate::intercept::{program, tables};
use crate::model::Family;
use crate::sys::legacy_table::LegacyTable;
use crate::sys::netlink::Netlink;
use crate::sys::netlink::nftables::{self, Chain, Hook, ListedRule, Table};

pub const JUMP: Jump = Jump { table: "filter", from: "INPUT", to: IPTABLES_FIREWALL_CHAIN };

/// A table in which the host may block input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    /// The `filter` table of iptables. Only iptables may write there, as it can't read every nftables rule.
    Iptables(Xtables),
    /// A legacy `filter` table whose INPUT has rules, on a node with no program to read them.
    Unread(Xtables),
    /// An nftables table that iptables does not manage.
    Native(Table),
}

/// The rules of our chain in a place, for comparing two readings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    Netlink(Vec<Vec<u8>>),
    Saved(Vec<ruleset::Rule>),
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
    pub place: Place,
    pub chains: Vec<HostInputChain>,
    pub content: Content,
}

impl HostFilter {
    pub fn serves(&self, family: Family) -> bool {
        match &self.place {
            Place::Iptables(tool) | Place::Unread(tool) => tool.family == family,
            Place::Native(table) => table.family.is_none_or(|own| own == family),
        }
    }

    /// The table's families whose traffic is redirected to proxy ports.
    pub fn redirected_families(&self, modes: &InterceptModes) -> Vec<Family> {
        modes.families_with(|mode| mode.uses_nat() && self.serves(mode.family))
    }

    pub fn name_of(&self, chain: &HostInputChain) -> String {
        match &self.place {
            Place::Iptables(tool) | Place::Unread(tool) => format!("INPUT of {}", tool.program()),
            Place::Native(table) => format!("{table} {}", chain.name.escape_debug()),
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
            Place::Iptables(tool) | Place::Unread(tool) => format!("{} -I INPUT {iptables}", tool.program()),
            Place::Native(_) => format!("nft insert rule {} {nft}", self.name_of(chain)),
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
                place: Place::Unread(legacy),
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
        place: Place::Iptables(tool),
        chains: input(JUMP.position(&saved.chains).is_some()),
        content: Content::Saved(ours.map(|rule| parse_rule(rule)).collect()),
    })
}

/// Returns `None` for our own table, and for the input chains of iptables' other tables, which are no firewall.
fn place_of(chain: &Chain) -> Option<Place> {
    if chain.table.name == TABLE {
        return None;
    }
    if chain.name == JUMP.from
        && let Some(family) = chain.table.family
    {
        let tool = Xtables { flavour: Flavour::Nft, family };
        match chain.table.name.as_str() {
            "mangle" | "security" => return None,
            // Without the program, a chain with iptables' names is one that was written with `nft`.
            "filter" if program::exists(&format!("{}-restore", tool.program())) => return Some(Place::Iptables(tool)),
            _ => {}
        }
    }
    Some(Place::Native(chain.table.clone()))
}

fn our_chain(place: &Place) -> &'static str {
    if matches!(place, Place::Native(_)) { NFTABLES_FIREWALL_CHAIN } else { IPTABLES_FIREWALL_CHAIN }
}

/// Reads our chain in a place that is in nf_tables.
pub fn read_content(netlink: &mut Netlink, place: &Place) -> io::Result<Content> {
    let table = match place {
        Place::Iptables(tool) | Place::Unread(tool) => Table::new(tool.family, JUMP.table),
        Place::Native(table) => table.clone(),
    };
    let rules = nftables::rules(netlink, &table, Some(our_chain(place)))?;
    Ok(Content::Netlink(rules.iter().map(ListedRule::content).collect()))
}

fn in_nftables(netlink: &mut Netlink, chains: &[Chain]) -> io::Result<Vec<HostFilter>> {
    let mut found: BTreeMap<(Table, &str), HostFilter> = BTreeMap::new();
    for chain in chains.iter().filter(|chain| chain.filters_input()).cloned() {
        let Some(place) = place_of(&chain) else { continue };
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
