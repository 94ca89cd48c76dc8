//! The intercept modes: the mechanisms by which the kernel can hand a Service's traffic to the proxy.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum InterceptMode {
    /// NAT rules in a table of our own send the traffic to proxy ports.
    Nftables,
    /// NAT rules in chains of our own, in iptables' tables, send the traffic to proxy ports.
    Iptables,
    /// Routes make the frontends local, and listeners are bound to them. It needs no netfilter.
    Direct,
}

impl InterceptMode {
    /// All modes, in the order in which `--intercept=auto` tries them.
    pub const ALL: [Self; 3] = [Self::Nftables, Self::Iptables, Self::Direct];

    pub fn name(self) -> &'static str {
        match self {
            Self::Nftables => "nftables",
            Self::Iptables => "iptables",
            Self::Direct => "direct",
        }
    }
}

impl fmt::Display for InterceptMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
