//! While an object is missing, a verdict is only given if it holds whatever that object turns out to be.

use serde_json::{Value, json};

use super::naive::Packet;
use super::random::{NAMESPACES, Random, SLOTS, slot_addresses};
use super::{listed, lists, naively_blocked, shown, snapshot_after, verdicts};
use crate::policy::{MissingNamespaces, Table, Verdict};

/// Counts the verdicts that were put to the test, and those that were withheld.
#[derive(Debug, Default)]
struct Tally {
    allowed: usize,
    denied: usize,
    undecided: usize,
}

impl Tally {
    fn check(&mut self, packets: &[Packet], verdicts: &[Verdict], truth: &[Value]) {
        let blocked = naively_blocked(truth, packets);
        for (packet, verdict) in packets.iter().zip(verdicts) {
            let (count, is_right) = match verdict {
                Verdict::Allowed => (&mut self.allowed, !blocked.contains(packet)),
                Verdict::Denied(_) => (&mut self.denied, blocked.contains(packet)),
                Verdict::Undecided(_) => (&mut self.undecided, true),
            };
            assert!(is_right, "{packet:?} was {verdict:?} too early{}", shown(truth));
            *count += 1;
        }
    }

    #[track_caller]
    fn assert_mixed(&self) {
        assert!(self.allowed.min(self.denied).min(self.undecided) > 200, "{self:?}");
    }
}

#[test]
fn a_verdict_on_an_unseen_address_holds_whoever_has_it() {
    let mut tally = Tally::default();
    for seed in 0..100 {
        let mut random = Random::new(seed);
        let slot = random.below(SLOTS);
        let mut objects = random.cluster();
        objects.retain(|object| object["metadata"]["name"] != format!("pod-{slot}"));
        let mut packets = random.packets(300);
        let unseen = slot_addresses(slot);
        packets.retain(|packet| unseen.contains(&packet.from) || unseen.contains(&packet.to));
        let verdicts = verdicts(&listed(&objects), &packets);
        // Among the random Pods are finished ones, which leave the address to something that is no pod.
        for namespace in NAMESPACES.repeat(2) {
            objects.push(random.pod(namespace, "late", slot));
            tally.check(&packets, &verdicts, &objects);
            objects.pop();
        }
    }
    tally.assert_mixed();
}

#[test]
fn a_verdict_without_a_namespace_holds_whatever_its_labels_are() {
    let mut tally = Tally::default();
    for seed in 0..60 {
        let mut random = Random::new(seed);
        let mut known = random.cluster();
        known.retain(|object| object["kind"] != "Namespace");
        let packets = random.packets(200);
        let verdicts = verdicts(&listed(&known), &packets);
        for _ in 0..3 {
            let namespaces = NAMESPACES.map(|name| random.namespace(name));
            tally.check(&packets, &verdicts, &[&known[..], &namespaces].concat());
        }
    }
    tally.assert_mixed();
}

#[test]
fn before_the_list_of_pods_even_an_address_outside_the_pod_range_may_be_a_pod() {
    let policy = json!({"kind": "NetworkPolicy", "metadata": {"namespace": "x", "name": "closed"}, "spec": {}});
    let [from, to] = ["198.51.100.1", "198.51.100.2"].map(super::ip);
    let packet = [Packet { from, to, protocol: "TCP", port: 80 }];
    let [policies, pods, namespaces] = lists([&policy]);
    let mut table = Table::new(MissingNamespaces::AreStillToCome);
    assert!(!table.is_complete());
    assert!(matches!(verdicts(&snapshot_after(&mut table, [policies]), &packet)[..], [Verdict::Undecided(_)]));
    assert_eq!(verdicts(&snapshot_after(&mut table, [pods]), &packet), [Verdict::Allowed]);
    assert!(!table.is_complete());
    table.apply(namespaces);
    assert!(table.is_complete());
}

#[test]
fn without_a_policy_nobody_waits() {
    let mut table = Table::new(MissingNamespaces::AreStillToCome);
    let [policies, ..] = lists([]);
    table.apply(policies);
    assert!(table.is_complete());
    let snapshot = table.take_changes().map(|(snapshot, _)| snapshot).unwrap_or_default();
    assert_eq!(verdicts(&snapshot, &Random::new(0).packets(100)), [Verdict::Allowed; 100]);
}
