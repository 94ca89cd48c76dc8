//! `doctor`'s checks. A running proxy makes them itself, with its own programs, limits and credentials.

mod api_access;

use std::collections::BTreeSet;

pub use api_access::api_access;
use rustix::io::Errno;
use rustix::pipe::{SpliceFlags, pipe, splice};

use super::surroundings;
use crate::admin::control::report::{Check, Checkup, Finding, Level};
use crate::config::{Intercept, Settings};
use crate::daemon::audit_subject;
use crate::daemon::cluster_state::ClusterState;
use crate::daemon::neighbourhood::Neighbourhood;
use crate::daemon::proxy::Proxy;
use crate::intercept::audit::{self, Audit, Subject};
use crate::intercept::diagnosis::{self, ClosedChain, Neighbours};
use crate::intercept::tuning;
use crate::intercept::{AddressSupport, Capabilities, InterceptModes};
use crate::model::{Marks, ObjectName};
use crate::sys;
use crate::sys::netlink::Netlink;

/// A connection takes two files, so this is room for about 2,000.
const FEW_FILES: usize = 4096;

#[derive(Clone)]
pub struct Patient {
    pub settings: Settings,
    pub modes: InterceptModes,
    /// `None` until the first lists have come.
    pub serving: Option<Serving>,
}

#[derive(Clone)]
pub struct Serving {
    ports: usize,
    files: (usize, usize),
    rule_error: Option<String>,
    unserved: BTreeSet<ObjectName>,
    subject: Subject,
    neighbourhood: Neighbourhood,
}

impl Serving {
    pub(super) fn of(settings: &Settings, proxy: &Proxy, cluster: &ClusterState) -> Self {
        Self {
            ports: cluster.table.ports().count(),
            files: proxy.listeners.dataplane.files(),
            rule_error: proxy.rule_error.clone(),
            unserved: proxy.listeners.faults().keys().map(|key| key.service.clone()).collect(),
            subject: audit_subject::of(
                settings,
                &proxy.listeners,
                cluster.table.ports().map(|service_port| &**service_port),
                |_| true,
            ),
            neighbourhood: proxy.neighbourhood.clone(),
        }
    }
}

#[derive(Default)]
struct Checks(Vec<Check>);

impl Checks {
    fn add(&mut self, topic: &str, findings: impl IntoIterator<Item = Finding>) {
        self.0.extend(findings.into_iter().map(|finding| Check { topic: topic.into(), finding }));
    }

    /// `neighbourhood` is that of a proxy that serves. Without one, `subject` has no Services.
    fn add_surroundings(&mut self, subject: &Subject, neighbours: &Neighbours, neighbourhood: Option<&Neighbourhood>) {
        let (audit, mut firewall) = audit_or_say_why(subject);
        firewall.extend(audit.obstructions.iter().map(surroundings::obstruction));
        firewall.extend(audit.outranked.iter().map(surroundings::outranked));
        firewall.extend(closed_chains(&subject.modes, neighbourhood.is_some()));
        firewall
            .extend(neighbourhood.into_iter().flat_map(Neighbourhood::recent_displacers).map(surroundings::displaced));
        self.add("firewall", or_fine(firewall, "no chain of another program is in the way"));
        self.add("marks", mark_users(&audit, subject.marks));
        self.add("mesh", audit.open_meshes.iter().map(surroundings::open_mesh));
        let rivals = surroundings::rivals(neighbours, neighbourhood.map(|known| known.kube_proxy));
        self.add("other proxies", or_fine(rivals, "kube-proxy has no rules here"));
        self.add("network policy", [network_policy(neighbours)]);
        self.add("conntrack", [conntrack(diagnosis::conntrack_use())]);
        self.add("source ports", source_ports(neighbourhood.is_some()));
    }

    fn add_modes(&mut self, modes: &InterceptModes, role: &str) {
        self.add("intercept", modes.why_rejected().into_iter().map(|sentence| Level::Skipped.because(sentence)));
        self.add("intercept", modes.grouped().into_iter().map(|(families, mode)| offer(mode, &families, role)));
    }
}

pub(super) async fn with_proxy(patient: Patient) -> Checkup {
    let settings = patient.settings.clone();
    let (node, access) = tokio::join!(tokio::task::spawn_blocking(move || examine(&patient)), api_access(&settings));
    let mut checks = node.unwrap_or_else(|error| {
        Checks(vec![Check { topic: "proxy".into(), finding: Level::Fault.because(error.to_string()) }])
    });
    checks.0.extend(access);
    Checkup::new(checks.0)
}

fn examine(Patient { settings, modes, serving }: &Patient) -> Checks {
    let mut checks = Checks::default();
    checks.add("proxy", proxy(&settings.node_name, serving.as_ref()));
    checks.add("kernel", [kernel()]);
    checks
        .add_modes(modes, if settings.intercept == Intercept::Auto { "is in use" } else { "is in use, as configured" });
    checks.add("intercept", shortcoming(modes.first()));
    let neighbours = diagnosis::neighbours();
    match serving {
        Some(serving) => checks.add_surroundings(&serving.subject, &neighbours, Some(&serving.neighbourhood)),
        None => checks.add_surroundings(&Subject::without_services(modes.clone(), settings.marks), &neighbours, None),
    }
    checks.add("files", serving.iter().map(|serving| files(serving.files)));
    checks
}

