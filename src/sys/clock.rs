//! The monotonic clock as a plain number, which means the same in every process of the node.

/// Returns the time in milliseconds. It counts from 1, as do the times that other releases hand over.
pub fn now_millis() -> u64 {
    now_micros() / 1000 + 1
}

pub fn now_micros() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000
}
