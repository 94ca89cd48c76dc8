//! Counters, and their rendering for Prometheus.

mod counter;
pub mod node;
mod port;
mod registry;
mod render;

pub use counter::Counter;
pub use port::PortStats;
pub use registry::Registry;
