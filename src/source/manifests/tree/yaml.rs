//! Makes the tree of one YAML document.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_saphyr::granit_parser::{self, Event, Parser, ScalarStyle, ScanError, Span};

use super::builder::{BuildError, Builder, RepeatedKeys, Tree};
use super::layout::Tag;
use crate::source::manifests::budget::Budget;

/// `line` counts from 1 at the start of the document.
pub struct Error {
    pub line: usize,
    pub column: usize,
    pub cause: Cause,
}

#[derive(Debug, thiserror::Error)]
pub enum Cause {
    #[error("{}", .0.info())]
    Syntax(ScanError),
    #[error("a second document begins here; put `---` on a line before it")]
    SecondDocument,
    #[error(transparent)]
    Build(BuildError),
}

/// Parses one document. It has no directives, as they end with the marker at which documents are split.
pub fn events(text: &str) -> impl Iterator<Item = Result<(Event<'_>, Span), ScanError>> {
    Parser::new_from_str_with_options(text, granit_parser::options! { emit_comments: false, disallow_directives: true })
}

pub fn parse<'a>(text: &str, budget: &'a Budget) -> Result<Tree<'a>, Error> {
    let mut builder = Builder::new(budget);
    let mut has_ended = false;
    for event in events(text) {
        let (event, span) = event.map_err(|error| {
            let place = *error.marker();
            Error { line: place.line(), column: place.col(), cause: Cause::Syntax(error) }
        })?;
        let here = |cause| Error { line: span.start.line(), column: span.start.col(), cause };
        builder.line = span.start.line();
        match event {
            Event::DocumentStart { .. } if has_ended => return Err(here(Cause::SecondDocument)),
            Event::DocumentEnd { .. } => has_ended = true,
            event => add(&mut builder, event).map_err(|cause| match cause {
                BuildError::RepeatedKey { line, .. } | BuildError::NotMergeable { line } => {
                    Error { line, column: 0, cause: Cause::Build(cause) }
                }
                _ => here(Cause::Build(cause)),
            })?,
        }
    }
    Ok(builder.finish())
}

fn add(builder: &mut Builder, event: Event) -> Result<(), BuildError> {
    match event {
        Event::Scalar { value, style, anchor_id, tag, .. } => {
            let (tag, text) = classify(value, style, tag.as_deref(), builder.expects_key());
            builder.scalar(tag, &text, anchor_id)
        }
        Event::Alias { anchor_id, .. } => builder.alias(anchor_id),
        Event::SequenceStart { anchor_id, .. } => builder.begin(Tag::List, anchor_id),
        Event::MappingStart { anchor_id, .. } => builder.begin(Tag::Map, anchor_id),
        // A repeated key is most often a forgotten `---`, and letting the last one win would drop an object.
        Event::SequenceEnd { .. } | Event::MappingEnd { .. } => builder.end(RepeatedKeys::Refuse),
        _ => Ok(()),
    }
}

fn classify<'a>(
    text: Cow<'a, str>,
    style: ScalarStyle,
    tag: Option<&granit_parser::Tag>,
    is_key: bool,
) -> (Tag, Cow<'a, str>) {
    let is_merge_key = is_key && text == "<<";
    let Some(tag) = tag else {
        return match style.is_plain() {
            true if is_merge_key => (Tag::Merge, text),
            true => (Tag::Plain, text),
            false => (Tag::String, text),
        };
    };
    match tag.suffix_in_namespace("tag:yaml.org,2002:").as_deref() {
        Some("merge") if is_merge_key => (Tag::Merge, text),
        Some("null" | "bool" | "int" | "float") => (Tag::Plain, text),
        Some("binary") => (Tag::String, decode_binary(&text).map_or(text, Cow::Owned)),
        // A lone `!` makes a string, and an application's own tag changes nothing.
        None if style.is_plain() && tag.original() != "!" => (Tag::Plain, text),
        _ => (Tag::String, text),
    }
}

fn decode_binary(text: &str) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(text.replace(char::is_whitespace, "")).ok()?).ok()
}
