//! Looks for a kube-proxy that runs in this network namespace.
//!
//! From a pod, no other pod's process can be seen. kube-proxy's HTTP ports can, unless we held them when it started.

use std::fmt;
use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use crate::model::{Family, SERVER_NAME};
use crate::sys;

const DEFAULT_METRICS_PORT: u16 = 10249;
const DEFAULT_HEALTH_PORT: u16 = 10256;
const PROXY_MODES: [&str; 4] = ["iptables", "ipvs", "nftables", "userspace"];
const HTTP_TIMEOUT: Duration = Duration::from_millis(250);
const MAX_RESPONSE_BYTES: u64 = 4096;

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

/// One of kube-proxy's two HTTP servers.
#[derive(Clone, Copy)]
enum Server {
    Metrics,
    Health,
}

impl Server {
    fn default_address(self) -> SocketAddr {
        match self {
            Self::Metrics => (Ipv4Addr::LOCALHOST, DEFAULT_METRICS_PORT).into(),
            Self::Health => (Ipv4Addr::LOCALHOST, DEFAULT_HEALTH_PORT).into(),
        }
    }

    fn path(self) -> &'static str {
        match self {
            Self::Metrics => "/proxyMode",
            Self::Health => "/healthz",
        }
    }

    /// Our own servers give the same bodies as kube-proxy's, but name us in a header.
    fn is_kube_proxy_response(self, response: &str) -> bool {
        let Some((head, body)) = response.split_once("\r\n\r\n") else { return false };
        let has_expected_body = match self {
            Self::Metrics => PROXY_MODES.iter().any(|mode| body.starts_with(mode)),
            Self::Health => body.contains("\"lastUpdated\""),
        };
        has_expected_body && !head.contains(SERVER_NAME)
    }

    fn is_at(self, address: SocketAddr) -> bool {
        match get(address, self.path()) {
            Ok(response) => self.is_kube_proxy_response(&response),
            // The read has timed out: something has the port and is too busy to say what it is.
            Err(error) => error.kind() == ErrorKind::WouldBlock,
        }
    }
}

pub struct Detector {
    candidates: Vec<(Server, SocketAddr)>,
}

impl Detector {
    /// `health` and `metrics` are our own addresses. They are tried besides kube-proxy's default ones, as the two
    /// proxies may share one config file.
    pub fn new(health: Option<SocketAddr>, metrics: Option<SocketAddr>) -> Self {
        let mut candidates = Vec::new();
        for (server, ours) in [(Server::Metrics, metrics), (Server::Health, health)] {
            candidates.push((server, server.default_address()));
            let Some(mut address) = ours else { continue };
            if address.ip().is_unspecified() {
                address.set_ip(Family::of(address.ip()).loopback());
            }
            if address != server.default_address() {
                candidates.push((server, address));
            }
        }
        Self { candidates }
    }

    /// `last` is what showed kube-proxy the last time. If that was its process, it is checked first.
    pub fn detect(&self, last: Option<Evidence>) -> Option<Evidence> {
        if let Some(Evidence::Process(id)) = last
            && is_kube_proxy(id)
        {
            return last;
        }
        match self.candidates.iter().find(|(server, address)| server.is_at(*address)) {
            Some((_, address)) => Some(Evidence::Port(*address)),
            None => find_process().map(Evidence::Process),
        }
    }
}

fn get(address: SocketAddr, path: &str) -> io::Result<String> {
    let mut stream = TcpStream::connect_timeout(&address, HTTP_TIMEOUT)?;
    stream.set_read_timeout(Some(HTTP_TIMEOUT))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
    io::read_to_string(stream.take(MAX_RESPONSE_BYTES))
}

fn find_process() -> Option<u32> {
    sys::process::visible_ids().find(|id| is_kube_proxy(*id))
}

/// kube-splice may be installed under the name `kube-proxy` too. But our threads have names of their own, whereas a Go
/// program always has several threads, and all have the program's name.
fn is_kube_proxy(id: u32) -> bool {
    let process = Path::new("/proc").join(id.to_string());
    let has_the_name = |task: &Path| fs::read(task.join("comm")).is_ok_and(|name| name == b"kube-proxy\n");
    if !has_the_name(&process) {
        return false;
    }
    // Unlike `ns/net`, anyone may look at this file, and each network namespace has another inode for it.
    let network = |process: &Path| fs::metadata(process.join("net/dev")).map(|file| file.ino()).ok();
    let tasks: Vec<_> =
        fs::read_dir(process.join("task")).into_iter().flatten().flatten().map(|task| task.path()).collect();
    tasks.len() > 2
        && tasks.iter().all(|task| has_the_name(task) || !task.exists())
        && fs::metadata(&process).is_ok_and(|owner| owner.uid() == 0)
        && network(&process) == network(Path::new("/proc/self"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kube_proxys_responses_are_told_from_ours_and_from_others() {
        let is_kube_proxy = |server: Server, header: &str, body: &str| {
            server.is_kube_proxy_response(&format!("HTTP/1.0 200 OK\r\n{header}\r\n\r\n{body}"))
        };
        for (server, body) in [(Server::Metrics, "ipvs"), (Server::Health, r#"{"lastUpdated": "2026-01-01"}"#)] {
            assert!(is_kube_proxy(server, "Content-Type: text/plain", body));
            assert!(!is_kube_proxy(server, "server: kube-splice", body));
            assert!(!is_kube_proxy(server, "Content-Type: text/plain", "ok"));
        }
    }
}
