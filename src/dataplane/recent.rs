//! A worker's memory of answers that cost something to get. It helps where many connections come in a short time.

use std::hash::Hash;

use foldhash::HashMap;

use crate::balance::Millis;

/// All entries are forgotten this often, and whenever there are too many.
const LIFETIME: Millis = 500;
const MAX_ENTRIES: usize = 1024;

pub struct Recent<K, V> {
    entries: HashMap<K, V>,
    expires: Millis,
}

impl<K, V> Default for Recent<K, V> {
    fn default() -> Self {
        Self { entries: HashMap::default(), expires: 0 }
    }
}

impl<K: Eq + Hash, V> Recent<K, V> {
    pub fn get(&mut self, key: &K, now: Millis) -> Option<&V> {
        if now >= self.expires {
            self.entries.clear();
            self.expires = now + LIFETIME;
        }
        self.entries.get(key)
    }

    pub fn insert(&mut self, key: K, value: V) {
        if self.entries.len() >= MAX_ENTRIES {
            self.entries.clear();
        }
        self.entries.insert(key, value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_are_bounded_in_age_and_number() {
        let mut recent = Recent::default();
        assert_eq!(recent.get(&0, 1_000), None);
        recent.insert(0, 'a');
        assert_eq!(recent.get(&0, 1_000 + LIFETIME - 1), Some(&'a'));
        assert_eq!(recent.get(&0, 1_000 + LIFETIME), None);
        for key in 0..3 * MAX_ENTRIES {
            recent.insert(key, 'b');
            assert!(recent.entries.len() <= MAX_ENTRIES);
        }
    }
}
