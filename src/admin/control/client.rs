//! The asking end of the control socket.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::DeserializeOwned;
use socket2::{Domain, SockAddr, Socket, Type};

use super::{DOCTOR, EXPLAIN, Query, SOCKET, TRAFFIC};

/// Above the time that the proxy allows itself for dials and for the API server.
const PATIENCE: Duration = Duration::from_secs(20);
/// Ten times the report of 10,000 Services with 150,000 endpoints.
const LARGEST_ANSWER: u64 = 256 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no kube-splice is running here: nothing listens on {0}; if one has another --state-dir, give that")]
    NotRunning(PathBuf),
    #[error("only root may use {0}; run this with sudo, or in the proxy's pod")]
    NeedsRoot(PathBuf),
    #[error("the proxy has not answered in {PATIENCE:?}; look at its log, and whether it is stopped or short of CPU")]
    Silent,
    #[error("the proxy can't answer: {0}")]
    Declined(String),
    #[error("the proxy's answer does not parse ({0}); use the binary that it runs")]
    Garbled(#[from] serde_json::Error),
    #[error("cannot talk to the proxy over {0}: {1}")]
    Io(PathBuf, io::Error),
}

pub fn ask<T: DeserializeOwned>(state_dir: &Path, query: &Query) -> Result<T, Error> {
    let (route, body) = match query {
        Query::Explain(target) => (EXPLAIN, serde_json::to_string(target)?),
        Query::Doctor => (DOCTOR, String::new()),
        Query::Traffic(detail) => (TRAFFIC, serde_json::to_string(detail)?),
    };
    let path = state_dir.join(SOCKET);
    // HTTP/1.0 rules out chunks, so the body is all that follows the head.
    let request = format!("POST {route} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    let answer = exchange(&path, &request).map_err(|error| match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => Error::NotRunning(path),
        ErrorKind::PermissionDenied => Error::NeedsRoot(path),
        ErrorKind::WouldBlock | ErrorKind::TimedOut => Error::Silent,
        _ => Error::Io(path, error),
    })?;
    match answer.split_once("\r\n\r\n") {
        Some((head, body)) if head.split(' ').nth(1) == Some("200") => Ok(serde_json::from_str(body)?),
        Some((_, reason)) => Err(Error::Declined(reason.into())),
        None => Err(Error::Declined("it hung up; try again".into())),
    }
}

fn exchange(path: &Path, request: &str) -> io::Result<String> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    // Set first, because it also bounds the connect, which waits while the proxy's queue is full.
    socket.set_write_timeout(Some(PATIENCE))?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.connect(&SockAddr::unix(path)?)?;
    let (mut stream, mut answer) = (UnixStream::from(socket), String::new());
    stream.write_all(request.as_bytes())?;
    stream.take(LARGEST_ANSWER).read_to_string(&mut answer)?;
    Ok(answer)
}
