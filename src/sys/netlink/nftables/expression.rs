//! The expressions that an nftables rule is made of: small steps that load a register, test it or act.
//!
//! The attribute numbers are those of `linux/netfilter/nf_tables.h`. `nft --debug=netlink` prints a rule in this form.

use crate::sys::netlink::{find, network_u32, text};

pub type Register = u32;

const NFTA_EXPR_NAME: u16 = 1;
const NFTA_EXPR_DATA: u16 = 2;
pub(super) const NFTA_DATA_VALUE: u16 = 1;
const NFTA_DATA_VERDICT: u16 = 2;
const NFTA_VERDICT_CODE: u16 = 1;
const NFTA_VERDICT_CHAIN: u16 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Accept,
    Drop,
    Return,
    Jump(String),
    Goto(String),
    /// `continue`, or a verdict that only the kernel gives.
    Other,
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
            _ => Self::Other,
        })
    }
}

/// A part of a packet, or something that the kernel knows about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    /// `base` is an `NFT_PAYLOAD_` header.
    Payload { base: i32, offset: u32, length: u32 },
    /// An `NFT_META_` key.
    Meta(i32),
    /// An `NFT_CT_` key.
    Conntrack(i32),
    /// An `NFT_FIB_RESULT_` and the `NFTA_FIB_F_` flags.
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
    /// `operator` is an `NFT_CMP_`.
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
    /// A set has no `into`, and a verdict map has register 0.
    Lookup {
        set: String,
        from: Register,
        into: Option<Register>,
        inverted: bool,
    },
    Verdict(Verdict),
    /// `kind` is an `NFT_NAT_`.
    Nat {
        kind: i32,
        address: Option<Register>,
    },
    /// A match that iptables-nft has written, by the name of its module.
    XtablesMatch(String),
    /// The same for a target.
    XtablesTarget(String),
    /// Any other, by its name: `counter`, `reject`, `masq` and so on.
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

    /// Each kind of expression numbers its attributes from 1. The comments give their names in order.
    fn parse_known(name: &str, data: &[u8]) -> Option<Self> {
        let number = |attribute| find(data, 0, &[attribute]).and_then(network_u32);
        let constant = |attribute| number(attribute).map(u32::cast_signed);
        let value = |attribute| find(data, 0, &[attribute, NFTA_DATA_VALUE]).map(<[u8]>::to_vec);
        let name_at = |attribute| find(data, 0, &[attribute]).map(text);
        let load_or_store = |key, source_attribute| match number(1) {
            Some(into) => Some(Self::Load { key, into }),
            None => Some(Self::Store { key, from: number(source_attribute)? }),
        };
        match name {
            // DREG, DATA
            "immediate" => match Verdict::parse(find(data, 0, &[2])?) {
                Some(verdict) => Some(Self::Verdict(verdict)),
                None => Some(Self::Immediate { value: value(2)?, into: number(1)? }),
            },
            // DREG, BASE, OFFSET, LEN, SREG
            "payload" => load_or_store(Key::Payload { base: constant(2)?, offset: number(3)?, length: number(4)? }, 5),
            // DREG, KEY, SREG
            "meta" => load_or_store(Key::Meta(constant(2)?), 3),
            // DREG, KEY, DIRECTION, SREG
            "ct" => load_or_store(Key::Conntrack(constant(2)?), 4),
            // DREG, RESULT, FLAGS
            "fib" => Some(Self::Load { key: Key::Fib { result: number(2)?, flags: number(3)? }, into: number(1)? }),
            // SREG, DREG, LEN, MASK, XOR
            "bitwise" => Some(Self::Bitwise { from: number(1)?, into: number(2)?, mask: value(4)?, xor: value(5)? }),
            // SREG, OP, DATA
            "cmp" => Some(Self::Compare { from: number(1)?, operator: constant(2)?, value: value(3)? }),
            // SREG, OP, FROM_DATA, TO_DATA
            "range" => Some(Self::Range {
                from: number(1)?,
                first: value(3)?,
                last: value(4)?,
                inverted: constant(2)? == libc::NFT_RANGE_NEQ,
            }),
            // SET, SREG, DREG, SET_ID, FLAGS
            "lookup" => Some(Self::Lookup {
                set: name_at(1)?,
                from: number(2)?,
                into: number(3),
                inverted: constant(5).unwrap_or(0) & libc::NFT_LOOKUP_F_INV != 0,
            }),
            // TYPE, FAMILY, REG_ADDR_MIN
            "nat" => Some(Self::Nat { kind: constant(1)?, address: number(3) }),
            // NAME
            "match" => name_at(1).map(Self::XtablesMatch),
            "target" => name_at(1).map(Self::XtablesTarget),
            _ => None,
        }
    }
}
