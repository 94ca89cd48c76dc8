//! The `direct` way: no netfilter. Listeners are bound to the frontends themselves, and routing delivers to them.
//!
//! The kernel walks routing rules one by one, so there is one for each protocol and port number, not for each Service.
//! It leads to a table that holds the addresses with that port.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use super::policy_routing::{FIRST_PRIORITY, FIRST_TABLE, Routing, takes_rule};
use super::{Capabilities, Delta, Error, Interceptor, Reach, Wanted};
use crate::model::{Capture, Family, Protocol, Way};
use crate::sys;
use crate::sys::netlink::route::{Action, LOCAL_TABLE, RouteKey, RouteKind, Rule};

const BY_PORT: u32 = FIRST_PRIORITY + 3;
const FRAGMENTS: u32 = FIRST_PRIORITY + 4;
const FRAGMENT_TABLE: u32 = FIRST_TABLE + 2;

pub struct Direct(Capabilities);

impl Direct {
    pub fn probe(families: &[Family]) -> Self {
        let family = families.first().copied().unwrap_or(Family::V4);
        let is_transparent = sys::socket(family, Protocol::Tcp).is_ok_and(|s| sys::set_transparent(&s, family).is_ok());
        if is_transparent && takes_rule(family, Some(1)) {
            let families = families.iter().copied().filter(|other| *other == family || takes_rule(*other, Some(1)));
            Self::new(families.collect(), Reach::Ports, "routing rules by port")
        } else if takes_route(family) {
            Self::new(families.to_vec(), Reach::WholeClusterIps, "local routes")
        } else {
            Self::new(families.to_vec(), Reach::None, "only the node's own addresses, as routes can't be added")
        }
    }

    pub fn local_only() -> Self {
        Self::new(Family::ALL.into(), Reach::None, "only the node's own addresses")
    }

    fn new(families: Vec<Family>, reach: Reach, detail: &str) -> Self {
        let (way, detail) = (Way::Direct, detail.into());
        Self(Capabilities { way, detail, families, reach, bypass: vec![], keep_source: vec![], marks_input: false })
    }
}

/// Tried on an address that is local anyway.
fn takes_route(family: Family) -> bool {
    let key = RouteKey { table: FIRST_TABLE, to: family.pick([127, 107, 107, 107].into(), family.loopback()).into() };
    let with = Routing { routes: [(key, RouteKind::Local { source: None })].into(), ..Routing::default() };
    with.write(&Routing::default()).and_then(|()| Routing::default().write(&with)).is_ok()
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
        // The kernel can't send a reset from an address that the node does not have.
        routing.routes.insert(key(table), if target.refuses { RouteKind::Unreachable } else { local });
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

/// All its state is routing, which the engine keeps for every way.
impl Interceptor for Direct {
    fn capabilities(&self) -> &Capabilities {
        &self.0
    }

    fn routing(&self, wanted: &Wanted) -> Routing {
        routing(self.0.reach, wanted)
    }

    fn read_back(&mut self) -> BTreeMap<Capture, u16> {
        let found = Routing::read().unwrap_or_default();
        let captures = found.routes.keys().filter_map(|RouteKey { table, to }| {
            let (protocol, port) = (Protocol::from_number((table >> 16) as u8)?, *table as u16);
            let is_reached = found.rules.iter().any(|rule| rule.action == Action::Lookup(*table));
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
