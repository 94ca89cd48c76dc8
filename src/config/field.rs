//! One of kube-proxy's settings: its names, its value, and where the value came from.

use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};

use super::error::{Error, Place};
use super::flag::{Flag, Help};
use super::problem::Problem;
use super::value::{FieldType, GoDuration};

pub struct Field<T> {
    pub value: T,
    pub origin: Origin,
    definition: Definition,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Default,
    Flag,
    File,
}

/// How a user sets a field. It has a path, a flag, or both.
#[derive(Clone, Copy, Default)]
pub struct Definition {
    /// The keys that lead to the field in the file, joined by dots.
    pub path: Option<&'static str>,
    /// The name of the flag, without its dashes.
    pub flag: Option<&'static str>,
    /// A flag without help is hidden from `--help`.
    pub help: Option<Help>,
    /// Whether the flag takes effect beside `--config`.
    pub beats_file: bool,
}

/// Begins the definition of a field with this path in the file.
pub fn path(path: &'static str) -> Definition {
    Definition { path: Some(path), ..Definition::default() }
}

/// Begins the definition of a flag that has no counterpart in the file.
pub fn flag_only(name: &'static str) -> Definition {
    Definition::default().flag(name)
}

impl Definition {
    pub fn flag(self, name: &'static str) -> Self {
        Self { flag: Some(name), ..self }
    }

    pub fn help(self, value_name: &'static str, text: &'static str) -> Self {
        Self { help: Some(Help { value_name, text }), ..self }
    }

    pub fn beats_file(self) -> Self {
        Self { beats_file: true, ..self }
    }
}

impl<T: FieldType> Field<T> {
    pub fn new(default: T, definition: Definition) -> Self {
        Self { value: default, origin: Origin::Default, definition }
    }

    /// Rejects the value that the field has now.
    pub fn invalid(&self, problem: Problem) -> InvalidField {
        InvalidField::new(self.definition, self.origin, self.to_json(), problem)
    }

    /// Returns the value of a field that holds a duration, or rejects it if it is negative.
    pub fn duration(&self) -> Result<Duration, InvalidField>
    where
        T: AsRef<GoDuration>,
    {
        self.value.as_ref().to_duration().map_err(|problem| self.invalid(problem))
    }
}

/// A field of any type, for the code that treats all fields alike.
pub trait AnyField {
    fn definition(&self) -> Definition;

    /// Returns the value as a file would hold it, which is `null` if the field is unset.
    fn to_json(&self) -> Value;

    /// Describes the field's flag, if it has one, with the present value as its default.
    fn to_flag(&self) -> Option<Flag>;

    fn set_from_flag(&mut self, text: &str) -> Result<(), InvalidField>;

    fn set_from_file(&mut self, value: &Value) -> Result<(), InvalidField>;
}

impl<T: FieldType> AnyField for Field<T> {
    fn definition(&self) -> Definition {
        self.definition
    }

    fn to_json(&self) -> Value {
        json!(self.value)
    }

    fn to_flag(&self) -> Option<Flag> {
        let default = match self.to_json() {
            Value::String(text) if !text.is_empty() => Some(text),
            literal @ (Value::Number(_) | Value::Bool(true)) => Some(literal.to_string()),
            _ => None,
        };
        Some(Flag {
            name: self.definition.flag?,
            form: T::FLAG_FORM,
            help: self.definition.help,
            default,
            beats_file: self.definition.beats_file,
            check_type: |text| T::from_flag(text).map(|_| ()),
        })
    }

    fn set_from_flag(&mut self, text: &str) -> Result<(), InvalidField> {
        let invalid = |problem| InvalidField::new(self.definition, Origin::Flag, text.into(), problem);
        let value = T::from_flag(text).map_err(invalid)?;
        self.value.update(value);
        self.origin = Origin::Flag;
        Ok(())
    }

    fn set_from_file(&mut self, value: &Value) -> Result<(), InvalidField> {
        if value.is_null() {
            return Ok(());
        }
        let invalid = |problem| InvalidField::new(self.definition, Origin::File, value.clone(), problem);
        if let Some(value) = T::from_file(value).map_err(invalid)? {
            self.value = value;
            self.origin = Origin::File;
        }
        Ok(())
    }
}

/// A rejected value. It becomes an `Error` once the name of the file is known.
pub struct InvalidField {
    path: Option<&'static str>,
    flag: Option<&'static str>,
    origin: Origin,
    value: Box<Value>,
    problem: Problem,
}

impl InvalidField {
    fn new(definition: Definition, origin: Origin, value: Value, problem: Problem) -> Self {
        Self { path: definition.path, flag: definition.flag, origin, value: value.into(), problem }
    }

    /// The error names the file and the field if there is a `file`, unless the value came from a flag that beats it.
    pub fn into_error(self, file: Option<&Path>) -> Error {
        let place = match (file, self.path) {
            (Some(file), Some(path)) if self.origin != Origin::Flag => {
                Place::File { file: file.to_owned(), path: path.to_owned() }
            }
            _ => Place::Flag(self.flag.unwrap_or_default()),
        };
        Error::Invalid { place, value: self.value, problem: self.problem }
    }
}
