//! `kube-splice explain`.

use std::process::ExitCode;

use super::output::{BOLD, Common, NORMAL, Page, label, no_answer};
use super::wording;
use crate::admin::control::report::{
    Assessment, Client, Clients, Dial, EndpointReport, Explanation, FrontendReport, Level, PortReport, Rule, Target,
    Verdict,
};
use crate::admin::control::{self, Query};
use crate::model::{Algorithm, InterceptMode, PolicyMode, TrafficPolicy};
use crate::policy::Direction;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// IP:PORT as a client dials it, or a Service as NAMESPACE/NAME
    target: Target,
    /// Say what NetworkPolicy does with this client: a Pod as NAMESPACE/NAME, or an IP address
    #[arg(long, value_name = "CLIENT")]
    from: Option<Client>,
    #[command(flatten)]
    common: Common,
}

pub fn run(Args { target, from, common }: Args) -> ExitCode {
    match control::ask::<Explanation>(&common.state_dir, &Query::Explain(target, from)) {
        Ok(explanation) => common.finish(&explanation, explanation.works, render),
        Err(error) => no_answer(error),
    }
}

fn render(Explanation { works, node, mode, policy_mode, from, ports, findings, .. }: &Explanation, page: &mut Page) {
    for port in ports {
        render_port(port, *mode, *policy_mode, page);
        page.line(&[]);
    }
    for finding in findings {
        page.finding("", "", finding);
    }
    let is_proven = |port: &PortReport| {
        port.endpoints.iter().any(|e| e.takes_client(*policy_mode) && matches!(e.dial, Dial::Answered { .. }))
    };
    let client = from.as_ref().map(|client| format!(" for {client}")).unwrap_or_default();
    let (level, verdict) = if !works {
        (Level::Fault, format!("It does not work on node {node}{client}."))
    } else if ports.is_empty() || ports.iter().any(PortReport::is_in_kernel) {
        (Level::Ok, format!("No fault found on node {node}{client}. kube-proxy's rules were not checked."))
    } else if ports.iter().all(is_proven) {
        (Level::Ok, format!("It works on node {node}{client}."))
    } else {
        (Level::Ok, format!("No fault found on node {node}{client}, but not every port had an answer."))
    };
    page.line(&[(label(level).0, &verdict)]);
}

fn render_port(port: &PortReport, mode: InterceptMode, policy_mode: PolicyMode, page: &mut Page) {
    let PortReport { service, name, port: number, protocol, family, .. } = port;
    let name = if name.is_empty() { String::new() } else { format!(" ({name})") };
    page.line(&[(BOLD, &format!("Service {service}, port {number}/{protocol}{name}, {family}"))]);
    let mut step = |heading: &str, parts: &[(_, &str)]| {
        page.line(&[&[(NORMAL, format!("  {heading:9}").as_str())], parts].concat());
    };
    if let Some(client) = port.client {
        step("client", &[(NORMAL, &client.to_string())]);
    }
    if let Some(path) = &port.path {
        let style = if path.has_fallback() { label(Level::Warning).0 } else { NORMAL };
        step("path", &[(style, &wording::path(path))]);
        for fallback in wording::fallbacks(path) {
            step("fallback", &[(style, &fallback)]);
        }
    }
    for frontend in &port.frontends {
        step("address", &[(NORMAL, &audience(frontend))]);
        // A port that is left to kube-proxy for good has neither.
        if port.is_in_kernel() && frontend.listener.is_none() && frontend.rule == Rule::NotNeeded {
            continue;
        }
        let (level, text) = interception(frontend, mode);
        let scope = if port.is_in_kernel() { ", for the clients that are taken" } else { "" };
        step("kernel", &[(label(level).0, &format!("{text}{scope}"))]);
    }
    let balancing_mode = port.balancing_mode(policy_mode);
    step("balance", &[(NORMAL, &balance(port, balancing_mode))]);
    let width = port.endpoints.iter().map(|endpoint| endpoint.address.to_string().len()).max().unwrap_or(0);
    let dial_width = port.endpoints.iter().map(|endpoint| dial(endpoint).1.len()).max().unwrap_or(0);
    for endpoint in &port.endpoints {
        let (level, result) = dial(endpoint);
        let (address, result) = (format!("{:width$}  ", endpoint.address), format!("{result:dial_width$}  "));
        step("endpoint", &[(NORMAL, &address), (label(level).0, &result), (NORMAL, &usage(endpoint, balancing_mode))]);
        if let Some(assessment) = endpoint.network_policy.as_ref().filter(|_| !endpoint.used_for.is_empty()) {
            let (level, text) = verdict(assessment, policy_mode);
            step("", &[(label(level).0, &text)]);
            for (direction, grounds) in
                [(Direction::Egress, &assessment.egress), (Direction::Ingress, &assessment.ingress)]
            {
                step("", &[(NORMAL, "  "), (NORMAL, &wording::grounds(direction, grounds))]);
            }
        }
    }
    for finding in &port.findings {
        page.finding("  ", "", finding);
    }
}

