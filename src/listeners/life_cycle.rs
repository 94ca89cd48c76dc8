//! The life of one listener, as a pure function from events to actions.
//!
//! The owner calls [`step`] with an event, and carries out the action that it gets back. The outcome of that action, if
//! it has one, is the next event. [`Event::Wanted`] or [`Event::Unwanted`] comes again whenever the Service port, the
//! node or the state of the rules has changed, so neither is ever missed.
//!
//! ```text
//!                 ┌─ a new proxy port ──► AwaitingRules ─┐        not wanted
//! Closed ─ Bind ──┼─ an earlier one ────► Inherited ─────┼─► Serving ─────► AwaitingRuleRemoval ─ Close ─► Closed
//!   ▲             ├─ the frontend itself ────────────────┘           ◄─────
//!   └─ Failed ◄───┘                                              wanted again
//! ```
//!
//! A listener that is not wanted goes to `AwaitingRuleRemoval` from `AwaitingRules` too. It is closed at once if it is
//! `Inherited` or on a frontend. From any phase it is closed at once if its Service port is removed, it is evicted, or
//! an action fails.

use super::batch::BatchId;
use super::error::ListenError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The listener has no socket, and needs none.
    Closed,
    /// The listener has no socket. The next [`Event::Wanted`] tries again.
    Failed(ListenError),
    Open(BoundTo, Phase),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BoundTo {
    ProxyPort(u16),
    /// The frontend's own address, on this port.
    Frontend(u16),
}

impl BoundTo {
    pub fn port(self) -> u16 {
        match self {
            Self::ProxyPort(port) | Self::Frontend(port) => port,
        }
    }
}

/// How an open listener stands to the kernel's rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// An earlier process's rules and conntrack entries lead to this proxy port, and may bring it another Service's
    /// flows. Until our first rules have been tried, it refuses TCP clients and drops datagrams.
    Inherited,
    /// This batch has the rules that lead traffic to the proxy port, and that guard the port against clients who dial
    /// it directly. The listener is ready for that traffic already, unless the rules fail.
    AwaitingRules(BatchId),
    Serving,
    /// The Service port no longer needs the listener, but rules lead to it until `removed_in` is in force. `added_in`
    /// is the batch that brought those rules, for as long as that is not in force either. The listener has no plan any
    /// more, so it keeps its last admission.
    AwaitingRuleRemoval {
        added_in: Option<BatchId>,
        removed_in: BatchId,
    },
}

/// The state of the kernel's rules for the listener's address family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RulesStatus {
    NotYetTried,
    /// Every batch up to this one is in force.
    InForce(BatchId),
    Failing,
}

