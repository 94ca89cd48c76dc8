//! Turns frontends into routes and routing rules, and back.
//!
//! The kernel walks routing rules one by one, for each packet that it routes. So there is a rule for each range of
//! ports, not for each Service. It leads to a table that holds the addresses with that range.
//!
//! ```text
//! 70  a packet with a port that rules can name goes to 73
//! 71  UDP fragments
//! 72  port 65535
//! 73  the ranges, if they are few; otherwise:
//! 74  a packet that a gate holds goes to 76
//! 75  any other goes to 78
//! 76  the ranges of ordinary addresses
//! 77  the ranges that only addresses with very many have
//! 78  the end
//! ```
//!
//! Release 0.1.0 has all its ranges at 73. No rule here jumps over those, so an upgrade or a rollback loses no packet.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use super::frontends::{Frontends, PortRange};
use super::gates::{self, Gate, MAX_GATES, NAMEABLE_PORTS};
use super::tables::{self, Contents, FRAGMENT_TABLE};
use crate::intercept::policy_routing::{DIRECT_PRIORITY, Routing};
use crate::model::{Family, FrontendKey, Protocol};
use crate::sys::netlink::route::RoutingAction::{Goto, Lookup, Nothing};
use crate::sys::netlink::route::{RouteKey, RouteKind, RoutingRule};

const HAS_PORT_PRIORITY: u32 = DIRECT_PRIORITY;
const FRAGMENT_PRIORITY: u32 = DIRECT_PRIORITY + 1;
const LAST_PORT_PRIORITY: u32 = DIRECT_PRIORITY + 2;
const UNGATED_PRIORITY: u32 = DIRECT_PRIORITY + 3;
const GATE_PRIORITY: u32 = DIRECT_PRIORITY + 4;
const BYPASS_PRIORITY: u32 = DIRECT_PRIORITY + 5;
const GATED_PRIORITY: u32 = DIRECT_PRIORITY + 6;
const SCATTERED_PRIORITY: u32 = DIRECT_PRIORITY + 7;
const END_PRIORITY: u32 = DIRECT_PRIORITY + 8;

/// An address with more ranges than this has its rules last, so that other Services' packets don't pass them.
const MAX_ORDINARY_RANGES: usize = 32;

/// `present` is what the kernel has, of which as much as possible is to stay.
pub fn routing(frontends: &Frontends, present: &Routing) -> Routing {
    let family = frontends.family;
    let by_address = frontends.ranges_by_address();
    let mut routing = Routing::default();
    let mut wanted: BTreeMap<PortRange, Contents> = BTreeMap::new();
    for (&ip, ranges) in &by_address {
        for &(range, kind) in ranges {
            let contents = wanted.entry(range).or_default();
            contents.routes.push((ip, kind));
            contents.is_ordinary |= ranges.len() <= MAX_ORDINARY_RANGES;
            // A fragment has no port to match. Those for a cluster IP can be meant for nobody else; an external IP's
            // can.
            if range.protocol == Protocol::Udp && kind == frontends.local && frontends.cluster_ips.contains(&ip) {
                routing.routes.insert(RouteKey { table: FRAGMENT_TABLE, to: ip.into() }, kind);
                routing.rules.extend(portless_rules(family, Protocol::Udp, FRAGMENT_PRIORITY, FRAGMENT_TABLE));
            }
        }
    }
    // The gates are rules too, so they pay only for more ranges than there can be gates.
    let is_gated = wanted.len() > MAX_GATES;
    if is_gated {
        routing.rules.extend(gate_rules(frontends, &by_address));
    }
    for (range, table) in tables::assign(&wanted, present) {
        let Contents { routes, is_ordinary } = &wanted[&range];
        routing.routes.extend(routes.iter().map(|&(ip, kind)| (RouteKey { table, to: ip.into() }, kind)));
        if range.is_last_port() {
            routing.rules.extend(portless_rules(family, range.protocol, LAST_PORT_PRIORITY, table));
            continue;
        }
        let priority = match (is_gated, is_ordinary) {
            (false, _) => UNGATED_PRIORITY,
            (true, true) => GATED_PRIORITY,
            (true, false) => SCATTERED_PRIORITY,
        };
        routing.rules.insert(RoutingRule {
            protocol: Some(range.protocol),
            ports: Some((range.first, range.last)),
            ..RoutingRule::new(family, priority, Lookup(table))
        });
    }
    routing
}

/// The rules that lead to `table` all packets of the protocol that have no port which a rule can name.
fn portless_rules(family: Family, protocol: Protocol, priority: u32, table: u32) -> [RoutingRule; 3] {
    let rule = |priority, ports, action| RoutingRule {
        protocol: Some(protocol),
        ports,
        ..RoutingRule::new(family, priority, action)
    };
    [
        rule(HAS_PORT_PRIORITY, Some(NAMEABLE_PORTS), Goto(UNGATED_PRIORITY)),
        rule(priority, None, Lookup(table)),
        RoutingRule::new(family, UNGATED_PRIORITY, Nothing),
    ]
}

fn gate_rules(frontends: &Frontends, by_address: &BTreeMap<IpAddr, Vec<(PortRange, RouteKind)>>) -> Vec<RoutingRule> {
    let rule = |priority, action| RoutingRule::new(frontends.family, priority, action);
    let mut addresses = Vec::new();
    for (ip, ranges) in by_address {
        let gated = || ranges.iter().map(|(range, _)| range).filter(|range| !range.is_last_port());
        if let Some(ports) = gated().map(|range| range.first).min().zip(gated().map(|range| range.last).max()) {
            addresses.push((*ip, ports));
        }
    }
    // The kernel ignores a `goto` to a priority that has no rule, so each target has one that does nothing.
    let mut rules =
        vec![rule(BYPASS_PRIORITY, Goto(END_PRIORITY)), rule(GATED_PRIORITY, Nothing), rule(END_PRIORITY, Nothing)];
    for gate in gates::cover(addresses, &frontends.cluster_ips) {
        let jump = rule(GATE_PRIORITY, Goto(GATED_PRIORITY));
        rules.push(RoutingRule { to: Some(gate.to), ports: Some(gate.ports), ..jump });
    }
    rules
}

/// Lists the frontends that have a route to which the rules lead. It reads the layout of release 0.1.0 too.
pub fn routed_in(found: &Routing) -> Vec<(FrontendKey, RouteKind)> {
    let gates: Vec<_> = found.rules.iter().filter_map(|rule| Some(Gate { to: rule.to?, ports: rule.ports? })).collect();
    let has_bypass = found.rules.iter().any(|rule| rule.action == Goto(END_PRIORITY));
    let mut routed = Vec::new();
    for rule in &found.rules {
        let ports = rule.ports.or((rule.priority == LAST_PORT_PRIORITY).then_some((u16::MAX, u16::MAX)));
        let (Lookup(table), Some(protocol), Some((first, last))) = (rule.action, rule.protocol, ports) else {
            continue;
        };
        let needs_gate = has_bypass && rule.priority >= GATED_PRIORITY;
        for (to, kind) in found.routes_in(table) {
            for address in (first..=last).map(|port| SocketAddr::new(to.addr(), port)) {
                if !needs_gate || gates.iter().any(|gate| gate.holds(address)) {
                    routed.push((FrontendKey { protocol, address }, kind));
                }
            }
        }
    }
    routed
}
