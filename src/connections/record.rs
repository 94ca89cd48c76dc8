//! One TCP connection or UDP flow: who reached what, how much was carried, and why it ended.

use std::borrow::Cow;
use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::balance::Millis;
use crate::model::{PortKey, Protocol};

/// What a worker knows. It is put together only when someone reads it.
#[derive(Clone, Debug)]
pub struct Record {
    pub port: PortKey,
    pub client: SocketAddr,
    /// The frontend that the client dialled, if that can be known.
    pub dialled: Option<SocketAddr>,
    /// A connection has no endpoint until one has accepted it. A flow that has moved gives its latest.
    pub endpoint: Option<SocketAddr>,
    pub endpoint_pod: Option<Arc<str>>,
    pub source: Option<Source>,
    pub started: Millis,
    /// When it ended, or when it was seen to be open.
    pub time: Millis,
    pub bytes_to_backend: u64,
    pub bytes_to_client: u64,
}

/// The address and port that the endpoint sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// This is the address of our socket. The node's NAT rules may have changed it, which only conntrack can tell.
    Socket(SocketAddr),
    OnTheWire(SocketAddr),
}

impl Record {
    /// The record of a client that has got no further than its listener.
    pub fn without_endpoint(port: &PortKey, client: SocketAddr, started: Millis, time: Millis) -> Self {
        Self {
            port: port.clone(),
            client,
            dialled: None,
            endpoint: None,
            endpoint_pod: None,
            source: None,
            started,
            time,
            bytes_to_backend: 0,
            bytes_to_client: 0,
        }
    }

    pub fn duration(&self) -> Millis {
        self.time.saturating_sub(self.started)
    }
}

/// A line of the connection log, and an item of `connections --output json`. The fields are released names.
#[derive(Debug, Serialize, Deserialize)]
pub struct Line {
    pub time: String,
    pub namespace: Arc<str>,
    pub service: Arc<str>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port_name: Option<Arc<str>>,
    pub protocol: Protocol,
    pub client: SocketAddr,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client_pod: Option<Arc<str>>,
    pub dialled: Option<SocketAddr>,
    pub source: Option<SocketAddr>,
    pub endpoint: Option<SocketAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub endpoint_pod: Option<Arc<str>>,
    pub duration_ms: u64,
    pub bytes_to_backend: u64,
    pub bytes_to_client: u64,
    /// One that is open has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub end: Option<Cow<'static, str>>,
}
