//! The routing that brings a reply back to us although it is addressed to the client.

use ipnet::IpNet;

use super::policy_routing::{FIRST_PRIORITY, FIRST_TABLE, Routing, takes_route, takes_rule};
use crate::model::Family;
use crate::model::mark::{DELIVER, DIAL};
use crate::sys::netlink::route::{Action, MAIN_TABLE, RouteKey, RouteKind, Rule};

pub const TABLE: u32 = FIRST_TABLE + 1;

pub fn is_possible(family: Family) -> bool {
    let is_transparent = |socket| crate::sys::set_transparent(&socket, family).is_ok();
    crate::sys::socket(family, crate::model::Protocol::Udp).is_ok_and(is_transparent)
        && takes_rule(family, None)
        && takes_route(family)
}

pub fn routing(families: &[Family]) -> Routing {
    let mut routing = Routing::default();
    for family in families {
        let rule = |order, mark, table| Rule {
            mark: Some(mark),
            ..Rule::new(*family, FIRST_PRIORITY + order, Action::Lookup(table))
        };
        routing.rules.extend([
            // The reply of a backend on the node's own network.
            rule(0, DIAL | DELIVER, TABLE),
            // With src_valid_mark, the reverse-path check looks the source up with the packet's mark, as if from
            // loopback. It must not find our table, where every address is local.
            Rule { from_loopback: true, ..rule(1, DELIVER, MAIN_TABLE) },
            rule(2, DELIVER, TABLE),
        ]);
        let everything = RouteKey { table: TABLE, to: IpNet::new_assert(family.unspecified(), 0) };
        routing.routes.insert(everything, RouteKind::Local { source: None });
    }
    routing
}
