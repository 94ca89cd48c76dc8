//! A packet of which only some things are known, and what a rule's conditions make of it.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use crate::intercept::ruleset::{Field, Match, address_value, name_value, state, tcp_flag};
use crate::model::{Family, Protocol};
use crate::sys::netlink::conntrack::{IPS_DST_NAT, IPS_SEEN_REPLY};

const FIELD_COUNT: usize = Field::User as usize + 1;
/// This stands for any port that the kernel gives a client.
const EPHEMERAL_PORT: u128 = 45_678;
/// A match of iptables lists at most this many ranges, in any order. A longer list is a set of nftables, which is
/// sorted.
const MAX_UNSORTED_RANGES: usize = 15;

/// Whether a packet meets some conditions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Met {
    No,
    Maybe,
    Yes,
}

/// A number of which the bits in `known` are known. The others are 0 in `value`.
#[derive(Clone, Copy, Debug, Default)]
struct Bits {
    value: u128,
    known: u128,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Interface {
    pub index: u32,
    pub name: String,
}

/// One end of a connection.
#[derive(Clone, Copy, Debug)]
pub struct End {
    pub ip: Option<IpAddr>,
    pub is_local: bool,
}

/// What is known of each [`Field`] of a packet.
#[derive(Clone, Debug)]
pub struct Packet([Bits; FIELD_COUNT]);

impl Packet {
    /// Makes the first packet of a connection or flow.
    pub fn first(family: Family, protocol: Protocol, from: End, to: End, port: u16) -> Self {
        let mut packet = Self([Bits::default(); FIELD_COUNT]);
        packet.set(Field::Family, family.pick(libc::NFPROTO_IPV4, libc::NFPROTO_IPV6) as u128);
        packet.set(Field::Protocol, protocol.number().into());
        packet.set_end(Field::Source, Field::SourceType, from);
        packet.set_end(Field::Destination, Field::DestinationType, to);
        packet.set(Field::SourcePort, EPHEMERAL_PORT);
        packet.set(Field::DestinationPort, port.into());
        packet.set(Field::TcpFlags, tcp_flag::SYN);
        packet.set(Field::State, state::NEW);
        packet.set(Field::ReversePath, 1);
        for field in [Field::Mark, Field::ConnectionMark, Field::Status, Field::Direction] {
            packet.set(field, 0);
        }
        packet
    }

    pub fn set(&mut self, field: Field, value: u128) {
        self.0[field as usize] = Bits { value, known: u128::MAX };
    }

    pub fn forget(&mut self, field: Field) {
        self.0[field as usize] = Bits::default();
    }

    /// Returns `None` unless all bits of the field are known.
    pub fn get(&self, field: Field) -> Option<u128> {
        let bits = self.0[field as usize];
        (bits.known == u128::MAX).then_some(bits.value)
    }

    fn add_flags(&mut self, field: Field, flags: u128) {
        self.0[field as usize].value |= flags;
    }

    fn set_end(&mut self, address: Field, kind: Field, end: End) {
        match end.ip {
            Some(ip) => self.set(address, address_value(ip)),
            None => self.forget(address),
        }
        self.set(kind, if end.is_local { libc::RTN_LOCAL } else { libc::RTN_UNICAST }.into());
    }

    pub fn arrives_on(&mut self, interface: Option<&Interface>) {
        self.set_interface(Field::InIndex, Field::InName, interface);
    }

    pub fn leaves_by(&mut self, interface: Option<&Interface>) {
        self.set_interface(Field::OutIndex, Field::OutName, interface);
    }

    fn set_interface(&mut self, index: Field, name: Field, interface: Option<&Interface>) {
        match interface {
            Some(interface) => {
                self.set(index, interface.index.into());
                self.set(name, name_value(interface.name.as_bytes()));
            }
            None => {
                self.forget(index);
                self.forget(name);
            }
        }
    }

    /// Does to the packet what DNAT to one of the node's addresses does.
    pub fn redirect(&mut self, ip: Option<IpAddr>, port: u16) {
        self.translate(End { ip, is_local: true }, port);
    }

