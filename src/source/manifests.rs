//! Reads Services, EndpointSlices and the Node from files, for a proxy without a cluster.
//!
//! `watcher` notices edits through `listing` and `activity`. `documents` splits a changed file, `visitor` takes each
//! document apart into objects, and `collector` checks them and keeps their compact forms as the file's `contents`.

mod activity;
mod collector;
mod contents;
mod documents;
mod error;
mod kinds;
mod listing;
mod names;
#[cfg(test)]
mod tests;
mod validate;
mod visitor;
mod watcher;

use std::path::PathBuf;
use std::thread;
use std::time::Instant;

use tokio::sync::mpsc::Sender;

pub use error::Error;
use watcher::{TICK, Watcher};

use super::event::Event as SourceEvent;

/// Reads the files, then sends what they hold and follows their edits until the receiver is dropped.
pub fn watch(path: PathBuf, node_name: String, sender: Sender<SourceEvent>) -> Result<(), Error> {
    let (mut watcher, mut events) = Watcher::start(path, node_name)?;
    let follow = move || {
        while !sender.is_closed() {
            for event in events {
                if sender.blocking_send(SourceEvent::Services(event)).is_err() {
                    return;
                }
            }
            thread::sleep(TICK);
            events = watcher.tick(Instant::now());
        }
    };
    thread::Builder::new().name("manifests".into()).spawn(follow).map_err(Error::Thread)?;
    Ok(())
}
