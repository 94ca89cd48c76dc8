//! What the proxy leaves to the node's other programs, and what it does at its own quotas.

use std::fs;
use std::net::{Ipv4Addr, UdpSocket};
use std::thread;
use std::time::Duration;

use serde_json::json;
use socket2::Type;

use crate::harness::{
    Cluster, Launch, Mode, Proxy, Service, TIMEOUT, each_mode, eventually, noise, program, throughout,
};

each_mode!(netfilter: a_restart_leaves_a_port_that_is_now_reserved);

const RESERVED: &str = "ipv4/ip_local_reserved_ports";
const PIPE_SIZE: usize = 256 << 10;
const STREAMS: usize = 12;

/// Lists the proxy ports of both protocols in ascending order.
fn proxy_ports(c: &Cluster) -> Vec<u16> {
    let mut ports: Vec<_> = c.proxy_ports().into_iter().map(|(_, port)| port).collect();
    ports.sort_unstable();
    ports.dedup();
    ports
}

#[test]
fn proxy_ports_avoid_reserved_ports_also_when_those_change() {
    let c = Cluster::new();
    // The kernel gives a long value only to a reader that takes it in one piece.
    let padding: String = (10_000..11_000).step_by(2).map(|port| format!("{port},")).collect();
    c.node.sysctl(RESERVED, format!("{padding}61000,61002-61004"));
    let early = ["a", "b"].map(|name| c.service(name).to(&[&c.red]).apply());
    let _proxy = c.start();
    assert_eq!(proxy_ports(&c), [61_001, 61_005]);

    c.node.sysctl(RESERVED, "61000,61002-61004,61006-61010");
    let late = c.service("late").to(&[&c.red]).apply();
    for target in early.iter().chain([&late]).flat_map(Service::cluster_ips) {
        c.pod.await_backend(target, &c.red);
    }
    assert_eq!(proxy_ports(&c), [61_001, 61_005, 61_011]);
}

fn a_restart_leaves_a_port_that_is_now_reserved(c: &Cluster) {
    let web = c.service("web").to(&[&c.red]).apply();
    let launch = c.proxy().flag("--proxy-port-range=2000-2009");
    let old = launch.start();
    assert_eq!(proxy_ports(c), [2000]);
    old.stop();
    c.node.sysctl(RESERVED, "2000-2003");
    let _new = launch.start();
    assert_eq!(proxy_ports(c), [2004]);
    c.pod.assert_reaches(web.cluster_ips(), &[&c.red]);
}

#[test]
fn an_upgrade_keeps_the_traffic_on_a_port_that_is_now_reserved_and_says_so() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.red]).apply();
    let old = c.start();
    let (connection, _) = c.pod.open(web.tcp());
    c.node.sysctl(RESERVED, "61000");
    let new = c.start();
    old.stop();
    new.await_log(&["WARN", "ip_local_reserved_ports", "61000"]);
    connection.assert_echoes(1000);
    c.pod.assert_reaches(web.cluster_ips(), &[&c.red]);
}

#[test]
fn source_ports_avoid_reserved_ports() {
    let c = Cluster::new();
    let udp_backend = UdpSocket::from(c.red.bind(Type::DGRAM, 9000));
    udp_backend.set_read_timeout(Some(TIMEOUT)).unwrap();
    let tcp_backend = c.red.acceptor(9000);
    let web = c.service("web").with_node_ports().external_local().to(&[&c.red]).target_port(9000).apply();
    let _proxy = c.start();
    c.node.sysctl("ipv4/ip_local_port_range", "40000 40999");
    c.node.sysctl(RESERVED, "40000-40899");
    // The backend of the second pair sees the client's port, so the node's own sockets are looked at.
    let node_ports = web.node_ports(&[c.node.ip]);
    let mut connections = Vec::new();
    for (client, tcp, udp) in [(&c.pod, web.tcp(), web.udp()), (&c.outside, node_ports[0], node_ports[1])] {
        for _ in 0..5 {
            connections.push(tcp_backend.pair(client, tcp));
            client.flow(udp).0.send(b"?").unwrap();
            udp_backend.recv_from(&mut [0]).unwrap();
        }
    }
    let sockets = c.node.sh(&format!("ss -Hntu dst {}:9000", c.red.ip));
    let source = |line: &str| line.split_whitespace().nth(4).unwrap().parse::<std::net::SocketAddr>().unwrap();
    assert_eq!(sockets.lines().filter(|line| source(line).port() >= 40_900).count(), 20, "{sockets}");
}

