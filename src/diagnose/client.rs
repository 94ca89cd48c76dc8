//! Finds out who the client of `explain --from` is, and which addresses the proxy would see it come from.

use std::net::IpAddr;

use super::cause::ClientCause;
use super::finding::Finding;
use crate::admin::control::report::{Client, Level};
use crate::model::{Family, Host, ObjectName, PolicyMode, any_contains};
use crate::policy::{self, Identity, Pod};

/// What a proxy knows of NetworkPolicy.
#[derive(Clone, Copy)]
pub struct Policies<'a> {
    pub mode: PolicyMode,
    pub table: &'a policy::Table,
    pub snapshot: &'a policy::Snapshot,
}

impl Policies<'_> {
    /// Whether any connection can be denied.
    pub fn apply(&self) -> bool {
        self.mode != PolicyMode::Off && self.snapshot.has_policies()
    }
}

/// The client in one address family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    pub ip: IpAddr,
    pub place: Place,
    /// The client counts as from outside, for `externalTrafficPolicy`.
    pub is_external: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The client is this node itself, or a pod in its network namespace.
    ThisNode,
    LocalPod,
    /// The client is a pod on another node, whose own proxy takes its connections to cluster IPs.
    OtherNode,
    Unknown,
}

#[derive(Debug, Default)]
pub struct Resolved {
    /// This is empty if the client has no address, or can't be looked up.
    pub origins: Vec<Origin>,
    pub findings: Vec<Finding>,
}

impl Resolved {
    fn nobody(finding: Finding) -> Self {
        Self { origins: Vec::new(), findings: vec![finding] }
    }
}

/// `families` are those of the Service ports that were asked about.
pub fn resolve(client: &Client, families: &[Family], policies: Policies, host: &Host) -> Resolved {
    let missing_lists = policies.table.missing_lists();
    let mut resolved = match client {
        Client::Address(ip) => of_address(*ip, policies, host),
        Client::Pod(name) if policies.apply() && missing_lists.is_empty() => of_pod(name, families, policies, host),
        // The Pods are not watched, or not listed yet, so the name can't be looked up.
        Client::Pod(_) => Resolved::default(),
    };
    if policies.mode == PolicyMode::Off {
        resolved.findings.push(Finding::warning(ClientCause::PoliciesNotRead));
    } else if !missing_lists.is_empty() {
        let level = if policies.mode == PolicyMode::Enforce { Level::Fault } else { Level::Warning };
        resolved.findings.push(Finding::new(level, ClientCause::AwaitingLists(missing_lists)));
    } else if !policies.apply() {
        resolved.findings.push(Finding::ok(ClientCause::NoPolicies));
    }
    if resolved.origins.is_empty() {
        return resolved;
    }
    let has_address = |family: &Family| resolved.origins.iter().any(|origin| Family::of(origin.ip) == *family);
    for family in families.iter().filter(|family| !has_address(family)) {
        let cause = ClientCause::NoAddressIn(client.clone(), *family);
        let has_other_family = families.iter().any(has_address);
        resolved.findings.push(if has_other_family { Finding::skipped(cause) } else { Finding::fault(cause) });
    }
    resolved
}

fn of_address(ip: IpAddr, policies: Policies, host: &Host) -> Resolved {
    let (place, finding) = match policies.snapshot.party(ip, host).identity {
        Identity::ThisNode => (Place::ThisNode, Finding::ok(ClientCause::IsThisNode(ip))),
        Identity::Pod(pod) => (place_of(pod), Finding::ok(ClientCause::IsPod(ip, pod.name.clone()))),
        Identity::Unseen => (Place::Unknown, Finding::warning(ClientCause::IsUnseen(ip))),
        Identity::Other => (Place::Unknown, Finding::ok(ClientCause::IsNoPod(ip))),
    };
    let mut findings = Vec::new();
    if policies.apply() {
        findings.push(finding);
        if let Identity::Pod(pod) = policies.snapshot.party(ip, host).identity {
            findings.extend(on_other_node(pod));
        }
    }
    Resolved { origins: vec![origin(ip, place, host)], findings }
}

fn of_pod(name: &ObjectName, families: &[Family], policies: Policies, host: &Host) -> Resolved {
    let Some(pod) = policies.table.pod(name) else {
        return Resolved::nobody(Finding::fault(ClientCause::UnknownPod(name.clone())));
    };
    let mut ips = pod.ips.to_vec();
    let mut findings = Vec::new();
    if pod.has_host_network {
        findings.push(Finding::ok(ClientCause::HostNetwork(name.clone())));
        if pod.is_local {
            // The Pod's status may name an address that no interface has, as behind a cloud's NAT.
            ips = Family::ALL.into_iter().filter_map(|family| host.stable_ip(family)).collect();
        }
    }
    if ips.is_empty() {
        return Resolved::nobody(Finding::fault(ClientCause::NoAddress(name.clone())));
    }
    for &ip in ips.iter().filter(|ip| families.contains(&Family::of(**ip))) {
        if let Identity::Pod(holder) = policies.snapshot.party(ip, host).identity
            && holder.name != *name
        {
            let cause = ClientCause::AddressTaken { pod: name.clone(), ip, holder: holder.name.clone() };
            return Resolved::nobody(Finding::fault(cause));
        }
    }
    findings.extend(on_other_node(pod));
    Resolved { origins: ips.into_iter().map(|ip| origin(ip, place_of(pod), host)).collect(), findings }
}

fn place_of(pod: &Pod) -> Place {
    match (pod.is_local, pod.has_host_network) {
        (true, true) => Place::ThisNode,
        (true, false) => Place::LocalPod,
        (false, _) => Place::OtherNode,
    }
}

fn on_other_node(pod: &Pod) -> Option<Finding> {
    (!pod.is_local).then(|| Finding::warning(ClientCause::OnOtherNode(pod.name.clone())))
}

fn origin(ip: IpAddr, place: Place, host: &Host) -> Origin {
    // Where the rules go by the interface, only this node's own pods arrive on it.
    let is_external = host.is_external_client(ip).unwrap_or(match place {
        Place::ThisNode | Place::LocalPod => false,
        Place::OtherNode => true,
        Place::Unknown => !any_contains(&host.pod_cidrs, ip),
    });
    Origin { ip, place, is_external }
}
