//! The kernel state that we want, as a value. It holds only addresses and numbers: no name reaches a rule.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::model::{Capture, Family, Host, Protocol};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// The listener's.
    pub port: u16,
    pub is_cluster_ip: bool,
    /// Set only for the `direct` way, where the route has to do the refusing.
    pub refuses: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ProxyPort {
    pub family: Family,
    pub protocol: Protocol,
    pub port: u16,
}

impl ProxyPort {
    pub fn of(capture: &Capture, port: u16) -> Self {
        Self { family: capture.family(), protocol: capture.protocol, port }
    }
}

/// Removals come first, so a capture can move between Services in one batch.
#[derive(Debug, Default)]
pub struct Batch {
    pub sequence: u64,
    pub remove: Vec<Capture>,
    pub set: Vec<(Capture, Target)>,
    pub host: Option<Arc<Host>>,
    pub health_ports: Option<BTreeSet<u16>>,
    /// Replies to pods' addresses must come back to us from the start.
    pub keep_source: bool,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.remove.is_empty() && self.set.is_empty() && self.host.is_none() && self.health_ports.is_none()
    }
}

#[derive(Debug, Default)]
pub struct Wanted {
    pub host: Arc<Host>,
    pub captures: BTreeMap<Capture, Target>,
    /// With the number of captures that lead to each.
    pub proxy_ports: BTreeMap<ProxyPort, u32>,
    pub health_ports: BTreeSet<u16>,
    /// These rules cost something on every packet, so they come with the first Service that needs them. They then
    /// stay, for connections that outlive it.
    pub keep_source: bool,
}

/// The earlier value of everything that was touched.
#[derive(Debug, Default)]
pub struct Delta {
    pub captures: BTreeMap<Capture, Option<u16>>,
    pub proxy_ports: BTreeMap<ProxyPort, bool>,
}

impl Wanted {
    pub fn apply(&mut self, batch: Batch, delta: &mut Delta) {
        let removals = batch.remove.into_iter().map(|capture| (capture, None));
        for (capture, target) in removals.chain(batch.set.into_iter().map(|(capture, target)| (capture, Some(target))))
        {
            let old = match target {
                Some(target) => self.captures.insert(capture, target),
                None => self.captures.remove(&capture),
            };
            delta.captures.entry(capture).or_insert(old.map(|old| old.port));
            for (target, change) in [(target, 1), (old, -1)] {
                let Some(port) = target.map(|target| ProxyPort::of(&capture, target.port)) else { continue };
                let count = self.proxy_ports.entry(port).or_default();
                delta.proxy_ports.entry(port).or_insert(*count > 0);
                *count = count.saturating_add_signed(change);
                if *count == 0 {
                    self.proxy_ports.remove(&port);
                }
            }
            self.keep_source |= capture.outside;
        }
        self.keep_source |= batch.keep_source;
        self.host = batch.host.unwrap_or_else(|| self.host.clone());
        self.health_ports = batch.health_ports.unwrap_or_else(|| std::mem::take(&mut self.health_ports));
    }

    pub fn port_of(&self, capture: &Capture) -> Option<u16> {
        self.captures.get(capture).map(|target| target.port)
    }

    /// The proxy ports of a family, with neighbours joined.
    pub fn proxy_port_ranges(&self, family: Family) -> Vec<(Protocol, RangeInclusive<u16>)> {
        let mut ranges: Vec<(Protocol, RangeInclusive<u16>)> = Vec::new();
        for next in self.proxy_ports.keys().filter(|port| port.family == family) {
            match ranges.last_mut() {
                Some((protocol, range)) if *protocol == next.protocol && *range.end() == next.port - 1 => {
                    *range = *range.start()..=next.port;
                }
                _ => ranges.push((next.protocol, next.port..=next.port)),
            }
        }
        ranges
    }
}

#[cfg(test)]
impl Wanted {
    /// A dual-stack node with one capture of each kind, for the golden files.
    pub fn example() -> Self {
        use crate::model::Address;
        let address = |ip: &str, interface| Address { ip: ip.parse().unwrap(), interface, routable: true };
        let nets = |nets: &[&str]| nets.iter().map(|net| net.parse().unwrap()).collect();
        let host = Host {
            addresses: vec![address("10.244.1.1", 3), address("192.0.2.1", 2), address("fd00::1", 2)],
            node_ips: vec!["192.0.2.1".parse().unwrap()],
            node_port_nets: nets(&["127.0.0.0/8", "192.0.2.1/32", "fd00::1/128"]),
            pod_cidrs: nets(&["10.244.0.0/16"]),
            ..Host::default()
        };
        let set = [
            (Protocol::Tcp, "10.96.0.10:80", false, 61000),
            (Protocol::Udp, "10.96.0.10:53", false, 61000),
            (Protocol::Tcp, "0.0.0.0:30080", false, 61000),
            (Protocol::Tcp, "0.0.0.0:30080", true, 61001),
            (Protocol::Tcp, "198.51.100.7:80", false, 61005),
            (Protocol::Tcp, "198.51.100.7:80", true, 61001),
            (Protocol::Tcp, "[fd96::a]:80", false, 61000),
        ]
        .map(|(protocol, address, outside, port)| {
            let target = Target { port, is_cluster_ip: address.contains("96"), refuses: false };
            (Capture { protocol, address: address.parse().unwrap(), outside }, target)
        });
        let batch =
            Batch { set: set.into(), host: Some(host.into()), health_ports: Some([32000].into()), ..Batch::default() };
        let mut wanted = Self::default();
        wanted.apply(batch, &mut Delta::default());
        wanted
    }
}
