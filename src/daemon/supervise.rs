//! Ends the process when a part of it dies.
//!
//! A proxy that has lost a watcher or a worker would serve stale Services, or hang its clients, under a green health
//! check. Once it has exited, the kubelet or systemd starts a whole one, or its predecessor serves again.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::{panic, process, thread};

/// Makes a panic in any thread or task fatal. By default it ends only that thread or task.
pub fn exit_on_panic() {
    panic::set_hook(Box::new(|panic| {
        let backtrace = Backtrace::capture();
        if backtrace.status() == BacktraceStatus::Captured {
            tracing::error!("{backtrace}");
        }
        let thread = thread::current();
        exit(&format!("thread {} {panic}", thread.name().unwrap_or("without a name")).replace('\n', " "));
    }));
}

/// For a `part` that should have run for as long as it was needed, and whose channel has closed.
pub fn died(part: &str) -> ! {
    exit(&format!("{part} has ended"))
}

#[expect(clippy::disallowed_methods, reason = "the thread that has died can't return an exit code")]
fn exit(cause: &str) -> ! {
    tracing::error!("{cause}; exiting, so as to be restarted. This is a bug in kube-splice: please report it");
    process::exit(1)
}

#[cfg(test)]
pub mod tests {
    use std::env;
    use std::process::Command;

    use super::*;

    /// Runs the calling test again in a child process, where `fault` must end that process with `words` in its log.
    #[track_caller]
    pub fn assert_fatal(words: &str, fault: impl FnOnce()) {
        const IS_CHILD: &str = "KUBE_SPLICE_TEST_CHILD";
        if env::var_os(IS_CHILD).is_some() {
            tracing_subscriber::fmt().with_writer(std::io::stderr).init();
            exit_on_panic();
            return fault();
        }
        let mut child = Command::new(env::current_exe().unwrap());
        child.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env(IS_CHILD, "1");
        let output = child.output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{log}");
        assert!(log.lines().any(|line| line.contains("ERROR") && line.contains(words)), "{log}");
    }

    #[test]
    fn a_panic_in_a_thread_ends_the_process() {
        assert_fatal("thread rules panicked at", || {
            let _ = thread::Builder::new().name("rules".into()).spawn(|| panic!("on purpose")).unwrap().join();
        });
    }

    #[test]
    fn a_panic_in_a_task_ends_the_process() {
        assert_fatal("on purpose", || {
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            let _ = runtime.block_on(runtime.spawn(async { panic!("on purpose") }));
        });
    }
}
