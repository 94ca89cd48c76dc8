//! Adds, deletes and lists the rules of policy routing, as `ip rule` does.

use std::io;

use ipnet::IpNet;

use super::message::{Header, OUR_PROTOCOL, attribute, dump_request, ignore_errno, u32_attribute};
use super::routes::MAIN_TABLE;
use crate::model::{Family, Protocol};
use crate::sys::netlink::{ACK, CREATE, EXCLUSIVE, Message, Netlink, ip, text};

// These are the names of `linux/fib_rules.h`.
const FRA_DST: u16 = 1;
const FRA_IIFNAME: u16 = 3;
const FRA_GOTO: u16 = 4;
const FRA_PRIORITY: u16 = 6;
const FRA_FWMARK: u16 = 10;
const FRA_TABLE: u16 = 15;
const FRA_FWMASK: u16 = 16;
const FRA_PROTOCOL: u16 = 21;
const FRA_IP_PROTO: u16 = 22;
const FRA_DPORT_RANGE: u16 = 24;

const FR_ACT_TO_TBL: u8 = 1;
const FR_ACT_GOTO: u8 = 2;
const FR_ACT_NOP: u8 = 3;
const FR_ACT_UNREACHABLE: u8 = 7;

const LOOPBACK_NAME: &str = "lo";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RoutingRule {
    pub family: Family,
    pub priority: u32,
    pub mark: Option<MarkMatch>,
    /// The rule has `iif lo`, so it matches only what the node itself sends.
    pub from_loopback: bool,
    /// The destinations that the rule matches. A prefix of length 0 must be written as `None`.
    pub to: Option<IpNet>,
    pub protocol: Option<Protocol>,
    /// The first and the last destination port that the rule matches. The kernel takes neither 0 nor 65535 here.
    pub ports: Option<(u16, u16)>,
    pub action: RoutingAction,
}

/// A test of the packet mark, written `fwmark VALUE/MASK`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MarkMatch {
    pub value: u32,
    pub mask: u32,
}

