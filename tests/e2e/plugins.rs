//! Network plugins that judge a pod's egress in INPUT, where they see our proxy port and not the endpoint.

use std::net::{IpAddr, UdpSocket};
use std::thread;

use serde_json::json;

use crate::debugging::says;
use crate::harness::{
    Cluster, Flow, Launch, Mode, Outcome, Proxy, Service, TIMEOUT, Target, daemons, each_mode, ip, selecting,
};

each_mode!(
    netfilter: an_isolated_pod_reaches_every_frontend,
    the_landing_address_leads_only_to_services,
    upgrades_keep_connections_and_only_a_judge_passes_the_plugin,
    the_landing_address_is_repaired_and_removed,
);

/// Runs `iptables-restore` in each family, on rules for the table `filter` that are made from the family's index.
fn restore(c: &Cluster, rules: impl Fn(usize) -> String) {
    for (family, program) in ["iptables", "ip6tables"].into_iter().enumerate() {
        let command = format!("{program}-{}-restore --noflush --wait", c.mode.flavour());
        c.node.feed(&command, &format!("*filter\n{}\nCOMMIT\n", rules(family)));
    }
}

/// The rules have the shape of kube-router's, for a policy that lets `pod` reach only `red` and `blue`. They name
/// addresses where it has ipsets.
fn add_kube_router(c: &Cluster) {
    restore(c, |family| {
        let [pod, red, blue] = [&c.pod, &c.red, &c.blue].map(|host| host.ips()[family]);
        let cluster_ips = ["10.96.0.0/16", "fd00:96::/64"][family];
        let mut rules = format!(
            ":KUBE-ROUTER-INPUT - [0:0]\n:KUBE-ROUTER-OUTPUT - [0:0]\n:KUBE-ROUTER-FORWARD - [0:0]
:KUBE-POD-FW-POD - [0:0]\n:KUBE-NWPLCY-EGRESS - [0:0]
-A KUBE-ROUTER-INPUT -d {cluster_ips} -j RETURN
-A KUBE-ROUTER-INPUT -p tcp -m addrtype --dst-type LOCAL -m multiport --dports 30000:32767 -j RETURN
-A KUBE-ROUTER-INPUT -p udp -m addrtype --dst-type LOCAL -m multiport --dports 30000:32767 -j RETURN
-A KUBE-ROUTER-OUTPUT -d {pod} -j KUBE-POD-FW-POD
-A KUBE-POD-FW-POD -p ipv6-icmp -j ACCEPT
-A KUBE-POD-FW-POD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A KUBE-POD-FW-POD -m conntrack --ctstate INVALID -j DROP
-A KUBE-POD-FW-POD -d {pod} -m addrtype --src-type LOCAL -j ACCEPT
-A KUBE-POD-FW-POD -s {pod} -j KUBE-NWPLCY-EGRESS
-A KUBE-POD-FW-POD -m mark ! --mark 0x10000/0x10000 -j REJECT
-A KUBE-POD-FW-POD -j MARK --set-xmark 0x0/0x10000
-A KUBE-POD-FW-POD -j MARK --set-xmark 0x20000/0x20000
-A KUBE-NWPLCY-EGRESS -d {red},{blue} -j MARK --set-xmark 0x10000/0x10000"
        );
        for hook in ["INPUT", "OUTPUT", "FORWARD"] {
            rules += &format!(
                "\n-I {hook} -j KUBE-ROUTER-{hook}\n-A KUBE-ROUTER-{hook} -s {pod} -j KUBE-POD-FW-POD
-A KUBE-ROUTER-{hook} -m mark --mark 0x20000/0x20000 -j ACCEPT"
            );
        }
        rules
    });
}

/// Moves kube-router's jump back above ours, as each of its syncs does.
fn resync(c: &Cluster) {
    restore(c, |_| "-D INPUT -j KUBE-ROUTER-INPUT\n-I INPUT -j KUBE-ROUTER-INPUT".into());
}

fn isolate_pod(c: &Cluster) {
    c.add_pods(&[&c.pod, &c.red, &c.green, &c.blue]);
    let mut spec = selecting(&[&c.pod]);
    spec["policyTypes"] = json!(["Egress"]);
    spec["egress"] = json!([{"to": [selecting(&[&c.red, &c.blue])]}]);
    c.set_policy("egress", spec);
}

/// Starts a proxy, and puts the plugin's jump above the one that the proxy has added.
fn start_behind_plugin(c: &Cluster, launch: &Launch) -> Proxy {
    let proxy = launch.start();
    resync(c);
    proxy
}

