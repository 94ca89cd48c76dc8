//! From the facts about a Service port to causes and remedies.

use std::mem::discriminant;

use crate::admin::control::report::{Clients, Dial, EndpointReport, Finding, FrontendReport, Level, PortReport, Rule};
use crate::model::{ObjectName, Protocol, TrafficPolicy};

/// What the proxy knows to be wrong with a port.
pub struct Problems {
    /// Each names the first address of a listener that could not be opened.
    pub faults: Vec<String>,
    pub limitations: Vec<String>,
    /// The files that the Service holds, if it may take no more.
    pub full_quota: Option<usize>,
}

pub fn of(
    port: &PortReport,
    Problems { mut faults, limitations, full_quota }: Problems,
    by_address: bool,
) -> Vec<Finding> {
    if port.frontends.is_empty() {
        let cause = limitations.first().map_or("other Services have all of the port's addresses", String::as_str);
        return vec![Level::Fault.because(cause)];
    }
    // Faults at the port's other addresses are beside the point.
    let unserved = || port.frontends.iter().filter(|frontend| frontend.listener.is_none());
    let is_named = |fault: &String| unserved().any(|frontend| fault.contains(&format!(" {}/", frontend.address)));
    if unserved().next().is_none() || faults.iter().any(is_named) {
        faults.retain(is_named);
    }
    let mut findings: Vec<_> = faults.into_iter().map(|fault| Level::Fault.because(fault)).collect();
    findings.extend(limitations.into_iter().map(|limitation| Level::Warning.because(limitation)));
    findings.extend(port.frontends.iter().filter_map(rule));
    findings.extend(port.frontends.iter().filter_map(|frontend| without_endpoints(port, frontend, by_address)));
    findings.dedup();
    findings.extend(full_quota.map(|held| at_its_share(port.protocol, held)));
    findings.extend(failed_dials(port));
    findings
}

fn rule(frontend: &FrontendReport) -> Option<Finding> {
    let finding = match frontend.rule {
        Rule::Missing if frontend.listener.is_some() => {
            Level::Fault.because(format!("the kernel does not lead {frontend} to the proxy"))
        }
        Rule::Unknown => Level::Warning.because("the kernel's rules could not be read in time"),
        _ => return None,
    };
    Some(finding.remedy("the proxy puts its rules back within seconds; if this lasts, run `kube-splice doctor`"))
}

fn at_its_share(protocol: Protocol, held: usize) -> Finding {
    let (level, effect) = match (protocol, held) {
        (Protocol::Tcp, _) => (Level::Fault, "new connections are reset"),
        (Protocol::Udp, 0) => (Level::Fault, "new flows are dropped"),
        (Protocol::Udp, _) => (Level::Warning, "each new flow ends one of its oldest"),
    };
    let cause = match held {
        0 => "the proxy has no files to spare".into(),
        _ => format!("the Service holds {held} files for {protocol}, which is all of its share"),
    };
    level.because(format!("{cause}, so {effect}")).remedy(
        "look in `kube-splice top` for clients that leave too many open, or raise LimitNOFILE of the proxy's or the \
         container runtime's unit",
    )
}

fn used(port: &PortReport, policy: TrafficPolicy) -> impl Iterator<Item = &EndpointReport> {
    port.endpoints.iter().filter(move |endpoint| endpoint.used_for.contains(&policy))
}

fn without_endpoints(port: &PortReport, frontend: &FrontendReport, by_address: bool) -> Option<Finding> {
    if used(port, frontend.policy).next().is_some() {
        return None;
    }
    let ObjectName { namespace, name } = &port.service;
    let slices = format!("`kubectl -n {namespace} describe endpointslice -l kubernetes.io/service-name={name}`");
    Some(if port.endpoints.is_empty() {
        Level::Fault.because("the port has no endpoints, so clients are refused").remedy(format!(
            "check that the Service's selector matches running pods, and that a named targetPort is one of \
             theirs: {slices}"
        ))
    } else if !port.endpoints.iter().any(|endpoint| endpoint.serving) {
        Level::Fault
            .because("no endpoint is ready, so clients are refused")
            .remedy(format!("find out why the pods fail their readiness probes; {slices} names them"))
    } else if frontend.clients == Clients::Outside {
        // For the Service as a whole this is how the policy is meant to work.
        (if by_address { Level::Fault } else { Level::Warning })
            .because("externalTrafficPolicy is Local and no ready endpoint is on this node, so clients from outside are dropped")
            .remedy("send them to a node that runs one of the pods, or set externalTrafficPolicy: Cluster")
    } else {
        Level::Fault
            .because("internalTrafficPolicy is Local and no ready endpoint is on this node, so clients are dropped")
            .remedy("run one of the pods on this node, or set internalTrafficPolicy: Cluster")
    })
}

/// What is wrong and what to do, for a dial that failed.
fn failure(dial: &Dial) -> Option<(String, &'static str)> {
    let (cause, remedy) = match dial {
        Dial::Answered { .. } | Dial::Silent | Dial::NotTried => return None,
        Dial::Refused => {
            ("refused by", "check that targetPort is the port that the pod listens on, and not on 127.0.0.1 alone")
        }
        Dial::NoRoute => (
            "no route from this node to",
            "check the route with `ip route get`, the network plugin, that the pod exists, and firewalls on the way",
        ),
        Dial::Timeout => (
            "timeout: no answer from",
            "look for a NetworkPolicy or firewall that drops this node's packets, a broken overlay, or a node \
             that is down",
        ),
        Dial::Loop => (
            "a loop: the proxy itself has the address",
            "list the pods' own addresses in the EndpointSlice, not those of a Service",
        ),
        Dial::Failed { error } => {
            return Some((
                format!("{error} on dialling"),
                "check this node's output firewall, and `kube-splice doctor`",
            ));
        }
    };
    Some((cause.into(), remedy))
}

/// One finding for each kind of failure. The proxy tries the next endpoint, so it takes a whole set to make a fault.
fn failed_dials(port: &PortReport) -> Vec<Finding> {
    let is_dead = |policy: &TrafficPolicy| {
        let tried = || used(port, *policy).filter(|endpoint| endpoint.dial != Dial::NotTried);
        tried().all(|endpoint| failure(&endpoint.dial).is_some())
    };
    let dead: Vec<_> = [TrafficPolicy::Cluster, TrafficPolicy::Local].into_iter().filter(is_dead).collect();
    let mut left: Vec<_> = port.endpoints.iter().filter(|endpoint| !endpoint.used_for.is_empty()).collect();
    let mut findings = Vec::new();
    while let Some(dial) = left.first().map(|first| &first.dial) {
        let alike: Vec<_> = left.extract_if(.., |other| discriminant(&other.dial) == discriminant(dial)).collect();
        let Some((cause, remedy)) = failure(dial) else { continue };
        let mut who = alike.iter().take(3).map(|endpoint| endpoint.address.to_string()).collect::<Vec<_>>().join(", ");
        who.extend((alike.len() > 3).then(|| format!(" and {} more", alike.len() - 3)));
        let finding = match alike.iter().any(|endpoint| endpoint.used_for.iter().any(|policy| dead.contains(policy))) {
            true => Level::Fault.because(format!("{cause} {who}")),
            false => Level::Warning.because(format!("{cause} {who}; clients go to the other endpoints")),
        };
        findings.push(finding.remedy(remedy));
    }
    findings
}
