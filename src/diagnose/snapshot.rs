//! Copies out of a serving proxy what a diagnosis needs. Only this file and `traffic` touch the proxy.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::oneshot;

use super::access::{self, Protection};
use super::audit_subject::audit_subject;
use super::beside_checks::BesideState;
use super::cause::TargetCause;
use super::client::{self, Origin, Place, Policies};
use super::counters::Counters;
use super::finding::Finding;
use super::lookup::{self, Match};
use super::neighbourhood::Neighbourhood;
use super::path::{PathSnapshot, Readiness};
use super::policy_checks::PolicyState;
use super::setup_checks::Annotations;
use crate::admin::control::report::{Assessment, Client, Target};
use crate::config::{Settings, Source};
use crate::dataplane::{Dataplane, Probe, SourcePortShortage};
use crate::fallback::Fallbacks;
use crate::intercept::audit::Subject;
use crate::intercept::{InterceptModes, RuleFailures, RulesThread};
use crate::listeners::{
    Limitation, ListenError, ListenMode, ListenerPlan, ListenerStatus, Listeners, Placement, Unserved,
};
use crate::model::{
    Duty, EndpointScope, Family, FrontendKind, Host, ObjectName, PolicyMode, RedirectMatch, Serve, ServicePort,
    Staleness, TrafficPolicy,
};
use crate::policy::{self, Direction, Identity};
use crate::services::{Notice, Table};
use crate::sys::netlink::conntrack;

/// The parts of a serving proxy, borrowed for as long as it takes to make a snapshot.
pub struct ProxyView<'a> {
    pub settings: &'a Settings,
    pub table: &'a Table,
    pub policy_table: &'a policy::Table,
    pub policy_snapshot: &'a policy::Snapshot,
    pub modes: &'a InterceptModes,
    pub listeners: &'a Listeners,
    pub dataplane: &'a Dataplane,
    pub rules: &'a RulesThread,
    pub rule_failures: &'a RuleFailures,
    pub neighbourhood: &'a Neighbourhood,
    pub fallbacks: &'a Fallbacks,
    /// The families in which the lease could not be renewed, so that nothing is taken from kube-proxy.
    pub lost_leases: &'a BTreeSet<Family>,
    /// The thread that looks for unanswered connections can read the kernel's sets.
    pub watch_works: bool,
    pub is_draining: bool,
    pub staleness: Option<Staleness>,
}

pub struct DoctorInput {
    pub settings: Settings,
    pub modes: InterceptModes,
    pub progress: Progress,
}

#[expect(clippy::large_enum_variant, reason = "there is one for each run of `doctor`")]
pub enum Progress {
    /// The proxy still waits for the first lists of these kinds.
    AwaitingLists(Vec<&'static str>),
    Serving(ServingSnapshot),
}

pub struct ServingSnapshot {
    pub service_ports: usize,
    pub staleness: Option<Staleness>,
    pub open_connections: usize,
    /// This is `None` without a keeper.
    pub kept_connections: Option<usize>,
    pub fds_used: usize,
    pub fd_limit: usize,
    pub rule_failures: RuleFailures,
    /// The Service ports that lack a listener, in the order of their Services.
    pub unserved: Vec<(ObjectName, ListenError)>,
    pub annotations: Annotations,
    pub policy: PolicyState,
    pub beside: Option<BesideState>,
    pub subject: Subject,
    pub neighbourhood: Neighbourhood,
}

pub struct ExplainInput {
    pub target: Target,
    pub from: Option<Client>,
    pub source: Source,
    pub client_findings: Vec<Finding>,
    pub policy_mode: PolicyMode,
    pub node: String,
    pub staleness: Option<Staleness>,
    pub modes: InterceptModes,
    /// The Service ports that the target means, or why there is none.
    pub ports: Result<Vec<PortSnapshot>, TargetCause>,
    pub notices: BTreeSet<Notice>,
    pub rule_failures: RuleFailures,
    /// The rules thread sends here what the kernel really has.
    pub redirects_in_force: oneshot::Receiver<BTreeMap<RedirectMatch, u16>>,
    pub subject: Subject,
    pub neighbourhood: Neighbourhood,
}

pub struct PortSnapshot {
    pub service_port: Arc<ServicePort>,
    /// There is one only beside kube-proxy.
    pub path: Option<PathSnapshot>,
    /// Only the frontends that were asked about are here.
    pub frontends: Vec<FrontendSnapshot>,
    pub limitations: Vec<Limitation>,
    /// The file descriptors that the Service holds, if it may take no more.
    pub full_quota: Option<usize>,
    pub source_port_shortage: Option<SourcePortShortage>,
    /// The intercept mode and the kernel let a dial have a pod's address.
    pub can_keep_addresses: bool,
    /// `--preserve-client-ip` is in force.
    pub keeps_pod_addresses: bool,
    pub counters: Counters,
    /// A dial for each endpoint, ready to be made.
    pub probes: BTreeMap<SocketAddr, Probe>,
    pub protections: BTreeMap<SocketAddr, Protection>,
    /// The client that was asked about, if its address is known. `frontends` then has only those that take it.
    pub origin: Option<Origin>,
    pub assessments: BTreeMap<SocketAddr, Assessment>,
}

impl PortSnapshot {
    /// Whether we have neither listeners nor rules for the port, as it is kube-proxy's alone.
    pub fn is_left_alone(&self) -> bool {
        self.path.as_ref().is_some_and(|path| path.duty.is_none())
    }

