//! Why rules could not be read or written.

use std::io;

use crate::model::InterceptMode;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} takes our rules but writes other ones")]
    Garbled(String),
    #[error("the program {0} is not on PATH")]
    Missing(String),
    #[error("{program} failed: {message}")]
    Failed { program: String, message: String },
    #[error("cannot {action}: {source}")]
    Kernel { action: String, source: io::Error },
    #[error("the nat table of {0} has rules that can't be read, as {0}-save is not on PATH")]
    Unread(String),
    #[error("{0}, and some of them are ours; install it and run --cleanup again")]
    NotCleaned(Box<Error>),
    #[error("{0}")]
    NoFlavour(String),
    #[error("before Linux 4.18 its NAT can't share a node with that of iptables, and this is Linux {0}")]
    KernelTooOld(String),
    #[error("the node's routing takes no rule or route of this family")]
    NoRouting,
    #[error("the chain's name can't be written safely")]
    OddName,
    #[error("cannot intercept with {mode}: {source}; leave --intercept out to take the best way that works here")]
    Unavailable { mode: InterceptMode, source: Box<Error> },
}

pub fn failed_to(action: impl Into<String>) -> impl FnOnce(io::Error) -> Error {
    |source| Error::Kernel { action: action.into(), source }
}
