//! Requests to the API server, each with a deadline and a bound on its size.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use http_body_util::{BodyExt, Limited};
use hyper::body::Bytes;
use kube::client::Body;
use tokio::time::{timeout, timeout_at};

use super::access::{self, Token};
use crate::stats;

const ANSWER_WITHIN: Duration = Duration::from_secs(30);
const PAGE_WITHIN: Duration = Duration::from_secs(120);
/// etcd stores no object above 1.5 MiB, and JSON is a few times that.
const LONGEST_LINE: usize = 32 << 20;
const LARGEST_PAGE: usize = 1 << 30;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use the kubeconfig {}: {cause}", path.display())]
    Kubeconfig { path: PathBuf, cause: String },
    #[error("not in a pod ({0}); give --kubeconfig, or --manifests to run without a cluster")]
    NotInCluster(String),
    #[error("cannot set up the API client: {0}")]
    Setup(String),
    #[error("{0}")]
    Transport(String),
    #[error("the API server has gone silent")]
    Silent,
    #[error("the API server answered {code}: {message}{}", remedy(*code))]
    Status { code: u16, message: String },
    #[error("the watch has expired")]
    Expired,
    #[error("the answer does not parse: {0}")]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Request(#[from] kube::core::request::Error),
}

fn remedy(code: u16) -> &'static str {
    match code {
        401 => "; check the token or certificate in the kubeconfig",
        403 => "; bind this account to the ClusterRole system:node-proxier",
        _ => "",
    }
}

/// The innermost cause is the one that says what went wrong.
pub(super) fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    let root = std::iter::successors(error.source(), |error| error.source()).last().map(ToString::to_string);
    text.extend(root.filter(|root| !text.contains(root.as_str())).map(|root| format!(": {root}")));
    text.replace(char::is_control, " ")
}

#[derive(Clone)]
pub struct Client {
    kubeconfig: Option<PathBuf>,
    master: Option<String>,
    inner: kube::Client,
    token: Option<Token>,
    /// The host and any proxy, for errors.
    route: String,
    pub host: String,
}

impl Client {
    pub fn new(kubeconfig: Option<PathBuf>, master: Option<String>) -> Result<Self, Error> {
        let (config, token) = access::config(kubeconfig.as_deref(), master.as_deref())?;
        let host = config.cluster_url.authority().map(ToString::to_string).unwrap_or_default();
        let route = match config.proxy_url.as_ref().and_then(|url| url.authority()?.as_str().rsplit('@').next()) {
            Some(proxy) => format!("{host} through the proxy {proxy}"),
            None => host.clone(),
        };
        let inner = kube::Client::try_from(config).map_err(|error| Error::Setup(describe(&error)))?;
        Ok(Self { kubeconfig, master, inner, token, route, host })
    }

    /// Reads the credentials again, as they may have been rotated, and drops connections that may be dead.
    pub fn renew(&mut self) {
        if let Ok(renewed) = Self::new(self.kubeconfig.clone(), self.master.clone()) {
            *self = renewed;
        }
    }

    async fn send(&self, request: hyper::Request<Vec<u8>>) -> Result<Body, Error> {
        let (started, mut request) = (Instant::now(), request.map(Body::from));
        let agent = hyper::header::HeaderValue::from_static(concat!("kube-splice/", env!("CARGO_PKG_VERSION")));
        request.headers_mut().insert(hyper::header::USER_AGENT, agent);
        request.headers_mut().extend(self.token.as_ref().map(|token| (hyper::header::AUTHORIZATION, token.header())));
        let response = timeout(ANSWER_WITHIN, self.inner.send(request)).await.or(Err(Error::Silent));
        let response = response.and_then(|sent| sent.map_err(|error| self.failure(&error)));
        stats::node::api_request(&self.host, response.as_ref().ok().map(|r| r.status().as_u16()), started.elapsed());
        let (head, body) = response?.into_parts();
        match head.status.as_u16() {
            200 => Ok(body),
            410 => Err(Error::Expired),
            code => {
                let body = collect(body, 1 << 16).await.unwrap_or_default();
                let status: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
                let message = status["message"].as_str().or(head.status.canonical_reason()).unwrap_or_default();
                // After a restore of etcd, our version can be ahead of the server's.
                if message.contains("Too large resource version") {
                    return Err(Error::Expired);
                }
                Err(Error::Status { code, message: message.replace(char::is_control, " ") })
            }
        }
    }

    fn failure(&self, error: &kube::Error) -> Error {
        let mut text = format!("{}: {}", self.route, describe(error));
        // Go also trusts a server whose own certificate is in the bundle; rustls wants its issuer.
        if text.contains("UnknownIssuer") || text.contains("CaUsedAsEndEntity") {
            text +=
                "; certificate-authority must hold the CA that signed the server's certificate, not that certificate";
        }
        Error::Transport(text)
    }

    pub async fn fetch(&self, request: hyper::Request<Vec<u8>>) -> Result<Bytes, Error> {
        collect(self.send(request).await?, LARGEST_PAGE).await
    }

    pub async fn open(&self, request: hyper::Request<Vec<u8>>) -> Result<Lines, Error> {
        Ok(Lines { body: self.send(request).await?, rest: Bytes::new() })
    }
}

async fn collect(body: Body, limit: usize) -> Result<Bytes, Error> {
    let collected = timeout(PAGE_WITHIN, Limited::new(body, limit).collect()).await.or(Err(Error::Silent))?;
    Ok(collected.map_err(|error| Error::Transport(describe(&*error)))?.to_bytes())
}

pub struct Lines {
    body: Body,
    rest: Bytes,
}

impl Lines {
    pub async fn next(&mut self, deadline: tokio::time::Instant) -> Result<Option<Vec<u8>>, Error> {
        let mut line = Vec::new();
        loop {
            let end = self.rest.iter().position(|byte| *byte == b'\n');
            line.extend_from_slice(&self.rest.split_to(end.map_or(self.rest.len(), |end| end + 1)));
            match end {
                _ if line.len() > LONGEST_LINE => return Err(Error::Expired),
                Some(_) if line.trim_ascii().is_empty() => line.clear(),
                Some(_) => return Ok(Some(line)),
                None => match timeout_at(deadline, self.body.frame()).await.or(Err(Error::Silent))? {
                    Some(frame) => {
                        self.rest =
                            frame.map_err(|error| Error::Transport(describe(&error)))?.into_data().unwrap_or_default()
                    }
                    None => return Ok(None),
                },
            }
        }
    }
}
