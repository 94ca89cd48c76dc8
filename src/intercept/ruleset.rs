//! The node's netfilter rules in one form, whether `nft` or either flavour of iptables wrote them.
//!
//! Only what decides a packet's path is kept. A condition that can't be judged from outside the kernel, such as an
//! ipset or a rate limit, is [`Match::Unknown`].

mod from_iptables;
mod from_nftables;
mod read;
mod rule;

pub use from_iptables::parse_rule;
pub use read::{Chain, Ruleset, Scope, Table, Writer};
pub use rule::{Action, Field, Match, Rule, state};
pub use rule::{address_value, name_value};
