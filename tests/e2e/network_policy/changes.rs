//! A change ends the connections and flows that it denies, and leaves all others alone.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;

use super::{Expected, TWO_SECONDS, assert_nothing_came, egress, enforce, ingress};
use crate::harness::{
    Cluster, Connection, Flow, Host, Outcome, Protocol, Proxy, Service, TIMEOUT, await_round_trip, eventually, noise,
    throughout, within,
};

/// A client's connections and flows to a Service, in both families.
struct Open {
    connections: Vec<Connection>,
    flows: Vec<Flow>,
}

impl Open {
    #[track_caller]
    fn new(client: &Host, service: &Service) -> Self {
        let (tcp, udp): (Vec<_>, Vec<_>) =
            service.cluster_ips().into_iter().partition(|target| target.protocol == Protocol::Tcp);
        let open = Self {
            connections: tcp.into_iter().map(|target| client.open(target).0).collect(),
            flows: udp.into_iter().map(|target| client.flow(target)).collect(),
        };
        open.assert_alive();
        open
    }

    #[track_caller]
    fn assert_alive(&self) {
        for connection in &self.connections {
            connection.assert_echoes(100);
        }
        for flow in &self.flows {
            flow.ask();
        }
    }

    /// The connections are idle, so the proxy has to find them by itself.
    #[track_caller]
    fn assert_ended(self, proxy: &Proxy) {
        // How soon a busy machine shows the proxy a change is not the proxy's doing.
        proxy.settle();
        let start = Instant::now();
        for connection in &self.connections {
            assert_eq!(connection.rest(), (Vec::new(), Outcome::Reset));
        }
        assert!(start.elapsed() < TWO_SECONDS, "the connections ended after {:?}", start.elapsed());
        for flow in &self.flows {
            within(TWO_SECONDS, "the flow has ended", || {
                flow.0.send(b"denied").unwrap();
                await_round_trip();
                flow.receive(Duration::from_millis(20)).is_err()
            });
        }
    }
}

#[test]
fn a_change_of_policies_or_labels_ends_what_it_denies() {
    let c = Cluster::with_api();
    let namespace = c.set_namespace("clients", json!({"trusted": "yes"}));
    let client = c.pod_of(&c.pod).in_namespace(&namespace).labelled(json!({"role": "client"})).apply();
    let server = c.pod_of(&c.red).apply();
    c.add_pods(&[&c.green]);
    let web = c.service("web").to(&[&c.red]).apply();
    let trusted = json!({
        "namespaceSelector": {"matchLabels": {"trusted": "yes"}}, "podSelector": {"matchLabels": {"role": "client"}},
    });
    let for_clients = json!({"podSelector": {"matchLabels": {"open": "yes"}}, "ingress": [{"from": [trusted]}]});
    let allow = || {
        c.set_policy("clients", for_clients.clone());
        c.delete_policy_in(&namespace, "no-egress");
        c.set_namespace("clients", json!({"trusted": "yes"}));
        client.apply();
        server.labelled(json!({"open": "yes"})).apply();
    };
    c.set_policy("neighbour", ingress(&[&c.red], &[&c.green]));
    let proxy = enforce(&c);
    let bystander = Open::new(&c.green, &web);

    let changes: [(&str, &dyn Fn()); 5] = [
        ("a new policy", &|| c.set_policy_in(&namespace, "no-egress", egress(&[&c.pod], &[&c.green]))),
        ("a deleted policy", &|| c.delete_policy("clients")),
        ("the client's labels", &|| drop(client.labelled(json!({"role": null})).apply())),
        ("the endpoint's labels", &|| drop(server.apply())),
        ("the namespace's labels", &|| drop(c.set_namespace("clients", json!({"trusted": "no"})))),
    ];
    for (what, change) in changes {
        println!("the change is of {what}");
        allow();
        c.pod.await_backend(web.tcp(), &c.red);
        let open = Open::new(&c.pod, &web);
        change();
        open.assert_ended(&proxy);
        bystander.assert_alive();
    }
}

#[test]
fn a_flow_on_which_only_the_backend_sends_is_ended() {
    const PORT: u16 = 9000;
    let c = Cluster::new();
    c.add_pods(&[&c.red, &c.green, &c.pod]);
    let (sender, subscribers) = mpsc::channel();
    let _feed =
        c.red.serve_udp(PORT, move |socket, client, _| drop(sender.send((socket.try_clone().unwrap(), client))));
    let web = c.service("web").to(&[&c.red]).target_port(PORT).apply();
    let proxy = enforce(&c);
    let [denied, allowed] = [&c.pod, &c.green].map(|client| {
        let flow = client.flow(web.udp());
        flow.0.send(b"subscribe").unwrap();
        (flow, subscribers.recv_timeout(TIMEOUT).unwrap())
    });
    let publish = || {
        for (_, (socket, client)) in [&denied, &allowed] {
            socket.send_to(b"news", client).unwrap();
        }
        assert_eq!(allowed.0.receive(TIMEOUT).unwrap(), b"news");
        await_round_trip();
    };
    publish();
    assert_eq!(denied.0.receive(TIMEOUT).unwrap(), b"news");

    c.set_policy("guard", ingress(&[&c.red], &[&c.green]));
    proxy.settle();
    within(TWO_SECONDS, "the news no longer comes", || {
        publish();
        denied.0.receive(Duration::from_millis(20)).is_err()
    });
    publish();
    assert_nothing_came(&denied.0);
}

