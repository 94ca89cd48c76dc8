//! Reads and deletes in nf_tables. Rules are written through the `nft` program, but it is slow to poll, and its
//! versions crash on listing each other's rules.

mod expression;

use std::io;

pub use expression::{Expression, Key, Register, Verdict};

use super::{ACK, DUMP, Message, Netlink, address_family, attributes, find, network_u32, text};
use crate::model::Family;

const SUBSYSTEM: u16 = 10;
const GET_TABLE: u16 = 1;
const DELETE_TABLE: u16 = 2;
const GET_CHAIN: u16 = 4;
const DELETE_CHAIN: u16 = 5;
const GET_RULE: u16 = 7;
const DELETE_RULE: u16 = 8;
const GET_ELEMENTS: u16 = 13;
const GET_GENERATION: u16 = 16;
const HEADER: usize = 4;
const INET: u8 = 1;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Table {
    /// `None` is `inet`.
    pub family: Option<Family>,
    pub name: String,
}

impl Table {
    pub fn new(family: Family, name: &str) -> Self {
        Self { family: Some(family), name: name.into() }
    }

    pub fn family_keyword(&self) -> &'static str {
        self.family.map_or("inet", Family::keyword)
    }

    fn request(&self, kind: u16, flags: u16) -> Message {
        Message::netfilter(SUBSYSTEM, kind, flags, self.family.map_or(INET, address_family)).with_text(1, &self.name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chain {
    pub table: Table,
    pub name: String,
    /// `None` for a chain that only jumps lead to.
    pub base: Option<Base>,
}

impl Chain {
    pub fn filters_input(&self) -> bool {
        self.base.is_some_and(|base| base.hook == Hook::Input && !base.is_nat)
    }
}

/// Netfilter's hooks, in the kernel's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hook {
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
}

impl Hook {
    pub const ALL: [Self; 5] = [Self::Prerouting, Self::Input, Self::Forward, Self::Output, Self::Postrouting];

    /// The name of its built-in chain in iptables.
    pub fn chain(self) -> &'static str {
        ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"][self as usize]
    }
}

/// Where the kernel calls a base chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Base {
    pub hook: Hook,
    pub priority: i32,
    pub is_nat: bool,
    pub drops_by_default: bool,
}

#[derive(Clone, Debug)]
pub struct Rule {
    pub chain: String,
    pub handle: u64,
    pub comment: String,
    encoded: Vec<u8>,
}

impl Rule {
    pub fn expressions(&self) -> impl Iterator<Item = Expression> {
        attributes(&self.encoded).map(|(_, expression)| Expression::parse(expression))
    }

    /// The chain that it jumps to, if it has no condition.
    pub fn always_jumps_to(&self) -> Option<String> {
        match self.expressions().find(|expression| *expression != Expression::Other("counter".into()))? {
            Expression::Verdict(Verdict::Jump(chain)) => Some(chain),
            _ => None,
        }
    }

    pub fn jumps_to(&self, chain: &str) -> bool {
        self.expressions().any(|expression| matches!(expression, Expression::Verdict(Verdict::Jump(to)) if to == chain))
    }

    /// What the rule does, for comparing two readings of it. Counters are left out, as they change.
    pub fn content(&self) -> Vec<u8> {
        let expressions = attributes(&self.encoded).map(|(_, expression)| expression);
        expressions.filter(|encoded| expression::name_of(encoded) != "counter").flatten().copied().collect()
    }
}

/// Each part of a concatenated key is padded to four bytes.
#[derive(Clone, Debug)]
pub struct Element {
    pub key: Vec<u8>,
    /// Empty unless the set is a map of values.
    pub value: Vec<u8>,
    pub verdict: Option<Verdict>,
    /// In a set of intervals, this key is the first after one.
    pub ends_interval: bool,
}

/// Goes up by one with every transaction on any table.
pub fn generation(netlink: &mut Netlink) -> io::Result<u32> {
    let mut generation = None;
    netlink.ask(Message::netfilter(SUBSYSTEM, GET_GENERATION, ACK, 0), |body| {
        generation = find(body, HEADER, &[1]).and_then(network_u32);
    })?;
    generation.ok_or_else(|| io::ErrorKind::InvalidData.into())
}

/// `None` if there is no such table; else whether it is in force, which a dormant one is not.
pub fn is_active(netlink: &mut Netlink, table: &Table) -> io::Result<Option<bool>> {
    let mut active = None;
    let flags = |body: &[u8]| find(body, HEADER, &[2]).and_then(network_u32).unwrap_or(0);
    match netlink.ask(table.request(GET_TABLE, ACK), |body| active = Some(flags(body) & 1 == 0)) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(active),
    }
}

