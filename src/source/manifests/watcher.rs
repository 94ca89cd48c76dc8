//! Follows the edits of the files, and turns their contents into events.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use tracing::{info, warn};

use super::activity::Activity;
use super::budget::{Budget, Usage};
use super::collector::Reader;
use super::contents::{Body, Contents};
use super::documents;
use super::error::{Error, Warning};
use super::listing::{self, Listing, MAX_BYTES, Stamp};
use crate::config::yaml;
use crate::model::{Node, PolicyMode, printable};
use crate::policy::objects::{Report, Update};
use crate::services::{self, Entry, Location};
use crate::source::event::Event;

/// Files are read once they have stayed the same for this long, so that a save in several steps counts as one.
pub const TICK: Duration = Duration::from_millis(200);
/// Files that never stop changing are read this often all the same.
const MAX_WAIT: Duration = Duration::from_secs(1);
/// Without a sign of change, listing the files may take one part in this many of the time.
const IDLE_TIME_RATIO: u32 = 500;
/// File times advance by timer ticks, so a write this soon after another may leave the same stamp.
pub const STAMP_RESOLUTION: Duration = Duration::from_millis(10);
/// Warnings beyond this many are only counted.
const MAX_WARNINGS: usize = 1000;

/// One file, as it was when it last parsed.
struct File {
    stamp: Stamp,
    contents: Contents,
}

enum ReadOutcome {
    Complete,
    /// A file is still being written.
    Unfinished,
}

pub struct Watcher {
    path: PathBuf,
    reader: Reader,
    activity: Activity,
    /// The last good version of each file, so that an edit costs the parsing of one.
    files: BTreeMap<PathBuf, File>,
    node: Node,
    /// The latest listing, or `None` if it failed.
    listed: Option<Listing>,
    /// When the first change that is yet to be read was seen.
    waiting_since: Option<Instant>,
    /// When to list the files even if inotify has reported nothing.
    pub(super) next_listing: Instant,
    /// The line that was logged for the present error, so that it is not repeated.
    pub(super) logged_error: Option<String>,
    /// The warnings that have been logged and still apply.
    pub(super) warnings: HashSet<Warning>,
}

impl Watcher {
    /// Reads all files, and returns the events for what they hold.
    pub fn start(path: PathBuf, reader: Reader) -> Result<(Self, Vec<Event>), Error> {
        let mut activity = Activity::new();
        activity.follow(&path);
        let listing = listing::list(&path)?;
        thread::sleep(STAMP_RESOLUTION);
        let mut files = BTreeMap::new();
        let budget = Budget::new(listing::size(&listing), Usage::default());
        for (file, stamp) in &listing {
            let contents = documents::parse(file, &yaml::read(file, MAX_BYTES)?, &reader, &budget, None)?;
            files.insert(file.clone(), File { stamp: *stamp, contents });
        }
        let mut watcher = Self {
            path,
            reader,
            activity,
            files,
            node: Node::default(),
            listed: Some(listing),
            waiting_since: None,
            next_listing: Instant::now(),
            logged_error: None,
            warnings: HashSet::new(),
        };
        let events = watcher.publish();
        Ok((watcher, events))
    }

    /// Looks for edits, and returns the events for any that are complete.
    pub fn tick(&mut self, now: Instant) -> Vec<Event> {
        if !self.activity.take_changed(now) && self.waiting_since.is_none() && now < self.next_listing {
            return Vec::new();
        }
        self.activity.follow(&self.path);
        let started = Instant::now();
        let listing = listing::list(&self.path);
        self.next_listing = now + started.elapsed() * IDLE_TIME_RATIO;

        let is_unchanged = listing.as_ref().ok() == self.listed.as_ref();
        if !is_unchanged {
            self.waiting_since.get_or_insert(now);
            self.listed = listing.as_ref().ok().cloned();
        }
        if !self.waiting_since.is_some_and(|since| is_unchanged || now - since >= MAX_WAIT) {
            return Vec::new();
        }
        match listing.and_then(|listing| self.read_changes(&listing, now)) {
            Ok(ReadOutcome::Unfinished) => Vec::new(),
            Ok(ReadOutcome::Complete) => {
                self.waiting_since = None;
                self.logged_error = None;
                self.publish()
            }
            Err(error) => {
                // A failure to read can pass by itself, as when we were out of file descriptors. Bad text takes
                // an edit.
                if !matches!(error, Error::File(yaml::Error::Read { .. })) {
                    self.waiting_since = None;
                }
                let error = printable(error);
                if self.logged_error.as_ref() != Some(&error) {
                    warn!("{error}; the Services stay as they were until this is fixed");
                    self.logged_error = Some(error);
                }
                Vec::new()
            }
        }
    }