/// The Service with the lowest cluster IPs. Its IPv4 one is the first of the range, as the API server's is, so the
/// landing address is the range's own. In IPv6 it is this Service's.
fn first_service(c: &Cluster) -> Service {
    let mut service = c.service("first");
    (service.ip, service.ip6) = (ip("10.96.0.1"), landing_addresses()[1]);
    service.spec(json!({"clusterIP": service.ip, "clusterIPs": [service.ip, service.ip6]}))
}

fn landing_addresses() -> [IpAddr; 2] {
    [ip("10.96.0.0"), ip("fd00:96::a")]
}

fn bridge_addresses() -> [IpAddr; 2] {
    [ip("10.244.1.1"), ip("fd00:244:1::1")]
}

fn landing_routes(c: &Cluster) -> usize {
    c.node.routing().matches("proto 108").count()
}

fn an_isolated_pod_reaches_every_frontend(c: &Cluster) {
    c.node.sysctl("ipv4/conf/all/rp_filter", 1);
    c.node.sysctl("ipv4/conf/all/src_valid_mark", 1);
    c.node.nft(
        "table inet host { chain input { type filter hook input priority 10; policy drop
            iif lo accept; ct state established,related accept; meta l4proto ipv6-icmp accept; }; }",
    );
    add_kube_router(c);
    let first = first_service(c).to(&[&c.red]).apply();
    let web = c.service("web").load_balancer(&c.external_ips(1)).spec(json!({"externalIPs": c.external_ips(2)}));
    let web = web.to(&[&c.blue]).apply();
    let local = c.service("local").load_balancer(&c.external_ips(3)).external_local();
    let local = local.spec(json!({"internalTrafficPolicy": "Local"})).to(&[&c.red]).apply();
    let empty = c.service("empty").apply();
    let denied = c.service("denied").to(&[&c.green]).apply();
    let proxy = start_behind_plugin(c, &c.policy_proxy("enforce"));
    assert_eq!(landing_routes(c), 0, "no policy calls for a landing address yet");

    isolate_pod(c);
    for target in first.cluster_ips() {
        c.pod.await_backend(target, &c.red);
    }
    let every_frontend = |service: &Service, number| {
        [service.cluster_ips(), service.node_ports(&c.node.ips()), service.at(&c.external_ips(number))].concat()
    };
    c.pod.assert_reaches(every_frontend(&web, 1), &[&c.blue]);
    c.pod.assert_reaches(web.at(&c.external_ips(2)), &[&c.blue]);
    c.pod.assert_reaches(every_frontend(&local, 3), &[&c.red]);
    c.assert_refused(&c.pod, empty.cluster_ips());
    c.pod.assert_unserved(denied.cluster_ips());
    c.node.assert_reaches(first.cluster_ips(), &[&c.red]);
    for target in local.node_ports(&c.node.ips()) {
        assert!(c.outside.ips().contains(&c.outside.ask(target).client));
    }

    thread::scope(|scope| {
        let syncs = scope.spawn(|| (0..5).for_each(|_| resync(c)));
        while !syncs.is_finished() {
            c.pod.assert_reaches(web.cluster_ips(), &[&c.blue]);
        }
    });
    says(&c.proxy(), "doctor", 0, &["no chain of another program is in the way"]);
    assert_eq!(proxy.logged(&["KUBE-POD-FW"]), [""; 0]);
}

fn the_landing_address_leads_only_to_services(c: &Cluster) {
    add_kube_router(c);
    isolate_pod(c);
    let first = first_service(c).to(&[&c.red]).apply();
    let host_port = "-m addrtype --dst-type LOCAL -p tcp --dport 80 -j DNAT --to-destination";
    let nat = format!("ip6tables-{} -t nat", c.mode.flavour());
    c.node.sh(&format!(
        "{nat} -N CNI-HOSTPORT-DNAT; {nat} -A PREROUTING -j CNI-HOSTPORT-DNAT
         {nat} -A CNI-HOSTPORT-DNAT {host_port} [{}]:8080",
        c.green.ip6
    ));
    // The Node's pod CIDRs tell who is led to the landing address.
    let _proxy = start_behind_plugin(c, &c.policy_proxy("enforce").without("--cluster-cidr"));
    c.pod.assert_reaches(first.cluster_ips(), &[&c.red]);
    c.green.assert_reaches(daemons(bridge_addresses()), &[&c.node]);

    let mut closed = daemons(landing_addresses());
    for (protocol, port) in c.proxy_ports() {
        closed.extend(landing_addresses().map(|ip| Target { protocol, address: (ip, port).into() }));
    }
    for client in [&c.pod, &c.green, &c.node] {
        client.assert_unserved(closed.clone());
    }
    c.pod.assert_unserved(daemons(bridge_addresses()));

    // A UDP daemon would answer from another address, so only its socket shows what has got through.
    let daemon = Flow(c.node.enter(|| UdpSocket::bind("[::]:7000")).unwrap());
    for (closed, open) in landing_addresses().into_iter().zip(bridge_addresses()) {
        c.green.flow(Target::udp(closed, 7000)).0.send(b"closed").unwrap();
        c.green.flow(Target::udp(open, 7000)).0.send(b"open").unwrap();
        assert_eq!(daemon.receive(TIMEOUT).unwrap(), b"open");
    }
}

