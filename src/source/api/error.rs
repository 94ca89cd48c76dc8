//! What can go wrong between us and the API server.

use std::error::Error as StdError;
use std::path::PathBuf;
use std::time::Duration;
use std::{io, iter};

use kube::core::Status;
use rustls::CertificateError;

/// The most of a message from the server or a plugin that reaches the log.
const MAX_MESSAGE_CHARS: usize = 1000;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use the kubeconfig {}: {cause}", path.display())]
    Kubeconfig { path: PathBuf, cause: String },
    #[error("not in a pod ({0}); give --kubeconfig, or --manifests to run without a cluster")]
    NotInCluster(String),
    #[error("cannot set up the API client: {0}")]
    Setup(String),
    #[error("the credential plugin {command:?} {cause}; check `exec` in the kubeconfig")]
    Plugin { command: String, cause: String },
    /// No connection, or one that broke.
    #[error("{0}")]
    Transport(String),
    #[error("{route}: {cause}{}", tls_remedy(cause))]
    Tls { route: String, cause: rustls::Error },
    #[error("the API server has gone silent")]
    Silent,
    /// An HTTP status other than 200.
    #[error("the API server answered {0}")]
    Status(Failure),
    /// An `ERROR` event in a watch that began with 200.
    #[error("the API server ended the watch with {0}")]
    WatchEnded(Failure),
    #[error("the API server ended the watch as soon as it began; check any load balancer or proxy in front of it")]
    EmptyWatch,
    /// An answer that is too large or does not parse.
    #[error("the API server's answer is unreadable: {0}")]
    Unreadable(String),
}

impl Error {
    /// Classifies the failure of a request to `route`.
    pub(super) fn of_connection(route: &str, error: &(dyn StdError + 'static)) -> Self {
        match causes(error).find_map(|cause| cause.downcast_ref::<rustls::Error>()) {
            Some(cause) => Self::Tls { route: route.into(), cause: cause.clone() },
            None => Self::Transport(format!("{route}: {}", describe(error))),
        }
    }

    /// What the API server itself said, if it did.
    pub fn failure(&self) -> Option<&Failure> {
        match self {
            Self::Status(failure) | Self::WatchEnded(failure) => Some(failure),
            _ => None,
        }
    }

    pub fn code(&self) -> Option<u16> {
        self.failure().map(|failure| failure.code)
    }

    /// Whether the server has compacted the resource version that we asked for, or has not reached it.
    pub(super) fn is_version_unavailable(&self) -> bool {
        self.failure().is_some_and(|failure| failure.code == 410 || failure.is_version_too_large)
    }
}

/// The parts of a `Status` object that we act on.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{code}: {message}{}", status_remedy(*code))]
pub struct Failure {
    pub code: u16,
    pub(super) retry_after: Option<Duration>,
    message: String,
    /// After a restore of etcd, our resource version can be ahead of the server's.
    is_version_too_large: bool,
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        let details = status.details.as_ref();
        let seconds = details.map(|details| details.retry_after_seconds).filter(|seconds| *seconds > 0);
        let causes = details.map_or(&[][..], |details| &details.causes);
        Self {
            code: status.code,
            retry_after: seconds.map(|seconds| Duration::from_secs(seconds.into())),
            message: one_line(&status.message),
            is_version_too_large: causes.iter().any(|cause| cause.reason == "ResourceVersionTooLarge"),
        }
    }
}

fn status_remedy(code: u16) -> &'static str {
    match code {
        401 => "; check the token or certificate in the kubeconfig",
        403 => "; bind this account to the ClusterRole system:node-proxier",
        _ => "",
    }
}

/// Go also trusts a server whose own certificate is in the bundle; rustls wants its issuer.
fn tls_remedy(error: &rustls::Error) -> &'static str {
    const GIVE_THE_ISSUER: &str =
        "; certificate-authority must hold the CA that signed the server's certificate, not that certificate";
    match error {
        rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer) => GIVE_THE_ISSUER,
        rustls::Error::InvalidCertificate(CertificateError::Other(other)) => match other.0.downcast_ref() {
            Some(webpki::Error::CaUsedAsEndEntity) => GIVE_THE_ISSUER,
            Some(webpki::Error::UnsupportedCertVersion) => "; give the server an X.509 v3 certificate",
            _ => "",
        },
        _ => "",
    }
}

/// An error and its causes, outermost first.
pub(super) fn causes<'a>(error: &'a (dyn StdError + 'static)) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    // The `source` of an `io::Error` skips the error that it wraps.
    iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(wrapper) => wrapper.get_ref().map(|inner| inner as _),
        None => error.source(),
    })
}

/// An error with its innermost cause, which is the one that says what went wrong.
pub(super) fn describe(error: &(dyn StdError + 'static)) -> String {
    let text = error.to_string();
    let root = causes(error).last().unwrap_or(error).to_string();
    one_line(&if text.contains(&root) { text } else { format!("{text}: {root}") })
}

/// Makes text from elsewhere fit for a line of the log.
pub(super) fn one_line(text: &str) -> String {
    text.trim().chars().take(MAX_MESSAGE_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
