//! The Service object.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use serde::Deserialize;

use super::{Metadata, nullable, parse_ip, parse_port, parse_protocol, parse_time, without_leading_zeros};
use crate::model::{Algorithm, Family, FrontendKind, Policies, Protocol, TrafficPolicy, parse_duration};
use crate::services::Entry;

const DEFAULT_AFFINITY_SECONDS: u64 = 10_800;
/// The API's own limit.
const MAX_AFFINITY_SECONDS: u64 = 86_400;
/// Addresses times ports. One object can ask for hundreds of millions, and each is a rule that all Services wait for.
/// A media server with 10,000 ports on a dual-stack load balancer has 40,000.
const MAX_FRONTENDS: usize = 1 << 17;

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    /// Seconds since 1970. The older Service wins a contested address.
    pub created: i64,
    /// At most one cluster IP of each family, and other addresses only in families that have one.
    pub ips: Box<[(FrontendKind, IpAddr)]>,
    pub ports: Box<[PortSpec]>,
    pub source_ranges: Box<[IpNet]>,
    /// A range could not be read, so a family without ranges must not be taken for open.
    pub unreadable_range: bool,
    pub policies: Policies,
    pub health_check_node_port: Option<u16>,
    /// What was skipped, and why.
    pub notices: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PortSpec {
    pub name: Arc<str>,
    pub protocol: Protocol,
    pub port: u16,
    pub node_port: Option<u16>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ServiceObject {
    #[serde(deserialize_with = "nullable")]
    pub metadata: Metadata,
    #[serde(deserialize_with = "nullable")]
    spec: Spec,
    #[serde(deserialize_with = "nullable")]
    status: Status,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    r#type: Option<String>,
    #[serde(rename = "clusterIP", deserialize_with = "nullable")]
    cluster_ip: String,
    #[serde(rename = "clusterIPs", deserialize_with = "nullable")]
    cluster_ips: Vec<String>,
    #[serde(rename = "externalIPs", deserialize_with = "nullable")]
    external_ips: Vec<String>,
    #[serde(deserialize_with = "nullable")]
    ports: Vec<Port>,
    #[serde(deserialize_with = "nullable")]
    load_balancer_source_ranges: Vec<String>,
    session_affinity: Option<String>,
    #[serde(deserialize_with = "nullable")]
    session_affinity_config: AffinityConfig,
    internal_traffic_policy: Option<String>,
    external_traffic_policy: Option<String>,
    health_check_node_port: Option<i64>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Port {
    #[serde(deserialize_with = "nullable")]
    name: String,
    protocol: Option<String>,
    #[serde(deserialize_with = "nullable")]
    port: i64,
    #[serde(deserialize_with = "nullable")]
    node_port: i64,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct AffinityConfig {
    #[serde(rename = "clientIP", deserialize_with = "nullable")]
    client_ip: ClientIpConfig,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClientIpConfig {
    timeout_seconds: Option<i64>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    #[serde(deserialize_with = "nullable")]
    load_balancer: LoadBalancer,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct LoadBalancer {
    #[serde(deserialize_with = "nullable")]
    ingress: Vec<Ingress>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Ingress {
    #[serde(deserialize_with = "nullable")]
    ip: String,
    ip_mode: Option<String>,
}

impl ServiceObject {
    pub fn into_entry(self) -> Entry<Service> {
        let cluster_ip = self.spec.cluster_ips.first().unwrap_or(&self.spec.cluster_ip);
        if self.metadata.is_hidden() || cluster_ip == "None" || self.spec.r#type.as_deref() == Some("ExternalName") {
            return Entry::Absent;
        }
        self.check().map_or_else(Entry::Invalid, Entry::Present)
    }

    fn check(&self) -> Result<Service, String> {
        let mut notices = Vec::new();
        let (source_ranges, unreadable_range) = self.source_ranges(&mut notices);
        let policies = Policies {
            internal: traffic_policy("internalTrafficPolicy", self.spec.internal_traffic_policy.as_deref())?,
            external: traffic_policy("externalTrafficPolicy", self.spec.external_traffic_policy.as_deref())?,
            affinity: self.affinity()?,
            algorithm: self.annotation("kube-splice/balance", &mut notices, algorithm).unwrap_or_default(),
            drain_timeout: self.annotation("kube-splice/drain-timeout", &mut notices, |text| {
                parse_duration(text).map_err(|error| error.to_string())
            }),
        };
        let health_check_node_port = self.spec.health_check_node_port.and_then(parse_port);
        let (ips, ports) = (self.ips(&mut notices)?, self.ports(&mut notices));
        if ips.len().saturating_mul(ports.len()) > MAX_FRONTENDS {
            return Err(format!(
                "its {} ports on {} addresses make more than {MAX_FRONTENDS} pairs; split it, or remove some",
                ports.len(),
                ips.len()
            ));
        }
        Ok(Service {
            created: parse_time(self.metadata.creation_timestamp.as_deref()).map_or(0, |time| time.as_second()),
            ips,
            ports,
            source_ranges,
            unreadable_range,
            health_check_node_port: health_check_node_port.filter(|_| policies.external == TrafficPolicy::Local),
            policies,
            notices,
        })
    }

    fn ips(&self, notices: &mut Vec<String>) -> Result<Box<[(FrontendKind, IpAddr)]>, String> {
        let cluster_ips = match self.spec.cluster_ips.as_slice() {
            [] => std::slice::from_ref(&self.spec.cluster_ip),
            ips => ips,
        };
        let (mut ips, mut families) = (Vec::new(), Vec::new());
        for text in cluster_ips {
            let ip = parse_ip(text)
                .ok_or_else(|| format!("spec.clusterIP {text:?} is not the address of a host; give it a free one"))?;
            if families.contains(&Family::of(ip)) {
                return Err(format!("spec.clusterIPs has two {} addresses; keep one", Family::of(ip)));
            }
            families.push(Family::of(ip));
            ips.push((FrontendKind::ClusterIp, ip));
        }
        // In Proxy mode the load balancer must see the traffic, so it is not ours to take.
        let ingress = self.status.load_balancer.ingress.iter();
        let balanced = ingress.filter(|ingress| !ingress.ip.is_empty() && ingress.ip_mode.as_deref() != Some("Proxy"));
        let balanced = balanced.map(|ingress| (FrontendKind::LoadBalancerIp, &ingress.ip));
        let mut seen: HashSet<_> = ips.iter().map(|(_, ip)| *ip).collect();
        for (kind, text) in balanced.chain(self.spec.external_ips.iter().map(|ip| (FrontendKind::ExternalIp, ip))) {
            match parse_ip(text) {
                None => notices.push(format!("{kind} {text:?} is skipped: it is not the address of a host")),
                Some(ip) if !families.contains(&Family::of(ip)) => notices.push(format!(
                    "{kind} {ip} is skipped: the Service has no {} cluster IP; add that family to spec.ipFamilies",
                    Family::of(ip)
                )),
                Some(ip) if seen.insert(ip) => ips.push((kind, ip)),
                Some(_) => {}
            }
        }
        Ok(ips.into())
    }

    fn ports(&self, notices: &mut Vec<String>) -> Box<[PortSpec]> {
        let mut names = HashSet::new();
        let mut check = |port: &Port| {
            let protocol = parse_protocol(port.protocol.as_deref()).ok_or_else(|| {
                format!(
                    "protocol {:?} can't be proxied, only TCP and UDP",
                    port.protocol.as_deref().unwrap_or_default()
                )
            })?;
            let number = parse_port(port.port).ok_or("a port must be from 1 to 65535")?;
            let node_port = match port.node_port {
                0 => None,
                number => Some(parse_port(number).ok_or("its nodePort must be from 1 to 65535")?),
            };
            if !names.insert((port.name.clone(), protocol)) {
                return Err(format!("another port has the name {:?}; give each its own", port.name));
            }
            Ok(PortSpec { name: port.name.as_str().into(), protocol, port: number, node_port })
        };
        let checked = self.spec.ports.iter().filter_map(|port| {
            check(port).map_err(|cause: String| notices.push(format!("port {} is skipped: {cause}", port.port))).ok()
        });
        checked.collect()
    }

    fn source_ranges(&self, notices: &mut Vec<String>) -> (Box<[IpNet]>, bool) {
        let texts = &self.spec.load_balancer_source_ranges;
        let ranges = texts.iter().filter_map(|text| {
            let range = without_leading_zeros(text).parse::<IpNet>().ok();
            if range.is_none() {
                notices.push(format!("source range {text:?} admits nobody: it is not a CIDR such as 192.0.2.0/24"));
            }
            range.map(|range| range.trunc())
        });
        let ranges: Box<[_]> = ranges.collect();
        let unreadable = ranges.len() < texts.len();
        (ranges, unreadable)
    }

    fn affinity(&self) -> Result<Option<Duration>, String> {
        match self.spec.session_affinity.as_deref() {
            None | Some("" | "None") => return Ok(None),
            Some("ClientIP") => {}
            Some(other) => return Err(format!("spec.sessionAffinity is {other:?}; use ClientIP or None")),
        }
        let seconds = match self.spec.session_affinity_config.client_ip.timeout_seconds {
            None | Some(0) => DEFAULT_AFFINITY_SECONDS,
            Some(seconds) => u64::try_from(seconds).ok().filter(|s| *s <= MAX_AFFINITY_SECONDS).ok_or_else(|| {
                format!("the affinity's timeoutSeconds is {seconds}; use 1 to {MAX_AFFINITY_SECONDS}")
            })?,
        };
        Ok(Some(Duration::from_secs(seconds)))
    }

    fn annotation<T>(&self, key: &str, notices: &mut Vec<String>, parse: fn(&str) -> Result<T, String>) -> Option<T> {
        let text = self.metadata.annotation(key)?;
        parse(text.trim()).map_err(|cause| notices.push(format!("annotation {key}: {text:?} is ignored: {cause}"))).ok()
    }
}

fn traffic_policy(field: &str, text: Option<&str>) -> Result<TrafficPolicy, String> {
    match text {
        None | Some("" | "Cluster") => Ok(TrafficPolicy::Cluster),
        Some("Local") => Ok(TrafficPolicy::Local),
        Some(other) => Err(format!("spec.{field} is {other:?}; use Cluster or Local")),
    }
}

fn algorithm(text: &str) -> Result<Algorithm, String> {
    match text {
        "round-robin" => Ok(Algorithm::RoundRobin),
        "least-connections" => Ok(Algorithm::LeastConnections),
        "random" => Ok(Algorithm::Random),
        _ => Err("use round-robin, least-connections or random".into()),
    }
}
