//! The command by which an operator can get traffic past a foreign rule.

use std::fmt;
use std::net::SocketAddr;

use ipnet::IpNet;

use super::connections::Connection;
use super::stop::Stop;
use crate::intercept::program::is_plain_name;
use crate::intercept::ruleset::Writer;
use crate::model::{Family, Protocol};
use crate::sys::netlink::nftables;

/// Inserts a rule at the top of a base chain. It is displayed as a command of `iptables` or `nft`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BypassCommand {
    writer: Writer,
    table: nftables::Table,
    base_chain: String,
    rule: BypassRule,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum BypassRule {
    JumpToOurChain(String),
    AcceptRedirected,
    AcceptTo(Protocol, SocketAddr),
    AcceptEstablishedFrom(Protocol, SocketAddr),
    /// This and the next are for replies in a chain that runs before conntrack, where no state can be tested.
    AcceptFrom(Protocol, SocketAddr),
    AcceptFromProxyPort(Protocol, u16),
    AcceptToRange(IpNet),
    AcceptRepliesOfRange(IpNet),
}

impl BypassCommand {
    /// Chooses the rule that lets through as little as will do. `our_chain` is given if jumping to it first is enough.
    pub(super) fn new(stop: &Stop, example: Connection, our_chain: Option<&str>) -> Option<Self> {
        if !our_chain.is_none_or(is_plain_name) {
            return None;
        }
        let Connection { protocol, to, .. } = example;
        let is_untracked_reply = stop.is_reply && stop.precedes_conntrack;
        let rule = match our_chain {
            Some(ours) => BypassRule::JumpToOurChain(ours.into()),
            None if is_untracked_reply && stop.is_redirected => {
                BypassRule::AcceptFromProxyPort(protocol, stop.source_port?)
            }
            None if is_untracked_reply => BypassRule::AcceptFrom(protocol, SocketAddr::new(to.ip(), stop.source_port?)),
            None if stop.is_redirected => BypassRule::AcceptRedirected,
            None if stop.is_reply => BypassRule::AcceptEstablishedFrom(protocol, to),
            None => BypassRule::AcceptTo(protocol, to),
        };
        Self::above(stop, rule)
    }

    /// For a connection that is kube-proxy's. `to` is the destination that it has at the rule.
    pub(super) fn for_translated(stop: &Stop, protocol: Protocol, to: SocketAddr) -> Option<Self> {
        let rule = match (stop.is_reply, stop.precedes_conntrack) {
            (true, true) => BypassRule::AcceptFrom(protocol, to),
            _ if stop.is_redirected => BypassRule::AcceptRedirected,
            (true, false) => BypassRule::AcceptEstablishedFrom(protocol, to),
            (false, _) => BypassRule::AcceptTo(protocol, to),
        };
        Self::above(stop, rule)
    }

    /// The two commands that let connections to these pods pass, and their replies.
    pub(super) fn for_pods(stop: &Stop, pods: IpNet) -> Option<[Self; 2]> {
        Some([
            Self::above(stop, BypassRule::AcceptToRange(pods))?,
            Self::above(stop, BypassRule::AcceptRepliesOfRange(pods))?,
        ])
    }

    fn above(stop: &Stop, rule: BypassRule) -> Option<Self> {
        let table = &stop.table.id;
        let base_chain = *stop.path.first()?;
        let command = Self { writer: stop.table.writer, table: table.clone(), base_chain: base_chain.into(), rule };
        (is_plain_name(&table.name) && is_plain_name(base_chain)).then_some(command)
    }
}

impl fmt::Display for BypassCommand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { writer, table, base_chain, rule } = self;
        match writer {
            Writer::Iptables(tool) => write!(f, "{tool} -t {} -I {base_chain} {}", table.name, rule.for_iptables()),
            Writer::Nft => {
                write!(f, "nft insert rule {} {} {base_chain} {}", table.family_keyword(), table.name, rule.for_nft())
            }
        }
    }
}

impl BypassRule {
    fn for_iptables(&self) -> String {
        // `end` is `s` for the source and `d` for the destination.
        let test = |end: char, protocol: &Protocol, address: &SocketAddr| {
            format!("-{end} {} -p {} --{end}port {}", address.ip(), protocol.keyword(), address.port())
        };
        match self {
            Self::JumpToOurChain(chain) => format!("-j {chain}"),
            Self::AcceptRedirected => "-m conntrack --ctstate DNAT -j ACCEPT".into(),
            Self::AcceptTo(protocol, to) => format!("{} -j ACCEPT", test('d', protocol, to)),
            Self::AcceptEstablishedFrom(protocol, from) => {
                format!("{} -m conntrack --ctstate ESTABLISHED -j ACCEPT", test('s', protocol, from))
            }
            Self::AcceptFrom(protocol, from) => format!("{} -j ACCEPT", test('s', protocol, from)),
            Self::AcceptFromProxyPort(protocol, port) => format!("-p {} --sport {port} -j ACCEPT", protocol.keyword()),
            Self::AcceptToRange(net) => format!("-d {net} -j ACCEPT"),
            Self::AcceptRepliesOfRange(net) => format!("-s {net} -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT"),
        }
    }

    fn for_nft(&self) -> String {
        let test = |end: char, protocol: &Protocol, address: &SocketAddr| {
            let family = Family::of(address.ip()).keyword();
            format!("{family} {end}addr {} {} {end}port {}", address.ip(), protocol.keyword(), address.port())
        };
        match self {
            Self::JumpToOurChain(chain) => format!("jump {chain}"),
            Self::AcceptRedirected => "ct status dnat accept".into(),
            Self::AcceptTo(protocol, to) => format!("{} accept", test('d', protocol, to)),
            Self::AcceptEstablishedFrom(protocol, from) => {
                format!("{} ct state established accept", test('s', protocol, from))
            }
            Self::AcceptFrom(protocol, from) => format!("{} accept", test('s', protocol, from)),
            Self::AcceptFromProxyPort(protocol, port) => format!("{} sport {port} accept", protocol.keyword()),
            Self::AcceptToRange(net) => format!("{} daddr {net} accept", Family::of(net.addr()).keyword()),
            Self::AcceptRepliesOfRange(net) => {
                format!("{} saddr {net} ct state established,related accept", Family::of(net.addr()).keyword())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_is_spelt_for_both_programs() {
        let to = BypassRule::AcceptTo(Protocol::Udp, "[fd00::1]:53".parse().unwrap());
        assert_eq!(to.for_iptables(), "-d fd00::1 -p udp --dport 53 -j ACCEPT");
        assert_eq!(to.for_nft(), "ip6 daddr fd00::1 udp dport 53 accept");

        let from = BypassRule::AcceptEstablishedFrom(Protocol::Tcp, "10.0.0.1:80".parse().unwrap());
        assert_eq!(from.for_iptables(), "-s 10.0.0.1 -p tcp --sport 80 -m conntrack --ctstate ESTABLISHED -j ACCEPT");
        assert_eq!(from.for_nft(), "ip saddr 10.0.0.1 tcp sport 80 ct state established accept");
    }
}
