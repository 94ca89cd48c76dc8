//! The kernel state that we want, as a value. It holds only addresses and numbers: no name reaches a rule.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::landing::{self, Landing};
use crate::listeners::{Batch, ProxyPort, RedirectTarget};
use crate::model::{Duty, Family, FrontendKey, Host, Marks, Protocol, RedirectMatch};

/// Where our NAT rules stand in relation to kube-proxy's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Rank {
    /// kube-proxy has no rules. Any that it writes later will come before ours.
    #[default]
    Usual,
    AfterRunningKubeProxy,
    /// kube-proxy has rules, and nobody is known to keep them current.
    BeforeStaleRules,
    /// We run beside kube-proxy, so our rules come first, and let pass all that is not ours. This never changes.
    Beside,
}

#[derive(Debug, Default)]
pub struct Wanted {
    pub host: Arc<Host>,
    pub redirects: BTreeMap<RedirectMatch, RedirectTarget>,
    /// The ports that redirects lead to, each with the number of those.
    pub proxy_ports: BTreeMap<ProxyPort, u32>,
    pub health_ports: BTreeSet<u16>,
    /// The rules for dials that bear a client's address are wanted. They cost something on every packet, so they come
    /// with the first Service that needs them. They then stay, for connections that outlive it.
    pub keep_source: bool,
    /// There has been a frontend other than a cluster IP, whose address an endpoint may have too.
    pub may_shadow_endpoints: bool,
    /// We judge pods' egress, so their traffic may pass a plugin's filter by way of a landing address. Once set, it
    /// stays.
    pub judges_egress: bool,
    /// A family keeps its landing address, also one that it has inherited and does not use, as connections depend on
    /// it.
    pub landings: BTreeMap<Family, Landing>,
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
    /// Beside kube-proxy this is set when the drain begins, and the rules then take nothing more from it.
    pub has_stopped: bool,
    /// We take UDP flows from kube-proxy. The rules for those cost something on every packet, so they come with the
    /// first. They then stay, for flows that outlive their fallback.
    pub takes_udp: bool,
}

/// What has been touched since the rules were last written, as it was then.
#[derive(Debug, Default)]
pub struct Delta {
    /// Each redirect has the port that it led to, if it was there.
    pub redirects: BTreeMap<RedirectMatch, Option<u16>>,
    /// Each proxy port has whether any redirect led to it.
    pub proxy_ports: BTreeMap<ProxyPort, bool>,
}

impl Wanted {
    pub fn apply(&mut self, batch: Batch, delta: &mut Delta) {
        for redirect in batch.remove {
            self.remove(redirect, delta);
        }
        for (redirect, target) in batch.set {
            self.remove(redirect, delta);
            self.insert(redirect, target, delta);
        }
        self.keep_source |= batch.keep_source || batch.takes_outsiders;
        self.judges_egress |= batch.judges_egress;
        self.takes_udp |= batch.takes_udp;
        self.has_stopped |= batch.gives_all_back;
        if let Some(marks) = batch.earlier_dial_marks {
            self.earlier_dial_marks = marks;
        }
        if let Some(host) = batch.host {
            self.host = host;
        }
        if let Some(ports) = batch.health_ports {
            self.health_ports = ports;
        }
    }

    fn remove(&mut self, redirect: RedirectMatch, delta: &mut Delta) {
        let old_port = self.redirects.remove(&redirect).map(|target| target.port);
        delta.redirects.entry(redirect).or_insert(old_port);
        let Some(old_port) = old_port else { return };
        let port = ProxyPort::of(&redirect, old_port);
        delta.proxy_ports.entry(port).or_insert(true);
        if let Some(count @ 2..) = self.proxy_ports.remove(&port) {
            self.proxy_ports.insert(port, count - 1);
        }
    }

