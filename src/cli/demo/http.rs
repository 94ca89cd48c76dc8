//! The little HTTP that the demo's client and backends need.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

pub const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the connection ended without a message")]
    NoMessage,
    #[error("{server} answered {status_line:?}")]
    NotOk { server: SocketAddr, status_line: String },
}

/// Reads a message up to its body, and returns its request line or status line.
pub fn read_head(message: &mut impl BufRead) -> Result<String, Error> {
    let mut first_line = None;
    for line in message.lines() {
        let line = line?;
        if line.is_empty() {
            break;
        }
        first_line.get_or_insert(line);
    }
    first_line.ok_or(Error::NoMessage)
}

/// Sends a request from the address `client`, and returns the body of the response.
pub fn get(client: Ipv4Addr, server: SocketAddr, path: &str) -> Result<impl Read + use<>, Error> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.bind(&SocketAddr::from((client, 0)).into())?;
    socket.connect_timeout(&server.into(), TIMEOUT)?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    let mut stream = TcpStream::from(socket);
    // In HTTP/1.0 the body comes without chunks, and ends at EOF.
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {server}\r\n\r\n").as_bytes())?;
    let mut response = BufReader::new(stream);
    let status_line = read_head(&mut response)?;
    if status_line.split(' ').nth(1) != Some("200") {
        return Err(Error::NotOk { server, status_line });
    }
    Ok(response)
}
