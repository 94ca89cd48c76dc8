//! `doctor`'s checks. A running proxy makes them itself, with its own programs, limits and credentials.

mod api_access;

use std::collections::BTreeSet;

pub use api_access::api_access;
use rustix::io::Errno;
use rustix::pipe::{SpliceFlags, pipe, splice};

use crate::admin::control::report::{Check, Checkup, Finding, Level};
use crate::config::{Intercept, Settings};
use crate::daemon::proxy::Proxy;
use crate::daemon::world::World;
use crate::intercept::diagnosis::{self, Neighbours};
use crate::intercept::tuning;
use crate::intercept::{Capabilities, Reach};
use crate::model::{Family, ObjectName, Way};
use crate::sys;

/// A connection takes two files, so this is room for about 2,000.
const FEW_FILES: usize = 4096;

#[derive(Clone)]
pub struct Patient {
    pub settings: Settings,
    pub capabilities: Capabilities,
    pub passed_over: Vec<(Way, String)>,
    /// `None` until the first lists have come.
    pub serving: Option<Serving>,
}

#[derive(Clone)]
pub struct Serving {
    ports: usize,
    files: (usize, usize),
    rule_error: Option<String>,
    unserved: BTreeSet<ObjectName>,
}

impl Serving {
    pub(super) fn of(proxy: &Proxy, world: &World) -> Self {
        Self {
            ports: world.table.ports().count(),
            files: proxy.services.dataplane.files(),
            rule_error: proxy.rule_error.clone(),
            unserved: proxy.services.faults().keys().map(|key| key.service.clone()).collect(),
        }
    }
}

#[derive(Default)]
struct Checks(Vec<Check>);

impl Checks {
    fn add(&mut self, topic: &str, findings: impl IntoIterator<Item = Finding>) {
        self.0.extend(findings.into_iter().map(|finding| Check { topic: topic.into(), finding }));
    }

    fn add_surroundings(&mut self, capabilities: &Capabilities, neighbours: &Neighbours, is_serving: bool) {
        self.add("firewall", firewall(capabilities, is_serving));
        self.add("other proxies", rivals(neighbours, is_serving));
        self.add("network policy", [network_policy(neighbours)]);
        self.add("conntrack", [conntrack(diagnosis::conntrack_use())]);
        self.add("source ports", source_ports(is_serving));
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

fn examine(Patient { settings, capabilities, passed_over, serving }: &Patient) -> Checks {
    let mut checks = Checks::default();
    checks.add("proxy", proxy(&settings.node_name, serving.as_ref()));
    checks.add("kernel", [kernel()]);
    checks.add("intercept", passed_over.iter().map(|(way, cause)| unavailable(*way, cause)));
    let how = if settings.intercept == Intercept::Auto { "is in use" } else { "is in use, as configured" };
    checks.add("intercept", [offer(capabilities, how)]);
    checks.add("intercept", shortcoming(capabilities));
    checks.add_surroundings(capabilities, &diagnosis::neighbours(), serving.is_some());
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
    let mut chosen = None;
    for (way, result) in diagnosis::try_ways() {
        let finding = match result {
            Err(cause) => unavailable(way, &cause.to_string()),
            Ok(other) if chosen.is_some() => offer(&other, "works too"),
            Ok(best) => offer(chosen.insert(best), "would be chosen"),
        };
        checks.add("intercept", [finding]);
    }
    if let Some(chosen) = &chosen {
        checks.add("intercept", shortcoming(chosen));
        checks.add_surroundings(chosen, &neighbours, false);
    }
    sys::process::raise_file_limit();
    checks.add("files", [files((0, sys::process::file_limit()))]);
    checks.0
}

/// What may keep a client from the listener although the rule is there.
pub(super) fn in_the_way(capabilities: &Capabilities) -> Vec<Finding> {
    let findings = firewall(capabilities, true).into_iter().chain(rivals(&diagnosis::neighbours(), true));
    findings
        .filter(|found| found.level >= Level::Warning)
        .map(|found| Finding { level: Level::Warning, ..found })
        .collect()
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

fn unavailable(way: Way, cause: &str) -> Finding {
    Level::Skipped.because(format!("{way} does not work here: {cause}"))
}

fn offer(Capabilities { way, detail, families, keep_source, .. }: &Capabilities, role: &str) -> Finding {
    let names: Vec<_> = families.iter().copied().map(Family::name).collect();
    let can = if keep_source.is_empty() { "can't" } else { "can" };
    Level::Ok.because(format!("{way} ({detail}) {role}: {}; {can} keep clients' addresses", names.join(" and ")))
}

fn shortcoming(capabilities: &Capabilities) -> Option<Finding> {
    match capabilities.reach {
        Reach::Ports => None,
        Reach::WholeClusterIps => Some(
            Level::Warning
                .because("without routing rules by port, external and load-balancer IPs work only if the node has them")
                .remedy("use a kernel with nftables or iptables NAT, or Linux 4.17 or later with policy routing"),
        ),
        Reach::None => Some(
            Level::Fault
                .because("neither rules nor routes can be added, so no cluster IP is served")
                .remedy("give the proxy CAP_NET_ADMIN"),
        ),
    }
}

fn firewall(capabilities: &Capabilities, is_serving: bool) -> Vec<Finding> {
    let findings = diagnosis::closed_chains(capabilities).into_iter().map(|(chain, command, will_open)| {
        if will_open && !is_serving {
            return Level::Ok.because(format!("the chain {chain} filters input; the proxy will open it for Services"));
        }
        Level::Warning
            .because(format!("the host's chain {chain} may block Services, and the proxy can't open it"))
            .remedy(format!("if it does, run {command}"))
    });
    let overruled = diagnosis::overruled(&capabilities.families).into_iter().map(|chain| {
        Level::Warning
            .because(format!("the host's chain {chain} drops or rejects before our rule, and may block Services"))
            .remedy("unless that is meant, move the host's rule below ours, which accepts only Services' traffic")
    });
    or_fine(findings.chain(overruled).collect(), "no input chain of the host is in the way")
}

fn rivals(Neighbours { kube_proxy, unread, .. }: &Neighbours, is_serving: bool) -> Vec<Finding> {
    let mut findings = Vec::new();
    if !kube_proxy.is_empty() {
        let message = format!("kube-proxy has rules in {}", Vec::from_iter(kube_proxy.clone()).join(" and "));
        findings.push(match is_serving {
            true => Level::Fault
                .because(message + ", which compete with ours")
                .remedy("stop kube-proxy on this node, then restart kube-splice, which removes them"),
            false => {
                Level::Warning.because(message).remedy("stop kube-proxy first; kube-splice removes them as it starts")
            }
        });
    }
    findings.extend(diagnosis::ipvs_warning().map(|warning| Level::Warning.because(warning)));
    findings.extend(unread.iter().map(|cause| Level::Warning.because(cause).remedy(diagnosis::UNREAD_REMEDY)));
    or_fine(findings, "kube-proxy has no rules here")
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
