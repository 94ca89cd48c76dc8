//! Keeps one test's programs from interrupting another test's system calls.
//!
//! The kernel discards an ignored SIGCHLD, unless the child's parent thread has it blocked at that instant, as it does
//! while it starts a program or a thread. Then any other thread of the process is woken to discard it, and if that one
//! waits on a socket with a timeout, its call fails with `EINTR`. So the tests' threads block SIGCHLD, and it goes to
//! libtest's main thread.

use std::io;
use std::process::{Child, Command};

use nix::sys::signal::{SigSet, SigmaskHow, Signal};

/// Covers the calling thread, and all that it starts from now on.
pub fn block_sigchld() {
    SigSet::from(Signal::SIGCHLD).thread_block().unwrap();
}

/// A program inherits the blocked signals of the thread that starts it, and may wait for children of its own.
pub fn spawn_unblocked(command: &mut Command) -> io::Result<Child> {
    let before = SigSet::from(Signal::SIGCHLD).thread_swap_mask(SigmaskHow::SIG_UNBLOCK)?;
    let child = command.spawn();
    before.thread_set_mask()?;
    child
}

#[test]
fn the_threads_of_a_test_block_sigchld_and_its_programs_do_not() {
    let c = super::Cluster::new();
    let is_blocked = || SigSet::thread_get_mask().unwrap().contains(Signal::SIGCHLD);
    let of_program = |status: &str| status.contains("SigBlk:\t0000000000000000\n");
    assert!(of_program(&c.node.sh("exec cat /proc/self/status")));
    assert!(is_blocked() && std::thread::spawn(is_blocked).join().unwrap());

    let mut cat = super::mortal(super::program("cat"));
    cat.arg("/proc/self/status");
    let cat = super::Process::spawn(cat, "/run/status".as_ref(), || {});
    cat.wait();
    assert!(of_program(&cat.log()), "{}", cat.log());
}
