//! `connections`, and `top`'s clients and names.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;

use serde_json::{Value, json};

use super::{address_of, assert_fields, listed, output, report, service_of_pod, target_ref, visit};
use crate::harness::{Cluster, eventually};

/// A request to the control socket, as the live `top` makes them.
fn post(c: &Cluster, route: &str, body: Value) -> Value {
    let mut stream = UnixStream::connect(c.proxy().state_dir().join("control.sock")).unwrap();
    write!(stream, "POST {route} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.to_string().len()).unwrap();
    let answer = std::io::read_to_string(stream).unwrap();
    serde_json::from_str(answer.split_once("\r\n\r\n").unwrap().1).unwrap()
}

#[test]
fn connections_are_found_by_service_and_by_client() {
    let c = Cluster::new();
    let web = c.service("web").endpoints(&[c.red.endpoint(target_ref("web-0"))]).apply();
    let db = service_of_pod(&c, "db", &c.green, "db-0\u{1b}[2J");
    let _proxy = c.start();
    let (first, _) = c.pod.open(web.tcp());
    let _others = [c.pod.open(web.cluster_ips()[2]), c.red.open(db.tcp())];
    c.red.flow(db.udp()).ask();
    for (filters, count) in [
        ("", 4),
        ("--service web", 2),
        ("--service default/db", 2),
        ("--service other/db", 0),
        ("-n default", 4),
        ("-n other --service db", 0),
        (&format!("--client {}", c.pod.ip), 1),
        (&format!("--client {}", c.pod.ip6), 1),
        (&format!("--client {}", address_of(&first)), 1),
        (&format!("--client {}:1", c.pod.ip), 0),
        ("--client 10.244.1.0/24", 3),
        ("--client 10.244.1.0/24 --service web", 1),
        ("--client default/web-0", 2),
        ("--client other/web-0", 0),
    ] {
        assert_eq!(listed(&c, filters).len(), count, "{filters}");
    }
    let table = output(&c, "connections");
    let row = table.lines().find(|line| line.starts_with("default/db:udp")).unwrap();
    assert!(row.contains(" web-0 ") && row.contains("db-0\\u{1b}[2J") && table.lines().count() == 5, "{table}");
    assert!(output(&c, "connections --client nobody").contains("knows no address of this Pod"));
    for (arguments, remedy) in [
        (&["--client", "10.244.1.300"][..], "write an address"),
        (&["--service", "a/b", "-n", "c"], "leave one out"),
        (&["--limit", "0"], "1..=50000"),
    ] {
        let (status, text) = c.proxy().command(&[&["connections"], arguments].concat());
        assert!(status.code() == Some(2) && text.contains(remedy), "{text}");
    }
}

#[test]
fn a_list_of_several_slices_has_each_once_and_says_when_it_is_cut() {
    let c = Cluster::new();
    let web = c.service("web").ipv4_only().to(&[&c.red]).apply();
    let _proxy = c.proxy().flag("--workers=1").start();
    let mut expected = BTreeSet::new();
    let mut open = Vec::new();
    for _ in 0..600 {
        let (flow, (connection, _)) = (c.pod.flow(web.udp()), c.pod.open(web.tcp()));
        flow.ask();
        expected.extend(
            [json!(["UDP", flow.0.local_addr().unwrap()]), json!(["TCP", address_of(&connection)])]
                .map(|item| item.to_string()),
        );
        open.push(connection);
    }
    let whole = report(&c, "connections");
    assert_fields(&whole, json!({"total": 1200, "truncated": false}));
    let items = whole["connections"].as_array().unwrap().iter();
    assert_eq!(
        items.map(|item| json!([item["protocol"], item["client"]]).to_string()).collect::<BTreeSet<_>>(),
        expected
    );

    let cut = report(&c, "connections --limit 550");
    assert_fields(&cut, json!({"total": 1200, "truncated": true}));
    assert_eq!(cut["connections"].as_array().unwrap().iter().filter(|item| item["source"].is_string()).count(), 550);
    assert!(output(&c, "connections --limit 3").contains("cut at 3 of 1200"));
}

#[test]
fn top_has_clients_pod_names_and_a_filter() {
    let c = Cluster::new();
    let web = service_of_pod(&c, "web", &c.red, "front-0");
    let db = service_of_pod(&c, "db", &c.green, "store-0");
    let _proxy = c.start();
    let _open = [c.red.open(db.tcp()), c.red.open(db.tcp()), c.red.open(web.tcp()), c.pod.open(web.tcp())];
    let words = |arguments| -> Vec<String> {
        let table = output(&c, arguments);
        table.lines().skip(1).map(|line| line.split_whitespace().take(2).collect::<Vec<_>>().join(" ")).collect()
    };
    assert_eq!(
        words("top --filter store"),
        ["default/db 1", "10.244.1.3:8080/TCP store-0", "10.244.1.3:8080/UDP store-0"]
    );
    assert_eq!(
        words("top --by client"),
        ["10.244.1.2 default/front-0", "default/db 2", "default/web 1", "10.244.1.4 1", "default/web 1"]
    );
    assert_eq!(words("top --by client --filter /db"), ["10.244.1.2 default/front-0", "default/db 2"]);

    let json = report(&c, "top");
    assert_eq!(json["services"][0]["endpoints"][0]["pod"], "store-0");
    let name = |name| json!({"namespace": "default", "name": name});
    assert_fields(
        &json["clients"][0],
        json!({"address": c.red.ip, "pod": name("front-0"), "service": name("db"), "active": 2}),
    );
    let matching = post(&c, "/v1/traffic", json!({"matching": [[], "front"]}));
    assert_eq!([0, 1].map(|index| matching["services"][index]["endpoints"].as_array().unwrap().len()), [0, 2]);

    // The live view also counts the connections that come and go between two readings.
    let of_green = || {
        let report = post(&c, "/v1/clients", json!("openAndEnded"));
        let found = report["clients"].as_array().unwrap().iter().find(|client| client["address"] == json!(c.green.ip));
        found.map(|client| ["active", "connections"].map(|name| client[name].as_u64().unwrap()))
    };
    assert_eq!(of_green(), None);
    for _ in 0..3 {
        visit(&c.green, &web);
    }
    eventually("the three are counted", || of_green() == Some([0, 3]));
}

#[test]
fn a_proxy_of_an_older_release_is_named_as_the_cause_and_still_gives_top_its_services() {
    let c = Cluster::new();
    let listener = UnixListener::bind(c.proxy().state_dir().join("control.sock")).unwrap();
    // It ends after the five requests that the commands below make.
    let old_release = thread::spawn(move || {
        for mut stream in listener.incoming().take(5).map(Result::unwrap) {
            let mut request = [0; 1024];
            let length = stream.read(&mut request).unwrap();
            let is_known = request[..length].starts_with(b"POST /v1/traffic ");
            let answer =
                if is_known { "200 OK\r\n\r\n{\"node\":\"n\",\"services\":[]}" } else { "404 Not Found\r\n\r\n" };
            stream.write_all(format!("HTTP/1.0 {answer}").as_bytes()).unwrap();
        }
    });
    for arguments in [&["connections"][..], &["top", "--by", "client"]] {
        let (status, text) = c.proxy().command(arguments);
        assert!(status.code() == Some(2) && text.contains("older release"), "{text}");
    }
    assert_eq!(report(&c, "top"), json!({"node": "n", "networkPolicy": "off", "services": []}));
    old_release.join().unwrap();
}
