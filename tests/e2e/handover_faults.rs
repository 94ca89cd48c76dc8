//! Successors that die, hang or may not take over. Both processes are real; the test stands between them on the
//! handover socket and decides which message is the last to get through.

use std::fs::{self, Permissions};
use std::io::{ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::UdpGroSegment;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::Uid;
use serde_json::{Value, json};

use crate::datagrams::{End, backend_socket, devices};
use crate::handover::Clients;
use crate::harness::{Cluster, Mode, Outcome, Proxy, TIMEOUT, eventually, noise};
use crate::keeper::await_all_kept;

/// The messages in order. The new process sends the first, and then they take turns.
const STEPS: [&str; 6] = ["hello", "listeners", "prepared", "traffic", "restored", "commit"];
const MAX_FDS_AT_ONCE: usize = 253;
const FAILED: &str = "kube_splice_handovers_total result=failed";

struct Frame {
    json: Value,
    fds: Vec<OwnedFd>,
}

impl Frame {
    fn read(mut stream: &UnixStream) -> Self {
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        let mut length = [0; 4];
        stream.read_exact(&mut length).expect("reading a handover message");
        let json: Value = serde_json::from_reader(stream.take(u32::from_be_bytes(length).into())).unwrap();
        let mut fds = Vec::new();
        while (fds.len() as u64) < json["files"].as_u64().unwrap() {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS_AT_ONCE))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let received = recvmsg(stream, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC);
            assert_eq!(received.unwrap().bytes, 1, "the file descriptors were cut off");
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(group) = message {
                    fds.extend(group);
                }
            }
        }
        Self { json, fds }
    }

    fn write(&self, mut stream: &UnixStream) {
        let text = self.json.to_string();
        stream.write_all(&[&(text.len() as u32).to_be_bytes(), text.as_bytes()].concat()).unwrap();
        for group in self.fds.chunks(MAX_FDS_AT_ONCE) {
            let group: Vec<_> = group.iter().map(AsFd::as_fd).collect();
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS_AT_ONCE))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            assert!(control.push(SendAncillaryMessage::ScmRights(&group)));
            sendmsg(stream, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL).unwrap();
        }
    }
}

fn socket_path(c: &Cluster) -> PathBuf {
    c.proxy().state_dir().join("handover.sock")
}

/// The test's connections to both processes.
struct Between {
    new: UnixStream,
    old: UnixStream,
}

impl Between {
    /// Starts a successor whose first call comes to the test. Any later one goes to the old process.
    fn start(c: &Cluster) -> (Self, Proxy) {
        let path = socket_path(c);
        let moved = path.with_extension("moved");
        fs::rename(&path, &moved).unwrap();
        let listener = UnixListener::bind(&path).unwrap();
        listener.set_nonblocking(true).unwrap();
        let successor = c.proxy().spawn();
        let mut call = None;
        eventually("the successor calls", || {
            call = listener.accept().ok();
            call.is_some()
        });
        fs::rename(moved, &path).unwrap();
        (Self { new: call.unwrap().0, old: UnixStream::connect(path).unwrap() }, successor)
    }

    /// Passes messages on until the one of this name, which it keeps.
    fn until(&self, last: &str) -> Frame {
        for (step, (from, to)) in STEPS.into_iter().zip([(&self.new, &self.old), (&self.old, &self.new)].repeat(3)) {
            let frame = Frame::read(from);
            let message = &frame.json["message"];
            assert!(message == step || message.get(step).is_some(), "expected {step}, got {message}");
            if step == last {
                return frame;
            }
            frame.write(to);
        }
        panic!("the protocol has no step {last}");
    }
}

fn serving() -> (Cluster, Proxy, Clients) {
    let c = Cluster::new();
    let services = Clients::publish(&c);
    let old = c.start();
    let clients = Clients::open(&c, services);
    (c, old, clients)
}

/// Checks that the old process has all that it had, still follows changes, and can hand over later.
#[track_caller]
fn assert_carries_on(c: &Cluster, old: &Proxy, clients: &Clients) {
    old.await_metric(FAILED, 1);
    clients.assert_unharmed(c);
    old.settle();
    let _next = c.start();
    old.stop();
    clients.assert_unharmed(c);
}

