use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;
use crate::model::{HealthCheck, ObjectName, PortKey};
use crate::services::Entry;

/// Events draw on few names, addresses and ports, so that objects collide often.
fn any_event() -> impl Strategy<Value = Event> {
    let services = (0..4u8, 0..4u8, 0..4u8, 80..82u16, 80..83u16, 0..2u8, any::<bool>()).prop_map(
        |(name, ip, external, port, node_port, age, local)| {
            let spec = json!({
                "clusterIP": format!("10.96.0.{ip}"),
                "externalIPs": [format!("10.96.0.{external}")],
                "ports": [{"port": port, "nodePort": node_port}],
                "externalTrafficPolicy": if local { "Local" } else { "Cluster" },
                "healthCheckNodePort": 32000,
            });
            let metadata = json!({"creationTimestamp": format!("202{age}-01-01T00:00:00Z")});
            service(&format!("s{name}"), json!({"metadata": metadata, "spec": spec}))
        },
    );
    let endpoint = (1..4u8, any::<[bool; 4]>()).prop_map(|(n, [ready, terminating, local, east])| {
        let hints = json!({"forZones": [{"name": if east { "east" } else { "west" }}]});
        let conditions = json!({"ready": ready, "terminating": terminating});
        pod(n, json!({"conditions": conditions, "hints": hints, "nodeName": if local { "here" } else { "there" }}))
    });
    let slices = (0..5u8, 0..4u8, prop::collection::vec(endpoint, 0..4)).prop_map(|(name, owner, endpoints)| {
        let labels = json!({"kubernetes.io/service-name": format!("s{owner}")});
        slice(&format!("e{name}"), json!({"metadata": {"labels": labels}, "endpoints": endpoints}))
    });
    prop_oneof![
        4 => services,
        4 => slices,
        1 => (0..4u8).prop_map(|n| Event::Service(ObjectName::new("default", &format!("s{n}")), Entry::Absent)),
        1 => (0..5u8).prop_map(|n| Event::Slice(ObjectName::new("default", &format!("e{n}")), Entry::Absent)),
        1 => prop::sample::select(vec!["east", "west"]).prop_map(node),
    ]
}

/// What a reader of the changes alone would know.
#[derive(Debug, Default, PartialEq)]
struct Mirror(BTreeMap<PortKey, Arc<ServicePort>>, BTreeMap<ObjectName, HealthCheck>);

impl Mirror {
    fn follow(&mut self, table: &mut Table) {
        let changes = table.take_changes().unwrap();
        for key in &changes.removed {
            assert!(self.0.remove(key).is_some());
        }
        self.0.extend(changes.ports.into_iter().map(|port| (port.key.clone(), port)));
        for (name, check) in changes.health_checks {
            self.1.remove(&name);
            if let Some(check) = check {
                self.1.insert(name, check);
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_order_of_events_gives_the_table_built_from_scratch(
        steps in prop::collection::vec((any_event(), any::<bool>()), 0..30),
    ) {
        let mut table = empty_table();
        let mut followed = Mirror::default();
        let mut services = BTreeMap::new();
        let mut slices = BTreeMap::new();
        let mut last_node = node("east");
        for (event, publish) in steps {
            match event.clone() {
                Event::Service(name, entry) => {
                    services.insert(name, entry);
                }
                Event::Slice(name, entry) => {
                    slices.insert(name, entry);
                }
                other => last_node = other,
            }
            table.apply(event);
            if publish {
                followed.follow(&mut table);
            }
        }
        followed.follow(&mut table);

        let mut table = Table::default();
        let mut from_scratch = Mirror::default();
        table.apply(Event::Slices(slices.into_iter().rev().collect()));
        table.apply(Event::Services(services.into_iter().rev().collect()));
        table.apply(last_node);
        from_scratch.follow(&mut table);
        prop_assert_eq!(followed, from_scratch);
    }
}
