//! The chains and rules of our table, as text for `nft -f`. They don't change when a Service does.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::elements::{FORMAT_CHAIN, MAPS, Map, PROXY_PORTS};
use crate::intercept::names::{BEFORE_HOST_PORTS, TABLE};
use crate::intercept::program::{is_plain_name, nft_set};
use crate::intercept::wanted::{Rank, Wanted};
use crate::model::{Address, Family, Host};
use crate::sys::netlink::nftables::{self, Hook};

/// Of the NAT chains at a hook, the first that translates a packet decides. kube-proxy's are at -100 in every mode.
const AFTER_KUBE_PROXY: i32 = -95;
const BEFORE_KUBE_PROXY: i32 = -105;
/// The first priority at which a packet has its conntrack entry.
const FIRST: i32 = -199;
/// Nobody can change a mark between this and routing. The highest of all belongs to conntrack.
const LAST: i32 = i32::MAX - 1;

/// What the kernel has beyond NAT and conntrack's status.
#[derive(Clone, Copy, Debug, Default)]
pub struct Features {
    pub connection_marks: bool,
    /// Connection marks, and the routing that goes with them.
    pub keep_source: bool,
    pub socket: bool,
    pub fib: bool,
}

#[derive(Clone, Copy, PartialEq)]
struct Base {
    kind: &'static str,
    hook: Hook,
    priority: i32,
}

#[derive(PartialEq)]
struct Chain {
    name: &'static str,
    base: Option<Base>,
    rules: Vec<String>,
}

impl Chain {
    fn regular(name: &'static str, rules: Vec<String>) -> Self {
        Self { name, base: None, rules }
    }

    fn base(name: &'static str, (kind, hook, priority): (&'static str, Hook, i32), rules: Vec<String>) -> Self {
        Self { name, base: Some(Base { kind, hook, priority }), rules }
    }

    fn is(&self, found: &nftables::Chain) -> bool {
        let place = self.base.map(|base| (base.hook, base.priority, base.kind == "nat"));
        self.name == found.name && place == found.base.map(|base| (base.hook, base.priority, base.is_nat))
    }
}

/// A table without its elements.
#[derive(PartialEq)]
pub struct Frame {
    family: Family,
    chains: Vec<Chain>,
}

impl Frame {
    pub fn new(family: Family, features: Features, wanted: &Wanted) -> Self {
        let mut chains = vec![Chain::regular(FORMAT_CHAIN, Vec::new())];
        chains.extend(nat_chains(family, features, wanted));
        chains.extend(host_port_chains(family, features, wanted).into_iter().flatten());
        chains.extend(guard_chains());
        if features.connection_marks && wanted.has_marked_dials() {
            chains.push(dial_chain(wanted));
        }
        if features.keep_source && wanted.keep_source {
            chains.extend(reply_chains(features, wanted));
        }
        if wanted.meshes.contains(&family) {
            chains.push(mesh_chain(family, features, wanted));
        }
        Self { family, chains }
    }

    pub fn rule_count(&self) -> usize {
        self.chains.iter().map(|chain| chain.rules.len()).sum()
    }

    /// Replaces the whole table, whether or not there is one.
    pub fn in_a_new_table(&self) -> String {
        format!("add table {0} {TABLE}\ndelete table {0} {TABLE}\n{1}", self.family.keyword(), self.text())
    }

    /// Replaces the rules of a table that has these chains, and leaves its elements. A chain can't move to another
    /// priority, so such a one is made anew. `None` if one has a name that can't be typed.
    pub fn in_place_of(&self, found: &[nftables::Chain]) -> Option<String> {
        let ip = self.family.keyword();
        let mut script = format!("flush table {ip} {TABLE}\n");
        for stale in found.iter().filter(|found| !self.chains.iter().any(|chain| chain.is(found))) {
            script += &is_plain_name(&stale.name).then(|| format!("delete chain {ip} {TABLE} {}\n", stale.name))?;
        }
        Some(script + &self.text())
    }

    fn text(&self) -> String {
        let mut text = format!("table {} {TABLE} {{\n", self.family.keyword());
        for Map { name, node_ports, .. } in MAPS {
            let address = if node_ports { "" } else { self.family.pick("ipv4_addr . ", "ipv6_addr . ") };
            text += &format!("\tmap {name} {{ type {address}inet_proto . inet_service : inet_service; }}\n");
        }
        text += &format!("\tset {PROXY_PORTS} {{ type inet_proto . inet_service; }}\n");
        for Chain { name, base, rules } in &self.chains {
            text += &format!("\tchain {name} {{\n");
            if let Some(Base { kind, hook, priority }) = base {
                text += &format!(
                    "\t\ttype {kind} hook {} priority {priority}; policy accept;\n",
                    hook.chain().to_lowercase()
                );
            }
            text.extend(rules.iter().map(|rule| format!("\t\t{rule}\n")));
            text += "\t}\n";
        }
        text + "}\n"
    }
}

