//! A flow's queries on port 53 that await an answer: which are due for a second endpoint, and which answer is the
//! first. Nothing here needs a socket or a clock.

use super::state::ANSWER_TIMEOUT_MILLIS;
use crate::balance::Millis;
use crate::sys::Datagrams;

/// A query is overdue after twice its endpoint's usual time, within these limits. Resolvers wait a second or more.
const MIN_DELAY: Millis = 250;
const MAX_DELAY: Millis = 2_000;
/// The memory that each flow may have for its queries, and that a busy one may have while there is some to spare.
/// Further queries are only passed on.
const OWN_BYTES: usize = 4 << 10;
const MAX_BYTES: usize = 128 << 10;

/// Tells the flow that a client's queries go to from one that only repeats some of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leg {
    First,
    Second,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Waiting,
    /// It was overdue while its client had had its share of hedges, and gets one only if its endpoint is ejected.
    Deferred,
    Hedged,
    /// The client has its answer, and the one from this leg would be a duplicate.
    AwaitingDuplicate(Leg),
}

pub struct Query {
    data: Box<[u8]>,
    class: u8,
    pub sent: Millis,
    pub due: Millis,
    pub progress: Progress,
}

/// Returns the opcode, if this has the header of a DNS request with one question.
fn opcode(data: &[u8]) -> Option<u8> {
    let [_, _, flags, _, 0, 1, ..] = *data.first_chunk::<12>()? else { return None };
    (flags & 0x80 == 0).then_some(flags >> 3)
}