    fn insert(&mut self, redirect: RedirectMatch, target: RedirectTarget, delta: &mut Delta) {
        self.redirects.insert(redirect, target);
        let port = ProxyPort::of(&redirect, target.port);
        delta.proxy_ports.entry(port).or_insert(self.proxy_ports.contains_key(&port));
        *self.proxy_ports.entry(port).or_default() += 1;
        // Routing rules slow down all of the node's traffic, and no client of this port may ever come to us.
        let is_watched = target.duty == Duty::OnFailure;
        self.keep_source |= redirect.outside && !is_watched;
        self.takes_udp |= redirect.protocol == Protocol::Udp && target.duty == Duty::Always;
        self.may_shadow_endpoints |= !target.is_cluster_ip;
    }

    /// Gives the family a landing address, if it needs one and has a cluster IP to take it from.
    pub fn choose_landing(&mut self, family: Family) {
        let is_needed = self.judges_egress && !landing::sources(&self.host, family).is_empty();
        if !is_needed || self.has_stopped || self.landings.contains_key(&family) {
            return;
        }
        let cluster_ips =
            self.redirects.iter().filter(|(redirect, target)| target.is_cluster_ip && redirect.family() == family);
        if let Some(address) =
            landing::choose_address(cluster_ips.map(|(redirect, _)| redirect.address.ip()), &self.host)
        {
            self.landings.insert(family, Landing { address, has_route: false });
        }
    }

    /// The family's landing address, which needs a guard whether or not it is in use.
    pub fn landing_address(&self, family: Family) -> Option<IpAddr> {
        self.landings.get(&family).map(|landing| landing.address)
    }

    /// The landing address to which pods' new connections go.
    pub fn landing_in_use(&self, family: Family) -> Option<IpAddr> {
        self.landings
            .get(&family)
            .filter(|landing| self.judges_egress && landing.has_route)
            .map(|landing| landing.address)
    }

    /// Whether packets to `ip` are delivered to this node.
    pub fn is_local(&self, ip: IpAddr) -> bool {
        self.host.owns(ip) || self.landing_address(Family::of(ip)) == Some(ip)
    }

    pub fn has_marked_dials(&self) -> bool {
        self.keep_source || self.may_shadow_endpoints || !self.meshes.is_empty()
    }

    /// Our own dial mark, and then those of predecessors.
    pub fn dial_marks(&self) -> impl Iterator<Item = u32> {
        [self.marks.dial()].into_iter().chain(self.earlier_dial_marks.iter().copied())
    }

    pub fn has_redirects(&self, family: Family) -> bool {
        let first = ProxyPort { family, protocol: Protocol::Tcp, port: 0 };
        self.proxy_ports.range(first..).next().is_some_and(|(port, _)| port.family == family)
    }

    pub fn port_of(&self, redirect: &RedirectMatch) -> Option<u16> {
        self.redirects.get(redirect).map(|target| target.port)
    }

    pub fn duty_of(&self, FrontendKey { protocol, address }: FrontendKey) -> Option<Duty> {
        self.redirects.get(&RedirectMatch { protocol, address, outside: false }).map(|target| target.duty)
    }

    /// The proxy ports of a family, with adjacent ones joined into ranges.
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
    /// A dual-stack node with one redirect of each kind, for the golden files.
    pub fn example() -> Self {
        use crate::model::Address;
        let address = |ip: &str, interface| {
            let ip: IpAddr = ip.parse().unwrap();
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
            let target =
                RedirectTarget { port, is_cluster_ip: address.contains("96"), refuses: false, duty: Duty::Sole };
            (RedirectMatch { protocol, address: address.parse().unwrap(), outside }, target)
        });
        let batch =
            Batch { set: set.into(), host: Some(host.into()), health_ports: Some([32000].into()), ..Batch::default() };
        let mut wanted = Self::default();
        wanted.apply(batch, &mut Delta::default());
        wanted
    }

    /// The same node with the landing address 10.96.0.0 in use.
    pub fn example_with_landing() -> Self {
        let landing = Landing { address: [10, 96, 0, 0].into(), has_route: true };
        Self { judges_egress: true, landings: [(Family::V4, landing)].into(), ..Self::example() }
    }
}
