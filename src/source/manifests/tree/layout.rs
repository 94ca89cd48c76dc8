//! The bytes of a tree. Each node begins with its [`Tag`], and a position is an index into the bytes.
//!
//! | Tag | What follows |
//! | --- | --- |
//! | `List`, `Map` | The position of its end in four bytes, then its items, or each key and its value |
//! | `Alias` | The position of another node, which is no alias, in four bytes |
//! | Any other | The length of a text in one byte, or `LONG` and four bytes; then that text |

const LONG: u8 = u8::MAX;
/// The size of a tag with a position.
pub const HEADER: usize = 5;
/// The most bytes that stand before a text.
pub const MAX_TEXT_HEADER: usize = 6;
/// This bit in the tag of a key hides the entry. An alias may still lead to its key or its value.
const HIDDEN: u8 = 0x80;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tag {
    /// A scalar without quotes, whose text decides its type.
    Plain,
    String,
    /// The key `<<`.
    Merge,
    List,
    Map,
    Alias,
}

pub fn push_text(bytes: &mut Vec<u8>, tag: Tag, text: &str) {
    bytes.push(tag as u8);
    if text.len() < LONG.into() {
        bytes.push(text.len() as u8);
    } else {
        bytes.push(LONG);
        bytes.extend_from_slice(&to_word(text.len()));
    }
    bytes.extend_from_slice(text.as_bytes());
}

pub fn push_header(bytes: &mut Vec<u8>, tag: Tag, position: usize) {
    bytes.push(tag as u8);
    bytes.extend_from_slice(&to_word(position));
}

/// Makes the list or map at `at` end where the bytes end now.
pub fn close(bytes: &mut [u8], at: usize) {
    let end = to_word(bytes.len());
    bytes[at + 1..at + HEADER].copy_from_slice(&end);
}

pub fn hide(bytes: &mut [u8], key: usize) {
    bytes[key] |= HIDDEN;
}

pub fn is_hidden(bytes: &[u8], key: usize) -> bool {
    bytes[key] & HIDDEN != 0
}

pub fn tag(bytes: &[u8], at: usize) -> Tag {
    [Tag::Plain, Tag::String, Tag::Merge, Tag::List, Tag::Map, Tag::Alias][usize::from(bytes[at] & !HIDDEN)]
}

/// The node that an alias leads to, or else the node itself.
pub fn resolve(bytes: &[u8], at: usize) -> usize {
    if tag(bytes, at) == Tag::Alias { word(bytes, at + 1) } else { at }
}

pub fn text(bytes: &[u8], at: usize) -> &[u8] {
    let start = at + if bytes[at + 1] == LONG { MAX_TEXT_HEADER } else { 2 };
    &bytes[start..end(bytes, at)]
}

pub fn end(bytes: &[u8], at: usize) -> usize {
    match tag(bytes, at) {
        Tag::List | Tag::Map => word(bytes, at + 1),
        Tag::Alias => at + HEADER,
        _ if bytes[at + 1] == LONG => at + MAX_TEXT_HEADER + word(bytes, at + 2),
        _ => at + 2 + usize::from(bytes[at + 1]),
    }
}

/// A budget is at most 2 GiB, so every position and length fits.
fn to_word(number: usize) -> [u8; 4] {
    (number as u32).to_le_bytes()
}

fn word(bytes: &[u8], at: usize) -> usize {
    u32::from_le_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]]) as usize
}

/// Walks what a list or a map holds. It does not borrow the bytes, so they can grow meanwhile.
#[derive(Clone, Copy)]
pub struct Children {
    next: usize,
    end: usize,
}

impl Children {
    pub const NONE: Self = Self { next: 0, end: 0 };

    pub fn of(bytes: &[u8], parent: usize) -> Self {
        Self { next: parent + HEADER, end: end(bytes, parent) }
    }

    pub fn next_item(&mut self, bytes: &[u8]) -> Option<usize> {
        if self.next >= self.end {
            return None;
        }
        let item = self.next;
        self.next = end(bytes, item);
        Some(item)
    }

    /// Returns a key and its value, also if they are hidden.
    pub fn next_entry(&mut self, bytes: &[u8]) -> Option<(usize, usize)> {
        Some((self.next_item(bytes)?, self.next_item(bytes)?))
    }
}
