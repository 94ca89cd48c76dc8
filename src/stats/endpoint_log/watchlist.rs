//! Decides which changes of endpoints get a line. It is given the time, and a function that writes.
//!
//! A failure gets a line if the limits of its endpoint and of the node allow. One that is left out gets it later if it
//! lasts, but only from what new failures leave over. A recovery gets a line only if its failure had one.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::balance::{Backend, Millis};
use crate::model::{MAX_POD_NAME_BYTES, PortKey, RateLimit, printable_within};

type EndpointLimit = RateLimit<Duration, 2, 60>;
type NodeLimit = RateLimit<Duration, 20, 6>;
type SummaryLimit = RateLimit<Duration, 2, 60>;

/// An endpoint has started failing.
pub struct Onset {
    pub port: PortKey,
    pub backend: Arc<Backend>,
    pub pod: Option<Arc<str>>,
    pub cause: String,
    pub at: Millis,
}

pub enum Line {
    Warning(String),
    Info(String),
}

/// Returns false if the log can't take the line now.
type Write<'a> = &'a mut dyn FnMut(Line) -> bool;
type EndpointKey = (PortKey, SocketAddr);

/// It has an entry for each endpoint that is failing, or whose limit has yet to refill.
#[derive(Default)]
pub struct Watchlist {
    endpoints: HashMap<EndpointKey, Watched>,
    budget: Budget,
}

#[derive(Default)]
struct Watched {
    failure: Option<Failure>,
    limit: EndpointLimit,
}

struct Failure {
    backend: Weak<Backend>,
    pod: Option<Arc<str>>,
    cause: String,
    since: Millis,
    is_logged: bool,
}

impl Failure {
    /// Returns `None` once the endpoint has been removed, or another Pod has its address.
    fn backend(&self) -> Option<Arc<Backend>> {
        self.backend.upgrade().filter(|backend| self.pod.is_none() || backend.pod() == self.pod)
    }

    fn subject(&self, (port, address): &EndpointKey) -> String {
        match &self.pod {
            Some(pod) => format!("{port}: endpoint {address} (pod {})", printable_within(pod, MAX_POD_NAME_BYTES)),
            None => format!("{port}: endpoint {address}"),
        }
    }

    fn seconds(&self, now: Millis) -> u64 {
        now.saturating_sub(self.since).div_ceil(1000)
    }
}

/// What all endpoints of the node share.
#[derive(Default)]
struct Budget {
    failures: NodeLimit,
    recoveries: NodeLimit,
    summaries: SummaryLimit,
    /// The lines that were left out since the last summary.
    left_out: u64,
}

impl Watchlist {
    /// Takes the onsets since the last call, and writes the lines that are due.
    pub fn advance(&mut self, onsets: Vec<Onset>, now: Millis, write: Write<'_>) {
        let Self { endpoints, budget } = self;
        for onset in onsets {
            let key = (onset.port.clone(), onset.backend.address);
            endpoints.entry(key.clone()).or_default().begin_failure(&key, onset, budget, now, write);
        }
        let mut failing = 0;
        endpoints.retain(|key, watched| {
            failing += usize::from(watched.follow(key, budget, now, write));
            watched.failure.is_some() || !watched.limit.has_whole_burst(Duration::from_millis(now))
        });
        if endpoints.is_empty() {
            *endpoints = HashMap::new();
        }
        budget.summarise(failing, now, write);
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.endpoints.is_empty()
    }
}

impl Watched {
    fn begin_failure(&mut self, key: &EndpointKey, onset: Onset, budget: &mut Budget, now: Millis, write: Write<'_>) {
        let Onset { backend, pod, cause, at, .. } = onset;
        // Only an answer lets the same endpoint start failing a second time.
        if let Some(earlier) = self.failure.take()
            && earlier.backend().is_some_and(|earlier| Arc::ptr_eq(&earlier, &backend))
        {
            budget.log_recovery(key, &earlier, now, write);
        }
        // Each further onset stands for a recovery and a failure.
        budget.left_out += 2 * u64::from(backend.take_onsets().saturating_sub(1));
        let mut failure = Failure { backend: Arc::downgrade(&backend), pod, cause, since: at, is_logged: false };
        let text = || format!("{} is failing: {}", failure.subject(key), failure.cause);
        failure.is_logged = budget.log_failure(&mut self.limit, &text, now, write);
        budget.left_out += u64::from(!failure.is_logged);
        self.failure = Some(failure);
    }

    /// Looks at what has become of the endpoint, and returns whether it is in its Service and failing.
    fn follow(&mut self, key: &EndpointKey, budget: &mut Budget, now: Millis, write: Write<'_>) -> bool {
        let Some(failure) = &mut self.failure else { return false };
        // This is read before the Pod is compared, because a new Pod also ends the failure.
        let is_failing = failure.backend.upgrade().is_some_and(|backend| backend.is_failing());
        let Some(backend) = failure.backend() else {
            self.failure = None;
            return false;
        };
        // A Pod that has crashed is not ready for a while, and may then come back.
        if backend.left_at().is_some() {
            return false;
        }
        if !is_failing {
            budget.log_recovery(key, failure, now, write);
            self.failure = None;
        } else if !failure.is_logged && budget.failures.has_whole_burst(Duration::from_millis(now)) {
            let seconds = failure.seconds(now);
            let text = || format!("{} started failing {seconds}s ago: {}", failure.subject(key), failure.cause);
            failure.is_logged = budget.log_failure(&mut self.limit, &text, now, write);
        }
        is_failing
    }
}

impl Budget {
    /// Returns whether the line was written.
    fn log_failure(
        &mut self,
        own: &mut EndpointLimit,
        text: &dyn Fn() -> String,
        now: Millis,
        write: Write<'_>,
    ) -> bool {
        let time = Duration::from_millis(now);
        let is_written = own.allows(time) && self.failures.allows(time) && write(Line::Warning(text()));
        if is_written {
            own.count(time);
            self.failures.count(time);
        }
        is_written
    }

    fn log_recovery(&mut self, key: &EndpointKey, failure: &Failure, now: Millis, write: Write<'_>) {
        let text =
            || format!("{} has recovered: it answers again after {}s", failure.subject(key), failure.seconds(now));
        if failure.is_logged && self.recoveries.allows(Duration::from_millis(now)) && write(Line::Info(text())) {
            self.recoveries.count(Duration::from_millis(now));
        } else {
            self.left_out += 1;
        }
    }

    fn summarise(&mut self, failing: usize, now: Millis, write: Write<'_>) {
        if self.left_out == 0 || !self.summaries.allows(Duration::from_millis(now)) {
            return;
        }
        let text = format!(
            "lines left out about endpoints that started or stopped failing: {}; endpoints failing now: {failing}. \
             `kube-splice top` shows the errors of each",
            self.left_out
        );
        if write(Line::Warning(text)) {
            self.summaries.count(Duration::from_millis(now));
            self.left_out = 0;
        }
    }
}
