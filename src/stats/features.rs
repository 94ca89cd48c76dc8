//! The settings that decide which series there are.

/// A feature that is off can't have events, so its counters need no series at 0.
#[derive(Clone, Copy, Default)]
pub struct Features {
    pub endpoint_metrics: bool,
    pub network_policy: bool,
    pub preserve_client_ip: bool,
    pub beside_kube_proxy: bool,
}
