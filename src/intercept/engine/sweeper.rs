//! Decides when the conntrack table is swept for entries that contradict the rules.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::intercept::modes::InterceptModes;
use crate::intercept::stale_flows::{self, Debts};
use crate::intercept::wanted::{Delta, ProxyPort, Wanted};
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
    pub fn note(&mut self, wanted: &Wanted, modes: &InterceptModes, delta: &Delta, old_host: &Host) {
        let mut is_needed = old_host.addresses.iter().any(|old| old.routable && !wanted.host.owns(old.ip))
            || old_host.node_port_nets != wanted.host.node_port_nets;
        for (redirect, old) in delta.redirects.iter().filter(|(redirect, _)| modes.uses_nat(redirect.family())) {
            if redirect.protocol == Protocol::Udp && wanted.port_of(redirect) != *old {
                self.debts.redirects.insert((redirect.protocol, redirect.address));
                is_needed = true;
            }
        }
        for port in delta.proxy_ports.keys().filter(|port| modes.uses_nat(port.family)) {
            if !wanted.proxy_ports.contains_key(port) {
                self.debts.retired_ports.insert(*port);
                is_needed = true;
            }
        }
        if is_needed && modes.all().any(|mode| mode.uses_nat()) {
            self.schedule();
        }
    }

    /// Returns the ports that entries still lead to. `behind` are the families whose rules are not the wanted ones.
    pub fn sweep(&mut self, wanted: &Wanted, modes: &InterceptModes, behind: &[Family]) -> BTreeSet<ProxyPort> {
        let started = Instant::now();
        let pinned = stale_flows::sweep(wanted, &self.debts, modes, behind);
        self.debts.redirects.retain(|(_, address)| behind.contains(&Family::of(address.ip())));
        self.debts.retired_ports.retain(|port| pinned.contains(port) && !wanted.proxy_ports.contains_key(port));
        self.due = (!self.debts.retired_ports.is_empty()).then(|| started + PINNED_SWEEP);
        // A sweep walks the whole table, so under a storm of changes it gets a tenth of the time.
        self.not_before = Instant::now() + (started.elapsed() * 10).min(Duration::from_secs(2));
        pinned
    }
}
