mod cli;
mod config;
mod daemon;
mod model;

pub fn main() -> std::process::ExitCode {
    cli::main()
}
