//! Our routes and routing rules as one value, kept in step with the kernel.
//!
//! The priorities and table numbers are the version of this layout: a later one takes other numbers.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;

use super::{Error, failed_to};
use crate::model::{Family, Protocol, mark};
use crate::sys::netlink::route::{self, Action, LOCAL_TABLE, RouteKey, RouteKind, Rule};
use crate::sys::netlink::{Netlink, Notifications};

/// After the local table, and ahead of the rules of common network plugins.
pub const FIRST_PRIORITY: u32 = 70;
const PROBE_PRIORITY: u32 = FIRST_PRIORITY + 9;
const PRIORITIES: Range<u32> = FIRST_PRIORITY..PROBE_PRIORITY;
pub const FIRST_TABLE: u32 = 0x6b00_0000;
/// The first is for probes, which a running proxy must not take for damage.
const TABLES: Range<u32> = FIRST_TABLE + 1..FIRST_TABLE + (1 << 24);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Routing {
    pub routes: BTreeMap<RouteKey, RouteKind>,
    pub rules: BTreeSet<Rule>,
}

/// Whether the kernel takes a routing rule, and keeps its match on a port: old ones drop what they don't know.
pub fn takes_rule(family: Family, port: Option<u16>) -> bool {
    let rule = Rule {
        protocol: port.map(|_| Protocol::Tcp),
        ports: port.map(|port| (port, port)),
        mark: Some(mark::DELIVER),
        ..Rule::new(family, PROBE_PRIORITY, Action::Lookup(FIRST_TABLE))
    };
    let attempt = |mut netlink: Netlink| {
        route::add_rule(&mut netlink, &rule)?;
        let kept = route::rules(&mut netlink, family).map(|rules| rules.contains(&rule));
        route::delete_rule(&mut netlink, &rule).and(kept)
    };
    Netlink::route().and_then(attempt).unwrap_or(false)
}

/// Tried on an address that is local anyway. It fails for IPv6 where a sysctl has turned that off.
pub fn takes_route(family: Family) -> bool {
    let key = RouteKey { table: FIRST_TABLE, to: family.pick([127, 107, 107, 107].into(), family.loopback()).into() };
    let with = Routing { routes: [(key, RouteKind::Local { source: None })].into(), ..Routing::default() };
    with.write(&Routing::default()).and_then(|()| Routing::default().write(&with)).is_ok()
}

impl Routing {
    /// What the kernel has of ours.
    pub fn read() -> io::Result<Self> {
        let mut netlink = Netlink::route()?;
        // A kernel without policy routing has no rules to list.
        let rules = Family::ALL.into_iter().flat_map(|family| route::rules(&mut netlink, family).unwrap_or_default());
        let rules = rules.filter(|rule| PRIORITIES.contains(&rule.priority)).collect();
        let routes = route::routes(&mut netlink)?.into_iter();
        Ok(Self {
            routes: routes.filter(|(key, _)| TABLES.contains(&key.table) || key.table == LOCAL_TABLE).collect(),
            rules,
        })
    }

    /// Adds before it removes, and routes before the rules that lead to them.
    pub fn write(&self, old: &Self) -> Result<(), Error> {
        if self == old {
            return Ok(());
        }
        let mut netlink = Netlink::route().map_err(failed_to("reach the routing tables"))?;
        // One address that the kernel won't take must not keep the others from being served.
        let mut first_error = Ok(());
        let mut note = |result: io::Result<()>, action: String| {
            if first_error.is_ok() {
                first_error = result.map_err(failed_to(action));
            }
        };
        for (key, kind) in self.routes.iter().filter(|(key, kind)| old.routes.get(key) != Some(kind)) {
            note(route::set_route(&mut netlink, *key, *kind), format!("add a route to {}", key.to));
        }
        for rule in self.rules.difference(&old.rules).collect::<Vec<_>>().into_iter().rev() {
            note(route::add_rule(&mut netlink, rule), "add a routing rule".into());
        }
        for rule in old.rules.difference(&self.rules) {
            note(route::delete_rule(&mut netlink, rule), "delete a routing rule".into());
        }
        for key in old.routes.keys().filter(|key| !self.routes.contains_key(key)) {
            note(route::delete_route(&mut netlink, *key), format!("delete the route to {}", key.to));
        }
        first_error
    }
}

#[derive(Default)]
pub struct Keeper {
    written: Routing,
    /// Open while there is something to keep.
    changes: Option<Notifications>,
}

impl Keeper {
    /// `wanted` is given what is there now.
    pub fn set(&mut self, wanted: impl FnOnce(&Routing) -> Routing, afresh: bool) -> Result<(), Error> {
        if afresh {
            self.written = Routing::read().unwrap_or_default();
        }
        let wanted = wanted(&self.written);
        if self.changes.is_none() && wanted != Routing::default() {
            self.changes = Notifications::of_routes_and_rules().ok();
        }
        wanted.write(&self.written)?;
        self.written = wanted;
        Ok(())
    }

    pub fn is_intact(&self, thorough: bool) -> bool {
        let suspect = self.changes.as_ref().is_some_and(|changes| changes.take() || thorough);
        !suspect || Routing::read().is_ok_and(|found| found == self.written)
    }
}
