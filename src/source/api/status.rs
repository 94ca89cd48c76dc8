//! Reads what the API server says when it refuses a request or ends a watch.

use std::time::Duration;

use kube::core::Status;

use super::message::one_line;

/// The parts of a `Status` object that we act on.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{code}: {message}{}", status_remedy(*code))]
pub struct Failure {
    pub code: u16,
    pub retry_after: Option<Duration>,
    message: String,
    /// After a restore of etcd, our resource version can be ahead of the server's.
    pub is_version_too_large: bool,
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