/// The checks of a node on which no proxy answers; `absence` says why none does.
pub fn without_proxy(absence: Finding) -> Vec<Check> {
    let (mut checks, is_absent) = (Checks::default(), absence.level == Level::Ok);
    checks.add("proxy", [absence]);
    checks.add("kernel", [kernel()]);
    if !is_absent || !diagnosis::may_look() {
        let why = if is_absent { "that takes root" } else { "a proxy may be using them" };
        checks.add("intercept", [Level::Skipped.because(format!("the kernel's rules were not looked at: {why}"))]);
        return checks.0;
    }
    let neighbours = diagnosis::neighbours();
    if neighbours.kube_splice {
        let finding =
            Level::Fault.because("rules of kube-splice are in the kernel, and no proxy is there to serve them");
        let remedy =
            "start it again, give its --state-dir if that is another, or remove them with `kube-splice --cleanup`";
        checks.add("proxy", [finding.remedy(remedy)]);
        // It may be running after all, and trial rules would look to it like damage.
        return checks.0;
    }
    let ranked = diagnosis::try_modes();
    for (rank, modes) in ranked.iter().enumerate() {
        checks.add_modes(modes, if rank == 0 { "would be chosen" } else { "works too" });
    }
    if let Some(best) = ranked.into_iter().next() {
        checks.add("intercept", shortcoming(best.first()));
        checks.add_surroundings(&Subject::without_services(best, Marks::default()), &neighbours, None);
    }
    sys::process::raise_file_limit();
    checks.add("files", [files((0, sys::process::file_limit()))]);
    checks.0
}

fn audit_or_say_why(subject: &Subject) -> (Audit, Vec<Finding>) {
    match audit::audit(subject, Netlink::netfilter().ok().as_mut()) {
        Ok(audit) => (audit, Vec::new()),
        Err(error) => {
            let finding = Level::Warning.because(format!("other programs' rules could not be read: {error}"));
            (Audit::default(), vec![finding.remedy("try again, at a time when they change less")])
        }
    }
}

/// What other programs do to the frontends and endpoints of `subject`. Only what stops them is a fault.
pub(super) fn in_the_way(subject: &Subject, neighbourhood: &Neighbourhood) -> Vec<Finding> {
    let (audit, mut findings) = audit_or_say_why(subject);
    let as_warning = |finding| Finding { level: Level::Warning, ..finding };
    for obstruction in &audit.obstructions {
        // The proxy goes on to the next endpoint.
        let leaves_endpoints = obstruction.example.leg == audit::Leg::Dial && !audit.blocks_all_dials;
        let finding = surroundings::obstruction(obstruction);
        findings.push(if leaves_endpoints { as_warning(finding) } else { finding });
    }
    let keeps_addresses = subject.endpoints.iter().any(|endpoint| endpoint.sees_clients);
    let outranked = audit.outranked.iter().filter(|outranked| outranked.loses_services || keeps_addresses);
    findings.extend(outranked.map(surroundings::outranked));
    findings.extend(closed_chains(&subject.modes, true));
    findings.extend(neighbourhood.recent_displacers().map(surroundings::displaced));
    findings.extend(audit.open_meshes.iter().map(surroundings::open_mesh).map(as_warning));
    findings.extend(
        surroundings::rivals(&diagnosis::neighbours(), Some(neighbourhood.kube_proxy)).into_iter().map(as_warning),
    );
    findings
}

pub(super) fn failing_rules(level: Level, error: &str) -> Finding {
    level
        .because(format!("the rules can't be updated: {error}"))
        .remedy("mend that, or restart the proxy with another --intercept")
}

fn proxy(node: &str, serving: Option<&Serving>) -> Vec<Finding> {
    let name = concat!("kube-splice ", env!("CARGO_PKG_VERSION"));
    let Some(Serving { ports, rule_error, unserved, .. }) = serving else {
        return vec![
            Level::Fault.because(format!("{name} serves nothing yet: it is waiting for the list of Services")),
        ];
    };
    let mut findings = vec![Level::Ok.because(format!("{name} serves {ports} Service ports as node {node}"))];
    findings.extend(rule_error.iter().map(|error| failing_rules(Level::Fault, error)));
    findings.extend(unserved.first().map(|first| {
        let others = if unserved.len() > 1 { format!(" and {} more", unserved.len() - 1) } else { String::new() };
        let message = format!("an address is not served for Service {first}{others}");
        Level::Fault.because(message).remedy(format!("run `kube-splice explain {first}`"))
    }));
    findings
}

