//! The network of one test. All of it is dual stack, and none of it leads anywhere else.
//!
//! ```text
//!   outside .100 ──┬─────────── 192.0.2.0/24 ───────────┬── gateway .1 (the API server; forwards nothing)
//!               node .11                             peer .12
//!         bridge cni0, 10.244.1.0/24       veths without addresses, 10.244.2.0/24
//!            red, green, pod                        blue, peer_pod
//! ```

use std::sync::Arc;

use serde_json::{Value, json};

use super::api_server::{self, ApiServer};
use super::link::Link;
use super::process::enter_sandbox;
use super::source::{self, Source, merge, replace_file};
use super::{Host, Launch, Outcome, Protocol, Proxy, Server, Service, Target, Way, eventually, ip};

/// Make it on the test's own thread, before anything else: that thread moves into a sandbox, with a `/run` that
/// is the test's to write in.
pub struct Cluster {
    pub way: Way,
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
    _gateway: Host,
    _backends: Vec<Server>,
}

impl Cluster {
    /// The proxy reads manifests and chooses its own way.
    pub fn new() -> Self {
        Self::using(Way::Auto)
    }

    pub fn using(way: Way) -> Self {
        Self::build(way, None)
    }

    /// The proxy watches the real API server, and sees the Services of other tests there too.
    pub fn with_api() -> Self {
        Self::build(Way::Auto, Some(ApiServer::shared()))
    }

    fn build(way: Way, api: Option<&'static ApiServer>) -> Self {
        enter_sandbox();
        let source = Arc::new(Source::new(api));
        let gateway = Host::new("gateway", "", api_server::ADDRESS, "2001:db8::1");
        gateway.configure(&format!(
            "{}\nroute add blackhole ::/0",
            bridge("lan", &gateway.ips().map(|ip| ip.to_string()))
        ));

        let suffix = api.map_or(String::new(), |_| format!("-{}", source.block));
        let [node, peer] = [("node", 1, 2), ("peer", 2, 1)].map(|(name, own, other)| {
            let node = on_lan(&gateway, name, &format!("{name}{suffix}"), 10 + own, &routes_to_pods(other));
            node.sysctl("ipv4/conf/all/forwarding", 1);
            node.sysctl("ipv6/conf/all/forwarding", 1);
            node
        });
        let to_node = "route add 203.0.113.0/24 via 192.0.2.11\nroute add 2001:db8:113::/64 via 2001:db8::11";
        let outside = on_lan(&gateway, "outside", "", 100, to_node);
        node.configure(&bridge("cni0", &["10.244.1.1".into(), "fd00:244:1::1".into()]));
        let [red, green, pod] = [("red", 2), ("green", 3), ("pod", 4)].map(|(name, n)| bridged_pod(&node, name, n));
        let [blue, peer_pod] = [("blue", 2), ("peer-pod", 3)].map(|(name, n)| routed_pod(&peer, name, n));

        let backends = [&red, &green, &blue, &node, &peer].map(|host| host.serve(Service::BACKEND_PORT)).into();
        let link = api.map(|_| Link::new(&gateway));
        let cluster = Self {
            way,
            node,
            peer,
            outside,
            pod,
            peer_pod,
            red,
            green,
            blue,
            source,
            link,
            _gateway: gateway,
            _backends: backends,
        };
        cluster.patch_node(&cluster.node, json!({}));
        cluster.patch_node(&cluster.peer, json!({}));
        cluster.await_links();
        cluster
    }

