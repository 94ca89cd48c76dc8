//! Runs the daemon on a thread of the demo's process.

use std::io;
use std::path::Path;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::process::{Signal, getpid, kill_process};

use crate::cli::wording;
use crate::config::Settings;
use crate::daemon;

/// This is far more than a start takes, to allow for a small board under load.
const START_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot start a thread: {0}")]
    Thread(io::Error),
    #[error("the proxy failed: {0}")]
    Failed(daemon::Error),
    #[error("the proxy did not come up")]
    NotReady,
}

/// The daemon handles SIGINT and SIGTERM itself, and its thread ends after either.
pub struct Proxy {
    thread: JoinHandle<Result<(), daemon::Error>>,
}

impl Proxy {
    /// Returns once the daemon has created `ready_file`, which `settings` must name.
    pub fn start(settings: Settings, ready_file: &Path) -> Result<Self, Error> {
        let wording = wording::for_source(&settings.source);
        let thread = thread::Builder::new().name("control".into()).spawn(move || daemon::run(settings, wording));
        let proxy = Self { thread: thread.map_err(Error::Thread)? };
        let started = Instant::now();
        while !ready_file.exists() {
            if proxy.thread.is_finished() {
                proxy.wait()?;
                return Err(Error::NotReady);
            }
            if started.elapsed() > START_TIMEOUT {
                return Err(Error::NotReady);
            }
            thread::sleep(Duration::from_millis(10));
        }
        Ok(proxy)
    }

    pub fn stop(&self) {
        kill_process(getpid(), Signal::TERM).expect("a process may signal itself");
    }

    pub fn wait(self) -> Result<(), Error> {
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map_err(Error::Failed)
    }
}
