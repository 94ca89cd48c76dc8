//! What NetworkPolicy and the dialer would do with one client and one endpoint, for `explain`.

use crate::model::ObjectName;
use crate::policy::Verdict;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assessment {
    /// This is what `enforce` acts on, whatever the mode is.
    pub verdict: Verdict,
    pub egress: Grounds,
    pub ingress: Grounds,
    pub endpoint_pod: Option<ObjectName>,
    /// Why the endpoint would see this node's address, although it is on another node whose plugin judges it.
    pub address_lost: Option<AddressLoss>,
}

/// What the policies of one direction say, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Grounds {
    /// No policy selects the pod at this end, or that end is no pod.
    NotIsolated,
    SamePod,
    OwnNode,
    AllowedBy(ObjectName),
    /// The ruling depends on a Pod or a Namespace that the watch has not shown. These policies isolate the pod at this
    /// end; there are none if that is the one which is unknown.
    Undecided(Vec<ObjectName>),
    /// These policies isolate the pod, and none of them has a rule for the connection.
    Denied(Vec<ObjectName>),
}

/// Why a dial can't have its client's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressLoss {
    /// The client is not a pod of this node, or shares a link with the endpoint, so replies would not pass this node.
    ReplyPath,
    /// The intercept mode is `direct`, which has no NAT.
    NoNat,
    /// The kernel lacks ctnetlink, or for TCP the client side of Fast Open (`net.ipv4.tcp_fastopen`, Linux 4.15).
    Kernel,
}
