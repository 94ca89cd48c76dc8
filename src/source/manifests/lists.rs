//! Takes a document apart into objects.

use super::collector::Collector;
use super::error::ContentError;
use super::tree::Node;

/// Reads an object, a List, a bare array of objects, or nothing.
pub fn add_document(collector: &mut Collector, document: Node) -> Result<(), ContentError> {
    if document.is_map() {
        add_object(collector, document)
    } else if document.is_list() || document.is_null() {
        add_items(collector, None, "", document)
    } else {
        Err(ContentError::PlainText)
    }
}

fn add_object(collector: &mut Collector, object: Node) -> Result<(), ContentError> {
    let api_version = object.get("apiVersion").as_str();
    let kind = object.get("kind").as_str().filter(|kind| !kind.is_empty()).ok_or(ContentError::NoKind)?;
    match kind.strip_suffix("List") {
        Some(item_kind) => add_items(collector, api_version, item_kind, object.get("items")),
        None => collector.add(api_version, kind, object),
    }
}

/// An item without a `kind` gets the one that its list gives it: Service in a ServiceList, and none in a plain List.
fn add_items(collector: &mut Collector, api_version: Option<&str>, kind: &str, list: Node) -> Result<(), ContentError> {
    if !list.is_list() && !list.is_null() {
        return Err(ContentError::ItemsNotAList);
    }
    for item in list.items().filter(|item| !item.is_null()) {
        match item.find("kind") {
            // An item may be a List in turn.
            Some(_) => add_object(collector, item)?,
            None if kind.is_empty() => return Err(ContentError::ItemWithoutKind),
            None => collector.add(api_version, kind, item)?,
        }
    }
    Ok(())
}
