//! Takes a file apart into objects, one at a time. A whole `kind: List` as a tree would take many times its size.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::LazyLock;

use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use serde_saphyr::{DuplicateKeyPolicy, Options};

use super::objects::{Collector, Contents};
use crate::config::yaml::{self, Error};

/// How far aliases may blow a document up, beyond its own size.
const ALIAS_NODES: usize = 1 << 20;
const ALIAS_BYTES: usize = 64 << 20;

/// Documents that are also in `earlier` are not parsed again: 10,000 Services in YAML take over a second.
pub fn parse(path: &Path, text: &str, node_name: &str, earlier: Option<&Contents>) -> Result<Contents, Error> {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    let mut collector = Collector::new(path, node_name);
    for (line, document) in split(text) {
        let (hash, before) = (HASHER.hash_one(document), collector.mark());
        collector.line = line;
        if !earlier.is_some_and(|earlier| collector.reuse(hash, earlier)) {
            read(&mut collector, line, document)?;
        }
        collector.remember(hash, line, before);
    }
    Ok(collector.finish())
}

/// JSON is YAML too, but its own parser is much faster and takes several values in a row, as `jq` prints them.
fn read(collector: &mut Collector, line: usize, document: &str) -> Result<(), Error> {
    let start = document.trim_start().strip_prefix(['{', '[']);
    match start.map(|_| serde_json::Deserializer::from_str(document).into_iter().collect()) {
        Some(Ok(values)) => read_json(collector, line, document, values),
        Some(Err(error)) if start.is_some_and(|rest| rest.trim_start().starts_with('"')) => {
            read_yaml(collector, line, document).map_err(|_| json_error(collector.path, line, &error))
        }
        _ => read_yaml(collector, line, document),
    }
}

/// Each document that isn't empty, from its first line with content, and that line's number.
/// YAML allows a marker at the start of a line nowhere else, not even inside a quoted or block scalar.
fn split(text: &str) -> Vec<(usize, &str)> {
    let mut documents = Vec::new();
    let mut open = None;
    let mut end = 0;
    for (index, mut line) in text.split_inclusive('\n').enumerate() {
        let start = end;
        end += line.len();
        let after_marker = line.strip_prefix("---").or_else(|| line.strip_prefix("..."));
        if let Some(rest) = after_marker.filter(|rest| rest.is_empty() || rest.starts_with([' ', '\t', '\n'])) {
            documents.extend(open.take().map(|(number, from)| (number, &text[from..start])));
            line = rest;
        }
        let content = line.trim_start();
        if open.is_none() && !content.is_empty() && !content.starts_with('#') && !line.starts_with("%YAML") {
            open = Some((index + 1, end - line.len()));
        }
    }
    documents.extend(open.map(|(number, from)| (number, &text[from..])));
    documents
}

fn read_json(collector: &mut Collector, mut line: usize, document: &str, values: Vec<&RawValue>) -> Result<(), Error> {
    let mut counted = 0;
    for value in values {
        let offset = value.get().as_ptr().addr() - document.as_ptr().addr();
        line += document[counted..offset].matches('\n').count();
        counted = offset;
        collector.line = line;
        let top = Top(collector).deserialize(&mut serde_json::Deserializer::from_str(value.get()));
        top.map_err(|error| json_error(collector.path, line, &error))??;
    }
    Ok(())
}

fn json_error(path: &Path, first_line: usize, error: &serde_json::Error) -> Error {
    Error::at(path, first_line + error.line().saturating_sub(1), &error.to_string())
}

fn read_yaml(collector: &mut Collector, line: usize, document: &str) -> Result<(), Error> {
    let options = options(document.len());
    serde_saphyr::with_deserializer_from_str_with_options(document, options, |yaml| Top(collector).deserialize(yaml))
        .map_err(|error| Error::from_parser(collector.path, line, &error))?
}

/// The parser's own limits suit a config file, and would stop a List of a few thousand Services.
fn options(size: usize) -> Options {
    // A repeated key is most often a forgotten `---`, and letting the last one win would drop an object.
    let mut options = yaml::options(DuplicateKeyPolicy::Error);
    options.alias_limits.max_total_replayed_events = size + ALIAS_NODES;
    options.budget = serde_saphyr::budget! {
        max_events: 2 * (size + ALIAS_NODES),
        max_nodes: size + ALIAS_NODES,
        max_total_scalar_bytes: size + ALIAS_BYTES,
        max_aliases: size,
        max_anchors: size,
        max_merge_keys: size,
        enforce_alias_anchor_ratio: false,
    };
    options
}

/// A document: an object, a List, a bare array of objects, or nothing.
/// The inner result is for faults of the content, which the parser has no position for.
struct Top<'a, 'b>(&'a mut Collector<'b>);

impl<'de> DeserializeSeed<'de> for Top<'_, '_> {
    type Value = Result<(), Error>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Top<'_, '_> {
    type Value = Result<(), Error>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a Kubernetes object")
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(Ok(()))
    }

    fn visit_str<E>(self, _: &str) -> Result<Self::Value, E> {
        Ok(Err(self.0.broken("found plain text where a Kubernetes object should be")))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
        let items = Items(self.0).visit_seq(items)?;
        Ok(items.and_then(|unnamed| self.0.add_unnamed("List", unnamed)))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut object = Map::new();
        let mut items = None;
        let before = self.0.mark();
        while let Some(key) = map.next_key::<String>()? {
            let repeated = match key.as_str() {
                "items" => items.replace(map.next_value_seed(Items(self.0))?).is_some(),
                _ => object.insert(key.clone(), map.next_value()?).is_some(),
            };
            if repeated {
                return Err(de::Error::custom(format!("the key {key:?} is repeated")));
            }
        }
        // `kubectl` prints `items` before `kind`, so only now is it clear whether they were objects.
        Ok(match (object.get("kind").and_then(Value::as_str), items) {
            (Some(kind), Some(items)) if kind.ends_with("List") => {
                items.and_then(|unnamed| self.0.add_unnamed(kind, unnamed))
            }
            _ => {
                let had_items = self.0.forget_since(before);
                self.0.add(object.into(), had_items)
            }
        })
    }
}

/// Collects the items that name their kind, and returns the others as JSON: a ServiceList's items name none.
struct Items<'a, 'b>(&'a mut Collector<'b>);

impl<'de> DeserializeSeed<'de> for Items<'_, '_> {
    type Value = Result<Vec<String>, Error>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Items<'_, '_> {
    type Value = Result<Vec<String>, Error>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of objects")
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(Ok(Vec::new()))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
        IgnoredAny.visit_map(map)?;
        Ok(Err(self.0.broken("`items` is not a list; start each item with a dash")))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let (mut unnamed, mut added) = (Vec::new(), Ok(()));
        while let Some(item) = items.next_element::<Value>()? {
            if item.get("kind").is_some() {
                // An item may be a List in turn.
                added = added.and(Top(self.0).deserialize(item).map_err(de::Error::custom)?);
            } else if !item.is_null() {
                unnamed.push(item.to_string());
            }
        }
        Ok(added.map(|()| unnamed))
    }
}
