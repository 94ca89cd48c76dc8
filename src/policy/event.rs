//! What a source tells the table of policies.

use std::sync::Arc;

use super::labels::Labels;
use super::network_policy::NetworkPolicy;
use super::pod::Pod;
use crate::model::ObjectName;
use crate::services::Entry;

/// A list has every object of its kind, so those not named are gone.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Policy(ObjectName, Entry<Arc<NetworkPolicy>>),
    Policies(Vec<(ObjectName, Entry<Arc<NetworkPolicy>>)>),
    /// A Pod that has finished is absent: it has given its address back.
    Pod(ObjectName, Entry<Arc<Pod>>),
    Pods(Vec<(ObjectName, Entry<Arc<Pod>>)>),
    /// Of a Namespace's `ObjectName`, only the name counts.
    Namespace(ObjectName, Entry<Labels>),
    Namespaces(Vec<(ObjectName, Entry<Labels>)>),
    /// The source has stopped following Pods and Namespaces, and will list them again when it needs them.
    PodsUnwatched,
}
