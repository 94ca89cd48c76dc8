//! Tells when a predecessor's marks have gone out of use, so that the rules stop taking them for ours.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// By then a keepalive has given the conntrack entry of even an idle dial of our own the new mark.
const FIRST_CHECK: Duration = Duration::from_secs(35);
const CHECK_PERIOD: Duration = Duration::from_secs(5);

pub struct EarlierMarks {
    marks: BTreeSet<u32>,
    next_check: Instant,
}

impl EarlierMarks {
    pub fn new(marks: BTreeSet<u32>, now: Instant) -> Self {
        Self { marks, next_check: now + FIRST_CHECK }
    }

    /// Returns the marks that are left, if some have gone. `is_on_a_socket` pauses the workers, so it is seldom called.
    pub fn prune(&mut self, now: Instant, is_on_a_socket: impl Fn(u32) -> bool) -> Option<BTreeSet<u32>> {
        if now < self.next_check {
            return None;
        }
        self.next_check = now + CHECK_PERIOD;
        let before = self.marks.len();
        self.marks.retain(|mark| is_on_a_socket(*mark));
        (self.marks.len() < before).then(|| self.marks.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_goes_with_its_last_socket_but_not_at_once() {
        let start = Instant::now();
        let mut earlier = EarlierMarks::new([0x10, 0x500].into(), start);
        assert_eq!(earlier.prune(start + FIRST_CHECK / 2, |_| false), None);
        assert_eq!(earlier.prune(start + FIRST_CHECK, |_| true), None);
        assert_eq!(earlier.prune(start + 2 * FIRST_CHECK, |mark| mark == 0x10), Some([0x10].into()));
        assert_eq!(earlier.prune(start + 3 * FIRST_CHECK, |_| false), Some([].into()));
        assert_eq!(earlier.prune(start + 4 * FIRST_CHECK, |_| false), None);
    }
}
