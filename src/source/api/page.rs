//! Takes the items out of a page of a list while it streams in.
//!
//! A list from the API server's cache is one page, whatever limit was asked for, and ten thousand Pods are 75 MB of
//! JSON. serde can't pause for the next chunk, so this finds where each item ends, and serde gets one at a time.

use super::error::AnswerError;

/// The items are in an array in the page's own object.
const ITEMS_DEPTH: usize = 2;

#[derive(Clone, Copy, Default, PartialEq)]
enum Position {
    #[default]
    OutsideString,
    InString,
    AfterBackslash,
}

pub struct Splitter {
    /// The page without its items. Whoever parses this finds the syntax errors that are in no item.
    envelope: Vec<u8>,
    /// The item that has begun, while the page is at its items.
    item: Option<Vec<u8>>,
    /// The most bytes in an item, and in the envelope.
    limit: usize,
    depth: usize,
    position: Position,
}

impl Splitter {
    pub fn new(limit: usize) -> Self {
        Self { envelope: Vec::new(), item: None, limit, depth: 0, position: Position::default() }
    }

    /// Calls `take` with the JSON of each item that ends in this chunk.
    pub fn push(
        &mut self,
        chunk: &[u8],
        mut take: impl FnMut(&[u8]) -> Result<(), AnswerError>,
    ) -> Result<(), AnswerError> {
        let mut start = 0;
        for (at, &byte) in chunk.iter().enumerate() {
            if !self.is_at_items_level(byte) {
                continue;
            }
            self.keep(&chunk[start..at])?;
            start = at + 1;
            match (&mut self.item, byte) {
                (Some(item), b',') => {
                    take(item)?;
                    item.clear();
                }
                (Some(item), _) => {
                    if !item.trim_ascii().is_empty() {
                        take(item)?;
                    }
                    self.item = None;
                    self.envelope.push(byte);
                }
                (None, _) => {
                    if byte == b'[' && ends_in_items_key(&self.envelope) {
                        self.item = Some(Vec::new());
                    }
                    self.envelope.push(byte);
                }
            }
        }
        self.keep(&chunk[start..])
    }

    /// Returns the page with an empty list of items. A page that was cut short is still cut short.
    pub fn finish(self) -> Vec<u8> {
        self.envelope
    }

    /// Moves on by one byte. Returns whether that opens, divides or closes a value of the page's own object.
    fn is_at_items_level(&mut self, byte: u8) -> bool {
        match (self.position, byte) {
            (Position::InString, b'"') => self.position = Position::OutsideString,
            (Position::InString, b'\\') => self.position = Position::AfterBackslash,
            (Position::InString, _) => {}
            (Position::AfterBackslash, _) | (Position::OutsideString, b'"') => self.position = Position::InString,
            (Position::OutsideString, b'[' | b'{') => {
                self.depth += 1;
                return self.depth == ITEMS_DEPTH;
            }
            (Position::OutsideString, b']' | b'}') => {
                self.depth = self.depth.saturating_sub(1);
                return self.depth == ITEMS_DEPTH - 1;
            }
            (Position::OutsideString, b',') => return self.depth == ITEMS_DEPTH,
            (Position::OutsideString, _) => {}
        }
        false
    }

    fn keep(&mut self, bytes: &[u8]) -> Result<(), AnswerError> {
        let buffer = self.item.as_mut().unwrap_or(&mut self.envelope);
        if buffer.len() + bytes.len() > self.limit {
            return Err(AnswerError::TooLarge);
        }
        buffer.extend_from_slice(bytes);
        Ok(())
    }
}

fn ends_in_items_key(json: &[u8]) -> bool {
    let before_colon = json.trim_ascii_end().strip_suffix(b":");
    let before_key = before_colon.and_then(|json| json.trim_ascii_end().strip_suffix(b"\"items\""));
    before_key.is_some_and(|json| !json.ends_with(b"\\"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::services::tests::any_json;

    /// Returns the envelope and the items.
    fn split(page: &[u8], chunk_size: usize, limit: usize) -> Option<(Value, Vec<Value>)> {
        let mut splitter = Splitter::new(limit);
        let mut items = Vec::new();
        for chunk in page.chunks(chunk_size) {
            let take = |item: &[u8]| {
                items.push(serde_json::from_slice(item).map_err(|error| AnswerError::Json(error.into()))?);
                Ok(())
            };
            splitter.push(chunk, take).ok()?;
        }
        Some((serde_json::from_slice(&splitter.finish()).ok()?, items))
    }

    #[test]
    fn the_limit_is_for_one_item_and_not_for_the_page() {
        let page = json!({"items": vec!["x".repeat(18); 100]}).to_string();
        assert_eq!(split(page.as_bytes(), 7, 20).unwrap().1.len(), 100);
        assert_eq!(split(page.as_bytes(), 7, 19), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(3),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_items_are_those_that_serde_finds_and_a_cut_page_gives_none(
            items in prop::collection::vec(any_json(&["items", "a\"items", "],", "\\", "{["]), 0..5),
            other in any_json(&["items", "\"", "}"]),
            is_pretty: bool,
            chunk_size in 1..50_usize,
            cut: prop::sample::Index,
        ) {
            let mut page = json!({"a\"items": [other], "items": items, "metadata": {"items": [other]}});
            let text = if is_pretty { format!("{page:#}") } else { page.to_string() };
            page["items"] = json!([]);
            prop_assert_eq!(split(text.as_bytes(), chunk_size, usize::MAX), Some((page, items)));
            prop_assert_eq!(split(&text.as_bytes()[..cut.index(text.len())], chunk_size, usize::MAX), None);
        }
    }
}
