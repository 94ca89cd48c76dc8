use serde_json::json;

use super::*;
use crate::model::{Address, Host, Node, NodePortAddresses, ObjectName};
use crate::services::{Entry, HostRules};

fn addresses(port: &ServicePort) -> Vec<String> {
    port.frontends.iter().map(|frontend| frontend.address.to_string()).collect()
}

fn balanced(spec: Value) -> Event {
    let base = json!({"ports": [{"port": 80, "nodePort": 30080}]});
    let status = json!({"loadBalancer": {"ingress": [{"ip": "198.51.100.1"}]}});
    service("web", json!({"spec": merged(base, spec), "status": status}))
}

#[test]
fn each_family_has_its_own_frontends() {
    let ingress =
        json!([{"ip": "198.51.100.1"}, {"ip": "198.51.100.2", "ipMode": "Proxy"}, {"hostname": "lb.example"}]);
    let spec = json!({
        "clusterIPs": ["10.96.0.10", "fd96::a"],
        "externalIPs": ["fd00::1", "198.051.100.3", "198.51.100.1"],
        "ports": [{"port": 80, "nodePort": 30080}],
    });
    let event = service("web", json!({"spec": spec, "status": {"loadBalancer": {"ingress": ingress}}}));
    let ports = changes(&mut empty_table(), [event]).ports;
    assert_eq!(addresses(&ports[0]), ["10.96.0.10:80", "198.51.100.1:80", "198.51.100.3:80", "0.0.0.0:30080"]);
    assert_eq!(addresses(&ports[1]), ["[fd96::a]:80", "[fd00::1]:80", "[::]:30080"]);
}

#[test]
fn services_that_are_not_ours_have_no_ports() {
    for more in [
        json!({"spec": {"clusterIP": "None"}}),
        json!({"spec": {"type": "ExternalName", "clusterIP": ""}}),
        json!({"metadata": {"labels": {"service.kubernetes.io/service-proxy-name": ""}}}),
    ] {
        let changes = changes(&mut empty_table(), [service("web", more)]);
        assert!(changes.ports.is_empty() && changes.notices.is_empty());
    }
}

#[test]
fn the_older_service_has_a_contested_address_until_it_goes() {
    let rival = |name, n, year| {
        let spec = json!({"clusterIP": format!("10.96.0.{n}"), "externalIPs": ["198.51.100.1", "10.96.0.2"]});
        service(name, json!({"metadata": {"creationTimestamp": format!("{year}-01-01T00:00:00Z")}, "spec": spec}))
    };
    let mut table = empty_table();
    let first = changes(&mut table, [rival("a", 2, 2025), rival("b", 3, 2020)]);
    assert_eq!(addresses(&first.ports[0]), ["10.96.0.2:80"], "a cluster IP can't be taken");
    assert_eq!(addresses(&first.ports[1]), ["10.96.0.3:80", "198.51.100.1:80"]);
    assert_eq!(first.notices.len(), 2);
    let second = changes(&mut table, [Event::Service(ObjectName::new("default", "b"), Entry::Absent)]);
    assert_eq!(addresses(&second.ports[0]), ["10.96.0.2:80", "198.51.100.1:80"]);
}

#[test]
fn source_ranges() {
    for (ranges, expected) in [
        (json!([]), "None"),
        (json!([" 203.0.113.9/24 "]), "Some([203.0.113.0/24])"),
        (json!(["203.000.113.0/024"]), "Some([203.0.113.0/24])"),
        (json!(["fd00::/8"]), "None"),
        (json!(["203.0.113.0/24", "0.0.0.0/0"]), "None"),
        (json!(["192.0.2.0/24"]), "Some([192.0.2.0/24, 198.51.100.1/32])"),
        (json!(["office"]), "Some([])"),
    ] {
        let port = only_port([balanced(json!({"loadBalancerSourceRanges": ranges}))]);
        assert_eq!(format!("{:?}", port.source_ranges), expected, "{ranges}");
    }
}

fn listed(primary: bool, cidrs: &[&str]) -> NodePortAddresses {
    NodePortAddresses::Listed { primary, cidrs: cidrs.iter().map(|cidr| cidr.parse().unwrap()).collect() }
}

fn host(node_port_addresses: NodePortAddresses, localhost_node_ports: bool) -> Host {
    let addresses = ["127.0.0.1", "::1", "192.0.2.1", "203.0.113.1", "fd00::1"].map(|ip| Address {
        ip: ip.parse().unwrap(),
        subnet: ip.parse::<std::net::IpAddr>().unwrap().into(),
        interface: 1,
        routable: true,
    });
    let cluster_cidrs = vec!["10.0.0.0/8".parse().unwrap()];
    let rules = HostRules { node_port_addresses, localhost_node_ports, cluster_cidrs, ..HostRules::default() };
    rules.resolve(&Node { ips: vec![addresses[2].ip], ..Node::default() }, &addresses)
}

#[test]
fn node_port_addresses() {
    let cidrs = |cidr: &str| listed(false, &[cidr]);
    for (setting, localhost, expected) in [
        (NodePortAddresses::All, true, "[127.0.0.0/8, 192.0.2.1/32, 203.0.113.1/32, ::1/128, fd00::1/128]"),
        (NodePortAddresses::All, false, "[192.0.2.1/32, 203.0.113.1/32, fd00::1/128]"),
        (listed(true, &[]), true, "[192.0.2.1/32]"),
        (listed(true, &["127.0.0.0/8", "::1/128"]), true, "[127.0.0.0/8, 192.0.2.1/32, ::1/128]"),
        (listed(true, &["203.0.113.0/24"]), true, "[192.0.2.1/32, 203.0.113.1/32]"),
        (cidrs("203.0.113.0/24"), false, "[203.0.113.1/32, fd00::1/128]"),
        (cidrs("127.0.0.1/32"), true, "[127.0.0.1/32, ::1/128, fd00::1/128]"),
    ] {
        assert_eq!(format!("{:?}", host(setting, localhost).node_port_nets), expected);
    }
}

#[test]
fn a_service_with_too_many_frontends_is_refused_and_its_last_version_stays() {
    let sized = |ports: u16, ips: u8| {
        let ports: Vec<_> = (1..=ports).map(|port| json!({"name": format!("p{port}"), "port": port})).collect();
        let ips: Vec<_> = (1..ips).map(|n| format!("203.0.113.{n}")).collect();
        service("web", json!({"spec": {"ports": ports, "externalIPs": ips}}))
    };
    let mut table = empty_table();
    assert_eq!(changes(&mut table, [sized(1024, 128)]).ports.len(), 1024);
    let refused = changes(&mut table, [sized(1024, 129)]);
    assert!(refused.ports.is_empty() && refused.removed.is_empty());
    assert!(refused.notices[0].to_string().contains("1024 ports on 129 addresses"), "{:?}", refused.notices);
}
