//! The things that are counted for each Service port.

use crate::model::Protocol;

/// Declares the enum, its list of variants and their names from one list, so that none can be left out.
macro_rules! counters {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Counter {
            $($(#[$doc])* $variant,)+
        }

        impl Counter {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// The counter's name in the handover protocol.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }
        }
    };
}

counters! {
    Connections = "connections",
    BytesToBackend = "bytesToBackend",
    BytesToClient = "bytesToClient",
    SplicedBytes = "splicedBytes",
    DialRetries = "dialRetries",
    DialRefused = "dialRefused",
    DialUnreachable = "dialUnreachable",
    DialTimeout = "dialTimeout",
    DialLoop = "dialLoop",
    DialLocal = "dialLocal",
    NoEndpoints = "noEndpoints",
    Overload = "overload",
    NotAllowed = "notAllowed",
    Undeliverable = "undeliverable",
    QueueFull = "queueFull",
    EvictedFlows = "evictedFlows",
    /// Queries on port 53 that were also sent to a second endpoint.
    HedgedQueries = "hedgedQueries",
    DeniedEgress = "deniedEgress",
    DeniedIngress = "deniedIngress",
    /// Dials that should have had their client's address, and had the node's.
    AddressLost = "addressLost",
    /// The times that a client, or the whole port, was taken from kube-proxy and then served.
    Fallbacks = "fallbacks",
    /// The sum of the connect latency's histogram.
    ConnectMicros = "connectMicros",
}

impl Counter {
    pub const DIAL_ERRORS: [Self; 5] =
        [Self::DialRefused, Self::DialUnreachable, Self::DialTimeout, Self::DialLoop, Self::DialLocal];
    /// The counters of TCP clients that we turn away, and of UDP datagrams that we drop.
    pub const TURNED_AWAY: [Self; 5] =
        [Self::NoEndpoints, Self::Overload, Self::NotAllowed, Self::Undeliverable, Self::QueueFull];

    /// Returns `None` for a counter of a later release.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|counter| counter.name() == name)
    }

    /// The `reason` label of the counter's series, if it has one.
    pub(super) fn reason(self, protocol: Protocol) -> Option<&'static str> {
        match (self, protocol) {
            (Self::DialRefused, _) => Some("refused"),
            (Self::DialUnreachable, _) => Some("unreachable"),
            (Self::DialTimeout, _) => Some("timeout"),
            (Self::DialLoop, _) => Some("loop"),
            (Self::DialLocal, _) => Some("local"),
            (Self::NoEndpoints, _) => Some("no_endpoints"),
            (Self::Overload, _) => Some("overload"),
            (Self::NotAllowed, _) => Some("not_allowed"),
            (Self::Undeliverable, Protocol::Tcp) => Some("dial_failed"),
            (Self::Undeliverable, Protocol::Udp) => Some("send_failed"),
            (Self::QueueFull, Protocol::Udp) => Some("queue_full"),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_the_counters_of_errors_have_a_reason() {
        for counter in Counter::ALL {
            let is_error = Counter::DIAL_ERRORS.contains(counter) || Counter::TURNED_AWAY.contains(counter);
            assert_eq!(counter.reason(Protocol::Udp).is_some(), is_error, "{counter:?}");
            assert_eq!(counter.reason(Protocol::Tcp).is_some(), is_error && *counter != Counter::QueueFull);
        }
    }
}
