//! What `top` reads from the proxy.

use std::path::Path;

use clap::ValueEnum;
use serde::Serialize;

use crate::admin::control::report::{Counted, Detail, Filter, Traffic, TrafficByClient};
use crate::admin::control::{self, Error, Query};

/// What the table's outer rows are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Grouping {
    Service,
    Client,
}

/// This is also what `--output json` prints.
#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub traffic: Traffic,
    #[serde(flatten)]
    pub clients: Option<TrafficByClient>,
}

#[derive(Clone)]
pub struct Request {
    pub detail: Detail,
    pub clients: Option<Counted>,
}

impl Request {
    pub fn send(&self, state_dir: &Path) -> Result<Report, Error> {
        let ask = |detail| control::ask(state_dir, &Query::Traffic(detail));
        let traffic = match (ask(self.detail.clone()), &self.detail) {
            // An older release can't look for endpoints, which leaves the filter the names of Services.
            (Err(Error::Declined(_)), Detail::Matching(expanded, _)) => ask(Detail::Only(expanded.clone()))?,
            (result, _) => result?,
        };
        let clients = self.clients.map(|counted| ask_for_clients(state_dir, counted)).transpose()?;
        Ok(Report { traffic, clients })
    }
}

pub fn ask_for_clients(state_dir: &Path, counted: Counted) -> Result<TrafficByClient, Error> {
    let mut report: TrafficByClient = control::ask(state_dir, &Query::Clients(counted))?;
    report.clients.sort_unstable_by(|a, b| (a.address, &a.pod, &a.service).cmp(&(b.address, &b.pod, &b.service)));
    Ok(report)
}

impl Report {
    pub fn retain(&mut self, filter: &Filter) {
        self.traffic.services.retain(|service| filter.matches_service(service));
        if let Some(report) = &mut self.clients {
            report.clients.retain(|client| filter.matches_client(client));
        }
    }
}