    /// Whether a frontend has one listener, or one scope, for clients from outside and another for the rest.
    pub fn parts_outsiders(&self, frontend: &FrontendSnapshot) -> bool {
        frontend.kind != FrontendKind::ClusterIp && self.service_port.policies.external == TrafficPolicy::Local
    }

    fn narrow_to(&mut self, origin: Origin) {
        self.origin = Some(origin);
        if let Some(path) = &mut self.path {
            path.narrow_to(origin.ip);
        }
        let has_other_address = self.frontends.iter().any(|frontend| frontend.kind != FrontendKind::ClusterIp);
        for mut frontend in std::mem::take(&mut self.frontends) {
            let takes_client = match frontend.scope {
                _ if frontend.kind == FrontendKind::ClusterIp && origin.place == Place::OtherNode => {
                    // Which endpoints are local to that node is not known here, so all of them are judged.
                    frontend.scope = EndpointScope::Set(TrafficPolicy::Cluster);
                    !has_other_address
                }
                EndpointScope::Set(_) => !(origin.is_external && self.parts_outsiders(&frontend)),
                EndpointScope::Outside => origin.is_external,
                EndpointScope::BySource(_) => {
                    frontend.scope = match frontend.scope.policy(origin.ip) {
                        TrafficPolicy::Cluster => EndpointScope::Set(TrafficPolicy::Cluster),
                        TrafficPolicy::Local => EndpointScope::Outside,
                    };
                    true
                }
            };
            if takes_client {
                self.frontends.push(frontend);
            }
        }
    }
}

/// One redirect, and the listener that it leads to.
pub struct FrontendSnapshot {
    pub kind: FrontendKind,
    pub redirect: RedirectMatch,
    pub reached_at: Option<SocketAddr>,
    pub scope: EndpointScope,
    pub placement: Placement,
    pub listener: Option<SocketAddr>,
    pub unserved: Option<Unserved>,
}

impl ProxyView<'_> {
    pub fn for_doctor(&self) -> DoctorInput {
        let (fds_used, fd_limit) = self.dataplane.fd_usage();
        let host = self.listeners.host();
        let serving = ServingSnapshot {
            service_ports: self.table.ports().count(),
            staleness: self.staleness.clone(),
            open_connections: self.dataplane.open_connections(),
            kept_connections: self.dataplane.keeper().map(|_| self.dataplane.kept_connections()),
            fds_used,
            fd_limit,
            rule_failures: self.rule_failures.clone(),
            unserved: self.listeners.failed_ports().map(|(key, cause)| (key.service.clone(), cause)).collect(),
            annotations: Annotations::of(self.table),
            policy: PolicyState {
                policies: self.policy_table.policy_count(),
                missing_lists: self.policy_table.missing_lists(),
                has_pod_range: !host.cluster_cidrs.is_empty() || !host.node_pod_cidrs.is_empty(),
            },
            beside: self.modes.is_beside().then(|| self.beside_state()),
            subject: self.subject(self.table.ports(), |_| true),
            neighbourhood: self.neighbourhood.clone(),
        };
        DoctorInput { settings: self.settings.clone(), modes: self.modes.clone(), progress: Progress::Serving(serving) }
    }

