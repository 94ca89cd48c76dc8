//! What a source sends, and for which table.

use super::rights::MissingRights;
use crate::policy::objects::Report;
use crate::services;

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Services(services::Event),
    Policies(Report),
    /// The events of one edit. Nothing may be served from only some of them.
    Together(Vec<Event>),
    /// The API server refuses what NetworkPolicy takes. The source keeps trying.
    MissingRights(MissingRights),
}

impl From<services::Event> for Event {
    fn from(event: services::Event) -> Self {
        Self::Services(event)
    }
}

impl From<Report> for Event {
    fn from(report: Report) -> Self {
        Self::Policies(report)
    }
}
