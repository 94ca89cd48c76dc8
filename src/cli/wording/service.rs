//! Words for what `explain` finds about a target and its Service ports.

use std::net::SocketAddr;

use super::words::{fact, problem, some_of};
use crate::dataplane::SourcePortShortage;
use crate::diagnose::cause::{DialFailure, OtherEndpoints, PortCause, TargetCause};
use crate::diagnose::{ServiceSource, Words};
use crate::model::{FrontendKind, ObjectName, Protocol};

const RULES_REMEDY: &str = "the proxy puts its rules back within seconds; if this lasts, run `kube-splice doctor`";

pub fn target(cause: &TargetCause, source: ServiceSource) -> Words {
    let look_it_up = in_objects(
        source,
        "look it up with `kubectl get service -A`; if it is there, `kube-splice explain NAMESPACE/NAME` says what was \
         skipped, and `kube-splice doctor` whether the proxy is up to date",
    );
    match cause {
        TargetCause::UnknownService(name) => problem(
            format!("no Service {name} has a TCP or UDP port that a Service proxy serves"),
            in_objects(
                source,
                "check the name with `kubectl get service -A`. Headless and ExternalName Services work through DNS \
                 alone, and those labelled service.kubernetes.io/service-proxy-name belong to another proxy, unless \
                 its value is kube-splice",
            ),
        ),
        TargetCause::UnknownAddress(ip) => {
            problem(format!("no Service has the address {ip} with a TCP or UDP port"), look_it_up)
        }
        TargetCause::UnknownNodePort(port) => {
            problem(format!("no Service has the node port {port} in TCP or UDP"), look_it_up)
        }
        TargetCause::UnknownServicePort { service, port, ports } => {
            problem(format!("Service {service} has no TCP or UDP port {port}"), use_other_port(ports))
        }
        TargetCause::IsThisNode(ip) => problem(
            format!("{ip} is an address of this node, and no Service's"),
            "add a node port to it, or name the Service",
        ),
        TargetCause::UnknownPort { address, kind, service, ports } => problem(
            format!(
                "{} is the {kind} of Service {service}, but has no TCP or UDP port {}",
                address.ip(),
                address.port()
            ),
            use_other_port(ports),
        ),
        TargetCause::NodePortNotOnAddress { address, service } => problem(
            format!(
                "{} is the node port of Service {service}, but node ports are not served on {}",
                address.port(),
                address.ip()
            ),
            "use another of the node's addresses, or change nodePortAddresses or localhostNodePorts",
        ),
        TargetCause::NodePortOfOtherNode { address, service } => problem(
            format!(
                "{} is the node port of Service {service}, but no interface of this node has {}",
                address.port(),
                address.ip()
            ),
            "run this on the node that has the address, or give one of this node's",
        ),
        TargetCause::IsEndpoint { address, service } => problem(
            format!("{address} is no Service's address; it is an endpoint of Service {service}"),
            format!("run `kube-splice explain {service}`"),
        ),
        TargetCause::Notice(notice) => fact(notice),
    }
}

fn use_other_port(ports: &[(u16, Protocol)]) -> String {
    let ports: Vec<_> = ports.iter().map(|(port, protocol)| format!("{port}/{protocol}")).collect();
    format!("use {}, or add the port to the Service", ports.join(" or "))
}

pub fn port(cause: &PortCause, source: ServiceSource) -> Words {
    match cause {
        PortCause::AddressesTaken => fact("other Services have all of the port's addresses"),
        PortCause::Limited(limitation) => fact(limitation),
        PortCause::Unserved(unserved) => fact(unserved),
        PortCause::RuleMissing { kind, address } => {
            problem(format!("the kernel does not lead {} to the proxy", frontend(*kind, *address)), RULES_REMEDY)
        }
        PortCause::RulesUnread => problem("the kernel's rules could not be read in time", RULES_REMEDY),
        PortCause::QuotaUsedUp { protocol, held } => quota_used_up(*protocol, *held),
        PortCause::SourcePortsShort(SourcePortShortage { endpoint, holder, held }) => problem(
            format!(
                "the node's source ports to {endpoint} are short, and client {holder}, which holds {held}, gives way"
            ),
            "have that client close connections, add endpoints, or widen net.ipv4.ip_local_port_range",
        ),
        PortCause::NoEndpoints(service) => problem(
            "the port has no endpoints, so clients are refused",
            in_objects(
                source,
                &format!(
                    "check that the Service's selector matches running pods, and that a named targetPort is one of \
                     theirs: {}",
                    describe_slices(service)
                ),
            ),
        ),
        PortCause::NoReadyEndpoint(service) => problem(
            "no endpoint is ready, so clients are refused",
            in_objects(
                source,
                &format!("find out why the pods fail their readiness probes; {} names them", describe_slices(service)),
            ),
        ),
        PortCause::NoLocalEndpointForOutsiders => problem(
            "externalTrafficPolicy is Local and no ready endpoint is on this node, so clients from outside are dropped",
            "send them to a node that runs one of the pods, or set externalTrafficPolicy: Cluster",
        ),
        PortCause::NoLocalEndpoint => problem(
            "internalTrafficPolicy is Local and no ready endpoint is on this node, so clients are dropped",
            "run one of the pods on this node, or set internalTrafficPolicy: Cluster",
        ),
        PortCause::SourceNotInRanges { address, client } => problem(
            format!("{client} is not in the loadBalancerSourceRanges, so {address} drops it"),
            "add it to the ranges, or use another of the Service's addresses",
        ),
        PortCause::DialsFail { failure, endpoints, others } => dials_fail(failure, endpoints, *others),
        PortCause::NodeShutOut { endpoints, served } => node_shut_out(endpoints, *served),
        PortCause::CountedFailures { connections, failures } => {
            let failures: Vec<_> = failures.iter().map(|(reason, count)| format!("{count} as {reason}")).collect();
            problem(
                format!(
                    "of {connections} connections that the proxy has counted so far, {} have ended",
                    failures.join(" and ")
                ),
                "`kube-splice top` shows whether that goes on. Timeouts after a handshake point to an MTU black hole",
            )
        }
        PortCause::NeverAnswered { protocol, bytes } => problem(
            format!("clients have sent {bytes} bytes so far, and no endpoint has ever sent one back"),
            match protocol {
                Protocol::Tcp => "unless the protocol is one-way, look for a server that hangs, or an MTU black hole",
                Protocol::Udp => {
                    "unless the protocol is one-way, as syslog is, check that the server runs and answers from the port \
                     that it was asked on, and firewalls on the way"
                }
            },
        ),
        PortCause::AnswersClients(bytes) => {
            fact(format!("our datagram got no answer, but endpoints have sent clients {bytes} bytes so far"))
        }
    }
}

