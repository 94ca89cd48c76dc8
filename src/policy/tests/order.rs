//! Properties of a table that has seen a random history.

use std::collections::BTreeMap;
use std::mem::take;

use serde_json::Value;

use super::random::{NAMESPACES, Random, SLOTS};
use super::{changed, deleted, listed, lists, shown, snapshot_after, verdicts};
use crate::policy::event::Event;
use crate::policy::{Affected, MissingNamespaces, Table};

/// An API server in which no two Pods name the same address.
struct Server {
    random: Random,
    objects: BTreeMap<String, Value>,
    /// The key of the Pod that may name each pair of addresses.
    slots: [Option<String>; SLOTS],
}

impl Server {
    fn new(seed: u64) -> Self {
        let mut server = Self { random: Random::new(seed), objects: BTreeMap::new(), slots: Default::default() };
        for _ in 0..30 {
            server.change();
        }
        server
    }

    /// Makes, replaces or deletes one object. A Pod may move to other addresses.
    fn change(&mut self) -> Event {
        let random = &mut self.random;
        let (kind, namespace) = (random.pick(&["Namespace", "Policy", "Pod", "Pod", "Pod"]), random.pick(&NAMESPACES));
        let name = if kind == "Namespace" { "" } else { random.pick(&["one", "two"]) };
        let key = format!("{kind} {namespace}/{name}");
        let own_slot = self.slots.iter().position(|holder| holder.as_ref() == Some(&key));
        if let Some(slot) = own_slot {
            self.slots[slot] = None;
        }
        if random.one_in(4)
            && let Some(object) = self.objects.remove(&key)
        {
            return deleted(&object);
        }
        let object = match kind {
            "Namespace" => random.namespace(namespace),
            "Policy" => random.policy(namespace, name),
            _ => {
                let free: Vec<_> = (0..SLOTS).filter(|slot| self.slots[*slot].is_none()).collect();
                let slot = own_slot.filter(|_| random.one_in(2)).unwrap_or_else(|| random.pick(&free));
                self.slots[slot] = Some(key.clone());
                random.pod(namespace, name, slot)
            }
        };
        let event = changed(&object);
        self.objects.insert(key, object);
        event
    }

    /// Gives the events that bring a table up to date with a few more changes.
    fn events(&mut self) -> Vec<Event> {
        let mut events: Vec<_> = (0..=self.random.below(3)).map(|_| self.change()).collect();
        match self.random.below(10) {
            // The watches broke and missed the changes.
            0 => events.clear(),
            1 => events.push(Event::PodsUnwatched),
            _ => return events,
        }
        let mut lists = lists(self.objects.values());
        lists.rotate_left(self.random.below(3));
        events.extend(lists);
        events
    }

    fn listed_table(&self) -> Table {
        let mut table = Table::new(MissingNamespaces::AreStillToCome);
        for event in lists(self.objects.values()) {
            table.apply(event);
        }
        table
    }
}

#[test]
fn any_history_gives_the_verdicts_of_the_last_lists() {
    for seed in 0..20 {
        let mut server = Server::new(seed);
        let mut table = server.listed_table();
        let mut snapshot = snapshot_after(&mut table, []);
        for step in 0..20 {
            for event in server.events() {
                table.apply(event);
            }
            snapshot = table.take_changes().map_or(snapshot, |(next, _)| next);
            let (packets, objects) = (server.random.packets(100), server.objects.values());
            let fresh = listed(objects.clone());
            let is_same = verdicts(&snapshot, &packets) == verdicts(&fresh, &packets)
                && snapshot.has_pod_without_address() == fresh.has_pod_without_address();
            assert!(is_same, "seed {seed}, step {step}{}", shown(objects));
        }
    }
}

#[test]
fn every_connection_whose_verdict_changes_is_affected() {
    let mut changes_found_by_address = 0;
    for seed in 0..30 {
        let mut server = Server::new(seed);
        let mut table = server.listed_table();
        let packets = server.random.packets(100);
        let mut before = verdicts(&snapshot_after(&mut table, []), &packets);
        let mut affected = Affected::default();
        for event in (0..20).flat_map(|_| server.events()) {
            table.apply(event);
            let Some((snapshot, more)) = table.take_changes() else { continue };
            affected.merge(&more);
            // A worker that is busy skips snapshots.
            if snapshot.generation() % 4 == 0 {
                continue;
            }
            let (after, affected) = (verdicts(&snapshot, &packets), take(&mut affected));
            for (index, packet) in packets.iter().enumerate().filter(|(index, _)| before[*index] != after[*index]) {
                let is_found = affected.includes(packet.from, packet.to);
                assert!(is_found, "seed {seed}: {packet:?} became {:?}, with {affected:?}", after[index]);
                changes_found_by_address += usize::from(affected != Affected::All);
            }
            before = after;
        }
    }
    assert!(changes_found_by_address > 500, "only {changes_found_by_address}");
}

#[test]
fn the_same_lists_again_change_nothing() {
    for seed in 0..20 {
        let server = Server::new(seed);
        let mut table = server.listed_table();
        assert!(table.take_changes().is_some());
        for event in lists(server.objects.values()) {
            table.apply(event);
        }
        assert!(table.take_changes().is_none(), "seed {seed}");
    }
}
