//! The kernel state that we want, as a value. It holds only addresses and numbers: no name reaches a rule.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::model::{Family, Host, Marks, Protocol, RedirectMatch};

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
    pub fn of(redirect: &RedirectMatch, port: u16) -> Self {
        Self { family: redirect.family(), protocol: redirect.protocol, port }
    }
}

/// Removals come first, so a capture can move between Services in one batch.
#[derive(Debug, Default)]
pub struct Batch {
    pub sequence: u64,
    pub remove: Vec<RedirectMatch>,
    pub set: Vec<(RedirectMatch, Target)>,
    pub host: Option<Arc<Host>>,
    pub health_ports: Option<BTreeSet<u16>>,
    /// Replies to pods' addresses must come back to us from the start.
    pub keep_source: bool,
    /// Those of a predecessor's marks that are still in use.
    pub earlier_dial_marks: Option<BTreeSet<u32>>,
    /// It holds the listeners' captures for the ways that were last reported.
    pub follows_new_modes: bool,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        let has_redirects = !self.remove.is_empty() || !self.set.is_empty();
        let has_settings = self.host.is_some() || self.health_ports.is_some() || self.earlier_dial_marks.is_some();
        !has_redirects && !has_settings && !self.follows_new_modes
    }
}

/// Where our NAT rules stand in relation to kube-proxy's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Rank {
    /// kube-proxy has no rules. Any that it writes later will come before ours.
    #[default]
    Usual,
    AfterRunningKubeProxy,
    /// Its rules are there and nobody is known to keep them current.
    BeforeStaleRules,
}

#[derive(Debug, Default)]
pub struct Wanted {
    pub host: Arc<Host>,
    pub redirects: BTreeMap<RedirectMatch, Target>,
    /// With the number of captures that lead to each.
    pub proxy_ports: BTreeMap<ProxyPort, u32>,
    pub health_ports: BTreeSet<u16>,
    /// These rules cost something on every packet, so they come with the first Service that needs them. They then
    /// stay, for connections that outlive it.
    pub keep_source: bool,
    /// There has been a frontend other than a cluster IP, whose address an endpoint may have too.
    pub may_shadow_endpoints: bool,
    pub marks: Marks,
    /// A predecessor's marks, where they differ from ours, while sockets or conntrack entries may bear them.
    pub earlier_dial_marks: BTreeSet<u32>,
    /// The families in which a mesh would take our dials for probes, and our rules can prevent it.
    pub meshes: BTreeSet<Family>,
    pub rank: Rank,
    /// The portmap plugin has rules here.
    pub has_host_ports: bool,
    /// The proxy has stopped, so the rules leave alone what is addressed to the node itself. kube-proxy's IPVS mode
    /// makes every frontend such an address, and its userspace mode puts its rules for node ports after ours.
    pub has_stopped: bool,
}

/// The earlier value of everything that was touched.
#[derive(Debug, Default)]
pub struct Delta {
    pub redirects: BTreeMap<RedirectMatch, Option<u16>>,
    pub proxy_ports: BTreeMap<ProxyPort, bool>,
}

impl Wanted {
    pub fn apply(&mut self, batch: Batch, delta: &mut Delta) {
        let removals = batch.remove.into_iter().map(|redirect| (redirect, None));
        for (redirect, target) in
            removals.chain(batch.set.into_iter().map(|(redirect, target)| (redirect, Some(target))))
        {
            let old = match target {
                Some(target) => self.redirects.insert(redirect, target),
                None => self.redirects.remove(&redirect),
            };
            delta.redirects.entry(redirect).or_insert(old.map(|old| old.port));
            for (target, change) in [(target, 1), (old, -1)] {
                let Some(port) = target.map(|target| ProxyPort::of(&redirect, target.port)) else { continue };
                let count = self.proxy_ports.entry(port).or_default();
                delta.proxy_ports.entry(port).or_insert(*count > 0);
                *count = count.saturating_add_signed(change);
                if *count == 0 {
                    self.proxy_ports.remove(&port);
                }
            }
            self.keep_source |= redirect.outside;
            self.may_shadow_endpoints |= target.is_some_and(|target| !target.is_cluster_ip);
        }
        self.keep_source |= batch.keep_source;
        if let Some(marks) = batch.earlier_dial_marks {
            self.earlier_dial_marks = marks;
        }
        self.host = batch.host.unwrap_or_else(|| self.host.clone());
        self.health_ports = batch.health_ports.unwrap_or_else(|| std::mem::take(&mut self.health_ports));
    }

    pub fn has_marked_dials(&self) -> bool {
        self.keep_source || self.may_shadow_endpoints || !self.meshes.is_empty()
    }

    /// Ours, and then the earlier ones.
    pub fn dial_marks(&self) -> impl Iterator<Item = u32> {
        [self.marks.dial()].into_iter().chain(self.earlier_dial_marks.iter().copied())
    }

    pub fn has_redirects(&self, family: Family) -> bool {
        self.proxy_ports.keys().any(|port| port.family == family)
    }

    pub fn port_of(&self, redirect: &RedirectMatch) -> Option<u16> {
        self.redirects.get(redirect).map(|target| target.port)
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
        let address = |ip: &str, interface| {
            let ip: std::net::IpAddr = ip.parse().unwrap();
            Address { ip, subnet: ip.into(), interface, routable: true }
        };
        let nets = |nets: &[&str]| nets.iter().map(|net| net.parse().unwrap()).collect();
        let host = Host {
            addresses: vec![
                address("10.244.1.1", 3),
                address("192.0.2.9", 2),
                address("192.0.2.1", 2),
                address("fd00::1", 2),
            ],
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
            (RedirectMatch { protocol, address: address.parse().unwrap(), outside }, target)
        });
        let batch =
            Batch { set: set.into(), host: Some(host.into()), health_ports: Some([32000].into()), ..Batch::default() };
        let mut wanted = Self::default();
        wanted.apply(batch, &mut Delta::default());
        wanted
    }
}
