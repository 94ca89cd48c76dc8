//! A set of routes and routing rules of ours, which can be read from the kernel and written to it.
//!
//! Whatever is ours within these priorities and tables is read back, and removed unless it is wanted. That is how one
//! release replaces the layout of another.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;

use ipnet::IpNet;

use crate::intercept::error::{Error, failed_to};
use crate::model::Family;
use crate::sys::netlink::Netlink;
use crate::sys::netlink::route::{self, LOCAL_TABLE, RouteKey, RouteKind, RoutingRule};

/// The priority of the first of the three rules that match the marks of replies. They come after the local table, and
/// ahead of the rules of common network plugins. Release 0.1.0 has its rules for marks at 70 to 72, and can't delete a
/// rule that matches a whole mark, as these do.
pub const REPLY_PRIORITY: u32 = 67;
/// The priority of the first rule of the `direct` mode. Its last is 78, as release 0.1.0 deletes no others.
pub const DIRECT_PRIORITY: u32 = 70;
pub const PROBE_PRIORITY: u32 = 79;
pub const FIRST_TABLE: u32 = 0x6b00_0000;

// These ranges leave out the priority and the table of probes, which a running proxy must not take for damage.
const PRIORITIES: Range<u32> = REPLY_PRIORITY..PROBE_PRIORITY;
const TABLES: Range<u32> = FIRST_TABLE + 1..FIRST_TABLE + (1 << 24);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Routing {
    pub routes: BTreeMap<RouteKey, RouteKind>,
    pub rules: BTreeSet<RoutingRule>,
}

impl Routing {
    /// Reads the routes and rules of ours that the kernel has.
    pub fn read(family: Family) -> io::Result<Self> {
        let mut netlink = Netlink::route()?;
        // A kernel without policy routing has no rules to list.
        let rules = route::rules(&mut netlink, family).unwrap_or_default().into_iter();
        let routes = route::routes(&mut netlink, family)?.into_iter();
        Ok(Self {
            routes: routes.filter(|(key, _)| TABLES.contains(&key.table) || key.table == LOCAL_TABLE).collect(),
            rules: rules.filter(|rule| PRIORITIES.contains(&rule.priority)).collect(),
        })
    }

    pub fn routes_in(&self, table: u32) -> impl Iterator<Item = (IpNet, RouteKind)> {
        // The default, `0.0.0.0/0`, sorts before every other prefix.
        let from_table_on = self.routes.range(RouteKey { table, to: IpNet::default() }..);
        from_table_on.take_while(move |(key, _)| key.table == table).map(|(key, kind)| (key.to, *kind))
    }

    /// Removes all routes and rules of ours from the kernel.
    pub fn remove(family: Family) -> Result<(), Error> {
        Self::default().write(&Self::read(family).map_err(failed_to("list the routes"))?)
    }

    /// Changes the kernel's routing from `old` to `self`. It adds before it removes, and adds routes before the rules
    /// that lead to them.
    pub fn write(&self, old: &Self) -> Result<(), Error> {
        if self == old {
            return Ok(());
        }
        let mut netlink = Netlink::route().map_err(failed_to("reach the routing tables"))?;
        // One address that the kernel won't take must not keep the others from being served.
        let mut first_error = Ok(());
        let mut keep_first_error = |result: io::Result<()>, action: String| {
            if first_error.is_ok() {
                first_error = result.map_err(failed_to(action));
            }
        };
        for (key, kind) in self.routes.iter().filter(|(key, kind)| old.routes.get(key) != Some(kind)) {
            keep_first_error(route::set_route(&mut netlink, *key, *kind), format!("add a route to {}", key.to));
        }
        // The last rule goes in first, so that the target of a `goto` is there before it.
        for rule in self.rules.difference(&old.rules).collect::<Vec<_>>().into_iter().rev() {
            keep_first_error(route::add_rule(&mut netlink, rule), "add a routing rule".into());
        }
        for rule in old.rules.difference(&self.rules) {
            keep_first_error(route::delete_rule(&mut netlink, rule), "delete a routing rule".into());
        }
        for key in old.routes.keys().filter(|key| !self.routes.contains_key(key)) {
            keep_first_error(route::delete_route(&mut netlink, *key), format!("delete the route to {}", key.to));
        }
        first_error
    }
}
