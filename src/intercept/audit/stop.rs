//! A foreign rule that a traced packet has run into.

use crate::intercept::ruleset::{ChainPath, Table};
use crate::sys::netlink::nftables::Hook;

/// What a foreign rule does to a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    /// The rule drops or rejects the packet.
    Drops,
    /// The rule leaves the verdict to a program (`NFQUEUE`).
    Queues,
    /// The rule gives the packet another destination.
    Steers,
    /// The rule hides the packet from conntrack (`NOTRACK`), and so from NAT.
    Untracks,
    /// The rule accepts or returns before the jump to our chain.
    SkipsOurRule,
    /// The rule overwrites the mark by which a reply is routed to us.
    ChangesMark,
}

/// A foreign rule that keeps a connection from its goal.
#[derive(Clone, Debug)]
pub struct Stop<'a> {
    pub table: &'a Table,
    pub hook: Hook,
    /// The base chain, and the chains that jumps lead through to the rule.
    pub path: Vec<&'a str>,
    pub effect: Effect,
    /// Every condition that leads to the rule could be judged.
    pub is_certain: bool,
    /// The chain of ours that a later rule of the base chain jumps to.
    pub ahead_of: Option<&'a str>,
    pub is_reply: bool,
    /// Our NAT rule has already sent the connection to a proxy port.
    pub is_redirected: bool,
    /// The rule's chain runs before conntrack has seen the packet.
    pub precedes_conntrack: bool,
    pub source_port: Option<u16>,
}

impl Stop<'_> {
    /// Returns the path as far as the first jump. A plugin has one chain there, and one for each pod below it.
    pub fn entry(&self) -> ChainPath {
        self.table.path(&self.path[..self.path.len().min(2)])
    }
}
