//! Keeps the number of network namespaces small, however many threads libtest has.
//!
//! A test may start while fewer than [`MAX_RUNNING`] run, and finished tests have left at most [`MAX_LEFT_OVER`]
//! namespaces. No test makes more than [`MAX_PER_TEST`], so the tests never have more than 8 × 9 + 24 = 96.

use std::collections::BTreeSet;
use std::fs::File;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use nix::sched::{CloneFlags, setns};

use super::journal;
use super::ledger::Ledger;

/// `tests/run` gives libtest as many threads.
const MAX_RUNNING: usize = 8;
/// The sandbox, and the eight hosts of a cluster.
const MAX_PER_TEST: u32 = 9;
const MAX_LEFT_OVER: usize = 24;

/// The kernel gives up on a closed TCP connection within two minutes. A namespace that stays longer has leaked.
const TEARDOWN_LIMIT: Duration = Duration::from_secs(180);

static LEDGER: LazyLock<Ledger> = LazyLock::new(Ledger::new);
static TESTS: Mutex<Vec<Test>> = Mutex::new(Vec::new());

/// A test that was admitted. Its index in [`TESTS`] is its [`Ticket`].
struct Test {
    name: String,
    namespaces: u32,
    ended: Option<Instant>,
}

/// A test that fails while it holds the lock leaves the list whole, so the others can go on.
fn tests() -> MutexGuard<'static, Vec<Test>> {
    TESTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Names a running test, so that any of its threads can make a namespace on its account.
#[derive(Clone, Copy)]
pub struct Ticket(usize);

impl Ticket {
    /// Counts a new namespace as this test's.
    pub fn register(self, namespace: &File) {
        let test = &mut tests()[self.0];
        assert!(test.namespaces < MAX_PER_TEST, "a test may make at most {MAX_PER_TEST} network namespaces");
        LEDGER.add(self.0 as u32 * MAX_PER_TEST + test.namespaces, namespace);
        test.namespaces += 1;
    }

    fn of_namespace(id: u32) -> Self {
        Self((id / MAX_PER_TEST) as usize)
    }
}

/// The right to run. The journal shows when it was given, and when it was dropped.
pub struct Permit(pub Ticket);

impl Permit {
    /// Waits until there is room for the calling test.
    pub fn acquire() -> Self {
        // The wait must not hold the namespace of an earlier sandbox on this thread.
        setns(LEDGER.namespace(), CloneFlags::CLONE_NEWNET).unwrap();
        let name = journal::test_name();
        let ticket = loop {
            let mut tests = tests();
            if has_room(&tests) {
                tests.push(Test { name: name.clone(), namespaces: 0, ended: None });
                break Ticket(tests.len() - 1);
            }
            drop(tests);
            thread::sleep(Duration::from_millis(50));
        };
        journal::record(&format!("start {name} alive={}", LEDGER.ids().len()));
        Self(ticket)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let Ticket(index) = self.0;
        let name = tests()[index].name.clone();
        let made = tests()[index].namespaces;
        // The line comes first, so that the journal never shows more tests than ran at once.
        journal::record(&format!("end {name} made={made} alive={}", LEDGER.ids().len()));
        tests()[index].ended = Some(Instant::now());
    }
}

fn has_room(tests: &[Test]) -> bool {
    if tests.iter().filter(|test| test.ended.is_none()).count() >= MAX_RUNNING {
        return false;
    }
    let mut left_over = 0;
    let mut leaked = Vec::new();
    for id in LEDGER.ids() {
        let owner = &tests[Ticket::of_namespace(id).0];
        let Some(ended) = owner.ended else { continue };
        left_over += 1;
        if ended.elapsed() > TEARDOWN_LIMIT {
            leaked.push(&owner.name);
        }
    }
    assert!(
        leaked.len() <= MAX_LEFT_OVER,
        "these tests have leaked namespaces, probably to a thread that never ends: {:?}",
        BTreeSet::from_iter(leaked)
    );
    left_over <= MAX_LEFT_OVER
}
