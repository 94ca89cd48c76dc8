//! The rows of `top`'s table: their order, and rates from two reports.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use crate::admin::control::report::{Counts, EndpointState, EndpointTraffic, ServiceTraffic, Traffic};
use crate::model::{ObjectName, PolicyMode, Protocol};

/// The Service, or the endpoint of a Service, that a row shows.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RowId {
    pub service: ObjectName,
    endpoint: Option<(SocketAddr, Protocol)>,
}

impl RowId {
    pub fn of_service(service: &ObjectName) -> Self {
        Self { service: service.clone(), endpoint: None }
    }

    fn of_endpoint(service: &ObjectName, endpoint: &EndpointTraffic) -> Self {
        Self { service: service.clone(), endpoint: Some((endpoint.address, endpoint.protocol)) }
    }
}

pub type Rates = HashMap<RowId, Rate>;

/// How much each counter grows in a second.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rate {
    pub connections: f64,
    pub bytes: f64,
    pub errors: f64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SortOrder {
    Connections,
    Bytes,
    Errors,
    Name,
}

pub struct TableRow {
    pub id: RowId,
    pub label: String,
    pub state: String,
    pub counts: Counts,
    pub rate: Rate,
}

impl TableRow {
    fn new(id: RowId, label: String, state: String, counts: Counts, rates: &Rates) -> Self {
        let rate = rates.get(&id).copied().unwrap_or_default();
        Self { id, label, state, counts, rate }
    }

    /// The busiest row has the least key. The report is in the order of names, which a stable sort keeps for ties.
    fn sort_key(&self, order: SortOrder) -> Reverse<[u64; 3]> {
        let Self { counts, rate, .. } = self;
        Reverse(match order {
            SortOrder::Connections => [counts.active, rate.connections as u64, counts.connections],
            SortOrder::Bytes => [rate.bytes as u64, counts.bytes, 0],
            SortOrder::Errors => [rate.errors.ceil() as u64, counts.errors, 0],
            SortOrder::Name => [0; 3],
        })
    }
}

fn counts_by_row(traffic: &Traffic) -> HashMap<RowId, Counts> {
    let mut counts = HashMap::new();
    for service in &traffic.services {
        counts.insert(RowId::of_service(&service.service), service.counts);
        for endpoint in &service.endpoints {
            counts.insert(RowId::of_endpoint(&service.service, endpoint), endpoint.counts);
        }
    }
    counts
}

/// A counter that has gone down belongs to a restarted proxy, and gets a rate of zero.
pub fn rates(before: &Traffic, now: &Traffic, interval: Duration) -> Rates {
    let per_second = |now: u64, before: u64| now.saturating_sub(before) as f64 / interval.as_secs_f64().max(0.001);
    let before = counts_by_row(before);
    let mut rates = Rates::new();
    for (id, now) in counts_by_row(now) {
        let Some(before) = before.get(&id) else { continue };
        let rate = Rate {
            connections: per_second(now.connections, before.connections),
            bytes: per_second(now.bytes, before.bytes),
            errors: per_second(now.errors, before.errors),
        };
        rates.insert(id, rate);
    }
    rates
}

/// Returns a row for each Service, the busiest first. The rows of its endpoints follow a Service that is expanded.
pub fn rows(
    traffic: &Traffic,
    rates: &Rates,
    order: SortOrder,
    is_expanded: impl Fn(&ObjectName) -> bool,
) -> Vec<TableRow> {
    let mut services: Vec<_> =
        traffic.services.iter().map(|service| (service_row(service, traffic.policy_mode, rates), service)).collect();
    services.sort_by_key(|(row, _)| row.sort_key(order));
    let mut rows = Vec::new();
    for (row, ServiceTraffic { service, endpoints, .. }) in services {
        rows.push(row);
        if is_expanded(service) {
            let mut below: Vec<_> = endpoints.iter().map(|endpoint| endpoint_row(service, endpoint, rates)).collect();
            below.sort_by_key(|row| row.sort_key(order));
            rows.extend(below);
        }
    }
    rows
}

fn service_row(traffic: &ServiceTraffic, policy_mode: PolicyMode, rates: &Rates) -> TableRow {
    let label = match (traffic.policy_denied, policy_mode) {
        (0, _) | (_, PolicyMode::Off) => traffic.service.to_string(),
        (count, PolicyMode::Audit) => format!("{} ({count} would be denied)", traffic.service),
        (count, PolicyMode::Enforce) => format!("{} ({count} denied)", traffic.service),
    };
    let state = format!("{} ready", traffic.ready_endpoints);
    TableRow::new(RowId::of_service(&traffic.service), label, state, traffic.counts, rates)
}

fn endpoint_row(service: &ObjectName, endpoint: &EndpointTraffic, rates: &Rates) -> TableRow {
    let label = format!("  {}/{}", endpoint.address, endpoint.protocol);
    let state = match &endpoint.state {
        EndpointState::Ready => "ready",
        EndpointState::NotReady => "not ready",
        EndpointState::Terminating => "terminating",
        EndpointState::Removed => "removed",
        EndpointState::Ejected => "ejected",
        EndpointState::Other(state) => state,
    };
    TableRow::new(RowId::of_endpoint(service, endpoint), label, state.into(), endpoint.counts, rates)
}

pub fn format_bytes(bytes: f64) -> String {
    for (unit, power) in [("PiB", 5), ("TiB", 4), ("GiB", 3), ("MiB", 2), ("KiB", 1)] {
        let scaled = bytes / 1024_f64.powi(power);
        if scaled >= 1.0 {
            return format!("{scaled:.1} {unit}");
        }
    }
    format!("{bytes:.0} B")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn traffic(bytes: [u64; 3]) -> Traffic {
        let services = ["a", "b", "c"].into_iter().zip(bytes).map(|(name, bytes)| ServiceTraffic {
            service: ObjectName::new("shop", name),
            ready_endpoints: 0,
            policy_denied: 0,
            counts: Counts { bytes, ..Counts::default() },
            endpoints: Vec::new(),
        });
        Traffic { node: String::new(), policy_mode: PolicyMode::Off, services: services.collect() }
    }

    #[test]
    fn what_moves_now_comes_first_and_a_restart_gives_no_rate() {
        let now = traffic([5, 9000, 4096]);
        let rates = rates(&traffic([700, 9000, 1024]), &now, Duration::from_secs(2));
        let rows = rows(&now, &rates, SortOrder::Bytes, |_| true);
        let shown: Vec<_> = rows.iter().map(|row| format!("{} {}", row.label, format_bytes(row.rate.bytes))).collect();
        assert_eq!(shown, ["shop/c 1.5 KiB", "shop/b 0 B", "shop/a 0 B"]);
    }
}
