//! The addresses at which a Service is reached.

use serde_json::json;

use crate::harness::{Cluster, Mode, Outcome, Service, Target, each_mode, eventually, ip};

each_mode!(
    node_ports_serve_everyone_on_every_address,
    localhost_node_ports_can_be_turned_off,
    node_port_addresses_follow_the_nodes_addresses,
    node_port_addresses_can_be_the_primary_ones,
    a_floating_address_takes_no_other_connection_with_it,
    external_and_load_balancer_ips_serve_everyone,
    an_external_ip_may_be_the_nodes_own,
    source_ranges_guard_only_load_balancer_ips,
    families_are_independent,
    of_two_claims_to_an_address_the_older_wins_until_it_goes,
    an_exact_address_wins_over_a_node_port,
    a_changed_port_moves_and_a_deleted_service_goes,
);

fn node_ports_serve_everyone_on_every_address(c: &Cluster) {
    c.node.configure("address add 192.0.2.21/24 dev eth0\naddress add 2001:db8::21/64 dev eth0");
    let web = c.service("web").with_node_ports().to(&[&c.blue]).apply();
    let _proxy = c.start();
    let addresses = [c.node.ip, c.node.ip6, ip("192.0.2.21"), ip("2001:db8::21")];
    for client in [&c.outside, &c.pod, &c.node] {
        client.assert_reaches(web.node_ports(&addresses), &[&c.blue]);
    }
    c.pod.assert_reaches(web.node_ports(&[ip("10.244.1.1")]), &[&c.blue]);
    c.node.assert_reaches(web.node_ports(&["127.0.0.1", "::1"].map(ip)), &[&c.blue]);
    // `direct` binds each address that an interface has, and so not the rest of 127.0.0.0/8.
    let rest_of_loopback = web.node_ports(&[ip("127.0.0.9")]);
    if c.mode == Mode::Direct {
        c.assert_refused(&c.node, rest_of_loopback);
    } else {
        c.node.assert_reaches(rest_of_loopback, &[&c.blue]);
    }
    // The same number on another host is none of this node's business.
    c.assert_refused(&c.pod, web.node_ports(&c.peer.ips()));
}

fn localhost_node_ports_can_be_turned_off(c: &Cluster) {
    let web = c.service("web").with_node_ports().to(&[&c.red]).apply();
    let _proxy = c.proxy().flag("--iptables-localhost-nodeports=false").start();
    c.node.assert_reaches(web.node_ports(&c.node.ips()), &[&c.red]);
    c.assert_refused(&c.node, web.node_ports(&["127.0.0.1", "::1"].map(ip)));
}

fn node_port_addresses_follow_the_nodes_addresses(c: &Cluster) {
    let web = c.service("web").with_node_ports().to(&[&c.red]).apply();
    let _proxy = c.proxy().flag("--nodeport-addresses=192.0.2.16/28").start();
    c.assert_refused(&c.outside, web.node_ports(&[c.node.ip]));
    // No range of a family leaves that family open.
    c.outside.assert_reaches(web.node_ports(&[c.node.ip6]), &[&c.red]);

    let floating = web.node_ports(&[ip("192.0.2.21")]);
    c.node.configure("address add 192.0.2.21/24 dev eth0");
    floating.iter().for_each(|target| c.outside.await_backend(*target, &c.red));

    c.node.configure("address del 192.0.2.21/24 dev eth0");
    c.peer.configure("address add 192.0.2.21/24 dev eth0");
    eventually("the address is left to its new owner", || c.pod.probe(floating[0]) == Outcome::Refused);
}

fn node_port_addresses_can_be_the_primary_ones(c: &Cluster) {
    c.node.configure("address add 192.0.2.21/24 dev eth0");
    let web = c.service("web").with_node_ports().to(&[&c.red]).apply();
    let _proxy = c.proxy().flag("--nodeport-addresses=primary").start();
    c.outside.assert_reaches(web.node_ports(&c.node.ips()), &[&c.red]);
    c.assert_refused(&c.outside, web.node_ports(&[ip("192.0.2.21")]));
}

