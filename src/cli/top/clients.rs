//! The rows of `top`'s view by client: each client, and below it the Services that it uses.

use std::collections::HashMap;
use std::time::Duration;

use super::rows::{Group, Part, Rate, Rates, RowId, SortOrder, TableRow};
use crate::admin::control::report::{ClientTraffic, Counts, Filter, TrafficByClient};

fn id_of(client: &ClientTraffic) -> RowId {
    RowId { group: Group::Client(client.address), part: Part::Service(client.service.clone()) }
}

/// A pair that is new has begun at zero, as the proxy also counts the connections that have ended meanwhile.
/// A report misses a connection that ends while it is made, so the higher counts of the `earlier` ones are the base.
pub fn rates(earlier: &[&TrafficByClient], now: &TrafficByClient, interval: Duration) -> Rates {
    let mut before: HashMap<RowId, Counts> = HashMap::new();
    for client in earlier.iter().flat_map(|report| &report.clients) {
        let highest = before.entry(id_of(client)).or_default();
        highest.connections = highest.connections.max(client.counts.connections);
        highest.bytes = highest.bytes.max(client.counts.bytes);
        highest.errors = highest.errors.max(client.counts.errors);
    }
    let rate_of = |client: &ClientTraffic| {
        let id = id_of(client);
        let rate = Rate::between(before.get(&id).copied().unwrap_or_default(), client.counts, interval);
        (id, rate)
    };
    now.clients.iter().map(rate_of).collect()
}

/// `report` is in the order of addresses. A client's row sums up only the Services that the filter leaves.
pub fn rows(
    report: &TrafficByClient,
    rates: &Rates,
    order: SortOrder,
    filter: &Filter,
    is_expanded: &dyn Fn(&Group) -> bool,
) -> Vec<TableRow> {
    let shown: Vec<_> = report.clients.iter().filter(|client| filter.matches_client(client)).collect();
    let mut groups = Vec::new();
    for pairs in shown.chunk_by(|a, b| a.address == b.address) {
        let service_row = |pair: &&ClientTraffic| {
            TableRow::new(id_of(pair), format!("  {}", pair.service), String::new(), pair.counts, rates)
        };
        let mut below: Vec<_> = pairs.iter().map(service_row).collect();
        let row = client_row(pairs, &below);
        below.retain(|_| is_expanded(&row.id.group));
        below.sort_by_key(|row| row.sort_key(order));
        groups.push((row, below));
    }
    groups.sort_by_key(|(row, _)| row.sort_key(order));
    groups.into_iter().flat_map(|(row, below)| std::iter::once(row).chain(below)).collect()
}

/// `pairs` are those of one address, and there is at least one.
fn client_row(pairs: &[&ClientTraffic], below: &[TableRow]) -> TableRow {
    let ClientTraffic { address, pod, .. } = pairs[0];
    let label = match pod {
        Some(name) if pairs.iter().all(|pair| pair.pod == *pod) => format!("{address} {name}"),
        _ => address.to_string(),
    };
    let state = if pairs.len() == 1 { "1 Service".into() } else { format!("{} Services", pairs.len()) };
    let mut row = TableRow::new(RowId::of(Group::Client(*address)), label, state, Counts::default(), &Rates::new());
    for service in below {
        row.counts += service.counts;
        row.rate.connections += service.rate.connections;
        row.rate.bytes += service.rate.bytes;
        row.rate.errors += service.rate.errors;
    }
    row
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::model::ObjectName;

    /// 10.0.0.1 is the Pod `shop/job` and uses two Services. 10.0.0.2 uses one of them.
    pub fn clients(connections: [u64; 3]) -> TrafficByClient {
        let pairs = [(1, "db"), (1, "web"), (2, "web")].into_iter().zip(connections).filter(|(_, count)| *count > 0);
        let clients = pairs.map(|((host, service), connections)| ClientTraffic {
            address: [10, 0, 0, host].into(),
            pod: (host == 1).then(|| ObjectName::new("shop", "job")),
            service: ObjectName::new("shop", service),
            counts: Counts { connections, ..Counts::default() },
        });
        TrafficByClient { clients: clients.collect(), left_out: 0 }
    }

    #[test]
    fn a_client_sums_up_what_the_filter_leaves_and_a_new_one_has_a_rate() {
        let now = clients([30, 4, 10]);
        // The second report has missed a connection.
        let rates = rates(&[&clients([10, 2, 0]), &clients([9, 2, 0])], &now, Duration::from_secs(2));
        let shown = |filter: &str| -> Vec<_> {
            let rows = rows(&now, &rates, SortOrder::Connections, &Filter(filter.into()), &|_| true);
            rows.iter().map(|row| format!("{} {}", row.label, row.rate.connections)).collect()
        };
        assert_eq!(shown(""), ["10.0.0.1 shop/job 11", "  shop/db 10", "  shop/web 1", "10.0.0.2 5", "  shop/web 5"]);
        assert_eq!(shown("WEB"), ["10.0.0.2 5", "  shop/web 5", "10.0.0.1 shop/job 1", "  shop/web 1"]);
        assert_eq!(shown("job"), shown("")[..3]);
        assert_eq!(shown("0.0.2"), shown("")[3..]);
    }
}
