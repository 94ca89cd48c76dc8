//! `kube-splice connections`: the open TCP connections and UDP flows.

use std::net::SocketAddr;
use std::process::ExitCode;

use clap::value_parser;

use super::output::{BOLD, Common, NORMAL, Page, format_bytes, no_answer};
use crate::admin::control::report::{ClientFilter, ConnectionList, ConnectionsQuery, Line, MAX_LISTED, NameFilter};
use crate::admin::control::{self, Query};

const HEADINGS: [&str; 10] = [
    "SERVICE",
    "PROTO",
    "CLIENT",
    "CLIENT POD",
    "SOURCE",
    "ENDPOINT",
    "ENDPOINT POD",
    "AGE",
    "TO BACKEND",
    "TO CLIENT",
];
/// The columns from this one on hold numbers.
const FIRST_NUMBER: usize = 7;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Only those to this Service, as NAMESPACE/NAME or NAME
    #[arg(long, value_name = "SERVICE")]
    service: Option<NameFilter>,
    /// Only those to the Services of this namespace
    #[arg(long, short, value_name = "NAMESPACE")]
    namespace: Option<String>,
    /// Only those from this client: an IP, IP:PORT, a CIDR, or a Pod as NAMESPACE/NAME or NAME
    #[arg(long, value_name = "CLIENT")]
    client: Option<ClientFilter>,
    /// List at most so many, from 1 to 50000
    #[arg(long, value_name = "N", default_value_t = 10_000)]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(MAX_LISTED)))]
    limit: u32,
    #[command(flatten)]
    common: Common,
}

pub fn run(Args { service, namespace, client, limit, common }: Args) -> ExitCode {
    let (own_namespace, service) = service.map_or((None, None), |service| (service.namespace, Some(service.name)));
    if let (Some(one), Some(other)) = (&own_namespace, &namespace)
        && one != other
    {
        return no_answer(format!("--service is in the namespace {one}, but --namespace is {other}; leave one out"));
    }
    let query = ConnectionsQuery { namespace: own_namespace.or(namespace), service, client, limit };
    match control::ask::<ConnectionList>(&common.state_dir, &Query::Connections(query)) {
        Ok(mut list) => {
            list.connections.sort_unstable_by(|a, b| {
                (&a.namespace, &a.service, a.client).cmp(&(&b.namespace, &b.service, b.client))
            });
            common.finish(&list, true, render)
        }
        Err(error) => no_answer(error),
    }
}

fn render(list: &ConnectionList, page: &mut Page) {
    let mut rows = vec![HEADINGS.map(String::from)];
    rows.extend(list.connections.iter().map(cells));
    let widths: [usize; HEADINGS.len()] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    for (index, row) in rows.iter().enumerate() {
        let mut text = String::new();
        for (column, (cell, width)) in row.iter().zip(widths).enumerate() {
            text += &if column < FIRST_NUMBER { format!("{cell:width$}  ") } else { format!("{cell:>width$}  ") };
        }
        page.line(&[(if index == 0 { BOLD } else { NORMAL }, text.trim_end())]);
    }
    if list.truncated {
        let (shown, total) = (list.connections.len(), list.total);
        page.note(&format!(
            "The list is cut at {shown} of {total}; narrow it with --service or --client, or raise --limit."
        ));
    }
    if list.unknown_pod {
        page.note("The proxy knows no address of this Pod; give --client its IP, from `kubectl get pod -o wide`.");
    }
    if list.beside_kube_proxy {
        page.note("Connections in the kernel are kube-proxy's, and are not listed.");
    }
}

fn cells(line: &Line) -> [String; HEADINGS.len()] {
    let address = |address: Option<SocketAddr>| address.map_or("-".into(), |address| address.to_string());
    let port = line.port_name.as_ref().map_or(String::new(), |name| format!(":{name}"));
    [
        format!("{}/{}{port}", line.namespace, line.service),
        line.protocol.to_string(),
        line.client.to_string(),
        line.client_pod.as_deref().unwrap_or("-").into(),
        address(line.source),
        address(line.endpoint),
        line.endpoint_pod.as_deref().unwrap_or("-").into(),
        format_age(line.duration_ms / 1000),
        format_bytes(line.bytes_to_backend as f64),
        format_bytes(line.bytes_to_client as f64),
    ]
}

/// Gives the two largest units, as `kubectl` does.
fn format_age(seconds: u64) -> String {
    let (minutes, hours) = (seconds / 60, seconds / 3600);
    match seconds {
        ..60 => format!("{seconds}s"),
        60..3600 => format!("{minutes}m{}s", seconds % 60),
        3600..86_400 => format!("{hours}h{}m", minutes % 60),
        _ => format!("{}d{}h", hours / 24, hours % 24),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_age_has_its_two_largest_units() {
        assert_eq!([59, 60, 3599, 3660, 90_000].map(format_age), ["59s", "1m0s", "59m59s", "1h1m", "1d1h"]);
    }
}
