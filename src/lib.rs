//! A userspace TCP/UDP Service proxy for Kubernetes. `ARCHITECTURE.md` is the map.

// Nothing from the network, the API or a file may cause a panic. `println!` panics when its pipe is closed.
#![warn(clippy::unwrap_used, clippy::panic, clippy::print_stdout, clippy::print_stderr)]
// The code is for a reader who is new to it.
#![warn(clippy::fn_params_excessive_bools, clippy::match_bool, clippy::too_many_lines)]

mod admin;
mod balance;
mod cli;
mod config;
mod connections;
mod daemon;
mod dataplane;
mod diagnose;
mod fallback;
mod handover;
mod intercept;
mod journal;
mod keeper;
mod listeners;
mod model;
mod policy;
mod services;
mod source;
mod state_dir;
mod stats;
mod sys;

/// Runs the command line of this process.
pub fn main() -> std::process::ExitCode {
    cli::main()
}
