//! Keeps the kernel's routing of one family as we want it, and notices when somebody else changes it.

use super::routing::Routing;
use crate::intercept::error::Error;
use crate::model::Family;
use crate::sys::netlink::Notifications;

pub struct RouteReconciler {
    family: Family,
    written: Routing,
    /// This socket is opened with our first route or rule, as until then no change concerns us.
    changes: Option<Notifications>,
}

impl RouteReconciler {
    pub fn new(family: Family) -> Self {
        Self { family, written: Routing::default(), changes: None }
    }

    /// Returns the routing of ours that the kernel has, as far as we know.
    pub fn present(&self) -> &Routing {
        &self.written
    }

    /// Forgets what was written, and reads what the kernel has instead.
    pub fn read_again(&mut self) {
        self.written = Routing::read(self.family).unwrap_or_default();
    }

    /// Adds what is missing of `wanted`, and removes nothing.
    pub fn add(&mut self, wanted: &Routing) -> Result<(), Error> {
        let mut both = self.written.clone();
        both.routes.extend(&wanted.routes);
        both.rules.extend(&wanted.rules);
        self.set(both)
    }

    /// Adds what is missing of `wanted`, and removes all other routing of ours.
    pub fn set(&mut self, wanted: Routing) -> Result<(), Error> {
        if self.changes.is_none() && wanted != Routing::default() {
            self.changes = Notifications::of_routes_and_rules().ok();
        }
        wanted.write(&self.written)?;
        self.written = wanted;
        Ok(())
    }

    /// Whether the kernel still has what was written. Unless `thorough`, that is read only if the kernel has announced
    /// some change.
    pub fn is_intact(&self, thorough: bool) -> bool {
        let must_read = self.changes.as_ref().is_some_and(|changes| changes.take() || thorough);
        !must_read || Routing::read(self.family).is_ok_and(|found| found == self.written)
    }
}
