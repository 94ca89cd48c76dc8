//! The values that both reading and writing use: tables, chains, hooks, verdicts and the keys of our sets.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use super::uapi::{NFTA_DATA_VERDICT, NFTA_VERDICT_CHAIN, NFTA_VERDICT_CODE};
use crate::model::{Family, Protocol, printable};
use crate::sys::netlink::message::{
    Attributes, Message, address_family, find, ip, network_u16, network_u32, octets, text,
};

pub(super) const SUBSYSTEM: u16 = libc::NFNL_SUBSYS_NFTABLES as u16;
/// The size of a register. Each part of a concatenated key is padded to a multiple of it.
pub(super) const REGISTER_SIZE: usize = libc::NFT_REG32_SIZE as usize;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Table {
    /// The family of an `ip` or `ip6` table, or `None` for an `inet` table, which sees both.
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

    /// Starts a message for this table's family. `kind` is an `NFT_MSG_` number.
    pub(super) fn message(&self, kind: i32, flags: u16) -> Message {
        Message::netfilter(SUBSYSTEM, kind as u16, flags, self.family.map_or(libc::NFPROTO_INET as u8, address_family))
    }
}

/// Names the table as `nft` does: `ip kube-splice`.
impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.family_keyword(), printable(&self.name))
    }
}

/// A chain that the kernel has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chain {
    pub table: Table,
    pub name: String,
    /// Where the kernel calls the chain, or `None` if only jumps lead to it.
    pub base: Option<Base>,
}

impl Chain {
    pub fn filters_input(&self) -> bool {
        self.base.is_some_and(|base| base.hook == Hook::Input && !base.is_nat)
    }
}

/// Netfilter's hooks. Their order gives them the kernel's `NF_INET_` numbers.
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

    /// The name of the hook's built-in chain in iptables.
    pub fn chain(self) -> &'static str {
        match self {
            Self::Prerouting => "PREROUTING",
            Self::Input => "INPUT",
            Self::Forward => "FORWARD",
            Self::Output => "OUTPUT",
            Self::Postrouting => "POSTROUTING",
        }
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

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Accept,
    Drop,
    Return,
    Jump(String),
    Goto(String),
    /// Evaluation goes on with the next rule. Verdicts that only the kernel gives are read as this too.
    Continue,
}

impl Verdict {
    /// Reads a nested `NFTA_DATA` attribute, which holds either a verdict or a value.
    pub(super) fn parse(data: &[u8]) -> Option<Self> {
        let part = |kind| find(data, 0, &[NFTA_DATA_VERDICT, kind]);
        Some(match network_u32(part(NFTA_VERDICT_CODE)?)?.cast_signed() {
            libc::NF_ACCEPT => Self::Accept,
            libc::NF_DROP => Self::Drop,
            libc::NFT_RETURN => Self::Return,
            libc::NFT_JUMP => Self::Jump(text(part(NFTA_VERDICT_CHAIN)?)),
            libc::NFT_GOTO => Self::Goto(text(part(NFTA_VERDICT_CHAIN)?)),
            _ => Self::Continue,
        })
    }

    pub(super) fn encode(&self) -> Attributes {
        let code = |code| Attributes::new().with_i32(NFTA_VERDICT_CODE, code);
        let verdict = match self {
            Self::Accept => code(libc::NF_ACCEPT),
            Self::Drop => code(libc::NF_DROP),
            Self::Return => code(libc::NFT_RETURN),
            Self::Jump(chain) => code(libc::NFT_JUMP).with_text(NFTA_VERDICT_CHAIN, chain),
            Self::Goto(chain) => code(libc::NFT_GOTO).with_text(NFTA_VERDICT_CHAIN, chain),
            Self::Continue => code(libc::NFT_CONTINUE),
        };
        Attributes::new().with_nested(NFTA_DATA_VERDICT, &verdict)
    }
}

/// The key of an element in one of our named sets: `10.96.0.10 . tcp . 80`, or `tcp . 30080` without an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination {
    pub address: Option<IpAddr>,
    pub protocol: Protocol,
    pub port: u16,
}

impl Destination {
    pub fn parse(key: &[u8]) -> Option<Self> {
        let (rest, port) = key.split_last_chunk::<REGISTER_SIZE>()?;
        let (address, protocol) = rest.split_last_chunk::<REGISTER_SIZE>()?;
        Some(Self { address: ip(address), protocol: Protocol::from_number(protocol[0])?, port: network_u16(port)? })
    }

    fn encode(self) -> Vec<u8> {
        let mut key = self.address.map(octets).unwrap_or_default();
        for part in [&[self.protocol.number()][..], &self.port.to_be_bytes()] {
            key.extend(part);
            key.resize(key.len().next_multiple_of(REGISTER_SIZE), 0);
        }
        key
    }
}

/// A destination, and in some sets before it the client's address, or its address and port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ElementKey {
    pub client: Option<IpAddr>,
    pub client_port: Option<u16>,
    pub destination: Destination,
}

impl From<Destination> for ElementKey {
    fn from(destination: Destination) -> Self {
        Self { client: None, client_port: None, destination }
    }
}

impl ElementKey {
    /// Reads a key that begins with the client's address.
    pub fn parse_with_client(key: &[u8], family: Family) -> Option<Self> {
        let (client, rest) = key.split_at_checked(octets(family.unspecified()).len())?;
        Some(Self { client: ip(client), client_port: None, destination: Destination::parse(rest)? })
    }

    /// Reads a key that begins with the client's address and port.
    pub fn parse_with_client_port(key: &[u8], family: Family) -> Option<Self> {
        let (client, rest) = key.split_at_checked(octets(family.unspecified()).len())?;
        let (port, rest) = rest.split_at_checked(REGISTER_SIZE)?;
        Some(Self { client: ip(client), client_port: network_u16(port), destination: Destination::parse(rest)? })
    }

    pub(super) fn encode(self) -> Vec<u8> {
        let mut key = self.client.map(octets).unwrap_or_default();
        if let Some(port) = self.client_port {
            key.extend(port.to_be_bytes());
            key.resize(key.len().next_multiple_of(REGISTER_SIZE), 0);
        }
        key.extend(self.destination.encode());
        key
    }
}

/// `timeout 10m expires 4m`
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lifetime {
    pub timeout: Duration,
    /// To the kernel, zero means the whole timeout.
    pub remaining: Duration,
}
