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
use crate::sys::netlink::nftables::{self, Chain, Hook, Rule, Table};

pub const JUMP: Jump = Jump { table: "filter", from: "INPUT", to: IPTABLES_FIREWALL_CHAIN };

/// A table in which the host may block input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    /// Only iptables may write to its tables: it can't read every rule that `nft` makes.
    Iptables(Xtables),
    /// A legacy INPUT that has rules, and no program to read them.
    Unread(Xtables),
    Native(Table),
}

/// The rules of our chain in a place, for comparing two readings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    Netlink(Vec<Vec<u8>>),
    Saved(Vec<ruleset::Rule>),
}

#[derive(Clone, Debug)]
pub struct InputChain {
    pub name: String,
    pub has_jump: bool,
    /// The handles of the rules by which release 0.1.0 accepts its mark.
    pub mark_rules: Vec<u64>,
}

#[derive(Clone, Debug)]
pub struct HostFilter {
    pub place: Place,
    pub chains: Vec<InputChain>,
    pub content: Content,
}

impl HostFilter {
    pub fn serves(&self, family: Family) -> bool {
        match &self.place {
            Place::Iptables(tool) | Place::Unread(tool) => tool.family == family,
            Place::Native(table) => table.family.is_none_or(|own| own == family),
        }
    }

    /// Those of its families whose traffic is redirected to proxy ports.
    pub fn redirected_families(&self, modes: &InterceptModes) -> Vec<Family> {
        modes.families_with(|mode| mode.uses_nat() && self.serves(mode.family))
    }

    pub fn name_of(&self, chain: &InputChain) -> String {
        match &self.place {
            Place::Iptables(tool) | Place::Unread(tool) => format!("INPUT of {}", tool.program()),
            Place::Native(table) => {
                format!("{} {} {}", table.family_keyword(), table.name, chain.name).escape_debug().to_string()
            }
        }
    }

    /// The command that opens a chain by hand.
    pub fn remedy(&self, chain: &InputChain, redirects: bool) -> String {
        let (iptables, nft, rest) = match redirects {
            true => ("-m conntrack --ctstate DNAT -j ACCEPT", "ct status dnat accept", "healthCheckNodePorts"),
            false => ("-d SERVICE_CIDR -j ACCEPT", "ip daddr SERVICE_CIDR accept", "node ports and external IPs"),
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
    let input = |has_jump| vec![InputChain { name: JUMP.from.into(), has_jump, mark_rules: Vec::new() }];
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
    let ours = saved.chains.get(&key(JUMP.to)).into_iter().flatten();
    (table.has_rules(Hook::Input) || saved.dropping.contains(&key(JUMP.from))).then(|| HostFilter {
        place: Place::Iptables(tool),
        chains: input(JUMP.position(&saved.chains).is_some()),
        content: Content::Saved(ours.map(|rule| parse_rule(rule)).collect()),
    })
}

/// `None` for the input chains of iptables' other tables, which are no firewall.
fn place_of(chain: &Chain) -> Option<Place> {
    let tool =
        chain.table.family.map(|family| Xtables { flavour: Flavour::Nft, family }).filter(|_| chain.name == JUMP.from);
    match (tool, chain.table.name.as_str()) {
        (_, TABLE) | (Some(_), "mangle" | "security") => None,
        // Without the program, a chain with iptables' names is one that was written with `nft`.
        (Some(tool), "filter") if program::exists(&format!("{}-restore", tool.program())) => {
            Some(Place::Iptables(tool))
        }
        _ => Some(Place::Native(chain.table.clone())),
    }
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
    Ok(Content::Netlink(nftables::rules(netlink, &table, Some(our_chain(place)))?.iter().map(Rule::content).collect()))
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
        let input = InputChain {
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
