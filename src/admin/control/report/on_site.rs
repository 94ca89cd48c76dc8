//! The parts of `explain`'s report that the command adds from its own dials.

use std::net::SocketAddr;

use serde::Serialize;

use super::dial::Dial;

/// The dials of one Service address that had the same result.
#[derive(Clone, Debug, Serialize)]
pub struct ServiceDials {
    #[serde(flatten)]
    pub dial: Dial,
    pub count: usize,
    /// Where the kernel sent them, as far as conntrack tells.
    pub endpoints: Vec<SocketAddr>,
}

/// Something that a report says nothing of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Unchecked {
    /// The client that was asked about, from whose network no dial could be made.
    Client,
    /// Some of the Service's addresses or ports were not dialled.
    Addresses,
    /// kube-proxy chose some endpoints for no dial, or its choice could not be seen.
    Endpoints,
    SilentUdp,
    Mtu,
    NetworkPolicy,
    Pods,
    Outsiders,
    OtherNodes,
    Payload,
}

/// Whether kube-splice would cure what fails under kube-proxy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Cure {
    NotNeeded,
    Yes,
    /// It cures some of the faults, or hides a broken endpoint by trying the next.
    Partly,
    No,
    Unknown,
}

impl Cure {
    /// The answer for two faults together.
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::NotNeeded, only) | (only, Self::NotNeeded) => only,
            _ if self == other => self,
            (Self::Unknown, _) | (_, Self::Unknown) => Self::Unknown,
            _ => Self::Partly,
        }
    }
}
