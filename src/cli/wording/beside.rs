//! Words for the paths that traffic takes beside kube-proxy, and for what `explain` and `doctor` find there.

use std::time::Duration;

use super::words::{PROGRAM, fact, problem, some_of};
use crate::admin::control::report::{FallbackReport, Path, PathReason, Via};
use crate::diagnose::Words;
use crate::diagnose::cause::{BesideCause, DutyCounts};
use crate::intercept::diagnosis::KubeProxyRules;
use crate::intercept::{Evidence, lease};
use crate::model::{Clients, Coverage, FallbackCause, InterceptMode};

const ON_FAILURE_NEEDS: &str = "on-failure needs the intercept mode nftables and Linux 5.4";

pub fn beside(cause: &BesideCause) -> Words {
    match cause {
        BesideCause::Running { node, duties: DutyCounts { on_failure, served, left_alone } } => fact(format!(
            "{PROGRAM} runs beside kube-proxy as node {node}. Service ports: {on_failure} taken on failure, {served} \
             always ours, {left_alone} left alone"
        )),
        BesideCause::Coverage { mode, families, coverage } => covers(*mode, families, *coverage),
        BesideCause::LeaseLost(family) => problem(
            format!("the {family} lease can't be renewed, so all traffic is kube-proxy's, also where it fails there"),
            format!(
                "the proxy's log has the cause; a packet to port {} of loopback renews it, so look for a rule that \
                 untracks or steers that",
                lease::PORT
            ),
        ),
        BesideCause::WatchFails => problem(
            "the proxy can't see which connections get no answer, so no further client is taken",
            "the proxy's log has the cause",
        ),
        BesideCause::KubeProxy { places, running } => kube_proxy(places, *running),
        BesideCause::KubeProxyUsesIpvs => problem(
            "the interface kube-ipvs0 is here, and kube-splice has not been tried beside kube-proxy's IPVS mode",
            "run kube-proxy in its iptables or nftables mode",
        ),
        BesideCause::ClientsTaken { clients, cause, remaining } => clients_taken(clients, *cause, *remaining),
        BesideCause::ServicesTaken { services, cause } => problem(
            format!(
                "traffic to {} got no answer through kube-proxy, and is taken; the likely cause is {}",
                some_of(services),
                cause.description()
            ),
            format!("{}; `kube-splice top` lists the clients", cause.remedy()),
        ),
        BesideCause::NoFallbacks => fact("none is in force"),
        BesideCause::ClientNotIdentified => problem(
            "the Pod's address is not known, so it may be one of the clients that are taken",
            "give its address with --from",
        ),
        BesideCause::NodePortNotWatched { address, service } => problem(
            format!(
                "{} is the node port of Service {service}, but kube-splice takes no traffic to node ports on {}; \
                 kube-proxy may serve it there",
                address.port(),
                address.ip()
            ),
            "to cover that address too, include it in --nodeport-addresses",
        ),
        BesideCause::PoliciesHoldForOurTraffic => {
            fact("these checks are for the traffic that kube-splice takes; the rest is the network plugin's to judge")
        }
    }
}

fn covers(mode: InterceptMode, families: &str, coverage: Coverage) -> Words {
    match coverage {
        Coverage::OnFailure | Coverage::Everything => {
            fact(format!("{mode} can take traffic on failure, and always: {families}"))
        }
        Coverage::Always => problem(
            format!("{mode} can't see which connections fail here, so nothing is taken on failure: {families}"),
            format!("{ON_FAILURE_NEEDS}; without them, annotate a Service that fails with kube-splice/serve: always"),
        ),
        Coverage::Labelled => problem(
            format!("{mode} has no lease here, so only the Services that are labelled as ours are served: {families}"),
            format!("{ON_FAILURE_NEEDS}, and always needs a lease: nftables, or iptables with its recent module"),
        ),
    }
}

fn kube_proxy(places: &KubeProxyRules, running: Option<Evidence>) -> Words {
    match (places.is_empty(), running) {
        (false, Some(evidence)) => fact(format!("kube-proxy has rules in {places}, and is running {evidence}")),
        (false, None) => problem(
            format!("kube-proxy has rules in {places}, but is not seen to run, so they may be out of date"),
            FallbackCause::NoRule.remedy(),
        ),
        (true, Some(evidence)) => problem(
            format!("kube-proxy is running {evidence}, but has no rules here"),
            "read its log; if it can't run on this kernel, leave --beside-kube-proxy out, and kube-splice replaces it",
        ),
        (true, None) => problem(
            "kube-proxy has no rules here and is not seen to run, so the traffic that is left to it is not served",
            "start it on this node, or leave --beside-kube-proxy out, and kube-splice serves every Service",
        ),
    }
}

