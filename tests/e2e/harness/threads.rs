//! The threads of one test and of its proxies, as the scheduler sees them.

use std::fs;
use std::path::{Path, PathBuf};

use super::eventually;

/// Holds a file named after each proxy's process ID. `/run` is the test's own, so each of its threads finds them.
const PROXIES: &str = "/run/proxy-pids";

pub fn register_proxy(pid: u32) {
    fs::create_dir_all(PROXIES).unwrap();
    fs::write(format!("{PROXIES}/{pid}"), "").unwrap();
}

/// The folder in `/proc` of each thread of a process, if it still runs.
pub fn threads_of(process: &str) -> Vec<PathBuf> {
    let Ok(tasks) = fs::read_dir(format!("/proc/{process}/task")) else { return Vec::new() };
    tasks.flatten().map(|task| task.path()).collect()
}

/// The letter that `ps` shows for a thread, if it still runs.
pub fn state(thread: &Path) -> Option<char> {
    fs::read_to_string(thread.join("stat")).ok()?.rsplit_once(") ")?.1.chars().next()
}

/// Waits until each thread of the test's backends and proxies has been seen with nothing to do. By then it has acted
/// on whatever had reached it before this call.
#[track_caller]
pub fn await_idle() {
    let mut busy = other_threads_of_the_test();
    for proxy in fs::read_dir(PROXIES).into_iter().flatten() {
        busy.extend(threads_of(proxy.unwrap().file_name().to_str().unwrap()));
    }
    eventually("the backends and proxies are idle", || {
        busy.retain(|thread| matches!(state(thread), Some('R' | 'D')));
        busy.is_empty()
    });
}

/// The threads of one test are those that share its sandbox's mounts.
fn other_threads_of_the_test() -> Vec<PathBuf> {
    let caller = fs::canonicalize("/proc/thread-self").unwrap();
    let mounts = |thread: &Path| fs::read_link(thread.join("ns/mnt")).ok();
    let sandbox = mounts(&caller);
    let mut threads = threads_of(&std::process::id().to_string());
    threads.retain(|thread| *thread != caller && mounts(thread) == sandbox);
    threads
}
