//! Health checks answer at once and tell the truth, whatever else the process is doing.

use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::Path;
use std::thread;
use std::time::Duration;

use rustix::process::Uid;

use crate::harness::{Cluster, Launch, Mode, eventually, ip, throughout};

/// Shell code that waits for [`release`], and makes `/run/held` when it begins to.
const HOLD: &str = ": >/run/held; until [ -e /run/released ]; do /bin/sleep 0.05; done";

#[track_caller]
fn await_held() {
    eventually("the program is held", || Path::new("/run/held").exists());
}

fn release() {
    fs::write("/run/released", "").unwrap();
}

/// The proxy's first call of iptables waits for [`release`].
fn with_held_iptables(c: &Cluster) -> Launch {
    c.proxy().programs(c.mode.programs().wrap("restore", HOLD))
}

/// Returns the HTTP status, or `None` while nothing listens.
fn status(c: &Cluster, port: u16, path: &str) -> Option<u16> {
    c.node.try_get(c.node.ip, port, path).ok().map(|response| response.status)
}

/// The ready file is a FIFO, so the main thread blocks on it until the test reads it.
#[test]
fn a_stuck_main_loop_delays_no_check_and_fails_them_all_in_the_end() {
    let c = Cluster::using(Mode::IptablesLegacy);
    let web = c.service("web").load_balancer(&[]).external_local().to(&[&c.red]).apply();
    let _proxy = with_held_iptables(&c)
        .flag("--iptables-sync-period=1s")
        .through("sh", &["-c", r#"exec "$0" "$@" --ready-file=/run/fifo"#])
        .spawn();
    await_held();
    c.node.sh("mkfifo /run/fifo");
    release();
    let checks = || {
        [(10256, "/healthz"), (10256, "/livez"), (web.health_port(), "/")].map(|(port, path)| status(&c, port, path))
    };
    eventually("the checks pass", || checks() == [Some(200); 3]);
    eventually("the checks fail", || checks() == [Some(503); 3]);
    assert_eq!(c.node.get(ip("127.0.0.1"), 10249, "/metrics").status, 200);
    fs::read("/run/fifo").unwrap();
    eventually("the checks pass again", || checks() == [Some(200); 3]);
}

#[test]
fn healthz_fails_while_nothing_is_served_and_not_when_the_api_server_leaves_later() {
    let c = Cluster::with_api();
    c.api_link().cut();
    let proxy = c.proxy().flag("--iptables-sync-period=1s").spawn();
    eventually("/healthz fails", || status(&c, 10256, "/healthz") == Some(503));
    assert_eq!(c.node.get(c.node.ip, 10256, "/healthz").json()["healthy"], false);
    assert_eq!(proxy.health("/livez"), 200);
    c.api_link().restore();
    proxy.await_ready();
    c.api_link().cut();
    throughout(Duration::from_secs(3), || assert_eq!(proxy.health("/healthz"), 200));
}

#[test]
fn a_health_check_node_port_fails_until_the_first_rules_are_in_force() {
    let c = Cluster::using(Mode::IptablesLegacy);
    let web = c.service("web").load_balancer(&[]).external_local().to(&[&c.red]).apply();
    let hold_the_services_rules = format!("if grep -qF {} $input; then {HOLD}; fi", web.ip);
    let proxy = c.proxy().programs(c.mode.programs().wrap("restore", &hold_the_services_rules)).spawn();
    await_held();
    assert_eq!(status(&c, web.health_port(), "/"), Some(503));
    release();
    proxy.await_ready();
    assert_eq!(status(&c, web.health_port(), "/"), Some(200));
}

#[test]
fn cleanup_changes_nothing_while_a_proxy_runs_whatever_its_state_directory() {
    let c = Cluster::new();
    let web = c.service("web").with_node_ports().external_local().to(&[&c.red]).apply();
    let proxy = c.start();
    let state = || (c.node.rules(), c.node.routing(), fs::read_dir(c.proxy().state_dir()).unwrap().count());
    let before = state();
    for arguments in [&["--cleanup"][..], &["--cleanup", "--state-dir=/run/elsewhere"]] {
        let (status, output) = c.proxy().command(arguments);
        assert!(!status.success() && output.contains("a kube-splice is running"), "{output}");
        assert_eq!(state(), before);
    }
    assert!(!Path::new("/run/elsewhere").exists());
    assert_eq!(proxy.metric("kube_splice_rule_repairs_total"), 0);
    c.pod.assert_reaches(web.ipv4(), &[&c.red]);
    let (status, output) = c.proxy_on(&c.peer).command(&["--cleanup"]);
    assert!(status.success(), "another node's proxy blocks the cleanup: {output}");

    proxy.stop();
    assert!(c.proxy().command(&["--cleanup"]).0.success());
    assert!(!c.node.rules().contains("kube-splice"));
}

/// All that an earlier release shows of itself is the lock.
#[test]
fn cleanup_changes_nothing_while_the_state_directory_is_locked() {
    let c = Cluster::new();
    c.start().stop();
    let before = c.node.rules();
    let lock = fs::File::open(c.proxy().state_dir().join("lock")).unwrap();
    lock.lock().unwrap();
    let (status, output) = c.proxy().command(&["--cleanup"]);
    assert!(!status.success() && output.contains("holds the lock in /run/kube-splice"), "{output}");
    assert_eq!(c.node.rules(), before);
    drop(lock);
    assert!(c.proxy().command(&["--cleanup"]).0.success());
    assert_ne!(c.node.rules(), before);
}

#[test]
fn a_proxy_waits_for_a_cleanup_under_way() {
    let c = Cluster::using(Mode::IptablesLegacy);
    let web = c.service("web").to(&[&c.red]).apply();
    c.start().stop();
    let programs = c.mode.programs().wrap("restore", HOLD);
    let cleanup = c.proxy().programs(programs).flag("--cleanup").flag("--state-dir=/run/elsewhere").spawn();
    await_held();
    let proxy = c.proxy().spawn();
    proxy.await_log(&["waiting for", "--cleanup"]);
    throughout(Duration::from_millis(500), || assert!(!proxy.is_ready()));
    release();
    assert!(cleanup.wait().success());
    proxy.await_ready();
    c.pod.assert_reaches(web.ipv4(), &[&c.red]);
}

#[test]
fn another_user_can_pose_neither_as_a_cleanup_nor_as_a_proxy() {
    let c = Cluster::new();
    let listen_as_nobody = || {
        c.node.settle_in();
        rustix::thread::set_thread_uid(Uid::from_raw(65_534)).unwrap();
        ["kube-splice/cleanup/0", "kube-splice/proxy/0"]
            .map(|name| UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap())
    };
    let _squatters = thread::scope(|scope| scope.spawn(listen_as_nobody).join().unwrap());
    c.start().stop();
    let (status, output) = c.proxy().command(&["--cleanup"]);
    assert!(status.success(), "{output}");
}
