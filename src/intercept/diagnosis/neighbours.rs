//! Finds out which proxies and network plugins have rules on this node.

use std::collections::BTreeSet;
use std::fmt;

use crate::intercept::error::UnreadNatTable;
use crate::intercept::kube_proxy::{Detector, Evidence, KubeProxyTraces};
use crate::intercept::names::{CHAIN_PREFIX, TABLE};
use crate::intercept::policy_routing::Routing;
use crate::intercept::{iptables_stores, tables};
use crate::model::Family;
use crate::sys::netlink::{Netlink, route};

/// A network plugin that can enforce NetworkPolicy. It is displayed as its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PolicyPlugin {
    Calico,
    KubeRouter,
    Other(&'static str),
}

impl fmt::Display for PolicyPlugin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Calico => "Calico",
            Self::KubeRouter => "kube-router (also part of k3s)",
            Self::Other(name) => name,
        })
    }
}

/// The signs by which a plugin is known.
struct PluginSigns {
    plugin: PolicyPlugin,
    /// The name of one of the plugin's chains or tables begins with one of these.
    prefixes: &'static [&'static str],
    interface: Option<&'static str>,
}

const POLICY_PLUGINS: [PluginSigns; 8] = [
    PluginSigns { plugin: PolicyPlugin::Calico, prefixes: &["cali-", "calico"], interface: Some("vxlan.calico") },
    PluginSigns { plugin: PolicyPlugin::Other("Cilium"), prefixes: &["CILIUM_"], interface: Some("cilium_host") },
    PluginSigns { plugin: PolicyPlugin::KubeRouter, prefixes: &["KUBE-ROUTER-", "KUBE-NWPLCY-"], interface: None },
    PluginSigns { plugin: PolicyPlugin::Other("Antrea"), prefixes: &["ANTREA-"], interface: Some("antrea-gw0") },
    PluginSigns { plugin: PolicyPlugin::Other("Weave Net"), prefixes: &["WEAVE-NPC"], interface: None },
    PluginSigns {
        plugin: PolicyPlugin::Other("kube-network-policies"),
        prefixes: &["kube-network-policies", "kindnet-network-policies"],
        interface: None,
    },
    PluginSigns { plugin: PolicyPlugin::Other("Kube-OVN"), prefixes: &[], interface: Some("ovn0") },
    PluginSigns { plugin: PolicyPlugin::Other("OVN-Kubernetes"), prefixes: &[], interface: Some("ovn-k8s-mp0") },
];

/// The programs that have rules on this node.
pub struct Neighbours {
    pub kube_proxy: KubeProxyRules,
    /// Some kube-splice, running or not, has rules or routes here.
    pub kube_splice: bool,
    pub policy_plugins: Vec<PolicyPlugin>,
    /// The tables whose rules can't be read, so that it is not known whose they are.
    pub unread: Vec<UnreadNatTable>,
}

/// Where kube-proxy has rules. It is displayed as a list, such as "the table ip kube-proxy and iptables-nft".
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KubeProxyRules(KubeProxyTraces);

impl KubeProxyRules {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl fmt::Display for KubeProxyRules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.places().join(" and "))
    }
}

pub fn neighbours() -> Neighbours {
    let chains = tables::chains();
    let in_iptables = iptables_stores::chain_names(&chains);
    let mut names: BTreeSet<_> = in_iptables.iter().map(|(_, name)| name.as_str()).collect();
    for chain in &chains {
        names.extend([chain.table.name.as_str(), chain.name.as_str()]);
    }
    let has_prefix = |prefix: &str| names.iter().any(|name| name.starts_with(prefix));
    let is_installed = |signs: &&PluginSigns| {
        signs.prefixes.iter().copied().any(has_prefix) || signs.interface.is_some_and(has_interface)
    };
    Neighbours {
        kube_proxy: KubeProxyRules(KubeProxyTraces::find(&chains, &in_iptables)),
        kube_splice: names.contains(TABLE) || has_prefix(CHAIN_PREFIX) || Family::ALL.into_iter().any(has_our_routes),
        policy_plugins: POLICY_PLUGINS.iter().filter(is_installed).map(|signs| signs.plugin).collect(),
        unread: iptables_stores::unread_nat_tables(),
    }
}

fn has_interface(name: &str) -> bool {
    Netlink::route().is_ok_and(|mut netlink| route::interface_index(&mut netlink, name).is_some())
}

fn has_our_routes(family: Family) -> bool {
    Routing::read(family).is_ok_and(|ours| !ours.routes.is_empty())
}

/// Looks for a running kube-proxy, on a node where no proxy of ours keeps watch.
pub fn running_kube_proxy() -> Option<Evidence> {
    Detector::new(None, None).detect(None)
}
