//! Our iptables chains as values. The basics need only DNAT and matches on address, protocol and port.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use super::is_ours;
use crate::intercept::Wanted;
use crate::intercept::xtables::{Chains, Jump, Script};
use crate::model::mark::{DELIVER, DIAL};
use crate::model::{Capture, Family, Protocol};

/// An empty chain whose name is the version of this layout.
const FORMAT: &str = "KUBE-SPLICE-FORMAT-1";
const PREROUTING: &str = "KUBE-SPLICE-PREROUTING";
const OUTPUT: &str = "KUBE-SPLICE-OUTPUT";
const INPUT: &str = "KUBE-SPLICE-INPUT";
const SERVICES: &str = "KUBE-SPLICE-SERVICES";
const NODE_PORTS: &str = "KUBE-SPLICE-NODEPORTS";
const OUTSIDE_SERVICES: &str = "KUBE-SPLICE-OUTSIDE-SERVICES";
const OUTSIDE_NODE_PORTS: &str = "KUBE-SPLICE-OUTSIDE-NODEPORT";
const GUARD: &str = "KUBE-SPLICE-GUARD";
/// Services are spread over this many chains by their last bits, so a packet walks, and a change rewrites, one.
const BUCKETS: u8 = 16;
const CLOSED_PORT: u16 = 1;

/// What the kernel has beyond the basics.
#[derive(Clone, Copy, Debug, Default)]
pub struct Features {
    pub address_type: bool,
    pub conntrack: bool,
    pub marks: bool,
    pub keep_source: bool,
}

#[derive(Default)]
pub struct Ruleset {
    chains: Chains,
    pub jumps: Vec<Jump>,
}

fn bucket_chain(bucket: u8) -> String {
    format!("{SERVICES}-{bucket:X}")
}

fn chain_of(capture: &Capture) -> String {
    match (capture.is_node_port(), capture.outside, capture.address.ip()) {
        (true, true, _) => OUTSIDE_NODE_PORTS.into(),
        (true, false, _) => NODE_PORTS.into(),
        (false, true, _) => OUTSIDE_SERVICES.into(),
        (false, false, IpAddr::V4(ip)) => bucket_chain(ip.octets()[3] % BUCKETS),
        (false, false, IpAddr::V6(ip)) => bucket_chain(ip.octets()[15] % BUCKETS),
    }
}

fn has_mark(bit: u32) -> String {
    format!("-m mark --mark {bit:#x}/{bit:#x}")
}

fn set_mark(bits: u32) -> String {
    format!("-j MARK --set-xmark {bits:#x}/{bits:#x}")
}

/// The rules for incoming and for outgoing packets that mark replies to dials with a client's address.
fn keep_source_rules() -> [Vec<String>; 2] {
    let reply = |bits| format!("-m connmark --mark {DIAL:#x}/{DIAL:#x} -m conntrack --ctdir REPLY {}", set_mark(bits));
    let save = format!("{} -m conntrack --ctdir ORIGINAL -j CONNMARK --set-xmark {DIAL:#x}/{DIAL:#x}", has_mark(DIAL));
    [vec![reply(DELIVER)], vec![format!("-p tcp {save}"), format!("-p udp {save}"), reply(DIAL | DELIVER)]]
}

/// Rules by table that the kernel takes only if it has these features.
pub fn trial(family: Family, features: Features) -> Vec<(&'static str, Vec<String>)> {
    let to = SocketAddr::new(family.loopback(), CLOSED_PORT);
    let mut nat = Protocol::ALL
        .map(|p| format!("-d {} -p {} --dport 1:2 -j DNAT --to-destination {to}", to.ip(), p.keyword()))
        .to_vec();
    nat.extend(features.address_type.then(|| "-m addrtype --dst-type LOCAL -j RETURN".into()));
    nat.extend(features.conntrack.then(|| "-m conntrack --ctstate DNAT -j RETURN".into()));
    let mut mangle = vec![format!("{} {}", has_mark(DIAL), set_mark(DELIVER))];
    mangle.extend(features.keep_source.then(keep_source_rules).into_iter().flatten().flatten());
    [("nat", nat)].into_iter().chain(features.marks.then_some(("mangle", mangle))).collect()
}

