//! What large manifests and clients that don't read cost in memory.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;

use serde_json::json;

use crate::harness::{Cluster, Proxy, Target, eventually, ip};

const MIB: usize = 1 << 20;
const METRICS_PORT: u16 = 10249;

/// A figure of `/proc/PID/status`, in bytes.
fn memory(proxy: &Proxy, field: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", proxy.id())).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}

/// From now on, the proxy dies if it allocates more than `bytes` beyond what it has.
fn cap_growth(c: &Cluster, proxy: &Proxy, bytes: usize) {
    c.node.sh(&format!("prlimit --pid {} --data={}", proxy.id(), memory(proxy, "VmData") + bytes));
}

/// Repeats `item` to fill about `bytes`, with its number in the place of `#`.
fn filled(item: &str, bytes: usize) -> String {
    let mut text = String::new();
    while text.len() < bytes {
        text += &item.replace('#', &text.len().to_string());
    }
    text
}

#[test]
fn what_is_ignored_takes_less_than_ten_times_its_size() {
    const SIZE: usize = MIB / 2;
    let c = Cluster::new();
    let proxy = c.start();
    proxy.settle();
    cap_growth(&c, &proxy, 10 * SIZE);
    let service = "kind: Service\nspec: {clusterIP: 10.96.9.9, ports: [{port: 80}]}\nmetadata:\n  name: big\n";
    let shapes = [
        format!("a: &all [{}]\nkind: Secret", filled("{a: 1},", SIZE)),
        format!("kind: Secret\n<<:\n{}", filled("  k#: [1]\n", SIZE)),
        format!(r#"{{"items": [{{"kind": "Secret", "a": [{}1]}}], "kind": "List"}}"#, filled(r#"{"a":1},"#, SIZE)),
        filled("--- {kind: Event, a: #}\n", SIZE),
        format!(
            "{service}  annotations: {{{}}}\nstatus: {{a: [{}]}}",
            filled("k#,", SIZE / 2),
            filled("{a},", SIZE / 2)
        ),
    ];
    for (number, shape) in shapes.iter().enumerate() {
        // This warning shows that the file was read to its end.
        let marker = format!("\n--- {{kind: Service, metadata: {{name: end-{number}}}}}");
        c.write_manifest("big.yaml", &format!("{shape}{marker}"));
        proxy.await_log(&[&format!("default/end-{number}")]);
    }
}

#[test]
fn a_manifest_beyond_the_budget_is_refused_under_a_memory_cap_and_the_rest_serves() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.red]).apply();
    let proxy = c.start();
    proxy.settle();
    cap_growth(&c, &proxy, 30 * MIB);
    let ports = format!(
        r#"{{"kind": "Service", "metadata": {{"name": "a"}}, "spec": {{"ports": [{}{{}}]}}}}"#,
        "{},".repeat(300_000)
    );
    let doubling = String::from_iter((1..15).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)));
    let aliases = format!("---\nkind: Secret\na0: &a0 {{a: 1}}\n{doubling}").repeat(100);
    let endpoints = r#"{"addresses": ["10.0.0.1"]},"#.repeat(1000);
    let slice = "- {<<: *slice, metadata: {name: s#, labels: {kubernetes.io/service-name: a}}}\n";
    let slices = format!(
        "a: &slice {{kind: EndpointSlice, addressType: IPv4, endpoints: [{endpoints}]}}\nkind: List\nitems:\n{}",
        filled(slice, 30_000)
    );
    for (name, text, cause) in [
        ("ports.yaml", ports, "24 MiB of memory"),
        ("aliases.yaml", aliases, "the aliases of all manifests"),
        ("a-slices.yaml", slices, "24 MiB of memory"),
    ] {
        c.write_manifest(name, &text);
        proxy.await_log(&[name, cause, "the Services stay as they were"]);
        c.pod.assert_reaches(web.ipv4(), &[&c.red]);
        c.write_manifest(name, "# Nothing.");
    }
    web.to(&[&c.blue]).apply();
    c.pod.await_backend(web.tcp(), &c.blue);
}

