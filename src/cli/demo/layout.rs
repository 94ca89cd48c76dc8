//! The addresses of the example manifests, moved to other ports where those are taken.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use super::backends::Backends;

const MANIFESTS: &str = include_str!("../../../config/services.yaml");
const MAX_SHIFT: u16 = 200;

pub struct Layout {
    /// Added to every port.
    shift: u16,
    pub web: SocketAddr,
    pub sticky: SocketAddr,
    pub echo: SocketAddr,
    pub metrics: SocketAddr,
}

impl Layout {
    /// The first shift at which every port is free, with the backends' sockets bound.
    pub fn claim() -> io::Result<(Self, Backends)> {
        // Binding works even while `lo` is down.
        let trial = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        TcpStream::connect_timeout(&trial.local_addr()?, Duration::from_secs(3))?;
        let in_use =
            |claim: &io::Result<_>| claim.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse);
        let claim = (0..=MAX_SHIFT).map(Self::claim_at).find(|claim| !in_use(claim));
        claim.unwrap_or_else(|| Err(io::ErrorKind::AddrInUse.into()))
    }

    fn claim_at(shift: u16) -> io::Result<(Self, Backends)> {
        let pod = |host, port| SocketAddr::from((Ipv4Addr::new(127, 244, 0, host), port + shift));
        let service = |host, port| SocketAddr::from((Ipv4Addr::new(127, 96, 0, host), port + shift));
        // First, and held: that keeps a second demo off this shift until our proxy has bound the rest.
        let backends = Backends::bind([1, 2, 3].map(|host| pod(host, 9080)), pod(1, 9007))?;
        let (web, sticky, echo, metrics) = (service(10, 8080), service(11, 8080), service(12, 8007), service(1, 10249));
        for address in [web, sticky, metrics] {
            TcpListener::bind(address)?;
        }
        UdpSocket::bind(echo)?;
        Ok((Self { shift, web, sticky, echo, metrics }, backends))
    }

    pub fn manifests(&self) -> String {
        let shifted = |line: &str| {
            let (indent, port) = line.split_once("port: ")?;
            Some(format!("{indent}port: {}\n", port.parse::<u16>().ok()? + self.shift))
        };
        MANIFESTS.lines().map(|line| shifted(line).unwrap_or_else(|| format!("{line}\n"))).collect()
    }
}
