//! What a UDP flow knows of its traffic, and when that lets it expire. Nothing here needs a socket or a clock.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::balance::Millis;
use crate::connections::Record;
use crate::dataplane::record::{CloseReason, Usage};
use crate::dataplane::udp_timeouts::UdpTimeouts;
use crate::model::PortKey;

/// The least time that an answer is waited for. Resolvers wait as long.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
pub const ANSWER_TIMEOUT_MILLIS: Millis = ANSWER_TIMEOUT.as_millis() as Millis;
/// An answer this soon after its query is part of the same use of a flow.
const SAME_USE: Millis = 100;
/// A name server may repeat an answer, but not this often.
const ABUNDANT_ANSWERS: i32 = 16;
/// Like conntrack, we take an answered flow for a session if it is still in use at this age.
const SESSION_AGE: Millis = 2_000;

/// How far a flow has got. It only moves forward.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Stage {
    Unanswered,
    /// There has been one exchange. This is also what a flow of the first release counts as, which has no stages.
    #[default]
    Answered,
    /// The two ends keep talking, and the endpoint may count on the flow's source port.
    Session,
}

impl Stage {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

/// The part of a flow that must outlive the process, besides its socket and its endpoint. The handover sends it as it
/// is, so a new field needs a default.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowState {
    pub client: SocketAddr,
    /// The address at which the client's datagrams arrive, after any redirection. Replies must come from it, or
    /// conntrack and the client would not know them.
    pub local: Option<IpAddr>,
    /// The frontend that the client dialled. UDP has no `SO_ORIGINAL_DST`, so for a redirected flow this is known only
    /// if its Service port has a single frontend.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dialled: Option<SocketAddr>,
    #[serde(default = "Usage::starting_now", skip_serializing_if = "Usage::has_no_bytes")]
    pub usage: Usage,
    /// The time of the latest datagram. Protocol 1 has it beside the other fields, as an age.
    #[serde(skip)]
    pub last_active: Millis,
    /// The latest datagram came from the client.
    #[serde(rename = "unanswered")]
    pub client_spoke_last: bool,
    /// The flow takes no more datagrams from its client, and only passes on the answers that are under way.
    pub retired: bool,
    /// A conntrack entry of ours gives the flow's socket the client's address.
    #[serde(default, rename = "sourceNat", skip_serializing_if = "std::ops::Not::not")]
    pub has_source_nat: bool,
    #[serde(default, skip_serializing_if = "Stage::is_default")]
    pub stage: Stage,
}

impl FlowState {
    pub fn new(client: SocketAddr, local: Option<IpAddr>, dialled: Option<SocketAddr>, now: Millis) -> Self {
        let usage = Usage::starting_at(now);
        Self {
            client,
            local,
            dialled,
            usage,
            last_active: now,
            client_spoke_last: false,
            retired: false,
            has_source_nat: false,
            stage: Stage::Unanswered,
        }
    }

    pub fn record(&self, port: &PortKey, endpoint: SocketAddr) -> Record {
        Record { dialled: self.dialled, endpoint: Some(endpoint), ..self.usage.record(port, self.client) }
    }

    /// One lookup may be several queries in a row, so on port 53 only age makes a session.
    pub fn on_client_datagram(&mut self, is_dns: bool, now: Millis) {
        self.last_active = now;
        self.client_spoke_last = true;
        if self.stage == Stage::Answered && (!is_dns || now >= self.usage.started + SESSION_AGE) {
            self.stage = Stage::Session;
        }
    }

    pub fn on_answer(&mut self, now: Millis) {
        self.stage = match self.stage {
            Stage::Unanswered => Stage::Answered,
            Stage::Answered if now < self.usage.started + SESSION_AGE => Stage::Answered,
            Stage::Answered | Stage::Session => Stage::Session,
        };
        // An endpoint that keeps sending must not keep a retired flow alive.
        if !self.retired {
            self.last_active = now;
        }
        self.client_spoke_last = false;
    }

    pub fn retire(&mut self, now: Millis) {
        self.retired = true;
        self.last_active = now;
    }

    pub fn was_used_after(&self, time: Millis) -> bool {
        self.last_active > time + SAME_USE
    }

    /// The time after which nobody waits for an answer to the latest datagram.
    pub fn answer_deadline(&self) -> Millis {
        self.last_active + ANSWER_TIMEOUT_MILLIS
    }

    pub fn awaits_answer(&self, now: Millis) -> bool {
        self.client_spoke_last && now < self.answer_deadline()
    }

    pub fn idle_timeout(&self, timeouts: UdpTimeouts) -> Millis {
        if self.stage == Stage::Session { timeouts.session } else { timeouts.exchange }
    }

    /// Returns the reason if the flow has expired.
    pub fn expiry(&self, timeouts: UdpTimeouts, now: Millis) -> Option<CloseReason> {
        let (timeout, reason) = if self.retired {
            (ANSWER_TIMEOUT_MILLIS, CloseReason::Retired)
        } else {
            (self.idle_timeout(timeouts), CloseReason::Idle)
        };
        let has_expired = now.saturating_sub(self.last_active) >= timeout && !self.awaits_answer(now);
        has_expired.then_some(reason)
    }
}

