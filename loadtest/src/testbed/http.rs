//! One request in plain HTTP.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

/// `line` is the method and the path. Returns the whole response, which must have status 200.
pub fn request(server: &str, line: &str, body: &str) -> Result<Vec<u8>> {
    let mut stream = TcpStream::connect(server).with_context(|| format!("cannot reach {server} for {line}"))?;
    stream.set_read_timeout(Some(Duration::from_secs(30)))?;
    let headers = format!("Host: localhost\r\nConnection: close\r\nContent-Length: {}\r\n", body.len());
    stream.write_all(format!("{line} HTTP/1.1\r\n{headers}\r\n{body}").as_bytes())?;
    let mut response = Vec::new();
    stream.read_to_end(&mut response).with_context(|| format!("cannot read the answer to {line}"))?;
    ensure!(response.starts_with(b"HTTP/1.1 200"), "{line} was answered with {}", String::from_utf8_lossy(&response));
    Ok(response)
}
