//! Follows each overdue connection through conntrack: tells how far it got, and once its client is taken, deletes its
//! entry, so that the client's next try meets our rules.
//!
//! ```text
//! New ─► AnswerSeen ─► Reported ─► Closed
//!  └─────────────────────▲
//! ```

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::pace::Pace;
use crate::model::{DNS_PORT, KernelPath, Protocol};
use crate::sys::netlink::Netlink;
use crate::sys::netlink::conntrack::{Flow, Tracked};

/// More open cases than this are not begun. Their connections are examined by a later look.
const MAX_OPEN: usize = 1024;
const MAX_OPEN_FOR_ONE_ADDRESS: usize = 128;
/// How long it may take until a reported client is taken.
const DECISION_TIMEOUT: Duration = Pace::INTERVAL.saturating_add(Duration::from_secs(1));
/// Conntrack sees an answer a moment before it leaves the node. A look that is this much later is sure.
const ANSWER_GRACE: Duration = Duration::from_millis(100);
/// Deleting a UDP flow's entry loses an answer that is still to come. So that waits until the flow is this old, and its
/// client has sent again.
const RESENT_FLOW_AGE: Duration = Duration::from_secs(3);
/// A resolver sends again after five seconds, from the same socket, and that query should be ours already.
const DNS_QUERY_AGE: Duration = Duration::from_millis(4500);
/// A UDP flow that is this old, and has not sent again, is left to expire.
const MAX_UDP_AGE: Duration = Duration::from_secs(30);