impl Ruleset {
    pub fn new(family: Family, features: Features, wanted: &Wanted) -> Self {
        let mut ruleset = Self::default();
        ruleset.add_entry_points(family, features, wanted);
        ruleset.add_captures(family, wanted);
        ruleset.add_input(family, features, wanted);
        if wanted.keep_source && features.keep_source {
            let [replies, dials] = keep_source_rules();
            ruleset.hook(Jump { table: "mangle", from: "PREROUTING", to: PREROUTING }, replies);
            ruleset.hook(Jump { table: "mangle", from: "OUTPUT", to: OUTPUT }, dials);
        }
        ruleset
    }

    fn nat(&mut self, chain: &str) -> &mut Vec<String> {
        self.chains.entry(("nat".into(), chain.into())).or_default()
    }

    fn hook(&mut self, jump: Jump, rules: Vec<String>) {
        self.chains.insert((jump.table.into(), jump.to.into()), rules);
        self.jumps.push(jump);
    }

    fn add_entry_points(&mut self, family: Family, features: Features, wanted: &Wanted) {
        let host = &wanted.host;
        let to_node_ports = |chain: &'static str| {
            host.node_port_nets.iter().filter(|net| family.holds(net)).map(move |net| format!("-d {net} -j {chain}"))
        };
        let to_guard = match features.address_type {
            true => vec![format!("-m addrtype --dst-type LOCAL -j {GUARD}")],
            false => {
                let nets = host.local_nets(family).into_iter().map(|net| net.to_string());
                nets.chain(family.pick(None, Some("fe80::/10".into())))
                    .map(|net| format!("-d {net} -j {GUARD}"))
                    .collect()
            }
        };
        let mut prerouting = vec![
            format!("-d {} -j RETURN", family.loopback_net()),
            format!("-j {OUTSIDE_SERVICES}"),
            format!("-j {SERVICES}"),
        ];
        prerouting.extend(to_node_ports(OUTSIDE_NODE_PORTS).chain(to_node_ports(NODE_PORTS)).chain(to_guard.clone()));
        self.hook(Jump { table: "nat", from: "PREROUTING", to: PREROUTING }, prerouting);
        let bypass = features.marks.then(|| format!("{} -j RETURN", has_mark(DIAL)));
        let output =
            bypass.into_iter().chain([format!("-j {SERVICES}")]).chain(to_node_ports(NODE_PORTS)).chain(to_guard);
        self.hook(Jump { table: "nat", from: "OUTPUT", to: OUTPUT }, output.collect());

        let pods: Vec<_> = match &host.pod_interface {
            Some(name) => vec![format!("-i {} -j RETURN", name.replace('*', "+"))],
            None => {
                host.pod_cidrs.iter().filter(|net| family.holds(net)).map(|net| format!("-s {net} -j RETURN")).collect()
            }
        };
        for (chain, rules) in
            [(OUTSIDE_SERVICES, pods.clone()), (OUTSIDE_NODE_PORTS, pods), (NODE_PORTS, vec![]), (FORMAT, vec![])]
        {
            *self.nat(chain) = rules;
        }
        let text = |bits: u8| family.pick(format!("0.0.0.{bits}"), format!("::{bits:x}"));
        for bucket in 0..BUCKETS {
            self.nat(SERVICES).push(format!("-d {}/{} -j {}", text(bucket), text(BUCKETS - 1), bucket_chain(bucket)));
            self.nat(&bucket_chain(bucket));
        }
    }

    /// DNAT to one of the node's addresses does what REDIRECT does, also on interfaces that have none.
    fn add_captures(&mut self, family: Family, wanted: &Wanted) {
        let anchor = wanted.host.anchor(family).unwrap_or(family.loopback());
        let dnat = |port| format!("-j DNAT --to-destination {}", SocketAddr::new(anchor, port));
        for (capture, target) in wanted.captures.iter().filter(|(capture, _)| capture.family() == family) {
            let address = if capture.is_node_port() { String::new() } else { format!("-d {} ", capture.address.ip()) };
            let (protocol, port) = (capture.protocol.keyword(), capture.address.port());
            self.nat(&chain_of(capture)).push(format!("{address}-p {protocol} --dport {port} {}", dnat(target.port)));
        }
        *self.nat(GUARD) = proxy_ports(family, wanted).map(|ports| format!("{ports} {}", dnat(CLOSED_PORT))).collect();
    }

    /// Lets captured traffic through the host's firewall: by a mark that every firewall can be told to accept, or
    /// else in this flavour's own filter table. The guard has sent all else that aims at a proxy port elsewhere.
    fn add_input(&mut self, family: Family, features: Features, wanted: &Wanted) {
        let (table, verdict) =
            if features.marks { ("mangle", set_mark(DELIVER)) } else { ("filter", "-j ACCEPT".into()) };
        let if_tracked = |rule: &str| features.conntrack.then(|| rule.to_owned());
        let mut rules: Vec<_> = if_tracked("-m conntrack --ctstate ESTABLISHED -j RETURN").into_iter().collect();
        rules.extend(wanted.health_ports.iter().map(|port| format!("-p tcp --dport {port} {verdict}")));
        rules.extend(if_tracked("-m conntrack ! --ctstate DNAT -j RETURN"));
        rules.extend(proxy_ports(family, wanted).map(|ports| format!("{ports} {verdict}")));
        self.hook(Jump { table, from: "INPUT", to: INPUT }, rules);
    }

    /// Writes what differs from `written`; or, given what is `found` in the kernel, everything.
    pub fn script(&self, written: &Self, found: Option<&Chains>) -> Script {
        let mut script = Script::default();
        for (key, rules) in
            self.chains.iter().filter(|(key, rules)| found.is_some() || written.chains.get(*key) != Some(rules))
        {
            script.set_chain(&key.0, &key.1, rules);
        }
        if let Some(found) = found {
            self.jumps.iter().filter(|jump| !jump.is_in(found)).for_each(|jump| script.insert(*jump));
            script.remove(found, |table, chain| {
                is_ours(chain) && !self.chains.contains_key(&(table.into(), chain.into()))
            });
        }
        script
    }

    /// Each version of iptables prints a rule in its own words, so captures are compared by their meaning and other
    /// rules are counted.
    pub fn is_in(&self, family: Family, found: &Chains) -> bool {
        captures_in(family, found) == captures_in(family, &self.chains)
            && self.jumps.iter().all(|jump| jump.is_in(found))
            && self.chains.iter().all(|(key, rules)| found.get(key).map(Vec::len) == Some(rules.len()))
    }
}

