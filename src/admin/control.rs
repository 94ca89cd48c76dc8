//! The control socket, over which the subcommands ask the running proxy. It speaks HTTP with JSON bodies.
//!
//! Its answers list Services and their clients, and make the proxy dial, so only root and the proxy's own user may ask.

mod client;
mod query;
pub mod report;
mod server;

pub use client::{Error, ask};
pub use query::Query;
pub use server::{Reply, serve};
