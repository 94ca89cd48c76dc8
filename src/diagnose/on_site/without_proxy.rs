//! Makes `explain`'s report on a node where no proxy of ours runs, from the API server's objects.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use tokio::time::timeout;

use super::site::{OtherPrograms, Site};
use super::vantage::{LocateError, Vantage};
use crate::admin::control::report::{
    Client, Clients, Explanation, FrontendReport, Path, PathReason, PortReport, Rule, Target, Via,
};
use crate::config::Settings;
use crate::dataplane::Assessment;
use crate::diagnose::cause::{ClientCause, ProxyCause, SiteCause, TargetCause};
use crate::diagnose::finding::{Finding, Wording};
use crate::diagnose::lookup::{self, Match};
use crate::diagnose::{access, outline, verdict};
use crate::model::{Address, Family, FrontendKind, Host, Node, ObjectName, PolicyMode, Serve, TrafficPolicy};
use crate::policy::{self, Connection};
use crate::source::api;
use crate::sys;
use crate::sys::netlink::route;

/// The time for the credential plugin, and for each kind of object.
const API_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "reading the node's rules takes root, with CAP_NET_ADMIN; run this with sudo, or in `kubectl debug --profile=sysadmin`"
    )]
    NeedsRoot,
    #[error("cannot read the node's addresses: {0}")]
    Addresses(io::Error),
    #[error("cannot list Services and EndpointSlices: {0}")]
    Api(api::Error),
    #[error("Pod {0} is unknown: it does not exist, or it has finished")]
    UnknownPod(ObjectName),
    #[error("Pod {0} has no address yet; wait until it runs")]
    NoAddress(ObjectName),
    #[error("Pod {0} is not on this node; run this on the node that `kubectl get pod -o wide` shows for it")]
    OnOtherNode(ObjectName),
    #[error("cannot dial from {0}: {1}")]
    NotEntered(Client, LocateError),
}

pub struct Question {
    pub target: Target,
    pub from: Option<Client>,
    /// What kube-proxy's configuration says, as far as it was given.
    pub settings: Settings,
}

/// The report has no dials yet.
pub async fn prepare(client: &api::Client, question: Question, wording: Wording) -> Result<(Explanation, Site), Error> {
    let Question { target, from, settings } = question;
    if !sys::process::has_net_admin() {
        return Err(Error::NeedsRoot);
    }
    let addresses = route::own_addresses().map_err(Error::Addresses)?;
    client.sign_in(API_TIMEOUT).await.map_err(Error::Api)?;
    let mut findings = Vec::new();
    let (node_name, node) = own_node(client, &settings.node_name, &addresses, &mut findings).await?;
    let namespace = target.service().map(|name| &*name.namespace);
    let table = in_time(api::list_services(client, &node_name, node, namespace)).await.map_err(Error::Api)?;
    let mut host = settings.host_rules().resolve(table.node(), &addresses);
    let (vantage, ips) = match &from {
        Some(from) => locate(client, from, &node_name, &host).await?,
        None => (Vantage::Node, Vec::new()),
    };
    host.pod_cidrs.extend(vantage.pod_ips().iter().copied().map(IpNet::from));
    let policies = in_time(api::list_policies(client, &node_name)).await.ok();

    let mut matches = lookup::find(&target, &table, &host).unwrap_or_else(|cause| {
        findings.push(Finding::fault(cause));
        Vec::new()
    });
    for notice in lookup::notices(&target, matches.iter().map(|one| &one.service_port), &table) {
        findings.push(Finding::warning(TargetCause::Notice(notice)));
    }
    let ip_in = |family: Family| ips.iter().copied().find(|ip| Family::of(*ip) == family);
    if let Some(from) = &from
        && let Some(lacking) =
            matches.iter().map(|one| one.service_port.key.family).find(|family| ip_in(*family).is_none())
    {
        matches.retain(|one| one.service_port.key.family != lacking);
        let cause = ClientCause::NoAddressIn(from.clone(), lacking);
        findings.push(if matches.is_empty() { Finding::fault(cause) } else { Finding::skipped(cause) });
    }
    let programs = OtherPrograms::new();
    findings.extend(of_other_proxies(&programs));
    if matches.iter().any(|one| one.service_port.policies.serve == Serve::Never) {
        findings.push(Finding::ok(SiteCause::NeverServed));
    }
    let needs_every_address = target.service().is_none() || matches!(vantage, Vantage::Elsewhere);
    let mut ports = Vec::new();
    for found in &matches {
        let mut port = describe(found, &target, ip_in(found.service_port.key.family), &vantage, &host);
        if let Some(policies) = policies.as_ref().filter(|policies| policies.has_policies()) {
            assess(&mut port, policies, &host);
        }
        port.findings = verdict::of_objects(&port, needs_every_address).iter().map(|one| wording.report(one)).collect();
        ports.push(port);
    }
    let explanation = Explanation {
        works: false,
        proven: false,
        stale: false,
        node: node_name,
        mode: None,
        network_namespace: None,
        policy_mode: PolicyMode::Off,
        from,
        from_addresses: Vec::new(),
        ports,
        findings: findings.iter().map(|finding| wording.report(finding)).collect(),
        not_checked: Vec::new(),
        cure: None,
    };
    Ok((explanation, Site { host, vantage, knows_policies: policies.is_some(), programs }))
}

