//! What the log and the metrics say of single endpoints, and of first errors.

use std::fs::File;
use std::io::{Read, Write};

use rustix::fs::{CWD, Mode, mkfifoat};
use serde_json::json;

use crate::harness::{Cluster, Host, Outcome, Proxy, Service, Target, eventually};

const FAILING: &str = "is failing: ";
const RECOVERED: &str = "has recovered";
const LEFT_OUT: &str = "lines left out";

/// Makes each host an endpoint whose Pod has this name.
fn with_pods(service: &Service, pods: &[(&Host, &str)]) -> Service {
    let endpoint = |(host, name): &(&Host, &str)| host.endpoint(json!({"targetRef": {"kind": "Pod", "name": name}}));
    service.endpoints(&pods.iter().map(endpoint).collect::<Vec<_>>())
}

/// Waits until the log has caught up with all that has happened, by having one more endpoint fail.
fn flush_log(c: &Cluster, proxy: &Proxy) {
    let name = format!("flush-{}", rand::random::<u32>());
    let service = c.service(&name).to(&[&c.pod]).apply();
    proxy.settle();
    assert_eq!(c.node.outcome(service.tcp()), Outcome::Reset);
    proxy.await_log(&[&name, FAILING]);
}

#[test]
fn an_endpoint_gets_one_line_when_it_starts_failing_and_one_when_it_answers_again() {
    let c = Cluster::new();
    let _green = c.green.serve(9000);
    let web = with_pods(&c.service("web"), &[(&c.red, "web-0"), (&c.green, "web-1")]).target_port(9000).apply();
    let proxy = c.start();
    for target in web.cluster_ips() {
        assert_eq!(c.pod.tally(target, 10)["green"], 10);
    }
    let (v4, v6) = (format!("endpoint {}:9000 (pod web-0)", c.red.ip), format!("endpoint [{}]:9000", c.red.ip6));
    for words in [
        ["port tcp (TCP, IPv4)", &v4, "connection refused"],
        ["port tcp (TCP, IPv6)", &v6, "connection refused"],
        ["port udp (UDP, IPv4)", &v4, "port unreachable"],
        ["port udp (UDP, IPv6)", &v6, "port unreachable"],
    ] {
        proxy.await_log(&[&["WARN", "Service default/web", FAILING], &words[..]].concat());
    }

    let _red = c.red.serve(9000);
    for target in web.cluster_ips() {
        c.pod.await_backend(target, &c.red);
    }
    eventually("each has recovered", || proxy.logged(&["INFO", "(pod web-0)", RECOVERED]).len() == 4);
    assert_eq!([proxy.logged(&["web-0"]).len(), proxy.logged(&["web-1"]).len()], [8, 0]);
}

#[test]
fn a_silent_name_server_is_named_and_neither_silence_nor_removal_is_a_recovery() {
    let c = Cluster::new();
    let dns = with_pods(&c.service("dns"), &[(&c.red, "dns-0"), (&c.blue, "dns-1")]).apply();
    let syslog = c.service("syslog").spec(json!({"ports": [{"name": "udp", "protocol": "UDP", "port": 514}]}));
    let syslog = with_pods(&syslog, &[(&c.green, "syslog-0")]).target_port(9000).apply();
    let proxy = c.proxy().flag("--endpoint-metrics").start();
    let send = || c.pod.flow(Target::udp(syslog.ip, 514)).0.send(b"line").unwrap();
    c.blue.vanish();
    for _ in 0..2 {
        c.pod.ask(dns.udp());
    }
    send();
    proxy.await_log(&["(pod dns-1)", FAILING, "timeout"]);
    proxy.await_log(&["(pod syslog-0)", FAILING, "port unreachable"]);

    with_pods(&dns, &[(&c.red, "dns-0")]).apply();
    let _sink = c.green.serve_udp(9000, |_, _, _| ());
    // The first flow after the backoff begins a trial, and the first after that trial ends the ejection.
    let ejected = || proxy.metric("kube_splice_endpoint_ejected service=syslog");
    for flows in [2, 3] {
        eventually("its time is up", || ejected() == 0);
        send();
        proxy.await_metric("kube_splice_endpoint_connections_total service=syslog", flows);
    }
    assert_eq!(ejected(), 0);
    flush_log(&c, &proxy);
    assert_eq!(proxy.logged(&[RECOVERED]), [""; 0]);
}

#[test]
fn neither_a_flapping_endpoint_nor_hundreds_that_fail_flood_the_log() {
    let c = Cluster::new();
    let flapping = with_pods(&c.service("flapping"), &[(&c.red, "flapping-0")]).target_port(9000).apply();
    let many = (10_000..10_300).fold(c.service("many").ipv4_only(), |service, port| {
        service.slice(&port.to_string(), port, &[c.green.ready()])
    });
    many.apply();
    let proxy = c.start();
    for _ in 0..20 {
        assert_eq!(c.pod.outcome(flapping.tcp()), Outcome::Reset);
        let _server = c.red.serve(9000);
        c.pod.ask(flapping.tcp());
    }
    proxy.await_log(&["WARN", LEFT_OUT]);
    assert!((2..=4).contains(&proxy.logged(&["flapping-0"]).len()), "{}", proxy.log());

    for _ in 0..5 {
        assert_eq!(c.pod.outcome(many.tcp()), Outcome::Reset);
    }
    assert_eq!(proxy.metric("kube_splice_dial_errors_total service=many"), 5 * 64);
    eventually("the limit is reached", || proxy.logged(&[FAILING]).len() >= 20);
    proxy.settle();
    assert!(proxy.log().lines().count() < 50, "{}", proxy.log());
}

