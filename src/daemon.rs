//! Wires the parts together, and owns the life cycle of the process: start, serve, hand over, stop.
//!
//! `life_cycle` decides what the process does next, and `process` does it. While it serves, `proxy` is the main loop.

mod attachment;
mod auditor;
mod beside;
mod cleanup;
mod cluster_state;
mod control;
mod drain;
mod earlier_marks;
mod error;
mod frozen_copies;
mod life_cycle;
mod liveness;
mod lost_addresses;
mod node_lock;
mod parts;
mod presence;
mod process;
mod proxy;
mod ready_file;
mod rule_progress;
mod signals;
mod sockets;
mod standby;
mod successors;
mod supervise;
mod unseen_policies;
mod watchdog;

use std::path::Path;
use std::time::Duration;

pub use cleanup::cleanup;
pub use error::Error;

use crate::config::Settings;
use crate::connections::ConnectionLog;
use crate::diagnose::Wording;
use crate::intercept::tuning;
use crate::{keeper, stats, sys};

/// Growing the table of file descriptors stalls every thread, so it gets this size while there is only one.
const INITIAL_FD_TABLE: usize = 32 << 10;

/// Serves until SIGTERM or SIGINT. `wording` puts findings into words, for the log and the control socket.
pub fn run(settings: Settings, wording: Wording) -> Result<(), Error> {
    supervise::exit_on_panic();
    sys::keep_no_large_blocks();
    ready_file::remove(settings.ready_file.as_deref());
    sys::process::raise_fd_limit();
    sys::process::grow_fd_table(INITIAL_FD_TABLE);
    if let Some(score) = settings.oom_score_adj {
        tuning::set_oom_score(score);
    }
    stats::node::install();
    // This fails before a running proxy has been asked for anything. It is dropped last, which writes the last lines.
    let log = ConnectionLog::start(settings.connection_log.as_deref())?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(Error::starting("the main loop"))?;
    let result = runtime.block_on(process::run(&settings, wording, log.as_ref().map(ConnectionLog::sender)));
    runtime.shutdown_background();
    result
}

/// Runs the keeper until SIGTERM or SIGINT.
pub fn keep(state_dir: &Path, timeout: Duration, ready_file: Option<&Path>) -> Result<(), keeper::StartError> {
    ready_file::remove(ready_file);
    keeper::run(state_dir, timeout, || ready_file::write(ready_file))
}

pub fn init_only(settings: &Settings) {
    tuning::apply(settings);
}
