//! The state that all workers and the control side share.

use std::sync::{Arc, Once};
use std::time::Duration;

use arc_swap::ArcSwap;

use super::budget::FdBudget;
use super::loops::LoopDetector;
use super::network::{DialCapabilities, NodeNetwork};
use super::pipe_quota::PipeQuota;
use super::quarantine::PortQuarantine;
use crate::balance::Millis;
use crate::model::PolicyMode;
use crate::policy::Snapshot;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub workers: usize,
    pub splice: bool,
    pub udp_idle_timeout: Duration,
    pub preserve_client_ip: bool,
    pub network_policy: PolicyMode,
}

pub struct Shared {
    pub options: Options,
    pub fds: Arc<FdBudget>,
    pub pipe_quota: Arc<PipeQuota>,
    pub quarantine: PortQuarantine,
    pub loops: LoopDetector,
    pub network: ArcSwap<NodeNetwork>,
    pub policies: ArcSwap<Snapshot>,
    /// Each way of keeping a client's address has only its first failure logged.
    pub source_nat_warning: Once,
    pub binding_warning: Once,
}

impl Shared {
    pub fn new(options: Options, capabilities: DialCapabilities) -> Self {
        Self {
            options,
            fds: Arc::default(),
            pipe_quota: Arc::default(),
            quarantine: PortQuarantine::default(),
            loops: LoopDetector::default(),
            network: ArcSwap::from_pointee(NodeNetwork { host: Arc::default(), capabilities }),
            policies: ArcSwap::default(),
            source_nat_warning: Once::new(),
            binding_warning: Once::new(),
        }
    }

    pub fn udp_idle_timeout(&self) -> Millis {
        self.options.udp_idle_timeout.as_millis() as Millis
    }
}
