//! The `direct` way: no netfilter. Listeners are bound to the frontends themselves, and routing delivers to them.
//!
//! The kernel walks routing rules one by one, so there is one for each protocol and port number, not for each Service.
//! It leads to a table that holds the addresses with that port.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use super::error::Error;
use super::modes::{AddressSupport, Capabilities};
use super::nat_rules::{Condition, NatRules};
use super::policy_routing::{DIRECT_PRIORITY, FIRST_TABLE, Routing, takes_route, takes_rule};
use super::wanted::{Delta, Wanted};
use crate::model::{Family, InterceptMode, Protocol, RedirectMatch};
use crate::sys;
use crate::sys::netlink::route::{Action, LOCAL_TABLE, RouteKey, RouteKind, Rule};

const BY_PORT: u32 = DIRECT_PRIORITY;
const FRAGMENTS: u32 = DIRECT_PRIORITY + 1;
const FRAGMENT_TABLE: u32 = FIRST_TABLE + 2;

pub struct Direct {
    capabilities: Capabilities,
    /// Some route is kept only for the connections that still use it.
    is_holding: bool,
}

impl Direct {
    /// It fails only for an IPv6 that a sysctl has turned off.
    pub fn probe(family: Family) -> Result<Self, Error> {
        let is_transparent = sys::socket(family, Protocol::Tcp).is_ok_and(|s| sys::set_transparent(&s, family).is_ok());
        let has_routes = takes_route(family);
        if family == Family::V6 && !has_routes && takes_route(Family::V4) {
            Err(Error::NoRouting)
        } else if is_transparent && takes_rule(family, Some(1)) {
            Ok(Self::new(family, AddressSupport::Ports, "routing rules by port"))
        } else if has_routes {
            Ok(Self::new(family, AddressSupport::WholeClusterIps, "local routes"))
        } else {
            Ok(Self::new(family, AddressSupport::None, "only the node's own addresses, as routes can't be added"))
        }
    }

    pub fn local_only(family: Family) -> Self {
        Self::new(family, AddressSupport::None, "only the node's own addresses")
    }

    fn new(family: Family, address_support: AddressSupport, detail: &str) -> Self {
        let (mode, detail) = (InterceptMode::Direct, detail.into());
        let capabilities =
            Capabilities { family, mode, detail, address_support, bypass: false, keep_source: false, flavour: None };
        Self { capabilities, is_holding: false }
    }
}

fn table_of(protocol: Protocol, port: u16) -> u32 {
    FIRST_TABLE | u32::from(protocol.number()) << 16 | u32::from(port)
}

fn routing(family: Family, address_support: AddressSupport, wanted: &Wanted) -> Routing {
    let mut routing = Routing::default();
    let local = RouteKind::Local { source: wanted.host.stable_ip(family) };
    let redirects = wanted.redirects.iter().filter(|(redirect, _)| redirect.family() == family);
    for (redirect, target) in redirects.filter(|(redirect, _)| !wanted.host.owns(redirect.address.ip())) {
        let (protocol, port) = (redirect.protocol, redirect.address.port());
        let key = |table| RouteKey { table, to: redirect.address.ip().into() };
        if address_support == AddressSupport::WholeClusterIps && target.is_cluster_ip {
            routing.routes.insert(key(LOCAL_TABLE), local);
        }
        if address_support != AddressSupport::Ports {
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
            routing.routes.insert(key, RouteKind::Local { source: wanted.host.stable_ip(Family::of(ip)) });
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

/// The frontends that have a route to which a rule leads.
pub fn redirects_in(found: &Routing) -> BTreeMap<RedirectMatch, u16> {
    let actions: BTreeSet<_> = found.rules.iter().map(|rule| rule.action).collect();
    let reached = found.routes.keys().filter(|key| actions.contains(&Action::Lookup(key.table)));
    let redirects = reached.filter_map(|RouteKey { table, to }| {
        let (protocol, port) = (Protocol::from_number((table >> 16) as u8)?, *table as u16);
        Some((RedirectMatch { protocol, address: SocketAddr::new(to.addr(), port), outside: false }, port))
    });
    redirects.collect()
}

/// All its state is routing, which the engine keeps for every way.
impl NatRules for Direct {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn routing(&mut self, wanted: &Wanted, present: &Routing) -> Routing {
        let mut routing = routing(self.capabilities.family, self.capabilities.address_support, wanted);
        self.is_holding = hold(&mut routing, present, wanted, sys::tcp_table::busy_addresses);
        routing
    }

    fn routing_is_provisional(&self) -> bool {
        self.is_holding
    }

    fn read_back(&mut self) -> BTreeMap<RedirectMatch, u16> {
        redirects_in(&Routing::read(self.capabilities.family).unwrap_or_default())
    }

    fn install(&mut self, _: &Wanted) -> Result<(), Error> {
        Ok(())
    }

    fn update(&mut self, _: &Wanted, _: &Delta) -> Result<u32, Error> {
        Ok(0)
    }

    fn check(&mut self, _: &Wanted) -> Condition {
        Condition::Intact
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_outlives_its_service_only_for_open_connections() {
        let (present, mut next) = (routing(Family::V4, AddressSupport::Ports, &Wanted::example()), Routing::default());
        assert!(!hold(&mut next, &present, &Wanted::default(), BTreeSet::new));
        assert!(hold(&mut next, &present, &Wanted::default(), || ["10.96.0.10:80".parse().unwrap()].into()));
        let kept: Vec<_> = next.routes.keys().map(|key| (key.table, key.to.to_string())).collect();
        assert_eq!((kept, next.rules.len()), (vec![(table_of(Protocol::Tcp, 80), "10.96.0.10/32".into())], 1));
    }

    #[test]
    fn routes_and_rules() {
        let mut wanted = Wanted::example();
        wanted.redirects.retain(|redirect, _| !redirect.outside && !redirect.is_node_port());
        let text = |address_support| {
            let [Routing { mut routes, mut rules }, ipv6] =
                Family::ALL.map(|family| routing(family, address_support, &wanted));
            routes.extend(ipv6.routes);
            rules.extend(ipv6.rules);
            let routes = routes.iter().map(|(key, kind)| format!("table {:#x} {} {kind:?}\n", key.table, key.to));
            format!(
                "# {address_support:?}\n{}",
                routes.chain(rules.iter().map(|rule| format!("{rule:?}\n"))).collect::<String>()
            )
        };
        insta::assert_snapshot!(
            [AddressSupport::Ports, AddressSupport::WholeClusterIps, AddressSupport::None].map(text).concat()
        );
    }
}
