//! The command line: kube-proxy's own, and the subcommands.

use std::ffi::OsString;
use std::fmt::Display;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::{Generator, Shell};
use tracing::{error, info, warn};

use crate::daemon;

mod args;
mod args_syntax;
#[cfg(test)]
mod args_tests;
mod connections;
mod demo;
mod doctor;
mod explain;
mod interruption;
mod keep;
mod logging;
mod output;
mod top;
mod wording;

use args::{ProxyArgs, Version};
use output::{fail, print};

const NAME: &str = env!("CARGO_PKG_NAME");

/// A userspace TCP/UDP Service proxy for Kubernetes, beside kube-proxy or in its place.
#[derive(Debug, Parser)]
#[command(
    name = NAME,
    args_override_self = true,
    args_conflicts_with_subcommands = true,
    max_term_width = 120,
    after_help = "Without a command it runs the proxy. kube-proxy's other flags are accepted and have no effect."
)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    proxy: ProxyArgs,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Show the proxy at work on loopback; needs no root and no cluster
    Demo {
        /// Exit after the tour, with a failure if a step failed
        #[arg(long)]
        once: bool,
    },
    /// Follow a connection to a Service step by step, and say why it can't work
    Explain(explain::Args),
    /// Check this node, before or after installing
    Doctor(doctor::Args),
    /// Show Services or clients by connections, bytes and errors
    Top(top::Args),
    /// List the open TCP connections and UDP flows
    Connections(connections::Args),
    /// Hold copies of the proxy's sockets, so that its connections outlive a crash or a restart
    Keep(keep::Args),
    /// Print a completion script for a shell
    Completions { shell: Shell },
}

pub fn main() -> ExitCode {
    let cli = parse(std::env::args_os()).unwrap_or_else(|error| error.exit());
    match cli.command {
        None => proxy(cli.proxy),
        Some(Command::Demo { once }) => demo::run(once).map_or_else(fail, |()| ExitCode::SUCCESS),
        Some(Command::Explain(args)) => explain::run(args),
        Some(Command::Doctor(args)) => doctor::run(&args),
        Some(Command::Top(args)) => top::run(args),
        Some(Command::Connections(args)) => connections::run(args),
        Some(Command::Keep(args)) => logged(keep::run(&args)),
        Some(Command::Completions { shell }) => print(&completion_script(shell)),
    }
}

fn completion_script(shell: Shell) -> Vec<u8> {
    let mut command = Cli::command();
    // clap_complete's bash script spells a hyphen in the program's name as `__` where it detects a subcommand, and as
    // `__subcmd__` where it completes one. The two agree if the subcommands get their names from the first spelling.
    command.set_bin_name(if shell == Shell::Bash { "kube__splice" } else { NAME });
    command.build();
    command.set_bin_name(NAME);
    // The script goes into memory first, because the generator panics on a closed pipe.
    let mut script = Vec::new();
    shell.generate(&command, &mut script);
    script
}

fn parse(args: impl IntoIterator<Item = OsString>) -> Result<Cli, clap::Error> {
    Cli::try_parse_from(args_syntax::normalize(&Cli::command(), args)?)
}

fn proxy(args: ProxyArgs) -> ExitCode {
    let version = env!("CARGO_PKG_VERSION");
    match args.version {
        Some(Version::Plain) => return print(format!("{NAME} {version}\n").as_bytes()),
        Some(Version::Raw) => {
            let raw = serde_json::json!({ "name": NAME, "version": version, "arch": std::env::consts::ARCH });
            return print(format!("{raw}\n").as_bytes());
        }
        Some(Version::Off) | None => {}
    }
    let loaded = match args.load() {
        Ok(loaded) => loaded,
        Err(error) => return fail(error),
    };
    logging::init(loaded.settings.logging);
    for warning in &loaded.warnings {
        warn!("{warning}");
    }
    if let Some(path) = args.write_config_to() {
        logged(loaded.settings.write_config(path))
    } else if args.cleanup {
        logged(daemon::cleanup(&loaded.settings))
    } else if args.init_only {
        daemon::init_only(&loaded.settings);
        ExitCode::SUCCESS
    } else {
        if let Some(mode) = loaded.kernel_mode
            && !loaded.settings.beside_kube_proxy
        {
            info!("these settings mean mode {mode} to kube-proxy; {NAME} serves every mode in userspace");
        }
        let wording = wording::for_source(&loaded.settings.source);
        logged(daemon::run(loaded.settings, wording))
    }
}

/// Reports through the log, so that a JSON log stays JSON to its last line.
fn logged(result: Result<(), impl Display>) -> ExitCode {
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            error!("{error}");
            ExitCode::FAILURE
        }
    }
}
