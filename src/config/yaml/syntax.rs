//! An error of the YAML parser, with its place in the file and the line that it is about.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use serde_saphyr::{Error as ParserError, MessageFormatter, UserMessageFormatter};

use super::text::{lines, place};
use crate::model::{is_invisible, printable, printable_within};

/// The most characters that are quoted of a line. A whole file of JSON may be one line.
const MAX_QUOTE_CHARS: usize = 100;
/// The most bytes that are shown of the parser's message, which may hold a key or a value.
const MAX_MESSAGE_BYTES: usize = 200;

#[derive(Debug, thiserror::Error)]
pub struct SyntaxError {
    path: PathBuf,
    line: usize,
    /// What the parser said.
    message: String,
    quotes: Vec<(usize, Quote)>,
}

#[derive(Debug)]
enum Quote {
    Text(String),
    /// The line may hold a secret. Only its first invisible character is told, if it has one.
    Withheld(Option<char>),
}

impl SyntaxError {
    /// Describes an error in `text`, which begins on line `first_line` of the file.
    pub fn new(path: &Path, text: &str, first_line: usize, error: &ParserError) -> Self {
        Self::at(path, text, first_line, position_of(error), message_of(error))
    }

    /// Like `new`, for an error at a line and column of `text`.
    pub fn at(path: &Path, text: &str, first_line: usize, position: (usize, usize), message: impl Display) -> Self {
        Self::quoting(path, text, first_line, position, message, |_| true)
    }

    /// Describes an error in a file with secrets. It quotes only a line that `is_public` accepts, and no value.
    pub fn without_secrets(path: &Path, text: &str, error: &ParserError, is_public: fn(&str) -> bool) -> Self {
        let mut described = Self::quoting(path, text, 1, position_of(error), message_of(error), is_public);
        match error.original_error() {
            // The parser's messages for these hold no value from the file.
            ParserError::ExternalMessage { .. }
            | ParserError::Eof { .. }
            | ParserError::Unexpected { .. }
            | ParserError::InvalidScalar { .. }
            | ParserError::NullIntoString { .. }
            | ParserError::UnknownAnchor { .. }
            | ParserError::DuplicateMappingKey { .. }
            | ParserError::SerdeMissingField { .. } => {}
            ParserError::SerdeInvalidType { expected, .. } | ParserError::SerdeInvalidValue { expected, .. } => {
                described.message = format!("expected {expected}");
            }
            _ => described.message = "this value can't be used here".into(),
        }
        described
    }

    fn quoting(
        path: &Path,
        text: &str,
        first_line: usize,
        (line, column): (usize, usize),
        message: impl Display,
        is_public: fn(&str) -> bool,
    ) -> Self {
        let index = line.saturating_sub(1);
        let mut quotes = Vec::new();
        for (index, line) in lines_to_quote(text, index) {
            let quote = if is_public(line) {
                Quote::Text(excerpt(line, column, MAX_QUOTE_CHARS))
            } else {
                Quote::Withheld(line.chars().find(|character| is_invisible(*character)))
            };
            quotes.push((first_line + index, quote));
        }
        let message = printable_within(message, MAX_MESSAGE_BYTES);
        Self { path: path.to_owned(), line: first_line + index, message, quotes }
    }
}

impl Display for SyntaxError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", place(&self.path, self.line), self.message)?;
        for (line, quote) in &self.quotes {
            match quote {
                Quote::Text(text) => write!(f, "; line {line} reads `{text}`")?,
                Quote::Withheld(None) => write!(f, "; line {line} may hold a secret and is not shown")?,
                Quote::Withheld(Some(character)) => {
                    write!(
                        f,
                        "; line {line} may hold a secret and is not shown, but it has the invisible {character:?}"
                    )?;
                }
            }
        }
        Ok(())
    }
}

fn position_of(error: &ParserError) -> (usize, usize) {
    error.location().map_or((0, 0), |location| (location.line() as usize, location.column() as usize))
}

fn message_of(error: &ParserError) -> impl Display {
    UserMessageFormatter.format_message(error.original_error())
}

/// Picks the line at `error_index`, and the line with content before it if that may be the cause.
///
/// The parser takes a line with no plain space after its colon for the start of a scalar, and fails only at the next
/// line's colon. A pasted no-break space does that, and so does a `//` comment in JSON.
fn lines_to_quote(text: &str, error_index: usize) -> Vec<(usize, &str)> {
    let mut picked = Vec::new();
    for (index, line) in lines(text).enumerate().take(error_index + 1) {
        let line = line.trim_end_matches(['\n', '\r']);
        let content = line.trim_start_matches(' ');
        if content.is_empty() {
            continue;
        }
        if index == error_index {
            picked.push((index, line));
        } else if !content.starts_with('#') {
            picked.clear();
            let has_key = line.contains(": ") || line.ends_with(':');
            if !has_key || line.contains(is_invisible) {
                picked.push((index, line));
            }
        }
    }
    picked
}

/// Escapes at most `limit` characters of `text`, from around `column`.
fn excerpt(text: &str, column: usize, limit: usize) -> String {
    let length = text.chars().count();
    let start = column.saturating_sub(limit / 2).min(length.saturating_sub(limit));
    let part: String = text.chars().skip(start).take(limit).collect();
    let before = if start > 0 { "..." } else { "" };
    let after = if start + limit < length { "..." } else { "" };
    format!("{before}{}{after}", printable(&part))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn describe(text: &str) -> String {
        let error = serde_saphyr::from_str::<serde_json::Value>(text).unwrap_err();
        SyntaxError::new(Path::new("f"), text, 11, &error).to_string()
    }

    #[test]
    fn the_line_is_quoted_whatever_ends_it() {
        for line_break in ["\n", "\r\n", "\r"] {
            let said = describe(&["a: 1", "b: c: d", "e: 2"].join(line_break));
            assert!(said.starts_with("f:12: ") && said.ends_with("; line 12 reads `b: c: d`"), "{said}");
        }
    }

    #[test]
    fn a_no_break_space_is_shown_wherever_the_parser_stops() {
        for text in ["a:\n  b:\u{a0}1\n\n  c: 2\n", "a: 1\nb:\u{a0}1\n# c\nc: 2\n", "a: 1\nb:\u{a0}1\n"] {
            let said = describe(text);
            assert!(said.contains("line 12 reads `") && said.contains(r"b:\u{a0}1`"), "{said}");
        }
    }

    #[test]
    fn a_line_that_runs_on_into_the_next_is_shown() {
        let said = describe("a:\n  b:1\n  c: 2\n");
        assert!(said.ends_with("; line 12 reads `  b:1`; line 13 reads `  c: 2`"), "{said}");
    }

    #[test]
    fn a_long_line_is_quoted_around_the_error() {
        let said = describe(&format!("[{0}@oops, {0}]", "é, ".repeat(1000)));
        assert!(said.contains("`...") && said.contains("@oops") && said.ends_with("...`"), "{said}");
        assert!(said.chars().count() < 2 * MAX_QUOTE_CHARS, "{said}");
    }
}
