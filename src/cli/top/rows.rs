//! The lines of `top`'s table: their order, and rates from two readings.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use crate::admin::control::report::{Counts, Traffic};
use crate::model::{ObjectName, Protocol};

/// A Service, or one of its endpoints.
pub type Key = (ObjectName, Option<(SocketAddr, Protocol)>);
pub type Rates = HashMap<Key, Rate>;

/// In each second.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rate {
    pub connections: f64,
    pub bytes: f64,
    pub errors: f64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Connections,
    Bytes,
    Errors,
    Name,
}

pub struct Row {
    pub key: Key,
    pub label: String,
    pub state: String,
    pub counts: Counts,
    pub rate: Rate,
}

fn readings(traffic: &Traffic) -> impl Iterator<Item = (Key, Counts)> {
    traffic.services.iter().flat_map(|service| {
        let endpoints = service.endpoints.iter().map(|e| (Some((e.address, e.protocol)), e.counts));
        endpoints.chain([(None, service.counts)]).map(|(part, counts)| ((service.service.clone(), part), counts))
    })
}

/// A counter that has gone back belongs to a restarted proxy, and has no rate yet.
pub fn rates(before: &Traffic, now: &Traffic, between: Duration) -> Rates {
    let before: HashMap<_, _> = readings(before).collect();
    let rate = |now: u64, before: u64| now.saturating_sub(before) as f64 / between.as_secs_f64().max(0.001);
    let rates = readings(now).filter_map(|(key, now)| {
        let before = before.get(&key)?;
        let (connections, bytes) = (rate(now.connections, before.connections), rate(now.bytes, before.bytes));
        Some((key, Rate { connections, bytes, errors: rate(now.errors, before.errors) }))
    });
    rates.collect()
}

/// The busiest first, with the endpoints of those that are open below them.
pub fn rows(traffic: &Traffic, rates: &Rates, order: Order, is_open: impl Fn(&ObjectName) -> bool) -> Vec<Row> {
    let row = |key, label, state, counts| Row {
        rate: rates.get(&key).copied().unwrap_or_default(),
        key,
        label,
        state,
        counts,
    };
    let weight = |Row { counts, rate, .. }: &Row| {
        std::cmp::Reverse(match order {
            Order::Connections => (counts.active, rate.connections as u64, counts.connections),
            Order::Bytes => (rate.bytes as u64, counts.bytes, 0),
            Order::Errors => (rate.errors.ceil() as u64, counts.errors, 0),
            Order::Name => (0, 0, 0),
        })
    };
    let groups = traffic.services.iter().map(|service| {
        let name = &service.service;
        let state = format!("{} ready", service.ready_endpoints);
        let mut group = vec![row((name.clone(), None), name.to_string(), state, service.counts)];
        group.extend(service.endpoints.iter().filter(|_| is_open(name)).map(|e| {
            let label = format!("  {}/{}", e.address, e.protocol);
            row((name.clone(), Some((e.address, e.protocol))), label, e.state.clone(), e.counts)
        }));
        group[1..].sort_by_key(weight);
        group
    });
    let mut groups: Vec<_> = groups.collect();
    groups.sort_by_key(|group| weight(&group[0]));
    groups.into_iter().flatten().collect()
}

pub fn size(bytes: f64) -> String {
    let units = ["PiB", "TiB", "GiB", "MiB", "KiB"].into_iter().zip((1..=5).rev());
    let mut scaled = units.map(|(unit, power)| (bytes / 1024_f64.powi(power), unit));
    scaled
        .find(|(value, _)| *value >= 1.0)
        .map_or(format!("{bytes:.0} B"), |(value, unit)| format!("{value:.1} {unit}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admin::control::report::ServiceTraffic;

    fn traffic(bytes: [u64; 3]) -> Traffic {
        let services = ["a", "b", "c"].into_iter().zip(bytes).map(|(name, bytes)| ServiceTraffic {
            service: ObjectName::new("shop", name),
            ready_endpoints: 0,
            counts: Counts { bytes, ..Counts::default() },
            endpoints: Vec::new(),
        });
        Traffic { node: String::new(), services: services.collect() }
    }

    #[test]
    fn what_moves_now_comes_first_and_a_restart_gives_no_rate() {
        let now = traffic([5, 9000, 4096]);
        let rates = rates(&traffic([700, 9000, 1024]), &now, Duration::from_secs(2));
        let rows = rows(&now, &rates, Order::Bytes, |_| true);
        let shown: Vec<_> = rows.iter().map(|row| format!("{} {}", row.label, size(row.rate.bytes))).collect();
        assert_eq!(shown, ["shop/c 1.5 KiB", "shop/b 0 B", "shop/a 0 B"]);
    }
}
