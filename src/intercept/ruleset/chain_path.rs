//! Names a chain so that a person can look it up.

use std::fmt;

use crate::intercept::xtables::Xtables;
use crate::model::printable;
use crate::sys::netlink::nftables;

/// The program in whose language a table is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Writer {
    Iptables(Xtables),
    Nft,
}

/// A chain, or a path of jumps from chain to chain, with its table. It is displayed in its writer's terms:
/// `INPUT > ufw-input of iptables-nft (table filter)`, or `inet firewalld input > zones`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ChainPath {
    pub chains: Vec<String>,
    pub writer: Writer,
    pub table: nftables::Table,
}

/// Other programs choose these names, so they are escaped.
impl fmt::Display for ChainPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = self.chains.join(" > ");
        let table = printable(&self.table.name);
        match self.writer {
            Writer::Iptables(tool) => write!(f, "{} of {tool} (table {table})", printable(&path)),
            Writer::Nft => write!(f, "{} {table} {}", self.table.family_keyword(), printable(&path)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::intercept::xtables::Flavour;
    use crate::model::Family;

    #[test]
    fn a_path_reads_in_its_writers_terms_and_is_escaped() {
        let path = |writer| {
            let chains = vec!["INPUT".into(), "odd\n".into()];
            ChainPath { chains, writer, table: nftables::Table::new(Family::V6, "filter") }.to_string()
        };
        let iptables = Writer::Iptables(Xtables { flavour: Flavour::Legacy, family: Family::V6 });
        assert_eq!(path(iptables), r"INPUT > odd\n of ip6tables-legacy (table filter)");
        assert_eq!(path(Writer::Nft), r"ip6 filter INPUT > odd\n");
    }
}
