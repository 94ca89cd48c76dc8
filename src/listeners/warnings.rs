//! Logs each problem of a Service once, however many of its ports it hits and however often it is met again.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;

use super::error::{ListenError, Unserved};
use super::limitation::Limitation;
use crate::model::ObjectName;

#[derive(PartialEq, Eq, Hash)]
enum Problem {
    Listen(ListenError),
    Limitation(Limitation),
}

#[derive(Default)]
pub struct Warnings {
    logged: HashMap<ObjectName, HashSet<Problem>>,
}

impl Warnings {
    pub fn unserved(&mut self, service: &ObjectName, unserved: Unserved) {
        self.warn_once(service, Problem::Listen(unserved.cause), unserved);
    }

    pub fn limited(&mut self, service: &ObjectName, limitation: Limitation) {
        self.warn_once(service, Problem::Limitation(limitation), limitation);
    }

    pub fn forget(&mut self, service: &ObjectName) {
        self.logged.remove(service);
    }

    fn warn_once(&mut self, service: &ObjectName, problem: Problem, message: impl Display) {
        if self.logged.entry(service.clone()).or_default().insert(problem) {
            tracing::warn!("Service {service}: {message}");
        }
    }
}
