//! A client gets the name of its Pod, and never that of another.

use serde_json::json;

use super::{address_of, await_line, listed, logging, service_of_pod, target_ref, visit};
use crate::harness::{Cluster, selecting};

#[test]
fn a_client_that_is_an_endpoint_is_named_unless_it_has_a_nodes_address() {
    let c = Cluster::new();
    let web = c.service("web").ipv4_only().with_node_ports().to(&[&c.red]).apply();
    let elsewhere = json!({"targetRef": {"kind": "Pod", "namespace": "other", "name": "far-0"}});
    let endpoints = [
        c.green.endpoint(target_ref("near-0")),
        c.blue.endpoint(elsewhere),
        c.node.endpoint(target_ref("exporter-0")),
        c.peer.endpoint(target_ref("exporter-1")),
    ];
    c.service("clients").ipv4_only().endpoints(&endpoints).apply();
    let _proxy = logging(c.proxy()).start();
    for (client, pod) in
        [(&c.green, Some("near-0")), (&c.blue, Some("other/far-0")), (&c.pod, None), (&c.node, None), (&c.peer, None)]
    {
        let address = address_of(&client.open(web.node_ports(&[c.node.ip])[0]).0);
        assert_eq!(address.ip(), client.ip);
        assert_eq!(await_line(address)["client_pod"], json!(pod), "{}", client.name);
    }
}

#[test]
fn a_connection_keeps_its_name_when_the_address_passes_to_another_pod() {
    let c = Cluster::new();
    let web = service_of_pod(&c, "web", &c.red, "web-0");
    let jobs = service_of_pod(&c, "jobs", &c.pod, "first");
    // There is no log here, so this is what the proxy knows unasked.
    let proxy = c.start();
    let (first, _) = c.pod.open(web.tcp());
    jobs.endpoints(&[c.pod.endpoint(target_ref("second"))]).apply();
    proxy.settle();
    let (second, _) = c.pod.open(web.tcp());
    for (pod, connection) in [("first", &first), ("default/second", &second)] {
        let list = listed(&c, &format!("--client {pod}"));
        assert_eq!(list.len(), 1, "{list:#?}");
        assert_eq!(list[0]["client"], json!(address_of(connection)));
        assert!(pod.ends_with(list[0]["client_pod"].as_str().unwrap()));
    }
}

#[test]
fn where_pods_are_watched_any_pod_is_named_also_after_it_has_gone() {
    let c = Cluster::new();
    let web = service_of_pod(&c, "web", &c.red, "web-0");
    c.add_pods(&[&c.red, &c.green]);
    c.set_policy("any", selecting(&[&c.green]));
    let job = c.pod_of(&c.pod).named("job-0").apply();
    let proxy = logging(c.policy_proxy("enforce")).start();
    let (early, _) = c.pod.open(web.tcp());
    job.delete();
    c.pod_of(&c.pod).named("job-1").apply();
    proxy.settle();
    assert_eq!(await_line(visit(&c.pod, &web))["client_pod"], "job-1");
    let address = address_of(&early);
    drop(early);
    assert_eq!(await_line(address)["client_pod"], "job-0");
}

#[test]
fn a_connection_keeps_its_endpoints_name_when_a_successor_has_the_address() {
    let c = Cluster::new();
    let web = service_of_pod(&c, "web", &c.red, "old");
    let proxy = logging(c.proxy()).start();
    let (early, _) = c.pod.open(web.tcp());
    web.endpoints(&[c.red.endpoint(target_ref("new"))]).apply();
    proxy.settle();
    let late = visit(&c.pod, &web);
    let address = address_of(&early);
    drop(early);
    assert_eq!([address, late].map(|client| await_line(client)["endpoint_pod"].take()), ["old", "new"]);
}
