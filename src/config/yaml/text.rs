//! Turns bytes into text and text into lines, and names a place in a file.

use std::borrow::Cow;
use std::iter;
use std::path::Path;

use crate::model::printable;

/// Decodes UTF-8, or the UTF-16 that a byte-order mark announces, as PowerShell's `>` writes it.
///
/// Bytes that are not valid become U+FFFD. That does no harm in a comment, and no valid name has it.
pub fn decode(bytes: Vec<u8>) -> String {
    match encoding_rs::UTF_8.decode(&bytes).0 {
        // Manifests can take hundreds of MiB, so bytes that need no change are not copied.
        Cow::Borrowed(text) if text.len() == bytes.len() => String::from_utf8(bytes).expect("it is valid UTF-8"),
        // The decoder makes room for the worst case.
        text => text.into_owned().into_boxed_str().into(),
    }
}

/// Splits text after each of YAML's line breaks: LF, CRLF and CR. The lines keep their breaks.
pub fn lines(mut text: &str) -> impl Iterator<Item = &str> {
    iter::from_fn(move || {
        let end = match text.bytes().position(|byte| byte == b'\n' || byte == b'\r') {
            Some(at) if text[at..].starts_with("\r\n") => at + 2,
            Some(at) => at + 1,
            None if text.is_empty() => return None,
            None => text.len(),
        };
        let (line, rest) = text.split_at(end);
        text = rest;
        Some(line)
    })
}

pub fn count_line_breaks(text: &str) -> usize {
    lines(text).filter(|line| line.ends_with(['\n', '\r'])).count()
}

/// Formats `FILE:LINE`, as editors take it.
pub fn place(path: &Path, line: usize) -> String {
    format!("{}:{line}", printable(path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_order_mark_picks_the_encoding() {
        for bytes in [&b"a\xc3\xa9"[..], b"\xef\xbb\xbfa\xc3\xa9", b"\xff\xfea\0\xe9\0", b"\xfe\xff\0a\0\xe9"] {
            assert_eq!(decode(bytes.into()), "aé");
        }
        assert_eq!(decode(b"a\xe9".into()), "a\u{fffd}");
        assert_eq!(decode(b"\xff\xfea\0b".into()), "a\u{fffd}");
    }

    #[test]
    fn every_line_break_ends_one_line() {
        let text = "a\nb\r\nc\r\rd";
        assert_eq!(Vec::from_iter(lines(text)), ["a\n", "b\r\n", "c\r", "\r", "d"]);
        assert_eq!(count_line_breaks(text), 4);
    }
}
