//! The rules and routes of one address family, and whether the kernel holds them. Families fail apart.

use crate::intercept::error::Error;
use crate::intercept::nat_rules::{Condition, NatRules};
use crate::intercept::policy_routing::RouteReconciler;
use crate::intercept::wanted::{Delta, Wanted};
use crate::model::Family;
use crate::stats;

/// So many failures of a first install, half a second apart, show that it is not just a busy lock.
const FIRST_INSTALL_ATTEMPTS: u32 = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    /// What the kernel holds is not known, so the next write is of everything.
    Unknown,
    InStep,
    /// The last write failed, for this cause. The next is of everything, and waits for the next tick.
    Failing(String),
}

pub struct Stack {
    pub interceptor: Box<dyn NatRules>,
    routing: RouteReconciler,
    pub state: State,
    /// How often the first install has failed. `None` once it has succeeded.
    first_failures: Option<u32>,
}

impl Stack {
    pub fn new(interceptor: Box<dyn NatRules>) -> Self {
        let routing = RouteReconciler::new(interceptor.capabilities().family);
        Self { interceptor, routing, state: State::Unknown, first_failures: Some(0) }
    }

    pub fn family(&self) -> Family {
        self.interceptor.capabilities().family
    }

    /// Its first install has failed, and not yet often enough to give up on the way.
    pub fn is_on_trial(&self) -> bool {
        self.first_failures.is_some_and(|count| count < FIRST_INSTALL_ATTEMPTS)
    }

    /// The cause, just after the last attempt that a first install gets.
    pub fn failed_trial(&self) -> Option<&str> {
        match &self.state {
            State::Failing(cause) if self.first_failures == Some(FIRST_INSTALL_ATTEMPTS) => Some(cause),
            _ => None,
        }
    }

    /// Returns how many nf_tables transactions it is known to have made, or `None` if it wrote everything or failed.
    pub fn write(&mut self, wanted: &Wanted, delta: &Delta) -> Option<u32> {
        if self.state == State::InStep
            && let Ok(transactions) = self.update(wanted, delta)
        {
            return Some(transactions);
        }
        let family = self.family();
        match self.install(wanted) {
            Ok(()) => {
                if matches!(self.state, State::Failing(_)) {
                    tracing::info!("the rules are up to date again for {family}");
                }
                self.state = State::InStep;
                self.first_failures = None;
            }
            Err(error) => {
                stats::node::rules_failed();
                let failing = State::Failing(error.to_string());
                if self.state != failing {
                    tracing::error!(
                        "cannot update the rules for {family}, so changes of Services' addresses wait: {error}; retrying"
                    );
                }
                self.state = failing;
                self.first_failures = self.first_failures.map(|count| count.saturating_add(1));
            }
        }
        None
    }

    /// An earlier process's routing stays until netfilter no longer sets the marks that it goes by.
    fn install(&mut self, wanted: &Wanted) -> Result<(), Error> {
        self.routing.read_again();
        let routing = self.interceptor.routing(wanted, self.routing.present());
        let added = if self.interceptor.capabilities().uses_nat() { self.routing.add(&routing) } else { Ok(()) };
        self.interceptor.install(wanted).and(added)?;
        self.routing.set(routing)
    }

    fn update(&mut self, wanted: &Wanted, delta: &Delta) -> Result<u32, Error> {
        self.update_routing(wanted)?;
        self.interceptor.update(wanted, delta)
    }

    fn update_routing(&mut self, wanted: &Wanted) -> Result<(), Error> {
        let routing = self.interceptor.routing(wanted, self.routing.present());
        self.routing.set(routing)
    }

    /// Gives up routes that were kept only for connections which have ended since.
    pub fn release_held_routes(&mut self, wanted: &Wanted) {
        if self.state == State::InStep
            && self.interceptor.routing_is_provisional()
            && self.update_routing(wanted).is_err()
        {
            self.state = State::Unknown;
        }
    }

    /// `suspect` says that somebody has changed a netfilter rule; `thorough`, that routing is to be read in any case.
    pub fn check(&mut self, wanted: &Wanted, suspect: bool, thorough: bool) -> Condition {
        let mut condition = if suspect { self.interceptor.check(wanted) } else { Condition::Intact };
        if !self.routing.is_intact(thorough) {
            condition = Condition::Damaged;
        }
        if matches!(condition, Condition::Damaged | Condition::Displaced(_)) {
            self.state = State::Unknown;
        }
        condition
    }
}
