//! Decides whether the policies let a client connect to an endpoint.

use super::labels::Selector;
use super::network_policy::{Direction, NetworkPolicy, Peer, PortMatch, Ports, Rule};
use super::pod::Pod;
use super::snapshot::{Identity, Party, Snapshot};
use crate::model::{ObjectName, Protocol, any_contains};

/// The API server gives each Namespace this label, with the Namespace's name as its value.
const NAMESPACE_NAME_LABEL: &str = "kubernetes.io/metadata.name";

/// A connection as it would be without a proxy: from the client straight to the endpoint's own port.
#[derive(Clone, Copy, Debug)]
pub struct Connection<'a> {
    pub client: Party<'a>,
    pub endpoint: Party<'a>,
    pub protocol: Protocol,
    pub port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Allowed,
    /// The verdict depends on a Pod or a Namespace that the watch has not shown yet.
    Undecided(Direction),
    Denied(Direction),
}

/// What the policies of one direction say, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ruling<'a> {
    /// No policy selects the pod at this end, or that end is no pod.
    NotIsolated,
    /// No policy can keep a pod from itself.
    SamePod,
    /// No policy can keep a node from its own pods.
    OwnNode,
    AllowedBy(&'a ObjectName),
    Undecided,
    /// [`Snapshot::policies_at`] names the policies, of which none has a rule for the connection.
    Denied,
}

/// Whether a rule, or a part of one, matches. All parts match as well as the least, and any as well as the greatest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Match {
    No,
    Maybe,
    Yes,
}

impl From<bool> for Match {
    fn from(matches: bool) -> Self {
        if matches { Self::Yes } else { Self::No }
    }
}

/// A rule without a list matches everything, and one with a list what any entry matches.
fn match_any<T>(list: Option<&[T]>, matches: impl Fn(&T) -> Match) -> Match {
    list.map_or(Match::Yes, |list| list.iter().map(matches).max().unwrap_or(Match::No))
}

impl<'a> Connection<'a> {
    /// The end whose policies count in this direction, and the end that their peers are matched against.
    fn subject_and_peer(&self, direction: Direction) -> (Party<'a>, Party<'a>) {
        match direction {
            Direction::Egress => (self.client, self.endpoint),
            Direction::Ingress => (self.endpoint, self.client),
        }
    }

    fn matches_port(&self, PortMatch { protocol, ports }: &PortMatch) -> Match {
        if *protocol != self.protocol {
            return Match::No;
        }
        match (ports, self.endpoint.identity) {
            (Ports::Numbers(range), _) => range.contains(&self.port).into(),
            (Ports::Named(name), Identity::Pod(pod)) => {
                let mut named = pod.named_ports.iter();
                named.any(|named| named.name == *name && named.protocol == *protocol && named.port == self.port).into()
            }
            (Ports::Named(_), Identity::Unseen) => Match::Maybe,
            (Ports::Named(_), Identity::ThisNode | Identity::Other) => Match::No,
        }
    }
}

impl Snapshot {
    /// A connection needs the consent of both directions. A denial in either beats a doubt in the other.
    pub fn verdict(&self, connection: &Connection<'_>) -> Verdict {
        let mut verdict = Verdict::Allowed;
        for direction in Direction::ALL {
            match self.ruling(connection, direction) {
                Ruling::Denied => return Verdict::Denied(direction),
                Ruling::Undecided if verdict == Verdict::Allowed => verdict = Verdict::Undecided(direction),
                _ => {}
            }
        }
        verdict
    }

    pub fn ruling<'a>(&'a self, connection: &Connection<'a>, direction: Direction) -> Ruling<'a> {
        let (subject, peer) = connection.subject_and_peer(direction);
        let pod = match subject.identity {
            Identity::Pod(pod) => pod,
            Identity::Unseen if subject.ip == peer.ip => return Ruling::SamePod,
            Identity::Unseen if self.has_policies_for(direction) => return Ruling::Undecided,
            Identity::Unseen | Identity::ThisNode | Identity::Other => return Ruling::NotIsolated,
        };
        let mut policies = self.isolating(pod, direction).peekable();
        if policies.peek().is_none() {
            return Ruling::NotIsolated;
        }
        if subject.ip == peer.ip {
            return Ruling::SamePod;
        }
        if direction == Direction::Ingress && pod.is_local && matches!(peer.identity, Identity::ThisNode) {
            return Ruling::OwnNode;
        }
        let mut ruling = Ruling::Denied;
        for policy in policies {
            for rule in policy.rules(direction).unwrap_or_default() {
                match self.matches_rule(policy, rule, connection, peer) {
                    Match::Yes => return Ruling::AllowedBy(&policy.name),
                    Match::Maybe => ruling = Ruling::Undecided,
                    Match::No => {}
                }
            }
        }
        ruling
    }

    /// The names of the policies that isolate the connection's client for egress, or its endpoint for ingress, sorted.
    pub fn policies_at(&self, connection: &Connection<'_>, direction: Direction) -> Vec<ObjectName> {
        let (subject, _) = connection.subject_and_peer(direction);
        let Identity::Pod(pod) = subject.identity else { return Vec::new() };
        let mut names: Vec<_> = self.isolating(pod, direction).map(|policy| policy.name.clone()).collect();
        names.sort();
        names
    }

    fn matches_rule(
        &self,
        policy: &NetworkPolicy,
        rule: &Rule,
        connection: &Connection<'_>,
        party: Party<'_>,
    ) -> Match {
        let port = match_any(rule.ports.as_deref(), |port| connection.matches_port(port));
        if port == Match::No {
            return Match::No;
        }
        port.min(match_any(rule.peers.as_deref(), |peer| self.matches_peer(policy, peer, party)))
    }

    fn matches_peer(&self, policy: &NetworkPolicy, peer: &Peer, party: Party<'_>) -> Match {
        match (peer, party.identity) {
            (Peer::IpBlock { cidr, except }, _) => (cidr.contains(&party.ip) && !any_contains(except, party.ip)).into(),
            (Peer::Pods { .. }, Identity::ThisNode | Identity::Other) => Match::No,
            (Peer::Pods { .. }, Identity::Unseen) => Match::Maybe,
            (Peer::Pods { pods, .. }, Identity::Pod(pod)) if !pods.matches(&pod.labels) => Match::No,
            (Peer::Pods { namespaces: None, .. }, Identity::Pod(pod)) => {
                (pod.name.namespace == policy.name.namespace).into()
            }
            (Peer::Pods { namespaces: Some(selector), .. }, Identity::Pod(pod)) => {
                self.matches_namespace(selector, pod)
            }
        }
    }

    fn matches_namespace(&self, selector: &Selector, pod: &Pod) -> Match {
        let name = &pod.name.namespace;
        let labels = self.namespaces.get(name);
        let results = selector.0.iter().map(|requirement| match labels {
            _ if &*requirement.key == NAMESPACE_NAME_LABEL => requirement.accepts(Some(name)).into(),
            Some(labels) => requirement.accepts(labels.get(&requirement.key)).into(),
            None if self.has_all_namespaces => requirement.accepts(None).into(),
            None => Match::Maybe,
        });
        results.min().unwrap_or(Match::Yes)
    }
}
