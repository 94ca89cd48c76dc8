//! The file, from API objects to bytes and back.

use std::fs::{self, File};
use std::io::Cursor;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use proptest::prelude::*;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Origin, State, Unusable, format, load, path, remove, store};
use crate::model::PolicyMode::{Audit, Enforce, Off};
use crate::policy::objects::{NamespaceObject, PodObject, PolicyInput, PolicyObject};
use crate::services::Entry;
use crate::services::objects::{NodeObject, ServiceObject, SliceObject};
use crate::source::api::Server;
use crate::{policy, services};

/// This file must never change: it is what earlier releases have left on nodes.
const VERSION_1: &[u8] = include_bytes!("version-1.json");

fn origin() -> Origin {
    let server = Server { address: "192.0.2.1:6443".into(), authorities: vec![1] };
    Origin { server, node_name: "here".into(), beside_kube_proxy: false }
}

fn parse<T: DeserializeOwned>(object: Value) -> T {
    serde_json::from_value(object).unwrap()
}

fn present<T>(entry: Entry<T>) -> T {
    let Entry::Present(value) = entry else { panic!("the object is not usable") };
    value
}

fn read<O: PolicyInput>(object: Value) -> O::Compact {
    present(parse::<O>(object).read("here").unwrap()).value
}

/// Each field has its usual value in one object, and another in the other.
fn services() -> services::Contents {
    let plain = json!({"metadata": {"name": "plain"}, "spec": {"clusterIP": "10.96.0.2", "ports": [{"port": 80}]}});
    let web = json!({
        "metadata": {
            "name": "web", "uid": "1234", "creationTimestamp": "2026-01-01T00:00:00Z",
            "annotations": {
                "kube-splice/balance": "least-connections", "kube-splice/drain-timeout": "1.5s", "kube-splice/serve": "always",
            },
        },
        "spec": {
            "clusterIPs": ["10.96.0.1", "fd00:96::1"], "externalIPs": ["203.0.113.1"],
            "ports": [{"name": "dns", "protocol": "UDP", "port": 53, "nodePort": 30053}],
            "loadBalancerSourceRanges": ["192.0.2.0/24", "unreadable"], "sessionAffinity": "ClientIP",
            "internalTrafficPolicy": "Local", "externalTrafficPolicy": "Local", "healthCheckNodePort": 30054,
        },
        "status": {"loadBalancer": {"ingress": [{"ip": "203.0.113.2"}]}},
    });
    let service = |object| {
        let object: ServiceObject = parse(object);
        let name = object.metadata.object_name();
        (name, services::Service { notices: Vec::new(), ..present(object.into_entry()) }.into())
    };
    let slice: SliceObject = parse(json!({
        "metadata": {"name": "web-1", "labels": {"kubernetes.io/service-name": "web"}},
        "addressType": "IPv4", "ports": [{"name": "dns", "protocol": "UDP", "port": 5353}],
        "endpoints": [
            {"addresses": ["10.244.2.2"], "nodeName": "there"},
            {"addresses": ["10.244.1.2"], "nodeName": "here", "hints": {"forZones": [{"name": "east"}], "forNodes": [{"name": "here"}]}},
            {"addresses": ["192.0.2.9"], "conditions": {"ready": false, "serving": false, "terminating": true}},
        ],
    }));
    let slices = vec![(slice.metadata.object_name(), present(slice.into_entry("here")).into())];
    services::Contents { services: vec![service(plain), service(web)], slices }
}

