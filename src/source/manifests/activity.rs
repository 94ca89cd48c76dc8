//! Learns from inotify what a listing can't tell: that a large directory is worth listing now, and that a writer is not
//! done. inotify misses links to other directories and network file systems, so nothing depends on it alone.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use super::listing::is_manifest;

/// A writer that keeps its file open and writes nothing for this long is taken to be done.
pub const WRITER_TIMEOUT: Duration = Duration::from_secs(30);
/// This is the length of the kernel's default queue. Taking no more at a time keeps a busy directory from holding us.
const MAX_EVENTS: usize = 16_384;

pub struct Activity {
    /// This is `None` where the kernel has no inotify, or no instance to spare.
    inotify: Option<OwnedFd>,
    watch: Option<i32>,
    /// The name in the watched directory, if the manifests are one file.
    only: Option<OsString>,
    /// Files that were written to and not closed since, with the time of the last write.
    writers: HashMap<OsString, Instant>,
    /// Whether inotify has reported anything since [`Self::take_changed`].
    changed: bool,
}

impl Activity {
    pub fn new() -> Self {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        Self { inotify, watch: None, only: None, writers: HashMap::new(), changed: false }
    }

    /// Watches the directory that `path` leads to at present.
    pub fn follow(&mut self, path: &Path) {
        let (Some(inotify), Ok(mut directory)) = (&self.inotify, path.canonicalize()) else { return };
        self.only = if directory.is_dir() { None } else { directory.file_name().map(OsStr::to_owned) };
        if self.only.is_some() {
            directory.pop();
        }
        let writes = WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE;
        let watch = inotify::add_watch(inotify, directory, writes | WatchFlags::MOVE | WatchFlags::DELETE).ok();
        if let Some(old) = std::mem::replace(&mut self.watch, watch).filter(|old| Some(*old) != watch) {
            // This fails if the directory is gone, which has removed the watch already.
            let _ = inotify::remove_watch(inotify, old);
            self.writers.clear();
        }
    }

    /// Whether anything has happened in the directory since the last call.
    pub fn take_changed(&mut self, now: Instant) -> bool {
        self.drain(now);
        self.writers.retain(|_, written| now - *written < WRITER_TIMEOUT);
        std::mem::take(&mut self.changed)
    }

    pub fn has_writer(&mut self, file: &Path, now: Instant) -> bool {
        self.drain(now);
        self.only.as_deref().or(file.file_name()).is_some_and(|name| self.writers.contains_key(name))
    }

    fn drain(&mut self, now: Instant) {
        let Some(inotify) = &self.inotify else { return };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        for taken in 0.. {
            if taken >= MAX_EVENTS && reader.is_buffer_empty() {
                break;
            }
            let Ok(event) = reader.next() else { break };
            self.changed = true;
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                self.writers.clear();
            }
            let Some(name) = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes())) else { continue };
            let is_ours = self.only.as_ref().map_or_else(|| is_manifest(name.as_ref()), |only| only == name);
            if is_ours && event.events().contains(ReadFlags::MODIFY) {
                self.writers.insert(name.to_owned(), now);
            } else {
                self.writers.remove(name);
            }
        }
    }
}
