//! Looks for a kube-proxy that runs in this network namespace.
//!
//! From a pod, no other pod's process can be seen. Its HTTP ports can, unless we held them when it started.

use std::fmt;
use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use crate::model::{Family, SERVER_NAME};

const DEFAULT_METRICS: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 10249);
const DEFAULT_HEALTH: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 10256);
const HTTP_TIMEOUT: Duration = Duration::from_millis(250);
const MAX_ANSWER_BYTES: u64 = 4096;

/// What shows that kube-proxy runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    Process(u32),
    Port(SocketAddr),
}

impl fmt::Display for Evidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Process(id) => write!(f, "as process {id}"),
            Self::Port(address) => write!(f, "and holds {address}"),
        }
    }
}

pub struct Detector {
    /// Each with the path to ask for, and words of which kube-proxy's answer has one.
    servers: Vec<(SocketAddr, &'static str, &'static [&'static str])>,
}

impl Detector {
    /// It tries kube-proxy's default addresses and ours, as the two may share one config file.
    pub fn new(health: Option<SocketAddr>, metrics: Option<SocketAddr>) -> Self {
        let both = |default: SocketAddr, ours: Option<SocketAddr>| {
            let ours = ours.map(|address| match address.ip().is_unspecified() {
                true => SocketAddr::new(Family::of(address.ip()).loopback(), address.port()),
                false => address,
            });
            [default].into_iter().chain(ours.filter(|ours| *ours != default))
        };
        let modes: &[&str] = &["\r\n\r\niptables", "\r\n\r\nipvs", "\r\n\r\nnftables", "\r\n\r\nuserspace"];
        let mut servers: Vec<_> =
            both(DEFAULT_METRICS, metrics).map(|address| (address, "/proxyMode", modes)).collect();
        servers.extend(both(DEFAULT_HEALTH, health).map(|address| (address, "/healthz", &["\"lastUpdated\""][..])));
        Self { servers }
    }

    /// `last` is what showed it before, which is checked first.
    pub fn look(&self, last: Option<Evidence>) -> Option<Evidence> {
        if let Some(Evidence::Process(id)) = last
            && is_kube_proxy(id)
        {
            return last;
        }
        let answering = self.servers.iter().find(|(address, path, words)| match get(*address, path) {
            Ok(answer) => !answer.contains(SERVER_NAME) && words.iter().any(|word| answer.contains(word)),
            // Something has the port and is too busy to say what it is.
            Err(error) => error.kind() == ErrorKind::WouldBlock,
        });
        answering.map(|(address, ..)| Evidence::Port(*address)).or_else(|| find_process().map(Evidence::Process))
    }
}

fn get(address: SocketAddr, path: &str) -> io::Result<String> {
    let mut stream = TcpStream::connect_timeout(&address, HTTP_TIMEOUT)?;
    stream.set_read_timeout(Some(HTTP_TIMEOUT))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
    io::read_to_string(stream.take(MAX_ANSWER_BYTES))
}

fn find_process() -> Option<u32> {
    let mut ids = fs::read_dir("/proc").ok()?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    ids.find(|id| is_kube_proxy(*id))
}

/// kube-splice may be installed under that name too. But its threads have names of their own, and those of a Go
/// program, of which there are always several, don't.
fn is_kube_proxy(id: u32) -> bool {
    let process = Path::new("/proc").join(id.to_string());
    let has_the_name = |task: &Path| fs::read(task.join("comm")).is_ok_and(|name| name == b"kube-proxy\n");
    if !has_the_name(&process) {
        return false;
    }
    // Unlike `ns/net`, anyone may look at this file, and it is another in each network namespace.
    let network = |process: &Path| fs::metadata(process.join("net/dev")).map(|file| file.ino()).ok();
    let tasks: Vec<_> =
        fs::read_dir(process.join("task")).into_iter().flatten().flatten().map(|task| task.path()).collect();
    tasks.len() > 2
        && tasks.iter().all(|task| has_the_name(task) || !task.exists())
        && fs::metadata(&process).is_ok_and(|owner| owner.uid() == 0)
        && network(&process) == network(Path::new("/proc/self"))
}
