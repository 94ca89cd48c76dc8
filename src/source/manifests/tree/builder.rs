//! Writes a tree from a parser's events, within the budget. It resolves aliases and merge keys, and finds repeated
//! keys.

use std::mem;

use super::layout::{self, Children, HEADER, MAX_TEXT_HEADER, Tag};
use super::node::Node;
use crate::model::printable_within;
use crate::source::manifests::budget::{Budget, Exceeded, Loan, Usage};

/// Trees are read by recursion. `serde_json` has the same limit.
const MAX_DEPTH: usize = 128;
/// What a node counts for when an alias repeats it, beside its text.
const NODE_WEIGHT: usize = 8;
/// The parser keeps the name of each anchor in a map.
const ANCHOR_NAME_BYTES: usize = 80;
const MAX_SHOWN_KEY_BYTES: usize = 150;

#[derive(Debug, thiserror::Error)]
pub enum BuildError {
    #[error(transparent)]
    Budget(#[from] Exceeded),
    #[error("duplicate mapping key {key}; remove one, or put `---` between two objects")]
    RepeatedKey { key: String, line: usize },
    #[error("a key must be a string, not a list or a mapping; quote a value that begins with `{{` or `[`")]
    ComplexKey,
    #[error("the value of `<<` must be a mapping, or a list of mappings")]
    NotMergeable { line: usize },
    #[error("this alias is inside its own anchor")]
    RecursiveAlias,
    #[error("lists and mappings are nested more than {MAX_DEPTH} deep")]
    TooDeep,
}

pub struct Tree<'a> {
    bytes: Vec<u8>,
    loan: Loan<'a>,
}

impl Tree<'_> {
    pub fn root(&self) -> Node<'_> {
        if self.bytes.is_empty() { Node::NULL } else { Node::new(&self.bytes, 0) }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RepeatedKeys {
    Refuse,
    LastWins,
}

/// The number that the parser gives an anchor. It counts from 1, and 0 is for a node without one.
pub type AnchorId = usize;

/// A node that is complete.
#[derive(Clone, Copy)]
struct Written {
    at: usize,
    /// Its size with all aliases written out.
    weight: usize,
    /// How many lists and maps deep it goes.
    depth: usize,
}

/// A list or a map that has begun.
struct Open {
    so_far: Written,
    anchor: AnchorId,
    next: Slot,
    /// Where its part of [`Builder::keys`] begins.
    first_key: usize,
    /// The line of its last `<<`.
    merge_line: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Slot {
    Item,
    Key,
    Value,
}

/// One map may have millions of keys, so this is small.
#[derive(Clone, Copy)]
struct Key {
    at: u32,
    line: u32,
}

pub struct Builder<'a> {
    /// The line of the event that is being added, for errors that show only when its map ends.
    pub line: usize,
    tree: Tree<'a>,
    budget: &'a Budget,
    /// This covers what is dropped once the tree is complete.
    scratch: Loan<'a>,
    open: Vec<Open>,
    /// The keys of all open maps.
    keys: Vec<Key>,
    anchors: Vec<Option<Written>>,
}

impl<'a> Builder<'a> {
    pub fn new(budget: &'a Budget) -> Self {
        let tree = Tree { bytes: Vec::new(), loan: budget.loan() };
        Self { line: 1, tree, budget, scratch: budget.loan(), open: Vec::new(), keys: Vec::new(), anchors: Vec::new() }
    }

