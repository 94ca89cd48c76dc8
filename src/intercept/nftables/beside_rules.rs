//! The rules that decide, beside kube-proxy, which packets get as far as our redirects, and that watch the rest.
//!
//! A healthy connection meets a few lookups with its first packet, and one test of its conntrack status with each
//! other.

use super::beside_layout::{self as layout, ANSWERED_TIMEOUT, FORMAT_CHAIN, Gate};
use super::taken_udp::{TakenUdp, UdpFeatures};
use crate::intercept::lease;
use crate::intercept::wanted::Wanted;
use crate::model::{Coverage, Family, Protocol};
use crate::sys::netlink::nftables::Field::{self, DestinationAddress, DestinationPort, SourceAddress, SourcePort};
use crate::sys::netlink::nftables::{
    Action, AnyOf, ChainSpec, ChainType, Direction, Hook, KeyType, Mark, Match, RuleSpec, SetOperation, SetSpec,
    Verdict,
};

/// By this priority an answer has passed the node's filters, and has the Service's address as its source again.
const AFTER_SOURCE_NAT: i32 = 200;

/// What the kernel can do beside kube-proxy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BesideFeatures {
    pub coverage: Coverage,
    pub udp: UdpFeatures,
}

pub struct BesideRules<'a> {
    pub family: Family,
    pub features: BesideFeatures,
    pub wanted: &'a Wanted,
}

fn is_udp() -> Match {
    Match::Protocol(AnyOf::one(Protocol::Udp))
}

fn change(operation: SetOperation, set: SetSpec) -> Action {
    Action::ChangeSet { operation, set, key: set.key }
}

impl BesideRules<'_> {
    fn has_lease(&self) -> bool {
        self.features.coverage.has_lease()
    }

    fn watches(&self) -> bool {
        self.features.coverage == Coverage::OnFailure
    }

    pub fn taken_udp(&self) -> Option<TakenUdp<'_>> {
        let rules = TakenUdp { family: self.family, features: self.features.udp, wanted: self.wanted };
        (self.has_lease() && self.wanted.takes_udp).then_some(rules)
    }

    fn key(&self, fields: &'static [Field]) -> KeyType {
        KeyType::Fields(self.family, fields)
    }

    pub fn sets(&self) -> Vec<SetSpec> {
        let family = self.family;
        let mut gates = vec![Gate::Labelled, Gate::Always];
        let mut sets = Vec::new();
        if self.has_lease() {
            sets.push(layout::lease(family));
        }
        if self.watches() {
            gates.extend([Gate::Taken, Gate::TakenClients, Gate::Watched]);
            sets.extend([layout::waiting(family), layout::answering(family)]);
        }
        sets.extend(self.taken_udp().iter().flat_map(TakenUdp::sets));
        sets.extend(gates.into_iter().flat_map(Gate::sets).map(|set| set.spec(family)));
        sets
    }

    /// The rule that `lease::renew` aims at. Dropping the packet leaves no conntrack entry, and tells the sender.
    pub fn renewal(&self) -> Option<RuleSpec> {
        let is_renewal = [
            Match::MarkIs(Mark::Packet, self.wanted.marks.dial()),
            Match::DestinationIn(AnyOf::one(self.family.loopback().into())),
            Match::DestinationPort(AnyOf::one(lease::PORT..=lease::PORT)),
        ];
        let renew = vec![change(SetOperation::Update, layout::lease(self.family)), Verdict::Drop.into()];
        self.has_lease().then(|| RuleSpec::new(is_renewal, Action::All(renew)))
    }

    /// The rules of a NAT chain that send what is ours to the chain `redirects`, and leave the rest to kube-proxy.
    pub fn gates(&self, redirects: &str) -> Vec<RuleSpec> {
        let take = Action::from(Verdict::Goto(redirects.into()));
        let mut rules = self.gate(Gate::Labelled, &take);
        // During a drain, the lease goes on only so that open UDP flows stay with us.
        if !self.has_lease() || self.wanted.has_stopped {
            return rules;
        }
        rules.push(RuleSpec::new([Match::NotInSet(layout::lease(self.family))], Verdict::Return));
        rules.extend(self.gate(Gate::Always, &take));
        if self.watches() {
            rules.extend(self.gate(Gate::Taken, &take));
            rules.extend(self.gate(Gate::TakenClients, &take));
            rules.extend(self.gate(Gate::Watched, &change(SetOperation::Add, layout::waiting(self.family))));
        }
        rules
    }

    fn gate(&self, gate: Gate, action: &Action) -> Vec<RuleSpec> {
        let [with_address, node_ports] = gate.sets().map(|set| Match::InSet(set.spec(self.family)));
        let mut rules = vec![RuleSpec::new([with_address], action.clone())];
        let nets = self.wanted.host.node_port_nets.iter().copied().filter(|net| self.family.holds(net));
        if let Some(nets) = AnyOf::new(nets) {
            rules.push(RuleSpec::new([Match::DestinationIn(nets), node_ports], action.clone()));
        }
        rules
    }

    pub fn chains(&self) -> Vec<ChainSpec> {
        let mut chains = vec![ChainSpec::regular(FORMAT_CHAIN, Vec::new())];
        if self.watches() {
            chains.extend(self.answer_chains());
        }
        chains.extend(self.taken_udp().iter().flat_map(TakenUdp::chains));
        chains
    }

    /// Takes a connection out of `waiting` when its answer leaves the node or is delivered on it. A RST is an answer.
    /// An ICMP error is not, as firewalls send those, and its protocol keeps it from matching.
    fn answer_chains(&self) -> [ChainSpec; 3] {
        const ANSWERS: &str = "answers";
        let flow = self.key(&[DestinationAddress, DestinationPort, SourceAddress, Field::Protocol, SourcePort]);
        let sender = self.key(&[SourceAddress, Field::Protocol, SourcePort]);
        let waiting = layout::waiting(self.family);
        let answers = vec![
            RuleSpec::new(
                [Match::InSet(SetSpec { key: flow, ..waiting })],
                Action::ChangeSet { operation: SetOperation::UpdateFor(ANSWERED_TIMEOUT), set: waiting, key: flow },
            ),
            RuleSpec::new(
                [is_udp(), Match::DestinationWasTranslated],
                Action::ChangeSet { operation: SetOperation::Add, set: layout::answering(self.family), key: sender },
            ),
        ];
        let is_early_reply = [Match::IsNotAssured, Match::Direction(Direction::Reply)];
        let jump = vec![RuleSpec::new(is_early_reply, Verdict::Goto(ANSWERS.into()))];
        [
            ChainSpec::regular(ANSWERS, answers),
            ChainSpec::base("answers-out", ChainType::Filter, Hook::Postrouting, AFTER_SOURCE_NAT, jump.clone()),
            ChainSpec::base("answers-in", ChainType::Filter, Hook::Input, AFTER_SOURCE_NAT, jump),
        ]
    }
}
