//! Our iptables chains as values. The basics need only DNAT and matches on address, protocol and port.

use std::net::{IpAddr, SocketAddr};

use super::chains::{
    BUCKETS, FORMAT, GUARD, LANDING_GUARD, LeadsTo, NODE_PORTS, OUTPUT, OUTSIDE_NODE_PORTS, OUTSIDE_SERVICES,
    POSTROUTING, PREROUTING, SERVICES, bucket_chain, bucket_test, chain_of,
};
use super::read_back::mean_the_same;
use super::{marks, position};
use crate::intercept::landing;
use crate::intercept::names::{IPTABLES_LANDING_CHAIN, is_iptables_mode};
use crate::intercept::wanted::{Rank, Wanted};
use crate::intercept::xtables::{Chains, Jump, Script};
use crate::model::{Family, Host, Protocol};

/// The table `nat` can't reject, so the guard sends a client to this port, where nothing is expected to listen.
const CLOSED_PORT: u16 = 1;
const IPV6_LINK_LOCAL: &str = "fe80::/10";

/// What the kernel has beyond the basics.
#[derive(Clone, Copy, Debug, Default)]
pub struct Features {
    /// The kernel has the match `addrtype`.
    pub address_type: bool,
    /// The kernel has the match `mark`.
    pub marks: bool,
    /// The kernel has the table `mangle`, with all that it takes to copy a mark to a conntrack entry and back.
    pub connection_marks: bool,
    /// The kernel has connection marks, and the routing that goes with them.
    pub keep_source: bool,
    /// The kernel has the match `socket`.
    pub socket: bool,
}

/// All our chains of one family, and the jumps that lead to them from the built-in chains.
#[derive(Default)]
pub struct Layout {
    chains: Chains,
    pub jumps: Vec<Jump>,
}

/// Returns conditions of which any one shows that a packet belongs to a dial of ours. There is one for each of the two
/// marks, as other programs may change either.
fn dial_tests(features: Features, wanted: &Wanted) -> Vec<String> {
    let dial = wanted.marks.dial();
    let mut tests = Vec::new();
    if features.marks {
        tests.push(format!("-m mark --mark {dial:#x}"));
    }
    if features.connection_marks {
        tests.push(format!("-m connmark --mark {dial:#x}"));
    }
    tests
}

/// Returns conditions that together match every address of the node.
fn local_address_tests(family: Family, features: Features, host: &Host) -> Vec<String> {
    if features.address_type {
        return vec!["-m addrtype --dst-type LOCAL".into()];
    }
    let mut tests: Vec<_> = host.local_nets(family).iter().map(|net| format!("-d {net}")).collect();
    if family == Family::V6 {
        tests.push(format!("-d {IPV6_LINK_LOCAL}"));
    }
    tests
}

/// Returns conditions that together match the addresses which serve node ports.
fn node_port_tests(family: Family, host: &Host) -> Vec<String> {
    host.node_port_nets.iter().filter(|net| family.holds(net)).map(|net| format!("-d {net}")).collect()
}

/// Returns conditions of which any one shows that a packet comes from a pod.
fn pod_tests(family: Family, host: &Host) -> Vec<String> {
    match &host.pod_interface {
        Some(name) => vec![format!("-i {}", name.replace('*', "+"))],
        None => host.pod_cidrs.iter().filter(|net| family.holds(net)).map(|net| format!("-s {net}")).collect(),
    }
}

/// Makes one rule for each test, so that a packet which passes any of them goes to `target`.
fn jump_if_any(tests: &[String], target: &str) -> Vec<String> {
    tests.iter().map(|test| format!("{test} -j {target}")).collect()
}

/// Returns the jumps that take a packet from another host through one set of the chains that hold redirects.
fn incoming_lookups(family: Family, host: &Host, leads_to: LeadsTo) -> Vec<String> {
    let mut rules = Vec::from([OUTSIDE_SERVICES, SERVICES].map(|chain| format!("-j {}", leads_to.name(chain))));
    for chain in [OUTSIDE_NODE_PORTS, NODE_PORTS] {
        rules.extend(jump_if_any(&node_port_tests(family, host), &leads_to.name(chain)));
    }
    rules
}

/// The node's most stable address also works for a packet that comes in on an interface without an address.
fn node_address(family: Family, host: &Host) -> IpAddr {
    host.stable_ip(family).unwrap_or(family.loopback())
}

fn dnat(address: IpAddr, port: u16) -> String {
    format!("-j DNAT --to-destination {}", SocketAddr::new(address, port))
}

