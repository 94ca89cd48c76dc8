//! Finds the rules by which the portmap plugin serves pods' host ports.
//!
//! These rules take their ports on every address of the node, at the priority of kube-proxy's rules, and so before
//! those of the `nftables` mode. Under kube-proxy a Service wins where it has the same address and port. k3s depends on
//! that: its load balancer's IP is the node's own, and its pod for each Service has the Service's ports as host ports.

use super::xtables::Xtables;
use crate::sys::netlink::nftables::Chain;

const IPTABLES_CHAIN: &str = "CNI-HOSTPORT-DNAT";
const NFTABLES_TABLE: &str = "cni_hostport";

/// `in_iptables` holds the names of the chains in iptables' rule stores.
pub fn are_in_use(nft_chains: &[Chain], in_iptables: &[(Xtables, String)]) -> bool {
    nft_chains.iter().any(|chain| chain.table.name == NFTABLES_TABLE)
        || in_iptables.iter().any(|(_, name)| name == IPTABLES_CHAIN)
}
