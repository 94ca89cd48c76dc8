//! Looks into a tree.

use std::iter;

use super::layout::{self, Children, Tag};
use super::scalar::Scalar;
use crate::policy::objects::Outline;

/// A scalar, a list or a map. Aliases and merge keys have been resolved.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    bytes: &'a [u8],
    at: usize,
}

impl<'a> Node<'a> {
    pub const NULL: Self = Self { bytes: &[Tag::Plain as u8, 0], at: 0 };

    pub(super) fn new(bytes: &'a [u8], at: usize) -> Self {
        Self { bytes, at: layout::resolve(bytes, at) }
    }

    fn tag(self) -> Tag {
        layout::tag(self.bytes, self.at)
    }

    pub(super) fn text(self) -> &'a str {
        str::from_utf8(layout::text(self.bytes, self.at)).expect("only whole strings are written to a tree")
    }

    pub(super) fn scalar(self) -> Option<Scalar<'a>> {
        match self.tag() {
            Tag::Plain => Some(Scalar::of_plain(self.text())),
            Tag::String | Tag::Merge => Some(Scalar::String(self.text())),
            Tag::List | Tag::Map | Tag::Alias => None,
        }
    }

    pub fn is_null(self) -> bool {
        matches!(self.scalar(), Some(Scalar::Null))
    }

    pub fn is_list(self) -> bool {
        self.tag() == Tag::List
    }

    pub fn is_map(self) -> bool {
        self.tag() == Tag::Map
    }

    pub fn as_str(self) -> Option<&'a str> {
        if let Scalar::String(text) = self.scalar()? { Some(text) } else { None }
    }

    pub fn as_f64(self) -> Option<f64> {
        if let Scalar::Number(number) = self.scalar()? { number.as_f64() } else { None }
    }

    /// Anything but a list has none.
    pub fn items(self) -> impl Iterator<Item = Self> + Clone {
        let mut children = if self.is_list() { Children::of(self.bytes, self.at) } else { Children::NONE };
        iter::from_fn(move || Some(Self::new(self.bytes, children.next_item(self.bytes)?)))
    }

    /// Anything but a map has none.
    pub fn entries(self) -> impl Iterator<Item = (&'a str, Self)> {
        self.entry_positions().map(move |(key, value)| (Self { at: key, ..self }.text(), Self::new(self.bytes, value)))
    }

    pub fn find(self, wanted: &str) -> Option<Self> {
        let (_, value) = self.entry_positions().find(|(key, _)| layout::text(self.bytes, *key) == wanted.as_bytes())?;
        Some(Self::new(self.bytes, value))
    }

    /// The value of a key, which is null if there is none.
    pub fn get(self, key: &str) -> Self {
        self.find(key).unwrap_or(Self::NULL)
    }

    fn entry_positions(self) -> impl Iterator<Item = (usize, usize)> {
        let mut children = if self.is_map() { Children::of(self.bytes, self.at) } else { Children::NONE };
        iter::from_fn(move || children.next_entry(self.bytes)).filter(|(key, _)| !layout::is_hidden(self.bytes, *key))
    }
}

impl<'a> Outline<'a> for Node<'a> {
    fn is_null(self) -> bool {
        self.is_null()
    }

    fn as_map(self) -> Option<impl Iterator<Item = (&'a str, Self)>> {
        self.is_map().then(|| self.entries())
    }

    fn as_list(self) -> Option<impl Iterator<Item = Self>> {
        self.is_list().then(|| self.items())
    }
}
