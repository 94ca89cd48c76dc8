//! Counters, their rendering for Prometheus, and the log of failing endpoints.

mod close_reason;
mod counter;
pub mod endpoint_log;
mod endpoint_series;
mod exposition;
mod features;
pub mod node;
mod node_errors;
mod port;
mod registry;
mod render;
#[cfg(test)]
mod tests;
mod zeros;

pub use close_reason::CloseReason;
pub use counter::Counter;
pub use features::Features;
pub use port::PortStats;
pub use registry::Registry;
