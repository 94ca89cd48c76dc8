//! Finds out from the kernel whether our rules lead pods to a landing address.

use std::net::IpAddr;

use crate::intercept::landing::{routed_address, takes_client};
use crate::intercept::names::{IPTABLES_LANDING_CHAIN, NFTABLES_LANDING_CHAIN, TABLE};
use crate::intercept::ruleset::{Ruleset, Table};
use crate::model::{Family, Host};

/// The landing address of one family, as an audit has found it.
#[derive(Clone, Copy)]
pub struct FoundLanding {
    pub address: IpAddr,
    /// Our rules lead new connections to the address.
    is_in_use: bool,
}

impl FoundLanding {
    pub fn read(ruleset: &Ruleset, family: Family) -> Option<Self> {
        let leads_to_it = |table: &Table| {
            let chain = if table.id.name == TABLE { NFTABLES_LANDING_CHAIN } else { IPTABLES_LANDING_CHAIN };
            table.serves(family) && table.chains.get(chain).is_some_and(|chain| !chain.rules.is_empty())
        };
        Some(Self { address: routed_address(family)?, is_in_use: ruleset.tables.iter().any(leads_to_it) })
    }

    pub fn takes(self, host: &Host, client: IpAddr) -> bool {
        self.is_in_use && takes_client(host, client)
    }
}