    pub fn for_explain(&self, target: Target, from: Option<Client>) -> ExplainInput {
        let matches = lookup::find(&target, self.table, self.listeners.host());
        let mut ports: Result<Vec<_>, _> = matches.map(|all| all.iter().map(|one| self.port(one, &target)).collect());
        let client_findings = match (&from, &mut ports) {
            (Some(client), Ok(ports)) => self.narrow_to_client(ports, client),
            _ => Vec::new(),
        };
        let found = ports.as_deref().unwrap_or_default();

        let asked: BTreeSet<_> =
            found.iter().flat_map(|port| &port.frontends).map(|one| one.redirect.address).collect();
        let is_asked = |redirect: &RedirectMatch| asked.contains(&redirect.address);
        let service_ports = found.iter().map(|port| &port.service_port);
        ExplainInput {
            subject: self.subject(service_ports, is_asked),
            notices: lookup::notices(&target, found.iter().map(|port| &port.service_port), self.table),
            target,
            from,
            source: self.settings.source.clone(),
            client_findings,
            policy_mode: self.settings.network_policy,
            node: self.settings.node_name.clone(),
            staleness: self.staleness.clone(),
            modes: self.modes.clone(),
            ports,
            rule_failures: self.rule_failures.clone(),
            redirects_in_force: self.rules.read_back(),
            neighbourhood: self.neighbourhood.clone(),
        }
    }

    /// Returns `None` in kube-proxy's place, and for a port that kube-proxy ignores and we can't serve.
    pub(super) fn path(&self, service_port: &ServicePort) -> Option<PathSnapshot> {
        let serve = service_port.policies.serve;
        let duty = self.listeners.duty(service_port);
        if !self.modes.is_beside() || (serve == Serve::Labelled && duty.is_none()) {
            return None;
        }
        let readiness = if self.is_draining {
            Readiness::Stopping
        } else if self.lost_leases.contains(&service_port.key.family) {
            Readiness::LeaseLost
        } else if self.watch_works {
            Readiness::Ready
        } else {
            Readiness::WatchFails
        };
        let fallbacks = match duty {
            Some(Duty::OnFailure) if readiness.takes_traffic() => {
                self.fallbacks.of_port(&service_port.key, Instant::now())
            }
            _ => Vec::new(),
        };
        let expects_answers = self.fallbacks.expects_answers(service_port);
        Some(PathSnapshot { serve, duty, readiness, expects_answers, fallbacks, is_for_one_client: false })
    }

    fn beside_state(&self) -> BesideState {
        let mut state = BesideState::new(self.lost_leases.clone(), self.watch_works);
        for service_port in self.table.ports() {
            if let Some(path) = self.path(service_port) {
                state.add_port(&service_port.key.service, &path);
            }
        }
        state
    }

