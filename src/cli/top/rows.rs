//! The rows of `top`'s table: their order, and rates from two reports.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use crate::admin::control::report::{
    Counts, EndpointState, EndpointTraffic, Filter, Path, PathReason, PortTraffic, ServiceTraffic, Traffic, Via,
};
use crate::cli::wording;
use crate::model::{Family, ObjectName, PolicyMode, Protocol, printable};

/// What a row shows.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RowId {
    pub group: Group,
    pub part: Part,
}

/// What has an outer row, and can be expanded.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Group {
    Service(ObjectName),
    Client(IpAddr),
}

impl Group {
    pub fn service(&self) -> Option<&ObjectName> {
        match self {
            Self::Service(name) => Some(name),
            Self::Client(_) => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    Whole,
    /// This is one of the Services that a client uses.
    Service(ObjectName),
    Endpoint(SocketAddr, Protocol),
    Port(PortId),
    /// This is a line in the list of a port's fallbacks.
    Fallback(PortId, usize),
}

type PortId = (u16, Protocol, Family);

fn port_id(port: &PortTraffic) -> PortId {
    (port.port, port.protocol, port.family)
}

impl RowId {
    pub fn of(group: Group) -> Self {
        Self { group, part: Part::Whole }
    }

    pub fn is_whole(&self) -> bool {
        self.part == Part::Whole
    }

    fn of_service(service: &ObjectName) -> Self {
        Self::of(Group::Service(service.clone()))
    }

    fn of_endpoint(service: &ObjectName, endpoint: &EndpointTraffic) -> Self {
        Self { group: Group::Service(service.clone()), part: Part::Endpoint(endpoint.address, endpoint.protocol) }
    }

    fn of_port(service: &ObjectName, port: &PortTraffic) -> Self {
        Self { group: Group::Service(service.clone()), part: Part::Port(port_id(port)) }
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

impl Rate {
    /// A counter that has gone down belongs to a restarted proxy, and gets a rate of zero.
    pub fn between(before: Counts, now: Counts, interval: Duration) -> Self {
        let per_second = |now: u64, before: u64| now.saturating_sub(before) as f64 / interval.as_secs_f64().max(0.001);
        Self {
            connections: per_second(now.connections, before.connections),
            bytes: per_second(now.bytes, before.bytes),
            errors: per_second(now.errors, before.errors),
        }
    }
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
    /// This is empty except beside kube-proxy.
    pub path: String,
    pub has_fallback: bool,
    pub state: String,
    pub counts: Counts,
    pub rate: Rate,
    /// Zeros would pass for an idle Service, where the traffic is in the kernel.
    pub hides_counts: bool,
}

impl TableRow {
    pub fn new(id: RowId, label: String, state: String, counts: Counts, rates: &Rates) -> Self {
        let rate = rates.get(&id).copied().unwrap_or_default();
        Self { id, label, path: String::new(), has_fallback: false, state, counts, rate, hides_counts: false }
    }

    /// Fills in the path of the ports that the row stands for.
    fn with_path(mut self, path: String, ports: &[PortTraffic]) -> Self {
        self.path = path;
        self.has_fallback = ports.iter().any(|port| port.path.has_fallback());
        self.hides_counts = self.counts == Counts::default() && are_in_kernel(ports);
        self
    }

    /// Returns these cells of numbers, or dashes where nothing is counted.
    pub fn shown<const N: usize>(&self, numbers: [String; N]) -> [String; N] {
        if self.hides_counts { numbers.map(|_| "-".into()) } else { numbers }
    }

    /// The busiest row has the least key. The report is in the order of names, which a stable sort keeps for ties.
    pub fn sort_key(&self, order: SortOrder) -> Reverse<[u64; 3]> {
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
        for port in &service.ports {
            counts.insert(RowId::of_port(&service.service, port), port.counts);
        }
    }
    counts
}

pub fn rates(before: &Traffic, now: &Traffic, interval: Duration) -> Rates {
    let before = counts_by_row(before);
    let mut rates = Rates::new();
    for (id, now) in counts_by_row(now) {
        let Some(before) = before.get(&id) else { continue };
        rates.insert(id, Rate::between(*before, now, interval));
    }
    rates
}

/// Returns a row for each Service: those with a fallback first, and then the busiest. The rows of its ports and
/// endpoints follow a Service that is expanded. A port with a fallback is always shown.
pub fn rows(
    traffic: &Traffic,
    rates: &Rates,
    order: SortOrder,
    filter: &Filter,
    is_expanded: &dyn Fn(&Group) -> bool,
) -> Vec<TableRow> {
    let shown = traffic.services.iter().filter(|service| filter.matches_service(service));
    let mut services: Vec<_> =
        shown.map(|service| (service_row(service, traffic.policy_mode, rates), service)).collect();
    services.sort_by_key(|(row, _)| (!row.has_fallback, row.sort_key(order)));
    let mut rows = Vec::new();
    for (row, ServiceTraffic { service, endpoints, ports, .. }) in services {
        let is_expanded = is_expanded(&row.id.group);
        rows.push(row);
        for port in ports {
            if is_expanded {
                rows.push(port_row(service, port, rates));
                rows.extend(fallback_rows(service, port));
            } else if port.path.has_fallback() {
                rows.push(port_row(service, port, rates));
            }
        }
        if is_expanded {
            let mut below: Vec<_> = endpoints.iter().map(|endpoint| endpoint_row(service, endpoint, rates)).collect();
            for row in &mut below {
                row.hides_counts = row.counts == Counts::default() && are_in_kernel(ports);
            }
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
        .with_path(service_path(&traffic.ports), &traffic.ports)
}

fn are_in_kernel(ports: &[PortTraffic]) -> bool {
    !ports.is_empty() && !ports.iter().any(|port| port.path.leads_to_proxy())
}

fn service_path(ports: &[PortTraffic]) -> String {
    if ports.iter().any(|port| port.path.has_fallback()) {
        return "FALLBACK".into();
    }
    let mut paths: Vec<_> = ports.iter().map(|port| port_path(&port.path)).collect();
    paths.dedup();
    if paths.len() > 1 { "mixed".into() } else { paths.concat() }
}

fn port_path(path: &Path) -> String {
    match (&path.reason, path.via) {
        (PathReason::TakenWhole, _) => "all".into(),
        _ if path.taken_clients > 0 => wording::clients(path.taken_clients),
        (PathReason::LeaseLost, _) => "no lease".into(),
        (_, Via::Kernel) => "kernel".into(),
        (_, Via::Proxy) => "always".into(),
    }
}

fn port_row(service: &ObjectName, port: &PortTraffic, rates: &Rates) -> TableRow {
    let label = format!("  port {}/{}, {}", port.port, port.protocol, port.family);
    TableRow::new(RowId::of_port(service, port), label, String::new(), port.counts, rates)
        .with_path(port_path(&port.path), std::slice::from_ref(port))
}

fn fallback_rows(service: &ObjectName, port: &PortTraffic) -> Vec<TableRow> {
    let mut rows = Vec::new();
    for (index, line) in wording::fallbacks(&port.path).into_iter().enumerate() {
        let id = RowId { group: Group::Service(service.clone()), part: Part::Fallback(port_id(port), index) };
        let row = TableRow::new(id, format!("    {line}"), String::new(), Counts::default(), &Rates::new());
        rows.push(TableRow { has_fallback: true, hides_counts: true, ..row });
    }
    rows
}

fn endpoint_row(service: &ObjectName, endpoint: &EndpointTraffic, rates: &Rates) -> TableRow {
    let pod = endpoint.pod.as_ref().map_or(String::new(), |pod| format!(" {}", printable(pod)));
    let label = format!("  {}/{}{pod}", endpoint.address, endpoint.protocol);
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

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::admin::control::report::FallbackReport;
    use crate::cli::output::format_bytes;

    fn traffic(bytes: [u64; 3]) -> Traffic {
        let services = ["a", "b", "c"].into_iter().zip(bytes).map(|(name, bytes)| ServiceTraffic {
            service: ObjectName::new("shop", name),
            ready_endpoints: 0,
            policy_denied: 0,
            counts: Counts { bytes, ..Counts::default() },
            endpoints: Vec::new(),
            ports: Vec::new(),
        });
        Traffic {
            node: String::new(),
            policy_mode: PolicyMode::Off,
            is_beside_kube_proxy: false,
            services: services.collect(),
        }
    }

    /// `shop/a` is always ours and busy, `shop/b` is in the kernel, and one port of `shop/c` has a fallback.
    pub fn beside_kube_proxy() -> Traffic {
        let port = |number, via, reason| PortTraffic {
            name: String::new(),
            port: number,
            protocol: Protocol::Tcp,
            family: Family::V4,
            path: Path { via, reason, taken_clients: 0, fallbacks: Vec::new() },
            fallbacks_total: 0,
            counts: Counts::default(),
        };
        let mut taken = port(443, Via::Kernel, PathReason::Watched);
        taken.path.taken_clients = 3;
        let client = Some([10, 244, 1, 2].into());
        taken.path.fallbacks.push(FallbackReport { client, cause: Some("hairpin".into()), remaining_seconds: 59 });
        let mut traffic = Traffic { is_beside_kube_proxy: true, ..traffic([9000, 0, 5]) };
        traffic.services[0].ports = vec![port(80, Via::Proxy, PathReason::Always)];
        traffic.services[1].ports = vec![port(80, Via::Kernel, PathReason::Never)];
        traffic.services[2].ports = vec![port(80, Via::Kernel, PathReason::Watched), taken];
        traffic
    }

    #[test]
    fn a_fallback_comes_first_and_the_kernels_traffic_has_no_numbers() {
        let shown = |is_expanded: fn(&Group) -> bool| -> Vec<_> {
            let rows = rows(&beside_kube_proxy(), &Rates::new(), SortOrder::Bytes, &Filter::default(), &is_expanded);
            let bytes = |row: &TableRow| row.shown([row.counts.bytes.to_string()]).concat();
            rows.iter().map(|row| format!("{}|{}|{}", row.label.trim(), row.path, bytes(row))).collect()
        };
        assert_eq!(
            shown(|_| false),
            ["shop/c|FALLBACK|5", "port 443/TCP, IPv4|3 clients|0", "shop/a|always|9000", "shop/b|kernel|-"]
        );
        assert_eq!(
            shown(|_| true)[1..5],
            [
                "port 80/TCP, IPv4|kernel|-",
                "port 443/TCP, IPv4|3 clients|0",
                "10.244.1.2: hairpin, 59s left||-",
                "and 2 more||-"
            ]
        );
    }

    #[test]
    fn what_moves_now_comes_first_and_a_restart_gives_no_rate() {
        let now = traffic([5, 9000, 4096]);
        let rates = rates(&traffic([700, 9000, 1024]), &now, Duration::from_secs(2));
        let rows = rows(&now, &rates, SortOrder::Bytes, &Filter::default(), &|_| true);
        let shown: Vec<_> = rows.iter().map(|row| format!("{} {}", row.label, format_bytes(row.rate.bytes))).collect();
        assert_eq!(shown, ["shop/c 1.5 KiB", "shop/b 0 B", "shop/a 0 B"]);
    }
}