impl RulesStatus {
    fn has(self, batch: BatchId) -> bool {
        matches!(self, Self::InForce(last) if batch <= last)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub status: RulesStatus,
    /// The batch that will carry whatever this step changes.
    pub next_batch: BatchId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The Service port's plan has this listener. It needs no socket if a closed port does its job.
    Wanted {
        needs_socket: bool,
    },
    /// The Service port's plan does not have this listener.
    Unwanted,
    ServicePortRemoved,
    /// Others need the listener's port or file descriptor. The next [`Event::Wanted`] asks for a new socket.
    Evicted,
    /// [`Action::Bind`] has bound a socket.
    Opened(BoundTo),
    /// [`Action::Bind`] has bound the proxy port that the listener had in an earlier process.
    Reopened(u16),
    /// A predecessor has handed over the socket, together with the rules that lead to it.
    Adopted(BoundTo),
    /// An action has failed.
    Failed(ListenError),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Bind a socket, which lets nobody in yet.
    Bind,
    /// Let in whom the plan says.
    ApplyPlan,
    /// Drop every client's packets, without an answer.
    DropAll,
    /// Close the socket. Rules may lead to its port until this batch is in force.
    Close(BoundTo, BatchId),
}

pub fn step(state: State, event: Event, rules: Rules) -> (State, Option<Action>) {
    match state {
        State::Closed | State::Failed(_) => step_without_socket(event, rules),
        State::Open(bound_to, phase) => step_with_socket(bound_to, phase, event, rules),
    }
}

fn step_without_socket(event: Event, rules: Rules) -> (State, Option<Action>) {
    match event {
        Event::Wanted { needs_socket: true } => (State::Closed, Some(Action::Bind)),
        Event::Wanted { needs_socket: false } | Event::Unwanted | Event::ServicePortRemoved | Event::Evicted => {
            (State::Closed, None)
        }
        Event::Opened(bound_to @ BoundTo::ProxyPort(_)) => {
            keep(bound_to, Phase::AwaitingRules(rules.next_batch), rules)
        }
        Event::Opened(bound_to @ BoundTo::Frontend(_)) => keep(bound_to, Phase::Serving, rules),
        Event::Reopened(port) => keep(BoundTo::ProxyPort(port), Phase::Inherited, rules),
        // The predecessor serves on this socket until the handover is complete, so it must stay as it is.
        Event::Adopted(bound_to) => (State::Open(bound_to, Phase::Serving), None),
        Event::Failed(error) => (State::Failed(error), None),
    }
}

fn step_with_socket(bound_to: BoundTo, phase: Phase, event: Event, rules: Rules) -> (State, Option<Action>) {
    match event {
        Event::Wanted { .. } => keep(bound_to, phase, rules),
        Event::Unwanted => retire(bound_to, phase, rules),
        Event::ServicePortRemoved | Event::Evicted => (State::Closed, Some(close(bound_to, phase, rules))),
        Event::Failed(error) => (State::Failed(error), Some(close(bound_to, phase, rules))),
        Event::Opened(_) | Event::Reopened(_) | Event::Adopted(_) => (State::Open(bound_to, phase), None),
    }
}

/// Moves a wanted listener as far towards `Serving` as the rules allow.
fn keep(bound_to: BoundTo, phase: Phase, rules: Rules) -> (State, Option<Action>) {
    let (phase, action) = match phase {
        Phase::Inherited if rules.status == RulesStatus::NotYetTried => (Phase::Inherited, None),
        // It opens even if our rules have failed, because the earlier process's rules still lead its clients here.
        Phase::Inherited => (Phase::Serving, Some(Action::ApplyPlan)),
        Phase::Serving | Phase::AwaitingRuleRemoval { added_in: None, .. } => (Phase::Serving, Some(Action::ApplyPlan)),
        Phase::AwaitingRules(batch) | Phase::AwaitingRuleRemoval { added_in: Some(batch), .. } => {
            if rules.status.has(batch) {
                (Phase::Serving, Some(Action::ApplyPlan))
            } else if rules.status == RulesStatus::Failing {
                // No rule guards the proxy port, so anyone who can reach the node could use the Service through it.
                (Phase::AwaitingRules(batch), Some(Action::DropAll))
            } else {
                (Phase::AwaitingRules(batch), Some(Action::ApplyPlan))
            }
        }
    };
    (State::Open(bound_to, phase), action)
}

/// Closes an unwanted listener as soon as no client can be on its way there.
fn retire(bound_to: BoundTo, phase: Phase, rules: Rules) -> (State, Option<Action>) {
    let close_now = (State::Closed, Some(close(bound_to, phase, rules)));
    // Another listener may be about to take a frontend's address.
    if matches!(bound_to, BoundTo::Frontend(_)) {
        return close_now;
    }
    let (added_in, removed_in) = match phase {
        Phase::Inherited => return close_now,
        Phase::AwaitingRules(batch) => (Some(batch), rules.next_batch),
        Phase::Serving => (None, rules.next_batch),
        Phase::AwaitingRuleRemoval { added_in, removed_in } => (added_in, removed_in),
    };
    let added_in = added_in.filter(|batch| !rules.status.has(*batch));
    let never_got_rules = added_in.is_some() && rules.status == RulesStatus::Failing;
    if rules.status.has(removed_in) || never_got_rules {
        return close_now;
    }
    (State::Open(bound_to, Phase::AwaitingRuleRemoval { added_in, removed_in }), None)
}

fn close(bound_to: BoundTo, phase: Phase, rules: Rules) -> Action {
    match phase {
        Phase::AwaitingRuleRemoval { removed_in, .. } => Action::Close(bound_to, removed_in),
        Phase::Inherited | Phase::AwaitingRules(_) | Phase::Serving => Action::Close(bound_to, rules.next_batch),
    }
}

#[cfg(test)]
mod tests {
    use super::RulesStatus::{Failing, InForce, NotYetTried};
    use super::*;

    const WANTED: Event = Event::Wanted { needs_socket: true };
    const PROXY_PORT: BoundTo = BoundTo::ProxyPort(61_000);
    const FRONTEND: BoundTo = BoundTo::Frontend(80);

    fn batch(number: usize) -> BatchId {
        (0..number).fold(BatchId::EARLIER_PROCESS, |id, _| id.next())
    }

    struct Listener(State);

    impl Listener {
        fn serving(bound_to: BoundTo) -> Self {
            Self(State::Open(bound_to, Phase::Serving))
        }

        fn on(&mut self, event: Event, status: RulesStatus, next_batch: usize) -> Option<Action> {
            let (state, action) = step(self.0, event, Rules { status, next_batch: batch(next_batch) });
            self.0 = state;
            action
        }
    }

