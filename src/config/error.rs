//! Why the settings can't be loaded or written.

use std::fmt;
use std::io;
use std::path::PathBuf;

use serde_json::Value;

use super::document::WrongDocument;
use super::problem::Problem;
use super::yaml;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Unreadable(#[from] yaml::Error),
    #[error("{}: {cause}", path.display())]
    WrongDocument { path: PathBuf, cause: WrongDocument },
    #[error("{place}: invalid value {value}: {problem}")]
    Invalid { place: Place, value: Box<Value>, problem: Problem },
    #[error("cannot write {}: {cause}; check --write-config-to", path.display())]
    Write { path: PathBuf, cause: io::Error },
}

/// Where the user can correct a value.
#[derive(Debug)]
pub enum Place {
    /// The name of a flag, without its dashes.
    Flag(&'static str),
    /// The dotted path of a field, or of a section of fields, in a file.
    File { file: PathBuf, path: String },
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flag(name) => write!(f, "--{name}"),
            Self::File { file, path } => write!(f, "{}: {path}", file.display()),
        }
    }
}