/// Matches a flow's answers to its datagrams by counting them. The counts are not handed over.
#[derive(Clone, Copy, Debug)]
pub struct AnswerCounts {
    /// The datagrams of the present exchange that have had no answer. The first answer to a lookup leaves the second
    /// one due.
    due: u8,
    /// All datagrams sent less all received. It is unknown for a flow of the previous process.
    unanswered: Option<i32>,
}

impl AnswerCounts {
    pub const NEW: Self = Self { due: 0, unanswered: Some(0) };

    pub fn inherited(state: &FlowState) -> Self {
        Self { due: state.client_spoke_last.into(), unanswered: None }
    }

    pub fn on_sent(&mut self) {
        self.due = self.due.saturating_add(1);
        self.unanswered = self.unanswered.map(|count| count.wrapping_add(1));
    }

    pub fn on_answer(&mut self) {
        self.due = self.due.saturating_sub(1);
        self.unanswered = self.unanswered.map(|count| count.wrapping_sub(1));
    }

    /// Another endpoint has answered for this one, which may yet do so too.
    pub fn on_answer_elsewhere(&mut self) {
        self.due = self.due.saturating_sub(1);
    }

    pub fn end_exchange(&mut self) {
        self.due = 0;
    }

    pub fn are_due(&self) -> bool {
        self.due > 0
    }

    /// Whether it is known that there was exactly one answer for each datagram.
    pub fn are_even(&self) -> bool {
        self.unanswered == Some(0)
    }

    /// Whether it is known that there were far more answers than datagrams, as in a download.
    pub fn are_abundant(&self) -> bool {
        self.unanswered.is_some_and(|count| count <= -ABUNDANT_ANSWERS)
    }

    /// Whether it is known that there were fewer answers than datagrams.
    pub fn are_missing(&self) -> bool {
        self.unanswered.is_some_and(|count| count > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn queried_at(now: Millis) -> FlowState {
        let mut state = FlowState::new(([10, 0, 0, 1], 4000).into(), None, None, now);
        state.on_client_datagram(false, now);
        state
    }

    const DEFAULT: UdpTimeouts = UdpTimeouts::DEFAULT;

    #[test]
    fn a_flow_expires_after_its_last_datagram_in_either_direction() {
        let mut state = queried_at(0);
        state.on_answer(20_000);
        assert_eq!([49_999, 50_000].map(|now| state.expiry(DEFAULT, now)), [None, Some(CloseReason::Idle)]);
    }

    #[test]
    fn a_flow_that_goes_on_after_its_answer_is_a_session() {
        let timeout_after = |step: fn(&mut FlowState)| {
            let mut state = queried_at(0);
            state.on_answer(1);
            step(&mut state);
            state.idle_timeout(DEFAULT) / 1000
        };
        assert_eq!(timeout_after(|state| state.on_client_datagram(false, 2)), 120);
        assert_eq!(timeout_after(|state| state.on_client_datagram(true, 1_999)), 30);
        assert_eq!(timeout_after(|state| state.on_client_datagram(true, 2_000)), 120);
        assert_eq!(timeout_after(|state| state.on_answer(1_999)), 30);
        assert_eq!(timeout_after(|state| state.on_answer(2_000)), 120);
        let mut one_way = queried_at(0);
        one_way.on_client_datagram(false, 9_000);
        assert_eq!(one_way.idle_timeout(DEFAULT), 30_000);
    }

    #[test]
    fn an_unanswered_flow_outlasts_a_short_idle_timeout() {
        let short = UdpTimeouts { exchange: 100, session: 100 };
        let mut state = queried_at(0);
        assert_eq!([4_999, 5_000].map(|now| state.expiry(short, now)), [None, Some(CloseReason::Idle)]);
        state.on_answer(1);
        assert_eq!(state.expiry(short, 101), Some(CloseReason::Idle));
    }

    #[test]
    fn answers_do_not_prolong_a_retired_flow() {
        let mut state = queried_at(0);
        state.retire(1_000);
        state.on_answer(5_000);
        assert_eq!([5_999, 6_000].map(|now| state.expiry(DEFAULT, now)), [None, Some(CloseReason::Retired)]);
    }

    #[test]
    fn the_first_answer_to_two_queries_leaves_the_second_due() {
        let mut answers = AnswerCounts::NEW;
        answers.on_sent();
        answers.on_sent();
        answers.on_answer();
        assert!(answers.are_due() && answers.are_missing() && !answers.are_even());
        answers.on_answer();
        assert!(!answers.are_due() && !answers.are_missing() && answers.are_even());
    }

    #[test]
    fn an_inherited_flow_is_never_known_to_be_even() {
        let mut answers = AnswerCounts::inherited(&queried_at(0));
        assert!(answers.are_due() && !answers.are_even());
        answers.on_answer();
        assert!(!answers.are_due() && !answers.are_even());
    }
}