impl MarkMatch {
    pub fn exactly(value: u32) -> Self {
        Self { value, mask: u32::MAX }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RoutingAction {
    /// The route is looked up in this table.
    Lookup(u32),
    /// The search goes on with the rule of this priority.
    Goto(u32),
    Nothing,
    /// The action is `blackhole`, `unreachable` or `prohibit`, which only other programs' rules have.
    Refuse,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Owner {
    Us,
    Others,
}

impl RoutingRule {
    /// Makes a rule that matches every packet.
    pub fn new(family: Family, priority: u32, action: RoutingAction) -> Self {
        Self { family, priority, mark: None, from_loopback: false, to: None, protocol: None, ports: None, action }
    }

    fn message(&self, message_type: u16, flags: u16) -> Message {
        let destination_prefix_length = self.to.map_or(0, |to| to.prefix_len());
        let header = Header { destination_prefix_length, ..Header::new(self.family) };
        let with_action = |kind| Header { kind, ..header }.into_message(message_type, flags | ACK);
        let mut message = match self.action {
            RoutingAction::Lookup(table) => with_action(FR_ACT_TO_TBL).with(FRA_TABLE, &table.to_ne_bytes()),
            RoutingAction::Goto(priority) => with_action(FR_ACT_GOTO).with(FRA_GOTO, &priority.to_ne_bytes()),
            RoutingAction::Nothing => with_action(FR_ACT_NOP),
            RoutingAction::Refuse => with_action(FR_ACT_UNREACHABLE),
        };
        message = message.with(FRA_PROTOCOL, &[OUR_PROTOCOL]).with(FRA_PRIORITY, &self.priority.to_ne_bytes());
        if let Some(mark) = self.mark {
            message = message.with(FRA_FWMARK, &mark.value.to_ne_bytes()).with(FRA_FWMASK, &mark.mask.to_ne_bytes());
        }
        if self.from_loopback {
            message = message.with_text(FRA_IIFNAME, LOOPBACK_NAME);
        }
        if let Some(to) = self.to {
            message = message.with_ip(FRA_DST, to.addr());
        }
        if let Some(protocol) = self.protocol {
            message = message.with(FRA_IP_PROTO, &[protocol.number()]);
        }
        if let Some((first, last)) = self.ports {
            message = message.with(FRA_DPORT_RANGE, &[first.to_ne_bytes(), last.to_ne_bytes()].concat());
        }
        message
    }

    fn parse(body: &[u8]) -> Option<Self> {
        let header = Header::parse(body)?;
        let action = match header.kind {
            FR_ACT_TO_TBL => RoutingAction::Lookup(u32_attribute(body, FRA_TABLE)?),
            FR_ACT_GOTO => RoutingAction::Goto(u32_attribute(body, FRA_GOTO)?),
            FR_ACT_NOP => RoutingAction::Nothing,
            _ => RoutingAction::Refuse,
        };
        // The kernel leaves out a priority or a mark that is 0.
        let number_or_zero = |kind| u32_attribute(body, kind).unwrap_or(0);
        Some(Self {
            family: header.family,
            priority: number_or_zero(FRA_PRIORITY),
            mark: u32_attribute(body, FRA_FWMASK).map(|mask| MarkMatch { value: number_or_zero(FRA_FWMARK), mask }),
            from_loopback: attribute(body, FRA_IIFNAME).is_some_and(|name| text(name) == LOOPBACK_NAME),
            to: attribute(body, FRA_DST).and_then(|to| IpNet::new(ip(to)?, header.destination_prefix_length).ok()),
            protocol: attribute(body, FRA_IP_PROTO).and_then(|number| Protocol::from_number(*number.first()?)),
            ports: attribute(body, FRA_DPORT_RANGE).and_then(parse_port_range),
            action,
        })
    }

    /// `protocol` is the rule's attribute `FRA_PROTOCOL`.
    fn owner(&self, protocol: Option<&[u8]>) -> Owner {
        let is_ours = match (protocol, self.action) {
            (Some(protocol), _) => protocol == [OUR_PROTOCOL],
            // Before Linux 4.17 a rule has no protocol. There we make only the rules that keep the client's address,
            // which are known by their shape, or by the highest byte of their table's number.
            (None, RoutingAction::Lookup(MAIN_TABLE)) => self.mark.is_some() && self.from_loopback,
            (None, RoutingAction::Lookup(table)) => table.to_be_bytes().starts_with(&[OUR_PROTOCOL]),
            (None, _) => false,
        };
        if is_ours { Owner::Us } else { Owner::Others }
    }
}

/// Reads a `struct fib_rule_port_range`.
fn parse_port_range(bytes: &[u8]) -> Option<(u16, u16)> {
    let (first, rest) = bytes.split_first_chunk()?;
    Some((u16::from_ne_bytes(*first), u16::from_ne_bytes(*rest.first_chunk()?)))
}

/// Adds the rule, unless it is there already.
pub fn add_rule(netlink: &mut Netlink, rule: &RoutingRule) -> io::Result<()> {
    ignore_errno(libc::EEXIST, netlink.ask(rule.message(libc::RTM_NEWRULE, CREATE | EXCLUSIVE), |_| {}))
}

/// Deletes the rule, if it is there.
pub fn delete_rule(netlink: &mut Netlink, rule: &RoutingRule) -> io::Result<()> {
    ignore_errno(libc::ENOENT, netlink.ask(rule.message(libc::RTM_DELRULE, 0), |_| {}))
}

/// Lists our own rules.
pub fn rules(netlink: &mut Netlink, family: Family) -> io::Result<Vec<RoutingRule>> {
    rules_of(netlink, family, Owner::Us)
}

/// Lists the rules of the kernel and of other programs, without the selectors that a [`RoutingRule`] has no field for.
pub fn foreign_rules(netlink: &mut Netlink, family: Family) -> io::Result<Vec<RoutingRule>> {
    rules_of(netlink, family, Owner::Others)
}

fn rules_of(netlink: &mut Netlink, family: Family, owner: Owner) -> io::Result<Vec<RoutingRule>> {
    netlink.dump(&dump_request(libc::RTM_GETRULE, family), |body| {
        RoutingRule::parse(body)
            .filter(|rule| rule.family == family && rule.owner(attribute(body, FRA_PROTOCOL)) == owner)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_a_protocol_our_rules_are_known_by_their_table_or_their_shape() {
        let lookup = |table| RoutingRule::new(Family::V4, 68, RoutingAction::Lookup(table));
        let reverse_path = RoutingRule { mark: Some(MarkMatch::exactly(1)), from_loopback: true, ..lookup(MAIN_TABLE) };
        assert!(lookup(0x6b00_0001).owner(None) == Owner::Us);
        assert!(reverse_path.owner(None) == Owner::Us);
        assert!(lookup(0x6b).owner(None) == Owner::Others);
        assert!(lookup(MAIN_TABLE).owner(None) == Owner::Others);
        assert!(reverse_path.owner(Some(&[libc::RTPROT_BOOT])) == Owner::Others);
    }
}
