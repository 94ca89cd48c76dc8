//! These tests start the real binary as a user does. None of them gets as far as the kernel's rules.

#[path = "e2e/harness/journal.rs"]
mod journal;

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;

const BINARY: &str = env!("CARGO_BIN_EXE_kube-splice");
const HEAD: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";
const NOBODY: u32 = 65534;

/// Records in the journal that the test starts and, when dropped, that it ends.
struct JournalEntry;

impl JournalEntry {
    fn start() -> Self {
        journal::record(&format!("start {}", journal::test_name()));
        Self
    }
}

impl Drop for JournalEntry {
    fn drop(&mut self) {
        journal::record(&format!("end {}", journal::test_name()));
    }
}

struct Outcome {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}

fn command(directory: &Path, line: &str) -> Command {
    let mut command = Command::new(BINARY);
    command.args(line.split_whitespace()).current_dir(directory).env("TMPDIR", directory);
    command
}

fn run(directory: &TempDir, line: &str) -> Outcome {
    command(directory.path(), line).output().unwrap().into()
}

/// Makes a temporary directory with a `proxy.conf` that has these fields.
fn directory_with_config(fields: &str) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("proxy.conf"), format!("{HEAD}{fields}\n")).unwrap();
    directory
}

#[test]
fn prints_help_version_and_completions() {
    let _entry = JournalEntry::start();
    let directory = directory_with_config("");
    for (line, shown) in [
        ("--help", "--proxy-port-range"),
        ("demo --help", "--once"),
        ("--version", concat!("kube-splice ", env!("CARGO_PKG_VERSION"), "\n")),
        ("--version=raw", concat!("\"version\":\"", env!("CARGO_PKG_VERSION"))),
        ("completions bash", "--manifests"),
        ("completions zsh", "#compdef kube-splice"),
        ("completions fish", "complete -c kube-splice"),
    ] {
        let outcome = run(&directory, line);
        assert_eq!((outcome.code, outcome.stderr.as_str()), (Some(0), ""), "{line}");
        assert!(outcome.stdout.contains(shown), "{line}: {}", outcome.stdout);
    }
}

#[test]
fn bash_completes_subcommands_and_their_flags() {
    let _entry = JournalEntry::start();
    for (words, offered) in [("expl", "explain"), ("demo --on", "--once"), ("top --output j", "json")] {
        let script = r#"source <("$0" completions bash)
            COMP_WORDS=(kube-splice "$@") COMP_CWORD=$#
            _kube__splice kube-splice "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
            echo "${COMPREPLY[@]}""#;
        let outcome: Outcome =
            Command::new("bash").args(["-c", script, BINARY]).args(words.split(' ')).output().unwrap().into();
        assert_eq!(outcome.stdout.trim(), offered, "{words}: {}", outcome.stderr);
    }
}

#[test]
fn a_bad_flag_or_field_is_fatal_and_named() {
    let _entry = JournalEntry::start();
    let directory = directory_with_config("conntrack:\n  min: many");
    for (line, code, named) in [
        ("--no-such-flag", 2, "--no-such-flag"),
        ("--udp-timeout=5", 2, "--udp-timeout"),
        ("--cluster-cidr=pods", 1, "--cluster-cidr: invalid value \"pods\""),
        ("--config=proxy.conf", 1, "proxy.conf: conntrack.min: invalid value \"many\""),
        ("--config=missing.conf", 1, "cannot read missing.conf"),
        ("--write-config-to=missing/out", 1, "cannot write missing/out"),
    ] {
        // Should a check go missing, the first flag still keeps a proxy from starting on this machine.
        let outcome = run(&directory, &format!("--write-config-to=out {line}"));
        assert_eq!((outcome.code, outcome.stdout.as_str()), (Some(code), ""), "{line}");
        assert!(outcome.stderr.contains(named), "{line}: {}", outcome.stderr);
    }
}