fn a_floating_address_takes_no_other_connection_with_it(c: &Cluster) {
    // Without the Node's word, the proxy has to tell by itself which address will last.
    c.patch_node(&c.node, json!({"status": {"addresses": []}}));
    let web = c.service("web").with_node_ports().to(&[&c.red]).apply();
    c.node.configure("address add 192.0.2.21/24 dev eth0\naddress add 2001:db8::21/64 dev eth0 nodad");
    let proxy = c.start();
    let connections = c.node.ips().map(|ip| c.outside.open(web.node_ports(&[ip])[0]).0);
    c.node.configure("address del 192.0.2.21/24 dev eth0\naddress del 2001:db8::21/64 dev eth0");
    proxy.settle();
    connections.iter().for_each(|connection| connection.assert_echoes(100));
}

fn external_and_load_balancer_ips_serve_everyone(c: &Cluster) {
    let [external, balancer, proxied] = [1, 2, 3].map(|number| c.external_ips(number));
    let ingress = json!([
        {"ip": balancer[0]}, {"ip": balancer[1], "ipMode": "VIP"},
        {"ip": proxied[0], "ipMode": "Proxy"}, {"hostname": "balancer.invalid"},
    ]);
    let patch = json!({"spec": {"externalIPs": external}, "status": {"loadBalancer": {"ingress": ingress}}});
    let web = c.service("web").load_balancer(&[]).with(patch).to(&[&c.blue]).apply();
    let _proxy = c.start();
    for client in [&c.outside, &c.pod, &c.node] {
        client.assert_reaches([web.at(&external), web.at(&balancer)].concat(), &[&c.blue]);
    }
    c.pod.assert_dropped(web.at(&proxied[..1]));
}

fn an_external_ip_may_be_the_nodes_own(c: &Cluster) {
    let web = c.service("web").spec(json!({"externalIPs": c.node.ips()})).to(&[&c.blue]).apply();
    let _proxy = c.start();
    for client in [&c.outside, &c.pod, &c.node] {
        client.assert_reaches(web.at(&c.node.ips()), &[&c.blue]);
        client.assert_reaches([Target::tcp(c.node.ip, Service::BACKEND_PORT)], &[&c.node]);
    }
}

fn source_ranges_guard_only_load_balancer_ips(c: &Cluster) {
    c.outside.configure("address add 192.0.2.200/24 dev eth0");
    let [stranger, friend] = [c.outside.ip, ip("192.0.2.200")].map(|own| c.outside.sending_from(own));
    let (external, balancer) = (c.external_ips(1), c.external_ips(2));
    let ranges = json!({"loadBalancerSourceRanges": [" 192.0.2.192/26 "], "externalIPs": external});
    let web = c.service("web").load_balancer(&balancer).spec(ranges).to(&[&c.blue]).apply();
    let proxy = c.start();
    let (guarded, guarded6) = (web.at(&balancer[..1]), web.at(&balancer[1..]));
    friend.assert_reaches(guarded.clone(), &[&c.blue]);
    for client in [&stranger, &c.pod, &c.node] {
        client.assert_dropped(guarded.clone());
    }
    stranger.assert_reaches([web.at(&external[..1]), web.node_ports(&[c.node.ip])].concat(), &[&c.blue]);
    c.pod.assert_reaches(web.cluster_ips(), &[&c.blue]);
    // No range of a family leaves that family open.
    c.outside.assert_reaches(guarded6.clone(), &[&c.blue]);

    let web = web.spec(json!({"loadBalancerSourceRanges": ["192.0.2.0/25", "fd00:244::/32"]})).apply();
    proxy.settle();
    stranger.assert_reaches(guarded.clone(), &[&c.blue]);
    c.node.assert_reaches(guarded.clone(), &[&c.blue]);
    c.pod.assert_reaches(guarded6.clone(), &[&c.blue]);
    friend.assert_dropped(guarded.clone());
    c.outside.assert_dropped(guarded6);

    web.to(&[]).apply();
    proxy.settle();
    c.assert_refused(&friend, guarded);
}

