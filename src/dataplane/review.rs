//! Judges open connections and flows again after a change of policies, labels or addresses.

use std::net::{IpAddr, SocketAddr};

use foldhash::HashMap;

use super::gate::Wait;
use super::judge::Judge;
use crate::balance::Millis;
use crate::model::Protocol;
use crate::policy::{Affected, Direction, Identity, Verdict};

/// The pairs of client and endpoint that have had no verdict, each with the time since when.
pub type Doubts = HashMap<(IpAddr, IpAddr), Millis>;

/// One pass over a worker's connections and flows.
pub struct Review<'a> {
    judge: Judge<'a>,
    affected: Affected,
    earlier_doubts: Doubts,
    pub doubts: Doubts,
    now: Millis,
}

impl<'a> Review<'a> {
    pub fn new(judge: Judge<'a>, affected: Affected, earlier_doubts: Doubts, now: Millis) -> Self {
        Self { judge, affected, earlier_doubts, doubts: Doubts::default(), now }
    }

    /// Returns the direction in which the connection is denied, if it must end.
    pub fn denial(&mut self, client: IpAddr, endpoint: SocketAddr, protocol: Protocol) -> Option<Direction> {
        let pair = (client, endpoint.ip());
        let doubted_since = self.earlier_doubts.get(&pair).copied();
        if doubted_since.is_none() && !self.affected.includes(client, endpoint.ip()) {
            return None;
        }
        let policies = self.judge.policies;
        let mut connection = self.judge.connection(policies.party(client, self.judge.host), endpoint, protocol);
        // A pod that has ended can't be judged any more, and what it sent must still arrive.
        let mut has_departed = false;
        for party in [&mut connection.client, &mut connection.endpoint] {
            if policies.has_departed(party.ip) {
                party.identity = Identity::Unseen;
                has_departed = true;
            }
        }
        match self.judge.rule_on(connection).1 {
            Verdict::Allowed => None,
            Verdict::Denied(direction) => Some(direction),
            // Each of the two lists brings another review.
            Verdict::Undecided(_) if has_departed || !policies.has_pods_and_namespaces() => None,
            Verdict::Undecided(direction) => {
                let since = *self.doubts.entry(pair).or_insert(doubted_since.unwrap_or(self.now));
                Wait { since, now: self.now }.is_over(policies).then_some(direction)
            }
        }
    }
}
