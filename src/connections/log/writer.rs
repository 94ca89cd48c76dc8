//! The thread that writes the lines. It is the only one that touches the file, so it is the only one that can hang.

use std::mem::swap;
use std::path::Path;
use std::time::{Duration, Instant};

use super::counters::Counters;
use super::mailbox::Mailbox;
use super::output::Output;

/// About 6,000 lines wait for the file, besides as many that are being written.
const MAX_WAITING_BYTES: usize = 2 << 20;
/// A buffer keeps this much memory between batches.
const RETAINED_BYTES: usize = 128 << 10;
/// An idle writer looks at its path this often, so that it does not hold on to the space of a deleted file.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(5);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Text {
    pub bytes: Vec<u8>,
    pub lines: u64,
}

impl Text {
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.bytes.shrink_to(RETAINED_BYTES);
        self.lines = 0;
    }
}

/// Drops the lines if too many are waiting.
pub fn submit(mailbox: &Mailbox<Text>, text: &Text, counters: &Counters) {
    let mut state = mailbox.lock();
    let waiting = &mut state.contents;
    if waiting.lines > 0 && waiting.bytes.len() + text.bytes.len() > MAX_WAITING_BYTES {
        return counters.backlog.increment(text.lines);
    }
    waiting.bytes.extend_from_slice(&text.bytes);
    waiting.lines += text.lines;
    drop(state);
    mailbox.wake();
}

/// Returns once the mailbox is closed and empty.
pub fn run(mailbox: &Mailbox<Text>, mut output: Output, path: &Path, counters: &Counters) {
    let mut text = Text::default();
    let mut next_warning = Instant::now();
    loop {
        let mut state = mailbox.wait(IDLE_CHECK_INTERVAL, |waiting| waiting.lines > 0);
        swap(&mut state.contents, &mut text);
        let is_closed = state.is_closed;
        drop(state);

        let mut unwritten = &text.bytes[..];
        let result = output.write(&mut unwritten);
        let dropped = unwritten.iter().filter(|byte| **byte == b'\n').count() as u64;
        counters.written.increment(text.lines - dropped);
        counters.write_failed.increment(dropped);
        if let Err(error) = result
            && dropped > 0
            && Instant::now() >= next_warning
        {
            next_warning = Instant::now() + WARNING_INTERVAL;
            tracing::warn!(
                "cannot write the connection log {}: {error}; its lines are dropped and counted until the file has \
                 room, or the pipe a reader",
                path.display()
            );
        }
        if is_closed {
            return;
        }
        text.clear();
    }
}