    pub fn finish(self) -> Tree<'a> {
        self.tree
    }

    pub fn depth(&self) -> usize {
        self.open.len()
    }

    pub fn expects_key(&self) -> bool {
        self.open.last().is_some_and(|open| open.next == Slot::Key)
    }

    pub fn scalar(&mut self, tag: Tag, text: &str, anchor: AnchorId) -> Result<(), BuildError> {
        // The parser may hold a copy of the text.
        let copy = self.budget.loan();
        copy.take(text.len())?;
        let at = self.push_text(tag, text)?;
        if self.expects_key() {
            self.add_key(at)?;
        }
        self.complete(Written { at, weight: NODE_WEIGHT + text.len(), depth: 0 }, anchor)
    }

    pub fn alias(&mut self, anchor: AnchorId) -> Result<(), BuildError> {
        let target = self.anchors.get(anchor).copied().flatten().ok_or(BuildError::RecursiveAlias)?;
        self.budget.charge(Usage { memory: 0, aliases: target.weight })?;
        if self.depth() + target.depth > MAX_DEPTH {
            return Err(BuildError::TooDeep);
        }
        if !self.expects_key() {
            self.push_header(Tag::Alias, target.at)?;
        } else if target.depth == 0 {
            self.copy_key(target.at)?;
        } else {
            return Err(BuildError::ComplexKey);
        }
        self.complete(target, 0)
    }

    /// Begins a list or a map.
    pub fn begin(&mut self, tag: Tag, anchor: AnchorId) -> Result<(), BuildError> {
        if self.expects_key() {
            return Err(BuildError::ComplexKey);
        }
        if self.depth() == MAX_DEPTH {
            return Err(BuildError::TooDeep);
        }
        let so_far = Written { at: self.push_header(tag, 0)?, weight: NODE_WEIGHT, depth: 1 };
        let next = if tag == Tag::Map { Slot::Key } else { Slot::Item };
        self.open.push(Open { so_far, anchor, next, first_key: self.keys.len(), merge_line: None });
        Ok(())
    }

    /// Ends the innermost list or map.
    pub fn end(&mut self, repeated_keys: RepeatedKeys) -> Result<(), BuildError> {
        let Some(Open { so_far, anchor, first_key, merge_line, .. }) = self.open.pop() else { return Ok(()) };
        let own_end = self.tree.bytes.len();
        if let Some(line) = merge_line {
            layout::close(&mut self.tree.bytes, so_far.at);
            let mut entries = Children::of(&self.tree.bytes, so_far.at);
            while let Some((key, value)) = entries.next_entry(&self.tree.bytes) {
                if layout::tag(&self.tree.bytes, key) == Tag::Merge {
                    self.merge(value, line)?;
                }
            }
        }
        layout::close(&mut self.tree.bytes, so_far.at);
        self.hide_repeated_keys(first_key, own_end, repeated_keys)?;
        self.keys.truncate(first_key);
        self.complete(so_far, anchor)
    }

    fn complete(&mut self, node: Written, anchor: AnchorId) -> Result<(), BuildError> {
        if anchor != 0 {
            self.scratch.take(ANCHOR_NAME_BYTES)?;
            let missing = (anchor + 1).saturating_sub(self.anchors.len());
            self.scratch.reserve(&mut self.anchors, missing)?;
            self.anchors.resize(self.anchors.len() + missing, None);
            self.anchors[anchor] = Some(node);
        }
        if let Some(parent) = self.open.last_mut() {
            parent.so_far.weight += node.weight;
            parent.so_far.depth = parent.so_far.depth.max(node.depth + 1);
            parent.next = match parent.next {
                Slot::Item => Slot::Item,
                Slot::Key => Slot::Value,
                Slot::Value => Slot::Key,
            };
        }
        Ok(())
    }

    fn add_key(&mut self, at: usize) -> Result<(), Exceeded> {
        if layout::tag(&self.tree.bytes, at) != Tag::Merge {
            self.scratch.reserve(&mut self.keys, 1)?;
            self.keys.push(Key { at: at as u32, line: self.line as u32 });
        } else if let Some(map) = self.open.last_mut() {
            map.merge_line = Some(self.line);
            layout::hide(&mut self.tree.bytes, at);
        }
        Ok(())
    }

    /// Keys are compared often, so each is written out.
    fn copy_key(&mut self, original: usize) -> Result<(), Exceeded> {
        let bytes = &mut self.tree.bytes;
        let (at, range) = (bytes.len(), original..layout::end(bytes, original));
        self.tree.loan.reserve(bytes, range.len())?;
        bytes.extend_from_within(range);
        // The original may be hidden, or be a `<<`.
        bytes[at] = if layout::tag(bytes, at) == Tag::Plain { Tag::Plain } else { Tag::String } as u8;
        self.add_key(at)
    }

    /// Appends the entries of a map, or of each map of a list, to the map that is ending.
    fn merge(&mut self, source: usize, line: usize) -> Result<(), BuildError> {
        let source = layout::resolve(&self.tree.bytes, source);
        let node = Node::new(&self.tree.bytes, source);
        if node.is_list() {
            let mut items = Children::of(&self.tree.bytes, source);
            while let Some(item) = items.next_item(&self.tree.bytes) {
                self.merge(item, line)?;
            }
        } else if node.is_map() {
            let mut entries = Children::of(&self.tree.bytes, source);
            while let Some((key, value)) = entries.next_entry(&self.tree.bytes) {
                if !layout::is_hidden(&self.tree.bytes, key) {
                    self.copy_key(key)?;
                    self.push_header(Tag::Alias, layout::resolve(&self.tree.bytes, value))?;
                }
            }
        } else if !node.is_null() {
            return Err(BuildError::NotMergeable { line });
        }
        Ok(())
    }

    /// Leaves one entry for each key of the map that is ending. Those from `own_end` on were merged in, and give way to
    /// any earlier one.
    fn hide_repeated_keys(&mut self, first_key: usize, own_end: usize, policy: RepeatedKeys) -> Result<(), BuildError> {
        let bytes = &mut self.tree.bytes;
        let keys = &mut self.keys[first_key..];
        keys.sort_unstable_by_key(|key| (layout::text(bytes, key.at as usize), key.at));
        let Some(mut winner) = keys.first().copied() else { return Ok(()) };
        let mut first_repeat: Option<Key> = None;
        // YAML tells `1` from `"1"`, so one text may be there in both forms. They are one key to us, as in JSON.
        let mut has_both_forms = false;
        for key in keys[1..].iter().copied() {
            if layout::text(bytes, key.at as usize) != layout::text(bytes, winner.at as usize) {
                (winner, has_both_forms) = (key, false);
            } else if key.at as usize >= own_end {
                layout::hide(bytes, key.at as usize);
            } else if policy == RepeatedKeys::LastWins {
                layout::hide(bytes, mem::replace(&mut winner, key).at as usize);
            } else if !has_both_forms && is_string(bytes, key) != is_string(bytes, winner) {
                has_both_forms = true;
                layout::hide(bytes, mem::replace(&mut winner, key).at as usize);
            } else if first_repeat.is_none_or(|first| key.at < first.at) {
                first_repeat = Some(key);
            }
        }
        let Some(Key { at, line }) = first_repeat else { return Ok(()) };
        let key = printable_within(format_args!("{:?}", Node::new(bytes, at as usize).text()), MAX_SHOWN_KEY_BYTES);
        Err(BuildError::RepeatedKey { key, line: line as usize })
    }

    fn push_text(&mut self, tag: Tag, text: &str) -> Result<usize, Exceeded> {
        let at = self.tree.bytes.len();
        self.tree.loan.reserve(&mut self.tree.bytes, MAX_TEXT_HEADER + text.len())?;
        layout::push_text(&mut self.tree.bytes, tag, text);
        Ok(at)
    }

    fn push_header(&mut self, tag: Tag, position: usize) -> Result<usize, Exceeded> {
        let at = self.tree.bytes.len();
        self.tree.loan.reserve(&mut self.tree.bytes, HEADER)?;
        layout::push_header(&mut self.tree.bytes, tag, position);
        Ok(at)
    }
}

fn is_string(bytes: &[u8], key: Key) -> bool {
    Node::new(bytes, key.at as usize).as_str().is_some()
}
