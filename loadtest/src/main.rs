//! kube-splice's benchmark, and the load generator behind it.

#![expect(clippy::disallowed_methods, reason = "the house rules are for the product")]

mod bench;
mod plan;
mod report;
mod results;
mod testbed;
mod traffic;

use std::net::{SocketAddr, ToSocketAddrs};
use std::process::ExitCode;
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use clap::{Args, Parser};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use plan::Plan;
use report::units;
use results::Results;
use testbed::sandbox;
use traffic::{Client, Load, Server, Shape};

/// Measures kube-splice beside HAProxy, nginx and kernel DNAT
#[derive(Parser)]
enum Command {
    /// Run the benchmark in network namespaces of its own
    Bench(Plan),
    #[command(hide = true)]
    Sandboxed(Plan),
    /// Answer the client on TCP and UDP
    Server {
        #[arg(long, default_value = "0.0.0.0:7000", value_name = "IP:PORT")]
        listen: SocketAddr,
    },
    /// Put load on a Service whose endpoints run the server, and check every byte
    Client(ClientOptions),
}

#[derive(Args)]
struct ClientOptions {
    #[arg(value_name = "HOST:PORT")]
    target: String,
    #[arg(long, default_value = "requests")]
    shape: Shape,
    /// Connections or flows at a time
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..))]
    connections: u16,
    /// Bytes in each request
    #[arg(long, default_value_t = 100)]
    size: usize,
    /// Length of the run
    #[arg(long, default_value = "10", value_name = "SECONDS", value_parser = plan::positive_seconds)]
    duration: Duration,
    /// Rest on each connection between a reply and the next request
    #[arg(long, default_value = "0", value_name = "SECONDS", value_parser = plan::seconds)]
    pause: Duration,
}

fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("loadtest: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<()> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).context("cannot raise the limit on open files")?;
    match command {
        Command::Bench(plan) => benchmark(&plan),
        Command::Sandboxed(plan) => {
            sandbox::settle_in()?;
            Ok(serde_json::to_writer_pretty(io::stdout().lock(), &bench::run(&plan)?)?)
        }
        Command::Server { listen } => {
            let server = Server::bind(listen).with_context(|| format!("cannot listen on {listen}"))?;
            eprintln!("listening on {listen}, TCP and UDP");
            Ok(server.serve()?)
        }
        Command::Client(options) => client(&options),
    }
}

/// Only the sandbox runs as root, so the files belong to the user.
fn benchmark(plan: &Plan) -> Result<()> {
    let folder = &plan.output;
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    let json = sandbox::run(["sandboxed".into()].into_iter().chain(env::args_os().skip(2)))?;
    let results: Results = serde_json::from_slice(&json)?;
    let (tables, chart) = (report::markdown::render(&results), report::chart::render(&results));
    println!("\n{tables}");
    for (extension, bytes) in [("md", tables.as_bytes()), ("json", &json), ("svg", chart.as_bytes())] {
        let path = folder.join("results").with_extension(extension);
        fs::write(&path, bytes).with_context(|| format!("cannot write {}", path.display()))?;
        eprintln!("wrote {}", path.display());
    }
    ensure!(results.problems().is_empty(), "the run had failures, listed above");
    Ok(())
}

fn client(options: &ClientOptions) -> Result<()> {
    let &ClientOptions { ref target, shape, connections, size, duration, pause } = options;
    let advice = || format!("cannot resolve {target:?}; give a Service as HOST:PORT");
    let address = target.to_socket_addrs().with_context(advice)?.next().with_context(advice)?;
    let mut client = Client::new(address, Load::new(shape, connections.into(), size).paced(pause))?;
    eprintln!("loading {address} for {duration:?}");
    let mut tally = client.run_for(duration)?;
    tally.failures.add(&client.finish()?.failures);
    let rate = if shape == Shape::Bulk { units::throughput } else { units::per_second };
    println!("rate      {}", rate(tally.rate()));
    for (name, quantile) in [("p50", 0.5), ("p99", 0.99), ("slowest", 1.0)] {
        if let Some(latency) = tally.latency(quantile) {
            println!("{name:<9} {}", units::time(latency));
        }
    }
    println!("failures  {}", tally.failures);
    ensure!(tally.operations() > 0.0, "nothing was answered; do the endpoints of {target} run `loadtest server`?");
    ensure!(tally.failures.total() == 0, "some operations failed");
    Ok(())
}
