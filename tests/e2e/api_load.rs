//! What the proxy asks of an API server, above all of one that is in trouble.

pub mod mock;
mod plugins;

use std::io::Write;
use std::time::Duration;

use flate2::Compression;
use flate2::write::GzEncoder;
use mock::Verb::{List, Watch};
use mock::{LIST_VERSION, Mock, Reply, Request, at_version, event, status};
use serde_json::{Value, json};

use crate::harness::{Cluster, Service};

/// The Service object and the IPv4 slice of a Service that leads to `red`.
struct Objects {
    service: Value,
    slice: Value,
}

fn web(c: &Cluster, name: &str) -> (Service, Objects) {
    let service = c.service(name).ipv4_only().to(&[&c.red]);
    let [object, slice] = service.objects().try_into().unwrap();
    (service, Objects { service: object, slice })
}

fn versions(requests: &[Request]) -> Vec<Option<&str>> {
    requests.iter().map(|request| request.parameter("resourceVersion")).collect()
}

#[track_caller]
fn assert_apart(requests: &[Request], index: usize, least_seconds: f64) {
    let gap = requests[index + 1].time - requests[index].time;
    assert!(gap >= Duration::from_secs_f64(least_seconds), "request {index} was repeated after {gap:?}");
}

#[test]
fn lists_come_from_the_cache_in_gzip_and_watches_last_minutes() {
    let c = Cluster::new();
    let (web, objects) = web(&c, "web");
    let [services, slices] = [objects.service, objects.slice].map(|item| {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(&Reply::list(&[item]).body).unwrap();
        encoder.finish().unwrap()
    });
    let mock = Mock::new(&c, move |request| match request.key() {
        ("services", List, _) => Reply::new(200, services.clone()).header("Content-Encoding: gzip"),
        ("endpointslices", List, _) => Reply::new(200, slices.clone()).header("Content-Encoding: gzip"),
        _ => request.usual_reply(),
    });
    let _proxy = mock.proxy(&c).start();
    c.pod.assert_reaches(web.ipv4(), &[&c.red]);

    let mut timeouts = Vec::new();
    for resource in ["services", "endpointslices", "nodes"] {
        let watch = &mock.await_requests(resource, Watch, 1)[0];
        assert_eq!(watch.parameter("resourceVersion"), Some(LIST_VERSION));
        assert_eq!(watch.parameter("allowWatchBookmarks"), Some("true"));
        timeouts.push(watch.parameter("timeoutSeconds").unwrap().parse::<u32>().unwrap());
        let lists = mock.await_requests(resource, List, 1);
        assert_eq!(versions(&lists), [Some("0")]);
        assert_eq!(lists[0].header("accept-encoding"), Some("gzip"));
    }
    assert!(timeouts.iter().all(|seconds| (300..600).contains(seconds)), "{timeouts:?}");
    assert!(timeouts.iter().any(|seconds| *seconds != timeouts[0]), "no jitter in {timeouts:?}");
}

#[test]
fn a_paged_list_goes_on_where_it_failed() {
    let c = Cluster::new();
    let (first, first_objects) = web(&c, "first");
    let (last, last_objects) = web(&c, "last");
    let mock = Mock::new(&c, move |request| match request.key() {
        ("services", List, 0) => Reply::page(std::slice::from_ref(&first_objects.service), "a&b"),
        ("services", List, 1) => Reply::failure(429).header("Retry-After: 2"),
        ("services", List, 2) => Reply::new(503, "<html>").header("Retry-After: 2"),
        ("services", List, 3) => Reply::new(200, "{").header("Content-Length: 100"),
        ("services", List, _) => Reply::list(std::slice::from_ref(&last_objects.service)),
        ("endpointslices", List, _) => Reply::list(&[first_objects.slice.clone(), last_objects.slice.clone()]),
        _ => request.usual_reply(),
    });
    let proxy = mock.proxy(&c).start();
    c.pod.assert_reaches([first.tcp(), last.tcp()], &[&c.red]);

    let lists = mock.await_requests("services", List, 5);
    let tokens: Vec<_> = lists.iter().map(|request| request.parameter("continue")).collect();
    assert_eq!(tokens, [None, Some("a&b"), Some("a&b"), Some("a&b"), Some("a&b")]);
    assert_eq!(versions(&lists[1..]), [None; 4], "the server refuses a version beside `continue`");
    assert_apart(&lists, 1, 2.0);
    assert_apart(&lists, 2, 2.0);
    assert_eq!(proxy.metric("rest_client_requests_total code=429"), 1);
    assert_eq!(proxy.metric("rest_client_requests_total code=503"), 1);
}

