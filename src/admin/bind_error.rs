//! Why a server for health checks or metrics could not be started.

use std::net::SocketAddr;
use std::{fmt, io};

use super::routes::Purpose;
use crate::model::ObjectName;

#[derive(Debug, thiserror::Error)]
pub struct BindError {
    purpose: Purpose,
    /// The Service whose `healthCheckNodePort` is the port of `address`, if there is one.
    service: Option<ObjectName>,
    address: SocketAddr,
    source: io::Error,
    /// Whether the address is `healthzBindAddress` or `metricsBindAddress`, to which `bindAddressHardFail` applies.
    pub is_configured: bool,
}

impl BindError {
    pub(super) fn new(purpose: Purpose, service: Option<ObjectName>, address: SocketAddr, source: io::Error) -> Self {
        Self { purpose, service, address, source, is_configured: purpose != Purpose::ServiceHealth }
    }
}

impl fmt::Display for BindError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { address, source, .. } = self;
        match (self.purpose, &self.service) {
            (Purpose::Metrics, _) => write!(f, "cannot serve metrics")?,
            (Purpose::ServiceHealth, Some(name)) => {
                write!(f, "cannot serve the healthCheckNodePort of Service {name}")?
            }
            (Purpose::ServiceHealth, None) | (Purpose::NodeHealth, _) => write!(f, "cannot serve health checks")?,
        }
        write!(f, " on {address}: {source}; find the port's owner with `ss -ltnp 'sport = :{}'`", address.port())
    }
}
