//! The errors of all Service ports together. These series exist from the start, so they show what a port's own can't:
//! the errors of a Service that has not been scraped yet, or that is past the bound in [`super::zeros`].

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::counter::Counter;
use crate::model::Protocol;

/// By protocol and counter. A sum of the ports' counters would fall when a Service goes, which reads as a reset.
static TOTALS: [[AtomicU64; Counter::ALL.len()]; 2] = [const { [const { AtomicU64::new(0) }; Counter::ALL.len()] }; 2];

fn total(counter: Counter, protocol: Protocol) -> &'static AtomicU64 {
    &TOTALS[protocol as usize][counter as usize]
}

/// Does nothing unless the counter is one of errors, so healthy traffic writes nothing that all workers share.
pub fn add(counter: Counter, protocol: Protocol, amount: u64) {
    if counter.reason(protocol).is_some() && amount > 0 {
        total(counter, protocol).fetch_add(amount, Relaxed);
    }
}

pub fn get(counter: Counter, protocol: Protocol) -> u64 {
    total(counter, protocol).load(Relaxed)
}
