use super::*;
use crate::model::ProxyProtocol::{V1, V2};
use crate::model::{Protocol, Serve};
use crate::services::Notice;

const PROXY_PROTOCOL: &str = "kube-splice/proxy-protocol";

/// A Service with a TCP port and a UDP port.
fn annotated(annotations: Value) -> Value {
    let ports = json!([{"name": "tcp", "port": 80}, {"name": "udp", "port": 80, "protocol": "UDP"}]);
    json!({"metadata": {"annotations": annotations}, "spec": {"ports": ports}})
}

fn table_beside() -> Table {
    let mut table = Table::beside_kube_proxy();
    changes(&mut table, [Event::Services(vec![]), Event::Slices(vec![])]);
    table
}

fn notices(changes: Changes) -> Vec<Notice> {
    changes.notices.into_iter().map(|notice| notice.notice).collect()
}

#[test]
fn only_a_known_version_gives_a_header_and_only_to_tcp() {
    for (value, version) in [
        (json!("v1"), Some(V1)),
        (json!(" v2\n"), Some(V2)),
        (json!("v3"), None),
        (json!("true"), None),
        (json!(""), None),
        (json!(null), None),
    ] {
        let changes = changes(&mut empty_table(), [service("web", annotated(json!({PROXY_PROTOCOL: value})))]);
        let found = Vec::from_iter(changes.ports.iter().map(|port| (port.key.protocol, port.policies.proxy_protocol)));
        assert_eq!(found, [(Protocol::Tcp, version), (Protocol::Udp, None)], "{value}");
        let notice = version.is_none().then(|| Notice::UnknownProxyProtocol(value.as_str().unwrap_or_default().into()));
        assert_eq!(notices(changes), Vec::from_iter(notice));
    }
}

#[test]
fn beside_kube_proxy_a_port_with_a_header_is_never_shared() {
    for (serve, expected, notice) in [
        (json!(null), [Serve::Always, Serve::OnFailure], None),
        (json!("always"), [Serve::Always; 2], None),
        (json!("on-failure"), [Serve::Always, Serve::OnFailure], Some(Notice::ProxyProtocolOnFailure)),
        (json!("never"), [Serve::Never; 2], Some(Notice::ProxyProtocolNeverServed)),
    ] {
        let web = || service("web", annotated(json!({PROXY_PROTOCOL: "v2", "kube-splice/serve": serve})));
        let beside = changes(&mut table_beside(), [web()]);
        assert_eq!(Vec::from_iter(beside.ports.iter().map(|port| port.policies.serve)), expected, "{serve}");
        assert_eq!(notices(beside), Vec::from_iter(notice));
        assert_eq!(notices(changes(&mut empty_table(), [web()])), [], "in kube-proxy's place, {serve} has no effect");
    }
}

#[test]
fn the_notices_about_annotations_are_listed_until_they_are_fixed() {
    let mut table = empty_table();
    let only_udp = json!({"spec": {"clusterIP": "10.96.0.11", "ports": [{"port": 53, "protocol": "UDP"}]}});
    let dns = merged(annotated(json!({PROXY_PROTOCOL: "v1"})), only_udp);
    let mistakes = annotated(json!({"kube-splice/balance": "best", "kube-splice/proxy-protocl": "v2"}));
    let others = json!({"metadata": {"labels": {"kube-splice/serve": "never"}}, "spec": {"externalIPs": ["nowhere"]}});
    let logged = changes(&mut table, [service("web", merged(mistakes, others)), service("dns", dns)]).notices;
    assert_eq!(logged.len(), 5, "{logged:?}");

    let listed = |table: &Table| {
        Vec::from_iter(table.annotation_notices().into_iter().map(|(name, notice)| format!("{name}: {notice}")))
    };
    let expected = [
        "default/dns: annotation kube-splice/proxy-protocol has no effect, as only TCP ports send the header: remove it",
        "default/web: annotation kube-splice/balance: \"best\" is ignored: use round-robin, least-connections or random",
        "default/web: annotation \"kube-splice/proxy-protocl\" is unknown and ignored: correct or remove it; the \
         nearest known one is kube-splice/proxy-protocol",
        "default/web: label \"kube-splice/serve\" has no effect: write it under metadata.annotations, as \
         kube-splice/serve",
    ];
    assert_eq!(listed(&table), expected);
    changes(&mut table, [service("web", json!({}))]);
    assert_eq!(listed(&table), expected[..1]);
}