fn dies_before(step: &str) {
    let (c, old, clients) = serving();
    clients.busy_during(&c, || {
        let (between, new) = Between::start(&c);
        between.until(step);
        new.kill();
    });
    assert_carries_on(&c, &old, &clients);
}

/// The old process gives up waiting. When the new one wakes, it finds that and starts over.
fn hangs_before(step: &str) {
    let (c, old, clients) = serving();
    let new = clients.busy_during(&c, || {
        let (between, new) = Between::start(&c);
        between.until(step);
        new.freeze();
        old.await_metric(FAILED, 1);
        new
    });
    clients.assert_unharmed(&c);
    clients.busy_during(&c, || {
        new.thaw();
        new.await_ready();
        old.stop();
    });
    clients.assert_unharmed(&c);
}

macro_rules! at_each_step {
    ($test:ident: $($step:ident),+) => {
        mod $test {$(
            #[test]
            fn $step() {
                super::$test(stringify!($step));
            }
        )+}
    };
}

at_each_step!(dies_before: hello, listeners, prepared, traffic, restored);
at_each_step!(hangs_before: hello, listeners, prepared, traffic, restored);

/// The first release would read a packet of GRO as one datagram. The test hides that the successor knows better.
#[test]
fn a_successor_that_knows_no_gro_gets_empty_sockets_without_it() {
    let c = Cluster::new();
    let backend = backend_socket(&c.red);
    let (_, [target, _]) = devices(&c, &[&c.red]);
    let old = c.start();
    let [client, server] = End::pair(&c.pod, target, &backend);
    let data = noise(1, 400 * 1200);
    let exchange_bursts = |meanwhile: &dyn Fn()| {
        old.freeze();
        client.send(&data, 1200, true);
        server.send(&data, 1200, true);
        meanwhile();
        old.thaw();
        client.assert_receives(&data, 1200);
        server.assert_receives(&data, 1200);
    };
    let with_gro = || old.sockets().iter().filter(|socket| getsockopt(*socket, UdpGroSegment) == Ok(true)).count();
    exchange_bursts(&|| ());
    assert_eq!(with_gro(), 2);

    let (between, new) = Between::start(&c);
    let mut hello = Frame::read(&between.new);
    assert!(hello.json["message"]["hello"].as_object_mut().unwrap().remove("knowsGro").is_some());
    hello.write(&between.old);
    Frame::read(&between.old).write(&between.new);
    let prepared = Frame::read(&between.new);
    exchange_bursts(&|| prepared.write(&between.old));
    Frame::read(&between.old);
    assert_eq!(with_gro(), 0);

    new.kill();
    drop(between);
    old.await_metric(FAILED, 1);
    exchange_bursts(&|| ());
    assert_eq!(with_gro(), 2);
}

#[test]
fn a_successor_that_dies_right_after_its_last_message_costs_nothing() {
    let (c, old, clients) = serving();
    let (between, new) = Between::start(&c);
    let restored = between.until("restored");
    old.freeze();
    restored.write(&between.old);
    new.kill();
    drop(between);
    old.thaw();
    assert_carries_on(&c, &old, &clients);
}

#[test]
fn a_successor_that_dies_with_the_commit_unread_costs_nothing() {
    let (c, old, clients) = serving();
    clients.busy_during(&c, || {
        let (between, new) = Between::start(&c);
        between.until("restored").write(&between.old);
        eventually("the commit has come", || rustix::io::ioctl_fionread(&between.old).unwrap() > 0);
        new.kill();
    });
    assert_carries_on(&c, &old, &clients);
}

#[test]
fn a_successor_that_hangs_with_the_commit_unread_costs_only_a_pause() {
    let (c, old, clients) = serving();
    let (between, new) = Between::start(&c);
    let restored = between.until("restored");
    new.freeze();
    restored.write(&between.old);
    assert_carries_on(&c, &old, &clients);
}