#[test]
fn a_log_that_nobody_reads_gets_no_line_until_it_is_read() {
    let c = Cluster::new();
    let dead = with_pods(&c.service("dead"), &[(&c.pod, "dead-0")]).apply();
    mkfifoat(CWD, "/run/stderr", Mode::RWXU).unwrap();
    let mut pipe = File::options().read(true).write(true).open("/run/stderr").unwrap();
    let proxy = c.proxy().through("sh", &["-c", r#"exec "$@" 2>/run/stderr"#, "sh"]).start();
    proxy.settle();
    pipe.write_all(&[b'\n'; 32 << 10]).unwrap();
    assert_eq!(c.node.outcome(dead.tcp()), Outcome::Reset);
    // The main loop counts file descriptors in the same round in which it writes the lines.
    let web = c.service("web").to(&[&c.red]).apply();
    proxy.settle();
    let mut held = Vec::new();
    for _ in 0..2 {
        let used = proxy.metric("kube_splice_files_used");
        held.extend((0..20).map(|_| c.node.open(web.tcp())));
        eventually("a round has passed", || proxy.metric("kube_splice_files_used") >= used + 30);
    }

    let mut read = || {
        let mut unread = vec![0; rustix::io::ioctl_fionread(&pipe).unwrap() as usize];
        pipe.read_exact(&mut unread).unwrap();
        String::from_utf8(unread).unwrap()
    };
    let mut log = read();
    assert!(!log.contains("dead-0"), "{}", log.trim());
    eventually("the failure is told late", || {
        log += &read();
        log.contains("(pod dead-0) started failing") && log.contains(LEFT_OUT)
    });
}

#[test]
fn endpoint_series_are_exact_and_go_with_the_endpoint() {
    let c = Cluster::new();
    let backend = c.red.acceptor(9000);
    let odd_name = "a\"}\n";
    let web = with_pods(&c.service("web"), &[(&c.red, "web-0"), (&c.green, odd_name)]).target_port(9000).apply();
    let plain = c.start();
    assert!(!plain.scrape().contains("kube_splice_endpoint_"));
    plain.stop();

    let proxy = c.proxy().flag("--endpoint-metrics").start();
    let of = |host: &Host, name: &str| format!("kube_splice_endpoint_{name} port=tcp endpoint={}:9000", host.ip);
    assert_eq!(proxy.series(&of(&c.green, "dial_errors_total")), [0.0]);
    assert!(proxy.scrape().contains(&format!(r#"endpoint="[{}]:9000",endpoint_pod="a\"}}\n"}} 0"#, c.green.ip6)));
    let pairs = [(); 2].map(|()| backend.pair(&c.pod, web.tcp()));
    pairs[0].0.send(b"hello");
    pairs[1].1.send(b"hi");
    for (selector, value) in [
        (of(&c.red, "connections_total endpoint_pod=web-0 service=web"), 2),
        (of(&c.red, "active_connections"), 2),
        (of(&c.red, "bytes_total"), 7),
        (of(&c.red, "dial_errors_total"), 0),
        (of(&c.red, "ejected"), 0),
        (of(&c.green, "dial_errors_total"), 1),
        ("kube_splice_omitted_endpoints".into(), 0),
    ] {
        proxy.await_metric(&selector, value);
    }
    eventually("an ejection shows", || {
        backend.pair(&c.pod, web.tcp());
        proxy.metric(&of(&c.green, "ejected")) == 1
    });
    proxy.await_log(&[r#"(pod a"}\n)"#, FAILING]);

    with_pods(&web, &[(&c.green, "web-2")]).apply();
    proxy.settle();
    assert!(!proxy.scrape().contains("web-0"), "its open connections must not keep the series");
    assert_eq!(proxy.series(&of(&c.green, "dial_errors_total endpoint_pod=web-2")), [0.0]);
}

#[test]
fn errors_are_counted_from_0_also_after_an_upgrade_and_a_restart() {
    let c = Cluster::new();
    let [dead, gone] = ["dead", "gone"].map(|name| c.service(name).to(&[&c.pod]).apply());
    let burst = |service: &Service| assert!((0..40).all(|_| c.node.outcome(service.tcp()) == Outcome::Reset));
    let of_node = "kube_splice_node_errors_total kind=refusal reason=dial_failed";
    let assert_counts = |proxy: &Proxy, expected: usize| {
        for (name, reason) in
            [("dial_errors", "refused"), ("refused_connections", "dial_failed"), ("closed_connections", "dial_failed")]
        {
            let selector = format!("kube_splice_{name}_total service=dead protocol=TCP reason={reason}");
            proxy.await_metric(&selector, expected);
            assert_eq!(proxy.series(&selector).len(), 1, "{selector}");
        }
        assert_eq!(proxy.series("kube_splice_dial_errors_total service=dead reason=timeout"), [0.0, 0.0]);
    };
    let old = c.start();
    assert_counts(&old, 0);
    assert_eq!(old.series("kubeproxy_proxy_healthz_total code=503"), [0.0]);
    assert_eq!(old.series(of_node), [0.0]);
    burst(&dead);
    burst(&gone);
    assert_counts(&old, 40);
    gone.delete();
    old.settle();
    assert_eq!(old.metric(of_node), 80, "a total that falls reads as a reset");

    let new = c.start();
    old.stop();
    assert_counts(&new, 40);
    assert_eq!(new.metric(of_node), 0);
    new.kill();
    assert_counts(&c.start(), 0);
}
