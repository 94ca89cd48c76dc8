//! Decides when the conntrack table is swept for entries that contradict the rules.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::intercept::stale_flows::{self, Debts};
use crate::intercept::wanted::{Delta, ProxyPort, Wanted};
use crate::intercept::ways::Ways;
use crate::model::{Family, Host, Protocol};

/// How often to look again at entries that pin a port and can't be deleted.
const PINNED_SWEEP: Duration = Duration::from_secs(30);

pub struct Sweeper {
    debts: Debts,
    due: Option<Instant>,
    not_before: Instant,
}

impl Sweeper {
    pub fn new() -> Self {
        Self { debts: Debts::default(), due: None, not_before: Instant::now() }
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn schedule(&mut self) {
        self.due = Some(self.not_before);
    }

    pub fn retire(&mut self, ports: impl Iterator<Item = ProxyPort>) {
        self.debts.retired_ports.extend(ports);
    }

    /// Schedules a sweep if these changes can have made an entry stale.
    pub fn note(&mut self, wanted: &Wanted, ways: &Ways, delta: &Delta, old_host: &Host) {
        let mut is_needed = old_host.addresses.iter().any(|old| old.routable && !wanted.host.owns(old.ip))
            || old_host.node_port_nets != wanted.host.node_port_nets;
        for (capture, old) in delta.captures.iter().filter(|(capture, _)| ways.redirects(capture.family())) {
            if capture.protocol == Protocol::Udp && wanted.port_of(capture) != *old {
                self.debts.captures.insert((capture.protocol, capture.address));
                is_needed = true;
            }
        }
        for port in delta.proxy_ports.keys().filter(|port| ways.redirects(port.family)) {
            if !wanted.proxy_ports.contains_key(port) {
                self.debts.retired_ports.insert(*port);
                is_needed = true;
            }
        }
        if is_needed && ways.all().any(|way| way.redirects()) {
            self.schedule();
        }
    }

    /// Returns the ports that entries still lead to. `behind` are the families whose rules are not the wanted ones.
    pub fn sweep(&mut self, wanted: &Wanted, ways: &Ways, behind: &[Family]) -> BTreeSet<ProxyPort> {
        let started = Instant::now();
        let pinned = stale_flows::sweep(wanted, &self.debts, ways, behind);
        self.debts.captures.retain(|(_, address)| behind.contains(&Family::of(address.ip())));
        self.debts.retired_ports.retain(|port| pinned.contains(port) && !wanted.proxy_ports.contains_key(port));
        self.due = (!self.debts.retired_ports.is_empty()).then(|| started + PINNED_SWEEP);
        // A sweep walks the whole table, so under a storm of changes it gets a tenth of the time.
        self.not_before = Instant::now() + (started.elapsed() * 10).min(Duration::from_secs(2));
        pinned
    }
}
