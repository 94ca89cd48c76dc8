//! Reads what the API server says when it refuses a request or ends a watch.

use std::time::Duration;

use kube::core::Status;

use super::message::one_line;
use crate::source::rights::{self, Right};

/// The parts of a `Status` object that we act on.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{code}: {message}{}", self.remedy())]
pub struct Failure {
    pub code: u16,
    pub retry_after: Option<Duration>,
    message: String,
    /// After a restore of etcd, our resource version can be ahead of the server's.
    pub is_version_too_large: bool,
    /// The request was for a kind that only NetworkPolicy takes, which kube-proxy's role does not cover.
    is_about_policy: bool,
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
            is_about_policy: details.is_some_and(|details| Right::all().any(|right| right.resource == details.kind)),
        }
    }
}

impl Failure {
    fn remedy(&self) -> String {
        match self.code {
            401 => "; check the token or certificate in the kubeconfig".into(),
            403 if self.is_about_policy => format!("; {}", rights::REMEDY),
            403 => "; bind this account to the ClusterRole system:node-proxier".into(),
            _ => String::new(),
        }
    }
}
