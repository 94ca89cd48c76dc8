//! Surveys iptables' four rule stores, which are its two flavours in two families: which chains each holds, and
//! whether it can be read.

use super::error::{Error, UnreadNatTable};
use super::xtables::{Chains, Flavour, Xtables};
use crate::model::Family;
use crate::sys::legacy_table::LegacyTable;
use crate::sys::netlink::nftables::{Chain, Hook};

const IPTABLES_TABLES: [&str; 4] = ["raw", "mangle", "nat", "filter"];

/// Returns the name of each chain in iptables-legacy, and of each in `nft_chains` that iptables-nft could have made,
/// with the store that holds it. It runs no program.
pub fn chain_names(nft_chains: &[Chain]) -> Vec<(Xtables, String)> {
    let mut names = Vec::new();
    for chain in nft_chains {
        if IPTABLES_TABLES.contains(&chain.table.name.as_str())
            && let Some(family) = chain.table.family
        {
            names.push((Xtables { flavour: Flavour::Nft, family }, chain.name.clone()));
        }
    }
    for table in Family::ALL.into_iter().flat_map(LegacyTable::loaded) {
        let store = Xtables { flavour: Flavour::Legacy, family: table.family };
        names.extend(table.chain_names().into_iter().map(|name| (store, name)));
    }
    names
}

/// Returns the stores that have a chain for whose name `is_wanted` holds.
pub fn with_chain(names: &[(Xtables, String)], is_wanted: impl Fn(&str) -> bool) -> Vec<Xtables> {
    let mut stores: Vec<_> = names.iter().filter(|(_, name)| is_wanted(name)).map(|(store, _)| *store).collect();
    stores.sort();
    stores.dedup();
    stores
}

/// Returns the programs that can read a store, which may be the plain ones, and the store's chains.
pub fn read(store: Xtables) -> Result<(Xtables, Chains), Error> {
    match store.save_or_plain(None) {
        Ok((tool, saved)) => Ok((tool, saved.chains)),
        Err(Error::Missing(_)) if store.flavour == Flavour::Legacy => Err(Error::Unread(UnreadNatTable(store))),
        Err(error) => Err(error),
    }
}

/// Finds the legacy `nat` tables that may change destinations, and that no installed program can read. Other legacy
/// tables are no cause for concern: they are often loaded and empty, or hold only a firewall.
pub fn unread_nat_tables() -> Vec<UnreadNatTable> {
    let mut unread = Vec::new();
    for family in Family::ALL {
        let Some(nat) = LegacyTable::named(family, "nat") else { continue };
        if (nat.has_rules(Hook::Prerouting) || nat.has_rules(Hook::Output))
            && let Err(Error::Unread(table)) = read(Xtables { flavour: Flavour::Legacy, family })
        {
            unread.push(table);
        }
    }
    unread
}
