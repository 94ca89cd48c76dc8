//! The endpoints that one client may use, where that is not up to its traffic policy alone.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use super::backend::Backend;
use super::pools::Pools;

/// Round robin is exact for so many different subsets of one port's endpoints. Past that, the oldest starts anew.
const MAX_SUBSETS: usize = 64;

/// It holds on to the version of the endpoints that it was chosen from, so that no pick can land on a later endpoint
/// that nobody has asked about.
pub struct Candidates {
    pub(super) pools: Arc<Pools>,
    /// Without this, the client may use all endpoints of its traffic policy.
    pub(super) subset: Option<Subset>,
}

pub(super) struct Subset {
    pub backends: Box<[Arc<Backend>]>,
    pub cursor: Arc<AtomicUsize>,
}

impl Candidates {
    /// Whether there are endpoints, and the client may use none.
    pub fn are_all_excluded(&self) -> bool {
        self.subset.as_ref().is_some_and(|subset| subset.backends.is_empty())
    }
}

/// The position of round robin in each subset. With one position for all, a client that may use a single endpoint
/// would move it there again and again, and the other clients would get only the endpoint after that one.
#[derive(Default)]
pub(super) struct SubsetCursors(VecDeque<(u64, Arc<AtomicUsize>)>);

impl SubsetCursors {
    /// A subset that is new starts at `start`.
    pub fn of(&mut self, backends: &[Arc<Backend>], start: usize) -> Arc<AtomicUsize> {
        let addresses: Vec<_> = backends.iter().map(|backend| backend.address).collect();
        let hash = foldhash::fast::FixedState::default().hash_one(addresses);
        if let Some((_, cursor)) = self.0.iter().find(|(other, _)| *other == hash) {
            return cursor.clone();
        }
        if self.0.len() == MAX_SUBSETS {
            self.0.pop_front();
        }
        let cursor = Arc::new(AtomicUsize::new(start));
        self.0.push_back((hash, cursor.clone()));
        cursor
    }
}