impl Layout {
    pub fn new(family: Family, features: Features, wanted: &Wanted) -> Self {
        let mut layout = Self::default();
        layout.add_entry_points(family, features, wanted);
        layout.nat_chain(FORMAT);
        layout.add_redirects(family, wanted, LeadsTo::Node);
        if let Some(address) = wanted.landing_in_use(family) {
            let leads_to = LeadsTo::Landing(address);
            *layout.nat_chain(IPTABLES_LANDING_CHAIN) = incoming_lookups(family, &wanted.host, leads_to);
            layout.add_redirects(family, wanted, leads_to);
        }
        layout.add_guards(family, wanted);
        let keep_source = wanted.keep_source && features.keep_source;
        if keep_source {
            let rules = marks::incoming_rules(features.socket, wanted);
            layout.add_hooked_chain(Jump { table: "mangle", from: "PREROUTING", to: PREROUTING }, rules);
        }
        if features.connection_marks && wanted.has_marked_dials() {
            let rules = marks::outgoing_rules(keep_source, wanted);
            layout.add_hooked_chain(Jump { table: "mangle", from: "OUTPUT", to: OUTPUT }, rules);
        }
        if wanted.meshes.contains(&family) {
            // Accepting a dial keeps it from the rest of this table's source NAT. See `mesh`.
            let rules = dial_tests(features, wanted).into_iter().map(|test| format!("-p tcp {test} -j ACCEPT"));
            layout.add_hooked_chain(Jump { table: "nat", from: "POSTROUTING", to: POSTROUTING }, rules.collect());
        }
        layout
    }

    /// Returns the rules of a chain in the table `nat`, and adds the chain if it is new.
    fn nat_chain(&mut self, chain: &str) -> &mut Vec<String> {
        self.chains.entry(("nat".into(), chain.into())).or_default()
    }

    /// Adds a chain, with the jump to it from a built-in chain.
    fn add_hooked_chain(&mut self, jump: Jump, rules: Vec<String>) {
        self.chains.insert((jump.table.into(), jump.to.into()), rules);
        self.jumps.push(jump);
    }

    fn add_entry_points(&mut self, family: Family, features: Features, wanted: &Wanted) {
        let is_local = local_address_tests(family, features, &wanted.host);
        let serves_node_ports = node_port_tests(family, &wanted.host);
        // Once the proxy has stopped, what is addressed to the node itself is left to whichever proxy comes next.
        let first_rules = if wanted.has_stopped { jump_if_any(&is_local, "RETURN") } else { Vec::new() };

        let is_landing_address = Vec::from_iter(wanted.landing_address(family).map(|address| format!("-d {address}")));

        let mut prerouting = first_rules.clone();
        prerouting.push(format!("-d {} -j RETURN", family.loopback_net()));
        if wanted.landing_in_use(family).is_some() {
            let pods = landing::sources(&wanted.host, family);
            prerouting.extend(pods.iter().map(|net| match net.prefix_len() {
                // iptables drops a test that every address passes, and the rule must read back as it was written.
                0 => format!("-j {IPTABLES_LANDING_CHAIN}"),
                _ => format!("-s {net} -j {IPTABLES_LANDING_CHAIN}"),
            }));
        }
        prerouting.extend(incoming_lookups(family, &wanted.host, LeadsTo::Node));
        prerouting.extend(jump_if_any(&is_landing_address, LANDING_GUARD));
        prerouting.extend(jump_if_any(&is_local, GUARD));
        self.add_hooked_chain(Jump { table: "nat", from: "PREROUTING", to: PREROUTING }, prerouting);

        let mut output = first_rules;
        for is_dial in dial_tests(features, wanted) {
            // A dial to a proxy port on the landing address would come back to us for ever.
            output.extend(is_landing_address.iter().map(|test| format!("{test} {is_dial} -j {LANDING_GUARD}")));
            output.push(format!("{is_dial} -j RETURN"));
        }
        output.push(format!("-j {SERVICES}"));
        output.extend(jump_if_any(&serves_node_ports, NODE_PORTS));
        output.extend(jump_if_any(&is_landing_address, LANDING_GUARD));
        output.extend(jump_if_any(&is_local, GUARD));
        self.add_hooked_chain(Jump { table: "nat", from: "OUTPUT", to: OUTPUT }, output);
    }

    /// Adds the chains that are there even while they hold no redirect.
    fn add_service_chains(&mut self, family: Family, host: &Host, leads_to: LeadsTo) {
        for chain in [OUTSIDE_SERVICES, OUTSIDE_NODE_PORTS] {
            *self.nat_chain(&leads_to.name(chain)) = jump_if_any(&pod_tests(family, host), "RETURN");
        }
        self.nat_chain(&leads_to.name(NODE_PORTS));
        for bucket in 0..BUCKETS {
            let chain = leads_to.name(&bucket_chain(bucket));
            self.nat_chain(&leads_to.name(SERVICES)).push(format!("{} -j {chain}", bucket_test(family, bucket)));
            self.nat_chain(&chain);
        }
    }

