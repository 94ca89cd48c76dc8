//! Finds out how this kernel lets a dial keep its client's address.

use crate::model::{Family, Protocol};
use crate::sys::netlink::conntrack;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeptBy {
    /// The dial leaves from the node's address, with a conntrack entry that is made beforehand. It needs no mark.
    SourceNat,
    /// The dial's socket is bound to the client's address, and the replies are routed by their mark.
    Binding,
}

/// The methods of one family.
#[derive(Clone, Copy)]
pub struct KeptAddress([KeptBy; 2]);

impl KeptAddress {
    pub fn probe(family: Family) -> Self {
        Self(Protocol::ALL.map(|protocol| {
            if conntrack::can_translate_source(family, protocol) { KeptBy::SourceNat } else { KeptBy::Binding }
        }))
    }

    pub fn method(self, protocol: Protocol) -> KeptBy {
        self.0[protocol as usize]
    }
}