/// Writes the file that stands in for a sysctl of the whole machine, with the value at which this many pipes are ours.
fn allow_pipes(kind: &str, pipes: usize) {
    let pages = 4 * pipes * PIPE_SIZE / rustix::param::page_size();
    fs::write(format!("/run/pipe-user-pages-{kind}"), format!("{pages}\n")).unwrap();
}

/// The proxy sees the files of [`allow_pipes`], in its own mount namespace. A limit of 0 means none.
fn with_pipe_limits(c: &Cluster, soft: usize, hard: usize) -> Launch {
    allow_pipes("soft", soft);
    allow_pipes("hard", hard);
    let mount = program("mount");
    let script = format!(
        r#"for kind in soft hard; do
             {} --bind /run/pipe-user-pages-$kind /proc/sys/fs/pipe-user-pages-$kind
           done
           exec "$0" "$@""#,
        mount.display()
    );
    c.proxy().through("sh", &["-ec", &script])
}

fn pipes(proxy: &Proxy) -> usize {
    proxy.open_fds("pipe") / 2
}

/// Runs `check` while bulk streams are stalled on clients that do not read, and then sees every byte arrive.
fn with_stalled_streams<T>(c: &Cluster, launch: &Launch, check: impl FnOnce(&Proxy) -> T) {
    c.node.sysctl("ipv4/tcp_wmem", "4096 65536 65536");
    let backend = c.red.acceptor(9000);
    let web = c.service("web").to(&[&c.red]).target_port(9000).apply();
    let proxy = launch.start();
    let data = noise(1, 2 << 20);
    thread::scope(|scope| {
        let mut clients = Vec::new();
        for _ in 0..STREAMS {
            let (client, server) = backend.pair(&c.pod, web.tcp());
            clients.push(client);
            let data = &data;
            scope.spawn(move || server.send(data));
        }
        let _kept_alive = check(&proxy);
        for client in &clients {
            assert!(client.receive(data.len()) == data, "the stream has changed");
        }
    });
}

#[track_caller]
fn assert_pipes_stay_at(proxy: &Proxy, expected: usize) {
    eventually(&format!("the proxy has {expected} pipes"), || pipes(proxy) == expected);
    throughout(Duration::from_millis(600), || assert!(pipes(proxy) <= expected, "it has {} pipes", pipes(proxy)));
}

#[test]
fn pipes_take_a_quarter_of_the_soft_limit_across_all_workers() {
    let c = Cluster::new();
    with_stalled_streams(&c, &with_pipe_limits(&c, 3, 0), |proxy| assert_pipes_stay_at(proxy, 3));
}

#[test]
fn pipes_take_a_quarter_of_a_lower_hard_limit() {
    let c = Cluster::new();
    with_stalled_streams(&c, &with_pipe_limits(&c, 8, 2), |proxy| assert_pipes_stay_at(proxy, 2));
}

#[test]
fn pipes_from_a_predecessor_without_a_limit_are_cut_down_to_the_quota() {
    let c = Cluster::new();
    let launch = with_pipe_limits(&c, 0, 0);
    with_stalled_streams(&c, &launch, |old| {
        eventually("each stream has a pipe", || pipes(old) >= STREAMS);
        // The old process keeps the file that it has mounted.
        fs::rename("/run/pipe-user-pages-soft", "/run/old-limit").unwrap();
        let new = with_pipe_limits(&c, 3, 0).start();
        eventually("the successor is within its quota", || pipes(&new) <= 3);
        new
    });
}

/// Eight times the addresses must take about eight times the CPU, and not sixty-four.
#[test]
fn the_start_in_direct_is_not_quadratic_in_a_services_addresses() {
    let user_time_to_start = |count: u32| {
        let c = Cluster::using(Mode::Direct);
        let ips: Vec<_> = (0..count).map(|n| Ipv4Addr::from_bits(0xc612_0000 + n)).collect();
        let spec = json!({"externalIPs": ips, "ports": [{"name": "tcp", "port": 80}]});
        c.service("wide").ipv4_only().spec(spec).to(&[&c.red]).apply();
        let proxy = c.start();
        assert!(proxy.open_fds("socket") > count as usize);
        // The main thread's user time is field 14 in proc(5).
        let stat = fs::read_to_string(format!("/proc/{0}/task/{0}/stat", proxy.id())).unwrap();
        stat.rsplit_once(") ").unwrap().1.split(' ').nth(11).unwrap().parse::<u64>().unwrap()
    };
    let [few, many] = [1000, 8000].map(|count| thread::spawn(move || user_time_to_start(count)).join().unwrap());
    assert!(many < 20 * few.max(5), "{few} ticks for 1,000 addresses, and {many} for 8,000");
}
