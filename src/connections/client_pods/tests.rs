use super::*;
use crate::model::{Address, Family, PortKey, Protocol};

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// A port of a Service in the namespace `shop`. Its endpoints are on this node if they are in 10.244.1.0/24 or on .11.
fn port(service: &str, endpoints: &[(&str, &str)]) -> ServicePort {
    let service = ObjectName::new("shop", service);
    let key = PortKey { service, name: "".into(), protocol: Protocol::Tcp, family: Family::V4 };
    let endpoints = endpoints.iter().map(|(address, pod)| Endpoint {
        pod: Some((*pod).into()),
        ..Endpoint::ready_at((ip(address), 80).into(), address.starts_with("10.244.1.") || address.ends_with(".11"))
    });
    let mut endpoints: Vec<_> = endpoints.collect();
    endpoints.sort_by_key(|endpoint| endpoint.address);
    ServicePort { endpoints, ..ServicePort::bare(key) }
}

fn pods(scope: Scope) -> ClientPods {
    let pods = ClientPods::new(scope);
    let own = Address { ip: ip("10.244.0.11"), subnet: "10.244.0.0/24".parse().unwrap(), interface: 2, routable: true };
    pods.set_host(Arc::new(Host {
        node_ips: vec![own.ip],
        addresses: vec![own],
        cluster_cidrs: vec!["10.244.0.0/16".parse().unwrap()],
        ..Host::default()
    }));
    pods
}

fn name(pods: &ClientPods, address: &str, started: Millis) -> String {
    pods.pod_at(ip(address), started).map_or("-".into(), |pod| pod.to_string())
}

#[test]
fn a_connection_keeps_the_name_that_its_address_had_when_it_began() {
    let pods = pods(Scope::ThisNode);
    let [first, second] = ["a", "other/b"].map(|pod| port("web", &[("10.244.1.2", pod)]));
    pods.follow_port(None, Some(&first), 5_000);
    pods.begin_history();
    pods.follow_port(Some(&first), None, 10_000);
    pods.follow_port(None, Some(&second), 20_000);
    pods.follow_port(Some(&second), Some(&first), 30_000);
    let names = [1, 9_999, 10_000, 16_999, 17_000, 29_999, 30_000].map(|started| name(&pods, "10.244.1.2", started));
    assert_eq!(names, ["shop/a", "shop/a", "-", "-", "other/b", "other/b", "shop/a"]);
    assert_eq!(pods.addresses_of(&|pod| &*pod.name == "b"), [ip("10.244.1.2")]);
}

#[test]
fn a_pod_is_named_while_any_service_lists_it_and_none_lists_another() {
    let pods = pods(Scope::ThisNode);
    pods.begin_history();
    let [web, api, stale] =
        [("web", "a"), ("api", "a"), ("old", "b")].map(|(name, pod)| port(name, &[("10.244.1.2", pod)]));
    pods.follow_port(None, Some(&web), 10_000);
    pods.follow_port(None, Some(&api), 20_000);
    pods.follow_port(Some(&api), Some(&api), 25_000);
    pods.follow_port(Some(&web), None, 30_000);
    pods.follow_port(None, Some(&stale), 40_000);
    pods.follow_port(Some(&api), None, 50_000);
    let names = [1, 10_000, 30_000, 40_000, 50_000].map(|started| name(&pods, "10.244.1.2", started));
    assert_eq!(names, ["-", "shop/a", "shop/a", "-", "shop/b"]);
}

#[test]
fn an_address_that_may_be_a_nodes_has_no_name() {
    let addresses = ["10.244.1.2", "10.244.2.2", "10.244.0.11", "10.244.0.12", "192.0.2.12"];
    for (scope, of_other_node) in [(Scope::ThisNode, "-"), (Scope::Cluster, "shop/a")] {
        let pods = pods(scope);
        pods.follow_port(None, Some(&port("web", &addresses.map(|address| (address, "a")))), 1);
        assert_eq!(addresses.map(|address| name(&pods, address, 1)), ["shop/a", of_other_node, "-", "-", "-"]);
    }
}

#[test]
fn what_is_forgotten_gets_no_name_and_takes_no_memory() {
    let pods = pods(Scope::Cluster);
    pods.begin_history();
    let mut old = port("web", &[]);
    for round in 1..3 * MAX_VACANT as u64 {
        let (passing, pod) = (format!("10.244.{}.{}", 2 + round / 250, round % 250), round.to_string());
        let new = port("web", &[("10.244.1.2", &pod), (&passing, &pod)]);
        pods.follow_port(Some(&old), Some(&new), round * 100);
        old = new;
        for began in round.saturating_sub(40).max(1)..=round {
            let found = name(&pods, "10.244.1.2", began * 100);
            assert!(found == format!("shop/{began}") || (found == "-" && began + 3 < round), "{found} for {began}");
        }
    }
    assert!(pods.table().addresses.len() <= MAX_VACANT + 2);
}
