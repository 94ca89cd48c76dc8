//! Child processes that cannot outlive their test.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Mutex, mpsc};
use std::{env, thread};

use rustix::process::{Pid, Signal, kill_process};

use super::eventually;
use super::signals::spawn_unblocked;

/// The path of a program that the tests need.
pub fn program(name: &str) -> PathBuf {
    let folders = ["KUBEBUILDER_ASSETS", "PATH"].into_iter().filter_map(env::var_os);
    folders
        .flat_map(|list| env::split_paths(&list).collect::<Vec<_>>())
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
        .unwrap_or_else(|| panic!("{name} is neither on PATH nor in KUBEBUILDER_ASSETS; tests/run installs it"))
}

/// A command for [`Process::spawn`].
pub fn mortal(path: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program("setpriv"));
    command.args(["--pdeathsig", "KILL"]).arg(path);
    command
}

/// Killed when dropped. If the test is failing, the end of its output is shown.
pub struct Process {
    child: Mutex<Child>,
    log: PathBuf,
    _parent_thread: mpsc::Sender<()>,
}

impl Process {
    /// `prepare` runs on the thread that starts the command, which inherits its namespaces and filters.
    /// That thread has to stay: the parent-death signal comes when it ends.
    pub fn spawn(mut command: Command, log: &Path, prepare: impl FnOnce() + Send + 'static) -> Self {
        let output = File::create(log).unwrap();
        command.stdin(Stdio::null()).stderr(output.try_clone().unwrap()).stdout(output);
        let (started, child) = mpsc::channel();
        let (parent_thread, dropped) = mpsc::channel();
        thread::spawn(move || {
            prepare();
            started.send(spawn_unblocked(&mut command).unwrap_or_else(|error| panic!("{command:?}: {error}"))).unwrap();
            drop(command);
            let _ = dropped.recv();
        });
        let child = Mutex::new(child.recv().expect("the process could not be started"));
        Self { child, log: log.into(), _parent_thread: parent_thread }
    }

    pub fn id(&self) -> u32 {
        self.child.lock().unwrap().id()
    }

    pub fn status(&self) -> Option<ExitStatus> {
        self.child.lock().unwrap().try_wait().unwrap()
    }

    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        assert_eq!(self.status(), None, "the process has ended by itself");
        kill_process(Pid::from_child(&self.child.lock().unwrap()), signal).unwrap();
    }

    #[track_caller]
    pub fn wait(&self) -> ExitStatus {
        eventually("the process ends", || self.status().is_some());
        self.status().unwrap()
    }

    /// All that it has written so far, to either stream.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Ok(child) = self.child.get_mut() {
            let _ = child.kill();
            let _ = child.wait();
        }
        let log = self.log();
        if thread::panicking() {
            let lines: Vec<_> = log.lines().collect();
            eprintln!("--- {}\n{}", self.log.display(), lines[lines.len().saturating_sub(40)..].join("\n"));
        } else {
            assert!(!log.contains("panicked at"), "{} holds a panic:\n{log}", self.log.display());
        }
    }
}
