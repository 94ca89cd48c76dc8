//! The messages of the handover protocol.
//!
//! A later release must read these as they are. It may add fields that have a default; anything else takes a new
//! version, which it offers beside this one. Times are ages in milliseconds, and files are taken in the order named.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::model::{ListenerId, PortKey, TrafficPolicy};
use crate::stats::Counter;

pub const VERSION: u32 = 1;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Message {
    Hello {
        versions: Vec<u32>,
        /// The inode of the network namespace.
        #[serde(default)]
        network: u64,
    },
    Refused {
        reason: String,
        #[serde(default)]
        other_network: bool,
    },
    /// Files: the lock, the listeners, the HTTP listeners.
    Listeners {
        version: u32,
        listeners: Vec<ListenerId>,
        admin: Vec<SocketAddr>,
        files_in_use: usize,
    },
    Prepared,
    /// Files: for each port, those of its connections; then one for each flow.
    Traffic(Traffic),
    Restored,
    Commit,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Traffic {
    pub ports: Vec<Port>,
    pub flows: Vec<(ListenerId, Vec<Flow>)>,
    /// UDP source ports that no new flow may have: the port, its endpoint, and the milliseconds left.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resting: Vec<(u16, SocketAddr, u64)>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Port {
    pub key: PortKey,
    pub counters: BTreeMap<Counter, u64>,
    /// The buckets of the connect latency.
    pub connects: Vec<u64>,
    /// Where round robin stands in the Cluster set and in the Local set.
    pub turns: [u64; 2],
    /// Client, endpoint and age, oldest first.
    pub affinity: Vec<(IpAddr, SocketAddr, u64)>,
    /// For connections that have outlived their Service.
    pub drain_timeout: Option<u64>,
    pub connections: Vec<Connection>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Connection {
    Dialling {
        client: Side,
        ip: IpAddr,
        outside: bool,
        policy: TrafficPolicy,
    },
    Up {
        /// The client's, then the backend's.
        sides: [Side; 2],
        endpoint: SocketAddr,
        /// How long ago the endpoint left.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        left: Option<u64>,
        /// Keepalive is on.
        armed: bool,
    },
}

/// Files: the socket, then both ends of the pipe if `held` is one.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Side {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held: Option<Held>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub ended: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub done: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub broken: Option<Break>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Held {
    Bytes { base64: String, urgent: bool },
    Piped { length: usize },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Break {
    Reset,
    AfterFin,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Flow {
    pub client: SocketAddr,
    pub local: Option<IpAddr>,
    pub endpoint: SocketAddr,
    pub idle: u64,
    pub unanswered: bool,
    pub retired: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The file is what version 1 sends. It must never be edited.
    #[test]
    fn version_1_reads_and_writes_as_released() {
        let released: serde_json::Value = serde_json::from_str(include_str!("version-1.json")).unwrap();
        let messages: Vec<Message> = serde_json::from_value(released.clone()).unwrap();
        assert_eq!(serde_json::to_value(messages).unwrap(), released);
    }

    #[test]
    fn what_a_later_release_adds_is_passed_over() {
        let hello = serde_json::from_str(r#"{"hello": {"versions": [2, 1], "colour": "red"}}"#);
        assert_eq!(hello.ok(), Some(Message::Hello { versions: vec![2, 1], network: 0 }));
        assert_eq!(serde_json::from_str(r#"{"novel": 1}"#).ok(), Some(BTreeMap::from([(Counter::Unknown, 1)])));
    }
}
