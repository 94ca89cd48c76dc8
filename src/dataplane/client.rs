//! The client of a connection or flow.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::model::{EndpointScope, TrafficPolicy};

/// The IP and the port are separate fields because a `SocketAddr` takes 12 bytes more, in every connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Client {
    pub ip: IpAddr,
    pub port: u16,
    /// The traffic policy that chooses its endpoints.
    pub policy: TrafficPolicy,
    /// It came from outside the cluster under `externalTrafficPolicy: Local`, so its endpoint should see its address.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub outside: bool,
}

impl Client {
    pub fn new(address: SocketAddr, scope: &EndpointScope) -> Self {
        let ip = address.ip();
        Self { ip, port: address.port(), policy: scope.policy(ip), outside: *scope == EndpointScope::Outside }
    }

    pub fn address(&self) -> SocketAddr {
        SocketAddr::new(self.ip, self.port)
    }
}
