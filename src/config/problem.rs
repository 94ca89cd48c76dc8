//! What can be wrong with the value of a setting. Each message says what to write instead.

use std::fmt;
use std::net::SocketAddr;

use crate::model::DurationError;

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("expected {0}")]
    WrongType(Expected),
    /// A file has a string where a boolean or a number belongs.
    #[error("expected {0}, without quotes")]
    Quoted(Expected),
    #[error(transparent)]
    Duration(#[from] DurationError),
    #[error("expected userspace, iptables, ipvs or nftables")]
    UnknownProxyMode,
    #[error("expected the name that `kubectl get nodes` shows")]
    NotNodeName,
    #[error("expected an IP address without a port")]
    NotIp,
    #[error("expected an IP address, or one with a port such as {example}")]
    NotServerAddress { example: SocketAddr },
    #[error("expected CIDRs such as 192.168.0.0/16, and any of `primary`, `localhost` and `all`")]
    NotNodePortAddresses,
    #[error("expected a CIDR such as 10.244.0.0/16, or one of each family joined by a comma")]
    NotClusterCidrs,
    #[error("expected ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix")]
    UnknownDetectLocalMode,
    #[error("{detect_local_mode} needs 1 to {max_length} letters, digits or any of `{punctuation}` here")]
    NotInterfaceName { detect_local_mode: &'static str, max_length: usize, punctuation: &'static str },
    /// `sync_period` is spelt as the user wrote it.
    #[error("expected at most the sync period, {sync_period}")]
    AboveSyncPeriod { sync_period: String },
    #[error("expected rising ports up to 65535, as FIRST-LAST, FIRST+COUNT or PORT")]
    NotPortRange,
    #[error("expected text or json")]
    UnknownLogFormat,
}

/// The type that a value should have had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expected {
    Bool,
    Int { min: i32, max: i32 },
    Number,
    Text,
    Duration,
    Period,
    List,
    FeatureGates,
    Section,
}

impl fmt::Display for Expected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool => write!(f, "true or false"),
            Self::Int { min, max } => write!(f, "a whole number from {min} to {max}"),
            Self::Number => write!(f, "a number"),
            Self::Text => write!(f, "one string; put it in quotes"),
            Self::Duration => write!(f, "a duration with its unit, such as 30s"),
            Self::Period => write!(f, "a duration above zero with its unit, such as 30s"),
            Self::List => write!(f, "a list of strings"),
            Self::FeatureGates => write!(f, "feature names, each set to true or false"),
            Self::Section => write!(f, "a section of keys"),
        }
    }
}
