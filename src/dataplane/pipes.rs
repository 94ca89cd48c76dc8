//! A worker's pipes. A connection holds one only while there are bytes in it.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};

use rustix::pipe::{PipeFlags, fcntl_getpipe_size, fcntl_setpipe_size, pipe_with};

use super::budget::FdBudget;
use super::pipe_quota::{PipePermit, PipeQuota};
use crate::journal::EntryId;
use crate::keeper::{End, Key, Session};

/// The capacity of each pipe. At the default of 64 KiB, splicing costs more than copying.
pub const PIPE_SIZE: usize = 256 << 10;
/// With this many pipes held by slow readers, further connections of the worker copy.
const MAX_PIPES: usize = 256;
const MAX_IDLE: usize = 8;

/// Each pipe of a worker holds a reference to this, so the `Arc`'s count tells the number of pipes.
struct PipeCount {
    fds: Arc<FdBudget>,
}

pub struct Pipe {
    pub read: OwnedFd,
    pub write: OwnedFd,
    /// A pipe that the previous process made has none.
    count: Option<Arc<PipeCount>>,
    /// The keeper of this session has a copy, which it closes a moment after ours.
    kept: Option<(Weak<Session>, EntryId)>,
    /// This field is dropped last, so that the pipe is closed before another can take its place.
    _permit: PipePermit,
}

impl Pipe {
    /// Takes on a pipe that the previous process made. It is closed once it is empty.
    pub fn inherited(read: OwnedFd, write: OwnedFd, quota: &Arc<PipeQuota>) -> Self {
        let size = fcntl_getpipe_size(&write).unwrap_or(PIPE_SIZE);
        Self { read, write, count: None, kept: None, _permit: quota.charge(size) }
    }

    /// Gives the keeper a copy, unless it has one. Pipes are pooled, so that is seldom.
    pub fn keep(&mut self, session: &Arc<Session>) -> Option<EntryId> {
        if let Some((kept_in, entry)) = &self.kept
            && kept_in.as_ptr() == Arc::as_ptr(session)
        {
            return Some(*entry);
        }
        // Each try takes an entry, which a keeper that reads nothing would never free.
        if !session.has_room() {
            return None;
        }
        let entry = session.new_entry()?;
        let ends =
            [(Key::new(entry, End::First), self.read.as_fd()), (Key::new(entry, End::Second), self.write.as_fd())];
        if session.keep(&ends).is_err() {
            session.release(entry);
            return None;
        }
        self.kept = Some((Arc::downgrade(session), entry));
        Some(entry)
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        if let Some(count) = &self.count {
            count.fds.remove_pipe();
        }
        if let Some((session, entry)) = &self.kept
            && let Some(session) = session.upgrade()
        {
            session.release(*entry);
        }
    }
}

pub struct Pipes {
    idle: Vec<Pipe>,
    count: Arc<PipeCount>,
    quota: Arc<PipeQuota>,
    enabled: bool,
    /// The kernel has refused a pipe since the last call of `close_unused`.
    refused: bool,
    /// A pipe has been asked for since the last call of `close_unused`.
    used: bool,
}

impl Pipes {
    pub fn new(enabled: bool, fds: Arc<FdBudget>, quota: Arc<PipeQuota>) -> Self {
        Self { idle: Vec::new(), count: Arc::new(PipeCount { fds }), quota, enabled, refused: false, used: false }
    }

    pub fn idle(&self) -> usize {
        self.idle.len()
    }

    pub fn take(&mut self) -> Option<Pipe> {
        self.used = true;
        self.idle.pop().or_else(|| self.make())
    }

    fn make(&mut self) -> Option<Pipe> {
        if !self.enabled
            || self.refused
            || Arc::strong_count(&self.count) > MAX_PIPES
            || !self.count.fds.has_room_for_pipe()
        {
            return None;
        }
        let permit = self.quota.reserve(PIPE_SIZE)?;
        let ends = pipe_with(PipeFlags::NONBLOCK | PipeFlags::CLOEXEC).ok();
        let ends = ends.filter(|(_, write)| fcntl_setpipe_size(write, PIPE_SIZE).is_ok());
        self.refused = ends.is_none();
        let (read, write) = ends?;
        self.count.fds.add_pipe();
        Some(Pipe { read, write, count: Some(self.count.clone()), kept: None, _permit: permit })
    }

    /// The pipe must be empty, or its bytes would reach another connection.
    pub fn give_back(&mut self, pipe: Pipe) {
        if self.enabled && pipe.count.is_some() && self.idle.len() < self.max_idle() {
            self.idle.push(pipe);
        }
    }

    /// Whether even the pipes that hold bytes are to be closed.
    pub fn must_give_way(&self) -> bool {
        self.quota.is_exceeded() || !self.count.fds.has_plenty()
    }

    /// An idle pipe counts against the quota, which another worker may be waiting for.
    fn max_idle(&self) -> usize {
        if self.must_give_way() {
            0
        } else if self.quota.has_room(PIPE_SIZE) {
            MAX_IDLE
        } else {
            1
        }
    }

    pub fn disable(&mut self, cause: rustix::io::Errno) {
        if std::mem::take(&mut self.enabled) {
            tracing::warn!("this kernel does not splice ({cause}); bytes are copied instead, which takes more CPU");
            self.idle.clear();
        }
    }

    /// Closes the idle pipes that the quota has no room for, or all of them if none was needed since the last call.
    pub fn close_unused(&mut self) {
        self.refused = false;
        if !std::mem::take(&mut self.used) {
            self.idle.clear();
        }
        self.idle.truncate(self.max_idle());
    }
}
