//! Deserializes a node, and charges the budget before each allocation. A field that the type ignores costs nothing.

use std::cell::Cell;
use std::fmt::Display;

use serde::de::value::BorrowedStrDeserializer;
use serde::de::{self, DeserializeSeed, Deserializer, Expected, MapAccess, SeqAccess, Unexpected, Visitor};

use super::node::Node;
use super::scalar::Scalar;
use crate::model::{printable, printable_within};
use crate::source::manifests::budget::{Budget, Exceeded, Loan};

/// An item of a list costs this beside its own size: its blocks on the heap, and its compact form or a notice about it.
const ITEM_BYTES: usize = 112;
/// A `BTreeMap` allocates room for eleven entries at once.
const MAP_BYTES: usize = 640;
const ENTRY_BYTES: usize = 160;
/// A string may be copied into the parsed object, into a notice, and twice more on that notice's way to the log.
const STRING_COPIES: usize = 4;
/// About what the compact form of an object keeps for an item or an entry, beside its text.
const KEPT_PART_BYTES: usize = 32;
const MAX_PROBLEM_BYTES: usize = 300;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Budget(#[from] Exceeded),
    /// A node does not suit its type. The path has the form `.spec.ports[0]`, and the problem is in serde's words.
    #[error("{problem}")]
    Mismatch { path: String, problem: String },
}

impl ReadError {
    /// Extends the path as the error passes up through a map or a list. `serde_path_to_error` would do that with a
    /// second copy of each type's parser, and the program's code is half of its memory.
    fn below(mut self, step: impl Display) -> Self {
        if let Self::Mismatch { path, .. } = &mut self {
            path.insert_str(0, &printable(step));
        }
        self
    }
}

impl de::Error for ReadError {
    fn custom<T: Display>(message: T) -> Self {
        Self::Mismatch { path: String::new(), problem: printable_within(message, MAX_PROBLEM_BYTES) }
    }

    fn invalid_type(found: Unexpected, expected: &dyn Expected) -> Self {
        let found = if found == Unexpected::Unit { Unexpected::Other("null") } else { found };
        Self::custom(format_args!("invalid type: {found}, expected {expected}"))
    }
}

/// Says whether to read an entry of a map. `parent` is the nearest key above that map.
pub type Filter = fn(parent: &str, key: &str, value: Node) -> bool;

/// The memory is charged until this is dropped.
pub struct Meter<'a> {
    loan: Loan<'a>,
    filter: Cell<Filter>,
    kept_bytes: Cell<usize>,
}

impl<'a> Meter<'a> {
    pub fn new(budget: &'a Budget, filter: Filter) -> Self {
        Self { loan: budget.loan(), filter: filter.into(), kept_bytes: Cell::new(0) }
    }

    /// Starts again, once all that was read has been dropped.
    pub fn restart(&self, filter: Filter) {
        self.loan.give_back();
        self.kept_bytes.set(0);
        self.filter.set(filter);
    }

    pub fn deserializer(&'a self, node: Node<'a>) -> impl Deserializer<'a, Error = ReadError> {
        Metered { meter: self, parent: "", node }
    }

    /// Estimates the size of the compact form of what has been read.
    pub fn kept_bytes(&self) -> usize {
        self.kept_bytes.get()
    }

    fn charge(&self, bytes: usize, kept_bytes: usize) -> Result<(), Exceeded> {
        self.kept_bytes.set(self.kept_bytes() + kept_bytes);
        self.loan.take(bytes)
    }
}

#[derive(Clone, Copy)]
struct Metered<'a> {
    meter: &'a Meter<'a>,
    parent: &'a str,
    node: Node<'a>,
}

/// What a map is read into.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Target {
    /// It keeps no key.
    Struct,
    Map,
}

impl<'a> Metered<'a> {
    fn visit_map<V: Visitor<'a>>(self, target: Target, visitor: V) -> Result<V::Value, ReadError> {
        let entries = self.node.entries().filter(|(key, value)| self.meter.filter.get()(self.parent, key, *value));
        visitor.visit_map(Entries { entries, target, value: self })
    }
}

impl<'a> Deserializer<'a> for Metered<'a> {
    type Error = ReadError;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, ReadError> {
        match self.node.scalar() {
            Some(Scalar::Null) => visitor.visit_unit(),
            Some(Scalar::Bool(value)) => visitor.visit_bool(value),
            Some(Scalar::Number(number)) => match (number.as_u64(), number.as_i64()) {
                (Some(whole), _) => visitor.visit_u64(whole),
                (None, Some(whole)) => visitor.visit_i64(whole),
                (None, None) => visitor.visit_f64(number.as_f64().unwrap_or_default()),
            },
            Some(Scalar::String(text)) => {
                self.meter.charge(STRING_COPIES * text.len(), text.len())?;
                visitor.visit_borrowed_str(text)
            }
            None if self.node.is_list() => {
                let items = self.node.items();
                visitor.visit_seq(Items { length: items.clone().count(), taken: 0, items, list: self })
            }
            None => {
                self.meter.charge(MAP_BYTES, 0)?;
                self.visit_map(Target::Map, visitor)
            }
        }
    }

    fn deserialize_struct<V: Visitor<'a>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, ReadError> {
        if self.node.is_map() { self.visit_map(Target::Struct, visitor) } else { self.deserialize_any(visitor) }
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, ReadError> {
        if self.node.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(self, _: &str, visitor: V) -> Result<V::Value, ReadError> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_ignored_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, ReadError> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        <V: Visitor<'a>>
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct seq tuple
        tuple_struct map enum identifier
    }
}

struct Items<'a, I> {
    list: Metered<'a>,
    items: I,
    length: usize,
    taken: usize,
}

impl<'a, I: Iterator<Item = Node<'a>>> SeqAccess<'a> for Items<'a, I> {
    type Error = ReadError;

    fn next_element_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<Option<S::Value>, ReadError> {
        let Some(node) = self.items.next() else { return Ok(None) };
        let index = self.taken;
        self.taken += 1;
        // All items are charged at once, so that a list which is too long is refused before it has cost anything.
        if index == 0 {
            let item_bytes = size_of::<S::Value>() + ITEM_BYTES;
            let kept_bytes = self.length.saturating_mul(KEPT_PART_BYTES);
            self.list.meter.charge(self.length.saturating_mul(item_bytes), kept_bytes)?;
        }
        let item = seed.deserialize(Metered { node, ..self.list });
        item.map(Some).map_err(|error| error.below(format_args!("[{index}]")))
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.length - self.taken)
    }
}

struct Entries<'a, I> {
    entries: I,
    target: Target,
    /// The value of the last key.
    value: Metered<'a>,
}

impl<'a, I: Iterator<Item = (&'a str, Node<'a>)>> MapAccess<'a> for Entries<'a, I> {
    type Error = ReadError;

    fn next_key_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<Option<S::Value>, ReadError> {
        let Some((key, node)) = self.entries.next() else { return Ok(None) };
        if self.target == Target::Map {
            self.value.meter.charge(ENTRY_BYTES + STRING_COPIES * key.len(), KEPT_PART_BYTES + key.len())?;
        }
        self.value = Metered { parent: key, node, ..self.value };
        let parsed = seed.deserialize(BorrowedStrDeserializer::<ReadError>::new(key));
        parsed.map(Some).map_err(|error| error.below(format_args!(".{key}")))
    }

    fn next_value_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<S::Value, ReadError> {
        seed.deserialize(self.value).map_err(|error| error.below(format_args!(".{}", self.value.parent)))
    }
}
