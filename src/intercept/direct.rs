//! The `direct` way: no netfilter. Listeners are bound to the frontends themselves, and routing delivers to them.
//!
//! The kernel walks routing rules one by one, so there is one for each protocol and port number, not for each Service.
//! It leads to a table that holds the addresses with that port.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use super::policy_routing::{FIRST_PRIORITY, FIRST_TABLE, Routing, takes_route, takes_rule};
use super::{Capabilities, Delta, Error, Interceptor, Reach, Wanted};
use crate::model::{Capture, Family, Protocol, Way};
use crate::sys;
use crate::sys::netlink::route::{Action, LOCAL_TABLE, RouteKey, RouteKind, Rule};

const BY_PORT: u32 = FIRST_PRIORITY + 3;
const FRAGMENTS: u32 = FIRST_PRIORITY + 4;
const FRAGMENT_TABLE: u32 = FIRST_TABLE + 2;

pub struct Direct {
    capabilities: Capabilities,
    /// Some route is kept only for the connections that still use it.
    is_holding: bool,
}

impl Direct {
    pub fn probe(families: &[Family]) -> Self {
        let family = families.first().copied().unwrap_or(Family::V4);
        let is_transparent = sys::socket(family, Protocol::Tcp).is_ok_and(|s| sys::set_transparent(&s, family).is_ok());
        if is_transparent && takes_rule(family, Some(1)) {
            let families = families
                .iter()
                .copied()
                .filter(|other| *other == family || (takes_rule(*other, Some(1)) && takes_route(*other)));
            Self::new(families.collect(), Reach::Ports, "routing rules by port")
        } else if takes_route(family) {
            Self::new(
                families.iter().copied().filter(|family| takes_route(*family)).collect(),
                Reach::WholeClusterIps,
                "local routes",
            )
        } else {
            Self::new(families.to_vec(), Reach::None, "only the node's own addresses, as routes can't be added")
        }
    }

    pub fn local_only() -> Self {
        Self::new(Family::ALL.into(), Reach::None, "only the node's own addresses")
    }

    fn new(families: Vec<Family>, reach: Reach, detail: &str) -> Self {
        let (way, detail) = (Way::Direct, detail.into());
        let capabilities =
            Capabilities { way, detail, families, reach, bypass: vec![], keep_source: vec![], marks_input: false };
        Self { capabilities, is_holding: false }
    }
}

fn table_of(protocol: Protocol, port: u16) -> u32 {
    FIRST_TABLE | u32::from(protocol.number()) << 16 | u32::from(port)
}

fn routing(reach: Reach, wanted: &Wanted) -> Routing {
    let mut routing = Routing::default();
    let local = Family::ALL.map(|family| RouteKind::Local { source: wanted.host.anchor(family) });
    for (capture, target) in wanted.captures.iter().filter(|(capture, _)| !wanted.host.owns(capture.address.ip())) {
        let (family, protocol, port) = (capture.family(), capture.protocol, capture.address.port());
        let key = |table| RouteKey { table, to: capture.address.ip().into() };
        let local = local[family as usize];
        if reach == Reach::WholeClusterIps && target.is_cluster_ip {
            routing.routes.insert(key(LOCAL_TABLE), local);
        }
        if reach != Reach::Ports {
            continue;
        }
        let rule =
            |priority, ports, action| Rule { protocol: Some(protocol), ports, ..Rule::new(family, priority, action) };
        let table = table_of(protocol, port);
        let refusal = if protocol == Protocol::Tcp { RouteKind::Unreachable } else { RouteKind::Prohibited };
        routing.routes.insert(key(table), if target.refuses { refusal } else { local });
        routing.rules.insert(rule(BY_PORT, Some((port, port)), Action::Lookup(table)));
        // A fragment has no port to match. Those for a cluster IP can be meant for nobody else; an external IP's can.
        if protocol == Protocol::Udp && target.is_cluster_ip && !target.refuses {
            routing.routes.insert(key(FRAGMENT_TABLE), local);
            routing.rules.extend([
                rule(FRAGMENTS, Some((1, u16::MAX - 1)), Action::Goto(FRAGMENTS + 2)),
                rule(FRAGMENTS + 1, None, Action::Lookup(FRAGMENT_TABLE)),
                Rule::new(family, FRAGMENTS + 2, Action::Nothing),
            ]);
        }
    }
    routing
}

