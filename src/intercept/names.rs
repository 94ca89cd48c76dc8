//! The names of our tables and chains. They are part of the formats that later releases must read.

/// Our table in each family, in the `nftables` mode.
pub const TABLE: &str = "kube-splice";
/// How the name of every chain of ours begins in a table that is not ours.
pub const CHAIN_PREFIX: &str = "KUBE-SPLICE-";
/// The chain that opens a host's firewall in iptables' table `filter`.
pub const IPTABLES_FIREWALL_CHAIN: &str = "KUBE-SPLICE-INPUT";
/// The chain that opens a host's firewall in one of its nftables tables. In iptables, release 0.1.0 has a chain of
/// this name that accepts by a mark. The two differ so that after a rollback the release puts its own rule back, and
/// its `--cleanup` still finds both of ours.
pub const NFTABLES_FIREWALL_CHAIN: &str = "KUBE-SPLICE-ACCEPT";
/// The comment on the rule by which release 0.1.0 accepts its mark in a host's nftables chain.
pub const MARK_RULE_COMMENT: &str = "kube-splice";

/// Whether a chain of iptables belongs to the `iptables` mode. Those in `filter` open the firewall for any mode.
pub fn is_iptables_mode(table: &str, chain: &str) -> bool {
    chain.starts_with(CHAIN_PREFIX) && table != "filter"
}

/// The chains that lead pods to the landing address, in the `nftables` and the `iptables` mode. They exist only while
/// that address is in use.
pub const NFTABLES_LANDING_CHAIN: &str = "to-landing-address";
pub const IPTABLES_LANDING_CHAIN: &str = "KUBE-SPLICE-PODS";

/// The two NAT chains of the `nftables` mode that come ahead of host ports.
pub const BEFORE_HOST_PORTS: [&str; 2] = ["prerouting-before-host-ports", "output-before-host-ports"];
