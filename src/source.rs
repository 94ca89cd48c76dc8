//! Where Services come from: the API server, or files.

pub mod manifests;
