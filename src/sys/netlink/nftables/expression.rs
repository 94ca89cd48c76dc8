//! Parses the expressions that the kernel lists for a rule: small steps that load a register, test it or act.
//!
//! `nft --debug=netlink` prints a rule in this form.

use super::objects::Verdict;
use super::uapi::*;
use crate::sys::netlink::message::{find, network_u32, text};

pub type Register = u32;

/// A part of a packet, or something that the kernel knows about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    /// Bytes of the header that `base` names with an `NFT_PAYLOAD_` number.
    Payload { base: i32, offset: u32, length: u32 },
    /// The metadata that an `NFT_META_` key names.
    Meta(i32),
    /// The part of the conntrack entry that an `NFT_CT_` key names.
    Conntrack(i32),
    /// The result of a route lookup, given by an `NFT_FIB_RESULT_` number and `NFTA_FIB_F_` flags.
    Fib { result: u32, flags: u32 },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Expression {
    Load {
        key: Key,
        into: Register,
    },
    Store {
        key: Key,
        from: Register,
    },
    Immediate {
        value: Vec<u8>,
        into: Register,
    },
    /// `into = (from & mask) ^ xor`
    Bitwise {
        from: Register,
        into: Register,
        mask: Vec<u8>,
        xor: Vec<u8>,
    },
    /// `operator` is an `NFT_CMP_` number.
    Compare {
        from: Register,
        operator: i32,
        value: Vec<u8>,
    },
    Range {
        from: Register,
        first: Vec<u8>,
        last: Vec<u8>,
        inverted: bool,
    },
    /// A lookup in a set has no `into`, and one in a verdict map has `NFT_REG_VERDICT`.
    Lookup {
        set: String,
        from: Register,
        into: Option<Register>,
        inverted: bool,
    },
    Verdict(Verdict),
    /// `kind` is `NFT_NAT_SNAT` or `NFT_NAT_DNAT`.
    Nat {
        kind: i32,
        address: Option<Register>,
    },
    /// A match that iptables-nft has written, by the name of its module.
    XtablesMatch(String),
    /// A target that iptables-nft has written, by the name of its module.
    XtablesTarget(String),
    /// Any other expression, by its name: `counter`, `reject`, `masq` and so on.
    Other(String),
}

pub(super) fn name_of(encoded: &[u8]) -> String {
    find(encoded, 0, &[NFTA_EXPR_NAME]).map(text).unwrap_or_default()
}

impl Expression {
    pub(super) fn parse(encoded: &[u8]) -> Self {
        let name = name_of(encoded);
        let data = find(encoded, 0, &[NFTA_EXPR_DATA]).unwrap_or_default();
        Self::parse_known(&name, data).unwrap_or(Self::Other(name))
    }

    fn parse_known(name: &str, data: &[u8]) -> Option<Self> {
        let number = |attribute| find(data, 0, &[attribute]).and_then(network_u32);
        let constant = |attribute| number(attribute).map(u32::cast_signed);
        let value = |attribute| find(data, 0, &[attribute, NFTA_DATA_VALUE]).map(<[u8]>::to_vec);
        let name_at = |attribute| find(data, 0, &[attribute]).map(text);
        let load_or_store = |key, destination_attribute, source_attribute| match number(destination_attribute) {
            Some(into) => Some(Self::Load { key, into }),
            None => Some(Self::Store { key, from: number(source_attribute)? }),
        };
        match name {
            "immediate" => match Verdict::parse(find(data, 0, &[NFTA_IMMEDIATE_DATA])?) {
                Some(verdict) => Some(Self::Verdict(verdict)),
                None => {
                    Some(Self::Immediate { value: value(NFTA_IMMEDIATE_DATA)?, into: number(NFTA_IMMEDIATE_DREG)? })
                }
            },
            "payload" => {
                let key = Key::Payload {
                    base: constant(NFTA_PAYLOAD_BASE)?,
                    offset: number(NFTA_PAYLOAD_OFFSET)?,
                    length: number(NFTA_PAYLOAD_LEN)?,
                };
                load_or_store(key, NFTA_PAYLOAD_DREG, NFTA_PAYLOAD_SREG)
            }
            "meta" => load_or_store(Key::Meta(constant(NFTA_META_KEY)?), NFTA_META_DREG, NFTA_META_SREG),
            "ct" => load_or_store(Key::Conntrack(constant(NFTA_CT_KEY)?), NFTA_CT_DREG, NFTA_CT_SREG),
            "fib" => Some(Self::Load {
                key: Key::Fib { result: number(NFTA_FIB_RESULT)?, flags: number(NFTA_FIB_FLAGS)? },
                into: number(NFTA_FIB_DREG)?,
            }),
            "bitwise" => Some(Self::Bitwise {
                from: number(NFTA_BITWISE_SREG)?,
                into: number(NFTA_BITWISE_DREG)?,
                mask: value(NFTA_BITWISE_MASK)?,
                xor: value(NFTA_BITWISE_XOR)?,
            }),
            "cmp" => Some(Self::Compare {
                from: number(NFTA_CMP_SREG)?,
                operator: constant(NFTA_CMP_OP)?,
                value: value(NFTA_CMP_DATA)?,
            }),
            "range" => Some(Self::Range {
                from: number(NFTA_RANGE_SREG)?,
                first: value(NFTA_RANGE_FROM_DATA)?,
                last: value(NFTA_RANGE_TO_DATA)?,
                inverted: constant(NFTA_RANGE_OP)? == libc::NFT_RANGE_NEQ,
            }),
            "lookup" => Some(Self::Lookup {
                set: name_at(NFTA_LOOKUP_SET)?,
                from: number(NFTA_LOOKUP_SREG)?,
                into: number(NFTA_LOOKUP_DREG),
                inverted: constant(NFTA_LOOKUP_FLAGS).unwrap_or(0) & libc::NFT_LOOKUP_F_INV != 0,
            }),
            "nat" => Some(Self::Nat { kind: constant(NFTA_NAT_TYPE)?, address: number(NFTA_NAT_REG_ADDR_MIN) }),
            "match" => name_at(NFTA_MATCH_NAME).map(Self::XtablesMatch),
            "target" => name_at(NFTA_TARGET_NAME).map(Self::XtablesTarget),
            _ => None,
        }
    }
}
