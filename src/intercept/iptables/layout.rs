//! Our iptables chains as values. The basics need only DNAT and matches on address, protocol and port.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use super::position;
use crate::intercept::names::is_iptables_mode;
use crate::intercept::ruleset::parse_rule;
use crate::intercept::wanted::{Rank, Wanted};
use crate::intercept::xtables::{Chains, Jump, Script};
use crate::model::{Family, Host, Protocol, RedirectMatch};

/// An empty chain whose name is the version of this layout.
const FORMAT: &str = "KUBE-SPLICE-FORMAT-1";
const PREROUTING: &str = "KUBE-SPLICE-PREROUTING";
const OUTPUT: &str = "KUBE-SPLICE-OUTPUT";
const POSTROUTING: &str = "KUBE-SPLICE-POSTROUTING";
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
    pub marks: bool,
    /// The table `mangle`, with all that it takes to copy a mark to a conntrack entry and back.
    pub connection_marks: bool,
    /// Connection marks, and the routing that goes with them.
    pub keep_source: bool,
    pub socket: bool,
}

#[derive(Default)]
pub struct Layout {
    chains: Chains,
    pub jumps: Vec<Jump>,
}

fn bucket_chain(bucket: u8) -> String {
    format!("{SERVICES}-{bucket:X}")
}

fn chain_of(redirect: &RedirectMatch) -> String {
    match (redirect.is_node_port(), redirect.outside, redirect.address.ip()) {
        (true, true, _) => OUTSIDE_NODE_PORTS.into(),
        (true, false, _) => NODE_PORTS.into(),
        (false, true, _) => OUTSIDE_SERVICES.into(),
        (false, false, IpAddr::V4(ip)) => bucket_chain(ip.octets()[3] % BUCKETS),
        (false, false, IpAddr::V6(ip)) => bucket_chain(ip.octets()[15] % BUCKETS),
    }
}

/// The condition that picks the addresses of one bucket.
pub fn bucket_test(family: Family, bucket: u8) -> String {
    let text = |bits: u8| family.pick(format!("0.0.0.{bits}"), format!("::{bits:x}"));
    format!("-d {}/{}", text(bucket), text(BUCKETS - 1))
}

/// Conditions of which any one shows that a packet belongs to a dial of ours. Other programs may change either mark.
fn dial_tests(features: Features, wanted: &Wanted) -> Vec<String> {
    let modules = [("mark", features.marks), ("connmark", features.connection_marks)];
    let usable = modules.into_iter().filter(|(_, is_there)| *is_there);
    usable.map(|(module, _)| format!("-m {module} --mark {:#x}", wanted.marks.dial())).collect()
}

fn set_mark(target: &str, mark: u32) -> String {
    format!("-j {target} --set-xmark {mark:#x}/0xffffffff")
}

/// Gives the replies to our dials this mark, and accepts them so that no later rule of the table changes it.
fn mark_replies(mark: u32, wanted: &Wanted) -> Vec<String> {
    let rule = |dial| format!("-m connmark --mark {dial:#x} -m conntrack --ctdir REPLY {}", set_mark("MARK", mark));
    wanted.dial_marks().map(rule).chain([format!("-m mark --mark {mark:#x} -j ACCEPT")]).collect()
}

/// The rules of `mangle` for incoming packets: they mark replies for the routing rules of `keep_source`.
pub fn incoming_marks(has_socket: bool, wanted: &Wanted) -> Vec<String> {
    let marks = wanted.marks;
    // No packet but those may get to the routing rule with our mark.
    let mut rules = vec![format!("-m mark --mark {:#x} {}", marks.reply(), set_mark("MARK", 0))];
    if has_socket {
        // Another program has added its bits to our entry, or the entry is its own. The socket tells which.
        rules.extend(wanted.dial_marks().map(|dial| {
            let is_ours = format!("-m connmark --mark {dial:#x}/{dial:#x} -m connmark ! --mark {dial:#x}");
            format!("{is_ours} -m conntrack --ctdir REPLY -m socket --transparent {}", set_mark("MARK", marks.reply()))
        }));
    }
    rules.extend(mark_replies(marks.reply(), wanted));
    rules
}