/// Keeps each route that is to go for as long as connections need it, and returns whether there is one. Unlike
/// conntrack, a route steers every packet and not just the first.
fn hold(
    routing: &mut Routing,
    present: &Routing,
    wanted: &Wanted,
    busy: impl FnOnce() -> BTreeSet<SocketAddr>,
) -> bool {
    let is_local = |kind: Option<&RouteKind>| matches!(kind, Some(RouteKind::Local { .. }));
    let going = present.routes.iter().filter(|(key, kind)| is_local(Some(kind)) && !is_local(routing.routes.get(key)));
    let (going, busy) = (going.map(|(key, _)| *key).collect::<Vec<_>>(), LazyCell::new(busy));
    let mut any = false;
    for key in going {
        let ip = key.to.addr();
        let mut ports = busy.range(SocketAddr::new(ip, 0)..=SocketAddr::new(ip, u16::MAX)).map(SocketAddr::port);
        if ports.any(|port| [LOCAL_TABLE, table_of(Protocol::Tcp, port)].contains(&key.table)) {
            routing.routes.insert(key, RouteKind::Local { source: wanted.host.anchor(Family::of(ip)) });
            routing.rules.extend(
                present
                    .rules
                    .iter()
                    .filter(|rule| rule.family == Family::of(ip) && rule.action == Action::Lookup(key.table)),
            );
            any = true;
        }
    }
    any
}

/// All its state is routing, which the engine keeps for every way.
impl Interceptor for Direct {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn routing(&mut self, wanted: &Wanted, present: &Routing) -> Routing {
        let mut routing = routing(self.capabilities.reach, wanted);
        self.is_holding = hold(&mut routing, present, wanted, sys::tcp_table::busy_addresses);
        routing
    }

    fn routing_is_provisional(&self) -> bool {
        self.is_holding
    }

    fn read_back(&mut self) -> BTreeMap<Capture, u16> {
        let found = Routing::read().unwrap_or_default();
        let captures = found.routes.keys().filter_map(|RouteKey { table, to }| {
            let (protocol, port) = (Protocol::from_number((table >> 16) as u8)?, *table as u16);
            let is_reached = found
                .rules
                .iter()
                .any(|rule| rule.family == Family::of(to.addr()) && rule.action == Action::Lookup(*table));
            is_reached
                .then_some((Capture { protocol, address: SocketAddr::new(to.addr(), port), outside: false }, port))
        });
        captures.collect()
    }

    fn install(&mut self, _: &Wanted) -> Result<(), Error> {
        Ok(())
    }

    fn update(&mut self, _: &Wanted, _: &Delta) -> Result<(), Error> {
        Ok(())
    }

    fn is_intact(&mut self, _: &Wanted, _: bool) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_outlives_its_service_only_for_open_connections() {
        let (present, mut next) = (routing(Reach::Ports, &Wanted::example()), Routing::default());
        assert!(!hold(&mut next, &present, &Wanted::default(), BTreeSet::new));
        assert!(hold(&mut next, &present, &Wanted::default(), || ["10.96.0.10:80".parse().unwrap()].into()));
        let kept: Vec<_> = next.routes.keys().map(|key| (key.table, key.to.to_string())).collect();
        assert_eq!((kept, next.rules.len()), (vec![(table_of(Protocol::Tcp, 80), "10.96.0.10/32".into())], 1));
    }

    #[test]
    fn routes_and_rules() {
        let mut wanted = Wanted::example();
        wanted.captures.retain(|capture, _| !capture.outside && !capture.is_node_port());
        let text = |reach| {
            let Routing { routes, rules } = routing(reach, &wanted);
            let routes = routes.iter().map(|(key, kind)| format!("table {:#x} {} {kind:?}\n", key.table, key.to));
            format!("# {reach:?}\n{}", routes.chain(rules.iter().map(|rule| format!("{rule:?}\n"))).collect::<String>())
        };
        insta::assert_snapshot!([Reach::Ports, Reach::WholeClusterIps, Reach::None].map(text).concat());
    }
}
