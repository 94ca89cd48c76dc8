//! Runs other programs, such as `iptables-restore`, and tells how they failed.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, memfd_create};
use signal_hook::low_level::signal_name;

use crate::sys;

use crate::model::printable_within;

const RUN_TIMEOUT: Duration = Duration::from_secs(60);
const MIN_POLL_INTERVAL: Duration = Duration::from_micros(500);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// An error quotes this much of what the program has printed.
const MAX_QUOTED_LINES: usize = 2;
const MAX_QUOTED_BYTES: usize = 400;

/// How a run of a program has failed. Each message is meant to follow the program's name.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("is not on PATH")]
    NotFound,
    #[error("could not be run: {0}")]
    Io(#[from] io::Error),
    #[error("did not finish within {RUN_TIMEOUT:?}")]
    TimedOut,
    /// The program has exited with a status other than 0. `stderr` is the start of what it printed there.
    #[error("failed: {}", stderr.as_deref().unwrap_or("it gave no reason"))]
    Exited { stderr: Option<String> },
    /// The program has crashed, or something such as the OOM killer has ended it.
    #[error("was killed by {}{}", describe_signal(*signal), after_colon(stderr.as_deref()))]
    Killed { signal: i32, stderr: Option<String> },
}

fn describe_signal(signal: i32) -> String {
    signal_name(signal).map_or_else(|| format!("signal {signal}"), String::from)
}

fn after_colon(text: Option<&str>) -> String {
    text.map(|text| format!(": {text}")).unwrap_or_default()
}

pub fn exists(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|directory| directory.join(program).is_file())
}

/// Whether another program's name for a table or chain can stand in a command without quoting.
pub fn is_plain_name(name: &str) -> bool {
    name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
}

/// Runs the program to its end with `input` as its stdin, and returns its stdout. No shell is involved.
pub fn output_of(program: &str, arguments: &[&str], input: &str) -> Result<String, Failure> {
    // Files in memory stand in for pipes, so that neither side can block on a full one.
    let mut stdin = memory_file()?;
    let stdout = memory_file()?;
    let stderr = memory_file()?;
    stdin.write_all(input.as_bytes())?;
    stdin.rewind()?;

    let mut command = Command::new(program);
    command.args(arguments).stdin(stdin).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    for name in sys::systemd::VARIABLES {
        command.env_remove(name);
    }
    let child = match command.spawn() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(Failure::NotFound),
        child => child?,
    };
    let status = wait_for(child)?;
    if status.success() {
        return Ok(read_text(stdout)?);
    }
    let stderr = excerpt(&read_text(stderr)?);
    Err(match status.signal() {
        Some(signal) => Failure::Killed { signal, stderr },
        None => Failure::Exited { stderr },
    })
}

fn memory_file() -> io::Result<File> {
    Ok(memfd_create("rules", MemfdFlags::CLOEXEC)?.into())
}

fn read_text(mut file: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn wait_for(mut child: Child) -> Result<ExitStatus, Failure> {
    let started = Instant::now();
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        if started.elapsed() > RUN_TIMEOUT {
            child.kill()?;
            child.wait()?;
            return Err(Failure::TimedOut);
        }
        // Polling adds about a tenth to the time that the program takes.
        std::thread::sleep((started.elapsed() / 10).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL));
    }
}

/// Joins the first lines that hold words into one line that is safe to log.
fn excerpt(stderr: &str) -> Option<String> {
    let lines = stderr.lines().map(str::trim).filter(|line| line.chars().any(char::is_alphanumeric));
    let joined = lines.take(MAX_QUOTED_LINES).collect::<Vec<_>>().join(": ");
    if joined.is_empty() { None } else { Some(printable_within(joined, MAX_QUOTED_BYTES)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure_of(script: &str) -> Failure {
        output_of("sh", &["-c", script], "").unwrap_err()
    }

    #[test]
    fn a_program_gets_its_input_and_gives_its_output() {
        assert_eq!(output_of("cat", &[], "*nat\n").unwrap(), "*nat\n");
    }

    #[test]
    fn a_program_that_dies_is_told_from_one_that_exits() {
        let crash = failure_of("ulimit -c 0; kill -SEGV $$");
        assert!(matches!(crash, Failure::Killed { signal: libc::SIGSEGV, stderr: None }), "{crash:?}");
        // A shell reports that crash with this status.
        let exit = failure_of("exit 139");
        assert!(matches!(exit, Failure::Exited { stderr: None }), "{exit:?}");
    }

    #[test]
    fn a_failure_quotes_the_first_lines_that_hold_words() {
        let complain = r"printf 'bad rule\n  ^^^\nat line\a 2\nmore\n' >&2";
        assert_eq!(failure_of(&format!("{complain}; exit 1")).to_string(), r"failed: bad rule: at line\u{7} 2");
        assert_eq!(
            failure_of(&format!("{complain}; kill -KILL $$")).to_string(),
            r"was killed by SIGKILL: bad rule: at line\u{7} 2"
        );
    }

    #[test]
    fn a_program_that_is_not_installed_is_not_found() {
        assert!(matches!(output_of("kube-splice-no-such-program", &[], ""), Err(Failure::NotFound)));
    }
}
