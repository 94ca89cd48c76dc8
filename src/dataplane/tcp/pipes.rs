//! A worker's pipes. A connection holds one only while there are bytes in it.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::pipe::{PipeFlags, fcntl_getpipe_size, fcntl_setpipe_size, pipe_with};

use super::pipe_quota::{Permit, PipeQuota};
use crate::dataplane::budget::Budget;

/// At the default of 64 KiB, splicing costs more than copying.
pub const PIPE_SIZE: usize = 256 << 10;
/// With this many held by slow readers, further connections of the worker copy.
const MAX_PIPES: usize = 256;
const MAX_IDLE: usize = 8;

/// Each pipe holds a reference to this, so its count is the number of pipes.
struct Census(Arc<Budget>);

pub struct Pipe {
    pub read: OwnedFd,
    pub write: OwnedFd,
    census: Option<Arc<Census>>,
    /// Last, so that the pipe is closed before another can take its place.
    _permit: Permit,
}

impl Pipe {
    /// One that the previous process made. It is closed once it is empty.
    pub fn inherited(read: OwnedFd, write: OwnedFd, quota: &Arc<PipeQuota>) -> Self {
        let size = fcntl_getpipe_size(&write).unwrap_or(PIPE_SIZE);
        Self { read, write, census: None, _permit: quota.charge(size) }
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        self.census.iter().for_each(|census| census.0.release(2));
    }
}

pub struct Pipes {
    idle: Vec<Pipe>,
    census: Arc<Census>,
    quota: Arc<PipeQuota>,
    enabled: bool,
    /// The kernel has refused a pipe since the last sweep.
    refused: bool,
    used: bool,
}

impl Pipes {
    pub fn new(enabled: bool, files: Arc<Budget>, quota: Arc<PipeQuota>) -> Self {
        Self { idle: Vec::new(), census: Arc::new(Census(files)), quota, enabled, refused: false, used: false }
    }

    pub fn idle(&self) -> usize {
        self.idle.len()
    }

    pub fn take(&mut self) -> Option<Pipe> {
        self.used = true;
        self.idle.pop().or_else(|| self.make())
    }

    fn make(&mut self) -> Option<Pipe> {
        if !self.enabled || self.refused || Arc::strong_count(&self.census) > MAX_PIPES || !self.census.0.has_plenty() {
            return None;
        }
        let permit = self.quota.reserve(PIPE_SIZE)?;
        let ends = pipe_with(PipeFlags::NONBLOCK | PipeFlags::CLOEXEC).ok();
        let ends = ends.filter(|(_, write)| fcntl_setpipe_size(write, PIPE_SIZE).is_ok());
        self.refused = ends.is_none();
        let (read, write) = ends?;
        self.census.0.add(2);
        Some(Pipe { read, write, census: Some(self.census.clone()), _permit: permit })
    }

    /// The pipe must be empty, or its bytes would reach another connection.
    pub fn give_back(&mut self, pipe: Pipe) {
        if self.enabled && pipe.census.is_some() && self.idle.len() < self.most_idle() {
            self.idle.push(pipe);
        }
    }

    /// An idle pipe counts against the quota, which another worker may be waiting for.
    fn most_idle(&self) -> usize {
        if self.quota.has_room(PIPE_SIZE) {
            MAX_IDLE
        } else if self.quota.is_exceeded() {
            0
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

    pub fn sweep(&mut self) {
        self.refused = false;
        if !std::mem::take(&mut self.used) {
            self.idle.clear();
        }
        self.idle.truncate(self.most_idle());
    }
}
