//! The node's netfilter rules in one form, whether `nft` or either flavour of iptables wrote them.
//!
//! Only what decides a packet's path is kept. A condition that can't be judged from outside the kernel, such as an
//! ipset or a rate limit, is [`Match::Unknown`].

mod chain_path;
mod from_iptables;
mod from_nftables;
mod read;
mod rule;
mod table;

pub use chain_path::{ChainPath, Writer};
pub use from_iptables::parse_rule;
pub use read::{Ruleset, Scope};
pub use rule::{Action, Field, Match, NetfilterRule, address_value, name_value, state, tcp_flag};
pub use table::{Chain, Table};
