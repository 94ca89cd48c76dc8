use std::net::{IpAddr, Ipv4Addr};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::listeners::RedirectTarget;
use crate::model::Duty;
use crate::sys::netlink::route::{RoutingAction, RoutingRule};

const LOCAL: RouteKind = RouteKind::Local { source: None };

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// Cluster IPs are those in 10.0.0.0/8.
fn add(wanted: &mut Wanted, protocol: Protocol, ip: IpAddr, ports: impl IntoIterator<Item = u16>, refuses: bool) {
    let is_cluster_ip = matches!(ip, IpAddr::V4(ip) if ip.octets()[0] == 10);
    for port in ports {
        let redirect = RedirectMatch { protocol, address: (ip, port).into(), outside: false };
        wanted.redirects.insert(redirect, RedirectTarget { port, is_cluster_ip, refuses, duty: Duty::Sole });
    }
}

fn routing_after(present: &Routing, wanted: &Wanted) -> Routing {
    layout::routing(&Frontends::of(wanted, Family::V4), present)
}

fn routing_of(wanted: &Wanted) -> Routing {
    routing_after(&Routing::default(), wanted)
}

/// Walks the rules as the kernel does. Returns the route that it finds, and the number of rules that it has tried.
fn walk(routing: &Routing, protocol: Protocol, ip: IpAddr, port: u16) -> (Option<RouteKind>, usize) {
    let (mut from, mut tried) = (0, 0);
    for rule in &routing.rules {
        if rule.priority < from {
            continue;
        }
        tried += 1;
        let matches = rule.to.is_none_or(|to| to.contains(&ip))
            && rule.protocol.is_none_or(|own| own == protocol)
            && rule.ports.is_none_or(|(first, last)| (first..=last).contains(&port));
        match rule.action {
            RoutingAction::Goto(target) if matches && routing.rules.iter().any(|rule| rule.priority == target) => {
                from = target;
            }
            RoutingAction::Lookup(table) if matches => {
                if let Some(kind) = routing.routes.get(&RouteKey { table, to: ip.into() }) {
                    return (Some(*kind), tried);
                }
            }
            _ => {}
        }
    }
    (None, tried)
}

fn text(routing: &Routing) -> String {
    let routes = routing.routes.iter().map(|(key, kind)| format!("table {:#x} {} {kind:?}\n", key.table, key.to));
    let rules = routing.rules.iter().map(|RoutingRule { priority, to, protocol, ports, action, .. }| {
        format!(
            "{priority}: to {to:?} {protocol:?} {ports:?} {}\n",
            match action {
                RoutingAction::Lookup(table) => format!("lookup {table:#x}"),
                action => format!("{action:?}"),
            }
        )
    });
    routes.chain(rules).collect()
}

#[test]
fn routes_and_rules() {
    let mut wanted = Wanted::example();
    wanted.redirects.retain(|redirect, _| !redirect.outside && !redirect.is_node_port());
    add(&mut wanted, Protocol::Tcp, ip("10.96.0.11"), 60_000..=65_535, false);
    add(&mut wanted, Protocol::Tcp, ip("10.96.0.11"), [62_000], true);
    let mut shown = String::new();
    for family in Family::ALL {
        let by_port = layout::routing(&Frontends::of(&wanted, family), &Routing::default());
        let (whole, _) = whole_addresses(family, &wanted, &Routing::default(), BTreeSet::new);
        shown += &format!("# {family} by port\n{}# {family} by address\n{}", text(&by_port), text(&whole));
    }
    add(&mut wanted, Protocol::Udp, ip("198.51.100.8"), (100..126).step_by(2), false);
    insta::assert_snapshot!(format!("{shown}# IPv4 with gates\n{}", text(&routing_of(&wanted))));
}

