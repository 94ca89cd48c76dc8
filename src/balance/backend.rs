//! What we have learned of one endpoint by using it.

use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};

use super::Millis;

const FIRST_REST: Millis = 1_000;
const LONGEST_REST: Millis = 10_000;
/// How long one client tries a rested endpoint before the others may.
const TRIAL: Millis = 1_000;

/// Workers race on these fields without a lock. The worst outcome is a second trial, or a rest of the wrong length.
#[derive(Debug)]
pub struct Backend {
    pub address: SocketAddr,
    local: AtomicBool,
    /// 0 while it serves.
    left_at: AtomicU64,
    /// 0 while it is healthy.
    aside_until: AtomicU64,
    on_trial: AtomicBool,
    strikes: AtomicU8,
    active: AtomicU32,
    pub connections: AtomicU64,
    pub bytes: AtomicU64,
    pub errors: AtomicU64,
}

impl Backend {
    pub(super) fn new(address: SocketAddr) -> Arc<Self> {
        Arc::new(Self {
            address,
            local: false.into(),
            left_at: 0.into(),
            aside_until: 0.into(),
            on_trial: false.into(),
            strikes: 0.into(),
            active: 0.into(),
            connections: 0.into(),
            bytes: 0.into(),
            errors: 0.into(),
        })
    }

    pub fn is_local(&self) -> bool {
        self.local.load(Relaxed)
    }

    pub(super) fn set_local(&self, local: bool) {
        self.local.store(local, Relaxed);
    }

    /// When it stopped serving or was removed.
    pub fn left_at(&self) -> Option<Millis> {
        Some(self.left_at.load(Relaxed)).filter(|time| *time != 0)
    }

    pub(super) fn set_serving(&self, serving: bool, now: Millis) {
        self.left_at.store(if serving { 0 } else { self.left_at().map_or(now, |time| time.min(now)) }, Relaxed);
    }

    pub fn active(&self) -> u32 {
        self.active.load(Relaxed)
    }

    pub fn is_ejected(&self, now: Millis) -> bool {
        now < self.aside_until.load(Relaxed)
    }

    pub(super) fn is_on_trial(&self) -> bool {
        self.on_trial.load(Relaxed)
    }

    pub fn failed(&self, now: Millis) {
        self.errors.fetch_add(1, Relaxed);
        // Dials that were under way when the first one failed say nothing new.
        if self.on_trial.swap(false, Relaxed) || !self.is_ejected(now) {
            let strikes = self.strikes.load(Relaxed).min(8);
            self.strikes.store(strikes + 1, Relaxed);
            self.aside_until.store(now + (FIRST_REST << strikes).min(LONGEST_REST), Relaxed);
        }
    }

    pub fn answered(&self) {
        if self.aside_until.load(Relaxed) != 0 {
            self.aside_until.store(0, Relaxed);
            self.on_trial.store(false, Relaxed);
            self.strikes.store(0, Relaxed);
        }
    }

    pub(super) fn lease(self: &Arc<Self>, now: Millis) -> Lease {
        if (1..=now).contains(&self.aside_until.load(Relaxed)) {
            if self.on_trial.swap(true, Relaxed) {
                // A trial without a failure is passed: a UDP endpoint may be well and never answer.
                self.answered();
            } else {
                self.aside_until.store(now + TRIAL, Relaxed);
            }
        }
        Lease::new(self.clone())
    }
}

/// Counts as one of a backend's active connections until it is dropped.
#[derive(Debug)]
pub struct Lease(Arc<Backend>);

impl Lease {
    pub(super) fn new(backend: Arc<Backend>) -> Self {
        backend.active.fetch_add(1, Relaxed);
        Self(backend)
    }
}

impl Deref for Lease {
    type Target = Backend;

    fn deref(&self) -> &Backend {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.active.fetch_sub(1, Relaxed);
    }
}
