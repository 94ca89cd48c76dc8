//! Sends logs to stderr. Every field passes through `printable` here, so no call site can forget it.

use std::fmt::{self, Debug};
use std::io;

use serde_json::Value;
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::field::{RecordFields, VisitOutput};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{DefaultVisitor, Writer};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, MakeWriter};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use super::output::wants_colour;
use crate::config::Logging;
use crate::model::printable;

/// This is klog's level for debugging. Clusters commonly run kube-proxy at level 2, and expect few lines from it.
const DEBUG_VERBOSITY: u32 = 4;

#[derive(Clone, Copy)]
enum Format {
    Plain,
    Coloured,
    Json,
}

pub fn init(logging: Logging) {
    let level = if logging.verbosity >= DEBUG_VERBOSITY { LevelFilter::DEBUG } else { LevelFilter::INFO };
    init_at(level, logging.json);
}

pub fn init_at(level: LevelFilter, json: bool) {
    let text = if wants_colour(&io::stderr()) { Format::Coloured } else { Format::Plain };
    subscriber(level, if json { Format::Json } else { text }, io::stderr).init();
}

fn subscriber(
    level: LevelFilter,
    format: Format,
    writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static,
) -> impl Subscriber + Send + Sync {
    // The logs of other crates are left out. Their failures arrive as errors, which are reported with a remedy.
    let this_crate = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    // A failed write would itself be reported on stderr, with a macro that panics when that is closed.
    let lines = tracing_subscriber::fmt::layer().with_writer(writer).with_target(false).log_internal_errors(false);
    let lines = lines.with_ansi(matches!(format, Format::Coloured)).fmt_fields(TextFields);
    let lines = match format {
        Format::Plain | Format::Coloured => lines.boxed(),
        Format::Json => lines.event_format(JsonLine).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(this_crate)
}

/// The library's own format for fields, with each value made printable.
struct TextFields;

impl<'writer> FormatFields<'writer> for TextFields {
    fn format_fields<R: RecordFields>(&self, writer: Writer<'writer>, fields: R) -> fmt::Result {
        let mut visitor = DefaultVisitor::new(writer, true);
        fields.record(&mut |field: &Field, value: &dyn Debug| {
            visitor.record_debug(field, &format_args!("{}", printable(format_args!("{value:?}"))));
        });
        visitor.finish()
    }
}

/// The library's format for JSON has no hook for values, so this writes the same keys in the same order.
struct JsonLine;

impl<S: Subscriber + for<'a> LookupSpan<'a>> FormatEvent<S, TextFields> for JsonLine {
    fn format_event(&self, _: &FmtContext<'_, S, TextFields>, mut line: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        line.write_str(r#"{"timestamp":""#)?;
        SystemTime.format_time(&mut line)?;
        write!(line, r#"","level":"{}""#, event.metadata().level())?;
        let mut fields = JsonFields(Vec::new());
        event.record(&mut fields);
        for (name, value) in fields.0 {
            write!(line, ",{}:{value}", Value::from(name.trim_start_matches("r#")))?;
        }
        writeln!(line, "}}")
    }
}

struct JsonFields(Vec<(&'static str, Value)>);

impl Visit for JsonFields {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.0.push((field.name(), printable(format_args!("{value:?}")).into()));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.push((field.name(), printable(value).into()));
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.0.push((field.name(), value.into()));
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.0.push((field.name(), value.into()));
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.0.push((field.name(), value.into()));
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.0.push((field.name(), value.into()));
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn logged(format: Format, text: &str) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        tracing::subscriber::with_default(subscriber(LevelFilter::INFO, format, file.reopen().unwrap()), || {
            tracing::warn!(shown = %text, quoted = text, bytes = 7, "it says {text}; fix it");
        });
        fs::read_to_string(file).unwrap()
    }

    #[test]
    fn ordinary_fields_keep_their_form() {
        let text = logged(Format::Plain, "a b");
        assert!(text.ends_with("Z  WARN it says a b; fix it shown=a b quoted=\"a b\" bytes=7\n"), "{text}");
        let json = logged(Format::Json, "a b");
        let rest = r#"Z","level":"WARN","message":"it says a b; fix it","shown":"a b","quoted":"a b","bytes":7}"#;
        assert!(json.starts_with(r#"{"timestamp":"2"#) && json.trim_end().ends_with(rest), "{json}");
    }

    #[test]
    fn no_field_can_forge_a_line_steer_a_terminal_or_fill_the_log() {
        let text = "\n\r\x1b[2J\u{9b}\u{202e}\"".repeat(1000);
        for format in [Format::Plain, Format::Json] {
            let line = logged(format, &text);
            assert!(line.len() < 4096 && line.contains("; fix it"), "{line}");
            assert!(line.trim_end().chars().all(|character| matches!(character, ' '..='~')), "{line:?}");
        }
        serde_json::from_str::<Value>(&logged(Format::Json, &text)).unwrap();
    }
}
