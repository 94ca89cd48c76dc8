//! Logs the endpoints that start or stop failing.
//!
//! A worker only queues the onset of a failure. The main loop writes the lines once a second, so no worker waits for
//! the log. An answer costs a worker nothing, as it is the main loop that looks whether a failing endpoint has had one.

#[cfg(test)]
mod tests;
mod watchlist;

use std::sync::{Arc, Mutex, PoisonError};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, fstat};

use self::watchlist::{Line, Onset, Watchlist};
use crate::balance::{Backend, Millis};
use crate::model::PortKey;
use crate::sys;

/// A pipe holds 64 KiB. The rest is left to the lines that are written whether or not they block.
const MAX_UNREAD_BYTES: u64 = 16 << 10;

/// [`Backend::mark_failing`] lets an endpoint be in here only once.
static ONSETS: Mutex<Vec<Onset>> = Mutex::new(Vec::new());
static WATCHLIST: Mutex<Option<Watchlist>> = Mutex::new(None);

pub fn note_onset(port: PortKey, backend: Arc<Backend>, cause: String, now: Millis) {
    let onset = Onset { port, pod: backend.pod(), backend, cause, at: now };
    ONSETS.lock().unwrap_or_else(PoisonError::into_inner).push(onset);
}

pub(super) fn write_due_lines() {
    let onsets = std::mem::take(&mut *ONSETS.lock().unwrap_or_else(PoisonError::into_inner));
    let mut watchlist = WATCHLIST.lock().unwrap_or_else(PoisonError::into_inner);
    watchlist.get_or_insert_default().advance(onsets, sys::now_millis(), &mut write);
}

fn write(line: Line) -> bool {
    if is_stderr_behind() {
        return false;
    }
    match line {
        Line::Warning(text) => tracing::warn!("{text}"),
        Line::Info(text) => tracing::info!("{text}"),
    }
    true
}

/// Every thread that logs waits while stderr is full. Traffic causes our lines, so they must not be what fills it.
fn is_stderr_behind() -> bool {
    let stderr = std::io::stderr();
    let is_full = poll(&mut [PollFd::new(&stderr, PollFlags::OUT)], Some(&Timespec::default())) == Ok(0);
    let is_pipe = fstat(&stderr).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Fifo);
    is_full || (is_pipe && rustix::io::ioctl_fionread(&stderr).is_ok_and(|unread| unread > MAX_UNREAD_BYTES))
}
