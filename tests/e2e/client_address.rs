//! Which address a backend sees, and what that means for a NetworkPolicy on the backend's node.

use std::net::IpAddr;

use crate::harness::{Cluster, Host, Lack, Mode, Outcome, Target, each_mode, ip};

each_mode!(
    by_default_backends_see_the_node,
    the_local_policy_shows_the_outside_client,
    the_local_policy_shows_the_client_to_a_pod_behind_a_router,
    the_local_policy_serves_a_host_network_endpoint,
    the_local_policy_serves_with_strict_rp_filter,
    the_local_policy_serves_with_strict_rp_filter_and_valid_marks,
    preserving_shows_pods_wherever_the_reply_passes_the_node,
    preserving_shows_pods_to_their_routed_neighbours,
    preserving_serves_with_strict_rp_filter_and_valid_marks,
);
each_mode!(netfilter: a_forward_chain_sees_the_client_only_on_another_node_and_when_preserving, without_transparent_sockets_the_node_dials);

const PRESERVE: &str = "--preserve-client-ip";

/// Checks that the backends behind `targets` see the one of `expected` that is of the target's family.
#[track_caller]
fn assert_seen_as(client: &Host, targets: Vec<Target>, expected: [IpAddr; 2]) {
    for target in targets {
        let seen = client.ask(target).client;
        assert_eq!(seen, expected[usize::from(target.address.is_ipv6())], "{} at {target:?}", client.name);
    }
}

/// The node's addresses on its bridge.
fn bridge() -> [IpAddr; 2] {
    ["10.244.1.1", "fd00:244:1::1"].map(ip)
}

/// `direct` can't keep the client's address, so it dials from the node.
fn kept(c: &Cluster, client: &Host, node: [IpAddr; 2]) -> [IpAddr; 2] {
    if c.mode == Mode::Direct { node } else { client.ips() }
}

fn by_default_backends_see_the_node(c: &Cluster) {
    let web = c.service("web").with_node_ports().to(&[&c.blue]).apply();
    let _proxy = c.start();
    assert_seen_as(&c.pod, web.cluster_ips(), c.node.ips());
    assert_seen_as(&c.outside, web.node_ports(&c.node.ips()), c.node.ips());
}

fn the_local_policy_shows_the_outside_client(c: &Cluster) {
    let balancer = c.external_ips(1);
    let web = c.service("web").load_balancer(&balancer).external_local().to(&[&c.red]).apply();
    let routed = c.service("routed").with_node_ports().external_local().to(&[&c.blue]).apply();
    let (proxy, _other) = (c.start(), c.proxy_on(&c.peer).start());
    let targets = [web.at(&balancer), web.node_ports(&c.node.ips())].concat();
    assert_seen_as(&c.outside, targets.clone(), kept(c, &c.outside, bridge()));
    assert_seen_as(&c.outside, routed.node_ports(&c.peer.ips()), kept(c, &c.outside, c.peer.ips()));
    c.outside.open(targets[0]).0.assert_echoes(1 << 20);
    // Pods take the short circuit, and the backend itself is one of them.
    assert_seen_as(&c.red, targets, bridge());
    if c.mode == Mode::Direct {
        assert_eq!(proxy.logged(&["default/web", "direct", "address"]).len(), 1);
    }
}

fn the_local_policy_shows_the_client_to_a_pod_behind_a_router(c: &Cluster) {
    c.red.configure("address add 10.244.1.200/24 dev eth0");
    c.node.configure(&format!("route add {} via 10.244.1.200", c.red.ip));
    let web = c.service("web").with_node_ports().external_local().to(&[&c.red]).apply();
    let _proxy = c.start();
    assert_seen_as(&c.outside, web.node_ports(&[c.node.ip]), kept(c, &c.outside, bridge()));
}

/// The reply of a process on the node itself never comes in through an interface.
fn the_local_policy_serves_a_host_network_endpoint(c: &Cluster) {
    let web = c.service("web").with_node_ports().external_local().to(&[&c.node]).apply();
    // The test's UDP backend answers from the address that faces the client, so pods need that one as the endpoint.
    let mut facing_pods = c.node.clone();
    [facing_pods.ip, facing_pods.ip6] = bridge();
    let for_pods = c.service("for-pods").to(&[&facing_pods]).apply();
    let _proxy = c.proxy().flag(PRESERVE).start();
    assert_seen_as(&c.outside, web.node_ports(&c.node.ips()), kept(c, &c.outside, c.node.ips()));
    assert_seen_as(&c.pod, for_pods.cluster_ips(), kept(c, &c.pod, bridge()));
    c.node.assert_reaches(web.cluster_ips(), &[&c.node]);
}

fn the_local_policy_serves_with_strict_rp_filter(c: &Cluster) {
    c.node.sysctl("ipv4/conf/all/rp_filter", 1);
    let web = c.service("web").with_node_ports().external_local().to(&[&c.red]).apply();
    let _proxy = c.start();
    assert_seen_as(&c.outside, web.node_ports(&c.node.ips()), kept(c, &c.outside, bridge()));
}

