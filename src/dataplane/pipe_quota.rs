//! The pipe capacity that the whole process may hold.
//!
//! The kernel charges pipes to the user, and every root container is that user. Past its limit, their new pipes get
//! the minimum size or fail.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The user's limit is divided by this to give our quota.
const USER_LIMIT_DIVISOR: usize = 4;

/// The quota is in bytes of capacity, which is what the kernel counts, however empty a pipe is.
#[derive(Default)]
pub struct PipeQuota {
    limit: AtomicUsize,
    used: AtomicUsize,
}

impl PipeQuota {
    /// `bytes` is `None` if the user has no limit.
    pub fn set_user_limit(&self, bytes: Option<usize>) {
        self.limit.store(bytes.map_or(usize::MAX, |bytes| bytes / USER_LIMIT_DIVISOR), Relaxed);
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        self.used.load(Relaxed) + bytes <= self.limit.load(Relaxed)
    }

    /// A predecessor's pipes, or a lowered limit, can make this true.
    pub fn is_exceeded(&self) -> bool {
        !self.has_room(0)
    }

    pub fn reserve(self: &Arc<Self>, bytes: usize) -> Option<PipePermit> {
        let limit = self.limit.load(Relaxed);
        self.used.fetch_update(Relaxed, Relaxed, |used| (used + bytes <= limit).then_some(used + bytes)).ok()?;
        Some(PipePermit { quota: self.clone(), bytes })
    }

    /// Counts a pipe that exists already, whether or not it fits.
    pub fn charge(self: &Arc<Self>, bytes: usize) -> PipePermit {
        self.used.fetch_add(bytes, Relaxed);
        PipePermit { quota: self.clone(), bytes }
    }
}

/// Counts against the quota until it is dropped.
pub struct PipePermit {
    quota: Arc<PipeQuota>,
    bytes: usize,
}

impl Drop for PipePermit {
    fn drop(&mut self) {
        self.quota.used.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quarter_may_be_reserved_and_inherited_pipes_count() {
        let quota = Arc::new(PipeQuota::default());
        quota.set_user_limit(Some(80));
        let own = [quota.reserve(10).unwrap(), quota.reserve(10).unwrap()];
        assert!(quota.reserve(1).is_none() && !quota.is_exceeded());
        let _inherited = quota.charge(15);
        assert!(quota.is_exceeded());
        drop(own);
        assert!(quota.reserve(10).is_none() && quota.reserve(5).is_some());
        quota.set_user_limit(None);
        assert!(quota.reserve(1 << 30).is_some());
    }
}
