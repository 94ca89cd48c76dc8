//! Credential plugins: how often they run, and what a slow one holds up.

use std::fs;
use std::time::{Duration, Instant};

use serde_json::json;

use super::mock::Verb::{List, Watch};
use super::mock::{Mock, Reply};
use crate::harness::{Cluster, Launch, eventually, program, throughout};

/// This script gives the token `run-N` on its Nth run. `$more` holds further fields of the status.
const ANSWER: &str = r#"echo "{\"status\": {\"token\": \"run-$run\"$more}}""#;

/// A proxy whose plugin runs this shell script, with the number of the run in `$run`.
fn proxy_with_plugin(c: &Cluster, mock: &Mock, script: &str) -> Launch {
    let script = format!("run=0; read run </run/plugin-runs; run=$((run + 1)); echo $run >/run/plugin-runs\n{script}");
    fs::write("/run/plugin", script).unwrap();
    fs::write("/run/plugin-runs", "0\n").unwrap();
    let path = json!({"name": "PATH", "value": program("sleep").parent().unwrap()});
    let version = "client.authentication.k8s.io/v1";
    let exec = json!({"apiVersion": version, "command": "/bin/sh", "args": ["/run/plugin"], "env": [path]});
    mock.proxy_with(c, "insecure-skip-tls-verify: true", &format!("exec: {exec}"))
}

fn runs() -> usize {
    let mut count = None;
    // The file is empty for a moment while the plugin writes it.
    eventually("the count can be read", || {
        count = fs::read_to_string("/run/plugin-runs").unwrap().trim().parse().ok();
        count.is_some()
    });
    count.unwrap()
}

#[test]
fn one_run_serves_all_kinds_through_every_failure_but_a_401() {
    let c = Cluster::new();
    let mock = Mock::new(&c, |request| match request.key() {
        ("services", List, 0) => Reply::failure(429).header("Retry-After: 1"),
        ("endpointslices", List, 0) => Reply::failure(403),
        ("nodes", Watch, 0) => Reply::failure(500),
        ("services", Watch, 0) => Reply::new(200, "").header("not a header"),
        _ => request.usual_reply(),
    });
    let _proxy = proxy_with_plugin(&c, &mock, ANSWER).start();
    mock.await_requests("nodes", Watch, 2);
    mock.await_requests("services", Watch, 2);
    assert_eq!(runs(), 1);
    assert!(mock.requests().iter().all(|request| request.header("authorization") == Some("Bearer run-1")));
}

#[test]
fn a_rejected_token_is_replaced_once_for_all_kinds() {
    let c = Cluster::new();
    let mock = Mock::new(&c, |request| match (request.verb, request.header("authorization")) {
        (Watch, Some("Bearer run-1")) => Reply::failure(401),
        _ => request.usual_reply(),
    });
    let _proxy = proxy_with_plugin(&c, &mock, ANSWER).start();
    eventually("each kind is watched with the second token", || {
        let mut requests = mock.requests();
        requests.retain(|request| request.verb == Watch && request.header("authorization") == Some("Bearer run-2"));
        requests.len() == 3
    });
    assert_eq!(runs(), 2);
}

#[test]
fn an_expired_token_is_replaced_before_it_is_refused() {
    let c = Cluster::new();
    let mock = Mock::new(&c, |request| match request.key() {
        ("services", Watch, 0) => Reply::failure(429).header("Retry-After: 4"),
        _ => request.usual_reply(),
    });
    let expiry = r#"[ $run = 1 ] && more=", \"expirationTimestamp\": \"$(date -u -d '3 seconds' +%FT%TZ)\"""#;
    let _proxy = proxy_with_plugin(&c, &mock, &format!("{expiry}\n{ANSWER}")).start();
    assert_eq!(mock.await_requests("services", Watch, 2)[1].header("authorization"), Some("Bearer run-2"));
}

#[test]
fn a_failing_plugin_is_quoted_and_retried_with_one_backoff() {
    let c = Cluster::new();
    let mock = Mock::new(&c, |request| request.usual_reply());
    let script = format!("[ $run -le 2 ] && echo 'no login yet' >&2 && exit 3\n{ANSWER}");
    let started = Instant::now();
    let proxy = proxy_with_plugin(&c, &mock, &script).start();
    assert!(started.elapsed() >= Duration::from_millis(800 + 1600));
    assert_eq!(runs(), 3);
    proxy.await_log(&["credential plugin", "exit status: 3", "no login yet"]);
}

