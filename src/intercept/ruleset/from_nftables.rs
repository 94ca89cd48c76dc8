//! Turns the expressions of an nftables rule back into conditions and actions, by following its registers.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::rule::{Action, Field, Match, NetfilterRule};
use crate::sys::netlink;
use crate::sys::netlink::nftables::{
    Element, Expression, Key, NFT_FIB_RESULT_ADDRTYPE, NFTA_FIB_F_SADDR, Register, Verdict, header,
};

const VERDICT_REGISTER: Register = libc::NFT_REG_VERDICT as Register;

/// How a register holds a field.
#[derive(Clone, Copy)]
enum Layout {
    /// The field has so many bytes, in network order. A shorter value is compared with the first of them, as a prefix.
    Network(usize),
    /// The field is a number in the host's byte order.
    Native,
}

/// A register that holds `(field & mask) ^ xor`.
#[derive(Clone, Copy)]
struct Loaded {
    field: Field,
    layout: Layout,
    mask: u128,
    xor: u128,
}

impl Loaded {
    fn number(&self, bytes: &[u8]) -> u128 {
        let append = |number: u128, byte: &u8| number << 8 | u128::from(*byte);
        match self.layout {
            Layout::Network(width) => bytes.iter().chain(std::iter::repeat(&0)).take(width).fold(0, append),
            Layout::Native if cfg!(target_endian = "little") => bytes.iter().rev().fold(0, append),
            Layout::Native => bytes.iter().fold(0, append),
        }
    }

    /// The condition that the register is in one of the ranges, whose values have `length` bytes.
    fn test(&self, length: usize, ranges: Vec<RangeInclusive<u128>>, inverted: bool) -> Option<Match> {
        if self.xor != 0 {
            return None;
        }
        let mask = self.mask & self.number(&vec![0xff; length]);
        Some(Match::Known { field: self.field, mask, ranges, inverted })
    }
}

/// What a register is known to hold.
enum Content {
    Field(Loaded),
    Constant(Vec<u8>),
}

fn load(key: Key) -> Option<Loaded> {
    let (field, layout) = match key {
        Key::Payload { base: libc::NFT_PAYLOAD_NETWORK_HEADER, offset, length } => match (offset, length) {
            (header::IPV4_PROTOCOL | header::IPV6_NEXT_HEADER, 1) => (Field::Protocol, Layout::Network(1)),
            (header::IPV4_SOURCE, ..=4) => (Field::Source, Layout::Network(4)),
            (header::IPV4_DESTINATION, ..=4) => (Field::Destination, Layout::Network(4)),
            // One byte at this offset may be IPv4's time to live.
            (header::IPV6_SOURCE, 2..=16) => (Field::Source, Layout::Network(16)),
            (header::IPV6_DESTINATION, ..=16) => (Field::Destination, Layout::Network(16)),
            _ => return None,
        },
        Key::Payload { base: libc::NFT_PAYLOAD_TRANSPORT_HEADER, offset, length } => match (offset, length) {
            (header::SOURCE_PORT, 2) => (Field::SourcePort, Layout::Network(2)),
            (header::DESTINATION_PORT, 2) => (Field::DestinationPort, Layout::Network(2)),
            (header::TCP_FLAGS, 1) => (Field::TcpFlags, Layout::Network(1)),
            _ => return None,
        },
        Key::Meta(libc::NFT_META_NFPROTO) => (Field::Family, Layout::Network(1)),
        Key::Meta(libc::NFT_META_L4PROTO) => (Field::Protocol, Layout::Network(1)),
        Key::Meta(libc::NFT_META_IIFNAME) => (Field::InName, Layout::Network(16)),
        Key::Meta(libc::NFT_META_OIFNAME) => (Field::OutName, Layout::Network(16)),
        Key::Meta(libc::NFT_META_IIF) => (Field::InIndex, Layout::Native),
        Key::Meta(libc::NFT_META_OIF) => (Field::OutIndex, Layout::Native),
        Key::Meta(libc::NFT_META_MARK) => (Field::Mark, Layout::Native),
        Key::Meta(libc::NFT_META_SKUID) => (Field::User, Layout::Native),
        Key::Conntrack(libc::NFT_CT_STATE) => {
            return Some(Loaded { field: Field::State, layout: Layout::Native, mask: 0xff, xor: 0 });
        }
        Key::Conntrack(libc::NFT_CT_STATUS) => (Field::Status, Layout::Native),
        Key::Conntrack(libc::NFT_CT_DIRECTION) => (Field::Direction, Layout::Network(1)),
        Key::Conntrack(libc::NFT_CT_MARK) => (Field::ConnectionMark, Layout::Native),
        Key::Fib { result: NFT_FIB_RESULT_ADDRTYPE, flags } if flags & NFTA_FIB_F_SADDR != 0 => {
            (Field::SourceType, Layout::Native)
        }
        Key::Fib { result: NFT_FIB_RESULT_ADDRTYPE, .. } => (Field::DestinationType, Layout::Native),
        Key::Fib { flags, .. } if flags & NFTA_FIB_F_SADDR != 0 => (Field::ReversePath, Layout::Native),
        _ => return None,
    };
    Some(Loaded { field, layout, mask: u128::MAX, xor: 0 })
}

