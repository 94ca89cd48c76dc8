//! The routing that brings a reply back to us although it is addressed to the client.

use ipnet::IpNet;

use super::policy_routing::{FIRST_TABLE, REPLY_PRIORITY, Routing, takes_route, takes_rule};
use crate::model::{Family, Marks, Protocol};
use crate::sys;
use crate::sys::netlink::route::{Action, MAIN_TABLE, MarkMatch, RouteKey, RouteKind, Rule};

const TABLE: u32 = FIRST_TABLE + 1;

pub fn is_possible(family: Family) -> bool {
    let is_transparent = |socket| sys::set_transparent(&socket, family).is_ok();
    sys::socket(family, Protocol::Udp).is_ok_and(is_transparent) && takes_rule(family, None) && takes_route(family)
}

pub fn is_in(routing: &Routing) -> bool {
    routing.routes.keys().any(|key| key.table == TABLE)
}

/// The marks of the process that made these rules. Its first rule has all their bits.
pub fn marks_in(routing: &Routing) -> Option<Marks> {
    let first = routing.rules.iter().find(|rule| rule.action == Action::Lookup(TABLE))?;
    Marks::from_mask(first.mark?.value)
}

pub fn routing(family: Family, marks: Marks) -> Routing {
    let rule = |order, mark, table| Rule {
        mark: Some(MarkMatch::exactly(mark)),
        ..Rule::new(family, REPLY_PRIORITY + order, Action::Lookup(table))
    };
    let rules = [
        rule(0, marks.local_reply(), TABLE),
        // With src_valid_mark, the reverse-path check looks the source up with the packet's mark, as if from
        // loopback. It must not find our table, where every address is local.
        Rule { from_loopback: true, ..rule(1, marks.reply(), MAIN_TABLE) },
        rule(2, marks.reply(), TABLE),
    ];
    let everything = RouteKey { table: TABLE, to: IpNet::new_assert(family.unspecified(), 0) };
    Routing { routes: [(everything, RouteKind::Local { source: None })].into(), rules: rules.into() }
}
