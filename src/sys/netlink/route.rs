//! The routing side of netlink (rtnetlink): interfaces and their addresses, routes, and routing rules.

mod interfaces;
mod links;
mod lookup;
mod message;
mod notifications;
mod routes;
mod rules;

pub use interfaces::{
    LOOPBACK_INDEX, addresses, interface_index, interface_name, neighbours, own_addresses, port_towards,
};
pub use links::{links, namespace_id};
pub use lookup::{NextHop, Origin, next_hop, next_hop_marked, next_hop_to_port};
pub use routes::{
    LOCAL_TABLE, MAIN_TABLE, MainRoute, RouteKey, RouteKind, delete_landing_route, delete_route, landing_routes,
    main_routes, routes, set_landing_route, set_route,
};
pub use rules::{MarkMatch, RoutingAction, RoutingRule, add_rule, delete_rule, foreign_rules, rules};
