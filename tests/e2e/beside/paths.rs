//! Tells whether the kernel or the proxy serves a client, and what the proxy has reported.

use std::thread;

use crate::harness::{Cluster, Host, Outcome, Protocol, Proxy, Target, eventually};

/// A filter on `node` that stops every forwarded connection, in the given words.
pub fn block_forwarding(c: &Cluster, verdict: &str) {
    c.node.nft(&format!(
        "table inet host {{ chain forward {{ type filter hook forward priority 0; meta l4proto {{ tcp, udp }} {verdict}; }}; }}"
    ));
}

pub fn mend_forwarding(c: &Cluster) {
    c.node.nft("delete table inet host");
}

pub fn set_bridge_netfilter(c: &Cluster, is_on: bool) {
    for tool in ["iptables", "ip6tables"] {
        c.node.sysctl(&format!("bridge/bridge-nf-call-{tool}"), u8::from(is_on));
    }
}

/// The kernel leaves a pod's address as it is, and the proxy dials from the node.
pub fn is_from_kernel(client: &Host, outcome: &Outcome) -> bool {
    matches!(outcome, Outcome::Answered(answer) if client.ips().contains(&answer.client))
}

#[track_caller]
pub fn assert_in_kernel(client: &Host, targets: impl IntoIterator<Item = Target>) {
    for target in targets {
        let outcome = client.outcome(target);
        assert!(is_from_kernel(client, &outcome), "{target:?}, from {}: {outcome:?}", client.name);
    }
}

#[track_caller]
pub fn assert_relayed(client: &Host, targets: impl IntoIterator<Item = Target>) {
    for target in targets {
        assert!(!client.ips().contains(&client.ask(target).client), "{target:?} is not relayed for {}", client.name);
    }
}

/// Runs `work` for all targets at once, as each may wait for seconds.
pub fn for_each_at_once(targets: &[Target], work: impl Fn(Target) + Sync) {
    thread::scope(|scope| {
        for &target in targets {
            let work = &work;
            scope.spawn(move || work(target));
        }
    });
}

/// Checks that a TCP client's first connection succeeds, and that a UDP client's repeated questions come to be
/// answered.
pub fn assert_cured(client: &Host, targets: &[Target]) {
    for_each_at_once(targets, |target| match target.protocol {
        Protocol::Tcp => drop(client.ask(target)),
        Protocol::Udp => {
            let flow = client.flow(target);
            eventually(&format!("{target:?} answers"), || flow.probe().backend().is_some());
        }
    });
}

/// The series appears with the first cure.
pub fn fallbacks(proxy: &Proxy, service: &str) -> usize {
    assert!(proxy.scrape().contains("# TYPE kube_splice_fallbacks_total "));
    proxy.series(&format!("kube_splice_fallbacks_total service={service}")).iter().sum::<f64>() as usize
}

/// Waits for so many cures, and checks that each has one line of the log, which names this cause.
#[track_caller]
pub fn await_cures(proxy: &Proxy, service: &str, count: usize, cause: &str) {
    let lines = || proxy.logged(&[&format!("/{service} "), "got no answer through kube-proxy"]);
    eventually(&format!("{service} has {count} cures"), || lines().len() >= count);
    assert!(lines().iter().all(|line| line.contains(&format!("The likely cause is {cause}"))), "{:#?}", lines());
    assert_eq!((lines().len(), fallbacks(proxy, service)), (count, count));
}

/// The elements of one of our IPv4 sets, as `nft` lists them.
pub fn elements(c: &Cluster, set: &str) -> String {
    let listing = c.node.sh(&format!("nft list set ip kube-splice {set}"));
    listing.split_once("elements = ").map(|(_, elements)| elements.into()).unwrap_or_default()
}
