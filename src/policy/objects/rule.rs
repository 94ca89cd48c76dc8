//! The rules of a NetworkPolicy, with their peers and ports.

use ipnet::{IpNet, Ipv4Net};
use serde::Deserialize;

use super::reading::{PartProblem, UnusablePart};
use super::selector::SelectorSpec;
use crate::policy::network_policy::{Direction, Peer, PortMatch, Ports, Rule};
use crate::services::objects::NameRule;
use crate::services::objects::fields::{Integer, nullable, parse_cidr, parse_port, parse_protocol};

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct RuleSpec {
    #[serde(deserialize_with = "nullable")]
    from: Vec<PeerSpec>,
    #[serde(deserialize_with = "nullable")]
    to: Vec<PeerSpec>,
    #[serde(deserialize_with = "nullable")]
    ports: Vec<PortSpec>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PeerSpec {
    pod_selector: Option<SelectorSpec>,
    namespace_selector: Option<SelectorSpec>,
    ip_block: Option<IpBlockSpec>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct IpBlockSpec {
    #[serde(deserialize_with = "nullable")]
    cidr: String,
    #[serde(deserialize_with = "nullable")]
    except: Vec<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PortSpec {
    #[serde(deserialize_with = "nullable")]
    protocol: String,
    port: Option<NumberOrName>,
    end_port: Option<Integer>,
}

#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "expected a whole number or a port's name")]
enum NumberOrName {
    Number(Integer),
    Name(String),
}

/// Reads the rules of one direction. The entries that can't be used are left out, and added to `unusable`.
pub fn read_rules(rules: Vec<RuleSpec>, direction: Direction, unusable: &mut Vec<UnusablePart>) -> Box<[Rule]> {
    let mut read = Vec::with_capacity(rules.len());
    for (index, rule) in rules.into_iter().enumerate() {
        let (key, peers) = match direction {
            Direction::Egress => ("to", rule.to),
            Direction::Ingress => ("from", rule.from),
        };
        let field = |key| format!("spec.{direction}[{index}].{key}");
        read.push(Rule {
            peers: read_list(peers, &field(key), unusable, |peer| peer.read().map(Some)),
            ports: read_list(rule.ports, &field("ports"), unusable, PortSpec::read),
        });
    }
    read.into()
}

/// A list that was empty matches everything, and one that has lost all its entries matches nothing.
fn read_list<S, T>(
    entries: Vec<S>,
    field: &str,
    unusable: &mut Vec<UnusablePart>,
    read: impl Fn(S) -> Result<Option<T>, PartProblem>,
) -> Option<Box<[T]>> {
    if entries.is_empty() {
        return None;
    }
    let mut usable = Vec::with_capacity(entries.len());
    for (index, entry) in entries.into_iter().enumerate() {
        match read(entry) {
            Ok(value) => usable.extend(value),
            Err(problem) => unusable.push(UnusablePart { field: format!("{field}[{index}]"), problem }),
        }
    }
    Some(usable.into())
}

impl PeerSpec {
    fn read(self) -> Result<Peer, PartProblem> {
        match (self.ip_block, self.namespace_selector, self.pod_selector) {
            // The peer may have a field of a later Kubernetes. The API says that it then matches nothing.
            (None, None, None) => Err(PartProblem::EmptyPeer),
            (None, namespaces, pods) => Ok(Peer::Pods {
                namespaces: namespaces.map(SelectorSpec::read).transpose()?,
                pods: pods.unwrap_or_default().read()?,
            }),
            (Some(block), None, None) => block.read(),
            (Some(_), _, _) => Err(PartProblem::MixedPeer),
        }
    }
}

impl IpBlockSpec {
    /// The block would be wider without one of its exceptions, so a bad one makes the whole block unusable.
    fn read(self) -> Result<Peer, PartProblem> {
        let cidr = read_cidr(&self.cidr)?;
        let mut except = Vec::with_capacity(self.except.len());
        for text in self.except {
            match read_cidr(&text)? {
                net if cidr.contains(&net) => except.push(net),
                _ => return Err(PartProblem::ExceptOutside(text)),
            }
        }
        Ok(Peer::IpBlock { cidr, except: except.into() })
    }
}

/// As in Go, host bits are dropped, and `::ffff:192.0.2.0/120` is an IPv4 block.
fn read_cidr(text: &str) -> Result<IpNet, PartProblem> {
    let net = parse_cidr(text).ok_or_else(|| PartProblem::Cidr(text.into()))?.trunc();
    if let IpNet::V6(net) = net
        && let Some(address) = net.addr().to_ipv4_mapped()
        && let Some(length) = net.prefix_len().checked_sub(96)
    {
        return Ok(Ipv4Net::new_assert(address, length).into());
    }
    Ok(net)
}

impl PortSpec {
    /// Returns `None` for SCTP, which is valid and matches nothing that we carry.
    fn read(self) -> Result<Option<PortMatch>, PartProblem> {
        if self.protocol == "SCTP" {
            return Ok(None);
        }
        let protocol = parse_protocol(&self.protocol).ok_or(PartProblem::Protocol(self.protocol))?;
        let ports = match (self.port, self.end_port) {
            (None, None) => Ports::Numbers(0..=u16::MAX),
            (Some(NumberOrName::Number(first)), last) => {
                let last = last.unwrap_or(first);
                let first = parse_port(first).ok_or(PartProblem::PortRange(first.0))?;
                let last = parse_port(last).filter(|last| *last >= first).ok_or(PartProblem::EndPort(last.0))?;
                Ports::Numbers(first..=last)
            }
            (Some(NumberOrName::Name(name)), None) if is_port_name(&name) => Ports::Named(name.into()),
            (Some(NumberOrName::Name(name)), None) => return Err(PartProblem::PortName(name)),
            (_, Some(Integer(last))) => return Err(PartProblem::EndPort(last)),
        };
        Ok(Some(PortMatch { protocol, ports }))
    }
}

fn is_port_name(name: &str) -> bool {
    NameRule::DnsLabel.allows(name) && name.contains(|c: char| c.is_ascii_lowercase())
}