    /// Does to the packet what DNAT does.
    pub fn translate(&mut self, to: End, port: u16) {
        self.set_end(Field::Destination, Field::DestinationType, to);
        self.set(Field::DestinationPort, port.into());
        self.add_flags(Field::State, state::DNAT);
        self.add_flags(Field::Status, IPS_DST_NAT.into());
    }

    /// Gives the packet the address that it has on one side of source NAT: its source, or a reply's destination.
    pub fn set_translated_end(&mut self, end: End) {
        if self.get(Field::Direction) == Some(0) {
            self.set_end(Field::Source, Field::SourceType, end);
        } else {
            self.set_end(Field::Destination, Field::DestinationType, end);
        }
        self.add_flags(Field::State, state::SNAT);
    }

    pub fn is_redirected(&self) -> bool {
        self.0[Field::Status as usize].value & u128::from(IPS_DST_NAT) != 0
    }

    /// Turns the packet into the first reply.
    pub fn reverse(&mut self) {
        for (one, other) in [
            (Field::Source, Field::Destination),
            (Field::SourcePort, Field::DestinationPort),
            (Field::SourceType, Field::DestinationType),
        ] {
            self.0.swap(one as usize, other as usize);
        }
        self.0[Field::State as usize].value ^= state::NEW | state::ESTABLISHED;
        self.add_flags(Field::Status, IPS_SEEN_REPLY.into());
        self.add_flags(Field::TcpFlags, tcp_flag::ACK);
        self.set(Field::Direction, 1);
        self.set(Field::Mark, 0);
    }

    /// Sets a mark to `(field & keep) ^ xor`. If the rule may not apply, the bits that it would change become unknown.
    pub fn set_mark(&mut self, field: Field, keep: u32, xor: u32, is_certain: bool) {
        let old = self.0[field as usize];
        let keep = u128::from(keep) | !u128::from(u32::MAX);
        let new = Bits { value: (old.value & keep) ^ u128::from(xor), known: old.known | !keep };
        self.replace(field, new, is_certain);
    }

    /// Copies the bits of `mask` to one of the two marks from the other.
    pub fn copy_mark(&mut self, field: Field, mask: u32, is_certain: bool) {
        let other = if field == Field::Mark { Field::ConnectionMark } else { Field::Mark };
        let old = self.0[field as usize];
        let from = self.0[other as usize];
        let mask = u128::from(mask);
        let new = Bits { value: old.value & !mask | from.value & mask, known: old.known & !mask | from.known & mask };
        self.replace(field, new, is_certain);
    }

    fn replace(&mut self, field: Field, new: Bits, is_certain: bool) {
        let old = self.0[field as usize];
        let known = if is_certain { new.known } else { new.known & old.known & !(new.value ^ old.value) };
        self.0[field as usize] = Bits { value: new.value & known, known };
    }

    pub fn meets(&self, conditions: &[Match]) -> Met {
        let mut met = Met::Yes;
        for condition in conditions {
            met = met.min(self.meets_one(condition));
            if met == Met::No {
                break;
            }
        }
        met
    }

    fn meets_one(&self, condition: &Match) -> Met {
        let Match::Known { field, mask, ranges, inverted } = condition else { return Met::Maybe };
        let bits = self.0[*field as usize];
        let is_within = if mask & !bits.known == 0 {
            any_range_contains(ranges, bits.value & mask)
        } else {
            // With some bits unknown, all that can be shown is that the known ones rule every value out.
            let differs = |value: &u128| (value ^ bits.value) & mask & bits.known != 0;
            if !ranges.iter().all(|range| range.start() == range.end() && differs(range.start())) {
                return Met::Maybe;
            }
            false
        };
        if is_within != *inverted { Met::Yes } else { Met::No }
    }
}

fn any_range_contains(ranges: &[RangeInclusive<u128>], value: u128) -> bool {
    if ranges.len() <= MAX_UNSORTED_RANGES {
        return ranges.iter().any(|range| range.contains(&value));
    }
    let index = ranges.partition_point(|range| *range.end() < value);
    ranges.get(index).is_some_and(|range| range.contains(&value))
}
