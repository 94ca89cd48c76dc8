use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::endpoint_series::MAX_ENDPOINTS;
use super::port::RegisteredPort;
use super::zeros::{MAX_PORTS_WITH_ALL, MAX_PORTS_WITH_ERRORS};
use super::*;
use crate::balance::Balancer;
use crate::model::{Endpoint, Family, ObjectName, Policies, PortKey, Protocol, ServicePort, TrafficPolicy};

const EVERYTHING: Features =
    Features { endpoint_metrics: true, network_policy: true, preserve_client_ip: true, beside_kube_proxy: true };

/// A port with a Local internal policy, whose endpoints are on another node.
fn port_of(name: &str, protocol: Protocol, family: Family, endpoints: u16) -> RegisteredPort {
    let endpoint =
        |port| Endpoint { pod: Some(name.into()), ..Endpoint::ready_at((family.loopback(), port).into(), false) };
    let service_port = ServicePort {
        policies: Policies { internal: TrafficPolicy::Local, ..Policies::default() },
        endpoints: (1..=endpoints).map(endpoint).collect(),
        ..ServicePort::bare(PortKey { service: ObjectName::new("shop", name), name: "".into(), protocol, family })
    };
    let balancer = Arc::new(Balancer::default());
    balancer.update(&service_port.endpoints, service_port.policies, 1);
    RegisteredPort { service_port: Arc::new(service_port), stats: Arc::new(PortStats::new(protocol, balancer)) }
}

fn port(family: Family) -> RegisteredPort {
    port_of("a\"}\n\\", Protocol::Tcp, family, 1)
}

fn scrape(ports: &[RegisteredPort], features: Features) -> String {
    let registry = Registry::new(features);
    for port in ports {
        registry.insert(port.service_port.clone(), port.stats.clone());
    }
    registry.render()
}

fn count(text: &str, words: &[&str]) -> usize {
    text.lines().filter(|line| !line.starts_with('#') && words.iter().all(|word| line.contains(word))).count()
}

#[test]
fn families_add_up_and_names_stay_text() {
    let both = Family::ALL.map(port);
    for RegisteredPort { stats, .. } in &both {
        stats.count(Counter::Connections);
        stats.count(Counter::DialRefused);
        stats.connected_after(1_000);
    }
    let text = scrape(&both, EVERYTHING);
    let labels = r#"namespace="shop",service="a\"}\n\\",port="80",protocol="TCP""#;
    for line in [
        format!("kube_splice_connections_total{{{labels}}} 2"),
        format!("kube_splice_ready_endpoints{{{labels}}} 1"),
        format!("kube_splice_dial_errors_total{{{labels},reason=\"refused\"}} 2"),
        format!("kube_splice_dial_errors_total{{{labels},reason=\"timeout\"}} 0"),
        format!("kube_splice_connect_duration_seconds_bucket{{{labels},le=\"0.00025\"}} 0"),
        format!("kube_splice_connect_duration_seconds_bucket{{{labels},le=\"0.001\"}} 2"),
        format!(r#"kube_splice_endpoint_ejected{{{labels},endpoint="[::1]:1",endpoint_pod="a\"}}\n\\"}} 0"#),
    ] {
        assert!(text.lines().any(|found| found == line), "{line} is not in {text}");
    }
}

#[test]
fn no_event_gives_birth_to_a_series() {
    for protocol in Protocol::ALL {
        let mut port = port_of("web", protocol, Family::V4, 1);
        Arc::make_mut(&mut port.service_port).port = 53;
        let series = || count(&scrape(std::slice::from_ref(&port), EVERYTHING), &["service=\"web\""]);
        let before = series();
        for counter in Counter::ALL {
            port.stats.count(*counter);
        }
        for reason in CloseReason::ALL.into_iter().filter(|reason| reason.applies_to(protocol)) {
            port.stats.add_closes(reason, 1);
        }
        port.stats.connected_after(1);
        assert_eq!(series(), before, "{protocol}");
    }
}

#[test]
fn zeros_are_bounded_and_a_port_gets_them_with_its_first_client() {
    let name = |number| format!("web-{number:04}");
    let ports = Vec::from_iter((0..1_200).map(|number| port_of(&name(number), Protocol::Tcp, Family::V4, 1)));
    let series_of = |text: &str, number| count(text, &[&name(number)]);
    let text = scrape(&ports, Features::default());
    assert_eq!([0, MAX_PORTS_WITH_ALL, MAX_PORTS_WITH_ERRORS].map(|number| series_of(&text, number)), [40, 16, 7]);

    ports[1_199].stats.count(Counter::Connections);
    let after = scrape(&ports, Features::default());
    assert_eq!(series_of(&after, 1_199), 40);
    assert_eq!(count(&after, &["service="]), count(&text, &["service="]));
    assert!(after.contains("\nkube_splice_lazy_service_ports 200\n"));

    for port in &ports {
        port.stats.count(Counter::DialTimeout);
    }
    assert_eq!(count(&scrape(&ports, Features::default()), &["service=", "reason=\"timeout\"} 1"]), 1_200);
}

#[test]
fn endpoint_series_are_bounded_and_those_with_errors_come_first() {
    let port = port_of("web", Protocol::Tcp, Family::V4, 2_500);
    let backends = port.stats.balancer.backends();
    let ports = [port];
    assert_eq!(count(&scrape(&ports, Features::default()), &["endpoint="]), 0);
    for backend in &backends[300..] {
        backend.connections.fetch_add(1, Relaxed);
    }
    backends[2_499].errors.fetch_add(1, Relaxed);
    let text = scrape(&ports, EVERYTHING);
    assert_eq!(count(&text, &["endpoint="]), 5 * MAX_ENDPOINTS);
    assert_eq!([":300\"", ":301\"", ":2499\"", ":2500\""].map(|port| count(&text, &[port])), [0, 5, 0, 5]);
    assert!(text.contains("\nkube_splice_omitted_endpoints 500\n"));
}

#[test]
fn ports_without_local_endpoints_are_counted_and_a_served_family_has_zeros() {
    let samples = |ports: &[RegisteredPort]| {
        let mut text = String::new();
        render::no_local_endpoints(ports, &[Family::V4].into(), &mut text);
        text.lines().filter_map(|line| Some(line.split_once('{')?.1.to_owned())).collect::<Vec<_>>()
    };
    let external = r#"traffic_policy="external",ip_family="IPv4"} 0"#;
    assert_eq!(samples(&[]), [r#"traffic_policy="internal",ip_family="IPv4"} 0"#, external]);
    assert_eq!(samples(&[port(Family::V4)]), [r#"traffic_policy="internal",ip_family="IPv4"} 1"#, external]);
}
