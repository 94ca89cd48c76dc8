//! What `doctor` wants to know of the kernel. Only `try_modes` writes to it, and takes back what it wrote.

use std::collections::BTreeSet;
use std::fs;

use super::choice::{self, families};
use super::error::Error;
use super::firewall::host_filter::{self, Place};
pub use super::kube_proxy::ipvs_warning;
use super::kube_proxy::{Detector, Evidence, Traces};
use super::modes::{InterceptModes, RejectedMode};
use super::names::{CHAIN_PREFIX, TABLE};
use super::policy_routing::Routing;
pub use super::stacks::UNREAD_REMEDY;
use super::{stacks, tables};
use crate::model::{Family, InterceptMode};
use crate::sys::netlink::{Netlink, route};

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

/// What `auto` would choose, if anything, and then for each other way the families in which it works too.
pub fn try_modes() -> Vec<InterceptModes> {
    let mut rejected = Vec::new();
    let mut working = Vec::new();
    for family in families() {
        let attempt = |mode| match choice::probe_for_auto(mode, family) {
            Ok(interceptor) => Some(interceptor.capabilities().clone()),
            Err(error) => {
                rejected.push(RejectedMode { family, mode, cause: error.to_string() });
                None
            }
        };
        working.push(InterceptMode::ALL.into_iter().filter_map(attempt).collect::<Vec<_>>());
    }
    let ranked =
        (0..InterceptMode::ALL.len()).map(|rank| working.iter().filter_map(|modes| modes.get(rank).cloned()).collect());
    let ranked = ranked.take_while(|chosen: &Vec<_>| !chosen.is_empty());
    ranked.map(|chosen| InterceptModes { chosen, rejected: std::mem::take(&mut rejected) }).collect()
}

/// An input chain of the host that has no jump of ours.
pub struct ClosedChain {
    pub name: String,
    /// The command that opens it by hand.
    pub remedy: String,
    /// A proxy would try to open it.
    pub can_be_opened: bool,
}

pub fn closed_chains(modes: &InterceptModes) -> Vec<ClosedChain> {
    let mut closed = Vec::new();
    for filter in host_filter::find(Netlink::netfilter().ok().as_mut(), &tables::chains()).unwrap_or_default() {
        let redirects = !filter.redirected_families(modes).is_empty();
        if redirects || filter.serves(modes.first().family) {
            closed.extend(filter.chains.iter().filter(|chain| !chain.has_jump).map(|chain| ClosedChain {
                name: filter.name_of(chain),
                remedy: filter.remedy(chain, redirects),
                can_be_opened: redirects && !matches!(filter.place, Place::Unread(_)),
            }));
        }
    }
    closed
}

/// Who has rules on this node.
pub struct Neighbours {
    /// Where kube-proxy has some.
    pub kube_proxy: Vec<String>,
    pub kube_splice: bool,
    pub policy_plugins: Vec<&'static str>,
    /// Why some rules could not be read.
    pub unread: Vec<Error>,
}

pub fn neighbours() -> Neighbours {
    let chains = tables::chains();
    let in_iptables = stacks::chain_names(&chains);
    let mut names: BTreeSet<_> = in_iptables.iter().map(|(_, name)| name.clone()).collect();
    names.extend(chains.iter().flat_map(|chain| [chain.table.name.clone(), chain.name.clone()]));
    let has_routes = |family| Routing::read(family).is_ok_and(|ours| !ours.routes.is_empty());
    let has_interface =
        |name: &&str| Netlink::route().is_ok_and(|mut netlink| route::interface_index(&mut netlink, name).is_some());
    let has_chain = |prefix: &&str| names.iter().any(|name| name.starts_with(prefix));
    let plugins = POLICY_PLUGINS.iter().filter(|(_, a, b)| a.iter().any(has_chain) || b.iter().any(has_interface));
    Neighbours {
        kube_proxy: Traces::find(&chains, &in_iptables).places(),
        kube_splice: names.contains(TABLE) || has_chain(&CHAIN_PREFIX) || Family::ALL.into_iter().any(has_routes),
        policy_plugins: plugins.map(|(name, ..)| *name).collect(),
        unread: stacks::unread_nat_tables(),
    }
}

/// What shows that a kube-proxy runs, for a node without a proxy of ours.
pub fn running_kube_proxy() -> Option<Evidence> {
    Detector::new(None, None).look(None)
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
