//! The messages of the handover protocol.
//!
//! A later release must read these as they are. It may add fields that have a default, which an earlier one ignores.
//! Anything else takes a new version, which it offers beside this one. Times are ages in milliseconds, and file
//! descriptors are taken in the order named.
//!
//! The dataplane's [`ConnectionState`], [`StreamState`] and [`FlowState`] travel as they are, so a field that is added
//! to one of them needs no change here.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::dataplane::{ConnectionState, FlowState, StreamState};
use crate::model::{ListenerId, PortKey, TrafficPolicy};

pub const VERSION: u32 = 1;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Message {
    Hello {
        versions: Vec<u32>,
        /// The inode of the network namespace.
        #[serde(default)]
        network: u64,
        /// The new process will give the keeper its own copies. Otherwise the old one must dismiss it.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        knows_keeper: bool,
        /// The new process can read UDP sockets that have GRO, and that report traffic classes.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        knows_gro: bool,
    },
    Refused {
        reason: String,
        #[serde(default)]
        other_network: bool,
    },
    /// The file descriptors are the lock, the listeners and the HTTP listeners.
    Listeners {
        version: u32,
        listeners: Vec<ListenerId>,
        admin: Vec<SocketAddr>,
        #[serde(rename = "filesInUse")]
        fds_in_use: usize,
    },
    Prepared,
    /// The file descriptors are those of each port's connections, and then one for each flow.
    Traffic(SavedTraffic),
    Restored,
    Commit,
}

/// The message that a process is waiting for.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    Hello,
    Listeners,
    Prepared,
    Traffic,
    Restored,
    Commit,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SavedTraffic {
    pub ports: Vec<SavedPort>,
    pub flows: Vec<(ListenerId, Vec<SavedFlow>)>,
    /// The UDP source ports that no new flow may have, each with its endpoint and the milliseconds left.
    #[serde(rename = "resting", default, skip_serializing_if = "Vec::is_empty")]
    pub quarantined: Vec<(u16, SocketAddr, u64)>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SavedPort {
    pub key: PortKey,
    /// The counters that are above zero, by name. A name that the reader does not know is ignored.
    pub counters: BTreeMap<String, u64>,
    /// The counts of ended connections and flows, by reason. The same holds for these.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub closes: BTreeMap<String, u64>,
    /// The buckets of the connect latency.
    pub connects: Vec<u64>,
    /// Where round robin stands in the Cluster set and in the Local set.
    pub turns: [u64; 2],
    /// Each sticky client with its endpoint and its age, oldest first.
    pub affinity: Vec<(IpAddr, SocketAddr, u64)>,
    /// The drain timeout, for connections that have outlived their Service.
    pub drain_timeout: Option<u64>,
    pub connections: Vec<SavedConnection>,
}

impl SavedPort {
    pub fn without_state(key: PortKey, drain_timeout: Option<u64>) -> Self {
        let (counters, closes, connects, turns, affinity, connections) = Default::default();
        Self { key, counters, closes, connects, turns, affinity, drain_timeout, connections }
    }
}

/// This is no message, but what a proxy that stops leaves in the keeper's journal.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Parked {
    /// It has no connections, as those have entries of their own.
    pub traffic: SavedTraffic,
    /// The number under which the keeper has each flow's socket.
    pub flow_entries: Vec<u32>,
}

/// The first release has no `state`. It has `ip`, `outside`, `policy` and `has_keepalive` instead, which are still
/// written for its sake, and are read only where `state` is missing.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum SavedConnection {
    /// Nothing has been read from the client, so the dial simply starts again. If the client has pending bytes, they
    /// are its PROXY header. The first release drops them, as it sends no header for any client that it dials for.
    Dialling {
        client: SavedSide,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        state: Option<ConnectionState>,
        ip: IpAddr,
        outside: bool,
        policy: TrafficPolicy,
    },
    Up {
        /// The client's side comes first, and then the backend's.
        sides: [SavedSide; 2],
        endpoint: SocketAddr,
        /// How long ago the endpoint stopped serving.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        left: Option<u64>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        state: Option<ConnectionState>,
        #[serde(rename = "armed")]
        has_keepalive: bool,
    },
}

/// The file descriptors are the socket, and then both ends of the pipe if the pending bytes are in one.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedSide {
    #[serde(rename = "held", default, skip_serializing_if = "Option::is_none")]
    pub pending: Option<SavedPending>,
    #[serde(rename = "sourceNat", default, skip_serializing_if = "std::ops::Not::not")]
    pub has_source_nat: bool,
    #[serde(flatten)]
    pub state: StreamState,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum SavedPending {
    Bytes { base64: String, urgent: bool },
    Piped { length: usize },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedFlow {
    pub endpoint: SocketAddr,
    /// The age of the flow's latest datagram.
    pub idle: u64,
    #[serde(flatten)]
    pub state: FlowState,
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::stats::Counter;

    /// The file is what the first release sends. It must never be edited.
    fn released() -> Value {
        serde_json::from_str(include_str!("version-1.json")).unwrap()
    }

    #[test]
    fn version_1_reads_and_writes_as_released() {
        let messages: Vec<Message> = serde_json::from_str(include_str!("version-1.json")).unwrap();
        assert_eq!(serde_json::to_value(messages).unwrap(), released());
    }

    #[test]
    fn the_released_counters_keep_their_names() {
        let messages = released();
        let counters = messages[4]["traffic"]["ports"][0]["counters"].as_object().unwrap();
        for name in counters.keys().map(String::as_str).chain(["queueFull"]) {
            assert_eq!(Counter::from_name(name).map(Counter::name), Some(name));
        }
    }

    #[test]
    fn what_a_later_release_adds_is_ignored() {
        let hello = serde_json::from_str(r#"{"hello": {"versions": [2, 1], "colour": "red"}}"#);
        assert_eq!(
            hello.ok(),
            Some(Message::Hello { versions: vec![2, 1], network: 0, knows_keeper: false, knows_gro: false })
        );
        assert_eq!(Counter::from_name("novel"), None);

        let mut traffic = released()[4]["traffic"].clone();
        for object in ["/ports/0/connections/1/up", "/ports/0/connections/1/up/sides/0", "/flows/0/1/0"] {
            traffic.pointer_mut(object).unwrap()["colour"] = json!("red");
        }
        let read: SavedTraffic = serde_json::from_value(traffic).unwrap();
        assert_eq!(serde_json::to_value(read).unwrap(), released()[4]["traffic"]);
    }

    /// These names are part of the protocol too, although the first release does not have them.
    #[test]
    fn the_state_of_a_connection_keeps_its_names() {
        let sent = json!({
            "client": {"ip": "192.0.2.9", "port": 4000, "policy": "Local", "outside": true},
            "delivery": "direct",
            "usage": {"age": 0, "bytesToBackend": 1, "bytesToClient": 2},
            "hasKeepalive": true,
        });
        let state: ConnectionState = serde_json::from_value(sent.clone()).unwrap();
        let mut written = serde_json::to_value(state).unwrap();
        // The clock has run on in between.
        written["usage"]["age"] = json!(0);
        assert_eq!(written, sent);
    }
}
