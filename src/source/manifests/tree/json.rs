//! Makes the tree of one JSON value, several times as fast as the YAML parser would.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use super::builder::{BuildError, Builder, RepeatedKeys, Tree};
use super::layout::Tag;
use crate::source::manifests::budget::{Budget, Exceeded};

/// Returns `None` if the text has a mistake, which is then the YAML parser's to report.
pub fn parse<'a>(text: &str, budget: &'a Budget) -> Result<Option<Tree<'a>>, Exceeded> {
    let mut copier = Copier { builder: Builder::new(budget), exceeded: None };
    match copier.deserialize(&mut serde_json::Deserializer::from_str(text)) {
        Ok(()) => Ok(Some(copier.builder.finish())),
        Err(_) => copier.exceeded.map_or(Ok(None), Err),
    }
}

struct Copier<'a> {
    builder: Builder<'a>,
    /// serde's error can carry this only as text.
    exceeded: Option<Exceeded>,
}

impl Copier<'_> {
    fn build<E: de::Error>(&mut self, step: impl FnOnce(&mut Builder) -> Result<(), BuildError>) -> Result<(), E> {
        step(&mut self.builder).map_err(|error| {
            if let BuildError::Budget(exceeded) = error {
                self.exceeded = Some(exceeded);
            }
            E::custom(error)
        })
    }

    fn plain<E: de::Error>(&mut self, text: &str) -> Result<(), E> {
        self.build(|builder| builder.scalar(Tag::Plain, text, 0))
    }
}

impl<'de> DeserializeSeed<'de> for &mut Copier<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Copier<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E: de::Error>(self) -> Result<(), E> {
        self.plain("")
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<(), E> {
        self.plain(if value { "true" } else { "false" })
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<(), E> {
        self.plain(&number.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<(), E> {
        self.plain(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<(), E> {
        self.plain(&format!("{number:?}"))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.build(|builder| builder.scalar(Tag::String, text, 0))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        self.build(|builder| builder.begin(Tag::List, 0))?;
        while items.next_element_seed(&mut *self)?.is_some() {}
        self.build(|builder| builder.end(RepeatedKeys::Refuse))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        // At the top, a repeated key may mean that two objects have run together.
        let repeated_keys = if self.builder.depth() == 0 { RepeatedKeys::Refuse } else { RepeatedKeys::LastWins };
        self.build(|builder| builder.begin(Tag::Map, 0))?;
        while entries.next_key_seed(&mut *self)?.is_some() {
            entries.next_value_seed(&mut *self)?;
        }
        self.build(|builder| builder.end(repeated_keys))
    }
}
