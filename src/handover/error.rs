//! Why a handover failed.

use std::io;

use super::wire::{Step, VERSION};
use crate::model::printable;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the other process went away or did not answer in time: {0}")]
    Io(#[from] io::Error),
    #[error("the other process broke the protocol: {0}")]
    Protocol(#[from] ProtocolError),
    #[error("user {theirs} may not exchange sockets with user {ours}")]
    OtherUser { theirs: u32, ours: u32 },
    #[error("it runs in another network namespace; give each its own --state-dir")]
    OtherNetwork,
    #[error(
        "the running proxy speaks handover version {VERSION} and the new one {offered:?}; stop the running one first"
    )]
    OtherVersion { offered: Vec<u32> },
    /// The running process has refused us, in its own words.
    #[error("{}", printable(reason))]
    Refused { reason: String },
    #[error("its sockets exceed our limit of {limit} file descriptors; raise the limit to the running proxy's")]
    TooManyFds { limit: usize },
}

#[derive(Debug, thiserror::Error)]
pub enum ProtocolError {
    #[error("expected the message {0:?}")]
    Expected(Step),
    #[error("a message of {length} bytes exceeds the limit of {limit}")]
    TooLarge { length: usize, limit: usize },
    #[error("{}", printable(.0))]
    Json(serde_json::Error),
    #[error("bytes in flight are not in base64: {0}")]
    Base64(base64::DecodeError),
    #[error("the file descriptors that came with a message do not match it")]
    WrongFdCount,
}
