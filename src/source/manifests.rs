//! Services, EndpointSlices and the Node from files, for a proxy without a cluster.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use tokio::sync::mpsc::Sender;
use tracing::{info, warn};

use crate::config::yaml;
use crate::model::Node;
use crate::services::{Entry, Event};

mod activity;
mod documents;
mod listing;
mod objects;
#[cfg(test)]
mod tests;
mod validate;

use activity::Activity;
use listing::{Listing, MAX_BYTES, MAX_FILES, Stamp};
use objects::{Body, Contents};

/// Files are read once they have stayed the same for this long, so that a save in several steps counts as one.
const TICK: Duration = Duration::from_millis(200);
/// Files that never stop changing are read this often all the same.
const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// Without a sign of change, listing the files may take one part in this many of the time.
const IDLE_SHARE: u32 = 500;
/// File times advance by timer ticks, so a write this soon after another may leave the same stamp.
const STAMP_RESOLUTION: Duration = Duration::from_millis(10);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    File(#[from] yaml::Error),
    #[error("{} is neither a regular file nor a folder, so it can't be watched; save it to a file", .0.display())]
    NotAFile(PathBuf),
    #[error("{} exceeds the limit of {MAX_FILES} files or {} MiB of manifests", .0.display(), MAX_BYTES >> 20)]
    TooMuch(PathBuf),
    #[error("cannot start the thread that watches the manifests: {0}")]
    Thread(io::Error),
}

/// Reads the files, then sends what they hold and follows their edits until the receiver is dropped.
pub fn watch(path: PathBuf, node_name: String, events: Sender<Event>) -> Result<(), Error> {
    let (mut watcher, first) = Watcher::start(path, node_name)?;
    let follow = move || {
        let mut news = first;
        while news.into_iter().all(|event| events.blocking_send(event).is_ok()) && !events.is_closed() {
            thread::sleep(TICK);
            news = watcher.tick(Instant::now());
        }
    };
    thread::Builder::new().name("manifests".into()).spawn(follow).map(drop).map_err(Error::Thread)
}

struct Watcher {
    path: PathBuf,
    node_name: String,
    activity: Activity,
    /// The last good version of each file, so that an edit costs the parsing of one.
    files: BTreeMap<PathBuf, (Stamp, Contents)>,
    node: Node,
    /// The latest listing. `None` if it failed.
    listed: Option<Listing>,
    /// When the first change that is yet to be read was seen.
    waiting_since: Option<Instant>,
    next_listing: Instant,
    /// What has been logged and is still so.
    error: Option<String>,
    warnings: HashSet<String>,
}

impl Watcher {
    fn start(path: PathBuf, node_name: String) -> Result<(Self, Vec<Event>), Error> {
        let mut activity = Activity::new();
        activity.follow(&path);
        let listing = listing::list(&path)?;
        thread::sleep(STAMP_RESOLUTION);
        let mut files = BTreeMap::new();
        for (file, stamp) in &listing {
            files.insert(
                file.clone(),
                (*stamp, documents::parse(file, &yaml::read(file, MAX_BYTES)?, &node_name, None)?),
            );
        }
        let mut watcher = Self {
            path,
            node_name,
            activity,
            files,
            node: Node::default(),
            listed: Some(listing),
            waiting_since: None,
            next_listing: Instant::now(),
            error: None,
            warnings: HashSet::new(),
        };
        let events = watcher.publish();
        Ok((watcher, events))
    }

    fn tick(&mut self, now: Instant) -> Vec<Event> {
        if !self.activity.take_news(now) && self.waiting_since.is_none() && now < self.next_listing {
            return Vec::new();
        }
        self.activity.follow(&self.path);
        let started = Instant::now();
        let listing = listing::list(&self.path);
        self.next_listing = now + started.elapsed() * IDLE_SHARE;

        let still = listing.as_ref().ok() == self.listed.as_ref();
        if !still {
            self.waiting_since.get_or_insert(now);
            self.listed = listing.as_ref().ok().cloned();
        }
        if !self.waiting_since.is_some_and(|since| still || now - since >= LONGEST_WAIT) {
            return Vec::new();
        }
        match listing.and_then(|listing| self.read_changes(&listing, now)) {
            Ok(false) => Vec::new(),
            Ok(true) => {
                (self.waiting_since, self.error) = (None, None);
                self.publish()
            }
            Err(error) => {
                // A failure to read can pass by itself, as when we were out of files. Bad text takes an edit.
                if !matches!(error, Error::File(yaml::Error::Read { .. })) {
                    self.waiting_since = None;
                }
                let error = error.to_string();
                if self.error.as_ref() != Some(&error) {
                    warn!("{error}; the Services stay as they were until this is mended");
                    self.error = Some(error);
                }
                Vec::new()
            }
        }
    }

