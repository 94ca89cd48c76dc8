//! A backend gets the header once, whichever process its connection began in.

use super::{PORT, assert_begins_with, header, service};
use crate::harness::{Cluster, Outcome, Proxy};
use crate::keeper::{RESET, await_all_kept};

#[test]
fn the_header_is_sent_once_through_upgrades_stops_and_crashes() {
    let c = Cluster::new();
    let (red, green) = (c.red.acceptor(PORT), c.green.acceptor(PORT));
    let quick = service(&c, "quick", "v2", &[&c.red]).with_node_ports().apply();
    let slow = service(&c, "slow", "v1", &[&c.green]).with_node_ports().apply();
    let _keeper = c.proxy().keeper(&[]);
    let mut proxy = c.start();

    let upgrade = |old: &Proxy| {
        let new = c.start();
        old.stop();
        new
    };
    let stop = |old: &Proxy| {
        old.stop();
        c.start()
    };
    let crash = |old: &Proxy| {
        await_all_kept(old);
        old.kill();
        c.start()
    };
    // The backend has the header of the first, and the others are still dialling. No client has sent as many bytes as
    // its header has.
    let up = red.pair(&c.pod, quick.tcp());
    assert_begins_with(&header("v2", &up.0), &up);
    c.green.vanish();
    let dialling = [c.pod.connect(slow.tcp()), c.outside.connect(slow.node_ports(&[c.node.ip6])[0])];
    dialling[1].send(b"early");
    proxy.await_metric("kube_splice_active_connections protocol=TCP", 3);
    for restart in [&upgrade as &dyn Fn(&Proxy) -> Proxy, &stop, &crash, &upgrade] {
        proxy = restart(&proxy);
        assert_eq!(proxy.metric(RESET), 0);
        assert_begins_with(b"", &up);
    }

    // The keeper has these two from their dial, and now gets them again with their backends.
    c.green.reappear();
    let mut servers = [green.accept(), green.accept()];
    servers.sort_by_key(|server| server.0.peer_addr().unwrap().ip().to_canonical().is_ipv6());
    let pairs = Vec::from_iter(dialling.into_iter().zip(servers));
    assert_begins_with(&header("v1", &pairs[0].0), &pairs[0]);
    assert_begins_with(&[&header("v1", &pairs[1].0)[..], b"early"].concat(), &pairs[1]);
    proxy = crash(&proxy);
    assert_eq!(proxy.metric(RESET), 0);
    for (client, server) in pairs.iter().chain([&up]) {
        client.send(b"last");
        client.finish();
        assert_eq!(server.rest(), (b"last".into(), Outcome::Closed));
    }
}