    /// Parses the files that have changed. An edit may span files, so none applies until all have been read.
    fn read_changes(&mut self, listing: &Listing, now: Instant) -> Result<ReadOutcome, Error> {
        let unchanged = self.files.iter().filter(|(path, file)| listing.get(*path) == Some(&file.stamp));
        let used = unchanged.fold(Usage::default(), |used, (_, file)| used + file.contents.usage);
        let budget = Budget::new(listing::size(listing), used);
        for (path, stamp) in listing {
            let known = self.files.get_mut(path);
            if known.as_ref().is_some_and(|known| known.stamp == *stamp) {
                continue;
            }
            if self.activity.has_writer(path, now) {
                return Ok(ReadOutcome::Unfinished);
            }
            if let Some(known) = known {
                // `command > file` leaves an empty file when the command fails, so its objects stay.
                if stamp.is_emptied_from(&known.stamp) {
                    known.stamp = *stamp;
                    known.contents.warnings.clear();
                    // Its size no longer adds to the budget, so it must not crowd out the other files.
                    known.contents.usage = Usage::default();
                    if !known.contents.objects.is_empty() {
                        known.contents.warnings.push(Warning::Truncated(location(path, 1)));
                    }
                    continue;
                }
                known.stamp.outdate(stamp);
            }
            let text = yaml::read(path, MAX_BYTES);
            if Stamp::of(path).ok().flatten() != Some(*stamp) {
                return Ok(ReadOutcome::Unfinished);
            }
            let earlier = self.files.get(path).map(|file| &file.contents);
            let mut contents = documents::parse(path, &text?, &self.reader, &budget, earlier)?;
            if let Some(earlier) = earlier {
                contents.keep_for_the_nameless(earlier);
            }
            self.files.insert(path.clone(), File { stamp: *stamp, contents });
        }
        self.files.retain(|path, _| listing.contains_key(path));
        Ok(ReadOutcome::Complete)
    }

    /// Makes the events for the objects of all files, and logs the warnings that are new.
    fn publish(&mut self) -> Vec<Event> {
        let mut services = Vec::new();
        let mut slices = Vec::new();
        let (mut pods, mut namespaces, mut policies) = (Vec::new(), Vec::new(), Vec::new());
        let mut node = &Entry::Absent;
        let mut warnings = FirstWarnings::default();
        let mut defined_at = HashMap::new();
        // The walk goes backwards, because the last of two definitions counts, as it would after `kubectl apply`.
        for (path, File { contents, .. }) in self.files.iter().rev() {
            for object in contents.objects.iter().rev() {
                if let Some(&(winning_path, winning_line)) = defined_at.get(&object.identity()) {
                    warnings.push_front(Warning::Redefined {
                        location: location(path, object.line),
                        kind: object.body.kind(),
                        name: object.name.clone(),
                        winner: location(winning_path, winning_line),
                    });
                    continue;
                }
                defined_at.insert(object.identity(), (path.as_path(), object.line));
                match &object.body {
                    Body::Service(entry) => services.push((object.name.clone(), entry.clone())),
                    Body::Slice(entry) => slices.push((object.name.clone(), entry.clone())),
                    Body::Node(entry) => node = entry,
                    Body::Pod(entry) => pods.push((object.name.clone(), entry.clone())),
                    Body::Namespace(entry) => namespaces.push((object.name.clone(), entry.clone())),
                    Body::Policy(entry) => policies.push((object.name.clone(), entry.clone())),
                }
            }
            for warning in contents.warnings.iter().rev() {
                warnings.push_front(warning.clone());
            }
        }
        match node {
            Entry::Present(node) => self.node = node.clone(),
            Entry::Absent => self.node = Node::default(),
            Entry::Invalid(invalid) => {
                warnings
                    .push_front(Warning::InvalidNode { name: self.reader.node_name.clone(), invalid: invalid.clone() });
            }
        }
        let warnings = warnings.finish();
        for warning in &warnings {
            if !self.warnings.contains(warning) {
                warn!("{warning}");
            }
        }
        self.warnings = warnings.into_iter().collect();
        info!("read {} Services and {} EndpointSlices from {}", services.len(), slices.len(), self.path.display());
        let mut events = Vec::new();
        if self.reader.policy_mode != PolicyMode::Off {
            info!("read {} NetworkPolicies, {} Pods and {} Namespaces", policies.len(), pods.len(), namespaces.len());
            events.push(Report::Namespaces(Update::All(namespaces)).into());
            events.push(Report::Pods(Update::All(pods)).into());
            events.push(Report::Policies(Update::All(policies)).into());
        }
        events.push(services::Event::Node(self.node.clone()).into());
        events.push(services::Event::Slices(slices).into());
        events.push(services::Event::Services(services).into());
        events
    }
}

/// Collects warnings from the last to the first.
#[derive(Default)]
struct FirstWarnings {
    kept: VecDeque<Warning>,
    dropped: usize,
}

impl FirstWarnings {
    fn push_front(&mut self, warning: Warning) {
        self.kept.push_front(warning);
        if self.kept.len() > MAX_WARNINGS {
            self.kept.pop_back();
            self.dropped += 1;
        }
    }

    fn finish(mut self) -> VecDeque<Warning> {
        if self.dropped > 0 {
            self.kept.push_back(Warning::More(self.dropped));
        }
        self.kept
    }
}

fn location(path: &Path, line: usize) -> Location {
    Location { path: path.to_owned(), line }
}
