//! One version of a Service port's endpoints.

use std::sync::Arc;

use super::backend::Backend;
use crate::model::Policies;

/// Each list is sorted by address.
#[derive(Clone, Default)]
pub(super) struct Pools {
    pub policies: Policies,
    /// This includes endpoints that have left and still have connections, so that one that returns keeps them.
    pub all: Box<[Arc<Backend>]>,
    /// The endpoints that take new connections under the Cluster policy and under the Local policy.
    pub by_policy: [Box<[Arc<Backend>]>; 2],
}
