//! `--connection-log`: one line of JSON for each connection and flow that ends.
//!
//! ```text
//! workers ─ records ─► formatter ─ text ─► writer ─► output
//! ```
//!
//! Both queues are bounded, and what finds one full is dropped and counted. So nothing waits for the file.

mod counters;
mod formatter;
mod mailbox;
mod output;
mod writer;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use signal_hook::consts::SIGXFSZ;

use super::client_pods::ClientPods;
use super::record::Record;
use crate::stats::CloseReason;
use crate::sys::netlink::conntrack::SocketTuple;
use counters::Counters;
pub use formatter::PendingSource;
use formatter::{BATCH, Work};
use mailbox::Mailbox;
use output::Output;

/// So many records wait for the formatter, in about 8 MiB. Only the end of very many connections at once gets near it.
const MAX_WAITING: usize = 32 << 10;
/// How long the start waits for a disk that does not answer.
const OPEN_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the exit waits for the last lines.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(
        "cannot open the connection log {}: {source}; give --connection-log a file in a directory that exists and \
         that the proxy may write to, or - for standard output",
        path.display()
    )]
    File { path: PathBuf, source: io::Error },
    #[error("cannot start the connection log: {0}; check the limits on threads and open files")]
    Start(#[from] io::Error),
}

/// The last lines are written when this is dropped.
pub struct ConnectionLog {
    sender: LogSender,
    /// The writer sends whether it has opened the file. The channel closes when that thread ends.
    writer: Receiver<io::Result<()>>,
}

impl ConnectionLog {
    /// Without a path there is no log, and its metrics stay at 0.
    pub fn start(path: Option<&Path>) -> Result<Option<Self>, OpenError> {
        let counters = Counters::register();
        let Some(path) = path else { return Ok(None) };
        // A file that reaches `RLIMIT_FSIZE` would otherwise end the process.
        signal_hook::flag::register(SIGXFSZ, Arc::default())?;
        let sender = LogSender { inbox: Arc::default(), counters: counters.clone() };
        let text = Arc::new(Mailbox::default());

        let (formatter, outbox) = (sender.clone(), text.clone());
        let format = move || formatter::run(&formatter.inbox, &outbox, &formatter.counters);
        thread::Builder::new().name("log-format".into()).spawn(format)?;

        let (opened, writer) = mpsc::channel();
        let own_path = path.to_owned();
        thread::Builder::new().name("log-write".into()).spawn(move || {
            let mut output = Output::new(&own_path);
            let _ = opened.send(output.open());
            writer::run(&text, output, &own_path, &counters);
        })?;
        let log = Self { sender, writer };
        match log.writer.recv_timeout(OPEN_TIMEOUT) {
            Ok(opened) => opened.map_err(|source| OpenError::File { path: path.into(), source })?,
            Err(_) => tracing::warn!(
                "the connection log {} has not opened in {OPEN_TIMEOUT:?}, so its lines may be dropped; check its disk",
                path.display()
            ),
        }
        Ok(Some(log))
    }

    pub fn sender(&self) -> LogSender {
        self.sender.clone()
    }
}

impl Drop for ConnectionLog {
    fn drop(&mut self) {
        self.sender.inbox.close();
        // A message here is the late news of the opening.
        while self.writer.recv_timeout(FLUSH_TIMEOUT).is_ok() {}
    }
}

/// The workers' end of the log. No method waits, and only two calls in a batch make a system call.
#[derive(Clone)]
pub struct LogSender {
    inbox: Arc<Mailbox<Work>>,
    counters: Counters,
}

impl LogSender {
    pub fn name_clients_by(&self, pods: Arc<ClientPods>) {
        self.inbox.lock().contents.pods = pods;
    }

    pub fn send(&self, record: Record, end: CloseReason) {
        let is_taken = self.add(|work| {
            work.records.push(record);
            work.ends.push(end);
        });
        if !is_taken {
            self.counters.backlog.increment(1);
        }
    }

    pub fn count_flood(&self) {
        self.counters.flood.increment(1);
    }

    /// Has a socket's source looked up soon. The result stays empty if that fails.
    pub fn look_up(&self, tuple: SocketTuple) -> PendingSource {
        let pending = PendingSource::default();
        self.add(|work| work.lookups.push((tuple, pending.clone())));
        pending
    }

    /// Returns whether there was room.
    fn add(&self, add: impl FnOnce(&mut Work)) -> bool {
        let mut state = self.inbox.lock();
        let waiting = state.contents.len();
        if waiting >= MAX_WAITING {
            return false;
        }
        add(&mut state.contents);
        drop(state);
        if waiting == 0 || waiting + 1 == BATCH {
            self.inbox.wake();
        }
        true
    }
}
