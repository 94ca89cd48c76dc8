//! A Service with its EndpointSlices, as a value. Each method returns a changed copy; `apply` publishes one.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use serde_json::{Value, json};

use super::source::{Source, merge};
use super::{Host, Target};

/// A host with the fields of its entry in a slice.
#[derive(Clone)]
pub struct Endpoint {
    ips: [IpAddr; 2],
    fields: Value,
}

impl Host {
    /// An endpoint with these fields, such as `conditions` or `hints`.
    pub fn endpoint(&self, fields: Value) -> Endpoint {
        let mut all = json!({"nodeName": self.node_name});
        merge(&mut all, fields);
        Endpoint { ips: self.ips(), fields: all }
    }

    pub fn ready(&self) -> Endpoint {
        self.endpoint(json!({"conditions": {"ready": true, "serving": true, "terminating": false}}))
    }

    pub fn unready(&self) -> Endpoint {
        self.endpoint(json!({"conditions": {"ready": false, "serving": false, "terminating": false}}))
    }

    /// Terminating, and still serving.
    pub fn terminating(&self) -> Endpoint {
        self.endpoint(json!({"conditions": {"ready": false, "serving": true, "terminating": true}}))
    }
}

/// Dual stack, with the ports `tcp` (80) and `udp` (53). Both lead to the standard backend unless told otherwise.
#[derive(Clone)]
pub struct Service {
    pub name: String,
    pub ip: IpAddr,
    pub ip6: IpAddr,
    /// The TCP one. The UDP one is the next, and the health check's the one after.
    pub node_port: u16,
    object: Value,
    /// The TCP and UDP port of the backends, and the endpoints, by the name of the slice.
    slices: BTreeMap<String, ([u16; 2], Vec<Endpoint>)>,
    source: Arc<Source>,
}

impl Service {
    /// Where the standard backends listen.
    pub const BACKEND_PORT: u16 = 8080;

    pub(super) fn new(source: &Arc<Source>, name: &str) -> Self {
        let number = source.allocate();
        let ip = IpAddr::from(Ipv4Addr::from_bits(0x0a60_0100 + u32::from(number)));
        let ip6 = IpAddr::from(Ipv6Addr::new(0xfd00, 0x96, 0, 0, 0, 0, 1, number));
        let object = json!({
            "apiVersion": "v1", "kind": "Service",
            "metadata": {"name": name, "namespace": source.namespace},
            "spec": {
                "clusterIP": ip, "clusterIPs": [ip, ip6],
                "ipFamilies": ["IPv4", "IPv6"], "ipFamilyPolicy": "RequireDualStack",
                "ports": [{"name": "tcp", "protocol": "TCP", "port": 80}, {"name": "udp", "protocol": "UDP", "port": 53}],
            },
        });
        let node_port = source.allocate_node_ports(number);
        Self { name: name.into(), ip, ip6, node_port, object, slices: BTreeMap::new(), source: source.clone() }
    }

    fn changed(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut copy = self.clone();
        change(&mut copy);
        copy
    }

    /// Merges into the Service object.
    pub fn with(&self, patch: Value) -> Self {
        self.changed(|copy| merge(&mut copy.object, patch))
    }

    pub fn spec(&self, patch: Value) -> Self {
        self.with(json!({"spec": patch}))
    }

    pub fn annotated(&self, key: &str, value: &str) -> Self {
        self.with(json!({"metadata": {"annotations": {key: value}}}))
    }

    pub fn ipv4_only(&self) -> Self {
        self.spec(json!({"clusterIPs": [self.ip], "ipFamilies": ["IPv4"], "ipFamilyPolicy": "SingleStack"}))
    }

    pub fn sticky(&self) -> Self {
        self.spec(json!({"sessionAffinity": "ClientIP"}))
    }

    pub fn with_node_ports(&self) -> Self {
        self.spec(json!({"type": "NodePort"})).changed(|copy| {
            for (port, number) in copy.object["spec"]["ports"].as_array_mut().unwrap().iter_mut().zip(self.node_port..)
            {
                port["nodePort"] = number.into();
            }
        })
    }