fn proxy_ports(family: Family, wanted: &Wanted) -> impl Iterator<Item = String> {
    let ranges = wanted.proxy_port_ranges(family).into_iter();
    ranges.map(|(protocol, ports)| format!("-p {} --dport {}:{}", protocol.keyword(), ports.start(), ports.end()))
}

/// Reads the captures back from our chains.
pub fn captures_in(family: Family, found: &Chains) -> BTreeMap<Capture, u16> {
    let parse = |chain: &str, rule: &str| {
        let after = |option| rule.split(' ').skip_while(|word| *word != option).nth(1);
        let ip = after("-d").map_or(Some(family.unspecified()), |net| net.split('/').next()?.parse().ok())?;
        let capture = Capture {
            protocol: Protocol::ALL
                .into_iter()
                .find(|p| after("-p").is_some_and(|name| name == p.keyword() || name == p.number().to_string()))?,
            address: SocketAddr::new(ip, after("--dport")?.parse().ok()?),
            outside: [OUTSIDE_SERVICES, OUTSIDE_NODE_PORTS].contains(&chain),
        };
        (chain_of(&capture) == chain)
            .then_some((capture, after("--to-destination")?.parse::<SocketAddr>().ok()?.port()))
    };
    let nat = found.iter().filter(|((table, chain), _)| table == "nat" && is_ours(chain));
    nat.flat_map(|((_, chain), rules)| rules.iter().filter_map(|rule| parse(chain, rule))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::intercept::xtables::parse;

    const ALL: Features = Features { address_type: true, conntrack: true, marks: true, keep_source: true };

    fn whole(family: Family, features: Features) -> String {
        Ruleset::new(family, features, &Wanted::example()).script(&Ruleset::default(), Some(&Chains::new())).text()
    }

    #[test]
    fn full_kernel() {
        insta::assert_snapshot!(whole(Family::V4, ALL));
    }

    #[test]
    fn bare_kernel() {
        let text = whole(Family::V6, Features::default());
        assert!(!text.contains("-m "));
        insta::assert_snapshot!(text);
    }

    #[test]
    fn what_is_written_reads_back() {
        let read = Family::ALL.into_iter().flat_map(|family| captures_in(family, &parse(&whole(family, ALL)).chains));
        let written = Wanted::example().captures.into_iter().map(|(capture, target)| (capture, target.port));
        assert_eq!(read.collect::<BTreeMap<_, _>>(), written.collect());
    }
}
