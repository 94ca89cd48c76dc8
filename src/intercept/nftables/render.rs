//! Our tables as text for `nft -f`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::net::{IpAddr, SocketAddr};

use super::TABLE;
use crate::intercept::{Delta, Wanted};
use crate::model::mark::{DELIVER, DIAL};
use crate::model::{Address, Family, Host};

/// An empty chain whose name is the version of this layout.
pub const FORMAT_CHAIN: &str = "format-1";
pub const PROXY_PORTS: &str = "proxy-ports";
/// Just ahead of the usual -100, so that we win over rules that kube-proxy has left.
const NAT_PRIORITY: i32 = -105;

pub struct Map {
    pub name: &'static str,
    pub outside: bool,
    node_ports: bool,
}

/// In the order of lookup: an exact address beats a node port.
pub const MAPS: [Map; 4] = [
    Map { name: "outside-services", outside: true, node_ports: false },
    Map { name: "services", outside: false, node_ports: false },
    Map { name: "outside-node-ports", outside: true, node_ports: true },
    Map { name: "node-ports", outside: false, node_ports: true },
];

struct Chain {
    name: &'static str,
    hook: Option<String>,
    rules: Vec<String>,
}

/// A table without its elements. It changes only with the node's addresses and the health-check ports.
#[derive(PartialEq)]
pub struct Frame {
    text: String,
    rule_count: usize,
}

fn keyword(family: Family) -> &'static str {
    family.pick("ip", "ip6")
}

fn list<T: Display>(items: impl IntoIterator<Item = T>) -> Option<String> {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    (!items.is_empty()).then(|| format!("{{ {} }}", items.join(", ")))
}

impl Frame {
    pub fn new(family: Family, wanted: &Wanted, keep_source: bool) -> Self {
        let mut chains = nat_chains(family, &wanted.host);
        chains.extend(input_chains(&wanted.health_ports));
        chains.extend(keep_source.then(keep_source_chains).into_iter().flatten());

        let mut text = format!("table {} {TABLE} {{\n", keyword(family));
        for Map { name, node_ports, .. } in MAPS {
            let address = if node_ports { "" } else { family.pick("ipv4_addr . ", "ipv6_addr . ") };
            text += &format!("\tmap {name} {{ type {address}inet_proto . inet_service : inet_service; }}\n");
        }
        text += &format!("\tset {PROXY_PORTS} {{ type inet_proto . inet_service; }}\n\tchain {FORMAT_CHAIN} {{ }}\n");
        for Chain { name, hook, rules } in &chains {
            let lines: String = hook.iter().chain(rules).map(|line| format!("\t\t{line}\n")).collect();
            text += &format!("\tchain {name} {{\n{lines}\t}}\n");
        }
        Self { text: text + "}\n", rule_count: chains.iter().map(|chain| chain.rules.len()).sum() }
    }

    pub fn rule_count(&self) -> usize {
        self.rule_count
    }
}

impl Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

fn hook(kind: &str, hook: &str, priority: i32) -> Option<String> {
    Some(format!("type {kind} hook {hook} priority {priority}; policy accept;"))
}

fn nat_chains(family: Family, host: &Host) -> Vec<Chain> {
    let ip = keyword(family);
    let node_port_nets = list(host.node_port_nets.iter().filter(|net| family.holds(net)));
    let not_a_pod = match &host.pod_interface {
        Some(name) => Some(format!("iifname != \"{name}\" ")),
        None => {
            list(host.pod_cidrs.iter().filter(|net| family.holds(net))).map(|nets| format!("{ip} saddr != {nets} "))
        }
    };
    let lookups = |action: &str, may_be_outside: bool| {
        let rule = |map: &Map| {
            let client = not_a_pod.as_deref().filter(|_| map.outside).unwrap_or_default();
            let (place, key) = match map.node_ports {
                true => (format!("{ip} daddr {} ", node_port_nets.as_ref()?), String::new()),
                false => (String::new(), format!("{ip} daddr . ")),
            };
            let name = map.name;
            Some(format!(
                "{client}{place}meta l4proto {{ tcp, udp }} {action} : {key}meta l4proto . th dport map @{name}"
            ))
        };
        MAPS.iter().filter(|map| may_be_outside || !map.outside).filter_map(rule).collect::<Vec<_>>()
    };

    // REDIRECT takes the address of the incoming interface and drops the packet if there is none, as on routed veths.
    let addressed = host.addresses.iter().filter(|address| address.routable && Family::of(address.ip) == family);
    let addressed = list(addressed.map(|address| address.interface).collect::<BTreeSet<_>>());
    let mut prerouting = vec![format!("{ip} daddr {} return", family.loopback_net())];
    if family == Family::V6 && addressed.is_some() {
        // Here it takes the interface's newest address, which may be a floating or a temporary one.
        prerouting.push("goto to-node-address".into());
    } else {
        prerouting.extend(addressed.map(|interfaces| format!("iif != {interfaces} goto to-node-address")));
        prerouting.extend(lookups("redirect to", true));
    }
    let to_node_address = host.anchor(family).map(|anchor| match anchor {
        IpAddr::V4(anchor) => lookups(&format!("dnat to {anchor}"), true),
        IpAddr::V6(anchor) => lookups(&format!("dnat to [{anchor}]"), true),
    });
    let mut output = vec![format!("meta mark & {DIAL:#x} != 0 return")];
    output.extend(lookups("redirect to", false));
    vec![
        Chain { name: "to-node-address", hook: None, rules: to_node_address.unwrap_or_default() },
        Chain { name: "prerouting", hook: hook("nat", "prerouting", NAT_PRIORITY), rules: prerouting },
        Chain { name: "output", hook: hook("nat", "output", NAT_PRIORITY), rules: output },
    ]
}

