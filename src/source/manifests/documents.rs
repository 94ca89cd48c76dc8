//! Splits a file into documents, and parses those that are new.
//!
//! A file is YAML, with one addition: JSON objects and arrays may follow each other with no `---`, as `jq` prints them.

use std::hash::{BuildHasher, RandomState};
use std::iter;
use std::path::Path;
use std::sync::LazyLock;

use serde_json::value::RawValue;
use serde_saphyr::granit_parser::Event;

use super::budget::{Budget, Exceeded};
use super::collector::{Collector, Reader};
use super::contents::Contents;
use super::error::{ContentError, Error};
use super::lists::add_document;
use super::tree::yaml::Cause;
use super::tree::{self, BuildError, Tree};
use crate::config::yaml::{self, SyntaxError};

/// YAML allows this at the start of any document, where files that were joined by `cat` have it.
const BYTE_ORDER_MARK: char = '\u{feff}';

#[derive(Clone, Copy)]
struct Document<'a> {
    first_line: usize,
    text: &'a str,
}

impl Document<'_> {
    /// The rest of the document after its first `bytes`.
    fn skip(self, bytes: usize) -> Self {
        let (skipped, text) = self.text.split_at(bytes);
        Self { first_line: self.first_line + yaml::count_line_breaks(skipped), text }
    }
}

/// Documents that are also in `earlier` are not parsed again. What the result keeps stays charged to the budget.
pub fn parse(
    path: &Path,
    text: &str,
    reader: &Reader,
    budget: &Budget,
    earlier: Option<&Contents>,
) -> Result<Contents, Error> {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    let mut collector = Collector::new(path, reader, budget);
    let text_memory = budget.loan();
    text_memory.take(text.len()).map_err(|cause| over_budget(&collector, cause))?;
    let used_before = budget.used();
    for document in split(Document { first_line: 1, text }) {
        let hash = HASHER.hash_one(document.text);
        let start = collector.checkpoint();
        collector.line = document.first_line;
        let reused = earlier.map_or(Ok(false), |earlier| collector.reuse(hash, earlier));
        if !reused.map_err(|cause| over_budget(&collector, cause))? {
            read(&mut collector, document)?;
        }
        collector.remember(hash, document.first_line, document.text.len(), start);
    }
    Ok(collector.finish(budget.used() - used_before))
}

/// Finds each document that is not empty, from its first line with content.
///
/// YAML allows a marker at the start of a line nowhere else, not even inside a quoted or block scalar.
fn split(whole: Document<'_>) -> impl Iterator<Item = Document<'_>> {
    let mut lines = (whole.first_line..).zip(yaml::lines(whole.text));
    // The first line and the offset of the document that has begun.
    let mut open = None;
    let mut offset = 0;
    iter::from_fn(move || {
        let up_to = |end, (first_line, start)| Document { first_line, text: &whole.text[start..end] };
        for (number, line) in lines.by_ref() {
            let content = without_marker(line);
            let ended = open.take_if(|_| content.len() < line.len()).map(|open| up_to(offset, open));
            offset += line.len();
            let trimmed = content.trim_start();
            if open.is_none() && !trimmed.is_empty() && !trimmed.starts_with('#') && !content.starts_with("%YAML") {
                open = Some((number, offset - content.len()));
            }
            if ended.is_some() {
                return ended;
            }
        }
        open.take().map(|open| up_to(offset, open))
    })
}

/// Takes off what ends the document before this line: a byte-order mark, `---` or `...`.
fn without_marker(line: &str) -> &str {
    let line = line.trim_start_matches(BYTE_ORDER_MARK);
    match line.strip_prefix("---").or_else(|| line.strip_prefix("...")) {
        Some(rest) if rest.is_empty() || rest.starts_with([' ', '\t', '\r', '\n']) => rest,
        _ => line,
    }
}

/// Reads the JSON values at the start of a document, and then the rest as YAML. JSON is YAML too, so every syntax error
/// is the YAML parser's to report.
fn read(collector: &mut Collector, mut document: Document) -> Result<(), Error> {
    let length = document.text.len();
    while let Some(rest) = read_json(collector, document)? {
        document = rest;
    }
    if document.text.len() == length {
        return read_yaml(collector, document);
    }
    // What follows the JSON may be only white space and comments.
    for rest in split(document) {
        read_yaml(collector, rest)?;
    }
    Ok(())
}

/// Reads one JSON object or array, and returns what follows it. Returns `None` if the text does not begin with one.
fn read_json<'a>(collector: &mut Collector, document: Document<'a>) -> Result<Option<Document<'a>>, Error> {
    let mut values = serde_json::Deserializer::from_str(document.text).into_iter::<&RawValue>();
    let json = match values.next() {
        // A JSON string may be the first key of a YAML mapping.
        Some(Ok(value)) if value.get().ends_with(['}', ']']) => value.get(),
        _ => return Ok(None),
    };
    let from_value = document.skip(values.byte_offset() - json.len());
    collector.line = from_value.first_line;
    let parsed = tree::json::parse(json, collector.budget).map_err(|cause| over_budget(collector, cause))?;
    let Some(tree) = parsed else { return Ok(None) };
    add(collector, json, tree)?;
    Ok(Some(from_value.skip(json.len())))
}

fn read_yaml(collector: &mut Collector, Document { first_line, text }: Document) -> Result<(), Error> {
    collector.line = first_line;
    match tree::yaml::parse(text, collector.budget) {
        Ok(tree) => add(collector, text, tree),
        Err(tree::yaml::Error { line, cause: Cause::Build(BuildError::Budget(cause)), .. }) => {
            collector.line += line.saturating_sub(1);
            Err(over_budget(collector, cause))
        }
        Err(tree::yaml::Error { line, column, cause }) => {
            Err(Error::File(SyntaxError::at(collector.path, text, first_line, (line, column), cause).into()))
        }
    }
}

fn add(collector: &mut Collector, text: &str, tree: Tree) -> Result<(), Error> {
    let added = add_document(collector, tree.root());
    // Finding the line of an error takes memory of its own.
    drop(tree);
    added.map_err(|cause| locate(collector, text, cause))
}

fn over_budget(collector: &Collector, cause: Exceeded) -> Error {
    Error::Content { location: collector.location(), cause: cause.into() }
}

/// Gives an error in the present document the line of the value that it is about, or else the document's first line.
fn locate(collector: &Collector, text: &str, cause: ContentError) -> Error {
    let lines_before = match &cause {
        ContentError::Name(invalid) => lines_before_entry(text, invalid.key, &invalid.name),
        ContentError::UnknownKind(kind) => lines_before_entry(text, "kind", kind),
        _ => None,
    };
    let mut location = collector.location();
    location.line += lines_before.unwrap_or(0);
    Error::Content { location, cause }
}

/// Parses a document again to find its first `key: value`. Parsed objects keep no positions, and a List can be long.
fn lines_before_entry(text: &str, key: &str, value: &str) -> Option<usize> {
    let mut follows_key = false;
    for (event, span) in tree::yaml::events(text).map_while(Result::ok) {
        match event {
            Event::Scalar { value: scalar, .. } if follows_key && scalar == value => {
                return span.start.line().checked_sub(1);
            }
            Event::Scalar { value: scalar, .. } => follows_key = scalar == key,
            _ => follows_key = false,
        }
    }
    None
}
