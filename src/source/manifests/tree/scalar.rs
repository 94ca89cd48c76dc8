//! Gives a scalar without quotes its type, as `serde_saphyr` does for the config file.

use serde_json::Number;

/// Nothing longer is taken for a number.
const MAX_NUMBER_BYTES: usize = 64;

pub enum Scalar<'a> {
    Null,
    Bool(bool),
    Number(Number),
    String(&'a str),
}

impl<'a> Scalar<'a> {
    pub fn of_plain(text: &'a str) -> Self {
        let is_any_of = |words: [&str; 4]| text.len() <= 5 && words.iter().any(|word| text.eq_ignore_ascii_case(word));
        if matches!(text, "" | "~" | "null" | "Null" | "NULL") {
            Self::Null
        } else if is_any_of(["true", "yes", "y", "on"]) {
            Self::Bool(true)
        } else if is_any_of(["false", "no", "n", "off"]) {
            Self::Bool(false)
        } else {
            number(text).map_or(Self::String(text), Self::Number)
        }
    }
}

fn number(text: &str) -> Option<Number> {
    if text.len() > MAX_NUMBER_BYTES || !text.starts_with(|first| matches!(first, '0'..='9' | '+' | '-' | '.')) {
        return None;
    }
    if !text.starts_with(['0', '+'])
        && let Ok(whole) = text.parse::<u64>()
    {
        return Some(whole.into());
    }
    // The library knows the rarer forms, but is slow to start, so addresses, times and UIDs don't get that far.
    let count = |wanted| text.bytes().filter(|byte| *byte == wanted).count();
    let is_of_a_number = |byte: u8| byte.is_ascii_hexdigit() || b"xXoO_.+-".contains(&byte);
    if count(b'.') > 1 || count(b'-') > 2 || !text.bytes().all(is_of_a_number) {
        return None;
    }
    serde_saphyr::from_str(text).ok()
}
