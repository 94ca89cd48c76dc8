//! The addresses of the example manifests, moved to other ports if theirs are taken.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use serde_json::Value;

use super::backends::Backends;

const MANIFESTS: &str = include_str!("../../../config/services.yaml");
const MAX_PORT_OFFSET: u16 = 200;

pub struct Layout {
    /// This is added to every port of the example.
    port_offset: u16,
    pub web: SocketAddr,
    pub sticky: SocketAddr,
    pub echo: SocketAddr,
    pub metrics: SocketAddr,
}

impl Layout {
    /// Finds the lowest offset at which every port is free, and binds the backends' sockets there.
    pub fn claim() -> io::Result<(Self, Backends)> {
        // A bind succeeds even while `lo` is down, so only a connection shows that it is up.
        let probe = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        TcpStream::connect_timeout(&probe.local_addr()?, Duration::from_secs(3))?;
        for port_offset in 0..=MAX_PORT_OFFSET {
            match Self::claim_at(port_offset) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                claim => return claim,
            }
        }
        Err(io::ErrorKind::AddrInUse.into())
    }

    fn claim_at(port_offset: u16) -> io::Result<(Self, Backends)> {
        let pod = |host, port| SocketAddr::from((Ipv4Addr::new(127, 244, 0, host), port + port_offset));
        let service = |host, port| SocketAddr::from((Ipv4Addr::new(127, 96, 0, host), port + port_offset));
        // The backends are bound first and stay bound. That keeps a second demo off this offset until the proxy has
        // bound the other addresses.
        let backends = Backends::bind([1, 2, 3].map(|host| pod(host, 9080)), pod(1, 9007))?;
        let layout = Self {
            port_offset,
            web: service(10, 8080),
            sticky: service(11, 8080),
            echo: service(12, 8007),
            metrics: service(1, 10249),
        };
        for address in [layout.web, layout.sticky, layout.metrics] {
            TcpListener::bind(address)?;
        }
        UdpSocket::bind(layout.echo)?;
        Ok((layout, backends))
    }

    pub fn manifests(&self) -> String {
        manifests_at(self.port_offset)
    }
}

fn manifests_at(port_offset: u16) -> String {
    // The user is invited to edit the file, and only the original text has the comments that explain it.
    if port_offset == 0 {
        return MANIFESTS.to_owned();
    }
    let mut objects: Vec<Value> = serde_saphyr::from_str_multiple(MANIFESTS).expect("the example is YAML");
    for object in &mut objects {
        let ports = if object["kind"] == "Service" { &mut object["spec"]["ports"] } else { &mut object["ports"] };
        for port in ports.as_array_mut().expect("each object of the example has ports") {
            let number = port["port"].as_u64().expect("each port of the example has a number");
            port["port"] = (number + u64::from(port_offset)).into();
        }
    }
    serde_saphyr::to_string_multiple(&objects).expect("what was read as YAML can be written as YAML")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offset_moves_every_port_and_changes_nothing_else() {
        let objects = |text: &str| -> Vec<Value> { serde_saphyr::from_str_multiple(text).unwrap() };
        let moved = MANIFESTS.replace("080", "083").replace("007", "010");
        assert_eq!(objects(&manifests_at(3)), objects(&moved));
        assert_eq!(manifests_at(0), MANIFESTS);
    }
}