/// Those for outgoing packets: they copy a dial's mark to its conntrack entry, and mark the node's own replies.
pub fn outgoing_marks(keep_source: bool, wanted: &Wanted) -> Vec<String> {
    let mut rules = Vec::new();
    // A tunnel's outer packet inherits the mark. If its entry got it, all that comes through would look like a reply.
    for protocol in Protocol::ALL.map(Protocol::keyword) {
        let save = set_mark("CONNMARK", wanted.marks.dial());
        let rule = |mark| format!("-p {protocol} -m mark --mark {mark:#x} -m conntrack --ctdir ORIGINAL {save}");
        rules.extend(wanted.dial_marks().map(rule));
    }
    if keep_source {
        rules.extend(mark_replies(wanted.marks.local_reply(), wanted));
    }
    rules
}

/// Conditions that together match every address of the node.
fn local_address_tests(family: Family, features: Features, host: &Host) -> Vec<String> {
    if features.address_type {
        return vec!["-m addrtype --dst-type LOCAL".into()];
    }
    let nets = host.local_nets(family).into_iter().map(|net| net.to_string());
    nets.chain(family.pick(None, Some("fe80::/10".into()))).map(|net| format!("-d {net}")).collect()
}

impl Layout {
    pub fn new(family: Family, features: Features, wanted: &Wanted) -> Self {
        let mut layout = Self::default();
        layout.add_entry_points(family, features, wanted);
        layout.add_redirects(family, wanted);
        let keep_source = wanted.keep_source && features.keep_source;
        if keep_source {
            let rules = incoming_marks(features.socket, wanted);
            layout.hook(Jump { table: "mangle", from: "PREROUTING", to: PREROUTING }, rules);
        }
        if features.connection_marks && wanted.has_marked_dials() {
            layout.hook(Jump { table: "mangle", from: "OUTPUT", to: OUTPUT }, outgoing_marks(keep_source, wanted));
        }
        if wanted.meshes.contains(&family) {
            // Accepting a dial keeps it from the rest of this table's source NAT. See `mesh`.
            let rules = dial_tests(features, wanted).into_iter().map(|test| format!("-p tcp {test} -j ACCEPT"));
            layout.hook(Jump { table: "nat", from: "POSTROUTING", to: POSTROUTING }, rules.collect());
        }
        layout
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
        let if_local = |target: &str| {
            let tests = local_address_tests(family, features, host).into_iter();
            tests.map(|test| format!("{test} -j {target}")).collect::<Vec<_>>()
        };
        let stand_down = if wanted.has_stopped { if_local("RETURN") } else { Vec::new() };

        let mut prerouting = stand_down.clone();
        prerouting.push(format!("-d {} -j RETURN", family.loopback_net()));
        prerouting.extend([format!("-j {OUTSIDE_SERVICES}"), format!("-j {SERVICES}")]);
        prerouting.extend(to_node_ports(OUTSIDE_NODE_PORTS).chain(to_node_ports(NODE_PORTS)).chain(if_local(GUARD)));
        self.hook(Jump { table: "nat", from: "PREROUTING", to: PREROUTING }, prerouting);

        let mut output = stand_down;
        output.extend(dial_tests(features, wanted).into_iter().map(|test| format!("{test} -j RETURN")));
        output.push(format!("-j {SERVICES}"));
        output.extend(to_node_ports(NODE_PORTS).chain(if_local(GUARD)));
        self.hook(Jump { table: "nat", from: "OUTPUT", to: OUTPUT }, output);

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
        for bucket in 0..BUCKETS {
            self.nat(SERVICES).push(format!("{} -j {}", bucket_test(family, bucket), bucket_chain(bucket)));
            self.nat(&bucket_chain(bucket));
        }
    }

