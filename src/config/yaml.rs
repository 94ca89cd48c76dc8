//! What the config file and manifests share: text as editors save it, and errors with file and line.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde_saphyr::{DuplicateKeyPolicy, NonFiniteFloatPolicy, Options, UserMessageFormatter};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {cause}", printable(&path.to_string_lossy()))]
    Read { path: PathBuf, cause: io::Error },
    #[error("{} is larger than the limit of {} MiB", printable(&path.to_string_lossy()), limit >> 20)]
    TooLarge { path: PathBuf, limit: u64 },
    #[error("{}: {}", place(path, *line), printable(problem))]
    Syntax { path: PathBuf, line: usize, problem: String },
}

impl Error {
    /// For an error in a text that began on line `first_line` of the file.
    pub fn from_parser(path: &Path, first_line: usize, error: &serde_saphyr::Error) -> Self {
        let line = error.location().map_or(1, |location| location.line().max(1) as usize);
        let message = error.without_snippet().render_with_formatter(&UserMessageFormatter);
        Self::at(path, first_line + line - 1, &message)
    }

    /// Drops the parser's own idea of the position, which may count from the start of one document.
    pub fn at(path: &Path, line: usize, message: &str) -> Self {
        let problem = message.split(" at line ").next().unwrap_or(message).to_owned();
        Self::Syntax { path: path.to_owned(), line, problem }
    }
}

/// `FILE:LINE`, as editors take it.
pub fn place(path: &Path, line: usize) -> String {
    format!("{}:{line}", printable(&path.to_string_lossy()))
}

/// Escapes what could forge a log line or steer a terminal.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.to_string() }).collect()
}

pub fn options(duplicate_keys: DuplicateKeyPolicy) -> Options {
    serde_saphyr::options! {
        duplicate_keys: duplicate_keys,
        emit_comments: false,
        with_snippet: false,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
    }
}

/// The file's text in UTF-8, with `\n` at the end of each line and no byte-order marks.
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
        Some(at) => Err(Error::at(path, text[..at].matches('\n').count() + 1, "found a NUL byte; this is not text")),
        None => Ok(text),
    }
}

fn decode(bytes: Vec<u8>) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.chunks_exact(2).map(|pair| unit([pair[0], pair[1]])).collect::<Vec<_>>())
    };
    // PowerShell's `>` writes UTF-16. Other encodings differ from UTF-8 only in comments and annotations.
    let mut text = match bytes[..] {
        [0xff, 0xfe, ..] | [1..=127, 0, 1..=127, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=127, 0, 1..=127, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()),
    };
    // Files joined by `cat` have marks in the middle too.
    for (from, to) in [("\u{feff}", ""), ("\r\n", "\n"), ("\r", "\n")] {
        if text.contains(from) {
            text = text.replace(from, to);
        }
    }
    text
}
