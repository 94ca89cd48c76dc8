//! Copies out of a serving proxy what NetworkPolicy says about each endpoint of a Service port.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr, UdpSocket};

use super::client::Policies;
use crate::admin::control::report;
use crate::dataplane::{AddressLoss, Assessment, Grounds};
use crate::model::{Family, Host, ObjectName, ServicePort};
use crate::policy::{Connection, Direction, Identity, Party, Ruling, Verdict};

/// What stands between any client and one endpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Protection {
    /// These ingress policies select the endpoint's Pod. With `shuts_out_node`, that is on another node, whose plugin
    /// has to stop what comes from this node's own address.
    Isolated { policies: Vec<ObjectName>, shuts_out_node: bool },
    /// No Pod is known to have the endpoint's address, so any ingress policy might select it.
    Unseen,
}

/// The endpoints that no ingress policy can select are left out.
pub fn protections(service_port: &ServicePort, policies: Policies, host: &Host) -> BTreeMap<SocketAddr, Protection> {
    let mut protections = BTreeMap::new();
    if !policies.apply() || !policies.snapshot.has_policies_for(Direction::Ingress) {
        return protections;
    }
    for address in service_port.endpoints.iter().map(|endpoint| endpoint.address) {
        let endpoint = policies.snapshot.party(address.ip(), host);
        let protection = match endpoint.identity {
            Identity::Unseen => Protection::Unseen,
            Identity::Pod(pod) if policies.snapshot.isolates(pod, Direction::Ingress) => {
                let ip = source_towards(address).unwrap_or(Family::of(address.ip()).unspecified());
                let client = Party { ip, identity: Identity::ThisNode };
                let dial = Connection { client, endpoint, protocol: service_port.key.protocol, port: address.port() };
                let ruling = policies.snapshot.ruling(&dial, Direction::Ingress);
                Protection::Isolated {
                    policies: policies.snapshot.policies_at(&dial, Direction::Ingress),
                    shuts_out_node: matches!(ruling, Ruling::Denied | Ruling::Undecided),
                }
            }
            Identity::Pod(_) | Identity::ThisNode | Identity::Other => continue,
        };
        protections.insert(address, protection);
    }
    protections
}

/// The address that the node's own dials to `endpoint` have. Over an overlay that is the tunnel's, and not the Node's.
/// Connecting a UDP socket looks the route up, and sends nothing.
fn source_towards(endpoint: SocketAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind((Family::of(endpoint.ip()).unspecified(), 0)).ok()?;
    socket.connect(endpoint).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// Gives an assessment the form that it has in the report.
pub fn describe(assessment: Assessment) -> report::Assessment {
    report::Assessment {
        verdict: match assessment.verdict {
            Verdict::Allowed => report::Verdict::Allowed,
            Verdict::Undecided(_) => report::Verdict::Undecided,
            Verdict::Denied(_) => report::Verdict::Denied,
        },
        pod: assessment.endpoint_pod,
        egress: describe_grounds(assessment.egress),
        ingress: describe_grounds(assessment.ingress),
        address_lost: assessment.address_lost.map(|loss| match loss {
            AddressLoss::ReplyPath => report::AddressLoss::ReplyPath,
            AddressLoss::NoNat => report::AddressLoss::NoNat,
            AddressLoss::Kernel => report::AddressLoss::Kernel,
        }),
    }
}

fn describe_grounds(grounds: Grounds) -> report::Grounds {
    let (ruling, policies) = match grounds {
        Grounds::NotIsolated => (report::Ruling::NotIsolated, Vec::new()),
        Grounds::SamePod => (report::Ruling::SamePod, Vec::new()),
        Grounds::OwnNode => (report::Ruling::OwnNode, Vec::new()),
        Grounds::AllowedBy(policy) => (report::Ruling::Allowed, vec![policy]),
        Grounds::Undecided(policies) => (report::Ruling::Undecided, policies),
        Grounds::Denied(policies) => (report::Ruling::Denied, policies),
    };
    report::Grounds { ruling, policies }
}