    fn policies(&self) -> Policies<'_> {
        Policies { mode: self.settings.network_policy, table: self.policy_table, snapshot: self.policy_snapshot }
    }

    fn subject<'a>(
        &self,
        service_ports: impl Iterator<Item = &'a Arc<ServicePort>>,
        is_asked: impl Fn(&RedirectMatch) -> bool,
    ) -> Subject {
        let mut subject = audit_subject(self.settings, self.modes, self.listeners, service_ports, is_asked);
        // The proxy keeps the client's address towards a protected endpoint on another node.
        for endpoint in subject.endpoints.iter_mut().filter(|endpoint| !endpoint.is_on_this_node) {
            if let Identity::Pod(pod) = self.policy_snapshot.party(endpoint.address.ip(), &subject.host).identity {
                endpoint.sees_clients |= self.policy_snapshot.isolates(pod, Direction::Ingress);
            }
        }
        subject
    }

    /// Leaves the ports and frontends that this client can use, and returns what there is to say about it.
    fn narrow_to_client(&self, ports: &mut Vec<PortSnapshot>, client: &Client) -> Vec<Finding> {
        let mut families: Vec<_> = ports.iter().map(|port| port.service_port.key.family).collect();
        families.sort();
        families.dedup();
        let resolved = client::resolve(client, &families, self.policies(), self.listeners.host());
        if resolved.origins.is_empty() {
            return resolved.findings;
        }
        ports.retain_mut(|port| {
            let family = port.service_port.key.family;
            let Some(origin) = resolved.origins.iter().find(|origin| Family::of(origin.ip) == family) else {
                return false;
            };
            port.narrow_to(*origin);
            if self.policies().apply() {
                self.assess(port, *origin);
            }
            true
        });
        resolved.findings
    }

    fn assess(&self, port: &mut PortSnapshot, origin: Origin) {
        let outside = port.frontends.iter().all(|frontend| frontend.scope == EndpointScope::Outside);
        let only_cluster_ips = port.frontends.iter().all(|frontend| frontend.kind == FrontendKind::ClusterIp);
        for (address, mut assessment) in self.dataplane.assess(&port.service_port.key, origin.ip, outside) {
            // The proxy on the pod's own node makes that dial, and can keep the address.
            if origin.place == Place::OtherNode && only_cluster_ips {
                assessment.address_lost = None;
            }
            port.assessments.insert(address, access::describe(assessment));
        }
    }

    fn port(&self, found: &Match, target: &Target) -> PortSnapshot {
        let service_port = &found.service_port;
        let port = self.dataplane.port(&service_port.key);
        let mut snapshot = PortSnapshot {
            service_port: service_port.clone(),
            path: self.path(service_port),
            frontends: Vec::new(),
            limitations: self.listeners.limitations(service_port),
            full_quota: port.and_then(|port| port.full_quota()),
            source_port_shortage: self.dataplane.source_port_shortage(&service_port.key),
            can_keep_addresses: self.modes.uses_nat(service_port.key.family)
                && conntrack::can_translate_source(service_port.key.family, service_port.key.protocol),
            keeps_pod_addresses: self.settings.preserve_client_ip,
            counters: port.map(|port| Counters::of(port)).unwrap_or_default(),
            probes: BTreeMap::new(),
            protections: access::protections(service_port, self.policies(), self.listeners.host()),
            origin: None,
            assessments: BTreeMap::new(),
        };
        let statuses = if snapshot.is_left_alone() {
            self.unopened_listeners(service_port)
        } else {
            self.listeners.statuses(service_port)
        };
        snapshot.frontends = frontends(statuses, found, target, self.listeners.host());
        for endpoint in &service_port.endpoints {
            if let Some(probe) = self.dataplane.probe(&service_port.key, endpoint.address) {
                snapshot.probes.insert(endpoint.address, probe);
            }
        }
        snapshot
    }

    /// The listeners that a port would have if it were ours. They tell which clients kube-proxy treats alike, too.
    fn unopened_listeners(&self, service_port: &ServicePort) -> Vec<ListenerStatus> {
        let plans = ListenerPlan::all_for(service_port, ListenMode::ProxyPort, self.listeners.host());
        plans.into_iter().map(|plan| ListenerStatus { plan, address: None, error: None }).collect()
    }
}

fn frontends(statuses: Vec<ListenerStatus>, found: &Match, target: &Target, host: &Host) -> Vec<FrontendSnapshot> {
    let mut frontends = Vec::new();
    for status in statuses {
        for &(kind, redirect) in &status.plan.redirects {
            if found.includes(kind, redirect.address) {
                frontends.push(FrontendSnapshot {
                    kind,
                    redirect,
                    reached_at: lookup::reached_at(redirect.address, target, host),
                    scope: status.plan.admission.scope.clone(),
                    placement: status.plan.placement,
                    listener: status.address,
                    unserved: status.error.and_then(|cause| status.plan.unserved(cause)),
                });
            }
        }
    }
    // A node port may have a listener on each of the node's addresses, of which only one was asked about.
    if let Target::Address(asked) = target
        && frontends.iter().any(|frontend| frontend.redirect.address == *asked)
    {
        frontends.retain(|frontend| frontend.redirect.address == *asked);
    }
    frontends.sort_by_key(|frontend| (frontend.kind, frontend.redirect.address));
    frontends
}
