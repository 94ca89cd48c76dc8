//! What a dial has to know about this node.

use std::sync::Arc;

use crate::model::{Family, Host};

/// What the intercept modes in use do for dials.
#[derive(Clone, Debug, Default)]
pub struct DialCapabilities {
    /// The families in which rules redirect frontends whether or not we are bound to them.
    pub redirects: Vec<Family>,
    /// The mark by which our rules know a dial.
    pub dial_mark: u32,
    /// The families whose rules let a socket with that mark pass.
    pub bypass: Vec<Family>,
    /// A mesh would take any TCP dial without the mark for a kubelet probe.
    pub has_mesh: bool,
    /// The families in which replies to a client's address come back to us.
    pub keep_source: Vec<Family>,
}

/// Workers read this as a snapshot, and each change publishes a new one.
#[derive(Clone, Default)]
pub struct NodeNetwork {
    pub host: Arc<Host>,
    pub capabilities: DialCapabilities,
}