#[test]
fn consecutive_ports_on_many_addresses_take_one_rule() {
    let mut wanted = Wanted::default();
    for host in 1..=20 {
        add(&mut wanted, Protocol::Tcp, [198, 51, 100, host].into(), 1000..2000, false);
    }
    let routing = routing_of(&wanted);
    assert_eq!((routing.rules.len(), routing.routes.len()), (1, 20));
}

#[test]
fn only_its_own_packets_pass_the_rules_of_scattered_ports() {
    let mut wanted = Wanted::default();
    for scattered in ["10.96.0.9", "192.0.2.200"] {
        add(&mut wanted, Protocol::Tcp, ip(scattered), (1000..5000).step_by(2), false);
    }
    for host in 10..200 {
        add(&mut wanted, Protocol::Tcp, [10, 96, 0, host].into(), [443, 4998, 8080], false);
    }
    let routing = routing_of(&wanted);
    for (address, port, route) in
        [("10.244.1.2", 4000, None), ("192.0.2.201", 4000, None), ("10.96.0.10", 4998, Some(LOCAL))]
    {
        let (found, tried) = walk(&routing, Protocol::Tcp, ip(address), port);
        assert!(found == route && tried < 10, "{address}: {found:?} after {tried} rules");
    }
    assert_eq!(walk(&routing, Protocol::Tcp, ip("10.96.0.9"), 4000).0, Some(LOCAL));
}

#[test]
fn scattered_ports_share_a_table_and_keep_their_rules_when_all_change() {
    let scattered = |refuses| {
        let mut wanted = Wanted::default();
        add(&mut wanted, Protocol::Tcp, ip("10.96.0.9"), (1000..2000).step_by(2), refuses);
        wanted
    };
    let serving = routing_of(&scattered(false));
    let refusing = routing_after(&serving, &scattered(true));
    assert_eq!((serving.routes.len(), &serving.rules), (1, &refusing.rules));
    assert_eq!(refusing.routes.into_values().collect::<Vec<_>>(), [RouteKind::Unreachable]);
}

#[test]
fn no_table_shares_its_list_in_the_kernel_with_main_or_local() {
    let mut wanted = Wanted::default();
    for port in 1..600 {
        add(&mut wanted, Protocol::Tcp, Ipv4Addr::from_bits(0x0a60_0000 + u32::from(port)).into(), [port], false);
        add(
            &mut wanted,
            Protocol::Udp,
            Ipv4Addr::from_bits(0xc612_0000 + u32::from(port)).into(),
            [port, port + 1],
            false,
        );
    }
    assert!(routing_of(&wanted).routes.keys().all(|key| key.table & 0xff < 254));
}

#[test]
fn a_frontend_whose_gate_is_gone_is_not_in_force() {
    let mut wanted = Wanted::default();
    add(&mut wanted, Protocol::Tcp, ip("10.96.0.9"), (100..200).step_by(2), false);
    let mut routing = routing_of(&wanted);
    assert_eq!(redirects_in(&routing).len(), 50);
    routing.rules.retain(|rule| rule.to.is_none());
    assert_eq!(redirects_in(&routing).len(), 0);
}

#[test]
fn a_port_outlives_its_service_only_for_open_connections() {
    let mut wanted = Wanted::default();
    add(&mut wanted, Protocol::Tcp, ip("10.96.0.10"), 70..90, false);
    let present = routing_of(&wanted);
    let busy = || ["10.96.0.10:80".parse().unwrap()].into();

    let mut unchanged = Frontends::of(&wanted, Family::V4);
    assert!(!unchanged.keep_busy(layout::routed_in(&present), || panic!("the sockets are read for nothing")));
    let mut left = Frontends::of(&Wanted::default(), Family::V4);
    assert!(!left.keep_busy(layout::routed_in(&present), BTreeSet::new));
    assert!(left.keep_busy(layout::routed_in(&present), busy));
    assert_eq!(redirects_in(&layout::routing(&left, &present)).into_values().collect::<Vec<_>>(), [80]);

    let (present, _) = whole_addresses(Family::V4, &wanted, &Routing::default(), BTreeSet::new);
    assert_eq!(whole_addresses(Family::V4, &Wanted::default(), &present, busy), (present.clone(), true));
    assert_eq!(whole_addresses(Family::V4, &Wanted::default(), &present, BTreeSet::new), (Routing::default(), false));
}