/// A rule with a verdict map becomes one rule for each element. `elements` reads a set by its name.
pub fn parse_rule(
    expressions: impl Iterator<Item = Expression>,
    mut elements: impl FnMut(&str) -> Option<Vec<Element>>,
) -> Vec<NetfilterRule> {
    let mut registers = BTreeMap::new();
    let mut rule = NetfilterRule::default();
    let unknown = |what: &str| Match::Unknown(what.into());
    for expression in expressions {
        let loaded = |register| match registers.get(&register) {
            Some(Content::Field(loaded)) => Some(*loaded),
            _ => None,
        };
        match expression {
            Expression::Load { key, into } => put(&mut registers, into, load(key).map(Content::Field)),
            Expression::Immediate { value, into } => put(&mut registers, into, Some(Content::Constant(value))),
            Expression::Bitwise { from, into, mask, xor } => {
                let result = loaded(from).map(|old| {
                    let mask = old.number(&mask);
                    Loaded { mask: old.mask & mask, xor: (old.xor & mask) ^ old.number(&xor), ..old }
                });
                put(&mut registers, into, result.map(Content::Field));
            }
            Expression::Compare { from, operator, value } => {
                rule.matches
                    .push(loaded(from).and_then(|field| compare(field, operator, &value)).unwrap_or(unknown("cmp")));
            }
            Expression::Range { from, first, last, inverted } => {
                let test =
                    |field: Loaded| field.test(first.len(), vec![field.number(&first)..=field.number(&last)], inverted);
                rule.matches.push(loaded(from).and_then(test).unwrap_or(unknown("range")));
            }
            Expression::Lookup { set, from, into, inverted } => {
                let field = loaded(from);
                let entries = field.and_then(|field| entries(field, elements(&set)?));
                if into == Some(VERDICT_REGISTER) {
                    return expand_verdict_map(rule, field, entries);
                }
                let test = field.zip(entries).and_then(|(field, entries)| {
                    let length = entries.first().map_or(0, |(_, element)| element.key.len());
                    field.test(length, entries.into_iter().map(|(range, _)| range).collect(), inverted)
                });
                rule.matches.push(test.unwrap_or(unknown("lookup")));
                if let Some(into) = into {
                    put(&mut registers, into, None);
                }
            }
            Expression::Store { key, from } => {
                if let Some(action) = store(key, registers.get(&from)) {
                    rule.actions.push(action);
                }
            }
            Expression::Verdict(verdict) => {
                if let Some(action) = action_of(verdict) {
                    rule.actions.push(action);
                }
            }
            Expression::Nat { kind, address } => {
                let to = match address.and_then(|register| registers.get(&register)) {
                    Some(Content::Constant(bytes)) => netlink::ip(bytes).map(|ip| ip.to_string()).unwrap_or_default(),
                    _ => String::new(),
                };
                rule.actions.push(if kind == libc::NFT_NAT_SNAT { Action::SourceNat(to) } else { Action::Steer(to) });
            }
            Expression::XtablesMatch(name) if name == "comment" => {}
            Expression::XtablesMatch(name) => rule.matches.push(Match::Unknown(name)),
            Expression::XtablesTarget(name) => rule.actions.push(statement(name)),
            Expression::Other(name) => match name.as_str() {
                "counter" | "log" => {}
                "limit" | "quota" | "connlimit" | "objref" | "dynset" => rule.matches.push(Match::Unknown(name)),
                _ => {
                    // This expression may have loaded any register.
                    registers.clear();
                    rule.actions.push(statement(name));
                }
            },
        }
    }
    vec![rule]
}

fn put(registers: &mut BTreeMap<Register, Content>, register: Register, content: Option<Content>) {
    match content {
        Some(content) => registers.insert(register, content),
        None => registers.remove(&register),
    };
}

