//! Tells of each connection and flow that ends: the debug log, the connection log, and `top` while it shows clients.
//! While none of them is on, no record is made.

use std::cell::RefCell;

use super::record::{CloseReason, Detail};
use crate::balance::Millis;
use crate::connections::{LogSender, Record, Tally};
use crate::model::Protocol;

/// `top` asks each second, and the tally ends this long after its last question.
const TALLY_LEASE: Millis = 5_000;

pub struct Reporter {
    pub log: Option<LogSender>,
    /// What has ended since `top` began to ask, and until when that is counted.
    tally: RefCell<Option<(Tally, Millis)>>,
}

impl Reporter {
    pub fn new(log: Option<LogSender>) -> Self {
        Self { log, tally: RefCell::default() }
    }

    pub fn has_tally(&self) -> bool {
        self.tally.borrow().is_some()
    }

    fn is_logged(&self) -> bool {
        self.log.is_some() || tracing::enabled!(tracing::Level::DEBUG)
    }

    pub fn has_reader(&self) -> bool {
        self.is_logged() || self.has_tally()
    }

    pub fn report_end(&self, reason: CloseReason, record: &dyn Fn(Detail) -> Record) {
        if !self.has_reader() {
            return;
        }
        let record = record(if self.is_logged() { Detail::Full } else { Detail::Brief });
        if let Some((tally, _)) = &mut *self.tally.borrow_mut() {
            tally.add(&record, Some(reason));
        }
        log_for_debugging(&record, reason);
        if let Some(log) = &self.log {
            log.send(record, reason);
        }
    }

    /// Begins the tally or renews its lease, and returns what it has so far.
    pub fn renew_tally(&mut self, now: Millis) -> Tally {
        let (tally, until) = self.tally.get_mut().get_or_insert_default();
        *until = now + TALLY_LEASE;
        tally.clone()
    }

    pub fn end_unread_tally(&mut self, now: Millis) {
        self.tally.get_mut().take_if(|(_, until)| now >= *until);
    }
}

fn log_for_debugging(record: &Record, reason: CloseReason) {
    let what = match record.port.protocol {
        Protocol::Tcp => "connection",
        Protocol::Udp => "flow",
    };
    tracing::debug!(
        client = %record.client,
        dialled = record.dialled.map(tracing::field::display),
        endpoint = record.endpoint.map(tracing::field::display),
        duration_ms = record.duration(),
        bytes_to_backend = record.bytes_to_backend,
        bytes_to_client = record.bytes_to_client,
        reason = %reason.name(),
        "{}: {what} ended",
        record.port,
    );
}
