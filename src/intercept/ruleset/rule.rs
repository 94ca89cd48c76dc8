//! One netfilter rule: its conditions, and what it does to a packet that meets them.

use std::net::IpAddr;
use std::ops::RangeInclusive;

/// Something about a packet that a rule can test. Each is a number, as the kernel has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Field {
    /// The family is `NFPROTO_IPV4` or `NFPROTO_IPV6`.
    Family,
    Protocol,
    Source,
    Destination,
    SourcePort,
    DestinationPort,
    /// The flags are bits of [`tcp_flag`].
    TcpFlags,
    /// The name of the input interface is a [`name_value`], like that of the output interface.
    InName,
    OutName,
    InIndex,
    OutIndex,
    Mark,
    ConnectionMark,
    /// The conntrack state has bits of [`state`].
    State,
    /// The conntrack status has the kernel's `IPS_` bits.
    Status,
    /// The direction is 0 for a connection's original direction and 1 for its replies.
    Direction,
    /// The type of either address is `RTN_LOCAL` or `RTN_UNICAST`.
    SourceType,
    DestinationType,
    /// The value is 1 if the packet passes the reverse-path check.
    ReversePath,
    /// The user is the owner of the sending socket.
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

/// The bits of [`Field::TcpFlags`], as in the TCP header.
pub mod tcp_flag {
    pub const FIN: u128 = 0x01;
    pub const SYN: u128 = 0x02;
    pub const RST: u128 = 0x04;
    pub const PSH: u128 = 0x08;
    pub const ACK: u128 = 0x10;
    pub const URG: u128 = 0x20;
}

/// Turns an address into the number that a [`Match`] compares.
pub fn address_value(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => ip.to_bits().into(),
        IpAddr::V6(ip) => ip.to_bits(),
    }
}

/// Turns an interface's name, padded with zeros to the kernel's 16 bytes, into the number that a [`Match`] compares.
pub fn name_value(name: &[u8]) -> u128 {
    u128::from_be_bytes(std::array::from_fn(|index| name.get(index).copied().unwrap_or(0)))
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Match {
    /// The condition holds if `field & mask` is in one of the ranges, or with `inverted` in none.
    Known { field: Field, mask: u128, ranges: Vec<RangeInclusive<u128>>, inverted: bool },
    /// The condition can't be judged. The text is iptables' own for it, or the kernel's name for its extension or
    /// expression, so that two such conditions can be compared.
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
    /// The packet is dropped or rejected.
    Drop,
    Return,
    Jump(String),
    Goto(String),
    /// The verdict is left to a program (`NFQUEUE`).
    Queue,
    NoTrack,
    /// The rule does DNAT, REDIRECT or TPROXY. The text is the new destination in the rule's words, or empty.
    Steer(String),
    /// The rule does SNAT or MASQUERADE. The text is the new source in the rule's words, or empty.
    SourceNat(String),
    /// The packet mark or the conntrack mark becomes `(field & keep) ^ xor`.
    SetMark {
        field: Field,
        keep: u32,
        xor: u32,
    },
    /// The bits of `mask` are copied to one of the two marks from the other.
    CopyMark {
        field: Field,
        mask: u32,
    },
    /// The action has no bearing on the packet's path, as far as we can tell.
    Other(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NetfilterRule {
    pub matches: Vec<Match>,
    pub actions: Vec<Action>,
}

impl NetfilterRule {
    /// Returns the chain that the rule jumps or goes to.
    pub fn target(&self) -> Option<&str> {
        self.actions.iter().find_map(|action| match action {
            Action::Jump(chain) | Action::Goto(chain) => Some(chain.as_str()),
            _ => None,
        })
    }
}