fn audience(frontend: &FrontendReport) -> String {
    let mut text = wording::frontend(frontend.kind, frontend.address);
    text += match frontend.clients {
        Clients::All => "",
        Clients::Inside => ", from pods and this node",
        Clients::Outside => ", from outside",
    };
    if let Some(ranges) = &frontend.source_ranges {
        let ranges: Vec<_> = ranges.iter().map(ToString::to_string).collect();
        text += &format!(", only for sources in [{}]", ranges.join(", "));
    }
    if frontend.policy == TrafficPolicy::Local {
        text += ", to endpoints on this node only (Local)";
    }
    text
}

fn interception(frontend: &FrontendReport, mode: InterceptMode) -> (Level, String) {
    let Some(listener) = frontend.listener else { return (Level::Fault, "the proxy does not listen for it".into()) };
    let (means, end) = match mode {
        InterceptMode::Direct => ("route".into(), "the proxy's listener on this address".into()),
        _ => (format!("{mode} rule"), format!("the proxy's port {}", listener.port())),
    };
    match frontend.rule {
        Rule::Present => (Level::Ok, format!("the {means} to {end} is in place")),
        Rule::Missing => (Level::Fault, format!("the {means} to {end} is missing")),
        Rule::Unknown => (Level::Warning, format!("the {means} to {end} could not be read")),
        Rule::NotNeeded => (Level::Ok, "the node has the address, and the proxy listens on it".into()),
    }
}

fn balance(port: &PortReport, policy_mode: PolicyMode) -> String {
    let algorithm = match port.algorithm {
        _ if port.is_in_kernel() => "by kube-proxy,",
        Algorithm::RoundRobin => "round robin",
        Algorithm::LeastConnections => "least connections",
        Algorithm::Random => "random",
    };
    let used = port.endpoints.iter().filter(|endpoint| endpoint.takes_client(policy_mode)).count();
    let affinity = port.affinity_seconds.map(|seconds| format!("; a client keeps its endpoint for {seconds} s"));
    format!("{algorithm} over {used} of {} endpoints{}", port.endpoints.len(), affinity.unwrap_or_default())
}

fn verdict(assessment: &Assessment, policy_mode: PolicyMode) -> (Level, String) {
    let (level, word) = match (assessment.verdict, policy_mode) {
        (Verdict::Allowed, _) => (Level::Ok, "allowed"),
        (Verdict::Undecided, _) => (Level::Warning, "undecided"),
        (Verdict::Denied, PolicyMode::Enforce) => (Level::Fault, "denied"),
        (Verdict::Denied, PolicyMode::Audit | PolicyMode::Off) => (Level::Warning, "would be denied"),
    };
    (level, assessment.pod.as_ref().map_or(word.into(), |pod| format!("{word}: Pod {pod}")))
}

fn usage(endpoint: &EndpointReport, policy_mode: PolicyMode) -> String {
    let mut text = match (endpoint.used_for.is_empty(), &endpoint.unused_because) {
        (true, Some(reason)) => return format!("not used: {reason}"),
        (true, None) => return "not used".into(),
        (false, _) if !endpoint.takes_client(policy_mode) => return "not used for this client".into(),
        (false, Some(reason)) => format!("used, but not for every address: {reason}"),
        (false, None) if endpoint.local => "used, on this node".into(),
        (false, None) => "used".into(),
    };
    if endpoint.terminating {
        text += "; terminating";
    }
    if endpoint.ejected {
        text += "; ejected for now, after a failure";
    }
    text
}

fn dial(endpoint: &EndpointReport) -> (Level, String) {
    match &endpoint.dial {
        _ if endpoint.dial_is_inconclusive => (Level::Skipped, "not checked".into()),
        Dial::Answered { micros } => (Level::Ok, format!("answered in {:.1} ms", *micros as f64 / 1000.0)),
        Dial::Silent => (Level::Skipped, "silent, which proves nothing for UDP".into()),
        Dial::NotTried => (Level::Skipped, "not dialled, for lack of time".into()),
        Dial::Refused => (Level::Fault, "refused".into()),
        Dial::NoRoute => (Level::Fault, "no route".into()),
        Dial::Timeout => (Level::Fault, "timeout".into()),
        Dial::Loop => (Level::Fault, "leads back to the proxy".into()),
        Dial::Failed { error } => (Level::Fault, error.clone()),
    }
}