    #[test]
    fn a_listener_is_open_before_its_rules_come_and_until_they_have_gone() {
        let mut listener = Listener(State::Closed);
        assert_eq!(listener.on(WANTED, InForce(batch(1)), 2), Some(Action::Bind));
        assert_eq!(listener.on(Event::Opened(PROXY_PORT), InForce(batch(1)), 2), Some(Action::ApplyPlan));
        assert_eq!(listener.0, State::Open(PROXY_PORT, Phase::AwaitingRules(batch(2))));
        assert_eq!(listener.on(WANTED, InForce(batch(2)), 3), Some(Action::ApplyPlan));
        assert_eq!(listener.0, State::Open(PROXY_PORT, Phase::Serving));

        assert_eq!(listener.on(Event::Unwanted, InForce(batch(2)), 4), None);
        assert_eq!(listener.on(Event::Unwanted, InForce(batch(3)), 5), None);
        assert_eq!(listener.on(Event::Unwanted, Failing, 5), None);
        assert_eq!(listener.on(Event::Unwanted, InForce(batch(4)), 5), Some(Action::Close(PROXY_PORT, batch(4))));
        assert_eq!(listener.0, State::Closed);
    }

    #[test]
    fn failing_rules_shut_only_a_port_that_they_do_not_guard() {
        let mut new = Listener(State::Closed);
        assert_eq!(new.on(Event::Opened(PROXY_PORT), Failing, 2), Some(Action::DropAll));
        assert_eq!(new.on(WANTED, InForce(batch(2)), 3), Some(Action::ApplyPlan));
        assert_eq!(new.on(WANTED, Failing, 3), Some(Action::ApplyPlan));

        let mut on_frontend = Listener(State::Closed);
        assert_eq!(on_frontend.on(Event::Opened(FRONTEND), Failing, 2), Some(Action::ApplyPlan));
    }

    #[test]
    fn an_unwanted_port_that_never_got_its_guard_is_closed() {
        let mut listener = Listener(State::Open(PROXY_PORT, Phase::AwaitingRules(batch(2))));
        assert_eq!(listener.on(Event::Unwanted, InForce(batch(1)), 3), None);
        let mut guarded = Listener(listener.0);
        assert_eq!(listener.on(Event::Unwanted, Failing, 4), Some(Action::Close(PROXY_PORT, batch(3))));

        assert_eq!(guarded.on(Event::Unwanted, InForce(batch(2)), 4), None);
        assert_eq!(guarded.on(Event::Unwanted, Failing, 4), None);
    }

    #[test]
    fn a_listener_that_is_wanted_again_keeps_its_socket_and_its_guard() {
        let mut listener = Listener::serving(PROXY_PORT);
        assert_eq!(listener.on(Event::Unwanted, Failing, 2), None);
        assert_eq!(listener.on(WANTED, Failing, 3), Some(Action::ApplyPlan));
        assert_eq!(listener.0, State::Open(PROXY_PORT, Phase::Serving));
    }

    #[test]
    fn an_inherited_port_lets_nobody_in_before_our_first_rules_are_tried() {
        for outcome in [InForce(batch(1)), Failing] {
            let mut listener = Listener(State::Closed);
            assert_eq!(listener.on(Event::Reopened(61_000), NotYetTried, 1), None);
            assert_eq!(listener.on(WANTED, NotYetTried, 2), None);
            assert_eq!(listener.on(WANTED, outcome, 2), Some(Action::ApplyPlan));
            assert_eq!(listener.0, State::Open(PROXY_PORT, Phase::Serving));
        }
    }

    #[test]
    fn an_adopted_socket_is_left_as_it_is_until_it_is_planned() {
        let mut listener = Listener(State::Closed);
        assert_eq!(listener.on(Event::Adopted(PROXY_PORT), InForce(batch(0)), 1), None);
        assert_eq!(listener.on(WANTED, Failing, 2), Some(Action::ApplyPlan));
    }

    #[test]
    fn a_frontend_and_a_removed_service_port_close_at_once() {
        let closed = Listener::serving(FRONTEND).on(Event::Unwanted, InForce(batch(1)), 2);
        assert_eq!(closed, Some(Action::Close(FRONTEND, batch(2))));
        let closed = Listener::serving(PROXY_PORT).on(Event::ServicePortRemoved, InForce(batch(1)), 2);
        assert_eq!(closed, Some(Action::Close(PROXY_PORT, batch(2))));
    }

    #[test]
    fn a_failure_frees_the_socket_and_is_tried_again() {
        let error = ListenError::NoFileDescriptor;
        let mut listener = Listener::serving(PROXY_PORT);
        assert_eq!(listener.on(Event::Failed(error), InForce(batch(1)), 2), Some(Action::Close(PROXY_PORT, batch(2))));
        assert_eq!(listener.0, State::Failed(error));
        assert_eq!(listener.on(WANTED, InForce(batch(1)), 2), Some(Action::Bind));
    }

    #[test]
    fn a_socket_that_is_not_needed_is_neither_opened_nor_closed() {
        let wanted = Event::Wanted { needs_socket: false };
        assert_eq!(Listener(State::Closed).on(wanted, NotYetTried, 1), None);
        assert_eq!(Listener::serving(FRONTEND).on(wanted, NotYetTried, 1), Some(Action::ApplyPlan));
    }
}
