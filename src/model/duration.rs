//! Durations as Go writes them, which is how flags, config fields and annotations carry them.

use std::time::Duration;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DurationError {
    #[error("not a duration; write a number with a unit, such as 250ms, 30s or 1h30m")]
    Syntax,
    #[error("a duration must not be negative")]
    Negative,
    #[error("a duration must be shorter than 292 years")]
    TooLong,
}

pub fn parse_duration(text: &str) -> Result<Duration, DurationError> {
    let mut rest = text.strip_prefix(['+', '-']).unwrap_or(text);
    if rest == "0" {
        return Ok(Duration::ZERO);
    }
    let is_number = |c: char| c.is_ascii_digit() || c == '.';
    let mut nanos = 0u128;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !is_number(c)).ok_or(DurationError::Syntax)?);
        let (unit, tail) = tail.split_at(tail.find(is_number).unwrap_or(tail.len()));
        nanos += term_in_nanos(number, unit)?;
        if nanos > i64::MAX as u128 {
            return Err(DurationError::TooLong);
        }
        rest = tail;
        if rest.is_empty() {
            break;
        }
    }
    if text.starts_with('-') && nanos > 0 {
        return Err(DurationError::Negative);
    }
    Ok(Duration::from_nanos(nanos as u64))
}

/// Converts one term, such as `1.5` and `h`, to nanoseconds.
fn term_in_nanos(number: &str, unit: &str) -> Result<u128, DurationError> {
    let unit: u128 = match unit {
        "ns" => 1,
        "us" | "\u{b5}s" | "\u{3bc}s" => 1_000,
        "ms" => 1_000_000,
        "s" => 1_000_000_000,
        "m" => 60_000_000_000,
        "h" => 3_600_000_000_000,
        _ => return Err(DurationError::Syntax),
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if fraction.contains('.') || whole.len() + fraction.len() == 0 {
        return Err(DurationError::Syntax);
    }
    let value = |digits: &str| format!("0{digits}").parse::<u64>().map(u128::from).map_err(|_| DurationError::TooLong);
    let fraction = &fraction[..fraction.len().min(18)];
    Ok(value(whole)? * unit + value(fraction)? * unit / 10u128.pow(fraction.len() as u32))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_go_writes() {
        for (text, micros) in
            [("0", 0), ("-0s", 0), ("250ms", 250_000), ("+1.5s", 1_500_000), (".5ms", 500), ("1h0m1s", 3_601_000_000)]
        {
            assert_eq!(parse_duration(text), Ok(Duration::from_micros(micros)), "{text}");
        }
    }

    #[test]
    fn names_what_is_wrong() {
        for text in ["", "5", "s", "1d", "1.2.3s", ".s", "1s5", " 1s", "--1s"] {
            assert_eq!(parse_duration(text), Err(DurationError::Syntax), "{text}");
        }
        assert_eq!(parse_duration("-1s"), Err(DurationError::Negative));
        assert_eq!(parse_duration("99999999999999999999999h"), Err(DurationError::TooLong));
    }
}
