//! What the proxy's counters know of a Service port, which is often more than a dial can show.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

use super::cause::PortCause;
use crate::admin::control::report::{Dial, Level, PortReport};
use crate::dataplane::ServedPort;
use crate::stats::{CloseReason, Counter};
use crate::sys;

/// The ends that show a broken path. A reset or an idle flow may be the application's own doing.
const FAILURES: [CloseReason; 4] =
    [CloseReason::DialFailed, CloseReason::BackendTimeout, CloseReason::ClientTimeout, CloseReason::PipeFailed];
/// The counts never go down, so a failure in this many connections is history, and no warning.
const TOLERATED_ONE_IN: u64 = 20;

#[derive(Clone, Copy, Debug, Default)]
pub struct EndpointCounters {
    pub connections: u64,
    pub errors: u64,
    pub is_ejected: bool,
}

#[derive(Debug, Default)]
pub struct Counters {
    connections: u64,
    bytes_to_backend: u64,
    bytes_to_client: u64,
    failures: Vec<(&'static str, u64)>,
    endpoints: HashMap<SocketAddr, EndpointCounters>,
}

impl Counters {
    pub fn of(port: &ServedPort) -> Self {
        let now = sys::now_millis();
        let mut endpoints = HashMap::new();
        for backend in port.balancer.backends() {
            let counters = EndpointCounters {
                connections: backend.connections.load(Relaxed),
                errors: backend.errors.load(Relaxed),
                is_ejected: backend.is_ejected(now),
            };
            endpoints.insert(backend.address, counters);
        }
        let failures = FAILURES.into_iter().map(|reason| (reason.name(), port.stats.closes(reason)));
        Self {
            connections: port.stats.get(Counter::Connections),
            bytes_to_backend: port.stats.get(Counter::BytesToBackend),
            bytes_to_client: port.stats.get(Counter::BytesToClient),
            failures: failures.filter(|(_, count)| *count > 0).collect(),
            endpoints,
        }
    }

    pub fn of_endpoint(&self, address: SocketAddr) -> EndpointCounters {
        self.endpoints.get(&address).copied().unwrap_or_default()
    }

    pub fn causes(&self, port: &PortReport) -> Vec<(Level, PortCause)> {
        let mut causes = Vec::new();
        let failed: u64 = self.failures.iter().map(|(_, count)| count).sum();
        if failed.saturating_mul(TOLERATED_ONE_IN) > self.connections {
            let connections = self.connections.max(failed);
            causes.push((Level::Warning, PortCause::CountedFailures { connections, failures: self.failures.clone() }));
        }
        if self.bytes_to_backend > 0 && self.bytes_to_client == 0 {
            causes.push((
                Level::Warning,
                PortCause::NeverAnswered { protocol: port.protocol, bytes: self.bytes_to_backend },
            ));
        } else if self.bytes_to_client > 0 && port.endpoints.iter().any(|endpoint| endpoint.dial == Dial::Silent) {
            causes.push((Level::Ok, PortCause::AnswersClients(self.bytes_to_client)));
        }
        causes
    }
}
