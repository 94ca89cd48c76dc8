//! Source ports on which an answer may still arrive for a flow that has ended.
//!
//! The kernel hands a freed port out again at random. If the next flow to that endpoint got it, the late answer would
//! reach the wrong client.

use std::net::SocketAddr;

use foldhash::HashMap;

use crate::balance::Millis;

/// Flows that had their answer rest their ports only at this rate, a fifth of what would leave no port free.
const ANSWERED_PER_SWEEP: u32 = 500;

/// Bounded by the number of ephemeral ports for each endpoint.
#[derive(Default)]
pub struct Resting {
    until: HashMap<(u16, SocketAddr), Millis>,
    answered: u32,
}

impl Resting {
    /// `port` takes a system call, so it is asked for only if needed.
    pub fn add(&mut self, port: impl FnOnce() -> Option<u16>, endpoint: SocketAddr, until: Millis, answered: bool) {
        self.answered = self.answered.saturating_add(answered.into());
        if !answered || self.answered <= ANSWERED_PER_SWEEP {
            self.until.extend(port().map(|port| ((port, endpoint), until)));
        }
    }

    pub fn holds(&self, port: impl FnOnce() -> Option<u16>, endpoint: SocketAddr, now: Millis) -> bool {
        !self.until.is_empty()
            && port().and_then(|port| self.until.get(&(port, endpoint))).is_some_and(|until| now < *until)
    }

    pub fn sweep(&mut self, now: Millis) {
        self.answered = 0;
        self.until.retain(|_, until| now < *until);
        if self.until.is_empty() {
            self.until.shrink_to_fit();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_rests_for_one_endpoint_and_always_when_an_answer_is_due() {
        let [endpoint, other] = ["10.0.0.1:53", "10.0.0.2:53"].map(|address| address.parse().unwrap());
        let mut resting = Resting::default();
        (1..=1000).for_each(|port| resting.add(|| Some(port), endpoint, 50, port < 1000));
        let holds = |port, endpoint, now| resting.holds(|| Some(port), endpoint, now);
        assert!(holds(1, endpoint, 49) && holds(1000, endpoint, 49));
        assert!(!holds(1, endpoint, 50) && !holds(1, other, 49) && !holds(999, endpoint, 49));
    }
}
