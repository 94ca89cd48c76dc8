//! What a serving proxy has learnt about the other programs on its node.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::cause::NeighbourCause;
use super::finding::Finding;
use crate::intercept::{ChainPath, Presence};

/// A plugin that puts its rule back on top does so every few minutes at the least.
const DISPLACEMENT_MEMORY: Duration = Duration::from_secs(600);
const MAX_DISPLACERS: usize = 16;

#[derive(Clone, Debug)]
pub struct Neighbourhood {
    pub kube_proxy: Presence,
    /// The foreign chains that have come above a jump of ours, each with the last time that it did.
    displacers: BTreeMap<ChainPath, Instant>,
}

impl Default for Neighbourhood {
    fn default() -> Self {
        Self { kube_proxy: Presence::Absent, displacers: BTreeMap::new() }
    }
}

impl Neighbourhood {
    /// Returns a finding for the log, unless the chain has done the same lately.
    pub fn note_displacer(&mut self, chain: ChainPath, now: Instant) -> Option<Finding> {
        self.displacers.retain(|_, last| now.duration_since(*last) < DISPLACEMENT_MEMORY);
        let is_known = self.displacers.contains_key(&chain);
        if !is_known && self.displacers.len() >= MAX_DISPLACERS {
            return None;
        }
        self.displacers.insert(chain.clone(), now);
        if is_known { None } else { Some(Finding::warning(NeighbourCause::Displaced(chain))) }
    }

    pub(super) fn recent_displacers(&self) -> impl Iterator<Item = Finding> {
        let recent = self.displacers.iter().filter(|(_, last)| last.elapsed() < DISPLACEMENT_MEMORY);
        recent.map(|(chain, _)| Finding::warning(NeighbourCause::Displaced(chain.clone())))
    }
}
