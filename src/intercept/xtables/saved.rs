//! The output of `iptables-save`, as chains of rules that stay text.

use std::collections::{BTreeMap, BTreeSet};

/// The rules of each chain, by the names of its table and of itself. A rule lacks its `-A CHAIN`.
pub type Chains = BTreeMap<(String, String), Vec<String>>;

#[derive(Default)]
pub struct Saved {
    pub chains: Chains,
    /// The built-in chains whose policy is DROP.
    pub dropping: BTreeSet<(String, String)>,
}

/// A rule in a built-in chain that leads to a chain of ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Jump {
    pub table: &'static str,
    pub from: &'static str,
    pub to: &'static str,
}

impl Jump {
    /// Returns the index of the jump in its chain. A jump that has a condition is not ours, and does not count.
    pub fn position(&self, chains: &Chains) -> Option<usize> {
        let rules = chains.get(&(self.table.into(), self.from.into()))?;
        rules.iter().position(|rule| rule.strip_prefix("-j ") == Some(self.to))
    }
}

pub fn parse(text: &str) -> Saved {
    let mut saved = Saved::default();
    let mut table = "";
    for line in text.lines() {
        let key = |chain: &str| (table.to_owned(), chain.to_owned());
        if let Some(name) = line.strip_prefix('*') {
            table = name;
        } else if let Some((chain, policy)) = line.strip_prefix(':').and_then(|rest| rest.split_once(' ')) {
            saved.chains.entry(key(chain)).or_default();
            if policy.starts_with("DROP") {
                saved.dropping.insert(key(chain));
            }
        } else if let Some(rest) = line.strip_prefix("-A ") {
            let (chain, rule) = rest.split_once(' ').unwrap_or((rest, ""));
            saved.chains.entry(key(chain)).or_default().push(rule.to_owned());
        }
    }
    saved
}

/// Returns the chain that a rule jumps to, or its verdict if that takes no options.
pub fn target_of(rule: &str) -> Option<&str> {
    let mut words = rule.rsplit(' ');
    let last = words.next()?;
    matches!(words.next(), Some("-j" | "-g")).then_some(last)
}

/// Returns the chain `from`, and every chain to which jumps lead from it.
pub fn reachable_chains(found: &Chains, table: &str, from: &str) -> Chains {
    let mut reached = Chains::new();
    let mut to_visit = vec![from];
    while let Some(chain) = to_visit.pop() {
        let key = (table.to_owned(), chain.to_owned());
        if !reached.contains_key(&key)
            && let Some(rules) = found.get(&key)
        {
            to_visit.extend(rules.iter().filter_map(|rule| target_of(rule)));
            reached.insert(key, rules.clone());
        }
    }
    reached
}
