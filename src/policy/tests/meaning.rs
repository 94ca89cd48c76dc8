//! With every object known, the verdicts are those of the naive evaluator.

use std::collections::BTreeMap;

use serde_json::Value;

use super::random::Random;
use super::{connection, host, lists, naively_blocked, shown, snapshot_after};
use crate::model::Host;
use crate::policy::{Direction, MissingNamespaces, Ruling, Table, Verdict};

const CLUSTERS: usize = 300;
const PACKETS: usize = 200;

#[test]
fn the_verdicts_on_random_clusters_are_those_of_the_naive_evaluator() {
    // Without a pod range, an address that no Pod names is an outsider's, so nothing is undecided.
    let host = Host { cluster_cidrs: Vec::new(), ..host() };
    let mut counts = BTreeMap::<_, usize>::new();
    for seed in 0..CLUSTERS as u64 {
        let mut random = Random::new(seed);
        let mut objects = random.cluster();
        let missing = random.pick(&[MissingNamespaces::AreStillToCome, MissingNamespaces::HaveNoLabels]);
        if missing == MissingNamespaces::HaveNoLabels {
            objects.retain(|object| object["kind"] != "Namespace" || random.one_in(2));
        }
        let snapshot = snapshot_after(&mut Table::new(missing), lists(&objects));
        let packets = random.packets(PACKETS);
        let blocked = naively_blocked(&objects, &packets);
        for packet in &packets {
            let connection = connection(&snapshot, &host, packet);
            let expected = match (blocked.leaving.contains(packet), blocked.entering.contains(packet)) {
                (true, _) => Verdict::Denied(Direction::Egress),
                (false, true) => Verdict::Denied(Direction::Ingress),
                (false, false) => Verdict::Allowed,
            };
            assert_eq!(snapshot.verdict(&connection), expected, "seed {seed}: {packet:?}{}", shown(&objects));
            // The verdict hides a wrong ruling on ingress behind a denial of egress.
            for (direction, blocked) in Direction::ALL.into_iter().zip([&blocked.leaving, &blocked.entering]) {
                let ruling = snapshot.ruling(&connection, direction);
                assert_eq!(ruling == Ruling::Denied, blocked.contains(packet), "seed {seed}: {direction} {packet:?}");
                *counts.entry((direction, kind_of(ruling))).or_default() += 1;
            }
        }
    }
    for direction in Direction::ALL {
        for (kind, per_mille) in [("not isolated", 300), ("allowed", 50), ("denied", 50), ("exempt", 5)] {
            let count = counts[&(direction, kind)];
            assert!(count * 1000 >= per_mille * CLUSTERS * PACKETS, "too few are {kind}: {counts:?}");
        }
    }
}

fn kind_of(ruling: Ruling<'_>) -> &'static str {
    match ruling {
        Ruling::NotIsolated => "not isolated",
        Ruling::SamePod | Ruling::OwnNode => "exempt",
        Ruling::AllowedBy(_) => "allowed",
        Ruling::Denied => "denied",
        Ruling::Undecided => panic!("every object is known"),
    }
}

/// The comparison above is only worth something if a product that misread one of these would get other verdicts.
#[test]
fn each_feature_of_the_api_decides_verdicts_in_the_random_clusters() {
    const ENOUGH: usize = 2;
    let misreadings = [
        (r#""matchLabels""#, r#""ignored""#),
        (r#""In""#, r#""NotIn""#),
        (r#""NotIn""#, r#""In""#),
        (r#""Exists""#, r#""DoesNotExist""#),
        (r#""DoesNotExist""#, r#""Exists""#),
        (r#""namespaceSelector""#, r#""ignored""#),
        ("kubernetes.io/metadata.name", "absent"),
        (r#""except""#, r#""ignored""#),
        (r#""::/0""#, r#""0.0.0.0/0""#),
        (r#""endPort""#, r#""ignored""#),
        (r#""port":"http""#, r#""port":"absent""#),
        (r#""initContainers""#, r#""ignored""#),
        ("SCTP", "TCP"),
        (r#""policyTypes""#, r#""ignored""#),
        (r#""hostNetwork""#, r#""ignored""#),
        ("Succeeded", "Running"),
        ("Failed", "Running"),
        (r#""nodeName":"here""#, r#""nodeName":"other""#),
    ];
    let mut pending: Vec<_> = misreadings.map(|misreading| (misreading, 0)).into();
    for seed in 0..CLUSTERS as u64 {
        let mut random = Random::new(seed);
        let objects = random.cluster();
        let packets = random.packets(PACKETS);
        let (right, text) = (naively_blocked(&objects, &packets), serde_json::to_string(&objects).unwrap());
        for ((written, read), clusters) in &mut pending {
            let misread: Vec<Value> = serde_json::from_str(&text.replace(*written, read)).unwrap();
            *clusters += usize::from(naively_blocked(&misread, &packets) != right);
        }
        pending.retain(|(_, clusters)| *clusters < ENOUGH);
        if pending.is_empty() {
            return;
        }
    }
    panic!("these matter in too few clusters: {pending:?}");
}