#[test]
fn a_config_that_would_take_much_memory_is_refused_in_one_short_line() {
    let _entry = JournalEntry::start();
    let doubling = String::from_iter((1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)));
    for (fields, said) in [
        (format!("a: [{}]", "{a},".repeat(200_000)), "too large or too complex"),
        (format!("a0: &a0 {{a: 1}}\n{doubling}"), "too large or too complex"),
        (format!("a: &a {}\nb: [{}]", "a".repeat(500_000), "*a,".repeat(100)), "too large or too complex"),
        (format!("clusterCIDR: \"{}\"", r"\e\x9b".repeat(10_000)), "clusterCIDR: invalid value"),
    ] {
        let directory = directory_with_config(&fields);
        let mut capped = Command::new("prlimit");
        capped.args(["--data=16000000", BINARY, "--config=proxy.conf", "--write-config-to=out"]);
        let Outcome { code, stderr, .. } = capped.current_dir(&directory).output().unwrap().into();
        assert!(code == Some(1) && stderr.contains(said) && stderr.len() < 1100, "{code:?}: {stderr}");
        assert!(!stderr.trim_end().contains(char::is_control), "{stderr:?}");
    }
}

#[test]
fn writes_a_config_that_reads_back_the_same() {
    let _entry = JournalEntry::start();
    let directory = directory_with_config("");
    for line in ["--proxy-mode=userspace --udp-timeout=2s --write-config-to=a", "--config=a --write-config-to=b"] {
        let outcome = run(&directory, line);
        assert_eq!((outcome.code, outcome.stderr.as_str()), (Some(0), ""), "{line}");
    }
    let [first, second] = ["a", "b"].map(|name| fs::read_to_string(directory.path().join(name)).unwrap());
    assert!(first.contains("udpIdleTimeout: 2s"), "{first}");
    assert_eq!(first, second);
}

#[test]
fn beside_kube_proxy_the_written_config_has_what_is_in_effect() {
    let directory = directory_with_config("metricsBindAddress: 0.0.0.0:10249\nconntrack: {maxPerCore: 65536}");
    let first = run(&directory, "--beside-kube-proxy --config=proxy.conf --write-config-to=first.conf");
    assert_eq!((first.code, first.stderr.matches("conntrack.maxPerCore").count()), (Some(0), 1), "{}", first.stderr);
    let written = fs::read_to_string(directory.path().join("first.conf")).unwrap();
    for text in ["0.0.0.0:10276", "0.0.0.0:10279", "maxPerCore: 0", "primary"] {
        assert!(written.contains(text), "{text}: {written}");
    }
    let second = run(&directory, "--beside-kube-proxy --config=first.conf --write-config-to=/dev/stdout");
    assert_eq!((second.stdout, second.stderr), (written, String::new()));
}

#[test]
fn logs_plain_text_or_json() {
    let _entry = JournalEntry::start();
    let directory = directory_with_config("colour: blue\nlogging: {format: json}");
    let json = run(&directory, "--config=proxy.conf --write-config-to=out").stderr;
    let line: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert!(line["level"] == "WARN" && line["message"].as_str().unwrap().contains("\"colour\""), "{json}");
    let text = run(&directory, "--config=proxy.conf --write-config-to=out --logging-format=text").stderr;
    assert!(text.contains(" WARN proxy.conf: field \"colour\"") && !text.contains('\x1b'), "{text:?}");
}

#[test]
fn output_that_nobody_reads_is_no_crash() {
    let _entry = JournalEntry::start();
    let directory = directory_with_config("colour: blue");
    for (line, code) in
        [("--config=proxy.conf --write-config-to=out", 0), ("--config=missing", 1), ("completions zsh", 0)]
    {
        let (_, closed) = std::io::pipe().unwrap();
        let status =
            command(directory.path(), line).stdout(closed.try_clone().unwrap()).stderr(closed).status().unwrap();
        assert_eq!(status.code(), Some(code), "{line}");
    }
}

