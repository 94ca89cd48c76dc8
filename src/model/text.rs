//! Makes text from outside safe to show.

/// Spells out every character that a terminal would act on, or would not show. The result is one line, so it can't
/// forge a line of the log either.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            ' '..='~' => safe.push(character),
            _ => safe.extend(character.escape_debug()),
        }
    }
    safe
}