/// The test holds what the successor would: the lock, the listeners, and with `traffic` the connections.
fn a_frozen_successor_keeps_nothing_from_a_later_proxy(mode: Mode, end_old: fn(&Proxy)) {
    let c = Cluster::using(mode);
    let web = c.service("web").with_node_ports().to(&[&c.red]).apply();
    let old = c.start();
    let (between, new) = Between::start(&c);
    between.until("prepared");
    new.freeze();
    end_old(&old);
    drop(between);

    let later = c.start();
    let assert_served = |proxy: &Proxy| {
        c.pod.assert_reaches([web.cluster_ips(), web.node_ports(&c.node.ips())].concat(), &[&c.red]);
        for _ in 0..8 {
            assert_eq!((proxy.health("/healthz"), proxy.metric(FAILED)), (200, 0));
        }
    };
    assert_served(&later);
    later.kill();
    let last = c.start();
    assert_served(&last);
    new.kill();
    assert_served(&last);
    eventually("no other program can join a listener", || {
        last.sockets().iter().all(|socket| !socket.reuse_port().unwrap())
    });
}

#[test]
fn a_frozen_successor_keeps_no_proxy_port_from_a_later_proxy() {
    a_frozen_successor_keeps_nothing_from_a_later_proxy(Mode::Nftables, Proxy::kill);
}

#[test]
fn a_frozen_successor_keeps_no_frontend_from_a_later_proxy() {
    a_frozen_successor_keeps_nothing_from_a_later_proxy(Mode::Direct, Proxy::kill);
}

#[test]
fn a_frozen_successor_holds_no_client_of_a_proxy_that_has_stopped() {
    let c = Cluster::new();
    let web = c.service("web").to(&[&c.red]).apply();
    let old = c.start();
    let (between, new) = Between::start(&c);
    between.until("prepared");
    new.freeze();
    drop(between);
    old.stop();
    assert_eq!(c.pod.outcome(web.tcp()), Outcome::Refused);
    let later = c.start();
    c.pod.assert_reaches(web.cluster_ips(), &[&c.red]);
    assert_eq!(later.health("/healthz"), 200);
}

/// The first release does not say that it knows the keeper.
#[test]
fn the_keeper_is_dismissed_only_when_a_successor_that_does_not_know_it_takes_over() {
    let (c, old, clients) = serving();
    let keeper = c.proxy().keeper(&[]);
    let at_rest = keeper.open_fds();
    await_all_kept(&old);
    let (between, new) = Between::start(&c);
    let mut hello = between.until("hello");
    hello.json["message"]["hello"].as_object_mut().unwrap().remove("knowsKeeper").unwrap();
    hello.write(&between.old);
    for (from, to) in [(&between.old, &between.new), (&between.new, &between.old), (&between.old, &between.new)] {
        Frame::read(from).write(to);
    }
    let restored = Frame::read(&between.new);
    new.freeze();
    assert!(keeper.open_fds() > at_rest + 100);
    restored.write(&between.old);
    let commit = Frame::read(&between.old);
    // The new process has its link to the keeper already.
    eventually("the keeper holds nothing", || keeper.open_fds() <= at_rest + 1);
    commit.write(&between.new);
    drop(between);
    new.thaw();
    new.await_ready();
    clients.assert_unharmed(&c);
}

#[test]
fn a_successor_that_is_slow_to_hear_the_commit_loses_nothing() {
    let (c, old, clients) = serving();
    let _new = clients.busy_during(&c, || {
        let (between, new) = Between::start(&c);
        let commit = between.until("commit");
        // This is longer than the old process would wait at any earlier step of the pause.
        thread::sleep(Duration::from_secs(4));
        commit.write(&between.new);
        drop(between);
        new.await_ready();
        old.stop();
        new
    });
    clients.assert_unharmed(&c);
}

