//! What can be wrong with manifests, apart from one object being invalid.

use std::io;
use std::path::PathBuf;

use super::budget::Exceeded;
use super::names::InvalidName;
use crate::config::yaml;
use crate::model::ObjectName;
use crate::services::{Invalid, Location, ObjectKind};

/// An error ends the start. Later, it holds back the edits of all files until it is fixed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    File(#[from] yaml::Error),
    #[error("{location}: {cause}")]
    Content { location: Location, cause: ContentError },
    #[error("{} is neither a regular file nor a directory, so it can't be watched; save it to a file", .0.display())]
    NotAFile(PathBuf),
    #[error("{} exceeds the limit of {max_files} files or {} MiB of manifests", path.display(), max_bytes >> 20)]
    TooMuch { path: PathBuf, max_files: usize, max_bytes: u64 },
    #[error("cannot start the thread that watches the manifests: {0}")]
    Thread(io::Error),
}

/// Why we can't tell which objects a well-formed document holds. To ignore it could take a Service down.
#[derive(Debug, thiserror::Error)]
pub enum ContentError {
    #[error("found plain text where a Kubernetes object should be")]
    PlainText,
    #[error("this object has no `kind`")]
    NoKind,
    #[error("an item of this list has no `kind`")]
    ItemWithoutKind,
    #[error("`items` is not a list; start each item with a dash")]
    ItemsNotAList,
    #[error(
        "kind {0:?} is not known; write Service, EndpointSlice, Node, Pod, Namespace, NetworkPolicy or List, or give \
         another kind its own apiVersion"
    )]
    UnknownKind(String),
    #[error("this NetworkPolicy needs a metadata.name, as a string")]
    NamelessPolicy,
    #[error(
        "the namespace of this NetworkPolicy is in doubt; check the keys of `metadata`, and write metadata.namespace \
         as a string"
    )]
    PolicyNamespace,
    #[error(transparent)]
    Name(#[from] InvalidName),
    #[error(transparent)]
    Budget(#[from] Exceeded),
}

/// A warning is logged once, and holds back no edit.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum Warning {
    #[error("{0}: kind Endpoints is not read; write an EndpointSlice")]
    Endpoints(Location),
    #[error(
        "{location}: kind {kind:?} of {api_version:?} has no effect; write a NetworkPolicy of networking.k8s.io/v1"
    )]
    OtherPolicy { location: Location, api_version: String, kind: String },
    #[error("{location}: no policy applies to Pod {name}, as it has no address; give it status.podIP or status.podIPs")]
    PodWithoutAddress { location: Location, name: ObjectName },
    #[error(
        "{location}: this {kind} is skipped, and no {kind} of this file is removed: \
         it needs a metadata.name, as a string"
    )]
    Nameless { location: Location, kind: ObjectKind },
    #[error("{0}: the file was cut to nothing, so its objects stay; to remove them, leave a comment in it")]
    Truncated(Location),
    #[error("{location}: {kind} {name} is skipped: it is defined again at {winner}")]
    Redefined { location: Location, kind: ObjectKind, name: ObjectName, winner: Location },
    #[error("Node {name} is skipped: {invalid}")]
    InvalidNode { name: String, invalid: Box<Invalid> },
    #[error("{0} more warnings about the manifests are not shown; fix those that are")]
    More(usize),
}
