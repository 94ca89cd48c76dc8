//! Reads a file into the fields of a `KubeProxyConfiguration`, and warns of the keys that it ignores.

use std::path::Path;

use hashlink::LinkedHashMap;
use serde_json::{Map, Value};
use serde_saphyr::DuplicateKeyPolicy;

use super::document::{self, Mapping, Node};
use super::error::{Error, Place};
use super::kube_proxy::KubeProxyConfiguration;
use super::problem::{Expected, Problem};
use super::warning::{IgnoredKey, Warning};
use super::yaml;
use crate::model::printable;

/// A ConfigMap can hold no more than this.
const MAX_BYTES: u64 = 1 << 20;

pub fn read(file: &Path, warnings: &mut Vec<Warning>) -> Result<KubeProxyConfiguration, Error> {
    let text = yaml::read(file, MAX_BYTES)?;
    let documents: Vec<Node> =
        serde_saphyr::from_str_multiple_with_options(&text, yaml::options(DuplicateKeyPolicy::PassThrough))
            .map_err(|error| yaml::Error::from(yaml::SyntaxError::new(file, &text, 1, &error)))?;
    let root = document::choose(documents).map_err(|cause| Error::WrongDocument { path: file.to_owned(), cause })?;
    let mut config = KubeProxyConfiguration::default();
    config.is_from_file = true;
    Reader { file, warnings }.read_section(&mut config, "", root)?;
    Ok(config)
}

struct Reader<'a> {
    file: &'a Path,
    warnings: &'a mut Vec<Warning>,
}

/// In each method, `prefix` is the path of the enclosing mapping with a dot at its end, or empty at the top level.
impl Reader<'_> {
    fn read_section(
        &mut self,
        config: &mut KubeProxyConfiguration,
        prefix: &str,
        section: Mapping,
    ) -> Result<(), Error> {
        for (key, node) in self.last_of_each_key(prefix, section) {
            let path = format!("{prefix}{key}");
            let inner_prefix = format!("{path}.");
            if key.contains('.') {
                self.warn(path, IgnoredKey::Dotted);
                continue;
            }
            if let Some(field) = config.fields_mut().find(|field| field.definition().path == Some(&path)) {
                let value = self.read_value(&inner_prefix, node);
                field.set_from_file(&value).map_err(|invalid| invalid.into_error(Some(self.file)))?;
                continue;
            }
            if is_section(config, &inner_prefix) {
                match node {
                    Node::Mapping(inner) => self.read_section(config, &inner_prefix, inner)?,
                    Node::Other(Value::Null) => {}
                    Node::Other(value) => return Err(self.not_a_section(path, value)),
                }
            } else if path != "kind" && path != "apiVersion" {
                self.warn(path, IgnoredKey::Unknown { suggestion: similar_path(config, &key) });
            }
        }
        Ok(())
    }

    fn read_value(&mut self, prefix: &str, node: Node) -> Value {
        match node {
            Node::Other(value) => value,
            Node::Mapping(mapping) => {
                let mut object = Map::new();
                for (key, node) in self.last_of_each_key(prefix, mapping) {
                    let value = self.read_value(&format!("{prefix}{key}."), node);
                    object.insert(key, value);
                }
                Value::Object(object)
            }
        }
    }

    fn last_of_each_key(&mut self, prefix: &str, mapping: Mapping) -> LinkedHashMap<String, Node> {
        let mut last = LinkedHashMap::new();
        for (key, node) in mapping.0 {
            if last.insert(key.clone(), node).is_some() {
                self.warn(format!("{prefix}{key}"), IgnoredKey::Repeated);
            }
        }
        last
    }

    fn warn(&mut self, path: String, cause: IgnoredKey) {
        self.warnings.push(Warning::KeyIgnored { file: self.file.to_owned(), path: printable(path), cause });
    }

    fn not_a_section(&self, path: String, value: Value) -> Error {
        let place = Place::File { file: self.file.to_owned(), path };
        Error::Invalid { place, value: value.into(), problem: Problem::WrongType(Expected::Section) }
    }
}

fn is_section(config: &KubeProxyConfiguration, prefix: &str) -> bool {
    config.fields().filter_map(|field| field.definition().path).any(|path| path.starts_with(prefix))
}

/// Returns the path of the field that `key` names if case and indentation are ignored, or whose flag `key` is.
fn similar_path(config: &KubeProxyConfiguration, key: &str) -> Option<&'static str> {
    for definition in config.fields().map(|field| field.definition()) {
        let Some(path) = definition.path else { continue };
        let last_key = path.rsplit_once('.').map_or(path, |(_, last_key)| last_key);
        if last_key.eq_ignore_ascii_case(key) || definition.flag == Some(key) {
            return Some(path);
        }
    }
    None
}