/// The few addresses and ports of the property test, so that ranges often meet and overlap.
fn nth_ip(index: u8) -> IpAddr {
    Ipv4Addr::new([10, 198][usize::from(index % 2)], index % 3, index % 5, index).into()
}

fn nth_port(index: u16) -> u16 {
    if index < 20 { index + 1 } else { u16::MAX - (index - 20) }
}

fn changes() -> impl Strategy<Value = Vec<(Protocol, u8, u16, u16, bool)>> {
    let protocol = prop_oneof![Just(Protocol::Tcp), Just(Protocol::Udp)];
    prop::collection::vec((protocol, 0..40u8, 0..30u16, 1..8u16, prop::bool::weighted(0.3)), 0..40)
}

/// The first `scattered` addresses begin with so many ranges that they share tables.
fn wanted_of(scattered: u8, changes: &[(Protocol, u8, u16, u16, bool)]) -> Wanted {
    let mut wanted = Wanted::default();
    for (host, protocol) in (0..scattered).flat_map(|host| Protocol::ALL.map(|protocol| (host, protocol))) {
        add(&mut wanted, protocol, nth_ip(host), (0..38).step_by(2).map(nth_port), false);
    }
    for &(protocol, host, first, count, refuses) in changes {
        add(&mut wanted, protocol, nth_ip(host), (first..first + count).map(nth_port), refuses);
    }
    wanted
}

fn expected(wanted: &Wanted, protocol: Protocol, ip: IpAddr, port: u16) -> Option<RouteKind> {
    let target = wanted.redirects.get(&RedirectMatch { protocol, address: (ip, port).into(), outside: false })?;
    let refusal = if protocol == Protocol::Tcp { RouteKind::Unreachable } else { RouteKind::Prohibited };
    Some(if target.refuses { refusal } else { LOCAL })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn each_packet_finds_its_route_before_during_and_after_a_change(
        scattered in [0..4u8, 0..4u8], kept in changes(), gone in changes(), new in changes(),
    ) {
        let before = wanted_of(scattered[0], &[&kept[..], &gone].concat());
        let after = wanted_of(scattered[1], &[&kept[..], &new].concat());
        let old = routing_of(&before);
        let new = routing_after(&old, &after);
        prop_assert_eq!(&routing_after(&new, &after), &new);
        prop_assert!(redirects_in(&new).keys().eq(after.redirects.keys()));
        let gates: Vec<_> = new.rules.iter().filter(|rule| rule.to.is_some()).map(|rule| rule.ports).collect();
        let is_alike = |ports| gates.iter().filter(|other| *other == ports).count() > 1;
        prop_assert!(gates.len() <= gates::MAX_GATES);
        prop_assert!(gates.iter().all(|ports| !is_alike(ports) || *ports == Some(gates::NAMEABLE_PORTS)));

        // A write adds all that is new before it removes anything.
        let mut both = old.clone();
        both.routes.extend(&new.routes);
        both.rules.extend(&new.rules);
        for (ip, port) in (0..40).flat_map(|host| (0..38).map(move |index| (nth_ip(host), nth_port(index)))) {
            // To the rules, UDP for port 65535 looks like a fragment.
            for protocol in Protocol::ALL.into_iter().filter(|protocol| (*protocol, port) != (Protocol::Udp, u16::MAX)) {
                let allowed = [expected(&before, protocol, ip, port), expected(&after, protocol, ip, port)];
                prop_assert_eq!(walk(&new, protocol, ip, port).0, allowed[1]);
                prop_assert!(allowed.contains(&walk(&both, protocol, ip, port).0));
            }
        }
    }
}
