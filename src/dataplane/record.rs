//! What a TCP connection or a UDP flow keeps for its record.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::balance::Millis;
use crate::connections::Record;
use crate::model::PortKey;
pub use crate::stats::CloseReason;
use crate::sys;

/// How a client's packets reach its listener, which decides who knows the address that it dialled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Delivery {
    /// A rule has translated the destination to a proxy port, and only conntrack has the original.
    #[default]
    Redirected,
    /// The listener is bound to the address that the client dialled.
    Direct,
}

/// How much of a record is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// Only what takes neither a system call nor a lock.
    Brief,
    Full,
}

/// When a connection or flow began, and the payload that it has passed on since.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    #[serde(rename = "age", with = "as_age")]
    pub started: Millis,
    pub bytes_to_backend: u64,
    pub bytes_to_client: u64,
}

impl Usage {
    pub fn starting_at(started: Millis) -> Self {
        Self { started, bytes_to_backend: 0, bytes_to_client: 0 }
    }

    pub fn starting_now() -> Self {
        Self::starting_at(sys::now_millis())
    }

    /// The record as of now, without an endpoint.
    pub fn record(&self, port: &PortKey, client: SocketAddr) -> Record {
        Record {
            bytes_to_backend: self.bytes_to_backend,
            bytes_to_client: self.bytes_to_client,
            ..Record::without_endpoint(port, client, self.started, sys::now_millis())
        }
    }

    pub fn has_no_bytes(&self) -> bool {
        self.bytes_to_backend == 0 && self.bytes_to_client == 0
    }
}

/// Serializes a time as an age, because processes in different time namespaces have different monotonic clocks.
mod as_age {
    use serde::{Deserialize, Deserializer, Serializer};

    use crate::balance::Millis;
    use crate::sys;

    pub fn serialize<S: Serializer>(time: &Millis, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u64(sys::now_millis().saturating_sub(*time))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Millis, D::Error> {
        Ok(sys::now_millis().saturating_sub(Millis::deserialize(deserializer)?))
    }
}