fn policies() -> policy::Contents {
    let expressions = json!([
        {"key": "a", "operator": "NotIn", "values": ["1"]},
        {"key": "b", "operator": "Exists"},
        {"key": "c", "operator": "DoesNotExist"},
    ]);
    let guard = read::<PolicyObject>(json!({"metadata": {"name": "guard"}, "spec": {
        "podSelector": {"matchLabels": {"app": "web"}},
        "ingress": [
            {"from": [{"namespaceSelector": {"matchExpressions": expressions}}, {"podSelector": {}}]},
            {"from": [{"ipBlock": {"cidr": "192.0.2.0/24", "except": ["192.0.2.0/28"]}}]},
            {"ports": [{"port": "dns", "protocol": "UDP"}, {"port": 80, "endPort": 90}]},
            {"from": [{}]},
        ],
    }}));
    let mute = json!({"metadata": {"name": "mute"}, "spec": {"podSelector": {}, "policyTypes": ["Egress"]}});
    let plain = read::<PodObject>(json!({"metadata": {"name": "plain"}, "status": {"podIP": "10.244.2.2"}}));
    let agent = read::<PodObject>(json!({
        "metadata": {
            "name": "agent", "labels": {"app": "web"},
            "creationTimestamp": "2026-01-01T00:00:00Z", "deletionTimestamp": "2026-01-02T00:00:00Z",
        },
        "spec": {"nodeName": "here", "hostNetwork": true},
        "status": {"podIP": "192.0.2.11"},
    }));
    let named = read::<PodObject>(json!({
        "metadata": {"name": "named"},
        "spec": {"containers": [{"ports": [{"name": "dns", "protocol": "UDP", "containerPort": 5353}]}]},
        "status": {"podIP": "10.244.2.2"},
    }));
    policy::Contents {
        policies: vec![guard, read::<PolicyObject>(mute)],
        rivals: vec![named.name.clone(), plain.name.clone()],
        pods: vec![plain, agent, named],
        namespaces: vec![("default".into(), read::<NamespaceObject>(json!({"metadata": {"labels": {"b": "\"\n"}}})))],
    }
}

fn state() -> State {
    let node: NodeObject = parse(json!({
        "metadata": {"labels": {"topology.kubernetes.io/zone": "east"}, "deletionTimestamp": "2026-01-02T00:00:00Z"},
        "spec": {"podCIDR": "10.244.1.0/24"},
        "status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.11"}]},
    }));
    let (node, network_policy) = (Some(node.into_node()), Some(policies()));
    State { origin: origin(), changed: 1_800_000_000, node, services: services(), network_policy }
}

fn bytes(state: &State) -> Vec<u8> {
    let mut output = Cursor::new(Vec::new());
    format::write(state, &mut output).unwrap();
    output.into_inner()
}

