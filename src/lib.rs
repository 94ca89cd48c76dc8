//! A userspace TCP/UDP Service proxy for Kubernetes. `ARCHITECTURE.md` is the map.

mod balance;
mod cli;
mod config;
mod daemon;
mod model;
mod routing;
mod source;
mod stats;
mod sys;

/// Runs the command line of this process.
pub fn main() -> std::process::ExitCode {
    cli::main()
}
