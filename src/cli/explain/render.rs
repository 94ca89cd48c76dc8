//! `explain`'s report as text.

use crate::admin::control::report::{
    Assessment, Clients, Cure, Dial, EndpointReport, Explanation, FrontendReport, Level, PortReport, Rule,
    ServiceDials, Verdict,
};
use crate::cli::output::{BOLD, NORMAL, Page, label};
use crate::cli::wording;
use crate::model::{Algorithm, InterceptMode, PolicyMode, TrafficPolicy};
use crate::policy::Direction;

pub fn render(explanation: &Explanation, page: &mut Page) {
    let Explanation { works, proven, node, mode, policy_mode, from, ports, findings, not_checked, cure, .. } =
        explanation;
    for port in ports {
        render_port(port, *mode, *policy_mode, page);
        page.line(&[]);
    }
    for finding in findings {
        page.finding("", "", finding);
    }
    if !not_checked.is_empty() {
        let gaps: Vec<_> = not_checked.iter().map(|gap| wording::unchecked(*gap)).collect();
        page.line(&[(label(Level::Skipped).0, &format!("Not checked: {}.", gaps.join("; ")))]);
    }
    let client = from.as_ref().map(|client| format!(" for {client}")).unwrap_or_default();
    let (level, verdict) = match (works, proven) {
        (false, _) => (Level::Fault, format!("It does not work on node {node}{client}.")),
        (true, true) => (Level::Ok, format!("It answers on node {node}{client}.")),
        (true, false) => {
            (Level::Warning, format!("No fault found on node {node}{client}, but not every port was seen to answer."))
        }
    };
    page.line(&[(label(level).0, &verdict)]);
    if let Some(cure) = cure {
        let subject = if *works && *cure != Cure::NotNeeded { "As to the warnings: " } else { "" };
        page.line(&[(NORMAL, subject), (if *works { NORMAL } else { BOLD }, wording::cure(*cure))]);
    }
}

/// `mode` is that of the proxy, if one runs.
fn render_port(port: &PortReport, mode: Option<InterceptMode>, policy_mode: PolicyMode, page: &mut Page) {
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
        if let Some((level, text)) = kernel(port, frontend, mode) {
            step("kernel", &[(label(level).0, &text)]);
        }
        for dials in &frontend.dials {
            let (level, text) = service_dials(dials);
            step("dial", &[(label(level).0, &text)]);
        }
    }
    let balancing_mode = port.balancing_mode(policy_mode);
    step("balance", &[(NORMAL, &balance(port, balancing_mode))]);
    let width = port.endpoints.iter().map(|endpoint| endpoint.address.to_string().len()).max().unwrap_or(0);
    let dial_width = port.endpoints.iter().map(|endpoint| dial(endpoint).1.len()).max().unwrap_or(0);
    for endpoint in &port.endpoints {
        let (level, result) = dial(endpoint);
        let (address, result) = (format!("{:width$}  ", endpoint.address), format!("{result:dial_width$}  "));
        step("endpoint", &[(NORMAL, &address), (label(level).0, &result), (NORMAL, &usage(endpoint, balancing_mode))]);
        if let Some(from_client) = &endpoint.client_dial {
            let (level, result) = result_of(from_client);
            step(
                "",
                &[
                    (NORMAL, &format!("{:width$}  ", "")),
                    (label(level).0, &result),
                    (NORMAL, ", straight from the client"),
                ],
            );
        }
        if let Some(assessment) = endpoint.network_policy.as_ref().filter(|_| !endpoint.used_for.is_empty()) {
            let (level, text) = verdict(assessment, if mode.is_some() { policy_mode } else { PolicyMode::Enforce });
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

fn kernel(port: &PortReport, frontend: &FrontendReport, mode: Option<InterceptMode>) -> Option<(Level, String)> {
    let Some(mode) = mode else {
        return match frontend.rule {
            Rule::Present => Some((Level::Ok, "a rule translates it".into())),
            Rule::Missing => Some((Level::Warning, "no rule translates it".into())),
            Rule::NotNeeded | Rule::Unknown => None,
        };
    };
    // A port that is left to kube-proxy for good has neither.
    if port.is_in_kernel() && frontend.listener.is_none() && frontend.rule == Rule::NotNeeded {
        return None;
    }
    let (level, text) = interception(frontend, mode);
    let scope = if port.is_in_kernel() { ", for the clients that are taken" } else { "" };
    Some((level, format!("{text}{scope}")))
}

fn service_dials(ServiceDials { dial, count, endpoints }: &ServiceDials) -> (Level, String) {
    let (level, mut text) = result_of(dial);
    if *count > 1 {
        text += &format!(" ({count} times)");
    }
    if !endpoints.is_empty() {
        text += &format!(", sent to {}", wording::some_of(endpoints));
    }
    (level, text)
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
    let mut text = role(endpoint, policy_mode);
    if let Some(pod) = &endpoint.pod {
        text += &format!("; Pod {pod}");
    }
    if endpoint.connections > 0 || endpoint.errors > 0 {
        text += &format!("; so far {} connections, {} failed dials", endpoint.connections, endpoint.errors);
    }
    text
}

fn role(endpoint: &EndpointReport, policy_mode: PolicyMode) -> String {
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
    if endpoint.dial_is_inconclusive { (Level::Skipped, "not checked".into()) } else { result_of(&endpoint.dial) }
}

fn result_of(dial: &Dial) -> (Level, String) {
    match dial {
        Dial::Accepted => (Level::Skipped, "accepted by the proxy; the endpoint showed no sign".into()),
        Dial::Delayed => (Level::Warning, "lost, and answered only when sent again".into()),
        Dial::Reset => (Level::Fault, "accepted by the proxy, and reset".into()),
        Dial::Answered { micros } => (Level::Ok, format!("answered in {:.1} ms", *micros as f64 / 1000.0)),
        Dial::Silent => (Level::Skipped, "silent, which proves nothing for UDP".into()),
        Dial::NotTried => (Level::Skipped, "not dialled".into()),
        Dial::Refused => (Level::Fault, "refused".into()),
        Dial::NoRoute => (Level::Fault, "no route".into()),
        Dial::Timeout => (Level::Fault, "timeout".into()),
        Dial::Loop => (Level::Fault, "leads back to the proxy".into()),
        Dial::Failed { error } => (Level::Fault, error.clone()),
    }
}