fn compare(field: Loaded, operator: i32, value: &[u8]) -> Option<Match> {
    let number = field.number(value);
    let (range, inverted) = match operator {
        libc::NFT_CMP_EQ => (number..=number, false),
        libc::NFT_CMP_NEQ => (number..=number, true),
        libc::NFT_CMP_LTE => (0..=number, false),
        libc::NFT_CMP_GT => (0..=number, true),
        libc::NFT_CMP_GTE => (number..=u128::MAX, false),
        libc::NFT_CMP_LT => (number..=u128::MAX, true),
        _ => return None,
    };
    field.test(value.len(), vec![range], inverted)
}

/// Pairs each element with the values that it stands for. Returns `None` if the keys are concatenations, of which
/// `field` is only the start.
fn entries(field: Loaded, mut elements: Vec<Element>) -> Option<Vec<(RangeInclusive<u128>, Element)>> {
    let width = match field.layout {
        Layout::Network(width) => width,
        Layout::Native => size_of::<u32>(),
    };
    if elements.iter().any(|element| element.key.len() != width) {
        return None;
    }
    // The interval of all values has no end, and so looks the same as the single value 0.
    if matches!(&elements[..], [only] if field.number(&only.key) == 0) {
        return None;
    }
    let has_intervals = elements.iter().any(|element| element.ends_interval);
    elements.sort_by_key(|element| (field.number(&element.key), !element.ends_interval));
    let keys: Vec<_> = elements.iter().map(|element| field.number(&element.key)).collect();
    let mut entries = Vec::new();
    for (index, element) in elements.into_iter().enumerate().filter(|(_, element)| !element.ends_interval) {
        let last = match keys.get(index + 1) {
            _ if !has_intervals => keys[index],
            Some(next) => next.saturating_sub(1),
            None => u128::MAX,
        };
        entries.push((keys[index]..=last, element));
    }
    Some(entries)
}

/// A map whose keys can't be judged leaves a rule that may do anything with the packet, which is to say accept it.
fn expand_verdict_map(
    rule: NetfilterRule,
    field: Option<Loaded>,
    entries: Option<Vec<(RangeInclusive<u128>, Element)>>,
) -> Vec<NetfilterRule> {
    let with = |condition: Option<Match>, action: Option<Action>| {
        let mut one = rule.clone();
        one.matches.push(condition.unwrap_or(Match::Unknown("vmap".into())));
        one.actions.extend(action);
        one
    };
    let Some((field, entries)) = field.zip(entries) else { return vec![with(None, Some(Action::Accept))] };
    let each = entries.into_iter().map(|(range, element)| {
        with(field.test(element.key.len(), vec![range], false), element.verdict.and_then(action_of))
    });
    each.collect()
}

fn action_of(verdict: Verdict) -> Option<Action> {
    match verdict {
        Verdict::Accept => Some(Action::Accept),
        Verdict::Drop => Some(Action::Drop),
        Verdict::Return => Some(Action::Return),
        Verdict::Jump(chain) => Some(Action::Jump(chain)),
        Verdict::Goto(chain) => Some(Action::Goto(chain)),
        Verdict::Continue => None,
    }
}

/// Only the two marks matter of all that a rule can set.
fn store(key: Key, content: Option<&Content>) -> Option<Action> {
    let field = load(key)?.field;
    if ![Field::Mark, Field::ConnectionMark].contains(&field) {
        return None;
    }
    Some(match content {
        Some(Content::Constant(bytes)) => {
            Action::SetMark { field, keep: 0, xor: u32::from_ne_bytes(*bytes.first_chunk()?) }
        }
        Some(Content::Field(old)) if old.field == field => {
            Action::SetMark { field, keep: old.mask as u32, xor: old.xor as u32 }
        }
        _ => Action::CopyMark { field, mask: u32::MAX },
    })
}

/// The action of an nftables statement or an iptables target with this name.
fn statement(name: String) -> Action {
    match name.as_str() {
        "reject" | "REJECT" => Action::Drop,
        "queue" | "NFQUEUE" => Action::Queue,
        "notrack" | "NOTRACK" => Action::NoTrack,
        "redir" | "tproxy" | "DNAT" | "REDIRECT" | "TPROXY" => Action::Steer(String::new()),
        "masq" | "SNAT" | "MASQUERADE" => Action::SourceNat(String::new()),
        _ => Action::Other(name),
    }
}
