//! Our iptables chains as values. The basics need only DNAT and matches on address, protocol and port.

use std::net::{IpAddr, SocketAddr};

use super::chains::{
    BESIDE_FORMAT, BUCKETS, FORMAT, GUARD, LANDING_GUARD, LeadsTo, NODE_PORTS, ORPHAN_NODE_PORTS, ORPHANS, OUTPUT,
    OUTSIDE_NODE_PORTS, OUTSIDE_SERVICES, POSTROUTING, PREROUTING, SERVICES, bucket_chain, bucket_test, chain_of,
};
use super::read_back::mean_the_same;
use super::{lease_rules, marks, position};
use crate::intercept::landing;
use crate::intercept::names::{IPTABLES_LANDING_CHAIN, is_iptables_mode};
use crate::intercept::wanted::{Rank, Wanted};
use crate::intercept::xtables::{Chains, Jump, Script};
use crate::model::{Duty, Family, Host, Protocol};

/// The table `nat` can't reject, so the guard sends a client to this port, where nothing is expected to listen.
const CLOSED_PORT: u16 = 1;
const IPV6_LINK_LOCAL: &str = "fe80::/10";
/// The first rule of the guard in the table `mangle`. It passes what we or kube-proxy have translated, and replies.
pub const PASS_TRANSLATED: &str = "-m conntrack --ctstate RELATED,ESTABLISHED,DNAT -j RETURN";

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
    /// The kernel has the table `mangle` and the match `conntrack`. This and the next two are tried only beside
    /// kube-proxy.
    pub input_guard: bool,
    /// The kernel has the match `recent`, with a mask.
    pub lease: bool,
    /// The kernel has the table `raw`, and conntrack zones for one direction.
    pub zones: bool,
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

/// Returns the conditions for a frontend. Those for the address of a node port are left to an earlier jump.
fn frontend_test(protocol: Protocol, frontend: SocketAddr) -> String {
    let test = format!("-p {} --dport {}", protocol.keyword(), frontend.port());
    if frontend.ip().is_unspecified() { test } else { format!("-d {} {test}", frontend.ip()) }
}

/// Returns one condition for each range of proxy ports.
fn proxy_port_tests(family: Family, wanted: &Wanted) -> Vec<String> {
    let ranges = wanted.proxy_port_ranges(family).into_iter();
    ranges
        .map(|(protocol, ports)| format!("-p {} --dport {}:{}", protocol.keyword(), ports.start(), ports.end()))
        .collect()
}

fn landing_address_tests(family: Family, wanted: &Wanted) -> Vec<String> {
    Vec::from_iter(wanted.landing_address(family).map(|address| format!("-d {address}")))
}

fn dnat(address: IpAddr, port: u16) -> String {
    format!("-j DNAT --to-destination {}", SocketAddr::new(address, port))
}

