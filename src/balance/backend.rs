//! What we have learned of one endpoint by using it.
//!
//! An endpoint that fails is *ejected* for a backoff that doubles with each failure. After the backoff it is
//! *on trial*, which circuit breakers call half-open: one client tries it, and the others prefer other endpoints.
//!
//! Apart from that, it is *failing* from a failure until its next answer. Only the log asks for this: a trial can pass
//! in silence, which is reason enough to use the endpoint, but not to tell an operator that it has recovered.

use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU16, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError};

use super::pod_name::PodName;
use super::time::{AtomicTime, Millis};
use crate::model::Endpoint;

const FIRST_BACKOFF: Millis = 1_000;
const MAX_BACKOFF: Millis = 10_000;
/// More failures in a row than this are not counted, so that the doubling can't overflow.
const MAX_FAILURES: u8 = 8;
/// How long one client tries an endpoint on trial before the others may.
const TRIAL_TIMEOUT: Millis = 1_000;

/// Workers race on these fields without a lock. At worst two clients try an endpoint on trial, or a backoff has the
/// wrong length.
#[derive(Debug)]
pub struct Backend {
    pub address: SocketAddr,
    /// It stays after the endpoint has left, for the connections that end then.
    pod: Mutex<PodName>,
    local: AtomicBool,
    has_node: AtomicBool,
    /// When the endpoint stopped serving or was removed.
    left_at: AtomicTime,
    /// The end of the latest backoff. It stays set until the endpoint has proved healthy.
    ejected_until: AtomicTime,
    /// When a UDP endpoint was last found to be down. It stays set until the endpoint has proved healthy.
    down_at: AtomicTime,
    /// When the endpoint last answered a query on port 53, and how many milliseconds that takes it on average.
    answered_at: AtomicTime,
    answer_time: AtomicU16,
    on_trial: AtomicBool,
    /// Failures in a row, which set the length of the next backoff.
    failures: AtomicU8,
    is_failing: AtomicBool,
    /// How often it has started failing since the log last asked.
    onsets: AtomicU32,
    active: AtomicU32,
    pub connections: AtomicU64,
    pub bytes: AtomicU64,
    pub errors: AtomicU64,
}

impl Backend {
    pub(super) fn new(address: SocketAddr) -> Arc<Self> {
        Arc::new(Self {
            address,
            pod: Mutex::default(),
            local: false.into(),
            has_node: false.into(),
            left_at: AtomicTime::default(),
            ejected_until: AtomicTime::default(),
            down_at: AtomicTime::default(),
            answered_at: AtomicTime::default(),
            answer_time: 0.into(),
            on_trial: false.into(),
            failures: 0.into(),
            is_failing: false.into(),
            onsets: 0.into(),
            active: 0.into(),
            connections: 0.into(),
            bytes: 0.into(),
            errors: 0.into(),
        })
    }

    /// See [`Endpoint::pod`].
    pub fn pod(&self) -> Option<Arc<str>> {
        self.pod.lock().unwrap_or_else(PoisonError::into_inner).current()
    }

    /// The Pod that a connection reached which began at this time.
    pub fn pod_at(&self, time: Millis) -> Option<Arc<str>> {
        self.pod.lock().unwrap_or_else(PoisonError::into_inner).at(time)
    }

    /// Whether the endpoint is on this node.
    pub fn is_local(&self) -> bool {
        self.local.load(Relaxed)
    }

    /// Whether the endpoint is on any node of the cluster.
    pub fn has_node(&self) -> bool {
        self.has_node.load(Relaxed)
    }

    pub(super) fn set_place(&self, endpoint: &Endpoint, now: Millis) {
        let mut pod = self.pod.lock().unwrap_or_else(PoisonError::into_inner);
        // A Pod that has taken over the address must not be shown with the record of the last one.
        if pod.set(endpoint.pod.as_ref(), now) {
            self.is_failing.store(false, Relaxed);
            self.onsets.store(0, Relaxed);
            for counter in [&self.connections, &self.bytes, &self.errors] {
                counter.store(0, Relaxed);
            }
        }
        self.local.store(endpoint.local, Relaxed);
        self.has_node.store(endpoint.has_node, Relaxed);
    }

    /// When the endpoint stopped serving or was removed, or `None` while it serves.
    pub fn left_at(&self) -> Option<Millis> {
        self.left_at.get()
    }

    pub(super) fn mark_serving(&self) {
        self.left_at.set(None);
    }

    /// The earliest time counts, so that later updates don't restart a drain timeout.
    pub(super) fn mark_left(&self, time: Millis) {
        self.left_at.set(Some(self.left_at().map_or(time, |earlier| earlier.min(time))));
    }

