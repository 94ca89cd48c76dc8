//! Makes what a server, a plugin or a library said fit for one line of the log.

use std::error::Error;
use std::fmt::Display;
use std::{io, iter};

use crate::model::printable_within;

/// This leaves room in the line for our own words.
const MAX_MESSAGE_BYTES: usize = 700;

pub fn one_line(message: impl Display) -> String {
    printable_within(message.to_string().trim().replace(['\n', '\r', '\t'], " "), MAX_MESSAGE_BYTES)
}

/// Lists an error and its causes, outermost first.
pub fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    // The `source` of an `io::Error` skips the error that it wraps.
    iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(wrapper) => wrapper.get_ref().map(|inner| inner as _),
        None => error.source(),
    })
}

/// Shows the innermost cause of an error. hyper's own errors say only at which step a request failed.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    one_line(causes(error).last().unwrap_or(error))
}
