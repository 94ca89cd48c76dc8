//! What a source has learned of one object: its value, that it is gone, or why it can't be used.

use std::fmt;
use std::path::PathBuf;

use crate::model::{Family, printable};

#[derive(Clone, Debug, PartialEq)]
pub enum Entry<T> {
    Present(T),
    /// The object was deleted, or is not ours to serve: headless, ExternalName, or meant for another proxy.
    Absent,
    /// The object is unusable. Its last good version stays in force.
    Invalid(Box<Invalid>),
}

impl<T> Entry<T> {
    pub fn invalid(cause: InvalidCause) -> Self {
        Self::Invalid(Box::new(Invalid { cause, location: None }))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Invalid {
    /// A cause is reported once, even if edits move the object to another location.
    pub cause: InvalidCause,
    /// Only an object from a manifest has a location.
    pub location: Option<Location>,
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.location {
            Some(location) => write!(f, "{} ({location})", self.cause),
            None => self.cause.fmt(f),
        }
    }
}

/// A line of a manifest.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Location {
    pub path: PathBuf,
    pub line: usize,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", printable(self.path.display()), self.line)
    }
}

/// Why a whole object is skipped. Text from the object is escaped when it is shown.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, thiserror::Error)]
pub enum InvalidCause {
    /// A field has the wrong type. `problem` is what serde said of it.
    #[error("it does not parse: {}: {problem}", printable(field))]
    Malformed { field: String, problem: String },
    #[error("it does not parse: it has a field twice")]
    RepeatedField,
    #[error("spec.clusterIP {0:?} is not the address of a host; give it a free one")]
    ClusterIp(String),
    #[error("spec.clusterIPs has two {0} addresses; keep one")]
    TwoClusterIps(Family),
    #[error("its {ports} ports on {addresses} addresses make more than {limit} pairs; split it, or remove some")]
    TooManyFrontends { ports: usize, addresses: usize, limit: usize },
    #[error("spec.sessionAffinity is {0:?}; use ClientIP or None")]
    SessionAffinity(String),
    #[error("the affinity's timeoutSeconds is {seconds}; use 1 to {limit}")]
    AffinityTimeout { seconds: i64, limit: u64 },
    #[error("spec.{field} is {value:?}; use Cluster or Local")]
    TrafficPolicy { field: &'static str, value: String },
    #[error("addressType {0:?} can't be proxied; use IPv4 or IPv6")]
    AddressType(String),
    #[error("its status has {0:?}, which is not the address of a host; correct podIP and podIPs")]
    PodIp(String),
    #[error("spec.podSelector: {0}")]
    PodSelector(SelectorProblem),
    #[error("spec.policyTypes has {0:?}; write Ingress or Egress")]
    PolicyType(String),

    // Only manifests are checked for the causes below. `list` is `spec.ports` or `ports`.
    #[error("it needs the label kubernetes.io/service-name")]
    NoServiceLabel,
    #[error("it has no spec.ports; add some, or remove the Service")]
    NoPorts,
    #[error("no entry of {list} has a `port`; give each its number")]
    NoPortNumber { list: &'static str },
    #[error("{list}[{index}].{key} is {number}; use 1 to 65535")]
    PortRange { list: &'static str, index: usize, key: &'static str, number: i64 },
    #[error("{list}[{index}].protocol is {value:?}; write TCP or UDP")]
    Protocol { list: &'static str, index: usize, value: String },
    #[error("it has {stray:?} and no `{missing}`; check the spelling and the indentation")]
    StrayKey { stray: String, missing: &'static str },
    #[error("no endpoint has a usable IP in `addresses`; one has {example:?}")]
    NoUsableEndpoint { example: Vec<String> },
    #[error("{field:?} is not a known field; check its indentation, or write one of {}", known.join(", "))]
    UnknownKey { field: String, known: Vec<&'static str> },
    #[error("{field} is not a mapping; write its keys, or `{{}}` for none")]
    NotAMapping { field: String },
    #[error("{field} is not a list; start each entry with a dash")]
    NotAList { field: String },
}

/// Why a label selector can't be used.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, thiserror::Error)]
pub enum SelectorProblem {
    #[error("{0:?} is not the key of a label; write one such as `app` or `example.com/tier`")]
    Key(String),
    #[error("{0:?} is not the value of a label; use at most 63 of A-Z, a-z, 0-9, `-`, `_` and `.`")]
    Value(String),
    #[error("the operator {0:?} is not known; write In, NotIn, Exists or DoesNotExist")]
    Operator(String),
    #[error("the `values` of {key:?} don't suit its operator; give In and NotIn some, and the others none")]
    Values { key: String },
}

impl<E: fmt::Display> From<serde_path_to_error::Error<E>> for InvalidCause {
    fn from(error: serde_path_to_error::Error<E>) -> Self {
        // serde quotes the value, which can be as large as the object.
        Self::Malformed { field: printable(error.path()), problem: printable(error.inner()) }
    }
}
