//! Sends logs to stderr.

use std::io;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::output::wants_colour;
use crate::config::Logging;

/// This is klog's level for debugging. Clusters commonly run kube-proxy at level 2, and expect few lines from it.
const DEBUG_VERBOSITY: u32 = 4;

pub fn init(logging: Logging) {
    let level = if logging.verbosity >= DEBUG_VERBOSITY { LevelFilter::DEBUG } else { LevelFilter::INFO };
    init_at(level, logging.json);
}

pub fn init_at(level: LevelFilter, json: bool) {
    // The logs of other crates are left out. Their failures arrive as errors, which are reported with a remedy.
    let this_crate = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    // A failed write would itself be reported on stderr, with a macro that panics when that is closed.
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false).log_internal_errors(false);
    let lines = if json {
        lines.with_ansi(false).json().flatten_event(true).boxed()
    } else {
        lines.with_ansi(wants_colour(&io::stderr())).boxed()
    };
    tracing_subscriber::registry().with(lines).with(this_crate).init();
}