#[test]
fn a_hanging_plugin_delays_no_health_check_and_no_exit() {
    let c = Cluster::new();
    let mock = Mock::new(&c, |request| match request.verb {
        List => request.usual_reply(),
        Watch => Reply::failure(401),
    });
    // The plugin hangs for as long as the proxy lives: first at the start, and then at a renewal.
    for hanging_run in [1, 2] {
        let hang = format!("[ $run = {hanging_run} ] && while kill -0 $PPID; do sleep 0.1; done");
        let proxy = proxy_with_plugin(&c, &mock, &format!("{hang}\n{ANSWER}")).spawn();
        eventually("the plugin hangs", || runs() == hanging_run);
        eventually("the proxy listens", || c.node.try_get(c.node.ip, 10256, "/livez").is_ok());
        throughout(Duration::from_secs(1), || {
            assert_eq!(["/livez", "/healthz"].map(|path| proxy.health(path)), [200; 2])
        });
        assert_eq!(runs(), hanging_run);
        proxy.stop();
    }
}

#[test]
fn doctor_names_a_hanging_plugin_and_kills_its_children() {
    let c = Cluster::new();
    let mock = Mock::new(&c, |request| request.usual_reply());
    let script = format!("if [ $run = 2 ]; then sleep 60 & echo $! >/run/child; wait; fi\n{ANSWER}");
    let launch = proxy_with_plugin(&c, &mock, &script);
    let proxy = launch.start();
    let (status, report) = std::thread::scope(|scope| {
        let doctor = scope.spawn(|| launch.command(&["doctor"]));
        eventually("the plugin hangs", || runs() == 2);
        assert_eq!(proxy.health("/livez"), 200);
        assert!(!doctor.is_finished(), "the health check waited for the plugin");
        doctor.join().unwrap()
    });
    assert_eq!(status.code(), Some(1));
    assert!(report.contains("credential plugin") && report.contains("finish"), "{report}");
    let stat = format!("/proc/{}/stat", fs::read_to_string("/run/child").unwrap().trim());
    eventually("the plugin's child is dead", || fs::read_to_string(&stat).map_or(true, |stat| stat.contains(") Z ")));
}

#[test]
fn the_command_of_a_gcp_auth_provider_gives_the_token() {
    let c = Cluster::new();
    let mock = Mock::new(&c, |request| request.usual_reply());
    let output = json!({"credential": {"access_token": "from-json", "token_expiry": "2999-01-01T00:00:00Z"}});
    fs::write("/run/gcloud.json", output.to_string()).unwrap();
    fs::write("/run/print-token", "#!/bin/sh\necho alone").unwrap();
    c.node.sh("chmod +x /run/print-token");
    let gcloud = "cmd-path: /bin/cat, cmd-args: /run/gcloud.json, \
                  token-key: '{.credential.access_token}', expiry-key: '{.credential.token_expiry}'";
    for (config, sent) in [
        ("cmd-path: /run/print-token".to_owned(), "alone"),
        ("cmd-path: /bin/echo, cmd-args: -n bare".to_owned(), "bare"),
        (gcloud.to_owned(), "from-json"),
        (format!("{gcloud}, access-token: stored, expiry: '2001-01-01T00:00:00Z'"), "from-json"),
        (format!("{gcloud}, access-token: stored, expiry: '2999-01-01T00:00:00Z'"), "stored"),
    ] {
        let user = format!("auth-provider: {{name: gcp, config: {{{config}}}}}");
        mock.proxy_with(&c, "insecure-skip-tls-verify: true", &user).start().kill();
        let lists = mock.await_requests("services", List, 1);
        assert_eq!(lists.last().unwrap().header("authorization"), Some(&*format!("Bearer {sent}")), "{config}");
    }
}

#[test]
fn a_plugin_may_leave_an_agent_running() {
    let c = Cluster::new();
    let mock = Mock::new(&c, |request| request.usual_reply());
    let _proxy = proxy_with_plugin(&c, &mock, &format!("sleep 100 >/dev/null &\n{ANSWER}")).start();
    assert_eq!(mock.await_requests("services", List, 1)[0].header("authorization"), Some("Bearer run-1"));
    assert_eq!(runs(), 1);
}
