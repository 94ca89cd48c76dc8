//! Reads the KubeProxyConfiguration in a file.

use std::fmt;
use std::path::Path;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

use super::values::{Origin, Values};
use super::{API_VERSION, Error, FIELDS, KIND, yaml};

/// As much as a ConfigMap can hold.
const MAX_BYTES: u64 = 1 << 20;

pub fn read(path: &Path, warnings: &mut Vec<String>) -> Result<Values, Error> {
    let text = yaml::read(path, MAX_BYTES)?;
    let documents: Vec<Node> =
        serde_saphyr::from_str_multiple_with_options(&text, yaml::options(DuplicateKeyPolicy::PassThrough))
            .map_err(|error| yaml::Error::from_parser(path, 1, &error))?;
    let config = choose(documents).map_err(|problem| Error::WrongKind { path: path.to_owned(), problem })?;
    let mut reader = Reader { path, values: Values::of_file(path), warnings };
    reader.section("", config)?;
    Ok(reader.values)
}

/// kubeadm's own input file has our document among others.
fn choose(documents: Vec<Node>) -> Result<Pairs, String> {
    let mappings =
        documents.into_iter().filter_map(|node| if let Node::Map(pairs) = node { Some(pairs) } else { None });
    let (mut ours, others): (Vec<_>, Vec<_>) = mappings.partition(|pairs| pairs.text("kind") == Some(KIND));
    let Some(config) = ours.pop() else {
        let found = others.iter().find_map(|pairs| pairs.text("kind"));
        let found = found.map_or("no kind".to_owned(), |kind| format!("kind {kind:?}"));
        return Err(format!("found {found}; the file must have `kind: {KIND}` and `apiVersion: {API_VERSION}`"));
    };
    if !ours.is_empty() {
        return Err(format!("found {} documents of kind {KIND}; keep one", ours.len() + 1));
    }
    match config.text("apiVersion") {
        Some(API_VERSION) => Ok(config),
        Some(other) => Err(format!("apiVersion {other:?} is not known; use {API_VERSION}")),
        None => Err(format!("found no apiVersion; add `apiVersion: {API_VERSION}`")),
    }
}

struct Reader<'a> {
    path: &'a Path,
    values: Values,
    warnings: &'a mut Vec<String>,
}

impl Reader<'_> {
    /// `prefix` is empty or ends with a dot.
    fn section(&mut self, prefix: &str, pairs: Pairs) -> Result<(), Error> {
        for (key, node) in self.last_of_each(prefix, pairs) {
            let name = format!("{prefix}{key}");
            let inner = format!("{name}.");
            if key.contains('.') {
                self.warn(&name, "is ignored; nest the keys instead of joining them with dots");
            } else if let Some(field) = FIELDS.iter().find(|field| field.path == name && !name.is_empty()) {
                let value = self.value(&inner, node);
                let read = field.kind.read_field(value.clone());
                if let Some(value) = read.map_err(|problem| self.invalid(&name, &value, problem))? {
                    self.values.set(field, value, Origin::File);
                }
            } else if FIELDS.iter().any(|field| field.path.starts_with(&inner)) {
                match node {
                    Node::Map(pairs) => self.section(&inner, pairs)?,
                    Node::Other(Value::Null) => {}
                    Node::Other(value) => return Err(self.invalid(&name, &value, "expected a section of keys".into())),
                }
            } else if name != "kind" && name != "apiVersion" {
                let hint = meant(&key).map(|path| format!("; did you mean {path}?")).unwrap_or_default();
                self.warn(&name, &format!("is not known and is ignored{hint}"));
            }
        }
        Ok(())
    }

    fn value(&mut self, prefix: &str, node: Node) -> Value {
        match node {
            Node::Other(value) => value,
            Node::Map(pairs) => {
                let pairs = self.last_of_each(prefix, pairs).into_iter();
                pairs.map(|(key, node)| (key.clone(), self.value(&format!("{prefix}{key}."), node))).collect()
            }
        }
    }

    fn last_of_each(&mut self, prefix: &str, pairs: Pairs) -> hashlink::LinkedHashMap<String, Node> {
        let mut last = hashlink::LinkedHashMap::new();
        for (key, node) in pairs.0 {
            if last.insert(key.clone(), node).is_some() {
                self.warn(&format!("{prefix}{key}"), "is repeated; the last one counts");
            }
        }
        last
    }

    fn warn(&mut self, name: &str, what: &str) {
        self.warnings.push(format!("{}: field {name:?} {what}", self.path.display()));
    }

    fn invalid(&self, name: &str, value: &Value, problem: String) -> Error {
        Error::Invalid { setting: format!("{}: {name}", self.path.display()), value: value.to_string(), problem }
    }
}

/// The field that `key` names if case and indentation are forgiven, or whose flag it is.
fn meant(key: &str) -> Option<&'static str> {
    let named = |path: &str| path.rsplit('.').next().is_some_and(|last| last.eq_ignore_ascii_case(key));
    let mut fields = FIELDS.iter().filter(|field| !field.path.is_empty() && !key.is_empty());
    fields.find(|field| named(field.path) || field.flag == key).map(|field| field.path)
}

/// Like `Value`, but a mapping keeps repeated keys, so that each can be reported.
#[derive(serde::Deserialize)]
#[serde(untagged)]
enum Node {
    Map(Pairs),
    Other(Value),
}

struct Pairs(Vec<(String, Node)>);

impl Pairs {
    fn text(&self, wanted: &str) -> Option<&str> {
        match self.0.iter().rfind(|(key, _)| key == wanted)? {
            (_, Node::Other(value)) => value.as_str(),
            (_, Node::Map(_)) => None,
        }
    }
}

impl<'de> Deserialize<'de> for Pairs {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Pairs {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a mapping")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((key, node)) = map.next_entry::<Value, Node>()? {
            self.0.push((key.as_str().map_or_else(|| key.to_string(), str::to_owned), node));
        }
        Ok(self)
    }
}
