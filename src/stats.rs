//! Counters, and their rendering for Prometheus.

pub mod node;
mod port;
mod render;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use port::{Counter, PortStats};

use crate::model::PortKey;

type Ports = BTreeMap<PortKey, (Arc<str>, Arc<PortStats>)>;

/// The Service ports that have series at present. The exporter can't delete a series, so these stay outside it.
#[derive(Default)]
pub struct Registry(Mutex<Ports>);

impl Registry {
    pub fn insert(&self, key: PortKey, port_label: Arc<str>, stats: Arc<PortStats>) {
        self.ports().insert(key, (port_label, stats));
    }

    pub fn remove(&self, key: &PortKey) {
        self.ports().remove(key);
    }

    /// Every metric, in the text format.
    pub fn render(&self) -> String {
        let ports = self.ports().clone();
        let mut text = node::render();
        render::ports(&ports, &mut text);
        text
    }

    fn ports(&self) -> MutexGuard<'_, Ports> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
