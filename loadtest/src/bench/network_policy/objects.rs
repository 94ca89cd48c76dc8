//! The objects of a cluster in which every Pod is isolated in both directions.
//!
//! Ten Pods make an application, and each application has a policy. It admits the application before it, and may
//! reach the one after it. The client is a Pod of the first application.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::results::ClusterSize;
use crate::testbed::manifests::Service;
use crate::testbed::{BACKEND, CLIENT, ENDPOINTS, NODE_NAME};

pub const PODS_PER_POLICY: u32 = 10;
/// The Pods that carry no traffic have addresses from here on.
const BYSTANDERS: Ipv4Addr = Ipv4Addr::new(10, 32, 0, 0);
const PODS_PER_NODE: u32 = 50;
const NAME_LABEL: &str = "app.kubernetes.io/name";

/// A Service, and its only endpoint, which the client may reach. The value is the number of both the Service and the
/// Pod.
#[derive(Clone, Copy)]
pub enum Target {
    /// The endpoint is on the client's node.
    Local = 10,
    /// The endpoint is on another node, so the client's address is kept.
    Remote = 11,
}

impl Target {
    const ALL: [Self; 2] = [Self::Local, Self::Remote];

    pub fn address(self) -> SocketAddrV4 {
        Service::address(self as u32)
    }
}

/// The address and the node of a Pod.
fn place(number: u32) -> (Ipv4Addr, String) {
    let other_node = format!("node-{}", number / PODS_PER_NODE);
    match Target::ALL.into_iter().find(|target| *target as u32 == number) {
        None if number == 0 => (CLIENT, NODE_NAME.into()),
        None => (Ipv4Addr::from_bits(BYSTANDERS.to_bits() + number), other_node),
        Some(Target::Local) => (*BACKEND.ip(), NODE_NAME.into()),
        Some(Target::Remote) => (Ipv4Addr::from_bits(ENDPOINTS.to_bits() + number), other_node),
    }
}

impl ClusterSize {
    pub fn objects(self) -> impl Iterator<Item = Value> {
        let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE_NAME}});
        let namespaces = (0..self.namespaces).map(move |number| {
            let name = self.namespace_of(number);
            let labels = json!({"team": name, "environment": "production"});
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        });
        let services = Target::ALL.into_iter().flat_map(move |target| self.service(target));
        let policies = (0..self.policies).map(move |application| self.policy(application));
        let pods = (0..self.pods).map(move |number| self.pod(number));
        [node].into_iter().chain(namespaces).chain(services).chain(policies).chain(pods)
    }

    fn namespace_of(self, application: u32) -> String {
        format!("team-{}", application % self.namespaces)
    }

    pub fn pod(self, number: u32) -> Value {
        static TEMPLATE: LazyLock<Value> =
            LazyLock::new(|| serde_json::from_str(include_str!("pod.json")).expect("pod.json is JSON"));
        let (application, (ip, node)) = (number / PODS_PER_POLICY, place(number));
        let (name, hash) = (format!("app-{application}"), format!("{:010x}", application.wrapping_mul(0x9e37_79b9)));
        let mut pod = TEMPLATE.clone();
        let metadata = &mut pod["metadata"];
        metadata["name"] = json!(format!("{name}-{hash}-{number:05}"));
        metadata["namespace"] = json!(self.namespace_of(application));
        metadata["uid"] = json!(format!("7c9e6679-7425-40de-944b-{number:012}"));
        metadata["labels"] = json!({
            NAME_LABEL: name,
            "app.kubernetes.io/instance": format!("{name}-production"),
            "app.kubernetes.io/version": format!("1.{}.7", application % 50),
            "app.kubernetes.io/component": "server",
            "app.kubernetes.io/part-of": "shop",
            "app.kubernetes.io/managed-by": "Helm",
            "helm.sh/chart": format!("{name}-2.4.1"),
            "pod-template-hash": hash,
        });
        pod["spec"]["nodeName"] = json!(node);
        pod["status"]["podIP"] = json!(ip);
        pod["status"]["podIPs"] = json!([{"ip": ip}]);
        pod
    }

    /// The Pod with the label of another application, so that its own policy no longer selects it.
    pub fn relabelled_pod(self, number: u32, application: u32) -> Value {
        let mut pod = self.pod(number);
        pod["metadata"]["labels"][NAME_LABEL] = json!(format!("app-{application}"));
        pod
    }

    /// In each direction, the rule that lets the benchmark's traffic pass comes last.
    fn policy(self, application: u32) -> Value {
        let selector = |application: u32| json!({"matchLabels": {NAME_LABEL: format!("app-{application}")}});
        let peer = |application: u32| {
            let team = json!({"matchLabels": {"team": self.namespace_of(application)}});
            json!([{"namespaceSelector": team, "podSelector": selector(application)}])
        };
        let system = json!([{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "kube-system"}}}]);
        let gateways = json!({"matchExpressions": [{"key": "role", "operator": "In", "values": ["gateway", "probe"]}]});
        let internet = json!([{"ipBlock": {"cidr": "0.0.0.0/0", "except": ["10.0.0.0/8"]}}]);
        let (before, after) = ((application + self.policies - 1) % self.policies, (application + 1) % self.policies);
        json!({
            "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
            "metadata": {"namespace": self.namespace_of(application), "name": format!("app-{application}")},
            "spec": {
                "podSelector": selector(application),
                "policyTypes": ["Ingress", "Egress"],
                "ingress": [
                    {"from": system, "ports": [{"port": "metrics"}]},
                    {"from": [{"podSelector": gateways}], "ports": [{"port": "main"}]},
                    {"from": peer(before), "ports": [{"port": "main"}]},
                ],
                "egress": [
                    {"to": system, "ports": [{"protocol": "UDP", "port": 53}, {"port": 53}]},
                    {"to": internet},
                    {"to": peer(after), "ports": [{"port": BACKEND.port()}]},
                ],
            },
        })
    }

    fn service(self, target: Target) -> [Value; 2] {
        let (number, address) = (target as u32, target.address());
        let (name, (ip, node)) = (format!("service-{number}"), place(number));
        let namespace = self.namespace_of(number / PODS_PER_POLICY);
        let port = json!({"name": "main", "port": address.port(), "targetPort": BACKEND.port()});
        let service = json!({
            "apiVersion": "v1", "kind": "Service", "metadata": {"namespace": namespace, "name": name},
            "spec": {"clusterIP": address.ip(), "clusterIPs": [address.ip()], "ipFamilies": ["IPv4"], "ports": [port]},
        });
        let slice = json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
            "metadata": {"namespace": namespace, "name": name, "labels": {"kubernetes.io/service-name": name}},
            "ports": [{"name": "main", "port": BACKEND.port()}],
            "endpoints": [{"addresses": [ip], "nodeName": node, "conditions": {"ready": true}}],
        });
        [service, slice]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn each_pod_has_a_real_ones_size_and_an_address_of_its_own() {
        let cluster = ClusterSize { pods: 300, policies: 30, namespaces: 7 };
        let pods: Vec<_> = cluster.objects().filter(|object| object["kind"] == "Pod").collect();
        let addresses: HashSet<_> = pods.iter().map(|pod| &pod["status"]["podIP"]).collect();
        assert_eq!(addresses.len(), 300);
        assert!(pods.iter().all(|pod| (6000..8000).contains(&pod.to_string().len())));
    }
}
