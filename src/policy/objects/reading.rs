//! What comes of reading one object: a value, and what was wrong with the object.

use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;

use crate::services::objects::Metadata;
use crate::services::{Entry, Invalid, InvalidCause, SelectorProblem};

/// The few fields that we parse of a Pod, a Namespace or a NetworkPolicy.
pub trait PolicyInput: DeserializeOwned {
    type Compact;

    fn metadata(&self) -> &Metadata<IgnoredAny>;

    fn read(self, node_name: &str) -> Result<Entry<Reading<Self::Compact>>, InvalidCause>;

    /// Makes the safest value that can be had from an invalid object, which may be any JSON.
    fn stand_in(object: &Value, node_name: &str) -> Self::Compact;

    /// Makes the entry of an invalid object.
    fn invalid(object: &Value, node_name: &str, invalid: Invalid) -> Entry<Reading<Self::Compact>> {
        Entry::Present(Reading { value: Self::stand_in(object, node_name), flaw: Some(Flaw::Invalid(invalid).into()) })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Reading<T> {
    pub value: T,
    pub flaw: Option<Box<Flaw>>,
}

impl<T> Reading<T> {
    pub(super) fn flawless(value: T) -> Self {
        Self { value, flaw: None }
    }

    pub fn is_invalid(&self) -> bool {
        matches!(self.flaw.as_deref(), Some(Flaw::Invalid(_)))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Flaw {
    /// The value lacks these peers and ports.
    Parts(Vec<UnusablePart>),
    /// The value is a stand-in.
    Invalid(Invalid),
}

/// An entry of a rule's `from`, `to` or `ports`.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{field} allows nothing: {problem}")]
pub struct UnusablePart {
    pub field: String,
    pub problem: PartProblem,
}

/// Text from the object is escaped when it is shown.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum PartProblem {
    #[error("it has no podSelector, namespaceSelector or ipBlock; give it one, such as `podSelector: {{}}`")]
    EmptyPeer,
    #[error("it has both an ipBlock and a selector; make two entries of it")]
    MixedPeer,
    #[error("{0:?} is not a CIDR; write one such as 192.0.2.0/24")]
    Cidr(String),
    #[error("the exception {0:?} is not inside its cidr; correct one of the two")]
    ExceptOutside(String),
    #[error(transparent)]
    Selector(#[from] SelectorProblem),
    #[error("its protocol is {0:?}; write TCP, UDP or SCTP")]
    Protocol(String),
    #[error("its port is {0}; use 1 to 65535")]
    PortRange(i64),
    #[error("its port {0:?} is not a port's name; write a name such as `http`, or a number without quotes")]
    PortName(String),
    #[error("its endPort is {0}; give a number as `port`, and an endPort from that to 65535")]
    EndPort(i64),
}