impl Layout {
    pub fn new(family: Family, features: Features, wanted: &Wanted) -> Self {
        let mut layout = Self::default();
        layout.add_entry_points(family, features, wanted);
        layout.nat_chain(FORMAT);
        if wanted.rank == Rank::Beside {
            layout.nat_chain(BESIDE_FORMAT);
        }
        layout.add_redirects(family, features, wanted, LeadsTo::Node);
        if let Some(address) = wanted.landing_in_use(family) {
            let leads_to = LeadsTo::Landing(address);
            *layout.nat_chain(IPTABLES_LANDING_CHAIN) = incoming_lookups(family, &wanted.host, leads_to);
            layout.add_redirects(family, features, wanted, leads_to);
        }
        if features.input_guard {
            layout.add_input_guard(family, wanted);
        } else {
            layout.add_nat_guards(family, features, wanted);
        }
        let keep_source = wanted.keep_source && features.keep_source;
        if keep_source {
            let rules = marks::incoming_rules(features.socket, wanted);
            layout.add_hooked_chain(Jump { table: "mangle", from: "PREROUTING", to: PREROUTING }, rules);
        }
        let mut outgoing = if features.lease { lease_rules::renewals(family, wanted.marks) } else { Vec::new() };
        if features.connection_marks && wanted.has_marked_dials() {
            outgoing.extend(marks::outgoing_rules(keep_source, wanted));
        }
        if !outgoing.is_empty() {
            layout.add_hooked_chain(Jump { table: "mangle", from: "OUTPUT", to: OUTPUT }, outgoing);
        }
        if features.zones {
            layout.add_orphans(family, wanted);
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
        let awaits_next_proxy = wanted.has_stopped && wanted.rank != Rank::Beside;
        let first_rules = if awaits_next_proxy { jump_if_any(&is_local, "RETURN") } else { Vec::new() };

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
        self.add_hooked_chain(Jump { table: "nat", from: "PREROUTING", to: PREROUTING }, prerouting);

        let mut output = first_rules;
        for is_dial in dial_tests(features, wanted) {
            // A dial to a proxy port on the landing address would come back to us for ever.
            if !features.input_guard {
                let tests = landing_address_tests(family, wanted);
                output.extend(tests.iter().map(|test| format!("{test} {is_dial} -j {LANDING_GUARD}")));
            }
            output.push(format!("{is_dial} -j RETURN"));
        }
        output.push(format!("-j {SERVICES}"));
        output.extend(jump_if_any(&serves_node_ports, NODE_PORTS));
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
    fn add_redirects(&mut self, family: Family, features: Features, wanted: &Wanted, leads_to: LeadsTo) {
        self.add_service_chains(family, &wanted.host, leads_to);
        let node_address = node_address(family, &wanted.host);
        for (redirect, target) in wanted.redirects.iter().filter(|(redirect, _)| redirect.family() == family) {
            let frontend = frontend_test(redirect.protocol, redirect.address);
            let test = match target.duty {
                Duty::Sole => frontend,
                Duty::Always if features.lease && !wanted.has_stopped => {
                    format!("{frontend} {}", lease_rules::lasts(family))
                }
                Duty::Always | Duty::OnFailure => continue,
            };
            let translation = match leads_to {
                LeadsTo::Landing(address) => dnat(address, target.port),
                LeadsTo::Node if redirect.is_node_port() => format!("-j DNAT --to-destination :{}", target.port),
                LeadsTo::Node => dnat(node_address, target.port),
            };
            self.nat_chain(&leads_to.name(&chain_of(redirect))).push(format!("{test} {translation}"));
        }
    }

    /// In the table `nat` a guard would come ahead of kube-proxy, and take a frontend of its that has the number of a
    /// proxy port, or the landing address. In INPUT it sees only what neither proxy has translated.
    fn add_input_guard(&mut self, family: Family, wanted: &Wanted) {
        let guarded = [landing_address_tests(family, wanted), proxy_port_tests(family, wanted)].concat();
        if !guarded.is_empty() {
            let rules = [vec![PASS_TRANSLATED.into()], jump_if_any(&guarded, "DROP")].concat();
            self.add_hooked_chain(Jump { table: "mangle", from: "INPUT", to: GUARD }, rules);
        }
    }

    /// Adds the guards, and the jumps to them at the end of the entry points.
    fn add_nat_guards(&mut self, family: Family, features: Features, wanted: &Wanted) {
        for chain in [PREROUTING, OUTPUT] {
            let rules = self.nat_chain(chain);
            rules.extend(jump_if_any(&landing_address_tests(family, wanted), LANDING_GUARD));
            rules.extend(jump_if_any(&local_address_tests(family, features, &wanted.host), GUARD));
        }
        let node_address = node_address(family, &wanted.host);
        let turn_away = dnat(node_address, CLOSED_PORT);
        *self.nat_chain(GUARD) =
            proxy_port_tests(family, wanted).iter().map(|test| format!("{test} {turn_away}")).collect();
        if wanted.landing_address(family).is_some() {
            let guard = self.nat_chain(LANDING_GUARD);
            guard.extend(Protocol::ALL.map(|protocol| format!("-p {} {turn_away}", protocol.keyword())));
            // Any other protocol meets the filters as if its client had dialled the node.
            guard.push(format!("-j DNAT --to-destination {node_address}"));
        }
    }

    /// Every packet passes the table `raw`, so we have chains there only while a frontend needs them.
    fn add_orphans(&mut self, family: Family, wanted: &Wanted) {
        let frontends = lease_rules::udp_frontends(family, wanted);
        if frontends.is_empty() {
            return;
        }
        let mut rules = vec!["! -p udp -j RETURN".to_owned()];
        let mut node_ports = Vec::new();
        for frontend in frontends {
            let chain = if frontend.ip().is_unspecified() { &mut node_ports } else { &mut rules };
            chain.push(format!("{} {}", frontend_test(Protocol::Udp, frontend), lease_rules::orphan_if_lapsed(family)));
        }
        if !node_ports.is_empty() {
            rules.extend(jump_if_any(&node_port_tests(family, &wanted.host), ORPHAN_NODE_PORTS));
            self.chains.insert(("raw".into(), ORPHAN_NODE_PORTS.into()), node_ports);
        }
        self.chains.insert(("raw".into(), ORPHANS.into()), rules);
        self.jumps.extend(["PREROUTING", "OUTPUT"].map(|from| Jump { table: "raw", from, to: ORPHANS }));
    }

    pub fn has_chains_in(&self, table: &str) -> bool {
        self.jumps.iter().any(|jump| jump.table == table)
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
            if rank == Rank::Beside
                && let Some(index) = position::kube_proxy_above(jump, found)
            {
                if jump.position(found).is_some() {
                    script.delete(jump);
                }
                script.insert_at(jump, index);
                continue;
            }
            match jump.position(found) {
                None if position::leads_to_redirects(jump) && rank == Rank::AfterRunningKubeProxy => {
                    script.append(jump)
                }
                // The first CT rule that matches decides, and another's NOTRACK, such as a DNS cache's, must still
                // hold.
                None if jump.table == "raw" => script.append(jump),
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
    use crate::intercept::iptables::read_back::{guarded_ports, redirects_in};
    use crate::intercept::wanted::Delta;
    use crate::intercept::xtables::parse;
    use crate::listeners::Batch;
    use crate::model::RedirectMatch;

    const ALL: Features = Features {
        address_type: true,
        marks: true,
        connection_marks: true,
        keep_source: true,
        socket: true,
        input_guard: false,
        lease: false,
        zones: false,
    };
    const BESIDE: Features = Features { input_guard: true, lease: true, zones: true, ..ALL };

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

    /// All is `always` but for TCP to the cluster IP in IPv4. There is a node port for UDP too.
    fn beside() -> Wanted {
        let mut wanted = Wanted { rank: Rank::Beside, ..Wanted::example_with_landing() };
        let udp = |address: &str| RedirectMatch {
            protocol: Protocol::Udp,
            address: address.parse().unwrap(),
            outside: false,
        };
        let dns = wanted.redirects[&udp("10.96.0.10:53")];
        let set = ["0.0.0.0:30053", "[fd96::a]:53"].map(|address| (udp(address), dns)).into();
        wanted.apply(Batch { set, ..Batch::default() }, &mut Delta::default());
        for (redirect, target) in &mut wanted.redirects {
            if redirect.address != "10.96.0.10:80".parse().unwrap() {
                target.duty = Duty::Always;
            }
        }
        wanted
    }

    fn script(family: Family, features: Features, wanted: &Wanted, found: &str) -> String {
        Layout::new(family, features, wanted).full_sync_script(&parse(found).chains, wanted.rank).text()
    }

    #[test]
    fn beside_kube_proxy() {
        let text = Family::ALL.map(|family| script(family, BESIDE, &beside(), "")).concat();
        // The other golden files have the buckets.
        let is_shown = |line: &&str| !line.contains("SERVICES-") || line.contains("DNAT");
        insta::assert_snapshot!(text.lines().filter(is_shown).collect::<Vec<_>>().join("\n"));
    }

    #[test]
    fn leased_redirects_read_back() {
        let found = |family| parse(&script(family, BESIDE, &beside(), "")).chains;
        let read = Family::ALL.into_iter().flat_map(|family| redirects_in(family, &found(family)));
        let written = beside().redirects.into_iter().map(|(redirect, target)| (redirect, target.port));
        assert_eq!(read.collect::<BTreeMap<_, _>>(), written.collect());
    }

    #[test]
    fn a_drain_or_a_kernel_without_a_lease_leaves_only_what_is_ours_alone() {
        let stopped = Wanted { has_stopped: true, ..beside() };
        for (features, wanted) in [(BESIDE, stopped), (ALL, beside())] {
            let text = script(Family::V4, features, &wanted, "");
            let found = parse(&text).chains;
            let frontends: Vec<_> =
                redirects_in(Family::V4, &found).keys().map(|key| key.address.to_string()).collect();
            assert_eq!(frontends, ["10.96.0.10:80"]);
            assert!(!text.lines().any(|rule| rule.contains("--rcheck") && rule.contains("DNAT")), "{text}");
            assert!(!text.contains("LOCAL -j RETURN"), "{text}");
            assert_eq!(text.contains("--zone-orig"), wanted.has_stopped, "a drain may end in a kill: {text}");
            let ports = wanted.proxy_ports.into_keys().filter(|port| port.family == Family::V4);
            assert_eq!(guarded_ports(Family::V4, &found), ports.collect());
        }
    }

    #[test]
    fn a_change_of_duty_alone_changes_the_rules() {
        let mut wanted = beside();
        let before = Layout::new(Family::V4, BESIDE, &wanted);
        for target in wanted.redirects.values_mut() {
            target.duty = Duty::Always;
        }
        let text = Layout::new(Family::V4, BESIDE, &wanted).update_script(&before).text();
        assert!(
            text.contains("-A KUBE-SPLICE-SERVICES-A -d 10.96.0.10 -p tcp --dport 80 -m recent --rcheck"),
            "{text}"
        );
    }

    #[test]
    fn our_jump_goes_just_above_kube_proxys() {
        const MOVE: [&str; 2] = ["-D OUTPUT -j KUBE-SPLICE-OUTPUT", "-I OUTPUT 2 -j KUBE-SPLICE-OUTPUT"];
        for (targets, expected) in [
            (&["PLUGIN"][..], &["-I OUTPUT -j KUBE-SPLICE-OUTPUT"][..]),
            (&["PLUGIN", "KUBE-SERVICES"], &MOVE[1..]),
            (&["PLUGIN", "KUBE-SERVICES", "DOCKER", OUTPUT], &MOVE),
            (&["PLUGIN", OUTPUT, "KUBE-SERVICES"], &[]),
        ] {
            let rules: Vec<_> = targets.iter().map(|target| format!("-A OUTPUT -j {target}")).collect();
            let text = script(Family::V4, BESIDE, &beside(), &format!("*nat\n{}", rules.join("\n")));
            let nat = text.lines().skip_while(|line| *line != "*nat").take_while(|line| *line != "COMMIT");
            assert_eq!(nat.filter(|line| line.contains(" OUTPUT ")).collect::<Vec<_>>(), expected, "{targets:?}");
        }
    }
}
