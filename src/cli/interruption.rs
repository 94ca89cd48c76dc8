//! Turns SIGINT and SIGTERM into a flag, for commands that must clean up before they exit.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use signal_hook::consts::{SIGINT, SIGTERM};

/// Returns a flag that either signal sets. From this call on, the signals no longer end the process.
pub fn watch() -> Arc<AtomicBool> {
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        // If the registration fails, the signal keeps its usual effect.
        let _ = signal_hook::flag::register(signal, interrupted.clone());
    }
    interrupted
}
