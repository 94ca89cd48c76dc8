//! Finds the host's input chains that have not been opened for Services.

use std::fmt;

use crate::intercept::firewall::host_filter::{self, FilterTable, HostFilter, HostInputChain};
use crate::intercept::modes::InterceptModes;
use crate::intercept::tables;
use crate::sys::netlink::Netlink;

/// An input chain of the host that has no jump of ours.
#[derive(Debug)]
pub struct ClosedChain {
    pub name: HostChain,
    pub remedy: OpenByHand,
    /// A running proxy would try to open the chain itself.
    pub can_be_opened: bool,
}

/// An input chain of the host. It is displayed as its name.
#[derive(Clone, Debug)]
pub struct HostChain {
    filter: HostFilter,
    chain: HostInputChain,
}

impl fmt::Display for HostChain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.filter.name_of(&self.chain))
    }
}

/// What an operator has to do to open a chain. It is displayed as a command, with the ports that this leaves closed.
#[derive(Clone, Debug)]
pub struct OpenByHand {
    closed: HostChain,
    /// Services' traffic arrives at the chain translated to proxy ports, and not with its own addresses.
    is_redirected: bool,
}

impl fmt::Display for OpenByHand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.closed.filter.remedy(&self.closed.chain, self.is_redirected))
    }
}

pub fn closed_chains(modes: &InterceptModes) -> Vec<ClosedChain> {
    let mut closed = Vec::new();
    for filter in host_filter::find(Netlink::netfilter().ok().as_mut(), &tables::chains()).unwrap_or_default() {
        let is_redirected = !filter.redirected_families(modes).is_empty();
        if !is_redirected && !filter.serves(modes.first().family) {
            continue;
        }
        for chain in filter.chains.iter().filter(|chain| !chain.has_jump) {
            let name = HostChain { filter: filter.clone(), chain: chain.clone() };
            closed.push(ClosedChain {
                remedy: OpenByHand { closed: name.clone(), is_redirected },
                name,
                can_be_opened: is_redirected && !matches!(filter.place, FilterTable::Unread(_)),
            });
        }
    }
    closed
}
