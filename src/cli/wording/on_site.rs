//! Words for what the command `explain` finds by its own dials, for what it has not checked, and for its last line.

use std::net::SocketAddr;

use super::words::{fact, problem, some_of};
use crate::admin::control::report::{Cure, Dial, Unchecked};
use crate::diagnose::Words;
use crate::diagnose::cause::{Detail, KernelFailure, LostPackets, SiteCause, Sufferers};
use crate::intercept::audit::{Block, Effect};
use crate::intercept::is_plain_name;
use crate::intercept::tuning::forwarding_sysctl;
use crate::model::FallbackCause;

pub fn site(cause: &SiteCause) -> Words {
    match cause {
        SiteCause::Kernel(failure) => kernel(failure),
        SiteCause::Denied { endpoints, policies } => problem(
            format!("connections to {} fail, as NetworkPolicy {} denies them", some_of(endpoints), some_of(policies)),
            "unless that is meant, add a rule that allows them, with the pod's port and not the Service's",
        ),
        SiteCause::TakenForOutsider(address) => problem(
            format!(
                "connections to {address} are dropped; kube-proxy probably takes the pod for a client from outside, for \
                 whom externalTrafficPolicy: Local leaves this node no endpoint"
            ),
            "give kube-proxy the pods' range as clusterCIDR, or dial the cluster IP",
        ),
        SiteCause::NoRoute(address) => problem(
            format!("the client has no route to {}, so its packets never meet a proxy's rules", address.ip()),
            "add a default route, or one for the Services' range over any interface",
        ),
        SiteCause::NotRelayed { address, dial: Dial::Reset } => problem(
            format!("the proxy took a connection to {address}, and then reset it"),
            "no endpoint took this client, or the server resets it; `--connection-log` has the reason as `end`",
        ),
        SiteCause::NotRelayed { address, dial } => problem(
            format!("a dial of {address} itself {}, so the client's way to the proxy is broken", outcome(dial)),
            "look for what stops it before the proxy: a chain that is named here, the client's own routes and rules, or a \
             network plugin's program in tc or eBPF",
        ),
        SiteCause::BlackHole { endpoints, bytes, lost } => black_hole(endpoints, *bytes, *lost),
        SiteCause::SilentNameServers(endpoints) => problem(
            format!("a DNS query to {} got no answer, which every name server gives", some_of(endpoints)),
            "if this port is for DNS, check that the server runs, and firewalls on the way",
        ),
        SiteCause::KubeProxyGone => problem(
            "kube-proxy has rules here, but is not seen to run, so they may be out of date",
            FallbackCause::NoRule.remedy(),
        ),
        SiteCause::NeverServed => fact(
            "the Service is annotated kube-splice/serve: never, so beside kube-proxy no cure applies until that is removed",
        ),
        SiteCause::UnknownNode(name) => problem(
            format!(
                "no Node is named {name}, nor has just one an address of this host, so no endpoint counts as local"
            ),
            "run this in the node's own network, and give its name as --hostname-override",
        ),
        SiteCause::NotOnNode(name) => problem(
            format!(
                "no interface here has an address of the Node {name}, so the rules that were read may not be its own"
            ),
            "run this on that node, and in a pod with hostNetwork",
        ),
    }
}

fn black_hole(endpoints: &[SocketAddr], bytes: usize, lost: LostPackets) -> Words {
    let ips: Vec<_> = endpoints.iter().map(SocketAddr::ip).collect();
    let evidence = |packet| format!("{} answered each small {packet} and none of {bytes} bytes", some_of(&ips));
    let message = match lost {
        LostPackets::Tcp => {
            format!("an MTU black hole: {}, so handshakes pass and large transfers hang", evidence("TCP packet"))
        }
        LostPackets::Pings => {
            format!("probably an MTU black hole, in which large transfers hang: {}", evidence("ping"))
        }
        LostPackets::OnlyPings => format!(
            "{}, though such TCP packets get there; unless a firewall drops large pings, the way back is an MTU black \
             hole, and large answers hang",
            evidence("ping")
        ),
    };
    problem(
        message,
        "lower the network plugin's MTU until it fits the nodes' network with the tunnel's header, or let ICMP's \
         \"packet too big\" pass; `ping -M do -s SIZE` finds the limit",
    )
}

fn outcome(dial: &Dial) -> String {
    match dial {
        Dial::Refused => "was refused".into(),
        Dial::NoRoute => "found no route".into(),
        Dial::Failed { error } => format!("failed with \"{error}\""),
        _ => "got no answer".into(),
    }
}

