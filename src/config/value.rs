//! The types that a setting can have, and how each is read from a flag and from a file.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Number, Value};

use super::flag::FlagForm;
use super::go_syntax::{parse_bool, parse_int, split_list};
use super::problem::{Expected, Problem};
use crate::model::{DurationError, parse_duration};

/// The type of a setting. It serializes to what a file would hold.
pub trait FieldType: Serialize + Sized + 'static {
    const FLAG_FORM: FlagForm = FlagForm::Single;

    fn from_flag(text: &str) -> Result<Self, Problem>;

    /// Reads a value other than `null`. It returns `None` for the other ways in which kubeadm spells "unset".
    fn from_file(value: &Value) -> Result<Option<Self>, Problem>;

    /// Applies the value of a flag on top of this one.
    fn update(&mut self, from_flag: Self) {
        *self = from_flag;
    }
}

/// An `Option` is the type of a setting that has no default.
impl<T: FieldType> FieldType for Option<T> {
    const FLAG_FORM: FlagForm = T::FLAG_FORM;

    fn from_flag(text: &str) -> Result<Self, Problem> {
        T::from_flag(text).map(Some)
    }

    fn from_file(value: &Value) -> Result<Option<Self>, Problem> {
        Ok(T::from_file(value)?.map(Some))
    }

    fn update(&mut self, from_flag: Self) {
        match (self, from_flag) {
            (Some(earlier), Some(later)) => earlier.update(later),
            (earlier, later) => *earlier = later,
        }
    }
}

/// Returns the problem with a file's `value` where a boolean or a number belongs.
fn not_a_literal(value: &Value, expected: Expected) -> Problem {
    if value.is_string() { Problem::Quoted(expected) } else { Problem::WrongType(expected) }
}

impl FieldType for bool {
    const FLAG_FORM: FlagForm = FlagForm::Switch;

    fn from_flag(text: &str) -> Result<Self, Problem> {
        parse_bool(text)
    }

    fn from_file(value: &Value) -> Result<Option<Self>, Problem> {
        value.as_bool().map(Some).ok_or_else(|| not_a_literal(value, Expected::Bool))
    }
}

/// A whole number from `MIN` to `MAX`.
#[derive(Clone, Copy, Serialize)]
pub struct Int<T, const MIN: i32, const MAX: i32>(pub T);

pub type Count = Int<u32, 0, { i32::MAX }>;
pub type PortNumber = Int<u16, 0, 65535>;

impl<T: TryFrom<i64>, const MIN: i32, const MAX: i32> Int<T, MIN, MAX> {
    const EXPECTED: Expected = Expected::Int { min: MIN, max: MAX };

    fn in_range(number: i64) -> Option<Self> {
        if number < MIN.into() || number > MAX.into() {
            return None;
        }
        T::try_from(number).ok().map(Self)
    }
}

impl<T: TryFrom<i64> + Serialize + 'static, const MIN: i32, const MAX: i32> FieldType for Int<T, MIN, MAX> {
    fn from_flag(text: &str) -> Result<Self, Problem> {
        parse_int(text).and_then(Self::in_range).ok_or(Problem::WrongType(Self::EXPECTED))
    }

    fn from_file(value: &Value) -> Result<Option<Self>, Problem> {
        // Kubernetes turns YAML into JSON first, which turns `10.0` into `10`.
        let whole = value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i64);
        whole.and_then(Self::in_range).map(Some).ok_or_else(|| not_a_literal(value, Self::EXPECTED))
    }
}

impl FieldType for Number {
    fn from_flag(text: &str) -> Result<Self, Problem> {
        text.parse().ok().and_then(Number::from_f64).ok_or(Problem::WrongType(Expected::Number))
    }

    fn from_file(value: &Value) -> Result<Option<Self>, Problem> {
        value.as_number().cloned().map(Some).ok_or_else(|| not_a_literal(value, Expected::Number))
    }
}

impl FieldType for String {
    fn from_flag(text: &str) -> Result<Self, Problem> {
        Ok(text.to_owned())
    }

    fn from_file(value: &Value) -> Result<Option<Self>, Problem> {
        match value.as_str() {
            Some("") => Ok(None),
            Some(text) => Ok(Some(text.to_owned())),
            None => Err(Problem::WrongType(Expected::Text)),
        }
    }
}

/// A duration in Go's syntax. It keeps the user's spelling, which the effective configuration repeats.
#[derive(Clone, Serialize)]
pub struct GoDuration(String);

