//! A Service's flows by client and by stage, and which of them gives way to a new one at the bound.
//!
//! The oldest flow is a bad choice. Sessions that take turns, and are a few too many, would each lose their port just
//! before they need it. So new flows compete for a small part of the room, and the others keep their place.

use std::collections::BTreeMap;
use std::net::IpAddr;

use foldhash::HashMap;

use super::state::Stage;
use crate::dataplane::holders::Holders;

/// Unanswered flows may take this fraction of the room before they push each other out.
const UNANSWERED_FRACTION: usize = 8;

/// A flow's place in the lines.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    pub stage: Stage,
    number: u64,
}

/// For each stage, the slab indices of its flows in the order in which they were added.
#[derive(Default)]
struct Lines([BTreeMap<u64, u32>; 3]);

impl Lines {
    fn line(&self, stage: Stage) -> &BTreeMap<u64, u32> {
        &self.0[stage as usize]
    }

    fn len(&self) -> usize {
        self.0.iter().map(BTreeMap::len).sum()
    }

    fn oldest(&self, stage: Stage) -> Option<u32> {
        self.line(stage).values().next().copied()
    }

    fn has_many_unanswered(&self) -> bool {
        self.line(Stage::Unanswered).len() > self.len() / UNANSWERED_FRACTION
    }

    /// A flow that is not a session.
    fn expendable(&self) -> Option<u32> {
        let newest_answered = self.line(Stage::Answered).values().next_back().copied();
        newest_answered.filter(|_| !self.has_many_unanswered()).or(self.oldest(Stage::Unanswered))
    }
}

#[derive(Default)]
pub struct Occupancy {
    all: Lines,
    by_client: HashMap<IpAddr, Lines>,
    holders: Holders,
    next_number: u64,
}

impl Occupancy {
    pub fn len(&self) -> usize {
        self.holders.total()
    }

    pub fn add(&mut self, client: IpAddr, stage: Stage, index: u32) -> Ticket {
        self.holders.add(client, 1);
        self.move_to_back(client, None, stage, index)
    }

    /// Puts a flow at the back of the line of `stage`, and takes it from the place that it had.
    pub fn move_to_back(&mut self, client: IpAddr, old: Option<Ticket>, stage: Stage, index: u32) -> Ticket {
        self.next_number += 1;
        for lines in [&mut self.all, self.by_client.entry(client).or_default()] {
            if let Some(old) = old {
                lines.0[old.stage as usize].remove(&old.number);
            }
            lines.0[stage as usize].insert(self.next_number, index);
        }
        Ticket { stage, number: self.next_number }
    }

    pub fn remove(&mut self, client: IpAddr, ticket: Ticket) {
        self.holders.release(client, 1);
        self.all.0[ticket.stage as usize].remove(&ticket.number);
        if let Some(lines) = self.by_client.get_mut(&client) {
            lines.0[ticket.stage as usize].remove(&ticket.number);
            if lines.len() == 0 {
                self.by_client.remove(&client);
            }
        }
    }

    /// The flows of one stage, oldest first.
    pub fn line(&self, stage: Stage) -> impl Iterator<Item = u32> {
        self.all.line(stage).values().copied()
    }

    pub fn oldest_session_of(&self, client: IpAddr) -> Option<u32> {
        self.by_client.get(&client)?.oldest(Stage::Session)
    }

    pub fn expendable_of(&self, client: IpAddr) -> Option<u32> {
        self.by_client.get(&client)?.expendable()
    }

