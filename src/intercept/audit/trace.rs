//! Follows a packet through the node's rules, as the kernel would, and notes each rule that stops it.
//!
//! Nothing is sent. Where a condition can't be judged, the packet goes on, and what comes of that rule, or of a later
//! one that the packet may no longer reach, is only a possibility.

use std::net::{IpAddr, SocketAddr};

use super::packet::{End, Met, Packet};
use super::stop::{Effect, Stop};
use crate::intercept::kube_proxy;
use crate::intercept::names::{
    BEFORE_HOST_PORTS, CHAIN_PREFIX, IPTABLES_FIREWALL_CHAIN, NFTABLES_FIREWALL_CHAIN, TABLE,
};
use crate::intercept::ruleset::{Action, Chain, Field, NetfilterRule, Ruleset, Table};
use crate::model::Family;
use crate::sys::netlink::nftables::{Base, Hook};
use crate::sys::netlink::route::LOOPBACK_INDEX;

/// Jumps are followed to this depth. The kernel allows 16 nested jumps in nftables.
const MAX_DEPTH: usize = 64;
/// At most this many rules are looked at for one connection, and nothing is found after that. Chains that jump to the
/// same chains can multiply the work without bound.
const MAX_STEPS: usize = 200_000;

/// What must become of a connection, besides not being dropped.
#[derive(Clone, Copy, Debug)]
pub enum Goal {
    /// Nothing more is asked, as for an ordinary dial.
    Pass,
    /// The connection must reach the address that it is sent to, as in the `direct` mode.
    Arrive,
    /// Our NAT rule must get to send the connection to this address.
    Redirect {
        ip: Option<IpAddr>,
        port: u16,
        /// The connection is for an external address that the node has, which our rules may take ahead of host ports.
        is_for_own_address: bool,
    },
    /// The connection's reply must have this mark when it is routed.
    MarkReply(u32),
    /// The connection's conntrack entry gives it the client's address for the node's, and must get to see the reply.
    SourceNat { node: End, client: End },
    /// The connection is kube-proxy's, whose DNAT sends it to this endpoint.
    Translate { endpoint: SocketAddr, is_local: bool },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Returned,
    Accepted,
    Stopped,
}

/// How a packet leaves a chain.
#[derive(Clone, Copy)]
struct Exit {
    /// The verdict that the packet gets if no doubtful rule applies to it.
    verdict: Verdict,
    /// No doubtful rule can have made the packet return before it got that verdict.
    is_definite: bool,
}

impl Exit {
    fn definite(verdict: Verdict) -> Self {
        Self { verdict, is_definite: true }
    }
}

/// The state of a walk through one base chain.
struct Walk<'a> {
    table: &'a Table,
    base: Base,
    /// The base chain, and the chains that jumps have led through to the present rule.
    path: Vec<&'a str>,
    /// The chain of ours that the base chain has yet to jump to.
    ahead_of: Option<&'a str>,
    /// An earlier rule may have accepted the packet, so no later one is sure to see it.
    may_be_accepted: bool,
}

impl Walk<'_> {
    fn is_in_our_chain(&self) -> bool {
        self.table.id.name == TABLE || self.path.iter().any(|chain| chain.starts_with(CHAIN_PREFIX))
    }
}

/// One connection on its path through the hooks.
pub struct Trace<'a> {
    ruleset: &'a Ruleset,
    family: Family,
    goal: Goal,
    pub packet: Packet,
    /// Only the first hook of a connection's first packet runs the chains that can change its destination.
    runs_nat_chains: bool,
    is_reply: bool,
    /// The last foreign rule that changed a mark, which is to blame if a reply ends up with the wrong one.
    last_mark_change: Option<Stop<'a>>,
    /// The destinations that rules have, or may have, given the connection, in the rules' words.
    pub steered_to: Vec<&'a str>,
    steps: usize,
    stops: Vec<Stop<'a>>,
}

