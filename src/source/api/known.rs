//! Lets a new list share the values that have not changed with the table, which otherwise would all exist twice.

use foldhash::HashMap;

use super::kinds::WatchedKind;
use crate::model::ObjectName;
use crate::services::Entry;

pub type Item<K> = (ObjectName, Entry<<K as WatchedKind>::Value>);

/// The last value that was sent of each object. This stays empty for a kind whose values can't be shared.
pub struct Known<K: WatchedKind>(HashMap<ObjectName, K::Value>);

impl<K: WatchedKind> Known<K> {
    pub fn new() -> Self {
        Self(HashMap::default())
    }

    /// Returns an equal item that takes as little memory of its own as it can.
    pub fn share(&self, (name, entry): Item<K>) -> Item<K> {
        let Entry::Present(mut value) = entry else { return (name, entry) };
        if let Some(known) = self.0.get(&name).filter(|known| **known == value) {
            value = known.clone();
        }
        (K::shared_name(&value).cloned().unwrap_or(name), Entry::Present(value))
    }

    pub fn note_change(&mut self, (name, entry): &Item<K>) {
        self.0.remove(name);
        if let Entry::Present(value) = entry
            && let Some(name) = K::shared_name(value)
        {
            self.0.insert(name.clone(), value.clone());
        }
    }

    pub fn note_list(&mut self, list: &[Item<K>]) {
        self.0.clear();
        for item in list {
            self.note_change(item);
        }
    }
}