fn kernel() -> Finding {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let attempt = pipe().and_then(|from| Ok((from, pipe()?)));
    // Where the call works, it finds the pipe empty.
    match attempt.and_then(|(from, to)| splice(&from.0, None, &to.1, None, 1, SpliceFlags::NONBLOCK)) {
        Ok(_) | Err(Errno::AGAIN) => Level::Ok.because(format!("Linux {release}, with splice")),
        Err(error) => {
            Level::Warning.because(format!("Linux {release}; splice fails ({error}), so all bytes are copied"))
        }
    }
}

fn offer(Capabilities { mode, detail, keep_source, .. }: &Capabilities, families: &str, role: &str) -> Finding {
    let can = if *keep_source { "can" } else { "can't" };
    Level::Ok.because(format!("{mode} ({detail}) {role}: {families}; {can} keep clients' addresses"))
}

fn shortcoming(capabilities: &Capabilities) -> Option<Finding> {
    match capabilities.address_support {
        AddressSupport::Ports => None,
        AddressSupport::WholeClusterIps => Some(
            Level::Warning
                .because("without routing rules by port, external and load-balancer IPs work only if the node has them")
                .remedy("use a kernel with nftables or iptables NAT, or Linux 4.17 or later with policy routing"),
        ),
        AddressSupport::None => Some(
            Level::Fault
                .because("neither rules nor routes can be added, so no cluster IP is served")
                .remedy("give the proxy CAP_NET_ADMIN"),
        ),
    }
}

fn closed_chains(modes: &InterceptModes, is_serving: bool) -> Vec<Finding> {
    let findings = diagnosis::closed_chains(modes).into_iter().map(|ClosedChain { name, remedy, can_be_opened }| {
        if can_be_opened && !is_serving {
            return Level::Ok.because(format!("the chain {name} filters input; the proxy will open it for Services"));
        }
        Level::Warning
            .because(format!("the host's chain {name} may block Services, and the proxy can't open it"))
            .remedy(format!("if it does, run {remedy}"))
    });
    findings.collect()
}

fn mark_users(audit: &Audit, marks: Marks) -> Vec<Finding> {
    const MAX_LISTED: usize = 8;
    let (users, free) = (&audit.mark_users.users, audit.mark_users.free);
    let mut findings: Vec<_> = users.iter().take(MAX_LISTED).map(|user| surroundings::mark_user(user, free)).collect();
    if users.len() > MAX_LISTED {
        findings.push(Level::Warning.because(format!("so do {} more chains", users.len() - MAX_LISTED)));
    }
    or_fine(findings, &format!("no other rule uses the bits {marks}"))
}

fn or_fine(findings: Vec<Finding>, message: &str) -> Vec<Finding> {
    if findings.is_empty() { vec![Level::Ok.because(message)] } else { findings }
}

fn network_policy(neighbours: &Neighbours) -> Finding {
    if neighbours.policy_plugins.is_empty() {
        return Level::Ok.because("no plugin that is known to enforce NetworkPolicy was found");
    }
    let plugins = neighbours.policy_plugins.join(" and ");
    Level::Warning
        .because(format!("{plugins} can enforce NetworkPolicy, and sees a node as the client of Service traffic"))
        .remedy(
            "keep kube-proxy where policies must isolate Services; elsewhere admit the nodes' addresses with an \
             ipBlock",
        )
}

fn fullness(used: usize, most: usize) -> Level {
    match used.saturating_mul(100).checked_div(most) {
        Some(99..) => Level::Fault,
        Some(75..) => Level::Warning,
        _ => Level::Ok,
    }
}

fn conntrack(entries: Option<(usize, usize)>) -> Finding {
    let Some((used, most)) = entries else { return Level::Ok.because("not loaded") };
    let finding = fullness(used, most).because(format!("{used} of {most} entries are in use"));
    match finding.level {
        Level::Ok => finding,
        _ => finding.remedy("a full table drops new connections; raise conntrack.maxPerCore or nf_conntrack_max"),
    }
}

/// A proxy sets this when it starts, if it may.
fn source_ports(is_serving: bool) -> Option<Finding> {
    (is_serving && !tuning::reuses_time_wait()).then(|| {
        Level::Warning
            .because("closed connections hold their ports, so an endpoint can take about 470 new ones a second")
            .remedy("run `sysctl net.ipv4.tcp_tw_reuse=1` on the node, or install the chart with setSysctls=true")
    })
}

fn files((used, most): (usize, usize)) -> Finding {
    let level = fullness(used, most).max(if most < FEW_FILES { Level::Warning } else { Level::Ok });
    let finding = level.because(format!("{used} of {most} are in use; a connection takes two"));
    match level {
        Level::Ok => finding,
        _ => finding.remedy(
            "raise LimitNOFILE of the proxy's or the container runtime's unit; `kube-splice top` shows who uses them",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_limit_that_is_reached_is_a_fault() {
        let levels = [(0, 0), (10, 1000), (800, 1000), (995, 1000)].map(|entries| conntrack(Some(entries)).level);
        assert_eq!(levels, [Level::Ok, Level::Ok, Level::Warning, Level::Fault]);
        let levels = [(10, 65_536), (10, 1024), (1030, 1024)].map(|used| files(used).level);
        assert_eq!(levels, [Level::Ok, Level::Warning, Level::Fault]);
    }
}
