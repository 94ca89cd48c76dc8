//! NetworkPolicy means for a Service what it means for the pods behind it.

mod balancing;
mod changes;
mod frontends;
mod truth_tables;
mod unseen;

use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::{Cluster, Flow, Host, Outcome, Protocol, Proxy, Target, await_round_trip, selecting};

const DENIED: &str = "kube_splice_policy_denied_total";

/// A change ends what it denies within this time, and a pod that the watch has not shown is waited for as long.
const TWO_SECONDS: Duration = Duration::from_secs(2);

/// A policy's spec that lets these pods be reached only by those.
fn ingress(subjects: &[&Host], peers: &[&Host]) -> Value {
    json!({"podSelector": selecting(subjects)["podSelector"], "ingress": [{"from": [selecting(peers)]}]})
}

/// A policy's spec that lets these pods reach only those.
fn egress(subjects: &[&Host], peers: &[&Host]) -> Value {
    let rules = json!([{"to": [selecting(peers)]}]);
    json!({"podSelector": selecting(subjects)["podSelector"], "policyTypes": ["Egress"], "egress": rules})
}

#[track_caller]
fn enforce(c: &Cluster) -> Proxy {
    c.policy_proxy("enforce").start()
}

#[track_caller]
fn assert_nothing_came(flow: &Flow) {
    let received = flow.receive(Duration::from_micros(1)).map_err(|error| error.kind());
    let ends = (flow.0.local_addr(), flow.0.peer_addr());
    assert_eq!(received, Err(std::io::ErrorKind::WouldBlock), "on the flow {ends:?}");
}

/// Who must be served where, and who must be denied. All denied datagrams share one wait for silence.
#[derive(Default)]
struct Expected<'a> {
    served: Vec<(&'a Host, Target)>,
    denied: Vec<(&'a Host, Target)>,
}

impl<'a> Expected<'a> {
    fn served(mut self, client: &'a Host, targets: &[Target]) -> Self {
        self.served.extend(targets.iter().map(|target| (client, *target)));
        self
    }

    fn denied(mut self, client: &'a Host, targets: &[Target]) -> Self {
        self.denied.extend(targets.iter().map(|target| (client, *target)));
        self
    }

    #[track_caller]
    fn check(&self) {
        let mut flows = Vec::new();
        for &(client, target) in &self.denied {
            if target.protocol == Protocol::Tcp {
                assert_eq!(client.outcome(target), Outcome::Reset, "{} at {target:?}", client.name);
            } else {
                let flow = client.flow(target);
                flow.0.send(b"denied").unwrap();
                flows.push(flow);
            }
        }
        for &(client, target) in &self.served {
            client.ask(target);
        }
        await_round_trip();
        for flow in &flows {
            assert_nothing_came(flow);
        }
    }
}

#[test]
fn the_default_applies_no_policy_and_says_so_once() {
    let c = Cluster::new();
    c.add_pods(&[&c.red, &c.pod]);
    c.set_policy("guard", ingress(&[&c.red], &[&c.green]));
    let web = c.service("web").to(&[&c.red]).apply();
    let warning = ["NetworkPolicy is not applied", "--network-policy=enforce"];
    let off = c.start();
    c.pod.assert_reaches(web.cluster_ips(), &[&c.red]);
    assert_eq!(off.logged(&warning).len(), 1);

    let enforcing = enforce(&c);
    assert_eq!(c.pod.outcome(web.tcp()), Outcome::Reset);
    assert_eq!(enforcing.logged(&warning).len(), 0);
}
