use std::net::{Ipv4Addr, SocketAddr};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::balance::{Balancer, Request};
use crate::model::{Endpoint, Family, ObjectName, Policies, Protocol, TrafficPolicy};

const FAILING: &str = "is failing";
const LATE: &str = "started failing";
const RECOVERED: &str = "has recovered";
const LEFT_OUT: &str = "lines left out";

/// One Service port, whose endpoints are told apart by their port numbers, on a clock of its own.
#[derive(Default)]
struct Node {
    balancer: Balancer,
    watchlist: Watchlist,
    onsets: Vec<Onset>,
    now: Millis,
    is_log_blocked: bool,
    log: Vec<String>,
}

fn address(number: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, number).into()
}

fn endpoint(number: u16) -> Endpoint {
    Endpoint { pod: Some(format!("web-{number}").into()), ..Endpoint::ready_at(address(number), false) }
}

impl Node {
    fn with(count: u16) -> Self {
        let node = Self::default();
        node.list(&Vec::from_iter((0..count).map(endpoint)));
        node
    }

    fn list(&self, endpoints: &[Endpoint]) {
        self.balancer.update(endpoints, Policies::default(), self.now);
    }

    fn fail(&mut self, number: u16) {
        let backend = self.balancer.backend(address(number)).unwrap();
        backend.eject(self.now);
        if backend.mark_failing() {
            let service = ObjectName::new("shop", "web");
            let port = PortKey { service, name: "".into(), protocol: Protocol::Tcp, family: Family::V4 };
            self.onsets.push(Onset { port, pod: backend.pod(), backend, cause: "refused".into(), at: self.now });
        }
    }

    fn answer(&self, number: u16) {
        self.balancer.backend(address(number)).unwrap().mark_healthy();
    }

    fn pass(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.now += 1000;
            self.watchlist.advance(std::mem::take(&mut self.onsets), self.now, &mut |line| {
                let (Line::Warning(text) | Line::Info(text)) = line;
                self.log.extend((!self.is_log_blocked).then_some(text));
                !self.is_log_blocked
            });
        }
    }

    fn count(&self, words: &str) -> usize {
        self.log.iter().filter(|line| line.contains(words)).count()
    }

    fn left_out(&self) -> usize {
        let numbers = self.log.iter().filter_map(|line| line.strip_prefix(LEFT_OUT)?.split([':', ';']).nth(1));
        numbers.map(|number| number.trim().parse::<usize>().unwrap()).sum()
    }
}

#[test]
fn a_failure_and_its_end_get_one_line_each_and_are_then_forgotten() {
    let mut node = Node::with(2);
    for _ in 0..100 {
        node.fail(1);
        node.pass(1);
    }
    node.answer(1);
    node.pass(1);
    let subject = "Service shop/web (TCP, IPv4): endpoint 127.0.0.1:1 (pod web-1)";
    let lines = ["is failing: refused", "has recovered: it answers again after 101s"];
    assert_eq!(node.log, lines.map(|line| format!("{subject} {line}")));
    assert!(node.watchlist.is_empty());
}

#[test]
fn a_trial_that_passes_in_silence_is_no_recovery() {
    let mut node = Node::with(1);
    node.fail(0);
    for _ in 0..2 {
        node.pass(2);
        let (policy, client) = (TrafficPolicy::Cluster, address(0).ip());
        node.balancer.pick(Request { policy, client, candidates: None, tried: &[], now: node.now }, || 0).unwrap();
    }
    assert!(!node.balancer.backend(address(0)).unwrap().is_ejected(node.now));
    node.pass(1);
    assert_eq!(node.count(RECOVERED), 0);
    node.answer(0);
    node.pass(1);
    assert_eq!(node.count(RECOVERED), 1);
}

#[test]
fn neither_a_removal_nor_a_new_pod_is_a_recovery_but_a_return_can_be() {
    let mut node = Node::with(3);
    for number in 0..3 {
        node.fail(number);
    }
    let successor = Endpoint { pod: Some("next".into()), ..endpoint(1) };
    node.list(&[successor.clone(), Endpoint { ready: false, serving: false, ..endpoint(2) }]);
    node.pass(5);
    assert_eq!((node.count(FAILING), node.log.len()), (3, 3), "also the one that went before the next second");

    node.list(&[endpoint(0), successor, endpoint(2)]);
    node.answer(0);
    node.fail(1);
    node.answer(2);
    node.pass(1);
    assert_eq!(
        [node.count("(pod next) is failing"), node.count("(pod web-2) has recovered"), node.log.len()],
        [1, 1, 5]
    );
}

#[test]
fn an_endpoint_that_flaps_is_limited_and_its_last_state_is_told() {
    let mut node = Node::with(2);
    for _ in 0..30 {
        node.fail(0);
        node.pass(1);
        node.answer(0);
    }
    node.fail(0);
    node.fail(1);
    node.pass(1);
    assert_eq!([node.count("web-0"), node.count("web-1")], [4, 1]);
    node.pass(120);
    assert!(node.log.iter().rfind(|line| line.contains("web-0")).unwrap().contains(LATE), "{:#?}", node.log);
    assert_eq!((node.left_out(), node.count(LEFT_OUT)), (61 - 4, 3));
}

#[test]
fn thousands_that_fail_at_once_leave_room_for_the_next() {
    let mut node = Node::with(5_001);
    for number in 0..5_000 {
        node.fail(number);
    }
    node.pass(1);
    assert_eq!((node.log.len(), node.left_out(), node.count("failing now: 5000.")), (21, 4_980, 1));
    node.pass(300);
    assert_eq!(node.count(LATE), 31);
    node.fail(5_000);
    node.pass(1);
    assert_eq!(node.count("(pod web-5000) is failing"), 1);
    for number in 0..=5_000 {
        node.answer(number);
    }
    node.pass(60);
    assert_eq!((node.count(RECOVERED), node.left_out()), (20, 4_980 + 4_981));
    assert!(node.watchlist.is_empty());
}

#[test]
fn what_a_blocked_log_has_missed_is_told_afterwards() {
    let mut node = Node { is_log_blocked: true, ..Node::with(1) };
    node.fail(0);
    node.pass(9);
    node.is_log_blocked = false;
    node.pass(1);
    assert_eq!((node.count("started failing 10s ago"), node.left_out()), (1, 1));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 64, ..Default::default() })]

    #[test]
    fn every_change_is_logged_or_counted_within_the_limits(
        seconds in prop::collection::vec(prop::collection::vec((0..40u16, any::<bool>()), 0..20), 1..100),
    ) {
        let mut node = Node::with(40);
        let mut is_failing = [false; 40];
        let mut changes = 0;
        for events in &seconds {
            for &(number, fails) in events {
                changes += usize::from(std::mem::replace(&mut is_failing[usize::from(number)], fails) != fails);
                if fails { node.fail(number) } else { node.answer(number) }
            }
            node.pass(1);
        }
        prop_assert!(node.count(FAILING) + node.count(LATE) <= 20 + seconds.len() / 6);
        for number in 0..40 {
            let lines = node.count(&format!("web-{number})"));
            prop_assert!(lines <= 2 * (2 + seconds.len() / 60));
        }
        node.pass(60);
        prop_assert_eq!(node.count(FAILING) + node.count(RECOVERED) + node.left_out(), changes);
    }
}
