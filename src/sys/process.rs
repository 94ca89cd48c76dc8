//! This process's limits and use of resources.

use std::fs::{self, File};
use std::io;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Container runtimes may allow a billion; the kernel's table of files is sized by what we use.
const MAX_FILES: u64 = 1 << 20;

/// Takes as many files as we may have.
pub fn raise_file_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    if current.is_some_and(|current| current < MAX_FILES) {
        let current = Some(maximum.map_or(MAX_FILES, |maximum| maximum.min(MAX_FILES)));
        // `file_limit` reports what we got.
        let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
    }
}

pub fn file_limit() -> usize {
    getrlimit(Resource::Nofile).current.map_or(MAX_FILES, |limit| limit.min(MAX_FILES)) as usize
}

/// Makes the kernel's table hold `count` files now. With several threads each doubling waits for an RCU grace
/// period, tens of milliseconds that traffic should not spend.
pub fn grow_file_table(count: usize) {
    let highest = count.min(file_limit() - 1) as i32;
    if let Ok(file) = File::open("/") {
        let _ = rustix::io::fcntl_dupfd_cloexec(&file, highest);
    }
}

/// The bytes of pipe capacity that our user may hold in all its processes, by the lower of the kernel's two limits.
/// A limit is off if it is 0, and missing before Linux 4.5.
pub fn user_pipe_limit() -> Option<usize> {
    let pages = |name: &str| fs::read_to_string(format!("/proc/sys/fs/{name}")).ok()?.trim().parse::<usize>().ok();
    let limits = [pages("pipe-user-pages-soft"), pages("pipe-user-pages-hard")];
    let lowest = limits.into_iter().flatten().filter(|pages| *pages > 0).min()?;
    Some(lowest.saturating_mul(rustix::param::page_size()))
}

#[derive(Debug)]
pub struct Usage {
    pub cpu_seconds: f64,
    pub resident_bytes: f64,
    pub virtual_bytes: f64,
    pub open_files: f64,
}

pub fn usage() -> io::Result<Usage> {
    let stat = fs::read_to_string("/proc/self/stat")?;
    // The second field is the program's name, which may hold spaces; numbers below are those of proc(5).
    let fields: Vec<_> = stat.rsplit(')').next().unwrap_or_default().split_whitespace().collect();
    let field = |number: usize| fields.get(number - 3).and_then(|text| text.parse::<f64>().ok()).unwrap_or_default();
    let open_files = match fs::metadata("/proc/self/fd")?.len() {
        0 => fs::read_dir("/proc/self/fd")?.count() as u64,
        count => count, // since Linux 6.2
    };
    Ok(Usage {
        cpu_seconds: (field(14) + field(15)) / rustix::param::clock_ticks_per_second() as f64,
        resident_bytes: field(24) * rustix::param::page_size() as f64,
        virtual_bytes: field(23),
        open_files: open_files as f64,
    })
}
