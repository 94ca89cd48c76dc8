//! Why a kubeconfig, a service account or `--master` gives no usable client.

use std::io;

use kube::config::KubeconfigError;

use super::identity::IdentityError;
use super::message::one_line;
use super::plugin::MissingPlugin;
use super::token::TokenError;
use super::url::UrlError;
use crate::config::yaml;

#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error(transparent)]
    File(#[from] yaml::Error),
    #[error("it does not parse: {0}")]
    Syntax(#[from] yaml::SyntaxError),
    #[error("{}", one_line(.0))]
    Loader(#[from] KubeconfigError),
    #[error("it has no current-context")]
    NoCurrentContext,
    #[error("its current-context {0:?} is not among its contexts")]
    UnknownContext(String),
    #[error("its current cluster has no server; add one, or give --master")]
    NoServer,
    #[error(transparent)]
    Url(#[from] UrlError),
    #[error("cannot load the CAs to trust: {}; check certificate-authority", one_line(.0))]
    Authority(Box<kube::Error>),
    #[error("tls-server-name {0:?} is neither a DNS name nor an IP address")]
    TlsServerName(String),
    /// kube can't make the headers for a password or for impersonation.
    #[error("{}", one_line(.0))]
    Headers(Box<kube::Error>),
    #[error(transparent)]
    Token(#[from] TokenError),
    #[error("auth-provider {0:?} has no id-token or access-token; use an `exec` plugin")]
    ProviderWithoutToken(String),
    #[error(transparent)]
    Plugin(#[from] MissingPlugin),
    #[error("its user has a client-certificate but no client-key")]
    NoClientKey,
    #[error("{field}-data is not base64: {cause}")]
    NotBase64 { field: &'static str, cause: base64::DecodeError },
    #[error("cannot read {field} {path:?}: {cause}")]
    Read { field: &'static str, path: String, cause: io::Error },
    #[error(transparent)]
    Identity(#[from] IdentityError),
}
