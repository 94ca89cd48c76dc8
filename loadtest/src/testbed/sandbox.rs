//! The benchmark runs as the first process of new PID, mount and network namespaces. However it ends, the kernel
//! removes its processes, files, links and rules, and no packet has a way out.

use std::ffi::OsString;
use std::io::{self, Read};
use std::process::{self, Command, Stdio};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};
use nix::unistd::geteuid;

pub const SCRATCH: &str = "/run/loadtest";

/// Runs this program again in a sandbox, and returns what it printed.
pub fn run(arguments: impl Iterator<Item = OsString>) -> Result<Vec<u8>> {
    let mut command = Command::new(if geteuid().is_root() { "env" } else { "sudo" });
    command.arg("env");
    // sudo clears these, and they lead to the programs that loadtest/run unpacked.
    for name in ["PATH", "LD_LIBRARY_PATH"] {
        command.args(env::var(name).map(|value| format!("{name}={value}")));
    }
    command.args(["unshare", "--net", "--pid", "--fork", "--mount-proc"]).arg(env::current_exe()?).args(arguments);
    let started = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut child = started.context("network namespaces need root: install sudo, or run this as root")?;
    let _lifeline = child.stdin.take();
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "the benchmark stopped ({})", output.status);
    Ok(output.stdout)
}

/// The first step inside the sandbox.
pub fn settle_in() -> Result<()> {
    ensure!(process::id() == 1, "this runs only in the namespaces that `loadtest bench` makes");
    mount(Some("tmpfs"), "/run", Some("tmpfs"), MsFlags::empty(), None::<&str>)
        .context("cannot mount a private /run")?;
    fs::create_dir(SCRATCH)?;
    // Process 1 is deaf to Ctrl-C, but its standard input closes when the process outside ends.
    thread::spawn(|| {
        let _ = io::stdin().read(&mut [0]);
        process::exit(1);
    });
    Ok(())
}
