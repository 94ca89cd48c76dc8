//! Services and EndpointSlices as kube-splice reads them.

use std::net::Ipv4Addr;

use super::SERVICE;

pub struct Service {
    /// Number 0 has the address `SERVICE`, and the others follow it.
    pub number: u32,
    pub udp: bool,
    pub endpoints: Vec<Ipv4Addr>,
    pub target_port: u16,
}

impl Service {
    pub fn address(number: u32) -> std::net::SocketAddrV4 {
        std::net::SocketAddrV4::new(Ipv4Addr::from_bits(SERVICE.ip().to_bits() + number), SERVICE.port())
    }

    pub fn yaml(&self) -> String {
        let Self { number, target_port, .. } = self;
        let (ip, port) = (*Self::address(*number).ip(), SERVICE.port());
        let protocol = if self.udp { "UDP" } else { "TCP" };
        let endpoint = |ip: &Ipv4Addr| format!("- addresses: [{ip}]\n  conditions: {{ready: true}}\n");
        let endpoints: String = self.endpoints.iter().map(endpoint).collect();
        format!(
            "---
apiVersion: v1
kind: Service
metadata: {{namespace: loadtest, name: service-{number}}}
spec:
  clusterIP: {ip}
  ports:
  - {{name: main, protocol: {protocol}, port: {port}, targetPort: {target_port}}}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  namespace: loadtest
  name: service-{number}
  labels: {{kubernetes.io/service-name: service-{number}}}
addressType: IPv4
ports:
- {{name: main, protocol: {protocol}, port: {target_port}}}
endpoints:
{endpoints}"
        )
    }
}
