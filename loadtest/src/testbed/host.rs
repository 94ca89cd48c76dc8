//! One network namespace. It lives as long as its `Host` and the processes started in it.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};
use std::thread;

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, CpuSet, sched_setaffinity, setns, unshare};
use nix::unistd::Pid;

pub struct Host {
    namespace: File,
}

impl Host {
    pub fn new() -> Result<Self> {
        let namespace = on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace")?;
            Ok(File::open("/proc/thread-self/ns/net")?)
        })?;
        let host = Self { namespace };
        host.ip("link set lo up")?;
        // BBR, the default of some kernels, paces with timers that would be charged to the proxies.
        host.sysctl("ipv4/tcp_congestion_control", "reno")?;
        // Otherwise new connections measure the search for a port that is not in TIME_WAIT.
        host.sysctl("ipv4/tcp_max_tw_buckets", "0")?;
        host.sysctl("core/somaxconn", "65535")?;
        Ok(host)
    }

    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.namespace.as_raw_fd())
    }

    /// Runs `work` in this namespace and, unless `cores` is empty, on those. Processes that it starts inherit both.
    pub fn run<T: Send>(&self, cores: &[usize], work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_own_thread(|| {
            setns(&self.namespace, CloneFlags::CLONE_NEWNET)?;
            if !cores.is_empty() {
                let mut set = CpuSet::new();
                cores.iter().try_for_each(|&core| set.set(core))?;
                sched_setaffinity(Pid::from_raw(0), &set)?;
            }
            work()
        })
    }

    pub fn sysctl(&self, key: &str, value: &str) -> Result<()> {
        self.run(&[], || fs::write(format!("/proc/sys/net/{key}"), value).context(format!("cannot set net/{key}")))
    }

    pub fn ip(&self, commands: &str) -> Result<()> {
        self.feed("ip", "-batch", commands)
    }

    pub fn nft(&self, rules: &str) -> Result<()> {
        self.feed("nft", "-f", rules)
    }

    fn feed(&self, program: &str, flag: &str, input: &str) -> Result<()> {
        self.run(&[], || {
            let started = Command::new(program).args([flag, "-"]).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn();
            let mut child = started.with_context(|| format!("cannot run {program}; loadtest/run installs it"))?;
            writeln!(child.stdin.take().context("no standard input")?, "{input}")?;
            let output = child.wait_with_output()?;
            ensure!(output.status.success(), "{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
            Ok(())
        })
    }
}

/// Namespaces and affinity belong to a thread, so a new one leaves the caller's as they were.
fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| join(scope.spawn(work)))
}

/// Runs both at the same time.
pub fn together<A: Send, B>(a: impl FnOnce() -> Result<A> + Send, b: impl FnOnce() -> Result<B>) -> Result<(A, B)> {
    thread::scope(|scope| {
        let (a, b) = (scope.spawn(a), b());
        Ok((join(a)?, b?))
    })
}

fn join<T>(thread: thread::ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