/// Starts a proxy whose metrics take about 2 MiB. Long names get there with few listeners.
fn start_with_many_ports(c: &Cluster) -> Proxy {
    let ports = Vec::from_iter((1..=1100).map(|port| json!({"name": format!("{port:063}"), "port": port})));
    let metadata = json!({"name": "s".repeat(63), "namespace": "n".repeat(63)});
    let spec = json!({"clusterIP": "10.96.9.9", "ports": ports});
    c.write_manifest("many.json", &json!({"kind": "Service", "metadata": metadata, "spec": spec}).to_string());
    c.start()
}

/// Sends a request, and reads no more than the start of its answer.
fn ask_and_stall<S: Read + Write>(mut stream: S, request: &str) -> S {
    stream.write_all(request.as_bytes()).unwrap();
    stream.read_exact(&mut [0; 1]).unwrap();
    stream
}

#[test]
fn unread_scrapes_hold_two_answers_and_a_good_scraper_gets_through() {
    let c = Cluster::new();
    let proxy = start_with_many_ports(&c);
    let size = proxy.scrape().len();
    assert!(size > 3 * MIB / 2, "{size}");
    let before = memory(&proxy, "RssAnon");
    let mut stalled: Vec<TcpStream> = Vec::new();
    // Clients that ask together share an answer, so these come in waves.
    for _ in 0..4 {
        for _ in 0..10 {
            stalled.push(c.node.connect(Target::tcp(ip("127.0.0.1"), METRICS_PORT)).0);
            stalled.last().unwrap().write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        }
        assert!(proxy.scrape().len().abs_diff(size) < 1000);
        assert_eq!(proxy.health("/healthz"), 200);
    }
    eventually("two answers are held", || memory(&proxy, "RssAnon") < before + 2 * size + MIB);
    // This includes the sockets that the proxy has closed, and the kernel still sends from.
    let sockets = c.node.sh(&format!("ss -Htn 'sport = :{METRICS_PORT}'"));
    let queued = sockets.lines().map(|line| line.split_whitespace().nth(2).unwrap().parse::<usize>().unwrap());
    let queued = Vec::from_iter(queued.filter(|bytes| *bytes > 0));
    assert!((1..=24).contains(&queued.len()) && queued.iter().all(|bytes| *bytes <= 320 << 10), "{sockets}");
}

#[test]
fn unread_reports_of_the_control_socket_are_cut_off_and_top_still_works() {
    let c = Cluster::new();
    // The report has an entry for each port of each endpoint, which makes it about 1.5 MiB.
    let ports = Vec::from_iter((1..=100).map(|port| json!({"name": format!("p{port}"), "port": port})));
    let endpoints = Vec::from_iter((1..=100).map(|host| json!({"addresses": [format!("10.244.9.{host}")]})));
    let metadata = json!({"name": "many", "labels": {"kubernetes.io/service-name": "many"}});
    let objects = json!([
        {"kind": "Service", "metadata": metadata, "spec": {"clusterIP": "10.96.9.9", "ports": ports}},
        {"kind": "EndpointSlice", "metadata": metadata, "addressType": "IPv4", "ports": ports, "endpoints": endpoints},
    ]);
    c.write_manifest("many.json", &objects.to_string());
    let proxy = c.start();
    let socket = c.proxy().state_dir().join("control.sock");
    let request = "POST /v1/traffic HTTP/1.0\r\nContent-Length: 5\r\n\r\n\"all\"";
    let mut stalled = Vec::from_iter((0..3).map(|_| ask_and_stall(UnixStream::connect(&socket).unwrap(), request)));
    let (status, report) = c.proxy().command(&["top", "--output=json"]);
    assert!(status.success() && report.contains("10.244.9.100:100"), "{status}");
    let [first, last] = [0, 2].map(|index| stalled[index].read_to_end(&mut Vec::new()).unwrap());
    assert!(first < MIB / 2 && last > MIB, "the first got {first} bytes, and the last {last}");
    assert_eq!(proxy.health("/healthz"), 200);
}
