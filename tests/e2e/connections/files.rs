//! Where the lines go: files that are rotated or full, and pipes that nobody reads.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};

use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::mount::{MountFlags, mount};
use serde_json::json;

use super::{LOG, await_line, lines_in, lines_of, logging, service_of_pod, visit};
use crate::harness::{Cluster, Proxy, eventually};

const WRITTEN: &str = "kube_splice_connection_log_lines_total";
const BACKLOG: &str = "kube_splice_connection_log_dropped_lines_total reason=backlog";
const FAILED: &str = "kube_splice_connection_log_dropped_lines_total reason=write_failed";

#[track_caller]
fn await_accounted_for(proxy: &Proxy, lines: usize) {
    eventually("every line is written or dropped", || {
        [WRITTEN, BACKLOG, FAILED].map(|series| proxy.metric(series)).iter().sum::<usize>() == lines
    });
}

fn make_fifo() {
    mkfifoat(CWD, LOG, Mode::RUSR | Mode::WUSR).unwrap();
}

fn open_fifo() -> File {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(LOG).unwrap()
}

/// All that is in the pipe now.
fn drain(mut fifo: &File) -> String {
    let mut bytes = Vec::new();
    let _ = fifo.read_to_end(&mut bytes);
    String::from_utf8(bytes).unwrap()
}

#[test]
fn the_log_is_private_and_follows_every_kind_of_rotation() {
    let c = Cluster::new();
    let web = c.service("web").ipv4_only().to(&[&c.red]).apply();
    let proxy = logging(c.proxy()).start();
    let mode = || fs::metadata(LOG).unwrap().permissions().mode() & 0o777;
    await_line(visit(&c.pod, &web));
    for (rotation, expected_mode) in [
        ("mv $log $log.1", 0o600),
        ("rm $log", 0o600),
        ("mv $log $log.2; touch $log; chmod 640 $log", 0o640),
        ("cp $log $log.3; truncate -s 0 $log", 0o640),
    ] {
        c.node.sh(&format!("log={LOG}; {rotation}"));
        await_line(visit(&c.pod, &web));
        assert_eq!((lines_in(LOG).len(), mode()), (1, expected_mode), "after {rotation}");
    }
    assert_eq!([1, 2, 3].map(|number| lines_in(&format!("{LOG}.{number}")).len()), [1; 3]);
    proxy.await_metric(WRITTEN, 5);
    assert_eq!([BACKLOG, FAILED].map(|series| proxy.metric(series)), [0; 2]);
}

#[test]
fn a_full_disk_or_a_limit_on_file_size_costs_only_whole_lines() {
    let c = Cluster::new();
    let web = c.service("web").ipv4_only().to(&[&c.red]).apply();
    fs::create_dir("/run/small").unwrap();
    mount("tmpfs", "/run/small", "tmpfs", MountFlags::empty(), c"size=16k").unwrap();
    for (launch, path) in [(c.proxy(), "/run/small/log"), (c.proxy().through("prlimit", &["--fsize=16384"]), LOG)] {
        let proxy = launch.flag(&format!("--connection-log={path}")).start();
        c.pod.tally(web.tcp(), 100);
        await_accounted_for(&proxy, 100);
        let text = fs::read_to_string(path).unwrap();
        assert!(text.ends_with('\n') && proxy.metric(FAILED) > 0);
        assert_eq!(lines_of(&text).len(), proxy.metric(WRITTEN));
        proxy.await_log(&["WARN", "cannot write the connection log", path]);

        fs::write(path, "").unwrap();
        let client = visit(&c.pod, &web);
        eventually("the log goes on", || lines_in(path).iter().any(|line| line["client"] == json!(client)));
        proxy.stop();
    }
}

#[test]
fn a_fifo_that_nobody_reads_holds_up_neither_traffic_nor_an_upgrade_nor_the_exit() {
    let c = Cluster::new();
    // JSON doubles these names, so fewer lines fill the queue.
    let long_name = "\"".repeat(300);
    let web = service_of_pod(&c, "web", &c.red, &long_name);
    service_of_pod(&c, "jobs", &c.pod, &long_name);
    make_fifo();
    let old = logging(c.proxy()).start();
    visit(&c.pod, &web);
    old.await_metric(FAILED, 1);

    let fifo = open_fifo();
    eventually("lines are dropped", || {
        c.pod.tally(web.tcp(), 300);
        old.metric(BACKLOG) > 0
    });
    assert_eq!(old.health("/livez"), 200);
    let new = logging(c.proxy()).start();
    old.stop();
    let text = drain(&fifo);
    assert!(text.ends_with('\n') && lines_of(&text).len() > 10, "{text}");

    let client = visit(&c.pod, &web);
    new.await_metric(WRITTEN, 1);
    assert_eq!(lines_of(&drain(&fifo))[0]["client"], json!(client));
}

#[test]
fn standard_output_leaves_room_for_the_proxys_own_log_in_a_pipe_that_they_share() {
    let c = Cluster::new();
    let web = c.service("web").ipv4_only().to(&[&c.red]).apply();
    make_fifo();
    let fifo = open_fifo();
    let redirect = format!(r#"exec "$0" "$@" >{LOG} 2>&1"#);
    let proxy = c.proxy().through("sh", &["-c", &redirect]).flag("--connection-log=-").start();
    // These are more than the pipe holds.
    c.pod.tally(web.tcp(), 400);
    proxy.stop();
    let text = drain(&fifo);
    assert!(text.contains("stopped, with"), "{text}");
    let json: String = text.split_inclusive('\n').filter(|line| line.contains("bytes_to_client")).collect();
    assert!((10..400).contains(&lines_of(&json).len()), "{text}");
}