fn clients_taken(clients: &[Clients], cause: FallbackCause, remaining: Duration) -> Words {
    let mut addresses = Vec::new();
    for taken in clients {
        if let Clients::One(ip) = taken {
            addresses.push(ip);
        }
    }
    let failure = if clients.contains(&Clients::All) {
        "many clients got no answer through kube-proxy, so the whole port is taken".into()
    } else {
        format!("traffic from {} got no answer through kube-proxy, so it is taken", some_of(&addresses))
    };
    problem(
        format!("{failure}; the likely cause is {}", cause.description()),
        format!("{}. The kernel is tried again in {}", cause.remedy(), duration(remaining.as_secs())),
    )
}

/// One line on where a Service port's traffic goes, and why.
pub fn path(path: &Path) -> String {
    let via = match (path.via, path.taken_clients) {
        (Via::Proxy, _) => "kube-splice".into(),
        (Via::Kernel, 0) => "kube-proxy, in the kernel".into(),
        (Via::Kernel, count) => format!("kube-proxy, in the kernel, except for {}", clients(count)),
    };
    let reason = match &path.reason {
        PathReason::Watched => "watched: a client that gets no answer is taken",
        PathReason::Never => "not watched: the Service is annotated kube-splice/serve: never",
        PathReason::Unsupported => "not watched: the intercept mode can't take it here; `kube-splice doctor` says why",
        PathReason::NoAnswerSeen => "not watched until this UDP port has been seen to answer",
        PathReason::WatchFails => "not watched, as the proxy can't see which connections get no answer",
        PathReason::Stopping => "nothing is taken, as the proxy is stopping",
        PathReason::LeaseLost => "nothing is taken, as the lease is lost",
        PathReason::Labelled => "the Service's label service-proxy-name names it, so kube-proxy ignores the Service",
        PathReason::Always => "the Service is annotated kube-splice/serve: always, or kube-splice/proxy-protocol",
        PathReason::TakenWhole => "the port is taken whole, as many clients got no answer through kube-proxy",
        PathReason::TakenClient => "this client is taken, as it got no answer through kube-proxy",
        PathReason::NotInstalled => "kube-splice does not run here",
        PathReason::Other(reason) => reason,
    };
    format!("{via}; {reason}")
}

/// A line for each fallback that is listed, and one that counts the rest.
pub fn fallbacks(path: &Path) -> Vec<String> {
    let line = |FallbackReport { client, cause, remaining_seconds }: &FallbackReport| {
        let client = client.map_or("all clients".into(), |ip| ip.to_string());
        match cause {
            Some(cause) => format!("{client}: {cause}, {} left", duration(*remaining_seconds)),
            None => format!("{client}: not served yet"),
        }
    };
    let mut lines: Vec<_> = path.fallbacks.iter().map(line).collect();
    let listed = path.fallbacks.iter().filter(|fallback| fallback.client.is_some()).count();
    if path.taken_clients > listed {
        lines.push(format!("and {} more", path.taken_clients - listed));
    }
    lines
}

pub fn clients(count: usize) -> String {
    if count == 1 { "1 client".into() } else { format!("{count} clients") }
}

fn duration(seconds: u64) -> String {
    match seconds {
        ..60 => format!("{seconds}s"),
        60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        _ => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fallbacks_that_are_not_listed_are_counted() {
        let fallback = |client: &str, cause: Option<&str>, remaining_seconds| FallbackReport {
            client: client.parse().ok(),
            cause: cause.map(Into::into),
            remaining_seconds,
        };
        let listed = vec![
            fallback("", Some("forward"), 4800),
            fallback("10.244.1.2", Some("hairpin"), 545),
            fallback("fd00::2", None, 5),
        ];
        let whole = Path { via: Via::Proxy, reason: PathReason::TakenWhole, taken_clients: 9, fallbacks: listed };
        assert_eq!(
            fallbacks(&whole),
            [
                "all clients: forward, 1h20m left",
                "10.244.1.2: hairpin, 9m05s left",
                "fd00::2: not served yet",
                "and 7 more"
            ]
        );
    }

    #[test]
    fn a_reason_of_a_later_release_is_shown_as_it_came() {
        let json = r#"{"via": "kernel", "reason": "paused", "takenClients": 1, "fallbacks": []}"#;
        let text = path(&serde_json::from_str(json).unwrap());
        assert_eq!(text, "kube-proxy, in the kernel, except for 1 client; paused");
    }
}