fn of_other_proxies(programs: &OtherPrograms) -> Vec<Finding> {
    let mut findings = Vec::new();
    if programs.neighbours.kube_splice {
        findings.push(Finding::warning(ProxyCause::RulesWithoutProxy));
    }
    if programs.has_kube_proxy_rules() && programs.running_kube_proxy.is_none() {
        findings.push(Finding::warning(SiteCause::KubeProxyGone));
    }
    findings
}

async fn in_time<T>(request: impl Future<Output = Result<T, api::Error>>) -> Result<T, api::Error> {
    timeout(API_TIMEOUT, request).await.unwrap_or(Err(api::Error::Silent))
}

/// In a cloud a Node's name is seldom the host's, so failing that it is known by its address.
async fn own_node(
    client: &api::Client,
    name: &str,
    addresses: &[Address],
    findings: &mut Vec<Finding>,
) -> Result<(String, Node), Error> {
    let is_here = |node: &Node| addresses.iter().any(|address| node.ips.contains(&address.ip));
    match in_time(api::list_nodes(client, Some(name))).await.map(|mut nodes| nodes.pop()) {
        Ok(Some((_, node))) => {
            if !node.ips.is_empty() && !is_here(&node) {
                findings.push(Finding::warning(SiteCause::NotOnNode(name.into())));
            }
            return Ok((name.into(), node));
        }
        Ok(None) => {}
        // The Node tells only the zone and the pods' range, so the report can do without.
        Err(error) if error.code() == Some(403) => return Ok((name.into(), Node::default())),
        Err(error) => return Err(Error::Api(error)),
    }
    let mut nodes = in_time(api::list_nodes(client, None)).await.unwrap_or_default();
    nodes.retain(|(_, node)| is_here(node));
    if let [(found, node)] = &nodes[..] {
        return Ok((found.name.to_string(), node.clone()));
    }
    findings.push(Finding::warning(SiteCause::UnknownNode(name.into())));
    Ok((name.into(), Node::default()))
}

/// Returns where the client's dials begin, and its addresses.
async fn locate(
    client: &api::Client,
    from: &Client,
    node_name: &str,
    host: &Host,
) -> Result<(Vantage, Vec<IpAddr>), Error> {
    let not_entered = |cause| Error::NotEntered(from.clone(), cause);
    let vantage = match from {
        // It may be a client outside the cluster, whose way through the rules can still be read.
        Client::Address(ip) => {
            return Ok((Vantage::with_addresses(&[*ip], host).unwrap_or(Vantage::Elsewhere), vec![*ip]));
        }
        Client::Pod(name) => match in_time(api::list_pod(client, node_name, name)).await {
            Ok(None) => return Err(Error::UnknownPod(name.clone())),
            Ok(Some(pod)) if !pod.is_local => return Err(Error::OnOtherNode(name.clone())),
            Ok(Some(pod)) if pod.has_host_network => Vantage::Node,
            Ok(Some(pod)) if pod.ips.is_empty() => return Err(Error::NoAddress(name.clone())),
            Ok(Some(pod)) => Vantage::with_addresses(&pod.ips, host).map_err(not_entered)?,
            Err(_) => Vantage::of_kubelets_pod(name).map_err(not_entered)?,
        },
    };
    let ips = match &vantage {
        Vantage::Pod { ips, .. } => ips.clone(),
        Vantage::Node | Vantage::Elsewhere => {
            Family::ALL.into_iter().filter_map(|family| host.stable_ip(family)).collect()
        }
    };
    Ok((vantage, ips))
}

fn describe(found: &Match, target: &Target, client: Option<IpAddr>, vantage: &Vantage, host: &Host) -> PortReport {
    let service_port = &found.service_port;
    let policies = service_port.policies;
    let is_outsider = matches!(vantage, Vantage::Elsewhere);
    let mut frontends = Vec::new();
    for &frontend in service_port.frontends.iter().filter(|one| found.includes(one.kind, one.address)) {
        let inside = (Clients::Inside, TrafficPolicy::Cluster);
        let outside = (Clients::Outside, TrafficPolicy::Local);
        let audiences = match (frontend.kind, policies.external) {
            (FrontendKind::ClusterIp, _) => vec![(Clients::All, policies.internal)],
            (_, TrafficPolicy::Cluster) => vec![(Clients::All, TrafficPolicy::Cluster)],
            (_, TrafficPolicy::Local) if client.is_none() => vec![inside, outside],
            (_, TrafficPolicy::Local) if is_outsider => vec![outside],
            (_, TrafficPolicy::Local) => vec![inside],
        };
        for (clients, policy) in audiences {
            frontends.push(FrontendReport {
                rule: Rule::Unknown,
                reached_at: lookup::reached_at(frontend.address, target, host),
                ..outline::frontend(service_port, frontend, clients, policy)
            });
        }
    }
    let path = Path { via: Via::Kernel, reason: PathReason::NotInstalled, taken_clients: 0, fallbacks: Vec::new() };
    PortReport { client, path: Some(path), ..outline::port(service_port, frontends) }
}

fn assess(port: &mut PortReport, policies: &policy::Snapshot, host: &Host) {
    for endpoint in &mut port.endpoints {
        let address = endpoint.address;
        let Some(client) = port.client.or_else(|| Vantage::Node.source_towards(address)) else { continue };
        let connection = Connection {
            client: policies.party(client, host),
            endpoint: policies.party(address.ip(), host),
            protocol: port.protocol,
            port: address.port(),
        };
        endpoint.network_policy = Some(access::describe(Assessment::of(policies, &connection)));
    }
}
