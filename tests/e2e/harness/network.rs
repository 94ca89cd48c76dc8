//! How the hosts of a [`super::Cluster`] are wired. Each is made when the test first uses it.

use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use super::admission::Ticket;
use super::host::{Addresses, new_namespace, own_namespace};
use super::{Host, Server, Service, api_server, eventually};

/// Whether a host runs the standard backend.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Client,
    Backend,
}

pub struct Network {
    /// The sandbox's own namespace, which holds the bridge that joins the nodes.
    pub gateway: Host,
    ticket: Ticket,
    made: Mutex<Vec<(Host, Option<Server>)>>,
}

impl Network {
    /// Call it in a new sandbox.
    pub fn new(ticket: Ticket) -> Arc<Self> {
        let addresses = Addresses::parse(api_server::ADDRESS, "2001:db8::1");
        let gateway = Host::new("gateway", "", addresses, own_namespace, |_| ());
        gateway.configure(&format!("{}\nroute add blackhole ::/0", bridge("lan", addresses)));
        Arc::new(Self { gateway, ticket, made: Mutex::default() })
    }

    /// Node 1 has its pods on a bridge, and node 2 routes to them.
    pub fn node(self: &Arc<Self>, name: &str, node_name: &str, number: u8) -> Host {
        let gateway = self.gateway.clone();
        self.host(name, node_name, lan_addresses(10 + number), Role::Backend, move |node| {
            let other = 3 - number;
            let routes = format!(
                "route add 10.244.{other}.0/24 via 192.0.2.1{other}
                 route add fd00:244:{other}::/64 via 2001:db8::1{other}"
            );
            plug_into_lan(node, &gateway, &routes);
            node.sysctl("ipv4/conf/all/forwarding", 1);
            node.sysctl("ipv6/conf/all/forwarding", 1);
            if number == 1 {
                node.configure(&bridge("cni0", pod_addresses(1, 1)));
            }
        })
    }

    pub fn outside(self: &Arc<Self>) -> Host {
        let gateway = self.gateway.clone();
        self.host("outside", "", lan_addresses(100), Role::Client, move |outside| {
            let routes = "route add 203.0.113.0/24 via 192.0.2.11\nroute add 2001:db8:113::/64 via 2001:db8::11";
            plug_into_lan(outside, &gateway, routes);
        })
    }

    pub fn bridged_pod(self: &Arc<Self>, node: &Host, name: &str, number: u8, role: Role) -> Host {
        let parent = node.clone();
        self.host(name, &node.node_name, pod_addresses(1, number), role, move |pod| {
            let routes = "route add default via 10.244.1.1\nroute add default via fd00:244:1::1";
            plug(pod, &parent, Some("cni0"), routes);
        })
    }

    /// As Calico makes them: the node's end has no address, and the pod's gateway exists only in its neighbour table.
    pub fn routed_pod(self: &Arc<Self>, node: &Host, name: &str, number: u8, role: Role) -> Host {
        let parent = node.clone();
        self.host(name, &node.node_name, pod_addresses(2, number), role, move |pod| {
            let routes = ["169.254.1.1", "fe80::1"].map(|gateway| {
                format!(
                    "neighbour add {gateway} lladdr {ROUTER_MAC} dev eth0
                     route add default via {gateway} dev eth0 onlink"
                )
            });
            plug(pod, &parent, None, &routes.join("\n"));
            parent.configure(&pod.ips().map(|ip| format!("route add {ip} dev veth-{}", pod.name)).join("\n"));
        })
    }

    fn host(
        self: &Arc<Self>,
        name: &str,
        node_name: &str,
        addresses: Addresses,
        role: Role,
        connect: impl FnOnce(&Host) + Send + 'static,
    ) -> Host {
        let network = self.clone();
        let ticket = self.ticket;
        let namespace = move || {
            let namespace = new_namespace();
            ticket.register(&namespace);
            namespace
        };
        Host::new(name, node_name, addresses, namespace, move |host| {
            connect(&host);
            let backend = (role == Role::Backend).then(|| host.serve(Service::BACKEND_PORT));
            network.made.lock().unwrap().push((host, backend));
        })
    }

    /// Stops the backends and aborts every TCP connection. A connection whose peer is gone would hold its namespace
    /// for minutes, or for ever if a backend's thread reads from it.
    pub fn shut_down(&self) {
        let made = std::mem::take(&mut *self.made.lock().unwrap());
        for host in made.iter().map(|(host, _)| host).chain([&self.gateway]) {
            // Where the kernel can't abort sockets, the namespace stays longer and admission waits for it.
            let mut abort = Command::new("ss");
            abort.args(["--kill", "--tcp", "--numeric"]).stdout(Stdio::null()).stderr(Stdio::null());
            let _ = host.enter(|| abort.status());
        }
    }
}

const ROUTER_MAC: &str = "02:00:00:00:00:02";

fn lan_addresses(number: u8) -> Addresses {
    Addresses::parse(&format!("192.0.2.{number}"), &format!("2001:db8::{number}"))
}

fn pod_addresses(node: u8, number: u8) -> Addresses {
    Addresses::parse(&format!("10.244.{node}.{number}"), &format!("fd00:244:{node}::{number}"))
}

fn bridge(name: &str, Addresses { ip, ip6 }: Addresses) -> String {
    // Without an address of its own, a bridge takes another whenever a port is added.
    format!(
        "link set lo up
         link add {name} address 02:00:00:00:00:01 up type bridge mcast_snooping 0
         address add {ip}/24 dev {name}
         address add {ip6}/64 dev {name} nodad"
    )
}

fn plug_into_lan(host: &Host, gateway: &Host, routes: &str) {
    let routes = format!("route add default via {}\nroute add default via {}\n{routes}", gateway.ip, gateway.ip6);
    plug(host, gateway, Some("lan"), &routes);
}

/// Joins `host` to `parent` by a veth pair, whose far end is a port of `bridge` or else routed, and gives it its
/// addresses.
fn plug(host: &Host, parent: &Host, bridge: Option<&str>, routes: &str) {
    let far_end = format!("veth-{}", host.name);
    let (options, prefix, prefix6) = match bridge {
        Some(bridge) => (format!("master {bridge}"), 24, 64),
        None => (format!("address {ROUTER_MAC}"), 32, 128),
    };
    parent.configure(&format!("link add name {far_end} {options} up type veth peer eth0 netns {}", host.path()));
    host.configure(&format!(
        "link set lo up
         link set eth0 up
         address add {}/{prefix} dev eth0
         address add {}/{prefix6} dev eth0 nodad
         {routes}",
        host.ip, host.ip6
    ));

    // The kernel takes up to a second to notice that a link is up, and then sets up IPv6 on it. No packet can test
    // for that, because the test may have put a firewall in the way by now.
    for link in [far_end.as_str()].into_iter().chain(bridge) {
        eventually(&format!("{link} is up"), || parent.sh(&format!("exec ip link show {link}")).contains("state UP"));
    }
    eventually(&format!("{} has a link-local address", host.name), || {
        host.sh("ip link show eth0; exec ip address show eth0 scope link -tentative").contains("fe80:")
    });
}
