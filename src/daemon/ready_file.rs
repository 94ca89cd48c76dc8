//! The file of `--ready-file`, which an exec readiness probe looks for.

use std::fs;

use crate::config::Settings;

/// Removes the file that an earlier process may have left.
pub fn remove(settings: &Settings) {
    if let Some(path) = &settings.ready_file {
        let _ = fs::remove_file(path);
    }
}

pub fn write(settings: &Settings) {
    if let Some(path) = &settings.ready_file
        && let Err(error) = fs::write(path, "")
    {
        tracing::warn!("cannot write --ready-file {}: {error}; readiness probes will fail", path.display());
    }
}
