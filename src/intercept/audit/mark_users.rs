//! Finds the other programs that use our bits of the packet mark or the conntrack mark.

use std::collections::BTreeMap;

use crate::intercept::names::{CHAIN_PREFIX, TABLE};
use crate::intercept::ruleset::{Action, Field, Match, Rule, Ruleset};
use crate::model::{Family, Marks};
use crate::sys::netlink::Netlink;
use crate::sys::netlink::route::{self, MarkMatch};

/// What sharing the bits leads to, from the least to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Overlap {
    /// The values differ, so neither side takes the other's mark for its own.
    BitsOnly,
    /// Its test matches one of our marks.
    MatchesOurs,
    /// It sets one of our very marks.
    SetsOurs,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MarkUser {
    /// A chain or a routing rule.
    pub place: String,
    pub mark: u32,
    pub overlap: Overlap,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MarkUsers {
    /// One for each place, with its worst overlap. The worst come first.
    pub users: Vec<MarkUser>,
    /// A mask that nothing on the node uses.
    pub free: Option<Marks>,
}

#[derive(Clone, Copy)]
enum Use {
    Sets(u32),
    Tests(MarkMatch),
}

impl Use {
    /// A test of the whole mark claims only the bits that it expects to be set.
    fn bits(self) -> u32 {
        match self {
            Self::Sets(value) | Self::Tests(MarkMatch { value, mask: u32::MAX }) => value,
            Self::Tests(test) => test.mask,
        }
    }

    fn overlap(self, marks: Marks) -> Option<Overlap> {
        let matches = |test: MarkMatch, mark: u32| (mark & test.mask == test.value) != (test.value == 0);
        match self {
            _ if self.bits() & marks.mask() == 0 => None,
            Self::Sets(value) if marks.all().contains(&value) => Some(Overlap::SetsOurs),
            Self::Tests(test) if marks.all().into_iter().any(|mark| matches(test, mark)) => Some(Overlap::MatchesOurs),
            _ => Some(Overlap::BitsOnly),
        }
    }
}

fn uses_in(rule: &Rule) -> Vec<Use> {
    let mut uses = Vec::new();
    for condition in &rule.matches {
        if let Match::Known { field: Field::Mark | Field::ConnectionMark, mask, ranges, .. } = condition {
            uses.extend(
                ranges.iter().map(|range| Use::Tests(MarkMatch { value: *range.start() as u32, mask: *mask as u32 })),
            );
        }
    }
    for action in &rule.actions {
        if let Action::SetMark { xor, .. } = action {
            uses.push(Use::Sets(*xor));
        }
    }
    uses
}

pub fn find(ruleset: &Ruleset, marks: Marks) -> MarkUsers {
    let mut uses: Vec<(String, Use)> = Vec::new();
    for table in ruleset.tables.iter().filter(|table| table.id.name != TABLE) {
        for (name, chain) in table.chains.iter().filter(|(name, _)| !name.starts_with(CHAIN_PREFIX)) {
            uses.extend(
                chain.rules.iter().flat_map(uses_in).map(|one| (format!("the chain {}", table.name_of(name)), one)),
            );
        }
    }
    for family in Family::ALL {
        let rules = Netlink::route().and_then(|mut netlink| route::foreign_rules(&mut netlink, family));
        for rule in rules.unwrap_or_default() {
            let place = format!("the {family} routing rule at priority {}", rule.priority);
            uses.extend(rule.mark.map(|test| (place, Use::Tests(test))));
        }
    }
    let free = Marks::avoiding(uses.iter().fold(0, |all, (_, one)| all | one.bits()));
    let mut worst: BTreeMap<String, (Overlap, u32)> = BTreeMap::new();
    for (place, one) in uses {
        if let Some(overlap) = one.overlap(marks) {
            let found = (overlap, one.bits());
            worst.entry(place).and_modify(|known| *known = found.max(*known)).or_insert(found);
        }
    }
    let users = worst.into_iter().map(|(place, (overlap, mark))| MarkUser { place, mark, overlap });
    let mut users: Vec<_> = users.collect();
    users.sort_by_key(|user| std::cmp::Reverse(user.overlap));
    MarkUsers { users, free }
}