/// Those of every `ip`, `ip6` and `inet` table.
pub fn chains(netlink: &mut Netlink) -> io::Result<Vec<Chain>> {
    const NFTA_CHAIN_TABLE: u16 = 1;
    const NFTA_CHAIN_NAME: u16 = 3;
    const NFTA_CHAIN_HOOK: u16 = 4;
    const NFTA_CHAIN_POLICY: u16 = 5;
    const NFTA_CHAIN_TYPE: u16 = 7;
    const NFTA_HOOK_HOOKNUM: u16 = 1;
    const NFTA_HOOK_PRIORITY: u16 = 2;
    let base = |body: &[u8]| {
        let number = |path: &[u16]| find(body, HEADER, path).and_then(network_u32);
        Some(Base {
            hook: *Hook::ALL.get(number(&[NFTA_CHAIN_HOOK, NFTA_HOOK_HOOKNUM])? as usize)?,
            priority: number(&[NFTA_CHAIN_HOOK, NFTA_HOOK_PRIORITY])?.cast_signed(),
            is_nat: text(find(body, HEADER, &[NFTA_CHAIN_TYPE])?) == "nat",
            drops_by_default: number(&[NFTA_CHAIN_POLICY]) == Some(libc::NF_DROP as u32),
        })
    };
    netlink.dump(&Message::netfilter(SUBSYSTEM, GET_CHAIN, DUMP, 0), |body| {
        let family = match *body.first()? {
            INET => None,
            other => Some(Family::ALL.into_iter().find(|family| address_family(*family) == other)?),
        };
        Some(Chain {
            table: Table { family, name: text(find(body, HEADER, &[NFTA_CHAIN_TABLE])?) },
            name: text(find(body, HEADER, &[NFTA_CHAIN_NAME])?),
            base: base(body),
        })
    })
}

/// The rules of one chain, or of the whole table, in order.
pub fn rules(netlink: &mut Netlink, table: &Table, chain: Option<&str>) -> io::Result<Vec<Rule>> {
    const NFTA_RULE_CHAIN: u16 = 2;
    const NFTA_RULE_HANDLE: u16 = 3;
    const NFTA_RULE_EXPRESSIONS: u16 = 4;
    const NFTA_RULE_USERDATA: u16 = 7;
    let mut request = table.request(GET_RULE, DUMP);
    if let Some(chain) = chain {
        request = request.with_text(NFTA_RULE_CHAIN, chain);
    }
    netlink.dump(&request, |body| {
        // User data is a list of type, length and value; type 0 is the comment, which `nft` writes first.
        let user_data = find(body, HEADER, &[NFTA_RULE_USERDATA]).filter(|data| data.first() == Some(&0));
        Some(Rule {
            chain: text(find(body, HEADER, &[NFTA_RULE_CHAIN])?),
            handle: u64::from_be_bytes(*find(body, HEADER, &[NFTA_RULE_HANDLE])?.first_chunk()?),
            comment: user_data.and_then(|data| data.get(2..)).map(text).unwrap_or_default(),
            encoded: find(body, HEADER, &[NFTA_RULE_EXPRESSIONS]).unwrap_or_default().to_vec(),
        })
    })
}

pub fn elements(netlink: &mut Netlink, table: &Table, set: &str) -> io::Result<Vec<Element>> {
    const NFTA_SET_ELEM_LIST_SET: u16 = 2;
    const NFTA_SET_ELEM_LIST_ELEMENTS: u16 = 3;
    const NFTA_SET_ELEM_KEY: u16 = 1;
    const NFTA_SET_ELEM_DATA: u16 = 2;
    const NFTA_SET_ELEM_FLAGS: u16 = 3;
    let parse = |(_, element): (u16, &[u8])| {
        let bytes = |kind| find(element, 0, &[kind, expression::NFTA_DATA_VALUE]).unwrap_or_default().to_vec();
        let flags = find(element, 0, &[NFTA_SET_ELEM_FLAGS]).and_then(network_u32).unwrap_or(0);
        Element {
            key: bytes(NFTA_SET_ELEM_KEY),
            value: bytes(NFTA_SET_ELEM_DATA),
            verdict: find(element, 0, &[NFTA_SET_ELEM_DATA]).and_then(Verdict::parse),
            ends_interval: flags.cast_signed() & libc::NFT_SET_ELEM_INTERVAL_END != 0,
        }
    };
    netlink.dump(&table.request(GET_ELEMENTS, DUMP).with_text(NFTA_SET_ELEM_LIST_SET, set), |body| {
        attributes(find(body, HEADER, &[NFTA_SET_ELEM_LIST_ELEMENTS]).unwrap_or_default())
            .map(parse)
            .collect::<Vec<_>>()
    })
}

pub fn delete_table(netlink: &mut Netlink, table: &Table) -> io::Result<()> {
    transact(netlink, table.request(DELETE_TABLE, ACK))
}

pub fn delete_chain(netlink: &mut Netlink, chain: &Chain) -> io::Result<()> {
    transact(netlink, chain.table.request(DELETE_RULE, ACK).with_text(2, &chain.name))?;
    transact(netlink, chain.table.request(DELETE_CHAIN, ACK).with_text(3, &chain.name))
}

pub fn delete_rule(netlink: &mut Netlink, table: &Table, rule: &Rule) -> io::Result<()> {
    transact(netlink, table.request(DELETE_RULE, ACK).with_text(2, &rule.chain).with(3, &rule.handle.to_be_bytes()))
}

fn transact(netlink: &mut Netlink, change: Message) -> io::Result<()> {
    let [begin, end] = [libc::NFNL_MSG_BATCH_BEGIN, libc::NFNL_MSG_BATCH_END]
        .map(|kind| Message::new(kind as u16, 0, &[0, 0, 0, SUBSYSTEM as u8]));
    netlink.ask_all([begin, change, end], |_| {})
}