#[test]
fn a_successor_of_another_version_is_refused_and_says_so() {
    let (c, old, clients) = serving();
    let (between, new) = Between::start(&c);
    let mut hello = between.until("hello");
    hello.json["message"]["hello"]["versions"] = json!([9999]);
    hello.write(&between.old);
    let refusal = Frame::read(&between.old);
    assert!(refusal.fds.is_empty());
    refusal.write(&between.new);
    assert!(!new.wait().success() && !new.is_ready());
    new.await_log(&["version", "9999"]);
    assert_carries_on(&c, &old, &clients);
}

#[test]
fn a_later_release_that_also_speaks_this_version_may_take_over() {
    let (c, _old, _clients) = serving();
    let (between, _new) = Between::start(&c);
    let mut hello = between.until("hello");
    hello.json["message"]["hello"]["versions"] = json!([1, 2]);
    hello.json["message"]["hello"]["addedLater"] = json!(true);
    hello.write(&between.old);
    assert_eq!(Frame::read(&between.old).json["message"]["listeners"]["version"], 1);
}

/// The first release sends no record of its connections and flows.
#[test]
fn a_predecessor_that_keeps_no_records_may_hand_over() {
    let (c, old, clients) = serving();
    let (between, new) = Between::start(&c);
    let mut frame = between.until("traffic");
    let traffic = &mut frame.json["message"]["traffic"];
    for port in traffic["ports"].as_array_mut().unwrap() {
        for connection in port["connections"].as_array_mut().unwrap() {
            connection["up"].as_object_mut().unwrap().remove("state").unwrap();
        }
    }
    for listener in traffic["flows"].as_array_mut().unwrap() {
        for flow in listener[1].as_array_mut().unwrap() {
            flow.as_object_mut().unwrap().remove("usage").unwrap();
        }
    }
    frame.write(&between.new);
    Frame::read(&between.new).write(&between.old);
    Frame::read(&between.old).write(&between.new);
    drop(frame);
    drop(between);
    new.await_ready();
    old.stop();
    clients.assert_unharmed(&c);
    assert_eq!(new.metric("kube_splice_handovers_total result=received"), 1);
}

#[test]
fn a_successor_with_too_few_file_descriptors_gives_up() {
    let (c, old, clients) = serving();
    let new = c.proxy().max_fds(200).spawn();
    assert!(!new.wait().success());
    new.await_log(&["limit", "200"]);
    assert_carries_on(&c, &old, &clients);
}

#[test]
fn nonsense_on_the_socket_harms_nothing() {
    let (c, old, clients) = serving();
    let messages = [&b"\xff\xff\xff\xff"[..], b"\0\0\0\x02{}", b"\0\0\0\x14{\"message\":\"commit\"}", b"\0\0"];
    for message in messages {
        UnixStream::connect(socket_path(&c)).unwrap().write_all(message).unwrap();
    }
    old.await_metric(FAILED, messages.len());
    clients.assert_unharmed(&c);
}

#[test]
fn another_user_gets_nothing_even_if_the_socket_is_opened_to_all() {
    let (c, old, clients) = serving();
    let path = socket_path(&c);
    let call_as_nobody = || {
        let call = || {
            rustix::thread::set_thread_uid(Uid::from_raw(65_534)).unwrap();
            UnixStream::connect(&path)
        };
        thread::scope(|scope| scope.spawn(call).join().unwrap())
    };
    assert_eq!(call_as_nobody().unwrap_err().kind(), ErrorKind::PermissionDenied);

    fs::set_permissions(&path, Permissions::from_mode(0o666)).unwrap();
    let mut stream = call_as_nobody().unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    assert_eq!(stream.read(&mut [0]).unwrap(), 0, "it should close without sending anything");
    old.await_log(&["user 65534"]);
    assert_carries_on(&c, &old, &clients);
}

/// In kind and k3d the nodes are containers, which may share a directory.
#[test]
fn a_proxy_in_another_network_namespace_takes_nothing() {
    let (c, old, clients) = serving();
    let shared = format!("--state-dir={}", c.proxy().state_dir().display());
    let other = c.proxy_on(&c.peer).flag(&shared).start();
    other.await_log(&["network namespace", "--state-dir"]);
    assert_carries_on(&c, &old, &clients);
}
