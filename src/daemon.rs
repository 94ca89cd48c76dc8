//! Wires the parts: start, apply changes, stop.

use crate::config::Settings;

#[derive(Debug, thiserror::Error)]
#[error("this build has no proxy yet")]
pub struct Error;

pub fn run(_: Settings) -> Result<(), Error> {
    Err(Error)
}

pub fn cleanup() -> Result<(), Error> {
    Err(Error)
}

pub fn init_only(_: &Settings) {}
