//! Makes text from outside safe to show: in the log, on a terminal, in an Event, or as a metric's label.

use std::collections::VecDeque;
use std::fmt::{self, Display, Write};
use std::hash::{DefaultHasher, Hasher};

/// This holds any message of ours with the longest names that the API allows. It is also the limit for an Event.
const MAX_BYTES: usize = 1024;
/// No name in the API is longer.
const MAX_LABEL_BYTES: usize = 253;
const GAP: &str = "[...]";
/// This stands before the hash in a label that was changed. No name in the API has it.
const HASH_MARK: char = '~';

/// Spells out every character that a terminal would act on, or would not show, and shortens a long text. The result is
/// one line, so it can't forge a line of the log either. A second call changes nothing.
pub fn printable(text: impl Display) -> String {
    printable_within(text, MAX_BYTES)
}

/// Like [`printable`], with a limit of its own. The middle is left out, as a message ends with its remedy.
pub fn printable_within(text: impl Display, max_bytes: usize) -> String {
    let mut ends = Ends { max_bytes, head: String::new(), cut: 0, tail: VecDeque::new() };
    let _ = write!(ends, "{text}");
    ends.finish()
}

/// Whether a terminal would hide this character, show it as a plain space, or take it for a command.
pub fn is_invisible(character: char) -> bool {
    !matches!(character, ' '..='~') && character.escape_debug().len() > 1
}

/// Returns what stands between the quotes of a label in Prometheus's text format.
///
/// Prometheus drops one of two series with the same labels, so a value that had to be changed ends in a hash of the
/// whole.
pub fn label_value(text: &str) -> String {
    let quote = |text: &str| text.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
    // The format has an escape of its own for a line feed.
    let needs_change = |character| character == HASH_MARK || (character != '\n' && is_invisible(character));
    if text.len() <= MAX_LABEL_BYTES && !text.contains(needs_change) {
        return quote(text);
    }
    let mut hasher = DefaultHasher::new();
    hasher.write(text.as_bytes());
    let hash = format!("{HASH_MARK}{:016x}", hasher.finish());
    quote(&printable_within(text, MAX_LABEL_BYTES - hash.len())) + &hash
}

/// Keeps both ends of what is written to it, so that a text of any length takes little memory.
struct Ends {
    max_bytes: usize,
    /// This is escaped, and grows until it is over the limit.
    head: String,
    /// How much of `head` stays if it is. That is never in the middle of an escape.
    cut: usize,
    /// The latest characters after `cut`.
    tail: VecDeque<char>,
}

impl Ends {
    fn max_tail_bytes(&self) -> usize {
        self.max_bytes / 3
    }

    fn finish(mut self) -> String {
        if self.head.len() <= self.max_bytes {
            return self.head;
        }
        let mut tail = String::new();
        for character in self.tail.iter().rev() {
            let mut longer = String::new();
            push_escaped(&mut longer, *character);
            if longer.len() + tail.len() > self.max_tail_bytes() {
                break;
            }
            tail.insert_str(0, &longer);
        }
        self.head.truncate(self.cut);
        self.head + GAP + &tail
    }
}

impl Write for Ends {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let mut characters = text.chars();
        while self.head.len() <= self.max_bytes
            && let Some(character) = characters.next()
        {
            push_escaped(&mut self.head, character);
            if self.head.len() + GAP.len() + self.max_tail_bytes() <= self.max_bytes {
                self.cut = self.head.len();
            } else {
                self.tail.push_back(character);
            }
        }
        let rest = characters.as_str();
        self.tail.extend(rest[rest.floor_char_boundary(rest.len().saturating_sub(self.max_tail_bytes()))..].chars());
        self.tail.drain(..self.tail.len().saturating_sub(self.max_tail_bytes()));
        Ok(())
    }
}

fn push_escaped(text: &mut String, character: char) {
    if is_invisible(character) {
        text.extend(character.escape_debug());
    } else {
        text.push(character);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn only_invisible_characters_are_escaped() {
        assert_eq!(printable("\"é\\' \u{a0}\u{200b}\u{feff}\t\x1b"), r#""é\' \u{a0}\u{200b}\u{feff}\t\u{1b}"#);
    }

    #[test]
    fn a_long_message_keeps_its_subject_and_its_remedy() {
        let shown = printable(format_args!("Service a/b: {} is ignored: use random", "\x1b".repeat(10_000)));
        assert!(shown.starts_with(r"Service a/b: \u{1b}") && shown.ends_with("} is ignored: use random"), "{shown}");
        assert!(shown.contains(r"\u{1b}[...]\u{1b}"), "{shown}");
        let longest = "a".repeat(MAX_BYTES);
        assert_eq!(printable(&longest), longest);
    }

    #[test]
    fn labels_that_are_shortened_or_escaped_stay_apart() {
        let long = |middle| format!("{0}{middle}{0}", "a".repeat(1000));
        let names = [long("x"), long("y"), label_value(&long("x")), "\x1b".into(), r"\u{1b}".into()];
        let labels = HashSet::from(names.each_ref().map(|name| label_value(name)));
        assert_eq!(labels.len(), names.len(), "{labels:?}");
        assert!(labels.iter().all(|label| label.len() <= MAX_LABEL_BYTES && !label.contains(char::is_control)));
        assert_eq!(label_value("web-1"), "web-1");
        assert_eq!(label_value("a\"\n\\"), r#"a\"\n\\"#);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_text_becomes_short_and_safe_and_then_stays(characters: Vec<char>, max_bytes in 10..300_usize) {
            let shown = printable_within(String::from_iter(characters), max_bytes);
            prop_assert!(shown.len() <= max_bytes && !shown.contains(is_invisible), "{shown:?}");
            prop_assert_eq!(printable_within(&shown, max_bytes), shown);
        }
    }
}
