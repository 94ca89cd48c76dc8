//! Decides which connections of one server to close, given the time.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

const MAX_CONNECTIONS: usize = 24;
/// The number of connections is bound enough for answers up to this size.
const SMALL_ANSWER_BYTES: usize = 64 << 10;
/// So many answers may wait for their clients, whatever their size. Prometheus often runs as a pair.
const MIN_LARGE_ANSWERS: usize = 2;
/// More may wait if they take no more than this together.
const MAX_UNREAD_BYTES: usize = 2 << 20;
/// A client that has read nothing for this long is taken to have stopped.
const STALL: Duration = Duration::from_secs(1);
/// With half of the connections taken, those that wait would be pushed out before long, so this is enough.
const STALL_IN_A_CROWD: Duration = Duration::from_millis(100);

pub type ConnectionId = u64;

/// To close a connection is to drop its `T`.
pub struct Connections<T> {
    open: BTreeMap<ConnectionId, Connection<T>>,
    last_id: ConnectionId,
}

struct Connection<T> {
    _handle: T,
    /// When it was accepted, got its answer, or last took some of that.
    active: Instant,
    /// Its request has come, and we have yet to answer.
    is_waiting: bool,
    large_answer: Option<Answer>,
}

impl<T> Connection<T> {
    /// To wait for us is not the client's fault, so that ranks between reading and having stalled.
    fn idle_time(&self, now: Instant) -> Duration {
        if self.is_waiting { STALL_IN_A_CROWD } else { now - self.active }
    }
}

/// Connections that share an answer have the same bytes in memory.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Answer {
    address: usize,
    bytes: usize,
}

impl<T> Default for Connections<T> {
    fn default() -> Self {
        Self { open: BTreeMap::new(), last_id: 0 }
    }
}

impl<T> Connections<T> {
    pub fn next_id(&mut self) -> ConnectionId {
        self.last_id += 1;
        self.last_id
    }

    pub fn open(&mut self, id: ConnectionId, handle: T, now: Instant) {
        if self.open.len() >= MAX_CONNECTIONS
            && let Some((&idlest, _)) = self.open.iter().min_by_key(|(_, it)| Reverse(it.idle_time(now)))
        {
            self.remove(idlest);
        }
        self.open.insert(id, Connection { _handle: handle, active: now, is_waiting: false, large_answer: None });
    }

    pub fn remove(&mut self, id: ConnectionId) {
        self.open.remove(&id);
    }

    pub fn note_request(&mut self, id: ConnectionId) {
        if let Some(connection) = self.open.get_mut(&id) {
            connection.is_waiting = true;
        }
    }

    pub fn note_progress(&mut self, id: ConnectionId, now: Instant) {
        if let Some(connection) = self.open.get_mut(&id) {
            connection.active = now;
        }
    }

    /// Notes that a connection begins to send `body`, and closes others until the unread answers are within bounds.
    pub fn answer(&mut self, id: ConnectionId, body: &[u8], now: Instant) {
        let Some(connection) = self.open.get_mut(&id) else { return };
        connection.active = now;
        connection.is_waiting = false;
        if body.len() > SMALL_ANSWER_BYTES {
            connection.large_answer = Some(Answer { address: body.as_ptr().addr(), bytes: body.len() });
            while let Some((idlest, _)) = self.answer_to_drop(0) {
                self.drop_answer(idlest);
            }
        }
    }

    /// Closes connections that have stalled until another large answer fits, and returns whether it does.
    pub fn make_room(&mut self, now: Instant) -> bool {
        let stall = if self.open.len() < MAX_CONNECTIONS / 2 { STALL } else { STALL_IN_A_CROWD };
        while let Some((idlest, active)) = self.answer_to_drop(1) {
            if now - active < stall {
                return false;
            }
            self.drop_answer(idlest);
        }
        true
    }