fn upgrades_keep_connections_and_only_a_judge_passes_the_plugin(c: &Cluster) {
    add_kube_router(c);
    isolate_pod(c);
    let first = first_service(c).to(&[&c.red]).apply();
    let web = c.service("web").to(&[&c.red, &c.blue]).apply();
    let old = start_behind_plugin(c, &c.policy_proxy("enforce"));
    let connections = [web.ip, web.ip6].map(|ip| c.pod.open(Target::tcp(ip, 80)).0);
    let flows = [web.ip, web.ip6].map(|ip| c.pod.flow(Target::udp(ip, 53))).map(|flow| (flow.ask().backend, flow));
    let assert_unharmed = || {
        connections.iter().for_each(|connection| connection.assert_echoes(100_000));
        flows.iter().for_each(|(backend, flow)| assert_eq!(&flow.ask().backend, backend));
    };
    // The address stays although a new choice would now give another.
    first.delete();

    let judge = thread::scope(|scope| {
        let upgrade = scope.spawn(|| c.policy_proxy("enforce").start());
        while !upgrade.is_finished() {
            c.pod.assert_reaches(web.cluster_ips(), &[&c.red, &c.blue]);
        }
        upgrade.join().unwrap()
    });
    old.stop();
    assert_unharmed();

    let proxy = c.policy_proxy("off").start();
    judge.stop();
    assert_unharmed();
    assert_eq!(c.pod.outcome(web.tcp()), Outcome::Refused);
    c.green.assert_reaches(web.cluster_ips(), &[&c.red, &c.blue]);
    assert!(!c.node.rules().contains("KUBE-SPLICE-POD"));
    c.pod.assert_unserved(daemons(landing_addresses()));
    proxy.await_log(&["ERROR", "KUBE-ROUTER-INPUT > KUBE-POD-FW-POD"]);
}

fn the_landing_address_is_repaired_and_removed(c: &Cluster) {
    add_kube_router(c);
    isolate_pod(c);
    let first = first_service(c).to(&[&c.red]).apply();
    let routing = c.node.routing();
    let launch = c.policy_proxy("enforce");
    let proxy = start_behind_plugin(c, &launch);
    let flush_rules = match c.mode {
        Mode::Nftables => "nft delete table ip kube-splice; nft delete table ip6 kube-splice".into(),
        mode => format!("iptables-{0} -t nat -F; ip6tables-{0} -t nat -F", mode.flavour()),
    };
    for damage in ["ip -4 route flush table local proto 108; ip -6 route flush table local proto 108", &flush_rules] {
        proxy.freeze();
        c.node.sh(damage);
        proxy.thaw();
        for target in first.cluster_ips() {
            c.pod.await_backend(target, &c.red);
        }
    }
    c.pod.assert_unserved(daemons(landing_addresses()));

    proxy.stop();
    assert_eq!(c.node.routing(), routing);
    assert!(!c.node.rules().contains("10.96.0.0:"), "a rule still leads to the landing address");

    let proxy = launch.start();
    c.pod.assert_reaches(first.cluster_ips(), &[&c.red]);
    proxy.kill();
    assert_eq!(landing_routes(c), 2);
    assert!(launch.command(&["--cleanup"]).0.success());
    assert_eq!(c.node.routing(), routing);
    assert!(!c.node.rules().to_lowercase().contains("splice"));
}

/// The rules have the shape of Calico's, which let no range pass.
#[test]
fn a_plugin_without_an_exemption_must_come_after_us() {
    let c = Cluster::new();
    isolate_pod(&c);
    let web = c.service("web").to(&[&c.red]).apply();
    let proxy = c.policy_proxy("enforce").start();
    restore(&c, |family| {
        format!(
            ":cali-INPUT - [0:0]\n-A INPUT -j cali-INPUT
-A cali-INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT\n-A cali-INPUT -p ipv6-icmp -j ACCEPT
-A cali-INPUT -s {} -j DROP",
            c.pod.ips()[family]
        )
    });
    for target in web.cluster_ips() {
        c.pod.await_backend(target, &c.red);
    }
    c.pod.assert_dropped(daemons(bridge_addresses()));

    restore(&c, |_| "-D INPUT -j cali-INPUT\n-I INPUT -j cali-INPUT".into());
    c.pod.assert_dropped(web.cluster_ips());
    proxy.await_log(&["ERROR", "cali-INPUT"]);
}
