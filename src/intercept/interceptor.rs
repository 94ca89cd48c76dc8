//! What the rules thread asks of an intercept mode.

use std::collections::BTreeMap;

use super::error::Error;
use super::modes::Capabilities;
use super::ruleset::ChainPath;
use super::wanted::{Delta, Wanted};
use crate::model::RedirectMatch;

/// One intercept mode for one address family. It owns that family's rules and routes.
pub trait Interceptor: Send {
    fn capabilities(&self) -> &Capabilities;

    /// Finds out what the kernel lets this mode do beside kube-proxy, and narrows the coverage in its capabilities to
    /// that.
    fn go_beside(&mut self);

    /// What an operator should know about this mode on this kernel.
    fn caveat(&self) -> Option<Caveat>;

    /// Reads what an earlier process has left that the listeners must fit.
    fn inherit(&mut self) -> Inherited;

    /// Reads back the redirects that traffic really gets to, each with its listener's port.
    fn in_force(&mut self, wanted: &Wanted) -> BTreeMap<RedirectMatch, u16>;

    /// Makes the kernel's state the wanted one, whatever it is now.
    fn install(&mut self, wanted: &Wanted) -> Result<(), Error>;

    /// Does the same, given that the last call succeeded and that `delta` has every redirect that changed since.
    /// Returns how many nf_tables transactions that is known to have taken.
    fn update(&mut self, wanted: &Wanted, delta: &Delta) -> Result<u32, Error>;

    /// Compares the kernel's state with what was last written.
    fn check(&mut self, wanted: &Wanted, depth: CheckDepth) -> Condition;
}

#[derive(Default)]
pub struct Inherited {
    pub proxy_ports: BTreeMap<RedirectMatch, u16>,
    /// The earlier process dialled with clients' addresses, so connections that it hands over may need those rules.
    pub keep_source: bool,
    /// Likewise, it took UDP flows from kube-proxy.
    pub takes_udp: bool,
}

/// How much a check reads back. Each depth includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CheckDepth {
    /// Routes, if the kernel has told of a change of any route.
    ChangedRoutes,
    /// Netfilter's rules, because somebody has changed one.
    Netfilter,
    Everything,
}

/// What a comparison of the kernel's rules with ours has shown.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
    Intact,
    Damaged,
    /// Nobody has touched our rules, but they have to be written again.
    Outdated,
    /// All is there, but this foreign chain has come above a jump of ours that must be first.
    Displaced(ChainPath),
    /// Other programs changed their rules too fast for ours to be read.
    Unknown,
}

/// Both come from routes that make Services' addresses local. Those routes also outlast the proxy, and would keep the
/// traffic from a kube-proxy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Caveat {
    #[error(
        "this kernel has no routing rules by port, so each cluster IP becomes a local address as a whole, and host \
         daemons that listen on all addresses answer on it too"
    )]
    WholeAddressesAreLocal,
    #[error(
        "a UDP fragment has no port to route by, so fragmented datagrams to a cluster IP that has a UDP port can also \
         reach host daemons that listen on all addresses"
    )]
    FragmentsAreLocal,
}