fn families_are_independent(c: &Cluster) {
    let dual = c.service("dual").with_node_ports();
    let (mut objects, other) = (dual.to(&[&c.red]).objects(), dual.to(&[&c.blue]).objects());
    objects[2] = other[2].clone();
    c.publish("dual", objects);
    let four = c.service("four").ipv4_only().with_node_ports().to(&[&c.red]).apply();
    let six = c.service("six").with_node_ports().to(&[&c.green]);
    let mut objects = six.objects();
    let only = json!({"clusterIP": six.ip6, "clusterIPs": [six.ip6], "ipFamilies": ["IPv6"], "ipFamilyPolicy": null});
    objects[0] = six.spec(only).objects().remove(0);
    c.publish("six", objects);
    let _proxy = c.start();

    c.pod.assert_reaches([dual.at(&[dual.ip]), dual.node_ports(&[c.node.ip])].concat(), &[&c.red]);
    c.pod.assert_reaches([dual.at(&[dual.ip6]), dual.node_ports(&[c.node.ip6])].concat(), &[&c.blue]);
    c.pod.assert_reaches([six.at(&[six.ip6]), six.node_ports(&[c.node.ip6])].concat(), &[&c.green]);
    c.assert_refused(&c.outside, [four.node_ports(&[c.node.ip6]), six.node_ports(&[c.node.ip])].concat());
}

fn of_two_claims_to_an_address_the_older_wins_until_it_goes(c: &Cluster) {
    let shared = c.external_ips(1);
    let claim = |name: &str, year: u16| {
        let metadata = json!({"creationTimestamp": format!("{year}-01-01T00:00:00Z")});
        c.service(name).with(json!({"metadata": metadata, "spec": {"externalIPs": shared}}))
    };
    let younger = claim("a-younger", 2025).to(&[&c.green]).apply();
    let older = claim("b-older", 2020).to(&[&c.red]).apply();
    let proxy = c.start();
    c.outside.assert_reaches(older.at(&shared), &[&c.red]);
    c.pod.assert_reaches(younger.cluster_ips(), &[&c.green]);

    younger.to(&[&c.blue]).apply();
    proxy.settle();
    c.outside.assert_reaches(older.at(&shared), &[&c.red]);

    older.delete();
    proxy.settle();
    c.outside.assert_reaches(older.at(&shared), &[&c.blue]);
}

fn an_exact_address_wins_over_a_node_port(c: &Cluster) {
    let broad = c.service("broad").with_node_ports().to(&[&c.red]).apply();
    let ports = json!([{"name": "tcp", "port": broad.node_port}]);
    let exact = c.service("exact").spec(json!({"ports": ports, "externalIPs": [c.node.ip]})).to(&[&c.green]).apply();
    let proxy = c.start();
    let on = |ip| Target::tcp(ip, broad.node_port);
    c.pod.assert_reaches([on(c.node.ip), on(exact.ip)], &[&c.green]);
    c.pod.assert_reaches([on(ip("10.244.1.1"))], &[&c.red]);
    exact.delete();
    proxy.settle();
    c.pod.assert_reaches([on(c.node.ip)], &[&c.red]);
}

fn a_changed_port_moves_and_a_deleted_service_goes(c: &Cluster) {
    let web = c.service("web").with_node_ports().to(&[&c.red]).apply();
    let proxy = c.start();
    c.pod.assert_reaches([web.cluster_ips(), web.node_ports(&[c.node.ip])].concat(), &[&c.red]);
    let ports = json!([{"name": "tcp", "port": 81, "nodePort": web.node_port}]);
    web.spec(json!({"ports": ports})).apply();
    proxy.settle();
    let (moved, node_ports) = (Target::tcp(web.ip, 81), web.node_ports(&[c.node.ip]));
    c.pod.assert_reaches([moved, node_ports[0]], &[&c.red]);
    c.pod.assert_unserved([web.tcp(), web.udp(), node_ports[1]]);

    web.delete();
    proxy.settle();
    c.pod.assert_dropped([moved]);
    c.assert_refused(&c.outside, node_ports);
    let state = c.node.rules() + &c.node.routing();
    assert!(!state.contains(&web.ip.to_string()), "the kernel still knows its address:\n{state}");
}
