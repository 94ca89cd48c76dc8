//! The end of the control socket that the subcommands use.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::DeserializeOwned;
use socket2::{Domain, SockAddr, Socket, Type};

use super::query::Query;
use crate::state_dir::SocketFile;

/// This is longer than the time that the proxy allows itself for dials and for the API server.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
/// This is ten times the size of the report for 10,000 Services with 150,000 endpoints.
const MAX_ANSWER_BYTES: u64 = 256 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no kube-splice is running here: nothing listens on {0}; if one has another --state-dir, give that")]
    NotRunning(PathBuf),
    #[error("only root may use {0}; run this with sudo, or in the proxy's pod")]
    NeedsRoot(PathBuf),
    #[error(
        "the proxy has not answered in {ANSWER_TIMEOUT:?}; look at its log, and whether it is stopped or short of CPU"
    )]
    Silent,
    /// The text is the reason that the proxy sent.
    #[error("the proxy can't answer: {0}")]
    Declined(String),
    #[error(
        "the running proxy is of a release that knows neither --from nor NetworkPolicy, and denies no client; upgrade \
         it, or leave --from out"
    )]
    FromUnknown,
    #[error("the running proxy is of an older release, which can't list connections or clients; upgrade it")]
    ConnectionsUnknown,
    #[error("the proxy can't answer: it hung up; try again")]
    HungUp,
    #[error("the proxy's answer does not parse ({0}); use the binary that it runs")]
    Garbled(#[from] serde_json::Error),
    #[error("cannot talk to the proxy over {0}: {1}")]
    Io(PathBuf, io::Error),
}

/// Sends a query to the proxy that uses `state_dir`, and waits for its report.
pub fn ask<T: DeserializeOwned>(state_dir: &Path, query: &Query) -> Result<T, Error> {
    let (route, body) = query.to_request()?;
    let path = state_dir.join(SocketFile::Control.name());
    // HTTP/1.0 rules out chunks, so the body is all that follows the head.
    let request = format!("POST {route} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    let answer = exchange(&path, &request).map_err(|error| match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => Error::NotRunning(path),
        ErrorKind::PermissionDenied => Error::NeedsRoot(path),
        ErrorKind::WouldBlock | ErrorKind::TimedOut => Error::Silent,
        _ => Error::Io(path, error),
    })?;
    let (head, body) = answer.split_once("\r\n\r\n").ok_or(Error::HungUp)?;
    let status_code = head.split(' ').nth(1);
    match (status_code, query) {
        (Some("200"), _) => Ok(serde_json::from_str(body)?),
        (Some("404"), Query::Explain(_, Some(_))) => Err(Error::FromUnknown),
        (Some("404"), Query::Connections(_) | Query::Clients(_)) => Err(Error::ConnectionsUnknown),
        _ => Err(Error::Declined(body.to_owned())),
    }
}

fn exchange(path: &Path, request: &str) -> io::Result<String> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    // `SO_SNDTIMEO` is set first, because it also bounds `connect`, which waits while the accept queue is full.
    socket.set_write_timeout(Some(ANSWER_TIMEOUT))?;
    socket.set_read_timeout(Some(ANSWER_TIMEOUT))?;
    socket.connect(&SockAddr::unix(path)?)?;
    let mut stream = UnixStream::from(socket);
    stream.write_all(request.as_bytes())?;
    let mut answer = String::new();
    stream.take(MAX_ANSWER_BYTES).read_to_string(&mut answer)?;
    Ok(answer)
}
