//! Booleans, integers and lists as pflag, the Go library behind kube-proxy's command line, reads them.

use super::problem::{Expected, Problem};

/// Reads what Go's `strconv.ParseBool` reads.
pub fn parse_bool(text: &str) -> Result<bool, Problem> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false),
        _ => Err(Problem::WrongType(Expected::Bool)),
    }
}

/// Reads what Go's `strconv.ParseInt` reads with base 0, where a prefix picks the base.
pub fn parse_int(text: &str) -> Option<i64> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text).replace('_', "").to_ascii_lowercase();
    let (digits, radix) = match unsigned.as_bytes() {
        [b'0', b'x', ..] => (&unsigned[2..], 16),
        [b'0', b'o', ..] => (&unsigned[2..], 8),
        [b'0', b'b', ..] => (&unsigned[2..], 2),
        [b'0', ..] => (&unsigned[..], 8),
        _ => (&unsigned[..], 10),
    };
    // `from_str_radix` would accept a second sign here.
    if digits.starts_with('+') {
        return None;
    }
    let magnitude = i64::from(u32::from_str_radix(digits, radix).ok()?);
    Some(if text.starts_with('-') { -magnitude } else { magnitude })
}

/// Splits a list at its commas. An item may be in double quotes, and empty items are left out.
pub fn split_list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(|item| item.trim().trim_matches('"')).filter(|item| !item.is_empty())
}
