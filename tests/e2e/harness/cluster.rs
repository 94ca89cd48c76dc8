//! The network of one test. All of it is dual stack, and none of it leads anywhere else.
//! `tests/README.md` draws it. Only `node` and the gateway are always there; any other host is made at its first use.

use std::sync::Arc;

use serde_json::{Value, json};

use super::api_server::ApiServer;
use super::host::Addresses;
use super::link::Link;
use super::network::{Network, Role};
use super::sandbox::enter_sandbox;
use super::source::{self, Source, merge, replace_file};
use super::{Host, Launch, Mode, Outcome, Protocol, Proxy, Service, Target, eventually, ip};

/// Make it on the test's own thread, before anything else: that thread moves into a sandbox, with a `/run` that
/// is the test's to write in.
pub struct Cluster {
    pub mode: Mode,
    /// The node that the proxy runs on, unless a test says otherwise. It is in zone `east`.
    pub node: Host,
    /// The other node, in zone `west`.
    pub peer: Host,
    /// A client outside the cluster. It sends [`Self::external_ips`] to `node`.
    pub outside: Host,
    /// A client on `node`.
    pub pod: Host,
    /// A client on `peer`.
    pub peer_pod: Host,
    /// A backend on `node`.
    pub red: Host,
    /// A backend on `node`.
    pub green: Host,
    /// A backend on `peer`.
    pub blue: Host,
    pub(super) source: Arc<Source>,
    link: Option<Link>,
    network: Arc<Network>,
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.network.shut_down();
        self.source.release_workloads();
    }
}

impl Cluster {
    /// The proxy reads manifests and chooses its own way.
    pub fn new() -> Self {
        Self::using(Mode::Auto)
    }

    pub fn using(mode: Mode) -> Self {
        Self::build(mode, None)
    }

    /// The proxy watches the real API server, and sees the Services of other tests there too.
    pub fn with_api() -> Self {
        Self::build(Mode::Auto, Some(ApiServer::shared()))
    }

    fn build(mode: Mode, api: Option<&'static ApiServer>) -> Self {
        let network = Network::new(enter_sandbox());
        let source = Arc::new(Source::new(api));
        let suffix = api.map_or(String::new(), |_| format!("-{}", source.block));
        let node = network.node("node", &format!("node{suffix}"), 1);
        let peer = network.node("peer", &format!("peer{suffix}"), 2);
        let cluster = Self {
            mode,
            outside: network.outside(),
            red: network.bridged_pod(&node, "red", 2, Role::Backend),
            green: network.bridged_pod(&node, "green", 3, Role::Backend),
            pod: network.bridged_pod(&node, "pod", 4, Role::Client),
            blue: network.routed_pod(&peer, "blue", 2, Role::Backend),
            peer_pod: network.routed_pod(&peer, "peer-pod", 3, Role::Client),
            node,
            peer,
            source,
            link: api.map(|_| Link::new(&network.gateway)),
            network,
        };
        // The routes of every other host lead through `node`, so it has to be there whichever one a test uses.
        cluster.node.make();
        cluster.patch_node(&cluster.node, json!({}));
        cluster.patch_node(&cluster.peer, json!({}));
        cluster
    }

    /// Carries IPv4 between the two nodes' pods over VXLAN. A tunnel's address is the first of its node's pod range.
    pub fn use_overlay_with_strict_rp_filter(&self) {
        for (node, own, other, number) in [(&self.node, 1, &self.peer, 2), (&self.peer, 2, &self.node, 1)] {
            node.sysctl("ipv4/conf/all/rp_filter", 1);
            node.configure(&format!(
                "link add tunnel up type vxlan id 7 dstport 4789 local {} remote {}
                 address add 10.244.{own}.0/32 dev tunnel
                 route replace 10.244.{number}.0/24 via 10.244.{number}.0 dev tunnel onlink",
                node.ip, other.ip
            ));
        }
    }

    /// An IPv4 and an IPv6 address for use as external or load-balancer IPs. No host has them.
    pub fn external_ips(&self, number: u8) -> [std::net::IpAddr; 2] {
        [ip(&format!("203.0.113.{number}")), ip(&format!("2001:db8:113::{number}"))]
    }

