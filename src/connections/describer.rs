//! Turns records into lines. This is the costly part, so no worker does it.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::client_pods::ClientPods;
use super::record::{Line, Record, Source};
use crate::balance::Millis;
use crate::model::{MAX_POD_NAME_BYTES, ObjectName, printable_within};
use crate::sys;
use crate::sys::netlink::Netlink;
use crate::sys::netlink::conntrack::{SocketTuple, sources_on_the_wire};

/// A kernel without ctnetlink tries to load the module for each request, so it is not asked again for this long.
const RETRY_CONNTRACK_AFTER: Millis = 10_000;
/// With this bound a line stays within `PIPE_BUF`.
const MAX_NAME_BYTES: usize = MAX_POD_NAME_BYTES;

#[derive(Default)]
pub struct Describer {
    netlink: Option<Netlink>,
    retry_at: Millis,
}

impl Describer {
    /// The lines are in the order of the records, and have no `end`.
    pub fn describe(&mut self, records: Vec<Record>, pods: &ClientPods) -> impl Iterator<Item = Line> {
        let tuples: Vec<_> = records.iter().filter_map(tuple_to_look_up).collect();
        let mut found = self.look_up(&tuples).into_iter();
        let (now, wall_clock) = (sys::now_millis(), Timestamp::now());
        records.into_iter().map(move |record| {
            let on_the_wire = tuple_to_look_up(&record).and_then(|_| found.next()?);
            let age = SignedDuration::from_millis(now.saturating_sub(record.time).cast_signed());
            let client_pod = pods.pod_at(record.client.ip(), record.started);
            line_of(record, wall_clock.checked_sub(age).unwrap_or(wall_clock), on_the_wire, client_pod)
        })
    }

    /// Returns the source that each socket has on the wire, where conntrack knows it.
    pub(super) fn look_up(&mut self, tuples: &[SocketTuple]) -> Vec<Option<SocketAddr>> {
        if !tuples.is_empty() && sys::now_millis() >= self.retry_at {
            match self.ask_conntrack(tuples) {
                Ok(sources) => return sources,
                Err(_) => self.retry_at = sys::now_millis() + RETRY_CONNTRACK_AFTER,
            }
        }
        vec![None; tuples.len()]
    }

    fn ask_conntrack(&mut self, tuples: &[SocketTuple]) -> io::Result<Vec<Option<SocketAddr>>> {
        let netlink = match &mut self.netlink {
            Some(netlink) => netlink,
            none => none.insert(Netlink::netfilter()?),
        };
        sources_on_the_wire(netlink, tuples)
    }
}

fn tuple_to_look_up(record: &Record) -> Option<SocketTuple> {
    let Source::Socket(local) = record.source? else { return None };
    Some(SocketTuple { protocol: record.port.protocol, local, remote: record.endpoint? })
}

/// Without a conntrack entry, nothing has translated the socket's address.
fn line_of(record: Record, time: Timestamp, on_the_wire: Option<SocketAddr>, client_pod: Option<ObjectName>) -> Line {
    let duration_ms = record.duration();
    let ObjectName { namespace, name: service } = record.port.service;
    // This is the form that an endpoint's Pod has.
    let client_pod = client_pod.map(|pod| {
        if pod.namespace == namespace { pod.name } else { format!("{}/{}", pod.namespace, pod.name).into() }
    });
    Line {
        time: format!("{time:.3}"),
        namespace: plain(namespace),
        service: plain(service),
        port_name: Some(record.port.name).filter(|name| !name.is_empty()).map(plain),
        protocol: record.port.protocol,
        client: record.client,
        client_pod: client_pod.map(plain),
        dialled: record.dialled,
        source: on_the_wire.or(record.source.map(|(Source::Socket(address) | Source::OnTheWire(address))| address)),
        endpoint: record.endpoint,
        endpoint_pod: record.endpoint_pod.map(plain),
        duration_ms,
        bytes_to_backend: record.bytes_to_backend,
        bytes_to_client: record.bytes_to_client,
        end: None,
    }
}

/// JSON's escapes are not enough for a name that nobody has checked: `jq -r` would undo them on a terminal.
fn plain(name: Arc<str>) -> Arc<str> {
    if name.len() <= MAX_NAME_BYTES && name.bytes().all(|byte| byte.is_ascii_graphic()) {
        name
    } else {
        printable_within(name, MAX_NAME_BYTES).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Family, PortKey, Protocol};

    fn json(name: &str, address: &str, client_namespace: &str) -> String {
        let service = ObjectName::new(name, name);
        let port = PortKey { service, name: name.into(), protocol: Protocol::Tcp, family: Family::V4 };
        let address = address.parse().unwrap();
        let record = Record {
            dialled: Some(address),
            endpoint: Some(address),
            endpoint_pod: Some(name.into()),
            source: Some(Source::Socket(address)),
            bytes_to_backend: u64::MAX,
            ..Record::without_endpoint(&port, address, 10, 25)
        };
        let line = line_of(record, Timestamp::UNIX_EPOCH, None, Some(ObjectName::new(client_namespace, name)));
        serde_json::to_string(&Line { end: Some("closed".into()), ..line }).unwrap()
    }

    #[test]
    fn a_line_has_its_released_form() {
        let expected = r#"{"time":"1970-01-01T00:00:00.000Z","namespace":"a","service":"a","port_name":"a",
            "protocol":"TCP","client":"10.0.0.1:2","client_pod":"b/a","dialled":"10.0.0.1:2","source":"10.0.0.1:2",
            "endpoint":"10.0.0.1:2","endpoint_pod":"a","duration_ms":15,"bytes_to_backend":18446744073709551615,
            "bytes_to_client":0,"end":"closed"}"#;
        assert_eq!(json("a", "10.0.0.1:2", "b"), expected.split_whitespace().collect::<String>());
        assert!(json("a", "10.0.0.1:2", "a").contains(r#""client_pod":"a""#));
    }

    #[test]
    fn no_name_can_steer_a_terminal_or_make_a_line_too_long_for_one_write_to_a_pipe() {
        let address = "[ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff%4294967295]:65535";
        for name in ["\"".repeat(MAX_NAME_BYTES), "\\".repeat(5000), "\n\x1b\u{9b}\u{202e}".repeat(500)] {
            let line = json(&name, address, "other");
            assert!(line.len() < libc::PIPE_BUF, "{} bytes", line.len());
            let pod = serde_json::from_str::<Line>(&line).unwrap().endpoint_pod.unwrap();
            assert!(pod.bytes().all(|byte| byte.is_ascii_graphic()), "{pod:?}");
        }
    }
}
