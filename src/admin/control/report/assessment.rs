//! The part of `explain`'s report that says what NetworkPolicy does with one client and one endpoint.

use serde::{Deserialize, Serialize};

use crate::model::ObjectName;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Assessment {
    /// This is what `enforce` acts on. Under `audit` the client is served whatever it says.
    pub verdict: Verdict,
    /// The Pod that has the endpoint's address.
    pub pod: Option<ObjectName>,
    pub egress: Grounds,
    pub ingress: Grounds,
    /// Why an endpoint that another node's plugin protects would see this node's address, and not the client's.
    pub address_lost: Option<AddressLoss>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Verdict {
    Allowed,
    /// The verdict depends on a Pod or a Namespace that the watch has not shown.
    Undecided,
    Denied,
}

/// What the policies of one direction say.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grounds {
    pub ruling: Ruling,
    /// The policy that allows the connection, or else all those that isolate the pod.
    pub policies: Vec<ObjectName>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Ruling {
    NotIsolated,
    SamePod,
    OwnNode,
    Allowed,
    Undecided,
    Denied,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum AddressLoss {
    /// The endpoint's replies to the client's address would not pass this node.
    ReplyPath,
    /// The intercept mode has no NAT.
    NoNat,
    Kernel,
}
