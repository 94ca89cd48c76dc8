//! The types of settings. A flag's text is turned into the value that the file would hold.

use serde_json::{Map, Number, Value};

use crate::model::parse_duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Bool,
    /// With its least and greatest value.
    Int(i32, i32),
    Float,
    Text,
    /// Zero is a value like any other.
    Duration,
    /// A duration above zero. In a file, zero asks for the default.
    Period,
    List,
    /// `Name=bool` pairs. Any name will do, so that a newer cluster's gates don't stop us.
    Gates,
    /// Has several forms and no effect.
    Unchecked,
}

impl Kind {
    /// Whether a repeated flag adds to its value instead of replacing it.
    pub fn accumulates(self) -> bool {
        matches!(self, Self::List | Self::Gates)
    }

    /// The error says what was expected.
    pub fn parse_flag(self, text: &str) -> Result<Value, String> {
        let items = || text.split(',').map(|item| item.trim().trim_matches('"')).filter(|item| !item.is_empty());
        let value = match self {
            Self::Bool => parse_bool(text).ok().map(Value::from),
            Self::Int(..) => parse_int(text).map(Value::from),
            Self::Float => text.parse().ok().and_then(Number::from_f64).map(Value::from),
            Self::Text | Self::Duration | Self::Period | Self::Unchecked => Some(text.into()),
            Self::List => Some(items().collect()),
            Self::Gates => items().map(parse_gate).collect::<Option<Map<_, _>>>().map(Value::from),
        };
        let value = value.ok_or_else(|| self.expected())?;
        self.check(&value)?;
        Ok(value)
    }

    /// `None` if the file leaves the setting unset, which kubeadm spells in several ways.
    pub(super) fn read_field(self, value: Value) -> Result<Option<Value>, String> {
        let zero = value == 0 || value.as_str().is_some_and(|text| parse_duration(text).is_ok_and(|d| d.is_zero()));
        match self {
            _ if value.is_null() => Ok(None),
            Self::Text | Self::Duration | Self::Period if value == "" => Ok(None),
            Self::Period if zero => Ok(None),
            Self::Duration if zero => Ok(Some("0s".into())),
            Self::Bool | Self::Int(..) | Self::Float if value.is_string() => {
                Err(format!("{}, without quotes", self.expected()))
            }
            // Kubernetes turns YAML into JSON first, and `10.0` into `10` with it.
            Self::Int(..) if value.is_f64() && value.as_f64().is_some_and(|n| n.fract() == 0.0) => {
                self.read_field(value.as_f64().map(|n| n as i64).into())
            }
            _ => self.check(&value).map(|()| Some(value)),
        }
    }

    fn check(self, value: &Value) -> Result<(), String> {
        let fits = match (self, value) {
            (Self::Bool, Value::Bool(_)) | (Self::Float, Value::Number(_)) => true,
            (Self::Text, Value::String(_)) | (Self::Unchecked, _) => true,
            (Self::Int(min, max), _) => value.as_i64().is_some_and(|n| (min.into()..=max.into()).contains(&n)),
            (Self::Duration | Self::Period, Value::String(text)) => {
                // A negative one is refused only where it has an effect, by `Values::duration`.
                let size = text.strip_prefix('-').map_or(text.clone(), |size| format!("+{size}"));
                !parse_duration(&size).map_err(|error| error.to_string())?.is_zero() || self == Self::Duration
            }
            (Self::List, Value::Array(items)) => items.iter().all(Value::is_string),
            (Self::Gates, Value::Object(gates)) => gates.values().all(Value::is_boolean),
            _ => false,
        };
        if fits { Ok(()) } else { Err(self.expected()) }
    }

    fn expected(self) -> String {
        match self {
            Self::Bool => "expected true or false".into(),
            Self::Int(min, max) => format!("expected a whole number from {min} to {max}"),
            Self::Float => "expected a number".into(),
            Self::Text | Self::Unchecked => "expected one string; put it in quotes".into(),
            Self::Duration => "expected a duration with its unit, such as 30s".into(),
            Self::Period => "expected a duration above zero with its unit, such as 30s".into(),
            Self::List => "expected a list of strings".into(),
            Self::Gates => "expected feature names, each set to true or false".into(),
        }
    }
}

/// As Go's `strconv.ParseBool`.
pub fn parse_bool(text: &str) -> Result<bool, String> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false),
        _ => Err(Kind::Bool.expected()),
    }
}

/// As Go's `strconv.ParseInt` with base 0, which pflag uses: a prefix picks the base.
fn parse_int(text: &str) -> Option<i64> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text).replace('_', "").to_ascii_lowercase();
    let (digits, radix) = match unsigned.as_bytes() {
        [b'0', b'x', ..] => (&unsigned[2..], 16),
        [b'0', b'o', ..] => (&unsigned[2..], 8),
        [b'0', b'b', ..] => (&unsigned[2..], 2),
        [b'0', ..] => (&unsigned[..], 8),
        _ => (&unsigned[..], 10),
    };
    let size = i64::from(u32::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))?);
    Some(if text.starts_with('-') { -size } else { size })
}

fn parse_gate(pair: &str) -> Option<(String, Value)> {
    let (name, on) = pair.split_once('=')?;
    Some((name.trim().to_owned(), parse_bool(on.trim()).ok()?.into()))
}
