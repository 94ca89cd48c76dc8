//! Gets redirected traffic past the host's firewall.
//!
//! An accept in our own table would not override a reject in another. So each of the host's input chains gets a jump
//! to a chain of ours in its table, which accepts what was redirected to a proxy port, and the health-check ports.

pub mod host_filter;
mod openings;

use std::collections::BTreeSet;
use std::io;

use host_filter::{Content, HostFilter, JUMP, Place};

use super::error::Error;
use super::modes::InterceptModes;
use super::names::NFTABLES_FIREWALL_CHAIN;
use super::program::{self, is_plain_name};
use super::ruleset::parse_rule;
use super::wanted::Wanted;
use super::xtables::{Script, Xtables};
use crate::sys::netlink::Netlink;
use crate::sys::netlink::nftables::{Chain, Table};

/// One of the host's tables, and how far we have got with it.
struct Opening {
    filter: HostFilter,
    /// The rules that our chain there is known to hold.
    rules: Option<Vec<String>>,
    has_conntrack: bool,
}

#[derive(Default)]
pub struct Firewall {
    openings: Vec<Opening>,
    /// Chains that we could not open, and have said so.
    warned: BTreeSet<String>,
}

impl Firewall {
    /// Finds the host's chains again, and forgets what we wrote wherever it has been changed since.
    pub fn look_again(&mut self, netfilter: Option<&mut Netlink>, nft_chains: &[Chain]) -> io::Result<()> {
        let found = host_filter::find(netfilter, nft_chains)?;
        let known = std::mem::take(&mut self.openings);
        for filter in found {
            let before = known.iter().find(|opening| opening.filter.place == filter.place);
            let is_whole = filter.chains.iter().all(|chain| chain.has_jump && chain.mark_rules.is_empty());
            let intact = before.filter(|before| is_whole && before.filter.content == filter.content);
            let rules = intact.and_then(|before| before.rules.clone());
            self.openings.push(Opening {
                filter,
                rules,
                has_conntrack: before.is_none_or(|before| before.has_conntrack),
            });
        }
        let names = |opening: &Opening| {
            opening.filter.chains.iter().map(|chain| opening.filter.name_of(chain)).collect::<Vec<_>>()
        };
        let present: BTreeSet<_> = self.openings.iter().flat_map(names).collect();
        self.warned.retain(|name| present.contains(name));
        Ok(())
    }

    /// Brings our chains in line with `wanted`. What fails is logged, and spoils nothing else. Returns how many
    /// nf_tables transactions that has taken.
    pub fn update(&mut self, wanted: &Wanted, modes: &InterceptModes, mut netfilter: Option<&mut Netlink>) -> u32 {
        let mut transactions = 0;
        for opening in &mut self.openings {
            if opening.filter.redirected_families(modes).is_empty() {
                if opening.filter.serves(modes.first().family) {
                    warn(&mut self.warned, &opening.filter, false, "this way writes no netfilter rule");
                }
                continue;
            }
            let rules = opening.wanted_rules(wanted, modes);
            if opening.rules.as_ref() == Some(&rules) {
                continue;
            }
            match opening.write(rules, wanted, netfilter.as_deref_mut()) {
                Ok(()) => {
                    transactions += u32::from(matches!(opening.filter.content, Content::Netlink(_)));
                    opening.note_jumps(&mut self.warned);
                }
                Err(error) => warn(&mut self.warned, &opening.filter, true, &error.to_string()),
            }
        }
        transactions
    }
}

fn warn(warned: &mut BTreeSet<String>, filter: &HostFilter, redirects: bool, cause: &str) {
    for chain in &filter.chains {
        let name = filter.name_of(chain);
        if warned.insert(name.clone()) {
            let remedy = filter.remedy(chain, redirects);
            tracing::warn!(
                "the host's chain {name} may block Services, and we can't open it ({cause}); if it does, run {remedy}"
            );
        }
    }
}