fn names_in(directory: &Path) -> Vec<String> {
    fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn version_1_is_read_as_it_was_meant() {
    assert_eq!(format::read(VERSION_1).unwrap(), state());
}

/// A release must be able to read what the next one writes, for a rollback.
#[test]
fn version_1_is_what_is_written() {
    assert_eq!(String::from_utf8(bytes(&state())).unwrap(), str::from_utf8(VERSION_1).unwrap());
}

/// An earlier release ignores the field, and reads the rest as it always did.
#[test]
fn the_proxy_protocol_is_one_more_field() {
    let plain = services().services.remove(1).1;
    let mut with_header = (*plain).clone();
    with_header.policies.proxy_protocol = Some(crate::model::ProxyProtocol::V2);
    let mut expected = serde_json::to_value(plain).unwrap();
    expected["policies"]["proxyProtocol"] = json!("v2");
    assert_eq!(serde_json::to_value(&with_header).unwrap(), expected);
    expected["policies"]["fromALaterRelease"] = json!(true);
    assert_eq!(parse::<services::Service>(expected), with_header);
}

#[test]
fn every_truncation_and_every_flipped_bit_is_noticed() {
    let mut file = VERSION_1.to_vec();
    for index in 0..file.len() {
        assert!(format::read(&file[..index]).is_err(), "cut at {index}");
        for bit in 0..8 {
            file[index] ^= 1 << bit;
            assert!(format::read(&file[..]).is_err(), "bit {bit} of byte {index}");
            file[index] ^= 1 << bit;
        }
    }
}

proptest! {
    /// The checksum is right here, so the damage reaches the parser and the tables.
    #[test]
    fn nothing_in_a_file_causes_a_panic(at: prop::sample::Index, length in 0..4_usize, text in r#"[0-9a-z"{}\[\],:.-]{0,4}"#) {
        let mut body = VERSION_1.splitn(2, |byte| *byte == b'\n').nth(1).unwrap().to_vec();
        let start = at.index(body.len() - length);
        body.splice(start..start + length, text.bytes());
        let header = format!("{}\n", json!({"version": 1, "crc32": crc32fast::hash(&body)}));
        if let Ok(state) = format::read(&[header.as_bytes(), &body].concat()[..]) {
            let mut table = services::Table::default();
            table.fill(state.services);
            prop_assert!(table.take_changes().is_some());
            let mut table = policy::Table::new(policy::MissingNamespaces::AreStillToCome);
            table.fill(state.network_policy.unwrap_or_default());
            table.take_changes();
        }
    }
}

#[test]
fn a_later_version_is_named_whatever_follows() {
    assert!(matches!(format::read(&b"{\"version\":2}\n\xff"[..]), Err(Unusable::UnknownVersion(2))));
}

#[test]
fn a_state_is_served_only_where_it_is_from() {
    let admit = |change: fn(&mut Origin)| {
        let mut ours = origin();
        change(&mut ours);
        state().admit(&ours, Enforce)
    };
    assert!(admit(|ours| ours.server.authorities = vec![2, 1]).is_ok());
    assert!(matches!(admit(|ours| ours.server.authorities = vec![2]), Err(Unusable::OtherAuthority)));
    assert!(matches!(admit(|ours| ours.server.authorities.clear()), Err(Unusable::OtherAuthority)));
    assert!(matches!(admit(|ours| ours.server.address += "/other"), Err(Unusable::OtherServer(_))));
    assert!(matches!(admit(|ours| ours.node_name = "there".into()), Err(Unusable::OtherNode(_))));
    assert!(matches!(admit(|ours| ours.beside_kube_proxy = true), Err(Unusable::OtherMode)));
}

#[test]
fn unknown_policies_do_not_pass_for_none() {
    let admit = |network_policy, mode| State { network_policy, ..state() }.admit(&origin(), mode);
    assert!(matches!(admit(None, Enforce), Err(Unusable::NoPolicies)));
    assert!(admit(Some(policy::Contents::default()), Enforce).is_ok());
    assert!(admit(None, Audit).is_ok());
    assert_eq!(admit(Some(policies()), Off).unwrap().network_policy, None);
}

#[test]
fn whatever_is_in_the_place_of_the_file_is_refused_and_then_replaced() {
    let directory = tempfile::tempdir().unwrap();
    let (directory, file) = (directory.path(), path(directory.path()));
    let obstacles: [(fn(&Path), _); 4] = [
        (|file| fs::create_dir(file).unwrap(), "not a regular file"),
        (|file| rustix::fs::mkfifoat(rustix::fs::CWD, file, 0o600.into()).unwrap(), "not a regular file"),
        (|file| symlink("elsewhere", file).unwrap(), "not a regular file"),
        (|file| File::create(file).unwrap().set_len(1 << 33).unwrap(), "larger than 256 MiB"),
    ];
    for (make, words) in obstacles {
        assert!(load(directory, &origin(), Enforce).unwrap().is_none());
        make(&file);
        make(&file.with_extension("new"));
        let error = load(directory, &origin(), Enforce).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");

        store(directory, &state()).unwrap();
        assert_eq!(load(directory, &origin(), Enforce).unwrap(), Some(state()));
        assert_eq!(names_in(directory), ["saved-state.json"]);
        assert_eq!(fs::metadata(&file).unwrap().mode() & 0o777, 0o600);
        remove(directory);
    }
}
