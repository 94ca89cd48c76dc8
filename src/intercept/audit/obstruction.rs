//! A foreign chain that keeps Services from working, and the command that gets traffic past it.

use super::connections::{Connection, Leg};
use super::trace::{Effect, Stop};
use crate::intercept::program::is_plain_name;
use crate::intercept::ruleset::Writer;
use crate::model::Family;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Obstruction {
    /// The base chain with its table, and the jumps that lead on to the rule.
    pub chain: String,
    /// The same as far as the first jump. A plugin has one chain there, and one for each pod below it.
    pub entry: String,
    pub is_calicos: bool,
    pub effect: Effect,
    /// False if a condition on the way could not be judged.
    pub is_certain: bool,
    /// One of the connections that it hits.
    pub example: Connection,
    pub hits_replies: bool,
    /// It stands above a jump of ours in the same chain.
    pub is_above_ours: bool,
    /// `None` if a name in it could not safely be typed.
    pub command: Option<String>,
}

impl Obstruction {
    pub(super) fn new(stop: &Stop, example: Connection) -> Self {
        let our_chain = stop.ahead_of.filter(|_| helps_to_jump_first(stop, example));
        Self {
            chain: stop.table.name_of(stop.path.join(" > ")),
            entry: entry_of(stop),
            is_calicos: stop.path.iter().any(|chain| chain.starts_with("cali-")),
            effect: stop.effect,
            is_certain: stop.is_certain,
            example,
            hits_replies: stop.is_reply,
            is_above_ours: our_chain.is_some(),
            command: command(stop, example, our_chain),
        }
    }
}

pub(super) fn entry_of(stop: &Stop) -> String {
    stop.table.name_of(stop.path[..stop.path.len().min(2)].join(" > "))
}

/// Our chains take the first packets of Services and mark replies. They accept no dial.
fn helps_to_jump_first(stop: &Stop, example: Connection) -> bool {
    match example.leg {
        Leg::First(_) => !stop.is_reply && (stop.is_redirected || stop.table.id.name == "nat"),
        Leg::DialAsClient => stop.effect == Effect::SkipsOurRule,
        Leg::Dial => false,
    }
}

/// Inserts a rule at the top of the base chain, which lets through as little as will do.
fn command(stop: &Stop, example: Connection, our_chain: Option<&str>) -> Option<String> {
    let (table, chain) = (&stop.table.id, *stop.path.first()?);
    if !is_plain_name(&table.name) || !is_plain_name(chain) || !our_chain.is_none_or(is_plain_name) {
        return None;
    }
    let (ip, port, protocol) = (example.to.ip(), example.to.port(), example.protocol.keyword());
    let family = Family::of(ip).keyword();
    let (iptables, nft) = match our_chain {
        Some(ours) => (format!("-j {ours}"), format!("jump {ours}")),
        None if stop.is_reply && stop.precedes_conntrack => {
            let port = stop.source_port?;
            match stop.is_redirected {
                true => (format!("-p {protocol} --sport {port} -j ACCEPT"), format!("{protocol} sport {port} accept")),
                false => (
                    format!("-s {ip} -p {protocol} --sport {port} -j ACCEPT"),
                    format!("{family} saddr {ip} {protocol} sport {port} accept"),
                ),
            }
        }
        None if stop.is_redirected => ("-m conntrack --ctstate DNAT -j ACCEPT".into(), "ct status dnat accept".into()),
        None if stop.is_reply => (
            format!("-s {ip} -p {protocol} --sport {port} -m conntrack --ctstate ESTABLISHED -j ACCEPT"),
            format!("{family} saddr {ip} {protocol} sport {port} ct state established accept"),
        ),
        None => (
            format!("-d {ip} -p {protocol} --dport {port} -j ACCEPT"),
            format!("{family} daddr {ip} {protocol} dport {port} accept"),
        ),
    };
    Some(match stop.table.writer {
        Writer::Iptables(tool) => format!("{} -t {} -I {chain} {iptables}", tool.program(), table.name),
        Writer::Nft => format!("nft insert rule {} {} {chain} {nft}", table.family_keyword(), table.name),
    })
}
