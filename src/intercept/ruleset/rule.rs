//! One netfilter rule: its conditions, and what it does to a packet that meets them.

use std::net::IpAddr;
use std::ops::RangeInclusive;

/// Something about a packet that a rule can test. Each is a number, as the kernel has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Field {
    /// `NFPROTO_IPV4` or `NFPROTO_IPV6`.
    Family,
    Protocol,
    Source,
    Destination,
    SourcePort,
    DestinationPort,
    TcpFlags,
    InName,
    OutName,
    InIndex,
    OutIndex,
    Mark,
    ConnectionMark,
    /// Bits of [`state`].
    State,
    /// Conntrack's `IPS_` bits.
    Status,
    /// 0 for a connection's original direction and 1 for its replies.
    Direction,
    /// `RTN_LOCAL` or `RTN_UNICAST`.
    SourceType,
    DestinationType,
    /// 1 if the packet passes the reverse-path check.
    ReversePath,
    /// The owner of the sending socket.
    User,
}

/// The bits of [`Field::State`]. The last two are iptables' additions.
pub mod state {
    pub const INVALID: u128 = 0x1;
    pub const ESTABLISHED: u128 = 0x2;
    pub const RELATED: u128 = 0x4;
    pub const NEW: u128 = 0x8;
    pub const UNTRACKED: u128 = 0x40;
    pub const SNAT: u128 = 0x100;
    pub const DNAT: u128 = 0x200;
}

pub fn address_value(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => ip.to_bits().into(),
        IpAddr::V6(ip) => ip.to_bits(),
    }
}

/// An interface's name, padded with zeros to the kernel's 16 bytes.
pub fn name_value(name: &[u8]) -> u128 {
    u128::from_be_bytes(std::array::from_fn(|index| name.get(index).copied().unwrap_or(0)))
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Match {
    /// Holds if `field & mask` is in one of the ranges, or with `inverted` in none.
    Known { field: Field, mask: u128, ranges: Vec<RangeInclusive<u128>>, inverted: bool },
    /// With the rule's own words for it.
    Unknown(String),
}

impl Match {
    pub fn equals(field: Field, mask: u128, value: u128, inverted: bool) -> Self {
        Self::Known { field, mask, ranges: vec![value..=value], inverted }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Accept,
    /// Drops or rejects.
    Drop,
    Return,
    Jump(String),
    Goto(String),
    /// Leaves the verdict to a program.
    Queue,
    NoTrack,
    /// DNAT, REDIRECT or TPROXY, with the new destination if the rule spells one out.
    Steer(String),
    /// SNAT or MASQUERADE, likewise.
    SourceNat(String),
    /// `field = (field & keep) ^ xor`, for one of the two marks.
    SetMark {
        field: Field,
        keep: u32,
        xor: u32,
    },
    /// Copies the bits of `mask` from the other mark.
    CopyMark {
        field: Field,
        mask: u32,
    },
    /// Has no bearing on the packet's path, as far as we can tell.
    Other(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    pub matches: Vec<Match>,
    pub actions: Vec<Action>,
}

impl Rule {
    /// The chain that it jumps or goes to.
    pub fn target(&self) -> Option<&str> {
        self.actions.iter().find_map(|action| match action {
            Action::Jump(chain) | Action::Goto(chain) => Some(chain.as_str()),
            _ => None,
        })
    }
}