    /// False if a file is still being written. An edit may span files, so then, as after an error, none applies.
    fn read_changes(&mut self, listing: &Listing, now: Instant) -> Result<bool, Error> {
        for (file, stamp) in listing {
            let known = self.files.get_mut(file);
            if known.as_ref().is_some_and(|(read, _)| read == stamp) {
                continue;
            }
            if self.activity.has_writer(file, now) {
                return Ok(false);
            }
            if let Some((read, contents)) = known {
                if stamp.is_emptied_from(read) {
                    // What `command > file` leaves when the command fails.
                    let warning =
                        "the file was cut to nothing, so its objects stay; to remove them, leave a comment in it";
                    let warning = format!("{}: {warning}", yaml::place(file, 1));
                    contents.warnings = Vec::from_iter((!contents.objects.is_empty()).then_some(warning));
                    *read = *stamp;
                    continue;
                }
                read.outdate(stamp);
            }
            let text = yaml::read(file, MAX_BYTES);
            if Stamp::of(file).ok().flatten() != Some(*stamp) {
                return Ok(false);
            }
            let earlier = self.files.get(file).map(|(_, contents)| contents);
            let mut contents = documents::parse(file, &text?, &self.node_name, earlier)?;
            earlier.inspect(|earlier| contents.keep_for_the_nameless(earlier));
            self.files.insert(file.clone(), (*stamp, contents));
        }
        self.files.retain(|file, _| listing.contains_key(file));
        Ok(true)
    }

    fn publish(&mut self) -> Vec<Event> {
        let (mut services, mut slices, mut node) = (Vec::new(), Vec::new(), None);
        let mut warnings = Vec::new();
        let mut places = HashMap::new();
        // Backwards, because the last of two definitions counts, as it would after `kubectl apply`.
        for (file, (_, contents)) in self.files.iter().rev() {
            for object in contents.objects.iter().rev() {
                let (kind, name) = (object.body.kind(), &object.name);
                let (last_file, winner) = *places.entry((kind, name)).or_insert((file, object));
                if !std::ptr::eq(winner, object) {
                    let (here, last) = (yaml::place(file, object.line), yaml::place(last_file, winner.line));
                    warnings.push(format!("{here}: {kind} {name} is skipped: it is defined again at {last}"));
                    continue;
                }
                match &object.body {
                    Body::Service(entry) => services.push((name.clone(), entry.clone())),
                    Body::Slice(entry) => slices.push((name.clone(), entry.clone())),
                    Body::Node(entry) => node = Some(entry),
                }
            }
            warnings.extend(contents.warnings.iter().rev().cloned());
        }
        match node {
            Some(Entry::Present(node)) => self.node = node.clone(),
            Some(Entry::Invalid(cause)) => warnings.push(format!("Node {} is skipped: {cause}", self.node_name)),
            Some(Entry::Absent) | None => self.node = Node::default(),
        }
        for warning in warnings.iter().rev().filter(|warning| !self.warnings.contains(*warning)) {
            warn!("{warning}");
        }
        self.warnings = warnings.into_iter().collect();
        info!("read {} Services and {} EndpointSlices from {}", services.len(), slices.len(), self.path.display());
        // Slices first, so that a new Service never refuses a client for want of them.
        vec![Event::Node(self.node.clone()), Event::Slices(slices), Event::Services(services)]
    }
}

/// Editors' swap, lock and backup files are hidden or have other endings. So are a ConfigMap's inner folders.
fn is_manifest(name: &Path) -> bool {
    let ending = name.extension().unwrap_or_default();
    !name.as_os_str().as_encoded_bytes().starts_with(b".")
        && ["yaml", "yml", "json"].iter().any(|known| ending.eq_ignore_ascii_case(known))
}
