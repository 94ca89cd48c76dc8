//! How long a UDP flow lasts in silence.

use std::time::Duration;

use crate::balance::Millis;
use crate::config::GivenUdpTimeouts;
use crate::sys::sysctl;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UdpTimeouts {
    /// For a flow that is one-way, or has had one exchange.
    pub exchange: Millis,
    pub session: Millis,
}

impl UdpTimeouts {
    /// These are conntrack's.
    pub const DEFAULT: Self = Self { exchange: 30_000, session: 120_000 };

    /// What the configuration leaves open follows the node's conntrack, where that is more patient than by default.
    pub fn of_node(given: GivenUdpTimeouts) -> Self {
        let choose = |given: Option<Duration>, name, default: Millis| match given {
            Some(timeout) => timeout.as_millis() as Millis,
            None => default.max(sysctl::conntrack_timeout(name).unwrap_or_default().as_millis() as Millis),
        };
        Self {
            exchange: choose(given.exchange, "udp_timeout", Self::DEFAULT.exchange),
            session: choose(given.session, "udp_timeout_stream", Self::DEFAULT.session),
        }
    }
}
