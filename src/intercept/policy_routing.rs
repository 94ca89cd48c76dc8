//! Our routes and routing rules as one value, kept in step with the kernel.
//!
//! The priorities and table numbers are the version of this layout: a later one takes other numbers.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;

use super::error::{Error, failed_to};
use crate::model::{Family, Protocol};
use crate::sys::netlink::route::{self, Action, LOCAL_TABLE, MarkMatch, RouteKey, RouteKind, Rule};
use crate::sys::netlink::{Netlink, Notifications};

/// The three rules that match whole marks. They come after the local table, and ahead of the rules of common network
/// plugins. Release 0.1.0 has its rules for marks at 70 to 72, and can't delete one with this mask.
pub const REPLY_PRIORITY: u32 = 67;
/// The first of the `direct` way's.
pub const DIRECT_PRIORITY: u32 = 73;
const PROBE_PRIORITY: u32 = 79;
const PRIORITIES: Range<u32> = REPLY_PRIORITY..PROBE_PRIORITY;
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
        mark: Some(MarkMatch::exactly(FIRST_TABLE)),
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

    /// Removes all that the kernel has of ours.
    pub fn remove(family: Family) -> Result<(), Error> {
        Self::default().write(&Self::read(family).map_err(failed_to("list the routes"))?)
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

pub struct RouteReconciler {
    family: Family,
    written: Routing,
    /// Open while there is something to keep.
    changes: Option<Notifications>,
}

impl RouteReconciler {
    pub fn new(family: Family) -> Self {
        Self { family, written: Routing::default(), changes: None }
    }

    /// What the kernel has, as far as we know.
    pub fn present(&self) -> &Routing {
        &self.written
    }

    pub fn read_again(&mut self) {
        self.written = Routing::read(self.family).unwrap_or_default();
    }

    /// Adds what is missing of `wanted`, and leaves the rest.
    pub fn add(&mut self, wanted: &Routing) -> Result<(), Error> {
        let mut both = self.written.clone();
        both.routes.extend(&wanted.routes);
        both.rules.extend(&wanted.rules);
        self.set(both)
    }

    pub fn set(&mut self, wanted: Routing) -> Result<(), Error> {
        if self.changes.is_none() && wanted != Routing::default() {
            self.changes = Notifications::of_routes_and_rules().ok();
        }
        wanted.write(&self.written)?;
        self.written = wanted;
        Ok(())
    }

    pub fn is_intact(&self, thorough: bool) -> bool {
        let suspect = self.changes.as_ref().is_some_and(|changes| changes.take() || thorough);
        !suspect || Routing::read(self.family).is_ok_and(|found| found == self.written)
    }
}