/// A node port is named without an address, unless its listener is bound to one.
pub fn frontend(kind: FrontendKind, address: SocketAddr) -> String {
    if address.ip().is_unspecified() { format!("{kind} {}", address.port()) } else { format!("{kind} {address}") }
}

/// The remedy for a mistake in a Service or its EndpointSlices, which `kubectl` shows only if they come from the API.
fn in_objects(source: ServiceSource, with_kubectl: &str) -> String {
    match source {
        ServiceSource::Api => with_kubectl.into(),
        ServiceSource::Manifests => "check the manifests and the proxy's log. A Service needs a clusterIP, and an \
            EndpointSlice in its namespace with the label kubernetes.io/service-name, ready endpoints, and ports of \
            the same name and protocol; a selector has no effect"
            .into(),
    }
}

fn describe_slices(ObjectName { namespace, name }: &ObjectName) -> String {
    format!("`kubectl -n {namespace} describe endpointslice -l kubernetes.io/service-name={name}`")
}

fn node_shut_out(endpoints: &[SocketAddr], served: u64) -> Words {
    let evidence = match served {
        0 => "none had tried before this run".into(),
        _ => format!("{served} of their connections were accepted"),
    };
    problem(
        format!(
            "dials with this node's address fail at {}, but clients arrive there with their own, and {evidence}",
            some_of(endpoints)
        ),
        "a firewall may admit only those; `--from NAMESPACE/POD` dials as a pod does. Clients whose address is not kept, \
         such as the node itself, fail",
    )
}

fn quota_used_up(protocol: Protocol, held: usize) -> Words {
    let cause = match held {
        0 => "the proxy has no file descriptors to spare".into(),
        _ => {
            format!("the Service holds {held} file descriptors for {protocol}, which is all or nearly all of its quota")
        }
    };
    let effect = match (protocol, held) {
        (Protocol::Tcp, 0) => "new connections are reset",
        (Protocol::Tcp, _) => "new connections are reset for the clients that hold most",
        (Protocol::Udp, 0) => "new flows are dropped",
        (Protocol::Udp, _) => "each new flow ends another or is dropped",
    };
    problem(
        format!("{cause}, so {effect}"),
        "look in `kube-splice top` for clients that leave too many open, or raise LimitNOFILE of the proxy's or the \
         container runtime's unit",
    )
}

fn dials_fail(failure: &DialFailure, endpoints: &[SocketAddr], others: OtherEndpoints) -> Words {
    let mut who = some_of(endpoints);
    who += match others {
        OtherEndpoints::FailToo => "",
        OtherEndpoints::TakeOver => "; clients go to the other endpoints",
        OtherEndpoints::AreNotTried => "; kube-proxy still sends a share of the clients there",
    };
    match failure {
        DialFailure::Refused => problem(
            format!("refused by {who}"),
            "check that targetPort is the port that the pod listens on, and not on 127.0.0.1 alone",
        ),
        DialFailure::NoRoute => problem(
            format!("no route from this node to {who}"),
            "check the route with `ip route get`, the network plugin, that the pod exists, and firewalls on the way",
        ),
        DialFailure::Timeout => problem(
            format!("timeout: no answer from {who}"),
            "look for a NetworkPolicy or firewall that drops this node's packets, a broken overlay, or a node that is \
             down; `kube-splice doctor` on the endpoint's node checks its FORWARD chains",
        ),
        DialFailure::Loop => problem(
            format!("a loop: the proxy itself has the address {who}"),
            "list the pods' own addresses in the EndpointSlice, not those of a Service",
        ),
        DialFailure::Other(error) => {
            problem(format!("{error} on dialling {who}"), "check this node's output firewall, and `kube-splice doctor`")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kubectl_is_advised_only_for_services_from_the_api() {
        let name = ObjectName::new("shop", "web");
        for (source, advises_kubectl) in [(ServiceSource::Api, true), (ServiceSource::Manifests, false)] {
            for words in [
                target(&TargetCause::UnknownService(name.clone()), source),
                target(&TargetCause::UnknownNodePort(30080), source),
                target(&TargetCause::UnknownAddress([10, 96, 0, 9].into()), source),
                port(&PortCause::NoEndpoints(name.clone()), source),
                port(&PortCause::NoReadyEndpoint(name.clone()), source),
            ] {
                assert_eq!(words.remedy.unwrap().contains("kubectl"), advises_kubectl, "{}", words.message);
            }
        }
    }
}
