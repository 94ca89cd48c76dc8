//! Counters, and their rendering for Prometheus.

mod close_reason;
mod counter;
pub mod node;
mod port;
mod registry;
mod render;

pub use close_reason::CloseReason;
pub use counter::Counter;
pub use port::PortStats;
pub use registry::Registry;