impl Opening {
    fn wanted_rules(&self, wanted: &Wanted, modes: &InterceptModes) -> Vec<String> {
        match &self.filter.place {
            Place::Iptables(tool) | Place::Unread(tool) => {
                openings::for_iptables(wanted, tool.family, self.has_conntrack)
            }
            Place::Native(table) => {
                let families = self.filter.redirected_families(modes).into_iter();
                families.flat_map(|family| openings::for_nftables(wanted, family, table.family.is_none())).collect()
            }
        }
    }

    fn write(&mut self, mut rules: Vec<String>, wanted: &Wanted, netfilter: Option<&mut Netlink>) -> Result<(), Error> {
        let is_first_write = self.rules.is_none();
        let result = match self.filter.place.clone() {
            Place::Unread(tool) => Err(Error::Missing(format!("{}-save", tool.program()))),
            Place::Native(table) => self.write_native(&table, &rules),
            Place::Iptables(tool) => self.write_iptables(tool, &rules, is_first_write).or_else(|error| {
                rules = openings::for_iptables(wanted, tool.family, false);
                self.write_iptables(tool, &rules, is_first_write).map_err(|_| error)?;
                self.has_conntrack = false;
                Ok(())
            }),
        };
        if result.is_err() {
            self.rules = None;
            return result;
        }
        // If it can't be read, the next look finds a difference and the chain is written again.
        self.filter.content = match (&self.filter.content, netfilter) {
            (Content::Netlink(_), Some(netlink)) => {
                host_filter::read_content(netlink, &self.filter.place).unwrap_or(Content::Netlink(Vec::new()))
            }
            _ => Content::Saved(rules.iter().map(|rule| parse_rule(rule)).collect()),
        };
        self.rules = Some(rules);
        Ok(())
    }

    fn write_iptables(&self, tool: Xtables, rules: &[String], is_first_write: bool) -> Result<(), Error> {
        let mut script = Script::default();
        script.set_chain(JUMP.table, JUMP.to, rules);
        if self.filter.chains.iter().any(|chain| !chain.has_jump) {
            script.insert(JUMP);
        }
        if is_first_write {
            // The chain by which release 0.1.0 accepts its mark.
            let saved = tool.save(Some(JUMP.table)).unwrap_or_default();
            script.remove(&saved.chains, |_, chain| chain == NFTABLES_FIREWALL_CHAIN);
        }
        tool.restore(&script)
    }

    fn write_native(&self, table: &Table, rules: &[String]) -> Result<(), Error> {
        if !is_plain_name(&table.name) || !self.filter.chains.iter().all(|chain| is_plain_name(&chain.name)) {
            return Err(Error::OddName);
        }
        let table = format!("{} {}", table.family_keyword(), table.name);
        let ours = format!("{table} {NFTABLES_FIREWALL_CHAIN}");
        let mut script = format!("add chain {ours}\nflush chain {ours}\n");
        script.extend(rules.iter().map(|rule| format!("add rule {ours} {rule}\n")));
        for chain in &self.filter.chains {
            if !chain.has_jump {
                script += &format!("insert rule {table} {} jump {NFTABLES_FIREWALL_CHAIN}\n", chain.name);
            }
            script.extend(
                chain.mark_rules.iter().map(|handle| format!("delete rule {table} {} handle {handle}\n", chain.name)),
            );
        }
        program::nft(&script)
    }

    /// Records that a write has put our jump into each chain.
    fn note_jumps(&mut self, warned: &mut BTreeSet<String>) {
        for chain in &self.filter.chains {
            let name = self.filter.name_of(chain);
            if !chain.has_jump {
                tracing::info!("the host's chain {name} now accepts the traffic of Services");
            }
            warned.remove(&name);
        }
        for chain in &mut self.filter.chains {
            chain.has_jump = true;
            chain.mark_rules.clear();
        }
    }
}