/// A duration above zero. In a file, zero asks for the default.
#[derive(Clone, Serialize)]
pub struct Period(GoDuration);

impl GoDuration {
    pub fn text(&self) -> &str {
        &self.0
    }

    /// Fails for a negative duration. kube-proxy accepts one in a setting that it doesn't use, so reading a flag or a
    /// file must accept it too.
    pub fn to_duration(&self) -> Result<Duration, Problem> {
        Ok(parse_duration(&self.0)?)
    }

    fn is_zero(&self) -> bool {
        parse_duration(&self.0) == Ok(Duration::ZERO)
    }
}

impl From<&'static str> for GoDuration {
    fn from(literal: &'static str) -> Self {
        Self(literal.to_owned())
    }
}

impl From<&'static str> for Period {
    fn from(literal: &'static str) -> Self {
        Self(literal.into())
    }
}

impl AsRef<GoDuration> for GoDuration {
    fn as_ref(&self) -> &GoDuration {
        self
    }
}

impl AsRef<GoDuration> for Period {
    fn as_ref(&self) -> &GoDuration {
        &self.0
    }
}

impl FieldType for GoDuration {
    fn from_flag(text: &str) -> Result<Self, Problem> {
        // kube-proxy refuses a negative duration only when it checks the settings, after the flags are parsed.
        match parse_duration(text) {
            Ok(_) | Err(DurationError::Negative) => Ok(Self(text.to_owned())),
            Err(error) => Err(error.into()),
        }
    }

    fn from_file(value: &Value) -> Result<Option<Self>, Problem> {
        let duration = match value.as_str() {
            Some("") => return Ok(None),
            Some(text) => Self::from_flag(text)?,
            None if *value == 0 => Self::from("0s"),
            None => return Err(Problem::WrongType(Expected::Duration)),
        };
        Ok(Some(if duration.is_zero() { Self::from("0s") } else { duration }))
    }
}

impl FieldType for Period {
    fn from_flag(text: &str) -> Result<Self, Problem> {
        let duration = GoDuration::from_flag(text)?;
        if duration.is_zero() { Err(Problem::WrongType(Expected::Period)) } else { Ok(Self(duration)) }
    }

    fn from_file(value: &Value) -> Result<Option<Self>, Problem> {
        match GoDuration::from_file(value) {
            Ok(Some(duration)) if !duration.is_zero() => Ok(Some(Self(duration))),
            Ok(_) => Ok(None),
            Err(Problem::WrongType(_)) => Err(Problem::WrongType(Expected::Period)),
            Err(problem) => Err(problem),
        }
    }
}

impl FieldType for Vec<String> {
    const FLAG_FORM: FlagForm = FlagForm::List;

    fn from_flag(text: &str) -> Result<Self, Problem> {
        Ok(split_list(text).map(str::to_owned).collect())
    }

    fn from_file(value: &Value) -> Result<Option<Self>, Problem> {
        Self::deserialize(value).map(Some).map_err(|_| Problem::WrongType(Expected::List))
    }

    fn update(&mut self, from_flag: Self) {
        self.extend(from_flag);
    }
}

/// A gate may have any name, so that the gates of a newer cluster don't stop the proxy.
pub type FeatureGates = BTreeMap<String, bool>;

impl FieldType for FeatureGates {
    const FLAG_FORM: FlagForm = FlagForm::List;

    fn from_flag(text: &str) -> Result<Self, Problem> {
        let parse_gate = |pair: &str| {
            let (name, is_on) = pair.split_once('=')?;
            Some((name.trim().to_owned(), parse_bool(is_on.trim()).ok()?))
        };
        split_list(text).map(parse_gate).collect::<Option<_>>().ok_or(Problem::WrongType(Expected::FeatureGates))
    }

    fn from_file(value: &Value) -> Result<Option<Self>, Problem> {
        Self::deserialize(value).map(Some).map_err(|_| Problem::WrongType(Expected::FeatureGates))
    }

    fn update(&mut self, from_flag: Self) {
        self.extend(from_flag);
    }
}

/// The value of a setting that has several forms and no effect.
#[derive(Serialize)]
pub struct Unchecked(Value);

impl FieldType for Unchecked {
    fn from_flag(text: &str) -> Result<Self, Problem> {
        Ok(Self(text.into()))
    }

    fn from_file(value: &Value) -> Result<Option<Self>, Problem> {
        Ok(Some(Self(value.clone())))
    }
}