/// Conditions of which any one shows that a packet belongs to a dial of ours. Other programs may change either mark.
fn dial_tests(features: Features, wanted: &Wanted) -> Vec<String> {
    let mut tests = vec![format!("meta mark {:#x}", wanted.marks.dial())];
    if features.connection_marks {
        tests.push(format!("ct mark {:#x}", wanted.marks.dial()));
    }
    tests
}

/// The rules that look a packet up in these maps, and do `action` with the port that they find.
fn lookups(family: Family, host: &Host, maps: impl Fn(&Map) -> bool, action: &str) -> Vec<String> {
    let ip = family.keyword();
    let node_port_nets = nft_set(host.node_port_nets.iter().filter(|net| family.holds(net)));
    let not_a_pod = match &host.pod_interface {
        Some(name) => Some(format!("iifname != \"{name}\" ")),
        None => {
            nft_set(host.pod_cidrs.iter().filter(|net| family.holds(net))).map(|nets| format!("{ip} saddr != {nets} "))
        }
    };
    let rule = |map: &Map| {
        let client = not_a_pod.as_deref().filter(|_| map.outside).unwrap_or_default();
        let (place, key) = match map.node_ports {
            true => (format!("{ip} daddr {} ", node_port_nets.as_ref()?), String::new()),
            false => (String::new(), format!("{ip} daddr . ")),
        };
        Some(format!(
            "{client}{place}meta l4proto {{ tcp, udp }} {action} : {key}meta l4proto . th dport map @{}",
            map.name
        ))
    };
    MAPS.iter().filter(|map| maps(map)).filter_map(rule).collect()
}

/// A connection lives only as long as the address that it is translated to, so that must be one that stays. A node
/// port keeps the address that its client dialled. Any other frontend goes to the interface's address if it has only
/// one, and else to the node's own: REDIRECT would take the first or the newest, which may be a floating one.
fn nat_chains(family: Family, features: Features, wanted: &Wanted) -> [Chain; 4] {
    let (ip, host) = (family.keyword(), &*wanted.host);
    let exact_addresses = |action: &str| lookups(family, host, |map| !map.node_ports, action);
    let to_node_address = match host.stable_ip(family) {
        Some(IpAddr::V4(stable_ip)) => exact_addresses(&format!("dnat to {stable_ip}")),
        Some(IpAddr::V6(stable_ip)) => exact_addresses(&format!("dnat to [{stable_ip}]")),
        None => exact_addresses("redirect to"),
    };
    let stand_down = match features.fib {
        _ if !wanted.has_stopped => None,
        true => Some("fib daddr type local return".to_owned()),
        false => nft_set(host.local_nets(family)).map(|nets| format!("{ip} daddr {nets} return")),
    };

    let mut prerouting = Vec::from_iter(stand_down.clone());
    prerouting.push(format!("{ip} daddr {} return", family.loopback_net()));
    prerouting.extend(jumps_by_interface(family, host));
    prerouting.extend(lookups(family, host, |map| map.node_ports, "dnat to"));

    let mut output = Vec::from_iter(stand_down);
    output.extend(dial_tests(features, wanted).into_iter().map(|test| format!("{test} return")));
    output.extend(lookups(family, host, |map| !map.outside, "redirect to"));

    let priority = if wanted.rank == Rank::BeforeStaleRules { BEFORE_KUBE_PROXY } else { AFTER_KUBE_PROXY };
    [
        Chain::regular("to-interface-address", exact_addresses("redirect to")),
        Chain::regular("to-node-address", to_node_address),
        Chain::base("prerouting", ("nat", Hook::Prerouting, priority), prerouting),
        Chain::base("output", ("nat", Hook::Output, priority), output),
    ]
}

fn jumps_by_interface(family: Family, host: &Host) -> Vec<String> {
    let interfaces = nft_set(host.sole_addresses(family).map(|address| address.interface));
    let to_interface = interfaces.map(|interfaces| format!("iif {interfaces} jump to-interface-address"));
    to_interface.into_iter().chain(["jump to-node-address".into()]).collect()
}

/// Takes the external addresses that the node has itself before a host port can. See `host_ports`. That is ahead of
/// kube-proxy too, so these chains go when it comes or we stop.
fn host_port_chains(family: Family, features: Features, wanted: &Wanted) -> Option<[Chain; 2]> {
    if !wanted.has_host_ports || wanted.rank != Rank::Usual || wanted.has_stopped {
        return None;
    }
    let host = &*wanted.host;
    let own = host.addresses.iter().filter(|address| address.routable && Family::of(address.ip) == family);
    let own: BTreeSet<_> = own.map(|address| address.ip).collect();
    let only_own = format!("{} daddr != {} return", family.keyword(), nft_set(own)?);
    let prerouting = [only_own.clone()].into_iter().chain(jumps_by_interface(family, host)).collect();
    let mut output = vec![only_own];
    output.extend(dial_tests(features, wanted).into_iter().map(|test| format!("{test} return")));
    output.extend(lookups(family, host, |map| !map.outside && !map.node_ports, "redirect to"));
    let [prerouting_name, output_name] = BEFORE_HOST_PORTS;
    Some([
        Chain::base(prerouting_name, ("nat", Hook::Prerouting, BEFORE_KUBE_PROXY), prerouting),
        Chain::base(output_name, ("nat", Hook::Output, BEFORE_KUBE_PROXY), output),
    ])
}