#[test]
fn a_flow_whose_endpoint_becomes_denied_goes_on_with_another() {
    let c = Cluster::new();
    c.add_pods(&[&c.red, &c.green, &c.pod]);
    let web = c.service("web").to(&[&c.red, &c.green]).apply();
    let proxy = enforce(&c);
    let flows = [(); 2].map(|()| c.pod.flow(web.udp()));
    assert_ne!(flows[0].ask().backend, flows[1].ask().backend);
    c.set_policy("guard", egress(&[&c.pod], &[&c.green]));
    proxy.settle();
    for flow in flows {
        within(TWO_SECONDS, "the flow leads to green", || flow.probe().backend() == Some("green"));
    }
}

#[test]
fn what_an_upgrade_takes_over_is_judged_too() {
    let c = Cluster::new();
    c.add_pods(&[&c.red, &c.green, &c.blue, &c.pod]);
    c.set_policy("guard", ingress(&[&c.red, &c.blue], &[&c.green]));
    let services = [&c.red, &c.blue].map(|host| c.service(&host.name).to(&[host]).apply());
    let off = c.start();
    let [denied, allowed] = [&c.pod, &c.green].map(|client| services.each_ref().map(|web| Open::new(client, web)));

    let audit = c.policy_proxy("audit").start();
    off.stop();
    audit.settle();
    for open in denied.iter().chain(&allowed) {
        open.assert_alive();
    }
    let off = c.start();
    audit.stop();

    let proxy = enforce(&c);
    off.stop();
    for open in denied {
        open.assert_ended(&proxy);
    }
    for open in &allowed {
        open.assert_alive();
    }

    c.set_policy("guard", ingress(&[&c.red, &c.blue], &[&c.pod]));
    for open in allowed {
        open.assert_ended(&proxy);
    }
}

#[test]
fn an_address_that_passes_to_another_pod_has_that_pods_rights() {
    let c = Cluster::new();
    c.add_pods(&[&c.red]);
    let first = c.pod_of(&c.pod).apply();
    c.set_policy("guard", ingress(&[&c.red], &[&c.pod]));
    let web = c.service("web").to(&[&c.red]).apply();
    let proxy = enforce(&c);
    let open = Open::new(&c.pod, &web);

    // The API still shows the first Pod with the address, and even changes it.
    let stranger = first.named("stranger").apply();
    open.assert_ended(&proxy);
    first.labelled(json!({"late": "change"})).apply();
    proxy.settle();
    Expected::default().denied(&c.pod, &web.cluster_ips()).check();

    first.delete();
    stranger.phase("Succeeded").apply();
    first.named("third").labelled(json!({"pod": c.pod.name})).apply();
    proxy.settle();
    Expected::default().served(&c.pod, &web.cluster_ips()).check();
}

#[test]
fn a_pod_that_ends_loses_none_of_the_bytes_that_it_has_sent() {
    const PORT: u16 = 9000;
    let c = Cluster::new();
    let [job, server] = [&c.pod, &c.blue].map(|host| c.pod_of(host).apply());
    c.add_pods(&[&c.red, &c.green]);
    c.set_policy("in", ingress(&[&c.red, &c.blue], &[&c.pod, &c.green]));
    c.set_policy("out", egress(&[&c.pod, &c.green], &[&c.red, &c.blue]));
    let [uploads, downloads] =
        [&c.red, &c.blue].map(|host| c.service(&host.name).to(&[host]).target_port(PORT).apply());
    let proxy = enforce(&c);
    let upload = c.red.acceptor(PORT).pair(&c.pod, uploads.tcp());
    let (downloader, source) = c.blue.acceptor(PORT).pair(&c.green, downloads.tcp());

    // This is more than the receiver's buffer takes, so the rest waits in and before the proxy.
    let bytes = noise(1, 4 << 20);
    let transfers = [upload, (source, downloader)];
    thread::scope(|scope| {
        for (sender, _) in &transfers {
            scope.spawn(|| {
                sender.send(&bytes);
                sender.finish();
            });
        }
        job.phase("Succeeded").apply();
        server.delete();
        proxy.settle();
        // A new connection is no longer that pod's. Its wait also outlasts the time in which a change takes effect.
        assert_eq!(c.pod.outcome(uploads.tcp()), Outcome::Reset);
        throughout(Duration::from_secs(1), || {
            assert!(transfers.iter().all(|(_, receiver)| receiver.socket().take_error().unwrap().is_none()));
        });
        for (_, receiver) in &transfers {
            let (received, end) = receiver.rest();
            assert!(received == bytes && end == Outcome::Closed, "{end:?} after {} bytes", received.len());
        }
    });
}

#[test]
fn a_clusters_first_policy_fails_no_allowed_client_while_the_pods_are_listed() {
    let c = Cluster::with_api();
    c.add_pods(&[&c.red, &c.green, &c.pod]);
    let web = c.service("web").to(&[&c.red]).apply();
    let proxy = enforce(&c);
    assert!(proxy.logged(&["following Pods"]).is_empty());
    let (allowed, denied) = (Open::new(&c.green, &web), Open::new(&c.pod, &web));

    let (is_done, start) = (AtomicBool::new(false), Instant::now());
    thread::scope(|scope| {
        for target in web.cluster_ips() {
            let (c, is_done) = (&c, &is_done);
            scope.spawn(move || {
                while !is_done.load(Relaxed) && start.elapsed() < TIMEOUT {
                    c.green.ask(target);
                    thread::sleep(Duration::from_millis(1));
                }
            });
        }
        c.set_policy("guard", ingress(&[&c.red], &[&c.green]));
        eventually("the policy holds", || c.pod.outcome(web.tcp()) == Outcome::Reset);
        is_done.store(true, Relaxed);
    });
    proxy.await_metric("kube_splice_policy_pods", 3);
    proxy.await_metric("kube_splice_network_policies", 1);
    proxy.await_log(&["following Pods"]);
    denied.assert_ended(&proxy);
    allowed.assert_alive();
}
