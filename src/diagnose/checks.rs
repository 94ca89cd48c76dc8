//! The list of findings that `doctor` makes, each under a topic.

use super::finding::{Finding, Wording};
use crate::admin::control::report::Check;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    Proxy,
    Config,
    Annotations,
    Fallbacks,
    Kernel,
    Intercept,
    Firewall,
    Forwarding,
    Marks,
    Mesh,
    OtherProxies,
    NetworkPolicy,
    Conntrack,
    SourcePorts,
    FileDescriptors,
    Keeper,
    ApiServer,
}

impl Topic {
    /// The names are in the JSON output, so they must not change.
    fn name(self) -> &'static str {
        match self {
            Self::Proxy => "proxy",
            Self::Config => "config",
            Self::Annotations => "annotations",
            Self::Fallbacks => "fallbacks",
            Self::Kernel => "kernel",
            Self::Intercept => "intercept",
            Self::Firewall => "firewall",
            Self::Forwarding => "forwarding",
            Self::Marks => "marks",
            Self::Mesh => "mesh",
            Self::OtherProxies => "other proxies",
            Self::NetworkPolicy => "network policy",
            Self::Conntrack => "conntrack",
            Self::SourcePorts => "source ports",
            Self::FileDescriptors => "files",
            Self::Keeper => "keeper",
            Self::ApiServer => "API server",
        }
    }
}

#[derive(Default)]
pub struct Checks(Vec<(Topic, Finding)>);

impl Checks {
    pub fn add(&mut self, topic: Topic, finding: Finding) {
        self.0.push((topic, finding));
    }

    pub fn add_all(&mut self, topic: Topic, findings: impl IntoIterator<Item = Finding>) {
        for finding in findings {
            self.add(topic, finding);
        }
    }

    /// Adds `otherwise` if the topic has no finding so far.
    pub fn add_if_empty(&mut self, topic: Topic, otherwise: Finding) {
        if self.0.iter().all(|(other, _)| *other != topic) {
            self.add(topic, otherwise);
        }
    }

    pub fn report(&self, wording: Wording) -> Vec<Check> {
        let check = |(topic, finding): &(Topic, Finding)| Check {
            topic: topic.name().into(),
            finding: wording.report(finding),
        };
        self.0.iter().map(check).collect()
    }
}
