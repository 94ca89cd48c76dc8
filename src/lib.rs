mod cli;
mod config;
mod daemon;
mod model;
mod routing;

pub fn main() -> std::process::ExitCode {
    cli::main()
}
