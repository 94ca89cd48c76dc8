mod cli;
mod config;
mod daemon;
mod model;
mod routing;
mod source;

pub fn main() -> std::process::ExitCode {
    cli::main()
}