    /// The number of connections, flows and dials that use the endpoint now.
    pub fn active(&self) -> u32 {
        self.active.load(Relaxed)
    }

    pub fn is_ejected(&self, now: Millis) -> bool {
        self.ejected_until.get().is_some_and(|until| now < until)
    }

    pub(super) fn is_on_trial(&self) -> bool {
        self.on_trial.load(Relaxed)
    }

    /// Starts a backoff after a failed dial.
    pub fn eject(&self, now: Millis) {
        let was_on_trial = self.on_trial.swap(false, Relaxed);
        // Dials that were under way when the first one failed say nothing new.
        if was_on_trial || !self.is_ejected(now) {
            let failures = self.failures.load(Relaxed).min(MAX_FAILURES);
            self.failures.store(failures + 1, Relaxed);
            self.ejected_until.set(Some(now + (FIRST_BACKOFF << failures).min(MAX_BACKOFF)));
        }
    }

    /// Ejects the endpoint for a time that somebody else has chosen, who has found it dead.
    pub fn eject_until(&self, until: Millis) {
        self.on_trial.store(false, Relaxed);
        self.ejected_until.set(Some(until));
    }

    /// Says that the UDP flows of an ejected endpoint should leave it too.
    pub fn mark_down(&self, now: Millis) {
        self.down_at.set(Some(now));
    }

    pub fn down_at(&self) -> Option<Millis> {
        self.down_at.get()
    }

    /// Whether new clients avoid it, because it has left the Service or is down.
    pub fn is_gone(&self) -> bool {
        self.left_at().is_some() || self.down_at().is_some()
    }

    /// `took` is the time since the query, if that is known.
    pub fn note_answer(&self, took: Option<Millis>, now: Millis) {
        if let Some(took) = took {
            let average = self.answered_at.get().map_or(took, |_| (3 * self.answer_time() + took) / 4);
            self.answer_time.store(average.try_into().unwrap_or(u16::MAX), Relaxed);
        }
        self.answered_at.set(Some(now));
    }

    pub fn answer_time(&self) -> Millis {
        self.answer_time.load(Relaxed).into()
    }

    pub fn has_answered_after(&self, time: Millis) -> bool {
        self.answered_at.get().is_some_and(|answered_at| answered_at > time)
    }

    pub fn is_failing(&self) -> bool {
        self.is_failing.load(Relaxed)
    }

    /// Returns whether the log has to be told. It has not if the endpoint was failing already, or if the log has yet to
    /// take an earlier onset.
    pub fn mark_failing(&self) -> bool {
        !self.is_failing.swap(true, Relaxed) && self.onsets.fetch_add(1, AcqRel) == 0
    }

    /// How often the endpoint has started failing since the last call.
    pub fn take_onsets(&self) -> u32 {
        self.onsets.swap(0, AcqRel)
    }

    /// The endpoint has accepted a connection, or has sent a datagram.
    pub fn mark_healthy(&self) {
        // Workers share this memory, so the usual case only reads it.
        if self.is_failing() {
            self.is_failing.store(false, Relaxed);
        }
        self.end_ejection();
    }

    fn end_ejection(&self) {
        if self.ejected_until.get().is_some() {
            self.down_at.set(None);
            self.ejected_until.set(None);
            self.on_trial.store(false, Relaxed);
            self.failures.store(0, Relaxed);
        }
    }

    /// Gives the endpoint to a client. If its backoff is over, that client is the one that tries it.
    pub(super) fn acquire(self: &Arc<Self>, now: Millis) -> EndpointGuard {
        if self.ejected_until.get().is_some_and(|until| until <= now) {
            let was_on_trial = self.on_trial.swap(true, Relaxed);
            if was_on_trial {
                // The last try ended without a failure, which must do: a UDP endpoint may be well and never answer.
                self.end_ejection();
            } else {
                self.ejected_until.set(Some(now + TRIAL_TIMEOUT));
            }
        }
        EndpointGuard::new(self.clone())
    }
}

/// Counts as one of an endpoint's active connections until it is dropped.
#[derive(Debug)]
pub struct EndpointGuard(Arc<Backend>);

impl EndpointGuard {
    pub(super) fn new(backend: Arc<Backend>) -> Self {
        backend.active.fetch_add(1, Relaxed);
        Self(backend)
    }
}

impl Deref for EndpointGuard {
    type Target = Backend;

    fn deref(&self) -> &Backend {
        &self.0
    }
}

impl Drop for EndpointGuard {
    fn drop(&mut self) {
        self.0.active.fetch_sub(1, Relaxed);
    }
}
