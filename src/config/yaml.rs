//! Reads the YAML files that people write: the config file, manifests and kubeconfigs.

mod syntax;
mod text;

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde_saphyr::{DuplicateKeyPolicy, NonFiniteFloatPolicy, Options};

pub use syntax::SyntaxError;
use text::place;
pub use text::{count_line_breaks, decode, lines};

use crate::model::printable;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {cause}", printable(&path.to_string_lossy()))]
    Read { path: PathBuf, cause: io::Error },
    #[error("{} is larger than the limit of {} MiB", printable(&path.to_string_lossy()), limit >> 20)]
    TooLarge { path: PathBuf, limit: u64 },
    #[error(
        "{}: found a NUL byte; the file is damaged, or is UTF-16 without a byte-order mark; save it as UTF-8",
        place(path, *line)
    )]
    Nul { path: PathBuf, line: usize },
    #[error(transparent)]
    Syntax(#[from] SyntaxError),
}

pub fn options(duplicate_keys: DuplicateKeyPolicy) -> Options {
    serde_saphyr::options! {
        duplicate_keys: duplicate_keys,
        emit_comments: false,
        with_snippet: false,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
    }
}

/// Reads the text of a file of at most `limit` bytes.
pub fn read(path: &Path, limit: u64) -> Result<String, Error> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        .map_err(|cause| Error::Read { path: path.to_owned(), cause })?;
    if bytes.len() as u64 > limit {
        return Err(Error::TooLarge { path: path.to_owned(), limit });
    }
    let text = decode(bytes);
    // A crash can leave a file's tail zeroed, which must not pass for its end.
    match text.find('\0') {
        Some(at) => Err(Error::Nul { path: path.to_owned(), line: 1 + count_line_breaks(&text[..at]) }),
        None => Ok(text),
    }
}
