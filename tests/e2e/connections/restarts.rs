//! The log through an upgrade, a crash and a stop.

use std::time::Instant;

use serde_json::json;

use super::{LOG, address_of, assert_fields, await_line, lines_in, logging, service_of_pod, visit};
use crate::harness::Cluster;
use crate::keeper::await_all_kept;

#[test]
fn a_connection_is_logged_once_with_all_its_bytes_whoever_has_carried_it() {
    let c = Cluster::new();
    let web = service_of_pod(&c, "web", &c.red, "web-0");
    service_of_pod(&c, "jobs", &c.pod, "job-0");
    let (_keeper, launch) = (c.proxy().keeper(&[]), logging(c.proxy()));
    let first = launch.start();
    let (connection, answer) = c.pod.open(web.tcp());
    let began = Instant::now();
    connection.assert_echoes(1000);

    let second = launch.start();
    first.stop();
    connection.assert_echoes(200_000);
    await_all_kept(&second);
    second.kill();
    let third = launch.start();
    connection.assert_echoes(30);
    third.stop();
    let _fourth = launch.start();
    connection.assert_echoes(4);
    assert_eq!(lines_in(LOG).len(), 0);

    let (address, lasted) = (address_of(&connection), began.elapsed());
    drop(connection);
    let greeting = format!("red {}\n", answer.client).len();
    let line = await_line(address);
    assert_fields(&line, json!({"bytes_to_backend": 201_034, "bytes_to_client": 201_034 + greeting, "end": "closed"}));
    assert_fields(&line, json!({"client_pod": "job-0", "endpoint_pod": "web-0", "dialled": web.tcp().address}));
    // A handover sends an age, which stands still while the message is under way.
    assert!(line["duration_ms"].as_u64().unwrap() > lasted.as_millis() as u64 / 2, "{line} after {lasted:?}");
}

#[test]
fn a_path_that_cannot_be_opened_leaves_the_old_proxy_serving_and_a_stop_loses_no_line() {
    let c = Cluster::new();
    let web = c.service("web").ipv4_only().to(&[&c.red]).apply();
    let old = logging(c.proxy()).flag("--shutdown-timeout=0s").start();
    let open: Vec<_> = (0..300).map(|_| c.pod.open(web.tcp()).0).collect();
    for (path, cause) in [("/run/missing/log", "No such file"), ("/run", "Is a directory")] {
        let new = c.proxy().flag(&format!("--connection-log={path}")).spawn();
        assert_eq!(new.wait().code(), Some(1));
        assert_eq!(new.logged(&["cannot open the connection log", path, cause]).len(), 1, "{}", new.log());
    }
    open[0].assert_echoes(10);
    assert_eq!(await_line(visit(&c.pod, &web))["end"], "closed");

    old.stop();
    assert_eq!(lines_in(LOG).iter().filter(|line| line["end"] == "shutdown").count(), open.len());
}
