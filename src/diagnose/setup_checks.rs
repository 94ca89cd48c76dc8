//! `doctor`'s checks of what an operator has set up: the configuration file, the Services' annotations, and whether
//! this node lets other nodes reach its pods.

use std::net::SocketAddr;

use super::cause::SetupCause;
use super::finding::Finding;
use crate::admin::control::report::Level;
use crate::config::{self, Settings};
use crate::intercept::audit::{AuditedEndpoint, RoutedPaths};
use crate::intercept::tuning;
use crate::model::{Family, Host, ObjectName, Protocol};
use crate::services::{Notice, Table};
use crate::sys::netlink::route;

const MAX_LISTED_ANNOTATIONS: usize = 16;
/// A node has about 110 pods, and the chains of a network plugin are long.
const MAX_FOLLOWED: usize = 256;
/// Before there is a proxy, no endpoint is known, and this stands for any port of a pod.
const SAMPLE_PORT: u16 = 80;

pub fn config_file(settings: &Settings) -> Option<Finding> {
    let then = settings.source_file.as_ref()?;
    let load = if settings.beside_kube_proxy { config::load_beside } else { config::load };
    let now = match load(Some(&then.path), Vec::new()) {
        Ok(loaded) => loaded.settings.source_file?,
        Err(error) => return Some(Finding::warning(SetupCause::ConfigBroken(error))),
    };
    let fields = then.fields_that_differ(&now);
    if fields.is_empty() {
        return Some(Finding::ok(SetupCause::ConfigUnchanged(now.path)));
    }
    Some(Finding::warning(SetupCause::ConfigChanged { path: now.path, fields }))
}

/// The first notices about annotations, and how many more there are.
#[derive(Clone, Default)]
pub struct Annotations {
    listed: Vec<(ObjectName, Notice)>,
    others: usize,
}

impl Annotations {
    pub fn of(table: &Table) -> Self {
        let all = table.annotation_notices();
        let listed =
            all.iter().take(MAX_LISTED_ANNOTATIONS).map(|&(service, notice)| (service.clone(), notice.clone()));
        Self { listed: listed.collect(), others: all.len().saturating_sub(MAX_LISTED_ANNOTATIONS) }
    }

    pub fn findings(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        for (service, notice) in self.listed.iter().cloned() {
            findings.push(Finding::warning(SetupCause::Annotation(service, notice)));
        }
        if self.others > 0 {
            findings.push(Finding::warning(SetupCause::MoreAnnotations(self.others)));
        }
        findings
    }
}

/// A proxy spares its clients this node's FORWARD chains. But another node's dials to a pod here must still pass them.
/// `may_be_meant` says that a network plugin here enforces policies.
pub fn endpoints_shut_off(host: &Host, endpoints: &[AuditedEndpoint], may_be_meant: bool) -> Vec<Finding> {
    let local = endpoints.iter().filter(|one| one.is_on_this_node && !host.owns(one.address.ip()));
    let pods: Vec<_> = local.map(|endpoint| (endpoint.protocol, endpoint.address)).collect();
    if pods.is_empty() {
        return Vec::new();
    }
    let Ok(mut rules) = RoutedPaths::read(host) else { return Vec::new() };
    let if_all = if may_be_meant { Level::Warning } else { Level::Fault };
    Family::ALL.into_iter().filter_map(|family| shut_off(&mut rules, family, &pods, if_all)).collect()
}

/// The same check before there is a proxy, of the pods that the node's own tables tell of.
pub fn pods_shut_off() -> Vec<Finding> {
    let addresses = route::own_addresses().unwrap_or_default();
    let host = Host { addresses, ..Host::default() };
    let Ok(mut rules) = RoutedPaths::read(&host) else { return Vec::new() };
    let mut findings = Vec::new();
    for family in Family::ALL {
        let pods: Vec<_> =
            rules.local_pods(family).into_iter().map(|ip| (Protocol::Tcp, (ip, SAMPLE_PORT).into())).collect();
        findings.extend(shut_off(&mut rules, family, &pods, Level::Warning));
    }
    findings
}

/// Only a chain that is certain counts. `if_all` is the level if no pod is left that other nodes can reach.
fn shut_off(
    rules: &mut RoutedPaths,
    family: Family,
    pods: &[(Protocol, SocketAddr)],
    if_all: Level,
) -> Option<Finding> {
    let pods: Vec<_> = pods.iter().filter(|(_, pod)| Family::of(pod.ip()) == family).take(MAX_FOLLOWED).collect();
    if !pods.is_empty() && !tuning::forwards(family) {
        return Some(Finding::new(if_all, SetupCause::ForwardingOff(family)));
    }
    let mut stopped = Vec::new();
    for &&(protocol, pod) in &pods {
        if let Some((source, block)) = rules.blocks_other_nodes(protocol, pod).filter(|(_, block)| block.is_certain) {
            stopped.push((source, block, pod));
        }
    }
    let level = if stopped.len() == pods.len() { if_all } else { Level::Warning };
    let (source, block, pod) = stopped.into_iter().next()?;
    Some(Finding::new(level, SetupCause::PodsShutOff { block, source, pod: pod.ip() }))
}
