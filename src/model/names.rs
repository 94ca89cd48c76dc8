//! The names of API objects and of Service ports, and the proxy's own name.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::ip::Family;
use super::protocol::Protocol;
use super::text::printable;

/// The `Server` header of our HTTP answers, which are otherwise kube-proxy's.
pub const SERVER_NAME: &str = "kube-splice";

/// The longest namespace, a slash, and the longest name that the API allows a Pod.
pub const MAX_POD_NAME_BYTES: usize = 63 + 1 + 253;

/// The namespace and name of an API object.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ObjectName {
    pub namespace: Arc<str>,
    pub name: Arc<str>,
}

impl ObjectName {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }
}

/// The name is escaped, so that it can't forge a log line or steer a terminal.
impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", printable(&self.namespace), printable(&self.name))
    }
}

/// Names one port of one Service in one family. Families share nothing but their metrics.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PortKey {
    pub service: ObjectName,
    /// The port's name, which may be empty for the only port of a Service.
    pub name: Arc<str>,
    pub protocol: Protocol,
    pub family: Family,
}

impl fmt::Display for PortKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Service {}", self.service)?;
        if !self.name.is_empty() {
            write!(f, " port {}", printable(&self.name))?;
        }
        write!(f, " ({}, {})", self.protocol, self.family)
    }
}