    /// A connection lives only as long as the address that it is translated to. A node port keeps the address that its
    /// client dialled. Any other frontend goes to the node's own, which also works on interfaces that have none.
    fn add_redirects(&mut self, family: Family, wanted: &Wanted) {
        let stable_ip = wanted.host.stable_ip(family).unwrap_or(family.loopback());
        let dnat = |port| format!("-j DNAT --to-destination {}", SocketAddr::new(stable_ip, port));
        for (redirect, target) in wanted.redirects.iter().filter(|(redirect, _)| redirect.family() == family) {
            let port = format!("-p {} --dport {}", redirect.protocol.keyword(), redirect.address.port());
            let rule = match redirect.is_node_port() {
                true => format!("{port} -j DNAT --to-destination :{}", target.port),
                false => format!("-d {} {port} {}", redirect.address.ip(), dnat(target.port)),
            };
            self.nat(&chain_of(redirect)).push(rule);
        }
        let guard = wanted.proxy_port_ranges(family).into_iter().map(|(protocol, ports)| {
            format!("-p {} --dport {}:{} {}", protocol.keyword(), ports.start(), ports.end(), dnat(CLOSED_PORT))
        });
        *self.nat(GUARD) = guard.collect();
    }

    /// Writes what differs from `written`; or, given what is `found` in the kernel, everything.
    pub fn script(&self, written: &Self, found: Option<&Chains>, rank: Rank) -> Script {
        let mut script = Script::default();
        for (key, rules) in
            self.chains.iter().filter(|(key, rules)| found.is_some() || written.chains.get(*key) != Some(rules))
        {
            script.set_chain(&key.0, &key.1, rules);
        }
        let Some(found) = found else { return script };
        for &jump in &self.jumps {
            let redirects = jump.table == "nat" && jump.to != POSTROUTING;
            match jump.position(found) {
                None if redirects && rank == Rank::AfterRunningKubeProxy => script.append(jump),
                None => script.insert(jump),
                Some(_) if position::displacer(jump, found).is_some() => {
                    script.delete(jump);
                    script.insert(jump);
                }
                Some(_) => {}
            }
        }
        script.remove(found, |table, chain| {
            is_iptables_mode(table, chain) && !self.chains.contains_key(&(table.into(), chain.into()))
        });
        script
    }

    pub fn is_in(&self, found: &Chains) -> bool {
        self.jumps.iter().all(|jump| jump.position(found).is_some())
            && self.chains.iter().all(|(key, rules)| found.get(key).is_some_and(|there| mean_the_same(there, rules)))
    }
}

/// Each version of iptables prints a rule in its own words, so rules are compared by their meaning.
pub fn mean_the_same(one: &[String], other: &[String]) -> bool {
    let parse = |rule: &String| parse_rule(rule);
    one.iter().map(parse).eq(other.iter().map(parse))
}

/// Reads the captures back from our chains.
pub fn redirects_in(family: Family, found: &Chains) -> BTreeMap<RedirectMatch, u16> {
    let parse = |chain: &str, rule: &str| {
        let after = |option| rule.split(' ').skip_while(|word| *word != option).nth(1);
        let ip = after("-d").map_or(Some(family.unspecified()), |net| net.split('/').next()?.parse().ok())?;
        let redirect = RedirectMatch {
            protocol: Protocol::ALL
                .into_iter()
                .find(|p| after("-p").is_some_and(|name| name == p.keyword() || name == p.number().to_string()))?,
            address: SocketAddr::new(ip, after("--dport")?.parse().ok()?),
            outside: [OUTSIDE_SERVICES, OUTSIDE_NODE_PORTS].contains(&chain),
        };
        let (_, port) = after("--to-destination")?.rsplit_once(':')?;
        (chain_of(&redirect) == chain).then_some((redirect, port.parse().ok()?))
    };
    let nat = found.iter().filter(|((table, chain), _)| table == "nat" && is_iptables_mode(table, chain));
    nat.flat_map(|((_, chain), rules)| rules.iter().filter_map(|rule| parse(chain, rule))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::intercept::xtables::parse;

    const ALL: Features =
        Features { address_type: true, marks: true, connection_marks: true, keep_source: true, socket: true };

    fn whole(family: Family, features: Features) -> String {
        let wanted = Wanted { meshes: [Family::V4].into(), ..Wanted::example() };
        Layout::new(family, features, &wanted).script(&Layout::default(), Some(&Chains::new()), wanted.rank).text()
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
        let read = Family::ALL.into_iter().flat_map(|family| redirects_in(family, &parse(&whole(family, ALL)).chains));
        let written = Wanted::example().redirects.into_iter().map(|(redirect, target)| (redirect, target.port));
        assert_eq!(read.collect::<BTreeMap<_, _>>(), written.collect());
    }
}
