//! What the rules thread asks of a way.

use std::collections::BTreeMap;

use super::error::Error;
use super::keep_source;
use super::modes::Capabilities;
use super::policy_routing::Routing;
use super::wanted::{Delta, Wanted};
use crate::model::RedirectMatch;

/// What a comparison of the kernel's rules with ours has shown.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
    Intact,
    Damaged,
    /// All is there, but this foreign chain has come above a jump of ours that must be first.
    Displaced(String),
    /// Others changed their rules too fast for ours to be read.
    Unknown,
}

/// One way to intercept, for one family.
pub trait NatRules: Send {
    fn capabilities(&self) -> &Capabilities;

    /// The routes and routing rules that it relies on.
    fn routing(&mut self, wanted: &Wanted, _present: &Routing) -> Routing {
        let capabilities = self.capabilities();
        match wanted.keep_source && capabilities.keep_source {
            true => keep_source::routing(capabilities.family, wanted.marks),
            false => Routing::default(),
        }
    }

    /// Whether `routing` may give another answer later, although nothing else changes.
    fn routing_is_provisional(&self) -> bool {
        false
    }

    /// The captures that the kernel holds now, each with its listener's port, whether or not traffic gets to them.
    fn read_back(&mut self) -> BTreeMap<RedirectMatch, u16>;

    /// Those of them to which the rules still lead.
    fn in_force(&mut self, _: &Wanted) -> BTreeMap<RedirectMatch, u16> {
        self.read_back()
    }

    /// Makes the kernel's state the wanted one, whatever it is now.
    fn install(&mut self, wanted: &Wanted) -> Result<(), Error>;

    /// The same, given that the last call succeeded and `delta` has all the captures that changed since. Returns how
    /// many nf_tables transactions that is known to have taken.
    fn update(&mut self, wanted: &Wanted, delta: &Delta) -> Result<u32, Error>;

    /// Reads netfilter's rules back, and compares their content with what was last written.
    fn check(&mut self, wanted: &Wanted) -> Condition;
}
