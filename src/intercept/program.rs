//! Runs `nft` and the iptables programs.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, memfd_create};

use super::error::{Error, failed_to};

const TIME_LIMIT: Duration = Duration::from_secs(60);

pub fn exists(program: &str) -> bool {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join(program).is_file())
}

/// Whether another program's name for a table or chain can stand in a command as it is.
pub fn is_plain_name(name: &str) -> bool {
    name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
}

/// An anonymous set in the words of `nft`, which has none that is empty.
pub fn nft_set<T: Display>(items: impl IntoIterator<Item = T>) -> Option<String> {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    (!items.is_empty()).then(|| format!("{{ {} }}", items.join(", ")))
}

/// Applies the script in one transaction.
pub fn nft(script: &str) -> Result<(), Error> {
    run("nft", &["-f", "-"], script).map(drop)
}

/// Returns the program's output. No shell is involved.
pub fn run(program: &str, arguments: &[&str], input: &str) -> Result<String, Error> {
    let (succeeded, output, errors) = redirect(program, arguments, input).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => Error::Missing(program.into()),
        _ => failed_to(format!("run {program}"))(error),
    })?;
    if succeeded {
        return Ok(output);
    }
    let lines = errors.lines().map(str::trim).filter(|line| line.chars().any(char::is_alphanumeric));
    let message: String =
        lines.take(2).collect::<Vec<_>>().join(": ").chars().filter(|c| !c.is_control()).take(400).collect();
    Err(Error::Failed {
        program: program.into(),
        message: if message.is_empty() { "it gave no reason".into() } else { message },
    })
}

/// Files in memory stand in for pipes, so nothing can block on a full one.
fn redirect(program: &str, arguments: &[&str], input: &str) -> io::Result<(bool, String, String)> {
    let file = || memfd_create("rules", MemfdFlags::CLOEXEC).map(File::from);
    let (mut stdin, stdout, stderr) = (file()?, file()?, file()?);
    stdin.write_all(input.as_bytes())?;
    stdin.rewind()?;
    let mut child = Command::new(program)
        .args(arguments)
        .stdin(stdin)
        .stdout(stdout.try_clone()?)
        .stderr(stderr.try_clone()?)
        .spawn()?;
    let started = Instant::now();
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        if started.elapsed() > TIME_LIMIT {
            child.kill()?;
            child.wait()?;
            return Err(io::ErrorKind::TimedOut.into());
        }
        std::thread::sleep((started.elapsed() / 10).clamp(Duration::from_micros(500), Duration::from_millis(20)));
    };
    let read = |mut file: File| {
        let mut bytes = Vec::new();
        file.rewind().and_then(|()| file.read_to_end(&mut bytes)).map(|_| String::from_utf8_lossy(&bytes).into_owned())
    };
    Ok((status.success(), read(stdout)?, read(stderr)?))
}