fn kernel(KernelFailure { sufferers, cause, endpoints, detail }: &KernelFailure) -> Words {
    let sent = if endpoints.is_empty() { String::new() } else { format!(" that are sent to {}", some_of(endpoints)) };
    let failure = match (sufferers, cause) {
        (Sufferers::Dials, FallbackCause::NoRule) if !endpoints.is_empty() => {
            format!("connections are sent to {}, which the Service no longer has in use", some_of(endpoints))
        }
        (Sufferers::Dials, _) => format!("connections{sent} fail"),
        (Sufferers::Client, _) => format!("no dial shows it, but the client's connections{sent} would fail"),
        (Sufferers::OtherNodes, _) => format!("not dialled, but other nodes' connections{sent} would fail"),
        (Sufferers::Outsiders, _) => format!("not dialled, but connections from outside{sent} would fail"),
        (Sufferers::Pods, FallbackCause::Hairpin) => {
            format!("not dialled, but {} would not reach itself through the Service", some_of(endpoints))
        }
        (Sufferers::Pods, FallbackCause::BridgeNetfilter) => {
            format!(
                "not dialled, but unless kube-proxy has masqueradeAll, this node's pods' connections{sent} would fail"
            )
        }
        (Sufferers::Pods, _) => format!("not dialled, but this node's pods' connections{sent} would fail"),
    };
    let mut message = format!("{failure}; the likely cause is {}", cause.description());
    let mut remedy = cause.remedy().to_owned();
    match detail {
        None => {}
        Some(Detail::Chain(block)) => {
            message += &format!(". The chain {} {}", block.chain, effect(block));
            remedy = format!("unless that is meant, {}", bypass(block));
        }
        Some(Detail::ForwardingOff(family)) => {
            let sysctl = forwarding_sysctl(*family);
            message += &format!(". {sysctl} is 0");
            remedy = format!("run `sysctl {sysctl}=1`, and set that in /etc/sysctl.d");
        }
        // The kernel allows nearly any character in a name, which must not become part of a command.
        Some(Detail::BridgePort(port)) if is_plain_name(port) => {
            remedy = format!("run `bridge link set dev {port} hairpin on`; to last, {remedy}");
        }
        Some(Detail::BridgePort(_)) => {}
        Some(Detail::Source(ip)) => message += &format!(". It kept the source {ip}"),
        Some(Detail::Interface { name, kind }) if kind.is_empty() => {
            message += &format!(". The route leaves by {name}")
        }
        Some(Detail::Interface { name, kind }) => message += &format!(". The route leaves by {name} ({kind})"),
        Some(Detail::NoRouteToEndpoint) => message += ". The node has no route to it",
        Some(Detail::TunnelUnused { name, is_up }) => {
            let state = if *is_up { "has no route to it" } else { "is down" };
            message += &format!(". The tunnel {name} {state}, so it is sent by the default route");
        }
        Some(Detail::OnlyDefaultRoute) => {
            message += ". Or a route to its node's pods is missing: it is sent by the default route"
        }
        Some(Detail::NextHopAnswers) => {
            message += ". The next hop towards it answers, so it may also be a FORWARD chain of its own node";
            remedy += "; `explain` or `doctor` on that node names such a chain";
        }
        Some(Detail::KubeProxy { has_rules, running }) => {
            let rules = if *has_rules { "has other rules here" } else { "has no rules here" };
            let process = running.map_or("is not seen to run".into(), |evidence| format!("is running {evidence}"));
            message += &format!(". It {rules}, and {process}");
        }
    }
    problem(message, remedy)
}

pub fn bypass(block: &Block) -> String {
    let commands: Vec<_> = block.commands.iter().map(ToString::to_string).collect();
    if commands.is_empty() {
        return "accept that traffic at the top of the chain".into();
    }
    format!("run `{}`; to last, put the like into the firewall's own configuration", commands.join(" && "))
}

fn effect(Block { effect, is_certain, hits_replies, .. }: &Block) -> String {
    let what = if *hits_replies { "the replies" } else { "them" };
    match (effect, is_certain) {
        (Effect::Untracks, true) => format!("hides {what} from conntrack, and so from NAT"),
        (Effect::Untracks, false) => format!("may hide {what} from conntrack, and so from NAT"),
        (Effect::Queues, _) => format!("may leave {what} to another program"),
        (_, true) => format!("stops {what}"),
        (_, false) => format!("may stop {what}"),
    }
}

pub fn unchecked(gap: Unchecked) -> &'static str {
    match gap {
        Unchecked::Client => {
            "the client's own way, as its network was not found on this node or can't be entered (try its IP, as root on the node)"
        }
        Unchecked::Addresses => "the addresses that show no dial",
        Unchecked::Endpoints => "endpoints that kube-proxy was not seen to choose",
        Unchecked::SilentUdp => "whether silent UDP endpoints serve",
        Unchecked::Mtu => "the MTU towards endpoints that answer no TCP or no ping",
        Unchecked::NetworkPolicy => "NetworkPolicy, which could not be listed",
        Unchecked::Pods => "a pod's own way (give --from)",
        Unchecked::Outsiders => "the network between outside clients and this node",
        Unchecked::OtherNodes => "clients on other nodes",
        Unchecked::Payload => "real requests, and large transfers",
    }
}

pub fn cure(cure: Cure) -> &'static str {
    match cure {
        Cure::NotNeeded => "Nothing was found for kube-splice to cure.",
        Cure::Yes => "kube-splice would cure this: it relays over the node's own connection, which is answered.",
        Cure::Partly => {
            "kube-splice would cure this only in part: it mends no endpoint, but sends the clients that it takes to those \
             which answer the node. Beside kube-proxy, it takes those that get no answer, and none that is refused."
        }
        Cure::No => "kube-splice would not cure this.",
        Cure::Unknown => "Whether kube-splice would cure this can't be told from here.",
    }
}
