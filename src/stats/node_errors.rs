//! The errors of all Service ports together. These series exist from the start, so they show what a port's own can't:
//! the errors of a Service that has not been scraped yet, or that is past the bound in [`super::zeros`].

use std::fmt::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::counter::Counter;
use crate::model::Protocol;

const NAME: &str = "kube_splice_node_errors_total";
const HELP: &str = "Dial errors, refused connections and dropped datagrams of all Services.";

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

pub fn render(text: &mut String) {
    let _ = writeln!(text, "# HELP {NAME} {HELP}\n# TYPE {NAME} counter");
    for (kind, counters, protocol) in [
        ("dial", Counter::DIAL_ERRORS, Protocol::Tcp),
        ("dial", Counter::DIAL_ERRORS, Protocol::Udp),
        ("refusal", Counter::TURNED_AWAY, Protocol::Tcp),
        ("drop", Counter::TURNED_AWAY, Protocol::Udp),
    ] {
        for counter in counters {
            if let Some(reason) = counter.reason(protocol) {
                let value = total(counter, protocol).load(Relaxed);
                let _ = writeln!(text, r#"{NAME}{{kind="{kind}",protocol="{protocol}",reason="{reason}"}} {value}"#);
            }
        }
    }
}
