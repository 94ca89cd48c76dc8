//! Finds out whether Calico judges input before or after the chain in which we accept Services' traffic.

use crate::intercept::names::CHAIN_PREFIX;
use crate::intercept::ruleset::{Chain, NetfilterRule, Ruleset, Scope};
use crate::intercept::tables;
use crate::sys::netlink::Netlink;

/// In Calico's nftables mode the name has a prefix.
const CALICO_INPUT: &str = "cali-INPUT";

/// Whether Calico's input chain has been found, and every jump to it stands below a jump to ours.
pub fn calico_comes_after_us() -> bool {
    let ruleset = Ruleset::read(Netlink::netfilter().ok().as_mut(), &tables::chains(), Scope::Everything);
    let Ok(Ruleset { tables }) = ruleset else { return false };
    let orders: Vec<_> = tables.iter().flat_map(|table| table.chains.values()).filter_map(ours_is_first).collect();
    !orders.is_empty() && !orders.contains(&false)
}

/// Returns `None` for a chain that does not jump to Calico's.
fn ours_is_first(chain: &Chain) -> Option<bool> {
    let targets: Vec<_> = chain.rules.iter().filter_map(NetfilterRule::target).collect();
    let calicos = targets.iter().position(|target| target.ends_with(CALICO_INPUT))?;
    Some(targets[..calicos].iter().any(|target| target.starts_with(CHAIN_PREFIX)))
}
