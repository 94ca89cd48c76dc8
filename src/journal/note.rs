//! What the journal says of an entry that never changes.
//!
//! Notes are in postcard's encoding, which has no names. So the order of fields and variants, also in the types that
//! they use, is part of the journal's version.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::counters::Counters;
use crate::model::{ListenerId, PortKey, TrafficPolicy};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Note {
    Listener(ListenerId),
    Connection(ConnectionNote),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConnectionNote {
    pub port: PortKey,
    pub drain_timeout_millis: Option<u64>,
    pub client: SocketAddr,
    pub policy: TrafficPolicy,
    pub is_outside: bool,
    pub is_redirected: bool,
    /// When the client was accepted, by the monotonic clock.
    pub started: u64,
    /// A connection that is still dialling has no endpoint, and only the client's socket.
    pub endpoint: Option<SocketAddr>,
    pub has_source_nat: bool,
    /// The bytes that had been passed on in each direction before the record began to count.
    pub earlier_bytes: [u64; 2],
    /// The counters of the client's socket and of the backend's, at the point from which the record counts. There are
    /// none where the kernel does not keep them.
    pub origins: [Option<Counters>; 2],
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_STANDARD, Engine};

    use super::*;
    use crate::journal::{NOTE_SIZE, TcpState};
    use crate::model::{Family, ObjectName, Protocol, Role};

    fn port(name: &str) -> PortKey {
        PortKey { service: ObjectName::new(name, name), name: name.into(), protocol: Protocol::Tcp, family: Family::V6 }
    }

    fn connection(name: &str, number: u64) -> Note {
        let counters = Counters { state: TcpState::FinReceived, read: number, written: number - 1 };
        Note::Connection(ConnectionNote {
            port: port(name),
            drain_timeout_millis: Some(number - 2),
            client: "[fd00::1]:65535".parse().unwrap(),
            policy: TrafficPolicy::Local,
            is_outside: true,
            is_redirected: false,
            started: number - 3,
            endpoint: Some("[fd00::2]:65534".parse().unwrap()),
            has_source_nat: true,
            earlier_bytes: [number - 4, number - 5],
            origins: [Some(counters), Some(Counters { state: TcpState::Closed, ..counters })],
        })
    }

    #[test]
    fn the_largest_note_fits() {
        postcard::to_slice(&connection(&"n".repeat(63), u64::MAX), &mut [0; NOTE_SIZE]).unwrap();
    }

    /// The text is what version 1 writes. It must never be edited.
    #[test]
    fn version_1_keeps_its_encoding() {
        let listener = ListenerId { port: port("a"), role: Role::Bound("10.96.0.1:80".parse().unwrap()) };
        let stored_connection =
            "AQFhAWEBYQABAaoCAf0AAAAAAAAAAAAAAAAAAAH//wMBAQCpAgEB/QAAAAAAAAAAAAAAAAAAAv7/AwGoAqcCAQKsAqsCAQSsAqsC";
        for (note, stored) in
            [(Note::Listener(listener), "AAFhAWEBYQABBQAKYAABUA=="), (connection("a", 300), stored_connection)]
        {
            assert_eq!(BASE64_STANDARD.encode(postcard::to_slice(&note, &mut [0; NOTE_SIZE]).unwrap()), stored);
            assert_eq!(postcard::from_bytes(&BASE64_STANDARD.decode(stored).unwrap()), Ok(note));
        }
    }
}
