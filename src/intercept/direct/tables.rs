//! Gives each range of ports its routing table.
//!
//! Rules and routes are written one by one. So that no rule meanwhile leads to the addresses of another range, a table
//! changes only for all of its ranges at once. Any other change takes a table that nothing in the kernel uses.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::frontends::PortRange;
use crate::intercept::policy_routing::{FIRST_TABLE, Routing};
use crate::sys::netlink::route::{LOCAL_TABLE, MAIN_TABLE, RouteKind, RoutingAction};

pub const FRAGMENT_TABLE: u32 = FIRST_TABLE + 2;
/// The numbers from here on say nothing of a table's ports.
const FIRST_SERIAL_TABLE: u32 = FIRST_TABLE + (1 << 23);

/// What one range of ports needs in its table.
#[derive(Default)]
pub struct Contents {
    /// These are sorted by address.
    pub routes: Vec<(IpAddr, RouteKind)>,
    /// Some address here has few ranges. Otherwise the range shares its table with others that have the same routes, as
    /// in IPv6 the kernel visits every table for each rule that is added.
    pub is_ordinary: bool,
}

pub fn assign(wanted: &BTreeMap<PortRange, Contents>, present: &Routing) -> BTreeMap<PortRange, u32> {
    let present_ranges = ranges_by_table(present);
    let mut tables = BTreeMap::new();
    let mut shared = BTreeMap::new();
    for (&table, ranges) in &present_ranges {
        let old: Vec<_> = present.routes_in(table).map(|(to, kind)| (to.addr(), kind)).collect();
        let routes_of = |range| wanted.get(range).map(|contents| &contents.routes);
        let change_alike = ranges.windows(2).all(|pair| routes_of(&pair[0]) == routes_of(&pair[1]));
        for range in ranges {
            let Some(routes) = routes_of(range) else { continue };
            if change_alike || *routes == old {
                tables.insert(*range, table);
            }
            if *routes == old && table >= FIRST_SERIAL_TABLE {
                shared.insert(routes, table);
            }
        }
    }

    let taken = present_ranges.into_keys().chain(present.routes.keys().map(|key| key.table)).collect();
    let mut serials = Serials { taken, next: FIRST_SERIAL_TABLE };
    for (&range, contents) in wanted {
        // Release 0.1.0 knows a single port's table by this number, and after a rollback keeps it for open connections.
        let by_port = FIRST_TABLE | u32::from(range.protocol.number()) << 16 | u32::from(range.first);
        let goes_by_port = contents.is_ordinary && range.first == range.last && !slows_other_traffic(by_port);
        tables.entry(range).or_insert_with(|| {
            if goes_by_port || range.is_last_port() {
                by_port
            } else if contents.is_ordinary {
                serials.take()
            } else {
                *shared.entry(&contents.routes).or_insert_with(|| serials.take())
            }
        });
    }
    tables
}

fn ranges_by_table(present: &Routing) -> BTreeMap<u32, Vec<PortRange>> {
    let mut ranges: BTreeMap<u32, Vec<PortRange>> = BTreeMap::new();
    for rule in &present.rules {
        if let (RoutingAction::Lookup(table), Some(protocol), Some((first, last))) =
            (rule.action, rule.protocol, rule.ports)
        {
            ranges.entry(table).or_default().push(PortRange { protocol, first, last });
        }
    }
    ranges
}

struct Serials {
    taken: BTreeSet<u32>,
    next: u32,
}

impl Serials {
    /// Takes the lowest free number, as the kernel never frees a table.
    fn take(&mut self) -> u32 {
        while slows_other_traffic(self.next) || !self.taken.insert(self.next) {
            self.next += 1;
        }
        self.next
    }
}

/// The kernel finds a table in a list of all that have the same lowest byte, and every packet needs these two.
fn slows_other_traffic(table: u32) -> bool {
    [LOCAL_TABLE, MAIN_TABLE].contains(&(table & 0xff))
}
