//! Reads objects from files, for a proxy without a cluster.
//!
//! `watcher` notices edits through `listing` and `activity`. `documents` splits a changed file, and parses each
//! document into a `tree`. `lists` takes that apart into objects, and `collector` checks them and keeps their compact
//! forms as the file's `contents`. All of it draws on one `budget`.

mod activity;
mod budget;
mod collector;
mod contents;
mod documents;
mod error;
mod fields;
mod kinds;
mod listing;
mod lists;
mod names;
#[cfg(test)]
mod tests;
mod tree;
mod validate;
mod watcher;

use std::path::{Path, PathBuf};
use std::thread;
use std::time::Instant;

use tokio::sync::mpsc::Sender;

use budget::{Budget, Usage};
use collector::Reader;
pub use error::Error;
use watcher::{TICK, Watcher};

use super::event::Event;
use crate::config::yaml;
use crate::model::PolicyMode;

/// Reads the files, then sends what they hold and follows their edits until the receiver is dropped.
pub fn watch(path: PathBuf, node_name: String, policy_mode: PolicyMode, sender: Sender<Event>) -> Result<(), Error> {
    let (mut watcher, mut events) = Watcher::start(path, Reader { node_name, policy_mode })?;
    let follow = move || {
        while !sender.is_closed() {
            if !events.is_empty() && sender.blocking_send(Event::Together(events)).is_err() {
                return;
            }
            thread::sleep(TICK);
            events = watcher.tick(Instant::now());
        }
    };
    thread::Builder::new().name("manifests".into()).spawn(follow).map_err(Error::Thread)?;
    Ok(())
}

/// Counts the NetworkPolicies in the files, valid or not, as a proxy with `--network-policy=off` passes over them.
pub fn count_policies(path: &Path) -> Result<usize, Error> {
    let mut count = 0;
    let listing = listing::list(path)?;
    let budget = Budget::new(listing::size(&listing), Usage::default());
    for file in listing.keys() {
        let text = yaml::read(file, listing::MAX_BYTES)?;
        let contents = documents::parse(file, &text, &Reader::default(), &budget, None)?;
        count += contents.unread_policies;
    }
    Ok(count)
}
