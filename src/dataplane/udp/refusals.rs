//! The datagrams that get no flow. Each is counted, and its client is reported once in a second.

use foldhash::HashSet;

use super::flow::{FlowKey, dialled_address};
use crate::balance::Millis;
use crate::connections::Record;
use crate::dataplane::context::Context;
use crate::dataplane::gate::NoPick;
use crate::dataplane::listener::Listener;
use crate::dataplane::record::CloseReason;
use crate::stats::Counter;

/// A flood from more sockets than this must not crowd the lines of served clients out of the log.
const MAX_PER_SECOND: usize = 1000;

/// Why a client's datagram got no flow.
#[derive(Clone, Copy)]
pub enum OpenError {
    NoPick(NoPick),
    Overload,
    DialFailed,
}

#[derive(Default)]
pub struct Refusals {
    since: Millis,
    reported: HashSet<FlowKey>,
}

impl Refusals {
    pub fn is_empty(&self) -> bool {
        self.reported.is_empty()
    }

    pub fn remove_expired(&mut self, now: Millis) {
        if now >= self.since + 1000 {
            *self = Self { since: now, ..Self::default() };
        }
    }

    pub fn add(&mut self, listener: &Listener, key: FlowKey, error: OpenError, context: &Context) {
        let port = &listener.port;
        let reason = match error {
            OpenError::NoPick(NoPick::Undecided(direction) | NoPick::Denied(direction)) => {
                port.count_denial(direction);
                CloseReason::Denied(direction)
            }
            OpenError::NoPick(NoPick::NoneLeft) => {
                port.stats.count(Counter::NoEndpoints);
                CloseReason::NoEndpoints
            }
            OpenError::Overload => {
                port.stats.count(Counter::Overload);
                CloseReason::Overload
            }
            OpenError::DialFailed => {
                port.stats.count(Counter::Undeliverable);
                CloseReason::DialFailed
            }
        };
        if context.reporter.has_reader() {
            self.report(listener, key, reason, context);
        }
    }

    fn report(&mut self, listener: &Listener, key: FlowKey, reason: CloseReason, context: &Context) {
        self.remove_expired(context.now);
        if self.reported.contains(&key) {
            return;
        }
        if self.reported.len() < MAX_PER_SECOND {
            self.reported.insert(key);
            context.reporter.report_end(reason, &|_| Record {
                dialled: dialled_address(listener),
                ..Record::without_endpoint(&listener.port.key, key.client, context.now, context.now)
            });
        } else if let Some(log) = &context.reporter.log {
            log.count_flood();
        }
    }
}