/// WireGuard and Calico set `src_valid_mark`, which makes the reverse path check follow our routing rule.
fn check_paths_strictly_by_mark(node: &Host) {
    node.sysctl("ipv4/conf/all/rp_filter", 1);
    node.sysctl("ipv4/conf/all/src_valid_mark", 1);
}

fn the_local_policy_serves_with_strict_rp_filter_and_valid_marks(c: &Cluster) {
    check_paths_strictly_by_mark(&c.node);
    let web = c.service("web").with_node_ports().external_local().to(&[&c.red]).apply();
    let _proxy = c.start();
    assert_seen_as(&c.outside, web.node_ports(&c.node.ips()), kept(c, &c.outside, bridge()));
}

fn preserving_serves_with_strict_rp_filter_and_valid_marks(c: &Cluster) {
    check_paths_strictly_by_mark(&c.node);
    let web = c.service("web").to(&[&c.blue]).apply();
    let _proxy = c.proxy().flag(PRESERVE).start();
    assert_seen_as(&c.pod, web.cluster_ips(), kept(c, &c.pod, c.node.ips()));
}

fn preserving_shows_pods_wherever_the_reply_passes_the_node(c: &Cluster) {
    let far = c.service("far").with_node_ports().to(&[&c.blue]).apply();
    let near = c.service("near").to(&[&c.red]).apply();
    let _proxy = c.proxy().flag(PRESERVE).start();
    assert_seen_as(&c.pod, far.cluster_ips(), kept(c, &c.pod, c.node.ips()));
    c.pod.open(far.tcp()).0.assert_echoes(1 << 20);
    // These replies would go straight to the client.
    assert_seen_as(&c.pod, near.cluster_ips(), bridge());
    assert_seen_as(&c.red, near.cluster_ips(), bridge());
    assert_seen_as(&c.outside, far.node_ports(&c.node.ips()), c.node.ips());
    assert_seen_as(&c.peer_pod, far.node_ports(&c.node.ips()), c.node.ips());
    // The pod's own connections to the same backend are not mistaken for ours.
    assert_seen_as(&c.pod, vec![Target::tcp(c.blue.ip, 8080), Target::udp(c.blue.ip, 8080)], c.pod.ips());
}

fn preserving_shows_pods_to_their_routed_neighbours(c: &Cluster) {
    let web = c.service("web").to(&[&c.blue]).apply();
    let _proxy = c.proxy_on(&c.peer).flag(PRESERVE).start();
    assert_seen_as(&c.peer_pod, web.cluster_ips(), kept(c, &c.peer_pod, c.peer.ips()));
    assert_seen_as(&c.blue, web.cluster_ips(), c.peer.ips());
}

/// A NetworkPolicy as CNIs enforce it: in FORWARD on the backend's node, only `allowed` may open a connection.
fn allow_only(node: &Host, backend: &Host, allowed: &Host) {
    node.nft(&format!(
        "table ip cni {{
            chain forward {{
                type filter hook forward priority filter;
                ip daddr {} ct state new ip saddr != {} reject
            }}
        }}",
        backend.ip, allowed.ip
    ));
}

fn a_forward_chain_sees_the_client_only_on_another_node_and_when_preserving(c: &Cluster) {
    for client in [&c.green, &c.peer_pod] {
        client.assert_reaches([Target::tcp(c.blue.ip, 8080), Target::udp(c.blue.ip, 8080)], &[&c.blue]);
    }
    allow_only(&c.peer, &c.blue, &c.pod);
    let web = c.service("web").with_node_ports().external_local().to(&[&c.blue]).apply();

    // By default the policy sees the client's node, so it stops even the client that it names.
    let plain = c.start();
    assert_eq!(c.pod.outcome(web.tcp()), Outcome::Reset);
    plain.kill();

    let _preserving = c.proxy().flag(PRESERVE).start();
    c.pod.assert_reaches(web.ipv4(), &[&c.blue]);
    assert_eq!(c.green.outcome(web.tcp()), Outcome::Reset);
    c.green.assert_unserved([web.udp()]);

    // On the backend's own node the second leg crosses OUTPUT and not FORWARD, whatever its source address.
    let _beside_the_backend = c.proxy_on(&c.peer).flag(PRESERVE).start();
    c.peer_pod.assert_unserved([Target::tcp(c.blue.ip, 8080)]);
    assert_seen_as(&c.peer_pod, web.ipv4().into(), c.peer_pod.ips());
    assert_seen_as(&c.outside, web.node_ports(&[c.peer.ip]), c.outside.ips());
}

fn without_transparent_sockets_the_node_dials(c: &Cluster) {
    let web = c.service("web").with_node_ports().external_local().to(&[&c.red]).apply();
    let proxy = c.proxy().lacking(&[Lack::Transparency]).start();
    assert_seen_as(&c.outside, web.node_ports(&c.node.ips()), bridge());
    proxy.await_log(&["WARN", "client", "address"]);
}