impl<'a> Trace<'a> {
    pub fn new(ruleset: &'a Ruleset, family: Family, packet: Packet, goal: Goal) -> Self {
        Self {
            ruleset,
            family,
            goal,
            packet,
            runs_nat_chains: !matches!(goal, Goal::SourceNat { .. }),
            is_reply: false,
            last_mark_change: None,
            steered_to: Vec::new(),
            steps: 0,
            stops: Vec::new(),
        }
    }

    /// How many rules have been looked at.
    pub fn steps(&self) -> usize {
        self.steps
    }

    /// The last stop is the only one that can be certain.
    pub fn into_stops(self) -> Vec<Stop<'a>> {
        self.stops
    }

    fn is_blocked(&self) -> bool {
        self.stops.last().is_some_and(|stop| stop.is_certain)
    }

    /// Goes on with the first reply.
    pub fn turn_around(&mut self) {
        self.packet.reverse();
        self.is_reply = true;
    }

    /// Takes the packet through all base chains at one hook.
    pub fn cross(&mut self, hook: Hook) {
        // Our own rule is missing, which the rules thread is about to repair. The packet is not for this node then.
        if matches!(self.goal, Goal::Redirect { .. }) && !self.runs_nat_chains && !self.packet.is_redirected() {
            return;
        }
        for (table, name, chain, base) in self.base_chains(hook) {
            if self.is_blocked() {
                return;
            }
            self.apply_source_nat(hook, base.priority);
            if !base.is_nat && base.priority > libc::NF_IP_PRI_NAT_DST {
                self.translate();
            }
            if base.is_nat && !self.runs_nat_chains {
                continue;
            }
            match (table.id.name == TABLE, base.is_nat) {
                (true, true) if BEFORE_HOST_PORTS.contains(&name) => {
                    if matches!(self.goal, Goal::Redirect { is_for_own_address: true, .. }) {
                        self.redirect();
                    }
                }
                (true, true) => self.redirect(),
                // Our own input chain drops only what was not redirected.
                (true, false) if hook == Hook::Input => {}
                _ => self.walk_base_chain(table, name, chain, base),
            }
        }
        self.apply_source_nat(hook, i32::MAX);
        self.translate();
        self.runs_nat_chains = false;
        if let Goal::MarkReply(mark) = self.goal
            && hook == Hook::Prerouting
            && !self.is_blocked()
            && self.packet.get(Field::Mark).is_some_and(|found| found != mark.into())
            && let Some(stop) = self.last_mark_change.take()
        {
            self.stops.push(stop);
        }
    }

    /// Returns the chains at a hook in the kernel's order. All NAT chains run at the priority of NAT itself, and their
    /// own priorities only order them among themselves.
    fn base_chains(&self, hook: Hook) -> Vec<(&'a Table, &'a str, &'a Chain, Base)> {
        let mut found = Vec::new();
        let tables = self.ruleset.tables.iter().filter(|table| table.serves(self.family));
        for table in tables.filter(|table| table.id.name != kube_proxy::TABLE) {
            for name in &table.base_chains {
                let chain = &table.chains[name];
                if let Some(base) = chain.base
                    && base.hook == hook
                {
                    found.push((table, name.as_str(), chain, base));
                }
            }
        }
        found.sort_by_key(|(.., base)| {
            (if base.is_nat { libc::NF_IP_PRI_NAT_DST } else { base.priority }, base.priority)
        });
        found
    }

    /// Does what the connection's entry has done to the packet by this priority, if that entry has source NAT.
    fn apply_source_nat(&mut self, hook: Hook, priority: i32) {
        let Goal::SourceNat { node, client } = self.goal else { return };
        match hook {
            Hook::Postrouting if priority > libc::NF_IP_PRI_NAT_SRC => self.packet.set_translated_end(client),
            Hook::Prerouting if priority > libc::NF_IP_PRI_NAT_DST => self.packet.set_translated_end(node),
            _ => {}
        }
    }

    /// Does what kube-proxy's DNAT would do, unless that has been done.
    fn translate(&mut self) {
        if let Goal::Translate { endpoint, is_local } = self.goal
            && self.runs_nat_chains
        {
            self.packet.translate(End { ip: Some(endpoint.ip()), is_local }, endpoint.port());
            self.runs_nat_chains = false;
        }
    }

    /// Does what our own NAT rule would do.
    fn redirect(&mut self) {
        if let Goal::Redirect { ip, port, .. } = self.goal {
            self.packet.redirect(ip, port);
            self.runs_nat_chains = false;
        }
    }

    fn walk_base_chain(&mut self, table: &'a Table, name: &'a str, chain: &'a Chain, base: Base) {
        let ahead_of =
            chain.rules.iter().filter_map(NetfilterRule::target).find(|target| target.starts_with(CHAIN_PREFIX));
        let mut walk = Walk { table, base, path: vec![name], ahead_of, may_be_accepted: false };
        let exit = self.walk(&mut walk, chain, true);
        if exit.verdict == Verdict::Returned && base.drops_by_default {
            self.note_stop(&walk, Effect::Drops, true);
        }
    }

    /// Takes the packet through the rules of one chain. `is_reached` says that it is sure to get to this chain.
    fn walk(&mut self, walk: &mut Walk<'a>, chain: &'a Chain, is_reached: bool) -> Exit {
        let mut may_have_returned = false;
        for rule in &chain.rules {
            self.steps += 1;
            if self.steps > MAX_STEPS {
                walk.may_be_accepted = true;
                return Exit { verdict: Verdict::Accepted, is_definite: false };
            }
            let met = self.packet.meets(&rule.matches);
            if met == Met::No {
                continue;
            }
            let applies = is_reached && !may_have_returned && met == Met::Yes;
            let Some(Exit { verdict, is_definite }) =
                rule.actions.iter().find_map(|action| self.act(walk, action, applies))
            else {
                continue;
            };
            if verdict == Verdict::Returned && walk.path.len() == 1 {
                self.note_early_end(walk, applies);
            }
            // After a goto, a packet that returns does not come back to this chain.
            let is_goto = rule.actions.iter().any(|action| matches!(action, Action::Goto(_)));
            if met == Met::Yes && (is_definite || is_goto) {
                return Exit { verdict, is_definite: is_definite && !may_have_returned };
            }
            may_have_returned |= verdict == Verdict::Returned || (is_goto && !is_definite);
        }
        Exit::definite(Verdict::Returned)
    }

    /// Carries out one action, and returns `None` if the packet goes on to the next.
    /// `applies` says that the rule is sure to see and match it.
    fn act(&mut self, walk: &mut Walk<'a>, action: &'a Action, applies: bool) -> Option<Exit> {
        match action {
            Action::Accept => {
                self.note_early_end(walk, applies);
                walk.may_be_accepted = true;
                Some(Exit::definite(Verdict::Accepted))
            }
            Action::Return => Some(Exit::definite(Verdict::Returned)),
            Action::Drop => {
                self.note_stop(walk, Effect::Drops, applies);
                Some(Exit::definite(Verdict::Stopped))
            }
            Action::Queue => {
                self.note_stop(walk, Effect::Queues, false);
                walk.may_be_accepted = true;
                Some(Exit::definite(Verdict::Accepted))
            }
            Action::Steer(destination) => {
                self.steered_to.push(destination);
                if matches!(self.goal, Goal::Arrive | Goal::Redirect { .. }) && !self.is_reply {
                    self.note_stop(walk, Effect::Steers, applies);
                }
                walk.may_be_accepted = true;
                Some(Exit::definite(Verdict::Accepted))
            }
            Action::NoTrack => {
                // A packet that has come round through loopback keeps the entry that it got on its way out.
                let is_looped_back = walk.base.hook == Hook::Prerouting
                    && self.packet.get(Field::InIndex) == Some(LOOPBACK_INDEX.into());
                if matches!(
                    self.goal,
                    Goal::Redirect { .. } | Goal::MarkReply(_) | Goal::SourceNat { .. } | Goal::Translate { .. }
                ) && !is_looped_back
                {
                    self.note_stop(walk, Effect::Untracks, applies);
                }
                None
            }
            Action::Jump(chain) => self.jump(walk, chain, applies).filter(|exit| exit.verdict != Verdict::Returned),
            Action::Goto(chain) => self.jump(walk, chain, applies),
            Action::SetMark { field, keep, xor } => {
                self.packet.set_mark(*field, *keep, *xor, applies && !walk.may_be_accepted);
                self.note_mark_change(walk, applies);
                None
            }
            Action::CopyMark { field, mask } => {
                self.packet.copy_mark(*field, *mask, applies && !walk.may_be_accepted);
                self.note_mark_change(walk, applies);
                None
            }
            Action::SourceNat(_) | Action::Other(_) => None,
        }
    }

    fn jump(&mut self, walk: &mut Walk<'a>, name: &'a str, applies: bool) -> Option<Exit> {
        if name.starts_with(CHAIN_PREFIX) {
            walk.ahead_of = None;
        }
        // Our chains that list Services and ports are not walked, but assumed to be right: the rules thread checks what
        // they hold.
        let is_firewall = [IPTABLES_FIREWALL_CHAIN, NFTABLES_FIREWALL_CHAIN].contains(&name);
        if is_firewall || (walk.base.is_nat && name.starts_with(CHAIN_PREFIX)) {
            if walk.base.is_nat {
                self.redirect();
            }
            walk.may_be_accepted |= self.packet.is_redirected();
            return self.packet.is_redirected().then_some(Exit::definite(Verdict::Accepted));
        }
        // kube-proxy's rules are reported as a whole, and removed once it has stopped. Beside it, ours come first.
        let is_kube_proxys_connection = matches!(self.goal, Goal::Translate { .. });
        if (kube_proxy::steers_services(name) && !is_kube_proxys_connection) || walk.path.len() >= MAX_DEPTH {
            return None;
        }
        let chain = walk.table.chains.get(name)?;
        walk.path.push(name);
        let exit = self.walk(walk, chain, applies);
        walk.path.pop();
        Some(exit)
    }

    /// Leaving a base chain early matters only if a jump of ours, which this connection needs, is still to come.
    fn note_early_end(&mut self, walk: &Walk<'a>, applies: bool) {
        let needs_our_chain = match self.goal {
            Goal::Redirect { .. } => walk.base.is_nat,
            // Our chains that come before conntrack are for the lease, and mark nothing.
            Goal::MarkReply(_) if walk.base.priority < libc::NF_IP_PRI_CONNTRACK => false,
            Goal::MarkReply(_) => !walk.base.is_nat && walk.base.hook != Hook::Input,
            Goal::Pass | Goal::Arrive | Goal::SourceNat { .. } | Goal::Translate { .. } => false,
        };
        if needs_our_chain && walk.ahead_of.is_some() {
            self.note_stop(walk, Effect::SkipsOurRule, applies);
        }
    }

    fn note_mark_change(&mut self, walk: &Walk<'a>, applies: bool) {
        if matches!(self.goal, Goal::MarkReply(_)) && applies && !walk.is_in_our_chain() {
            self.last_mark_change = Some(self.describe(walk, Effect::ChangesMark, true));
        }
    }

    fn note_stop(&mut self, walk: &Walk<'a>, effect: Effect, applies: bool) {
        // Our own rules drop only what they are meant to, by conditions that can't be judged here, such as the lease.
        if !self.is_blocked() && !walk.is_in_our_chain() {
            self.stops.push(self.describe(walk, effect, applies));
        }
    }

    fn describe(&self, walk: &Walk<'a>, effect: Effect, applies: bool) -> Stop<'a> {
        Stop {
            table: walk.table,
            hook: walk.base.hook,
            path: walk.path.clone(),
            effect,
            is_certain: applies && !walk.may_be_accepted,
            ahead_of: walk.ahead_of,
            is_reply: self.is_reply,
            is_redirected: self.packet.is_redirected(),
            precedes_conntrack: walk.base.priority < libc::NF_IP_PRI_CONNTRACK,
            source_port: self.packet.get(Field::SourcePort).and_then(|port| port.try_into().ok()),
        }
    }
}

#[cfg(test)]
mod tests;
