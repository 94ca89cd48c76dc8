//! What a Service port asks for that this node's intercept mode can't give.

use std::collections::BTreeMap;
use std::fmt;

use super::mode::{FamilySupport, ListenMode};
use crate::model::{Coverage, Family, Host, InterceptMode, Serve, ServicePort};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Limitation {
    /// No mode works for the family. `mode` is the one that serves the other family.
    FamilyNotServed {
        family: Family,
        mode: InterceptMode,
    },
    /// The Service asks for `always`, and the mode could not give its traffic back to kube-proxy if we died.
    NoLease(InterceptMode),
    /// Likewise, for a port whose backends expect a PROXY header.
    NoLeaseForHeader(InterceptMode),
    ClientAddressLost(InterceptMode),
    /// Only a netfilter rule can see the interface that a client's packets arrive on.
    PodsKnownOnlyByCidr(InterceptMode),
}

impl Limitation {
    pub fn of(service_port: &ServicePort, families: &BTreeMap<Family, FamilySupport>, host: &Host) -> Vec<Self> {
        let family = service_port.key.family;
        let serve = service_port.policies.serve;
        let mut found = Vec::new();
        let Some(support) = families.get(&family) else {
            // Beside kube-proxy, only a Service that asks for us misses anything.
            if let Some(other) = families.values().next()
                && (other.coverage == Coverage::Everything || matches!(serve, Serve::Always | Serve::Labelled))
            {
                found.push(Self::FamilyNotServed { family, mode: other.intercept_mode });
            }
            return found;
        };
        if support.coverage.duty(serve).is_none() {
            if serve == Serve::Always {
                found.push(match service_port.policies.proxy_protocol {
                    Some(_) => Self::NoLeaseForHeader(support.intercept_mode),
                    None => Self::NoLease(support.intercept_mode),
                });
            }
            return found;
        }
        if !service_port.shows_outsiders() {
            return found;
        }
        if !support.keep_source {
            found.push(Self::ClientAddressLost(support.intercept_mode));
        }
        if support.listen_mode != ListenMode::ProxyPort && host.pod_interface.is_some() {
            found.push(Self::PodsKnownOnlyByCidr(support.intercept_mode));
        }
        found
    }
}

impl fmt::Display for Limitation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::FamilyNotServed { family, mode } => {
                write!(f, "its {family} addresses are not served: {mode} does not work for {family} on this node")
            }
            Self::NoLease(mode) => write!(
                f,
                "despite kube-splice/serve: always, it is left to kube-proxy: {mode} has no lease here, to give the \
                 traffic back if we died; label it service.kubernetes.io/service-proxy-name: kube-splice, or use \
                 another intercept mode"
            ),
            Self::NoLeaseForHeader(mode) => write!(
                f,
                "despite kube-splice/proxy-protocol, it is left to kube-proxy, which sends no header: {mode} has no \
                 lease here, to give the traffic back if we died; label it \
                 service.kubernetes.io/service-proxy-name: kube-splice, or use another intercept mode"
            ),
            Self::ClientAddressLost(mode) => write!(
                f,
                "despite externalTrafficPolicy: Local, backends see the node's address: keeping the client's takes \
                 connection marks and policy routing, which {mode} does not have here"
            ),
            Self::PodsKnownOnlyByCidr(mode) => {
                write!(f, "{mode} can't tell pods by their interface, and goes by the pod CIDRs instead")
            }
        }
    }
}
