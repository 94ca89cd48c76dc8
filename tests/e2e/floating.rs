//! Addresses that come and go. A connection needs none but the one that its client dialled, or else it is reset.

use serde_json::json;

use crate::harness::{Cluster, Connection, Outcome, Protocol, Target, each_mode, eventually, ip};

each_mode!(
    a_floating_first_address_takes_no_connection_with_it,
    a_connection_whose_address_goes_is_reset,
    a_client_that_dialled_a_lost_address_ends_its_backends_connection
);

const FLOATING: &str = "192.0.2.21/24 dev eth0";
const FLOATING6: &str = "2001:db8::21/64 dev eth0";

/// Makes the floating addresses the ones that the kernel prefers: the first in IPv4, and the newest in IPv6.
fn add_floating_addresses(c: &Cluster) {
    c.node.sysctl("ipv4/conf/eth0/promote_secondaries", 1);
    let own = format!("{}/24 dev eth0", c.node.ip);
    c.node.configure(&format!(
        "address add {FLOATING}\naddress del {own}\naddress add {own}\naddress add {FLOATING6} nodad"
    ));
}

fn remove_floating_addresses(c: &Cluster) {
    c.node.configure(&format!("address del {FLOATING}\naddress del {FLOATING6}"));
}

fn a_floating_first_address_takes_no_connection_with_it(c: &Cluster) {
    let web = c.service("web").load_balancer(&c.external_ips(1)).to(&[&c.blue]).apply();
    add_floating_addresses(c);
    assert_eq!(c.node.ask(Target::tcp(c.blue.ip, 8080)).client, ip("192.0.2.21"));
    let proxy = c.proxy().without("--cluster-cidr").start();
    let from_outside = [web.node_ports(&c.node.ips()), web.at(&c.external_ips(1))].concat();
    let paths =
        from_outside.into_iter().map(|to| (&c.outside, to)).chain(web.cluster_ips().into_iter().map(|to| (&c.pod, to)));
    let tcp = paths.filter(|(_, to)| to.protocol == Protocol::Tcp);
    let connections: Vec<_> = tcp.map(|(client, to)| client.open(to).0).collect();
    remove_floating_addresses(c);
    proxy.await_log(&["has lost the addresses"]);
    connections.iter().for_each(|connection| connection.assert_echoes(100));
}

#[track_caller]
fn assert_reset((client, server): (Connection, Connection)) {
    assert_eq!((client.rest().1, server.rest().1), (Outcome::Reset, Outcome::Reset));
}

/// The Node names the floating address as its own, so there is no better one to depend on.
fn a_connection_whose_address_goes_is_reset(c: &Cluster) {
    let backend = c.blue.acceptor(9000);
    let web = c.service("web").load_balancer(&c.external_ips(1)).to(&[&c.blue]).target_ports(9000, 8080).apply();
    let near = c.service("near").to(&[&c.red]).apply();
    add_floating_addresses(c);
    let addresses = ["192.0.2.21", "2001:db8::21"].map(|address| json!({"type": "InternalIP", "address": address}));
    c.patch_node(&c.node, json!({"status": {"addresses": addresses}}));
    let _proxy = c.start();
    let doomed = c.external_ips(1).map(|to| backend.pair(&c.outside, web.at(&[to])[0]));
    let flow = c.pod.flow(web.udp());
    assert_eq!(flow.ask().client, ip("192.0.2.21"));
    let (unaffected, _) = c.pod.open(near.tcp());

    remove_floating_addresses(c);
    doomed.into_iter().for_each(assert_reset);
    eventually("the flow goes on from another address", || flow.probe().backend() == Some("blue"));
    // The iptables way sends pods to the Node's address too.
    if c.mode.name() != "iptables" {
        unaffected.assert_echoes(100);
    }
}

fn a_client_that_dialled_a_lost_address_ends_its_backends_connection(c: &Cluster) {
    let backend = c.red.acceptor(9000);
    let web = c.service("web").with_node_ports().to(&[&c.red]).target_port(9000).apply();
    add_floating_addresses(c);
    let _proxy = c.start();
    let pair = backend.pair(&c.outside, web.node_ports(&[ip("192.0.2.21")])[0]);
    remove_floating_addresses(c);
    assert_reset(pair);
}
