//! What a serving proxy has learnt about the other programs on its node.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::intercept::Presence;

/// A plugin that puts its rule back on top does so every few minutes at the least.
const DISPLACEMENT_MEMORY: Duration = Duration::from_secs(600);
const MAX_DISPLACERS: usize = 16;

#[derive(Clone, Debug)]
pub struct Neighbourhood {
    pub kube_proxy: Presence,
    /// The foreign chains that have come above a jump of ours, each with the last time.
    displacers: BTreeMap<String, Instant>,
}

impl Default for Neighbourhood {
    fn default() -> Self {
        Self { kube_proxy: Presence::Absent, displacers: BTreeMap::new() }
    }
}

impl Neighbourhood {
    /// Returns whether that is news.
    pub fn note_displacer(&mut self, chain: String, now: Instant) -> bool {
        self.displacers.retain(|_, last| now.duration_since(*last) < DISPLACEMENT_MEMORY);
        let has_room = self.displacers.len() < MAX_DISPLACERS || self.displacers.contains_key(&chain);
        has_room && self.displacers.insert(chain, now).is_none()
    }

    pub fn recent_displacers(&self) -> impl Iterator<Item = &str> {
        self.displacers.iter().filter(|(_, last)| last.elapsed() < DISPLACEMENT_MEMORY).map(|(chain, _)| chain.as_str())
    }
}
