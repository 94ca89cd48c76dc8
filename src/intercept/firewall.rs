//! Gets redirected traffic past the host's firewall.
//!
//! An accept in our own table would not override a reject in another. So each of the host's input chains gets a jump
//! to a chain of ours in its table, which accepts what was redirected to a proxy port, and the health-check ports.

pub mod host_filter;
mod openings;

use std::collections::BTreeSet;
use std::io;

use host_filter::{Content, FilterTable, HostFilter, JUMP};

use super::error::{Error, failed_to};
use super::modes::InterceptModes;
use super::names::NFTABLES_FIREWALL_CHAIN;
use super::ruleset::parse_rule;
use super::wanted::Wanted;
use super::xtables::names::Program;
use super::xtables::{Script, Xtables};
use crate::sys::netlink::Netlink;
use crate::sys::netlink::nftables::{Chain, ChainSpec, RuleSpec, Table, Transaction, Verdict};

/// One of the host's tables, and what we have written to it.
struct Opening {
    filter: HostFilter,
    /// The rules that our chain there is known to hold.
    written: Option<AcceptRules>,
    /// This turns false once iptables has refused the `conntrack` match, and taken the rules without it.
    has_conntrack: bool,
}

/// The rules of our chain in a host's table, with where they go.
#[derive(PartialEq)]
enum AcceptRules {
    Iptables(Xtables, Vec<String>),
    Nftables(Table, Vec<RuleSpec>),
}

/// Why a host's chain stays closed.
#[derive(Debug, thiserror::Error)]
enum NotOpened {
    #[error("this intercept mode writes no netfilter rule")]
    ModeWithoutNetfilter,
    #[error(transparent)]
    WriteFailed(Error),
}

#[derive(Default)]
pub struct Firewall {
    openings: Vec<Opening>,
    /// The names of the chains that we could not open, and have warned about.
    warned: BTreeSet<String>,
}

impl Firewall {
    /// Finds the host's chains again, and forgets what we wrote wherever it has been changed since.
    pub fn refresh(&mut self, netfilter: Option<&mut Netlink>, nft_chains: &[Chain]) -> io::Result<()> {
        let found = host_filter::find(netfilter, nft_chains)?;
        let mut known = std::mem::take(&mut self.openings);
        let mut chain_names = BTreeSet::new();
        for filter in found {
            chain_names.extend(filter.chains.iter().map(|chain| filter.name_of(chain)));
            let mut opening = Opening { filter, written: None, has_conntrack: true };
            if let Some(before) = known.iter_mut().find(|before| before.filter.place == opening.filter.place) {
                opening.has_conntrack = before.has_conntrack;
                let has_all_jumps = opening.filter.chains.iter().all(|chain| chain.has_jump);
                let has_mark_rules = opening.filter.chains.iter().any(|chain| !chain.mark_rules.is_empty());
                if has_all_jumps && !has_mark_rules && before.filter.content == opening.filter.content {
                    opening.written = before.written.take();
                }
            }
            self.openings.push(opening);
        }
        self.warned.retain(|name| chain_names.contains(name));
        Ok(())
    }

    /// Brings our chains in line with `wanted`. What fails is logged, and spoils nothing else. Returns how many
    /// nf_tables transactions that has taken.
    pub fn update(&mut self, wanted: &Wanted, modes: &InterceptModes, mut netfilter: Option<&mut Netlink>) -> u32 {
        let mut transactions = 0;
        for opening in &mut self.openings {
            if opening.filter.redirected_families(modes).is_empty() {
                if opening.filter.serves(modes.first().family) {
                    warn(&mut self.warned, &opening.filter, &NotOpened::ModeWithoutNetfilter);
                }
                continue;
            }
            let rules = opening.wanted_rules(wanted, modes);
            if opening.written.as_ref() == Some(&rules) {
                continue;
            }
            match opening.write(rules, wanted, netfilter.as_deref_mut()) {
                Ok(()) => {
                    if matches!(opening.filter.content, Content::Netlink(_)) {
                        transactions += 1;
                    }
                    opening.note_jumps(&mut self.warned);
                }
                Err(error) => warn(&mut self.warned, &opening.filter, &NotOpened::WriteFailed(error)),
            }
        }
        transactions
    }
}

