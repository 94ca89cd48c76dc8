//! What a source tells the table.

use super::entry::Entry;
use super::objects::{Service, Slice};
use crate::model::{Node, ObjectName};

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Service(ObjectName, Entry<Service>),
    Slice(ObjectName, Entry<Slice>),
    /// The list has every Service, so those not named are gone. Nothing is served before both kinds have been listed.
    Services(Vec<(ObjectName, Entry<Service>)>),
    /// The list has every EndpointSlice.
    Slices(Vec<(ObjectName, Entry<Slice>)>),
    /// This node's object, or the default value if there is none.
    Node(Node),
}
