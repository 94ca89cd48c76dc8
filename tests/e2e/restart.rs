//! The proxy ends, by `kill -9` or by SIGTERM, with no successor waiting.

use std::fs;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::harness::{Cluster, Outcome, each_mode, eventually, throughout};

each_mode!(
    after_a_kill_new_connections_and_busy_flows_are_served,
    after_a_kill_no_flow_reaches_another_service,
    sigterm_drains_and_leaves_the_rules,
);

fn after_a_kill_new_connections_and_busy_flows_are_served(c: &Cluster) {
    let web = c.service("web").with_node_ports().to(&[&c.red]).apply();
    let killed = c.start();
    let (connection, _) = c.pod.open(web.tcp());
    let flows = [c.pod.flow(web.udp()), c.node.flow(web.udp()), c.outside.flow(web.node_ports(&[c.node.ip6])[1])];
    flows.iter().for_each(|flow| drop(flow.ask()));
    killed.kill();
    assert_ne!(connection.rest().1, Outcome::Silent);
    flows.iter().for_each(|flow| assert_eq!(flow.probe().backend(), None));

    let _proxy = c.start();
    c.pod.assert_reaches([web.cluster_ips(), web.node_ports(&c.node.ips())].concat(), &[&c.red]);
    eventually("the old flows are served", || flows.iter().all(|flow| flow.probe().backend() == Some("red")));
}

/// Conntrack still sends each old flow to the proxy port that its Service had. kubeadm's DaemonSet keeps no
/// state folder, so the new process has only the kernel to go by.
fn after_a_kill_no_flow_reaches_another_service(c: &Cluster) {
    let [doomed, kept, doomed_too] = ["b-doomed", "c-kept", "d-doomed"].map(|name| c.service(name));
    let old = [doomed.to(&[&c.red]), kept.to(&[&c.blue]), doomed_too.to(&[&c.red])].map(|service| service.apply());
    let killed = c.start();
    let flows = old.each_ref().map(|service| c.pod.flow(service.udp()));
    flows.iter().for_each(|flow| drop(flow.ask()));
    killed.kill();
    fs::remove_dir_all(c.proxy().state_dir()).unwrap();

    doomed.delete();
    doomed_too.delete();
    let newcomers =
        |prefix: &str| (0..4).for_each(|n| drop(c.service(&format!("{prefix}-{n}")).to(&[&c.green]).apply()));
    newcomers("a-new");
    let proxy = c.proxy().spawn();
    let assert_unmixed = || {
        let seen = flows.each_ref().map(|flow| flow.probe());
        assert!(matches!(seen.each_ref().map(Outcome::backend), [None, None | Some("blue"), None]), "{seen:?}");
        seen[1].backend().is_some()
    };
    eventually("the kept Service's flow is served", assert_unmixed);
    proxy.await_ready();
    newcomers("e-new");
    proxy.settle();
    assert!(assert_unmixed());
}

fn sigterm_drains_and_leaves_the_rules(c: &Cluster) {
    let web = c.service("web").load_balancer(&[]).external_local().to(&[&c.red]).apply();
    let proxy = c.proxy().flag("--shutdown-timeout=1h").start();
    let (connection, _) = c.pod.open(web.tcp());
    c.pod.ask(web.udp());
    proxy.signal(Signal::TERM);
    eventually("/healthz fails", || proxy.health("/healthz") == 503);
    assert_eq!(c.outside.get(c.node.ip, web.health_port(), "/").status, 503);
    throughout(Duration::from_secs(1), || {
        connection.assert_echoes(1000);
        c.pod.assert_reaches(web.ipv4(), &[&c.red]);
    });
    drop(connection);
    assert!(proxy.wait().success());
    assert!((c.node.rules() + &c.node.routing()).contains(&web.ip.to_string()), "the rules are gone");
}

#[test]
fn connections_that_outlast_the_drain_are_reset() {
    let c = Cluster::new();
    let backend = c.red.acceptor(9000);
    let web = c.service("web").to(&[&c.red]).target_port(9000).apply();
    let proxy = c.proxy().flag("--shutdown-timeout=2s").start();
    let (client, server) = backend.pair(&c.pod, web.tcp());
    let start = Instant::now();
    proxy.stop();
    assert!(start.elapsed() >= Duration::from_secs(2));
    assert_eq!((client.rest().1, server.rest().1), (Outcome::Reset, Outcome::Reset));
}

#[test]
fn sigterm_ends_a_proxy_that_still_waits_for_the_api_server() {
    let c = Cluster::with_api();
    c.api_link().cut();
    let proxy = c.proxy().spawn();
    eventually("it is live", || c.node.try_get(c.node.ip, 10256, "/livez").is_ok_and(|reply| reply.status == 200));
    proxy.stop();
}