    /// A connection lives only as long as the address that it is translated to. So among the node's addresses, a node
    /// port keeps the one that its client dialled.
    fn add_redirects(&mut self, family: Family, wanted: &Wanted, leads_to: LeadsTo) {
        self.add_service_chains(family, &wanted.host, leads_to);
        let node_address = node_address(family, &wanted.host);
        for (redirect, target) in wanted.redirects.iter().filter(|(redirect, _)| redirect.family() == family) {
            let mut test = format!("-p {} --dport {}", redirect.protocol.keyword(), redirect.address.port());
            if !redirect.is_node_port() {
                test = format!("-d {} {test}", redirect.address.ip());
            }
            let translation = match leads_to {
                LeadsTo::Landing(address) => dnat(address, target.port),
                LeadsTo::Node if redirect.is_node_port() => format!("-j DNAT --to-destination :{}", target.port),
                LeadsTo::Node => dnat(node_address, target.port),
            };
            self.nat_chain(&leads_to.name(&chain_of(redirect))).push(format!("{test} {translation}"));
        }
    }

    fn add_guards(&mut self, family: Family, wanted: &Wanted) {
        let node_address = node_address(family, &wanted.host);
        let turn_away = dnat(node_address, CLOSED_PORT);
        let guard = self.nat_chain(GUARD);
        for (protocol, ports) in wanted.proxy_port_ranges(family) {
            guard.push(format!("-p {} --dport {}:{} {turn_away}", protocol.keyword(), ports.start(), ports.end()));
        }
        if wanted.landing_address(family).is_some() {
            let guard = self.nat_chain(LANDING_GUARD);
            guard.extend(Protocol::ALL.map(|protocol| format!("-p {} {turn_away}", protocol.keyword())));
            // Any other protocol meets the filters as if its client had dialled the node.
            guard.push(format!("-j DNAT --to-destination {node_address}"));
        }
    }

    /// Whether [`Self::update_script`] can get here from `written`: it moves no jump and removes no chain.
    pub fn can_update(&self, written: &Self) -> bool {
        self.jumps == written.jumps && written.chains.keys().all(|key| self.chains.contains_key(key))
    }

    /// Returns a script that writes the chains which differ from those of `written`.
    pub fn update_script(&self, written: &Self) -> Script {
        let mut script = Script::default();
        for (key @ (table, chain), rules) in &self.chains {
            if written.chains.get(key) != Some(rules) {
                script.set_chain(table, chain, rules);
            }
        }
        script
    }

    /// Returns a script that writes every chain, puts the jumps in place, and removes the chains of ours that are
    /// `found` in the kernel and no longer wanted.
    pub fn full_sync_script(&self, found: &Chains, rank: Rank) -> Script {
        let mut script = self.update_script(&Self::default());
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
        // A chain can be deleted once none of ours refers to it any more.
        let mut rewritten = found.clone();
        rewritten.retain(|key, _| !self.chains.contains_key(key));
        script.remove(&rewritten, |table, chain| {
            is_iptables_mode(table, chain) && !self.chains.contains_key(&(table.into(), chain.into()))
        });
        script
    }

    /// Whether the kernel has all our jumps and chains, with rules that mean the same.
    pub fn is_in(&self, found: &Chains) -> bool {
        self.jumps.iter().all(|jump| jump.position(found).is_some())
            && self.chains.iter().all(|(key, rules)| found.get(key).is_some_and(|there| mean_the_same(there, rules)))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::intercept::iptables::read_back::redirects_in;
    use crate::intercept::xtables::parse;

    const ALL: Features =
        Features { address_type: true, marks: true, connection_marks: true, keep_source: true, socket: true };

    fn whole(family: Family, features: Features) -> String {
        let wanted = Wanted { meshes: [Family::V4].into(), ..Wanted::example() };
        Layout::new(family, features, &wanted).full_sync_script(&Chains::new(), wanted.rank).text()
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
    fn with_a_landing_address() {
        let wanted = Wanted::example_with_landing();
        let text = Layout::new(Family::V4, ALL, &wanted).full_sync_script(&Chains::new(), wanted.rank).text();
        let read_back = |text: &str| redirects_in(Family::V4, &parse(text).chains);
        assert_eq!(read_back(&text), read_back(&whole(Family::V4, ALL)));
        // The other golden files have the jumps to the buckets.
        let is_shown = |line: &&str| line.starts_with("-A") && !line.contains("/0.0.0.15");
        let nat_rules = text.lines().skip_while(|line| *line != "*nat").filter(is_shown);
        insta::assert_snapshot!(nat_rules.collect::<Vec<_>>().join("\n"));
    }

    #[test]
    fn what_is_written_reads_back() {
        let read = Family::ALL.into_iter().flat_map(|family| redirects_in(family, &parse(&whole(family, ALL)).chains));
        let written = Wanted::example().redirects.into_iter().map(|(redirect, target)| (redirect, target.port));
        assert_eq!(read.collect::<BTreeMap<_, _>>(), written.collect());
    }
}
