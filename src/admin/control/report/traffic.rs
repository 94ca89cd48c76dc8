//! The reports of `top` and `connections`.

mod connections;

use std::net::{IpAddr, SocketAddr};
use std::ops::AddAssign;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use connections::{ClientFilter, ConnectionList, ConnectionsQuery, Counted, Line, MAX_LISTED, NameFilter};

use super::path::Path;
use crate::model::{Family, ObjectName, PolicyMode, Protocol, usual};

/// The Services whose endpoints a traffic report lists.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Detail {
    All,
    Only(Vec<ObjectName>),
    /// These Services, and those that have an endpoint which the filter matches.
    Matching(Vec<ObjectName>, Filter),
}

/// A text that `top` looks for in names and addresses. The empty one matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter(pub String);

impl Filter {
    /// Kubernetes has only lower case in its names, and we have in addresses.
    fn is_in(&self, text: &dyn ToString) -> bool {
        self.0.is_empty() || text.to_string().contains(&self.0.to_lowercase())
    }

    pub fn matches_endpoint(&self, endpoint: &EndpointTraffic) -> bool {
        self.is_in(&endpoint.address) || endpoint.pod.as_ref().is_some_and(|pod| self.is_in(pod))
    }

    pub fn matches_service(&self, service: &ServiceTraffic) -> bool {
        self.is_in(&service.service) || service.endpoints.iter().any(|endpoint| self.matches_endpoint(endpoint))
    }

    pub fn matches_client(&self, client: &ClientTraffic) -> bool {
        self.is_in(&client.address)
            || self.is_in(&client.service)
            || client.pod.as_ref().is_some_and(|pod| self.is_in(pod))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Traffic {
    pub node: String,
    #[serde(default, rename = "networkPolicy")]
    pub policy_mode: PolicyMode,
    /// The counts then leave out the traffic that stays in the kernel.
    #[serde(default, rename = "besideKubeProxy", skip_serializing_if = "std::ops::Not::not")]
    pub is_beside_kube_proxy: bool,
    pub services: Vec<ServiceTraffic>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct TrafficByClient {
    pub clients: Vec<ClientTraffic>,
    /// The connections of further clients, for which the report has no room.
    #[serde(default, rename = "connectionsOfOtherClients", skip_serializing_if = "usual::is_default")]
    pub left_out: u64,
}

/// What one client has with one Service.
#[derive(Debug, Serialize, Deserialize)]
pub struct ClientTraffic {
    pub address: IpAddr,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<ObjectName>,
    pub service: ObjectName,
    #[serde(flatten)]
    pub counts: Counts,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServiceTraffic {
    pub service: ObjectName,
    pub ready_endpoints: usize,
    /// The clients that NetworkPolicy denied. They are among the errors, except under `audit`.
    #[serde(default)]
    pub policy_denied: u64,
    #[serde(flatten)]
    pub counts: Counts,
    pub endpoints: Vec<EndpointTraffic>,
    /// Only a proxy that runs beside kube-proxy lists these.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<PortTraffic>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PortTraffic {
    pub name: String,
    pub port: u16,
    pub protocol: Protocol,
    pub family: Family,
    pub path: Path,
    /// How often a client, or the whole port, has been taken and then served.
    pub fallbacks_total: u64,
    #[serde(flatten)]
    pub counts: Counts,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct EndpointTraffic {
    pub address: SocketAddr,
    /// It has a namespace in front only if that is not the Service's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<Arc<str>>,
    pub protocol: Protocol,
    pub state: EndpointState,
    #[serde(flatten)]
    pub counts: Counts,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EndpointState {
    Ready,
    #[serde(rename = "not ready")]
    NotReady,
    Terminating,
    /// The endpoint has left the Service, and still has connections.
    Removed,
    #[serde(rename = "set aside")]
    Ejected,
    /// A proxy of a later release has sent this.
    #[serde(untagged)]
    Other(String),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub active: u64,
    pub connections: u64,
    pub bytes: u64,
    pub errors: u64,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.active += other.active;
        self.connections += other.connections;
        self.bytes += other.bytes;
        self.errors += other.errors;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endpoint_states_keep_their_released_names() {
        use EndpointState::{Ejected, NotReady, Other, Ready, Removed, Terminating};
        let states = [Ready, NotReady, Terminating, Removed, Ejected, Other("new".into())];
        let json = r#"["ready","not ready","terminating","removed","set aside","new"]"#;
        assert_eq!(serde_json::to_string(&states).unwrap(), json);
        assert_eq!(serde_json::from_str::<Vec<EndpointState>>(json).unwrap(), states);
    }
}
