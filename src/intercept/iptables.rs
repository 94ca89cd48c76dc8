//! The `iptables` way: chains of our own, written with `iptables-restore --noflush`.

mod layout;
mod position;
mod probe;

use std::collections::BTreeMap;

pub use layout::redirects_in;
use layout::{Features, Layout};

use super::error::Error;
use super::modes::{AddressSupport, Capabilities};
use super::nat_rules::{Condition, NatRules};
use super::wanted::{Delta, Wanted};
use super::xtables::{Chains, Xtables, reached};
use crate::model::{Family, InterceptMode, RedirectMatch};

pub struct Iptables {
    capabilities: Capabilities,
    tool: Xtables,
    features: Features,
    /// What was last written.
    written: Layout,
}

impl Iptables {
    pub fn probe(family: Family) -> Result<Self, Error> {
        let (tool, features) = probe::best_flavour(family)?;
        let capabilities = Capabilities {
            family,
            mode: InterceptMode::Iptables,
            detail: Xtables { family: Family::V4, ..tool }.program(),
            address_support: AddressSupport::Ports,
            bypass: features.marks,
            keep_source: features.keep_source,
            flavour: Some(tool.real_flavour()),
        };
        Ok(Self { capabilities, tool, features, written: Layout::default() })
    }

    /// Our chains are in `nat`, and in `mangle` where the kernel has connection marks.
    fn read(&self) -> Result<Chains, Error> {
        let mut found = self.tool.save(Some("nat"))?.chains;
        if self.features.connection_marks {
            found.append(&mut self.tool.save(Some("mangle"))?.chains);
        }
        Ok(found)
    }

    fn write(&mut self, wanted: &Wanted, afresh: bool) -> Result<(), Error> {
        let layout = Layout::new(self.tool.family, self.features, wanted);
        let found = if afresh || layout.jumps != self.written.jumps { Some(self.read()?) } else { None };
        self.tool.restore(&layout.script(&self.written, found.as_ref(), wanted.rank))?;
        self.written = layout;
        Ok(())
    }
}

impl NatRules for Iptables {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn read_back(&mut self) -> BTreeMap<RedirectMatch, u16> {
        redirects_in(self.tool.family, &self.tool.save(Some("nat")).unwrap_or_default().chains)
    }

    fn in_force(&mut self, wanted: &Wanted) -> BTreeMap<RedirectMatch, u16> {
        let (family, found) = (self.tool.family, self.tool.save(Some("nat")).unwrap_or_default().chains);
        let [incoming, own] = ["PREROUTING", "OUTPUT"].map(|hook| redirects_in(family, &reached(&found, "nat", hook)));
        // Nothing is meant to lead to the node ports of a family that nodePortAddresses leaves out.
        let has_node_ports = wanted.host.node_port_nets.iter().any(|net| family.holds(net));
        let mut redirects = redirects_in(family, &found);
        redirects.retain(|redirect, _| {
            (incoming.contains_key(redirect) && (redirect.outside || own.contains_key(redirect)))
                || (redirect.is_node_port() && !has_node_ports)
        });
        redirects
    }

    fn install(&mut self, wanted: &Wanted) -> Result<(), Error> {
        self.write(wanted, true)
    }

    /// How many transactions iptables-nft makes of a script is its own affair.
    fn update(&mut self, wanted: &Wanted, _: &Delta) -> Result<u32, Error> {
        self.write(wanted, false).map(|()| 0)
    }

    fn check(&mut self, _: &Wanted) -> Condition {
        let Some(found) = self.read().ok().filter(|found| self.written.is_in(found)) else { return Condition::Damaged };
        let displaced = self.written.jumps.iter().find_map(|jump| Some((jump, position::displacer(*jump, &found)?)));
        match displaced {
            Some((jump, chain)) => Condition::Displaced(format!(
                "{} of {} (table {})",
                chain.escape_debug(),
                self.tool.program(),
                jump.table
            )),
            None => Condition::Intact,
        }
    }
}
