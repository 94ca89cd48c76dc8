//! Tells whether anyone has changed a netfilter rule, at the cost of a few system calls.

use crate::model::Family;
use crate::sys::legacy_table::LegacyTable;
use crate::sys::netlink::{Netlink, nftables};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fingerprint {
    /// nf_tables counts its transactions in this number.
    generation: Option<u32>,
    legacy_digests: Vec<u64>,
}

impl Fingerprint {
    /// `netfilter` is `None` on a kernel without nf_tables.
    pub fn take(netfilter: Option<&mut Netlink>) -> Self {
        Self {
            generation: netfilter.and_then(|netlink| nftables::generation(netlink).ok()),
            legacy_digests: Family::ALL.into_iter().flat_map(LegacyTable::loaded).map(|table| table.digest()).collect(),
        }
    }

    /// Takes note of this many nf_tables transactions of our own, so that they don't count as somebody's change.
    pub(super) fn expect(&mut self, transactions: u32) {
        self.generation = self.generation.map(|generation| generation.wrapping_add(transactions));
    }
}
