//! The record of which tests ran. Each line is on disk before the test goes on, so it outlives a crash of the machine.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::{env, thread};

/// The name of the calling test, which libtest gives to its thread.
pub fn test_name() -> String {
    thread::current().name().unwrap_or("unnamed").into()
}

/// Appends a line to the file that `tests/run` names in `TEST_JOURNAL`. A bare `cargo test` keeps no journal.
pub fn record(event: &str) {
    let Some(path) = env::var_os("TEST_JOURNAL") else { return };
    let line = format!("{:.3} {event} available={}MiB\n", jiff::Timestamp::now(), available_kib() / 1024);
    let mut journal = OpenOptions::new().append(true).open(path).expect("opening the journal");
    journal.write_all(line.as_bytes()).expect("writing the journal");
    journal.sync_data().expect("syncing the journal");
}

fn available_kib() -> u64 {
    let memory = fs::read_to_string("/proc/meminfo").unwrap();
    let field = memory.lines().find_map(|line| line.strip_prefix("MemAvailable:")).unwrap();
    field.trim_end_matches("kB").trim().parse().unwrap()
}
