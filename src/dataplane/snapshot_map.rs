//! A hash map that is read without a lock, and whose updates cost the same however large it is.
//!
//! Each bucket is an immutable snapshot. An update copies one bucket and publishes the copy. Copying the whole map
//! instead would make a start with many Services quadratic.

use std::hash::{BuildHasher, Hash};
use std::sync::{Arc, Mutex, PoisonError};

use arc_swap::ArcSwap;
use foldhash::fast::RandomState;

/// The number of buckets doubles when they hold more entries than this on average.
const MAX_LOAD: usize = 16;

type Bucket<K, V> = ArcSwap<Vec<(K, V)>>;

/// A key that is absent has the default value, and an entry that returns to the default is removed.
pub struct SnapshotMap<K, V> {
    buckets: ArcSwap<Vec<Bucket<K, V>>>,
    hasher: RandomState,
    /// The number of entries. Only writers take this lock, which makes them take turns.
    len: Mutex<usize>,
}

impl<K, V> Default for SnapshotMap<K, V> {
    fn default() -> Self {
        Self { buckets: ArcSwap::from_pointee(vec![Bucket::default()]), hasher: RandomState::default(), len: 0.into() }
    }
}

impl<K: Copy + Eq + Hash, V: Copy + Default + PartialEq> SnapshotMap<K, V> {
    pub fn get(&self, key: K) -> V {
        let buckets = self.buckets.load();
        let bucket = buckets[self.index(key, buckets.len())].load();
        bucket.iter().find(|(other, _)| *other == key).map_or_else(V::default, |(_, value)| *value)
    }

    pub fn update(&self, key: K, change: impl FnOnce(&mut V)) {
        let mut len = self.len.lock().unwrap_or_else(PoisonError::into_inner);
        let mut value = self.get(key);
        change(&mut value);

        let buckets = self.buckets.load();
        let bucket = &buckets[self.index(key, buckets.len())];
        let old = bucket.load_full();
        let mut new = Vec::with_capacity(old.len() + 1);
        new.extend(old.iter().filter(|(other, _)| *other != key));
        if value != V::default() {
            new.push((key, value));
        }
        *len = *len + new.len() - old.len();
        bucket.store(Arc::new(new));

        if *len > MAX_LOAD * buckets.len() {
            self.buckets.store(Arc::new(self.doubled(&buckets)));
        }
    }

    fn doubled(&self, buckets: &[Bucket<K, V>]) -> Vec<Bucket<K, V>> {
        let count = 2 * buckets.len();
        let mut doubled = vec![Vec::new(); count];
        for bucket in buckets {
            for (key, value) in bucket.load().iter() {
                doubled[self.index(*key, count)].push((*key, *value));
            }
        }
        // A clone has no spare capacity.
        doubled.iter().map(|entries| ArcSwap::from_pointee(entries.clone())).collect()
    }

    fn index(&self, key: K, buckets: usize) -> usize {
        self.hasher.hash_one(key) as usize % buckets
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_survive_growth_and_buckets_stay_small() {
        let map = SnapshotMap::<u32, u32>::default();
        for key in 0..10_000 {
            map.update(key, |value| *value += key + 1);
        }
        assert!((0..10_000).all(|key| map.get(key) == key + 1));
        assert_eq!(map.get(10_000), 0);
        assert_eq!(map.buckets.load().len(), 1024);
    }

    #[test]
    fn an_entry_that_returns_to_the_default_takes_no_room() {
        let map = SnapshotMap::<u32, u32>::default();
        for key in 0..1_000 {
            map.update(key, |value| *value += 1);
            map.update(key, |value| *value -= 1);
        }
        let buckets = map.buckets.load();
        assert!(buckets.len() == 1 && buckets[0].load().is_empty());
    }
}