/// Keeps proxy ports from being a second way in, and marks what the host's firewall is to accept.
fn input_chains(health_ports: &BTreeSet<u16>) -> [Chain; 2] {
    let mark = format!("meta mark set meta mark | {DELIVER:#x}");
    let to_proxy_port =
        vec![format!("ct status dnat {mark} accept"), "ct direction reply accept".into(), "drop".into()];
    let mut input = vec![format!("meta l4proto . th dport @{PROXY_PORTS} goto to-proxy-port")];
    input.extend(list(health_ports).map(|ports| format!("tcp dport {ports} {mark}")));
    [
        Chain { name: "to-proxy-port", hook: None, rules: to_proxy_port },
        Chain { name: "input", hook: hook("filter", "input", -140), rules: input },
    ]
}

/// Marks the replies to dials that bear a client's address, for the routing rules of `keep_source`.
fn keep_source_chains() -> [Chain; 2] {
    let reply = |bits: u32| format!("ct mark & {DIAL:#x} != 0 ct direction reply meta mark set meta mark | {bits:#x}");
    // A tunnel's outer packet inherits the mark. If its entry got it, all that comes through would look like a reply.
    let dial = format!(
        "meta mark & {DIAL:#x} != 0 meta l4proto {{ tcp, udp }} ct direction original ct mark set ct mark | {DIAL:#x}"
    );
    [
        Chain { name: "replies", hook: hook("filter", "prerouting", -140), rules: vec![reply(DELIVER)] },
        Chain { name: "dials", hook: hook("route", "output", -140), rules: vec![dial, reply(DIAL | DELIVER)] },
    ]
}

/// Removes the table, whether or not it is there.
pub fn replace(family: Family) -> String {
    format!("add table {0} {TABLE}\ndelete table {0} {TABLE}\n", keyword(family))
}

/// Removes the rules and leaves the elements.
pub fn flush(family: Family) -> String {
    format!("flush table {} {TABLE}\n", keyword(family))
}

/// A table with every kind of rule that we may come to need.
pub fn probe(family: Family, keep_source: bool) -> String {
    let ip = family.loopback();
    let host = Host {
        addresses: vec![Address { ip, interface: 1, routable: true }],
        node_port_nets: vec![
            family.loopback_net(),
            family.pick("192.0.2.1", "2001:db8::1").parse().unwrap_or(ip).into(),
        ],
        ..Host::default()
    };
    let wanted = Wanted { host: host.into(), health_ports: [1, 3].into(), ..Wanted::default() };
    replace(family) + &Frame::new(family, &wanted, keep_source).text
}

/// Deletes and adds the elements that differ between `delta` and `wanted`.
pub fn elements(wanted: &Wanted, delta: &Delta) -> String {
    let mut edits: BTreeMap<(bool, Family, &str), Vec<String>> = BTreeMap::new();
    let mut edit = |add, family, set, element| edits.entry((add, family, set)).or_default().push(element);
    for (capture, old) in delta.captures.iter().filter(|(capture, old)| wanted.port_of(capture) != **old) {
        let is_its_map = |map: &&Map| map.outside == capture.outside && map.node_ports == capture.is_node_port();
        let Some(map) = MAPS.iter().find(is_its_map) else { continue };
        let key = key(capture.protocol.number(), capture.address);
        if let Some(port) = wanted.port_of(capture) {
            edit(true, capture.family(), map.name, format!("{key} : {port}"));
        }
        if old.is_some() {
            edit(false, capture.family(), map.name, key);
        }
    }
    for (port, was_there) in
        delta.proxy_ports.iter().filter(|(port, was)| wanted.proxy_ports.contains_key(port) != **was)
    {
        edit(!was_there, port.family, PROXY_PORTS, format!("{} . {}", port.protocol.number(), port.port));
    }
    let line = |((add, family, set), elements): ((bool, Family, &str), Vec<String>)| {
        let verb = if add { "add" } else { "delete" };
        format!("{verb} element {} {TABLE} {set} {{ {} }}\n", keyword(family), elements.join(", "))
    };
    edits.into_iter().map(line).collect()
}

/// The protocol is a number, because `nft` would look a name up in /etc/protocols, once for each element.
fn key(protocol: u8, address: SocketAddr) -> String {
    match address.ip() {
        ip if ip.is_unspecified() => format!("{protocol} . {}", address.port()),
        ip => format!("{ip} . {protocol} . {}", address.port()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::intercept::nftables::Contents;
    use crate::intercept::{Batch, Target};

    #[test]
    fn whole_tables() {
        let wanted = Wanted::example();
        let table = |family| {
            Frame::new(family, &wanted, family == Family::V4).text
                + &elements(&wanted, &Contents::default().delta(family, &wanted))
        };
        insta::assert_snapshot!(Family::ALL.map(table).concat());
    }

    #[test]
    fn a_change_touches_only_its_elements() {
        let (mut wanted, mut delta) = (Wanted::example(), Delta::default());
        let (capture, target) =
            wanted.captures.iter().map(|(c, t)| (*c, *t)).find(|(_, target)| target.port == 61005).unwrap();
        let set = vec![(capture, Target { port: 61006, ..target })];
        wanted.apply(Batch { remove: vec![capture], set, ..Batch::default() }, &mut delta);
        insta::assert_snapshot!(elements(&wanted, &delta));
    }
}
