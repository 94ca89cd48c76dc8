//! One network namespace: a node, a pod or an outside client.

use std::fs::{self, File};
use std::io::Write;
use std::net::IpAddr;
use std::ops::{Deref, DerefMut};
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, LazyLock};

use nix::sched::{CloneFlags, setns, unshare};

use super::process::{Process, mortal, program};
use super::signals::spawn_unblocked;

const OWN_NAMESPACE: &str = "/proc/thread-self/ns/net";

#[track_caller]
pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

#[derive(Clone, Copy)]
pub struct Addresses {
    pub ip: IpAddr,
    pub ip6: IpAddr,
}

impl Addresses {
    pub(super) fn parse(v4: &str, v6: &str) -> Self {
        Self { ip: ip(v4), ip6: ip(v6) }
    }
}

type LazyNamespace = LazyLock<Arc<File>, Box<dyn FnOnce() -> Arc<File> + Send>>;

/// A host is made when a test first runs something on it or reads one of its addresses.
#[derive(Clone)]
pub struct Host {
    pub name: String,
    /// The name of the Node that it runs on, or is.
    pub node_name: String,
    /// Its addresses, for code that must not cause it to be made.
    pub(super) addresses: Addresses,
    /// What its sockets are bound to, if the choice is not the kernel's.
    pub(super) source: Option<IpAddr>,
    namespace: Arc<LazyNamespace>,
    next_port: Arc<AtomicU16>,
}

/// Gives `host.ip` and `host.ip6`. Whoever knows an address may send to it, so reading one makes the host. Otherwise a
/// test that expects silence there would pass for want of a host.
impl Deref for Host {
    type Target = Addresses;

    fn deref(&self) -> &Addresses {
        self.make();
        &self.addresses
    }
}

impl DerefMut for Host {
    fn deref_mut(&mut self) -> &mut Addresses {
        &mut self.addresses
    }
}

/// The network namespace of the calling thread.
pub fn own_namespace() -> File {
    File::open(OWN_NAMESPACE).unwrap()
}

pub fn new_namespace() -> File {
    in_namespace(&own_namespace(), || {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        own_namespace()
    })
}

/// Runs `work` in the network namespace of this file.
pub fn in_namespace<T>(namespace: &File, work: impl FnOnce() -> T) -> T {
    let home = own_namespace();
    setns(namespace, CloneFlags::CLONE_NEWNET).unwrap();
    let result = work();
    setns(home, CloneFlags::CLONE_NEWNET).unwrap();
    result
}

impl Host {
    /// At the host's first use, `namespace` gives it a namespace with no links, and `set_up` does the rest.
    pub(super) fn new(
        name: &str,
        node_name: &str,
        addresses: Addresses,
        namespace: impl FnOnce() -> File + Send + 'static,
        set_up: impl FnOnce(Self) + Send + 'static,
    ) -> Self {
        let (own_name, own_node_name) = (name.to_owned(), node_name.to_owned());
        Self::with_namespace(name, node_name, addresses, move || {
            let namespace = Arc::new(namespace());
            // `set_up` gets a twin, because any use of the host itself waits for this closure.
            let shared = namespace.clone();
            let twin = Self::with_namespace(&own_name, &own_node_name, addresses, move || shared);
            twin.reset_sysctls();
            set_up(twin);
            namespace
        })
    }

