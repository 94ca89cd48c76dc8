//! Why a TCP connection or a UDP flow ended.

use std::mem::discriminant;

use crate::model::Protocol;
use crate::policy::Direction;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloseReason {
    /// Both peers sent a FIN, and all their bytes were passed on. Every other end of a TCP connection sends RST.
    Closed,
    ClientReset,
    BackendReset,
    /// The client stopped answering keepalive probes or retransmissions.
    ClientTimeout,
    /// The backend stopped answering keepalive probes or retransmissions.
    BackendTimeout,
    /// The client's traffic policy left it no endpoint to try.
    NoEndpoints,
    /// NetworkPolicy left the client no endpoint, or no longer allows the one that it had.
    Denied(Direction),
    /// Every endpoint that was tried refused, was unreachable or stayed silent.
    DialFailed,
    /// The kernel had no room to watch the client's socket.
    Overload,
    /// The connection outlived its endpoint by the Service's drain timeout.
    DrainTimeout,
    /// Bytes in flight could not be read back from their pipe.
    PipeFailed,
    /// The node lost the address that one of the sockets was bound to.
    AddressLost,
    /// The process stopped without a successor.
    Shutdown,
    /// The UDP flow carried nothing for the idle timeout.
    Idle,
    /// It gave way when a resource ran out.
    Evicted,
    /// The UDP flow could no longer use its endpoint or its listener's socket, so its client was given a new flow.
    Retired,
    /// The UDP flow's listener was removed.
    ListenerClosed,
}

impl CloseReason {
    /// One reason for each name.
    pub const ALL: [Self; 17] = [
        Self::Closed,
        Self::ClientReset,
        Self::BackendReset,
        Self::ClientTimeout,
        Self::BackendTimeout,
        Self::NoEndpoints,
        Self::Denied(Direction::Egress),
        Self::DialFailed,
        Self::Overload,
        Self::DrainTimeout,
        Self::PipeFailed,
        Self::AddressLost,
        Self::Shutdown,
        Self::Idle,
        Self::Evicted,
        Self::Retired,
        Self::ListenerClosed,
    ];

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|reason| reason.name() == name)
    }

    /// Its place in [`Self::ALL`].
    pub(super) fn index(self) -> Option<usize> {
        Self::ALL.iter().position(|reason| discriminant(reason) == discriminant(&self))
    }

    /// Whether a connection or flow of this protocol can end for this reason.
    pub(super) fn applies_to(self, protocol: Protocol) -> bool {
        match self {
            Self::Closed
            | Self::ClientReset
            | Self::BackendReset
            | Self::ClientTimeout
            | Self::BackendTimeout
            | Self::NoEndpoints
            | Self::Overload
            | Self::DrainTimeout
            | Self::PipeFailed => protocol == Protocol::Tcp,
            Self::Idle | Self::Retired | Self::ListenerClosed => protocol == Protocol::Udp,
            Self::Denied(_) | Self::DialFailed | Self::AddressLost | Self::Shutdown | Self::Evicted => true,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Closed => "closed",
            Self::ClientReset => "client_reset",
            Self::BackendReset => "backend_reset",
            Self::ClientTimeout => "client_timeout",
            Self::BackendTimeout => "backend_timeout",
            Self::NoEndpoints => "no_endpoints",
            Self::Denied(_) => "policy_denied",
            Self::DialFailed => "dial_failed",
            Self::Overload => "overload",
            Self::DrainTimeout => "drain_timeout",
            Self::PipeFailed => "pipe_failed",
            Self::AddressLost => "address_lost",
            Self::Shutdown => "shutdown",
            Self::Idle => "idle",
            Self::Evicted => "evicted",
            Self::Retired => "retired",
            Self::ListenerClosed => "listener_closed",
        }
    }
}
