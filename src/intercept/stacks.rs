//! The four stacks of iptables, two flavours in two families: which hold what, and whether they can be read.

use super::error::Error;
use super::xtables::{Chains, Flavour, Xtables};
use crate::model::Family;
use crate::sys::legacy_table::LegacyTable;
use crate::sys::netlink::nftables::{Chain, Hook};

pub const UNREAD_REMEDY: &str = "if kube-proxy or an earlier kube-splice left them, they may steer Services' traffic: \
    install the iptables programs and restart kube-splice, which removes them";

/// The name of each chain in iptables-legacy, and of each in `nft_chains` that iptables-nft could have made, with its
/// stack. It runs no program.
pub fn chain_names(nft_chains: &[Chain]) -> Vec<(Xtables, String)> {
    let mut names = Vec::new();
    for chain in
        nft_chains.iter().filter(|chain| ["raw", "mangle", "nat", "filter"].contains(&chain.table.name.as_str()))
    {
        names.extend(chain.table.family.map(|family| (Xtables { flavour: Flavour::Nft, family }, chain.name.clone())));
    }
    for table in Family::ALL.into_iter().flat_map(LegacyTable::loaded) {
        let tool = Xtables { flavour: Flavour::Legacy, family: table.family };
        names.extend(table.chain_names().into_iter().map(|name| (tool, name)));
    }
    names
}

/// The stacks that have a chain for which `of_interest` holds.
pub fn having(names: &[(Xtables, String)], of_interest: impl Fn(&str) -> bool) -> Vec<Xtables> {
    let mut stacks: Vec<_> = names.iter().filter(|(_, name)| of_interest(name)).map(|(tool, _)| *tool).collect();
    stacks.sort();
    stacks.dedup();
    stacks
}

/// A stack's chains, and the programs that read them.
pub fn read(tool: Xtables) -> Result<(Xtables, Chains), Error> {
    match tool.save_or_plain(None) {
        Ok((tool, saved)) => Ok((tool, saved.chains)),
        Err(Error::Missing(_)) if tool.flavour == Flavour::Legacy => Err(Error::Unread(tool.program())),
        Err(error) => Err(error),
    }
}

/// An error for each family whose legacy rules may change destinations and have no program to read them. The legacy
/// tables are often loaded and empty, or hold only a firewall.
pub fn unread_nat_tables() -> Vec<Error> {
    let steers = |nat: &LegacyTable| nat.has_rules(Hook::Prerouting) || nat.has_rules(Hook::Output);
    let tables = Family::ALL.into_iter().filter_map(|family| LegacyTable::named(family, "nat")).filter(steers);
    let errors = tables.filter_map(|nat| read(Xtables { flavour: Flavour::Legacy, family: nat.family }).err());
    errors.filter(|error| matches!(error, Error::Unread(_))).collect()
}
