//! The flavours of iptables, and the names of their programs.

use std::fmt;

use crate::model::Family;

/// Where in the kernel the iptables programs keep their rules. Each flavour shows the other's tables as empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flavour {
    Nft,
    Legacy,
    /// The programs have no flavour in their name, and are one of the other two. Before iptables 1.8 there are no
    /// others.
    Plain,
}

/// One flavour of iptables for one family. It is displayed as the name of its command, such as `ip6tables-nft`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Xtables {
    pub flavour: Flavour,
    pub family: Family,
}

impl fmt::Display for Xtables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = match self.flavour {
            Flavour::Nft => "-nft",
            Flavour::Legacy => "-legacy",
            Flavour::Plain => "",
        };
        write!(f, "{}{suffix}", self.family.pick("iptables", "ip6tables"))
    }
}

/// A program that we run. It is displayed as its name on `PATH`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    Save(Xtables),
    Restore(Xtables),
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Save(tool) => write!(f, "{tool}-save"),
            Self::Restore(tool) => write!(f, "{tool}-restore"),
        }
    }
}