    /// A Service with no endpoints, not yet published.
    pub fn service(&self, name: &str) -> Service {
        Service::new(&self.source, name)
    }

    /// Publishes any objects, in place of those last published under this name.
    pub fn publish(&self, name: &str, objects: Vec<Value>) {
        self.source.write(name, objects);
    }

    /// Publishes the Node of `node` or `peer`, as it was at first but for this patch.
    pub fn patch_node(&self, node: &Host, patch: Value) {
        let Addresses { ip, ip6 } = node.addresses;
        let (number, zone) = if ip == self.node.ip { (1, "east") } else { (2, "west") };
        let mut object = json!({
            "apiVersion": "v1", "kind": "Node",
            "metadata": {"name": node.node_name, "labels": {"topology.kubernetes.io/zone": zone}},
            "spec": {"podCIDRs": [format!("10.244.{number}.0/24"), format!("fd00:244:{number}::/64")]},
            "status": {"addresses": ([ip, ip6].map(|ip| json!({"type": "InternalIP", "address": ip})))},
        });
        merge(&mut object, patch);
        self.publish(&format!("Node {}", node.name), vec![object]);
    }

    /// Writes a further file into the folder that `--manifests` names.
    pub fn write_manifest(&self, name: &str, text: &str) {
        replace_file(&format!("{}/{name}", source::MANIFESTS), text);
    }

    /// The Kubernetes namespace of this test's Services.
    pub fn namespace(&self) -> &str {
        &self.source.namespace
    }

    pub fn api(&self) -> &'static ApiServer {
        self.source.api.expect("this needs Cluster::with_api")
    }

    pub fn api_link(&self) -> &Link {
        self.link.as_ref().expect("this needs Cluster::with_api")
    }

    pub fn kubeconfig(&self) -> &'static str {
        source::KUBECONFIG
    }

    /// Replaces the token in the file that the kubeconfig names.
    pub fn set_token(&self, token: &str) {
        replace_file(source::TOKEN_FILE, token);
    }

    pub fn proxy(&self) -> Launch {
        self.proxy_on(&self.node)
    }

    pub fn proxy_on(&self, node: &Host) -> Launch {
        Launch::new(self, node)
    }

    /// Starts the proxy on `node` with the usual flags, and waits until it serves.
    #[track_caller]
    pub fn start(&self) -> Proxy {
        self.proxy().start()
    }

    /// The ports on which something listens on `node`, but for the test's backend and the HTTP servers.
    pub fn proxy_ports(&self) -> Vec<(Protocol, u16)> {
        let mut found = Vec::new();
        for (protocol, option) in [(Protocol::Tcp, "-t"), (Protocol::Udp, "-u")] {
            for line in self.node.sh(&format!("ss -Hln {option}")).lines() {
                let port = line.split_whitespace().nth(3).unwrap().rsplit(':').next().unwrap().parse().unwrap();
                if ![Service::BACKEND_PORT, 10249, 10256, 10276, 10279].contains(&port)
                    && !found.contains(&(protocol, port))
                {
                    found.push((protocol, port));
                }
            }
        }
        found
    }

    /// Checks that clients are turned away at connect. `direct` may say "no route to host" instead.
    #[track_caller]
    pub fn assert_refused(&self, client: &Host, targets: impl IntoIterator<Item = Target>) {
        for target in targets {
            // The kernel limits the rate of a router's ICMP errors, and no datagram is sent again by itself.
            if self.mode == Mode::Direct && target.protocol == Protocol::Udp {
                let what = format!("{} is refused at {target:?}", client.name);
                eventually(&what, || matches!(client.probe(target), Outcome::Refused | Outcome::Unreachable));
                continue;
            }
            let outcome = client.outcome(target);
            let refused = outcome == Outcome::Refused || (self.mode == Mode::Direct && outcome == Outcome::Unreachable);
            assert!(refused, "{target:?}, from {}: {outcome:?} instead of a refusal", client.name);
        }
    }
}
