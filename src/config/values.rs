//! The value of each setting, and where it came from, so that an error can name what the user wrote.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};

use super::{API_VERSION, Error, FIELDS, Field, KIND};
use crate::model::parse_duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Default,
    Flag,
    File,
}

struct Entry {
    field: &'static Field,
    value: Value,
    origin: Origin,
}

/// Keyed by a field's path, or by the flag where there is no field. Every value has passed its `Kind`'s check.
#[derive(Default)]
pub struct Values {
    file: Option<PathBuf>,
    entries: BTreeMap<&'static str, Entry>,
}

impl Values {
    pub fn of_file(path: &Path) -> Self {
        Self { file: Some(path.to_owned()), ..Self::default() }
    }

    pub fn has_file(&self) -> bool {
        self.file.is_some()
    }

    pub fn set(&mut self, field: &'static Field, value: Value, origin: Origin) {
        self.entries.insert(field.key(), Entry { field, value, origin });
    }

    pub fn set_flag(&mut self, field: &'static Field, value: Value) {
        match (self.entries.get_mut(field.key()).map(|entry| &mut entry.value), value) {
            (Some(Value::Array(all)), Value::Array(more)) => all.extend(more),
            (Some(Value::Object(all)), Value::Object(more)) => all.extend(more),
            // As from `--hostname-override=$(UNSET)`, which must not hide the file's value.
            (_, value) if value == "" && field.beats_file => {}
            (_, value) => self.set(field, value, Origin::Flag),
        }
    }

    pub fn fill_defaults(&mut self) {
        for field in FIELDS {
            if let Some(default) = field.default.filter(|_| !self.entries.contains_key(field.key())) {
                self.set(field, field.kind.parse_flag(default).expect("the defaults are valid"), Origin::Default);
            }
        }
    }

    /// Puts what a setting came to mean in place of what was given, for `effective`.
    pub fn settle(&mut self, key: &str, value: impl Into<Value>) {
        if let Some(entry) = self.entries.get_mut(key) {
            entry.value = value.into();
        }
    }

    pub fn origin(&self, key: &str) -> Origin {
        self.entries.get(key).map_or(Origin::Default, |entry| entry.origin)
    }

    fn get(&self, key: &str) -> &Value {
        debug_assert!(FIELDS.iter().any(|field| field.key() == key), "{key} is no setting");
        self.entries.get(key).map_or(&Value::Null, |entry| &entry.value)
    }

    pub fn text(&self, key: &str) -> &str {
        self.get(key).as_str().unwrap_or_default()
    }

    pub fn list(&self, key: &str) -> Vec<&str> {
        self.get(key).as_array().into_iter().flatten().filter_map(Value::as_str).collect()
    }

    pub fn is_true(&self, key: &str) -> bool {
        *self.get(key) == true
    }

    pub fn number<T: TryFrom<i64>>(&self, key: &str) -> Option<T> {
        self.get(key).as_i64()?.try_into().ok()
    }

    pub fn duration(&self, key: &str) -> Result<Duration, Error> {
        match self.text(key) {
            "" => Ok(Duration::ZERO),
            text => parse_duration(text).map_err(|error| self.invalid(key, error.to_string())),
        }
    }

    pub fn invalid(&self, key: &str, problem: impl Into<String>) -> Error {
        let flag = self.entries.get(key).map_or("", |entry| entry.field.flag);
        let setting = match &self.file {
            Some(path) if self.origin(key) != Origin::Flag => format!("{}: {key}", path.display()),
            _ => format!("--{flag}"),
        };
        Error::Invalid { setting, value: self.get(key).to_string(), problem: problem.into() }
    }

    /// A KubeProxyConfiguration that gives the same settings when it is read back.
    pub fn effective(&self) -> Value {
        let mut config = json!({ "apiVersion": API_VERSION, "kind": KIND });
        for entry in self.entries.values().filter(|entry| !entry.field.path.is_empty()) {
            *entry.field.path.split('.').fold(&mut config, |section, key| &mut section[key]) = entry.value.clone();
        }
        config
    }
}
