//! Why the process can't start or go on.

use std::io;

use crate::source::{MissingRights, api, manifests};
use crate::{admin, connections, handover, intercept};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Api(#[from] api::Error),
    #[error(transparent)]
    Manifests(#[from] manifests::Error),
    #[error("cannot start with --network-policy=enforce: {0}")]
    MissingRights(MissingRights),
    #[error("cannot start with --network-policy=enforce, which --beside-kube-proxy implies: {0}")]
    MissingImpliedRights(MissingRights),
    #[error(transparent)]
    Intercept(#[from] intercept::Error),
    #[error(transparent)]
    Admin(#[from] admin::BindError),
    #[error(transparent)]
    ConnectionLog(#[from] connections::OpenError),
    #[error("cannot take over from the running kube-splice, which goes on serving: {0}")]
    Handover(#[from] handover::Error),
    #[error("cannot use the listeners of the running kube-splice, which goes on serving: {0}")]
    Adopt(io::Error),
    #[error("cannot start {part}: {source}; check the limits on threads and open files")]
    Start { part: &'static str, source: io::Error },
}

impl Error {
    pub(super) fn starting(part: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Start { part, source }
    }
}
