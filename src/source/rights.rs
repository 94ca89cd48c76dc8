//! The rights that NetworkPolicy takes, beyond those of kube-proxy's role.

use std::fmt;

pub const REMEDY: &str = "grant list and watch of pods, namespaces and networkpolicies.networking.k8s.io in a \
                          ClusterRole, as the chart does";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Right {
    pub verb: &'static str,
    pub group: &'static str,
    pub resource: &'static str,
}

impl Right {
    pub fn all() -> impl Iterator<Item = Self> {
        let resources = [("networking.k8s.io", "networkpolicies"), ("", "pods"), ("", "namespaces")];
        resources.into_iter().flat_map(|(group, resource)| ["list", "watch"].map(|verb| Self { verb, group, resource }))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MissingRights(pub Vec<Right>);

impl fmt::Display for MissingRights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rights: Vec<_> = self.0.iter().map(|right| format!("{} {}", right.verb, right.resource)).collect();
        write!(f, "this account may not {}; {REMEDY}, or run with --network-policy=off", rights.join(", "))
    }
}
