//! The Service ports that have series at present.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::features::Features;
use super::port::{PortStats, RegisteredPort};
use super::{endpoint_series, exposition, node, render};
use crate::model::{PortKey, ServicePort};
use crate::sys;

/// The exporter can't delete a series, so those of Service ports stay outside it.
#[derive(Default)]
pub struct Registry {
    ports: Mutex<BTreeMap<PortKey, RegisteredPort>>,
    features: Features,
}

impl Registry {
    pub fn new(features: Features) -> Self {
        Self { ports: Mutex::default(), features }
    }

    /// Adds a Service port, or replaces its previous version.
    pub fn insert(&self, service_port: Arc<ServicePort>, stats: Arc<PortStats>) {
        self.ports().insert(service_port.key.clone(), RegisteredPort { service_port, stats });
    }

    pub fn remove(&self, key: &PortKey) {
        self.ports().remove(key);
    }

    /// Renders every metric in Prometheus's text format.
    pub fn render(&self) -> String {
        let ports: Vec<_> = self.ports().values().cloned().collect();
        let mut text = node::render();
        render::no_local_endpoints(&ports, &node::served_families(), &mut text);
        render::node_errors(&mut text);
        let ports = exposition::merge_families(&ports);
        render::ports(&ports, self.features, &mut text);
        if self.features.endpoint_metrics {
            endpoint_series::render(&ports, sys::now_millis(), &mut text);
        }
        // A slow client keeps this for a while, and it may have twice the room that it needs.
        text.shrink_to_fit();
        text
    }

    fn ports(&self) -> MutexGuard<'_, BTreeMap<PortKey, RegisteredPort>> {
        self.ports.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