/// Keeps proxy ports from being a second way in.
fn guard_chains() -> [Chain; 2] {
    let to_proxy_port = ["ct status dnat accept", "ct direction reply accept", "drop"].map(String::from);
    let input = vec![format!("meta l4proto . th dport @{PROXY_PORTS} goto to-proxy-port")];
    [Chain::regular("to-proxy-port", to_proxy_port.into()), Chain::base("input", ("filter", Hook::Input, -140), input)]
}

/// Copies a dial's mark to its conntrack entry, before another program can change it.
fn dial_chain(wanted: &Wanted) -> Chain {
    // A tunnel's outer packet inherits the mark. If its entry got it, all that comes through would look like a reply.
    let rule = |mark| {
        let dial = wanted.marks.dial();
        format!("meta mark {mark:#x} meta l4proto {{ tcp, udp }} ct direction original ct mark set {dial:#x}")
    };
    Chain::base("dials", ("filter", Hook::Output, FIRST), wanted.dial_marks().map(rule).collect())
}

/// Marks the replies to dials that bear a client's address, for the routing rules of `keep_source`.
fn reply_chains(features: Features, wanted: &Wanted) -> [Chain; 2] {
    let marks = wanted.marks;
    let set_on_replies = |mark: u32| {
        wanted.dial_marks().map(move |dial| format!("ct mark {dial:#x} ct direction reply meta mark set {mark:#x}"))
    };
    // No packet but these may get to the routing rule with our mark.
    let mut incoming = vec![format!("meta mark {:#x} meta mark set 0", marks.reply())];
    if features.socket {
        // Another program has added its bits to our entry, or the entry is its own. The socket tells which.
        incoming.extend(wanted.dial_marks().map(|dial| {
            let is_ours = format!("ct mark & {dial:#x} == {dial:#x} ct mark != {dial:#x}");
            format!("{is_ours} ct direction reply socket transparent 1 meta mark set {:#x}", marks.reply())
        }));
    }
    incoming.extend(set_on_replies(marks.reply()));
    [
        Chain::base("replies", ("filter", Hook::Prerouting, LAST), incoming),
        Chain::base("local-replies", ("route", Hook::Output, LAST), set_on_replies(marks.local_reply()).collect()),
    ]
}

/// Translates a dial's source to itself, after which no later chain of source NAT sees it. See `mesh`.
fn mesh_chain(family: Family, features: Features, wanted: &Wanted) -> Chain {
    let rule = |test| format!("meta l4proto tcp {test} snat to {} saddr", family.keyword());
    Chain::base(
        "before-mesh",
        ("nat", Hook::Postrouting, FIRST),
        dial_tests(features, wanted).into_iter().map(rule).collect(),
    )
}

/// A table with every kind of rule that we may come to need, given these features.
pub fn trial(family: Family, features: Features) -> String {
    let ip = family.loopback();
    let other: IpAddr = family.pick([192, 0, 2, 1].into(), [0x2001, 0xdb8, 0, 0, 0, 0, 0, 1].into());
    let address = |ip: IpAddr, interface| Address { ip, subnet: ip.into(), interface, routable: true };
    let host = Host {
        addresses: vec![address(ip, 1), address(other, 2)],
        node_port_nets: vec![family.loopback_net(), other.into()],
        pod_cidrs: vec![other.into()],
        ..Host::default()
    };
    let wanted = Wanted {
        host: host.into(),
        keep_source: true,
        meshes: [family].into(),
        has_stopped: true,
        ..Wanted::default()
    };
    Frame::new(family, features, &wanted).in_a_new_table()
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALL: Features = Features { connection_marks: true, keep_source: true, socket: true, fib: true };

    #[test]
    fn full_kernel() {
        let wanted = Wanted {
            meshes: [Family::V4].into(),
            earlier_dial_marks: [0x10].into(),
            has_host_ports: true,
            ..Wanted::example()
        };
        insta::assert_snapshot!(Frame::new(Family::V4, ALL, &wanted).text());
    }

    #[test]
    fn bare_kernel_after_a_stop() {
        let wanted = Wanted { has_stopped: true, ..Wanted::example() };
        insta::assert_snapshot!(Frame::new(Family::V6, Features::default(), &wanted).text());
    }
}
