//! Reads the values of our annotations on a Service. A bad value gives a notice, and the Service is still served.

use std::time::Duration;

use super::metadata::Metadata;
use crate::model::{Algorithm, ProxyProtocol, Serve, parse_duration};
use crate::services::notice::{
    BALANCE_ANNOTATION, DRAIN_TIMEOUT_ANNOTATION, Notice, PROXY_PROTOCOL_ANNOTATION, SERVE_ANNOTATION,
};

pub fn algorithm(metadata: &Metadata, notices: &mut Vec<Notice>) -> Algorithm {
    let Some(text) = metadata.annotation(BALANCE_ANNOTATION) else { return Algorithm::default() };
    match text.trim() {
        "round-robin" => Algorithm::RoundRobin,
        "least-connections" => Algorithm::LeastConnections,
        "random" => Algorithm::Random,
        _ => {
            notices.push(Notice::UnknownAlgorithm(text.into()));
            Algorithm::default()
        }
    }
}

pub fn serve(metadata: &Metadata, notices: &mut Vec<Notice>) -> Serve {
    if metadata.is_labelled_ours() {
        return Serve::Labelled;
    }
    let Some(text) = metadata.annotation(SERVE_ANNOTATION) else { return Serve::default() };
    match text.trim() {
        "on-failure" => Serve::OnFailure,
        "always" => Serve::Always,
        "never" => Serve::Never,
        // A misspelt `never` may be all that keeps us from carrying traffic round a policy that we can't see.
        _ => {
            notices.push(Notice::UnknownServe(text.into()));
            Serve::Never
        }
    }
}

pub fn drain_timeout(metadata: &Metadata, notices: &mut Vec<Notice>) -> Option<Duration> {
    let text = metadata.annotation(DRAIN_TIMEOUT_ANNOTATION)?;
    let timeout = parse_duration(text.trim()).ok();
    if timeout.is_none() {
        notices.push(Notice::UnusableDrainTimeout(text.into()));
    }
    timeout
}

pub fn proxy_protocol(metadata: &Metadata, notices: &mut Vec<Notice>) -> Option<ProxyProtocol> {
    if !metadata.annotation_keys().any(|key| key == PROXY_PROTOCOL_ANNOTATION) {
        return None;
    }
    // As in the API server, a value of `null` is the empty string.
    let text = metadata.annotation(PROXY_PROTOCOL_ANNOTATION).unwrap_or_default();
    match text.trim() {
        "v1" => Some(ProxyProtocol::V1),
        "v2" => Some(ProxyProtocol::V2),
        // The value may mean "off". A backend that expects no header would take a guessed one for the client's data,
        // while one that expects a header and gets none turns the client away.
        _ => {
            notices.push(Notice::UnknownProxyProtocol(text.into()));
            None
        }
    }
}

/// Finds what else in a Service contradicts its wish for the PROXY protocol.
pub fn proxy_protocol_conflict(metadata: &Metadata, serve: Serve, has_tcp_port: bool) -> Option<Notice> {
    match serve {
        _ if !has_tcp_port => Some(Notice::ProxyProtocolWithoutTcp),
        Serve::Never => Some(Notice::ProxyProtocolNeverServed),
        Serve::OnFailure if metadata.annotation(SERVE_ANNOTATION).is_some() => Some(Notice::ProxyProtocolOnFailure),
        Serve::OnFailure | Serve::Always | Serve::Labelled => None,
    }
}
