//! What inotify can add to listing the files: that a large folder is worth listing now, and that a writer is not
//! done. It misses links to other folders and network file systems, so nothing depends on it alone.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use super::is_manifest;

/// A writer that keeps its file open and writes nothing for this long is taken to be done.
pub const WRITER_PATIENCE: Duration = Duration::from_secs(30);
/// The kernel's default queue. Taking no more at a time keeps a busy folder from holding us here.
const MAX_EVENTS: usize = 16_384;

pub struct Activity {
    /// `None` where the kernel has no inotify, or no instance to spare.
    inotify: Option<OwnedFd>,
    watch: Option<i32>,
    /// The name in the watched folder, if the manifests are one file.
    only: Option<OsString>,
    /// Files that were written to and not closed since, with the time of the last write.
    writers: HashMap<OsString, Instant>,
    news: bool,
}

impl Activity {
    pub fn new() -> Self {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        Self { inotify, watch: None, only: None, writers: HashMap::new(), news: false }
    }

    /// Watches the folder that `path` leads to at present.
    pub fn follow(&mut self, path: &Path) {
        let (Some(inotify), Ok(mut folder)) = (&self.inotify, path.canonicalize()) else { return };
        self.only = folder.file_name().filter(|_| !folder.is_dir()).map(OsStr::to_owned);
        if self.only.is_some() {
            folder.pop();
        }
        let writes = WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE;
        let watch = inotify::add_watch(inotify, folder, writes | WatchFlags::MOVE | WatchFlags::DELETE).ok();
        if let Some(old) = std::mem::replace(&mut self.watch, watch).filter(|old| Some(*old) != watch) {
            // Fails if the folder is gone, which has removed the watch already.
            let _ = inotify::remove_watch(inotify, old);
            self.writers.clear();
        }
    }

    /// Whether anything has happened in the folder since the last call.
    pub fn take_news(&mut self, now: Instant) -> bool {
        self.drain(now);
        self.writers.retain(|_, written| now - *written < WRITER_PATIENCE);
        std::mem::take(&mut self.news)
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
            self.news = true;
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                self.writers.clear();
            }
            let Some(name) = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes())) else { continue };
            let ours = self.only.as_ref().map_or_else(|| is_manifest(name.as_ref()), |only| only == name);
            if ours && event.events().contains(ReadFlags::MODIFY) {
                self.writers.insert(name.to_owned(), now);
            } else {
                self.writers.remove(name);
            }
        }
    }
}