/// Each test that runs a demo holds this lock, so that it can't take a port that another demo has just found free.
static PORTS: Mutex<()> = Mutex::new(());

fn assert_toured(outcome: &Outcome) {
    let Outcome { code, stdout, stderr } = outcome;
    assert_eq!((*code, stdout.matches("\n   ok\n").count(), stderr.as_str()), (Some(0), 5, ""), "{stdout}");
}

#[test]
fn two_demos_run_at_once_beside_a_busy_port_and_leave_nothing() {
    let _entry = JournalEntry::start();
    let _ports = PORTS.lock();
    // If the bind fails, another program has the port, which serves the test as well.
    let _busy = TcpListener::bind("127.96.0.11:8080");
    let directory = tempfile::tempdir().unwrap();
    let outcomes = std::thread::scope(|scope| {
        [(); 2].map(|()| scope.spawn(|| run(&directory, "demo --once"))).map(|demo| demo.join().unwrap())
    });
    for outcome in &outcomes {
        assert_toured(outcome);
    }
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
}

#[test]
fn the_demo_needs_no_root_no_checkout_and_no_programs() {
    let _entry = JournalEntry::start();
    let _ports = PORTS.lock();
    let directory = tempfile::tempdir().unwrap();
    fs::set_permissions(&directory, fs::Permissions::from_mode(0o777)).unwrap();
    // The build directory may be closed to other users. `cp` makes the copy, because another test's child could inherit
    // a file descriptor that this process had open for writing, and running the copy would then fail with `ETXTBSY`.
    assert!(Command::new("cp").arg(BINARY).arg(directory.path()).status().unwrap().success());
    let copy = directory.path().join("kube-splice");
    fs::set_permissions(&copy, fs::Permissions::from_mode(0o755)).unwrap();
    let mut demo = Command::new(copy);
    demo.args(["demo", "--once"]).current_dir(&directory).env_clear().env("PATH", "").env("TMPDIR", directory.path());
    if geteuid().is_root() {
        demo.uid(NOBODY).gid(NOBODY);
    }
    assert_toured(&demo.output().unwrap().into());
}

/// Kills the child when it is dropped.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !holds() {
        assert!(Instant::now() < deadline, "timed out until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn the_demo_serves_and_follows_edits_until_ctrl_c() {
    let _entry = JournalEntry::start();
    let _ports = PORTS.lock();
    let directory = tempfile::tempdir().unwrap();
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut demo = command(directory.path(), "demo");
    let mut demo = Running(demo.stdout(Stdio::piped()).stderr(log.reopen().unwrap()).spawn().unwrap());
    let mut lines = BufReader::new(demo.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    let mut between = |start, end| lines.find_map(|line| Some(line.strip_prefix(start)?.split_once(end)?.0.to_owned()));
    let web = between("  curl http://", "/").unwrap();
    let manifests = between("Edits to ", " apply").unwrap();
    let ask = || {
        let mut stream = TcpStream::connect(&web).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).unwrap();
        answer.lines().last().unwrap().to_owned()
    };
    assert_ne!(ask(), ask());

    let only_b = fs::read_to_string(&manifests).unwrap().replace("244.0.1", "244.0.2").replace("244.0.3", "244.0.2");
    fs::write(&manifests, only_b).unwrap();
    wait_until("the edit applies", || [ask(), ask()] == ["pod-b", "pod-b"]);
    fs::write(&manifests, "kind: Service\n  spec: [").unwrap();
    let reports = || fs::read_to_string(&log).unwrap().matches("services.yaml:2: ").count();
    wait_until("the broken edit is reported", || reports() > 0);
    assert_eq!(ask(), "pod-b");

    kill_process(Pid::from_child(&demo.0), Signal::INT).unwrap();
    wait_until("the demo ends", || demo.0.try_wait().unwrap().is_some());
    assert_eq!((demo.0.wait().unwrap().code(), reports()), (Some(0), 1));
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
}
