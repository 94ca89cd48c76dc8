//! A drop that somebody intends looks like a broken network, and must stay a drop.

use serde_json::json;

use super::paths::{assert_cured, await_cures, block_forwarding, elements, fallbacks};
use crate::harness::{Cluster, Host, Proxy, Target, eventually, selecting};

/// Checks that the proxy has seen each target fail, has left it for this reason, and that the client still gets
/// nothing.
#[track_caller]
fn assert_left(proxy: &Proxy, client: &Host, service: &str, targets: &[Target], reason: &str) {
    client.assert_dropped(targets.to_vec());
    let left = || proxy.logged(&[&format!("/{service} "), "stays with kube-proxy", reason]).len();
    eventually(&format!("{service} is left for its {reason}"), || left() >= targets.len());
    client.assert_dropped(targets.to_vec());
    assert_eq!(fallbacks(proxy, service), 0);
}

#[test]
fn a_network_policy_is_not_cured_until_it_allows_the_client() {
    let c = Cluster::new();
    c.add_pods(&[&c.pod, &c.blue, &c.red]);
    c.set_policy("lock", json!({"podSelector": selecting(&[&c.blue])["podSelector"], "policyTypes": ["Ingress"]}));
    let web = c.service("web").to(&[&c.blue]).apply();
    let mixed = c.service("mixed").to(&[&c.blue, &c.red]).apply();
    c.imitate_kube_proxy([web.ipv4(), mixed.ipv4()].concat(), &[&c.blue]);
    block_forwarding(&c, "drop");
    let proxy = c.proxy_beside().flag("-v=4").start();
    assert_left(&proxy, &c.pod, "web", &web.ipv4(), "NetworkPolicy");
    assert_left(&proxy, &c.pod, "mixed", &[mixed.tcp()], "NetworkPolicy");
    assert_eq!(elements(&c, "taken-clients"), "");

    c.delete_policy("lock");
    c.pod.await_backend(web.tcp(), &c.blue);
    await_cures(&proxy, "web", 1, "FORWARD");
}

#[test]
fn source_ranges_local_policies_no_endpoints_and_never_are_not_cured() {
    let c = Cluster::new();
    let [ranged_ip, local_ip] = [1, 2].map(|number| [c.external_ips(number)[0]]);
    let ranges = json!({"loadBalancerSourceRanges": ["10.244.0.0/16"]});
    let ranged = c.service("ranged").ipv4_only().load_balancer(&ranged_ip).spec(ranges).to(&[&c.blue]).apply();
    let local = c.service("local").ipv4_only().load_balancer(&local_ip).external_local().to(&[&c.blue]).apply();
    let internal = c.service("internal").spec(json!({"internalTrafficPolicy": "Local"})).to(&[&c.blue]).apply();
    let empty = c.service("empty").to(&[]).apply();
    let never = c.service("never").annotated("kube-splice/serve", "never").to(&[&c.blue]).apply();
    block_forwarding(&c, "drop");
    let proxy = c.proxy_beside().flag("-v=4").start();

    let [ranged_target, local_target] = [ranged.at(&ranged_ip)[0], local.at(&local_ip)[0]];
    c.pod.assert_dropped(never.ipv4());
    std::thread::scope(|scope| {
        scope.spawn(|| assert_left(&proxy, &c.outside, "ranged", &[ranged_target], "source ranges"));
        scope.spawn(|| assert_left(&proxy, &c.outside, "local", &[local_target], "Local traffic policy"));
        scope.spawn(|| assert_left(&proxy, &c.pod, "internal", &[internal.tcp()], "Local traffic policy"));
        scope.spawn(|| assert_left(&proxy, &c.pod, "empty", &[empty.tcp()], "no endpoint"));
    });
    c.pod.assert_dropped(never.ipv4());
    assert_eq!(elements(&c, "taken-clients"), "");
    // A pod is within the ranges, and no outsider.
    assert_cured(&c.pod, &[ranged_target, local_target]);
}
