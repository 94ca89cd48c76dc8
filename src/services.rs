//! The Service API as pure functions: objects in, changes of the routing table out.

mod claims;
mod endpoints;
mod host;
mod listeners;
pub mod objects;
mod table;
#[cfg(test)]
mod tests;

pub use host::HostRules;
pub use listeners::{ListenerPlan, plan_bound, plan_redirected};
pub use objects::{Service, Slice};
pub use table::{Changes, Table};

use crate::model::{Node, ObjectName};

/// What a source has learned of one object.
#[derive(Clone, Debug, PartialEq)]
pub enum Entry<T> {
    Present(T),
    /// Deleted, or not ours to serve: headless, ExternalName, or meant for another proxy.
    Absent,
    /// Unusable for this reason, which is reported once. The last good version stays in force.
    /// A place in parentheses may end it, and can change without a new report.
    Invalid(String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Service(ObjectName, Entry<Service>),
    Slice(ObjectName, Entry<Slice>),
    /// Every Service there is; those not named are gone. Nothing is served before both kinds have been listed.
    Services(Vec<(ObjectName, Entry<Service>)>),
    /// Every EndpointSlice there is.
    Slices(Vec<(ObjectName, Entry<Slice>)>),
    /// This node's object; the default value if there is none.
    Node(Node),
}