    /// The kernel takes up to a second to notice that a link is up.
    fn await_links(&self) {
        let paths = [
            (&self.outside, &self.node),
            (&self.pod, &self.blue),
            (&self.peer_pod, &self.red),
            (&self.node, &self.green),
        ];
        for (client, backend) in paths {
            for ip in backend.ips() {
                client.await_backend(Target::tcp(ip, Service::BACKEND_PORT), backend);
            }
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
        let (number, zone) = if node.ip == self.node.ip { (1, "east") } else { (2, "west") };
        let mut object = json!({
            "apiVersion": "v1", "kind": "Node",
            "metadata": {"name": node.node_name, "labels": {"topology.kubernetes.io/zone": zone}},
            "spec": {"podCIDRs": [format!("10.244.{number}.0/24"), format!("fd00:244:{number}::/64")]},
            "status": {"addresses": node.ips().map(|ip| json!({"type": "InternalIP", "address": ip}))},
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
                if ![Service::BACKEND_PORT, 10249, 10256].contains(&port) && !found.contains(&(protocol, port)) {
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
            if self.way == Way::Direct && target.protocol == Protocol::Udp {
                let what = format!("{} is refused at {target:?}", client.name);
                eventually(&what, || matches!(client.probe(target), Outcome::Refused | Outcome::Unreachable));
                continue;
            }
            let outcome = client.outcome(target);
            let refused = outcome == Outcome::Refused || (self.way == Way::Direct && outcome == Outcome::Unreachable);
            assert!(refused, "{target:?}, from {}: {outcome:?} instead of a refusal", client.name);
        }
    }
}

fn bridge(name: &str, [v4, v6]: &[String; 2]) -> String {
    // Without an address of its own, a bridge takes another whenever a port is added.
    format!(
        "link set lo up
         link add {name} address 02:00:00:00:00:01 up type bridge mcast_snooping 0
         address add {v4}/24 dev {name}
         address add {v6}/64 dev {name} nodad"
    )
}

fn routes_to_pods(node: u8) -> String {
    format!("route add 10.244.{node}.0/24 via 192.0.2.1{node}\nroute add fd00:244:{node}::/64 via 2001:db8::1{node}")
}

/// Joins `host` to `parent` by a veth pair, whose far end has these options, and gives it its addresses.
fn plug(host: &Host, parent: &Host, options: &str, [prefix, prefix6]: [u8; 2], routes: &str) {
    parent.configure(&format!(
        "link add name veth-{} {options} up type veth peer eth0 netns {}",
        host.name,
        host.path()
    ));
    host.configure(&format!(
        "link set lo up
         link set eth0 up
         address add {}/{prefix} dev eth0
         address add {}/{prefix6} dev eth0 nodad
         {routes}",
        host.ip, host.ip6
    ));
}

fn on_lan(gateway: &Host, name: &str, node_name: &str, number: u8, routes: &str) -> Host {
    let host = Host::new(name, node_name, &format!("192.0.2.{number}"), &format!("2001:db8::{number}"));
    let routes = format!("route add default via {}\nroute add default via {}\n{routes}", gateway.ip, gateway.ip6);
    plug(&host, gateway, "master lan", [24, 64], &routes);
    host
}

fn bridged_pod(node: &Host, name: &str, number: u8) -> Host {
    let pod = Host::new(name, &node.node_name, &format!("10.244.1.{number}"), &format!("fd00:244:1::{number}"));
    plug(&pod, node, "master cni0", [24, 64], "route add default via 10.244.1.1\nroute add default via fd00:244:1::1");
    pod
}

/// As Calico makes them: the node's end has no address, and the pod's gateway exists only in its neighbour table.
fn routed_pod(node: &Host, name: &str, number: u8) -> Host {
    const MAC: &str = "02:00:00:00:00:02";
    let pod = Host::new(name, &node.node_name, &format!("10.244.2.{number}"), &format!("fd00:244:2::{number}"));
    let routes = ["169.254.1.1", "fe80::1"].map(|gateway| {
        format!("neighbour add {gateway} lladdr {MAC} dev eth0\nroute add default via {gateway} dev eth0 onlink")
    });
    plug(&pod, node, &format!("address {MAC}"), [32, 128], &routes.join("\n"));
    node.configure(&pod.ips().map(|ip| format!("route add {ip} dev veth-{name}")).join("\n"));
    pod
}