    pub fn load_balancer(&self, ips: &[IpAddr]) -> Self {
        let ingress: Vec<_> = ips.iter().map(|ip| json!({"ip": ip})).collect();
        self.with_node_ports()
            .with(json!({"spec": {"type": "LoadBalancer"}, "status": {"loadBalancer": {"ingress": ingress}}}))
    }

    /// `externalTrafficPolicy: Local`, with a health check port if it is a load balancer.
    pub fn external_local(&self) -> Self {
        let health = (self.object["spec"]["type"] == "LoadBalancer").then_some(self.health_port());
        self.spec(json!({"externalTrafficPolicy": "Local", "healthCheckNodePort": health}))
    }

    /// Makes these hosts its ready endpoints.
    pub fn to(&self, hosts: &[&Host]) -> Self {
        self.endpoints(&hosts.iter().map(|host| host.ready()).collect::<Vec<_>>())
    }

    pub fn endpoints(&self, endpoints: &[Endpoint]) -> Self {
        self.changed(|copy| copy.main_slice().1 = endpoints.to_vec())
    }

    pub fn target_port(&self, port: u16) -> Self {
        self.target_ports(port, port)
    }

    pub fn target_ports(&self, tcp: u16, udp: u16) -> Self {
        self.changed(|copy| copy.main_slice().0 = [tcp, udp])
    }

    fn main_slice(&mut self) -> &mut ([u16; 2], Vec<Endpoint>) {
        self.slices.entry("main".into()).or_insert(([Self::BACKEND_PORT; 2], Vec::new()))
    }

    /// Adds or replaces a further slice, in each family.
    pub fn slice(&self, name: &str, port: u16, endpoints: &[Endpoint]) -> Self {
        self.changed(|copy| drop(copy.slices.insert(name.into(), ([port; 2], endpoints.to_vec()))))
    }

    /// The Service and then its slices.
    pub fn objects(&self) -> Vec<Value> {
        let mut objects = vec![self.object.clone()];
        for (name, ([tcp, udp], endpoints)) in &self.slices {
            for (index, family) in self.object["spec"]["ipFamilies"].as_array().unwrap().iter().enumerate() {
                let entries = endpoints.iter().map(|endpoint| {
                    let mut entry = json!({"addresses": [endpoint.ips[index]]});
                    merge(&mut entry, endpoint.fields.clone());
                    entry
                });
                objects.push(json!({
                    "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": family,
                    "metadata": {
                        "name": format!("{}-{name}-{index}", self.name), "namespace": self.source.namespace,
                        "labels": {"kubernetes.io/service-name": self.name},
                    },
                    "ports": [{"name": "tcp", "protocol": "TCP", "port": tcp}, {"name": "udp", "protocol": "UDP", "port": udp}],
                    "endpoints": entries.collect::<Vec<_>>(),
                }));
            }
        }
        objects
    }

    /// Publishes it. A running proxy has it after `Proxy::settle`.
    pub fn apply(&self) -> Self {
        self.source.write(&self.name, self.objects());
        self.clone()
    }

    pub fn delete(&self) {
        self.source.write(&self.name, Vec::new());
    }

    pub fn tcp(&self) -> Target {
        Target::tcp(self.ip, 80)
    }

    pub fn udp(&self) -> Target {
        Target::udp(self.ip, 53)
    }

    /// Both ports on the IPv4 cluster IP.
    pub fn ipv4(&self) -> [Target; 2] {
        [self.tcp(), self.udp()]
    }

    /// Both ports on both cluster IPs.
    pub fn cluster_ips(&self) -> Vec<Target> {
        self.at(&[self.ip, self.ip6])
    }

    /// Both ports on each of these addresses.
    pub fn at(&self, ips: &[IpAddr]) -> Vec<Target> {
        ips.iter().flat_map(|&ip| [Target::tcp(ip, 80), Target::udp(ip, 53)]).collect()
    }

    /// Both node ports on each of these addresses.
    pub fn node_ports(&self, ips: &[IpAddr]) -> Vec<Target> {
        ips.iter().flat_map(|&ip| [Target::tcp(ip, self.node_port), Target::udp(ip, self.node_port + 1)]).collect()
    }

    pub fn health_port(&self) -> u16 {
        self.node_port + 2
    }
}
