//! The Local traffic policies, and the health check that goes with the external one.

use serde_json::json;

use crate::harness::{Cluster, Host, Mode, Service, Target, each_mode, eventually, ip};

each_mode!(
    the_internal_policy_binds_only_the_cluster_ip,
    the_external_policy_binds_only_outsiders,
    without_a_local_endpoint_outsiders_are_dropped_and_without_any_refused,
    source_ranges_hold_beside_the_external_policy,
    dropped_clients_are_counted_with_their_reason,
    pods_are_known_by_the_nodes_cidr,
    pods_are_known_by_their_bridge,
    pods_are_known_by_the_prefix_of_their_interface,
    without_a_cidr_no_client_is_a_pod,
    the_health_check_counts_local_ready_endpoints,
);

/// A Service with `externalTrafficPolicy: Local`, and its targets on `node` for outsiders.
fn local_balancer(c: &Cluster, node: &Host) -> (Service, Vec<Target>) {
    let ips = c.external_ips(1);
    let web = c.service("web").load_balancer(&ips).external_local();
    let targets = [web.at(&ips), web.node_ports(&node.ips())].concat();
    (web, targets)
}

fn the_internal_policy_binds_only_the_cluster_ip(c: &Cluster) {
    let web = c.service("web").with_node_ports().spec(json!({"internalTrafficPolicy": "Local"}));
    web.to(&[&c.red, &c.blue]).apply();
    let proxy = c.start();
    c.pod.assert_reaches(web.cluster_ips(), &[&c.red]);
    c.node.assert_reaches(web.cluster_ips(), &[&c.red]);
    c.pod.assert_reaches(web.node_ports(&c.node.ips()), &[&c.red, &c.blue]);

    web.endpoints(&[c.green.terminating(), c.blue.ready()]).apply();
    proxy.settle();
    c.pod.assert_reaches(web.cluster_ips(), &[&c.green]);

    web.to(&[&c.blue]).apply();
    proxy.settle();
    c.pod.assert_dropped(web.cluster_ips());
    c.outside.assert_reaches(web.node_ports(&c.node.ips()), &[&c.blue]);
}

fn the_external_policy_binds_only_outsiders(c: &Cluster) {
    let (web, targets) = local_balancer(c, &c.node);
    web.to(&[&c.red, &c.blue]).apply();
    let proxy = c.start();
    c.outside.assert_reaches(targets.clone(), &[&c.red]);
    for insider in [&c.pod, &c.node] {
        insider.assert_reaches([targets.clone(), web.cluster_ips()].concat(), &[&c.red, &c.blue]);
    }

    web.endpoints(&[c.green.terminating(), c.blue.ready()]).apply();
    proxy.settle();
    c.outside.assert_reaches(targets.clone(), &[&c.green]);

    web.to(&[&c.red, &c.blue]).spec(json!({"externalTrafficPolicy": "Cluster", "healthCheckNodePort": null})).apply();
    proxy.settle();
    c.outside.assert_reaches(targets, &[&c.red, &c.blue]);
    c.assert_refused(&c.outside, [Target::tcp(c.node.ip, web.health_port())]);
}

fn without_a_local_endpoint_outsiders_are_dropped_and_without_any_refused(c: &Cluster) {
    let (web, targets) = local_balancer(c, &c.node);
    web.to(&[&c.blue]).apply();
    let control = c.service("control").with_node_ports().to(&[&c.blue]).apply();
    let proxy = c.start();
    c.outside.assert_dropped(targets.clone());
    c.outside.assert_reaches(control.node_ports(&c.node.ips()), &[&c.blue]);
    c.pod.assert_reaches(targets.clone(), &[&c.blue]);
    c.node.assert_reaches(targets.clone(), &[&c.blue]);

    web.to(&[]).apply();
    proxy.settle();
    c.assert_refused(&c.outside, targets.clone());
    c.assert_refused(&c.pod, targets);
}

fn source_ranges_hold_beside_the_external_policy(c: &Cluster) {
    c.outside.configure("address add 192.0.2.200/24 dev eth0");
    let (web, targets) = local_balancer(c, &c.node);
    let ranges = json!({"loadBalancerSourceRanges": ["192.0.2.200/32", format!("{}/32", c.pod.ip)]});
    web.spec(ranges).to(&[&c.red, &c.blue]).apply();
    let _proxy = c.start();
    let guarded = &targets[..2];
    c.outside.sending_from(ip("192.0.2.200")).assert_reaches(guarded.to_vec(), &[&c.red]);
    c.pod.assert_reaches(guarded.to_vec(), &[&c.red, &c.blue]);
    c.outside.sending_from(c.outside.ip).assert_dropped(guarded.to_vec());
    c.green.assert_dropped(guarded.to_vec());
    c.outside.sending_from(c.outside.ip).assert_reaches(web.node_ports(&[c.node.ip]), &[&c.red]);
    c.green.assert_reaches(web.ipv4(), &[&c.red, &c.blue]);
}

