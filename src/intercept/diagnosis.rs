//! What `doctor` wants to know of the kernel. Only `try_ways` writes to it, and takes back what it wrote.

use std::collections::BTreeSet;
use std::fs;

pub use super::firewall::overruled;
use super::firewall::{self, Obstacle};
use super::leftovers::{self, KUBE_PROXY_TABLE, is_kube_proxys, stacks_with};
pub use super::leftovers::{UNREAD_REMEDY, ipvs_warning};
use super::policy_routing::Routing;
use super::xtables::OUR_PREFIX;
use super::{Capabilities, Error, nftables::TABLE, try_way};
use crate::model::Way;
use crate::sys::netlink::{Netlink, nftables, route};

/// Plugins that enforce NetworkPolicy, with how the names of their chains or tables begin, and their interfaces.
const POLICY_PLUGINS: [(&str, &[&str], &[&str]); 8] = [
    ("Calico", &["cali-", "calico"], &["vxlan.calico"]),
    ("Cilium", &["CILIUM_"], &["cilium_host"]),
    ("kube-router (also part of k3s)", &["KUBE-ROUTER-", "KUBE-NWPLCY-"], &[]),
    ("Antrea", &["ANTREA-"], &["antrea-gw0"]),
    ("Weave Net", &["WEAVE-NPC"], &[]),
    ("kube-network-policies", &["kube-network-policies", "kindnet-network-policies"], &[]),
    ("Kube-OVN", &[], &["ovn0"]),
    ("OVN-Kubernetes", &[], &["ovn-k8s-mp0"]),
];

/// Best first.
pub fn try_ways() -> Vec<(Way, Result<Capabilities, Error>)> {
    Way::ALL.into_iter().map(|way| (way, try_way(way).map(|found| found.capabilities().clone()))).collect()
}

/// The host's input chains that don't let Services' traffic pass for certain, each with the command that would,
/// and whether a proxy will try to open it.
pub fn closed_chains(capabilities: &Capabilities) -> Vec<(String, String, bool)> {
    let obstacles = firewall::obstacles(&capabilities.families).into_iter();
    let closed = obstacles.filter(|obstacle| capabilities.marks_input || !obstacle.is_opened_by_port(capabilities));
    let will_open = |obstacle: &Obstacle| capabilities.marks_input && !matches!(obstacle, Obstacle::Unread(_));
    closed.map(|obstacle| (obstacle.name(), obstacle.remedy(capabilities), will_open(&obstacle))).collect()
}

/// Who has rules on this node.
#[derive(Default)]
pub struct Neighbours {
    /// Where kube-proxy has some.
    pub kube_proxy: BTreeSet<String>,
    pub kube_splice: bool,
    pub policy_plugins: Vec<&'static str>,
    /// Why some rules could not be read.
    pub unread: BTreeSet<String>,
}

pub fn neighbours() -> Neighbours {
    let (mut found, mut names) = (Neighbours::default(), BTreeSet::new());
    for chain in Netlink::netfilter().and_then(|mut netlink| nftables::chains(&mut netlink)).unwrap_or_default() {
        if chain.table.name == KUBE_PROXY_TABLE {
            found.kube_proxy.insert(format!("the table {} {KUBE_PROXY_TABLE}", chain.table.family_keyword()));
        }
        names.extend([chain.table.name, chain.name]);
    }
    // The kubelet and network plugins use the masquerade chains too.
    let steers = |chain: &str| is_kube_proxys(chain) && !["KUBE-MARK-MASQ", "KUBE-POSTROUTING"].contains(&chain);
    for tool in stacks_with(steers) {
        match leftovers::read(tool) {
            Ok(Some((tool, chains))) => {
                if chains.iter().any(|((_, chain), rules)| steers(chain) && !rules.is_empty()) {
                    found.kube_proxy.insert(tool.program());
                }
                names.extend(chains.into_keys().map(|(_, chain)| chain));
            }
            Ok(None) => {}
            Err(error @ Error::Unread(_)) => drop(found.unread.insert(error.to_string())),
            Err(error) => drop(found.unread.insert(format!("the rules of {} can't be read: {error}", tool.program()))),
        }
    }
    found.kube_splice = names.iter().any(|name| name == TABLE || name.starts_with(OUR_PREFIX))
        || Routing::read().is_ok_and(|ours| !ours.routes.is_empty());
    let has_interface =
        |name: &&str| Netlink::route().is_ok_and(|mut netlink| route::interface_index(&mut netlink, name).is_some());
    let has_chain = |prefix: &&str| names.iter().any(|name| name.starts_with(prefix));
    let plugins = POLICY_PLUGINS.iter().filter(|(_, a, b)| a.iter().any(has_chain) || b.iter().any(has_interface));
    found.policy_plugins = plugins.map(|(name, ..)| *name).collect();
    found
}

/// The entries in use and the most there can be, if conntrack is loaded.
pub fn conntrack_use() -> Option<(usize, usize)> {
    let read =
        |name| fs::read_to_string(format!("/proc/sys/net/netfilter/nf_conntrack_{name}")).ok()?.trim().parse().ok();
    read("count").zip(read("max"))
}

/// Without CAP_NET_ADMIN the kernel shows no rules and takes none.
pub fn may_look() -> bool {
    const CAP_NET_ADMIN: u32 = 12;
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let effective = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    effective.is_some_and(|set| set & 1 << CAP_NET_ADMIN != 0)
}
