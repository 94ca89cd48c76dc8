//! Renews the kernel's lease for as long as every worker comes round. The main loop shows that it does by calling.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use crate::dataplane::{Dataplane, RollCall};
use crate::intercept::lease::{self, NotRenewed};
use crate::model::{Family, Marks};

const ROLL_CALL_PERIOD: Duration = Duration::from_millis(900);
/// The last renewal is then at most two seconds after a worker has stuck. With the lease's ten seconds, and those that
/// a UDP flow may take after it, that stays within 15.
const WORKER_TIMEOUT: Duration = Duration::from_millis(1500);
/// A renewal fails while somebody has flushed our rules, which the rules thread mends well within this time.
const FAILURE_GRACE: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("a worker does not respond")]
    WorkerIsStuck,
    #[error(transparent)]
    NotRenewed(#[from] NotRenewed),
}

pub struct Lease {
    marks: Marks,
    /// The families of the last renewal.
    families: Vec<Family>,
    /// The latest roll call, and when it began.
    roll_call: Option<(RollCall, Instant)>,
    failing_since: BTreeMap<Family, Instant>,
    /// The families in which renewals keep failing.
    pub lost: BTreeSet<Family>,
}

impl Lease {
    pub fn new(marks: Marks) -> Self {
        Self { marks, families: Vec::new(), roll_call: None, failing_since: BTreeMap::new(), lost: BTreeSet::new() }
    }

    pub fn renew(&mut self, families: &[Family], dataplane: &Dataplane) {
        let now = Instant::now();
        self.families = families.into();
        let workers_respond = self.workers_respond(dataplane, now);
        self.failing_since.retain(|family, _| families.contains(family));
        self.lost.retain(|family| families.contains(family));
        for &family in families {
            let result = if workers_respond {
                lease::renew(family, self.marks).map_err(Failure::from)
            } else {
                Err(Failure::WorkerIsStuck)
            };
            match result {
                Ok(()) => {
                    self.failing_since.remove(&family);
                    if self.lost.remove(&family) {
                        tracing::info!("the lease for {family} is renewed again");
                    }
                }
                Err(failure) => self.note_failure(family, &failure, now),
            }
        }
    }

    pub async fn keep(&self) -> Infallible {
        loop {
            tokio::time::sleep(ROLL_CALL_PERIOD).await;
            for &family in &self.families {
                let _ = lease::renew(family, self.marks);
            }
        }
    }

    fn workers_respond(&mut self, dataplane: &Dataplane, now: Instant) -> bool {
        if let Some((roll_call, began)) = &mut self.roll_call {
            if !roll_call.is_complete() {
                return now < *began + WORKER_TIMEOUT;
            }
            if now < *began + ROLL_CALL_PERIOD {
                return true;
            }
        }
        self.roll_call = Some((dataplane.roll_call(), now));
        true
    }

    fn note_failure(&mut self, family: Family, failure: &Failure, now: Instant) {
        if now >= *self.failing_since.entry(family).or_insert(now) + FAILURE_GRACE && self.lost.insert(family) {
            tracing::error!(
                "cannot renew the lease for {family}, as {failure}; within {:?} kube-proxy has all its Services back. \
                 `kube-splice doctor` may say more",
                lease::DURATION
            );
        }
    }
}
