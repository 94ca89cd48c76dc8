use super::*;
use crate::model::{Address, Endpoint, ObjectName, Policies, PortKey};

#[derive(Clone, Copy, PartialEq)]
enum Pod {
    OnThisNode,
    OnAnotherNode,
    None,
}

fn nets(texts: &[&str]) -> Vec<IpNet> {
    texts.iter().map(|text| text.parse().unwrap()).collect()
}

/// A port of a Service of the type LoadBalancer.
fn service_port(policies: Policies, source_ranges: &[&str], pod: Pod) -> ServicePort {
    let frontend = |kind, address: &str| Frontend { kind, address: address.parse().unwrap() };
    let endpoint = Endpoint::ready_at(([10, 244, 0, 5], 8080).into(), pod == Pod::OnThisNode);
    let service = ObjectName::new("shop", "web");
    ServicePort {
        frontends: vec![
            frontend(FrontendKind::ClusterIp, "10.96.0.10:80"),
            frontend(FrontendKind::LoadBalancerIp, "198.51.100.1:80"),
            frontend(FrontendKind::NodePort, "0.0.0.0:30080"),
        ],
        source_ranges: if source_ranges.is_empty() { None } else { Some(nets(source_ranges).into()) },
        policies,
        endpoints: if pod == Pod::None { Vec::new() } else { vec![endpoint] },
        ..ServicePort::bare(PortKey { service, name: "".into(), protocol: Protocol::Tcp, family: Family::V4 })
    }
}

fn host() -> Host {
    let address = |ip: &str| {
        let ip: IpAddr = ip.parse().unwrap();
        Address { ip, subnet: ip.into(), interface: 2, routable: true }
    };
    Host {
        addresses: vec![address("192.0.2.1"), address("203.0.113.1"), address("fd00::1")],
        node_port_nets: nets(&["192.0.2.1/32", "fd00::1/128"]),
        pod_cidrs: nets(&["10.0.0.0/8"]),
        ..Host::default()
    }
}

/// Each listener's role, with whom it lets in.
fn accept_policies(service_port: &ServicePort, mode: ListenMode) -> Vec<String> {
    let describe = |plan: &ListenerPlan| match &plan.admission.accept_policy {
        AcceptPolicy::Only(nets) => format!("{:?} {nets:?}", plan.role),
        accept_policy => format!("{:?} {accept_policy:?}", plan.role),
    };
    ListenerPlan::all_for(service_port, mode, &host()).iter().map(describe).collect()
}

#[test]
fn frontends_that_are_served_alike_share_a_proxy_port() {
    let plain = service_port(Policies::default(), &[], Pod::OnAnotherNode);
    assert_eq!(accept_policies(&plain, ListenMode::ProxyPort), ["Main Open"]);
}

#[test]
fn policies_give_each_kind_of_client_its_accept_policy() {
    let ranged = "Restricted [10.1.0.0/16]";
    for (pod, expected) in [
        (
            Pod::OnThisNode,
            ["Main Open", ranged, "RestrictedOutside [10.1.0.0/16]", "NonClusterIp Open", "Outside Open"],
        ),
        (Pod::OnAnotherNode, ["Main []", ranged, "RestrictedOutside []", "NonClusterIp Open", "Outside []"]),
        (
            Pod::None,
            ["Main Refuse", "Restricted Refuse", "RestrictedOutside Refuse", "NonClusterIp Refuse", "Outside Refuse"],
        ),
    ] {
        let strict = Policies { internal: Local, external: Local, ..Policies::default() };
        assert_eq!(accept_policies(&service_port(strict, &["10.1.0.0/16"], pod), ListenMode::ProxyPort), expected);
    }
}

#[test]
fn listeners_on_frontends_tell_clients_apart_by_source() {
    let policies = Policies { external: Local, ..Policies::default() };
    let service_port = service_port(policies, &["10.1.0.0/16", "172.16.0.0/12"], Pod::OnAnotherNode);
    assert_eq!(
        accept_policies(&service_port, ListenMode::Frontend(AddressSupport::Ports)),
        [
            "Bound(10.96.0.10:80) Open",
            "Bound(198.51.100.1:80) [10.1.0.0/16]",
            "Bound(192.0.2.1:30080) [10.0.0.0/8, 127.0.0.0/8, 192.0.2.1/32, 203.0.113.1/32]",
        ]
    );
}

#[test]
fn without_endpoints_a_route_refuses_for_a_foreign_address_and_a_closed_port_for_our_own() {
    let service_port = service_port(Policies::default(), &["10.1.0.0/16"], Pod::None);
    let mode = ListenMode::Frontend(AddressSupport::Ports);
    assert_eq!(
        accept_policies(&service_port, mode),
        ["Bound(10.96.0.10:80) Open", "Bound(198.51.100.1:80) [10.1.0.0/16]", "Bound(192.0.2.1:30080) Refuse"]
    );
    let plans = ListenerPlan::all_for(&service_port, mode, &host());
    let means: Vec<_> = plans.iter().map(|plan| (plan.route_refuses, plan.needs_socket())).collect();
    assert_eq!(means, [(true, true), (true, true), (false, false)]);
}
