//! The namespaces in which one test runs.

use std::cell::RefCell;

use nix::sched::{CloneFlags, unshare};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change, mount_remount};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::admission::{Permit, Ticket};
use super::host::own_namespace;
use super::signals::block_sigchld;

thread_local! {
    /// libtest gives each test a thread, so the permit is dropped when the test ends.
    static PERMIT: RefCell<Option<Permit>> = const { RefCell::new(None) };
}

/// Waits for the test's turn. Then gives this thread, and all that it starts, an empty network and an empty `/run`.
/// The kernel frees both with their last user, so even a killed test leaves nothing behind.
///
/// The table of open files is its own too. Otherwise a `fork` in another test would hold this test's
/// sockets open for a moment after they were closed. It starts as a copy of the process's table, so every test
/// must come here before it opens a file or runs a program.
pub fn enter_sandbox() -> Ticket {
    unshare(CloneFlags::CLONE_FILES).expect("copying the table of open files");
    // A test that makes one cluster after another takes a new turn for each.
    drop(PERMIT.take());
    let permit = Permit::acquire();
    let ticket = permit.0;
    PERMIT.set(Some(permit));
    isolate();
    ticket.register(&own_namespace());
    ticket
}

/// The sandbox without the wait, for what all tests share.
pub fn isolate() {
    block_sigchld();
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_FILES).unwrap_or_else(|error| {
        panic!("cannot make namespaces: {error}; these tests need root, so start them with tests/run")
    });
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).expect("making mounts private");
    // The size keeps a runaway log from taking the machine's memory. etcd needs most: it allocates 128 MiB at its
    // start.
    mount("tmpfs", "/run", "tmpfs", MountFlags::empty(), c"mode=755,size=256m").expect("mounting a tmpfs on /run");
    // Module parameters, such as the size of conntrack's hash table, belong to the whole machine.
    mount_remount("/sys", MountFlags::BIND | MountFlags::RDONLY, "").expect("making /sys read-only");
    let files = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files }).expect("raising the file limit");
}
