//! Which open connections are asked for.

use std::net::SocketAddr;

use ipnet::IpNet;

use crate::model::{ObjectName, any_contains};

/// A field that is `None` matches everything.
#[derive(Debug, Default)]
pub struct Selection {
    pub namespace: Option<String>,
    pub service: Option<String>,
    pub client_nets: Option<Vec<IpNet>>,
    pub client_port: Option<u16>,
}

impl Selection {
    pub fn includes(&self, service: &ObjectName, client: SocketAddr) -> bool {
        self.namespace.as_deref().is_none_or(|namespace| namespace == &*service.namespace)
            && self.service.as_deref().is_none_or(|name| name == &*service.name)
            && self.client_nets.as_ref().is_none_or(|nets| any_contains(nets, client.ip()))
            && self.client_port.is_none_or(|port| port == client.port())
    }
}
