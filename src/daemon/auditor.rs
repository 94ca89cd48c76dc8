//! Audits the node's rules whenever they or the Services change, and logs what stands in the way of traffic.

use std::collections::BTreeSet;
use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::inspect::surroundings;
use crate::admin::control::report::Finding;
use crate::intercept::Fingerprint;
use crate::intercept::audit::{self, Audit, Overlap, Subject};
use crate::sys::netlink::Netlink;

const POLL: Duration = Duration::from_millis(500);
/// After an audit the thread rests so many times as long as that took, up to the sync period.
const REST_FACTOR: u32 = 20;

/// The thread ends when this is dropped.
pub struct Auditor {
    subjects: mpsc::Sender<Subject>,
    /// The latest result that two audits in a row have agreed on.
    pub results: watch::Receiver<Audit>,
}

impl Auditor {
    pub fn start(sync_period: Duration) -> io::Result<Self> {
        let (subjects, inbox) = mpsc::channel();
        let (publisher, results) = watch::channel(Audit::default());
        std::thread::Builder::new().name("audit".into()).spawn(move || run(&inbox, &publisher, sync_period))?;
        Ok(Self { subjects, results })
    }

    pub fn audit(&self, subject: Subject) {
        let _ = self.subjects.send(subject);
    }
}

fn run(inbox: &mpsc::Receiver<Subject>, publisher: &watch::Sender<Audit>, sync_period: Duration) {
    let mut netfilter = Netlink::netfilter().ok();
    let mut subject = None;
    // What the node looked like at the last audit. `None` asks for another.
    let mut audited: Option<(Fingerprint, Instant)> = None;
    let mut not_before = Instant::now();
    let mut previous_topics = BTreeSet::new();
    let mut logged = BTreeSet::new();
    loop {
        match inbox.recv_timeout(POLL) {
            Ok(newer) => (subject, audited) = (Some(newer), None),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        let started = Instant::now();
        let Some(subject) = subject.as_ref().filter(|_| started >= not_before) else { continue };
        let fingerprint = Fingerprint::take(netfilter.as_mut());
        if audited.as_ref().is_some_and(|(known, at)| *known == fingerprint && at.elapsed() < sync_period) {
            continue;
        }
        let result = audit::audit(subject, netfilter.as_mut());
        not_before = Instant::now() + (started.elapsed() * REST_FACTOR).min(sync_period);
        let Ok(found) = result else { continue };
        let findings = worth_logging(&found);
        let topics: BTreeSet<_> = findings.iter().map(|(topic, _)| topic.clone()).collect();
        // A firewall that reloads shuts us out until the rules thread opens it again, which is nobody's fault.
        if topics == previous_topics {
            audited = Some((fingerprint, started));
            log_new(&findings, &logged);
            logged.clone_from(&topics);
            publisher.send_replace(found);
        } else {
            audited = None;
        }
        previous_topics = topics;
    }
}

/// The findings that are worth a line in the log, each with what it is about. The example in its text may change.
fn worth_logging(audit: &Audit) -> Vec<(String, Finding)> {
    let mut all = Vec::new();
    for obstruction in &audit.obstructions {
        let topic = format!("{} {:?} {}", obstruction.entry, obstruction.effect, obstruction.is_certain);
        all.push((topic, surroundings::obstruction(obstruction)));
    }
    let mark_users = audit.mark_users.users.iter().filter(|user| user.overlap > Overlap::BitsOnly);
    let others = (audit.outranked.iter().map(surroundings::outranked))
        .chain(audit.open_meshes.iter().map(surroundings::open_mesh))
        .chain(mark_users.map(|user| surroundings::mark_user(user, audit.mark_users.free)));
    all.extend(others.map(|finding| (finding.message.clone(), finding)));
    all
}

fn log_new(findings: &[(String, Finding)], logged: &BTreeSet<String>) {
    for (_, finding) in findings.iter().filter(|(topic, _)| !logged.contains(topic)) {
        surroundings::log(finding);
    }
    if findings.is_empty() && !logged.is_empty() {
        tracing::info!("no other program's rule is in the way any more");
    }
}
