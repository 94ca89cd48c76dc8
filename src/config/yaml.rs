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
    #[error("cannot read {}: {cause}", printable(path.display()))]
    Read { path: PathBuf, cause: io::Error },
    #[error("{} is larger than the limit of {} MiB", printable(path.display()), limit >> 20)]
    TooLarge { path: PathBuf, limit: u64 },
    #[error(
        "{}: found a NUL byte; the file is damaged, or is UTF-16 without a byte-order mark; save it as UTF-8",
        place(path, *line)
    )]
    Nul { path: PathBuf, line: usize },
    #[error(transparent)]
    Syntax(#[from] SyntaxError),
}

/// A full KubeProxyConfiguration has 200 nodes, and kubeadm's file around it a few hundred more.
const MAX_CONFIG_NODES: usize = 10_000;
const MAX_CONFIG_TEXT_BYTES: usize = 2 << 20;

/// The parser's options for a config file. The limits are for all documents together, and count what aliases repeat.
pub fn options(duplicate_keys: DuplicateKeyPolicy) -> Options {
    options_within(duplicate_keys, MAX_CONFIG_NODES, MAX_CONFIG_TEXT_BYTES)
}

pub fn options_within(duplicate_keys: DuplicateKeyPolicy, max_nodes: usize, max_text_bytes: usize) -> Options {
    serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_nodes: max_nodes,
            max_total_scalar_bytes: max_text_bytes,
            max_recorded_anchor_events: max_nodes,
            max_recorded_anchor_bytes: max_text_bytes,
        },
        duplicate_keys: duplicate_keys,
        emit_comments: false,
        with_snippet: false,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
    }
}

/// Reads the text of a file of at most `limit` bytes.
pub fn read(path: &Path, limit: u64) -> Result<String, Error> {
    let unreadable = |cause| Error::Read { path: path.to_owned(), cause };
    let file = File::open(path).map_err(unreadable)?;
    // This is 0 for a pipe, so the limit is checked again.
    let size = file.metadata().map_err(unreadable)?.len();
    let mut bytes = Vec::new();
    if size <= limit {
        bytes.try_reserve_exact(size as usize).map_err(|cause| unreadable(cause.into()))?;
        file.take(limit + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    }
    if size.max(bytes.len() as u64) > limit {
        return Err(Error::TooLarge { path: path.to_owned(), limit });
    }
    let text = decode(bytes);
    // A crash can leave a file's tail zeroed, which must not pass for its end.
    match text.find('\0') {
        Some(at) => Err(Error::Nul { path: path.to_owned(), line: 1 + count_line_breaks(&text[..at]) }),
        None => Ok(text),
    }
}
