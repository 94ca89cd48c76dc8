//! A finding, and how it gets its words.

use super::cause::Cause;
use crate::admin::control::report::{self, Level};

#[derive(Debug)]
pub struct Finding {
    pub level: Level,
    pub cause: Cause,
}

impl Finding {
    pub fn new(level: Level, cause: impl Into<Cause>) -> Self {
        Self { level, cause: cause.into() }
    }

    pub fn ok(cause: impl Into<Cause>) -> Self {
        Self::new(Level::Ok, cause)
    }

    pub fn skipped(cause: impl Into<Cause>) -> Self {
        Self::new(Level::Skipped, cause)
    }

    pub fn warning(cause: impl Into<Cause>) -> Self {
        Self::new(Level::Warning, cause)
    }

    pub fn fault(cause: impl Into<Cause>) -> Self {
        Self::new(Level::Fault, cause)
    }
}

/// Where the proxy gets its Services, which decides where an operator has to look.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServiceSource {
    Api,
    Manifests,
}

pub struct Words {
    pub message: String,
    pub remedy: Option<String>,
}

/// Puts findings into words. The running proxy does that too, and not only the command that asks it, because the
/// control socket carries finished sentences, which a command of any other release can print.
#[derive(Clone, Copy)]
pub struct Wording {
    pub words: fn(&Finding, ServiceSource) -> Words,
    pub source: ServiceSource,
}

impl Wording {
    pub fn report(self, finding: &Finding) -> report::Finding {
        let Words { message, remedy } = (self.words)(finding, self.source);
        report::Finding { level: finding.level, message, remedy }
    }

    pub fn log(self, finding: &Finding) {
        let Words { message, remedy } = (self.words)(finding, self.source);
        let remedy = remedy.as_deref().unwrap_or("see `kube-splice doctor`");
        if finding.level == Level::Fault {
            tracing::error!("{message}; {remedy}");
        } else {
            tracing::warn!("{message}; {remedy}");
        }
    }
}
