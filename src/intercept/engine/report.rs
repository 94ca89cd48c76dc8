//! What the rules thread tells the daemon.

use std::collections::{BTreeMap, BTreeSet};

use crate::intercept::kube_proxy::Presence;
use crate::intercept::modes::InterceptModes;
use crate::intercept::wanted::ProxyPort;
use crate::model::Family;

#[derive(Debug)]
pub enum Report {
    /// Every batch up to this one is in force, except in the families that have a cause of failure here.
    Written(u64, BTreeMap<Family, String>),
    /// Comes once: the first rules are in force, and the stale ones of other proxies are gone.
    TookOver,
    /// No conntrack entry leads to a port that was given up by this batch, other than to these.
    Swept(u64, BTreeSet<ProxyPort>),
    /// A first install has failed, and its family has gone on to the next way. Nothing more is written until a batch
    /// comes that `follows_new_modes`.
    NewModes(InterceptModes),
    /// Whether every TCP dial must be marked, as a mesh would take it for a probe.
    Mesh(bool),
    KubeProxy(Presence),
    /// This foreign chain had come above a jump of ours that must be first, and the jump was moved back up.
    Displaced(String),
}
