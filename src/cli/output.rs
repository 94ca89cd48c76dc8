//! What `explain`, `doctor` and `top` share: their flags, exit codes, and text that is safe for a terminal.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::styling::{AnsiColor, Style};
use clap::{Args, ValueEnum};
use serde::Serialize;

use crate::admin::control::report::{Finding, Level};
use crate::config::DEFAULT_STATE_DIR;
use crate::model::{printable, printable_within};

/// A part of a report's line may be a command with a long list in it, which must stay whole to be of use.
const MAX_PART_BYTES: usize = 4096;

#[derive(Debug, Args)]
pub struct Common {
    /// The form of the report
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub output: Format,
    /// The running proxy's --state-dir
    #[arg(long, value_name = "DIR", default_value = DEFAULT_STATE_DIR)]
    pub state_dir: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

impl Common {
    /// Prints the report. The exit code is 1 unless `is_well`.
    pub fn finish<T: Serialize>(&self, report: &T, is_well: bool, render: impl FnOnce(&T, &mut Page)) -> ExitCode {
        let mut page = Page { text: String::new(), has_colour: wants_colour(&io::stdout()) };
        match self.output {
            Format::Text => render(report, &mut page),
            Format::Json => match serde_json::to_string_pretty(report) {
                Ok(json) => page.text = ascii(&json) + "\n",
                Err(error) => return no_answer(error),
            },
        }
        let printed = print(page.text.as_bytes());
        if is_well { printed } else { ExitCode::FAILURE }
    }
}

/// The exit code is 2, so that a script can tell a broken Service from a question that could not be asked.
pub fn no_answer(error: impl Display) -> ExitCode {
    fail(error);
    ExitCode::from(2)
}

pub fn fail(error: impl Display) -> ExitCode {
    // Not `eprintln!`, which panics when stderr is closed.
    let _ = writeln!(io::stderr(), "error: {}", printable(error));
    ExitCode::FAILURE
}

pub fn print(text: &[u8]) -> ExitCode {
    match io::stdout().write_all(text) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => fail(format!("cannot write the output: {error}")),
        _ => ExitCode::SUCCESS,
    }
}

pub fn wants_colour(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()) && !is_dumb()
}

pub fn is_dumb() -> bool {
    std::env::var_os("TERM").is_some_and(|name| name == "dumb")
}

/// serde_json leaves DEL and the C1 controls as they are. They can only be inside strings, where escapes mean the same.
fn ascii(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for character in json.chars() {
        match character {
            ..='~' => safe.push(character),
            _ => safe.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}"))),
        }
    }
    safe
}

pub fn format_bytes(bytes: f64) -> String {
    for (unit, power) in [("PiB", 5), ("TiB", 4), ("GiB", 3), ("MiB", 2), ("KiB", 1)] {
        let scaled = bytes / 1024_f64.powi(power);
        if scaled >= 1.0 {
            return format!("{scaled:.1} {unit}");
        }
    }
    format!("{bytes:.0} B")
}

pub const BOLD: Style = Style::new().bold();
pub const NORMAL: Style = Style::new();

pub fn label(level: Level) -> (Style, &'static str) {
    match level {
        Level::Ok => (AnsiColor::Green.on_default(), "ok"),
        Level::Skipped => (NORMAL.dimmed(), "skipped"),
        Level::Warning => (AnsiColor::Yellow.on_default(), "warning"),
        Level::Fault => (AnsiColor::Red.on_default().bold(), "fault"),
    }
}

/// All text passes through `printable` on its way in.
pub struct Page {
    text: String,
    has_colour: bool,
}

impl Page {
    pub fn line(&mut self, parts: &[(Style, &str)]) {
        for (style, text) in parts {
            let style = if self.has_colour { *style } else { NORMAL };
            self.text += &format!("{style}{}{style:#}", printable_within(text, MAX_PART_BYTES));
        }
        self.text.truncate(self.text.trim_end_matches(' ').len());
        self.text.push('\n');
    }

    /// A remark below a table.
    pub fn note(&mut self, text: &str) {
        self.line(&[]);
        self.line(&[(NORMAL, text)]);
    }

    /// The level stands after `indent` and before `topic`, and the remedy under the message.
    pub fn finding(&mut self, indent: &str, topic: &str, Finding { level, message, remedy }: &Finding) {
        let (style, label) = label(*level);
        self.line(&[(NORMAL, indent), (style, &format!("{label:9}")), (BOLD, topic), (NORMAL, message)]);
        if let Some(remedy) = remedy {
            self.line(&[(NORMAL, &format!("{indent}{:1$}-> {remedy}", "", 9 + topic.len()))]);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_text_can_steer_a_terminal(characters: Vec<char>) {
            let text = String::from_iter(characters);
            prop_assert!(!printable(&text).contains(|c: char| c.is_control() || c == '\u{202e}'), "{text:?}");
            let json = ascii(&serde_json::to_string(&text).unwrap());
            prop_assert!(!json.contains(char::is_control));
            prop_assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
        }
    }
}
