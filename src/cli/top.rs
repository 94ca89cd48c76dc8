//! `kube-splice top`: a live table on a terminal, and otherwise one report.

mod clients;
mod live;
mod poller;
mod report;
mod rows;
mod table;
mod view;

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use super::output::{BOLD, Common, Format, NORMAL, Page, format_bytes, is_dumb, label, no_answer};
use crate::admin::control::Error;
use crate::admin::control::report::{Counted, Detail, Filter, Level, Traffic, TrafficByClient};
use report::{Grouping, Report, Request, ask_for_clients};
use rows::{Rates, SortOrder, TableRow};
use view::{Choices, View};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// What the table has a row for
    #[arg(long, value_name = "VIEW", default_value = "service")]
    by: Grouping,
    /// Show only the Services or clients with this text in a name or an address
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,
    #[command(flatten)]
    common: Common,
}

pub fn run(Args { by, filter, common }: Args) -> ExitCode {
    let filter = Filter(filter.unwrap_or_default());
    if common.output == Format::Text && io::stdout().is_terminal() && io::stdin().is_terminal() && !is_dumb() {
        let choices = Choices::new(by, filter);
        return match choices.request().send(&common.state_dir) {
            Ok(report) => {
                live::run(common.state_dir, View::new(choices, report)).map_or_else(no_answer, |()| ExitCode::SUCCESS)
            }
            Err(error) => no_answer(error),
        };
    }
    match read_once(&common, by) {
        Ok(mut report) => {
            report.retain(&filter);
            common.finish(&report, true, render)
        }
        Err(error) => no_answer(error),
    }
}

/// JSON has both views, and a table has one.
fn read_once(common: &Common, by: Grouping) -> Result<Report, Error> {
    let request = Request { detail: Detail::All, clients: (by == Grouping::Client).then_some(Counted::Open) };
    let mut report = request.send(&common.state_dir)?;
    if common.output == Format::Json && by == Grouping::Service {
        report.clients = match ask_for_clients(&common.state_dir, Counted::Open) {
            // The Services are of use also with an older release, or with a worker that hangs.
            Err(Error::ConnectionsUnknown | Error::Declined(_)) => None,
            result => Some(result?),
        };
    }
    Ok(report)
}

fn render(Report { traffic, clients }: &Report, page: &mut Page) {
    match clients {
        Some(clients) => render_clients(clients, page),
        None => render_services(traffic, page),
    }
    if traffic.is_beside_kube_proxy {
        page.note("Traffic in the kernel is kube-proxy's, and is not counted.");
    }
}

fn label_width(rows: &[TableRow], heading: &str) -> usize {
    rows.iter().map(|row| row.label.chars().count()).max().unwrap_or(0).max(heading.len())
}

fn render_services(traffic: &Traffic, page: &mut Page) {
    let rows = rows::rows(traffic, &Rates::new(), SortOrder::Connections, &Filter::default(), &|_| true);
    let width = label_width(&rows, "SERVICE");
    let line = |label: &str, path: &str, state: &str, [active, connections, bytes, errors]: [String; 4]| {
        let path = if traffic.is_beside_kube_proxy { format!("{path:12} ") } else { String::new() };
        format!("{label:width$}  {path}{state:11} {active:>7} {connections:>12} {bytes:>10} {errors:>8}")
    };
    let headings = ["ACTIVE", "CONNECTIONS", "BYTES", "ERRORS"].map(String::from);
    page.line(&[(BOLD, &line("SERVICE", "PATH", "STATE", headings))]);
    for row in &rows {
        let counts = row.counts;
        let [active, connections, errors] = [counts.active, counts.connections, counts.errors].map(|n| n.to_string());
        let numbers = row.shown([active, connections, format_bytes(counts.bytes as f64), errors]);
        let style = if row.has_fallback { label(Level::Warning).0 } else { NORMAL };
        page.line(&[(style, &line(&row.label, &row.path, &row.state, numbers))]);
    }
}

/// One reading knows only what is open.
fn render_clients(report: &TrafficByClient, page: &mut Page) {
    let rows = clients::rows(report, &Rates::new(), SortOrder::Connections, &Filter::default(), &|_| true);
    let width = label_width(&rows, "CLIENT");
    let line = |label: &str, active: &str, bytes: &str| format!("{label:width$}  {active:>7} {bytes:>10}");
    page.line(&[(BOLD, &line("CLIENT", "ACTIVE", "BYTES"))]);
    for TableRow { label, counts, .. } in &rows {
        page.line(&[(NORMAL, &line(label, &counts.active.to_string(), &format_bytes(counts.bytes as f64)))]);
    }
    if report.left_out > 0 {
        page.note(&format!(
            "{} connections of further clients are left out; `kube-splice connections --client` finds them.",
            report.left_out
        ));
    }
}
