//! Takes a document apart into objects, one at a time. A whole `kind: List` as a tree would take many times its size.
//!
//! Each visitor has an inner result for a [`ContentError`], which a parser's error could carry only as text.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::collector::Collector;
use super::error::ContentError;

/// The items of a list that have no `kind` of their own, as compact JSON. They wait for the kind of their list.
type KindlessItems = Vec<Box<RawValue>>;

/// Reads an object, a List, a bare array of objects, or nothing.
pub struct DocumentVisitor<'a, 'b>(pub &'a mut Collector<'b>);

impl<'de> DeserializeSeed<'de> for DocumentVisitor<'_, '_> {
    type Value = Result<(), ContentError>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for DocumentVisitor<'_, '_> {
    type Value = Result<(), ContentError>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a Kubernetes object")
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(Ok(()))
    }

    fn visit_str<E>(self, _: &str) -> Result<Self::Value, E> {
        Ok(Err(ContentError::PlainText))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
        let items = ItemsVisitor(self.0).visit_seq(items)?;
        self.add_items(None, "", items)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut object = Map::new();
        let mut items = None;
        let before_items = self.0.checkpoint();
        while let Some(key) = map.next_key::<String>()? {
            let is_repeated = match key.as_str() {
                "items" => items.replace(map.next_value_seed(ItemsVisitor(self.0))?).is_some(),
                _ => object.insert(key.clone(), map.next_value()?).is_some(),
            };
            if is_repeated {
                return Err(de::Error::custom(format!("the key {key:?} is repeated")));
            }
        }
        let object = Value::from(object);
        let api_version = object["apiVersion"].as_str();
        let Some(kind) = object["kind"].as_str().filter(|kind| !kind.is_empty()) else {
            return Ok(Err(ContentError::NoKind));
        };
        // `kubectl` prints `items` before `kind`, so only now is it clear whether they were objects.
        match kind.strip_suffix("List") {
            Some(item_kind) => self.add_items(api_version, item_kind, items.unwrap_or(Ok(Vec::new()))),
            None => {
                self.0.roll_back(before_items);
                Ok(self.0.add(api_version, kind, &object))
            }
        }
    }
}

impl DocumentVisitor<'_, '_> {
    /// Adds items as the `kind` that their list gives them: Service in a ServiceList, and none in a plain List.
    fn add_items<E: de::Error>(
        self,
        api_version: Option<&str>,
        kind: &str,
        items: Result<KindlessItems, ContentError>,
    ) -> Result<Result<(), ContentError>, E> {
        let items = match items {
            Ok(items) if kind.is_empty() && !items.is_empty() => return Ok(Err(ContentError::ItemWithoutKind)),
            Ok(items) => items,
            Err(error) => return Ok(Err(error)),
        };
        for item in items {
            let object = serde_json::from_str(item.get()).map_err(E::custom)?;
            if let Err(error) = self.0.add(api_version, kind, &object) {
                return Ok(Err(error));
            }
        }
        Ok(Ok(()))
    }
}

/// Adds the items of a list that have a `kind`, and returns the others.
struct ItemsVisitor<'a, 'b>(&'a mut Collector<'b>);

impl<'de> DeserializeSeed<'de> for ItemsVisitor<'_, '_> {
    type Value = Result<KindlessItems, ContentError>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for ItemsVisitor<'_, '_> {
    type Value = Result<KindlessItems, ContentError>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of objects")
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(Ok(Vec::new()))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
        IgnoredAny.visit_map(map)?;
        Ok(Err(ContentError::ItemsNotAList))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let mut kindless = Vec::new();
        // An error counts only if the object turns out to be a List, so all items are read.
        let mut first_error = Ok(());
        while let Some(item) = items.next_element::<Value>()? {
            if item.get("kind").is_some() {
                // An item may be a List in turn.
                let added = DocumentVisitor(self.0).deserialize(item).map_err(de::Error::custom)?;
                first_error = first_error.and(added);
            } else if !item.is_null() {
                kindless.push(serde_json::value::to_raw_value(&item).map_err(de::Error::custom)?);
            }
        }
        Ok(first_error.map(|()| kindless))
    }
}