fn warn(warned: &mut BTreeSet<String>, filter: &HostFilter, cause: &NotOpened) {
    let redirects = !matches!(cause, NotOpened::ModeWithoutNetfilter);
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
    fn wanted_rules(&self, wanted: &Wanted, modes: &InterceptModes) -> AcceptRules {
        match &self.filter.place {
            FilterTable::Iptables(tool) | FilterTable::Unread(tool) => {
                AcceptRules::Iptables(*tool, openings::for_iptables(wanted, tool.family, self.has_conntrack))
            }
            FilterTable::Native(table) => {
                let families = self.filter.redirected_families(modes).into_iter();
                let rules = families.flat_map(|family| openings::for_nftables(wanted, family, table.family.is_none()));
                AcceptRules::Nftables(table.clone(), rules.collect())
            }
        }
    }

    fn write(
        &mut self,
        mut rules: AcceptRules,
        wanted: &Wanted,
        mut netfilter: Option<&mut Netlink>,
    ) -> Result<(), Error> {
        let is_first_write = self.written.take().is_none();
        match &mut rules {
            AcceptRules::Iptables(tool, _) if matches!(self.filter.place, FilterTable::Unread(_)) => {
                return Err(Error::Missing(Program::Save(*tool)));
            }
            AcceptRules::Iptables(tool, rules) => {
                if let Err(error) = self.write_iptables(*tool, rules, is_first_write) {
                    *rules = openings::for_iptables(wanted, tool.family, false);
                    self.write_iptables(*tool, rules, is_first_write).map_err(|_| error)?;
                    self.has_conntrack = false;
                }
            }
            AcceptRules::Nftables(table, rules) => {
                // The table was found through this socket, so there is one.
                let netlink = netfilter.as_deref_mut().ok_or(io::Error::from(io::ErrorKind::NotConnected));
                let result = netlink.and_then(|netlink| self.write_nftables(netlink, table, rules));
                result.map_err(failed_to(format!("change the table {table}")))?;
            }
        }
        self.filter.content = self.content_after_writing(&rules, netfilter);
        self.written = Some(rules);
        Ok(())
    }

    /// If our chain can't be read, it counts as empty. The next look then finds a difference, and it is written again.
    fn content_after_writing(&self, rules: &AcceptRules, netfilter: Option<&mut Netlink>) -> Content {
        if let (Content::Saved(_), AcceptRules::Iptables(_, rules)) = (&self.filter.content, rules) {
            return Content::Saved(rules.iter().map(|rule| parse_rule(rule)).collect());
        }
        let content = netfilter.and_then(|netlink| host_filter::read_content(netlink, &self.filter.place).ok());
        content.unwrap_or(Content::Netlink(Vec::new()))
    }

    fn write_iptables(&self, tool: Xtables, rules: &[String], is_first_write: bool) -> Result<(), Error> {
        let mut script = Script::default();
        script.set_chain(JUMP.table, JUMP.to, rules);
        if self.filter.chains.iter().any(|chain| !chain.has_jump) {
            script.insert(JUMP);
        }
        if is_first_write {
            // Release 0.1.0 accepts its mark in a chain of this name.
            let saved = tool.save(Some(JUMP.table)).unwrap_or_default();
            script.remove(&saved.chains, |_, chain| chain == NFTABLES_FIREWALL_CHAIN);
        }
        tool.restore(&script)
    }

    fn write_nftables(&self, netlink: &mut Netlink, table: &Table, rules: &[RuleSpec]) -> io::Result<()> {
        let ours = ChainSpec::regular(NFTABLES_FIREWALL_CHAIN, rules.into());
        let mut transaction = Transaction::new(table.clone());
        transaction.add_chain(&ours);
        transaction.flush_chain(ours.name);
        transaction.add_rules(&ours);
        for chain in &self.filter.chains {
            if !chain.has_jump {
                transaction.insert_rule(&chain.name, &RuleSpec::new([], Verdict::Jump(ours.name.into())));
            }
            for &handle in &chain.mark_rules {
                transaction.delete_rule(&chain.name, handle);
            }
        }
        transaction.commit(netlink)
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
