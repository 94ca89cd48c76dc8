//! Lets a test write to the real kernel, in a network namespace of its own, and read the result with the real `nft`.

use std::io::Write;
use std::process::{Command, Stdio};
use std::{panic, thread};

use nix::sched::{CloneFlags, unshare};

use super::transaction::Transaction;
use crate::sys::netlink::socket::Netlink;

/// Only [`in_new_namespace`] makes this value, and it must stay on the thread that is in the namespace.
pub struct Namespace {
    pub netlink: Netlink,
    _not_send: std::marker::PhantomData<*const ()>,
}

/// Runs `test` on a thread that has left the machine's network namespace for an empty one.
pub fn in_new_namespace<T: Send>(test: impl FnOnce(&mut Namespace) -> T + Send) -> T {
    let run = || {
        unshare(CloneFlags::CLONE_NEWNET).expect("making a network namespace takes root; use tests/run");
        test(&mut Namespace { netlink: Netlink::netfilter().unwrap(), _not_send: std::marker::PhantomData })
    };
    thread::scope(|scope| scope.spawn(run).join()).unwrap_or_else(|panic| panic::resume_unwind(panic))
}

/// Commits the transaction in a new namespace, and returns what `nft` lists there.
///
/// Hosts save their rules as such a listing and load it at boot, so this checks that it loads and gives the same.
pub fn listing_after(transaction: Transaction) -> String {
    let listing = in_new_namespace(|namespace| {
        transaction.commit(&mut namespace.netlink).unwrap();
        namespace.nft("list ruleset")
    });
    let reloaded = in_new_namespace(|namespace| {
        namespace.nft(&listing);
        namespace.nft("list ruleset")
    });
    assert_eq!(reloaded, listing);
    listing
}

impl Namespace {
    /// Runs `nft` on these commands, which must succeed, and returns what it printed.
    pub fn nft(&self, commands: &str) -> String {
        let mut nft = Command::new("nft");
        // Versions of `nft` differ in the names that they give to priorities.
        nft.args(["--numeric-priority", "-f", "-"]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = nft.spawn().expect("nft is not on PATH; tests/run installs it");
        writeln!(child.stdin.take().unwrap(), "{commands}").unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success(), "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }
}