#[test]
fn a_watch_waits_as_long_as_it_is_told() {
    let c = Cluster::new();
    let mut shed = status(429);
    shed["details"] = json!({"retryAfterSeconds": 3});
    let mock = Mock::new(&c, move |request| match request.key() {
        ("services", Watch, 0) => Reply::failure(429).header("Retry-After: 3"),
        ("endpointslices", Watch, 0) => Reply::failure(500).header("Retry-After: 3"),
        ("nodes", Watch, 0) => Reply::lines(&[event("ERROR", shed.clone())]),
        _ => request.usual_reply(),
    });
    let _proxy = mock.proxy(&c).start();
    for resource in ["services", "endpointslices", "nodes"] {
        assert_apart(&mock.await_requests(resource, Watch, 2), 0, 3.0);
        assert_eq!(mock.await_requests(resource, List, 1).len(), 1);
    }
}

#[test]
fn a_failing_watch_is_logged_once_counted_and_resumed_without_a_list() {
    let c = Cluster::new();
    let (web, objects) = web(&c, "web");
    let mock = Mock::new(&c, move |request| match request.key() {
        ("services", Watch, 0 | 1) => Reply::lines(&[event("ERROR", status(500))]).held_open(),
        ("services", Watch, _) => Reply::lines(&[event("ADDED", at_version(objects.service.clone(), "6"))]).held_open(),
        ("endpointslices", List, _) => Reply::list(std::slice::from_ref(&objects.slice)),
        ("endpointslices", Watch, 0 | 1) => Reply::lines(&[]),
        ("nodes", Watch, 0 | 1) => Reply::new(200, "1\r\n\n\r\n").header("Transfer-Encoding: chunked"),
        _ => request.usual_reply(),
    });
    let proxy = mock.proxy(&c).start();
    c.pod.await_backend(web.tcp(), &c.red);
    for resource in ["services", "endpointslices", "nodes"] {
        let watches = mock.await_requests(resource, Watch, 3);
        assert_eq!(versions(&watches), [Some(LIST_VERSION); 3]);
        assert_apart(&watches, 0, 0.8);
        assert_apart(&watches, 1, 1.6);
        assert_eq!(mock.await_requests(resource, List, 1).len(), 1);
    }
    assert_eq!(proxy.logged(&["WARN", "cannot follow Services", "500: the mock says no"]).len(), 1);
    assert_eq!(proxy.logged(&["WARN", "cannot follow EndpointSlices", "as soon as it began"]).len(), 1);
    assert_eq!(proxy.logged(&["WARN", "cannot follow the Node", "broke off"]).len(), 1);
    assert_eq!(proxy.logged(&["following Services again"]).len(), 1);
    assert_eq!(proxy.metric("rest_client_requests_total code=500"), 2);
    assert_eq!(proxy.metric("rest_client_requests_total code=<error>"), 4);
}

#[test]
fn a_watch_that_keeps_ending_is_renewed_once_a_second_from_its_bookmark() {
    let c = Cluster::new();
    let bookmark = event("BOOKMARK", at_version(json!({"kind": "Service", "apiVersion": "v1"}), "9"));
    let mock = Mock::new(&c, move |request| match request.key() {
        ("services", Watch, _) => Reply::lines(std::slice::from_ref(&bookmark)),
        _ => request.usual_reply(),
    });
    let _proxy = mock.proxy(&c).start();
    let watches = mock.await_requests("services", Watch, 3);
    assert_eq!(versions(&watches[..3]), [Some(LIST_VERSION), Some("9"), Some("9")]);
    assert_apart(&watches, 1, 1.0);
}

