//! The ports from which the kernel picks source ports, and how many of them listeners may have.
//!
//! A listener on such a port takes it from every outgoing connection of its protocol, whichever address the listener is
//! bound to. For TCP that holds across the two families.

use std::ops::RangeInclusive;

use crate::sys::ReservedPorts;

#[derive(Debug, PartialEq, Eq)]
pub struct SourcePorts {
    /// `net.ipv4.ip_local_port_range`, which holds for IPv6 too.
    pub ephemeral: RangeInclusive<u16>,
    pub reserved: ReservedPorts,
}

/// The kernel's defaults.
impl Default for SourcePorts {
    fn default() -> Self {
        Self { ephemeral: 32_768..=60_999, reserved: ReservedPorts::default() }
    }
}

impl SourcePorts {
    pub(super) fn contains(&self, port: u16) -> bool {
        self.ephemeral.contains(&port) && !self.reserved.contains(port)
    }

    /// The number of source ports that may be proxy ports, for each protocol.
    pub(super) fn proxy_port_limit(&self) -> usize {
        self.count() / 3
    }

    /// The number of source ports that all listeners of one protocol may be on. It is higher, because a frontend can
    /// have no other port than its own.
    pub(super) fn listener_limit(&self) -> usize {
        self.count() / 2
    }

    fn count(&self) -> usize {
        self.ephemeral.len() - self.reserved.count_in(&self.ephemeral)
    }
}
