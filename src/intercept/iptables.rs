//! The `iptables` way: chains of our own, written with `iptables-restore --noflush`.

mod render;

use std::collections::BTreeMap;

pub use render::captures_in;
use render::{Features, Ruleset};

use super::firewall::ACCEPT_CHAIN;
use super::xtables::{Chains, Flavour, OUR_PREFIX, Script, Xtables, reached};
use super::{Capabilities, Delta, Error, Interceptor, Reach, Wanted, keep_source};
use crate::model::{Capture, Family, Way};

const PROBE_CHAIN: &str = "KUBE-SPLICE-PROBE";

struct Stack {
    tool: Xtables,
    features: Features,
    /// What was last written.
    written: Ruleset,
}

pub struct Iptables {
    capabilities: Capabilities,
    stacks: Vec<Stack>,
}

/// Whether a chain belongs to this way. The firewall's chain serves the `nftables` way too.
pub fn is_ours(chain: &str) -> bool {
    chain.starts_with(OUR_PREFIX) && chain != ACCEPT_CHAIN
}

impl Iptables {
    pub fn probe(families: &[Family]) -> Result<Self, Error> {
        let family = families.first().copied().unwrap_or(Family::V4);
        let mut flavours = [Flavour::Nft, Flavour::Legacy, Flavour::Plain];
        flavours.sort_by_cached_key(|flavour| std::cmp::Reverse(use_by_host(Xtables { flavour: *flavour, family })));
        let mut causes = Vec::new();
        for flavour in flavours {
            match Stack::probe(Xtables { flavour, family }) {
                Ok(first) => {
                    let others = families
                        .iter()
                        .skip(1)
                        .filter_map(|family| Stack::probe(Xtables { flavour, family: *family }).ok());
                    return Ok(Self::new([first].into_iter().chain(others).collect()));
                }
                Err(cause) => causes.push(cause.to_string()),
            }
        }
        Err(Error::NoFlavour(causes.join("; ")))
    }

    fn new(stacks: Vec<Stack>) -> Self {
        let with =
            |has: fn(&Features) -> bool| stacks.iter().filter(|s| has(&s.features)).map(|s| s.tool.family).collect();
        let capabilities = Capabilities {
            way: Way::Iptables,
            detail: stacks[0].tool.program(),
            families: with(|_| true),
            reach: Reach::Ports,
            bypass: with(|features| features.marks),
            keep_source: with(|features| features.keep_source),
            marks_input: stacks[0].features.marks,
        };
        Self { capabilities, stacks }
    }
}

/// How strongly the rules that are there suggest that this flavour is the host's. Our own come first, so that a
/// restart stays where it was, and then the kubelet's hint.
fn use_by_host(tool: Xtables) -> (bool, bool, usize) {
    let chains =
        if tool.flavour == Flavour::Plain { Chains::new() } else { tool.save(None).unwrap_or_default().chains };
    let has = |test: fn(&str) -> bool| chains.keys().any(|(_, chain)| test(chain));
    (has(is_ours), has(|chain| chain == "KUBE-IPTABLES-HINT"), chains.values().map(Vec::len).sum())
}

impl Stack {
    /// Each trial is a real chain that nothing jumps to.
    fn probe(tool: Xtables) -> Result<Self, Error> {
        let works = |features: Features| {
            let (mut make, mut remove, mut made) = (Script::default(), Script::default(), Chains::new());
            for (table, rules) in render::trial(tool.family, features) {
                make.set_chain(table, PROBE_CHAIN, &rules);
                made.insert((table.into(), PROBE_CHAIN.into()), Vec::new());
            }
            remove.remove(&made, |_, _| true);
            let result = tool.restore(&make);
            let _ = tool.restore(&remove);
            result
        };
        let all = Features { address_type: true, conntrack: true, marks: true, keep_source: true };
        let mut features = if works(all).is_ok() {
            all
        } else {
            let bare = Features::default();
            works(bare)?;
            Features {
                address_type: works(Features { address_type: true, ..bare }).is_ok(),
                conntrack: works(Features { conntrack: true, ..bare }).is_ok(),
                marks: works(Features { marks: true, ..bare }).is_ok(),
                keep_source: works(Features { address_type: false, ..all }).is_ok(),
            }
        };
        features.keep_source &= keep_source::is_possible(tool.family);
        tool.save(Some("nat"))?;
        Ok(Self { tool, features, written: Ruleset::default() })
    }

    fn read(&self, ruleset: &Ruleset) -> Result<Chains, Error> {
        let mut found = Chains::new();
        for table in
            ["nat", "mangle", "filter"].into_iter().filter(|t| ruleset.jumps.iter().any(|jump| jump.table == *t))
        {
            found.append(&mut self.tool.save(Some(table))?.chains);
        }
        Ok(found)
    }

    fn in_force(&self, wanted: &Wanted) -> Result<BTreeMap<Capture, u16>, Error> {
        let (family, found) = (self.tool.family, self.tool.save(Some("nat"))?.chains);
        let [incoming, own] = ["PREROUTING", "OUTPUT"].map(|hook| captures_in(family, &reached(&found, "nat", hook)));
        // Nothing is meant to lead to the node ports of a family that nodePortAddresses leaves out.
        let has_node_ports = wanted.host.node_port_nets.iter().any(|net| family.holds(net));
        let mut captures = captures_in(family, &found);
        captures.retain(|capture, _| {
            (incoming.contains_key(capture) && (capture.outside || own.contains_key(capture)))
                || (capture.is_node_port() && !has_node_ports)
        });
        Ok(captures)
    }

    fn write(&mut self, wanted: &Wanted, afresh: bool) -> Result<(), Error> {
        let ruleset = Ruleset::new(self.tool.family, self.features, wanted);
        let found = if afresh || ruleset.jumps != self.written.jumps { Some(self.read(&ruleset)?) } else { None };
        self.tool.restore(&ruleset.script(&self.written, found.as_ref()))?;
        self.written = ruleset;
        Ok(())
    }
}

impl Interceptor for Iptables {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn read_back(&mut self) -> BTreeMap<Capture, u16> {
        let read = |stack: &Stack| Some(captures_in(stack.tool.family, &stack.tool.save(Some("nat")).ok()?.chains));
        self.stacks.iter().filter_map(read).flatten().collect()
    }

    fn in_force(&mut self, wanted: &Wanted) -> BTreeMap<Capture, u16> {
        self.stacks.iter().filter_map(|stack| stack.in_force(wanted).ok()).flatten().collect()
    }

    fn install(&mut self, wanted: &Wanted) -> Result<(), Error> {
        self.stacks.iter_mut().try_for_each(|stack| stack.write(wanted, true))
    }

    fn update(&mut self, wanted: &Wanted, _: &Delta) -> Result<(), Error> {
        self.stacks.iter_mut().try_for_each(|stack| stack.write(wanted, false))
    }

    fn is_intact(&mut self, _: &Wanted, suspect: bool) -> bool {
        !suspect
            || self.stacks.iter().all(|stack| {
                stack.read(&stack.written).is_ok_and(|found| stack.written.is_in(stack.tool.family, &found))
            })
    }
}
