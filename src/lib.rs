mod config;
mod model;

pub fn main() -> std::process::ExitCode {
    std::process::ExitCode::FAILURE
}
