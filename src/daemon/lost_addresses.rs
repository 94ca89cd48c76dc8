//! Tells when an address has left the node for good. Connections that are bound to it can then only hang.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use crate::model::Host;

/// A network manager that applies its settings takes an address away and puts it back, and connections survive that.
const GRACE: Duration = Duration::from_millis(1500);

#[derive(Default)]
pub struct LostAddresses {
    missing_since: BTreeMap<IpAddr, Instant>,
}

impl LostAddresses {
    pub fn note_change(&mut self, old: &Host, new: &Host, now: Instant) {
        self.missing_since.retain(|ip, _| !new.owns(*ip));
        self.missing_since.extend(old.addresses.iter().filter(|old| !new.owns(old.ip)).map(|old| (old.ip, now)));
    }

    /// Each is returned once.
    pub fn take_due(&mut self, now: Instant) -> Vec<IpAddr> {
        self.missing_since.extract_if(.., |_, since| now >= *since + GRACE).map(|(ip, _)| ip).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Address;

    #[test]
    fn an_address_that_comes_back_in_time_is_not_lost() {
        let ip: IpAddr = "192.0.2.21".parse().unwrap();
        let with = Host {
            addresses: vec![Address { ip, subnet: ip.into(), interface: 2, routable: true }],
            ..Host::default()
        };
        let (without, start) = (Host::default(), Instant::now());
        let mut lost = LostAddresses::default();
        lost.note_change(&with, &without, start);
        assert!(lost.take_due(start + GRACE / 2).is_empty());
        lost.note_change(&without, &with, start + GRACE / 2);
        assert!(lost.take_due(start + GRACE).is_empty());
        lost.note_change(&with, &without, start + GRACE);
        assert_eq!(lost.take_due(start + 2 * GRACE), [ip]);
        assert!(lost.take_due(start + 3 * GRACE).is_empty());
    }
}
