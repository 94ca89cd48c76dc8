//! A real nginx and a real HAProxy read the header, and answer with the addresses that they found in it.

use std::fs;

use super::{PORT, service, tcp_only};
use crate::debugging::{explain, says};
use crate::harness::{Cluster, Host, Outcome, Process, Target, eventually, mortal, program};

const CONFIG: &str = "/run/server.conf";

fn assert_understood_by(name: &str, arguments: &[&str], config: &str) {
    let c = Cluster::new();
    fs::write(CONFIG, config).unwrap();
    let mut command = mortal(program(name));
    command.args(arguments);
    let red = c.red.clone();
    let server = Process::spawn(command, "/run/server.log".as_ref(), move || red.settle_in());
    eventually("the server listens", || c.red.sh(&format!("ss -Hltn sport = {PORT}")).lines().count() == 2);
    let services = ["v1", "v2"].map(|version| service(&c, version, version, &[&c.red]).with_node_ports().apply());
    let plain = c.service("plain").to(&[&c.red]).target_port(PORT).apply();
    let _proxy = c.start();

    // The probes of `explain` send no header, and no other byte. The server has nothing to say of them.
    let log = server.log();
    says(&c.proxy(), &explain(&services[1]), 0, &[]);
    let ask = |client: &Host, target: Target| {
        let connection = client.connect(target);
        let addresses = [connection.0.local_addr().unwrap(), target.address];
        connection.send(b"GET / HTTP/1.0\r\nHost: localhost\r\n\r\n");
        let (answer, end) = connection.rest();
        (String::from_utf8(answer).unwrap(), end, addresses)
    };
    for web in &services {
        for (client, targets) in [(&c.pod, web.cluster_ips()), (&c.outside, web.node_ports(&c.node.ips()))] {
            for target in tcp_only(targets) {
                let (answer, _, [from, to]) = ask(client, target);
                let expected = format!("\r\n\r\n{} {} {} {}", from.ip(), from.port(), to.ip(), to.port());
                assert!(answer.ends_with(&expected), "{}, {target:?}: {answer:?}", web.name);
            }
        }
    }
    assert_eq!(server.log(), log);

    let (answer, end, _) = ask(&c.pod, plain.tcp());
    assert!(answer.is_empty() && end != Outcome::Silent, "the server does not insist on a header: {answer:?}");
}

#[test]
fn nginx_reads_both_versions() {
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|it| format!("{it}_temp_path /run/{it};"));
    let config = format!(
        "daemon off; master_process off; pid /run/nginx.pid; error_log stderr warn;
         events {{}}
         http {{
             access_log off; {}
             server {{
                 listen {PORT} proxy_protocol; listen [::]:{PORT} proxy_protocol;
                 return 200 '$proxy_protocol_addr $proxy_protocol_port $proxy_protocol_server_addr $proxy_protocol_server_port';
             }}
         }}",
        temporary.concat()
    );
    assert_understood_by("nginx", &["-c", CONFIG], &config);
}

#[test]
fn haproxy_reads_both_versions() {
    let config = format!(
        "global
             maxconn 100
             nbthread 1
             log stderr format raw local0
         frontend addresses
             mode http
             log global
             option dontlognull
             option dontlog-normal
             option httplog
             timeout client 30s
             bind 0.0.0.0:{PORT} accept-proxy
             bind :::{PORT} v6only accept-proxy
             http-request return status 200 content-type text/plain lf-string '%[src] %[src_port] %[dst] %[dst_port]'\n"
    );
    assert_understood_by("haproxy", &["-db", "-f", CONFIG], &config);
}
