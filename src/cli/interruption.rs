//! SIGINT and SIGTERM as a flag, for commands that have something to put back.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use signal_hook::consts::{SIGINT, SIGTERM};

/// From here on, these signals don't end the process.
pub fn watch() -> Arc<AtomicBool> {
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        // If this fails, the signal keeps its usual effect.
        let _ = signal_hook::flag::register(signal, interrupted.clone());
    }
    interrupted
}