impl Query {
    pub fn datagram(&self) -> Datagrams<'_> {
        Datagrams::single(&self.data, self.class)
    }

    pub fn is_overdue(&self, now: Millis) -> bool {
        matches!(self.progress, Progress::Waiting | Progress::Deferred) && now >= self.due
    }

    /// Returns when to look at it again, unless that would be too late to help.
    pub fn defer(&mut self, now: Millis) -> Option<Millis> {
        self.progress = Progress::Deferred;
        self.due = if now < self.sent + MAX_DELAY { now + MIN_DELAY } else { Millis::MAX };
        Some(self.due).filter(|due| *due != Millis::MAX)
    }

    fn awaits(&self, leg: Leg) -> bool {
        match self.progress {
            Progress::Waiting | Progress::Deferred => leg == Leg::First,
            Progress::Hedged => true,
            Progress::AwaitingDuplicate(from) => leg == from,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// It is the first to the query that was sent at this time.
    First(Millis),
    Duplicate(Millis),
    Unexpected,
}

#[derive(Default)]
pub struct Queries(Vec<Query>);

impl Queries {
    /// Returns when the query will be overdue, if it is followed. A dynamic update or a NOTIFY is not, as it must not
    /// take effect twice.
    pub fn push(
        &mut self,
        datagram: Datagrams<'_>,
        usual_time: Millis,
        now: Millis,
        allows_extra: impl FnOnce(usize) -> bool,
    ) -> Option<Millis> {
        let size = |data: &[u8]| size_of::<Query>() + data.len();
        let bytes = size(datagram.data) + self.0.iter().map(|query| size(&query.data)).sum::<usize>();
        let has_room = bytes <= OWN_BYTES || (bytes <= MAX_BYTES && allows_extra(size(datagram.data)));
        if !has_room || opcode(datagram.data).is_some_and(|opcode| opcode != 0) {
            return None;
        }
        let due = now + (2 * usual_time).clamp(MIN_DELAY, MAX_DELAY);
        // Most flows never have a second.
        if self.0.is_empty() {
            self.0.reserve_exact(1);
        }
        self.0.push(Query {
            data: datagram.data.into(),
            class: datagram.class,
            sent: now,
            due,
            progress: Progress::Waiting,
        });
        Some(due)
    }

    pub fn remove_expired(&mut self, now: Millis) {
        self.0.retain(|query| now < query.sent + ANSWER_TIMEOUT_MILLIS);
        self.0.shrink_to(2 * self.0.len());
    }

    /// Those that no other endpoint has been asked.
    pub fn unanswered(&self) -> impl Iterator<Item = Datagrams<'_>> {
        let is_waiting = |query: &&Query| matches!(query.progress, Progress::Waiting | Progress::Deferred);
        self.0.iter().filter(is_waiting).map(Query::datagram)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Query> {
        self.0.iter_mut()
    }

    /// Matches an answer by its ID. What is not DNS has none, and is matched by its order.
    pub fn on_answer(&mut self, leg: Leg, data: &[u8]) -> Answer {
        let rank = |query: &Query| {
            let has_same_id = query.data.first_chunk::<2>() == data.first_chunk();
            let is_answered = matches!(query.progress, Progress::AwaitingDuplicate(_));
            (query.awaits(leg) && (has_same_id || opcode(&query.data).is_none())).then_some((!has_same_id, is_answered))
        };
        let ranked = self.0.iter().enumerate().filter_map(|(index, query)| Some((rank(query)?, index)));
        let Some(((_, is_answered), index)) = ranked.min() else { return Answer::Unexpected };
        let query = &mut self.0[index];
        let sent = query.sent;
        if query.progress == Progress::Hedged {
            query.progress = Progress::AwaitingDuplicate(if leg == Leg::First { Leg::Second } else { Leg::First });
        } else {
            self.0.remove(index);
        }
        if is_answered { Answer::Duplicate(sent) } else { Answer::First(sent) }
    }

    /// The flow has a new socket, on which no duplicate can come.
    pub fn on_move(&mut self) {
        self.0.retain(|query| query.progress != Progress::AwaitingDuplicate(Leg::First));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(id: u8, flags: u8) -> [u8; 12] {
        [0, id, flags, 0, 0, 1, 0, 0, 0, 0, 0, 0]
    }

    /// The queries are sent at the times 0, 1, 2 and so on, and all are hedged.
    fn hedged(datagrams: &[&[u8]]) -> Queries {
        let mut queries = Queries::default();
        for (now, data) in (0..).zip(datagrams) {
            assert_eq!(queries.push(Datagrams::single(data, 0), 0, now, |_| false), Some(now + MIN_DELAY));
        }
        for query in queries.iter_mut() {
            query.progress = Progress::Hedged;
        }
        queries
    }

    #[test]
    fn each_query_gets_one_answer_from_whichever_leg_is_first() {
        let mut queries = hedged(&[&message(1, 1), &message(2, 1)]);
        let answers =
            [(Leg::Second, 2), (Leg::First, 9), (Leg::First, 1), (Leg::First, 2), (Leg::Second, 1), (Leg::Second, 1)];
        assert_eq!(
            answers.map(|(leg, id)| queries.on_answer(leg, &message(id, 0x81))),
            [
                Answer::First(1),
                Answer::Unexpected,
                Answer::First(0),
                Answer::Duplicate(1),
                Answer::Duplicate(0),
                Answer::Unexpected
            ]
        );
    }

    #[test]
    fn a_duplicate_that_never_comes_costs_a_later_query_nothing() {
        let mut queries = hedged(&[b"ping"]);
        assert_eq!(queries.on_answer(Leg::Second, b"an answer"), Answer::First(0));
        queries.push(Datagrams::single(b"ping", 0), 0, 300, |_| false);
        assert_eq!(queries.on_answer(Leg::First, b"an answer"), Answer::First(300));
    }

    #[test]
    fn updates_and_what_is_past_the_bounds_are_not_followed() {
        let mut queries = Queries::default();
        let mut push = |data: &[u8], is_spare| queries.push(Datagrams::single(data, 0), 400, 0, |_| is_spare);
        assert_eq!(push(&message(1, 5 << 3), true), None);
        assert_eq!(push(&[0; OWN_BYTES], false), None);
        let [own, extra] =
            [false, true].map(|is_spare| (0..5000).filter(|_| push(&message(1, 1), is_spare) == Some(800)).count());
        let size = size_of::<Query>() + 12;
        assert_eq!([own, own + extra], [OWN_BYTES / size, MAX_BYTES / size]);
        queries.remove_expired(ANSWER_TIMEOUT_MILLIS);
        assert_eq!(queries.0.capacity(), 0);
    }
}