#[test]
fn a_new_list_never_goes_back_in_time() {
    let c = Cluster::new();
    let (_, objects) = web(&c, "web");
    let mut too_large = status(504);
    too_large["details"] = json!({"causes": [{"reason": "ResourceVersionTooLarge"}], "retryAfterSeconds": 1});
    let mock = Mock::new(&c, move |request| match request.key() {
        ("services", Watch, 0) => {
            Reply::lines(&[event("ADDED", at_version(objects.service.clone(), "7")), event("ERROR", status(410))])
        }
        ("endpointslices", Watch, 0) => Reply::failure(410),
        // etcd has been restored from a backup.
        ("nodes", Watch, 0) | ("nodes", List, 1) => Reply::new(504, too_large.to_string()).header("Retry-After: 1"),
        _ => request.usual_reply(),
    });
    let _proxy = mock.proxy(&c).start();
    let lists = mock.await_requests("services", List, 2);
    assert_eq!(versions(&lists), [Some("0"), Some("7")]);
    assert_eq!(lists[1].parameter("resourceVersionMatch"), Some("NotOlderThan"));
    assert_eq!(lists[1].parameter("limit"), None);
    assert_eq!(versions(&mock.await_requests("endpointslices", List, 2)), [Some("0"), Some(LIST_VERSION)]);
    assert_eq!(versions(&mock.await_requests("nodes", List, 3)), [Some("0"), Some(LIST_VERSION), None]);
}

#[test]
fn one_bad_object_stops_no_other() {
    let c = Cluster::new();
    let (listed, listed_objects) = web(&c, "listed");
    let (added, added_objects) = web(&c, "added");
    let bad = |name| json!({"metadata": {"namespace": "default", "name": name}, "spec": {"ports": "all"}});
    let mock = Mock::new(&c, move |request| match request.key() {
        ("services", List, _) => Reply::list(&[bad("odd"), json!(7), listed_objects.service.clone()]),
        ("services", Watch, _) => Reply::lines(&[
            event("MODIFIED", at_version(bad("listed"), "6")),
            event("ADDED", at_version(added_objects.service.clone(), "7")),
        ])
        .held_open(),
        ("endpointslices", List, _) => Reply::list(&[listed_objects.slice.clone(), added_objects.slice.clone()]),
        _ => request.usual_reply(),
    });
    let proxy = mock.proxy(&c).start();
    c.pod.await_backend(added.tcp(), &c.red);
    c.pod.assert_reaches(listed.ipv4(), &[&c.red]);
    proxy.await_log(&["default/odd is skipped", "spec.ports"]);
    proxy.await_log(&["default/listed is skipped", "spec.ports"]);
    assert_eq!(mock.await_requests("services", List, 1).len(), 1);
}

#[test]
fn an_event_that_cannot_be_read_is_logged_and_made_up_for_by_a_list() {
    let c = Cluster::new();
    let mock = Mock::new(&c, |request| match request.key() {
        ("services", Watch, 0) => Reply::lines(&[r#"{"type":"ADDED","object":{"#.into()]).held_open(),
        ("endpointslices", Watch, 0) => Reply::new(200, vec![b'x'; 33 << 20]).held_open(),
        ("nodes", Watch, 0) => Reply::lines(&[event("RENAMED", json!({}))]).held_open(),
        _ => request.usual_reply(),
    });
    let proxy = mock.proxy(&c).start();
    for (resource, words) in [
        ("services", ["cannot follow Services", "EOF"]),
        ("endpointslices", ["cannot follow EndpointSlices", "32 MiB"]),
        ("nodes", ["cannot follow the Node", "no known form"]),
    ] {
        assert_eq!(versions(&mock.await_requests(resource, List, 2)), [Some("0"), Some(LIST_VERSION)]);
        proxy.await_log(&words);
    }
}

#[test]
fn a_node_that_may_not_be_read_holds_up_no_service() {
    let c = Cluster::new();
    let mock = Mock::new(&c, |request| match request.key() {
        ("nodes", ..) => Reply::failure(403),
        _ => request.usual_reply(),
    });
    let proxy = mock.proxy(&c).start();
    proxy.await_log(&["cannot follow the Node", "system:node-proxier"]);
    let waited = mock.await_requests("services", List, 1)[0].time - mock.await_requests("nodes", List, 1)[0].time;
    assert!(waited < Duration::from_secs(4), "Services waited {waited:?}");
}
