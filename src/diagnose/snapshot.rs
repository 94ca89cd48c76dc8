//! Copies out of a serving proxy what a diagnosis needs. Nothing else in this module touches the proxy.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::sync::oneshot;

use super::audit_subject::audit_subject;
use super::cause::TargetCause;
use super::lookup::{self, Match};
use super::neighbourhood::Neighbourhood;
use crate::admin::control::report::Target;
use crate::config::Settings;
use crate::dataplane::{Dataplane, Probe, ServedPort};
use crate::intercept::audit::Subject;
use crate::intercept::{InterceptModes, RuleFailures, RulesThread};
use crate::listeners::{Limitation, Listeners, Placement, Unserved};
use crate::model::{EndpointScope, FrontendKind, ObjectName, RedirectMatch, ServicePort};
use crate::services::{Notice, Table};
use crate::sys;

/// The parts of a serving proxy, borrowed for as long as it takes to make a snapshot.
pub struct ProxyView<'a> {
    pub settings: &'a Settings,
    pub table: &'a Table,
    pub modes: &'a InterceptModes,
    pub listeners: &'a Listeners,
    pub dataplane: &'a Dataplane,
    pub rules: &'a RulesThread,
    pub rule_failures: &'a RuleFailures,
    pub neighbourhood: &'a Neighbourhood,
}

pub struct DoctorInput {
    pub settings: Settings,
    pub modes: InterceptModes,
    /// A proxy that still waits for its first lists has none.
    pub serving: Option<ServingSnapshot>,
}

pub struct ServingSnapshot {
    pub service_ports: usize,
    pub fds_used: usize,
    pub fd_limit: usize,
    pub rule_failures: RuleFailures,
    /// The Services that lack a listener.
    pub unserved: BTreeSet<ObjectName>,
    pub subject: Subject,
    pub neighbourhood: Neighbourhood,
}

pub struct ExplainInput {
    pub target: Target,
    pub node: String,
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
    /// Only the frontends that were asked about are here.
    pub frontends: Vec<FrontendSnapshot>,
    pub limitations: Vec<Limitation>,
    /// The file descriptors that the Service holds, if it may take no more.
    pub full_quota: Option<usize>,
    pub ejected: BTreeSet<SocketAddr>,
    /// A dial for each endpoint, ready to be made.
    pub probes: BTreeMap<SocketAddr, Probe>,
}

/// One redirect, and the listener that it leads to.
pub struct FrontendSnapshot {
    pub kind: FrontendKind,
    pub redirect: RedirectMatch,
    pub scope: EndpointScope,
    pub placement: Placement,
    pub listener: Option<SocketAddr>,
    pub unserved: Option<Unserved>,
}

/// Each Service port with its live counters.
pub type TrafficInput = Vec<(Arc<ServicePort>, Arc<ServedPort>)>;

impl ProxyView<'_> {
    pub fn for_doctor(&self) -> DoctorInput {
        let (fds_used, fd_limit) = self.dataplane.fd_usage();
        let serving = ServingSnapshot {
            service_ports: self.table.ports().count(),
            fds_used,
            fd_limit,
            rule_failures: self.rule_failures.clone(),
            unserved: self.listeners.failed_ports().map(|key| key.service.clone()).collect(),
            subject: audit_subject(self.settings, self.modes, self.listeners, self.table.ports(), |_| true),
            neighbourhood: self.neighbourhood.clone(),
        };
        DoctorInput { settings: self.settings.clone(), modes: self.modes.clone(), serving: Some(serving) }
    }

    pub fn for_traffic(&self) -> TrafficInput {
        let with_counters = |service_port: &Arc<ServicePort>| {
            Some((service_port.clone(), self.dataplane.port(&service_port.key)?.clone()))
        };
        self.table.ports().filter_map(with_counters).collect()
    }

    pub fn for_explain(&self, target: Target) -> ExplainInput {
        let matches = lookup::find(&target, self.table, self.listeners.host());
        let ports: Result<Vec<_>, _> = matches.map(|all| all.iter().map(|one| self.port(one, &target)).collect());
        let found = ports.as_deref().unwrap_or_default();

        let asked: BTreeSet<_> =
            found.iter().flat_map(|port| &port.frontends).map(|one| one.redirect.address).collect();
        let is_asked = |redirect: &RedirectMatch| asked.contains(&redirect.address);
        let service_ports = found.iter().map(|port| &port.service_port);
        ExplainInput {
            subject: audit_subject(self.settings, self.modes, self.listeners, service_ports, is_asked),
            notices: self.notices(&target, found),
            target,
            node: self.settings.node_name.clone(),
            modes: self.modes.clone(),
            ports,
            rule_failures: self.rule_failures.clone(),
            redirects_in_force: self.rules.read_back(),
            neighbourhood: self.neighbourhood.clone(),
        }
    }

    fn notices(&self, target: &Target, found: &[PortSnapshot]) -> BTreeSet<Notice> {
        let services: BTreeSet<&ObjectName> = match target {
            Target::Service(name) => [name].into(),
            // The port may be one that was ignored.
            Target::Address(address) if found.is_empty() => lookup::services_at(address.ip(), self.table).collect(),
            Target::Address(_) => found.iter().map(|port| &port.service_port.key.service).collect(),
        };
        services.into_iter().flat_map(|name| self.table.notices_of(name)).collect()
    }

    fn port(&self, found: &Match, target: &Target) -> PortSnapshot {
        let service_port = &found.service_port;
        let port = self.dataplane.port(&service_port.key);
        let mut snapshot = PortSnapshot {
            service_port: service_port.clone(),
            frontends: self.frontends(found, target),
            limitations: self.listeners.limitations(service_port),
            full_quota: port.and_then(|port| port.full_quota()),
            ejected: BTreeSet::new(),
            probes: BTreeMap::new(),
        };
        let now = sys::now_millis();
        for endpoint in &service_port.endpoints {
            let backend = port.and_then(|port| port.balancer.backend(endpoint.address));
            if backend.is_some_and(|backend| backend.is_ejected(now)) {
                snapshot.ejected.insert(endpoint.address);
            }
            if let Some(probe) = self.dataplane.probe(&service_port.key, endpoint.address) {
                snapshot.probes.insert(endpoint.address, probe);
            }
        }
        snapshot
    }

    fn frontends(&self, found: &Match, target: &Target) -> Vec<FrontendSnapshot> {
        let mut frontends = Vec::new();
        for status in self.listeners.statuses(&found.service_port) {
            for &(kind, redirect) in &status.plan.redirects {
                if found.includes(kind, redirect.address) {
                    frontends.push(FrontendSnapshot {
                        kind,
                        redirect,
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
}