    /// If the answers are too many, with `more` that are like the largest, returns the one that has gone unread for
    /// longest, and since when.
    fn answer_to_drop(&self, more: usize) -> Option<(Answer, Instant)> {
        let mut answers = BTreeMap::new();
        for connection in self.open.values() {
            if let Some(answer) = connection.large_answer {
                let active = answers.entry(answer).or_insert(connection.active);
                *active = connection.active.max(*active);
            }
        }
        let sizes = || answers.keys().map(|answer| answer.bytes);
        let bytes = sizes().sum::<usize>() + more * sizes().max()?;
        if answers.len() + more <= MIN_LARGE_ANSWERS || bytes <= MAX_UNREAD_BYTES {
            return None;
        }
        answers.into_iter().min_by_key(|(_, active)| *active)
    }

    fn drop_answer(&mut self, answer: Answer) {
        self.open.retain(|_, connection| connection.large_answer != Some(answer));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: Duration = Duration::from_millis(1);

    /// Opens a connection for each body, a tick apart, and returns the time after that.
    fn answer_all(connections: &mut Connections<()>, bodies: &[&[u8]], mut now: Instant) -> Instant {
        for body in bodies {
            let id = connections.next_id();
            connections.open(id, (), now);
            connections.answer(id, body, now);
            now += TICK;
        }
        now
    }

    fn ids(connections: &Connections<()>) -> Vec<ConnectionId> {
        connections.open.keys().copied().collect()
    }

    #[test]
    fn a_third_large_answer_closes_those_that_share_the_one_unread_for_longest() {
        let [a, b, c] = [(); 3].map(|()| vec![0; MAX_UNREAD_BYTES]);
        let mut connections = Connections::default();
        let now = answer_all(&mut connections, &[&a, &a, &b, &b, b"ok"], Instant::now());
        assert_eq!(ids(&connections), [1, 2, 3, 4, 5]);
        connections.note_progress(1, now);
        answer_all(&mut connections, &[&c], now + TICK);
        assert_eq!(ids(&connections), [1, 2, 5, 6]);
    }

    #[test]
    fn answers_of_middling_size_are_bounded_by_their_sum() {
        let bodies = [(); 9].map(|()| vec![0; MAX_UNREAD_BYTES / 8]);
        let mut connections = Connections::default();
        answer_all(&mut connections, &bodies.each_ref().map(Vec::as_slice), Instant::now());
        assert_eq!(ids(&connections), Vec::from_iter(2..=9));
    }

    #[test]
    fn room_is_made_only_at_the_cost_of_a_client_that_has_stalled() {
        let [a, b] = [(); 2].map(|()| vec![0; MAX_UNREAD_BYTES]);
        let mut connections = Connections::default();
        let now = answer_all(&mut connections, &[&a, &b], Instant::now());
        assert!(!connections.make_room(now));
        connections.note_progress(1, now + STALL);
        assert!(connections.make_room(now + STALL));
        assert_eq!(ids(&connections), [1]);
    }

    #[test]
    fn in_a_crowd_those_that_have_stalled_give_way_to_one_that_waits() {
        let [a, b] = [(); 2].map(|()| vec![0; MAX_UNREAD_BYTES]);
        let mut connections = Connections::default();
        let (waiting, start) = (connections.next_id(), Instant::now());
        connections.open(waiting, (), start);
        connections.note_request(waiting);
        let now = answer_all(&mut connections, &[&a[..]; MAX_CONNECTIONS - 1], start) + STALL_IN_A_CROWD;
        let now = answer_all(&mut connections, &[&b], now);
        assert_eq!(ids(&connections)[..2], [waiting, 3]);
        assert!(connections.make_room(now));
        assert_eq!(ids(&connections), [waiting, 25]);
    }

    #[test]
    fn a_client_that_reads_outlasts_any_number_of_idle_ones() {
        let mut connections = Connections::default();
        let mut now = Instant::now();
        for _ in 0..100 {
            now = answer_all(&mut connections, &[b"ok"], now);
            connections.note_progress(1, now);
        }
        assert_eq!((ids(&connections)[0], connections.open.len()), (1, MAX_CONNECTIONS));
    }
}
