//! Tells whether anyone has changed a netfilter rule, for a few system calls.

use crate::model::Family;
use crate::sys::legacy_table::LegacyTable;
use crate::sys::netlink::{Netlink, nftables};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fingerprint {
    generation: Option<u32>,
    legacy: Vec<u64>,
}

impl Fingerprint {
    /// `netfilter` is `None` on a kernel without nf_tables.
    pub fn take(netfilter: Option<&mut Netlink>) -> Self {
        Self {
            generation: netfilter.and_then(|netlink| nftables::generation(netlink).ok()),
            legacy: Family::ALL.into_iter().flat_map(LegacyTable::loaded).map(|table| table.digest()).collect(),
        }
    }

    /// Expects so many nf_tables transactions of our own, so that they don't count as somebody's change.
    pub(super) fn expect(&mut self, transactions: u32) {
        self.generation = self.generation.map(|generation| generation.wrapping_add(transactions));
    }
}
