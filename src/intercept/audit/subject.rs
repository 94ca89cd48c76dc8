//! What an audit is asked about.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::intercept::modes::InterceptModes;
use crate::model::{Host, Marks, Protocol, RedirectMatch};

/// So many frontends and so many endpoints are followed, and any further ones are not.
pub const MAX_AUDITED: usize = 4096;

#[derive(Clone, Debug)]
pub struct Subject {
    pub modes: InterceptModes,
    pub marks: Marks,
    pub host: Arc<Host>,
    pub frontends: Vec<Frontend>,
    pub endpoints: Vec<Endpoint>,
}

impl Subject {
    /// Its audit finds only meshes and other users of the marks.
    pub fn without_services(modes: InterceptModes, marks: Marks) -> Self {
        Self { modes, marks, host: Arc::default(), frontends: Vec::new(), endpoints: Vec::new() }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Frontend {
    pub redirect: RedirectMatch,
    pub is_cluster_ip: bool,
    pub listener_port: u16,
}

#[derive(Clone, Copy, Debug)]
pub struct Endpoint {
    pub protocol: Protocol,
    pub address: SocketAddr,
    pub is_on_this_node: bool,
    /// Some dials to it bear the client's address.
    pub sees_clients: bool,
}
