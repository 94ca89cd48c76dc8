//! Sums of connections and flows, for each pair of a client's address and a Service.

use std::net::IpAddr;

use foldhash::HashMap;

use super::record::Record;
use crate::balance::Millis;
use crate::model::ObjectName;
use crate::stats::CloseReason;

/// Outside clients can have any number of addresses. A full tally takes about 2 MiB.
const MAX_PAIRS: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sums {
    pub open: u64,
    /// This includes the open ones.
    pub connections: u64,
    pub bytes: u64,
    /// The connections that were turned away, or found no endpoint.
    pub errors: u64,
    /// When the first and the last of them began. The address may have passed to another Pod in between.
    pub first_start: Millis,
    pub last_start: Millis,
}

#[derive(Clone, Default)]
pub struct Tally {
    pub pairs: HashMap<(IpAddr, ObjectName), Sums>,
    /// The connections for whose pairs there was no room.
    pub left_out: u64,
}

impl Tally {
    /// `end` is `None` for one that is open.
    pub fn add(&mut self, record: &Record, end: Option<CloseReason>) {
        use CloseReason::{Denied, DialFailed, NoEndpoints, Overload};
        let sums = Sums {
            open: end.is_none().into(),
            connections: 1,
            bytes: record.bytes_to_backend + record.bytes_to_client,
            errors: matches!(end, Some(Denied(_) | DialFailed | NoEndpoints | Overload)).into(),
            first_start: record.started,
            last_start: record.started,
        };
        self.add_sums((record.client.ip(), record.port.service.clone()), sums);
    }

    pub fn merge(&mut self, other: Self) {
        self.left_out += other.left_out;
        for (pair, sums) in other.pairs {
            self.add_sums(pair, sums);
        }
    }

    fn add_sums(&mut self, pair: (IpAddr, ObjectName), more: Sums) {
        if let Some(sums) = self.pairs.get_mut(&pair) {
            sums.open += more.open;
            sums.connections += more.connections;
            sums.bytes += more.bytes;
            sums.errors += more.errors;
            sums.first_start = sums.first_start.min(more.first_start);
            sums.last_start = sums.last_start.max(more.last_start);
        } else if self.pairs.len() < MAX_PAIRS {
            self.pairs.insert(pair, more);
        } else {
            self.left_out += more.connections;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Family, PortKey, Protocol};

    #[test]
    fn a_full_tally_goes_on_counting_the_clients_that_it_has() {
        let service = ObjectName::new("shop", "web");
        let port = PortKey { service: service.clone(), name: "".into(), protocol: Protocol::Tcp, family: Family::V4 };
        let record = |client: u32, started| Record {
            bytes_to_client: 5,
            ..Record::without_endpoint(&port, (client.to_be_bytes(), 1).into(), started, started)
        };
        let (mut open, mut ended) = (Tally::default(), Tally::default());
        for client in 0..MAX_PAIRS as u32 + 3 {
            open.add(&record(client, 20), None);
        }
        ended.add(&record(0, 10), Some(CloseReason::Closed));
        ended.add(&record(0, 30), Some(CloseReason::DialFailed));
        ended.add(&record(u32::MAX, 30), Some(CloseReason::Closed));
        open.merge(ended);
        assert_eq!((open.pairs.len(), open.left_out), (MAX_PAIRS, 4));
        let expected = Sums { open: 1, connections: 3, bytes: 15, errors: 1, first_start: 10, last_start: 30 };
        assert_eq!(open.pairs[&([0; 4].into(), service)], expected);
    }
}
