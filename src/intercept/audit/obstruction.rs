//! A foreign chain that keeps Services from working.

use super::bypass::BypassCommand;
use super::connections::{Connection, Leg};
use super::stop::{Effect, Stop};
use crate::intercept::ruleset::ChainPath;

const CALICO_CHAIN_PREFIX: &str = "cali-";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Obstruction {
    /// The base chain, and the jumps that lead on to the rule.
    pub chain: ChainPath,
    /// The same path as far as the first jump, which is the same for all the pods that a plugin has chains for.
    pub entry: ChainPath,
    /// The path leads through a chain of Calico's.
    pub is_calicos: bool,
    pub effect: Effect,
    /// Every condition that leads to the rule could be judged.
    pub is_certain: bool,
    /// One of the connections that the rule hits.
    pub example: Connection,
    pub hits_replies: bool,
    /// The rule stands above a jump of ours in the same chain.
    pub is_above_ours: bool,
    /// The command that gets the example past the rule. There is none if a name in it could not safely be typed.
    pub command: Option<BypassCommand>,
}

impl Obstruction {
    pub(super) fn new(stop: &Stop, example: Connection) -> Self {
        let our_chain = if our_chain_would_accept(stop, example) { stop.ahead_of } else { None };
        Self {
            chain: stop.table.path(&stop.path),
            entry: stop.entry(),
            is_calicos: stop.path.iter().any(|chain| chain.starts_with(CALICO_CHAIN_PREFIX)),
            effect: stop.effect,
            is_certain: stop.is_certain,
            example,
            hits_replies: stop.is_reply,
            is_above_ours: our_chain.is_some(),
            command: BypassCommand::new(stop, example, our_chain),
        }
    }
}

/// Whether it would help to jump to our chain first. Our chains take the first packets of Services, and mark replies.
/// They accept no dial.
fn our_chain_would_accept(stop: &Stop, example: Connection) -> bool {
    match example.leg {
        Leg::First(_) => !stop.is_reply && (stop.is_redirected || stop.table.id.name == "nat"),
        Leg::DialAsClient => stop.effect == Effect::SkipsOurRule,
        Leg::Dial => false,
    }
}
