//! Reads and deletes in nf_tables. Rules are written through the `nft` program, but it is slow to poll, and its
//! versions crash on listing each other's rules.

use std::io;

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
        self.family.map_or("inet", |family| family.pick("ip", "ip6"))
    }

    fn request(&self, kind: u16, flags: u16) -> Message {
        Message::netfilter(SUBSYSTEM, kind, flags, self.family.map_or(INET, address_family)).with_text(1, &self.name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Chain {
    pub table: Table,
    pub name: String,
    pub filters_input: bool,
    pub drops_by_default: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub chain: String,
    pub handle: u64,
    pub comment: String,
    pub jumps_to: Option<String>,
    /// It drops or rejects what it matches.
    pub blocks: bool,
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
    let parse = |body: &[u8]| {
        let number = |path: &[u16]| find(body, HEADER, path).and_then(network_u32);
        let family = match *body.first()? {
            INET => None,
            other => Some(Family::ALL.into_iter().find(|family| address_family(*family) == other)?),
        };
        let is_filter = find(body, HEADER, &[7]).is_some_and(|kind| text(kind) == "filter");
        Some(Chain {
            table: Table { family, name: text(find(body, HEADER, &[1])?) },
            name: text(find(body, HEADER, &[3])?),
            filters_input: is_filter && number(&[4, 1]) == Some(libc::NF_INET_LOCAL_IN as u32),
            drops_by_default: number(&[5]) == Some(libc::NF_DROP as u32),
        })
    };
    let mut found = Vec::new();
    netlink.ask(Message::netfilter(SUBSYSTEM, GET_CHAIN, DUMP, 0), |body| found.extend(parse(body)))?;
    Ok(found)
}

/// The rules of one chain, or of the whole table, in order.
pub fn rules(netlink: &mut Netlink, table: &Table, chain: Option<&str>) -> io::Result<Vec<Rule>> {
    let parse = |body: &[u8]| {
        // User data is a list of type, length and value; type 0 is the comment, which `nft` writes first.
        let comment = find(body, HEADER, &[7]).filter(|data| data.first() == Some(&0)).and_then(|data| data.get(2..));
        let named = |kind: &'static str| {
            let expressions = attributes(find(body, HEADER, &[4]).unwrap_or_default()).map(|(_, found)| found);
            expressions.filter(move |expression| find(expression, 0, &[1]).is_some_and(|name| text(name) == kind))
        };
        let verdict = |part| named("immediate").find_map(|immediate| find(immediate, 0, &[2, 2, 2, part]));
        Some(Rule {
            jumps_to: verdict(2).map(text),
            // iptables-nft rejects through the legacy target.
            blocks: verdict(1).and_then(network_u32) == Some(libc::NF_DROP as u32)
                || named("reject").next().is_some()
                || named("target").any(|target| find(target, 0, &[2, 1]).is_some_and(|name| text(name) == "REJECT")),
            chain: text(find(body, HEADER, &[2])?),
            handle: u64::from_be_bytes(*find(body, HEADER, &[3])?.first_chunk()?),
            comment: comment.map(text).unwrap_or_default(),
        })
    };
    let request = chain.into_iter().fold(table.request(GET_RULE, DUMP), |request, chain| request.with_text(2, chain));
    let mut found = Vec::new();
    netlink.ask(request, |body| found.extend(parse(body)))?;
    Ok(found)
}

/// Gives `each` the key and the value of every element. Each part of a concatenation is padded to four bytes.
pub fn elements(netlink: &mut Netlink, table: &Table, set: &str, mut each: impl FnMut(&[u8], &[u8])) -> io::Result<()> {
    netlink.ask(table.request(GET_ELEMENTS, DUMP).with_text(2, set), |body| {
        for (_, element) in attributes(find(body, HEADER, &[3]).unwrap_or_default()) {
            each(find(element, 0, &[1, 1]).unwrap_or_default(), find(element, 0, &[2, 1]).unwrap_or_default());
        }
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