    fn with_namespace(
        name: &str,
        node_name: &str,
        addresses: Addresses,
        namespace: impl FnOnce() -> Arc<File> + Send + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            node_name: node_name.into(),
            addresses,
            source: None,
            namespace: Arc::new(LazyLock::new(Box::new(namespace))),
            next_port: Arc::default(),
        }
    }

    /// Makes the host now, unless it exists.
    pub(super) fn make(&self) {
        LazyLock::force(&self.namespace);
    }

    fn reset_sysctls(&self) {
        // A new namespace may copy these from the machine's own.
        for scope in ["all", "default"] {
            self.sysctl(&format!("ipv4/conf/{scope}/rp_filter"), 0);
            self.sysctl(&format!("ipv4/conf/{scope}/forwarding"), 0);
            self.sysctl(&format!("ipv6/conf/{scope}/accept_dad"), 0);
        }
        // Tests count on an ICMP error for every refused datagram.
        self.sysctl("ipv4/icmp_ratemask", 0);
        self.sysctl("ipv6/icmp/ratelimit", 0);
    }

    pub fn ips(&self) -> [IpAddr; 2] {
        [self.ip, self.ip6]
    }

    /// The same host, sending from another of its addresses.
    pub fn sending_from(&self, source: IpAddr) -> Self {
        Self { source: Some(source), ..self.clone() }
    }

    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        in_namespace(&self.namespace, work)
    }

    /// Moves the calling thread here for good.
    pub fn settle_in(&self) {
        setns(&**self.namespace, CloneFlags::CLONE_NEWNET).unwrap();
    }

    /// Starts a process here that does nothing. Commands find a pod's network by its processes.
    pub fn occupy(&self) -> Process {
        let mut command = mortal(program("sleep"));
        command.arg("600");
        let host = self.clone();
        Process::spawn(command, format!("/run/{}-pause.log", self.name).as_ref(), move || host.settle_in())
    }

    /// What `ip link ... netns` takes.
    pub(super) fn path(&self) -> String {
        let thread = fs::read_link("/proc/thread-self").unwrap();
        format!("/proc/{}/fd/{}", thread.display(), self.namespace.as_raw_fd())
    }

    /// Ports in turn: one that the kernel drew twice would continue an earlier UDP flow.
    pub(super) fn fresh_port(&self) -> u16 {
        11_000 + self.next_port.fetch_add(1, Ordering::Relaxed) % 19_000
    }

    /// Runs a shell script, which must succeed, and returns what it printed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.feed(script, "")
    }

    /// Like [`Self::sh`], with `input` on standard input.
    #[track_caller]
    pub fn feed(&self, script: &str, input: &str) -> String {
        let mut command = Command::new("sh");
        command.args(["-ec", script]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = self.enter(|| spawn_unblocked(&mut command)).unwrap();
        let written = child.stdin.take().unwrap().write_all(input.as_bytes());
        let output = child.wait_with_output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && written.is_ok(), "on {}: {script}\n{input}\n{errors}", self.name);
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    /// Runs `ip` commands, one a line.
    #[track_caller]
    pub fn configure(&self, commands: &str) {
        self.feed("exec ip -batch -", &format!("{commands}\n"));
    }

    #[track_caller]
    pub fn nft(&self, commands: &str) {
        self.feed("exec nft -f -", &format!("{commands}\n"));
    }

    /// Sets a value below `/proc/sys/net`.
    pub fn sysctl(&self, key: &str, value: impl ToString) {
        self.enter(|| fs::write(format!("/proc/sys/net/{key}"), value.to_string()))
            .unwrap_or_else(|error| panic!("cannot set net/{key} on {}: {error}", self.name));
    }

    /// From now on it sends and answers nothing, like a machine that lost power.
    pub fn vanish(&self) {
        self.nft(
            "table inet vanished {
                chain in { type filter hook prerouting priority raw; meta l4proto { tcp, udp } drop; }
                chain out { type filter hook output priority raw; meta l4proto { tcp, udp } drop; }
            }",
        );
    }

    pub fn reappear(&self) {
        self.nft("delete table inet vanished");
    }

    /// Every rule, in nftables and in both flavours of iptables.
    pub fn rules(&self) -> String {
        self.sh("nft --stateless list ruleset
                 for tool in iptables-legacy ip6tables-legacy iptables-nft ip6tables-nft; do
                     $tool-save | sed '/^#/d; s/ \\[[0-9:]*\\]$//'
                 done")
    }

    /// Routing rules, routes and addresses, but for the link-local ones, which come in their own time. A link's
    /// state and peer are left out too, because `ip` shows them differently once the test has made another host.
    pub fn routing(&self) -> String {
        self.sh("for family in -4 -6; do
                     ip $family rule; ip $family route show table all | sed 's/ linkdown//'
                     ip $family -brief address show scope global | sed -E 's/^([^@ ]+)[^ ]* +[A-Z]+ +/\\1 /'
                 done | grep -v -e fe80: -e ff00:")
    }
}