/// How long a connection may go without an answer. TCP sends its SYN again after a second, by when a look must have
/// found it and its client must be taken. A UDP answer also takes the server's time.
pub fn patience(protocol: Protocol) -> Duration {
    match protocol {
        Protocol::Tcp => Duration::from_millis(400),
        Protocol::Udp => Duration::from_secs(2),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    New,
    /// Conntrack had seen an answer at this time, and the flow was waiting all the same.
    AnswerSeen(Instant),
    Reported {
        at: Instant,
        path: KernelPath,
    },
    /// Nothing is left to do. The flow is remembered while it is in `waiting`, so that it is not reported again.
    Closed,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    began: Instant,
    /// When a look last found the flow in `waiting`.
    last_waiting: Option<Instant>,
    stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Wait,
    NoteAnswer,
    Report(KernelPath),
    DeleteEntry,
    AnsweredLate,
    Close,
}

/// What is known of a flow at present.
#[derive(Clone, Copy)]
struct Facts {
    tracked: Option<Tracked>,
    is_taken: bool,
    /// The sysctl `nf_conntrack_udp_timeout`.
    udp_timeout: Option<Duration>,
    now: Instant,
}

impl Facts {
    /// Whether a UDP flow is sure to have had a datagram in this last stretch of time.
    fn has_sent_within(self, time: Duration) -> bool {
        let (Some(tracked), Some(timeout)) = (self.tracked, self.udp_timeout) else { return false };
        // The remaining time is rounded down, so the last datagram is no older than this.
        timeout.saturating_sub(tracked.remaining) + ANSWER_GRACE < time
    }
}

impl Case {
    fn next_step(&self, flow: Flow, facts: Facts) -> Step {
        let age = facts.now.saturating_duration_since(self.began);
        let is_from_conntrack = self.last_waiting.is_none();
        let Some(tracked) = facts.tracked else {
            // A flow from conntrack that has no entry any more has simply ended.
            let is_dropped = self.stage == Stage::New && !is_from_conntrack;
            return if is_dropped { Step::Report(KernelPath::Dropped) } else { Step::Close };
        };
        let entry = tracked.entry;
        match self.stage {
            Stage::New if !entry.has_seen_reply && age < patience(flow.protocol) => Step::Wait,
            // Conntrack also has the flows whose clients lost one datagram a while ago, and have moved on.
            Stage::New
                if !entry.has_seen_reply
                    && is_from_conntrack
                    && flow.protocol == Protocol::Udp
                    && !facts.has_sent_within(age) =>
            {
                if age < MAX_UDP_AGE {
                    Step::Wait
                } else {
                    Step::Close
                }
            }
            Stage::New if !entry.has_seen_reply && !entry.is_translated() => Step::Report(KernelPath::Untranslated),
            Stage::New if !entry.has_seen_reply => {
                let is_masqueraded = entry.shown_as.ip() != entry.client.ip();
                Step::Report(KernelPath::Sent { endpoint: entry.reached, is_masqueraded })
            }
            _ if flow.protocol == Protocol::Tcp && tracked.is_assured => Step::Close,
            Stage::New => Step::NoteAnswer,
            Stage::AnswerSeen(at) if self.last_waiting.is_some_and(|last| last >= at + ANSWER_GRACE) => {
                Step::Report(KernelPath::AnswerDropped { endpoint: entry.reached })
            }
            Stage::AnswerSeen(at) if facts.now < at + DECISION_TIMEOUT => Step::Wait,
            Stage::Reported { at, path } => Self::after_report(flow, age, at, path, tracked, facts),
            Stage::AnswerSeen(_) | Stage::Closed => Step::Close,
        }
    }

    fn after_report(flow: Flow, age: Duration, at: Instant, path: KernelPath, tracked: Tracked, facts: Facts) -> Step {
        let answers_are_dropped = matches!(path, KernelPath::AnswerDropped { .. });
        if tracked.entry.has_seen_reply && !answers_are_dropped {
            return if flow.protocol == Protocol::Udp { Step::AnsweredLate } else { Step::Close };
        }
        if !facts.is_taken {
            return if facts.now < at + DECISION_TIMEOUT { Step::Wait } else { Step::Close };
        }
        let has_sent_again = facts.has_sent_within(age);
        let is_given_up = flow.dialled.port() == DNS_PORT && age >= DNS_QUERY_AGE;
        if flow.protocol == Protocol::Tcp
            || answers_are_dropped
            || is_given_up
            || (has_sent_again && age >= RESENT_FLOW_AGE)
        {
            Step::DeleteEntry
        } else if age < MAX_UDP_AGE {
            Step::Wait
        } else {
            Step::Close
        }
    }
}

#[derive(Default)]
pub struct Findings {
    pub unanswered: Vec<(Flow, KernelPath)>,
    pub answered_late: Vec<Flow>,
}

#[derive(Default)]
pub struct Suspects {
    open: HashMap<Flow, Case>,
    /// The number of open cases for each address that clients have dialled.
    open_counts: HashMap<SocketAddr, usize>,
    /// These are a part of `waiting`, which bounds them.
    closed: HashSet<Flow>,
}

impl Suspects {
    pub fn knows(&self, flow: Flow) -> bool {
        self.open.contains_key(&flow) || self.closed.contains(&flow)
    }

    pub fn has_open_cases(&self) -> bool {
        !self.open.is_empty()
    }

    /// Takes on a flow that is in `waiting`.
    pub fn add(&mut self, flow: Flow, age: Duration, now: Instant) {
        self.begin(
            flow,
            Case { began: now.checked_sub(age).unwrap_or(now), last_waiting: Some(now), stage: Stage::New },
        );
    }

    /// Takes on a flow that only conntrack can tell of. Most of the room is left for new failures.
    pub fn adopt(&mut self, flow: Flow, age: Duration, now: Instant) {
        if self.open.len() < MAX_OPEN / 2 && !self.knows(flow) {
            self.begin(
                flow,
                Case { began: now.checked_sub(age).unwrap_or(now), last_waiting: None, stage: Stage::New },
            );
        }
    }

    fn begin(&mut self, flow: Flow, case: Case) {
        if self.open.len() >= MAX_OPEN {
            return;
        }
        let count = self.open_counts.entry(flow.dialled).or_default();
        if *count < MAX_OPEN_FOR_ONE_ADDRESS {
            *count += 1;
            self.open.insert(flow, case);
        }
    }

    /// Takes note of all the flows that are overdue in `waiting`.
    pub fn keep_track_of(&mut self, overdue: &[(Flow, Duration)], now: Instant) {
        let mut closed = HashSet::new();
        for (flow, _) in overdue {
            if let Some(case) = self.open.get_mut(flow) {
                case.last_waiting = Some(now);
            } else if self.closed.contains(flow) {
                closed.insert(*flow);
            }
        }
        self.closed = closed;
    }

    pub fn follow(
        &mut self,
        netlink: &mut Netlink,
        is_taken: impl Fn(Flow) -> bool,
        udp_timeout: Option<Duration>,
        now: Instant,
    ) -> io::Result<Findings> {
        let mut findings = Findings::default();
        for (&flow, case) in &mut self.open {
            let facts = Facts { tracked: flow.look_up(netlink)?, is_taken: is_taken(flow), udp_timeout, now };
            case.stage = match case.next_step(flow, facts) {
                Step::Wait => case.stage,
                Step::NoteAnswer => Stage::AnswerSeen(now),
                Step::Report(path) => {
                    findings.unanswered.push((flow, path));
                    if path == KernelPath::Dropped { Stage::Closed } else { Stage::Reported { at: now, path } }
                }
                Step::DeleteEntry => {
                    flow.delete(netlink)?;
                    Stage::Closed
                }
                Step::AnsweredLate => {
                    findings.answered_late.push(flow);
                    Stage::Closed
                }
                Step::Close => Stage::Closed,
            };
        }
        self.closed.extend(self.open.extract_if(|_, case| case.stage == Stage::Closed).map(|(flow, _)| flow));
        self.open_counts.clear();
        for flow in self.open.keys() {
            *self.open_counts.entry(flow.dialled).or_default() += 1;
        }
        Ok(findings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::netlink::conntrack::ConntrackEntry;

    const UDP_TIMEOUT: u64 = 30;

    fn millis(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    /// A flow that began at `start`, and whose entry has had no answer.
    struct Example {
        flow: Flow,
        case: Case,
        tracked: Tracked,
        start: Instant,
    }

    impl Example {
        fn new(protocol: Protocol, port: u16) -> Self {
            let (client, dialled) = (([10, 244, 1, 4], 4000).into(), ([10, 96, 0, 10], port).into());
            let reached = ([10, 244, 2, 2], 8080).into();
            let entry =
                ConntrackEntry { protocol, client, shown_as: client, dialled, reached, has_seen_reply: false, mark: 0 };
            let start = Instant::now();
            Self {
                flow: Flow { protocol, client, dialled },
                case: Case { began: start, last_waiting: Some(start), stage: Stage::New },
                tracked: Tracked { entry, is_assured: false, remaining: Duration::ZERO },
                start,
            }
        }

        fn reported(mut self) -> Self {
            let at = patience(self.flow.protocol).as_millis() as u64;
            let Step::Report(path) = self.step(at, 0, false) else { panic!("it is not reported") };
            self.case.stage = Stage::Reported { at: self.start + millis(at), path };
            self
        }

        /// Both times are in milliseconds since the start.
        fn step(&self, now: u64, last_sent: u64, is_taken: bool) -> Step {
            let remaining = Duration::from_secs((UDP_TIMEOUT * 1000 + last_sent).saturating_sub(now) / 1000);
            let tracked = Some(Tracked { remaining, ..self.tracked });
            let udp_timeout = Some(Duration::from_secs(UDP_TIMEOUT));
            self.case.next_step(self.flow, Facts { tracked, is_taken, udp_timeout, now: self.start + millis(now) })
        }
    }

    #[test]
    fn a_syn_loses_its_entry_only_once_its_client_is_taken() {
        let mut syn = Example::new(Protocol::Tcp, 80).reported();
        assert_eq!(syn.step(500, 0, false), Step::Wait);
        assert_eq!(syn.step(3500, 0, false), Step::Close);
        assert_eq!(syn.step(500, 0, true), Step::DeleteEntry);
        syn.tracked.entry.has_seen_reply = true;
        assert_eq!(syn.step(500, 0, true), Step::Close);
    }

    #[test]
    fn a_udp_flow_keeps_its_entry_while_its_client_still_waits() {
        let mut request = Example::new(Protocol::Udp, 5000).reported();
        for now in (2000..30_000).step_by(50) {
            assert_eq!(request.step(now, 0, true), Step::Wait, "at {now} ms");
        }
        assert_eq!(request.step(2900, 2500, true), Step::Wait);
        assert_eq!(request.step(3000, 2500, true), Step::DeleteEntry);
        request.tracked.entry.has_seen_reply = true;
        assert_eq!(request.step(9000, 0, true), Step::AnsweredLate);

        let query = Example::new(Protocol::Udp, 53).reported();
        assert_eq!([4400, 4500].map(|now| query.step(now, 0, true)), [Step::Wait, Step::DeleteEntry]);
    }

    #[test]
    fn a_flow_from_before_our_start_is_reported_only_if_its_client_still_sends() {
        let mut old = Example::new(Protocol::Udp, 53);
        old.case.last_waiting = None;
        assert_eq!([2000, 29_000, 30_000].map(|now| old.step(now, 0, false)), [Step::Wait, Step::Wait, Step::Close]);
        assert!(matches!(old.step(5100, 5000, false), Step::Report(KernelPath::Sent { .. })));
    }

    #[test]
    fn one_address_cannot_take_the_room_of_the_others() {
        let (mut suspects, now) = (Suspects::default(), Instant::now());
        let [flooded, quiet] = [5000, 53].map(|port| Example::new(Protocol::Udp, port).flow);
        for port in 0..10_000 {
            suspects.add(Flow { client: SocketAddr::new(flooded.client.ip(), port), ..flooded }, Duration::ZERO, now);
        }
        suspects.add(quiet, Duration::ZERO, now);
        assert!(suspects.knows(quiet));
        assert_eq!(suspects.open.len(), MAX_OPEN_FOR_ONE_ADDRESS + 1);
    }

    #[test]
    fn an_answer_counts_as_dropped_only_if_a_later_look_still_finds_the_flow_waiting() {
        let mut syn = Example::new(Protocol::Tcp, 80);
        syn.tracked.entry.has_seen_reply = true;
        assert_eq!(syn.step(400, 0, false), Step::NoteAnswer);
        syn.case.stage = Stage::AnswerSeen(syn.start + millis(400));
        assert_eq!([600, 3400].map(|now| syn.step(now, 0, false)), [Step::Wait, Step::Close]);
        syn.case.last_waiting = Some(syn.start + millis(600));
        assert!(matches!(syn.step(600, 0, false), Step::Report(KernelPath::AnswerDropped { .. })));
        syn.tracked.is_assured = true;
        assert_eq!(syn.step(600, 0, true), Step::Close);
    }
}
