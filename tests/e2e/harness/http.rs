//! Just enough HTTP/1.0 to read health checks and metrics, and to talk to the API server.

use std::io::{self, Read, Write};
use std::net::IpAddr;

use serde_json::Value;

use super::{Host, TIMEOUT, Target};

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    head: String,
    pub body: String,
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut fields = self.head.lines().filter_map(|line| line.split_once(": "));
        fields.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("not JSON ({error}): {self:?}"))
    }
}

/// `line` is the method and the path; each of `headers` ends with CRLF.
pub fn request(mut stream: impl Read + Write, line: &str, headers: &str, body: &str) -> io::Result<Response> {
    let length = body.len();
    let text = format!("{line} HTTP/1.0\r\nHost: localhost\r\n{headers}Content-Length: {length}\r\n\r\n{body}");
    stream.write_all(text.as_bytes())?;
    let mut text = String::new();
    stream.read_to_string(&mut text)?;
    let parsed = text.split_once("\r\n\r\n").and_then(|(head, body)| {
        Some(Response { status: head.split(' ').nth(1)?.parse().ok()?, head: head.into(), body: body.into() })
    });
    parsed.ok_or_else(|| io::Error::other(format!("not an HTTP response: {text:?}")))
}

impl Host {
    pub fn try_get(&self, ip: IpAddr, port: u16, path: &str) -> io::Result<Response> {
        request(self.try_connect(Target::tcp(ip, port), TIMEOUT)?.0, &format!("GET {path}"), "", "")
    }

    #[track_caller]
    pub fn get(&self, ip: IpAddr, port: u16, path: &str) -> Response {
        match self.try_get(ip, port, path) {
            Ok(response) => response,
            Err(error) => panic!("{} cannot get {path} from {ip} port {port}: {error}", self.name),
        }
    }
}
