//! The thread that turns the workers' records into text. It never waits for the file, as conntrack forgets soon.

use std::mem::take;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::counters::Counters;
use super::mailbox::Mailbox;
use super::writer::{self, Text};
use crate::connections::client_pods::ClientPods;
use crate::connections::describer::Describer;
use crate::connections::record::{Line, Record};
use crate::stats::CloseReason;
use crate::sys::netlink::conntrack::SocketTuple;

/// A wake-up costs as much as ten lines, so the first record waits this long for others.
const LINGER: Duration = Duration::from_millis(100);
/// So many are handled at once. A busy node would otherwise use a source port again before we had looked it up.
pub const BATCH: usize = 256;

/// The source that a flow has on the wire, once this thread has looked it up.
pub type PendingSource = Arc<OnceLock<SocketAddr>>;

#[derive(Default)]
pub struct Work {
    pub records: Vec<Record>,
    /// Why each of the records has ended.
    pub ends: Vec<CloseReason>,
    pub lookups: Vec<(SocketTuple, PendingSource)>,
    pub pods: Arc<ClientPods>,
}

impl Work {
    pub fn len(&self) -> usize {
        self.records.len() + self.lookups.len()
    }
}

/// Returns once `inbox` is closed and empty, and closes `outbox` then.
pub fn run(inbox: &Mailbox<Work>, outbox: &Mailbox<Text>, counters: &Counters) {
    let mut describer = Describer::default();
    let mut text = Text::default();
    loop {
        drop(inbox.wait(Duration::MAX, |work| work.len() > 0));
        let mut state = inbox.wait(LINGER, |work| work.len() >= BATCH);
        let pods = state.contents.pods.clone();
        let Work { records, ends, lookups, .. } = &mut state.contents;
        let (records, ends, lookups) = (take(records), take(ends), take(lookups));
        let is_closed = state.is_closed;
        drop(state);

        let tuples: Vec<_> = lookups.iter().map(|(tuple, _)| *tuple).collect();
        for ((_, pending), found) in lookups.into_iter().zip(describer.look_up(&tuples)) {
            if let Some(source) = found {
                let _ = pending.set(source);
            }
        }
        let count = ends.len();
        for (index, (line, end)) in describer.describe(records, &pods).zip(ends).enumerate() {
            // A line has only strings and numbers, and memory takes every write.
            let _ = serde_json::to_writer(&mut text.bytes, &Line { end: Some(end.name().into()), ..line });
            text.bytes.push(b'\n');
            text.lines += 1;
            if text.lines == 2 * BATCH as u64 || index + 1 == count {
                writer::submit(outbox, &text, counters);
                text.clear();
            }
        }
        if is_closed {
            return outbox.close();
        }
    }
}
