//! What can go wrong between us and the API server.

use std::error::Error as StdError;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use hyper::http::uri::InvalidUri;
use kube::config::InClusterError;
use rustls::CertificateError;
use tower::BoxError;

use tokio::task::JoinError;

use super::message::{causes, one_line, root_cause};
use super::plugin::PluginError;
use super::setup_error::SetupError;
use super::status::Failure;
use super::url::UrlError;

/// Causes are behind an `Arc`, as an error has to be cloned to get it back out of kube's.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use the kubeconfig {}: {cause}", path.display())]
    Kubeconfig { path: PathBuf, cause: Arc<SetupError> },
    #[error("not in a pod ({}); give --kubeconfig, or --manifests to run without a cluster", one_line(.0))]
    NotInCluster(Arc<InClusterError>),
    #[error("cannot set up the API client: {0}")]
    Settings(Arc<SetupError>),
    #[error("cannot set up the API client: cannot start its thread: {0}")]
    Thread(Arc<io::Error>),
    #[error("cannot set up the API client: {0}")]
    LoadAborted(Arc<JoinError>),
    #[error("cannot make a request: {0}")]
    Request(Arc<kube::core::request::Error>),
    #[error(transparent)]
    Plugin(#[from] PluginError),
    #[error(transparent)]
    Transport(TransportError),
    #[error("{route}: {cause}{}", tls_remedy(cause))]
    Tls { route: String, cause: rustls::Error },
    #[error("the API server has gone silent")]
    Silent,
    /// The HTTP status was not 200.
    #[error("the API server answered {0}")]
    Status(Failure),
    /// A watch that began with 200 brought an `ERROR` event.
    #[error("the API server ended the watch with {0}")]
    WatchEnded(Failure),
    #[error("the API server ended the watch as soon as it began; check any load balancer or proxy in front of it")]
    EmptyWatch,
    #[error("the API server's answer is unreadable: {0}")]
    Unreadable(#[from] AnswerError),
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum TransportError {
    /// No connection was made, or it broke before the answer. `route` names the host and any proxy.
    #[error("{route}: {}", root_cause(&**cause))]
    NoAnswer { route: String, cause: Arc<dyn StdError + Send + Sync> },
    #[error("the answer broke off: {}", root_cause(&**.0))]
    BrokeOff(Arc<dyn StdError + Send + Sync>),
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum AnswerError {
    #[error("it is too large")]
    TooLarge,
    #[error("an event is larger than {} MiB", limit >> 20)]
    EventTooLarge { limit: usize },
    #[error("{}", one_line(.0))]
    Json(Arc<serde_json::Error>),
    #[error("it holds an event of no known form")]
    UnknownEvent,
    #[error("it has no resourceVersion")]
    NoResourceVersion,
    #[error("its resourceVersion or `continue` does not fit in a URL: {0}")]
    NextUrl(Arc<InvalidUri>),
    /// kube could not parse it.
    #[error("{}", one_line(.0))]
    Kube(Arc<kube::Error>),
}

impl From<SetupError> for Error {
    fn from(cause: SetupError) -> Self {
        Self::Settings(cause.into())
    }
}

impl From<UrlError> for Error {
    fn from(cause: UrlError) -> Self {
        SetupError::from(cause).into()
    }
}

impl Error {
    /// Classifies the failure of a request to `route`.
    pub(super) fn of_connection(route: &str, error: BoxError) -> Self {
        let tls_error = causes(&*error).find_map(|cause| cause.downcast_ref::<rustls::Error>()).cloned();
        match tls_error {
            Some(cause) => Self::Tls { route: route.into(), cause },
            None => Self::Transport(TransportError::NoAnswer { route: route.into(), cause: error.into() }),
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

/// Go also trusts a server whose own certificate is in the bundle, but rustls wants its issuer.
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
