//! What the messages about routes and about routing rules have in common.

use std::io;

use crate::model::Family;
use crate::sys::netlink::{DUMP, Message, address_family, find, native_u32};

/// The routing protocol number that marks our routes and rules. `ip` shows it as `proto 107`.
pub const OUR_PROTOCOL: u8 = 107;
/// The route to a landing address has a number of its own. Release 0.1.0 deletes every local route with the one above
/// that it does not want, which after a rollback would break the connections to that address.
pub const LANDING_PROTOCOL: u8 = 108;

/// The size of `struct rtmsg`.
const HEADER_LENGTH: usize = 12;

/// The fields that we use of `struct rtmsg`. The `struct fib_rule_hdr` of a rule has the same layout.
#[derive(Clone, Copy)]
pub struct Header {
    pub family: Family,
    pub destination_prefix_length: u8,
    pub source_prefix_length: u8,
    /// The routing protocol that made a route. A rule has this in an attribute.
    pub protocol: u8,
    pub scope: u8,
    /// The `RTN_` type of a route, or the `FR_ACT_` action of a rule.
    pub kind: u8,
}

impl Header {
    pub fn new(family: Family) -> Self {
        Self {
            family,
            destination_prefix_length: 0,
            source_prefix_length: 0,
            protocol: libc::RTPROT_UNSPEC,
            scope: libc::RT_SCOPE_UNIVERSE,
            kind: libc::RTN_UNSPEC,
        }
    }

    /// Returns `None` for a family other than IPv4 and IPv6.
    pub fn parse(body: &[u8]) -> Option<Self> {
        let [family, destination_prefix_length, source_prefix_length, _tos, _table, protocol, scope, kind, ..] =
            *body.first_chunk::<HEADER_LENGTH>()?;
        let family = Family::ALL.into_iter().find(|known| address_family(*known) == family)?;
        Some(Self { family, destination_prefix_length, source_prefix_length, protocol, scope, kind })
    }

    pub(super) fn into_message(self, message_type: u16, flags: u16) -> Message {
        const ANY_TOS: u8 = 0;
        const NO_FLAGS: [u8; size_of::<u32>()] = 0u32.to_ne_bytes();
        let fields = [
            address_family(self.family),
            self.destination_prefix_length,
            self.source_prefix_length,
            ANY_TOS,
            // The numbers of our tables don't fit in a byte, so they go in an attribute.
            libc::RT_TABLE_UNSPEC,
            self.protocol,
            self.scope,
            self.kind,
        ];
        Message::new(message_type, flags, &[&fields[..], &NO_FLAGS].concat())
    }
}

/// Asks for all routes or all rules. A kernel that lacks `family` answers with those of all other families.
pub(super) fn dump_request(message_type: u16, family: Family) -> Message {
    Header::new(family).into_message(message_type, DUMP)
}

pub fn attribute(body: &[u8], kind: u16) -> Option<&[u8]> {
    find(body, HEADER_LENGTH, &[kind])
}

pub fn u32_attribute(body: &[u8], kind: u16) -> Option<u32> {
    attribute(body, kind).and_then(native_u32)
}

/// Counts `errno` as success, for a change that turns out to have been made already.
pub fn ignore_errno(errno: i32, result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.raw_os_error() == Some(errno) => Ok(()),
        result => result,
    }
}
