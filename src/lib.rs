//! A userspace TCP/UDP Service proxy for Kubernetes. `ARCHITECTURE.md` is the map.

mod admin;
mod balance;
mod cli;
mod config;
mod daemon;
mod dataplane;
mod diagnose;
mod handover;
mod intercept;
mod listeners;
mod model;
mod services;
mod source;
mod stats;
mod sys;

/// Runs the command line of this process.
pub fn main() -> std::process::ExitCode {
    cli::main()
}