fn dropped_clients_are_counted_with_their_reason(c: &Cluster) {
    let ranges = json!({"loadBalancerSourceRanges": ["198.51.100.0/24"]});
    let [guarded_ip, _] = c.external_ips(2);
    let guarded = c.service("guarded").load_balancer(&[guarded_ip]).spec(ranges).to(&[&c.red]).apply();
    let (web, targets) = local_balancer(c, &c.node);
    web.to(&[&c.blue]).apply();
    let proxy = c.start();
    c.outside.assert_reaches(guarded.node_ports(&c.node.ips()), &[&c.red]);
    c.outside.assert_dropped([guarded.at(&[guarded_ip]), targets].concat());
    for name in ["kube_splice_refused_connections_total", "kube_splice_dropped_datagrams_total"] {
        let count = |labels: &str| proxy.metric(&format!("{name} {labels}"));
        eventually("both are counted", || {
            count("service=guarded reason=not_allowed") >= 1 && count("service=web reason=no_endpoints") >= 4
        });
        assert_eq!(count("service=guarded reason=no_endpoints") + count("service=web reason=not_allowed"), 0);
    }
}

fn pods_are_known_by_the_nodes_cidr(c: &Cluster) {
    let (web, _) = local_balancer(c, &c.node);
    web.to(&[&c.red, &c.blue]).apply();
    let _proxy = c.proxy().flag("--detect-local-mode=NodeCIDR").start();
    c.pod.assert_reaches(web.node_ports(&c.node.ips()), &[&c.red, &c.blue]);
    c.peer_pod.assert_reaches(web.node_ports(&c.node.ips()), &[&c.red]);
}

/// Checks detection by interface with no CIDR to go by, in which case `direct` takes pods for outsiders and says so.
fn assert_known_by_interface(c: &Cluster, node: &Host, pod: &Host, remote: &Host, flags: [&str; 2]) {
    c.patch_node(node, json!({"spec": {"podCIDRs": null}}));
    let (web, _) = local_balancer(c, node);
    web.to(&[remote]).apply();
    let control = c.service("control").with_node_ports().to(&[remote]).apply();
    let proxy = c.proxy_on(node).without("--cluster-cidr").flag(flags[0]).flag(flags[1]).start();
    for client in [pod, &c.outside] {
        client.assert_reaches(control.node_ports(&node.ips()), &[remote]);
    }
    let targets = web.node_ports(&node.ips());
    if c.mode == Mode::Direct {
        pod.assert_dropped(targets.clone());
        proxy.await_log(&["direct", "interface"]);
    } else {
        pod.assert_reaches(targets.clone(), &[remote]);
    }
    c.outside.assert_dropped(targets);
}

fn pods_are_known_by_their_bridge(c: &Cluster) {
    let flags = ["--detect-local-mode=BridgeInterface", "--pod-bridge-interface=cni0"];
    assert_known_by_interface(c, &c.node, &c.pod, &c.blue, flags);
}

fn pods_are_known_by_the_prefix_of_their_interface(c: &Cluster) {
    let flags = ["--detect-local-mode=InterfaceNamePrefix", "--pod-interface-name-prefix=veth-"];
    assert_known_by_interface(c, &c.peer, &c.peer_pod, &c.red, flags);
}

fn without_a_cidr_no_client_is_a_pod(c: &Cluster) {
    let (web, _) = local_balancer(c, &c.node);
    web.to(&[&c.blue]).apply();
    let _proxy = c.proxy().flag("--cluster-cidr=10.244.0.0/16").start();
    c.pod.assert_reaches(web.node_ports(&[c.node.ip]), &[&c.blue]);
    c.pod.assert_dropped(web.node_ports(&[c.node.ip6]));
    c.pod.assert_reaches(web.at(&[web.ip6]), &[&c.blue]);
    c.node.assert_reaches(web.node_ports(&[c.node.ip6]), &[&c.blue]);
}

fn the_health_check_counts_local_ready_endpoints(c: &Cluster) {
    let (web, _) = local_balancer(c, &c.node);
    let web = web.ipv4_only().load_balancer(&[]);
    web.to(&[&c.red, &c.green, &c.blue]).apply();
    let proxy = c.start();
    let check = |status: u16, count: usize| {
        let response = c.outside.get(c.node.ip, web.health_port(), "/any/path");
        let service = json!({"namespace": "default", "name": "web"});
        assert_eq!(response.json(), json!({"service": service, "localEndpoints": count, "serviceProxyHealthy": true}));
        assert_eq!(response.status, status);
        assert_eq!(response.header("Content-Type"), Some("application/json"));
        assert_eq!(response.header("X-Load-Balancing-Endpoint-Weight"), Some(&*count.to_string()));
    };
    check(200, 2);
    web.endpoints(&[c.red.terminating(), c.blue.ready()]).apply();
    proxy.settle();
    check(503, 0);
}

#[test]
fn a_health_check_port_that_is_taken_is_bound_once_it_is_free() {
    let c = Cluster::new();
    let (web, targets) = local_balancer(&c, &c.node);
    let squatter = c.node.serve(web.health_port());
    web.to(&[&c.red]).apply();
    let proxy = c.proxy().flag("--iptables-sync-period=2s").start();
    c.outside.assert_reaches(targets, &[&c.red]);
    proxy.await_log(&[&web.health_port().to_string(), "default/web"]);
    drop(squatter);
    for ip in c.node.ips() {
        eventually("the check answers", || {
            c.outside.try_get(ip, web.health_port(), "/").is_ok_and(|r| r.status == 200)
        });
    }
}

#[test]
fn the_health_check_listens_only_on_node_port_addresses() {
    let c = Cluster::new();
    let (web, _) = local_balancer(&c, &c.node);
    web.to(&[&c.red]).apply();
    let _proxy = c.proxy().flag("--nodeport-addresses=192.0.2.0/24").start();
    assert_eq!(c.pod.get(c.node.ip, web.health_port(), "/").status, 200);
    assert!(c.pod.try_get(ip("10.244.1.1"), web.health_port(), "/").is_err());
}