    /// The flow that should give way to a new one of this client. With none, the new one is refused.
    pub fn victim_for(&mut self, client: IpAddr) -> Option<u32> {
        let (holder, most) = self.holders.largest()?;
        let own = self.by_client.get(&client);
        if let Some(largest) = self.by_client.get(&holder)
            && most > own.map_or(0, Lines::len) + 1
        {
            // A flood from ever new addresses would otherwise leave every other client a single flow.
            if own.is_none() && self.all.has_many_unanswered() && !largest.has_many_unanswered() {
                return self.all.oldest(Stage::Unanswered);
            }
            return largest.expendable().or(largest.oldest(Stage::Session));
        }
        own.unwrap_or(&self.all).expendable()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A Service with room for 100 flows. A flow's index also stands for its source port.
    #[derive(Default)]
    struct Service {
        occupancy: Occupancy,
        flows: BTreeMap<(u32, u32), (u32, Ticket)>,
        opened: u32,
    }

    fn ip(client: u32) -> IpAddr {
        client.to_be_bytes().into()
    }

    impl Service {
        fn send(&mut self, client: u32, port: u32) -> Option<u32> {
            if !self.flows.contains_key(&(client, port)) {
                if self.flows.len() == 100 {
                    let victim = self.occupancy.victim_for(ip(client))?;
                    let (&key, &(_, ticket)) = self.flows.iter().find(|(_, (index, _))| *index == victim).unwrap();
                    self.flows.remove(&key);
                    self.occupancy.remove(ip(key.0), ticket);
                }
                self.opened += 1;
                let ticket = self.occupancy.add(ip(client), Stage::Unanswered, self.opened);
                self.flows.insert((client, port), (self.opened, ticket));
            }
            self.advance(client, port, Stage::Answered, Stage::Session)
        }

        fn answer(&mut self, client: u32, port: u32) -> Option<u32> {
            self.advance(client, port, Stage::Unanswered, Stage::Answered)
        }

        fn advance(&mut self, client: u32, port: u32, from: Stage, to: Stage) -> Option<u32> {
            let (index, ticket) = self.flows.get_mut(&(client, port))?;
            if ticket.stage == from {
                *ticket = self.occupancy.move_to_back(ip(client), Some(*ticket), to, *index);
            }
            Some(*index)
        }

        fn exchange(&mut self, client: u32, port: u32) -> Option<u32> {
            self.send(client, port)?;
            self.answer(client, port)
        }
    }

    fn steady(rounds: &[Vec<Option<u32>>]) -> usize {
        (0..rounds[0].len())
            .filter(|&n| rounds.iter().all(|round| round[n].is_some() && round[n] == rounds[0][n]))
            .count()
    }

    #[test]
    fn most_sessions_keep_their_port_when_too_many_take_turns() {
        for clients in [1, 3, 150] {
            let mut service = Service::default();
            let rounds: Vec<Vec<_>> =
                (0..4).map(|_| (0..150).map(|n| service.exchange(n % clients, n)).collect()).collect();
            assert!(steady(&rounds) >= 95, "{} with {clients} clients", steady(&rounds));
        }
    }

    #[test]
    fn most_sessions_keep_their_port_when_too_many_send_at_once() {
        let mut service = Service::default();
        let mut round = || {
            for port in 0..150 {
                service.send(1, port);
            }
            (0..150).map(|port| service.answer(1, port)).collect()
        };
        let rounds = [round(), round(), round(), round()];
        assert!(steady(&rounds) >= 85, "{}", steady(&rounds));
    }

    #[test]
    fn a_flood_takes_no_flow_from_a_modest_client_whether_it_has_one_address_or_many() {
        for addresses in [1, 1000] {
            let mut service = Service::default();
            let sessions = |service: &mut Service| (0..20).map(|port| service.exchange(1, port)).collect::<Vec<_>>();
            let before = [sessions(&mut service), sessions(&mut service)];
            for n in 0..1000 {
                assert!(service.send(10 + n % addresses, n).is_some());
            }
            assert_eq!(sessions(&mut service), before[0]);
        }
    }

    #[test]
    fn a_client_whose_sessions_fill_the_service_gives_half_to_the_next() {
        let mut service = Service::default();
        for client in [1, 2] {
            for port in 0..200 {
                service.exchange(client, port);
                service.exchange(client, port);
            }
        }
        assert_eq!([1, 2].map(|client| service.occupancy.holders.of(ip(client))), [50, 50]);
    }
}
