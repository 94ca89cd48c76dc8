//! Who holds how much of one resource, and who must give way when it runs short. A client is known by its address.

use std::net::IpAddr;

use foldhash::HashMap;

/// A client is displaced only if it holds more than the newcomer by this fraction of what all hold. Finding its
/// connections takes a walk through all of them, which is worth it only for a real difference.
const SIGNIFICANT_FRACTION: usize = 256;

/// How much of a resource is left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Supply {
    Ample,
    /// The last eighth has begun.
    Short,
    Exhausted,
}

impl Supply {
    pub fn of(used: usize, limit: usize) -> Self {
        if used >= limit {
            Self::Exhausted
        } else if used >= limit - limit / 8 {
            Self::Short
        } else {
            Self::Ample
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ruling {
    Admit,
    Refuse,
    /// Admit the newcomer, and take this amount from the client that holds most.
    Displace {
        holder: IpAddr,
        amount: usize,
    },
}

#[derive(Default)]
pub struct Holders {
    by_client: HashMap<IpAddr, usize>,
    total: usize,
    /// The client that held most at the last search, or has overtaken that one, with what it holds now.
    largest: Option<(IpAddr, usize)>,
    releases_since_search: usize,
}

impl Holders {
    pub fn total(&self) -> usize {
        self.total
    }

    pub fn of(&self, client: IpAddr) -> usize {
        self.by_client.get(&client).copied().unwrap_or(0)
    }

    pub fn clients(&self) -> usize {
        self.by_client.len()
    }

    pub fn add(&mut self, client: IpAddr, amount: usize) {
        let held = self.by_client.entry(client).or_default();
        *held += amount;
        self.total += amount;
        if self.largest.is_none_or(|(_, most)| *held > most) {
            self.largest = Some((client, *held));
        }
    }

    pub fn release(&mut self, client: IpAddr, amount: usize) {
        let Some(held) = self.by_client.get_mut(&client) else { return };
        *held -= amount;
        self.total -= amount;
        if let Some((largest, most)) = &mut self.largest
            && *largest == client
        {
            *most = *held;
        }
        self.releases_since_search += 1;
        if *held == 0 {
            self.by_client.remove(&client);
        }
        if self.total == 0 {
            self.by_client.shrink_to(8);
        }
    }

    /// The client that holds most, and its amount. Among many clients it may be a few releases behind, which keeps the
    /// cost of the search constant for each release.
    pub fn largest(&mut self) -> Option<(IpAddr, usize)> {
        if self.releases_since_search > self.by_client.len() / 8 {
            self.releases_since_search = 0;
            self.largest = self.by_client.iter().map(|(client, held)| (*client, *held)).max_by_key(|(_, held)| *held);
        }
        self.largest
    }

    /// Decides whether a client may have `cost` more. A single hoarder is stopped while there is still room for the
    /// others, so that nobody need be displaced for them.
    pub fn rule(&mut self, client: IpAddr, cost: usize, supply: Supply) -> Ruling {
        match supply {
            Supply::Ample => Ruling::Admit,
            Supply::Short if self.of(client) > self.total / 2 => Ruling::Refuse,
            Supply::Short => Ruling::Admit,
            Supply::Exhausted => match self.clearly_above(self.of(client), cost) {
                Some(holder) => Ruling::Displace { holder, amount: self.significant(cost) / 2 },
                None => Ruling::Refuse,
            },
        }
    }

    /// Returns the client that holds most, if that is clearly more than `amount`.
    pub fn clearly_above(&mut self, amount: usize, cost: usize) -> Option<IpAddr> {
        let (holder, most) = self.largest()?;
        (most >= amount + self.significant(cost)).then_some(holder)
    }

    fn significant(&self, cost: usize) -> usize {
        (self.total / SIGNIFICANT_FRACTION).max(2 * cost)
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn client(number: u8) -> IpAddr {
        [10, 0, 0, number].into()
    }

    /// Asks for one more, and returns whether the client got it.
    fn ask(holders: &mut Holders, number: u8, limit: usize) -> bool {
        match holders.rule(client(number), 1, Supply::of(holders.total(), limit)) {
            Ruling::Refuse => return false,
            Ruling::Displace { holder, amount } => holders.release(holder, amount),
            Ruling::Admit => {}
        }
        holders.add(client(number), 1);
        true
    }

    #[test]
    fn one_hoarder_leaves_an_eighth_and_loses_nothing_to_modest_clients() {
        let mut holders = Holders::default();
        while ask(&mut holders, 1, 800) {}
        assert_eq!(holders.of(client(1)), 700);
        assert!((0..100).all(|turn| ask(&mut holders, 2 + turn % 5, 800)));
        assert_eq!(holders.of(client(1)), 700);
    }

    #[test]
    fn hoarders_end_up_with_equal_parts_whatever_their_order() {
        for seed in 0..20 {
            let mut random = SmallRng::seed_from_u64(seed);
            let (limit, hoarders) = (random.random_range(50..3000), random.random_range(3..7));
            let mut holders = Holders::default();
            for _ in 0..limit {
                let number = random.random_range(0..hoarders);
                for _ in 0..random.random_range(1..30) {
                    ask(&mut holders, number, limit);
                    assert!(holders.total() <= limit);
                }
            }
            let parts: Vec<_> = (0..hoarders).map(|number| holders.of(client(number))).collect();
            let spread = parts.iter().max().unwrap() - parts.iter().min().unwrap();
            assert!(spread <= (limit / SIGNIFICANT_FRACTION).max(2), "seed {seed}: {parts:?} of {limit}");
            assert!(ask(&mut holders, 99, limit), "seed {seed}: a newcomer was refused");
        }
    }

    #[test]
    fn nobody_is_displaced_from_a_crowd_of_equals() {
        let mut holders = Holders::default();
        assert!((0..100).all(|number| ask(&mut holders, number, 100)));
        assert!(!ask(&mut holders, 200, 100));
    }
}
