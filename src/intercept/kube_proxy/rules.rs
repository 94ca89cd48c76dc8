//! kube-proxy's rules: which are its own, and which of them can go.

use std::collections::BTreeSet;

use crate::intercept::error::Error;
use crate::intercept::xtables::{Chains, Script, Xtables};
use crate::intercept::{iptables_stores, tables};
use crate::model::Family;
use crate::sys::netlink::nftables::Chain;

/// The table that kube-proxy has in each family, in its nftables mode.
pub const TABLE: &str = "kube-proxy";

/// kube-proxy's chains with fixed names. They are listed in full, because other programs and the kubelet use the
/// prefix `KUBE-` too.
///
/// Three more of its chains steer no Service, and always stay. `KUBE-FORWARD` lets replies and masqueraded traffic
/// past a FORWARD policy of DROP, which pods may rely on. `KUBE-MARK-MASQ` and `KUBE-POSTROUTING` belong to the kubelet
/// before 1.28, and portmap jumps to the first for each later pod that has a host port.
const CHAINS: [&str; 15] = [
    "KUBE-SERVICES",
    "KUBE-EXTERNAL-SERVICES",
    "KUBE-NODEPORTS",
    "KUBE-PROXY-FIREWALL",
    "KUBE-PROXY-CANARY",
    "KUBE-NODE-PORT",
    "KUBE-LOAD-BALANCER",
    "KUBE-SOURCE-RANGES-FIREWALL",
    "KUBE-IPVS-FILTER",
    "KUBE-IPVS-OUT-FILTER",
    "KUBE-PORTALS-CONTAINER",
    "KUBE-PORTALS-HOST",
    "KUBE-NODEPORT-CONTAINER",
    "KUBE-NODEPORT-HOST",
    "KUBE-NODEPORT-NON-LOCAL",
];
/// How the names of kube-proxy's chains for single Services and endpoints begin.
const PREFIXES: [&str; 6] = ["KUBE-SVC-", "KUBE-SVL-", "KUBE-EXT-", "KUBE-FW-", "KUBE-SEP-", "KUBE-XLB-"];

pub fn steers_services(chain: &str) -> bool {
    CHAINS.contains(&chain) || PREFIXES.iter().any(|prefix| chain.starts_with(prefix))
}

/// Where kube-proxy has rules.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KubeProxyTraces {
    tables: BTreeSet<Family>,
    /// This holds only the chains with fixed names, so that it stays the same while Services change.
    chains: BTreeSet<(Xtables, String)>,
    iptables_stores: Vec<Xtables>,
}

impl KubeProxyTraces {
    pub fn find(nft_chains: &[Chain], in_iptables: &[(Xtables, String)]) -> Self {
        Self {
            tables: nft_chains
                .iter()
                .filter(|chain| chain.table.name == TABLE)
                .filter_map(|c| c.table.family)
                .collect(),
            iptables_stores: iptables_stores::with_chain(in_iptables, steers_services),
            chains: in_iptables.iter().filter(|(_, name)| CHAINS.contains(&name.as_str())).cloned().collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.tables.is_empty() && self.iptables_stores.is_empty()
    }

    /// Names the tables and the iptables programs, for people.
    pub fn places(&self) -> Vec<String> {
        let tables = self.tables.iter().map(|family| format!("the table {} {TABLE}", family.keyword()));
        tables.chain(self.iptables_stores.iter().map(Xtables::to_string)).collect()
    }

    /// Removes the rules. It goes on after a failure, and returns the first.
    pub fn remove(&self) -> Result<(), Error> {
        let mut results = Vec::new();
        for family in Family::ALL {
            if let Err(error) = tables::delete(family, TABLE) {
                results.push(Err(error));
            }
        }
        for &stack in &self.iptables_stores {
            results.push(iptables_stores::read(stack).and_then(|(tool, found)| tool.restore(&removal(&found))));
        }
        results.into_iter().collect()
    }
}

fn removal(found: &Chains) -> Script {
    let mut script = Script::default();
    script.remove(found, |_, chain| steers_services(chain));
    script
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::intercept::xtables::parse;

    const SAVED: &str = r#"*nat
:PREROUTING ACCEPT [0:0]
:POSTROUTING ACCEPT [0:0]
:KUBE-KUBELET-CANARY - [0:0]
:KUBE-MARK-MASQ - [0:0]
:KUBE-POSTROUTING - [0:0]
:KUBE-ROUTER-SNAT - [0:0]
:KUBE-SERVICES - [0:0]
:KUBE-SVC-AAAA - [0:0]
-A PREROUTING -m comment --comment "service portals" -j KUBE-SERVICES
-A PREROUTING -m comment --comment "not -j KUBE-SERVICES" -j ACCEPT
-A POSTROUTING -j KUBE-POSTROUTING
-A KUBE-SERVICES -d 10.96.0.1/32 -j KUBE-SVC-AAAA
-A KUBE-SVC-AAAA -j KUBE-MARK-MASQ
*filter
:FORWARD DROP [0:0]
:KUBE-FORWARD - [0:0]
:KUBE-SERVICES - [0:0]
-A FORWARD -j KUBE-FORWARD
-A FORWARD -j KUBE-SERVICES
"#;

    #[test]
    fn only_the_chains_that_steer_services_go() {
        insta::assert_snapshot!(removal(&parse(SAVED).chains).text());
    }
}
